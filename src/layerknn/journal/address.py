"""Where a journal is: a file, or the URL of a PostgreSQL database.

A URL's passwords are set apart as soon as it is read, so that nothing which shows it can show them.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from layerknn.core.errors import ArgumentError, require

DEFAULT_SCHEMA = "layerknn"
_SECRET = re.compile("password|secret|scram_")
# What is not meant as a file's name, and may hold a password. A `Path` has lost the second slash.
_NO_FILE = re.compile(
    r"^\W*[a-z][\w+:]+://|(^|/)postgres(ql)?(\+\w+)?:/|^\s*(host|port|user|dbname|password)\s*="
    r"|^\w[\w.-]+:[^/\\@]+@[\w.:-]+/",
    re.I,
)
# SQLAlchemy's URLs name a driver as well. An @ anywhere else may be part of a password.
_URL = re.compile(
    r"(?P<scheme>postgres(?:ql)?)(?:\+\w+)?://(?:(?P<user>[^:@/?]*)(?::(?P<password>[^@/?]*))?@)?"
    r"(?P<place>[^@?]*)(?:\?(?P<query>[^@]*))?",
    re.I,
)
_PASSWORDS = re.compile(r"(\w:/+[^:@/\s]*):\S*(?=@)|([?&]\w*password=)[^&\s]*")
_FORM = (
    "The journal must be a file, or a URL like postgresql://user@host:5432/database?schema=name, "
    "with no other parameters than PostgreSQL's. Percent-encode any @, /, ?, & or % in a name or a "
    "password, or put the password into PGPASSWORD. Give a URL as a text, and not as a Path."
)


@dataclass(frozen=True)
class Url:
    """A journal in one schema of a PostgreSQL database. It prints without its passwords."""

    shown: str
    schema: str
    parameters: tuple[tuple[str, Any], ...] = field(repr=False)

    def __str__(self) -> str:
        return self.shown


Address = Path | Url


def read(given: Any) -> Address:
    """A `Url`, or else the path as it was given."""
    if isinstance(given, Url):
        return given
    if not isinstance(given, str | os.PathLike):
        raise ArgumentError(f"Expected the path or URL of a journal, not {type(given).__name__}.")
    if not _NO_FILE.search(text := os.fspath(given)):
        return Path(text)
    if not (match := _URL.fullmatch(text.strip())) or not (url := _url(match)):
        raise ArgumentError(_FORM)
    if not re.fullmatch(r"(?!pg_)[a-z_][a-z\d_-]{0,62}", url.schema, re.ASCII | re.I):
        raise ArgumentError(
            "The name of the journal's schema must have 1 to 63 letters, digits, hyphens or "
            "underscores, and may not begin with a digit or with pg_."
        )
    return url


def without_passwords(message: str) -> str:
    """For a message that quotes a URL which was given where no journal was expected."""
    return _PASSWORDS.sub(r"\1\2", message)


def _url(match: re.Match[str]) -> Url | None:
    """None if PostgreSQL would not take it. Its own message would quote the password."""
    psycopg = require("psycopg", "postgres")
    scheme, user, password, place, query = match.groups("")
    pairs = {unquote(x.partition("=")[0]): x for x in query.split("&") if x}

    def spelt(login: str, names: list[str]) -> str:
        start = f"{scheme.lower()}://{login}{'@' * bool(login)}{place}"
        return f"{start}?{'&'.join(pairs[x] for x in names)}" if names else start

    whole = spelt(f"{user}:{password}" if password else user, [x for x in pairs if x != "schema"])
    with suppress(psycopg.Error, UnicodeError):
        parameters = psycopg.conninfo.conninfo_to_dict(whole)
        # Where the host is missing, the password is in the port's place.
        if re.fullmatch(r"[\d,]*", parameters.get("port", "")):
            # That is how other programs are given a schema.
            path = re.search(r'search_path="?([^\s,"]+)', parameters.get("options", ""))
            schema = path[1] if path else DEFAULT_SCHEMA
            if "schema" in pairs:
                schema = unquote(pairs["schema"].partition("=")[2])
            shown = spelt(user, [x for x in pairs if not _SECRET.search(x)])
            return Url(shown, schema, tuple(parameters.items()))
    return None

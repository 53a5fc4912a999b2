"""Personal links to the review app: how they are made, listed and revoked."""

import hashlib
import hmac
import re
import secrets
from dataclasses import dataclass
from typing import Self

from layerknn.core.errors import ArgumentError, Option, some
from layerknn.core.wording import loose
from layerknn.journal import links
from layerknn.journal.journal import Journal
from layerknn.journal.links import LEAD, REVIEWER, Link
from layerknn.run import Run, checked_run

PORT = 8077
LONGEST_NAME = 80


@dataclass(frozen=True)
class Credentials:
    """What a browser has in place of a link's token. The page itself needs no `key`."""

    cookie: str
    key: str | None

    @classmethod
    def of(cls, token: str) -> Self:
        """Neither gives away the token, and both last as long as it."""
        secret = token.encode(errors="replace")
        return cls(*(hmac.new(secret, x, "sha256").hexdigest() for x in (b"cookie", b"key")))

    def match(self, own: "Credentials") -> bool:
        cookie = hmac.compare_digest(_hash(self.cookie), _hash(own.cookie))
        return cookie and (self.key is None or hmac.compare_digest(_hash(self.key), _hash(own.key)))

    def link(self, journal: Journal) -> Link | None:
        """The personal link that they come from, even if it is revoked."""
        return links.find(
            journal, _hash(self.cookie), None if self.key is None else _hash(self.key)
        )


def make_link(
    run: Run, name: str, *, lead: bool = False, address: str = f"http://127.0.0.1:{PORT}"
) -> str:
    """Makes one person's link to the review app, and returns it. It cannot be shown again.

    It works at once and through restarts, and any earlier link of that person stops working.

    Args:
        run: A `Run` or a `Monitor`.
        name: What their answers are stored under.
        lead: Whether they may also settle disputes, change labels and classes, and run `learn`.
        address: Where their browser reaches the app.
    """
    if not re.fullmatch(r"https?://[^\s/?#]+[^\s?#]*", str(address)):
        raise ArgumentError(
            Option("address", address), " is no address like https://review.example.com."
        )
    return f"{address.rstrip('/')}/?token={new_token(checked_run(run)._state.journal, name, lead)}"


def list_links(run: Run) -> list[Link]:
    """The links of a `run`: each one's `name`, `role`, and when it was `made` and `revoked`."""
    return links.every(checked_run(run)._state.journal)


def revoke_link(run: Run, name: str) -> None:
    """Locks the person `name` out of the review app of `run` at once. Their answers stay."""
    journal = checked_run(run)._state.journal
    known = [link.name for link in links.every(journal)]
    if (name := _spelt(name, known)) not in known:
        those = f"The names are {some(known, 10)}." if known else "No link has been made yet."
        raise ArgumentError(f'Nobody called "{name}" has a link. {those}')
    links.revoke(journal, name)


def new_token(journal: Journal, name: str, lead: bool) -> str:
    """Stores the hashes of a new link, and returns its token."""
    name = _spelt(name, [link.name for link in links.every(journal)])
    given = Credentials.of(token := secrets.token_urlsafe(24))
    links.add(journal, name, LEAD if lead else REVIEWER, _hash(given.cookie), _hash(given.key))
    return token


def _spelt(name: str, known: list[str]) -> str:
    """The name as the links have it, so that "ada" is not a second person beside "Ada"."""
    plain = " ".join(name.split()) if isinstance(name, str) else ""
    if not (0 < len(plain) <= LONGEST_NAME and plain.isprintable()):
        raise ArgumentError(f"A reviewer's name has 1 to {LONGEST_NAME} printable characters.")
    return next((x for x in known if loose(x) == loose(plain)), plain)


def _hash(secret: str | None) -> str:
    # A token has 192 random bits, so a fast hash without salt cannot be reversed.
    return hashlib.sha256(str(secret).encode(errors="replace")).hexdigest()

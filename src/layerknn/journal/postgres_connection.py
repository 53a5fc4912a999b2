"""One connection to PostgreSQL, which takes the journal's statements in SQLite's dialect.

Statements wait here until somebody looks at a result, and then travel together. That keeps the
round trips under the write lock few. They go straight to libpq, since a cursor for each would cost
more time than the server takes, and could not give up on a server that has fallen silent.
"""

import json
import re
import selectors
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import Loader, Transformer
from psycopg.types.numeric import NumericBinaryLoader

from layerknn.core.errors import Error
from layerknn.journal import database
from layerknn.journal.address import Url
from layerknn.journal.database import LISTED, MIXED_TYPE, Parameters, with_nul, without_nul

CONNECT_SECONDS = 10
# A server that has said nothing for this long, beyond its wait for a lock, counts as lost.
SILENT_SECONDS = 30.0
LOST, LOCKED = "08006", "55P03"
GROWN = "current_setting('layerknn.grown')::bigint"
_STATEMENTS_AT_ONCE, _BYTES_AT_ONCE, _ROWS_AT_ONCE = 2_000, 2**23, 200
_OLDEST_SERVER = 14
_DEFAULTS = {
    "connect_timeout": CONNECT_SECONDS,
    "fallback_application_name": "layerknn",
    "keepalives_idle": 30,
    "tcp_user_timeout": 30_000,
}
_TYPES = {
    MIXED_TYPE: "JSONB",
    "INTEGER": "BIGINT",
    "REAL": "DOUBLE PRECISION",
    # Texts then sort as they do in SQLite, whatever the server's language.
    " TEXT": ' TEXT COLLATE "C"',
    " AUTOINCREMENT": "",
    " WITHOUT ROWID": "",
    # Any other kind of index refuses a long id.
    "ON named (id, content)": "ON named USING hash (id)",
}
_SPELLINGS = {"BLOB": "BYTEA", "x''": "''::bytea", "CROSS JOIN": "JOIN"}
_HINT = re.compile(r" INDEXED BY \w+| NOT INDEXED")
_MIXED = re.escape(f"{MIXED_TYPE} ")
_PLACEHOLDER = re.compile(
    rf"'[^']*'|(?P<list>(?P<not>NOT )?IN (?:{_MIXED})?{re.escape(LISTED)})"
    rf"|(?:{_MIXED})?(?:\?|(?<!:):(?P<name>[a-z_]+))"
)
_UNKNOWN, _BYTEA, _BIGINT, _DOUBLE, _JSONB = 0, 17, 20, 701, 3802
_Bound = tuple[int, Any]
"""A parameter's type, and its bytes."""


class Failure(Error):
    """What went wrong in the database. `state` is PostgreSQL's code for it."""

    state = ""


class PostgresFetched:
    """A statement's result, which is sent for at the first look."""

    def __init__(self, connection: "PostgresConnection") -> None:
        self.result: Any = None
        self._connection, self._next = connection, 0

    @property
    def rowcount(self) -> int:
        return self._arrived().command_tuples or 0

    def __iter__(self) -> Iterator[Any]:
        while rows := self._load(10_000):
            yield from rows

    def fetchone(self) -> Any:
        return next(iter(self._load(1)), None)

    def fetchall(self) -> list[Any]:
        return self._load(self._arrived().ntuples)

    def _arrived(self) -> Any:
        if self.result is None:
            self._connection.send()
        return self.result

    def _load(self, most: int) -> list[Any]:
        result, loader = self._arrived(), self._connection.loader
        first, self._next = self._next, min(self._next + most, result.ntuples)
        if first == self._next:
            return []
        loader.set_pgresult(result)
        rows = loader.load_rows(first, self._next, tuple)
        loader.set_pgresult(None)
        return rows


class PostgresConnection:
    """A `database.Connection` once it has `begun`. After a failure it can only be closed."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self._waiting: list[tuple[bytes, list[_Bound], PostgresFetched | None]] = []
        self._failure: Failure | None = None
        self._settings: dict[str, Any] | None = None
        self._clock, self._bytes = 0.0, 0
        given: Any = _DEFAULTS | dict(url.parameters) | {"client_encoding": "UTF8"}
        try:
            self._driver = psycopg.connect(**given)
        except psycopg.Error as error:
            raise Error(
                f"Cannot connect to the journal {url}: {_first_line(error)}. Check that the server "
                "runs and has that database and user. A password can be given in PGPASSWORD."
            ) from None
        self._driver.adapters.register_loader("text", _TextLoader)
        self._driver.adapters.register_loader("jsonb", _Mixed)
        self._driver.adapters.register_loader("numeric", _Sum)
        self.loader = Transformer(self._driver)
        info = self._driver.info
        encoding = info.parameter_status("server_encoding")
        if info.server_version < _OLDEST_SERVER * 10_000 or encoding not in ("UTF8", "SQL_ASCII"):
            self.close()
            raise Error(
                f"The journal {url} needs PostgreSQL {_OLDEST_SERVER} or later, and a database "
                "with the encoding UTF8."
            )

    def close(self) -> None:
        """Also rolls back."""
        self._waiting.clear()
        self._driver.close()

    def begun(self) -> int:
        """Reads the settings and the clock, and returns the journal's format."""
        head = self.execute("SELECT format, date_part('epoch', clock_timestamp()) FROM layerknn")
        self._settings = dict(self.execute("SELECT name, value FROM settings"))
        version, now = head.fetchone()
        self._clock = now - time.monotonic()
        return version

    def execute(self, statement: str, parameters: Parameters = (), /) -> PostgresFetched:
        self._queue(statement, parameters, rows := PostgresFetched(self))
        return rows

    def executemany(self, statement: str, rows: Iterable[Parameters], /) -> None:
        for parameters in rows:
            self._queue(statement, parameters, None)

    def stream(self, query: str) -> Iterator[Any]:
        self.execute(f"DECLARE streamed NO SCROLL CURSOR FOR {query}")
        while rows := self.execute(f"FETCH {_ROWS_AT_ONCE} FROM streamed").fetchall():
            yield from rows
        self.execute("CLOSE streamed")

    def settings(self, *names: str) -> dict[str, Any]:
        if self._settings is None:
            self._settings = dict(self.execute("SELECT name, value FROM settings"))
        return {name: self._settings[name] for name in names if name in self._settings}

    def now(self) -> float:
        return self._clock + time.monotonic()

    def used(self) -> int:
        return self.execute(f"SELECT bytes + {GROWN} FROM layerknn").fetchone()[0]

    def alone(self, statement: str) -> bool:
        """Runs it outside any transaction, for however long. False if it did not get its lock."""
        self.send()
        self.execute(statement)
        try:
            self.send(patient=True)
        except Failure as failure:
            if failure.state != LOCKED:
                raise
            self._failure = None
            return False
        return True

    def send(self, patient: bool = False) -> None:
        """Runs the statements that wait, in one round trip."""
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        seconds = None if patient else database.PATIENCE_SECONDS + SILENT_SECONDS
        if waiting and not self._failure:
            try:
                self._exchange(waiting, seconds)
            except (psycopg.Error, OSError) as error:
                self._fail(LOST, _first_line(error))
        if self._failure:
            raise self._failure

    def _queue(self, statement: str, parameters: Parameters, rows: PostgresFetched | None) -> None:
        text, binders = translated(statement)
        named = isinstance(parameters, Mapping)
        given: Any = parameters
        if not named and len(given) != len(binders):
            raise ValueError(f"{len(given)} parameters do not fit the statement {statement}")
        bound = [bind(given[key]) for key, bind in binders]
        self._waiting.append((text, bound, rows))
        self._bytes += sum(len(value) for _, value in bound if value)
        if statement == database.PUT and self._settings is not None:
            self._settings[given[0]] = given[1]
        elif "settings" in statement and not statement.startswith("SELECT"):
            self._settings = None
        if len(self._waiting) >= _STATEMENTS_AT_ONCE or self._bytes >= _BYTES_AT_ONCE:
            self.send()

    def _exchange(
        self,
        waiting: list[tuple[bytes, list[_Bound], PostgresFetched | None]],
        seconds: float | None,
    ) -> None:
        link, prepared = self._driver.pgconn, None
        expected: list[PostgresFetched | None] = []
        link.enter_pipeline_mode()
        for text, bound, rows in waiting:
            types = [kind for kind, _ in bound]
            if prepared != (text, types):
                link.send_prepare(b"", text, types)
                prepared = text, types
                expected.append(None)
            formats = [int(kind == _BYTEA) for kind in types]
            link.send_query_prepared(b"", [x for _, x in bound], formats, pq.Format.BINARY)
            expected.append(rows)
        link.pipeline_sync()
        for rows in [*expected, None]:
            result = self._result(seconds)
            if result.status == pq.ExecStatus.FATAL_ERROR:
                # The further fields may quote an input.
                state, message = (
                    (result.error_field(x) or b"").decode(errors="replace")
                    for x in (pq.DiagnosticField.SQLSTATE, pq.DiagnosticField.MESSAGE_PRIMARY)
                )
                self._fail(state or LOST, message or "the server closed it")
                if state != LOCKED:
                    return
            elif rows is not None and not self._failure:
                rows.result = result
        link.exit_pipeline_mode()

    def _result(self, seconds: float | None) -> Any:
        link = self._driver.pgconn
        while link.is_busy() or (result := link.get_result()) is None:
            if link.status == pq.ConnStatus.BAD:
                raise ConnectionError("the server closed it")
            if link.is_busy():
                events = selectors.EVENT_READ | selectors.EVENT_WRITE * link.flush()
                with selectors.DefaultSelector() as selector:
                    selector.register(link.socket, events)
                    if link.is_busy() and not selector.select(seconds):
                        raise TimeoutError(f"the server has said nothing for {seconds:.0f} seconds")
                link.consume_input()
        return result

    def _fail(self, state: str, reason: str) -> None:
        url, state = self._url, LOST if state.startswith(("08", "57P", "25P03")) else state
        remedy = {
            "42501": "Give this user the right to it.",
            "25006": "Name a server that can be written to.",
            "53100": "Free some space on the server.",
        }.get(state, "Check the database.")
        if state == LOCKED:
            message = str(database.locked(url))
        elif state == LOST:
            message = f"The connection to the journal {url} was lost: {reason}. Try again."
        else:
            message = f"Cannot use the journal {url}: {reason}. {remedy}"
        if self._failure is None:  # Any later one follows from the first.
            self._failure = Failure(message)
            self._failure.state = state


@lru_cache(maxsize=512)
def translated(statement: str) -> tuple[bytes, list[tuple[int | str, Callable[[Any], _Bound]]]]:
    """PostgreSQL's spelling, and for each parameter its place or name, and what binds it."""
    binders: list[tuple[int | str, Callable[[Any], _Bound]]] = []

    def numbered(match: re.Match[str]) -> str:
        if match[0].startswith("'"):
            return match[0]
        choice = (_array, _mixed_array) if match["list"] else (_plain, _mixed)
        binders.append((match["name"] or len(binders), choice[MIXED_TYPE in match[0]]))
        form = "<> ALL(${})" if match["not"] else "= ANY(${})" if match["list"] else "${}"
        return form.format(len(binders))

    text = _HINT.sub("", _PLACEHOLDER.sub(numbered, statement))
    defines = statement.startswith(("CREATE", "ALTER"))
    for old, new in (_SPELLINGS | _TYPES if defines else _SPELLINGS).items():
        text = text.replace(old, new)
    return text.encode(), binders


def _plain(value: Any) -> _Bound:
    if value is None:
        return _UNKNOWN, None
    if isinstance(value, str):
        return _UNKNOWN, without_nul(value).encode()
    if isinstance(value, int):
        return _BIGINT, b"%d" % value
    if isinstance(value, float):
        return _DOUBLE, repr(float(value)).encode()
    return _BYTEA, bytes(memoryview(value))


def _mixed(value: Any) -> _Bound:
    plain = without_nul(value) if isinstance(value, str) else value
    return _JSONB, None if value is None else json.dumps(plain, ensure_ascii=False).encode()


def _array(listed: str, spelt: Callable[[Any], str] = str) -> _Bound:
    """Its type is left open, so that it takes that of the column."""
    # A larger number is in no column, and would be an error.
    values = (x for x in json.loads(listed) if isinstance(x, str) or -(2**63) <= x < 2**63)
    quoted = ('"' + spelt(x).replace("\\", "\\\\").replace('"', '\\"') + '"' for x in values)
    return _UNKNOWN, f"{{{','.join(quoted)}}}".encode(errors="replace")


def _mixed_array(listed: str) -> _Bound:
    return _array(listed, lambda value: json.dumps(value, ensure_ascii=False))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


class _TextLoader(Loader):
    format = pq.Format.BINARY

    def load(self, data: Any) -> str:
        return with_nul(str(data, "utf-8"))


class _Mixed(Loader):
    format = pq.Format.BINARY

    def load(self, data: Any) -> Any:
        value = json.loads(bytes(data[1:]))  # The first byte is a version.
        return with_nul(value) if isinstance(value, str) else value


class _Sum(NumericBinaryLoader):
    """PostgreSQL gives a sum or a mean of integers as a decimal number."""

    def load(self, data: Any) -> Any:
        value = super().load(data)
        return int(value) if value == int(value) else float(value)

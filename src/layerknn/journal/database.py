"""Transactions on the journal's file, for any number of threads and processes."""

import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from layerknn.core.errors import Error
from layerknn.journal import schema

PATIENCE_SECONDS = 30.0
# Stands for a list of any length, which is bound as one parameter by `listed`.
LISTED = "(SELECT value FROM json_each(?))"
_LOG_BYTES = 2**22
_OPEN: "WeakSet[Database]" = WeakSet()


class Locked(Error):
    """Another process kept the journal to itself for too long."""


class _Connection(sqlite3.Connection):
    """Knows its file and its settings, so that a short transaction need not repeat those."""

    def __init__(self, path: Path, patience: float) -> None:
        super().__init__(path, patience, isolation_level=None, check_same_thread=False)
        self.inode: int | None = None
        self._pragmas: dict[str, object] = {}

    def set(self, pragma: str, value: object) -> None:
        if self._pragmas.get(pragma) != value:
            self.execute(f"PRAGMA {pragma} = {value}")
            self._pragmas[pragma] = value


class Database:
    """Lends connections. A file that does not exist reads as empty, and a write makes it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._idle: list[_Connection] = []
        _OPEN.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)

    def __del__(self) -> None:
        self.close()

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """One consistent view, which holds up no writer."""
        if not self.path.exists():
            with closing(sqlite3.connect(":memory:", isolation_level=None)) as empty:
                _create(empty)
                yield empty
            return
        with self._lent(PATIENCE_SECONDS) as connection:
            connection.execute("BEGIN")
            yield connection
            connection.execute("COMMIT")

    @contextmanager
    def writing(
        self, durable: bool = True, patience: float = PATIENCE_SECONDS
    ) -> Iterator[sqlite3.Connection]:
        """Commits if the block succeeds. That outlasts a crash and, if `durable`, a power cut."""
        with self._lent(patience) as connection:
            connection.set("synchronous", "FULL" if durable else "NORMAL")
            connection.execute("BEGIN IMMEDIATE")
            yield connection
            connection.execute("COMMIT")
        with suppress(Error, OSError):  # The commit stands, and the next writer tries again.
            if Path(f"{self.path.resolve()}-wal").stat().st_size > _LOG_BYTES:
                self._checkpoint()

    def scrub(self) -> bool:
        """Empties the write-ahead log, which holds copies of what was deleted. False if busy."""
        with self._lent(PATIENCE_SECONDS) as connection:
            return not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]

    def close(self) -> None:
        """Closes the connections that nobody is using."""
        while idle := self._pop():
            idle.close()

    def _checkpoint(self) -> None:
        """Copies the log into the file while nobody can write.

        Before SQLite 3.51.3, an automatic checkpoint can lose a commit that restarts the log at the
        same instant. Among many writers it may also never catch up, so that the log keeps growing.
        """
        with self._lent(0) as lock, self._lent(0) as other:
            lock.execute("BEGIN IMMEDIATE")
            other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            lock.execute("COMMIT")

    @contextmanager
    def _lent(self, patience: float) -> Iterator[_Connection]:
        try:
            connection = self._connection(patience)
            try:
                connection.set("busy_timeout", int(patience * 1000))
                yield connection
            except BaseException:
                connection.close()
                raise
            self._idle.append(connection)
        except sqlite3.Error as error:
            raise _refusal(self.path, error) from error

    def _connection(self, patience: float) -> _Connection:
        while idle := self._pop():
            # Writes to a file that was deleted or replaced would succeed, and be lost.
            if idle.inode == self._inode():
                return idle
            idle.close()
        connection = _Connection(self.path, patience)
        try:
            _prepare(connection, self.path, patience)
        except BaseException:
            connection.close()
            raise
        connection.inode = self._inode()
        return connection

    def _pop(self) -> _Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _inode(self) -> int | None:
        try:
            return self.path.stat().st_ino
        except OSError:
            return None


def listed(values: Iterable[Any]) -> str:
    """The parameter for `LISTED`."""
    return json.dumps([x if isinstance(x, str) else int(x) for x in values])


def setting(connection: sqlite3.Connection, name: str) -> Any:
    return connection.execute("SELECT value FROM settings WHERE name = ?", [name]).fetchone()[0]


def put(connection: sqlite3.Connection, name: str, value: Any) -> None:
    connection.execute("UPDATE settings SET value = ? WHERE name = ?", [value, name])


def count_on(connection: sqlite3.Connection, name: str, count: int) -> int:
    """Takes `count` numbers from a counter, and returns the first."""
    last = setting(connection, name)
    put(connection, name, last + count)
    return last + 1


def _prepare(connection: sqlite3.Connection, path: Path, patience: float) -> None:
    if _is_new(connection, path):
        _use_log(connection, patience)
        connection.execute("BEGIN IMMEDIATE")
        if _is_new(connection, path):
            _create(connection)
        connection.execute("COMMIT")
    # Otherwise an erased input would stay readable in the file's free space.
    connection.execute("PRAGMA secure_delete = ON")
    # On macOS, a plain fsync leaves a commit in the drive's cache.
    connection.execute("PRAGMA fullfsync = ON")
    connection.execute("PRAGMA wal_autocheckpoint = 0")
    connection.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES}")


def _use_log(connection: sqlite3.Connection, patience: float) -> None:
    """SQLite does not wait for this lock itself when two processes want it at once."""
    end = time.monotonic() + patience
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > end:
                raise
            time.sleep(0.01)


def _is_new(connection: sqlite3.Connection, path: Path) -> bool:
    application, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and application != schema.APPLICATION:
        raise Error(f"{path} is a database, but not a layerknn journal. Check the path.")
    if version > schema.VERSION:
        raise Error(
            f"{path} has journal format {version}, and this layerknn reads up to "
            f"{schema.VERSION}. Upgrade layerknn."
        )
    return not tables


def _create(connection: sqlite3.Connection) -> None:
    for statement in schema.TABLES:
        connection.execute(statement)


def _refusal(path: Path, error: sqlite3.Error) -> Error:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        return Locked(f"The journal {path} is locked by another process. Try again later.")
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return Error(
            f"{path} is damaged or is not a journal ({error}). Restore it from a copy, or move it "
            "away to start a new one."
        )
    return Error(
        f"Cannot use the journal {path}: {error}. Check that its folder exists, and the free space "
        "and the permissions there."
    )


def _close_all() -> None:
    for database in list(_OPEN):
        database.close()


if hasattr(os, "register_at_fork"):
    # A child that inherits a connection believes that it holds the parent's locks.
    os.register_at_fork(before=_close_all)

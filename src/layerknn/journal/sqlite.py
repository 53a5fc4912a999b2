"""A journal in an SQLite file: its transactions and migration, for any threads and processes."""

import os
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakSet

from layerknn.core import files
from layerknn.core.errors import Error, Option
from layerknn.journal import database, schema

_APPLICATION = int.from_bytes(b"lknn")
_LOG_BYTES = 2**22
_OPEN: "WeakSet[Sqlite]" = WeakSet()
# Closing a file releases all of this process's locks on it, so no thread connects meanwhile.
_CREATING = threading.Lock()


class _SqliteConnection(sqlite3.Connection):
    """Knows its file and its settings, so that a short transaction need not repeat those."""

    def __init__(self, name: Path | str, uri: bool = False) -> None:
        patience = database.PATIENCE_SECONDS
        super().__init__(name, patience, isolation_level=None, check_same_thread=False, uri=uri)
        self.inode: int | None = None
        self.log = Path()
        self._pragmas: dict[str, object] = {}

    def set(self, pragma: str, value: object) -> None:
        if self._pragmas.get(pragma) != value:
            self.execute(f"PRAGMA {pragma} = {value}")
            self._pragmas[pragma] = value

    def stream(self, query: str) -> sqlite3.Cursor:
        return self.execute(query)

    def settings(self, *names: str) -> dict[str, Any]:
        query = f"SELECT name, value FROM settings WHERE name IN ({', '.join('?' * len(names))})"
        return dict(self.execute(query, names))

    def now(self) -> float:
        return time.time()

    def used(self) -> int:
        pages, free, size = (
            self.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        return (pages - free) * size


class Sqlite:
    """The `Database` in one file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._idle: list[_SqliteConnection] = []
        self._reader = threading.local()
        _OPEN.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)

    def __del__(self) -> None:
        self.close()

    def exists(self) -> bool:
        return self.path.exists()

    @contextmanager
    def reading(self) -> Iterator[database.Connection]:
        if shared := getattr(self._reader, "connection", None):
            yield shared
            return
        writable = os.access(self.path, os.F_OK) and not _is_read_only(self.path)
        with self._lent(database.PATIENCE_SECONDS) if writable else self._untouched() as connection:
            self._begin(connection, "BEGIN")
            self._reader.connection = connection
            try:
                yield connection
            finally:
                self._reader.connection = None
            connection.execute("COMMIT")

    @contextmanager
    def writing(self, durable: bool = True, moved: bool = False) -> Iterator[database.Connection]:
        with self._lent(database.PATIENCE_SECONDS) as connection:
            connection.set("synchronous", "FULL" if durable else "NORMAL")
            self._begin(connection, "BEGIN IMMEDIATE")
            if not moved:
                database.refuse_moved(connection, self.path)
            yield connection
            connection.execute("COMMIT")
        with suppress(Error, OSError):  # The commit stands, and the next writer tries again.
            if connection.log.stat().st_size > _LOG_BYTES:
                self._checkpoint()

    def scrub(self) -> bool:
        """Writes the file anew and empties its log. False if a reader keeps the log in use.

        Overwriting deleted rows is not enough, since SQLite leaves old copies where it moves rows.
        """
        with self._lent(database.PATIENCE_SECONDS) as connection:
            connection.set("synchronous", "FULL")
            connection.execute("VACUUM")
            return not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]

    def close(self) -> None:
        while idle := self._pop():
            idle.close()

    @property
    def _log(self) -> Path:
        return Path(f"{self.path.resolve()}-wal")

    def _begin(self, connection: _SqliteConnection, statement: str) -> None:
        """Another process may have migrated the file since the connection was made."""
        connection.execute(statement)
        schema.refuse_newer(connection.execute("PRAGMA user_version").fetchone()[0], self.path)

    @contextmanager
    def _untouched(self) -> Iterator[_SqliteConnection]:
        """Reads a missing or read-only file. An older format is migrated in a private copy."""
        # SQLite keeps a database without a name in a file that nobody else can open.
        with _worded(self.path), closing(_SqliteConnection("")) as private:
            if self.path.exists():
                with self._read_only() as source:
                    if _version(source, self.path) == len(schema.MIGRATIONS):
                        yield source
                        return
                    source.backup(private)
            _migrate(private, self.path)
            yield private

    @contextmanager
    def _read_only(self) -> Iterator[_SqliteConnection]:
        """Without a log nobody has the file open, and SQLite need not make one if it is told so."""
        idle, modified = not self._log.exists(), self.path.stat().st_mtime_ns
        address = f"{self.path.absolute().as_uri()}?mode=ro&immutable={idle:d}"
        with closing(_SqliteConnection(address, uri=True)) as connection:
            yield connection
        if idle and modified != self.path.stat().st_mtime_ns:
            raise Error(f"Another process has written to {self.path} meanwhile. Try again.")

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
    def _lent(self, patience: float) -> Iterator[_SqliteConnection]:
        with _worded(self.path):
            connection = self._connection()
            try:
                connection.set("busy_timeout", int(patience * 1000))
                yield connection
            except BaseException:
                connection.close()
                raise
            self._idle.append(connection)

    def _connection(self) -> _SqliteConnection:
        while idle := self._pop():
            # Writes to a file that was deleted or replaced would succeed, and be lost.
            if idle.inode == self._inode():
                return idle
            idle.close()
        # SQLite gives -wal and -shm the permissions of the file, and words any failure below.
        with _CREATING, suppress(OSError):
            files.create(self.path.resolve())
        connection = _opened(self.path)
        connection.inode, connection.log = self._inode(), self._log
        return connection

    def _pop(self) -> _SqliteConnection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _inode(self) -> int | None:
        try:
            return self.path.stat().st_ino
        except OSError:
            return None


@contextmanager
def empty() -> Iterator[_SqliteConnection]:
    """A new journal in memory."""
    with closing(_SqliteConnection(":memory:")) as connection:
        _migrate(connection, Path())
        yield connection


@cache
def tables() -> dict[str, dict[str, str]]:
    """The type of each column of each table of today's format. That of a mixed one is empty."""
    found: dict[str, dict[str, str]] = {}
    with empty() as connection:
        for table, column, kind in connection.execute(
            "SELECT x.name, y.name, y.type FROM sqlite_master AS x, pragma_table_info(x.name) AS y "
            "WHERE x.type = 'table' AND x.name != 'sqlite_sequence'"
        ):
            found.setdefault(table, {})[column] = kind
    return found


def _opened(path: Path) -> _SqliteConnection:
    """A connection to a journal in today's format.

    Release 2.0 reads the format only when it connects, and would go on writing its own rows into a
    migrated file. So its journal is migrated only while nobody else has it open.
    """
    end = time.monotonic() + database.PATIENCE_SECONDS
    while True:
        with ExitStack() as stack:
            connection = stack.enter_context(closing(_SqliteConnection(path)))
            if _version(connection, path) != 1:
                _prepare(connection, path)
                stack.pop_all()
                return connection
            if _shut_out_others(connection):
                _prepare(connection, path)
                continue
        if time.monotonic() > end:
            raise Error(
                f"{path} is from release 2.0, and cannot be migrated while another program has it "
                "open. Stop that program, such as a server or review app of that release, and try "
                "again."
            )
        # Processes that start together must not keep meeting.
        time.sleep(secrets.randbelow(100) / 1000)


def _shut_out_others(connection: _SqliteConnection) -> bool:
    """Keeps the file to itself until it is closed. False if another has it open, even idly."""
    connection.set("busy_timeout", 0)
    connection.set("locking_mode", "EXCLUSIVE")
    try:
        connection.execute("BEGIN EXCLUSIVE")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
            raise
        return False
    connection.execute("COMMIT")
    return True


def _prepare(connection: _SqliteConnection, path: Path) -> None:
    if not _version(connection, path):
        _use_log(connection)
    # Otherwise what made room for newer records would stay readable in the file's free space.
    connection.execute("PRAGMA secure_delete = ON")
    # On macOS, a plain fsync leaves a commit in the drive's cache.
    connection.execute("PRAGMA fullfsync = ON")
    connection.execute("PRAGMA wal_autocheckpoint = 0")
    connection.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES}")
    _migrate(connection, path)


def _migrate(connection: _SqliteConnection, path: Path) -> None:
    """Takes each missing step in a transaction of its own, together with its version number."""
    while _version(connection, path) < len(schema.MIGRATIONS):
        connection.execute("BEGIN IMMEDIATE")
        # Another process may have taken the step while this one waited for the lock.
        if (version := _version(connection, path)) < len(schema.MIGRATIONS):
            schema.MIGRATIONS[version](connection)
            connection.execute(f"PRAGMA application_id = {_APPLICATION}")
            connection.execute(f"PRAGMA user_version = {version + 1}")
        connection.execute("COMMIT")


def _use_log(connection: _SqliteConnection) -> None:
    """SQLite does not wait for this lock itself when two processes want it at once."""
    end = time.monotonic() + database.PATIENCE_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > end:
                raise
            time.sleep(0.01)


def _version(connection: _SqliteConnection, path: Path) -> int:
    """The format of a journal that this release can read, or 0 for an empty file."""
    application, version, tables = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and application != _APPLICATION:
        raise Error(f"{path} is a database, but not a layerknn journal. Check the path.")
    schema.refuse_newer(version, path)
    return version if tables else 0


def _is_read_only(path: Path) -> bool:
    return any(os.access(x, os.F_OK) and not os.access(x, os.W_OK) for x in (path, path.parent))


@contextmanager
def _worded(path: Path) -> Iterator[None]:
    """Turns SQLite's errors into ours."""
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            raise database.locked(path) from error
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise Error(
                f"{path} is damaged or is not a journal ({error}). Restore it from a copy, or "
                "move it away to start a new one."
            ) from error
        if code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN) and _is_read_only(path):
            raise Error(
                f"Cannot use the journal {path}: it is read-only. Allow writing to it and to its "
                "folder, or keep the journal elsewhere and name it with ",
                Option("journal"),
                ".",
            ) from error
        raise Error(
            f"Cannot use the journal {path}: {error}. Check that its folder exists, and the free "
            "space and the permissions there."
        ) from error


def _close_all() -> None:
    for one in list(_OPEN):
        one.close()


if hasattr(os, "register_at_fork"):
    # A child that inherits a connection believes that it holds the parent's locks.
    os.register_at_fork(before=_close_all)
    os.register_at_fork(
        before=_CREATING.acquire,
        after_in_parent=_CREATING.release,
        after_in_child=_CREATING.release,
    )

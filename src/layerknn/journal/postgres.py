"""A journal in one schema of a PostgreSQL database: its transactions, its lock and its migration.

Every write takes one advisory lock, which makes it the only writer, as in SQLite. A write is never
sent again. A connection is replaced only while its transaction has not yet written anything.

A writer that freezes loses its lock and its write once another of the same user has waited for it
in vain, and otherwise after ten minutes. Times and leases go by the database's clock.
"""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import Any
from weakref import WeakSet

from layerknn.core.errors import Error
from layerknn.journal import database, schema, sqlite
from layerknn.journal.address import Url
from layerknn.journal.postgres_connection import GROWN, LOCKED, LOST, Failure, PostgresConnection

# The connections for reading. The one thread that writes may take two more.
READERS = 4
_OPEN: "WeakSet[Postgres]" = WeakSet()
_NO_TABLE = "42P01"
# These hold for one transaction, and so also where a pooler shares the connection out.
_SETTINGS = """SELECT set_config('search_path', :schema, true),
    set_config('lock_timeout', :patience, true), set_config('layerknn.grown', '0', true),
    set_config('idle_in_transaction_session_timeout', :idle, true),
    set_config('extra_float_digits', '1', true), set_config('jit', 'off', true),
    set_config('synchronous_commit',
        replace(current_setting('synchronous_commit'), 'off', 'on'), true)"""
# A writer looks rows up by key, as SQLite does. Poor statistics must not make it read whole tables.
_LOCK = """SELECT pg_advisory_xact_lock(?), set_config('enable_seqscan', 'off', true),
    set_config('enable_hashjoin', 'off', true), set_config('enable_mergejoin', 'off', true)"""
# The server's own time-outs miss a client that freezes half-way through a message.
_EVICT = """SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND datname = current_database() AND objsubid = 1
    AND (classid::bigint << 32 | objid::bigint) = ? AND wait_event_type = 'Client'
    AND state_change < clock_timestamp() - make_interval(secs => ?)"""
# A table's files do not shrink when rows go, so the bytes of the rows are counted instead.
_COUNTER = """CREATE OR REPLACE FUNCTION layerknn_count() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN PERFORM set_config('layerknn.grown', (
        coalesce(nullif(current_setting('layerknn.grown', true), ''), '0')::bigint
        + CASE WHEN TG_OP = 'DELETE' THEN 0 ELSE pg_column_size(NEW) END
        - CASE WHEN TG_OP = 'INSERT' THEN 0 ELSE pg_column_size(OLD) END)::text, true);
    RETURN NULL; END $$"""
_STILL_SEEN = """SELECT pg_snapshot_xmin(pg_current_snapshot()) <= (:mark)::xid8 OR EXISTS (
    SELECT 1 FROM pg_stat_activity WHERE (datname = current_database() OR datname IS NULL)
    AND age(backend_xmin) >= age(xid((:mark)::xid8)))"""


class Postgres:
    """The `Database` at one URL."""

    def __init__(self, url: Url) -> None:
        self.url = url
        digest = hashlib.sha256(f"layerknn {url.schema}".encode()).digest()
        self._key = int.from_bytes(digest[:8]) >> 1
        self._ready = False
        self._forget_connections()
        _OPEN.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url,)

    def __del__(self) -> None:
        self.close()

    def exists(self) -> bool:
        if not self._ready:
            with self.reading():
                pass
        return self._ready

    @contextmanager
    def reading(self) -> Iterator[database.Connection]:
        if shared := getattr(self._thread, "view", None):
            yield shared
            return
        # Those who read may be waiting to write, so a writer must not wait for their turn.
        turn = (
            nullcontext() if getattr(self._thread, "writes", False) else self._turn(self._readers)
        )
        with turn, self._lent(self._begin_reading) as (connection, found):
            with nullcontext(connection) if found else sqlite.empty() as view:
                self._thread.view = view
                try:
                    yield view
                finally:
                    self._thread.view = None
            if found:
                _commit(connection, counted=False)

    @contextmanager
    def writing(self, durable: bool = True, moved: bool = False) -> Iterator[database.Connection]:
        """Every commit is durable here, since other machines act on it at once."""
        with self._turn(self._writer), self._lent(self._begin_writing) as (connection, _):
            if not moved:
                database.refuse_moved(connection, self.url)
            self._thread.writes = True
            try:
                yield connection
            finally:
                self._thread.writes = False
            try:
                _commit(connection)
            except Failure as failure:
                if failure.state != LOST:
                    raise
                raise Error(
                    f"The connection to the journal {self.url} was lost before the server had "
                    "confirmed a write. It has stored all of that or nothing. Answers, and inputs "
                    "with ids, are safe to send again."
                ) from failure

    def scrub(self) -> bool:
        """The server's log of changes and its backups are beyond our reach."""
        # VACUUM runs in no transaction, so its setting lasts until this session ends.
        with self._turn(self._readers), closing(PostgresConnection(self.url)) as connection:
            connection.execute("SET lock_timeout = '1s'")
            tables = (f'"{self.url.schema}".{x}' for x in sqlite.tables())
            return _outlast_readers(connection) and all(
                self._rewritten(connection, table) for table in tables
            )

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _forget_connections(self) -> None:
        """A forked child must neither use nor close its parent's."""
        self._idle: list[PostgresConnection] = []
        self._readers, self._writer = threading.Semaphore(READERS), threading.Semaphore()
        self._thread = threading.local()

    @contextmanager
    def _turn(self, turns: threading.Semaphore) -> Iterator[None]:
        if not turns.acquire(timeout=database.PATIENCE_SECONDS):
            raise Error(f"The journal {self.url} is locked by other threads. Try again later.")
        try:
            yield
        finally:
            turns.release()

    @contextmanager
    def _lent(
        self, begin: Callable[[PostgresConnection], Any]
    ) -> Iterator[tuple[PostgresConnection, Any]]:
        """A connection on which `begin` has run, and what that returned."""
        connection, begun = self._begun(begin)
        try:
            yield connection, begun
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)

    def _begun(self, begin: Callable[[PostgresConnection], Any]) -> tuple[PostgresConnection, Any]:
        """Tries once more after a lost connection, a frozen writer or a dropped journal."""
        try:
            return self._attempt(begin)
        except Failure as failure:
            if failure.state == LOST:
                self.close()  # After a restart, the others are lost as well.
            elif failure.state == _NO_TABLE:
                self._ready = False
            elif failure.state != LOCKED or not self._evicted():
                raise
        return self._attempt(begin)

    def _attempt(
        self, begin: Callable[[PostgresConnection], Any]
    ) -> tuple[PostgresConnection, Any]:
        connection = None
        with suppress(IndexError):
            connection = self._idle.pop()
        connection = connection or PostgresConnection(self.url)
        try:
            return connection, begin(connection)
        except BaseException:
            connection.close()
            raise

    def _evicted(self) -> bool:
        """Ends the session of a writer that has been silent through most of our wait for it."""
        with suppress(Error), self._lent(_ping) as (connection, _):
            silence = database.PATIENCE_SECONDS * 2 / 3
            return any(row[0] for row in connection.execute(_EVICT, (self._key, silence)))
        return False

    def _begin_reading(self, connection: PostgresConnection) -> bool:
        """Whether the journal exists."""
        if not self._ready:
            self._migrate(connection, create=False)
        if self._ready:
            self._begin(connection, writing=False)
            schema.refuse_newer(connection.begun(), self.url)
        return self._ready

    def _begin_writing(self, connection: PostgresConnection) -> None:
        if not self._ready:
            self._migrate(connection, create=True)
        self._begin(connection, writing=True)
        schema.refuse_newer(connection.begun(), self.url)

    def _begin(self, connection: PostgresConnection, writing: bool) -> None:
        # A writer must see all that was committed while it waited for the lock.
        level = "READ COMMITTED" if writing else "REPEATABLE READ READ ONLY"
        connection.execute(f"BEGIN ISOLATION LEVEL {level}")
        # A frozen writer of another user cannot be evicted. `learn` may read for hours.
        idle = "10min" if writing else "0"
        patience = f"{database.PATIENCE_SECONDS}s"
        given = {"schema": f'"{self.url.schema}"', "patience": patience, "idle": idle}
        connection.execute(_SETTINGS, given)
        if writing:
            connection.execute(_LOCK, [self._key])

    def _migrate(self, connection: PostgresConnection, create: bool) -> None:
        """Takes all missing steps in one transaction."""
        self._begin(connection, writing=False)
        version = self._version(connection)
        _commit(connection, counted=False)
        if version < len(schema.MIGRATIONS) and (version or create):
            self._begin(connection, writing=True)
            # Another server may have taken the steps while this one waited for the lock.
            if not (version := self._version(connection)):
                self._found(connection)
            if version < len(schema.MIGRATIONS):
                for step in schema.MIGRATIONS[version:]:
                    step(connection)
                _equip(connection)
                connection.execute("UPDATE layerknn SET format = ?", [len(schema.MIGRATIONS)])
            _commit(connection)
        self._ready = bool(version or create)

    def _version(self, connection: PostgresConnection) -> int:
        """The format of a journal that this release can read, or 0 for an empty schema."""
        rows = connection.execute(
            "SELECT relname::text FROM pg_class JOIN pg_namespace AS space "
            "ON space.oid = relnamespace WHERE nspname = ?",
            [self.url.schema],
        )
        if not (names := {row[0] for row in rows}):
            return 0
        if not names >= {"layerknn", "settings"}:
            raise Error(
                f'The schema "{self.url.schema}" of {self.url} has tables, but is not a layerknn '
                "journal. Name a new schema, with ?schema=NAME at the end of the URL."
            )
        (version,) = connection.execute("SELECT format FROM layerknn").fetchone()
        schema.refuse_newer(version, self.url)
        return version

    def _found(self, connection: PostgresConnection) -> None:
        # IF NOT EXISTS would still need the right to make schemas.
        query = "SELECT 1 FROM pg_namespace WHERE nspname = ?"
        if not connection.execute(query, [self.url.schema]).fetchone():
            connection.execute(f'CREATE SCHEMA "{self.url.schema}"')
        connection.execute("CREATE TABLE layerknn (format bigint NOT NULL, bytes bigint NOT NULL)")
        connection.execute("INSERT INTO layerknn (format, bytes) VALUES (0, 0)")

    def _rewritten(self, connection: PostgresConnection, table: str) -> bool:
        """False if it stays in use. Others queue behind a waiting VACUUM, so it waits briefly."""
        query = "SELECT pg_relation_filenode(?::regclass)::bigint"
        before = connection.execute(query, [table]).fetchone()
        end = time.monotonic() + database.PATIENCE_SECONDS
        while not connection.alone(f"VACUUM FULL {table}"):
            if time.monotonic() > end:
                return False
        # PostgreSQL passes over another user's table with no more than a warning.
        if connection.execute(query, [table]).fetchone() == before:
            raise Error(
                f"The erasure is not finished, since only the owner of the tables of {self.url} "
                "can write them anew. Erase the inputs again as that user."
            )
        return True


def _ping(connection: PostgresConnection) -> None:
    connection.execute("SELECT 1").fetchone()


def _commit(connection: PostgresConnection, counted: bool = True) -> None:
    if counted:
        connection.execute(f"UPDATE layerknn SET bytes = bytes + {GROWN} WHERE {GROWN} != 0")
    connection.execute("COMMIT")
    connection.send()


def _equip(connection: PostgresConnection) -> None:
    """Has the rows' bytes counted, and keeps samples of inputs out of the planner's statistics."""
    connection.execute(_COUNTER)
    for table, columns in sqlite.tables().items():
        connection.execute(
            f"CREATE OR REPLACE TRIGGER counted AFTER INSERT OR UPDATE OR DELETE ON {table} "
            "FOR EACH ROW EXECUTE FUNCTION layerknn_count()"
        )
        changes = [
            f"{x} SET STATISTICS 0" for x, y in columns.items() if y not in ("INTEGER", "REAL")
        ]
        # Vectors and previews do not get smaller, and trying takes time under the lock.
        changes += [f"{x} SET STORAGE EXTERNAL" for x, y in columns.items() if y == "BLOB"]
        if changes:
            connection.execute(f"ALTER TABLE {table} ALTER {', ALTER '.join(changes)}")


def _outlast_readers(connection: PostgresConnection) -> bool:
    """Waits until no transaction can see what has been deleted, since VACUUM would keep that."""
    (mark,) = connection.execute("SELECT pg_current_xact_id()::text").fetchone()
    end = time.monotonic() + database.PATIENCE_SECONDS
    while connection.execute(_STILL_SEEN, {"mark": mark}).fetchone()[0]:
        if time.monotonic() > end:
            return False
        time.sleep(0.05)
    return True


def _each(action: Callable[[Postgres], None]) -> None:
    for one in list(_OPEN):
        action(one)


if hasattr(os, "register_at_fork"):
    # A socket that a child inherits would keep its parent's session alive, with any lock.
    os.register_at_fork(
        before=lambda: _each(Postgres.close),
        after_in_child=lambda: _each(Postgres._forget_connections),
    )

"""Runs DuckDB, which reads and writes Parquet."""

import glob
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb

from layerknn.core.errors import Error


def database() -> duckdb.DuckDBPyConnection:
    """A connection that never fetches an extension, and leaves no file behind."""
    off = dict.fromkeys(("autoinstall_known_extensions", "autoload_known_extensions"), False)
    connection = duckdb.connect(config={**off, "threads": 1, "temp_directory": ""})
    return connection.execute("SET enable_progress_bar = false")


def literal(path: Path) -> str:
    """`path` for DuckDB, which would take a name with `*` or `[` for a pattern."""
    return glob.escape(str(path.absolute()))


def query(path: Path, sql: str) -> Iterator[tuple[Any, ...]]:
    """Streams the rows of `sql`, whose one parameter is `path`. A failure refuses the file."""
    try:
        with database() as connection, ExitStack() as stack:
            name = path
            # In a pattern, a backslash always parts folders. A link has a name without one.
            if "\\" in path.absolute().as_posix():
                name = Path(stack.enter_context(TemporaryDirectory()), "table")
                name.symlink_to(path.absolute())
            connection.execute(sql, [literal(name)])
            while rows := connection.fetchmany(256):
                yield from rows
    except duckdb.Error as error:
        said = str(error).splitlines()[0]
        raise Error(f"Cannot read {path} ({said}). Check it, or save it again.") from error

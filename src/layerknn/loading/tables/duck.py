"""Runs DuckDB, which reads and writes Parquet."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb

from layerknn.errors import Error


def database() -> duckdb.DuckDBPyConnection:
    """A connection that never fetches an extension, and leaves no file behind."""
    off = dict.fromkeys(("autoinstall_known_extensions", "autoload_known_extensions"), False)
    connection = duckdb.connect(config={**off, "threads": 1, "temp_directory": ""})
    return connection.execute("SET enable_progress_bar = false")


def literal(path: Path) -> str:
    """`path` for DuckDB, which would take a name with `*` or `[` for a pattern."""
    return glob.escape(str(path.absolute()))


def query(path: Path, sql: str, arguments: list[Any]) -> Iterator[tuple[Any, ...]]:
    """Streams the rows of `sql`. A failure refuses `path`, with DuckDB's error as its cause."""
    try:
        with database() as connection:
            connection.execute(sql, arguments)
            while rows := connection.fetchmany(256):
                yield from rows
    except duckdb.Error as error:
        said = str(error).splitlines()[0]
        raise Error(f"Cannot read {path} ({said}). Check it, or save it again.") from error

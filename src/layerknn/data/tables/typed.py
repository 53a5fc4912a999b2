"""JSON Lines and Parquet. Programs write them, so every record is a row, even one of nulls."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from layerknn.core.errors import Error
from layerknn.data.tables.duck import query
from layerknn.data.tables.lines import lines_of
from layerknn.data.tables.table import Number, Row, Table, row_error

_SURROGATE = re.compile("[\ud800-\udfff]")
# DuckDB's names for lists, structures, maps and bytes.
_NOT_PLAIN = re.compile(r"\]$|^(STRUCT|MAP|UNION|BLOB)")
_FRACTIONS = ("FLOAT", "DOUBLE", "DECIMAL")
_WHOLE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER")


@dataclass(frozen=True)
class _Cells(Sequence[str]):
    """A record's values as texts. Each is checked as it is read, so unused columns may hold any."""

    path: Path
    number: int
    header: Sequence[str]
    values: Sequence[Any]
    fractions: Collection[int] = ()

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, position: Any) -> Any:
        value = self.values[position]
        text = "" if value is None else str(value)
        if isinstance(value, list | dict):
            problem = "a list, an object or bytes. Write one text or number there."
        elif not text.isascii() and _SURROGATE.search(text):
            problem = "half of a surrogate pair, which is no character. Complete it or delete it."
        elif isinstance(value, Number) or (text and position in self.fractions):
            return Number(text)
        else:
            return text
        raise row_error(self.path, self.number, f'"{self.header[position]}" holds {problem}')


def parquet(path: Path) -> Table:
    """NaN is a missing value, as pandas means it."""
    source = "read_parquet(?, hive_partitioning = false)"
    kinds = [column[1] for column in query(path, f"DESCRIBE FROM {source}")]
    stored = list(_names(path))
    ranges = _ranges(path, stored)
    names = [*stored, *ranges]
    # pandas writes a row index that has no name under such a one.
    header = ["" if name.startswith("__index_level_") else name.strip() for name in names]
    values = (_selected(f"#{index}", kind) for index, kind in enumerate(kinds, 1))
    sql = f"SELECT {', '.join(values)} FROM {source}"
    fractions = {i for i, kind in enumerate(kinds) if kind.startswith(_FRACTIONS)}

    def rows() -> Iterator[Row]:
        for number, row in enumerate(query(path, sql), 1):
            row += tuple(steps[number - 1] for steps in ranges.values())
            yield number, _Cells(path, number, header, row, fractions)

    words = {i for i, kind in enumerate(kinds) if kind.startswith(("VARCHAR", "ENUM"))}
    numbers = fractions | {i for i, kind in enumerate(kinds) if _WHOLE.fullmatch(kind)}
    return Table(path, header, rows, words, numbers, range(len(kinds), len(names)))


def json_lines(path: Path, encoding: str | None) -> Table:
    """A blank line is no record. NaN is a missing value, as Python's `json` writes one."""
    decoder = json.JSONDecoder(
        parse_int=str,
        parse_float=Number,
        parse_constant=lambda name: None if name == "NaN" else name,
    )

    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(lines_of(path, encoding), 1):
            if not line.strip():
                continue
            try:
                record = decoder.decode(line.strip())
                yield number, {key.strip(): value for key, value in record.items()}
            except (json.JSONDecodeError, AttributeError, RecursionError) as error:
                raise Error(
                    f"{path}, row {number}: it is not a JSON object "
                    f"({getattr(error, 'msg', 'another kind of value')}). Write one whole object "
                    'on each line, like {"text": "...", "label": "..."}.'
                ) from error

    keys = list(dict.fromkeys(key for _, record in records() for key in record))
    if not keys:
        raise Error(f"{path} is empty. It needs a JSON object for each sample.")
    header = [_SURROGATE.sub("\ufffd", key) for key in keys]

    def rows() -> Iterator[Row]:
        for number, record in records():
            yield number, _Cells(path, number, header, [record.get(key) for key in keys])

    return Table(path, header, rows)


def _names(path: Path) -> Iterator[str]:
    """The columns' own names. A query would rename `label` if it came after `Label`."""
    _, *fields = query(path, "SELECT name, num_children FROM parquet_schema(?)")
    nested = 0
    for name, children in fields:
        if nested:
            nested -= 1
        else:
            yield name
        nested += children or 0


def _ranges(path: Path, stored: Collection[str]) -> dict[str, range]:
    """A named row index of even steps, for which pandas writes a note and no column."""
    notes = dict(query(path, "SELECT key, value FROM parquet_kv_metadata(?)"))
    try:
        levels = json.loads(notes[b"pandas"])["index_columns"]
        ranges = {
            str(x["name"]): range(x["start"], x["stop"], x["step"])
            for x in levels
            if isinstance(x, dict) and x["name"] is not None
        }
    except (KeyError, TypeError, ValueError):
        return {}
    # Other programs keep the note when they drop rows, and `set_index` may keep the column.
    ((count,),) = query(path, "SELECT num_rows FROM parquet_file_metadata(?)")
    return {name: x for name, x in ranges.items() if len(x) == count and name not in stored}


def _selected(column: str, kind: str) -> str:
    """The SQL for a column's texts. An empty list stands for any value that has none."""
    if _NOT_PLAIN.search(kind):
        return f"CASE WHEN {column} IS NOT NULL THEN [] END"
    if kind in ("FLOAT", "DOUBLE"):
        return f"CASE WHEN NOT isnan({column}) THEN CAST({column} AS VARCHAR) END"
    return f"CAST({column} AS VARCHAR)"

"""JSON Lines and Parquet. Programs write them, so every record is a row, even one of nulls."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from layerknn.errors import Error
from layerknn.loading.tables.duck import query
from layerknn.loading.tables.lines import lines_of
from layerknn.loading.tables.table import Row, Table, row_error

_SURROGATE = re.compile("[\ud800-\udfff]")
# DuckDB's names for lists, structures, maps and bytes.
_NOT_PLAIN = re.compile(r"\]$|^(STRUCT|MAP|UNION|BLOB)")


@dataclass(frozen=True)
class _Cells(Sequence[str]):
    """A record's values as texts. Each is checked as it is read, so unused columns may hold any."""

    path: Path
    number: int
    header: Sequence[str]
    values: Sequence[Any]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, position: Any) -> Any:
        value = self.values[position]
        text = "" if value is None else str(value)
        if isinstance(value, list | dict):
            problem = "a list, an object or bytes. Write one text or number there."
        elif not text.isascii() and _SURROGATE.search(text):
            problem = "half of a surrogate pair, which is no character. Complete it or delete it."
        else:
            return text
        raise row_error(self.path, self.number, f'"{self.header[position]}" holds {problem}')


def parquet(path: Path) -> Table:
    """NaN is a missing value, as pandas means it."""
    source = "read_parquet(?, hive_partitioning = false)"
    columns = [column[:2] for column in query(path, f"DESCRIBE FROM {source}")]
    # pandas writes its row index under such a name.
    header = ["" if name.startswith("__index_level_") else name.strip() for name, _ in columns]
    values = (_selected(f"#{index}", kind) for index, (_, kind) in enumerate(columns, 1))
    sql = f"SELECT {', '.join(values)} FROM {source}"

    def rows() -> Iterator[Row]:
        for number, row in enumerate(query(path, sql), 1):
            yield number, _Cells(path, number, header, row)

    words = [i for i, (_, kind) in enumerate(columns) if kind.startswith(("VARCHAR", "ENUM"))]
    return Table(path, header, rows, words)


def json_lines(path: Path, encoding: str | None) -> Table:
    """A blank line is no record. NaN is a missing value, as Python's `json` writes one."""
    decoder = json.JSONDecoder(
        parse_int=str, parse_float=str, parse_constant=lambda name: None if name == "NaN" else name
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


def _selected(column: str, kind: str) -> str:
    """The SQL for a column's texts. An empty list stands for any value that has none."""
    if _NOT_PLAIN.search(kind):
        return f"CASE WHEN {column} IS NOT NULL THEN [] END"
    if kind in ("FLOAT", "DOUBLE"):
        return f"CASE WHEN NOT isnan({column}) THEN CAST({column} AS VARCHAR) END"
    return f"CAST({column} AS VARCHAR)"

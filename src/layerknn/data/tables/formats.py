"""Opens a table file of any format, as a header and a stream of rows of texts.

Programs write JSON Lines, Parquet and CoNLL, which are read here, so every record is a row, even
one of nulls. The files that people type are read in `spreadsheets`.
"""

import json
import math
import re
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from layerknn.core.errors import Error, some
from layerknn.core.spans import is_tag
from layerknn.core.wording import counted, loose
from layerknn.data.settings import refuse_given
from layerknn.data.tables import spreadsheets
from layerknn.data.tables.table import (
    DELIMITED,
    WORKBOOKS,
    Number,
    Row,
    Table,
    Text,
    lines_of,
    row_error,
)

JSON_LINES = (".jsonl", ".ndjson")
CONLL = (".conll", ".conll02", ".conll03", ".iob", ".iob2", ".bio", ".bioes")
SUFFIXES = (*DELIMITED, *WORKBOOKS, *JSON_LINES, ".parquet")
_SURROGATE = re.compile("[\ud800-\udfff]")
_BATCH_ROWS = 256
_CONLL_LINES = 2_000
_CONLL_HEADERS = ("word", "words", "token", "tokens")


def open_table(
    path: Path,
    needed: Iterable[Iterable[str]],
    encoding: str | None = None,
    sheet: str | None = None,
    exact: bool = False,
) -> Table:
    """The header is the first row with the most `needed` columns, each under any of its names.

    With `exact`, texts keep their line ends.
    """
    columns, suffix = [set(map(loose, names)) for names in needed], path.suffix.lower()
    if suffix not in SUFFIXES:
        raise Error(f"Cannot tell the format of {path}. A table ends in {some(SUFFIXES, 20)}.")
    unused = ["sheet"] * (suffix not in WORKBOOKS)
    unused += ["encoding"] * (suffix not in DELIMITED + JSON_LINES)
    refuse_given({"sheet": sheet, "encoding": encoding}, unused, f"on a {suffix} file")
    if suffix in DELIMITED:
        return spreadsheets.delimited(path, columns, encoding, exact)
    if suffix in WORKBOOKS:
        return spreadsheets.workbook(path, columns, sheet)
    if suffix in JSON_LINES:
        return _json_lines(path, encoding)
    return _parquet(path)


def open_conll(path: Path, encoding: str | None) -> Table:
    """A CoNLL file as a table with a list of words, and any tags, for each text."""
    columns = ConllColumns.of(path, encoding)
    header = ["tokens", "ner_tags"][: 1 + (columns.tag is not None)]

    def rows() -> Iterator[Row]:
        for number, *lists in _conll_texts(path, encoding, columns):
            yield number, _RecordCells(path, number, header, lists[: len(header)])

    return Table(path, header, rows)


def nested(cells: Sequence[str], position: int) -> Any:
    """The list or the object that a file stores in a cell, or else None."""
    if not isinstance(cells, _RecordCells):
        return None
    value = cells.values[position]
    value = value.as_py() if isinstance(value, pa.Scalar) else value
    return _native(value) if isinstance(value, list | dict) else None


def spelling(cells: Sequence[str], position: int) -> str:
    """A cell's text. A list or an object is spelt as in JSON."""
    value = nested(cells, position)
    return cells[position] if value is None else as_json(value)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _native(value: Any) -> Any:
    """With numbers in place of their spellings."""
    if isinstance(value, dict):
        return {key: _native(x) for key, x in value.items()}
    if isinstance(value, list):
        return list(map(_native, value))
    return json.loads(value) if isinstance(value, _NonText | Number) else value


class _NonText(str):
    """The spelling of a value that the file does not store as a text."""


@dataclass(frozen=True)
class _RecordCells(Sequence[str]):
    """A record's values as texts. Each is checked as it is read, so unused columns may hold any."""

    path: Path
    number: int
    header: Sequence[str]
    values: Sequence[Any]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, position: Any) -> Any:
        value = self.values[position]
        if isinstance(value, list | dict | pa.Scalar):
            problem = "a list, an object or bytes. Write one text or number there."
        elif not (text := "" if value is None else str(value)).isascii() and _SURROGATE.search(
            text
        ):
            problem = "half of a surrogate pair, which is no character. Complete it or delete it."
        elif isinstance(value, Number):
            return value
        else:
            return Text(value) if type(value) is str else text
        raise row_error(self.path, self.number, f'"{self.header[position]}" holds {problem}')


def _json_lines(path: Path, encoding: str | None) -> Table:
    """Streams a JSON Lines file. A blank line is no record. NaN is a missing value."""
    decoder = json.JSONDecoder(
        parse_int=_NonText,
        parse_float=Number,
        parse_constant=lambda name: None if name == "NaN" else Number(name),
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
            yield number, _RecordCells(path, number, header, [record.get(key) for key in keys])

    return Table(path, header, rows)


def _parquet(path: Path) -> Table:
    """Streams a Parquet file. NaN is a missing value, as pandas means it."""
    with _parquet_file(path) as file:
        schema, ranges = file.schema_arrow, _ranges(file)
        declared = {column.path: column.logical_type.type for column in file.schema}
    names, tags = [*schema.names, *ranges], _tag_names(schema)
    # pandas writes a row index that has no name under such a one.
    header = ["" if name.startswith("__index_level_") else name.strip() for name in names]

    def records() -> Iterator[tuple[Any, ...]]:
        with _parquet_file(path) as file:
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                stored = map(_with_names, batch.columns, map(tags.get, schema.names))
                columns = zip(stored, map(declared.get, schema.names), strict=True)
                yield from zip(*(_values(*column) for column in columns), strict=True)

    def rows() -> Iterator[Row]:
        for number, record in enumerate(records(), 1):
            record += tuple(steps[number - 1] for steps in ranges.values())
            yield number, _RecordCells(path, number, header, record)

    notes = (schema.pandas_metadata or {}).get("columns", ())
    noted = {note.get("field_name"): note.get("numpy_type") for note in notes}
    kinds = (_type(x.type, declared.get(x.name), noted.get(x.name)) for x in schema)
    types = {position: kind for position, kind in enumerate(kinds) if kind}
    return Table(path, header, rows, types, range(len(schema), len(names)))


def _tag_names(schema: Any) -> dict[str, list[str]]:
    """For each column of words' tags that Hugging Face's datasets has numbered, their names."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        named = {name: x.get("feature", {}).get("names") for name, x in features.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}
    return {name: tags for name, tags in named.items() if tags and "O" in tags}


def _with_names(column: Any, names: list[str] | None) -> Any:
    if names is None:
        return column
    named = dict(enumerate(names))
    return pa.array([row and [named.get(x, str(x)) for x in row] for row in column.to_pylist()])


def _type(kind: Any, declared: str | None, noted: str | None) -> str | None:
    """A column's type as a `Schema` names it. pandas has `noted` whether it allows for gaps."""
    if pa.types.is_dictionary(kind):
        inner = _type(kind.value_type, declared, None)
        return inner and f"category[{inner}]"
    if declared in ("STRING", "ENUM"):
        return "text"
    if pa.types.is_timestamp(kind):
        return f"datetime64[{kind.unit}{f', {kind.tz}' if kind.tz else ''}]"
    if pa.types.is_duration(kind):
        return f"timedelta64[{kind.unit}]"
    if pa.types.is_integer(kind):
        return "Int64" if str(noted).startswith(("Int", "UInt")) else "int64"
    if pa.types.is_boolean(kind):
        return "boolean" if noted == "boolean" else "bool"
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return "float32" if kind == pa.float32() else "float64"
    return "date" if pa.types.is_date(kind) else None


@contextmanager
def _parquet_file(path: Path) -> Iterator[Any]:
    """The open file. Any failure to read it refuses it."""
    from pyarrow.parquet import ParquetFile

    try:
        with path.open("rb") as stream:
            # Spark's timestamps would overflow as nanoseconds.
            yield ParquetFile(
                stream, buffer_size=2**16, pre_buffer=False, coerce_int96_timestamp_unit="us"
            )
    except (pa.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise Error(f"Cannot read {path} ({cause}). Check it, or save it again.") from error


def _ranges(file: Any) -> dict[str, range]:
    """A named row index of even steps, for which pandas writes a note and no column."""
    try:
        ranges = {
            str(x["name"]): range(x["start"], x["stop"], x["step"])
            for x in file.schema_arrow.pandas_metadata["index_columns"]
            if isinstance(x, dict) and x["name"] is not None
        }
    except (KeyError, TypeError, ValueError):
        return {}
    # Other programs keep the note when they drop rows, and `set_index` may keep the column.
    count, stored = file.metadata.num_rows, file.schema_arrow.names
    return {name: x for name, x in ranges.items() if len(x) == count and name not in stored}


def _plain(column: Any, declared: str | None) -> Any:
    """A column in the type that the file `declared`, without what Arrow's notes add to that."""
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if declared in ("STRING", "ENUM", "JSON"):
        return column.cast(pa.large_string())
    return column.cast(pa.int64()) if pa.types.is_duration(column.type) else column


def _values(column: Any, declared: str | None) -> list[Any]:
    """The values for `_RecordCells`. Runs have stored these spellings as ids and categories."""
    column = _plain(column, declared)
    kind = column.type
    if declared == "UUID":
        return [x and uuid.UUID(bytes=x) for x in column.to_pylist()]
    if pa.types.is_decimal(kind):
        return [None if x is None else _decimal(x, kind) for x in column.to_pylist()]
    if pa.types.is_floating(kind):
        if kind != pa.float64():
            # Through its shortest text, or 0.1 would become 0.10000000149011612.
            column = column.cast(pa.float32()).cast(pa.string()).cast(pa.float64())
        return [None if x is None or math.isnan(x) else Number(x) for x in column.to_pylist()]
    if pa.types.is_timestamp(kind) or pa.types.is_time(kind):
        return _times(column)
    if pa.types.is_date(kind):
        return [None if np.isnat(x) else x for x in column.cast(pa.date32()).to_numpy(False)]
    if kind == pa.large_string() and declared != "JSON":
        return column.to_pylist()
    if pa.types.is_primitive(kind) or kind == pa.large_string():
        return [x and _NonText(x) for x in column.cast(pa.large_string()).to_pylist()]
    # These have no text, and are only unpacked where they are used.
    return [value if value.is_valid else None for value in column]


def _decimal(value: Any, kind: Any) -> Number:
    """A decimal with the digits of its type, which may have none before the point."""
    if kind.precision > 38:
        return Number(float(value))
    return Number(f"{value:f}".replace("0.", ".") if kind.precision == kind.scale else f"{value:f}")


def _times(column: Any) -> list[str | None]:
    """Times without trailing zeros. Those with a zone are in that one, with its offset."""
    kind = column.type
    ticks = column.view(pa.int64() if kind.bit_width == 64 else pa.int32()).to_pylist()
    digits = 3 * ("s", "ms", "us", "ns").index(kind.unit)
    zone = getattr(kind, "tz", None) and pa.scalar(0, pa.timestamp("s", kind.tz)).as_py().tzinfo

    def text(tick: int) -> str:
        seconds, fraction = divmod(tick, 10**digits)
        offset, shift = 0, ""
        if zone:
            # A time that stands for "never" may be past the years that Python has.
            local = datetime.fromtimestamp(min(max(seconds, -(10**10)), 10**11), zone)
            offset, shift = int((local.utcoffset() or timedelta()).total_seconds()), f"{local:%z}"
            shift = f"{shift[:3]}:{shift[3:5]}".removesuffix(":00")
        day, _, clock = str(np.datetime64(seconds + offset, "s")).partition("T")
        clock += f".{fraction:0{digits}}".rstrip("0").rstrip(".")
        return _NonText(f"{day} {clock}{shift}" if pa.types.is_timestamp(kind) else clock)

    return [None if tick is None else text(tick) for tick in ticks]


@dataclass(frozen=True)
class ConllColumns:
    """How many columns a file has, and which hold the words and any tags.

    A CoNLL file has a word on each line, perhaps with its tag, and a blank line after each text.
    The words are in the first column, and the tags in the last that has any. If the first column
    numbers the words, they are in the second, with the first tags after them. Comments and
    -DOCSTART- are passed over. A file that does not end in one of `CONLL` is read so if it looks
    like one.

    Attributes:
        prefixed: Whether the tags have letters like B-, so that a bare one is a slip.
        is_plain: Whether the content alone shows that this is such a file.
    """

    width: int
    word: int
    tag: int | None
    prefixed: bool
    is_plain: bool

    @classmethod
    def of(cls, path: Path, encoding: str | None) -> Self:
        """As the first lines show them."""
        top = list(islice(_conll_lines(path, encoding), _CONLL_LINES))
        rows = [fields for _, fields in top if fields and not fields[0].startswith("#")]
        rows = rows or [fields for _, fields in top if fields]
        if not rows:
            raise Error(f"{path} is empty. It needs a word on each line.")
        width = Counter(map(len, rows)).most_common(1)[0][0]
        columns = list(zip(*(row for row in rows if len(row) == width), strict=True))
        word = int(width > 1 and all(x.isdecimal() for x in columns[0][1:]) and "1" in columns[0])
        tags = [x for x in range(word + 1, width) if 2 * sum(map(is_tag, columns[x])) >= len(rows)]
        # CoNLL-2003 has its chunks before the entities. Files that number their words have nested
        # entities after them.
        tag = tags[0 if word else -1] if tags else None
        prefixed = tag is not None and any(is_tag(x) and x != "O" for x in columns[tag])
        has_breaks = any(not fields for _, fields in top) and loose(rows[0][0]) != "text"
        is_plain = has_breaks and (tag is not None or all(len(row) == 1 for row in rows))
        return cls(width, word, tag, prefixed, is_plain)

    def is_comment(self, fields: list[str]) -> bool:
        """A word may begin with # too, as a hashtag does."""
        if not fields[0].startswith("#"):
            return False
        if len(fields) != self.width or self.word:
            return fields[0] == "#" or len(fields) > 1
        return fields[0] == "#" and not (self.tag is None or is_tag(fields[self.tag]))


def _conll_texts(
    path: Path, encoding: str | None, columns: ConllColumns
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each text's first line number, its words and its tags."""
    words: list[str] = []
    tags: list[str] = []
    first = 0
    for number, fields in _conll_lines(path, encoding):
        if not fields:
            if words:
                yield first, words, tags
            words, tags = [], []
        elif words or not columns.is_comment(fields):
            tag = _tag(path, number, fields, columns)
            if (
                not first
                and loose(fields[columns.word]) in _CONLL_HEADERS
                and not is_tag(tag or "O")
            ):
                continue
            if tag and columns.prefixed and not is_tag(tag):
                raise row_error(path, number, f"{tag!r:.40} is no tag like O or B-PER. Correct it.")
            first = first if words else number
            words.append(fields[columns.word])
            tags.append(tag)
    if words:
        yield first, words, tags


def _tag(path: Path, number: int, fields: list[str], columns: ConllColumns) -> str:
    if len(fields) != columns.width:
        raise row_error(
            path,
            number,
            f"it has {counted(len(fields), 'column')}, and the other lines {columns.width}. "
            "Complete it, or put tabs between the columns if its word has a space.",
        )
    return "" if columns.tag is None else fields[columns.tag]


def _conll_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, list[str]]]:
    """Each line's fields. Only tabs and plain spaces part them, since others may be words."""
    for number, line in enumerate(lines_of(path, encoding), 1):
        line = line.rstrip(" \t\r\n")
        if not line.strip() or line.startswith("-DOCSTART-"):
            yield number, []
        elif "\t" in line:
            yield number, [field.strip(" ") for field in re.split("\t+", line)]
        else:
            yield number, re.split(" +", line.lstrip(" "))

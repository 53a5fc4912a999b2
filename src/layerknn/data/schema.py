"""A table's features: their types, which a build settles, and their values by those types.

A type is a name that a manifest can hold. It is `text`, `date`, `digits[5]` for codes of that
length with leading zeros, or pandas' name for numbers, truth values, times or durations.
`category[TYPE]` and `object[TYPE]` say that the model gets such values in that kind of column.

Cells that a file stores as numbers count by their value, and true and false among numbers as 1 and
0. Where no text proves the decimal mark, the training file's holds if the separator is the same.
Dates and words prove nothing. 1067 is refused where the run has codes like 01067, since a
spreadsheet has probably dropped the zero. When only the cells can tell, NA, N/A and None are
categories among words, unless the file also has them among numbers.
"""

import datetime
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from layerknn.core.errors import Error, Option, warn
from layerknn.core.samples import is_gap
from layerknn.core.wording import loose
from layerknn.data.settings import Settings
from layerknn.data.tables.table import NUMERAL, Number, Table, Text

# The usual spellings of a missing value, which pandas knows too.
GAPS = frozenset(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"])
# ISO 8601 is the one spelling of a time that cannot be misread.
TIME = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(Z|[+-]\d\d(?::?\d\d)?)?)?")
_HELD = re.compile(r"(category|object)\[(.+)\]")
_OF_OBJECTS = {
    "boolean": "object[bool]",
    "integer": "int64",
    "integer-na": "float64",
    "floating": "float64",
    "mixed-integer-float": "float64",
    "decimal": "float64",
    "date": "date",
}


@dataclass(frozen=True)
class Schema:
    """What is known of a table's features.

    Attributes:
        types: The type of each column.
        words: For a column of texts, those of `GAPS` that are values in it.
        mark: The decimal mark that the training file proved, and `separator` is that file's.
        numeric: Whether all columns are floats, whatever their names, as in a run on arrays.
        derived: Whether it stands for release 2.0, which took JSON's "NA" for a gap too.
    """

    types: Mapping[str, str] = field(default_factory=dict)
    words: Mapping[str, Sequence[str]] = field(default_factory=dict)
    mark: Literal[".", ","] | None = None
    separator: str | None = None
    numeric: bool = False
    derived: bool = False

    @classmethod
    def of(cls, columns: Iterable[tuple[Any, Any]]) -> Self:
        """That of typed columns, each with its name. One without any value tells nothing."""
        types, words = {}, {}
        for name, values in columns:
            column = values if isinstance(values, pd.Series) else pd.Series(values)
            if (found := type_of(column)) is None:
                continue
            types[str(name)] = found
            if is_text(found):
                # Where the model knows both, an empty cell is the gap.
                possible = GAPS - {""} if column.hasnans else GAPS
                if kept := sorted(possible & {x for x in column.tolist() if isinstance(x, str)}):
                    words[str(name)] = kept
        return cls(types, words)

    @classmethod
    def stored(cls, settings: Settings, description: Any = None) -> Self:
        """That of a run. Release 2.0 stored none, so it follows from what its runs do have.

        Those of the command line list their columns of words, and all others are floats. Those of
        Python have their probe's `description` of a data frame or an array.
        """
        # A probe describes the inputs, and then the originals.
        probed = description and description["parts"][0][1]
        if settings.column_types is not None:
            schema = cls(settings.column_types, settings.category_words or {})
        elif settings.input_kind == "features":
            texts, names = settings.category_columns or (), settings.feature_columns or ()
            schema = cls({x: "text" if x in texts else "float64" for x in names}, derived=True)
        elif isinstance(probed, Mapping) and probed.get("kind") == "frame":
            schema = cls.of((name, _probed(kind, x)) for name, kind, x in probed["columns"])
            # A few made-up values do not show how long a code has to be.
            types = {x: re.sub(r"digits\[\d+\]", "text", y) for x, y in schema.types.items()}
            schema = replace(schema, types=types)
        else:
            schema = cls(numeric=(probed or {}).get("dtype", "object") != "object")
        return replace(schema, mark=settings.decimal_mark, separator=settings.separator)

    def into(self, settings: Settings) -> Settings:
        """`settings` with this schema."""
        return replace(
            settings,
            column_types=dict(self.types) or None,
            category_words={name: list(x) for name, x in self.words.items()} or None,
            decimal_mark=self.mark,
            separator=self.separator if self.mark else None,
        )

    def named(self, names: Sequence[str]) -> Self:
        """For columns under these `names`. As many columns that are all new count by position."""
        if self.numeric:
            return replace(self, types=dict.fromkeys(names, "float64"))
        similar = {loose(name): name for name in self.types}
        own = {x: x if x in self.types else similar.get(loose(x), "") for x in names}
        if len(names) == len(self.types) and not any(own.values()):
            own = dict(zip(names, self.types, strict=True))
        types = {name: self.types[x] for name, x in own.items() if x}
        words = {name: self.words[x] for name, x in own.items() if x in self.words}
        return replace(self, types=types, words=words)


def type_of(column: pd.Series) -> str | None:
    """The type of a column in memory, if it shows one."""
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return f"category[{plain(type_of(dtype.categories.to_series()) or 'text')}]"
    if dtype.kind in "biuf":
        # A later number may not fit a narrow integer.
        widest = {"b": "bool", "i": "int64", "u": "int64"}.get(dtype.kind)
        name = widest or ("float32" if str(dtype).lower() == "float32" else "float64")
        nullable = "boolean" if name == "bool" else name.capitalize()
        return name if isinstance(dtype, np.dtype) else nullable
    if not len(present := column.dropna()):
        return None
    inferred = pd.api.types.infer_dtype(present)
    if inferred in _OF_OBJECTS:
        return _OF_OBJECTS[inferred]
    if dtype.kind == "m":
        return f"timedelta64[{column.dt.unit}]"
    if dtype.kind == "M" or inferred == "datetime":
        first = pd.Timestamp(present.iloc[0])
        return time_type(first.unit, first.tzinfo)
    return text_type(present.unique()) if inferred == "string" else "text"


def time_type(unit: str, zone: Any) -> str:
    """The type of times in a `zone`, which may be None."""
    return f"datetime64[{unit}, {pa.timestamp(unit, zone).tz}]" if zone else f"datetime64[{unit}]"


def text_type(texts: Iterable[str]) -> str:
    """`digits[N]` if all are codes of N digits, and some would be shorter as numbers."""
    lengths, padded = set(), False
    for text in texts:
        lengths.add(len(text))
        if not text.isdecimal() or len(lengths) > 1:
            return "text"
        padded |= is_padded(text)
    return f"digits[{lengths.pop()}]" if padded else "text"


def is_padded(text: str) -> bool:
    """Whether `text` is digits that would lose a zero as a number."""
    return len(text) > 1 and text[0] == "0" and text.isdecimal()


def plain(kind: str) -> str:
    """The type of the values, whatever kind of column holds them."""
    return held[2] if (held := _HELD.fullmatch(kind)) else kind


def is_text(kind: str) -> bool:
    return plain(kind).startswith(("text", "digits"))


def are_times(column: pd.Series) -> bool:
    """Whether a column holds points in time, as such or written out."""
    present = [x for x in column.head(64) if not is_gap(x)] or column.dropna().head(64).tolist()
    written = (isinstance(x, str) and TIME.fullmatch(x) for x in present)
    timed = all(isinstance(x, datetime.date) for x in present) or all(written)
    return column.dtype.kind == "M" or (bool(present) and timed)


def column_of(values: Sequence[Any], kind: str) -> Any:
    """`values`, with NaN for each gap, as a column of this type."""
    inner, found = plain(kind), pd.Series(values, dtype=object)
    if kind.startswith("category"):
        if found.isna().all():  # XGBoost fails on a column without any category.
            return pd.Categorical(found, ["" if is_text(inner) else 0])
        return pd.Categorical(found, column_of(found.dropna().tolist(), inner).unique())
    if kind != inner or is_text(kind) or kind == "date":
        return found
    is_whole = kind.lower() == "int64"
    unfit = is_whole and any(isinstance(x, float) and x == x for x in values)
    dtype: Any = float if unfit or (lacks_gaps(kind) and found.hasnans) else kind
    return found.astype(dtype)


def lacks_gaps(kind: str) -> bool:
    """Whether one gap turns a whole column of this type into floats."""
    return kind in ("int64", "bool")


def _probed(dtype: Any, values: list[Any]) -> pd.Series:
    """A column of a probe's description, which has pandas' name for its type and JSON's values."""
    try:
        return pd.Series(
            [0] if dtype.startswith(("datetime", "timedelta")) else values, dtype=dtype
        )
    except (TypeError, ValueError):  # pandas cannot read every name that it writes.
        return pd.Series([], dtype=object)


# A point or a comma that cannot be one between thousands.
_DECIMAL = {
    mark: re.compile(rf"[{mark}](?!\d{{3}}\b)\d|(?:(?<![\d.,])0|\d{{4}})[{mark}]\d")
    for mark in ".,"
}
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,' ])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_WHOLE = re.compile(r"[+-]?\d+")
_TRUTH = {"true": True, "false": False}
# People also name categories so. Only programs write the other spellings of a gap.
_WORDS = {"NA", "N/A", "n/a", "None"}
_LARGEST = float(np.finfo(np.float32).max)
_NO_NUMBER = "is not a number. Correct or clear it."
_AMBIGUOUS = "may be a fraction or have a separator of thousands. Write 1234, or 1.2340."


@dataclass(frozen=True)
class Features:
    """The columns at `positions`. `proven` is the decimal mark that their own texts prove."""

    table: Table
    names: Sequence[str]
    positions: Sequence[int]
    proven: Literal[".", ","] | None
    schema: Schema = field(default_factory=Schema)

    @classmethod
    def of(cls, table: Table, names: Sequence[str] | None, others: Collection[int | None]) -> Self:
        """Finds `names` in any order. The default is every named column but `others`."""
        others = {*others, *table.index}
        names = names or [x for i, x in enumerate(table.header) if x and i not in others]
        if not names:
            raise Error(f"{table.path} has no column of texts, image paths or numbers.")
        remedy = "The model needs all of its features."
        positions = [table.column([name], remedy) for name in names]
        return cls(table, names, positions, _mark(table, positions))

    @cached_property
    def mark(self) -> str | None:
        """A file with another separator than the run's may come from another country."""
        alike = self.table.separator in (None, self.schema.separator)
        return self.proven or (self.schema.mark if alike else None)

    def vector(self, number: int, cells: Sequence[str]) -> np.ndarray:
        """One row's features for a network, float32."""
        return np.array(self._read(number, cells, [self._finite] * len(self.names)), np.float32)

    def record(self, number: int, cells: Sequence[str]) -> list[Any]:
        """One row's features by the schema, with NaN for a gap."""
        return self._read(number, cells, self._readers)

    def empty(self) -> list[str]:
        """The columns that hold nothing in any row."""
        left = dict(zip(self.positions, self.names, strict=True))
        for _, cells in self.table:
            if not (left := {i: name for i, name in left.items() if not cells[i].strip()}):
                break
        return list(left.values())

    def shown(self, cell: str) -> str:
        """The type that a cell which is no gap suggests.

        A `code` looks like a number, but would change as one. A number that is `quoted` is stored
        as a text, which it stays unless others in its column are stored as numbers.
        """
        if timed := TIME.fullmatch(cell):
            offset = timed[1] and pd.Timestamp(str(cell)).tzinfo
            return time_type("us", offset)
        if is_padded(cell):
            return "code"
        if isinstance(cell, Text):
            return "quoted" if NUMERAL.fullmatch(cell) else "text"
        if cell.lower() in _TRUTH:
            return "bool"
        if (value := self._number(cell)) is None:
            # 1,234 is meant as a number, even where nothing tells which.
            return "float64" if _GROUPED.fullmatch(cell) else "text"
        if isinstance(value, int):
            return "int64" if abs(value) < 2**63 else "code"
        return "float64"

    def _read(self, number: int, cells: Sequence[str], readers: Sequence[Any]) -> list[Any]:
        values = []
        for name, position, read in zip(self.names, self.positions, readers, strict=True):
            try:
                values.append(read(cells[position]))
            except _Unfit as error:
                problem = f'"{cells[position]:.60}" in column "{name}" '
                raise self.table.error(number, problem, *error.args) from None
        return values

    @cached_property
    def _readers(self) -> list[Callable[[str], Any]]:
        return list(map(self._reader, self.names, self.positions))

    def _reader(self, name: str, position: int) -> Callable[[str], Any]:
        kind = plain(self.schema.types.get(name, "float64"))
        read: Callable[[str], Any]
        if is_text(kind):
            digits = int(kind[7:-1]) if kind != "text" else 0
            return partial(self._text, self.schema.words.get(name, ()), digits)
        if kind.startswith("date"):
            read = partial(_time, kind)
        elif kind.startswith("timedelta"):
            read = partial(_duration, self.table.types.get(position, ""))
        elif kind.startswith("bool"):
            read = self._truth
        else:
            read = partial(self._numeric, kind.lower() == "int64")
        return lambda cell: math.nan if cell.strip() in GAPS else read(cell)

    def _text(self, words: Collection[str], digits: int, cell: str) -> Any:
        declared = isinstance(cell, Text)
        if declared and self.schema.derived:
            declared = bool(cell.strip()) and bool(self.table.types)
        if cell.strip() in GAPS and cell.strip() not in words and not declared:
            return math.nan
        if cell.isdecimal() and len(cell) < digits and not declared:
            raise _Unfit(
                f"is shorter than the run's codes of {digits} digits. A spreadsheet may have "
                "dropped its zeros: import that column as text."
            )
        return str(cell)

    def _truth(self, cell: str) -> bool:
        if (value := self._number(cell)) not in (0, 1):
            raise _Unfit("is neither true nor false. Correct or clear it.")
        return bool(value)

    def _numeric(self, whole: bool, cell: str) -> float:
        # Among whole numbers, or after decimal commas, 1.234 cannot pass for a fraction.
        doubtful = not self.mark and (whole or self.schema.mark == ",")
        if doubtful and not isinstance(cell, Number) and _GROUPED.fullmatch(cell.strip()):
            raise _Unfit(_AMBIGUOUS)
        if (value := self._number(cell)) is None:
            raise _Unfit(_AMBIGUOUS if _GROUPED.fullmatch(cell.strip()) else _NO_NUMBER)
        fits = whole and abs(value) < 2**63 and value == int(value)
        return int(value) if fits else float(value)

    def _finite(self, cell: str) -> float:
        if (value := self._number(cell)) is None or not abs(value) <= _LARGEST:
            raise _Unfit(
                "is not a plain number. Write it like 1234.5, with no unit or thousands separator. "
                "If the column is no feature, list the features with ",
                Option("feature_columns"),
                ".",
            )
        return self._numeric(False, cell) if self.schema.mark == "," else value

    def _number(self, cell: str) -> float | None:
        """An integer if it is written as one."""
        if isinstance(cell, Number):
            return float(cell)
        cell = unicodedata.normalize("NFKC", cell).strip().replace("−", "-")
        if self.mark and (grouped := _GROUPED.fullmatch(cell)) and grouped[1] != self.mark:
            cell = cell.replace(grouped[1], "")
        if len(cell) < 300 and _WHOLE.fullmatch(cell):
            return int(cell)
        try:
            # Python alone takes 1_2 for a number.
            value = float(cell.replace(self.mark or ".", ".").replace("_", "?"))
        except ValueError:
            return _TRUTH.get(cell.lower())
        return None if math.isnan(value) else value


class _Unfit(Exception):
    """Says why a cell is not of its column's type, as the rest of a sentence."""


def _time(kind: str, cell: str) -> Any:
    zone = kind.partition(", ")[2].removesuffix("]") or None
    try:
        if re.fullmatch(r"\d{12,13}", cell):  # The milliseconds that pandas writes to JSON.
            time = pd.Timestamp(int(cell), unit="ms", tz=zone)
        elif TIME.fullmatch(cell.strip()):
            time = pd.Timestamp(str(cell).strip())
        else:
            raise _Unfit("is not a date like 2025-01-31 or 2025-01-31 14:30:00. Write it so.")
        if time.tzinfo and not zone:
            raise _Unfit("has a time zone, and the run's times have none. Write it without.")
        # A workbook cannot hold a zone, so a time without one is in the run's.
        time = time.tz_convert(zone) if time.tzinfo else time.tz_localize(zone, "NaT", "NaT")
    except ValueError as error:
        raise _Unfit(f"is no time ({error}). Correct it.") from None
    if time is pd.NaT:
        raise _Unfit(f"falls into a change of the clocks in {zone}. Add its offset, like +01:00.")
    return time.date() if kind == "date" else time


def _duration(declared: str, cell: str) -> Any:
    if declared.startswith("timedelta"):  # Parquet counts in its type's unit.
        return pd.to_timedelta(np.array([int(cell)], declared))[0]
    try:
        if not NUMERAL.fullmatch(cell):
            return pd.Timedelta(str(cell))
    except ValueError:
        pass
    raise _Unfit("is not a duration like 1 days 02:30:00. Write it so.")


def _mark(table: Table, positions: Sequence[int]) -> Literal[".", ","] | None:
    """The decimal mark that the numbers in text prove. Those stored as numbers prove nothing."""
    written = [x for x in positions if is_text(table.types.get(x, "text"))]
    has_commas = False
    for _, cells in table if written else ():
        texts = (cells[position] for position in written)
        marked = (x.strip() for x in texts if ("." in x or "," in x) and not isinstance(x, Number))
        numbers = "\t".join(filter(NUMERAL.fullmatch, marked))
        if _DECIMAL["."].search(numbers):
            return "."
        has_commas = has_commas or bool(_DECIMAL[","].search(numbers))
    return "," if has_commas else None


@dataclass
class _CellCounts:
    """What the cells of one column look like.

    Attributes:
        shown: How many of them suggest each type.
        gaps: The spellings of a gap among them, and `words` those that the file stores as texts.
        codes: A few of its texts, which stand for all in `text_type`.
        odd: The place and the content of the first that is no number.
    """

    declared: str | None = None
    shown: Counter[str] = field(default_factory=Counter)
    gaps: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    codes: dict[tuple[int, bool], str] = field(default_factory=dict)
    odd: str = ""

    def add(self, part: Features, number: int, cell: str) -> None:
        if (text := cell.strip()) in GAPS:
            (self.words if isinstance(cell, Text) else self.gaps).add(str(text))
            return
        try:
            shown = self.declared or part.shown(text)
        except ValueError:  # It only has the form of a time.
            shown = "text"
        self.shown[shown] += 1
        self.codes.setdefault((text.isdecimal() and len(text), is_padded(text)), text)
        if shown == "text" and not self.odd and not self.declared:
            self.odd = f'{part.table.path}, row {number}: "{cell:.60}"'

    def kind(self) -> str:
        shown = set(self.shown) or {self.declared or ("text" if self.words - {""} else "float64")}
        if all(x.startswith("datetime") for x in shown) and len(shown) > 1:
            # Summer time changes the offset.
            return time_type("us", "UTC") if all("," in x for x in shown) else "text"
        if len(shown) > 1:
            shown = {"float64" if shown <= {"bool", "int64", "float64", "quoted"} else "text"}
        if (kind := shown.pop()) in ("code", "quoted") or is_text(kind):
            text = text_type(self.codes.values())
            return f"category[{text}]" if kind.startswith("category") else text
        # These are the types in which pandas gave the model such a column.
        gapped = {"int64": "float64", "bool": "object[bool]"} if self.gaps | self.words else {}
        return gapped.get(kind, kind)


def settled(parts: Sequence[Features], known: Schema, mixed: bool) -> Schema:
    """The schema of one table in `parts`. Its cells decide only what is not `known`.

    Unless features may be `mixed`, they are all numbers, and only the decimal mark counts.
    """
    names, first = parts[0].names, next((x for x in parts if x.proven), None)
    if first and not known.mark:
        known = replace(known, mark=first.proven, separator=first.table.separator)
    known = known.named(names)
    found = {name: _CellCounts() for name in names if mixed and name not in known.types}
    for part in (replace(part, schema=known) for part in parts if found):
        columns = [(found[x], i) for x, i in zip(names, part.positions, strict=True) if x in found]
        for counts, position in columns:
            counts.declared = part.table.types.get(position)
        for number, cells in part.table:
            for counts, position in columns:
                counts.add(part, number, cells[position])
    kinds = {name: counts.kind() for name, counts in found.items()}
    words = dict(_words(found, [name for name in kinds if is_text(kinds[name])]))
    every = {**known.types, **kinds}
    ordered = {name: every[name] for name in names if name in every}
    return replace(known, types=ordered, words={**known.words, **words})


def _words(found: dict[str, _CellCounts], texts: list[str]) -> Iterator[tuple[str, list[str]]]:
    """The spellings of a gap that are values in the columns of `texts`."""
    # A program that writes NA for a missing number does so for a missing text too.
    gaps = {gap for name, counts in found.items() if name not in texts for gap in counts.gaps}
    for name in texts:
        counts = found[name]
        if counts.odd and 2 * (counts.shown["int64"] + counts.shown["float64"]) > sum(
            counts.shown.values()
        ):
            warn(
                f'{counts.odd} is no number, so the model gets all of the column "{name}" as '
                "words. If it holds numbers, correct or clear such cells."
            )
        assumed = (counts.gaps & _WORDS) - gaps
        if assumed and "" not in counts.gaps:
            warn(
                f'In the column "{name}", "{min(assumed)}" is read as a category. If it stands '
                "for a missing value, clear such cells."
            )
        if kept := assumed | (counts.words - counts.gaps):
            yield name, sorted(kept)

"""The types of a table's features. A build settles them, and every later file is read by them.

A type is a name that a manifest can hold. It is `text`, `date`, `digits[5]` for codes of that
length with leading zeros, or pandas' name for numbers, truth values, times or durations.
`category[TYPE]` and `object[TYPE]` say that the model gets such values in that kind of column.
"""

import datetime
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from layerknn.core.samples import is_gap
from layerknn.core.wording import loose
from layerknn.data.settings import Settings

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

"""An input's side data: its segment, when it arose, and a second model's reply in a column.

It says nothing to the model, so it is taken off a batch before that gets there.
"""

import difflib
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Self

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.errors import ArgumentError, Either, some
from layerknn.core.tasks import Place
from layerknn.core.wording import loose
from layerknn.data import times
from layerknn.data.batches import RAW_KEYS, Batch, batch_of
from layerknn.data.files import FileBatches
from layerknn.data.layout import table_of
from layerknn.data.records import Samples
from layerknn.data.schema import GAPS
from layerknn.data.streams import Data

MAX_NAME_LENGTH = 200
MAX_SEGMENTS = 10_000
# "NA" is also North America and Namibia.
_NO_NAMES = GAPS - {"NA"}
# A column of whole numbers is written so once it has a gap.
_WHOLE = re.compile(r"(-?\d+)[.,]0")
_BROKEN = re.compile("[\0-\x1f\x7f-\x9f\ud800-\udfff]")
# A text that is so much like a column's name was probably meant as that.
_ALIKE = 0.8


@dataclass(frozen=True, eq=False)
class SideData:
    """That of n inputs.

    Attributes:
        segments: An object array of names, with an empty one for an input that has no segment.
        times: In seconds since 1970, with NaN for now.
        said: An object array of the cells with a second model's replies, if the inputs have those.
    """

    segments: np.ndarray
    times: np.ndarray
    said: np.ndarray | None = None

    @classmethod
    def none(cls, count: int) -> Self:
        return cls(np.full(count, "", object), np.full(count, np.nan))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) <= 1:
            return parts[0] if parts else cls.none(0)
        segments, seconds = zip(*((x.segments, x.times) for x in parts), strict=True)
        said = None
        if any(x.said is not None for x in parts):
            cells = (np.full(len(x.times), None) if x.said is None else x.said for x in parts)
            said = np.concatenate(list(cells))
        return cls(np.concatenate(segments), np.concatenate(seconds), said)

    def __getitem__(self, rows: Any) -> Self:
        said = None if self.said is None else self.said[rows]
        return type(self)(self.segments[rows], self.times[rows], said)


class Column(str):
    """A text that can only be the name of a column, which the inputs must have."""


@dataclass(frozen=True, eq=False)
class SideSource:
    """A call's `segment` and `time`: each is None, one value, an array or a column's name.

    Attributes:
        usual: The column of segments that the run was fitted by. Without `segment`, it is used
            where the inputs have it.
        replies: The column of a second model's replies, which the inputs may lack.
    """

    segment: Any = None
    time: Any = None
    usual: str | None = None
    replies: str | None = None

    @property
    def names(self) -> list[str]:
        """The texts that may name a column."""
        segment = self.usual if self.segment is None else self.segment
        return [x for x in (segment, self.time, self.replies) if isinstance(x, str)]

    def aside(self, features: Collection[str]) -> set[str]:
        """The `loose` names of the columns to keep from a model that was trained on `features`."""
        names = set(map(loose, self.names))
        return names and names - {loose(str(x)) for x in (*features, *RAW_KEYS)}

    def of_files(self, files: Samples) -> SideData:
        """Reads and checks the side data of all these samples."""
        columns = _InputColumns(files.names, files.column)
        return _SideReader(self, files.count).read(columns, 0, files.count)

    def of_count(self, count: int) -> SideData:
        """The side data of so many inputs that have no columns."""
        return _SideReader(self, count).read(_InputColumns.of(Batch([]), 0), 0, count)


NO_SIDE_SOURCE = SideSource()


@dataclass(frozen=True)
class _InputColumns:
    """Some inputs' columns. `cells` gives the values of one, and how to name their rows."""

    names: Sequence[str]
    cells: Callable[[str], tuple[Sequence[Any], Place]]

    @classmethod
    def of(cls, batch: Batch, first: int) -> Self:
        """`first` is the position of the batch's first input."""
        table, frame = table_of(batch.inputs) or {}, batch.inputs
        levels = [x for x in frame.index.names if x] if samples.is_frame(frame) else []

        def cells(name: str) -> tuple[Sequence[Any], Place]:
            if name not in table and name not in levels:
                raise ArgumentError(
                    f'"{name}" holds the labels or the ids, or lacks a value for each input. '
                    "Name another column, or give an array."
                )
            values = table[name] if name in table else frame.index.get_level_values(name)
            return _listed(values), lambda row: f'In the column "{name}", input {first + row}'

        return cls(list(map(str, (*table, *levels, *batch.left_out))), cells)

    def find(self, text: str) -> str | None:
        alike = (name for name in self.names if loose(name) == loose(text))
        return text if text in self.names else next(alike, None)


class _SideReader:
    """Reads a call's side data stretch by stretch. The first settles what a text stands for."""

    def __init__(self, side_source: SideSource, total: int | None) -> None:
        self._usual, self._replies = side_source.usual, side_source.replies
        self._given = {"segment": side_source.segment, "time": side_source.time}
        self._arrays = {
            role: _read(role, _listed(given), lambda row: f"Input {row}")
            for role, given in self._given.items()
            if is_several(given)
        }
        self._is_column: dict[str, bool] = {}
        if total is not None:
            self.check_length(total)

    def check_length(self, count: int, ended: bool = True) -> None:
        for role, values in self._arrays.items():
            if len(values) < count or (ended and len(values) > count):
                raise ArgumentError(
                    f"{role} has {len(values):,} values, but there are "
                    f"{'' if ended else 'at least '}{count:,} inputs. Give one for each."
                )

    def read(self, columns: _InputColumns, first: int, count: int) -> SideData:
        self.check_length(first + count, ended=False)
        segments, seconds = (self._values(role, columns, first, count) for role in self._given)
        name = self._replies and columns.find(self._replies)
        return SideData(
            segments, seconds, np.fromiter(columns.cells(name)[0], object) if name else None
        )

    def _values(self, role: str, columns: _InputColumns, first: int, count: int) -> np.ndarray:
        given = self._given[role]
        if role in self._arrays:
            return self._arrays[role][first : first + count]
        if given is None and role == "segment" and self._usual and columns.find(self._usual):
            return _read(role, *columns.cells(columns.find(self._usual) or ""))
        if isinstance(given, str) and (name := self._column(role, given, columns)):
            return _read(role, *columns.cells(name))
        if given is None:
            return np.full(count, "", object) if role == "segment" else np.full(count, np.nan)
        try:
            return _read(role, [_plain(given)], lambda _: "For all inputs").repeat(count)
        except ArgumentError as error:
            if not isinstance(given, str) or not columns.names:
                raise
            others = f" Nor is it one of the columns {some(columns.names, 12)}."
            raise ArgumentError(error, others) from None

    def _column(self, role: str, text: str, columns: _InputColumns) -> str | None:
        """The column that `text` names, or None if it is a value."""
        name = columns.find(text) if text else None
        if self._is_column.setdefault(role, bool(name)) != bool(name):
            raise ArgumentError(
                f'Only some of these batches have the column "{text}". Give it to all, with None '
                f"for an input that has no {role}."
            )
        if name:
            return name
        meant = isinstance(text, Column) or loose(text) == loose(self._usual or "\0")
        known = list(map(loose, columns.names))
        alike = difflib.get_close_matches(loose(text), known, cutoff=_ALIKE)
        if role == "segment" and (meant or alike):  # Such a text is no time anyway.
            raise ArgumentError(
                Either("segment", "--segment"),
                f': the inputs have no column "{text:.60}". They have '
                f"{some(columns.names, 12) or 'none'}. If it is their segment, give ",
                Either("a list with it for each input", "it to assess as --segment-name"),
                ".",
            )
        return None


class SeparatedBatches:
    """Iterates some data's batches with their side data, and without the columns that held it.

    Attributes:
        known: That of all inputs, if it can be read without using the data up or loading it.
            It has then been checked before the first batch.
    """

    def __init__(self, data: Data, side_source: SideSource, features: Collection[str]) -> None:
        self.data, self._side_source = data, side_source
        self._aside = side_source.aside(features)
        self.known: SideData | None = None
        if isinstance(given := data.given, FileBatches):
            self.known = side_source.of_files(given.samples)
            return
        self._reader = _SideReader(side_source, data.total)
        if data.whole is not None:
            self.known = self._read(data.whole, 0)
        elif side_source.names and isinstance(given, list | tuple):
            self.known = SideData.joined([side_data for _, side_data in self])

    def __iter__(self) -> Iterator[tuple[Batch, SideData]]:
        first = 0
        for batch in self.data.raw():
            if self.known is None:
                side_data = self._read(batch, first)
            else:
                side_data = self.known[first : first + len(batch)]
            first += len(batch)
            yield without(batch, self._aside), side_data
        if self.known is None:
            self._reader.check_length(first)

    def _read(self, batch: Batch, first: int) -> SideData:
        columns = _InputColumns.of(batch if self._side_source.names else Batch([]), first)
        return self._reader.read(columns, first, len(batch))


class StrippedBatches:
    """A stream's batches without their side data, which it keeps. It reads as its data would."""

    def __init__(self, separated: SeparatedBatches) -> None:
        self._separated = separated
        self._seen: dict[int, SideData] = {}
        self.num_samples = separated.data.total if separated.data.repeatable else None

    def __iter__(self) -> Iterator[Batch]:
        for number, (batch, side_data) in enumerate(self._separated):
            self._seen[number] = side_data
            yield batch

    @property
    def side_data(self) -> SideData:
        """That of all batches that have been read."""
        return SideData.joined(list(self._seen.values()))


def without(batch: Batch, aside: Collection[str]) -> Batch:
    """The batch without the columns whose `loose` names are `aside`."""
    inputs, table = batch.inputs, (table_of(batch.inputs) if aside else None) or {}
    if not (gone := [name for name in table if loose(str(name)) in aside]):
        return batch
    if len(gone) == len(table):
        raise ArgumentError(f"The inputs hold nothing for the model, only {some(gone)}.")
    if samples.is_frame(inputs):
        rest = batch_of(inputs.drop(columns=[x for x in inputs if str(x) in gone]))
        return replace(batch, inputs=rest.inputs, originals=rest.originals)
    if isinstance(inputs, dict):
        return replace(batch, inputs={x: inputs[x] for x in inputs if x not in gone})
    return replace(batch, inputs=[{x: row[x] for x in row if x not in gone} for row in inputs])


def segment_names(values: Any, place: Place = lambda row: f"Input {row}") -> np.ndarray:
    """Each value as a segment's name, in an object array. A missing one gives an empty name."""
    names = np.empty(len(values := _listed(values)), object)
    distinct: dict[str, str] = {"": ""}
    for row, value in enumerate(values):
        value = value.value if isinstance(value, Enum) else value
        if is_several(value):
            raise ArgumentError(f"{place(row)}: a segment is one name, not {value!r:.60}.")
        text = "" if samples.is_gap(value) else samples.spelt(value)
        if text not in distinct:
            distinct[text] = name = _name(text)
            if len(name) > MAX_NAME_LENGTH or _BROKEN.search(name):
                raise ArgumentError(
                    f"{place(row)}: the segment {name!r:.60} has a control character, or over "
                    f"{MAX_NAME_LENGTH} characters. Correct it."
                )
        names[row] = distinct[text]
    if (count := len(set(distinct.values())) - 1) > MAX_SEGMENTS:
        raise ArgumentError(
            f"These inputs have {count:,} segments, and the limit is {MAX_SEGMENTS:,}. Segment by "
            "something that many inputs share, such as a customer or a language."
        )
    return names


def _name(text: str) -> str:
    name = " ".join(unicodedata.normalize("NFKC", text).split())
    whole = _WHOLE.fullmatch(name)
    return whole[1] if whole else "" if name in _NO_NAMES else name


def _read(role: str, values: Sequence[Any], place: Place) -> np.ndarray:
    return (segment_names if role == "segment" else times.seconds)(values, place)


def is_several(given: Any) -> bool:
    """Whether `given` is an array or the like, and not one value."""
    several = isinstance(given, Sized | Iterator) and not isinstance(given, str | bytes)
    return several and getattr(given, "ndim", 1) > 0


def _plain(value: Any) -> Any:
    """The value in an array or a tensor without axes."""
    return (
        checks.as_array(value, "a segment or time")[()] if getattr(value, "ndim", 1) == 0 else value
    )


def _listed(values: Any) -> Sequence[Any]:
    """One value for each input, in their order."""
    if isinstance(values, list | tuple):
        return list(map(_plain, values))
    if isinstance(values, Mapping | set | frozenset | Iterator):
        raise ArgumentError(
            f"Give segments and times as a list or an array, not as a {type(values).__name__}."
        )
    if samples.is_a(values, "pandas.Series") or samples.is_a(values, "pandas.Index"):
        return values.tolist()
    if hasattr(values, "to_pylist") or hasattr(values, "to_list"):  # NumPy would drop their zones.
        return values.to_pylist() if hasattr(values, "to_pylist") else values.to_list()
    array = checks.as_array(values, "the segments or times")
    array = array[:, 0] if array.shape[1:] == (1,) else array
    return list(array) if array.dtype.kind in "Mm" else array.tolist()

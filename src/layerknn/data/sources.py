"""Reads a data file's samples: which reader it needs, and a table's rows and features."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from layerknn.core.errors import Error, some, warn
from layerknn.core.wording import flag, loose
from layerknn.data import records
from layerknn.data.records import Sample, Samples
from layerknn.data.settings import USUAL_COLUMNS, Kind, Reading, Settings, refuse_given
from layerknn.data.tables.formats import SUFFIXES, WORKBOOKS, open_table
from layerknn.data.tables.table import Number, Table

MAX_TEXT_LENGTH = 1_000_000
OPTIONS = (*(f"{role}_column" for role in USUAL_COLUMNS), "feature_columns", "encoding", "sheet")
_INPUT_OPTIONS = {
    "text_column": "text",
    "text_pair_column": "text",
    "image_column": "image",
    "audio_column": "audio",
    "feature_columns": "features",
}
# How the name of a pair's second column follows from the first's.
_SECOND = {"1$": "2", " a$": " b", "^premise$": "hypothesis", "$": " pair"}
# A point or a comma that cannot be one between thousands.
_DECIMAL = {
    mark: re.compile(rf"[{mark}](?!\d{{3}}\b)\d|(?:(?<![\d.,])0|\d{{4}})[{mark}]\d")
    for mark in ".,"
}
# Neither a word with a number in it, nor a date.
_NUMERAL = re.compile(r"(?!\d+([.,])\d\d?\1)[+−-]?[\d.,'\s]+(?:[eE][+−-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,' ])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_TRUTH = {"true": 1.0, "false": 0.0}
# The usual spellings of a missing value, which pandas knows too.
_GAPS = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"}
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Features:
    """The columns at `positions`. `mark` is the decimal mark of their texts, if one proves it."""

    table: Table
    names: Sequence[str]
    positions: Sequence[int]
    mark: str | None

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

    def vector(self, number: int, cells: Sequence[str]) -> np.ndarray:
        """One row's features, float32."""
        values = [self._number(cells[position]) for position in self.positions]
        for name, position, value in zip(self.names, self.positions, values, strict=True):
            if not abs(value) <= _LARGEST:
                raise self.table.error(
                    number,
                    f'"{cells[position]:.60}" in column "{name}" is not a plain number. Write it '
                    "like 1234.5, with no unit or thousands separator. If the column is no "
                    "feature, build with --feature-columns, --id-column or --text-column.",
                )
        return np.array(values, np.float32)

    def categories(self) -> list[str]:
        """The columns that hold anything but numbers and gaps."""
        # How many more numbers than words each column has.
        lead = {x: 0 for x in self.positions if x not in self.table.words}
        words: dict[int, tuple[int, str]] = {}
        for number, cells in self.table:
            for position in (x for x in lead if cells[x].strip() not in _GAPS):
                if is_word := math.isnan(self._number(cells[position])):
                    words.setdefault(position, (number, cells[position]))
                # 1,234 is meant as a number, even where nothing tells which.
                lead[position] += -1 if is_word and not _GROUPED.fullmatch(cells[position]) else 1
        for position, (number, cell) in words.items():
            if lead[position] > 0:
                warn(
                    f'{self.table.path}, row {number}: "{cell:.60}" is no number, so the model '
                    f'gets all of the column "{self.table.header[position]}" as words. If it '
                    "holds numbers, correct or clear such cells."
                )
        found = {*words, *self.table.words}
        return [x for i, x in zip(self.positions, self.names, strict=True) if i in found]

    def empty(self) -> list[str]:
        """The columns that hold nothing in any row."""
        left = dict(zip(self.positions, self.names, strict=True))
        for _, cells in self.table:
            if not (left := {i: name for i, name in left.items() if not cells[i].strip()}):
                break
        return list(left.values())

    def record(self, number: int, cells: Sequence[str], categories: Collection[str]) -> list[Any]:
        """One row's features as float64 or as typed, with NaN for a gap."""
        values: list[Any] = []
        for name, position in zip(self.names, self.positions, strict=True):
            cell = cells[position]
            # A file that declares its strings has nulls too, so "NA" or "None" is a category.
            declared = cell.strip() and position in self.table.words and name in categories
            if cell.strip() in _GAPS and not declared:
                values.append(math.nan)
            elif name in categories:
                values.append(cell)
            elif math.isnan(value := self._number(cell)):
                raise self.table.error(
                    number, f'"{cell:.60}" in column "{name}" is not a number. Correct or clear it.'
                )
            else:
                values.append(value)
        return values

    def _number(self, cell: str) -> float:
        if self.mark != "," or isinstance(cell, Number):
            try:
                return float(cell)
            except ValueError:
                pass
        cell = unicodedata.normalize("NFKC", cell).strip().replace("−", "-")
        if self.mark and (grouped := _GROUPED.fullmatch(cell)) and grouped[1] != self.mark:
            cell = cell.replace(grouped[1], "")
        try:
            return float(cell.replace(self.mark or ".", "."))
        except ValueError:
            return _TRUTH.get(cell.lower(), math.nan)


def read_samples(
    path: Path, reading: Reading, takes: Kind | None, labelled: bool | None
) -> Samples:
    """Checks all of a folder of images or sounds, an .npz archive or a table.

    Args:
        takes: What the model is known to take. Without it, `reading` or a table's columns tell.
        labelled: Whether to read labels. With None, they are read if every sample has one.
    """
    suffix = path.suffix.lower()
    if not path.exists():
        raise Error(f"There is no file or folder {path}. Check the path.")
    if reading.answers and suffix not in SUFFIXES and reading.settings.input_kind:
        raise Error(f'{path} is no table, so it has no column "{reading.answers[0]}".')
    if path.is_dir() and suffix == ".parquet":
        raise Error(f"{path} is a folder of Parquet files. Save the table as one file.")
    if path.is_dir() or suffix in records.MEDIA_SUFFIXES:
        refuse_given(vars(reading), OPTIONS, "on image or audio files")
        return records.read_folder(path, labelled, takes or reading.kind())
    if suffix == ".npz":
        refuse_given(vars(reading), ("encoding", "sheet", "text_pair_column"), "on an archive")
        samples = records.read_archive(path, reading, labelled)
        _refuse_other_inputs(reading, samples.kind)
        return samples
    if suffix in SUFFIXES:
        kind = takes or reading.kind()
        needed = _needed(reading, kind, bool(labelled))
        table = open_table(path, needed, reading.encoding, reading.sheet)
        return _from_table(table, reading, kind or _kind(table, reading), labelled)
    raise Error(
        f"Cannot tell the format of {path}. Data is a folder of images or sounds, or a file that "
        f"ends in {some(['.npz', *SUFFIXES], 20)}."
    )


def _refuse_other_inputs(reading: Reading, kind: Kind) -> None:
    others = [option for option, other in _INPUT_OPTIONS.items() if other != kind]
    refuse_given(vars(reading), others, f"here, where the model gets {kind} data")


def _needed(reading: Reading, kind: Kind | None, labelled: bool) -> list[list[str]]:
    """The columns that make a row the header, each with the names that it may have."""
    if kind in ("text", "image", "audio"):
        columns = [reading.names(kind)]
    elif reading.settings.feature_columns:
        columns = [[name] for name in reading.settings.feature_columns]
    else:
        columns = [[name for role in USUAL_COLUMNS for name in reading.names(role)]]
    return [*columns, reading.names("label")] if labelled else columns


def settings_like(samples: Samples, settings: Settings) -> Settings:
    """`settings` with what it takes to read other data as `samples` were read."""
    like = replace(
        settings,
        input_kind=None if samples.kind == "arrays" else samples.kind,
        feature_columns=list(samples.features or ()) or None,
        category_columns=list(samples.categories) or None,
    )
    if samples.first().pair is not None:
        like = replace(like, text_pair_column=like.text_pair_column or "text_pair")
    return like


def _from_table(table: Table, reading: Reading, kind: Kind, labelled: bool | None) -> Samples:
    def column(role: str, needed: bool) -> int | None:
        if needed or reading.given(role):
            return table.column(reading.names(role), f"Name the column with {flag(role)}-column.")
        return table.find(reading.names(role))

    _refuse_other_inputs(reading, kind)
    label = column("label", bool(labelled))
    name = column("id", False)
    answer, scores = _answers(table, reading)
    numbers, categories = None, reading.settings.category_columns or ()
    if kind == "features":
        others = {name, label, answer, *(scores.positions if scores else ())}
        numbers = Features.of(table, reading.settings.feature_columns, others)
        if reading.mixed and not reading.settings.input_kind:
            categories = numbers.categories()
    if labelled is None and label is not None:
        labelled = all(cells[label].strip() for _, cells in table)
    source = 0 if numbers else column(kind, True) or 0
    second = None
    if kind == "text":
        # A run that was built on single texts stays with them.
        paired = reading.settings.text_pair_column
        if paired or reading.given("text_pair") or not reading.settings.input_kind:
            second = column("text_pair", bool(paired))
        if second is None:
            _warn_of_second_text(table, source)
    folder, empty = table.path.parent, []

    def read() -> Iterator[Sample]:
        for number, cells in table:
            value: object = cells[source]
            answers: list[Any] = []
            if answer is not None:
                answers = [
                    cells[answer].strip(),
                    *(scores.record(number, cells, ()) if scores else ()),
                ]
                if not answers[0] or any(map(math.isnan, answers[1:])):
                    raise table.error(number, "the model's answer or score is missing. Fill it in.")
            if numbers and reading.mixed:
                value = numbers.record(number, cells, categories)
            elif numbers:
                value = numbers.vector(number, cells)
            elif kind != "text":
                value = _file(table, number, folder, cells[source], kind)
            elif (
                max(len(cells[source]), len(cells[source if second is None else second]))
                > MAX_TEXT_LENGTH
            ):
                raise table.error(
                    number, f"its text is over {MAX_TEXT_LENGTH:,} characters. Cut it."
                )
            elif not cells[source].strip():
                empty.append(number)
            yield Sample(
                f"{table.path}, row {number}",
                value,
                cells[label].strip() if labelled and label is not None else None,
                None if name is None else cells[name].strip(),
                None if second is None else cells[second],
                answers,
                number,
            )

    samples = Samples.scan(table.path, kind, read, numbers.names if numbers else None)
    if numbers and table.path.suffix.lower() in WORKBOOKS and (blank := numbers.empty()):
        warn(
            f"{table.path}: the column {some(blank)} has no value in any row. If it holds "
            "formulas, open the file in a spreadsheet, correct any errors, and save it."
        )
    if empty:
        warn(f"{table.path}: the text is empty in row {some(empty)}.")
    return replace(samples, table=table, categories=categories)


def _answers(table: Table, reading: Reading) -> tuple[int | None, Features | None]:
    """The column of the model's answers, and those of its scores. Training data may lack them."""
    if not reading.answers:
        return None, None
    answer, *scores = reading.answers
    if not reading.settings.input_kind and table.find([answer]) is None:
        warn(
            f'{table.path} has no column "{answer}". Later data needs the answers under that name.'
        )
        return None, None
    remedy = "The model's answers and scores have to be in the table."
    for name in scores:
        table.column([name], remedy)
    return table.column([answer], remedy), Features.of(table, scores, ()) if scores else None


def _warn_of_second_text(table: Table, first: int) -> None:
    name = loose(table.header[first])
    names = {re.sub(end, other, name) for end, other in _SECOND.items()} - {name}
    if found := [x for x in table.header if loose(x) in {*names, "text pair"}]:
        warn(
            f"{table.path}: the column {some(found)} is not used. If the model takes pairs of "
            "texts, build with --text-pair-column."
        )


def _kind(table: Table, reading: Reading) -> Kind:
    kinds: tuple[Kind, ...] = ("image", "audio", "text")
    columns = {kind: table.find(reading.names(kind)) for kind in kinds}
    if (paths := columns["audio"]) is not None:  # A column "path" may hold either kind of file.
        _, cells = next(iter(table), (0, table.header))
        if not cells[paths].strip().lower().endswith(records.ENDINGS["audio"]):
            columns["audio"] = None
        elif paths == columns["image"]:
            columns["image"] = None
    present = [kind for kind, column in columns.items() if column is not None]
    if len(present) > 1:
        raise Error(
            f"{table.path} has columns for {' and '.join(present)} inputs, and the model does not "
            "tell which it takes. Name its input with "
            f"{' or '.join(f'--{kind}-column' for kind in present[::-1])}."
        )
    return present[0] if present else "features"


def _file(table: Table, number: int, folder: Path, cell: str, kind: Kind) -> Path:
    """A relative path starts at the table's folder, or else at the working directory."""
    # A table that was written on Windows has backslashes.
    for name in (cell.strip(), cell.strip().replace("\\", "/")):
        for path in (folder / name, Path(name)):
            if len(name) < 1024 and path.is_file():
                return path
    what = "audio file" if kind == "audio" else "image"
    raise table.error(
        number, f'there is no {what} "{cell:.200}". Write its path from {folder.absolute()}.'
    )


def _mark(table: Table, positions: Sequence[int]) -> str | None:
    """The decimal mark that the numbers in text prove. Those stored as numbers prove nothing."""
    mark, written = None, [x for x in positions if x not in table.numbers]
    for _, cells in table if written else ():
        texts = (cells[position] for position in written)
        marked = (x.strip() for x in texts if ("." in x or "," in x) and not isinstance(x, Number))
        numbers = "\t".join(filter(_NUMERAL.fullmatch, marked))
        if _DECIMAL["."].search(numbers):
            return "."
        if mark is None and _DECIMAL[","].search(numbers):
            mark = ","
    return mark

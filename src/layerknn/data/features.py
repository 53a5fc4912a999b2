"""A table's features: a vector for a network, or numbers and words for other models."""

import math
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from layerknn.core.errors import Error, warn
from layerknn.data.tables.formats import Number, Table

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

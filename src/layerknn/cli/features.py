"""A table's numeric columns, as the vector that a model takes."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from layerknn.cli.tables import Table
from layerknn.errors import Error

# A comma that cannot be one between thousands.
_DECIMAL_COMMA = re.compile(r"\d,(?!\d{3}\b)\d|(?<![\d,])0,\d|\d{4},\d")
_TRUTH = {"true": 1.0, "false": 0.0}
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Features:
    """The columns at `positions`, with the file's one decimal mark."""

    table: Table
    names: Sequence[str]
    positions: Sequence[int]
    mark: str

    @classmethod
    def of(cls, table: Table, names: Sequence[str] | None, others: Collection[int | None]) -> Self:
        """Finds `names` in any order. The default is every named column but `others`."""
        names = names or [x for i, x in enumerate(table.header) if x and i not in others]
        if not names:
            raise Error(f"{table.path} has no column of texts, image paths or numbers.")
        remedy = "The model needs all of its features."
        positions = [table.column([name], remedy) for name in names]
        mark = "."
        for _, cells in table:
            numbers = " ".join(cells[position] for position in positions)
            if "." in numbers:
                return cls(table, names, positions, ".")
            if mark == "." and _DECIMAL_COMMA.search(numbers):
                mark = ","
        return cls(table, names, positions, mark)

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

    def _number(self, cell: str) -> float:
        try:
            return float(cell.replace(self.mark, ".").replace("−", "-"))
        except ValueError:
            return _TRUTH.get(cell.strip().lower(), math.nan)

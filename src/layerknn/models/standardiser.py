"""The layer of a model that shows none of its own: its inputs, each on the same scale."""

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from numbers import Real
from typing import Any, Self

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.errors import ArgumentError, Option
from layerknn.data.schema import are_times

LAYER = "inputs"
MOST_CATEGORIES = 64
# Wider arrays get one scale for all their values, and wider sparse ones are folded to this width.
MOST_SCALES = 4_096
_FARTHEST = 1e4
_SHORT = 2


@dataclass(frozen=True)
class Standardiser:
    """Numbers become (value − mean) / deviation, and a missing one 0 with a flag beside it.

    Each common category of a column gets a flag. A sparse matrix keeps its values. Dates and times
    are left out, as columns without a common category, or time alone would make every input new.

    Attributes:
        means: One for each numeric column, or one for all.
        gaps: The numeric columns that have a flag for missing values.
        categories: From the position of a column of categories to digests of its common ones.
            A rare one's is cut so short that one in 256 of all possible values has it.
        keys: The columns' names, for records, which may leave some out.
    """

    means: Sequence[float]
    deviations: Sequence[float]
    gaps: Sequence[int]
    categories: Mapping[str, Sequence[str]]
    keys: Sequence[Any] | None = None

    @classmethod
    def fit(cls, inputs: Any, least: int = 2) -> Self:
        """Learns the scales from a sample of the training data.

        A digest confirms a guess, so a category needs `least` samples to get a whole one.
        """
        if samples.is_sparse(inputs):
            return cls([0.0], [1.0], [], {})
        keys = None
        if isinstance(inputs, list) and isinstance(inputs[0], Mapping):
            keys = list(dict.fromkeys(key for record in inputs for key in record))
        parts = _parts(inputs, keys)
        categories = {str(i): _common(x, least) for i, x in enumerate(parts) if not _is_numeric(x)}
        times = [i for i, x in enumerate(parts) if hasattr(x, "iloc") and are_times(x)]
        if len(times) < len(parts):
            categories |= {str(i): [] for i in times}
        numbers = np.ma.masked_invalid(_numbers(parts, categories))
        if not numbers.size and not any(categories.values()):
            raise _no_numbers()
        gaps = np.flatnonzero(np.ma.getmaskarray(numbers).any(axis=0))[:MOST_SCALES]
        if numbers.shape[1] > MOST_SCALES:
            numbers = numbers.reshape(-1, 1)
        means, deviations = numbers.mean(axis=0).filled(0), numbers.std(axis=0).filled(0)
        deviations[deviations <= 1e-12 * abs(means)] = 1
        return cls(means.tolist(), deviations.tolist(), gaps.tolist(), categories, keys)

    def __call__(self, inputs: Any) -> np.ndarray:
        """float32 (n, d)."""
        if samples.is_sparse(inputs):
            return _folded(inputs)
        parts = _parts(inputs, self.keys)
        numbers = _numbers(parts, self.categories)
        fits = len(self.means) in (1, numbers.shape[1])
        if not fits or max(map(int, self.categories), default=0) >= len(parts):
            raise ArgumentError(
                f"These samples have {numbers.shape[1]} numbers each, and the training data had "
                f"{len(self.means)}. Give samples like those."
            )
        scaled = np.nan_to_num((numbers - self.means) / self.deviations).clip(-_FARTHEST, _FARTHEST)
        flags = [np.isnan(numbers[:, self.gaps])]
        for position, common in self.categories.items():
            known, digests = set(common), _digests(parts[int(position)])
            found = np.array([x if x in known else x[:_SHORT] for x in digests])
            flags.append(found[:, None] == np.array(common, str))
        # Two rows then differ by 2 in a category, about as much as a rare number does.
        return np.hstack([scaled, *flags], dtype=np.float32)


def _parts(inputs: Any, keys: Sequence[str] | None = None) -> list[Any]:
    """Columns of any values, and blocks of numbers."""
    pandas = import_module("pandas")
    if isinstance(inputs, dict | tuple):
        values = inputs.values() if isinstance(inputs, dict) else inputs
        lone = (pandas.Series(x, dtype=object) if isinstance(x, list) else x for x in values)
        return [part for value in lone for part in _parts(value)]
    if isinstance(inputs, list) and (samples.are_raw(inputs) or samples.are_raw(inputs[0])):
        raise _no_numbers()
    if keys:
        inputs = pandas.DataFrame(inputs, columns=keys)
    if isinstance(inputs, pandas.Series):
        return [inputs]
    if not samples.is_frame(inputs):
        if isinstance(inputs, list) and len({np.shape(sample) for sample in inputs}) > 1:
            raise _no_numbers()
        array = inputs.toarray() if samples.is_sparse(inputs) else checks.as_array(inputs, "inputs")
        array = array.reshape(len(array), -1)
        if array.dtype.kind in "biuf":
            return [array]
        inputs = pandas.DataFrame(array)
    return [column for _, column in inputs.items()]


def _is_numeric(part: Any) -> bool:
    if part.dtype == object:
        return all(isinstance(value, Real | np.bool_) for value in part.dropna())
    return part.dtype.kind in "biufMm"


def _numbers(parts: list[Any], categories: Collection[str]) -> np.ndarray:
    blocks = [np.empty((len(parts[0]), 0))]
    for part in (x for i, x in enumerate(parts) if str(i) not in categories):
        if isinstance(part, np.ndarray):
            blocks.append(part)
        elif part.dtype.kind in "Mm":
            blocks.append(part.dt.as_unit("s").astype("int64").where(part.notna()).to_numpy(float))
        else:
            try:
                blocks.append(part.to_numpy(float, na_value=np.nan))
            except (TypeError, ValueError) as error:
                raise ArgumentError(
                    f'The column "{part.name}" held numbers in the training data, but here it does '
                    f"not ({error}). Correct it."
                ) from None
    return np.column_stack(blocks).astype(np.float64)


def _digests(column: Any) -> list[str]:
    """A digest stands for each category, so that the run holds none of the user's words."""
    names = [
        "\0" if samples.is_gap(x) else samples.spelt(x) for x in np.asarray(column, object).flat
    ]
    found = {x: hashlib.sha256(x.encode(errors="replace")).hexdigest()[:12] for x in set(names)}
    return [found[name] for name in names]


def _common(column: Any, least: int) -> list[str]:
    counts = Counter(_digests(column)).most_common(MOST_CATEGORIES)
    repeated = {digest: count for digest, count in counts if count > 1}
    # Free texts and ids are no categories, though a few repeat.
    if sum(repeated.values()) < len(column) / 5:
        return []
    return list(dict.fromkeys(x if n >= least else x[:_SHORT] for x, n in repeated.items()))


def _folded(matrix: Any) -> np.ndarray:
    """Adds each column, with a random sign, to one of fewer. That roughly keeps distances."""
    if matrix.shape[1] <= MOST_SCALES:
        return np.nan_to_num(matrix.toarray()).astype(np.float32)
    entries, folded = matrix.tocoo(), np.zeros((matrix.shape[0], MOST_SCALES), np.float32)
    mixed = (entries.col.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
    signs = 1 - 2 * (mixed // MOST_SCALES % 2).astype(np.float32)
    np.add.at(folded, (entries.row, mixed % MOST_SCALES), signs * np.nan_to_num(entries.data))
    return folded


def _no_numbers() -> ArgumentError:
    return ArgumentError(
        "No model shows layers of its own here, and the inputs are not rows of numbers, so there "
        "is nothing to compare samples by. Add an encoder, such as ",
        Option("encoder", "sentence-transformers/all-MiniLM-L6-v2"),
        " for texts or ",
        Option("encoder", "facebook/dinov2-small"),
        " for images.",
    )

"""A made-up input and the model's response to it, by which a run knows its model again.

A digest of the weights cannot see an adapter that is switched, or code that has changed.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from layerknn.core import checks
from layerknn.data.batches import arrays_of
from layerknn.models.networks.pooling import gap

SAMPLES = 2
SKETCH_VALUES = 16
MOST_VALUES = 2**27
FORMS = ("array", "tuple", "dict")


@dataclass(frozen=True)
class Noise:
    """One input, as seeded uniform noise from `low` to `high`. It holds no value of the data's.

    Attributes:
        whole: Whether it consists of whole numbers.
        last: The token that ends every sequence, if there is one.
    """

    name: str | int | None
    shape: tuple[int, ...]
    dtype: str
    low: float
    high: float
    whole: bool
    last: int | None = None

    def draw(self, random: np.random.RandomState) -> np.ndarray:
        values = random.uniform(self.low, self.high + self.whole, (SAMPLES, *self.shape))
        values = np.floor(values).clip(max=self.high) if self.whole else values
        if self.last is not None:
            values[:, -1] = self.last
        return values.astype(self.dtype)


@dataclass(frozen=True)
class Probe:
    """The inputs, a `sketch` of each layer's vectors for them, and the gap that is rounding."""

    form: str
    noise: tuple[Noise, ...]
    sketches: Mapping[str, list[list[float]]]
    tolerance: float

    def inputs(self) -> Any:
        # Unlike a Generator's, this stream stays the same in every version of NumPy.
        random = np.random.RandomState(0)
        arrays = [noise.draw(random) for noise in self.noise]
        if self.form == "dict":
            return {noise.name: array for noise, array in zip(self.noise, arrays, strict=True)}
        return tuple(arrays) if self.form == "tuple" else arrays[0]

    def change(
        self, vectors: Mapping[str, np.ndarray], rounding: float
    ) -> tuple[str, float] | None:
        """The first layer whose `vectors` are not the stored ones, and by how much."""
        for name, stored in self.sketches.items():
            found = gap(np.array(stored), np.array(sketch(vectors[name])))
            if found > max(self.tolerance, rounding):
                return name, found
        return None

    def fits(self, widths: Mapping[str, int]) -> bool:
        """Whether a stored probe can be drawn, and has sketches of layers of these widths."""
        sketched = all(
            np.shape(values) == (SAMPLES, min(widths.get(name, -1), SKETCH_VALUES))
            for name, values in self.sketches.items()
        )
        drawable = self.form in FORMS and bool(self.noise) and all(map(_is_sound, self.noise))
        return sketched and drawable


def sketch(vectors: np.ndarray) -> list[list[float]]:
    """A few signed sums of each row's values. Distances stay about what they were."""
    # A masked class has a score of −inf or −1e9, which would hide all the others.
    rows = np.where(vectors < -1e8, 0, vectors).astype(np.float64)
    if rows.shape[1] > SKETCH_VALUES:
        rows *= np.random.RandomState(0).randint(2, size=rows.shape[1]) * 2 - 1
        rows = np.stack([rows[:, i::SKETCH_VALUES].sum(1) for i in range(SKETCH_VALUES)], 1)
    return [[float(f"{value:.6g}") for value in row] for row in rows]


def made_up(inputs: Any, mask: np.ndarray | None, lengths: Iterable[int]) -> Iterable[Probe]:
    """Probes in the form of the batch `inputs`, as yet without a response, the best first.

    `mask` marks its real tokens, and sequences get each of `lengths` in turn.
    """
    form = "dict" if isinstance(inputs, dict) else "tuple" if isinstance(inputs, tuple) else "array"
    arrays = [checks.as_array(array, "the inputs") for array in arrays_of(inputs)]
    names = list(inputs) if form == "dict" else [None] * len(arrays)
    for constant in (False, True):
        for length in lengths:
            noise = tuple(
                _noise(name, array, mask, length, constant)
                for name, array in zip(names, arrays, strict=True)
            )
            if all(map(_is_sound, noise)):
                yield Probe(form, noise, {}, 0)


def _noise(name: Any, array: np.ndarray, mask: Any, length: int, constant: bool) -> Noise:
    """The range lies within the data's, because an index beyond it can disable a GPU."""
    shape, last = list(array.shape[1:]), None
    values = np.nan_to_num(array[:64].astype(np.float32), posinf=0, neginf=0)
    whole_columns = (values == values.round()).reshape(-1, (shape or [1])[-1]).all(0)
    whole = bool(whole_columns.all())
    is_sequence = mask is not None and mask.shape[1] in shape
    if is_sequence:
        shape[shape.index(mask.shape[1])] = length
    if is_sequence and array.shape == mask.shape and whole:
        real = array[mask]
        low, high = _toward_zero(real.min()), _toward_zero(real.max())
        # Special tokens tend to have the lowest numbers.
        low = max(low, high // 2) if high > 1 else low
        ends = array[np.arange(len(array)), mask.shape[1] - 1 - mask[:, ::-1].argmax(1)]
        if len(np.unique(array, axis=0)) > 1 and (ends == ends[0]).all():
            last = int(ends[0])
    elif mask is not None and array.ndim == 1 and np.array_equal(array, mask.sum(1)):
        low = high = length
    elif array.dtype != np.uint8 and (whole or (array.ndim == 2 and whole_columns.any())):
        # Each column may number categories of its own.
        low = float(values.min() >= 1)
        high = max(_toward_zero(values.reshape(-1, len(whole_columns)).max(0).min()), 1)
    else:
        low, high = map(_toward_zero, np.percentile(values, [2, 98]))
        low, high = (low, high) if low < high else (min(low, 0), max(high, 1))
    low = high if constant else low
    return Noise(name, tuple(shape), array.dtype.name, float(low), float(high), whole, last)


def _toward_zero(value: Any) -> float:
    """The next power of two, so that no more than a magnitude is kept."""
    return (
        float(np.sign(float(value)) * 2.0 ** np.floor(np.log2(abs(float(value))))) if value else 0
    )


def _is_sound(noise: Noise) -> bool:
    return (
        min(noise.shape, default=0) >= 0
        and prod(noise.shape) <= MOST_VALUES
        and np.dtype(noise.dtype).kind in "biuf"
        and bool(np.isfinite([noise.low, noise.high, noise.last or 0]).all())
    )


class Pace:
    """Says when a probe is due under an open monitor. Threads may share it.

    That is when the model's settings have changed, with a call that is large beside the probe, and
    in any case now and then, for changes that no setting shows.
    """

    SAMPLES, CALLS, SECONDS = 32, 100, 60.0

    def __init__(self) -> None:
        self._passed: tuple[Any, float] | None = None
        self._calls = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has other modules."""
        return type(self), ()

    def due(self, settings: Any, samples: int | None) -> bool:
        """For a call with that many samples. None stands for a call where time is no object."""
        self._calls += 1
        if self._passed is None or samples is None or samples >= self.SAMPLES:
            return True
        known, when = self._passed
        return (
            settings != known or self._calls >= self.CALLS or time.monotonic() - when > self.SECONDS
        )

    def record(self, settings: Any, passed: bool) -> None:
        """After a failure, the probe stays due."""
        self._passed, self._calls = (settings, time.monotonic()) if passed else None, 0

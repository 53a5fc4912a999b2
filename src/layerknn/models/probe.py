"""Notices that a model, an encoder or a view has changed, by trying it on made-up samples.

A digest of the weights cannot see an adapter that is switched, or code that has changed. A run
stores a network's `Response` in its recipe, and one `Probe` of everything else.
"""

import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, Literal, Self

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.errors import ArgumentError, Error, warn
from layerknn.data.batches import Batch, arrays_of
from layerknn.models import made_up
from layerknn.models.networks.pooling import gap, gaps

SKETCHED, LAYER_SKETCHED = 8, 16
# A check that computes for under the first, and takes under the second, runs in every call.
ALWAYS_CPU_SECONDS, LOCAL_SECONDS = 0.01, 0.25
TIME_SHARE = 0.01
LARGE_CALL = 32
# The longest that a network goes unchecked.
MOST_CALLS, MOST_SECONDS = 100, 60.0
# A network's check that computes for longer than the first waits for large calls to add up to so
# many samples. Its two would add 6% to a call with 32.
QUICK_NETWORK_SECONDS, MOST_SAMPLES = 0.005, 500


@dataclass(frozen=True)
class Subject:
    """Something that is probed.

    Attributes:
        name: What messages call it, and its key in the run folder.
        tolerance: By what share of their size its results may differ.
        count: How many of the made-up samples it gets.
        lenience: So many samples may get another result with no more than a warning.
        ours: Whether it cannot change while the run is open.
    """

    name: str
    run: Callable[[Batch], Any]
    tolerance: float = 5e-3
    count: int = made_up.COUNT
    lenience: int = 0
    ours: bool = False


class Pace:
    """Says when a check is due under an open monitor. Threads may share it.

    That is in a call that is large beside the check, unless it calls a service, and in any case
    now and then. A quick check runs in every call, except that of a `network`, whose settings show
    most changes. A slow network's is spread over several large calls.
    """

    def __init__(self, network: bool = False) -> None:
        self._network = network
        self._seconds, self._cpu_seconds, self._last = np.inf, np.inf, -np.inf
        self._settings: Any = None
        self._calls = self._samples = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has another clock, and other modules in its settings."""
        return type(self), (self._network,)

    def run(self, check: Callable[[], None], count: int | None, settings: Any = None) -> None:
        """Runs `check` if it is due for a call with `count` samples. None is always due.

        So is a check that has failed, or whose `settings` have changed.
        """
        self._calls += 1
        self._samples += count or 0
        if not (count is None or settings != self._settings or self._is_due(count)):
            return
        start, cpu, self._last = time.monotonic(), time.thread_time(), -np.inf
        check()
        self._last, self._settings = time.monotonic(), settings
        self._calls = self._samples = 0
        self._seconds = min(self._seconds, self._last - start)
        self._cpu_seconds = min(self._cpu_seconds, time.thread_time() - cpu)

    def _is_due(self, count: int) -> bool:
        waited, is_large = time.monotonic() - self._last, count >= LARGE_CALL
        if self._network:
            pays = self._cpu_seconds < QUICK_NETWORK_SECONDS or self._samples >= MOST_SAMPLES
            return (is_large and pays) or self._calls >= MOST_CALLS or waited > MOST_SECONDS
        is_cheap = is_large or self._cpu_seconds < ALWAYS_CPU_SECONDS
        return (is_cheap and self._seconds < LOCAL_SECONDS) or waited * TIME_SHARE >= self._seconds


@dataclass(frozen=True)
class Response:
    """A network's inputs of noise, a sketch of each layer, and the gap that is rounding."""

    form: Literal["array", "tuple", "dict"]
    noise: tuple[made_up.Noise, ...]
    sketches: Mapping[str, list[list[float]]]
    tolerance: float

    @classmethod
    def blanks(cls, inputs: Any, mask: np.ndarray | None, lengths: list[int]) -> Iterator[Self]:
        """Noise in the form of the batch `inputs`, as yet without sketches, the best first.

        `mask` marks its real tokens, and sequences get each of `lengths` in turn.
        """
        form: Any = next((x.__name__ for x in (dict, tuple) if isinstance(inputs, x)), "array")
        arrays = [checks.as_array(array, "the inputs") for array in arrays_of(inputs)]
        names = list(inputs) if form == "dict" else [None] * len(arrays)
        for constant, length in product((False, True), lengths):
            noise = tuple(
                made_up.noise_like(name, array, mask, length, constant)
                for name, array in zip(names, arrays, strict=True)
            )
            if all(x.is_sound for x in noise):
                yield cls(form, noise, {}, 0)

    def inputs(self) -> Any:
        # Unlike a Generator's, this stream stays the same in every version of NumPy.
        random = np.random.RandomState(0)
        arrays = [noise.draw(random) for noise in self.noise]
        if self.form == "dict":
            return {noise.name: array for noise, array in zip(self.noise, arrays, strict=True)}
        return tuple(arrays) if self.form == "tuple" else arrays[0]

    def of(self, vectors: Mapping[str, np.ndarray], tolerance: float) -> Self | None:
        """This noise with the `vectors` that it gave, if they are finite."""
        sketches = {name: _layer_sketch(rows) for name, rows in vectors.items()}
        is_finite = all(np.isfinite(rows).all() for rows in sketches.values())
        return replace(self, sketches=sketches, tolerance=tolerance) if is_finite else None

    def change(self, vectors: Mapping[str, np.ndarray], rounding: float) -> str:
        """The first layer whose `vectors` are not the stored ones, and by how much, if any."""
        for name, stored in self.sketches.items():
            found = gap(np.array(stored), np.array(_layer_sketch(vectors[name])))
            if found > max(self.tolerance, rounding):
                return f'"{name}" differs by {found:.0%}'
        return ""

    def fits(self, widths: Mapping[str, int]) -> bool:
        """Whether a stored one can be drawn, and has sketches of layers of these widths."""
        sketched = all(
            np.shape(rows) == (made_up.NOISE_SAMPLES, min(widths.get(name, -1), LAYER_SKETCHED))
            for name, rows in self.sketches.items()
        )
        return sketched and bool(self.noise) and all(x.is_sound for x in self.noise)


class Probe:
    """A description of made-up samples, and a sketch of what each subject made of them."""

    def __init__(self, description: Any, results: Mapping[str, Any]) -> None:
        self._description = description
        self.results = {name: np.array(rows, float, ndmin=2) for name, rows in results.items()}
        self._paces = {name: Pace() for name in results}

    @classmethod
    def record(
        cls,
        subjects: Sequence[Subject],
        sample: Batch,
        labels: np.ndarray,
        names: Sequence[str],
        private: bool,
    ) -> Self:
        """Leaves out a subject that fails, or that does not repeat itself."""
        shown = {key: x for key, x in sample.originals.items() if key in made_up.KINDS}
        with suppress(Exception):  # Samples may be of any kind.
            description = made_up.describe((sample.inputs, shown), labels, names, private)
            if results := _repeatable(subjects, description):
                return cls(description, results)
        return cls(None, {})

    def check(self, subjects: Sequence[Subject], where: object, count: int | None) -> None:
        """Refuses a changed subject. `count` is the number of samples to come; None on opening."""
        for subject in subjects if self._description else ():
            if self.covers(subject.name) and (count is None or not subject.ours):
                self._paces[subject.name].run(partial(self._compare, subject, where), count)

    def covers(self, name: str) -> bool:
        """Whether it has results for the subject `name`."""
        return name in self.results

    def tells_of(self, name: str) -> bool:
        """Whether the subject's results differ from sample to sample. Else most changes hide."""
        return self.covers(name) and bool(np.ptp(self.results[name], axis=0).any())

    def to_json(self) -> dict[str, Any]:
        results = {
            name: [[float(f"{x:.8g}") for x in row] for row in rows]
            for name, rows in self.results.items()
        }
        return {"description": self._description, "results": results}

    def agrees_with(self, other: "Probe", subjects: Sequence[Subject]) -> bool:
        """Whether both have recorded the same."""
        mine, theirs = self.results, other.results
        return set(mine) == set(theirs) and not any(
            _differing(mine[x.name], theirs[x.name], x.tolerance)
            for x in subjects
            if x.name in mine
        )

    def _compare(self, subject: Subject, where: object) -> None:
        stored, remedy = self.results[subject.name], "Pass that one, or build again with this one."
        try:
            found = _result(subject, self._description)
        except (Error, KeyError, TypeError, ValueError) as error:
            raise ArgumentError(
                f"The {subject.name} fails on samples that the one {where} was built with could "
                f"take. {remedy} The error was: {error}"
            ) from error
        if changed := _differing(stored, found, subject.tolerance):
            said = (
                f"The {subject.name} gives other results than the one {where} was built with, for "
                f"{changed} of {len(stored)} samples. "
            )
            if changed > subject.lenience:
                raise ArgumentError(said + remedy)
            warn(said + "If it has changed, build again.")


def without_samples(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """A stored probe, emptied if it may hold anything of a training sample. It then checks nothing.

    The names of its subjects stay, since they say how the run prepares its samples.
    """
    if not made_up.may_hold_samples(stored["description"]):
        return stored
    return {"description": None, "results": {name: [] for name in stored["results"]}}


def _repeatable(subjects: Sequence[Subject], description: Any) -> dict[str, np.ndarray]:
    results = {}
    for subject in subjects:
        with suppress(Exception):  # The user's code may raise anything.
            first, second = (_result(subject, description) for _ in range(2))
            if not _differing(first, second, subject.tolerance / 10):
                results[subject.name] = first
    return results


def _result(subject: Subject, description: Any) -> np.ndarray:
    with made_up.made(description, subject.count) as (inputs, originals):
        batch = Batch(inputs, originals=originals).take(slice(subject.count))
        rows = np.nan_to_num(_numbers(subject.run(batch), len(batch)), posinf=0, neginf=0)
    if rows.shape[1] <= SKETCHED:
        return rows
    return rows @ np.random.RandomState(0).randn(rows.shape[1], SKETCHED)


def _differing(stored: np.ndarray, found: np.ndarray, tolerance: float) -> int:
    """The number of samples whose results differ."""
    if stored.shape != found.shape:
        return len(stored)
    return int((gaps(stored, found) > tolerance).sum())


def _layer_sketch(vectors: np.ndarray) -> list[list[float]]:
    """A few signed sums of each row's values. Distances stay about what they were."""
    # A masked class has a score of −inf or −1e9, which would hide all the others.
    rows = np.where(vectors < -1e8, 0, vectors).astype(np.float64)
    if rows.shape[1] > LAYER_SKETCHED:
        rows *= np.random.RandomState(0).randint(2, size=rows.shape[1]) * 2 - 1
        rows = np.stack([rows[:, i::LAYER_SKETCHED].sum(1) for i in range(LAYER_SKETCHED)], 1)
    return [[float(f"{value:.6g}") for value in row] for row in rows]


def _numbers(result: Any, count: int) -> np.ndarray:
    """Any samples or vectors as (count, d) numbers, which differ if they do."""
    if isinstance(result, dict | tuple) or samples.is_frame(result):
        parts = result if isinstance(result, tuple) else [result[key] for key in result]
        return np.hstack([_numbers(part, count) for part in parts])
    if samples.is_sparse(result):
        return result.toarray().astype(float)
    if not isinstance(result, list):
        array = checks.as_array(result, "the result").reshape(count, -1)
        if array.dtype.kind in "biuf":
            return array.astype(float)
        result = array.tolist()
    return np.array([_summary(sample) for sample in result])


def _summary(sample: Any) -> np.ndarray:
    sample = sample["array"] if samples.is_sound(sample) else sample
    if not (hasattr(sample, "ndim") or samples.is_a(sample, "PIL.Image.Image")):
        return np.random.RandomState(zlib.crc32(repr(sample).encode())).randn(SKETCHED)
    values = checks.as_array(sample, "the result").ravel().astype(float)
    return values @ np.random.RandomState(0).randn(len(values), SKETCHED)

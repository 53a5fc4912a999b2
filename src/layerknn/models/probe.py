"""Notices that a model, an encoder or a view has changed, by trying it on made-up samples."""

import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.errors import ArgumentError, Error, warn
from layerknn.data.batches import Batch
from layerknn.models import made_up

SKETCHED = 8
# A check that computes for under the first, and takes under the second, runs in every call.
ALWAYS_CPU_SECONDS, LOCAL_SECONDS = 0.01, 0.25
TIME_SHARE = 0.01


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
    """Lets a quick check run every time, and a slow one for a small share of the time."""

    def __init__(self) -> None:
        self._seconds, self._cpu_seconds, self._last = np.inf, np.inf, -np.inf

    def due(self, large: bool = False) -> bool:
        """In a `large` call, any check is small beside the work, unless it calls a service."""
        quick = self._seconds < LOCAL_SECONDS and (large or self._cpu_seconds < ALWAYS_CPU_SECONDS)
        return quick or (time.monotonic() - self._last) * TIME_SHARE >= self._seconds

    @contextmanager
    def timing(self) -> Iterator[None]:
        """A check that fails is due again at once."""
        start, cpu, self._last = time.monotonic(), time.thread_time(), -np.inf
        yield
        self._last = time.monotonic()
        self._seconds = min(self._seconds, self._last - start)
        self._cpu_seconds = min(self._cpu_seconds, time.thread_time() - cpu)


class Probe:
    """A description of made-up samples, and a sketch of what each subject made of them."""

    def __init__(self, description: Any, results: Mapping[str, Any]) -> None:
        self._description = description
        self.results = {name: np.array(rows, float, ndmin=2) for name, rows in results.items()}
        self._paces = {name: Pace() for name in results}

    @classmethod
    def record(
        cls, subjects: Sequence[Subject], survey: Batch, labels: np.ndarray, private: bool
    ) -> Self:
        """Leaves out a subject that fails, or that does not repeat itself.

        Unless `private`, real samples are tried where made-up ones tell too little.
        """
        shown = {key: x for key, x in survey.originals.items() if key in made_up.KINDS}
        best, merit = cls(None, {}), 0
        for verbatim in [False] if private else [False, True]:
            if merit == 2 * len(subjects):
                break
            with suppress(Exception):  # Samples may be of any kind.
                description = made_up.describe((survey.inputs, shown), labels, private, verbatim)
                results = _repeatable(subjects, description)
                # Results that are all the same would hide most changes.
                own = sum(1 + bool(np.ptp(rows, axis=0).any()) for rows in results.values())
                if own > merit:
                    best, merit = cls(description, results), own
        return best

    def check(self, subjects: Sequence[Subject], where: object, count: int | None) -> None:
        """Refuses a changed subject. `count` is the number of samples to come; None on opening."""
        for subject in (x for x in subjects if self.covers(x.name)):
            pace, large = self._paces[subject.name], (count or 0) >= 4 * made_up.COUNT
            if count is None or (not subject.ours and pace.due(large)):
                with pace.timing():
                    self._compare(subject, where)

    def covers(self, name: str) -> bool:
        """Whether it has results for the subject `name`."""
        return name in self.results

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
    size = np.median(np.linalg.norm(stored, axis=1)) or np.abs(stored).max()
    return int((np.linalg.norm(stored - found, axis=1) > tolerance * size).sum())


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

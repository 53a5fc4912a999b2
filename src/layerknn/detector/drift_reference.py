"""What usual inputs look like, in a form that later inputs can be compared with.

Each input gives a few signals: its distance to the training data in every layer, the pattern of
those distances, its error probability and its `ood_p_value`. An event is a signal beyond one of
the reference's quantiles, a predicted class, or a class among the neighbours. Drift is an event
that has become more frequent.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from msgspec import Meta

from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import PerInput
from layerknn.detector import schema
from layerknn.detector.assessment import Assessment
from layerknn.detector.ood import LEAST_DISTANCE, are_copies, log_ratio
from layerknn.detector.schema import Array

NEAREST = 3
# The shares of the reference that lie beyond the cuts, on either side of each signal.
TAILS = (0.5, 0.25, 0.1, 0.03, 0.005)
# The cuts of a side that is no longer counted: no probability is below or above them.
NONE_BELOW, NONE_ABOVE = -1, 2
# The `ood_p_value` up to which an input is called unfamiliar.
UNFAMILIAR = 0.05
# The level, slope, bend and twist of the distances from the first layer to the last.
TRENDS = 4
# A new class is predicted as one or two known ones, and stands out most among those. So each class
# is counted by itself: all its inputs, the unfamiliar ones, those whose `ood_p_value` is among the
# lowest quarter, and those whose error probability is among the highest quarter, and tenth.
OF_PREDICTIONS = ("all", "unfamiliar", "less familiar", "doubtful", "very doubtful")
# A new class that lies between known ones is predicted now as one and now as another, but the same
# classes keep turning up among its neighbours. So the first three kinds are counted for those too.
KINDS = (*OF_PREDICTIONS, *(f"{kind}, nearby" for kind in OF_PREDICTIONS[:3]))
# At most so many classes are taken from so many nearest rows of each of the last two layers.
NEARBY, _NEARBY_ROWS, NO_CLASS = 8, 20, -1
_RIDGE = 1e-3


def unfamiliar(ood_p_value: np.ndarray) -> np.ndarray:
    """Alike for a p-value and for the journal's float32 copy of it."""
    return ood_p_value.astype(np.float32) <= np.float32(UNFAMILIAR)


@dataclass(frozen=True, eq=False)
class DriftSignals(PerInput):
    """What drift is read from, for n inputs.

    Attributes:
        distances: The mean distance to the three nearest training rows, (n, layers) float32.
        nearby: The neighbours' distinct classes, and then `NO_CLASS`, (n, `NEARBY`) int32.
    """

    distances: np.ndarray
    nearby: np.ndarray
    prediction: np.ndarray
    error_probability: np.ndarray
    ood_p_value: np.ndarray

    @classmethod
    def of(
        cls,
        table: NeighborTable,
        prediction: np.ndarray,
        error_probability: np.ndarray,
        p_value: np.ndarray,
    ) -> Self:
        return cls(nearest_distances(table), _nearby(table), prediction, error_probability, p_value)

    @classmethod
    def without_nearby(cls, distances: np.ndarray, *scores: np.ndarray) -> Self:
        """For a test that reads no neighbours' classes. `scores` are the last three fields."""
        return cls(distances, np.empty((len(distances), 0), np.int32), *scores)

    @classmethod
    def of_result(cls, result: Assessment) -> Self:
        return cls.of(result.table, *result._before_reply[:2], result.ood_p_value)


@dataclass(frozen=True, eq=False)
class DriftReference:
    """How often each event occurred among `size` usual inputs.

    Attributes:
        typical: Each layer's mean distance, (layers,).
        centre, spread: The mean and standard deviation of each layer's log distance, (layers,).
        whitening: Makes the standardised log distances uncorrelated, (layers, layers).
        cuts: For each signal the values to stay below and to exceed, (signals, 2, tails).
        counts: How often each event occurred: those of `cuts`, flattened, and then those of each
            class in each of `KINDS`.
    """

    size: Annotated[int, Meta(ge=1, le=2**40)]
    typical: Annotated[np.ndarray, Array("layers", least=LEAST_DISTANCE)]
    centre: Annotated[np.ndarray, Array("layers")]
    spread: Annotated[np.ndarray, Array("layers", least=LEAST_DISTANCE)]
    whitening: Annotated[np.ndarray, Array("layers", "layers")]
    cuts: Annotated[np.ndarray, Array("signals", 2, len(TAILS), dtype=np.float32)]
    counts: Annotated[np.ndarray, Array("events", least=0, most=2**40, dtype=np.int64)]

    def __post_init__(self) -> None:
        if (self.counts > self.size).any():
            raise ValueError("An event is counted more often than there are inputs")

    @classmethod
    def of(cls, inputs: DriftSignals, classes: int) -> Self:
        """Describes one or more random usual inputs, searched and scored as later ones will be."""
        size, layers = inputs.distances.shape
        typical = np.maximum(inputs.distances.sum(axis=0, dtype=np.float64) / size, LEAST_DISTANCE)
        logs = log_ratio(inputs.distances, typical)
        centre, spread = logs.mean(axis=0), np.maximum(logs.std(axis=0), _RIDGE)
        standard = (logs - centre) / spread
        covariance = standard.T @ standard / size + _RIDGE * np.eye(layers)
        whitening = np.linalg.inv(np.linalg.cholesky(covariance))
        model = cls(size, typical, centre, spread, whitening, np.empty(0), np.empty(0))
        signals = model.signals(inputs)
        if layers > 1:
            # Each input has pulled the covariance towards itself, which a later one has not. This
            # is its squared distance from the others alone (Sherman and Morrison).
            signals[-1] *= size / np.maximum(size - 1 - signals[-1], 1)
        ordered = np.sort(signals, axis=1)
        ranks = (np.array(TAILS) * (size - 1)).astype(int)
        cuts = np.stack([ordered[:, ranks], ordered[:, -1 - ranks]], axis=1)
        # Usual inputs repeat, and their signals are rounded differently from one batch size to the
        # next. So no cut may lie on a value that the reference has.
        margin = 1e-3 * np.abs(cuts) + 1e-4 * np.abs(ordered).mean(axis=1)[:, None, None]
        cuts += np.array([[-1], [1]]) * margin
        if layers > 1:
            cuts[-1, 0] = 0  # A pattern cannot be too usual.
        counts = _counts(ordered, cuts, _steady(inputs, typical), classes)
        return replace(model, cuts=cuts, counts=counts)

    @property
    def layers(self) -> int:
        return len(self.typical)

    @property
    def classes(self) -> int:
        return (len(self.counts) - self.cuts.size) // len(KINDS)

    def signals(self, inputs: DriftSignals) -> np.ndarray:
        """(signals, n) float32: error probability, p-value, each layer, trends, and pattern.

        The pattern is the squared Mahalanobis distance of the layers' log distances. A single layer
        has neither trends nor a pattern.
        """
        layers = self.layers
        found = np.empty((_signal_count(layers), len(inputs)), np.float32)
        found[0], found[1] = inputs.error_probability, inputs.ood_p_value
        found[2 : 2 + layers] = inputs.distances.T[:layers]
        if layers > 1:
            typical, centre, spread, trends, whitening = self._in_float32
            standard = (log_ratio(found[2 : 2 + layers], typical) - centre) / spread
            found[2 + layers : -1] = trends @ standard
            found[-1] = np.square(whitening @ standard).sum(axis=0)
        return found

    @cached_property
    def _in_float32(self) -> tuple[np.ndarray, ...]:
        """The constants of `signals`, which cost more to prepare than one input does to measure."""
        layers = self.layers
        angles = np.outer(np.arange(min(layers, TRENDS)), np.arange(layers) + 0.5)
        return (
            *(x.astype(np.float32)[:, None] for x in (self.typical, self.centre, self.spread)),
            np.cos(np.pi * angles / layers, dtype=np.float32),
            self.whitening.astype(np.float32),
        )

    def parts(self, events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Views of values along a last axis of events: (signals, 2, tails) and (kinds, classes)."""
        size, rest = self.cuts.size, events.shape[:-1]
        tails = events[..., :size].reshape(*rest, *self.cuts.shape)
        return tails, events[..., size:].reshape(*rest, len(KINDS), -1)

    def count(self, inputs: DriftSignals) -> np.ndarray:
        """How often each event occurs among these inputs, in the order of `counts`."""
        ordered = np.sort(self.signals(inputs), axis=1)
        return _counts(ordered, self.cuts, _steady(inputs, self.typical), self.classes)

    def to_json(self) -> dict[str, Any]:
        """Plain values, for the journal."""
        return schema.plain(self)

    @classmethod
    def from_json(cls, content: dict[str, Any], layers: int, classes: int) -> Self:
        """Reads what `to_json` gave. Anything else raises a ValueError."""
        return schema.read(content, cls, layers=layers, classes=classes)

    def _sizes(self, layers: int, classes: int) -> dict[str, int]:
        signals = _signal_count(layers)
        return {"signals": signals, "events": signals * 2 * len(TAILS) + len(KINDS) * classes}


def nearest_distances(table: NeighborTable) -> np.ndarray:
    """The `distances` of `DriftSignals`."""
    nearest = table.distances[:, :, :NEAREST]
    return nearest.sum(axis=2, dtype=np.float32) / nearest.shape[2]


def _nearby(table: NeighborTable) -> np.ndarray:
    """Where there are too many classes, those of the nearer rows are kept."""
    by_rank = table.labels[:, -2:, :_NEARBY_ROWS].transpose(0, 2, 1).astype(np.int32)
    labels = by_rank.reshape(len(table), by_rank.shape[1] * by_rank.shape[2])
    rows, order = np.arange(len(table))[:, None], labels.argsort(axis=1, kind="stable")
    first = np.empty(labels.shape, bool)
    ordered = labels[rows, order]
    new = ordered > NO_CLASS
    new[:, 1:] &= ordered[:, 1:] > ordered[:, :-1]
    first[rows, order] = new
    slots = first.cumsum(axis=1) - 1
    first &= slots < NEARBY
    found = np.full((len(table), NEARBY), NO_CLASS, np.int32)
    found[first.nonzero()[0], slots[first]] = labels[first]
    return found


def _steady(inputs: DriftSignals, typical: np.ndarray) -> DriftSignals:
    """Without the nearby classes of copies of stored rows, among which rounding chooses."""
    copies = are_copies(inputs.distances[:, : len(typical)], typical)
    return replace(inputs, nearby=np.where(copies[:, None], NO_CLASS, inputs.nearby))


def _signal_count(layers: int) -> int:
    return 2 + layers + (min(layers, TRENDS) + 1 if layers > 1 else 0)


def _counts(
    ordered: np.ndarray, cuts: np.ndarray, inputs: DriftSignals, classes: int
) -> np.ndarray:
    """`ordered` holds each signal's values in ascending order."""
    tails = [
        side
        for values, (low, high) in zip(ordered, cuts, strict=True)
        for side in (values.searchsorted(low), len(values) - values.searchsorted(high, "right"))
    ]
    doubt, p = inputs.error_probability, inputs.ood_p_value
    kinds = (
        np.s_[:],
        unfamiliar(p),
        p < cuts[1, 0, 1],
        doubt > cuts[0, 1, 1],
        doubt > cuts[0, 1, 2],
    )
    by_class = [np.bincount(inputs.prediction[rows], minlength=classes) for rows in kinds]
    nearby = (inputs.nearby[rows].ravel() for rows in kinds[:3])
    by_class += [np.bincount(x[x != NO_CLASS], minlength=classes) for x in nearby]
    return np.concatenate(tails + by_class)

"""The surplus: those of the latest inputs that are unfamiliar beyond what the reference had.

No single input can be told to be new, since usual ones are unfamiliar now and then. So a test first
asks whether there are too many of them. Only then are the inputs described as a mixture of usual
ones and a surplus, which gives each its probability.

The test reads rarities. An input's rarity in a signal is −log of the share of the reference that
lies farther out, as nearly as the reference's cuts tell it. Usual rarities have the mean 1, and
vary no more than exponential draws do, whatever the signal's distribution.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from scipy import special

from layerknn.detector.drift_reference import NONE_BELOW, TAILS, DriftReference, DriftSignals
from layerknn.detector.ood import log_ratio

# The most inputs that a call looks back over, its own included. A larger call is judged alone.
WINDOW = 512
# The numbers of latest inputs that are tested. A short span shows a clear change at once.
SPANS = (16, 32, 64, 128, 256, WINDOW)
# A bound on the share of calm calls that find a surplus.
FALSE_ALARM_RATE = 0.01
# The standard deviation of the classes' mean rarities, as measured on texts, images and sounds. It
# tells how far a mere change of the classes' frequencies can move the mean.
BETWEEN_CLASSES = 0.4
# A mean rarity that rose by under a few times this is no surplus, however many inputs show it.
SLACK = 0.02
# The least distance of a surplus from the usual inputs, in standard deviations. A smaller shift of
# all inputs is read as such a shift of some.
SEPARATION = 1.75
# The surplus is taken to be predicted as usual inputs are, with the weight of so many per class.
CLASS_PRIOR = 2
_RIDGE, _STEPS, _FARTHEST, _TINY = 0.02, 20, 6, 1e-30
# The rows of `DriftReference.signals`, and the other two axes of its cuts.
_DOUBT, _P_VALUE, _FIRST_LAYER = range(3)
_LOW, _HIGH = range(2)
_QUARTER, _RARE = TAILS.index(0.25), TAILS.index(0.03)


def surplus(reference: DriftReference, recent: DriftSignals, count: int) -> np.ndarray:
    """The probability that each of the last `count` inputs belongs to a surplus, (count,).

    It is exactly 0 for all of them unless the test finds one. `recent` holds judged inputs in
    their order, of which the last `max(count, WINDOW)` are read. The order within the last `count`
    does not matter. For calls of a few inputs, `SurplusWindow` gives the same for less.
    """
    if not count:
        return np.zeros(0)
    recent = recent[-max(count, WINDOW) :]
    signals, sides = reference.signals(recent), _Sides.of(reference)
    close = _close(reference, signals)
    rarities, spans = sides.rarities(signals, close), _spans(count, len(recent))
    clearest, showing = 0.0, None
    for span, limits in zip(spans, sides.limits(spans), strict=True):
        if ((means := rarities[:, -span:].mean(axis=1)) <= limits).all():
            continue
        # An input that is repeated is one draw. The surplus must show with and without the repeats,
        # since the reference may have had such repeats too.
        rows = len(recent) - span + _distinct(reference, signals[:, -span:])
        means = np.minimum(means, rarities[:, rows].mean(axis=1))
        mix = _class_change(_predicted(reference, recent), recent.prediction[rows])
        if (excess := sides.excess(means, len(rows), mix, len(spans)).max()) > clearest:
            clearest, showing = excess, rows[~close[rows]]
    if showing is None:
        return np.zeros(count)
    scores = _scores(reference, signals, rarities)
    found = _probabilities(scores, recent.prediction, showing, _predicted(reference, recent))
    return (found * ~close)[-count:]


class SurplusWindow:
    """The latest inputs with their rarities, so that a calm call measures only its own.

    `add(inputs)` returns what `surplus` would, with all the inputs added so far as `recent`. One
    thread may call it at a time. A new reference needs a new window.
    """

    def __init__(self, reference: DriftReference) -> None:
        self.reference, self._sides = reference, _Sides.of(reference)
        self._calls: list[DriftSignals] = []
        self._rarities = np.empty((0, len(self._sides.signals)))

    def add(self, inputs: DriftSignals) -> np.ndarray:
        """Appends one call's inputs, and gives the probability that each belongs to a surplus."""
        if not (count := len(inputs)):
            return np.zeros(0)
        kept, signals = max(count, WINDOW), self.reference.signals(inputs)
        rarities = self._sides.rarities(signals, _close(self.reference, signals))
        self._rarities = np.concatenate([self._rarities, rarities.T])[-kept:]
        self._calls = [*self._calls, inputs] if count < WINDOW else [inputs]
        spans = _spans(count, len(self._rarities))
        calm = (_averaging(spans) @ self._rarities <= self._sides.limits(spans)).all()
        if not calm or len(self._calls) * count > WINDOW:
            self._calls = [DriftSignals.joined(self._calls)[-kept:]]
        return np.zeros(count) if calm else surplus(self.reference, self._calls[0], count)


@lru_cache(maxsize=64)
def _spans(count: int, held: int) -> tuple[int, ...]:
    """None begins inside the call, which may be sorted by class."""
    return tuple(sorted({min(max(span, count), held) for span in SPANS}))


@lru_cache(maxsize=16)
def _averaging(spans: tuple[int, ...]) -> np.ndarray:
    """The weight of each input in the mean of each span, (spans, inputs)."""
    sizes = np.array(spans)[:, None]
    return (np.arange(spans[-1])[::-1] < sizes) / sizes


@dataclass(frozen=True, eq=False)
class _Sides:
    """The sides of a reference's signals that mean "unfamiliar".

    They are more doubt, a lower p-value, a greater distance in a layer or in all, a slope, bend or
    twist of the distances either way, and an unusual pattern, which comes last. Distances that are
    merely smaller are left out, since every new row makes them so.

    Attributes:
        size: The number of inputs in the reference.
        signals: Each side's signal, (sides,).
        signs: −1 for a low side, and 1 for a high one, (sides, 1).
        cuts: Times the sign, from the median outwards, (sides, tails, 1).
        values: The rarity of an input that is beyond so many cuts, (sides, tails + 1).
        alphas: Each side's part of the false alarms, (sides,).
    """

    size: int
    signals: np.ndarray
    signs: np.ndarray
    cuts: np.ndarray
    values: np.ndarray
    alphas: np.ndarray

    @classmethod
    @lru_cache(maxsize=8)
    def of(cls, reference: DriftReference) -> Self:
        every = range(len(reference.cuts))
        pairs = [(signal, _LOW if signal == _P_VALUE else _HIGH) for signal in every]
        pairs[-1:-1] = [(trend, _LOW) for trend in every[_FIRST_LAYER + reference.layers + 1 : -1]]
        signals, ways = np.array(pairs).T
        signs = np.where(ways == _HIGH, 1, -1).astype(np.float32)[:, None]
        # The counts, and not `TAILS`, since many inputs may have the same value.
        beyond = (reference.parts(reference.counts)[0][signals, ways] + 1) / (reference.size + 1)
        edges = np.pad(beyond, [(0, 0), (1, 1)], constant_values=(1, 0))
        # The mean of −log u between two edges. Its integral is u − u log u.
        widths, values = np.diff(edges), -np.log(edges[:, :-1])
        np.divide(np.diff(edges + special.entr(edges)), widths, out=values, where=widths < 0)
        # The p-value sums up the other signals, so it is the likeliest to show a change.
        alphas = FALSE_ALARM_RATE * ((signals == _P_VALUE) + 1 / len(signals)) / 2
        cuts = (signs * reference.cuts[signals, ways])[:, :, None]
        return cls(reference.size, signals, signs, cuts, values, alphas)

    def rarities(self, signals: np.ndarray, close: np.ndarray) -> np.ndarray:
        """(sides, n). Those that are `close` get the least."""
        passed = ((self.signs * signals[self.signals])[:, None] > self.cuts).sum(axis=1)
        return self.values[np.arange(len(passed))[:, None], passed * ~close]

    def excess(self, means: np.ndarray, size: int, mix: float, spans: int) -> np.ndarray:
        """By how many standard errors each side's mean over `size` inputs passes its test.

        It is the likelihood ratio test of two exponential samples, so it allows for the reference
        being a sample too. `mix` is the squared change of the classes' shares.
        """
        means, chance = np.maximum(means, 1), 1 / size + 1 / self.size
        pooled = (size * means + self.size) / (size + self.size)
        ratios = np.maximum((size + self.size) * np.log(pooled) - size * np.log(means), 0)
        ratios *= chance / (chance + SLACK**2 + BETWEEN_CLASSES**2 * mix)
        return np.sqrt(2 * ratios) + special.ndtri(self.alphas / spans)

    @lru_cache(maxsize=64)  # noqa: B019 - `of` keeps its few instances alive anyway.
    def limits(self, spans: tuple[int, ...]) -> np.ndarray:
        """The means up to which a span is calm at first sight, (spans, sides).

        They are those of a normal test, which is easier to pass than that of `excess`.
        """
        errors = np.sqrt(1 / np.array(spans)[:, None] + 1 / self.size + SLACK**2)
        return 1 - errors * special.ndtri(self.alphas / len(spans))


def _close(reference: DriftReference, signals: np.ndarray) -> np.ndarray:
    """Which inputs lie much nearer than usual on average, and far in no layer.

    A copy of a stored row does. Its pattern is as odd as that of a new style, yet it is familiar.
    """
    if not (layers := reference.layers):
        return np.zeros(signals.shape[1], bool)
    own, level = np.s_[_FIRST_LAYER : _FIRST_LAYER + layers], _FIRST_LAYER + layers * (layers > 1)
    if not (low := signals[level] < reference.cuts[level, _LOW, _RARE]).any():
        return low
    return low & (signals[own] <= reference.cuts[own, _HIGH, _QUARTER, None]).all(axis=0)


def _distinct(reference: DriftReference, signals: np.ndarray) -> np.ndarray:
    """One position for each input, however often it occurs. Rounding varies with the batch."""
    relative = signals[_FIRST_LAYER:][: reference.layers] / reference.typical[:, None]
    keys = np.vstack([signals[:_FIRST_LAYER], relative]).round(4)
    # Sorting one mixed number is much faster than sorting the columns.
    mixed = (keys * np.sqrt(2 + np.arange(len(keys)) * np.pi)[:, None]).sum(axis=0)
    return np.unique(mixed, return_index=True)[1]


def _predicted(reference: DriftReference, recent: DriftSignals) -> np.ndarray:
    """How often the reference has each class as its prediction, those added since included."""
    counts = reference.parts(reference.counts)[1][0]
    added = max(recent.prediction.max() + 1 - len(counts), 0)
    # A reference of release 1 counts every class for every input.
    return np.append(counts * reference.size / counts.sum(), np.zeros(added))


def _class_change(predicted: np.ndarray, prediction: np.ndarray) -> float:
    """The sum of the squared changes of the classes' shares, less what chance brings."""
    usual = predicted / predicted.sum()
    now = np.bincount(prediction, minlength=len(usual)) / len(prediction)
    chance = (1 - usual @ usual) * (1 / len(prediction) + 1 / predicted.sum())
    return max(float(np.square(now - usual).sum() - chance), 0)


def _scores(reference: DriftReference, signals: np.ndarray, rarities: np.ndarray) -> np.ndarray:
    """The signals on scales where usual inputs have about the mean 0 and the deviation 1."""
    logs = log_ratio(signals[_FIRST_LAYER:][: reference.layers], reference.typical[:, None])
    found = [*(logs - reference.centre[:, None]) / reference.spread[:, None]]
    shares = (reference.parts(reference.counts)[0] + 1) / (reference.size + 2)
    for signal in (_DOUBT, _P_VALUE):
        (low, high), (below, above) = reference.cuts[signal], shares[signal]
        if low[0] == NONE_BELOW:
            # After a merge. Half a scale would make all usual inputs lean towards the surplus.
            continue
        cuts = np.log(np.append(low[::-1], high).clip(_TINY))
        normal = special.ndtri(np.append(below[::-1], 1 - above))
        found.append(np.interp(np.log(signals[signal].clip(_TINY)), cuts, normal))
    if reference.layers > 1:
        found.append(rarities[-1] - 1)
    return np.clip(found, -_FARTHEST, _FARTHEST)


def _probabilities(
    scores: np.ndarray, prediction: np.ndarray, rows: np.ndarray, predicted: np.ndarray
) -> np.ndarray:
    """Fits a mixture to `rows`, and gives every input its probability of being of the surplus.

    Usual inputs have the mean score 0, so the mean of all points towards the surplus. Against the
    covariance of all, that is Fisher's discriminant between the two, although no input is known
    to be of either. Along it, expectation maximisation fits two Gaussians of the same width, each
    with its own shares of the predicted classes.
    """
    fitted, classes = scores[:, rows], prediction[rows]
    ridge = (_RIDGE + 2 * len(scores) / len(rows)) * np.eye(len(scores))
    direction = np.linalg.solve(np.cov(fitted, bias=True) + ridge, fitted.mean(axis=1))
    along, totals = direction @ fitted, np.bincount(classes, minlength=len(predicted))
    belongs = (along > along.mean()).astype(float)
    for _ in range(_STEPS):
        share = (belongs.sum() + 0.5) / (len(rows) + 1)
        centre = belongs @ along / max(belongs.sum(), _TINY)
        variance = np.mean(belongs * (along - centre) ** 2 + (1 - belongs) * along**2) + _TINY
        centre = max(centre, SEPARATION * np.sqrt(variance))
        new = np.bincount(classes, belongs, len(predicted))
        usual = predicted + totals - new + 1
        new += CLASS_PRIOR * usual / usual.mean()
        by_class = np.log(new / new.sum() * usual.sum() / usual)
        slope, offset = centre / variance, special.logit(share) - centre**2 / (2 * variance)
        belongs = special.expit(slope * along + offset + by_class[classes])
    found = special.expit(slope * (direction @ scores) + offset + by_class[prediction])
    # Beside a large surplus every usual input has some probability, and together those would use up
    # the budget. So the scale begins at a floor: 0.02 for a fifth of the inputs, and 0.25 for half.
    floor = min(2 * share**3, 0.5)
    return np.maximum(found - floor, 0) / (1 - floor)

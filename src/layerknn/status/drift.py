"""Whether an event is more frequent among new inputs than in the reference, and where.

Both tests allow for the reference being a finite sample, so more inputs never turn its sampling
error into an alarm. If nothing changes, inputs fall on either side of the reference's quantiles as
balls are drawn from Pólya's urn, filled with the reference and the inputs so far. That holds for
any distribution. A stream is tested by the log likelihood ratios of a change to that urn. Ratios
that are plainly small are left out, as −∞.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import special

from layerknn.core.classes import Classes
from layerknn.core.errors import some
from layerknn.detector.assessment import Assessment
from layerknn.detector.detector import Detector
from layerknn.detector.drift import KINDS, OF_PREDICTIONS, TAILS, DriftReference, DriftSignals
from layerknn.status.changepoints import FALSE_ALARM_RATE, Onset, onset, starts

# The part of the false alarms that the events of classes may cause.
CLASS_WEIGHT = 0.3
# The part of the rest that is kept for the two signs of harm: more doubt, and less familiarity.
HARM_WEIGHT = 0.5
# Log likelihood ratios: a rate is like another below the first, and clearly unlike it above the
# second. They are those of two and four standard errors.
_ALIKE, _UNLIKE = 2, 8
# Drift has ended once this share of the inputs since it began are usual ones in a row. A lull
# between two bursts is shorter.
CALM_SHARE = 0.2
_BLOCK = 2**15


@dataclass(frozen=True, eq=False)
class Drift:
    """The `size` inputs since `onset` differ from the reference. `counts` are their events."""

    onset: Onset
    size: int
    counts: np.ndarray


def reference_of(detector: Detector) -> DriftReference:
    """The detector's own, or for one from release 1 a reference without layers and classes.

    That is made from what it does have: its held-out scores and quantiles of error probabilities.
    """
    if detector._policy.drift is not None:
        return detector._policy.drift
    # No score is infinite, so that p-value tells how many there are.
    size, ladder = (
        round(1 / detector._scorer.ood.p_value(np.array([np.inf]))[0]) - 1,
        detector._scorer.forecasts[detector._policy.asked.answer].ladder,
    )
    ranks = np.arange(1, size + 1)
    errors = np.interp(ranks / (size + 1), ladder.accepted, ladder.thresholds)
    p = (ranks + 1) / (size + 1)
    nothing = np.empty((size, 0), np.float32), np.empty((size, 0), np.int32)
    signs = DriftSignals(*nothing, np.zeros(size, int), errors, p)
    reference = DriftReference.of(signs, detector._scorer.classes.count)
    # Nothing is more frequent than what always occurs.
    reference.counts[reference.cuts.size :] = size
    return reference


def in_batch(
    reference: DriftReference, counts: np.ndarray, size: int, alpha: float = FALSE_ALARM_RATE
) -> Drift | None:
    """Fisher's exact test of every event, with Bonferroni's correction. Order does not matter."""
    found = (p_values(reference, counts, size) <= alpha * _weights(reference)).any()
    return Drift(Onset(0, 0), size, counts) if found else None


def p_values(reference: DriftReference, counts: np.ndarray, size: int) -> np.ndarray:
    """Fisher's one-sided p-value of each event, or 1 if it is no more frequent than usual."""
    # Importing scipy.stats for this would add half a second to every `layerknn assess`.
    usual, found = reference.size, np.ones(len(counts))
    more = counts * usual > reference.counts * size
    total = (counts + reference.counts)[more, None]
    # The terms that are left out lie over six standard deviations below the mean.
    fewer = reference.counts[more, None] - np.arange(3 * math.isqrt(usual) + 10)
    ways = _log_choose(usual, fewer) + _log_choose(size, total - fewer)
    found[more] = np.exp(ways - _log_choose(usual + size, total)).sum(axis=1)
    return found


def in_stream(
    reference: DriftReference,
    signs: DriftSignals,
    edges: np.ndarray,
    checks: Sequence[int],
    alpha: float = FALSE_ALARM_RATE,
) -> list[Drift | None]:
    """The finding after each number of calls in `checks`. Call i is `edges[i]:edges[i + 1]`.

    A change is looked for only between calls, since a file is often sorted by class.
    """
    grids = [starts(calls) for calls in checks]
    marks = np.unique(np.concatenate([checks, *(grid for grid, _ in grids)]))
    between = [count(reference, signs[first:last]) for first, last in pairwise(edges[marks])]
    totals = np.cumsum([np.zeros_like(reference.counts), *between], axis=0)
    found: list[Drift | None] = []
    for calls, (grid, weights) in zip(checks, grids, strict=True):
        before = totals[marks.searchsorted(grid)]
        after = totals[marks.searchsorted(calls)] - before
        sizes = edges[calls] - edges[grid]
        ratios = _change(reference, before, after, edges[grid], sizes, weights * alpha)
        if ratios is None:
            found.append(None)
        else:
            best = ratios.argmax()
            found.append(Drift(onset(grid, edges[grid], ratios), int(sizes[best]), after[best]))
    return found


def count(reference: DriftReference, signs: DriftSignals) -> np.ndarray:
    """`reference.count`, in blocks that fit the processor's cache."""
    blocks = (signs[first : first + _BLOCK] for first in range(0, len(signs), _BLOCK))
    return sum(map(reference.count, blocks), np.zeros_like(reference.counts))


def _change(
    reference: DriftReference,
    before: np.ndarray,
    after: np.ndarray,
    earlier: np.ndarray,
    sizes: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray | None:
    """The best log likelihood ratio of each start, if together they raise the alarm.

    `before` and `after` are (starts, events): the counts among the `earlier` inputs, and among the
    `sizes` inputs since. The signals' weight is shared between their single events and their
    shifts, and a shift is filed under the event of lying beyond the median.
    """
    sizes, earlier = sizes[:, None], earlier[:, None]
    urn = reference.counts + before, reference.size + earlier
    ratios = _rises(*urn, after, sizes) + np.log(_weights(reference))
    tails = reference.parts(ratios)[0]
    shifts = _shifts(reference.parts(urn[0])[0], urn[1], reference.parts(after)[0], sizes)
    tails[..., 0] = np.logaddexp(tails[..., 0], shifts + np.log(_side_weights(reference)))
    tails -= np.log(2)

    def alarm() -> bool:
        return weights @ np.exp(np.minimum(ratios, 100)).sum(axis=1) >= 1

    if not alarm():
        return None
    ratios[~_lasting(reference, before, after, earlier, sizes)] = -np.inf
    return ratios.max(axis=1) if alarm() else None


def _lasting(
    reference: DriftReference,
    before: np.ndarray,
    after: np.ndarray,
    earlier: np.ndarray,
    sizes: np.ndarray,
) -> np.ndarray:
    """Which events have risen above the reference's rate, and have not since fallen back to it.

    So the alarm ends when its cause is removed, and the return to normal is not a second change.
    """
    surplus, rates = _surplus(reference, after, sizes), after / sizes
    calm = surplus.max(axis=1) < _UNLIKE
    returned = calm & (_surplus(reference, before, earlier).max(axis=1) >= _UNLIKE)
    # For each start along the columns: its clearest event's rate since each start along the rows.
    since = rates[:, surplus.argmax(axis=1)]
    fallen = (since < since.diagonal()) & (sizes * _divergence(since, since.diagonal()) > _UNLIKE)
    long_enough = (sizes < sizes.T) & (sizes >= CALM_SHARE * sizes.T)
    ended = (fallen & long_enough & calm[:, None]).any(axis=0)
    return (surplus > _ALIKE) & ~(returned | ended)[:, None]


def _surplus(reference: DriftReference, counts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The log likelihood ratio of each event being more frequent than in the reference."""
    usual, rates = reference.counts / reference.size, counts / np.maximum(sizes, 1)
    pooled = (reference.counts + counts) / (reference.size + sizes)
    ratios = sizes * _divergence(rates, pooled) + reference.size * _divergence(usual, pooled)
    return np.where(rates > usual, ratios, 0)


def _divergence(rate: np.ndarray, other: np.ndarray) -> np.ndarray:
    other = other.clip(1e-12, 1 - 1e-12)
    return special.rel_entr(rate, other) + special.rel_entr(1 - rate, 1 - other)


def _weights(reference: DriftReference) -> np.ndarray:
    """Each event's part of the false alarms."""
    tails, classes = len(TAILS), len(KINDS) * reference.classes
    of_tails = np.repeat(_side_weights(reference).ravel() / tails, tails)
    return np.append(of_tails, np.full(classes, CLASS_WEIGHT / classes))


def _side_weights(reference: DriftReference) -> np.ndarray:
    """The parts of each signal's fall and rise, (signals, 2)."""
    weights = np.full((len(reference.cuts), 2), (1 - HARM_WEIGHT) / (2 * len(reference.cuts)))
    weights[[0, 1], [1, 0]] += HARM_WEIGHT / 2
    return (1 - CLASS_WEIGHT) * weights


def _log_choose(n: int, k: np.ndarray) -> np.ndarray:
    """−∞ outside 0 to n, where the log of the gamma function has its poles."""
    return special.gammaln(n + 1) - special.gammaln(k + 1) - special.gammaln(n - k + 1)


# The shifts that are bet on, in standard deviations, and the share of the inputs that each moves.
SHIFTS = np.array([0.1, 0.2, 0.35, 0.6, 1.0, 1.7, 1.7, 1.7])[:, None]
MOVING = np.array([1, 1, 1, 1, 1, 1, 0.1, 0.3])[:, None]
# The bet on an event is that it has become about this many times as frequent.
RISE = 3
# Counts that are fewer standard errors out than this could add nothing to an alarm.
_NOTABLE = 2


def _rises(hits: np.ndarray, held: np.ndarray, counts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """For events that occurred `hits` times in `held` inputs, then `counts` times in `sizes`."""
    usual = (hits + 1) / (held + 1)
    noise = np.sqrt(sizes * usual * (1 - usual) * (1 + sizes / held))
    rising = counts > sizes * usual + _NOTABLE * noise
    k, n, a, b = (
        np.broadcast_to(x, counts.shape)[rising] for x in (counts, sizes, hits + 1, held - hits)
    )
    rarity = np.maximum((a + b) / (RISE * a) - 1, 1)
    ratios = np.full(counts.shape, -np.inf)
    changed = special.betaln(1 + k, rarity + n - k) + np.log(rarity)
    ratios[rising] = changed - special.betaln(a + k, b + n - k) + special.betaln(a, b)
    return ratios


def _shifts(
    hits: np.ndarray, held: np.ndarray, counts: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """For whole signals moving down or up, (starts, signals, 2).

    `hits` and `counts` are (starts, signals, 2, tails). The bet is another urn with as many balls,
    in which each bin's share is tilted by its normal score.
    """
    urn, drawn = _bins(hits, held) + 0.5, _bins(counts, sizes)
    shares = urn / urn.sum(axis=2, keepdims=True)
    scores = special.ndtri(shares.cumsum(axis=2) - shares / 2)
    scores -= (shares * scores).sum(axis=2, keepdims=True)
    moved = (drawn * scores).sum(axis=2) / np.sqrt(sizes * (1 + sizes / held))
    start, signal = np.nonzero(np.abs(moved) > _NOTABLE)
    urn, drawn, scores = (x[start, signal, None] for x in (urn, drawn, scores))
    upwards = moved[start, signal] > 0
    tilted = urn * np.exp(np.where(upwards, 1, -1)[:, None, None] * SHIFTS * scores)
    tilted *= urn.sum(axis=2, keepdims=True) / tilted.sum(axis=2, keepdims=True)
    tilted = MOVING * tilted + (1 - MOVING) * urn
    logs = _log_rising(tilted, drawn) - _log_rising(urn, drawn)
    ratios = np.full((*moved.shape, 2), -np.inf)
    ratios[start, signal, upwards.astype(int)] = np.logaddexp.reduce(logs, 1) - np.log(len(SHIFTS))
    return ratios


def _bins(tails: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """The counts between the cuts, from the lowest up. The outermost cuts are not used."""
    totals = np.broadcast_to(totals[:, :, None], (*tails.shape[:2], 1))
    below = [0 * totals, tails[:, :, 0, -2:0:-1], totals - tails[:, :, 1, :-1], totals]
    return np.diff(np.concatenate(below, axis=2), axis=2)


def _log_rising(balls: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    return (special.gammaln(balls + drawn) - special.gammaln(balls)).sum(axis=2)


# Once drift is established, this level is enough to say where it shows.
SHOWING = 0.02


@dataclass(frozen=True)
class Places:
    """The layers and class indices, the clearest first, and sentences about them."""

    layers: tuple[str, ...] = ()
    classes: tuple[int, ...] = ()
    signs: tuple[str, ...] = ()


def explained(
    drift: Drift | None, reference: DriftReference, layers: Sequence[str], classes: Classes
) -> Places:
    """Says in which layers and classes `drift` shows, and in what way."""
    if drift is None:
        return Places()
    tails, by_class = reference.parts(p_values(reference, drift.counts, drift.size))
    (predicted, *kinds), nearby = np.split(by_class, [len(OF_PREDICTIONS)])
    now, usual = drift.counts / drift.size, reference.counts / reference.size
    sides = tails.min(axis=2) * 2 * len(TAILS)
    signs = []

    in_layers = sides[2 : 2 + reference.layers]
    showing = _showing(in_layers.min(axis=1))
    for side, way in enumerate(["closer to", "farther from"]):
        if found := [layers[x] for x in showing if in_layers[x].argmin() == side]:
            where = f"layer{'s' * (len(found) > 1)} {some(found)}"
            signs.append(f"Inputs lie {way} the training data than usual in {where}.")
    if not showing and (sides[2 + reference.layers :] <= SHOWING).any():
        signs.append("The layers' distances to the training data form an unusual pattern.")

    if sides[0].min() <= SHOWING:
        signs.append(f"The detector has {['less', 'more'][sides[0].argmin()]} doubt than usual.")
    if tails[1, 0, -3:].min() * 3 <= SHOWING:  # Those are the cuts at 10% and beyond.
        signs.append("More inputs than usual are unfamiliar.")
    elif sides[1].min() <= SHOWING and not signs:
        signs.append(f"Inputs are a little {['less', 'more'][sides[1].argmin()]} familiar.")

    if frequent := _showing(predicted):
        after, before = (reference.parts(x)[1][0, frequent].sum() for x in (now, usual))
        signs.append(
            f"{after:.0%} of inputs are predicted as {_listed(frequent, classes)}, against "
            f"{before:.0%} in the calibration data."
        )
    unusual = np.min(kinds, axis=0) * len(kinds)
    if strange := _showing(unusual):
        listed = _listed(strange, classes)
        signs.append(f"More unfamiliar or doubtful inputs than usual are predicted as {listed}.")
    among = _showing(np.minimum(predicted, unusual))
    if not among and (among := _showing(nearby[0])):
        listed = _listed(among, classes)
        signs.append(f"More inputs than usual lie near the training examples of {listed}.")
    # Where all inputs are less familiar, those near any class are, and that names no class.
    if not signs and (among := _showing(nearby[1:].min(axis=0) * len(nearby[1:]))):
        listed = _listed(among, classes)
        signs.append(f"More unusual inputs than before lie near the training examples of {listed}.")
    return Places(tuple(layers[x] for x in showing), tuple(among), tuple(signs))


def _showing(p: np.ndarray) -> list[int]:
    return np.argsort(p, kind="stable")[: (p * len(p) <= SHOWING).sum()].tolist()


def _listed(indices: Sequence[int], classes: Classes) -> str:
    return ("" if classes.names else "class ") + some(map(classes.name, indices))


class DriftWatch:
    """Tests all the inputs that were added, as one batch."""

    def __init__(self, detector: Detector, class_names: Sequence[str] | None = None) -> None:
        self.reference = reference_of(detector)
        self._layers, self._classes = detector.layers, Classes(self.reference.classes, class_names)
        self._counts, self._size = np.zeros_like(self.reference.counts), 0

    def add(self, result: Assessment) -> None:
        result = result._judged
        self._counts += self.reference.count(DriftSignals.of_result(result))
        self._size += len(result)

    def found(self) -> Drift | None:
        return in_batch(self.reference, self._counts, self._size)

    def warning(self) -> str | None:
        """What to tell the user, if the inputs have drifted."""
        if (found := self.found()) is None:
            return None
        return " ".join(
            [
                "These inputs have drifted from the calibration data, so there may be more errors "
                "than expected, also among accepted answers.",
                *explained(found, self.reference, self._layers, self._classes).signs[:2],
                "Only labels can tell: see layerknn status.",
            ]
        )

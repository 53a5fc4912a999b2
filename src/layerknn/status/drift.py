"""Whether an event is more frequent among new inputs than in the reference, and where.

Both tests allow for the reference being a finite sample, so more inputs never turn its sampling
error into an alarm. If nothing changes, inputs fall on either side of the reference's quantiles as
balls are drawn from Pólya's urn, filled with the reference and the inputs so far. That holds for
any distribution. A stream is tested by the log likelihood ratios of a change to that urn. Ratios
that are plainly small are left out, as −∞.

Each input of a stream is counted against the reference of its own detector. Where there are
several, the urn is their mixture, with no more balls than if all had the same sampling error.
"""

import math
from bisect import bisect, insort
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from layerknn.core.classes import Classes
from layerknn.core.errors import Error, some
from layerknn.core.keys import edges_of
from layerknn.data import previews
from layerknn.detector.detector import Detector
from layerknn.detector.drift_reference import (
    KINDS,
    OF_PREDICTIONS,
    TAILS,
    DriftReference,
    DriftSignals,
)
from layerknn.repository import Repository
from layerknn.status.binomial import log_choose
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
# A reference from `learn` is no random sample. It fits its own inputs a little too well, has more
# than its share of a former surplus, and may be older than its detector's weights. So an event has
# to exceed so many times its odds there.
SLACK = 1.5
_BLOCK = 2**15
# The shifts that are bet on, in standard deviations, and the share of the inputs that each moves.
SHIFTS = np.array([0.1, 0.2, 0.35, 0.6, 1.0, 1.7, 1.7, 1.7])[:, None]
MOVING = np.array([1, 1, 1, 1, 1, 1, 0.1, 0.3])[:, None]
# The bet on an event is that it has become about this many times as frequent.
RISE = 3
# Counts that are fewer standard errors out than this could add nothing to an alarm.
_NOTABLE = 2
# Once drift is established, this level is enough to say where it shows.
SHOWING = 0.02
COLUMN_SAMPLE, MOST_NAMED = 600, 5
_COLUMN_LEVEL = 0.01
# Inputs that were picked as unfamiliar are a little extreme in every column. So a column is named
# only if its evidence is this part of the clearest one's.
_OF_CLEAREST = 1 / 3


@dataclass(frozen=True, eq=False)
class Drift:
    """The `size` inputs since `onset` differ from `reference`. `counts` are their events.

    Attributes:
        usual: The rate of each event in the reference, without any `SLACK`.
    """

    onset: Onset
    size: int
    counts: np.ndarray
    reference: DriftReference
    usual: np.ndarray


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
    no_layers = np.empty((size, 0), np.float32)
    signs = DriftSignals.without_nearby(no_layers, np.zeros(size, int), errors, p)
    reference = DriftReference.of(signs, detector._scorer.classes.count)
    # Nothing is more frequent than what always occurs.
    reference.counts[reference.cuts.size :] = size
    return reference


def in_batch(
    reference: DriftReference,
    counts: np.ndarray,
    size: int,
    learnt: bool = False,
    floors: np.ndarray | float = 0,
) -> Drift | None:
    """Fisher's exact test of every event, with Bonferroni's correction. Order does not matter.

    Against a `learnt` reference, an event also has to exceed its rate in `Stream.floors`.
    """
    usual = reference.counts / reference.size
    if learnt:
        reference = _with_rates(reference, np.maximum(_slackened(usual), floors), reference.size)
    found = (p_values(reference, counts, size) <= FALSE_ALARM_RATE * _weights(reference)).any()
    return Drift(Onset(0, 0), size, counts, reference, usual) if found else None


def p_values(reference: DriftReference, counts: np.ndarray, size: int) -> np.ndarray:
    """Fisher's one-sided p-value of each event, or 1 if it is no more frequent than usual."""
    # Importing scipy.stats for this would add half a second to every `layerknn assess`.
    usual, found = reference.size, np.ones(len(counts))
    more = counts * usual > reference.counts * size
    total = (counts + reference.counts)[more, None]
    # The terms that are left out lie over six standard deviations below the mean.
    fewer = reference.counts[more, None] - np.arange(3 * math.isqrt(usual) + 10)
    ways = log_choose(usual, fewer) + log_choose(size, total - fewer)
    found[more] = np.exp(ways - log_choose(usual + size, total)).sum(axis=1)
    return found


class Stream:
    """Inputs in calls, of which call i is `edges[i]:edges[i + 1]`.

    A change is looked for only between calls, since a file is often sorted by class.

    Args:
        references: Of one shape. Input i was judged under the one at `which[i]`.
        learnt: Whether each of them comes from `learn`.
    """

    def __init__(
        self,
        references: Sequence[DriftReference],
        learnt: Sequence[bool],
        which: np.ndarray,
        signs: DriftSignals,
        edges: np.ndarray,
    ) -> None:
        self._references, self._which, self._signs, self.edges = references, which, signs, edges
        self._learnt, self._runs = np.array(learnt), edges_of(which)
        self._sizes = np.array([x.size for x in references])
        self._usual = np.array([x.counts / x.size for x in references])
        self._bars = np.where(self._learnt[:, None], _slackened(self._usual), self._usual)
        # The rate of each event that `accustom` has made usual.
        self.floors = np.zeros(self._usual.shape[1])
        # For some positions: the events before them, and then the inputs under each reference.
        self._marks, self._totals = [0], {0: np.zeros(sum(self._usual.shape), int)}
        firsts = np.unique(which, return_index=True)[1]
        self.arrivals = edges.searchsorted(firsts, "right") - 1

    def drift(self, calls: int, alpha: float = FALSE_ALARM_RATE, first: int = 0) -> Drift | None:
        """The finding after so many `calls`, of which those before `first` are left out."""
        grid, weights = starts(calls - first)
        # A new calibration may have ended a drift, however short a while ago.
        renewed = self.arrivals[~self._learnt & (self.arrivals > first) & (self.arrivals < calls)]
        grid, places = np.unique(np.append(grid + first, renewed[-1:]), return_inverse=True)
        weights = np.bincount(places[: len(weights)], weights, len(grid))
        positions, end = self.edges[grid], self.edges[calls]
        after, shares = self._between(positions, end)
        sizes = (end - positions)[:, None]
        shares = shares / sizes
        usual, bars = shares @ self._usual, shares @ self._bars
        size = (shares @ self._sizes**-0.5)[:, None] ** -2

        # Earlier inputs under the same reference join its urn, unless that one is learnt.
        run, own = self._runs.searchsorted(positions, "right") - 1, self._which[positions]
        begins = np.where(self._learnt[own], positions, self._runs[run].clip(self.edges[first]))
        before, earlier = self._between(begins, positions)[0], (positions - begins)[:, None]
        rates, balls = self._usual[own], self._sizes[own, None]
        part = (self._runs[run + 1].clip(max=end) - positions)[:, None] / sizes
        held = (size**-0.5 + part * ((balls + earlier) ** -0.5 - balls**-0.5)) ** -2
        urn = bars + part * ((rates * balls + before) / (balls + earlier) - rates)

        reference = self._references[own[-1]]
        ratios = _ratios(
            reference, urn.clip(0, 1) * held, held, after, sizes, shares @ self._learnt
        )

        def alarm() -> bool:
            return alpha * weights @ np.exp(np.minimum(ratios, 100)).sum(axis=1) >= 1

        if not alarm():
            return None
        strayed = _surplus(rates, balls, before, earlier).max(axis=1) >= _UNLIKE
        surplus = _surplus(bars, size, after, sizes)
        ratios[~_lasting(surplus, usual, after, sizes, strayed, np.isin(grid, renewed))] = -np.inf
        if not alarm():
            return None
        likelihoods = np.where(weights > 0, ratios.max(axis=1), -np.inf)
        best = likelihoods.argmax()
        pooled = _with_rates(reference, bars[best], round(size[best, 0]))
        began = onset(grid, positions, likelihoods)
        return Drift(began, int(sizes[best, 0]), after[best], pooled, usual[best])

    def accustom(self, first: int, calls: int) -> None:
        """Takes what these calls show to be usual from now on, where references are learnt."""
        (counts,), (under,) = self._between(self.edges[[first]], self.edges[calls])
        size = under.sum()
        showing = _surplus(under @ self._usual / size, self._sizes.min(), counts, size) > _ALIKE
        self.floors = np.maximum(self.floors, np.where(showing, _slackened(counts / size), 0))
        self._bars[self._learnt] = np.maximum(self._bars[self._learnt], self.floors)

    def _between(self, firsts: np.ndarray, ends: np.ndarray) -> list[np.ndarray]:
        """The events among the inputs of each span, and its inputs under each reference."""
        low, high = (np.array([self._total(int(x)) for x in np.ravel(y)]) for y in (firsts, ends))
        return np.hsplit(high - low, [self._usual.shape[1]])

    def _total(self, position: int) -> np.ndarray:
        if position not in self._totals:
            mark = self._marks[bisect(self._marks, position) - 1]
            signs, which = self._signs[mark:position], self._which[mark:position]
            under = np.bincount(which, minlength=len(self._references))
            present = np.flatnonzero(under).tolist()
            counts = np.sum([count(self._references[x], signs[which == x]) for x in present], 0)
            self._totals[position] = self._totals[mark] + np.append(counts, under)
            insort(self._marks, position)
        return self._totals[position]


def _slackened(rates: np.ndarray) -> np.ndarray:
    return SLACK * rates / (1 + (SLACK - 1) * rates)


def _with_rates(reference: DriftReference, rates: np.ndarray, size: int) -> DriftReference:
    return replace(reference, size=size, counts=np.rint(rates.clip(0, 1) * size).astype(np.int64))


def count(reference: DriftReference, signs: DriftSignals) -> np.ndarray:
    """`reference.count`, in blocks that fit the processor's cache."""
    blocks = (signs[first : first + _BLOCK] for first in range(0, len(signs), _BLOCK))
    return sum(map(reference.count, blocks), np.zeros_like(reference.counts))


def _ratios(
    reference: DriftReference,
    hits: np.ndarray,
    held: np.ndarray,
    counts: np.ndarray,
    sizes: np.ndarray,
    learnt: np.ndarray,
) -> np.ndarray:
    """The weighted log likelihood ratio of each start and event.

    Each start's urn has `hits` among `held` balls, and the `sizes` inputs since have the `counts`.
    The signals' weight is shared between their single events and their shifts, and a shift is filed
    under the event of lying beyond the median. With any `learnt` reference, a shift proves nothing.
    """
    ratios = _rises(hits, held, counts, sizes) + np.log(_weights(reference))
    tails, rows = reference.parts(ratios)[0], learnt == 0
    urn, drawn = (reference.parts(x)[0][rows] for x in (hits, counts))
    shifts = _shifts(urn, held[rows], drawn, sizes[rows]) + np.log(_side_weights(reference))
    tails[rows, ..., 0] = np.logaddexp(tails[rows, ..., 0], shifts)
    tails -= np.log(2)
    return ratios


def _lasting(
    surplus: np.ndarray,
    usual: np.ndarray,
    counts: np.ndarray,
    sizes: np.ndarray,
    strayed: np.ndarray,
    renewed: np.ndarray,
) -> np.ndarray:
    """Which events have risen above the reference's rate, and have not since fallen back to it.

    So the alarm ends when its cause is removed. The return to normal is no second change, though
    the inputs before a start have `strayed`. At some starts, the reference was `renewed`.
    """
    calm, clearest = surplus.max(axis=1) < _UNLIKE, surplus.argmax(axis=1)
    # For each start along the columns: its clearest event's rate since each start along the rows,
    # as it would be under its own references.
    since = ((counts / sizes - usual)[:, clearest] + usual[:, clearest].diagonal()).clip(0, 1)
    fallen = (since < since.diagonal()) & (sizes * _divergence(since, since.diagonal()) > _UNLIKE)
    long_enough = (sizes < sizes.T) & ((sizes >= CALM_SHARE * sizes.T) | renewed[:, None])
    ended = (fallen & long_enough & calm[:, None]).any(axis=0)
    return (surplus > _ALIKE) & ~(calm & strayed | ended)[:, None]


def _surplus(
    usual: np.ndarray, size: np.ndarray, counts: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """The log likelihood ratio of each event being more frequent than among `size` usual inputs."""
    usual, rates = usual.clip(0, 1), counts / np.maximum(sizes, 1)
    pooled = (usual * size + counts) / (size + sizes)
    ratios = sizes * _divergence(rates, pooled) + size * _divergence(usual, pooled)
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


@dataclass(frozen=True)
class DriftPlaces:
    """The layers and class indices, the clearest first, and sentences about them."""

    layers: tuple[str, ...] = ()
    classes: tuple[int, ...] = ()
    signs: tuple[str, ...] = ()


def explained(drift: Drift | None, layers: Sequence[str], classes: Classes) -> DriftPlaces:
    """Says in which layers and classes `drift` shows, and in what way."""
    if drift is None:
        return DriftPlaces()
    reference = drift.reference
    tails, by_class = reference.parts(p_values(reference, drift.counts, drift.size))
    (predicted, *kinds), nearby = np.split(by_class, [len(OF_PREDICTIONS)])
    now, usual = drift.counts / drift.size, drift.usual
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
    of_layers = len(signs)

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
    # The names of layers tell most readers least.
    signs = signs[of_layers:] + signs[:of_layers]
    return DriftPlaces(tuple(layers[x] for x in showing), tuple(among), tuple(signs))


def _showing(p: np.ndarray) -> list[int]:
    return np.argsort(p, kind="stable")[: (p * len(p) <= SHOWING).sum()].tolist()


def _listed(indices: Sequence[int], classes: Classes) -> str:
    return ("" if classes.names else "class ") + some(map(classes.name, indices))


def changed_columns(repository: Repository, inputs: Sequence[bytes]) -> dict[str, str]:
    """A sentence for each column in which `inputs` differ from the stored rows, the clearest first.

    Both are read from their previews, so recording pays nothing for it.
    """
    names = repository._feature_names or ()
    if not (new := _table(inputs, names)):
        return {}
    sample = np.sort(np.random.default_rng(0).permutation(len(repository))[:COLUMN_SAMPLE])
    old = _table(repository._previews(repository.ids[sample]), names)
    events = [
        (*x, name) for name in new if name in old for x in _column_events(old[name], new[name])
    ]
    events.sort(key=lambda x: -x[0])
    least = max(math.log(len(events) / _COLUMN_LEVEL), _OF_CLEAREST * events[0][0]) if events else 0
    found: dict[str, str] = {}
    for evidence, words, name in events:
        if evidence >= least and len(found) < MOST_NAMED:
            found.setdefault(name, f'The column "{name}" is {words} than in the training data.')
    return found


def _table(rows: Iterable[bytes], names: Sequence[str]) -> dict[str, list[Any]]:
    """Empty unless these are the previews of a table's rows."""
    columns: dict[str, list[Any]] = {}
    known = set(names)
    for shown in map(_read, rows):
        cells: Iterable[tuple[str, Any]] = ()
        if isinstance(shown, np.ndarray) and (names or len(shown) < previews.VALUES):
            own = names or [f"x{x}" for x in range(len(shown))]
            cells = zip(own, shown.tolist(), strict=False)
        elif isinstance(shown, str):
            lines = (line.partition(": ") for line in shown.split("\n") if not line.endswith("…"))
            cells = ((name, _value(cell)) for name, _, cell in lines if name in known)
        for name, value in cells:
            columns.setdefault(name, []).append("(missing)" if value != value else value)
    return columns


def _read(preview: bytes) -> previews.Shown | None:
    """A damaged preview is no reason to withhold the status."""
    with suppress(Error):
        return previews.read(preview)
    return None


def _value(cell: str) -> float | str:
    try:
        return float(np.float32(cell))
    except ValueError:
        return cell


def _column_events(old: Sequence[Any], new: Sequence[Any]) -> Iterator[tuple[float, str]]:
    """Ways in which a column may have changed, each with its log likelihood ratio."""

    def evidence(before: int, after: int) -> float:
        table = np.array([[before, len(old) - before], [after, len(new) - after]])
        expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
        return float(special.rel_entr(table, expected).sum()) * (after > expected[1, 0])

    was, now = (Counter(x for x in y if isinstance(x, str)) for y in (old, new))
    for value, count in now.most_common(20):
        words = "missing" if value == "(missing)" else f'"{value:.40}"'
        yield evidence(was[value], count), f"more often {words}"
    before, after = (np.array([x for x in y if not isinstance(x, str)]) for y in (old, new))
    for cut in (
        np.quantile(before, [0.01, 0.1, 0.5, 0.9, 0.99], method="nearest") if len(before) else ()
    ):
        yield evidence((before > cut).sum(), (after > cut).sum()), "higher"
        yield evidence((before < cut).sum(), (after < cut).sum()), "lower"

"""What the latest answers say about the detector's error probabilities, before any `learn`.

The detector's doubt is corrected in three ways. Its odds may be too low by a factor, and errors
may strike any input alike. A surplus of unfamiliar inputs may do much harm or none. And one class
or segment may have changed, as when its meaning has. Inputs are queued by their doubt and by
chance, and never by their labels, so every answer can speak here as it is.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import scipy

from layerknn.journal.journal import Records
from layerknn.journal.legend import members

ANSWERS = 1_000
# After so many later answers, one counts half.
_HALF_LIFE = 200
# The values that are considered, each with its share of belief before any answer.
_FACTORS = {1: 0.7, 1.5: 0.2, 2.5: 0.08, 5: 0.02}
_FLOORS_IN_LIMITS = {0: 0.94, 0.3: 0.03, 0.6: 0.015, 1.2: 0.008, 2.5: 0.004, 6: 0.002, 15: 0.001}
_HARMS = {0: 0.02, 0.15: 0.02, 0.4: 0.04, 0.7: 0.12, 0.99: 0.8}
FIRST_HARM = 0.9
# A surplus has ended after so many answers without one.
_CALM = 150
# The share of a changed group's answers that goes wrong, if a part has changed and if all has.
_PART, _WHOLE = 0.3, 0.9
# The chances that a group has changed since its last answer, in limits, and that it has recovered.
_ONSET, _RECOVERY = 0.03, 0.03
# Under a lax budget too, only an error with less doubt than this is a surprise.
_SURE = 0.05
_UNEASE_HALF_LIFE, _SURPRISE_HALF_LIFE = 200, 50


@dataclass(frozen=True)
class Outlook:
    """Turns the detector's doubts into risks. Without answers, only a surplus makes a difference.

    Attributes:
        factor: By which the odds of an error are higher than the detector says.
        floor: The further share of answers that is wrong, however sure the detector is.
        harm: The same for inputs of a surplus.
        classes, segments: The same for each of those that may have changed.
        unease: About how many changes of a class or segment have just been found, or hinted at.
    """

    factor: float = 1.0
    floor: float = 0.0
    harm: float = FIRST_HARM
    classes: Mapping[int, float] = field(default_factory=dict)
    segments: Mapping[int, float] = field(default_factory=dict)
    unease: float = 0.0

    @classmethod
    def of(cls, answers: Records, limit: float, by_segment: bool = False) -> Self:
        """`limit` is the tightest budget, which sets the scale of what matters."""
        # Other labels of accepted answers may be complaints, and so no fair sample.
        answers = answers[answers["spot_check"] | ~answers["accepted"]]
        # A surplus that has ended says nothing about the next one.
        strange = np.flatnonzero(answers["surplus"] > 0)
        ended = strange[np.diff(strange, append=len(answers)) > _CALM].max(initial=-1)
        telling = (answers["surplus"] == 0) | (np.arange(len(answers)) > ended)
        if not len(answers := answers[telling & (answers["answer_error"] < 0.6)]):
            return cls()
        wrong, surplus = answers["answer"] != answers.labels, answers["surplus"].astype(float)
        # However sure the detector is, a reviewer may slip.
        doubt = answers["answer_error"].astype(float).clip(limit / 8)
        ages = np.arange(len(answers))[::-1]
        right = (1 - doubt) * (1 - FIRST_HARM * surplus)
        # Either a class or a segment may explain the same errors, and whichever comes first would.
        orders = [("answer", "segment"), ("segment", "answer")] if by_segment else [("answer",)]
        tried = (_explained(answers, order, right, _ONSET * limit) for order in orders)
        _, changed, known, unease = max(tried, key=lambda found: found[0])
        # What is known of a surplus fades only as more is learnt about it.
        later = np.cumsum(surplus[::-1] > 0)[::-1]
        # An error that was as good as ruled out may be the first sign of a change.
        surprises = wrong * np.exp(2 * (right * known - 1) / min(limit, _SURE))
        unease += float(surprises @ 0.5 ** (ages / _SURPRISE_HALF_LIFE))
        weights = 0.5 ** (np.where(surplus > 0, 4 * later, ages) / _HALF_LIFE)
        corrections = _corrections(wrong, doubt, surplus, known, weights, limit)
        return cls(*corrections, changed["answer"], changed.get("segment", {}), unease)

    def risks(
        self, doubt: np.ndarray, answer: np.ndarray, segment: np.ndarray | int = 0
    ) -> np.ndarray:
        """The probability that each answer is wrong, apart from any surplus."""
        risk = _scaled(doubt, self.factor)
        risk = risk + self.floor * (1 - risk)
        for shares, values in ((self.classes, answer), (self.segments, segment)):
            if shares:
                risk = risk + _highest(shares, *members(np.atleast_1d(values))) * (1 - risk)
        return risk


def _highest(shares: Mapping[int, float], groups: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Each answer's share. One with several classes has the highest of theirs."""
    return _by_row(np.array([shares.get(x, 0.0) for x in groups.tolist()]), rows)


def _by_row(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.maximum.reduceat(values, np.flatnonzero(np.diff(rows, prepend=-1)))


def _scaled(doubt: np.ndarray, factor: np.ndarray | float) -> np.ndarray:
    return factor * doubt / (1 + (factor - 1) * doubt)


def _explained(
    answers: Records, order: tuple[str, ...], right: np.ndarray, onset: float
) -> tuple[float, dict[str, dict[int, float]], np.ndarray, float]:
    """Looks for changes in the groups of one field after the other.

    It gives how well those explain the answers, the changes by field, the share of each answer's
    chance to be right that they leave, and the unease.
    """
    wrong, ages = answers["answer"] != answers.labels, np.arange(len(answers))[::-1]
    changed, known, unease = {}, np.ones(len(answers)), 0.0
    served, legend = answers["answer"], answers.legend
    fields = {
        "answer": (*members(legend.labels(served)), legend.erring(served, answers.labels)),
        "segment": (*members(answers["segment"]), wrong),
    }
    for name in order:
        groups, rows, erring = fields[name]
        shares, before, news = _changes(groups, erring, (right * known)[rows], onset)
        # A change that is plain by now also explains the errors that first showed it.
        plain, before = _highest(shares, groups, rows), _by_row(before, rows)
        foreseen = right * known * (1 - before)
        known *= 1 - np.where(plain > _PART / 2, np.maximum(plain, before), before)
        unease += max(float(news @ 0.5 ** (ages[rows] / _UNEASE_HALF_LIFE)), 0)
        changed[name] = shares
    return float(np.log(np.where(wrong, 1 - foreseen, foreseen)).sum()), changed, known, unease


def _changes(
    groups: np.ndarray, wrong: np.ndarray, right: np.ndarray, onset: float
) -> tuple[dict[int, float], np.ndarray, np.ndarray]:
    """Follows each group through its answers, as a hidden Markov chain.

    It gives the further share of errors that is expected in each group now, the same before each
    answer, and by how much each answer raised the belief in a change. `right` is the chance of a
    right answer if nothing has changed.
    """
    beliefs: dict[int, tuple[float, float]] = {}
    before, news = np.empty(len(groups)), np.empty(len(groups))
    rows = zip(groups.tolist(), wrong.tolist(), right.tolist(), strict=True)
    for row, (group, is_wrong, usual) in enumerate(rows):
        part, whole = beliefs.get(group, (0.0, 0.0))
        fresh = onset / 2 * (1 - part - whole)
        part, whole = part * (1 - _RECOVERY) + fresh, whole * (1 - _RECOVERY) + fresh
        before[row], belief = _PART * part + _WHOLE * whole, part + whole
        chances = usual, usual * (1 - _PART), usual * (1 - _WHOLE)
        if is_wrong:
            chances = 1 - chances[0], 1 - chances[1], 1 - chances[2]
        total = (1 - belief) * chances[0] + part * chances[1] + whole * chances[2]
        part, whole = beliefs[group] = part * chances[1] / total, whole * chances[2] / total
        news[row] = part + whole - belief
    shares = {group: _PART * x + _WHOLE * y for group, (x, y) in beliefs.items()}
    return {group: share for group, share in shares.items() if share > 2 * onset}, before, news


def _corrections(
    wrong: np.ndarray,
    doubt: np.ndarray,
    surplus: np.ndarray,
    known: np.ndarray,
    weights: np.ndarray,
    limit: float,
) -> tuple[float, float, float]:
    """The factor, the floor and the harm, as their means under the weighted likelihood."""
    harms = _HARMS if surplus.any() else {FIRST_HARM: 1.0}
    beliefs = _FACTORS, _FLOORS_IN_LIMITS, harms
    factors, floors, harm = (x[..., None] for x in np.ix_(*map(list, beliefs)))
    floors = np.minimum(floors * limit, _WHOLE)
    right = (1 - _scaled(doubt, factors)) * (1 - floors) * (known * (1 - harm * surplus))
    first = np.einsum("a,b,c->abc", *(list(x.values()) for x in beliefs))
    logs = np.log(np.where(wrong, 1 - right, right)) @ weights + np.log(first)
    now = scipy.special.softmax(logs)

    def mean(values: np.ndarray, belief: np.ndarray) -> float:
        return float((values[..., 0] * belief).sum())

    # Only what the answers have added counts, so that a few of them undo no proof.
    factor = max(mean(factors, now) / mean(factors, first), 1)
    return factor, max(mean(floors, now) - mean(floors, first), 0), mean(harm, now)

"""What the tasks with several parts share: from the parts' probabilities to a whole answer's.

The parts of one input are right or wrong together, so their product is no error probability. It is
the start of a small regression whose unit is the input. That also learns how often an answer is
wrong for a reason that no part shows, such as an entity that ends inside a word.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Self

import numpy as np
import scipy

from layerknn.core import neighbours
from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.observation import Observation
from layerknn.core.outputs import Outputs
from layerknn.detector.guarantees import ANSWERS, NOTHING, Guarantees, Rating, Scores
from layerknn.detector.logit import corrected_odds, logistic, towards
from layerknn.detector.schema import Array

PART = np.dtype(
    [
        *((name, "<i4") for name in ("start", "end", "kind")),
        *((name, "?") for name in ("prediction", "answer")),
        *((name, "<f4") for name in ("confidence", "probability")),
    ]
)
"""A tag or a span, with the model's `confidence` and the detector's `probability` of its truth.

A journal's items hold these bytes, so they are part of its format.
"""
_FEATURES, _STRENGTH = 6, 5.0
_LEAST_DOUBT = 1e-7


class PartedObservation(Observation):
    """Inputs whose labels are sets of parts."""

    def blocks(self) -> list[slice]:
        """Runs of inputs that are each small enough for arrays over all of their parts."""
        raise NotImplementedError

    def in_blocks(self) -> Iterator[Self]:
        """The inputs of each of those runs."""
        each = self.blocks()
        return iter([self]) if len(each) == 1 else (self[rows] for rows in each)

    @property
    def shown_words(self) -> np.ndarray | None:
        """For each text, its words' `spans`, and the `ids`, `labels` and `distances` near them."""
        return None

    @cached_property
    def plain(self) -> Observation:
        table = neighbours.changed(
            self.table, labels=np.zeros_like(self.table.labels), _classes=Classes(2), _evidence=None
        )
        sureness = -np.log((1 - self.confidence).clip(_LEAST_DOUBT))
        outputs = Outputs(np.column_stack([sureness, np.zeros(len(self))]), "logits")
        return Observation(table, outputs, self.ids, np.where(self.blank, UNKNOWN, 0))

    @property
    def class_count(self) -> int:
        return self.table._classes.count

    @property
    def agreeing(self) -> np.ndarray:
        """A table does not tell whole labels, so any neighbour may have the input's."""
        return np.ones(self.table.labels.shape, bool)


@dataclass(frozen=True, eq=False)
class WholeAnswer:
    """One whole answer for each of n inputs, as its parts' probabilities describe it.

    Attributes:
        log_probability: That all of it is right, if the parts' model holds.
        own_log_probability: The same by the model's own outputs.
        worst: The error probability of its most doubtful tag or word.
        decisions: How many tags or words it decides on.
        missed: The chance that it lacks a true part of each class, or `NOTHING`, (n, classes).
    """

    labels: np.ndarray
    log_probability: np.ndarray
    own_log_probability: np.ndarray
    worst: np.ndarray
    decisions: np.ndarray
    missed: np.ndarray

    @property
    def features(self) -> np.ndarray:
        """The first is the log odds of an error under the parts' model, (n, `_FEATURES`)."""
        doubts = -np.expm1(self.log_probability), self.worst, -np.expm1(self.own_log_probability)
        odds = scipy.special.logit(np.clip(doubts, _LEAST_DOUBT, 0.999))
        sizes = np.fromiter(map(len, self.labels), float)
        return np.column_stack([*odds, np.log1p(sizes), sizes == 0, np.log1p(self.decisions)])


@dataclass(frozen=True, eq=False)
class Breakdown(ABC):
    """What a model of parts finds for n inputs.

    Attributes:
        shares: What an assessment shows as `probabilities`.
        answers: The model's own and the likeliest, in the order of `ANSWERS`.
    """

    shares: np.ndarray
    answers: tuple[WholeAnswer, WholeAnswer]

    @abstractmethod
    def parts(self, answer: WholeAnswer) -> np.ndarray:
        """An object array with each input's array of `PART`, given one of the `answers`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PartRating(Rating):
    """A rating of whole answers. `doubts` has the error probabilities of each of `ANSWERS`."""

    far: np.ndarray = field(kw_only=False)
    breakdown: Breakdown
    doubts: np.ndarray

    @cached_property
    def second_opinion(self) -> np.ndarray:
        return self.breakdown.answers[1].labels

    @cached_property
    def error_probability(self) -> np.ndarray:
        return self.doubts[0]

    def answered(self, asked: Guarantees) -> tuple[WholeAnswer, np.ndarray]:
        """The answers that `asked` is about, and their error probabilities."""
        place = ANSWERS.index(asked.answer)
        return self.breakdown.answers[place], self.doubts[place]

    def scores(self, asked: Guarantees) -> Scores:
        answer, doubt = self.answered(asked)
        misses = np.empty((len(doubt), len(asked.class_miss)))
        for number, group in enumerate(asked.class_miss):
            misses[:, number] = any_missed(answer.missed[:, group.classes])
        # Budgets on misses alone are for answers that are seldom right in all of their parts.
        most = 1 if asked.class_miss and asked.max_risk is None else 0.5
        doubt = np.where(self.far | (doubt > most), np.inf, doubt)
        return Scores(answer.labels, doubt, misses, np.zeros(len(doubt), bool))

    def true_set_scores(self, truth: np.ndarray) -> np.ndarray:
        """There are no prediction sets."""
        return np.zeros(len(truth))


@dataclass(frozen=True, eq=False)
class PartModel(ABC):
    """Gives each part its probability, and each whole answer its error probability.

    Attributes:
        whole: The weights of `WholeAnswer.features`, and last an intercept. They correct the first.
    """

    whole: Annotated[np.ndarray, Array(_FEATURES + 1)]

    @classmethod
    def fit(cls, observation: PartedObservation) -> Self:
        untaught = cls._untaught(np.zeros(_FEATURES + 1), observation)
        return untaught.taught(observation, np.ones(len(observation)), 1)

    def taught(self, observation: PartedObservation, counts: np.ndarray, step: float) -> Self:
        """That `step` of the way towards what suits these inputs, each with its `counts`."""
        model, features, wrong, weights = self._taught(observation, counts, step), [], [], []
        for rows, block in zip(observation.blocks(), observation.in_blocks(), strict=True):
            own, likeliest = model.breakdown(block).answers
            # An input counts once, also where it has two answers.
            differ = own.labels != likeliest.labels
            for answer, share in ((own, 1 - differ / 2), (likeliest, differ / 2)):
                features.append(answer.features)
                wrong.append(answer.labels != block.truth)
                weights.append(counts[rows] * share * ~block.blank)
        x, y, w = map(np.concatenate, (features, wrong, weights))
        found = logistic(x, y, w, _STRENGTH)
        return replace(model, whole=towards(self.whole, found, step))

    def rating(
        self, observation: PartedObservation, ood_score: np.ndarray, far: np.ndarray
    ) -> PartRating:
        found = self.breakdown(observation)
        features = np.stack([answer.features for answer in found.answers])
        odds = corrected_odds(features, self.whole)
        doubts = np.where(observation.blank, 0, scipy.special.expit(odds))
        own = found.answers[0].labels
        return PartRating(found.shares, own, ood_score, far, breakdown=found, doubts=doubts)

    @property
    def needs_evidence(self) -> neighbours.Measuring:
        return True

    @abstractmethod
    def breakdown(self, observation: PartedObservation) -> Breakdown:
        """The parts' probabilities, and the answers that follow from them."""

    @classmethod
    @abstractmethod
    def _untaught(cls, whole: np.ndarray, observation: PartedObservation) -> Self:
        """The model that believes the outputs, for inputs like these."""

    @abstractmethod
    def _taught(self, observation: PartedObservation, counts: np.ndarray, step: float) -> Self:
        """As `taught`, for the parts alone."""


def any_missed(missed: np.ndarray) -> np.ndarray:
    """The chance of any of these misses, (n,), or `NOTHING` where each is impossible."""
    chance = -np.expm1(np.log1p(-missed.astype(float).clip(0, 1 - 1e-12)).sum(axis=1))
    return np.where((missed == NOTHING).all(axis=1), NOTHING, chance)

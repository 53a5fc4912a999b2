"""Answers as lessons: the evidence that inputs had when they were served, with their labels.

That evidence is from before the inputs became rows. So each can be a row and a lesson at once, and
only the first of a new class have to be searched again.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from layerknn.core.classes import UNKNOWN
from layerknn.core.observation import Observation, concatenate
from layerknn.detector import meanings
from layerknn.detector.evidence.hedge import Hedge
from layerknn.detector.guarantees import Guarantees, Scores
from layerknn.detector.logit import towards
from layerknn.detector.model import EvidenceModel, Sources
from layerknn.detector.scorer import LEAST_SAMPLES, PaperModel, Scorer
from layerknn.detector.wholes import PartedObservation, PartModel

MOST = 3_000
# After so many later answers a lesson counts half, but never less than the second.
HALF_LIFE, _LEAST_WEIGHT = 500, 0.05
# So many new lessons take the weights half-way from where they were to where all lessons put them.
_INERTIA = 100
# An odd segment has so many times the errors of the others.
_ODD = 2.5


@dataclass(frozen=True, eq=False)
class Lessons:
    """Labelled observations.

    Attributes:
        chances: That each input had of being labelled.
        ages: How many answers have come since.
    """

    observation: Observation
    chances: np.ndarray
    ages: np.ndarray

    def __len__(self) -> int:
        return len(self.observation)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(self.observation[rows], self.chances[rows], self.ages[rows])

    def __add__(self, other: Self) -> Self:
        return type(self)(
            concatenate([self.observation, other.observation]),
            np.append(self.chances, other.chances),
            np.append(self.ages, other.ages),
        )

    @property
    def weights(self) -> np.ndarray:
        """A spot check stands for many inputs, but is too rough a sample to count for them all."""
        weights = (0.5 ** (self.ages / HALF_LIFE) + _LEAST_WEIGHT) / np.sqrt(self.chances)
        return weights * weights.sum() / np.square(weights).sum()

    def random_part(self) -> Observation:
        """So many of them that each input had about the same chance of being among those."""
        return self.observation[evenly(self.chances, self.ages)]

    def taught(self, scorer: Scorer, news: int, usual: Observation | None) -> Scorer:
        """`scorer` after these lessons, of which `news` are new to it.

        `usual` is a random sample of inputs, if one has been searched among the present rows.
        """
        scorer = replace(scorer, unrated=(), meanings=())
        scorer = replace(scorer, fitted_samples=max(scorer.fitted_samples, len(self)))
        known = self[(self.observation.truth != UNKNOWN) & ~self._of_odd_segments(scorer)]
        if len(known) < LEAST_SAMPLES:
            return scorer
        observation, step = known.observation, news / (news + _INERTIA)
        if isinstance(model := scorer.model, PartModel):
            assert isinstance(observation, PartedObservation)
            return replace(scorer, model=model.taught(observation, known.weights, step))
        shares = np.concatenate(
            [x.shares[:, :-1].astype(np.float32) for _, x in scorer.rated(observation)]
        )
        changes = meanings.found(shares, observation.truth, observation.outputs.lacking)
        # What those explain would otherwise make the detector doubt all other classes too.
        plain = shares[:, [x.old for x in changes]].sum(axis=1) <= meanings.LIKE
        plain &= ~np.isin(observation.truth, [x.old for x in changes])
        if plain.sum() >= LEAST_SAMPLES:
            model = known[plain]._fitted(model, step)
        if isinstance(model, EvidenceModel) and model.caution:
            model = model.with_caution(self.observation, usual)
        return replace(scorer, model=model, meanings=tuple(changes))

    def _of_odd_segments(self, scorer: Scorer) -> np.ndarray:
        """Marks the segments that err far more than the others, beyond what their doubts say.

        The weights are for all segments, so these would make the detector doubt the others too.
        """
        names, members = np.unique(self.observation.segment_names, return_inverse=True)
        if len(names) < 2:
            return np.zeros(len(self), bool)
        asked = Guarantees(answer="corrected")
        scores = Scores.joined([x.scores(asked) for _, x in scorer.rated(self.observation)])
        # An answer that is never accepted has an infinite doubt, and is left out.
        usable = np.isfinite(scores.doubt)
        errors = (scores.answer != self.observation.truth) & usable
        found, expected = (
            np.bincount(members, x) for x in (errors, np.where(usable, scores.doubt, 0))
        )
        others = (found.sum() - found + 1) / (expected.sum() - expected + 1)
        return (found > _ODD * np.maximum(others, 1) * expected + _ODD**2)[members]

    def _fitted(self, model: EvidenceModel | PaperModel, step: float) -> EvidenceModel | PaperModel:
        """`model`, that `step` of the way towards the weights that suit these lessons best."""
        observation = self.observation
        if isinstance(model, PaperModel):
            if len(np.unique(observation.wrong)) < 2:
                return model
            new = PaperModel.fit(observation, 1 / self.chances)
            both = zip(vars(model).values(), vars(new).values(), strict=True)
            return PaperModel(*(towards(x, y, step) for x, y in both))
        sources = Sources(model.sources | {Hedge.name: Hedge()})
        old = np.pad(model.weights, (0, sources.width - model.sources.width))
        return replace(model, sources=sources, weights=old).taught(observation, self.weights, step)


def evenly(chances: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Thins out inputs that were drawn with unequal `chances`, alike for the same `numbers`."""
    rare = chances[chances < 1]
    draws = numbers * (5**0.5 - 1) / 2 % 1
    return draws * chances < (np.quantile(rare, 0.25) if len(rare) else 1)

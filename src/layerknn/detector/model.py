"""The evidence model: the model's log-probabilities, corrected by every source of evidence.

A class's score is the model's log-probability, plus a weighted sum of the sources' features, plus a
bias for the class. The weights are shared by all classes, so every held-out input teaches them,
right or wrong. This is a conditional logit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

import numpy as np
import scipy

from layerknn.core.classes import UNKNOWN
from layerknn.core.neighbours import WITHOUT_RIDGE, Measuring
from layerknn.core.observation import Observation
from layerknn.core.progress import progress
from layerknn.detector.evidence import MOST, Candidates, Source
from layerknn.detector.evidence.gaussians import ClassGaussians
from layerknn.detector.evidence.hedge import Hedge
from layerknn.detector.evidence.local_fit import LocalFit
from layerknn.detector.evidence.neighbours import Neighbours
from layerknn.detector.evidence.ridge import RidgeScores
from layerknn.detector.evidence.spelling import Spelling
from layerknn.detector.evidence.views import Views
from layerknn.detector.logit import (
    Choices,
    cross_validated,
    fit_logit,
    ridge_penalties,
    spreads_of,
    towards,
)
from layerknn.detector.ood import (
    TERMS,
    Novelty,
    known_part,
    layer_skills,
    measure_alike,
    unknown_share,
    unknown_vote,
    with_unknown,
)
from layerknn.detector.schema import Array

_MEASURED: tuple[type[Source], ...] = (LocalFit, ClassGaussians, RidgeScores)
SOURCES: tuple[type[Source], ...] = (Neighbours, *_MEASURED, Views, Hedge, Spelling)
# Beyond this many classes, the rarest share one bias: Newton's method is cubic in their number.
MOST_BIASES = 1_024
# Beyond the limit of usual inputs, each standard deviation moves the shares this far to even ones.
LEVELLING = 0.25
MOST_LEVELLING = 0.9
_LEAST_VOTE = 0.02
_BLOCK = 2**20
_LEARNING_STRENGTH = 1
_BIAS_STRENGTH = 3


class Sources(dict[str, Source]):
    """A model's sources of evidence by name, in the order of `SOURCES`."""

    kinds: ClassVar = {kind.name: kind for kind in SOURCES}

    @property
    def width(self) -> int:
        return sum(source.width for source in self.values())


def available_sources(observation: Observation) -> list[type[Source]]:
    """The sources that these inputs have."""
    found = observation.table._evidence or {}
    measured = [x for x in _MEASURED if found and (x is not RidgeScores or "ridge_scores" in found)]
    views = () if observation.views is None or not observation.views.shape[1] else (Views,)
    return [Neighbours, *measured, *views]


@dataclass(frozen=True, eq=False)
class NoveltyCorrection:
    """Corrects the classes' shares for inputs that the weights were not learnt from.

    Attributes:
        skills: What each layer counts in the vote for `UNKNOWN`.
        weights: Of a logistic regression for `UNKNOWN`, if held-out inputs had that label.
    """

    novelty: Novelty
    skills: Annotated[np.ndarray, Array("layers", least=0, most=1)]
    weights: Annotated[np.ndarray | None, Array(len(TERMS) + 4)]

    def __post_init__(self) -> None:
        if not self.skills.any():
            raise ValueError("Expected a layer that counts")

    @classmethod
    def fit(cls, usual: Observation) -> Self:
        """Learns from a random sample of inputs what is usual."""
        novelty = replace(Novelty.fit(usual), reference=np.zeros(1))
        return cls(novelty, layer_skills(usual.known), None)

    def taught(self, observation: Observation, doubt: np.ndarray) -> Self:
        """Learns which inputs are `UNKNOWN`. `doubt` is 1 less each input's largest share."""
        choices = self._choices(observation, self.novelty.signals(observation), doubt)
        penalties = np.append(np.ones(choices.features.shape[2]), [0.1, 0.1])
        unknown = (observation.truth == UNKNOWN).astype(int)
        return replace(self, weights=fit_logit(choices, unknown, penalties))

    def corrected(
        self, observation: Observation, shares: np.ndarray, signals: np.ndarray
    ) -> np.ndarray:
        """The shares, (n, classes), and then that of `UNKNOWN`, by the `signals` of `novelty`."""
        if self.weights is None:
            unknown = unknown_share(unknown_vote(observation.table, self.skills))
        else:
            choices = self._choices(observation, signals, 1 - shares.max(axis=1))
            unknown = np.exp(choices.log_shares(self.weights)[:, 1])
        excess = np.maximum(self.novelty.remoteness(signals) - self.novelty.limit, 0)
        even = -MOST_LEVELLING * np.expm1(-LEVELLING * excess)[:, None]
        return with_unknown((1 - even) * shares + even / shares.shape[1], unknown)

    def _choices(self, observation: Observation, signals: np.ndarray, doubt: np.ndarray) -> Choices:
        """The choice between a known class and none. Without weights, the vote alone decides."""
        vote = np.maximum(unknown_vote(observation.table, self.skills), _LEAST_VOTE)
        columns = [vote, np.log(doubt + 0.01) + 2, signals.clip(-2, 10)]
        features = np.column_stack(columns).astype(np.float32)
        offsets = scipy.special.logit(unknown_share(vote))
        return Choices(
            np.stack([np.zeros_like(offsets), offsets], axis=1),
            np.stack([np.zeros_like(features), features], axis=1),
            np.tile([0, 1], (len(observation), 1)),
        )


@dataclass(frozen=True, eq=False)
class EvidenceModel:
    """A conditional logit over the classes.

    Attributes:
        weights: Of the log-probability, and then of each source's features.
        biases: Of each class and, last, of "any other class", (classes + 1,).
        caution: Format 1 has none.
    """

    sources: Sources
    weights: Annotated[np.ndarray, Array("features")]
    biases: Annotated[np.ndarray, Array("biases")]
    caution: NoveltyCorrection | None = None

    @classmethod
    def fit(cls, observation: Observation) -> Self:
        """Maximises the likelihood of the true classes, under a cross-validated ridge penalty."""
        model = cls.fit_classes(known_part(observation), available_sources(observation))[0]
        return model.with_caution(observation, observation)

    def with_caution(self, observation: Observation, usual: Observation | None) -> Self:
        """Learns of `UNKNOWN` from `observation`, and from any `usual` inputs how far they lie."""
        caution = self.caution if usual is None else NoveltyCorrection.fit(usual)
        if caution and (observation.truth == UNKNOWN).any():
            doubt = np.concatenate([1 - x.max(axis=1) for *_, x in self.by_block(observation)])
            caution = caution.taught(observation, doubt)
        return replace(self, caution=caution)

    @classmethod
    def fit_classes(
        cls, observation: Observation, kinds: Sequence[type[Source]]
    ) -> tuple[Self, np.ndarray]:
        """The model of some sources for inputs of known classes, without caution.

        It also gives the error probabilities that cross-validation found, or NaN.
        """
        sources = Sources({kind.name: kind.fit(observation) for kind in kinds})
        parts, chosen, predicted = [], [], []
        with progress("Weighing", len(observation)) as bar:
            for _, block, candidates, choices in _blocks(observation, sources):
                parts.append(choices)
                chosen.append(candidates.places(block.truth))
                predicted.append(candidates.places(block.outputs.prediction))
                bar.update(len(block))
        choices = Choices.joined(parts)
        del parts

        bias_of = _bias_groups(observation)
        choices = replace(choices, groups=bias_of[choices.groups])
        found = cross_validated(choices, np.concatenate(chosen), bias_of.max() + 1)
        others = np.arange(choices.groups.shape[1]) != np.concatenate(predicted)[:, None]
        doubt = np.exp(found.held_out).sum(axis=1, where=others)
        return cls(sources, found.weights, found.biases[bias_of]), doubt

    def taught(self, observation: Observation, counts: np.ndarray, step: float) -> Self:
        """That `step` of the way towards what suits these inputs, each with its `counts`.

        The penalty is fixed and the search starts from here, so this is much quicker than a `fit`.
        """
        blocks, replied = _blocks(observation, self.sources), (observation.reply_codes >= 0).any()
        found = [(_told(x, z, self) if replied else x, y.places(z.truth)) for _, z, y, x in blocks]
        choices, chosen = Choices.joined([x for x, _ in found]), np.hstack([x for _, x in found])
        bias_of = _bias_groups(observation)
        choices = replace(choices, groups=bias_of[choices.groups])
        start = np.zeros(bias_of.max() + 1)
        start[bias_of] = self.biases
        scales = np.append(spreads_of(choices), np.ones(len(start)))
        penalties = ridge_penalties(scales, _LEARNING_STRENGTH)
        penalties[-len(start) :] = _BIAS_STRENGTH
        old = np.pad(self.weights, (0, choices.features.shape[2] - len(self.weights)))
        best = fit_logit(choices, chosen, penalties, np.append(old, start), counts)
        weights = towards(self.weights, best[: len(self.weights)], step)
        biases = towards(self.biases, best[-len(start) :][bias_of], step)
        return replace(self, weights=weights, biases=biases)

    def admitting(self, observation: Observation) -> Self:
        """Takes these held-out inputs' distances for usual ones."""
        if self.caution is None:
            return self
        novelty = self.caution.novelty.admitting(observation)
        return replace(self, caution=replace(self.caution, novelty=novelty))

    @property
    def needs_evidence(self) -> Measuring:
        """What a search has to measure for it, beyond the neighbours."""
        measured = any(isinstance(source, _MEASURED) for source in self.sources.values())
        return RidgeScores.name in self.sources or (measured and WITHOUT_RIDGE)

    def reads(self, novelty: Novelty) -> bool:
        """Whether its caution goes by the signals that `novelty` gives."""
        return self.caution is not None and measure_alike(self.caution.novelty, novelty)

    def all_shares(self, observation: Observation, signals: np.ndarray | None = None) -> np.ndarray:
        """Each class's probability, and in a last column that of `UNKNOWN`. Each row sums to 1.

        `signals` are those of a novelty that it `reads`, if they have been measured already.
        """
        found = np.empty((len(observation), observation.outputs.classes + 1))
        for rows, block, shares in self.by_block(observation):
            if self.caution is None:
                found[rows] = with_unknown(shares, unknown_share(unknown_vote(block.table)))
            else:
                own = self.caution.novelty.signals(block) if signals is None else signals[rows]
                found[rows] = self.caution.corrected(block, shares, own)
        return found

    def by_block(self, observation: Observation) -> Iterator[tuple[slice, Observation, np.ndarray]]:
        """The shares before any caution, (n, classes), for a few rows at a time."""
        parameters = np.concatenate([self.weights, self.biases])
        for rows, block, candidates, choices in _blocks(observation, self.sources):
            log_shares = choices.log_shares(parameters)
            yield rows, block, candidates.class_shares(log_shares, block.outputs.log_probabilities)

    def _sizes(self, layers: int, classes: int) -> dict[str, int]:
        return {"features": 1 + self.sources.width, "biases": classes + 1}


def _blocks(
    observation: Observation, sources: Sources
) -> Iterator[tuple[slice, Observation, Candidates, Choices]]:
    """The candidates and their features, for a few rows at a time so that memory stays small."""
    neighbours, width = len(observation.table.layers) * observation.table.k, sources.width
    step = max(1, _BLOCK // max(observation.outputs.classes, neighbours, width * MOST))
    for first in range(0, len(observation), step):
        rows = slice(first, first + step)
        block = observation if len(observation) <= step else observation[rows]
        candidates = Candidates.choose(block.table.labels, block.outputs.log_probabilities)
        offsets = candidates.log_probabilities
        columns = [offsets[:, :, None], *(x.features(block, candidates) for x in sources.values())]
        features = np.concatenate(columns, 2, dtype=np.float32)
        # A stray neighbour among the other classes is no evidence for all of them.
        features[:, MOST:, 1:] = 0
        yield rows, block, candidates, Choices(offsets, features, candidates.classes)


def _told(choices: Choices, observation: Observation, model: EvidenceModel) -> Choices:
    """With two more features: whether a second model named the class, and did so in agreement.

    People see the inputs on which it disagrees. Unless the fit may put their errors down to that,
    it comes to doubt all inputs like them.
    """
    log_shares = choices.log_shares(np.append(model.weights, model.biases))
    named = choices.groups == observation.reply_codes[:, None]
    agreed = named & (log_shares == log_shares.max(axis=1, keepdims=True))
    features = np.dstack([choices.features, named, agreed]).astype(np.float32)
    return replace(choices, features=features)


def _bias_groups(observation: Observation) -> np.ndarray:
    """Which bias each class has, and last "any other class"."""
    counts = np.bincount(observation.truth, minlength=observation.outputs.classes)
    order = np.argsort(-np.append(counts, len(observation)), kind="stable")
    return order.argsort().clip(max=MOST_BIASES - 1)

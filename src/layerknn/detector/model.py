"""The evidence model: the model's log-probabilities, corrected by every source of evidence.

A class's score is the model's log-probability, plus a weighted sum of the sources' features, plus a
bias for the class. The weights are shared by all classes, so every held-out input teaches them,
right or wrong.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import special

from layerknn.core.classes import UNKNOWN
from layerknn.core.observation import Observation
from layerknn.core.progress import progress
from layerknn.detector import file, logit
from layerknn.detector.evidence import remoteness
from layerknn.detector.evidence.candidates import MOST, Candidates
from layerknn.detector.evidence.neighbours import Neighbours
from layerknn.detector.evidence.outsiders import known_part, unknown_share, unknown_vote
from layerknn.detector.evidence.sources import MEASURED, SOURCES, Source, available
from layerknn.detector.ood import TERMS, Novelty

# Beyond this many classes, the rarest share one bias: Newton's method is cubic in their number.
MOST_BIASES = 1_024
# Beyond the limit of usual inputs, each standard deviation moves the shares this far to even ones.
LEVELLING = 0.25
MOST_LEVELLING = 0.9
_LEAST_VOTE = 0.02
_BLOCK = 2**20


@dataclass(frozen=True, eq=False)
class Caution:
    """Corrects the classes' shares for inputs that the weights were not learnt from.

    Attributes:
        skills: What each layer counts in the vote for `UNKNOWN`.
        weights: Of a logistic regression for `UNKNOWN`, if held-out inputs had that label.
    """

    novelty: Novelty
    skills: np.ndarray
    weights: np.ndarray | None

    @classmethod
    def fit(cls, seen: Observation, doubt: np.ndarray) -> Self:
        """`doubt` is 1 less each input's largest share."""
        novelty = replace(Novelty.fit(seen), reference=np.zeros(1))
        caution = cls(novelty, remoteness.skills(seen.known), None)
        if not (unknown := seen.truth == UNKNOWN).any():
            return caution
        choices = caution._choices(seen, doubt)
        penalties = np.append(np.ones(choices.features.shape[2]), [0.1, 0.1])
        return replace(caution, weights=logit.fit(choices, unknown.astype(int), penalties))

    def corrected(self, seen: Observation, shares: np.ndarray) -> np.ndarray:
        """The shares, (n, classes), and then that of `UNKNOWN`."""
        if self.weights is None:
            unknown = unknown_share(unknown_vote(seen.table, self.skills))
        else:
            choices = self._choices(seen, 1 - shares.max(axis=1))
            unknown = np.exp(choices.log_shares(self.weights)[:, 1])
        excess = np.maximum(self.novelty.remoteness(seen) - self.novelty.limit, 0)
        level = -MOST_LEVELLING * np.expm1(-LEVELLING * excess)[:, None]
        return _with_unknown((1 - level) * shares + level / shares.shape[1], unknown)

    def _choices(self, seen: Observation, doubt: np.ndarray) -> logit.Choices:
        """Between a known class and none. Without weights, the vote alone decides."""
        vote = np.maximum(unknown_vote(seen.table, self.skills), _LEAST_VOTE)
        signals = self.novelty.signals(seen)
        columns = [vote, np.log(doubt + 0.01) + 2, signals.clip(-2, 10)]
        features = np.column_stack(columns).astype(np.float32)
        offsets = special.logit(unknown_share(vote))
        return logit.Choices(
            np.stack([np.zeros_like(offsets), offsets], axis=1),
            np.stack([np.zeros_like(features), features], axis=1),
            np.tile([0, 1], (len(seen), 1)),
        )

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "novelty": self.novelty.to_json()}

    @classmethod
    def from_json(cls, content: dict[str, Any], layers: int) -> Self:
        weights = content["weights"]
        skills = file.numbers(content["skills"], layers, least=0, most=1)
        file.require(skills.any(), "no layer counts")
        return cls(
            Novelty.from_json(content["novelty"], layers),
            skills,
            None if weights is None else file.numbers(weights, len(TERMS) + 4),
        )


@dataclass(frozen=True, eq=False)
class EvidenceModel:
    """A conditional logit over the classes.

    Attributes:
        weights: Of the log-probability, and then of each source's features.
        biases: Of each class and, last, of "any other class", (classes + 1,).
        caution: Format 1 has none.
    """

    sources: Sequence[Source]
    weights: np.ndarray
    biases: np.ndarray
    caution: Caution | None = None

    @classmethod
    def fit(cls, seen: Observation) -> Self:
        """Maximises the likelihood of the true classes, under a cross-validated ridge penalty."""
        model = cls.fit_classes(known_part(seen), available(seen))[0]
        doubt = np.zeros(len(seen))
        if (seen.truth == UNKNOWN).any():
            for rows, _, shares in model.by_block(seen):
                doubt[rows] = 1 - shares.max(axis=1)
        return replace(model, caution=Caution.fit(seen, doubt))

    @classmethod
    def fit_classes(
        cls, seen: Observation, kinds: Sequence[type[Source]]
    ) -> tuple[Self, np.ndarray]:
        """The model of some sources for inputs of known classes, without caution.

        It also gives the error probabilities that cross-validation found, or NaN.
        """
        sources, labels = [kind.fit(seen) for kind in kinds], seen.truth
        parts, chosen, predicted = [], [], []
        with progress("Weighing", len(seen)) as bar:
            for _, block, candidates, choices in _blocks(seen, sources):
                parts.append(choices)
                chosen.append(candidates.places(block.truth))
                predicted.append(candidates.places(block.outputs.prediction))
                bar.update(len(block))
        choices = logit.concatenate(parts)
        del parts

        counts = np.append(np.bincount(labels, minlength=seen.outputs.classes), len(labels))
        bias_of = np.argsort(-counts, kind="stable").argsort().clip(max=MOST_BIASES - 1)
        choices = replace(choices, groups=bias_of[choices.groups])
        found = logit.cross_validated(choices, np.concatenate(chosen), bias_of.max() + 1)
        others = np.arange(choices.groups.shape[1]) != np.concatenate(predicted)[:, None]
        doubt = np.exp(found.held_out).sum(axis=1, where=others)
        return cls(sources, found.weights, found.biases[bias_of]), doubt

    def admitting(self, seen: Observation) -> Self:
        """The same, but it takes these held-out inputs' distances for usual ones."""
        if self.caution is None:
            return self
        novelty = self.caution.novelty.admitting(seen)
        return replace(self, caution=replace(self.caution, novelty=novelty))

    @property
    def needs_evidence(self) -> bool:
        """Whether it takes only tables that were searched with `evidence=True`."""
        return any(isinstance(source, MEASURED) for source in self.sources)

    def all_shares(self, seen: Observation) -> np.ndarray:
        """Each class's probability, and in a last column that of `UNKNOWN`. Each row sums to 1."""
        found = np.empty((len(seen), seen.outputs.classes + 1))
        for rows, block, shares in self.by_block(seen):
            if self.caution is None:
                found[rows] = _with_unknown(shares, unknown_share(unknown_vote(block.table)))
            else:
                found[rows] = self.caution.corrected(block, shares)
        return found

    def by_block(self, seen: Observation) -> Iterator[tuple[slice, Observation, np.ndarray]]:
        """The shares before any caution, (n, classes), for a few rows at a time."""
        parameters = np.append(self.weights, self.biases)
        for rows, block, candidates, choices in _blocks(seen, self.sources):
            log_shares = choices.log_shares(parameters)
            yield rows, block, candidates.class_shares(log_shares, block.outputs.log_probabilities)

    def to_json(self) -> dict[str, Any]:
        return {
            "sources": {source.name: vars(source) for source in self.sources},
            "weights": self.weights,
            "biases": self.biases,
            "caution": self.caution and self.caution.to_json(),
        }

    @classmethod
    def from_json(cls, content: dict[str, Any], layers: int, classes: int) -> Self:
        if "sources" not in content:  # Format 1.
            content = content | {"sources": {Neighbours.name: content}, "caution": None}
        saved, caution = content["sources"], content["caution"]
        sources = [x.from_json(saved[x.name], layers) for x in SOURCES if x.name in saved]
        file.require(len(sources) == len(saved), "a source of evidence is unknown")
        return cls(
            sources,
            file.numbers(content["weights"], 1 + sum(source.width for source in sources)),
            file.numbers(content["biases"], classes + 1),
            None if caution is None else Caution.from_json(caution, layers),
        )


def _with_unknown(shares: np.ndarray, unknown: np.ndarray) -> np.ndarray:
    return np.column_stack([shares * (1 - unknown[:, None]), unknown])


def _blocks(
    seen: Observation, sources: Sequence[Source]
) -> Iterator[tuple[slice, Observation, Candidates, logit.Choices]]:
    """The candidates and their features, for a few rows at a time so that memory stays small."""
    neighbours, width = len(seen.table.layers) * seen.table.k, sum(x.width for x in sources)
    step = max(1, _BLOCK // max(seen.outputs.classes, neighbours, width * MOST))
    for first in range(0, len(seen), step):
        rows = slice(first, first + step)
        block = seen if len(seen) <= step else seen[rows]
        candidates = Candidates.choose(block.table.labels, block.outputs.log_probabilities)
        offsets = candidates.log_probabilities
        columns = [offsets[:, :, None], *(x.features(block, candidates) for x in sources)]
        features = np.concatenate(columns, 2, dtype=np.float32)
        # A stray neighbour among the other classes is no evidence for all of them.
        features[:, MOST:, 1:] = 0
        yield rows, block, candidates, logit.Choices(offsets, features, candidates.classes)

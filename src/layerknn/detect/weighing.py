"""The evidence model: the model's log-probabilities, corrected by every source of evidence.

A class's score is the model's log-probability, plus a weighted sum of the sources' features, plus a
bias for the class. The weights are shared by all classes, so every held-out input teaches them,
right or wrong.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from layerknn import stored
from layerknn.detect import logit
from layerknn.evidence import SOURCES, Source
from layerknn.evidence.candidates import MOST, Candidates
from layerknn.evidence.outsiders import known_part, unknown_vote
from layerknn.observation import Observation

# Beyond this many classes, the rarest share one bias: Newton's method is cubic in their number.
MOST_BIASES = 1_024
_BLOCK = 2**20


@dataclass(frozen=True, eq=False)
class EvidenceModel:
    """A conditional logit over the classes.

    Attributes:
        weights: Of the log-probability, and then of each source's features.
        biases: Of each class and, last, of "any other class", (classes + 1,).
    """

    sources: Sequence[Source]
    weights: np.ndarray
    biases: np.ndarray

    @classmethod
    def fit(cls, seen: Observation) -> Self:
        """Maximises the likelihood of the true classes, under a cross-validated ridge penalty."""
        seen = known_part(seen)
        sources, labels = [source.fit(seen) for source in SOURCES], seen.truth
        parts, chosen = [], []
        for _, block, candidates, choices in _blocks(seen, sources):
            parts.append(choices)
            chosen.append(candidates.of_class[np.arange(len(block)), block.truth])
        choices = logit.concatenate(parts)
        del parts

        counts = np.append(np.bincount(labels, minlength=seen.outputs.classes), len(labels))
        bias_of = np.argsort(-counts, kind="stable").argsort().clip(max=MOST_BIASES - 1)
        choices = replace(choices, groups=bias_of[choices.groups])
        weights, biases = logit.cross_validated(choices, np.concatenate(chosen), bias_of.max() + 1)
        return cls(sources, weights, biases[bias_of])

    @property
    def needs_evidence(self) -> bool:
        """Whether it takes only tables that were searched with `evidence=True`."""
        return False

    def shares(self, seen: Observation) -> np.ndarray:
        """Each class's probability of being the true one, (n, classes)."""
        return self.all_shares(seen)[:, :-1]

    def all_shares(self, seen: Observation) -> np.ndarray:
        """`shares`, and in a last column the probability of `UNKNOWN`. Each row sums to 1."""
        shares = np.empty((len(seen), seen.outputs.classes + 1))
        parameters = np.append(self.weights, self.biases)
        for rows, block, candidates, choices in _blocks(seen, self.sources):
            log_shares = choices.log_shares(parameters)
            shares[rows, :-1] = candidates.class_shares(log_shares, block.outputs.log_probabilities)
            shares[rows, -1] = unknown_vote(block.table)
            shares[rows, :-1] *= 1 - shares[rows, -1:]
        return shares

    def to_json(self) -> dict[str, Any]:
        fields = {name: x for source in self.sources for name, x in vars(source).items()}
        return {**fields, "weights": self.weights, "biases": self.biases}

    @classmethod
    def from_json(cls, content: dict[str, Any], layers: int, classes: int) -> Self:
        sources = [source.from_json(content, layers) for source in SOURCES]
        weights = stored.numbers(content["weights"], 1 + sum(source.width for source in sources))
        return cls(sources, weights, stored.numbers(content["biases"], classes + 1))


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

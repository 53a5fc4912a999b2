"""Several tags for each input. A row is an input, and one search serves all of its tags.

One logistic model is shared by the tags, so that a rare tag learns from the common ones. It
corrects the model's logit by what the rows say about the tag, and by how the tag compares with the
input's others.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
import scipy

from layerknn.core import outputs as model_outputs
from layerknn.core import parts as labelling
from layerknn.core.neighbours import NeighborTable, checked, required_evidence
from layerknn.core.tasks import task_of
from layerknn.detector.guarantees import NOTHING
from layerknn.detector.logit import MOST_THINNED, corrected_odds, logistic, thinned, towards
from layerknn.detector.model import MOST_BIASES
from layerknn.detector.schema import Array
from layerknn.detector.wholes import PART, Breakdown, PartedObservation, PartModel, WholeAnswer
from layerknn.search.geometry import TAG_MEASURES

_OF_MODEL, OF_LAYER = 5, 8
_STRENGTH = 3.0
# A model that gives only zeros and ones has logits without end, which no evidence could overrule.
_MOST_LOGIT = 12
_BLOCK = 2**22


class TaggedInputs(PartedObservation):
    """Inputs with tags. The `outputs` have a logit for each tag."""

    @classmethod
    def of(
        cls,
        table: Any,
        outputs: Any,
        kind: str = "auto",
        labels: Any = None,
        classes: int = 0,
        parts: Mapping[str, np.ndarray] | None = None,
    ) -> Self:
        count, own = len(checked(table)), table._classes
        read = model_outputs.read(outputs, count, "logits").in_classes(own)
        known = None if labels is None else task_of(own).read(labels, count)
        return cls(table, read, np.arange(count), known)

    @cached_property
    def prediction(self) -> np.ndarray:
        return labelling.from_matrix(self.outputs.prediction)

    @property
    def leading(self) -> np.ndarray:
        return self.outputs.values.argmax(axis=1)

    @property
    def marks(self) -> np.ndarray:
        return np.sort(scipy.special.expit(self.outputs.values), axis=1)[:, -3:]

    @property
    def outvoted(self) -> np.ndarray:
        truth = labelling.to_matrix(self.truth, self.table._classes.count)
        return ((_spread(self.table, "tag_votes") > 0.5) != truth[:, :, None]).any(axis=1)

    def blocks(self) -> list[slice]:
        width = self.table._classes.count * OF_LAYER * (len(self.table.layers) + 1)
        step = max(1, _BLOCK // width)
        return [slice(first, first + step) for first in range(0, max(len(self), 1), step)]


@dataclass(frozen=True, eq=False)
class TagBreakdown(Breakdown):
    """`own` has the model's probability of each tag, (n, classes)."""

    own: np.ndarray

    def parts(self, answer: WholeAnswer) -> np.ndarray:
        found, count = np.zeros(self.shares.shape, PART), self.shares.shape[1]
        found["kind"], found["confidence"] = np.arange(count), self.own
        found["probability"] = self.shares
        found["prediction"] = labelling.to_matrix(self.answers[0].labels, count)
        found["answer"] = labelling.to_matrix(answer.labels, count)
        return labelling.column(found)


@dataclass(frozen=True, eq=False)
class TagModel(PartModel):
    """The logistic model of the tags.

    Attributes:
        usual: The log of each tag's mean probability, which stands for its frequency.
        weights: Those of the features, and last an intercept.
    """

    usual: Annotated[np.ndarray, Array("classes")]
    weights: Annotated[np.ndarray, Array("features")]
    biases: Annotated[np.ndarray, Array("classes")]

    def breakdown(self, observation: PartedObservation) -> TagBreakdown:
        features, logits = self._features(observation), observation.outputs.values.astype(float)
        odds = corrected_odds(features, self.weights) + self.biases
        shares = scipy.special.expit(odds)

        def whole(given: np.ndarray) -> WholeAnswer:
            signs = np.where(given, 1, -1)
            return WholeAnswer(
                labelling.from_matrix(given),
                scipy.special.log_expit(signs * odds).sum(axis=1),
                scipy.special.log_expit(signs * logits).sum(axis=1),
                scipy.special.expit(-signs * odds).max(axis=1),
                np.full(len(given), given.shape[1]),
                np.where(given, NOTHING, shares).astype(np.float32),
            )

        answers = whole(observation.outputs.prediction), whole(odds > 0)
        return TagBreakdown(shares, answers, scipy.special.expit(logits))

    @classmethod
    def _untaught(cls, whole: np.ndarray, observation: PartedObservation) -> Self:
        usual = np.log(
            scipy.special.expit(observation.outputs.values).mean(axis=0, dtype=float) + 1e-4
        )
        width = _OF_MODEL + OF_LAYER * len(observation.table.layers)
        return cls(whole, usual, np.zeros(width + 1), np.zeros(len(usual)))

    def _taught(self, observation: PartedObservation, counts: np.ndarray, step: float) -> Self:
        count, pairs = len(self.biases), []
        for rows in observation.blocks():
            block = observation[rows]
            features = self._features(block).reshape(len(block) * count, -1)
            truth = labelling.to_matrix(block.truth, count).ravel()
            voted = _spread(block.table, "tag_votes").max(axis=2).ravel()
            interest = np.maximum.reduce([truth, scipy.special.expit(features[:, 0]), voted])
            most = MOST_THINNED * len(block) / len(observation)
            kept, times = thinned(interest, most, rows.start)
            inputs, tags = np.divmod(kept, count)
            pairs.append((features[kept], truth[kept], times * counts[rows][inputs], tags))
        features, truth, times, tags = map(np.concatenate, zip(*pairs, strict=True))
        bias_of = np.argsort(-self.usual, kind="stable").argsort().clip(max=MOST_BIASES - 1)
        found = logistic(features, truth, times, _STRENGTH, bias_of[tags], bias_of.max() + 1)
        weights, biases = np.split(found, [len(self.weights)])
        return replace(
            self,
            weights=towards(self.weights, weights, step),
            biases=towards(self.biases, biases[bias_of], step),
        )

    def _features(self, observation: PartedObservation) -> np.ndarray:
        """For each input and tag, (n, classes, features). The first is the model's logit."""
        logits = observation.outputs.values.clip(-_MOST_LOGIT, _MOST_LOGIT)
        of_model = [
            logits,
            scipy.special.expit(logits),
            logits - logits.max(axis=1, keepdims=True),
            logits - logits.mean(axis=1, keepdims=True),
            self.usual,
        ]
        own = np.stack(np.broadcast_arrays(*of_model), axis=2)
        return np.concatenate([own, *row_features(observation.table)], axis=2, dtype=np.float32)

    def _sizes(self, layers: int, classes: int) -> dict[str, int]:
        return {"features": _OF_MODEL + OF_LAYER * layers + 1}


def row_features(table: NeighborTable) -> list[np.ndarray]:
    """What the rows say about each tag: `OF_LAYER` arrays of the shape (n, classes, layers)."""
    fit, votes, nearest, ridge = (_spread(table, name) for name in TAG_MEASURES)
    fit, ridge = fit.clip(-1, 2), ridge.clip(-1, 2)
    return [
        fit,
        np.log1p(20 * fit.clip(0)),
        votes,
        np.log1p(50 * votes),
        nearest,
        ridge,
        np.log1p(20 * ridge.clip(0)),
        ridge - ridge.max(axis=1, keepdims=True),
    ]


def _spread(table: NeighborTable, measure: str) -> np.ndarray:
    """One of the `TAG_MEASURES` for every tag, (n, classes, layers). It is 0 if it was not kept."""
    tags, values = (required_evidence(table)[name] for name in ("tag_classes", measure))
    found = np.zeros((len(tags), table._classes.count, tags.shape[1]), np.float32)
    rows, layers, _ = (kept := tags >= 0).nonzero()
    found[rows, tags[kept], layers] = values[kept]
    return found

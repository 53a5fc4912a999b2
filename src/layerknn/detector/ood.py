"""How unlike the training data an input is, and how likely it is to be of no known class.

Each layer gives five measures, which are standardised on the held-out data: the logarithm of
`_class_distances`, and the four of `_measured`. A table without further evidence has only the
first. They make the four signals of `Novelty`, and with s(x) = ln(1 + eˣ) the score is

    4 s(2 · far − 4) + 2 s(2 · near − 2) + s(doubt) + s(2 · pattern − 4)

The last term counts less where held-out inputs are few, and neighbours that are labelled UNKNOWN
add a further one. The constants are the same for every model. The farther an input lies beyond the
limit for far ones, the more evenly the scorer spreads its probabilities over the classes.
"""

from dataclasses import astuple, dataclass, replace
from functools import lru_cache
from itertools import zip_longest
from typing import Annotated, Any, Self

import numpy as np
from msgspec import Meta

from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import ArgumentError
from layerknn.core.neighbours import NeighborTable, closeness
from layerknn.core.observation import Observation
from layerknn.detector.schema import Array

LEAST_DISTANCE = 1e-30
LEAST_SPREAD = 1e-3
FAR, NEAR, DOUBT, PATTERN = range(4)
# For each signal x, the a, b and c of its term a · softplus(b·x − c). Format 1 has no pattern.
TERMS = ((4, 2, 4), (2, 2, 2), (1, 1, 0), (1, 2, 4))
TERMS_WITHOUT_PATTERN = ((1, 2, 2), (1, 1, 0), (1.5, 1, 0))
# What the class distance, and then each value of `_measured`, counts in three signals.
IN_FAR, IN_NEAR, IN_DOUBT = (1, 3, 1, 0, 0), (3, 0, 2, 0, 0), (0, 0, 0, 1, 1)
# The last of these is a share, which need not vary at all where the classes lie well apart.
_LEAST_SPREADS = (*[LEAST_SPREAD] * 4, 0.1)
# An input is far beyond this many standard deviations, and beyond this share of the usual ones.
LEAST_LIMIT, LIMIT_QUANTILE = 2.5, 0.99
# How long each signal's tail is among usual inputs. The longest would otherwise set that limit.
_TAILS = np.array([1, 1.25, 1, 1.75])
NEAREST = 3
# Makes the layers whose neighbours agree best with the model stand out from the others.
SKILL_POWER = 4
_LEAST_SHRINKAGE = 0.02
LEAST_KNOWN = 5
_MOST_VOTE = 0.99


@dataclass(frozen=True, eq=False)
class Pattern:
    """A Gaussian of the layers' log mean distances, which go up and down together in usual inputs.

    It notices distances that are too small, and a layer that disagrees with the others.

    Attributes:
        typical: Each layer's usual mean distance, (layers,).
        centre, whitening: Standardise the logarithms, (layers,) and (layers, layers).
    """

    typical: Annotated[np.ndarray, Array("layers", least=LEAST_DISTANCE)]
    centre: Annotated[np.ndarray, Array("layers")]
    whitening: Annotated[np.ndarray, Array("layers", "layers")]

    @classmethod
    def fit(cls, table: NeighborTable) -> Self:
        means = _mean(table.distances)
        typical = np.maximum(np.median(means, axis=0), LEAST_DISTANCE)
        logs = log_ratio(means, typical)
        centre, spreads = logs.mean(axis=0), np.maximum(logs.std(axis=0), LEAST_SPREAD)
        standard = (logs - centre) / spreads
        variances, axes = np.linalg.eigh(standard.T @ standard / len(logs))
        shrinkage = _LEAST_SHRINKAGE + 2 * len(typical) / len(logs)
        return cls(typical, centre, axes / np.sqrt(variances + shrinkage) / spreads[:, None])

    def distances(self, table: NeighborTable) -> np.ndarray:
        """Each input's Mahalanobis distance, or 0 for a copy of a stored row."""
        logs = log_ratio(_mean(table.distances), self.typical)
        # A matrix product would round differently from one batch size to the next.
        standard = np.einsum("nl,lm->nm", logs - self.centre, self.whitening)
        copies = are_copies(table.distances[:, :, 0], self.typical)
        return np.where(copies, 0, np.sqrt(np.square(standard).sum(axis=1)))


@dataclass(frozen=True, eq=False)
class Novelty:
    """Scores an input by four signals, each in standard deviations of the held-out data.

    - far: the mean over layers of the standardised distances. It shows inputs of another kind.
    - near: a mean that is weighted towards the layers that know the classes. Early layers find
      every plain image familiar, so they would hide a new class.
    - doubt: how low the largest logit is, and how little the layers favour one class.
    - pattern: how unusual the layers' distances are together, too small ones included.

    No signal's term is negative, so a model's confidence about a strange input cannot cancel its
    distance.

    Attributes:
        typical: Each layer's mean held-out distance to the predicted class, (layers,).
        measured: Whether it reads the further evidence of a table.
        weights, offsets: The linear map from the features to the signals.
        limit: The `remoteness` beyond which an input is far from all training data.
        reference: The held-out scores in ascending order.
    """

    typical: Annotated[np.ndarray, Array("layers", least=LEAST_DISTANCE)]
    pattern: Pattern | None
    measured: bool
    weights: Annotated[np.ndarray, Array("features", "signals", least=0)]
    offsets: Annotated[np.ndarray, Array("signals")]
    terms: Annotated[np.ndarray, Array("signals", 3, least=0)]
    limit: Annotated[float, Meta(ge=0, le=1e100)]
    reference: Annotated[np.ndarray, Array("samples", least=0, ascending=True)]

    def __post_init__(self) -> None:
        if not self.reference.size:
            raise ValueError("Expected some held-out scores")

    @classmethod
    def fit(cls, observation: Observation) -> Self:
        """Learns what is usual from held-out inputs of known classes. It needs no unusual ones."""
        observation = known_part(observation.plain)
        typical = np.maximum(_class_distances(observation).mean(axis=0), LEAST_DISTANCE)
        pattern, measured = Pattern.fit(observation.table), bool(observation.table._evidence)
        features = _features(observation, typical, pattern, measured)
        kinds = slice(None if measured else 1)
        weights, knowing = np.zeros((features.shape[1], len(TERMS))), _knowing(observation)
        weights[:-2, FAR] = np.repeat(IN_FAR[kinds], len(typical))
        weights[:-2, NEAR] = np.outer(IN_NEAR[kinds], knowing).ravel()
        weights[:-2, DOUBT] = np.outer(IN_DOUBT[kinds], knowing / knowing.sum()).ravel()
        weights[-2, DOUBT] = weights[-1, PATTERN] = 1
        least = np.append(np.repeat(_LEAST_SPREADS[kinds], len(typical)), [LEAST_SPREAD] * 2)
        weights /= np.maximum(features.std(axis=0), least)[:, None]
        # Layers that hardly vary must not be blown up a second time.
        weights /= np.maximum((features @ weights).std(axis=0), 1)
        offsets, terms = features.mean(axis=0) @ weights, np.array(TERMS, float)
        # Few inputs describe the pattern of many layers poorly, and fit it too well themselves.
        terms[PATTERN, 0] *= len(observation) / (len(observation) + 20 * len(typical))
        model = cls(typical, pattern, measured, weights, offsets, terms, LEAST_LIMIT, np.zeros(1))
        return model.referred_to(observation).admitting(observation)

    def admitting(self, observation: Observation) -> Self:
        """Widens the limit so that hardly any of these held-out inputs is far.

        The limit is an order statistic, so the inputs within it remain independent draws from what
        it lets through, and can still prove a budget.
        """
        if not len(known := observation.plain.known):
            return self
        limit = np.quantile(self.remoteness(self.signals(known)), LIMIT_QUANTILE, method="higher")
        return replace(self, limit=max(float(limit), self.limit))

    def referred_to(self, observation: Observation) -> Self:
        """Makes the p-values compare with these held-out inputs. The limit stays as it is."""
        known = observation.plain.known
        return (
            replace(self, reference=np.sort(self.score(known, self.signals(known))))
            if len(known)
            else self
        )

    def signals(self, observation: Observation) -> np.ndarray:
        """Measures the inputs, (n, signals) in the order of `TERMS`."""
        features = _features(observation.plain, self.typical, self.pattern, self.measured)
        # A matrix product would round differently from one batch size to the next.
        return (features[:, :, None] * self.weights).sum(axis=1) - self.offsets

    def score(self, observation: Observation, signals: np.ndarray) -> np.ndarray:
        """One positive float64 per input; higher is less like the training data."""
        a, b, c = self.terms.T
        score = (a * np.logaddexp(0, b * signals - c)).sum(axis=1)
        # Rows labelled UNKNOWN shorten the distances of inputs that are like them.
        return score - 4 * np.log1p(-unknown_vote(observation.plain.table))

    def p_value(self, scores: np.ndarray) -> np.ndarray:
        """(1 + held-out scores at least as high) / (their count + 1)."""
        count = len(self.reference)
        return (1 + count - np.searchsorted(self.reference, scores)) / (count + 1)

    def remoteness(self, signals: np.ndarray) -> np.ndarray:
        """The signals that come from distances, as one, (n,)."""
        scaled = signals / _TAILS[: len(self.terms)]
        scaled[:, DOUBT] = -np.inf
        return scaled.max(axis=1)

    def _sizes(self, layers: int, classes: int) -> dict[str, int]:
        signals = len(TERMS if self.pattern else TERMS_WITHOUT_PATTERN)
        by_layer = len(IN_FAR) if self.measured else 1
        return {"signals": signals, "features": layers * by_layer + signals - DOUBT}


@lru_cache(maxsize=8)
def measure_alike(first: Novelty, second: Novelty) -> bool:
    """Whether both give the same signals, as when they were fitted on the same inputs."""

    def constants(x: Novelty) -> list[Any]:
        pattern = astuple(x.pattern) if x.pattern else ()
        return [x.measured, x.typical, x.weights, x.offsets, *pattern]

    return all(np.array_equal(*pair) for pair in zip_longest(constants(first), constants(second)))


def _knowing(observation: Observation) -> np.ndarray:
    """What each layer counts by its skill, up to 1, (layers,).

    The neighbours of the model's output agree with the model however poor it is. So of three or
    more layers, the best counts no more than the second.
    """
    skills = np.sqrt(layer_skills(observation))
    return np.minimum(skills / np.sort(skills)[-2 if len(skills) > 2 else -1], 1)


def _features(
    observation: Observation, typical: np.ndarray, pattern: Pattern | None, measured: bool
) -> np.ndarray:
    """The values of each layer, then the negated largest logit, and last that of the pattern."""
    columns = [
        log_ratio(_class_distances(observation), typical),
        *(_measured(observation) if measured else []),
        -_largest_logit(observation)[:, None],
        *([pattern.distances(observation.table)[:, None]] if pattern else []),
    ]
    return np.concatenate(columns, axis=1)


def layer_skills(observation: Observation) -> np.ndarray:
    """How well each layer knows the classes, from 0 to 1 for the best, (layers,)."""
    agreement = _agrees(observation).mean(axis=(0, 2)) + 1e-6
    return (agreement / agreement.max()) ** SKILL_POWER


def _class_distances(observation: Observation) -> np.ndarray:
    """The mean distance of the predicted class's nearest rows, (n, layers).

    Where the table holds too few of them, the k-th distance stands in for the rest.
    """
    distances = observation.table.distances
    capped = np.where(_agrees(observation), distances, distances[:, :, -1:])
    capped.sort(axis=2)
    return _mean(capped[:, :, :NEAREST])


def _mean(distances: np.ndarray) -> np.ndarray:
    """Over the neighbours. For one input, `mean` takes three times as long to give the same."""
    return distances.sum(axis=2, dtype=np.float64) / distances.shape[2]


def log_ratio(distances: np.ndarray, typical: np.ndarray) -> np.ndarray:
    """The floor keeps copies of training rows from swamping the spread."""
    return np.log(distances / typical + 0.01)


def are_copies(distances: np.ndarray, typical: np.ndarray) -> np.ndarray:
    """Which inputs lie on stored rows in every layer, up to rounding, by (n, layers) distances."""
    return (distances <= 1e-3 * typical).all(axis=1)


def _largest_logit(observation: Observation) -> np.ndarray:
    """Probabilities fix the logits up to a constant, so for them it takes those whose mean is 0."""
    own = observation.outputs.own  # Merging classes makes no input more familiar.
    if (logits := own.logits) is not None:
        return logits.max(axis=1)
    logs = own.log_probabilities
    return logs.max(axis=1) - logs.mean(axis=1)


def _measured(observation: Observation) -> list[np.ndarray]:
    """Four measures from a table's further evidence, each (n, layers). Higher is stranger.

    They are the logarithm of the local fit's residual; the Mahalanobis distance to the nearest
    class, less the one to all rows together, and less the one to the next class; and the weight of
    other classes than the predicted one in the local fit.
    """
    found = observation.evidence
    nearest, following = found["gaussian_distances"][:, :, :2].astype(np.float64).transpose(2, 0, 1)
    predicted = _are_expected(observation, found["fit_classes"])
    return [
        np.log(found["residuals"].astype(np.float64) + 1e-4),
        nearest - found["background"],
        np.minimum(nearest - following, 0),
        1 - found["fit_weights"].sum(axis=2, where=predicted, dtype=np.float64),
    ]


def _agrees(observation: Observation) -> np.ndarray:
    return _are_expected(observation, observation.table.labels)


def _are_expected(observation: Observation, classes: np.ndarray) -> np.ndarray:
    """Which of the (n, layers, ...) classes are the model's, or one that it cannot name."""
    outputs = observation.outputs
    expected = classes == outputs.log_probabilities.argmax(axis=1)[:, None, None]
    return expected | (outputs.lacking[classes] & (classes >= 0)) if outputs.added else expected


def known_part(observation: Observation) -> Observation:
    """The inputs of the model's classes, of which there must be a few."""
    if len(known := observation.known) < min(LEAST_KNOWN, len(observation)):
        raise ArgumentError(
            f"{len(observation) - len(known)} of these {len(observation)} samples are labelled "
            "UNKNOWN. Add samples of the model's own classes."
        )
    return known


def unknown_vote(table: NeighborTable, skills: np.ndarray | None = None) -> np.ndarray:
    """The share of the neighbours that are labelled UNKNOWN, from 0 to 0.99, (n,).

    A neighbour counts with the square of how much nearer it is than the k-th, and a layer with its
    entry of `skills`.
    """
    if not (unknown := table.labels == UNKNOWN).any():
        return np.zeros(len(table))
    gaps = closeness(table)
    shares = (gaps * unknown).sum(axis=2) / gaps.sum(axis=2)
    return _MOST_VOTE * np.average(shares, axis=1, weights=skills)


def unknown_share(vote: np.ndarray) -> np.ndarray:
    """The probability of UNKNOWN by the vote alone: 1% at a twentieth, and a half at a third."""
    odds = np.square(2 * vote / (1 - vote))
    return odds / (1 + odds)


def with_unknown(shares: np.ndarray, unknown: np.ndarray) -> np.ndarray:
    """The classes' `shares`, (n, classes), with room for that of UNKNOWN in a last column."""
    return np.concatenate([shares * (1 - unknown[:, None]), unknown[:, None]], axis=1)

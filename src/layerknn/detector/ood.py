"""How unlike the training data an input is."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from layerknn.core.observation import Observation
from layerknn.detector import file
from layerknn.detector.evidence import remoteness
from layerknn.detector.evidence.outsiders import known_part, unknown_vote
from layerknn.detector.evidence.remoteness import LEAST_DISTANCE, LEAST_SPREAD, Pattern

FAR, NEAR, DOUBT, PATTERN = range(4)
# For each signal x, the a, b and c of its term a · softplus(b·x − c). Format 1 has no pattern.
TERMS = ((4, 2, 4), (2, 2, 2), (1, 1, 0), (1, 2, 4))
_TERMS_OF_FORMAT_1 = ((1, 2, 2), (1, 1, 0), (1.5, 1, 0))
# What the class distance, and then each value of `remoteness.measured`, counts in three signals.
IN_FAR, IN_NEAR, IN_DOUBT = (1, 3, 1, 0, 0), (3, 0, 2, 0, 0), (0, 0, 0, 1, 1)
# The last of these is a share, which need not vary at all where the classes lie well apart.
_LEAST_SPREADS = (*[LEAST_SPREAD] * 4, 0.1)
# An input is far beyond this many standard deviations, and beyond this share of the usual ones.
LEAST_LIMIT, LIMIT_QUANTILE = 2.5, 0.99
# How long each signal's tail is among usual inputs. The longest would otherwise set that limit.
_TAILS = np.array([1, 1.25, 1, 1.75])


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

    typical: np.ndarray
    pattern: Pattern | None
    measured: bool
    weights: np.ndarray
    offsets: np.ndarray
    terms: np.ndarray
    limit: float
    reference: np.ndarray

    @classmethod
    def fit(cls, seen: Observation) -> Self:
        """Learns what is usual from held-out inputs of known classes. It needs no unusual ones."""
        seen = known_part(seen)
        typical = np.maximum(remoteness.class_distances(seen).mean(axis=0), LEAST_DISTANCE)
        pattern, measured = Pattern.fit(seen.table), bool(seen.table._evidence)
        features = _features(seen, typical, pattern, measured)
        kinds = slice(None if measured else 1)
        weights, knowing = np.zeros((features.shape[1], len(TERMS))), _knowing(seen)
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
        terms[PATTERN, 0] *= len(seen) / (len(seen) + 20 * len(typical))
        model = cls(typical, pattern, measured, weights, offsets, terms, LEAST_LIMIT, np.zeros(1))
        return model.referred_to(seen).admitting(seen)

    def admitting(self, seen: Observation) -> Self:
        """The same, with a limit so wide that hardly any of these held-out inputs is far.

        The limit is an order statistic, so the inputs within it remain independent draws from what
        it lets through, and can still prove a budget.
        """
        if not len(known := seen.known):
            return self
        limit = np.quantile(self.remoteness(known), LIMIT_QUANTILE, method="higher")
        return replace(self, limit=max(float(limit), self.limit))

    def referred_to(self, seen: Observation) -> Self:
        """The same score, with p-values that compare with these held-out inputs."""
        known = seen.known
        return replace(self, reference=np.sort(self.score(known))) if len(known) else self

    def signals(self, seen: Observation) -> np.ndarray:
        """(n, signals), in the order of `TERMS`."""
        if (name := self._name) not in seen.memo:
            features = _features(seen, self.typical, self.pattern, self.measured)
            # A matrix product would round differently from one batch size to the next.
            seen.memo[name] = (features[:, :, None] * self.weights).sum(axis=1) - self.offsets
        return seen.memo[name].copy()

    @property
    def _name(self) -> bytes:
        """All that the signals depend on. A detector has two models, which mostly agree in it."""
        pattern = vars(self.pattern).values() if self.pattern else ()
        return b"".join(x.tobytes() for x in (self.typical, self.weights, self.offsets, *pattern))

    def score(self, seen: Observation) -> np.ndarray:
        """One positive float64 per input; higher is less like the training data."""
        a, b, c = self.terms.T
        score = (a * np.logaddexp(0, b * self.signals(seen) - c)).sum(axis=1)
        # Rows labelled UNKNOWN shorten the distances of inputs that are like them.
        return score - 4 * np.log1p(-unknown_vote(seen.table))

    def p_value(self, scores: np.ndarray) -> np.ndarray:
        """(1 + held-out scores at least as high) / (their count + 1)."""
        count = len(self.reference)
        return (1 + count - np.searchsorted(self.reference, scores)) / (count + 1)

    def remoteness(self, seen: Observation) -> np.ndarray:
        """The signals that come from distances, as one, (n,)."""
        signals = self.signals(seen) / _TAILS[: len(self.terms)]
        signals[:, DOUBT] = -np.inf
        return signals.max(axis=1)

    def far(self, seen: Observation) -> np.ndarray:
        """Which inputs are far from all training data. `referred_to` does not move the limit."""
        return self.remoteness(seen) > self.limit

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "pattern": self.pattern and vars(self.pattern)}

    @classmethod
    def from_json(cls, content: dict[str, Any], layers: int) -> Self:
        """Raises what `stored.read` reports as damage."""
        if "terms" not in content:
            first = {"pattern": None, "measured": False, "terms": _TERMS_OF_FORMAT_1, "limit": 1e99}
            content = content | first
        pattern, measured = content["pattern"], content["measured"]
        file.require(isinstance(measured, bool), "its evidence is unknown")
        reference = file.numbers(content["reference"], len(content["reference"]), least=0)
        file.require(len(reference) and (np.diff(reference) >= 0).all(), "scores are out of order")
        signals = len(_TERMS_OF_FORMAT_1 if pattern is None else TERMS)
        features = layers * (len(IN_FAR) if measured else 1) + signals - DOUBT
        return cls(
            file.numbers(content["typical"], layers, least=LEAST_DISTANCE),
            None if pattern is None else Pattern.from_json(pattern, layers),
            measured,
            file.numbers(content["weights"], features, signals, least=0),
            file.numbers(content["offsets"], signals),
            file.numbers(content["terms"], signals, 3, least=0),
            float(file.numbers(content["limit"], least=0)),
            reference,
        )


def _knowing(seen: Observation) -> np.ndarray:
    """What each layer counts by its skill, up to 1, (layers,).

    The neighbours of the model's output agree with the model however poor it is. So of three or
    more layers, the best counts no more than the second.
    """
    skills = np.sqrt(remoteness.skills(seen))
    return np.minimum(skills / np.sort(skills)[-2 if len(skills) > 2 else -1], 1)


def _features(
    seen: Observation, typical: np.ndarray, pattern: Pattern | None, measured: bool
) -> np.ndarray:
    """The values of each layer, then the negated largest logit, and last that of the pattern."""
    return np.column_stack(
        [
            remoteness.logarithm(remoteness.class_distances(seen), typical),
            *([remoteness.measured(seen)] if measured else []),
            -remoteness.largest_logit(seen),
            *([pattern.distances(seen.table)] if pattern else []),
        ]
    )

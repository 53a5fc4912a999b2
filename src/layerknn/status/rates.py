"""What is known about judged inputs, and the error rates that follow, with their intervals."""

import math
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
from scipy import special

from layerknn.core.observation import PerInput
from layerknn.detector.assessment import Assessment
from layerknn.detector.drift_reference import unfamiliar
from layerknn.journal.journal import Records
from layerknn.journal.legend import Legend
from layerknn.journal.schema import NO_LABEL
from layerknn.status.binomial import TAIL, interval
from layerknn.status.result import Estimate

# Fewer labels cannot tell how far the detector's expectations are to be trusted.
LEAST_FOR_PREDICTIONS = 20
# How many answers it takes to move the guess about unanswered spot checks halfway.
_INERTIA = 10


@dataclass(frozen=True, eq=False)
class Outcomes(PerInput):
    """For each of n answers, what was expected and what is known.

    Attributes:
        risk: The probability, by the detector, that it is wrong.
        chance: The probability that it had of becoming a spot check.
        spot, answered, wrong: Whether it became one, has a label, and is wrong by that label.
    """

    risk: np.ndarray
    chance: np.ndarray
    spot: np.ndarray
    answered: np.ndarray
    wrong: np.ndarray


def estimate(outcomes: Outcomes, fitted_on: float, drifted: bool) -> Estimate:
    """The rate of wrong answers. `fitted_on` is how many such answers the detector learnt from."""
    if not len(outcomes):
        return Estimate(math.nan, 0.0, 1.0)
    if (outcomes.spot & outcomes.answered).any():
        found, unchecked = _from_spot_checks(outcomes), outcomes.chance == 0
        if not drifted or not unchecked.any():
            return found
        # After drift, labels say nothing about inputs that could not have been among them.
        share, guess = float(unchecked.mean()), float(outcomes.risk[unchecked].mean())
        value, low, high = ((1 - share) * x for x in (found.value, found.low, found.high))
        return replace(found, value=value + share * guess, low=low, high=high + share)
    value, unanswered = float(outcomes.risk.mean(dtype=np.float64)), int(outcomes.spot.sum())
    if drifted:
        return Estimate(value, 0.0, 1.0, 0, unanswered)
    # Both these inputs and the detector's own are samples.
    size = 1 / (1 / len(outcomes) + 1 / max(fitted_on, 1))
    return Estimate(value, *interval(value * size, size), 0, unanswered)


def with_reviews(
    overall: Estimate, outcomes: Outcomes, accepted: np.ndarray, drifted: bool
) -> Estimate:
    """A narrower `overall`, if most doubtful answers have been reviewed and so need no sample."""
    doubtful = ~accepted
    size, share = len(outcomes), float(accepted.mean()) if len(accepted) else 0
    unknown = doubtful & ~outcomes.answered
    if not overall.labelled or unknown.sum() >= (overall.high - overall.low) * size:
        return overall
    rest = estimate(outcomes[accepted], 1, drifted) if share else Estimate(0, 0, 0)
    if share and not rest.labelled:
        return overall
    known = (doubtful & outcomes.wrong).sum() / size
    value = share * rest.value + known + outcomes.risk[unknown].sum() / size
    # The recorded inputs are themselves a sample of such inputs.
    luck = special.ndtri(1 - TAIL) * math.sqrt(value * (1 - value) / size) + 1 / size
    low = known + share * rest.value - math.hypot(share * (rest.value - rest.low), luck)
    high = known + share * rest.value + math.hypot(share * (rest.high - rest.value), luck)
    low, high = max(low, 0), min(high + unknown.sum() / size, 1)
    if high - low >= overall.high - overall.low:
        return overall
    return replace(overall, value=float(value), low=float(low), high=float(high))


def with_late_labels(found: Estimate, outcomes: Outcomes) -> Estimate:
    """Late labels may be any biased sample, so they only rule out what cannot be."""
    size, labels = len(outcomes), int(outcomes.answered.sum())
    least, most = int(outcomes.wrong.sum()) / size, 1 - (labels - int(outcomes.wrong.sum())) / size
    low, high = least, max(least, most) if labels < size else least
    # An interval that the known labels refute is dropped.
    if found.labelled and found.low <= high and found.high >= low:
        low, high = max(low, found.low), min(high, found.high)
    return replace(found, value=min(max(found.value, low), high), low=low, high=high, labels=labels)


def _from_spot_checks(outcomes: Outcomes) -> Estimate:
    """Prediction-powered inference (PPI++, Angelopoulos, Duchi and Zrnic, 2023).

    The mean of wrong − λ·(risk − mean risk) over the spot checks is the error rate for any λ, and
    varies least where λ is the slope of `wrong` on `risk`. Each spot check stands for 1/chance
    inputs. Inputs that had no chance are left out.
    """
    drawn, possible = outcomes[np.flatnonzero(outcomes.spot)], outcomes.chance > 0
    risks = outcomes.risk[possible]
    weights = 1 / drawn.chance.astype(np.float64)
    chances, counts = np.unique(outcomes.chance[possible], return_counts=True)
    # An error that was not drawn stands for no more inputs than have its chance or a smaller one.
    heaviest = float(np.minimum(1 / chances, counts.cumsum()).max())
    labels = int(drawn.answered.sum())
    surprise = (drawn.wrong - drawn.risk)[drawn.answered].sum() / (labels + _INERTIA)
    guessed = np.where(drawn.answered, drawn.wrong, (drawn.risk + surprise).clip(0, 1))
    least, most = drawn.wrong.astype(float), (drawn.wrong | ~drawn.answered).astype(float)

    value = np.average(guessed, weights=weights)
    low = _beta_bound(_moments(least, weights, 0, heaviest), TAIL)
    high = _beta_bound(_moments(most, weights, 1, heaviest), 1 - TAIL)
    if labels >= LEAST_FOR_PREDICTIONS and len(drawn) < len(risks):
        centre = risks.mean(dtype=np.float64)
        (spread, together), (_, whole) = np.cov(drawn.risk, guessed, aweights=weights, bias=True)
        slope = np.clip(together / spread, 0, 1) if spread > 0 else 0
        shift = slope * (drawn.risk - centre)
        # What the risks explain is still uncertain by as much as all the inputs are few.
        explained = min(slope * (2 * together - slope * spread), whole) / len(risks)
        lower = _moments(least - shift, weights, slope * (centre - risks.max()), heaviest)
        upper = _moments(most - shift, weights, 1 + slope * (centre - risks.min()), heaviest)
        bounds = _gamma_bound(lower, explained, TAIL), _gamma_bound(upper, explained, 1 - TAIL)
        if bounds[1] - bounds[0] < high - low:
            value, (low, high) = np.average(guessed - shift, weights=weights), bounds
    return Estimate(float(np.clip(value, low, high)), low, high, labels, len(drawn) - labels)


def _moments(
    values: np.ndarray, weights: np.ndarray, extreme: float, its_weight: float
) -> tuple[float, float, float]:
    """The mean, variance and third moment of a Dirichlet-weighted mean of `values` and `extreme`.

    Its quantile is Gaffke's bound, which is Clopper and Pearson's for values of 0 and 1. The one
    extreme value stands for the errors that a small sample has not shown.
    """
    values, weights = np.append(values, extreme), np.append(weights, its_weight)
    weights = weights / weights.sum()
    mean, size = weights @ values, 1 / (weights @ weights)
    parts = weights * (values - mean)
    squares = parts * parts
    variance = squares.sum() * size / (size + 1)
    return mean, variance, 2 * (squares @ parts) * size**2 / ((size + 1) * (size + 2))


def _beta_bound(moments: tuple[float, float, float], share: float) -> float:
    mean, variance, _ = moments
    if variance < 1e-24:
        return float(round(mean))
    size = mean * (1 - mean) / variance - 1
    return float(special.betaincinv(mean * size, (1 - mean) * size, share))


def _gamma_bound(moments: tuple[float, float, float], more_variance: float, share: float) -> float:
    mean, variance, third = moments
    variance = max(variance + more_variance, 1e-24)
    shape = 4 / max(third**2 / variance**3, 1e-4)
    quantile = special.gammaincinv(shape, share if third >= 0 else 1 - share) - shape
    return float(np.clip(mean + math.copysign(math.sqrt(variance / shape), third) * quantile, 0, 1))


@dataclass(frozen=True, eq=False)
class Verdicts:
    """n judged inputs of a batch or the journal. Most fields are as in `Records`.

    Attributes:
        drawn: Whether it is a spot check.
        spot: Whether it is one that has had its turn, with an answer or without.
        chance: The probability that it had of being such a one.
        leading: The one class that stands for the prediction.
    """

    segment: np.ndarray
    prediction: np.ndarray
    answer: np.ndarray
    error_probability: np.ndarray
    answer_error: np.ndarray
    ood_p_value: np.ndarray
    accepted: np.ndarray
    asked: np.ndarray
    drawn: np.ndarray
    spot: np.ndarray
    chance: np.ndarray
    label: np.ndarray
    leading: np.ndarray
    legend: Legend

    @classmethod
    def of_records(cls, records: Records, checks: Records) -> Self:
        """`checks` are as `Journal.spot_checks` gives them."""
        columns = {name: np.ascontiguousarray(records[name]) for name in _COPIED}
        drawn, chance = records["spot_check"].copy(), records["spot_rate"].copy()
        spot = drawn.copy()
        done = checks["number"][checks.answered | checks.passed_over]
        spot[drawn] = np.isin(records["number"][drawn], done)
        if (waiting := drawn & ~spot).any():
            # The queue goes call by call, in random order within each. So the spot checks that have
            # had their turn are a fair sample of their calls, and none speak for later calls.
            calls = records["call"] - records["call"][waiting].min()
            front, later = calls == 0, calls > 0
            chance[front] *= spot[front].sum() / drawn[front].sum()
            chance[later], spot[later] = 0, False
        leading = np.ascontiguousarray(records.legend.predicted(records.verdicts))
        known = {"label": records.labels, "leading": leading}
        return cls(**columns, **known, drawn=drawn, spot=spot, chance=chance, legend=records.legend)

    @classmethod
    def of_batch(
        cls,
        result: Assessment,
        labels: np.ndarray | None,
        legend: Legend,
        segment: np.ndarray | int = 0,
    ) -> Self:
        """A batch's own labels count as spot checks of all its inputs."""
        size, labelled = len(result), labels is not None
        return cls(
            segment=np.zeros(size, int) + segment,
            prediction=legend.codes(result._answers.prediction),
            answer=legend.codes(result._answers.answer),
            error_probability=result.error_probability,
            answer_error=result.answer_error_probability,
            ood_p_value=result.ood_p_value,
            accepted=~result.needs_review,
            asked=result.asked,
            drawn=np.full(size, labelled),
            spot=np.full(size, labelled),
            chance=np.full(size, float(labelled)),
            label=np.full(size, NO_LABEL) if labels is None else legend.codes(labels),
            leading=result._leading,
            legend=legend,
        )

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        """They share one legend."""
        arrays = {name: np.concatenate([getattr(x, name) for x in parts]) for name in _ARRAYS}
        return cls(**arrays, legend=parts[0].legend)

    def __len__(self) -> int:
        return len(self.answer)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return replace(self, **{name: getattr(self, name)[rows] for name in _ARRAYS})

    @property
    def answered(self) -> np.ndarray:
        return self.label != NO_LABEL

    @property
    def judged(self) -> np.ndarray:
        """False for an input that had a problem."""
        return ~np.isnan(self.ood_p_value)

    @property
    def unfamiliar(self) -> np.ndarray:
        return unfamiliar(self.ood_p_value)

    @property
    def unchecked(self) -> bool:
        """Whether no spot check backs the doubts, which may be far off for a chosen group."""
        return not (self.accepted & self.spot & self.answered).any()

    @property
    def late(self) -> bool:
        """Whether any accepted answer has a label that is no spot check's."""
        return bool((self.accepted & ~self.drawn & self.answered).any())

    def error_rate(self, fitted_on: float, drifted: bool) -> Estimate:
        """That of the model's own predictions. `fitted_on` is as for `estimate`."""
        if not (judged := self.judged).all():
            return self[judged].error_rate(fitted_on, drifted)
        outcomes = self._outcomes(self.prediction, self.error_probability)
        found = estimate(outcomes, fitted_on, drifted)
        found = with_reviews(found, outcomes, self.accepted, drifted)
        return with_late_labels(found, outcomes) if self.late else found

    def accepted_error_rate(self, fitted_on: float, drifted: bool) -> Estimate:
        outcomes = self._outcomes(self.answer, self.answer_error)[self.accepted]
        found = estimate(outcomes, fitted_on * len(outcomes) / max(len(self), 1), drifted)
        return with_late_labels(found, outcomes) if self.late else found

    def _outcomes(self, answers: np.ndarray, risk: np.ndarray) -> Outcomes:
        answered = self.answered
        return Outcomes(risk, self.chance, self.spot, answered, answered & (answers != self.label))


_ARRAYS = [field.name for field in fields(Verdicts) if field.name != "legend"]
_COPIED = (
    *("segment", "prediction", "answer"),
    *("error_probability", "answer_error", "ood_p_value", "accepted", "asked"),
)

"""What is known about each input of a batch or of the journal, in one form."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from layerknn.detector.assessment import Assessment
from layerknn.detector.drift import DriftSignals, unfamiliar
from layerknn.journal.journal import Records
from layerknn.journal.schema import NO_LABEL
from layerknn.status import rates
from layerknn.status.changepoints import edges_of
from layerknn.status.rates import Outcomes
from layerknn.status.result import Estimate


@dataclass(frozen=True, eq=False)
class Facts:
    """n inputs, call by call. Most fields are those of the journal's `Records`.

    Attributes:
        time: When the input's call began.
        spot: Whether it is a spot check that has had its turn, with an answer or without.
        chance: The probability that it had of being one.
        waiting: Whether it is a spot check that reviewers have not come to yet.
    """

    number: np.ndarray
    call: np.ndarray
    time: np.ndarray
    detector: np.ndarray
    prediction: np.ndarray
    answer: np.ndarray
    error_probability: np.ndarray
    answer_error: np.ndarray
    ood_p_value: np.ndarray
    accepted: np.ndarray
    chance: np.ndarray
    spot: np.ndarray
    waiting: np.ndarray
    label: np.ndarray

    @classmethod
    def of_records(cls, records: Records) -> Self:
        if (np.diff(records["call"]) < 0).any():  # Processes took turns with their blocks.
            records = records[np.argsort(records["call"], kind="stable")]
        columns = {name: np.ascontiguousarray(records[name]) for name in _COPIED}
        calls, drawn, chance = columns["call"], records["spot_check"], records["spot_rate"].copy()
        waiting = drawn & ~records.answered & ~records.passed_over
        spot = drawn & ~waiting
        if waiting.any():
            # The queue goes call by call, in random order within each. So the spot checks that have
            # had their turn are a fair sample of their calls, and none speak for later calls.
            front = calls[waiting.argmax()]
            first, last = calls.searchsorted([front, front + 1])
            chance[first:last] *= spot[first:last].sum() / drawn[first:last].sum()
            chance[last:], spot[last:], waiting[last:] = 0, False, drawn[last:]
        edges = edges_of(calls)
        times = np.repeat(records["time"][edges[:-1]], np.diff(edges))
        label = records.labels
        return cls(**columns, time=times, chance=chance, spot=spot, waiting=waiting, label=label)

    @classmethod
    def of_batch(cls, result: Assessment, labels: np.ndarray | None) -> Self:
        """A batch's own labels count as spot checks of all its inputs."""
        size, risk, labelled = len(result), result.answer_error_probability, labels is not None
        nothing = np.zeros(size, int)
        return cls(
            number=nothing,
            call=nothing,
            time=nothing,
            detector=nothing,
            prediction=result.prediction,
            answer=result.answer,
            error_probability=result.error_probability,
            answer_error=risk,
            ood_p_value=result.ood_p_value,
            accepted=risk < 0.5 if result.accepted is None else result.accepted,
            chance=np.full(size, float(labelled)),
            spot=np.full(size, labelled),
            waiting=np.zeros(size, bool),
            label=np.full(size, NO_LABEL) if labels is None else labels,
        )

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(*(np.concatenate([getattr(x, f.name) for x in parts]) for f in fields(cls)))

    def __len__(self) -> int:
        return len(self.call)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def answered(self) -> np.ndarray:
        return self.label != NO_LABEL

    @property
    def unfamiliar(self) -> np.ndarray:
        return unfamiliar(self.ood_p_value)

    def signs(self, distances: np.ndarray, nearby: np.ndarray) -> DriftSignals:
        return DriftSignals(
            distances, nearby, self.prediction, self.error_probability, self.ood_p_value
        )

    def error_rate(self, fitted_on: float, drifted: bool) -> Estimate:
        """That of the model's own predictions. `fitted_on` is as for `rates.estimate`."""
        outcomes = self._outcomes(self.prediction, self.error_probability)
        overall = rates.estimate(outcomes, fitted_on, drifted)
        return rates.with_reviews(overall, outcomes, self.accepted, drifted)

    def accepted_error_rate(self, fitted_on: float, drifted: bool) -> Estimate:
        outcomes = self._outcomes(self.answer, self.answer_error)[self.accepted]
        return rates.estimate(outcomes, fitted_on * len(outcomes) / max(len(self), 1), drifted)

    def _outcomes(self, said: np.ndarray, risk: np.ndarray) -> Outcomes:
        answered = self.answered
        return Outcomes(risk, self.chance, self.spot, answered, answered & (said != self.label))


_COPIED = (
    *("number", "call", "detector", "prediction", "answer"),
    *("error_probability", "answer_error", "ood_p_value", "accepted"),
)

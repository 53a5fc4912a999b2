"""The part of a detector that is fitted: from an observation to each class's probability."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
import scipy
from msgspec import Meta

from layerknn.core import checks, neighbours
from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.errors import ArgumentError, Option, some
from layerknn.core.neighbours import NeighborTable, Origin, checked
from layerknn.core.observation import Observation
from layerknn.core.outputs import NO_MODEL, Outputs
from layerknn.core.tasks import ENTITIES, MULTILABEL
from layerknn.detector.calibration import CalibrationData
from layerknn.detector.drift_reference import DriftReference
from layerknn.detector.entities import SpanModel
from layerknn.detector.examples import observed
from layerknn.detector.forecast import Forecast
from layerknn.detector.guarantees import ANSWERS, Guarantees, Rating
from layerknn.detector.meanings import Meaning, applied
from layerknn.detector.model import EvidenceModel
from layerknn.detector.multilabel import TagModel
from layerknn.detector.ood import Novelty, unknown_share, unknown_vote, with_unknown
from layerknn.detector.reliability import Reliability
from layerknn.detector.repeats import Sketch
from layerknn.detector.schema import Array, Count
from layerknn.detector.wholes import PartedObservation, PartModel

LEAST_SAMPLES = 10
# Shares that are worked on at once.
_BLOCK = 2**21
SampleCount = Annotated[int, Meta(ge=0, le=2**53)]
MOST_DOUBT = 0.3


@dataclass(frozen=True, eq=False)
class PaperModel:
    """The paper's SM+DC+LU regression."""

    weights: Annotated[np.ndarray, Array("features")]
    intercept: Annotated[float, Meta(ge=-1e100, le=1e100)]

    @classmethod
    def fit(cls, observation: Observation, weights: np.ndarray | None = None) -> Self:
        wrong = observation.wrong
        if wrong.all() or not wrong.any():
            raise ArgumentError(
                Option("method", "paper"),
                " learns from both right and wrong predictions, but the model makes "
                f"{wrong.sum()} errors on these {len(wrong)} samples. Fit on more held-out data, "
                "or use ",
                Option("method", "evidence"),
                ".",
            )
        features = paper_features(observation.table, observation.outputs)
        return cls(*paper_regression(features, wrong, weights))

    @property
    def needs_evidence(self) -> bool:
        return False

    def all_shares(self, observation: Observation) -> np.ndarray:
        """Each class's probability, and in a last column that of `UNKNOWN`. Each row sums to 1.

        The paper only says whether the prediction is wrong. That probability is divided among the
        other classes in proportion to the model's probability plus their share of the neighbours.
        """
        table, outputs = observation.table, observation.outputs
        log_odds = paper_features(table, outputs) @ self.weights + self.intercept
        rows = np.arange(len(table))
        shares = np.exp(outputs.log_probabilities)
        voting = table.labels != UNKNOWN
        np.add.at(
            shares, (voting.nonzero()[0], table.labels[voting]), 1 / (len(table.layers) * table.k)
        )
        shares[rows, outputs.prediction] = 0
        shares /= shares.sum(axis=1, keepdims=True)
        shares *= scipy.special.expit(log_odds)[:, None]
        shares[rows, outputs.prediction] = scipy.special.expit(-log_odds)
        return with_unknown(shares, unknown_share(unknown_vote(table)))

    def _sizes(self, layers: int, classes: int) -> dict[str, int]:
        return {"features": 1 + 2 * layers}


def paper_features(table: NeighborTable, outputs: Outputs) -> np.ndarray:
    """The confidence, then DC and LU for each layer: (n, 1 + 2 · layers)."""
    return np.column_stack(
        [outputs.confidence, neighbours.decision_change(table), neighbours.layer_uncertainty(table)]
    )


def paper_regression(
    inputs: np.ndarray, wrong: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, float]:
    """The weights and intercept that give the log odds of an error.

    Errors are not weighted up, so the probabilities stay calibrated.
    """
    from sklearn.linear_model import LogisticRegression

    fitted = LogisticRegression(solver="newton-cholesky").fit(inputs, wrong, weights)
    return fitted.coef_[0], float(fitted.intercept_[0])


METHODS: dict[str, type[EvidenceModel] | type[PaperModel]] = {
    "evidence": EvidenceModel,
    "paper": PaperModel,
}


PART_MODELS: dict[str, type[PartModel]] = {MULTILABEL: TagModel, ENTITIES: SpanModel}


@dataclass(frozen=True, eq=False)
class Screen:
    """A first, rough model that rules out the hardest inputs, so that their labels can teach.

    Those are the inputs whose `answer` it gives an error probability over `MOST_DOUBT`.

    A proof only looks at inputs that could be accepted. Given those that the screen rules out, the
    others are still independent draws from what it lets through, so a model that was fitted on the
    former can be proved on the latter without any loss of exactness.
    """

    model: EvidenceModel
    answer: str

    def doubt(self, observation: Observation) -> np.ndarray:
        shares = self.model.all_shares(observation)
        prediction = observation.answered_by(shares[:, :-1]).outputs.prediction
        rating = Rating(shares, prediction, np.empty(0), None)
        return rating.scores(Guarantees(answer=self.answer)).doubt

    def rules_out(self, observation: Observation) -> np.ndarray:
        return self.doubt(observation) > MOST_DOUBT


@dataclass(frozen=True, eq=False, kw_only=True)
class Scorer:
    """Rates inputs. Its scores are calibrated for tables of one `origin`.

    Attributes:
        classes: Their names are those of the repository that it was fitted on.
        unrated: The classes that were added since then. It gives them no share, and takes their
            rows for `UNKNOWN` ones, so adding a class changes no score.
        meanings: The changes of meaning that `learn` has found.
        cautious: Whether it has the three rules of `Rating`, which format 1 lacks.
        forecasts: One for each of `ANSWERS`.
        fitted_samples: 0 where the file does not say.
        reliability: That of the second model, if it was fitted with one.
    """

    method: str
    layers: tuple[str, ...]
    k: Annotated[int, Meta(ge=1, le=checks.MAX_K)]
    output_kind: str
    classes: Classes
    unrated: tuple[Count, ...] = ()
    meanings: tuple[Meaning, ...] = ()
    origin: Origin
    model: EvidenceModel | PaperModel | PartModel
    ood: Novelty
    cautious: bool = True
    forecasts: dict[str, Forecast]
    fitted_on: Sketch
    fitted_samples: SampleCount
    reliability: Reliability | None = None

    @classmethod
    def fit(
        cls, observation: Observation, usual: Observation, method: str
    ) -> tuple[Self, DriftReference]:
        """Learns from `observation`, and describes `usual`, its random part, for drift tests."""
        classes = observation.table._classes
        kind: Any = PART_MODELS.get(classes.task, METHODS[method])
        scorer = cls(
            method=method,
            layers=tuple(observation.table.layers),
            k=observation.table.k,
            output_kind=observation.outputs.kind,
            classes=Classes(observation.class_count, classes.names, task=classes.task),
            origin=observation.table._origin,
            model=kind.fit(observation),
            ood=Novelty.fit(usual),
            forecasts={},
            fitted_on=Sketch.of(observation.table),
            fitted_samples=len(observation),
        )
        return scorer.described(usual)

    def described(self, usual: Observation) -> tuple[Self, DriftReference]:
        """With the forecasts that this random sample gives, and as a reference for drift."""
        samples = self.calibration_data(usual, [Guarantees(answer=x) for x in ANSWERS])
        forecasts = {x.asked.answer: Forecast.of(x.scores) for x in samples}
        return replace(self, forecasts=forecasts), samples[0].drift(usual.table, self.ood)

    def calibration_data(
        self, observation: Observation, each: Sequence[Guarantees], screen: Screen | None = None
    ) -> list[CalibrationData]:
        """These labelled inputs as it rates them, for `each` set of guarantees."""
        classes = self.classes_of(observation.table)
        return CalibrationData.of(self.rated(observation, screen), each, classes)

    def observe(
        self, table: Any, scores: Any, labels: Any = None, parts: Any = None
    ) -> Observation:
        """Checks that the table and the outputs are of the kind that was fitted on."""
        if tuple(checked(table).layers) != self.layers:
            raise ArgumentError(
                f"The detector was fitted on the layers {some(self.layers, 20)}, but the table has "
                f"{some(table.layers, 20)}. Search the same layers, or fit again."
            )
        if (metric := table._origin.metric) != self.origin.metric:
            raise ArgumentError(
                f'The detector was fitted on the metric "{self.origin.metric}", but the table was '
                f'searched with "{metric}". Use that repository, or fit again.'
            )
        if table.k != self.k:
            raise ArgumentError(
                f"The detector was fitted with k={self.k}, but the table has k={table.k}. "
                f"Search with k={self.k}, or fit again."
            )
        if (task := table._classes.task) != self.classes.task:
            raise ArgumentError(
                f'The detector was fitted for the task "{self.classes.task}", but the table is '
                f'for "{task}". Use the monitor of its own run.'
            )
        found = observed(table, scores, self.output_kind, labels, self.classes.count, parts)
        if found.outputs.kind != self.output_kind:
            raise ArgumentError(
                "The outputs have no columns. Pass the model's score for each class."
            )
        return found

    @property
    def unaided(self) -> Self:
        """The scorer as it is without a second model."""
        second = self.reliability
        return replace(self, reliability=None, forecasts=second.forecasts) if second else self

    def classes_of(self, table: Any) -> Classes:
        """Its classes, under the names that the repository of `table` now has for them."""
        now = checked(table)._classes
        return replace(self.classes, names=now.names or self.classes.names, former=now.former)

    def moved_to(self, observation: Observation) -> Self:
        """Adapts the scorer to the origin of `observation`.

        With fewer rows every input lies farther away, which does not make it a stranger.
        """
        observation = observation.without(self.unrated)
        ood, model = self.ood.referred_to(observation).admitting(observation), self.model
        if isinstance(model, EvidenceModel):
            model = model.admitting(observation)
        return replace(self, origin=observation.table._origin, model=model, ood=ood)

    def rated(
        self, observation: Observation, screen: Screen | None = None
    ) -> Iterator[tuple[Observation, Rating]]:
        """Rates the inputs in one block or more, each small enough for arrays over all classes."""
        if isinstance(model := self.model, PartModel):
            assert isinstance(observation, PartedObservation)
            for inputs in observation.in_blocks():
                signals = self.ood.signals(inputs)
                remote = self.ood.remoteness(signals) > self.ood.limit
                yield inputs, model.rating(inputs, self.ood.score(inputs, signals), remote)
            return
        step = max(1, _BLOCK // self.classes.count)
        rated = np.arange(self.classes.count + 1)
        rated = np.delete(rated, self.unrated) if self.unrated else rated
        if self.unrated and isinstance(model, EvidenceModel):
            model = replace(model, biases=model.biases[rated])
        if self.unrated and screen:
            screen = replace(screen, model=replace(screen.model, biases=screen.model.biases[rated]))
        for first in range(0, max(len(observation), 1), step):
            block = observation if len(observation) <= step else observation[first : first + step]
            seen = block.without(self.unrated)
            signals = self.ood.signals(seen)
            if isinstance(model, EvidenceModel) and model.reads(self.ood):
                shares = model.all_shares(seen, signals)
            else:
                shares = model.all_shares(seen)
            score = self.ood.score(seen, signals)
            far = self.ood.remoteness(signals) > self.ood.limit if self.cautious else None
            screened = screen.rules_out(seen) if screen else None
            if self.unrated:
                shares = np.insert(shares, np.searchsorted(rated, self.unrated), 0, axis=1)
            shares = applied(self.meanings, shares)
            own, block = block.outputs.prediction, block.answered_by(shares[:, :-1])
            rating = Rating(shares, block.outputs.prediction, score, far, screened, own)
            if self.reliability and block.replies is not None:
                # A class that is not rated yet counts as no reply.
                block = replace(
                    block, replies=np.where(seen.reply_codes < 0, seen.reply_codes, block.replies)
                )
                shares = self.reliability.combined(rating, block)
                block = block.answered_by(shares[:, :-1])
                answers = block.outputs.prediction
                rating = replace(rating, shares=shares, prediction=answers, unaided=rating)
            yield block, rating

    def wanted(self, observation: Observation, asked: Guarantees) -> np.ndarray:
        """The inputs about which a reply of the second model is likely to save its cost."""
        assert self.reliability is not None
        if self.output_kind == NO_MODEL:  # Its prediction follows the reply.
            asked = replace(asked, answer="corrected")
        wanted, forecast = self.reliability.wanted, self.forecasts[asked.answer]
        rated = self.rated(replace(observation, replies=None))
        return np.concatenate([wanted(rating, asked, forecast) for _, rating in rated])

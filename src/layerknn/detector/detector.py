"""The detector: a scorer, and a policy with its proofs."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy

from layerknn.core import checks, neighbours
from layerknn.core.classes import Classes
from layerknn.core.errors import ArgumentError, Either, Option, warn
from layerknn.core.neighbours import NeighborTable, Origin, checked
from layerknn.core.observation import Observation
from layerknn.core.outputs import look_like_probabilities
from layerknn.core.tasks import SINGLE, task_of
from layerknn.detector import admission, assessment, file
from layerknn.detector.assessment import Assessment, Background
from layerknn.detector.forecast import ReviewCurve
from layerknn.detector.guarantees import ClassBudgets, Guarantees, Rating
from layerknn.detector.model import EvidenceModel
from layerknn.detector.policy import Policy
from layerknn.detector.scorer import LEAST_SAMPLES, METHODS, MOST_DOUBT, Scorer, Screen
from layerknn.detector.summary import summary_sentences

_OWN_TABLES = "Calling a Detector with a table, rather than through its Monitor,"
_NO_VERDICTS = Either(
    "nothing is accepted, and `prediction_set` is None", "assess accepts nothing, and gives no sets"
)


@dataclass(frozen=True, eq=False, repr=False)
class Detector:
    """Tells which predictions to distrust. Make one with `Detector.fit` or `Detector.load`.

    A detector never changes, and threads may share it.

    Example:
        >>> import layerknn as lk
        >>> from sklearn.datasets import load_digits
        >>> from sklearn.naive_bayes import GaussianNB
        >>> x, y = load_digits(return_X_y=True)
        >>> outputs = GaussianNB().fit(x[::3], y[::3]).predict_proba(x)
        >>> repo = lk.Repository.create("run")
        >>> repo.add({"pixels": x[::3]}, y[::3])
        >>> table = repo.search({"pixels": x}, evidence=True)
        >>> detector = lk.Detector.fit(table[1::3], outputs[1::3], y[1::3])
        >>> result = detector.assess(table[2::3], outputs[2::3])
        >>> print(result.error_probability[result.prediction != y[2::3]].mean() > 0.7)
        True
    """

    _scorer: Scorer
    _policy: Policy

    @property
    def method(self) -> str:
        """`"evidence"` or `"paper"`."""
        return self._scorer.method

    @property
    def layers(self) -> tuple[str, ...]:
        """The layers that it was fitted on."""
        return self._scorer.layers

    @property
    def k(self) -> int:
        """The number of neighbours that it needs."""
        return self._scorer.k

    @property
    def output_kind(self) -> str:
        """`"logits"` or `"probabilities"`, or `"none"` if there is no model."""
        return self._scorer.output_kind

    @classmethod
    def fit(
        cls,
        table: NeighborTable,
        outputs: Any,
        labels: Any,
        method: str = "evidence",
        *,
        output_kind: str = "auto",
    ) -> Self:
        """Learns from labelled data that the model was not trained on.

        It needs at least 10 inputs, and does well from about 500.

        Args:
            table: The neighbours of n held-out inputs.
            outputs: The model's logits or probabilities for them, (n, classes), so a class may lack
                examples. A single column is the score of class 1 of two. The shape (n, 0) means
                that there is no model, and the repository's `class_names` then count the classes.
            labels: Their true classes, (n,), as indices or as the repository's names. `UNKNOWN`
                marks an input of none of the classes.
            method: `"evidence"` weighs each layer's support for each class. `"paper"` is the
                paper's regression on softmax, Decision Change and Layer Uncertainty.
            output_kind: `"logits"`, `"probabilities"` or `"auto"`, which takes them for
                probabilities if all lie from 0 to 1 and each row sums to 1. The detector keeps that
                decision, and one that was fitted on logits refuses probabilities.
        """
        task_of(classes := checked(table)._classes).refuse(_OWN_TABLES)
        observation = Observation.of(table, outputs, output_kind, classes.read(labels))
        return cls._fit(observation[admission.for_proof(observation, Guarantees())], method)

    def calibrate(
        self,
        table: NeighborTable,
        outputs: Any,
        labels: Any,
        max_risk: float | None = None,
        confidence_level: float | None = None,
        coverage: float | None = None,
        *,
        answer: str | None = None,
        class_risk: ClassBudgets | None = None,
        class_miss: ClassBudgets | None = None,
        coverage_by_class: bool | None = None,
        segment: Any = None,
    ) -> Self:
        """Returns a detector with the same scores that also makes decisions.

        The guarantees assume that this data is separate from `fit`'s, and that it and later inputs
        are drawn independently from one distribution. Where the data does not prove one, this
        warns, says how many more samples it needs, and accepts nothing that could break it.
        Training rows and duplicates are left out, and data that cannot give a guarantee is refused.

        An argument that this call leaves out is kept from an earlier call, and all guarantees are
        proved again together. If the repository or the search mode has changed, this data also
        becomes the reference of `ood_p_value`.

        Without a proof of `max_risk` nothing is accepted, and without one of `class_risk` no answer
        of that class. Without one of `class_miss` only answers of that very class are, and for a
        tuple none. Within a tuple, one member mistaken for another is still an error.

        With too few samples for `coverage` (19 for 95%), every set holds all classes, and under
        `coverage_by_class` a class with too few is in every set. Inputs labelled `UNKNOWN` count
        against the coverage. If it cannot be reached for them, a warning says that it holds among
        the known classes only.

        Args:
            table: The neighbours of n held-out inputs.
            outputs: The model's outputs for them.
            labels: Their true classes, or `UNKNOWN`, to which any answer is an error.
            max_risk: The highest error rate to allow among `accepted` answers.
            confidence_level: The probability, over the calibration data, that all budgets and any
                coverage by class hold together. It is 0.9 at first.
            coverage: The probability that `prediction_set` holds the true class.
            answer: What `accepted` vouches for: `"model"` for `prediction`, as at first, or
                `"corrected"` for `second_opinion`.
            class_risk: From a class's index or name to the highest error rate among accepted
                answers of that class. The classes in a tuple share one budget.
            class_miss: Likewise, to the highest share of the class's true members that are
                accepted with a wrong answer.
            coverage_by_class: Whether `coverage` holds for each true class.
            segment: Each input's segment, (n,), within which the budgets are to hold. Segments
                that are too small or new share one budget. False ends that.
        """
        task_of(classes := self._scorer.classes_of(table)).refuse(_OWN_TABLES)
        asked = self._policy.asked.amended(
            classes,
            max_risk=max_risk,
            confidence_level=confidence_level,
            coverage=coverage,
            answer=answer,
            class_risk=class_risk,
            class_miss=class_miss,
            coverage_by_class=coverage_by_class,
            by_segment=None if segment is None else segment is not False,
        )
        observation = self._observed(table, outputs, classes.read(labels))
        return self._recalibrated(_in_segments(observation, segment), asked)

    def assess(self, table: NeighborTable, outputs: Any, *, segment: Any = None) -> Assessment:
        """Judges the predictions in `outputs`, given the same inputs' neighbours in `table`.

        `segment` is that of all of these inputs, or of each.
        """
        return self._assess(_in_segments(self._observed(table, outputs), segment))

    def summary(self) -> str:
        """Says how many samples it learnt from, what it guarantees, and how much review to expect.

        The share to review is that of the calibration data, beside the one that the model's own
        confidence would need.
        """
        return "\n".join(summary_sentences(self._scorer, self._policy))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the JSON file `path`. After a crash or a full disk, the old one is still there."""
        file.write(checks.absolute(path, "file"), self._scorer, self._policy)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote to `path`. A damaged file, or a newer version's, is an error."""
        return cls(*file.read(checks.absolute(path, "file")))

    def __repr__(self) -> str:
        policy, budget = self._policy, self._policy.budget
        facts = [f"{name}={value!r}" for name, value in policy.asked.arguments().items()]
        counts = {"fitted": self._scorer.fitted_samples, "calibrated": policy.calibrated_samples}
        facts += [f"{step} on {count:,}" for step, count in counts.items() if count]
        if budget and budget.review_share is not None:
            facts.append(f"{budget.review_share:.1%} to review")
        if policy.softmax_review_share is not None:
            own = "softmax" if self._scorer.classes.task == SINGLE else "own confidence"
            facts[-1] += f" ({own}: {policy.softmax_review_share:.1%})"
        more = "".join(f", {fact}" for fact in facts)
        return f"Detector({self.method!r}, layers={self.layers}, k={self.k}{more})"

    @classmethod
    def _fit(cls, observation: Observation, method: str, usual: np.ndarray | None = None) -> Self:
        """Fits a detector that has no guarantees yet.

        `usual` marks the inputs that were drawn at random, if others were picked as hard.
        """
        check_method(method, observation.table._classes)
        if len(observation) < LEAST_SAMPLES:
            raise ArgumentError(
                f"Fitting needs at least {LEAST_SAMPLES} held-out samples, and does well from "
                f"about 500. There are {len(observation)}."
            )
        random = observation if usual is None or usual.sum() < LEAST_SAMPLES else observation[usual]
        scorer, drift = Scorer.fit(observation, random, method)
        return cls(scorer, Policy(drift=drift))

    def _observed(self, table: NeighborTable, outputs: Any, labels: Any = None) -> Observation:
        """Checks a user's arguments, and refuses a table without evidence before any work."""
        task_of(self._scorer.classes).refuse(_OWN_TABLES)
        observation = self._scorer.observe(table, outputs, labels)
        if look_like_probabilities(observation.outputs):
            raise ArgumentError(
                "The detector was fitted on logits, but these outputs look like probabilities. "
                "Pass the same kind of output as for fitting, or fit it on probabilities."
            )
        if self._needs_evidence:
            neighbours.required_evidence(table)
        return observation

    def _recalibrated(self, observation: Observation, asked: Guarantees) -> Self:
        """As `_calibrated`, for a user's data, which may not be held out."""
        asked.require_any()
        asked.require_segments(observation.segment_names)
        counted = admission.for_proof(observation, asked, self._scorer.fitted_on)
        return self._calibrated(observation[counted], asked)

    def _calibrated(
        self,
        observation: Observation,
        asked: Guarantees,
        screen: Screen | None = None,
    ) -> Self:
        """Adds rules that keep `asked`, and warns of those that the data does not prove.

        Args:
            screen: Rules out those of the inputs that it was fitted on, and all like them.
        """
        asked.require_any()
        if not len(observation):
            raise ArgumentError("There are no samples to calibrate on. Give held-out data.")
        scorer, policy = self._scorer, replace(self._policy, screen=screen)
        if scorer.reliability and observation.replies is None:
            warn(
                "The detector was fitted with a second model, and is calibrated without it. So it "
                "no longer uses that model's replies. To change that, fit it again with ",
                Either("ask=", "--ask"),
                ".",
            )
            scorer = scorer.unaided
        if observation.table._origin != scorer.origin:
            scorer, policy = scorer.moved_to(observation), replace(policy, curve=None)
        return type(self)(scorer, policy.proved(scorer, observation, asked))

    def _review_curve(self) -> ReviewCurve:
        """The curve of the calibration data, or else as forecast from the fitting data."""
        asked, samples = self._policy.asked, max(self._scorer.fitted_samples, 1_000)
        forecast, alpha = self._scorer.forecasts[asked.answer], 1 - asked.confidence_level
        return self._policy.curve or ReviewCurve.expected(forecast, samples, alpha)

    @property
    def _needs_evidence(self) -> neighbours.Measuring:
        """What a search has to measure for it, beyond the neighbours."""
        scorer, screen = self._scorer, self._policy.screen
        screened = screen is not None and screen.model.needs_evidence
        measured = scorer.model.needs_evidence or screened
        return measured or (scorer.ood.measured and neighbours.WITHOUT_RIDGE)

    @cached_property
    def _digest(self) -> str:
        """Names this detector in a journal, also after it was saved and loaded."""
        return file.checksum(file.to_json(self._scorer, self._policy))

    def _rated(self, observation: Observation) -> Iterator[tuple[Observation, Rating]]:
        return self._scorer.rated(observation, self._policy.screen)

    def _with(self, **fields: Any) -> Self:
        """Copies the detector with other fields in its scorer or its policy."""
        rules = {name: fields.pop(name) for name in vars(self._policy) if name in fields}
        return type(self)(replace(self._scorer, **fields), replace(self._policy, **rules))

    def _is_void(self, origin: Origin) -> bool:
        """Whether the rows at `origin` are others than those on which it was proved."""
        return origin.revision != self._scorer.origin.revision

    def _assess(self, observation: Observation) -> Assessment:
        """Judges observed inputs. Guarantees give no verdict on tables of another origin."""
        scorer, policy = self._scorer, self._policy
        budget, sets = policy.budget, policy.coverage
        if (origin := observation.table._origin) != scorer.origin:
            self._warn_of_change(origin)
            budget, sets = None, None
        parts = []
        for block, rating in self._rated(observation):
            scores = rating.scores(policy.asked)
            accepted = policy.verdicts(scores, block) & (budget is not None)
            members = None if sets is None else sets.sets(rating.set_scores())
            if members is not None and rating.unaided:
                members[np.arange(len(block)), rating.second_opinion] = True
            part = Assessment(
                ids=block.ids,
                **assessment.answer_columns(block, rating, policy.asked),
                confidence=block.confidence,
                error_probability=rating.error_probability,
                ood_score=rating.ood_score,
                ood_p_value=scorer.ood.p_value(rating.ood_score),
                accepted=accepted,
                prediction_set=members,
                problem=np.full(len(block), "", object),
                table=neighbours.without_evidence(block.table),
                _background=Background(
                    scorer.classes,
                    policy.asked.budgeted,
                    budget,
                    sets,
                    block.previews,
                    block.outputs.kind,
                ),
                _replies=block.replies,
                _unaided=rating.unaided.outline(policy.asked) if rating.unaided else None,
            )
            parts.append(part)
        return assessment.concatenate(parts)

    def _warn_of_change(self, origin: Origin) -> None:
        changed = "repository" if self._is_void(origin) else "search mode (exact or approximate)"
        effect: list[object] = ["error probabilities and p-values may be off. Fit"]
        if self._policy.budget or self._policy.coverage:
            effect = ["guarantees are void: ", _NO_VERDICTS, ". Calibrate or fit"]
        cause = f"The {changed} has changed since the detector was fitted or calibrated, so its "
        warn(cause, *effect, " it again.")


def check_method(method: str, classes: Classes) -> None:
    """Refuses a method that there is not, or that the task of `classes` cannot have."""
    checks.choice(method, "method", METHODS)
    if method != "evidence":
        task_of(classes).refuse(Option("method", method))


def _in_segments(observation: Observation, segment: Any) -> Observation:
    if segment is None:
        return observation
    from layerknn.data.side_data import SideSource  # It loads pandas.

    return replace(observation, segments=SideSource(segment).of_count(len(observation)).segments)


def fitting_size(count: int) -> int:
    """A third of `count` samples, or a quarter where the proof would otherwise go short."""
    size = max(min(count - _WANTED, count // 3), -(-count // 4))
    return min(max(size, LEAST_SAMPLES), count)


def fit_and_calibrate(observation: Observation, method: str, asked: Guarantees) -> Detector:
    """Fits a detector on one part of the data and calibrates it on the other.

    A proof gains more from a further sample than a fit does, so calibration gets most. A fit learns
    mostly from hard inputs, which a tight budget never accepts, so where labels are scarce it gets
    those too. Without guarantees it gets all. The caller has admitted the samples.
    """
    if not asked:
        return Detector._fit(observation, method)._with(asked=asked)
    asked.require_segments(observation.segment_names)
    order = np.random.default_rng(0).permutation(len(observation))
    count = fitting_size(len(observation))
    screen, hard = None, np.empty(0, int)
    # Sets and miss rates are about every input, so their proofs can spare none. Nor can a segment,
    # all of whose inputs may be hard.
    alone = not (asked.class_risk or asked.class_miss or asked.coverage or asked.by_segment)
    alone &= observation.table._classes.task == SINGLE  # A screen is a model of one class.
    if method == "evidence" and alone and len(observation) in _SCARCE:
        fewer = min(count, max(100, len(observation) // 5))
        if screen := _screen(observation[order[:fewer]], asked, len(observation) - count):
            count, hard = fewer, order[fewer:][screen.rules_out(observation[order[fewer:]])]
    rows = np.append(order[:count], hard)
    detector = Detector._fit(observation[rows], method, usual=np.arange(len(rows)) < count)
    # The p-values take no part in a verdict, so they may compare with all the data.
    detector = detector._with(ood=detector._scorer.ood.referred_to(observation))
    detector = detector._calibrated(observation[np.sort(order[count:])], asked, screen=screen)
    return detector._with(calibrated_samples=len(observation) - len(rows))


# Three times the fewest samples that can prove a budget of 2%.
_WANTED = 350
# The numbers of labels for which a screen is worth a second model at every assessment.
_SCARCE = range(300, 2_001)


def _screen(first: Observation, asked: Guarantees, samples: int) -> Screen | None:
    """Fits a screen on `first`, unless `samples` are likely to prove more than it allows."""
    screen = Screen(EvidenceModel.fit(first), asked.answer)
    doubt = screen.doubt(first)
    passing = doubt[doubt <= MOST_DOUBT]
    count = round(samples * len(passing) / len(first))
    # With errors to spare, the lowest budget that a warning suggests gets the same split again.
    errors = min(round(samples * passing.sum() / len(first)) + 2, count)
    return screen if scipy.special.bdtr(errors, count, asked.max_risk) > asked.alpha else None

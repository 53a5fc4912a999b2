"""The public detector, which takes tables and arrays."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from layerknn.core import checks
from layerknn.core.neighbours import NeighborTable, checked, class_names_of, origin_of
from layerknn.core.observation import Observation
from layerknn.detector import summary
from layerknn.detector.assessment import Assessment
from layerknn.detector.guarantees import ClassBudgets, Guarantees
from layerknn.detector.judge import Judge

# Release 1.0's signature shows 0.9. This very object, and no other 0.9, means "left out".
_LEFT_OUT = float("0.9")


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

    def __init__(self, judge: Judge) -> None:
        self._judge = judge

    @property
    def method(self) -> str:
        """`"evidence"` or `"paper"`."""
        return self._judge.method

    @property
    def layers(self) -> tuple[str, ...]:
        """The layers that it was fitted on."""
        return self._judge.layers

    @property
    def k(self) -> int:
        """The number of neighbours that it needs."""
        return self._judge.k

    @property
    def output_kind(self) -> str:
        """`"logits"` or `"probabilities"`."""
        return self._judge.output_kind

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

        Args:
            table: The neighbours of n held-out inputs.
            outputs: The model's logits or probabilities for them, (n, classes), or a single
                column for a binary model.
            labels: Their true classes, (n,), as indices or as the repository's names. `UNKNOWN`
                marks an input of none of the classes.
            method: `"evidence"` weighs each layer's support for each class. `"paper"` is the
                paper's regression on softmax, Decision Change and Layer Uncertainty.
            output_kind: `"logits"`, `"probabilities"`, or `"auto"` to tell from these outputs.
        """
        labels = checks.by_name(labels, class_names_of(checked(table)))
        return cls(Judge.fit(Observation.of(table, outputs, output_kind, labels), method))

    def calibrate(
        self,
        table: NeighborTable,
        outputs: Any,
        labels: Any,
        max_risk: float | None = None,
        confidence_level: float = _LEFT_OUT,
        coverage: float | None = None,
        *,
        answer: str | None = None,
        class_risk: ClassBudgets | None = None,
        class_miss: ClassBudgets | None = None,
        coverage_by_class: bool | None = None,
    ) -> Self:
        """Returns a detector with the same scores that also makes decisions.

        The guarantees assume that this data is separate from `fit`'s, and that it and later inputs
        are drawn independently from one distribution. Where the data does not prove one, this
        warns, says how many more samples it needs, and accepts nothing that could break it.

        An argument that this call leaves out is kept from an earlier call, unless the repository
        or the search mode has changed since. After such a change, this data also becomes the
        reference of `ood_p_value`.

        Args:
            table: The neighbours of n held-out inputs.
            outputs: The model's outputs for them.
            labels: Their true classes, or `UNKNOWN`, to which any answer is an error.
            max_risk: The highest error rate to allow among `accepted` answers.
            confidence_level: The probability, over the calibration data, that all budgets and any
                coverage by class hold together. Unlike the other arguments, it goes back to 0.9
                when a new `max_risk` is given, unless guarantees of classes rest on it.
            coverage: The probability that `prediction_set` holds the true class.
            answer: What `accepted` vouches for: `"model"` for `prediction`, as at first, or
                `"corrected"` for `second_opinion`.
            class_risk: From a class's index or name to the highest error rate among accepted
                answers of that class. The classes in a tuple share one budget.
            class_miss: Likewise, to the highest share of the class's true members that are
                accepted with a wrong answer.
            coverage_by_class: Whether `coverage` holds for each true class.
        """
        labels = checks.by_name(labels, class_names_of(checked(table)) or self._judge.class_names)
        seen = self._judge.observe(table, outputs, labels)
        earlier = self._judge.asked
        of_classes = earlier.class_risk or earlier.class_miss or earlier.coverage_by_class
        keeps_level = confidence_level is _LEFT_OUT and (max_risk is None or of_classes)
        given = {
            "max_risk": max_risk,
            "confidence_level": None if keeps_level else confidence_level,
            "coverage": coverage,
            "answer": answer,
            "class_risk": class_risk,
            "class_miss": class_miss,
            "coverage_by_class": coverage_by_class,
        }
        return type(self)(_amended(self._judge, seen, given))

    def assess(self, table: NeighborTable, outputs: Any) -> Assessment:
        """Judges the predictions in `outputs`, given the neighbours of the same inputs."""
        return self._judge.assess(self._judge.observe(table, outputs))

    def summary(self) -> str:
        """Says how many samples it learnt from, what it guarantees, and how much review to expect.

        The share to review is that of the calibration data, beside the one that the model's own
        confidence would need.
        """
        return "\n".join(summary.sentences(self._judge, self._judge.class_names))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON file. After a crash or a full disk, the old file is still there."""
        self._judge.save(checks.absolute(path, "file"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote. A damaged file, or one from a newer version, is an error."""
        return cls(Judge.load(checks.absolute(path, "file")))

    def __repr__(self) -> str:
        judge, budget = self._judge, self._judge.budget
        facts = [f"{name}={value!r}" for name, value in judge.asked.arguments().items()]
        counts = {"fitted": judge.fitted_samples, "calibrated": judge.calibrated_samples}
        facts += [f"{step} on {count:,}" for step, count in counts.items() if count]
        if budget and budget.review_share is not None:
            facts.append(f"{budget.review_share:.1%} to review")
        if budget and budget.softmax_review_share is not None:
            facts[-1] += f" (softmax: {budget.softmax_review_share:.1%})"
        more = "".join(f", {fact}" for fact in facts)
        return f"Detector({self.method!r}, layers={self.layers}, k={self.k}{more})"


def _amended(judge: Judge, seen: Observation, given: Mapping[str, Any]) -> Judge:
    """Calibrated for a user's arguments, keeping what they leave out and is still valid.

    Overall coverage stands alone. All other guarantees hold together, and so are proved together.
    """
    same = origin_of(seen.table) == judge.origin
    earlier = judge.asked if same else Guarantees(answer=judge.asked.answer)
    asked = earlier.amended(given, judge.classes, class_names_of(seen.table) or judge.class_names)
    named = {name for name, value in given.items() if value is not None} - {"confidence_level"}
    if not named:
        Guarantees().require_any()
    if earlier.budgeted and not asked.coverage_by_class and named == {"coverage"}:
        new = judge.calibrated(seen, Guarantees(coverage=asked.coverage))
        return replace(new, asked=replace(earlier, coverage=asked.coverage), budget=judge.budget)
    same_sets = not earlier.coverage_by_class and not named & {"coverage", "coverage_by_class"}
    if earlier.coverage is not None and asked.budgeted and same_sets:
        new = judge.calibrated(seen, replace(asked, coverage=None))
        return replace(new, asked=asked, coverage=judge.coverage)
    return judge.calibrated(seen, asked)


def judge_of(detector: Detector) -> Judge:
    """What `detector` has learnt."""
    return detector._judge

"""A detector under classes that were added, renamed or merged since it was fitted.

Adding and renaming change no score. Classes that merge get the stricter of their budgets and
thresholds, and the laxer of their thresholds for prediction sets.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from layerknn.core.class_changes import ClassChange
from layerknn.core.classes import Classes
from layerknn.detector.detector import Detector
from layerknn.detector.drift_reference import NONE_ABOVE, NONE_BELOW, DriftReference
from layerknn.detector.forecast import Forecast
from layerknn.detector.guarantees import Budget, ClassBudget, Guarantees, parts
from layerknn.detector.meanings import Meaning
from layerknn.detector.model import EvidenceModel
from layerknn.detector.proof import Coverage


def after(detector: Detector, change: ClassChange, revision: str) -> Detector:
    """The detector for the new classes, whose proofs are for the rows of `revision`."""
    scorer, policy = detector._scorer, detector._policy
    places, count = np.array(change.places), change.classes.count
    unrated = np.setdiff1d(np.arange(count), np.delete(places, scorer.unrated)).tolist()
    model, screen = scorer.model, policy.screen
    if isinstance(model, EvidenceModel):
        model = _model(model, places, count, scorer.unrated)
    if screen:
        screen = replace(screen, model=_model(screen.model, places, count, scorer.unrated))
    answers = np.append(places, count)
    second, spare = scorer.reliability, policy.fallback

    def moved(forecasts: dict[str, Forecast]) -> dict[str, Forecast]:
        return {x: replace(y, answers=answers[y.answers]) for x, y in forecasts.items()}

    if second:
        habits = second.habits.moved(places)
        second = replace(second, forecasts=moved(second.forecasts), habits=habits)
    if spare:
        rules = {x: _budget(y, places) for x, y in spare.segment_budgets.items()}
        spare = replace(spare, budget=_budget(spare.budget, places), segment_budgets=rules)
    scorer = replace(
        scorer,
        classes=Classes(count, change.classes.names, task=change.classes.task),
        unrated=tuple(unrated),
        # Those of merged classes are left for the next `learn` to find again.
        meanings=tuple(
            Meaning(int(places[old]), int(places[new]), share)
            for old, new, share in scorer.meanings
            if (places == places[old]).sum() == 1
        ),
        origin=replace(scorer.origin, revision=revision),
        model=model,
        forecasts=moved(scorer.forecasts),
        reliability=second,
    )
    policy = replace(
        policy,
        asked=_guarantees(policy.asked, places),
        budget=policy.budget and _budget(policy.budget, places),
        segment_budgets={x: _budget(y, places) for x, y in policy.segment_budgets.items()},
        screen=screen,
        fallback=spare,
        coverage=policy.coverage and _coverage(policy.coverage, places, count),
        drift=policy.drift and drift_reference(policy.drift, places, count),
    )
    return Detector(scorer, policy)


def _guarantees(asked: Guarantees, places: np.ndarray) -> Guarantees:
    """`asked` with each class at its index in `places`."""
    risk, miss = (
        strictest(ClassBudget(_moved(x.classes, places), x.limit) for x in budgets)
        for budgets in (asked.class_risk, asked.class_miss)
    )
    return replace(asked, class_risk=risk, class_miss=miss)


def strictest(budgets: Iterable[ClassBudget]) -> tuple[ClassBudget, ...]:
    """One budget for each group of classes, with the least of its limits, in order."""
    limits = dict(sorted(budgets, reverse=True))
    return tuple(ClassBudget(*entry) for entry in sorted(limits.items()))


def drift_reference(reference: DriftReference, places: np.ndarray, count: int) -> DriftReference:
    """The events of `count` classes, each from those with its index in `places`, or none."""
    tails, earlier = reference.parts(reference.counts.copy())
    cuts, known = reference.cuts.copy(), places[places >= 0]
    if len(np.unique(known)) < len(known):
        # A merge lowers the error probabilities and raises the p-values, and that is no drift.
        cuts[0, 0], cuts[1, 1], tails[0, 0], tails[1, 1] = NONE_BELOW, NONE_ABOVE, 0, 0
    counts = np.zeros((count, len(earlier)), np.int64)
    np.add.at(counts, known, earlier.T[places >= 0])
    # An input that had two merged classes nearby counts twice, which only makes an alarm rarer.
    by_class = counts.T.clip(max=reference.size)
    return replace(reference, cuts=cuts, counts=np.append(tails, by_class))


def _moved(classes: Sequence[int], places: np.ndarray) -> tuple[int, ...]:
    return tuple(np.unique(places[list(classes)]).tolist())


def _model(
    model: EvidenceModel, places: np.ndarray, count: int, unrated: Sequence[int]
) -> EvidenceModel:
    """A merged class gets the mean of its parts' biases, and an added one has none."""
    places, biases = np.delete(places, unrated), np.delete(model.biases[:-1], unrated)
    sizes = np.bincount(places, minlength=count)
    means = np.bincount(places, biases, count) / sizes.clip(1)
    return replace(model, biases=np.append(means, model.biases[-1]))


def _budget(budget: Budget, places: np.ndarray) -> Budget:
    old, new = budget.asked, _guarantees(budget.asked, places)
    most = np.full(len(places), 1.0 if budget.threshold is None else budget.threshold)
    for part, threshold in zip(parts(old.class_risk), budget.class_thresholds, strict=True):
        most[list(part.classes)] = threshold
    own = [float(most[np.isin(places, x.classes)].min()) for x in parts(new.class_risk)]
    groups = (_moved(x.classes, places) for x in old.class_miss)
    least = dict(sorted(zip(groups, budget.miss_thresholds, strict=True), reverse=True))
    misses = tuple(least[x.classes] for x in new.class_miss)
    return replace(budget, asked=new, class_thresholds=tuple(own), miss_thresholds=misses)


def _coverage(coverage: Coverage, places: np.ndarray, count: int) -> Coverage:
    """Coverage for each class holds for an added one only if every set has it."""
    threshold = coverage.threshold
    if isinstance(threshold, tuple):
        laxest = np.where(np.isin(np.arange(count), places), 0.0, 1.0)
        np.maximum.at(laxest, places, threshold)
        threshold = tuple(laxest.tolist())
    return replace(coverage, threshold=threshold, absent=_moved(coverage.absent, places))

"""Rules that are estimated to keep guarantees, for a detector that has learnt from all labels.

No label is left to prove them on. It is the account that holds them to their budgets.
"""

from dataclasses import replace

import numpy as np

from layerknn.core.errors import muted
from layerknn.core.observation import Observation
from layerknn.core.tasks import task_of
from layerknn.detector.calibration import REST, CalibrationData, rows_by_segment
from layerknn.detector.guarantees import NOTHING, Budget, parts
from layerknn.detector.lessons import Lessons
from layerknn.detector.ood import Novelty
from layerknn.detector.policy import Policy
from layerknn.detector.proof import Coverage
from layerknn.detector.scorer import Scorer

# The part of a budget that is aimed at. The rest is for chance, and for changes not yet noticed.
AIM = 0.8
_RECENT = 300
# A segment gets thresholds of its own from a sample in which its budget allows so many errors.
_ERRORS_TO_TELL = 3


def laxest(doubts: np.ndarray, aim: float) -> float:
    """The highest threshold at which the mean of the accepted `doubts` is within `aim`.

    It is never below `aim`, since answers that are each within it can do no harm.
    """
    ordered = np.sort(doubts[np.isfinite(doubts)])
    within = ordered.cumsum() <= aim * np.arange(1, len(ordered) + 1)
    if within.all():
        return 1.0 if len(ordered) else aim
    # Equal doubts are accepted together or not at all.
    return max(float(ordered[ordered < ordered[within.argmin()]].max(initial=0)), aim)


def revised(
    scorer: Scorer, old: Policy, usual: Observation | None, lessons: Lessons | None
) -> tuple[Scorer, Policy]:
    """Goes with a scorer whose weights have changed. Without `usual`, the main thresholds stay.

    Args:
        usual: A random sample of inputs, searched among the present rows.
        lessons: The latest answers.
    """
    asked, policy = old.asked, replace(old, estimated=True, screen=None, calibrated_samples=0)

    def rated(observation: Observation) -> CalibrationData:
        return scorer.calibration_data(observation, [asked])[0]

    if usual is not None:
        scorer, drift = replace(scorer, ood=Novelty.fit(usual)).described(usual)
        sample, policy = rated(usual), replace(policy, drift=drift, curve=None)
        if asked.budgeted:
            policy = replace(policy, budget=_budget(sample))
        if old.coverage:
            with muted():
                policy = replace(policy, coverage=sample.coverage())
    if lessons and (sets := policy.coverage) and isinstance(sets.threshold, float):
        # The inputs may have changed since most of the usual ones came.
        sample = rated(lessons.random_part()[-_RECENT:])
        recent = Coverage.overall(sample.set_scores, sample.truth, sets.coverage)[0]
        if not recent.missing and float(np.max(recent.threshold)) > sets.threshold:
            policy = replace(policy, coverage=recent)
    if lessons and asked.by_segment:
        budgets, names = dict(old.segment_budgets), lessons.observation.segment_names
        groups = rows_by_segment(names)
        groups[REST] = np.flatnonzero(~np.isin(names, list(budgets.keys() - {REST})))
        for name, rows in groups.items():
            if len(own := lessons[rows].random_part()) * asked.tightest >= _ERRORS_TO_TELL:
                found = _budget(sample := rated(own), recent=True)
                # Doubts know no segment, so the answers themselves must bear the thresholds out.
                wrong = (sample.scores.answer != sample.truth)[found.accepts(sample.scores)]
                if wrong.sum() + 1 <= (asked.max_risk or 1) * len(wrong):
                    budgets[name] = found
        policy = _summed_up(replace(policy, segment_budgets=budgets), lessons)
    return scorer, policy


def _summed_up(policy: Policy, lessons: Lessons) -> Policy:
    """With the share to review under the segments' rules, since those decide."""
    if not (policy.budget and policy.segment_budgets):
        return policy
    groups = rows_by_segment(lessons.random_part().segment_names)
    rules = [(policy.budget_for(name), len(rows)) for name, rows in groups.items()]
    if not (known := [(x.review_share, n) for x, n in rules if x and x.review_share is not None]):
        return policy
    share = sum(x * n for x, n in known) / sum(n for _, n in known)
    return replace(policy, budget=replace(policy.budget, review_share=min(share, 1)))


def _budget(sample: CalibrationData, recent: bool = False) -> Budget:
    """The thresholds for a random sample of inputs. Only `recent` labels are sure to hold still."""
    asked, scores, truth = sample.asked, sample.scores, sample.truth
    wrong, possible = scores.answer != truth, np.isfinite(scores.doubt)

    def threshold(rows: np.ndarray, limit: float) -> float:
        doubts, errors = scores.doubt[rows & possible], wrong[rows & possible]
        aim = AIM * limit * _sure(len(doubts), limit)
        if recent:
            within = doubts <= laxest(doubts, aim)
            aim *= min((doubts[within].sum() + 3) / (errors[within].sum() + 3), 1)
        return laxest(doubts, aim) if aim else NOTHING

    overall = 1.0 if asked.max_risk is None else threshold(possible, asked.max_risk)
    own = [threshold(np.isin(scores.answer, x), limit) for x, limit in parts(asked.class_risk)]
    misses = []
    for (classes, limit), chances in zip(asked.class_miss, scores.misses.T, strict=True):
        members = task_of(sample.classes).has(truth, classes).sum()
        ordered = np.sort(chances[possible].clip(0))
        beyond = ordered[ordered.cumsum() > AIM * limit * members * _sure(members, limit)]
        misses.append(float(beyond.min(initial=2 if members else 0)))
    thresholds = tuple(min(x, overall) for x in own)
    found = Budget(asked, None if overall == NOTHING else overall, thresholds, tuple(misses))
    return replace(found, review_share=float(1 - found.accepts(scores).mean()))


def _sure(count: int, limit: float) -> float:
    """From 0 towards 1, as a sample grows large enough to be expected to hold errors."""
    return count * limit / (count * limit + 0.5)

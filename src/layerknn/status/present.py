"""What `assess` does now, found by putting the latest verdicts through the present course."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy import special

from layerknn.core.classes import Classes
from layerknn.core.errors import some
from layerknn.core.wording import counted
from layerknn.detector.guarantees import NOTHING, Scores
from layerknn.detector.surplus import WINDOW
from layerknn.journal import legend
from layerknn.journal.journal import Journal
from layerknn.journal.latest import answered_with
from layerknn.journal.schema import INDEBTED, PAUSED, USUAL
from layerknn.status.result import Present
from layerknn.status.steering import Course, Steered, Unsteered

# Fewer inputs tell neither what a detector accepts, nor whether they have drifted.
LEAST_INPUTS = 30
# The latest inputs are at least the first and at most the second so many.
_LATEST, _MOST_LATEST = 150, 2_000
# So many records before the latest ones show what is usual for a detector from `learn`.
EARLIER = 5_000
# A share is far less than usual below this part of it, unless chance explains that.
_FAR_LESS, _CHANCE = 0.5, 1e-4
# A class or a segment is named from this further share of errors on.
_SUSPECT = 0.05
# A share that is so much below the usual one is always given a reason.
_NOTICEABLE = 0.1


def of_journal(
    course: Course,
    void: bool,
    verdicts: np.ndarray,
    journal: Journal,
    alike: Sequence[int],
    names: dict[int, str],
    segment: str | None,
) -> Present | None:
    """`verdicts` are the newest first, and `alike` are the detectors that judge as today's does."""
    policy = course.detector._policy
    if (budget := policy.budget if segment is None else policy.budget_for(segment)) is None:
        return None
    judged, usual = verdicts[verdicts["answer"] >= 0], 1 - (budget.review_share or 0)
    # Whole calls are taken, since one may be a sorted file.
    latest = judged[np.isin(judged["call"], judged["call"][:_LATEST])][:_MOST_LATEST]
    own = latest[np.isin(latest["detector"], alike)]
    latest = own if (measured := len(own) >= LEAST_INPUTS) else latest
    segments = np.array([names[x] for x in latest["segment"].tolist()], object)
    allowed = _allowed(course, latest, segments, measured)
    # What was a surplus before `learn` may be none now.
    forecast = not measured and (policy.estimated or len(latest) < LEAST_INPUTS)
    surplus = latest["surplus"].astype(float) * (not forecast)
    steered, share = None, usual
    if len(latest):
        candidates = _candidates(course, latest, answered_with(journal, latest), allowed)
        steered = course.steered(candidates, surplus, segments)
        left = steered.accepted.sum() / allowed.sum() if allowed.any() else 1
        share = float(usual * left if forecast else steered.accepted.mean())
    earlier = judged["accepted"][len(latest) * measured :]
    if segment is not None and segment not in policy.segment_budgets and len(allowed):
        # A segment that shares its rule may always have been harder than the others.
        usual = float((earlier if len(earlier) >= WINDOW else allowed).mean())
    elif len(earlier) >= WINDOW and policy.estimated:
        usual = max(usual, float(earlier.mean()))
    return described(course, void, share, usual, len(latest), measured, steered, {*segments})


def described(
    course: Course,
    void: bool,
    share: float,
    usual: float,
    count: int,
    measured: bool,
    steered: Steered | None,
    segments: Iterable[str],
) -> Present:
    """From the `share` of `count` inputs, of these `segments`, that is accepted."""
    policy = course.detector._policy
    if void:
        stop = "The stored rows have changed since the detector was made, so its budgets are void."
    elif all(x.threshold is None for x in policy.budgets):
        missing = f" It takes about {counted(policy.missing, 'more label')}." * bool(policy.missing)
        stop = f"The labels so far are too few to find answers that keep the budget.{missing}"
    else:
        stop = ""
    paused = any(x.clause.kind == "max_risk" and x.debt.stance == PAUSED for x in course.rules())
    share = 0.0 if stop or paused else share
    few = far_fewer(share, count, usual)
    reasons = (stop,) if stop else tuple(_reasons(course, steered, segments))
    if not reasons and share < usual - _NOTICEABLE:
        reasons = ("The latest inputs are harder than usual, or their labels call for caution.",)
    stalled = bool(stop or paused or few or (not share and count >= LEAST_INPUTS))
    return Present(share, usual, measured, stalled, reasons, policy.estimated)


def far_fewer(share: float | np.ndarray, count: int | np.ndarray, usual: float) -> np.ndarray:
    """Whether an accepted `share` of `count` inputs is far below the `usual` one."""
    chance = special.bdtr(np.round(share * count), count, usual)
    return (share < _FAR_LESS * usual) & (chance < _CHANCE)


def saving(course: Course, classes: Classes, verdicts: np.ndarray) -> Iterator[str]:
    """Under `answer="model"`, says what answers with the added classes would save."""
    lacking = classes.columns is not None and len(set(classes.columns)) < classes.count
    if course.detector._policy.asked.answer != "model" or not lacking:
        return
    # An earlier detector may not have known the added classes.
    latest = verdicts[verdicts["detector"] == verdicts["detector"].max(initial=0)]
    added = (latest["second_opinion"] >= 0) & ~np.isin(
        latest["second_opinion"], classes.columns or ()
    )
    if (held := added & ~latest["accepted"]).any():
        names = some(map(classes.name, np.unique(latest["second_opinion"][held]).tolist()))
        yield (
            f"{held.mean():.1%} of the latest inputs went to a person because they seem to be of "
            f"{names}, which the model cannot answer. Calibrating on fresh labelled data with the "
            'answer "corrected" would save up to that share of reviews.'
        )


def _allowed(course: Course, latest: np.ndarray, names: np.ndarray, measured: bool) -> np.ndarray:
    """Which of them the detector's own thresholds accept."""
    policy, doubt = course.detector._policy, latest["answer_error"].astype(float)
    misses = np.full((len(latest), len(policy.asked.class_miss)), NOTHING)
    scores = Scores(latest["answer"], doubt, misses, np.zeros(len(latest), bool))
    within = policy.accepts(scores, names) & ((doubt <= 0.5) | latest["accepted"])
    if not measured:
        return within
    # The journal lacks some of what the thresholds go by, so they only explain what was steered.
    steered = (latest["stance"] != USUAL) | (latest["risk"] > latest["answer_error"])
    return latest["accepted"] | within & steered


def _candidates(
    course: Course, latest: np.ndarray, answer: np.ndarray, accepted: np.ndarray
) -> Unsteered:
    """The journal does not say which class an error would be of, so all count alike."""
    (own, rows), doubt = legend.members(answer), latest["answer_error"].astype(float)
    each = doubt / max(course.detector._scorer.classes.count - 1, 1)

    def misses(classes: Sequence[int]) -> np.ndarray:
        others = len(classes) - np.bincount(rows, np.isin(own, classes))
        return np.where(others, others * each, NOTHING)

    return Unsteered(accepted, doubt, answer, misses)


def _reasons(course: Course, steered: Steered | None, segments: Iterable[str]) -> Iterator[str]:
    classes, outlook = course.detector._scorer.classes, course.outlook
    for rule in course.rules():
        about = f" for {classes.phrase(rule.clause.classes)}" if rule.clause.classes else ""
        if rule.debt.stance == PAUSED:
            yield (
                f"Errors went on beyond the budget{about}, so accepting is paused until people "
                f"have got through {counted(rule.debt.pause_left, 'more input')}."
            )
        elif rule.debt.stance == INDEBTED or rule.debt.tightness < 0.8:
            yield (
                f"The labels put the errors at about {rule.debt.errors:,.0f} beyond the "
                f"budget{about}, so only surer answers are accepted until that is made up."
            )
    if indebted := sorted(x for x in segments if any(y.debt.stance for y in course.rules(x))):
        yield f"Less is accepted for {some(indebted)}, where the errors are beyond the budget."
    if steered and (share := steered.surplus.sum() / max(len(steered.surplus), 1)) >= 0.02:
        yield f"About {share:.0%} of the inputs are of a new kind, and held to a higher bar."
    if suspect := [legend.name(x, classes) for x, y in outlook.classes.items() if y >= _SUSPECT]:
        yield f"Answers of {some(suspect)} have often been wrong lately, so fewer are accepted."
    names = {number: name for name, number in course.numbers.items()}
    if doubted := [names[x] for x, y in outlook.segments.items() if y >= _SUSPECT]:
        yield f"Answers for {some(doubted)} have often been wrong lately, so fewer are accepted."
    if outlook.floor > course.detector._policy.asked.tightest / 2 or outlook.factor > 1.5:
        yield "The latest answers were wrong more often than the detector expected."

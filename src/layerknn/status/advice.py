"""What to do next, in plain words."""

from collections.abc import Iterator

from layerknn.core.wording import counted
from layerknn.detector.detector import Detector
from layerknn.status import verdicts
from layerknn.status.result import BROKEN, KEPT, UNPROVEN, Status

# A group is worth a word of advice from this many times its expected size.
STRIKING = 3


def of(
    status: Status, detector: Detector, void: bool, outdated: int = 0, open_: int = 0
) -> Iterator[str]:
    """The most urgent first.

    Args:
        void: Whether the stored rows have changed since the detector was calibrated.
        outdated: How many inputs an older detector has judged since the current one began.
        open_: How many spot checks wait for their turn.
    """
    journal, budget = status.source == "journal", detector._policy.budget
    if void:
        yield (
            "The stored rows or the search mode have changed since the detector was calibrated. So "
            "its guarantees are void, and drift may be reported that is none. Calibrate it again."
        )
    if not status.inputs:
        yield (
            "No inputs were recorded in this period. Run assess with its record option."
            if journal
            else "The batch is empty."
        )
    yield from _alerts(status, open_)
    groups = status.unfamiliar
    if len(striking := groups[groups["size"] >= STRIKING * groups["expected"].clip(2)]):
        yield (
            f"Look at the group of {striking['size'].iloc[0]:,} unfamiliar inputs. If they belong "
            'to none of the classes, answer them with "none of these" and run learn, so that '
            "later ones are caught."
        )
    if outdated:
        yield (
            f"An older detector has judged {counted(outdated, 'input')} since this one came into "
            "use. Reload the process that still uses it."
        )
    if budget is None:
        yield "The detector has no budget. To set one, calibrate it with a maximum risk."
    elif budget.threshold is None:
        yield _waiting(budget.missing, open_)
    elif status.inputs and not void:
        yield from _unproven(status, 1 - budget.confidence_level, open_)
    if detector._policy.drift is None:
        yield (
            "This detector has no drift reference, as those of release 1 have not. So drift is "
            "read only from its scores, which misses more and cannot name layers or classes. "
            "Calibrate or fit it again to add one."
        )
    if status.budget == KEPT and not status.drift:
        yield "The budget is kept." + (" Keep answering spot checks." if journal else "")


def _learn(open_: int) -> str:
    return "Work through the queue and run learn" if open_ else "Run learn"


def _waiting(missing: int, open_: int) -> str:
    """`missing` dates from the making of the detector, so later answers may have made up for it."""
    said = "The detector accepts nothing, because its budget is not proved."
    lacked = f"about {counted(missing, 'spot check')}" if missing else "spot checks"
    said += f" When it was made, it lacked {lacked}."
    remedy = _learn(open_) if open_ else "Once more are answered, run learn"
    return (
        f"{said} {remedy}, which says if any are still missing. Or calibrate the detector on more "
        "labelled data."
    )


def _alerts(status: Status, open_: int) -> Iterator[str]:
    journal = status.source == "journal"
    if status.budget == BROKEN:
        remedy = _learn(open_) if journal else "Record such inputs, review them, and run learn"
        yield f"Do not rely on accepted answers: the budget is broken. {remedy}."
    elif status.drift and status.budget == KEPT:
        remedy = "Run learn" if journal else "Calibrate on such data"
        yield f"The inputs have drifted, but the budget is kept. {remedy} to end the alarm."
    elif status.drift:
        remedy = "Raise the share of spot checks" if journal else "Record them with spot checks"
        remedy = f"Only labels can tell. {remedy}, answer those, and run learn."
        if journal and status.budgets and (open_ or any(x.labels for x in status.budgets)):
            remedy = (
                f"{_learn(open_)}. It proves the budget again on the spot checks since the drift, "
                "or accepts nothing until it can. A higher share of spot checks gets there sooner."
            )
        yield (
            "The inputs have drifted, so there may be more errors than expected, also among "
            f"accepted answers. {remedy}"
        )


def _unproven(status: Status, doubt: float, open_: int) -> Iterator[str]:
    unproven = [budget for budget in status.budgets if budget.verdict == UNPROVEN]
    if status.budget != UNPROVEN or not unproven:
        return
    if status.source == "batch":
        if status.error_rate.labelled:
            yield "These labels neither prove nor disprove the budget. More of them may."
        elif not status.drift:
            yield (
                "No drift was found. A change in what the labels mean would not show as drift, so "
                "only labels can prove that the budget is kept."
            )
        return
    if not status.spot_checks:
        yield "No spot checks were drawn, and only they can prove the budget. Record with some."
        return
    if over := any(x.errors > x.limit * x.labels for x in unproven):
        yield "The spot checks have more errors than the budget allows, but are too few to be sure."
    if skipped := max(budget.unanswered for budget in unproven):
        yield (
            f"Reviewers passed over {counted(skipped, 'spot check')} of accepted answers. These "
            "may be the hard ones, so they count as errors until they are answered."
        )
    needed = [verdicts.labels_needed(x.errors, x.labels, x.limit, doubt) or 0 for x in unproven]
    clear = not (skipped or over or status.drift)
    # Alone, "unknown" seems to contradict `fit` and `learn`, which call the budget proven.
    calm = "The budget was proved on the calibration data, and no drift was found."
    if clear and all(needed):
        overall = all(x.kind == "max_risk" for x in unproven)
        about = counted(int(float(f"{max(needed):.2g}")), "more spot check")
        covered = "accepted answers" if overall else "the answers that it covers"
        yield f"{calm} Confirming it on recorded inputs will take about {about} of {covered}."
    elif clear:
        yield f"{calm} The errors are too close to it for spot checks to confirm it."
    if open_:
        yield f"Work through the queue, which has {counted(open_, 'spot check')} among its items."

"""A status in plain words: its headline, the one next step, and what else is worth knowing."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from layerknn.core.errors import some
from layerknn.core.tasks import SINGLE
from layerknn.core.wording import counted
from layerknn.status.result import BROKEN, KEPT, Status, Step

# A group is worth a word of advice from this many times its expected size.
STRIKING = 3
# So many answers are worth a `learn` even if the queue has more items than that.
WORTH_LEARNING = 200


def worded(status: Status, void: bool, commands: Mapping[str, str], notes: Iterable[str]) -> Status:
    """`status` with its words. `commands` are those for "review" and "learn"."""
    tone, headline = _headline(status)
    text, action = _step(status, void)
    step = Step(text, action, commands.get(action or ""))
    status = replace(status, headline=headline, tone=tone, next_step=step)
    return replace(status, advice=(str(step), *_notes(status), *notes))


def _headline(status: Status) -> tuple[str, str]:
    if alerts := list(_alerts(status)):
        sentence = ", and ".join(alerts[:2])
        return "alert", sentence[0].upper() + sentence[1:]
    rate = status.accepted_error_rate
    if not status.inputs:
        batch = status.source == "batch"
        return (
            "neutral",
            "The batch is empty" if batch else "No inputs were recorded in this period",
        )
    if not status.budgets:
        return "neutral", "No error budget is set, so no answer is vouched for"
    if any(x.rising for x in status.budgets):
        return (
            "watch",
            "Errors may have risen above the budget, but the checks are too few to be sure",
        )
    if any(x.overrun for x in status.budgets):
        return (
            "watch",
            "There have been more errors than the budget allows, and that is not made up yet",
        )
    if status.agreement and status.agreement.over_budget:
        return "watch", "Reviewers disagree more often than the budget allows errors"
    if not status.drift_tested:
        return "neutral", "The present detector has judged too few inputs to tell how it does"
    if status.budget == KEPT:
        return "good", "The error budget is kept"
    if not all(x.labels for x in status.budgets if x.kind == "max_risk") or not rate.labelled:
        return "neutral", "The inputs look as usual, but no accepted answer has been checked yet"
    overall = any(x.kind == "max_risk" and rate.value > x.limit for x in status.budgets)
    fair = (x for x in status.budgets if x.kind != "max_risk" and not x.late)
    if (
        overall
        or rate.unanswered > rate.labels / 10
        or any(x.errors > x.limit * x.labels for x in fair)
    ):
        return (
            "neutral",
            "The inputs look as usual, but the checks cannot tell yet if the budget holds",
        )
    return "neutral", "No sign of trouble: the checks so far are in line with the error budget"


def _alerts(status: Status) -> Iterator[str]:
    if status.now and status.now.stalled:
        yield f"{'far less than usual' if status.now.accepted_share else 'nothing'} is accepted"
    if any(x.verdict == BROKEN for x in status.budgets):
        yield "the error budget is broken"
    elif status.broken_segments:
        names = some((x or "(none)" for x in status.broken_segments), 3)
        yield f"the error budget is broken for {names}"
    if status.drift:
        yield f"the inputs have drifted{', but the budget is kept' * (status.budget == KEPT)}"


def _step(status: Status, void: bool) -> tuple[str, str | None]:
    waiting, answers = status.open_items, status.unlearnt
    if void:
        return "Run learn now, which fits the detector to the changed rows.", "learn"
    if status.source == "batch":
        if status.alert:
            return "Record such inputs with assess, answer their queue, and run learn.", None
        if status.inputs and status.budgets and status.budget != KEPT:
            return "Only labels can show that the budget is kept, so label more such inputs.", None
        return "Nothing needs doing.", None
    if answers and answers >= min(waiting, WORTH_LEARNING):
        return f"Run learn now, which has {counted(answers, 'new answer')} to learn from.", "learn"
    if waiting:
        return f"Answer the {counted(waiting, 'open item')} in the queue.", "review"
    if not status.inputs:
        return "Record some inputs: run assess with its record option.", None
    if not status.drift_tested:
        return "Wait for the next recorded inputs, which will show how this detector does.", None
    if status.alert:
        return "Go on recording inputs and answering the queue. Only that can end the alert.", None
    return "Nothing needs doing. Go on recording inputs and answering the queue.", None


def _notes(status: Status) -> Iterator[str]:
    journal, groups = status.source == "journal", status.unfamiliar
    striking = groups[groups["size"] >= STRIKING * groups["expected"].clip(2)]
    if len(striking) and (status.open_items or not journal):
        step = "They may be of a class that the model has to be trained on."
        if status._task == SINGLE:
            step = (
                "If they are of a new class, add it and answer them with it, or else answer "
                '"none of these".'
            )
        yield f"Look at the group of {striking['size'].iloc[0]:,} unfamiliar inputs. {step}"
    if not status.budgets:
        yield "The detector has no budget. To set one, calibrate it with a maximum risk."
    elif journal and status.inputs and not status.spot_checks and status.budget != KEPT:
        yield "No spot checks were drawn, and the account rests on them. Record with some."
    if skipped := max((x.unanswered for x in status.budgets), default=0):
        yield (
            f"Reviewers passed over {counted(skipped, 'spot check')} of accepted answers. These "
            "may be the hard ones, so they count as errors until they are answered."
        )
    if status.agreement:
        yield from status.agreement.advice
    if journal and status.now and status.inputs and status.tone == "neutral":
        # Alone, "unknown" seems to contradict what `fit` and `learn` have said.
        basis = "estimated by learn" if status.now.estimated else "proved on the calibration data"
        yield (
            f"The thresholds were {basis}, and assess tightens them by itself if the labels show "
            'too many errors. "Unknown" is no warning: proving the budget kept on the recorded '
            "inputs alone can take thousands of spot checks."
        )

"""What `Run.status` returns."""

import math
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from layerknn.core import checks
from layerknn.core.errors import some
from layerknn.core.tasks import SINGLE
from layerknn.core.wording import counted, percent
from layerknn.detector.summary import budget_words
from layerknn.status.agreement import Agreement

if TYPE_CHECKING:
    import pandas as pd

KEPT, BROKEN, UNPROVEN = "kept", "broken", "unknown"


@dataclass(frozen=True)
class Estimate:
    """A rate between 0 and 1, with a 95% interval.

    Attributes:
        value: The best guess. It is NaN if there are no inputs to have a rate.
        low, high: The interval. Without labels it holds only while nothing has changed, so after
            drift it is 0 to 1.
        labels: How many labels back it: answered spot checks, late labels, or a batch's own.
        unanswered: The spot checks that reviewers passed over. `low` counts them as right, and
            `high` as wrong.
    """

    value: float
    low: float
    high: float
    labels: int = 0
    unanswered: int = 0

    @property
    def labelled(self) -> bool:
        """Whether labels back it. Otherwise it is the detector's own expectation."""
        return self.labels > 0

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "no inputs"
        if self.labelled and self.low == self.high:
            return f"{self.value:.1%}, counted from {counted(self.labels, 'label')}"
        span = f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%})"
        if self.labelled:
            return f"{span}, from {counted(self.labels, 'label')}"
        if self.high - self.low == 1:
            return f"{self.value:.1%}, a guess without labels that may be far off"
        return f"{span}, estimated without labels"


@dataclass(frozen=True)
class BudgetStatus:
    """One budget: `kind` is `"max_risk"`, `"class_risk"` or `"class_miss"`.

    Attributes:
        classes: The names, or else the indices, of the classes that it is about.
        errors, labels: The errors among the labels that the verdict rests on.
        unanswered: The spot checks without an answer that count against it.
        since: When the break began, if it is broken. The labels are then those since.
        late: Those of the labels that arrived by themselves, and may be no fair sample.
        rising: Whether the latest labels have suspiciously many errors.
        covered: The accepted answers that `promise` is about, or for `class_miss` the inputs.
        uncovered: Those whose spot checks still wait, or that could not become one.
        allowance: With the probability `confidence_level`, the errors among the covered answers
            exceed the budget by no more than this.
        overrun: They exceed it by at least so many.
    """

    kind: str
    classes: tuple[str | int, ...]
    limit: float
    verdict: str
    errors: int
    labels: int
    unanswered: int
    since: datetime | None = None
    late: int = 0
    rising: bool = False
    covered: int = 0
    uncovered: int = 0
    allowance: int = 0
    overrun: int = 0
    confidence_level: float = 0.9
    _task: str = SINGLE

    @property
    def subject(self) -> str:
        """The budget in words."""
        whole, fault = self._words
        what = f"of {whole} {fault}" if self.kind == "class_miss" else f"errors among {whole}"
        return f"{percent(self.limit)} {what}"

    @property
    def _words(self) -> tuple[str, str]:
        return budget_words(self.kind, self._task, " or ".join(map(str, self.classes)))

    @property
    def promise(self) -> str:
        """What the account vouches for, in sentences. It is empty for a batch."""
        (among, fault), found = self._words, []
        what, whole = f"{fault} {among}", f"the {self.covered:,} accepted"
        if self.kind == "class_miss":
            what, whole = f"{among} {fault}", f"those among {counted(self.covered, 'input')}"
        if self.covered:
            plus = f", plus an allowance of {self.allowance:,}" if self.allowance else ""
            found.append(
                f"With {percent(self.confidence_level)} confidence, the {what} number at most "
                f"{percent(self.limit)} of {whole}{plus}."
            )
        if self.overrun:
            found.append(f"At least {self.overrun:,} of them are beyond the budget.")
        if self.uncovered:
            noun = "input" if self.kind == "class_miss" else "accepted answer"
            count = counted(self.uncovered, f"{'more ' * bool(self.covered)}{noun}")
            found.append(f"The answered spot checks do not cover {count} yet.")
        return " ".join(found)

    def __str__(self) -> str:
        since = f" since {self.since:%Y-%m-%d %H:%M}" if self.since else ""
        labels = counted(self.labels, "label") + f", {self.late:,} of them late" * bool(self.late)
        found = f"{labels}{since}, with {counted(self.errors, 'error')}"
        found = found if self.labels else f"no labels{since}"
        found += f"; {self.unanswered:,} unanswered" if self.unanswered else ""
        return f"{self.verdict} ({found}). The limit is {self.subject}."


@dataclass(frozen=True)
class Present:
    """What `assess` does now.

    Attributes:
        accepted_share: What it would accept of inputs like the latest, or like the batch.
        usual_share: What it usually accepts.
        measured: Whether the present detector has judged those inputs. Otherwise it is a forecast.
        stalled: Whether that is nothing, or less than half the usual share.
        reasons: Why anything is held back, in sentences.
        estimated: Whether the thresholds come from `learn`, and so rest on the account alone.
    """

    accepted_share: float
    usual_share: float
    measured: bool
    stalled: bool
    reasons: tuple[str, ...]
    estimated: bool

    def __str__(self) -> str:
        if not self.accepted_share:
            return "Nothing is accepted, so every input goes to a person."
        share, usual = f"{self.accepted_share:.0%}", f"{self.usual_share:.0%}"
        against = f", against the usual {usual}" * bool(self.reasons or self.stalled)
        verb = "are accepted" if self.measured else "are expected to be accepted"
        return f"About {share} of inputs {verb}{against * (share != usual)}."


@dataclass(frozen=True)
class Step:
    """What to do next. `action` is `"review"`, `"learn"` or None, and `command` does it."""

    text: str
    action: str | None = None
    command: str | None = None

    def __str__(self) -> str:
        return f"{self.text} Run: {self.command}" if self.command else self.text


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Status:
    """How a model is doing on one batch, or on the inputs in its journal.

    `print` gives it in sentences.

    Attributes:
        source: `"batch"` or `"journal"`.
        segment: The one that the figures are about, if not all.
        headline: How things stand, in one sentence.
        tone: The headline's: `"alert"`, `"watch"`, `"neutral"`, or `"good"` for what is proved.
        next_step: The one thing to do: its `text`, and the `command` that does it, if there is one.
        now: What `assess` does now: its `accepted_share` beside the `usual_share`, and the
            `reasons` why anything is held back. None without a budget.
        past: The drifts and breaks that are over, in sentences.
        inputs: How many inputs the figures cover.
        since, until: When the first and the last of them arose, in local time. None for a batch.
        drift: Whether the inputs differ from the calibration data, in a way not yet learnt.
        drift_tested: Whether the present detector has judged the 30 inputs that it takes to tell.
        false_alarm_rate: The chance that the journal ever shows `drift` although nothing has
            changed, and likewise that any budget that holds is ever called broken.
        drift_since: About when the drift began. None for a batch, or without drift.
        drift_layers: The layers in which it shows, the clearest first.
        drift_classes: The predicted classes in which it shows, or else the classes among the
            inputs' neighbours, by name if they have names.
        drift_columns: The columns of a table in which it shows, the clearest first.
        drift_signs: What has changed, in sentences.
        budget: `"kept"`, `"broken"` or `"unknown"`. Only labels prove the first two.
        budgets: The `verdict` on each budget that the detector has, with its `kind`, `classes` and
            `limit`. `promise` says in sentences what the account vouches for: that the errors among
            the `covered` answers exceed the budget by no more than the `allowance`.
        broken_segments: The segments in which a budget is broken.
        error_rate: How often the model's own prediction is wrong. It has a `value`, a 95% interval
            from `low` to `high`, and `labelled`, which says whether labels back it.
        accepted_error_rate: How often an accepted answer is wrong, in the same form.
        review_share: The share of inputs that were not accepted, and so need a person. Spot checks
            come on top. Without a budget, it is the share that is more likely wrong than right.
        asked_share, settled_share: The share of inputs that a second model was asked about, and
            the share that was accepted after that.
        spot_checks, unanswered: How many spot checks were drawn, and how many have no answer.
        open_items, unlearnt: The items in the queue, and the answers that `learn` has yet to read.
        agreement: How often two reviewers agree. None for a batch.
        unfamiliar: One row for each group of similar unfamiliar inputs, the largest first: `size`,
            the size `expected` of usual inputs, the commonest `prediction`, the ids of some typical
            `examples`, their `texts` if they are texts, and the `ids` of all members. For the
            journal, `records` has their record numbers. Up to 1,000 inputs are grouped. From the
            journal it takes none that was accepted, since that would give a spot check away.
        previews: For each row of `unfamiliar`, the previews of its examples, where there are any.
        advice: The next step, and then whatever else is worth knowing, in sentences.
    """

    source: str
    segment: str | None = None
    headline: str = ""
    tone: str = "neutral"
    next_step: Step = Step("")
    now: Present | None = None
    past: tuple[str, ...] = ()
    inputs: int
    since: datetime | None = None
    until: datetime | None = None
    drift: bool
    drift_tested: bool
    false_alarm_rate: float
    drift_since: datetime | None = None
    drift_layers: tuple[str, ...] = ()
    drift_classes: tuple[str | int, ...] = ()
    drift_columns: tuple[str, ...] = ()
    drift_signs: tuple[str, ...] = ()
    budget: str
    budgets: tuple[BudgetStatus, ...] = ()
    broken_segments: tuple[str, ...] = ()
    error_rate: Estimate
    accepted_error_rate: Estimate
    review_share: float
    asked_share: float = 0.0
    settled_share: float = 0.0
    spot_checks: int = 0
    unanswered: int = 0
    open_items: int = 0
    unlearnt: int = 0
    agreement: Agreement | None = None
    unfamiliar: "pd.DataFrame"
    previews: tuple[tuple[Any, ...], ...] = ()
    advice: tuple[str, ...] = ()
    _segmented: bool = False
    _task: str = SINGLE
    _frames: Mapping[str, Callable[..., "pd.DataFrame"]]

    @property
    def alert(self) -> bool:
        """Whether somebody should look.

        That is so if there is drift or a broken budget, or under half the usual share is accepted.
        """
        broken = self.budget == BROKEN or bool(self.broken_segments)
        return self.drift or broken or (self.now is not None and self.now.stalled)

    @property
    def _division(self) -> str:
        """Who has handled which share of the inputs."""
        local = max(1 - self.review_share - self.settled_share, 0)
        return (
            f"It was asked about {self.asked_share:.1%} of inputs. The local model handled "
            f"{local:.1%}, the second model {self.settled_share:.1%}, and people "
            f"{self.review_share:.1%}."
        )

    def to_frame(self, by: str = "day") -> "pd.DataFrame":
        """The figures `by` `"day"` (in local time), predicted `"class"` or `"segment"`.

        The columns are `inputs`, `drift`, `review_share`, `unfamiliar_share`, `labels` and
        `unanswered`, and `error_rate` and `accepted_error_rate`, each also with `_low`, `_high` and
        `_labelled`. Days and segments also have `budget`, and the worst segment comes first. Days
        have `new_detector` if one came into use, the items that were `queued` and are still `open`,
        and the accepted answers' error rate up to that day as `account`, `account_low` and
        `account_high`. A batch has one day, today.
        """
        checks.choice(by, "by", list(self._frames))
        return self._frames[by]()

    def to_dict(self) -> dict[str, Any]:
        """The attributes as plain values, as `layerknn status --json` prints them."""

        def plain(value: Any) -> Any:
            if is_dataclass(value):
                derived = _DERIVED.get(type(value), ())
                return plain(vars(value) | {name: getattr(value, name) for name in derived})
            if isinstance(value, dict):
                return {name: plain(part) for name, part in value.items() if name[0] != "_"}
            if isinstance(value, tuple | list):
                return [plain(part) for part in value]
            if isinstance(value, float) and math.isnan(value):
                return None
            return value.isoformat(timespec="seconds") if isinstance(value, datetime) else value

        shown = {x: value for x, value in vars(self).items() if x != "previews" and x[0] != "_"}
        groups = self.unfamiliar.drop(columns=["ids", "records"], errors="ignore").to_dict(
            "records"
        )
        return plain({"alert": self.alert, **shown, "unfamiliar": groups})

    def __repr__(self) -> str:
        period = ""
        if self.since and self.until:
            period = f", from {self.since:%Y-%m-%d %H:%M} to {self.until:%Y-%m-%d %H:%M}"
        began = f", since about {self.drift_since:%Y-%m-%d %H:%M}" if self.drift_since else ""
        review = "" if math.isnan(self.review_share) else f"{self.review_share:.1%} of inputs"
        spot = f"{self.spot_checks - self.unanswered:,} answered, {self.unanswered:,} not"
        groups = [
            f"{group['size']:,} alike, mostly predicted as {group['prediction']}, such as "
            + ", ".join(_quoted(x) for x in (group["texts"] or group["examples"])[:3])
            for group in self.unfamiliar.head(3).to_dict("records")
        ]
        calm = "none found" if self.drift_tested else "not tested yet"
        rows = {
            "Segment": [self.segment or "(none)"] if self.segment is not None else [],
            "Now": [" ".join([str(self.now), *self.now.reasons])] if self.now else [],
            "Inputs": [f"{self.inputs:,}{period}"],
            "Drift": [f"yes{began}", *self.drift_signs] if self.drift else [calm],
            "Budget": [f"{x} {x.promise}" for x in self.budgets] or ["none is set"],
            "Broken in": [some(self.broken_segments, 10)] if self.broken_segments else [],
            "Errors": [str(self.error_rate)] if self.inputs else [],
            "Among accepted": [str(self.accepted_error_rate)] if review else [],
            "Needed review": [review] if review else [],
            "Second model": [self._division] if self.asked_share else [],
            "Spot checks": [spot] if self.spot_checks else [],
            "Queue": [counted(self.open_items, "open item")] if self.open_items else [],
            "Reviewers": [self.agreement.summary]
            if self.agreement and self.agreement.summary
            else [],
            "Unfamiliar": groups,
            "Earlier": list(self.past),
        }
        lines = [
            textwrap.fill(
                text, 100, initial_indent=f"{'' if i else name:16}", subsequent_indent=_PAD
            )
            for name, texts in rows.items()
            for i, text in enumerate(texts)
        ]
        step, notes = self.next_step, (textwrap.fill(x, 100) for x in self.advice[1:])
        # A command stays on one line, so that it can be pasted.
        todo = textwrap.fill(step.text, 100) + (f"\n  {step.command}" if step.command else "")
        return "\n\n".join(
            [textwrap.fill(f"{self.headline}.", 100), "\n".join(lines), todo, *notes]
        )


_DERIVED: dict[type, tuple[str, ...]] = {
    Estimate: ("labelled",),
    BudgetStatus: ("promise",),
    Agreement: ("flagged", "over_budget"),
}
_PAD = " " * 16


def _quoted(example: object) -> str:
    if not isinstance(example, str):
        return str(example)
    text = " ".join(example.split())
    return f'"{text if len(text) <= 60 else text[:59] + "…"}"'

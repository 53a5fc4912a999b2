"""What `Run.status` returns."""

import math
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from layerknn.core import checks
from layerknn.core.wording import counted

if TYPE_CHECKING:
    import pandas as pd

KEPT, BROKEN, UNPROVEN = "kept", "broken", "unknown"
LEVEL = 0.95


@dataclass(frozen=True)
class Estimate:
    """A rate between 0 and 1, with a 95% interval.

    Attributes:
        value: The best guess. It is NaN if there are no inputs to have a rate.
        low, high: The interval. Without labels it holds only while nothing has changed, so after
            drift it is 0 to 1.
        labels: How many random labels back it: answered spot checks, or a batch's own labels.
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
        errors, labels: The errors among the random labels that the verdict rests on.
        unanswered: The spot checks without an answer that count against it.
        since: When those labels begin, if earlier ones were set aside because of a change.
    """

    kind: str
    classes: tuple[str | int, ...]
    limit: float
    verdict: str
    errors: int
    labels: int
    unanswered: int
    since: datetime | None = None

    def __str__(self) -> str:
        names = " or ".join(map(str, self.classes))
        what = {
            "max_risk": "errors among accepted answers",
            "class_risk": f"errors among answers accepted as {names}",
            "class_miss": f"of {names} accepted as something else",
        }[self.kind]
        since = f" since {self.since:%Y-%m-%d %H:%M}" if self.since else ""
        found = f"{counted(self.labels, 'label')}{since}, with {counted(self.errors, 'error')}"
        found = found if self.labels else f"no labels{since}"
        found += f"; {self.unanswered:,} unanswered" if self.unanswered else ""
        return f"{self.verdict} ({found}). The limit is {self.limit * 100:g}% {what}."


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Status:
    """How a model is doing on one batch, or on the inputs in its journal.

    Attributes:
        source: `"batch"` or `"journal"`.
        inputs: How many inputs the figures cover.
        since, until: When the first and the last of them were recorded, in local time. None
            for a batch.
        drift: Whether the inputs differ from the calibration data.
        false_alarm_rate: The chance that one detector ever shows `drift` although nothing has
            changed, and likewise that a budget that holds is ever called broken.
        drift_since: About when the drift began. None for a batch, or without drift.
        drift_layers: The layers in which it shows, the clearest first.
        drift_classes: The predicted classes in which it shows, or else the classes among the
            inputs' neighbours, by name if they have names.
        drift_signs: What has changed, in sentences.
        budget: `"kept"`, `"broken"` or `"unknown"`. Only labels prove the first two.
        budgets: The verdict on each budget that the detector has.
        error_rate: How often the model's own prediction is wrong.
        accepted_error_rate: How often an accepted answer is wrong.
        review_share: The share of inputs that were not accepted, and so need a person. Spot checks
            come on top. Without a budget, it is the share that is more likely wrong than right.
        spot_checks, unanswered: How many spot checks were drawn, and how many have no answer.
        unfamiliar: One row for each group of similar unfamiliar inputs, the largest first: `size`,
            the size `expected` of usual inputs, the commonest `prediction`, the ids of some typical
            `examples`, their `texts` if they are texts, and the `ids` of all members. For the
            journal, `records` has their record numbers.
        previews: For each row of `unfamiliar`, the previews of its examples, where there are any.
        advice: What to do next, in sentences, the most urgent first.
    """

    source: str
    inputs: int
    since: datetime | None = None
    until: datetime | None = None
    drift: bool
    false_alarm_rate: float
    drift_since: datetime | None = None
    drift_layers: tuple[str, ...] = ()
    drift_classes: tuple[str | int, ...] = ()
    drift_signs: tuple[str, ...] = ()
    budget: str
    budgets: tuple[BudgetStatus, ...] = ()
    error_rate: Estimate
    accepted_error_rate: Estimate
    review_share: float
    spot_checks: int = 0
    unanswered: int = 0
    unfamiliar: "pd.DataFrame"
    previews: tuple[tuple[Any, ...], ...] = ()
    advice: tuple[str, ...] = ()
    _frames: Mapping[str, Callable[[], "pd.DataFrame"]]

    @property
    def alert(self) -> bool:
        """Whether somebody should look: the inputs have drifted, or the budget is broken."""
        return self.drift or self.budget == BROKEN

    def to_frame(self, by: str = "day") -> "pd.DataFrame":
        """The figures by `"day"` (in local time) or by predicted `"class"`.

        The columns are `inputs`, `drift`, `review_share`, `unfamiliar_share`, `labels` and
        `unanswered`, and `error_rate` and `accepted_error_rate`, each also with `_low`, `_high` and
        `_labelled`. Days also have `budget`, and `new_detector` if one came into use. They reach
        back over the whole journal, or to `since`. A batch has one row, for today.
        """
        checks.choice(by, "by", list(self._frames))
        return self._frames[by]()

    def to_dict(self) -> dict[str, Any]:
        """The attributes as plain values, as `layerknn status --json` prints them."""

        def plain(value: Any) -> Any:
            if isinstance(value, Estimate):
                return plain({**asdict(value), "labelled": value.labelled})
            if isinstance(value, BudgetStatus):
                return plain(asdict(value))
            if isinstance(value, dict):
                return {name: plain(part) for name, part in value.items()}
            if isinstance(value, tuple | list):
                return [plain(part) for part in value]
            if isinstance(value, float) and math.isnan(value):
                return None
            return value.isoformat(timespec="seconds") if isinstance(value, datetime) else value

        shown = {x: value for x, value in vars(self).items() if x not in ("previews", "_frames")}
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
        rows = {
            "Inputs": [f"{self.inputs:,}{period}"],
            "Drift": [f"yes{began}", *self.drift_signs] if self.drift else ["none found"],
            "Budget": [str(budget) for budget in self.budgets] or [self.budget],
            "Errors": [str(self.error_rate)] if self.inputs else [],
            "Among accepted": [str(self.accepted_error_rate)] if review else [],
            "Needs review": [review] if review else [],
            "Spot checks": [spot] if self.spot_checks else [],
            "Unfamiliar": groups,
        }
        lines = [
            textwrap.fill(
                text, 100, initial_indent=f"{'' if i else name:16}", subsequent_indent=_PAD
            )
            for name, texts in rows.items()
            for i, text in enumerate(texts)
        ]
        return "\n\n".join(["\n".join(lines), *(textwrap.fill(x, 100) for x in self.advice)])


_PAD = " " * 16


def _quoted(example: object) -> str:
    if not isinstance(example, str):
        return str(example)
    text = " ".join(example.split())
    return f'"{text if len(text) <= 60 else text[:59] + "…"}"'

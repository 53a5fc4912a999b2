"""The guarantees that a user asks for, checked once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple, Self

from msgspec import Meta

from layerknn.core import checks
from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.errors import ArgumentError, Either, Option, some
from layerknn.core.wording import flag

ANSWERS = ("model", "corrected")
MAX_CLASS_BUDGETS = 1_000
# In a proof, the label of a sample that was drawn but that nobody labelled.
UNANSWERED = -1

Names = Sequence[str] | None
# How a user names classes: by index or name, alone or as a tuple whose members share the budget.
ClassBudgets = Mapping[Any, float]


class ClassBudget(NamedTuple):
    """One limit for some classes taken together."""

    classes: Annotated[tuple[int, ...], Meta(min_length=1)]
    limit: float


@dataclass(frozen=True)
class Guarantees:
    """The arguments of `Detector.calibrate`, with classes as indices."""

    max_risk: float | None = None
    confidence_level: float = 0.9
    answer: str = "model"
    class_risk: tuple[ClassBudget, ...] = ()
    class_miss: tuple[ClassBudget, ...] = ()
    coverage: float | None = None
    coverage_by_class: bool = False

    def __bool__(self) -> bool:
        return self.budgeted or self.coverage is not None

    @property
    def budgeted(self) -> bool:
        """Whether there is any budget, and so a verdict on each input."""
        return self.max_risk is not None or bool(self.class_risk or self.class_miss)

    @property
    def alpha(self) -> float:
        """The chance of a false proof that each guarantee may take, so that all hold together."""
        count = len(self.class_risk) + len(self.class_miss) + (self.max_risk is not None)
        return (1 - self.confidence_level) / max(count + self.coverage_by_class, 1)

    def amended(self, classes: Classes, **given: Any) -> Self:
        """Puts a user's arguments in place of the fields. One that is None changes nothing."""
        changes = {name: value for name, value in given.items() if value is not None}
        for name in changes.keys() & {"max_risk", "confidence_level", "coverage"}:
            changes[name] = checks.proportion(changes[name], name)
        for name in changes.keys() & {"class_risk", "class_miss"}:
            changes[name] = _class_budgets(changes[name], name, classes)
        new = replace(self, **changes)
        checks.choice(new.answer, "answer", ANSWERS)
        if new.coverage_by_class not in (True, False):
            raise ArgumentError(
                f"coverage_by_class must be True or False, not {new.coverage_by_class!r}. The "
                "share goes in coverage."
            )
        if new.coverage_by_class and new.coverage is None:
            raise ArgumentError(
                Either("coverage_by_class", "--coverage-by-class"),
                " needs the share to cover, such as ",
                Option("coverage", 0.95),
                ".",
            )
        return replace(new, coverage_by_class=bool(new.coverage_by_class))

    def require_any(self) -> None:
        if not self:
            raise ArgumentError(
                "There is nothing to calibrate. Give ",
                Option("max_risk"),
                ", ",
                Option("coverage"),
                " or both, such as ",
                Option("max_risk", 0.02),
                ".",
            )

    def arguments(self) -> dict[str, Any]:
        """The fields that differ from the defaults, as a user would give them."""
        usual = vars(type(self)())
        found = {name: value for name, value in vars(self).items() if value != usual[name]}
        for name in found.keys() & {"class_risk", "class_miss"}:
            found[name] = {x if len(x) > 1 else x[0]: limit for x, limit in found[name]}
        return found


def _class_budgets(given: Any, name: str, classes: Classes) -> tuple[ClassBudget, ...]:
    argument = Either(name, flag(name))
    if not isinstance(given, Mapping):
        raise ArgumentError(f"{name} must map classes to limits, like {{0: 0.05}}, not {given!r}.")
    if len(given) > MAX_CLASS_BUDGETS:
        raise ArgumentError(
            argument, f" has {len(given):,} budgets, and the limit is {MAX_CLASS_BUDGETS:,}."
        )
    limits: dict[tuple[int, ...], float] = {}
    for key, limit in given.items():
        members = key if isinstance(key, tuple | frozenset) and key else [key]
        group = tuple(sorted({_index(member, argument, classes) for member in members}))
        if group in limits:
            raise ArgumentError(argument, f" names {classes.phrase(group)} twice. Give one limit.")
        limits[group] = checks.proportion(limit, f"{name} of {classes.phrase(group)}")
    return tuple(ClassBudget(*entry) for entry in sorted(limits.items()))


def _index(key: Any, argument: Either, classes: Classes) -> int:
    if (index := classes.parse(key)) is None:
        raise ArgumentError(argument, f": {classes.problem(key)}")
    if index == UNKNOWN:
        raise ArgumentError(argument, f" names {some([key])}, which stands for no class.")
    return index

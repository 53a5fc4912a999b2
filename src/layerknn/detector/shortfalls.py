"""Says which guarantees the calibration data could not prove, and what they would take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from layerknn.core.errors import Either, Option
from layerknn.detector.guarantees import ClassBudget, Guarantees, Names, named

_MOST_MESSAGES = 5


@dataclass(frozen=True)
class Shortfall:
    """A budget that is kept only by accepting nothing that it covers.

    Attributes:
        name: `"max_risk"`, `"class_risk"` or `"class_miss"`.
        samples: The size of the calibration data.
        have: How many of those bear on the budget: answers for a risk, true members for a miss.
        more: About how many more of that kind it needs, or None if errors are too common for any.
        errors: The errors among `have`.
        needed: How many it takes without an error.
        feasible: The lowest round limit that this data does prove.
    """

    name: str
    group: ClassBudget
    samples: int
    have: int
    more: int | None
    errors: int = 0
    needed: int = 0
    feasible: float | None = None

    @property
    def missing(self) -> int:
        """About how many more samples of all classes would hold `more` of the right kind."""
        if self.more is None:
            return self.samples
        return math.ceil(self.more * self.samples / max(self.have, 1))

    def message(self, asked: Guarantees, names: Names) -> list[object]:
        if self.name == "max_risk":
            return self._overall(asked)
        group = named(self.group.classes, names)
        flag = Either(self.name, f"--{self.name.replace('_', '-')}")
        start = ["The ", flag, f" of {self.group.limit:g} for {group} is not proven, so "]
        in_all = f", or about {self.missing:,} more samples in all" if self.have else ""
        if self.name == "class_miss":
            held = (
                "only answers of that class are" if len(self.group.classes) == 1 else "nothing is"
            )
            return [
                *start,
                f"{held} accepted. The calibration data has {self.have:,} samples of it, and "
                f"needs {self.more:,} more{in_all}.",
            ]
        remedy = "Errors are too common for more data to help: allow a higher limit."
        if self.more is not None:
            remedy = f"It needs about {self.more:,} more such answers{in_all}."
        return [
            *start,
            f"none of those answers is accepted. That takes {self.needed:,} answers without an "
            f"error, or more with errors; the calibration data has {self.have:,} with "
            f"{self.errors:,} errors. {remedy}",
        ]

    def _overall(self, asked: Guarantees) -> list[object]:
        amount = "more data" if self.more is None else f"about {self.missing:,} more samples"
        other: list[object] = []
        if self.feasible:
            other = [", or allow ", Option("max_risk", self.feasible), ", which these support"]
        return [
            "No threshold is proven to keep ",
            Option("max_risk", self.group.limit),
            " at ",
            Option("confidence_level", asked.confidence_level),
            f", so nothing is accepted. That takes {self.needed} accepted samples without an "
            f"error, or more with errors; there are {self.samples} calibration samples, of which "
            f"{self.have} could be accepted, with {self.errors} errors. Calibrate on {amount}",
            *other,
            ".",
        ]


def messages(
    shortfalls: Sequence[Shortfall], asked: Guarantees, names: Names
) -> list[list[object]]:
    """The parts of a warning for each, or for the gravest few of many."""
    ordered = sorted(shortfalls, key=lambda x: (x.name != "max_risk", x.name, -x.missing))
    said = [x.message(asked, names) for x in ordered[:_MOST_MESSAGES]]
    if rest := ordered[_MOST_MESSAGES:]:
        said.append(
            [
                f"{len(rest):,} more class budgets are not proven, and need up to about "
                f"{max(x.missing for x in rest):,} more samples in all. Classes that share one "
                "budget need fewer."
            ]
        )
    return said

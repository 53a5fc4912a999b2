"""Split conformal prediction: sets that hold the true class with a chosen probability."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import numpy as np

from layerknn.core import checks
from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import Option
from layerknn.detector import file
from layerknn.detector.binomial import kept_below
from layerknn.detector.forecast import samples_needed
from layerknn.detector.guarantees import UNANSWERED, Guarantees, Names, named

_MOST_NAMED = 5


@dataclass(frozen=True)
class Coverage:
    """A set holds every class whose score is at most its threshold.

    Attributes:
        threshold: One for all classes, or one for each.
        missing: About how many more calibration samples it takes for no class to be in every set.
        absent: Classes that are in every set, since the calibration data was drawn without them.
    """

    coverage: float
    threshold: float | tuple[float, ...]
    missing: int = 0
    absent: tuple[int, ...] = ()

    @property
    def by_class(self) -> bool:
        return isinstance(self.threshold, tuple)

    @classmethod
    def overall(
        cls, scores: np.ndarray, truth: np.ndarray, coverage: float
    ) -> tuple[Self, list[object]]:
        """Takes the ⌈(n + 1) · coverage⌉-th smallest of the true classes' n scores.

        No set holds an input of no known class, so that counts as uncovered. An unanswered one has
        the worst score. The second result is a warning, unless it is empty.
        """
        # In floating point 100 × 0.55 is above 55, and its ceiling would be one rank too high.
        exact, unanswered = Fraction(str(coverage)), truth == UNANSWERED
        known = np.sort(np.where(unanswered, 1, scores)[truth != UNKNOWN])
        rank, said = math.ceil((len(scores) + 1) * exact), []
        if len(known) < rank <= len(scores):
            said = [
                f"{len(scores) - len(known):,} of the {len(scores):,} calibration samples are of "
                "no known class, which no set can hold. So ",
                Option("coverage", coverage),
                " holds only among inputs of the known classes. ",
            ]
            rank = math.ceil((len(known) + 1) * exact)
        if rank <= len(known) - unanswered.sum():
            return cls(coverage, float(known[rank - 1])), said
        if rank <= len(known):
            more = math.ceil(unanswered.sum() / (1 - exact)) + math.ceil(exact / (1 - exact))
            return cls(coverage, 1.0, max(more - len(known), 1)), [
                *said,
                f"{unanswered.sum():,} of the {len(scores):,} calibration samples have no label, "
                f"which is too many for a coverage of {coverage:g}. Every prediction set holds all "
                "classes until they are answered.",
            ]
        needed = math.ceil(exact / (1 - exact))
        return cls(coverage, 1.0, max(needed - len(known), 1)), [
            *said,
            f"A coverage of {coverage:g} needs at least {needed} calibration samples and there are "
            f"{len(known)}, so every prediction set holds all classes. Calibrate on more data or "
            "lower the coverage.",
        ]

    @classmethod
    def of_each_class(
        cls, scores: np.ndarray, truth: np.ndarray, asked: Guarantees, classes: int, names: Names
    ) -> tuple[Self, list[object]]:
        """Thresholds that cover all classes at once, except with the probability `asked.level`."""
        assert asked.coverage is not None
        # Given their numbers, the classes' samples are independent.
        limit, level = 1 - asked.coverage, -math.expm1(math.log1p(-asked.level) / classes)
        counts = np.bincount(truth[truth >= 0], minlength=classes)
        lacking = samples_needed(limit, level) - counts
        thresholds, possible = np.ones(classes), np.full((truth == UNANSWERED).sum(), -1.0)
        for index in np.flatnonzero(lacking <= 0):
            found = kept_below(-scores[truth == index], possible, limit, level)
            thresholds[index] = 1 if found is None else abs(found)
        short = np.flatnonzero(lacking > 0)
        missing = (lacking[short] * len(truth) / counts[short].clip(1)).max(initial=0)
        rule = cls(asked.coverage, tuple(thresholds.tolist()), math.ceil(missing))
        if not len(short):
            return rule, []
        short = short[np.argsort(counts[short], kind="stable")]
        needs = [f"{named([x], names)} needs {lacking[x]} more" for x in short.tolist()]
        if (rest := len(needs) - _MOST_NAMED) > 0:
            needs[_MOST_NAMED:] = [f"and {rest:,} others need no more than those"]
        return rule, [
            f"A coverage of {asked.coverage:g} for each class takes {samples_needed(limit, level)} "
            f"calibration samples of each. A class with too few is in every set: "
            f"{', '.join(needs)}."
        ]

    @classmethod
    def from_json(cls, content: dict[str, Any], asked: Guarantees, classes: int) -> Self:
        file.require(asked.coverage, "its sets have no coverage")
        shape = (classes,) if asked.coverage_by_class else ()
        values = file.numbers(content["threshold"], *shape, least=0, most=1).tolist()
        missing = int(file.numbers(content.get("missing", 0), least=0, most=1e18))
        absent = tuple(
            checks.whole_number(x, "a class", 0, classes - 1) for x in content.get("absent", ())
        )
        return cls(asked.coverage or 0, tuple(values) if shape else values, missing, absent)

    def sets(self, scores: np.ndarray) -> np.ndarray:
        """Which classes are in each input's set, from every class's score, (n, classes)."""
        sets = scores <= self.threshold
        sets[:, list(self.absent)] = True
        return sets

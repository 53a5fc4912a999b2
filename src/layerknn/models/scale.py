"""How a multi-label model's scores become logits, and where its thresholds lie."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerknn.core import checks, spans
from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.errors import ArgumentError, Option
from layerknn.core.outputs import LARGEST_LOGIT, cuts_of, logit

# The probability that stands for one of exactly 0. A certain one would leave no room for evidence.
_LEAST = 1e-4
# By so much is a logit put beyond its threshold where the model decides against its score.
_LEAD = 1e-4


@dataclass(frozen=True)
class ScoreScale:
    """It is settled at the build, since a few logits can look like probabilities.

    Attributes:
        probabilities: Whether the scores are those, and no logits.
        imposed: Whether the thresholds are the user's, which overrule the model's own decisions.
    """

    probabilities: bool = False
    thresholds: tuple[float, ...] | None = None
    imposed: bool = False

    def logits(self, values: np.ndarray, stated: np.ndarray | None = None) -> np.ndarray:
        """float32 logits whose thresholds give the `stated` labels. NaN for an impossible score."""
        if self.probabilities:
            if stated is None or self.imposed:
                own = np.array(self.thresholds or 0.5, np.float32)
                rounded = values.astype(np.float32)
                stated = rounded >= own if self.thresholds else rounded > own
            values = np.where(abs(values - 0.5) <= 0.5 + 1e-6, values.astype(float), np.nan)
            values = logit(np.select([values <= 0, values >= 1], [_LEAST, 1 - _LEAST], values))
        elif self.imposed:
            stated = None
        found = values.clip(-LARGEST_LOGIT, LARGEST_LOGIT).astype(np.float32)
        if stated is None:
            return found
        cuts = cuts_of(self.thresholds)
        return np.where(stated, np.maximum(found, cuts + _LEAD), np.minimum(found, cuts - _LEAD))


def checked_thresholds(given: Any, classes: Classes) -> tuple[float, ...] | None:
    """A threshold for each label from one for all, a list, or a dictionary of some by name."""
    if given is None:
        return None
    if isinstance(given, Mapping) or hasattr(given, "to_dict"):
        listed = [0.5] * classes.count
        for name, value in given.items():
            if (index := classes.parse(name)) is None or index == UNKNOWN:
                raise ArgumentError("In ", Option("thresholds"), f", {classes.problem(name)}")
            listed[index] = value
    else:
        listed = spans.listed(given if spans.is_list(given) else [given])
        listed *= classes.count if len(listed) == 1 else 1
    if len(listed) != classes.count:
        raise ArgumentError(
            f"The model has {classes.count} labels, but ",
            Option("thresholds"),
            f" has {len(listed)} numbers. Give one for all, or one for each in the model's order.",
        )
    return tuple(checks.proportion(value, "A threshold") for value in listed)

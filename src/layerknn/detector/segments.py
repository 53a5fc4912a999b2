"""Proves the budgets for each segment that is large enough, and for all others as one group.

Each group is proved on its own samples, with an equal part of 1 − `confidence_level`, so all hold
together. The error rate of all inputs is a weighted mean of the groups', so it is within the budget
too. The groups follow from their counts and the forecast alone. Given those counts, a group's
samples are still independent draws from it, which is all that its proof needs.

A proof starts at the threshold that a forecast finds safest. That of all inputs may be one under
which a segment has no input at all, so a few of each group's samples make its own forecast instead.
Their labels are not used, and they take no part in the proof.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from layerknn.core.errors import some, warn
from layerknn.detector import calibration
from layerknn.detector.calibration import CalibrationData
from layerknn.detector.forecast import Forecast
from layerknn.detector.guarantees import Budget, Guarantees
from layerknn.detector.proof import Proof

# The key of the budget that small segments, new ones and inputs without a segment share.
REST = ""
# One in so many of a group's samples go to its forecast, up to a number that is plenty.
_FORECASTING, _MOST_FORECASTING = 8, 1_000


@dataclass(frozen=True, eq=False)
class Grouping:
    """Calibration samples in the groups that are each held to the budgets.

    Attributes:
        rows: Those of each large segment, the largest first, and any others under `REST`.
        small: The segments among those others.
        needed: How many samples a further segment would take.
    """

    rows: dict[str, np.ndarray]
    small: tuple[str, ...]
    needed: int

    @classmethod
    def of(cls, segments: np.ndarray, asked: Guarantees, forecast: Forecast, classes: int) -> Self:
        """A segment is large if its count makes a proof likely, beside all the larger ones."""
        members = rows_by_segment(segments)
        names = sorted(members.keys() - {REST}, key=lambda x: (-len(members[x]), x))

        def needed(large: int) -> int:
            each = _for_one_of(asked, min(large + 1, len(members)))
            proving = calibration.needed(each, forecast, classes, 0.5 / len(segments))
            return proving + min(proving // (_FORECASTING - 1), _MOST_FORECASTING)

        def is_small(place: int) -> bool:
            return len(members[names[place]]) < needed(place + 1)

        count = bisect_left(range(len(names)), True, key=is_small)
        rows = {name: members[name] for name in names[:count]}
        if others := [x for name, x in members.items() if name not in rows]:
            rows[REST] = np.concatenate(others)
        return cls(rows, tuple(names[count:]), needed(count + 1))

    def budgets(self, data: CalibrationData, forecast: Forecast) -> dict[str, Budget]:
        """Each group's rule, or none if no segment is large. Warns of what is not proven."""
        if self.rows.keys() == {REST}:
            warn(
                "No segment is large enough for a budget of its own, so they all share one. That "
                f"takes about {self.needed:,} calibration samples of a segment."
            )
            return {}
        each, budgets = _for_one_of(data.asked, len(self.rows)), {}
        random = np.random.default_rng(0)
        for name, members in self.rows.items():
            count = min(len(members) // _FORECASTING, _MOST_FORECASTING)
            first, rows = np.split(random.permutation(members), [count])
            own = Forecast.of(data.scores[first]) if count else forecast
            proof = Proof(each, own, data.scores[rows], data.truth[rows], data.classes, data.task)
            budgets[name] = replace(proof.budget, asked=data.asked)
        if short := [name for name, budget in budgets.items() if budget.missing]:
            warn(
                f"Not every budget is proven for {phrase(short)}, so the answers that it covers "
                "are not accepted there. The model may err too often in a segment. Otherwise, "
                f"calibrate on up to about {max(budgets[x].missing for x in short):,} more "
                "samples of each."
            )
        return budgets

    def overall(self, pooled: Budget, budgets: dict[str, Budget]) -> Budget:
        """The rule of all data together, with the figures of the `budgets` that replace it."""
        counts = np.array([len(self.rows[name]) for name in budgets])
        shares = np.array([x.review_share for x in budgets.values()], float)
        missing = np.array([x.missing for x in budgets.values()]) * counts.sum() / counts
        share = float(np.average(shares, weights=counts).clip(0, 1))
        # Softmax has not been held to each segment, so its share is no rival to this one.
        return replace(
            pooled, missing=round(missing.max()), review_share=share, softmax_review_share=None
        )


def rows_by_segment(segments: np.ndarray) -> dict[str, np.ndarray]:
    """The positions of each segment's inputs."""
    rows: dict[str, list[int]] = {}
    for row, name in enumerate(segments):
        rows.setdefault(name, []).append(row)
    return {name: np.array(found) for name, found in rows.items()}


def phrase(names: Sequence[str], most: int = 5) -> str:
    """Some groups for a message, such as: the segment "acme", and the small or new segments."""
    own = [name for name in names if name != REST]
    words = [f"the segment{'s' * (len(own) > 1)} {some(own, most)}"] if own else []
    return ", and ".join(words + ["the small or new segments"] * (REST in names))


def _for_one_of(asked: Guarantees, groups: int) -> Guarantees:
    return replace(asked, confidence_level=1 - (1 - asked.confidence_level) / groups)

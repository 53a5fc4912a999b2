"""Which spot checks calibrate the next detector, and which it may be fitted on.

The choice never looks at an answer, only at whether there is one. Leaving out the unanswered would
leave out the hard inputs, so those that reviewers passed over calibrate too, as errors.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from layerknn.journal.journal import Journal, Records
from layerknn.learning.cursor import LearnCursor

MOST_CALIBRATING = 3_000
MOST_FITTED = 2_000


@dataclass(frozen=True)
class Window:
    """Two disjoint sets of spot checks.

    Attributes:
        calibrating: The latest since the last drift.
        usual: Answered ones since that drift that do not calibrate.
        earlier: Answered ones from before it, or of an earlier model.
        waiting: How many more would calibrate once they have had their turn in the queue.
    """

    calibrating: Records
    usual: Records
    earlier: Records
    waiting: int

    @classmethod
    def of(cls, journal: Journal, progress: LearnCursor, share_out: bool, needed: int = 0) -> Self:
        """`share_out` sets a quarter aside to learn from, for want of others like today's."""
        spots = journal.spot_checks()
        numbers = spots["number"]
        own = [judged.number for judged in journal.detectors() if judged.model == journal.model]
        recent = np.isin(spots["detector"], own) & (numbers >= progress.since)
        with journal.database.reading() as connection:
            lost = connection.execute(
                "SELECT number FROM items WHERE spot_check AND NOT EXISTS (SELECT 1 FROM "
                "observations WHERE observations.number = items.number AND model = ?)",
                [journal.model],
            ).fetchall()
        # Only answered ones lose their vectors, so the rest of such a call is no fair sample.
        gaps = spots["call"][recent & np.isin(numbers, [row[0] for row in lost])]
        free = recent & (spots["call"] > gaps.max(initial=progress.start - 1))
        if share_out:
            # A hash, since every fourth record might be every fourth line of a file.
            free &= (numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(
                62
            ) != 0
        chosen = free & (spots.answered | spots.passed_over)
        waiting = int((free & ~chosen).sum())
        calls, most = spots["call"][chosen], max(MOST_CALIBRATING, needed)
        if len(calls) > most:
            # Whole calls only, since the inputs of one may be sorted.
            chosen &= spots["call"] >= np.sort(calls)[-most]
        rest = spots.answered & ~chosen
        usual, earlier = (spots[rest & x][-MOST_FITTED:] for x in (recent, ~recent))
        return cls(spots[chosen], usual, earlier, waiting)

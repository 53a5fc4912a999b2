"""Makes the detector for rows that have changed, from what the run and the journal have kept."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from layerknn.core.errors import muted
from layerknn.core.observation import Observation
from layerknn.detector import leaks, splitting
from layerknn.detector.calibration import Sample
from layerknn.detector.detector import Detector
from layerknn.detector.guarantees import Guarantees
from layerknn.journal.journal import Journal
from layerknn.learning import cursor, heldout
from layerknn.learning.cursor import LearnCursor
from layerknn.learning.examples import Examples, together
from layerknn.learning.heldout import HeldOut
from layerknn.learning.window import Window
from layerknn.repository import Repository
from layerknn.search.options import SearchOptions

MOST_LEARNT = 4_000
# Without held-out data, fewer reviews than this would make a worse detector than the present one.
LEAST_TO_REFIT = 500
# So many random inputs since a drift can stand for the usual ones without the held-out data.
LEAST_USUAL = 100
LEAST_REFERENCE = 30


@dataclass(frozen=True)
class Refit:
    """Which labelled inputs will fit the next detector, and which calibrate it.

    Attributes:
        progress: The run's, once that detector is in place.
        lacking: How many more answered spot checks would make a proof by them alone likely.
        stand_ins: How many held-out samples calibrate in their place. After a drift none can.
    """

    old: Detector
    journal: Journal
    progress: LearnCursor
    window: Window
    kept: HeldOut
    lacking: int
    stand_ins: int

    @classmethod
    def planned(
        cls,
        folder: Repository,
        journal: Journal,
        old: Detector,
        now: LearnCursor,
        changed_at: int | None,
    ) -> Self:
        """`changed_at` is the first record after a drift or a broken budget."""
        kept, needed = heldout.load(folder), _spot_checks_needed(old)
        if not cursor.made(folder, old):
            # The user's own fit or calibration may have answered a drift that no longer shows.
            since, outdated = journal.first_record(old._digest), kept.detector != old._digest
            now = replace(now, since=since, outdated=outdated)
        elif now.outdated and now.compared < LEAST_REFERENCE:
            changed_at = None  # That is still the last drift, and its spot checks have to add up.
        if changed_at is not None:
            now = replace(now, since=max(now.since, changed_at), outdated=True)
        window = Window.of(journal, now, now.outdated or not kept, needed)
        have, stand_ins = int(window.calibrating.answered.sum()), 0
        if have < needed and not now.outdated:
            stand_ins = max(len(kept) - splitting.fitting_size(len(kept)) - have, 0)
        start = int(window.calibrating["call"].min()) if len(window.calibrating) else now.start
        now = replace(now, start=start, compared=len(window.calibrating) + len(window.usual))
        return cls(old, journal, now, window, kept, max(needed - have, 0), stand_ins)

    @property
    def risky(self) -> bool:
        """Whether the proof may well fail for want of answers, whatever the given ones say."""
        skipped, limit = (
            self.window.calibrating.passed_over,
            self.old._policy.asked.max_risk or 0.05,
        )
        return self.lacking > 0 or skipped.sum() > limit * len(skipped)

    def carried_out(self, rows: Repository, search: SearchOptions) -> tuple[Detector, int]:
        """The detector for `rows`, and how many inputs it was fitted on, or 0 if it was not."""
        examples = Examples.like(self.old, rows, self.journal, self.progress, search)
        window, outdated = self.window, self.progress.outdated
        held_out = examples.held_out(self.kept[self.stand_ins :])
        recent = examples.spot_checks(window.usual)
        usual = recent + held_out
        spots = np.append(window.usual["number"], window.earlier["number"])
        others = examples.learnt(MOST_LEARNT, spots) + examples.spot_checks(window.earlier)
        if outdated and sum(map(len, recent)) >= LEAST_USUAL:
            usual, others = recent, others + held_out
        detector, seen, count = self.old, together(usual + others), sum(map(len, usual))
        fitted = 0
        if seen and (held_out or (len(seen) >= LEAST_TO_REFIT and count >= LEAST_USUAL)):
            fitted = len(seen)
            detector = Detector._fit(seen, detector.method, np.arange(fitted) < count, vetted=True)
        # A large reference finds small drift, and one day's spot checks hardly move it.
        return self._calibrated(detector, examples, recent if outdated else usual), fitted

    def _calibrated(
        self, detector: Detector, examples: Examples, alike: Sequence[Observation]
    ) -> Detector:
        """What calibrates, and the other random inputs `alike`, become the reference for drift."""
        asked, spots = self.old._policy.asked, self.window.calibrating
        approximate = bool(examples.search.get("approximate"))
        if detector._scorer.origin != (
            origin := replace(examples.rows._origin, approximate=approximate)
        ):
            # A reference of distances belongs to the rows that it was measured in.
            detector = detector._with(origin=origin, drift=None, curve=None)
        # Only spot checks have positive ids, which are their record numbers.
        stand_ins = [replace(x, ids=-x.ids) for x in examples.held_out(self.kept[: self.stand_ins])]
        parts = examples.spot_checks(spots) + stand_ins
        proving, random = together(parts), together([*parts, *alike])
        if random and len(random) >= LEAST_USUAL:
            detector = detector._with(ood=detector._scorer.ood.referred_to(random))
        if proving and asked:
            leaks.warn_if_training_data(proving.table)
            passed_over = np.isin(proving.ids, spots["number"][spots.passed_over])
            with muted():
                detector = detector._calibrated(proving, asked, passed_over, vetted=True)
            if detector._policy.budget and accepts_nothing(detector):
                # The estimate is for this detector, and the next will have learnt from more.
                missing = min(
                    detector._policy.budget.missing, max(len(proving), detector._needed(asked))
                )
                detector = detector._with(budget=replace(detector._policy.budget, missing=missing))
        else:
            detector = detector._waiting(asked)
        if not random or len(random) < LEAST_REFERENCE:
            return detector
        (sample,) = Sample.of(detector._rated(random), [Guarantees()])
        return detector._with(drift=sample.drift(random.table, detector._scorer.ood))


def accepts_nothing(detector: Detector) -> bool:
    return detector._policy.budget is not None and detector._policy.budget.threshold is None


def _spot_checks_needed(detector: Detector) -> int:
    """Twice what makes a proof likely, since failing costs a day's verdicts.

    It is never more than the samples that gave the present proof.
    """
    if not detector._policy.asked:
        return 0
    likely = 2 * detector._needed(detector._policy.asked)
    return (
        likely
        if accepts_nothing(detector)
        else min(likely, detector._policy.calibrated_samples or likely)
    )

"""Makes the detector for rows that have changed, from what the run and the journal have kept."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from layerknn.detect.calibration import Sample
from layerknn.detect.guarantees import Guarantees
from layerknn.detect.judge import Judge
from layerknn.loop.examples import Examples, together
from layerknn.loop.window import Window
from layerknn.observation import Observation

MOST_LEARNT = 4_000
# Without held-out data, fewer reviews than this would make a worse detector than the present one.
LEAST_TO_REFIT = 500
# So many random inputs since a drift can stand for the usual ones without the held-out data.
LEAST_USUAL = 100
LEAST_REFERENCE = 30


def refitted(
    old: Judge, examples: Examples, window: Window, kept: Mapping[str, np.ndarray]
) -> tuple[Judge, int]:
    """The new detector, and how many inputs it was fitted on. `kept` is the held-out sample."""
    held_out, recent = examples.held_out(kept), examples.spot_checks(window.usual)
    others = examples.learnt(MOST_LEARNT) + examples.spot_checks(window.earlier)
    usual = recent + held_out
    if examples.progress.drifted and sum(map(len, recent)) >= LEAST_USUAL:
        usual, others = recent, others + held_out
    seen, count = together(usual + others), sum(map(len, usual))
    # A large reference finds small drift, and one day's spot checks hardly move it.
    alike = recent if examples.progress.drifted else usual
    if seen is None or not (held_out or (len(seen) >= LEAST_TO_REFIT and count >= LEAST_USUAL)):
        return recalibrated(old, old.asked, examples, window, alike), 0
    judge = Judge.fit(seen, old.method, np.arange(len(seen)) < count, vetted=True)
    return recalibrated(judge, old.asked, examples, window, alike), len(seen)


def recalibrated(
    judge: Judge,
    asked: Guarantees,
    examples: Examples,
    window: Window,
    alike: Sequence[Observation] = (),
) -> Judge:
    """`judge` with these guarantees, as far as the spot checks prove them.

    Those spot checks and the other random inputs `alike` become the reference for drift.
    """
    origin = replace(examples.rows.origin, approximate=bool(examples.search.get("approximate")))
    if judge.origin != origin:
        # A reference of distances belongs to the rows that it was measured in.
        judge = replace(judge, origin=origin, drift=None, curve=None)
    parts = examples.spot_checks(window.calibrating)
    spots, random = together(parts), together([*parts, *alike])
    if random is not None and len(random) >= LEAST_USUAL:
        judge = replace(judge, ood=judge.ood.referred_to(random))
    if spots is None or not asked:
        judge = judge.waiting(asked)
    else:
        passed_over = window.calibrating["number"][window.calibrating.passed_over]
        judge = judge.calibrated(spots, asked, np.isin(spots.ids, passed_over))
        if judge.budget and accepts_nothing(judge):
            # The estimate is for this detector, and the next will have learnt from many reviews.
            missing = min(judge.budget.missing, max(len(spots), judge.needed(asked)))
            judge = replace(judge, budget=replace(judge.budget, missing=missing))
    if random is None or len(random) < LEAST_REFERENCE:
        return judge
    (sample,) = Sample.of(judge.rated(random), [Guarantees()])
    return replace(judge, drift=sample.drift(random.table, judge.ood))


def accepts_nothing(judge: Judge) -> bool:
    return judge.budget is not None and judge.budget.threshold is None

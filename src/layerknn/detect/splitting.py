"""Divides held-out data between fitting and calibration."""

from dataclasses import replace

import numpy as np

from layerknn.detect import absence
from layerknn.detect.guarantees import Guarantees
from layerknn.detect.judge import LEAST_SAMPLES, Judge
from layerknn.observation import Observation
from layerknn.table import class_names_of

# Three times the fewest samples that can prove a budget of 2%.
_WANTED = 350


def fitted(seen: Observation, method: str, asked: Guarantees) -> Judge:
    """Fitted on one part of `seen` and calibrated on the other, or on all if nothing is `asked`.

    The caller warns of data that is not held out.
    """
    if not asked:
        absence.warn_of(absence.absent(seen), len(seen), class_names_of(seen.table), sets=False)
        return replace(Judge.fit(seen, method, vetted=True), asked=asked)
    fitting, rest = split(len(seen))
    judge = Judge.fit(seen[fitting], method, vetted=True)
    # The p-values take no part in a verdict, so they may compare with all the data.
    judge = replace(judge, ood=judge.ood.referred_to(seen))
    return judge.calibrated(seen[rest], asked, vetted=True)


def split(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows to fit on and the rows to calibrate on, shuffled with a fixed seed.

    Each gets half, but of little data calibration gets up to three quarters. The budget plays no
    part, so that the one which a warning suggests holds when the same data is fitted again.
    """
    calibration = min(max(count // 2, _WANTED), count * 3 // 4, max(count - LEAST_SAMPLES, 0))
    rows = np.random.default_rng(0).permutation(count)
    return np.sort(rows[calibration:]), np.sort(rows[:calibration])

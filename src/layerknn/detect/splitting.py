"""Divides held-out data between fitting and calibration."""

import numpy as np

from layerknn.detect.judge import LEAST_SAMPLES

# Three times the fewest samples that can prove a budget of 2%.
_WANTED = 350


def split(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows to fit on and the rows to calibrate on, shuffled with a fixed seed.

    Each gets half, but of little data calibration gets up to three quarters. The budget plays no
    part, so that the one which a warning suggests holds when the same data is fitted again.
    """
    calibration = min(max(count // 2, _WANTED), count * 3 // 4, max(count - LEAST_SAMPLES, 0))
    rows = np.random.default_rng(0).permutation(count)
    return np.sort(rows[calibration:]), np.sort(rows[:calibration])

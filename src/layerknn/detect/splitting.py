"""Divides held-out data between fitting and calibration."""

import math

import numpy as np

from layerknn.detect.budget import samples_needed


def split(
    count: int, max_risk: float | None, confidence_level: float, coverage: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """The rows to fit on and the rows to calibrate on, shuffled with a fixed seed.

    Each gets half. Calibration gets up to three quarters where a guarantee would otherwise rest on
    under three times the fewest samples that can prove it.
    """
    needed = max(
        0 if max_risk is None else samples_needed(max_risk, confidence_level),
        0 if coverage is None else math.ceil(coverage / (1 - coverage)),
    )
    calibration = min(max(count // 2, 3 * needed), count * 3 // 4)
    rows = np.random.default_rng(0).permutation(count)
    return np.sort(rows[calibration:]), np.sort(rows[:calibration])

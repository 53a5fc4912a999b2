"""The binomial coefficient, and the exact interval of a share."""

import numpy as np
from scipy import special

TAIL = 0.025
"""What a 95% interval leaves on each side."""


def interval(hits: float, size: float) -> tuple[float, float]:
    """Clopper and Pearson's. The counts need not be whole."""
    low = special.betaincinv(hits, size - hits + 1, TAIL) if hits else 0
    high = special.betaincinv(hits + 1, size - hits, 1 - TAIL) if hits < size else 1
    return float(low), float(high)


def log_choose(n: int, k: np.ndarray | int) -> np.ndarray:
    """−∞ outside 0 to n, where the log of the gamma function has its poles."""
    return special.gammaln(n + 1) - special.gammaln(k + 1) - special.gammaln(n - k + 1)

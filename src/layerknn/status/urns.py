"""Log likelihood ratios of "these counts have changed" to "they are like the earlier ones".

If nothing changes, inputs fall on either side of the reference's quantiles as balls are drawn from
Pólya's urn, filled with the reference and the inputs so far. That holds for any distribution, and
allows for the reference being a sample. Ratios that are plainly small are left out, as −∞.
"""

import numpy as np
from scipy import special

# The shifts that are bet on, in standard deviations, and the share of the inputs that each moves.
SHIFTS = np.array([0.1, 0.2, 0.35, 0.6, 1.0, 1.7, 1.7, 1.7])[:, None]
MOVING = np.array([1, 1, 1, 1, 1, 1, 0.1, 0.3])[:, None]
# The bet on an event is that it has become about this many times as frequent.
RISE = 3
# Counts that are fewer standard errors out than this could add nothing to an alarm.
_NOTABLE = 2


def rises(hits: np.ndarray, held: np.ndarray, counts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """For events that occurred `hits` times in `held` inputs, then `counts` times in `sizes`."""
    usual = (hits + 1) / (held + 1)
    noise = np.sqrt(sizes * usual * (1 - usual) * (1 + sizes / held))
    rising = counts > sizes * usual + _NOTABLE * noise
    k, n, a, b = (
        np.broadcast_to(x, counts.shape)[rising] for x in (counts, sizes, hits + 1, held - hits)
    )
    rarity = np.maximum((a + b) / (RISE * a) - 1, 1)
    ratios = np.full(counts.shape, -np.inf)
    changed = special.betaln(1 + k, rarity + n - k) + np.log(rarity)
    ratios[rising] = changed - special.betaln(a + k, b + n - k) + special.betaln(a, b)
    return ratios


def shifts(hits: np.ndarray, held: np.ndarray, counts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """For whole signals moving down or up, (starts, signals, 2).

    `hits` and `counts` are (starts, signals, 2, tails). The bet is another urn with as many balls,
    in which each bin's share is tilted by its normal score.
    """
    urn, drawn = _bins(hits, held) + 0.5, _bins(counts, sizes)
    shares = urn / urn.sum(axis=2, keepdims=True)
    scores = special.ndtri(shares.cumsum(axis=2) - shares / 2)
    scores -= (shares * scores).sum(axis=2, keepdims=True)
    moved = (drawn * scores).sum(axis=2) / np.sqrt(sizes * (1 + sizes / held))
    start, signal = np.nonzero(np.abs(moved) > _NOTABLE)
    urn, drawn, scores = (x[start, signal, None] for x in (urn, drawn, scores))
    upwards = moved[start, signal] > 0
    tilted = urn * np.exp(np.where(upwards, 1, -1)[:, None, None] * SHIFTS * scores)
    tilted *= urn.sum(axis=2, keepdims=True) / tilted.sum(axis=2, keepdims=True)
    tilted = MOVING * tilted + (1 - MOVING) * urn
    logs = _log_rising(tilted, drawn) - _log_rising(urn, drawn)
    ratios = np.full((*moved.shape, 2), -np.inf)
    ratios[start, signal, upwards.astype(int)] = np.logaddexp.reduce(logs, 1) - np.log(len(SHIFTS))
    return ratios


def _bins(tails: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """The counts between the cuts, from the lowest up. The outermost cuts are not used."""
    totals = np.broadcast_to(totals[:, :, None], (*tails.shape[:2], 1))
    below = [0 * totals, tails[:, :, 0, -2:0:-1], totals - tails[:, :, 1, :-1], totals]
    return np.diff(np.concatenate(below, axis=2), axis=2)


def _log_rising(balls: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    return (special.gammaln(balls + drawn) - special.gammaln(balls)).sum(axis=2)

"""How well a score tells wrong predictions from right ones. Nothing depends on the row order."""

from collections.abc import Mapping

import numpy as np

from layerknn.core.progress import progress

METRICS = (
    "auroc",
    "aupr_plus",
    "aupr_minus",
    "aurc",
    "augrc",
    "fpr_at_95_tpr",
    "coverage_at_risk",
    "calibration_error",
    "log_loss",
)
BINS = 15
_LEAST_PROBABILITY = 1e-15


class Ranking:
    """Predictions in order of rising doubt, with equal scores kept together as one group.

    Args:
        doubt: Higher where an error is more likely, (n,).
        wrong: Which predictions are errors, (n,) bool.
        is_probability: Whether `doubt` claims to be the probability of an error.
    """

    def __init__(self, doubt: np.ndarray, wrong: np.ndarray, is_probability: bool = False) -> None:
        self._levels, group = np.unique(doubt, return_inverse=True)
        self._cells = group + len(self._levels) * wrong
        self._is_probability = is_probability
        self._harmonic = np.append(0, np.cumsum(1 / np.arange(1, len(doubt) + 1)))

    def metrics(self, max_risk: float, rows: np.ndarray | None = None) -> np.ndarray:
        """The `METRICS`, as fractions, of all predictions or of a resample `rows` of them.

        - `aupr_plus`, `aupr_minus`: average precision of the right, and of the wrong predictions.
        - `aurc`: the mean over i of the error rate among the i least doubtful predictions, averaged
          over every order of ties.
        - `augrc`: the area under accepted errors / n as a function of coverage.
        - `fpr_at_95_tpr`: the share of errors accepted once 95% of right predictions are.
        - `coverage_at_risk`: the largest share that a threshold accepts within `max_risk`.
        - `calibration_error`: the mean gap between error probability and error rate in 15 bins of
          equal mass, and `log_loss`: of right or wrong, in nats. NaN unless `is_probability`.
        """
        levels, right, wrong = self._groups(rows)
        size = right + wrong
        kept_right, kept_wrong = right.cumsum(), wrong.cumsum()
        kept = kept_right + kept_wrong
        n, rights, wrongs = kept[-1], kept_right[-1], kept_wrong[-1]
        if not rights or not wrongs:
            return np.full(len(METRICS), np.nan)
        before, wrong_before = kept - size, kept_wrong - wrong
        reciprocals = self._harmonic[kept] - self._harmonic[before]
        calibration_error = log_loss = np.nan
        if self._is_probability:
            claimed, observed = _binned(levels, right, wrong)
            calibration_error = np.abs(claimed - observed).mean()
            p = levels.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
            log_loss = -(wrong @ np.log(p) + right @ np.log1p(-p)) / n
        return np.array(
            [
                _auroc(right, wrong),
                right @ (kept_right / kept) / rights,
                wrong @ ((wrongs - wrong_before) / (n - before)) / wrongs,
                (wrongs + (wrong_before - before * wrong / size) @ reciprocals) / n,
                size @ (wrong_before + wrong / 2) / n**2,
                kept_wrong[np.searchsorted(20 * kept_right, 19 * rights)] / wrongs,
                kept.max(where=kept_wrong / kept <= max_risk, initial=0) / n,
                calibration_error,
                log_loss,
            ]
        )

    def auroc(self, rows: np.ndarray | None = None) -> float:
        """The probability that an error has more doubt than a right prediction. Ties count half."""
        return _auroc(*self._groups(rows)[1:])

    def risk_coverage(self) -> tuple[np.ndarray, np.ndarray]:
        """For each threshold, the share accepted and the error rate among those."""
        _, right, wrong = self._groups()
        kept = (right + wrong).cumsum()
        return kept / kept[-1], wrong.cumsum() / kept

    def reliability(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean error probability and the error rate in each of 15 bins of equal mass."""
        return _binned(*self._groups())

    def _groups(self, rows: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each group's score and its numbers of right and wrong predictions."""
        cells = self._cells if rows is None else self._cells[rows]
        right, wrong = np.bincount(cells, minlength=2 * len(self._levels)).reshape(2, -1)
        present = np.flatnonzero(right + wrong)
        return self._levels[present], right[present], wrong[present]


def _auroc(right: np.ndarray, wrong: np.ndarray) -> float:
    return float(wrong @ (right.cumsum() - right / 2) / (right.sum() * wrong.sum()))


def _binned(
    levels: np.ndarray, right: np.ndarray, wrong: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A group that lies across the edge of a bin is divided between the bins."""
    size = right + wrong
    kept = np.append(0, size.cumsum())
    edges = np.linspace(0, kept[-1], BINS + 1)
    claimed, observed = (
        np.diff(np.interp(edges, kept, np.append(0, errors.cumsum()))) / edges[1]
        for errors in (levels * size, wrong)
    )
    return claimed, observed


def bootstrap(
    rankings: Mapping[str, Ranking], count: int, max_risk: float, resamples: int
) -> dict[str, np.ndarray]:
    """Each ranking's metrics on the same seeded resamples of `count` rows: (resamples, metrics)."""
    random = np.random.default_rng(0)
    values = np.empty((len(rankings), resamples, len(METRICS)))
    with progress("Resampling", resamples, "resamples") as bar:
        for resample in range(resamples):
            rows = random.integers(count, size=count)
            values[:, resample] = [ranking.metrics(max_risk, rows) for ranking in rankings.values()]
            bar.update()
    return dict(zip(rankings, values, strict=True))


def interval(values: np.ndarray) -> np.ndarray:
    """The 95% percentile interval of each column, over the resamples that define it: (2, m)."""
    defined = ~np.isnan(values).all(axis=0)
    bounds = np.full((2, values.shape[1]), np.nan)
    bounds[:, defined] = np.nanquantile(values[:, defined], [0.025, 0.975], axis=0)
    return bounds

"""Finds the training rows with a wrong or a missing tag.

What the other rows say about each tag goes into one logistic regression, which is shared by the
tags and is too small to learn any single label. A row is suspect if a label that differs from its
own in one tag would be likelier.
"""

import numpy as np
from scipy.special import expit, logit, logsumexp

from layerknn.audit import cache
from layerknn.audit.duplicates import sample_of
from layerknn.core.progress import progress
from layerknn.detector import wholes
from layerknn.detector.multilabel import OF_LAYER, row_features
from layerknn.repository import Repository
from layerknn.search.options import SearchOptions

_STRENGTH = 3.0
_BLOCK_VALUES = 2**23


def verdicts(repository: Repository, positions: np.ndarray, search: SearchOptions) -> cache.Arrays:
    """The `suspicion` of these rows, and their `suggested_label` as booleans, (n, classes)."""
    state, count = repository._snapshot, repository._classes.count
    sample = sample_of(repository)
    usual = (state.tags_at(sample).sum(axis=0) + 0.5) / (len(sample) + 1)

    def blocks(rows: np.ndarray) -> list[np.ndarray]:
        values = len(rows) * count * OF_LAYER * len(repository.layers)
        return np.array_split(rows, min(-(-values // _BLOCK_VALUES), len(rows)))

    def features(rows: np.ndarray) -> np.ndarray:
        """The first is the log odds of the tag among all rows."""
        table = repository._leave_one_out(1, rows, search, evidence=True)
        prior = np.broadcast_to(logit(usual)[:, None], (len(rows), count, 1))
        return np.concatenate([prior, *row_features(table)], axis=2, dtype=np.float32)

    pairs = []
    for rows in blocks(sample):
        given = state.tags_at(rows)
        most = wholes.MOST_PARTS * len(rows) / len(sample)
        kept, times = wholes.thinned((given + usual).ravel(), most)
        pairs.append((features(rows).reshape(given.size, -1)[kept], given.ravel()[kept], times))
    seen, truth, times = map(np.concatenate, zip(*pairs, strict=True))
    weights = wholes.logistic(seen, truth, times, _STRENGTH)

    suggested, suspicion = [], []
    with progress("Auditing", len(positions), "rows") as bar:
        for rows in blocks(positions):
            found, given = features(rows), state.tags_at(rows)
            odds = found[:, :, 0] + found @ weights[:-1] + weights[-1]
            # People add a tag by mistake as often as they forget one, but there are more to add.
            against = np.where(given, np.log(usual / usual.sum()) - odds, odds)
            against -= ~given * np.log1p(given.sum(axis=1, keepdims=True))
            suggested.append(given ^ (against > 0))
            suspicion.append(expit(logsumexp(against, axis=1)))
            bar.update(len(rows))
    return {"suggested_label": np.concatenate(suggested), "suspicion": np.concatenate(suspicion)}

"""The part of the label audit that a report has time for."""

from typing import Any

import numpy as np
import pandas as pd

from layerknn.detect.audit import audit_rows
from layerknn.repository import Repository

# Auditing a row compares it with every other. This bounds the values compared in all.
MOST_WORK = 10**13
LEAST_ROWS, MOST_ROWS = 1_000, 100_000
# In a narrower layer, keeping the nearest rows costs more than the distances do.
LEAST_WIDTH = 64
SUSPECTS = 100
K = 20


def bounded_audit(repository: Repository, first: np.ndarray, search: Any) -> pd.DataFrame:
    """Audits every row or, if there are too many, the ids `first` and then a random sample."""
    count = len(repository)
    work = count * sum(max(width, LEAST_WIDTH) for width in repository._widths.values())
    allowed = min(max(MOST_WORK // work, LEAST_ROWS), MOST_ROWS)
    wanted = np.append(repository._positions(first), np.random.default_rng(0).permutation(count))
    return audit_rows(repository, np.sort(pd.unique(wanted)[:allowed]), **search)


def most_suspect(audit: pd.DataFrame) -> pd.DataFrame:
    """The rows to show: flagged ones first, and none whose neighbours suggest its own label."""
    contested = audit[audit["label"] != audit["suggested_label"]]
    return contested.sort_values("flagged", ascending=False, kind="stable").head(SUSPECTS)

"""The part of the label audit that a report has time for."""

import numpy as np
import pandas as pd

from layerknn.backends.options import SearchOptions
from layerknn.curate.audit import audit_rows
from layerknn.rows import StoredRows

# Auditing a row compares it with every other. This bounds the values compared in all.
MOST_WORK = 10**13
LEAST_ROWS, MOST_ROWS = 1_000, 100_000
# In a narrower layer, keeping the nearest rows costs more than the distances do.
LEAST_WIDTH = 64
SUSPECTS = 100
K = 20


def bounded_audit(rows: StoredRows, first: np.ndarray, search: SearchOptions) -> pd.DataFrame:
    """Audits every row or, if there are too many, the ids `first` and then a random sample."""
    count = len(rows)
    work = count * sum(max(width, LEAST_WIDTH) for width in rows.widths.values())
    allowed = min(max(MOST_WORK // work, LEAST_ROWS), MOST_ROWS)
    wanted = np.append(rows.positions(first), np.random.default_rng(0).permutation(count))
    return audit_rows(rows, np.sort(pd.unique(wanted)[:allowed]), search)


def most_suspect(audit: pd.DataFrame) -> pd.DataFrame:
    """The rows to show: flagged ones first, and none whose neighbours suggest its own label."""
    contested = audit[audit["label"] != audit["suggested_label"]]
    return contested.sort_values("flagged", ascending=False, kind="stable").head(SUSPECTS)

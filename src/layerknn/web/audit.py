"""The part of the label audit that a page has time for, and its suspects' evidence."""

from typing import Any

import numpy as np
import pandas as pd

from layerknn.audit.labels import audit_rows
from layerknn.repository import Repository
from layerknn.search.options import SearchOptions
from layerknn.web.cards import Pool

# Auditing a row compares it with every other. This bounds the values compared in all.
MOST_WORK = 10**13
LEAST_ROWS, MOST_ROWS = 1_000, 100_000
# In a narrower layer, keeping the nearest rows costs more than the distances do.
LEAST_WIDTH = 64
SUSPECTS = 100
K = 20


class Audit:
    """Audits at least two `rows`. Of a large repository it takes the ids `first`, and a sample.

    Attributes:
        verdicts: A row for each audited training row, as `audit_labels` gives.
    """

    def __init__(self, rows: Repository, first: np.ndarray, search: SearchOptions) -> None:
        self.verdicts = bounded_audit(rows, first, search)
        flagged = int(self.verdicts["flagged"].sum())
        self.counts = {"rows": len(rows), "audited": len(self.verdicts), "flagged": flagged}
        self._suspects = most_suspect(self.verdicts)
        positions = rows._positions(self._suspects["id"].tolist() or rows.ids[:0])
        self._table = rows._leave_one_out(min(K, len(rows) - 1), positions, search)

    def suspects(self, pool: Pool) -> list[dict[str, Any]]:
        """The most suspect rows, each with its neighbours in the layer that is most against it."""
        found = []
        for place, suspect in enumerate(self._suspects.to_dict("records")):
            table = self._table[place]
            support = (table.labels[0] == suspect["suggested_label"]).sum(axis=1)
            layer = len(support) - 1 - int(support[::-1].argmax())
            found.append(
                {
                    "row": pool.number(suspect["id"], suspect["label"]),
                    "layer": layer,
                    "for": support.tolist(),
                    "against": (table.labels[0] == suspect["label"]).sum(axis=1).tolist(),
                    "k": table.k,
                    **pool.nearest(table, layer),
                }
            )
        return found


def bounded_audit(rows: Repository, first: np.ndarray, search: SearchOptions) -> pd.DataFrame:
    """Audits every row or, if there are too many, the ids `first` and then a random sample."""
    count = len(rows)
    work = count * sum(max(width, LEAST_WIDTH) for width in rows._widths.values())
    allowed = min(max(MOST_WORK // work, LEAST_ROWS), MOST_ROWS)
    wanted = np.append(rows._positions(first), np.random.default_rng(0).permutation(count))
    return audit_rows(rows, np.sort(pd.unique(wanted)[:allowed]), search)


def most_suspect(audit: pd.DataFrame) -> pd.DataFrame:
    """The rows to show: flagged ones first, and none whose neighbours suggest its own label."""
    contested = audit[audit["label"] != audit["suggested_label"]]
    return contested.sort_values("flagged", ascending=False, kind="stable").head(SUSPECTS)

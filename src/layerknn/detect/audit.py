"""Training rows whose neighbours disagree with their label."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from layerknn.measures import votes

if TYPE_CHECKING:
    from layerknn.repository import Repository


def audit_labels(repo: "Repository") -> pd.DataFrame:
    """Ranks the rows by a leave-one-out vote over all layers, most suspect first."""
    table = repo._leave_one_out(min(20, len(repo) - 1))
    neighbours = table.labels.reshape(len(table), -1)
    suggested = neighbours[np.arange(len(table)), votes(neighbours).argmax(axis=1)]
    suspicion = (neighbours != repo.labels[:, None]).mean(axis=1)
    frame = pd.DataFrame(
        {
            "id": repo.ids,
            "label": repo.labels,
            "suggested_label": suggested,
            "suspicion": suspicion,
            "flagged": (suspicion > 0.9) & (suggested != repo.labels),
        }
    )
    return frame.sort_values("suspicion", ascending=False, kind="stable", ignore_index=True)

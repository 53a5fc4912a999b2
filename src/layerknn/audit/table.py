"""The findings as a table for people: a row for each sample, those with a problem first."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from layerknn.audit.findings import NO_GROUP, Findings
from layerknn.data.records import Samples

WRONG, CONFLICT, LEAK = "likely wrong label", "conflicting labels", "leak"
EXACT, NEAR = "exact duplicate", "near duplicate"
MOST_LEAKS = 20


def described(samples: Samples) -> pd.DataFrame:
    """Each sample's `id`, its place, and its text, its path or its features."""
    rows = []
    for position, sample in enumerate(samples.read()):
        row: dict[str, Any] = {"id": position if sample.id is None else sample.id}
        if len(samples.tables) > 1:
            row["file"] = sample.place.rpartition(", row ")[0]
        if sample.row is not None:
            row["row"] = sample.row
        if samples.kind == "text":
            row["text"] = sample.value
            row |= {} if sample.pair is None else {"text_pair": sample.pair}
        elif samples.kind in ("image", "audio"):
            row["path"] = str(sample.value).encode(errors="backslashreplace").decode()
        elif samples.features:
            cells = zip(samples.features, sample.value, strict=True)
            row["features"] = "; ".join(f"{name}: {_shown(value)}" for name, value in cells)
        rows.append(row)
    return pd.DataFrame(rows)


def _shown(value: Any) -> str:
    return "" if pd.isna(value) else f"{value:.10g}" if isinstance(value, float) else str(value)


def problems(found: Findings) -> pd.DataFrame:
    """For each sample, whether it has each problem. The gravest comes first."""
    grouped, count = found.groups != NO_GROUP, len(found.groups)
    exact = np.bincount(found.originals)[found.originals] > 1
    wrong = conflict = np.zeros(count, bool)
    if found.audit is not None:
        wrong = found.audit["flagged"].to_numpy()
        conflict = grouped & (found.audit.groupby(found.groups)["label"].transform("nunique") > 1)
    leak = np.isin(np.arange(count), list(found.leaks))
    return pd.DataFrame(
        {CONFLICT: conflict, WRONG: wrong, LEAK: leak, EXACT: exact, NEAR: grouped & ~exact}
    )


def table(
    data: pd.DataFrame,
    found: Findings,
    has: pd.DataFrame,
    names: Sequence[str],
    others: pd.DataFrame | None,
) -> pd.DataFrame:
    """`data` with its findings, indexed by position. The rows of a group stand together.

    `has` is what `problems` gives.
    """
    frame = data.copy()
    if found.audit is not None:
        for column in ("label", "suggested_label"):
            frame[column] = [names[index] for index in found.audit[column]]
    frame["problem"] = ["; ".join(has.columns[row]) for row in has.to_numpy()]
    if found.audit is not None:
        frame[["suspicion", "flagged"]] = found.audit[["suspicion", "flagged"]]
    frame["duplicate_group"] = pd.Series(
        [None if x == NO_GROUP else x for x in found.groups.tolist()], dtype=object
    )
    if others is not None:
        ids = others["id"].astype(str).to_numpy()
        leaks = (found.leaks.get(position, [])[:MOST_LEAKS] for position in range(len(frame)))
        frame["leaks_into"] = [", ".join(ids[positions]) for positions in leaks]

    alone = np.where(found.groups == NO_GROUP, len(frame) + np.arange(len(frame)), found.groups)
    gravity = pd.Series(np.column_stack([has, np.ones(len(has))]).argmax(axis=1))
    suspicion = frame["suspicion"] if found.audit is not None else pd.Series(0.0, frame.index)
    keys = gravity.groupby(alone).transform("min"), -suspicion.groupby(alone).transform("max")
    return frame.iloc[np.lexsort((-suspicion, alone, keys[1], keys[0]))]

"""The wrong labels, duplicates and leaks among a data set's vectors, and their table for people."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerknn.audit import duplicates
from layerknn.audit.dataset import SURFACE, Block
from layerknn.audit.duplicates import find_duplicates
from layerknn.audit.labels import audit_rows
from layerknn.data.records import Samples
from layerknn.repository import Repository
from layerknn.search.options import SearchOptions

NO_GROUP = -1


@dataclass(frozen=True)
class Findings:
    """Arrays have a value for each sample, in the data's order.

    Attributes:
        originals: The position of the first sample with exactly the same content.
        groups: The number of its group of duplicates, largest first, or `NO_GROUP`.
        audit: What `audit_labels` gives, in that order. None without labels.
        leaks: From a sample's position to those of its duplicates in the other data.
    """

    originals: np.ndarray
    groups: np.ndarray
    audit: pd.DataFrame | None
    leaks: Mapping[int, list[int]]


def find(
    blocks: Iterable[Block],
    labels: np.ndarray | None,
    others: Iterable[Block],
    scratch: Path,
    approximate: bool = False,
    surface_only: bool = False,
) -> Findings:
    """Keeps its vectors in the folder `scratch`. With `surface_only`, that layer tells copies."""
    # Exact copies are stored once here, so that a crowd of them cannot hide the near ones.
    distinct = Repository.create(scratch / "distinct", "euclidean")
    labelled = Repository.create(scratch / "labelled")
    firsts: dict[bytes, int] = {}
    found: list[int] = []
    for block in blocks:
        positions = len(found) + np.arange(len(block.digests))
        found += map(firsts.setdefault, block.digests, positions.tolist())
        if (new := np.equal(found[positions[0] :], positions)).any():
            layers = {x: y[new] for x, y in _for_copies(block, surface_only).items()}
            distinct.add(layers, np.zeros(new.sum(), int), positions[new])
        if labels is not None:
            encoded = {x: y for x, y in block.layers.items() if x != SURFACE}
            labelled.add(encoded or block.layers, labels[positions])

    originals, leaders = np.array(found), np.array(found)
    if len(distinct) > 1:
        near = find_duplicates(distinct, approximate=approximate)
        leaders[near["id"]] = near.groupby("group")["id"].transform("first")
    groups = duplicates.linked_groups(len(originals), np.arange(len(originals)), leaders)
    audit = None
    if labels is not None and len(labels) > 1:
        search = SearchOptions(approximate=approximate)
        audit = audit_rows(labelled, np.arange(len(labels)), search, groups)
        audit = audit.sort_values("id", ignore_index=True)

    repeated, start = defaultdict(set), 0
    for block in others:
        pairs = [(i, firsts[x]) for i, x in enumerate(block.digests) if x in firsts]
        if len(distinct) > 1:
            vectors = _for_copies(block, surface_only)
            near = find_duplicates(distinct, vectors, approximate=approximate)
            pairs += zip(near["group"].tolist(), near["id"].tolist(), strict=True)
        for other, original in pairs:
            repeated[original].add(start + other)
        start += len(block.digests)
    leaks = {i: sorted(repeated[x]) for i, x in enumerate(found) if x in repeated}
    return Findings(originals, _by_size(groups), audit, leaks)


def _for_copies(block: Block, surface_only: bool) -> Mapping[str, np.ndarray]:
    return {SURFACE: block.layers[SURFACE]} if surface_only else block.layers


def _by_size(groups: np.ndarray) -> np.ndarray:
    sizes = np.bincount(groups)
    return np.where(sizes > 1, np.argsort(-sizes, kind="stable").argsort(), NO_GROUP)[groups]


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

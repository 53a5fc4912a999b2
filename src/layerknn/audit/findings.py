"""Finds the wrong labels, the duplicates and the leaks among a data set's vectors."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from layerknn.audit import duplicates
from layerknn.audit.dataset import SURFACE, Block
from layerknn.audit.duplicates import find_duplicates
from layerknn.audit.labels import audit_rows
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

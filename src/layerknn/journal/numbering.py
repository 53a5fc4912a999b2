"""Translates between a run's class indices and the journal's.

A journal outlives its model, and the next one may have further classes or another order. So the
journal numbers class names in the order in which it met them.
"""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from layerknn.core.classes import UNKNOWN
from layerknn.journal import database, schema


@dataclass(frozen=True, eq=False)
class Translation:
    """Negative labels stay as they are. A class that the run lacks reads as `UNKNOWN`."""

    to_journal: np.ndarray | None = None
    to_run: np.ndarray | None = None

    def inward(self, labels: Any) -> np.ndarray:
        return _looked_up(self.to_journal, labels)

    def outward(self, labels: Any) -> np.ndarray:
        return _looked_up(self.to_run, labels)

    def verdicts(self, blobs: Any) -> np.ndarray:
        """The array of stored verdicts, in the run's classes."""
        found = np.frombuffer(bytearray().join(blobs), schema.VERDICT)
        if self.to_run is not None:
            for name in schema.CLASS_FIELDS:
                found[name] = self.outward(found[name])
        return found


def translation(
    connection: sqlite3.Connection, names: tuple[str, ...] | None, writing: bool = False
) -> Translation:
    """Classes without names go by their index. `writing` adds those that the journal lacks."""
    if names is None:
        return Translation()
    stored = database.setting(connection, "classes")
    found, extended = _between(stored, names)
    if writing and extended != stored:
        database.put(connection, "classes", extended)
    return found


@lru_cache(maxsize=8)
def _between(stored: str, names: tuple[str, ...]) -> tuple[Translation, str]:
    names = tuple(_distinct(names))
    known: Sequence[str] = list(dict.fromkeys([*json.loads(stored), *names]))
    if tuple(known) == names:
        return Translation(), json.dumps(known)
    places = {name: place for place, name in enumerate(known)}
    to_journal = np.array([places[name] for name in names])
    to_run = np.full(len(known), UNKNOWN)
    to_run[to_journal] = np.arange(len(names))
    return Translation(to_journal, to_run), json.dumps(known)


def _distinct(names: Sequence[str]) -> Iterator[str]:
    """Classes may share a name, as ImageNet's two cranes do. The later ones get their count."""
    seen: Counter[str] = Counter()
    for name in names:
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}\t{seen[name]}"


def _looked_up(table: np.ndarray | None, labels: Any) -> np.ndarray:
    labels = np.asarray(labels, np.int64)
    if table is None:
        return labels
    inside = np.where(labels < len(table), table[labels.clip(0, len(table) - 1)], UNKNOWN)
    return np.where(labels < 0, labels, inside)

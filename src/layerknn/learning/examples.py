"""The labelled inputs that `learn` works with, searched again among the rows as they are now."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import numpy as np

from layerknn.core import observation
from layerknn.core.classes import UNKNOWN
from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import Observation
from layerknn.core.outputs import Outputs
from layerknn.detector.detector import Detector
from layerknn.journal.database import LISTED, listed
from layerknn.journal.journal import Journal, Records, stacked
from layerknn.learning.cursor import LearnCursor
from layerknn.learning.heldout import HeldOut
from layerknn.repository import Repository
from layerknn.search.options import SearchOptions

_BLOCK_BYTES = 2**26
_BLOCK_ROWS = 4_096


@dataclass(frozen=True)
class Examples:
    """Turns kept vectors and outputs into observations, which takes no model.

    Attributes:
        evidence: Whether the tables carry the further evidence.
    """

    rows: Repository
    journal: Journal
    progress: LearnCursor
    k: int
    output_kind: str
    evidence: bool
    search: SearchOptions

    @classmethod
    def like(
        cls,
        detector: Detector,
        rows: Repository,
        journal: Journal,
        progress: LearnCursor,
        search: SearchOptions,
    ) -> Self:
        """Searches as `judge` was calibrated, unless `search` says otherwise."""
        search = {"approximate": detector._scorer.origin.approximate, **search}
        evidence = detector._scorer.model.needs_evidence
        return cls(rows, journal, progress, detector.k, detector.output_kind, evidence, search)

    def held_out(self, kept: HeldOut) -> list[Observation]:
        if not kept:
            return []
        said = kept.arrays
        if "ids" in said:
            present = np.isin(said["ids"], self.rows.ids)
            said = {name: array[present] for name, array in said.items()}
            return [self._left_out(said["ids"], said)] if present.any() else []
        vectors = {layer: said[f"layer{place}"] for place, layer in enumerate(self.rows._widths)}
        table = self.rows._search(vectors, self.k, self.search, self.evidence)
        return self._apart_from_copies(self._joined(table, said, said["labels"]))

    def learnt(self, most: int, without: np.ndarray) -> list[Observation]:
        """The latest records that are rows, each left out of its own search."""
        numbers = np.setdiff1d(self.progress.numbers(self.rows.ids), without)[-most:]
        found, said = self._outputs(numbers)
        return [self._left_out(self.progress.row_ids(found, self.rows.ids), said)] if found else []

    def spot_checks(self, chosen: Records) -> list[Observation]:
        """With the record numbers as ids. An unanswered one has the label `UNKNOWN`."""
        truth = np.where(chosen.answered, chosen.labels, UNKNOWN)
        labels = dict(zip(chosen["number"].tolist(), truth.tolist(), strict=True))
        parts = []
        for block in blocks(labels, self.rows):
            with self.journal.database.reading() as connection:
                found = connection.execute(
                    f"SELECT number, outputs, vectors FROM observations WHERE number IN {LISTED} "
                    "AND model = ? ORDER BY number",
                    (listed(block), self.journal.model),
                ).fetchall()
            if found:
                numbers, outputs, vectors = zip(*found, strict=True)
                table = self.rows._search(stacked(vectors), self.k, self.search, self.evidence)
                seen = self._joined(table, stacked(outputs), np.array([labels[x] for x in numbers]))
                parts += self._apart_from_copies(replace(seen, ids=np.array(numbers)))
        return parts

    def _apart_from_copies(self, seen: Observation) -> list[Observation]:
        """An input may also have become a row, which it must not see."""
        nearest = seen.table.ids[:, 0, 0]
        twice = are_stored(seen.table) & self.progress.owns(nearest)
        if not twice.any():
            return [seen]
        positions = self.rows._positions(nearest[twice])
        table = self.rows._leave_one_out(self.k, positions, self.search, self.evidence)
        return [replace(seen[twice], table=table)] + ([] if twice.all() else [seen[~twice]])

    def _outputs(self, numbers: Iterable[int]) -> tuple[list[int], dict[str, np.ndarray]]:
        with self.journal.database.reading() as connection:
            found = connection.execute(
                f"SELECT number, outputs FROM observations WHERE number IN {LISTED} AND model = ? "
                "ORDER BY number",
                (listed(numbers), self.journal.model),
            ).fetchall()
        return [row[0] for row in found], stacked(row[1] for row in found)

    def _left_out(self, ids: np.ndarray, said: Mapping[str, np.ndarray]) -> Observation:
        positions = self.rows._positions(ids)
        table = self.rows._leave_one_out(self.k, positions, self.search, self.evidence)
        return self._joined(table, said, self.rows.labels[positions])

    def _joined(
        self, table: NeighborTable, said: Mapping[str, np.ndarray], labels: np.ndarray
    ) -> Observation:
        outputs = Outputs(said["outputs"], self.output_kind)
        return Observation(table, outputs, np.arange(len(table)), labels, views=said.get("views"))


def together(parts: Sequence[Observation]) -> Observation | None:
    return observation.concatenate(parts) if parts else None


def blocks(numbers: Iterable[int], rows: Repository) -> Iterator[list[int]]:
    """So few at a time that their vectors fit in memory."""
    size = min(_BLOCK_ROWS, max(1, _BLOCK_BYTES // (4 * sum(rows._widths.values()))))
    left = iter(numbers)
    while block := list(islice(left, size)):
        yield block


def are_stored(table: NeighborTable) -> np.ndarray:
    """Which inputs lie on a stored row at every layer, up to rounding."""
    return (table.distances[:, :, 0] <= 1e-3 * table.distances[:, :, -1].mean(axis=0)).all(axis=1)

"""Brings the rows in line with the reviewers' answers, and back again."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from layerknn.core.errors import Error
from layerknn.journal import database
from layerknn.journal.database import LISTED, listed
from layerknn.journal.journal import Journal, Records, stacked
from layerknn.journal.schema import NO_LABEL
from layerknn.learning.cursor import LearnCursor
from layerknn.learning.examples import blocks
from layerknn.repository import Repository
from layerknn.store.transaction import Transaction


@dataclass(frozen=True)
class Edit:
    """Changes of rows, by record number. The dictionaries hold the labels to give."""

    add: dict[int, int] = field(default_factory=dict)
    relabel: dict[int, int] = field(default_factory=dict)
    remove: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.add or self.relabel or self.remove)

    @classmethod
    def due(cls, folder: Repository, journal: Journal, progress: LearnCursor) -> tuple[Self, int]:
        """What the answers since `progress` ask for, and the journal's last change among them.

        Rows whose answers have not changed are left alone, so a user's own corrections stay.
        """
        with journal.database.reading() as connection:
            last = database.setting(connection, "last_change")
            changed = connection.execute(
                f"SELECT number, coalesce(label, {NO_LABEL}), model IS ? AND NOT spot_check "
                "FROM items LEFT JOIN observations USING (number) WHERE changed > ?",
                (journal.model, progress.change),
            ).fetchall()
            labels = journal.translation(connection).outward([row[1] for row in changed]).tolist()
        edit, stored = cls(), stored_labels(folder, progress)
        for (number, _, storable), label in sorted(zip(changed, labels, strict=True)):
            if number not in stored:
                if label != NO_LABEL and storable:
                    edit.add[number] = label
            elif label == NO_LABEL:
                edit.remove.append(number)
            elif label != stored[number]:
                edit.relabel[number] = label
        return edit, last

    def with_spot_checks(
        self, spots: Records, folder: Repository, journal: Journal, progress: LearnCursor
    ) -> Self:
        """Also adds those of the answered `spots` that have vectors and are not rows yet."""
        labels = dict(zip(spots["number"].tolist(), spots.labels.tolist(), strict=True))
        with journal.database.reading() as connection:
            query = f"SELECT number FROM observations WHERE number IN {LISTED} AND model = ?"
            new = listed(labels.keys() - stored_labels(folder, progress).keys())
            more = {x: labels[x] for (x,) in connection.execute(query, (new, journal.model))}
        return replace(self, add=self.add | more)

    def inverse(self, before: Mapping[int, int]) -> Self:
        """What takes this edit back, given the `stored_labels` before it."""
        added, relabelled = ({x: before[x] for x in part} for part in (self.remove, self.relabel))
        return type(self)(added, relabelled, list(self.add))

    def apply(
        self, change: Transaction, folder: Repository, journal: Journal, progress: LearnCursor
    ) -> None:
        ids = folder.ids
        if self.relabel:
            change.relabel(progress.row_ids(self.relabel, ids), list(self.relabel.values()))
        if self.remove:
            change.remove(progress.row_ids(self.remove, ids))
        for block in blocks(self.add, folder):
            with journal.database.reading() as connection:
                found = connection.execute(
                    "SELECT number, vectors, coalesce(thumbnail, preview) "
                    "FROM observations LEFT JOIN samples USING (number) "
                    f"WHERE number IN {LISTED} AND model = ? ORDER BY number",
                    (listed(block), journal.model),
                ).fetchall()
            if len(found) < len(block):
                raise Error(f"Some reviewed inputs have left {journal.path}, so nothing was done.")
            numbers, vectors, previews = zip(*found, strict=True)
            shown = [preview or b"" for preview in previews] if folder._keeps_previews else None
            labels = np.array([self.add[number] for number in numbers])
            change.append(stacked(vectors), labels, progress.row_ids(numbers, ids), shown)


def stored_labels(folder: Repository, progress: LearnCursor) -> dict[int, int]:
    """The label of each record that is a row."""
    rows = folder
    numbers = progress.numbers(rows.ids).tolist()
    labels = rows.labels[rows._positions(progress.row_ids(numbers, rows.ids))] if numbers else ()
    return dict(zip(numbers, map(int, labels), strict=True))

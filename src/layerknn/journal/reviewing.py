"""The whole queue as a table, and many answers at once."""

import sqlite3
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.errors import ArgumentError, some
from layerknn.core.wording import counted
from layerknn.journal import decisions, sheets
from layerknn.journal.database import LISTED, listed
from layerknn.journal.journal import Journal

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Applied:
    """How many answers were new, replaced another answer, or were in the journal already."""

    new: int = 0
    changed: int = 0
    repeated: int = 0

    def sentences(self, not_queued: int, blank: int) -> list[str]:
        """For a file, of whose rows so many were about other inputs, and had no label."""
        notes = {
            f"Replaced {counted(self.changed, 'earlier answer')}": self.changed,
            f"Kept {not_queued:,} about inputs that the queue did not have": not_queued,
            f"The journal already had {self.repeated:,} more": self.repeated,
            f"Left out {counted(blank, 'row')} without a label": blank,
        }
        details = [f"  {note}." for note, count in notes.items() if count]
        return [f"Stored {counted(self.new + self.changed, 'answer')}.", *details]


def open_items(journal: Journal) -> "pd.DataFrame":
    """In the queue's order. No column shows a verdict, since that would give spot checks away."""
    return _frame(journal, answered=False)


def answered_items(journal: Journal) -> "pd.DataFrame":
    """Oldest first, with `label`."""
    return _frame(journal, answered=True)


def for_people(frame: "pd.DataFrame", classes: Classes) -> "pd.DataFrame":
    """Gives classes the numbers that `Run.review` reads, and any names in a column beside them."""
    for column in (x for x in (*sheets.SUGGESTED, "label") if x in frame and classes.names):
        indices = frame[column].tolist()
        names = [classes.spelling(x) if x == UNKNOWN else classes.name(x) for x in indices]
        frame.insert(list(frame).index(column) + 1, f"{column}_name", np.array(names, object))
        if classes.values:
            frame[column] = np.array(list(map(classes.number, indices)), None if indices else int)
    return frame


def review(journal: Journal, labels: Mapping[int, int], reviewer: str = "") -> Applied:
    """Gives all of these items their checked labels, or none. An earlier answer is replaced."""
    with journal.database.writing() as connection:
        return apply(journal, connection, labels, reviewer)


def apply(
    journal: Journal, connection: sqlite3.Connection, labels: Mapping[int, int], reviewer: str
) -> Applied:
    """`review`, within a transaction."""
    query = f"SELECT number, label FROM items WHERE number IN {LISTED}"
    standing = dict(connection.execute(query, [listed(labels)]))
    if absent := [number for number in labels if number not in standing]:
        raise ArgumentError(
            f"The queue has never had the records {some(absent)}, or they were erased. Give record "
            "numbers from the queue's index, not ids or positions. No answer was stored."
        )
    given = journal.translation(connection, writing=True).inward(list(labels.values())).tolist()
    news = {x: label for x, label in zip(labels, given, strict=True) if standing[x] != label}
    if news:
        decisions.store(connection, uuid.uuid4().hex, reviewer, news)
    changed = sum(standing[number] is not None for number in news)
    return Applied(len(news) - changed, changed, len(labels) - len(news))


def _frame(journal: Journal, answered: bool) -> "pd.DataFrame":
    import pandas as pd

    with journal.database.reading() as connection:
        rows = connection.execute(
            "SELECT id, verdict, suggestions, label, skips, turn, "
            "CASE WHEN NOT is_file THEN source END, CASE WHEN is_file THEN source END "
            "FROM items NOT INDEXED LEFT JOIN samples USING (number) "
            f"WHERE label IS {'NOT' if answered else ''} NULL ORDER BY number"
        ).fetchall()
        translation = journal.translation(connection)
    ids, blobs, suggested, labels, skips, turns, *sources = ([x[i] for x in rows] for i in range(8))
    verdicts = translation.verdicts(blobs)
    columns: dict[str, Any] = {
        "id": ids,
        "time": pd.to_datetime((verdicts["time"] * 1e6).astype(np.int64), unit="us", utc=True),
        **{
            name: [source or "" for source in values]
            for name, values in zip(("text", "path"), sources, strict=True)
            if any(values)
        },
        "prediction": verdicts["prediction"].astype(np.int64),
        "second_opinion": verdicts["second_opinion"].astype(np.int64),
    }
    index = pd.Index(verdicts["number"], name="record")
    if answered:
        return pd.DataFrame({**columns, "label": translation.outward(labels)}, index)
    padded = b"".join([row[:12].ljust(12, b"\xff") for row in suggested])
    likeliest = translation.outward(np.frombuffer(padded, "<i4").reshape(-1, 3))
    columns["alternative"] = _alternative(likeliest, columns["prediction"], verdicts)
    return pd.DataFrame(columns, index).iloc[np.lexsort((turns, skips))]


def _alternative(likeliest: np.ndarray, prediction: np.ndarray, verdicts: np.ndarray) -> np.ndarray:
    """The likeliest class that is not named yet or, of two classes, the one not predicted."""
    other = (likeliest >= 0) & (likeliest != prediction[:, None])
    preference = other.astype(int) + (other & (likeliest != verdicts["second_opinion"][:, None]))
    chosen = likeliest[np.arange(len(likeliest)), preference.argmax(axis=1)]
    return np.where(other.any(axis=1), chosen, prediction)

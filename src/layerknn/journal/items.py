"""Queued inputs as a reviewer may see them, one by one or as a table."""

import json
import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.neighbours import NeighborTable
from layerknn.journal import payloads
from layerknn.journal.database import LISTED, listed
from layerknn.journal.journal import Journal

if TYPE_CHECKING:
    import pandas as pd

SUGGESTED = ("prediction", "second_opinion", "alternative")


@dataclass(frozen=True, eq=False)
class Item:
    """A queued input, without the verdict or probability that would give spot checks away.

    Attributes:
        number: The record number.
        prediction, second_opinion: Classes of the run. Both are `UNKNOWN` if an earlier model named
            a class that this one lacks.
        suggestions: The likeliest classes in order, equally many for every input.
        label: The answer that stands, if there is one.
        source: The whole text, or the path of the file.
        table: The neighbours, as a table of one input. None if another model recorded it.
    """

    number: int
    id: int | str
    time: float
    prediction: int
    second_opinion: int
    suggestions: list[int]
    label: int | None
    preview: bytes
    source: str | None
    table: NeighborTable | None


def read(
    journal: Journal, connection: sqlite3.Connection, numbers: Iterable[int], evidence: bool = True
) -> list[Item]:
    """Those of `numbers` that are items, in that order."""
    numbers = list(numbers)
    rows = connection.execute(
        "SELECT number, id, verdict, suggestions, label, preview, source "
        f"FROM items LEFT JOIN samples USING (number) WHERE number IN {LISTED}",
        [listed(numbers)],
    ).fetchall()
    translation = journal.translation(connection)
    tables = _tables(journal, connection, numbers) if evidence else {}
    verdicts = translation.verdicts(row[2] for row in rows)
    shown = verdicts[["time", "prediction", "second_opinion"]].tolist()
    found = {}
    for (number, name, _, packed, label, preview, source), verdict in zip(rows, shown, strict=True):
        classes = translation.outward(np.frombuffer(packed, "<i4")).tolist()
        found[number] = Item(
            number=number,
            id=name,
            time=verdict[0],
            prediction=verdict[1],
            second_opinion=verdict[2],
            suggestions=[x for x in classes if x >= 0],
            label=None if label is None else int(translation.outward(label)),
            preview=preview or b"",
            source=source,
            table=tables.get(number),
        )
    return [found[number] for number in numbers if number in found]


def frame(journal: Journal, connection: sqlite3.Connection, answered: bool) -> "pd.DataFrame":
    """The table of `Queue.frame`. No column shows a verdict."""
    import pandas as pd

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


def for_people(table: "pd.DataFrame", classes: Classes) -> "pd.DataFrame":
    """Gives classes the numbers that `Run.review` reads, and any names in a column beside them."""
    for column in (x for x in (*SUGGESTED, "label") if x in table and classes.names):
        indices = table[column].tolist()
        names = [classes.spelling(x) if x == UNKNOWN else classes.name(x) for x in indices]
        table.insert(list(table).index(column) + 1, f"{column}_name", np.array(names, object))
        if classes.values:
            table[column] = np.array(list(map(classes.number, indices)), None if indices else int)
    return table


def _alternative(likeliest: np.ndarray, prediction: np.ndarray, verdicts: np.ndarray) -> np.ndarray:
    """The likeliest class that is not named yet or, of two classes, the one not predicted."""
    other = (likeliest >= 0) & (likeliest != prediction[:, None])
    preference = other.astype(int) + (other & (likeliest != verdicts["second_opinion"][:, None]))
    chosen = likeliest[np.arange(len(likeliest)), preference.argmax(axis=1)]
    return np.where(other.any(axis=1), chosen, prediction)


def _tables(
    journal: Journal, connection: sqlite3.Connection, numbers: list[int]
) -> dict[int, NeighborTable]:
    layers = connection.execute(
        "SELECT layers FROM detectors WHERE model = ? LIMIT 1", [journal.model]
    ).fetchone()
    if layers is None:
        return {}
    rows = connection.execute(
        f"SELECT number, evidence FROM observations WHERE number IN {LISTED} AND model = ?",
        [listed(numbers), journal.model],
    )
    names, tables = tuple(json.loads(layers[0])), {}
    for number, packed in rows:
        found = payloads.unpack(packed)
        arrays = (found[name][None] for name in ("ids", "labels", "distances"))
        tables[number] = NeighborTable(names, *arrays)
    return tables

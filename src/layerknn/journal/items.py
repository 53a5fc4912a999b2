"""Queued inputs as a reviewer may see them."""

import json
import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from layerknn.core.neighbours import NeighborTable
from layerknn.journal import packing
from layerknn.journal.database import LISTED, listed
from layerknn.journal.journal import Journal


@dataclass(frozen=True, eq=False)
class Item:
    """It has no verdict and no probability, since those would give the spot checks away.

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
    said = verdicts[["time", "prediction", "second_opinion"]].tolist()
    found = {}
    for (number, name, _, packed, label, preview, source), verdict in zip(rows, said, strict=True):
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
        found = packing.unpack(packed)
        arrays = (found[name][None] for name in ("ids", "labels", "distances"))
        tables[number] = NeighborTable(names, *arrays)
    return tables

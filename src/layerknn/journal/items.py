"""Queued inputs as a reviewer may see them, one by one or as a table."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.neighbours import NeighborTable
from layerknn.data import previews
from layerknn.journal import identities, payloads, segments
from layerknn.journal.answers import authors
from layerknn.journal.database import LISTED, Connection, listed
from layerknn.journal.forms import forms_of
from layerknn.journal.journal import Journal
from layerknn.journal.schema import NO_LABEL
from layerknn.journal.translation import Translation

if TYPE_CHECKING:
    import pandas as pd

SUGGESTED = ("prediction", "second_opinion", "alternative")
_ROW_PREVIEW_BYTES = 4 * previews.VALUES + 100


@dataclass(frozen=True, eq=False)
class Item:
    """A queued input, without the verdict or probability that would give spot checks away.

    Attributes:
        number: The record number.
        prediction, second_opinion: Labels of the run. If an earlier model named a class that this
            one lacks, a single label is `UNKNOWN`, and a label with parts leaves that part out.
        suggestions: For single labels, the likeliest classes in order, equally many for each input.
        label: The answer that stands, if there is one.
        source: The whole text, or the path of the file.
        table: The neighbours, as a table of one input. None if another model recorded it, or if it
            has a `problem`.
        problem: Why it could not be judged, or else nothing.
        parts: Otherwise, the rated parts, of the type `wholes.PART`.
        words: For entities, its entries of `Observation.parts`. They come with the `table`.
    """

    number: int
    id: int | str
    time: float
    prediction: Any
    second_opinion: Any
    suggestions: list[int]
    label: Any
    preview: bytes
    source: str | None
    table: NeighborTable | None
    problem: str = ""
    parts: np.ndarray | None = None
    words: dict[str, np.ndarray] | None = None


def read(
    journal: Journal, connection: Connection, numbers: Iterable[int], evidence: bool = True
) -> list[Item]:
    """Those of `numbers` that are items, in that order."""
    numbers = list(numbers)
    rows = connection.execute(
        "SELECT number, id, verdict, suggestions, label, preview, source, problem "
        f"FROM items LEFT JOIN samples USING (number) WHERE number IN {LISTED}",
        [listed(numbers)],
    ).fetchall()
    translation = journal.translation(connection)
    tables = _tables(journal, connection, numbers) if evidence else {}
    verdicts = translation.verdicts(row[2] for row in rows)
    answers = translation.codes([NO_LABEL if row[4] is None else row[4] for row in rows])
    codes = verdicts["prediction"], verdicts["second_opinion"], answers
    legend, found = translation.legend(*codes), {}
    columns = (verdicts["time"].tolist(), *(legend.labels(x).tolist() for x in codes))
    for row, time, prediction, second_opinion, label in zip(rows, *columns, strict=True):
        number, name, _, packed, _, preview, source, problem = row
        suggestions, parts = translation.suggested(packed)
        table, words = tables.get(number, (None, None))
        found[number] = Item(
            number=number,
            id=name,
            time=time,
            prediction=prediction,
            second_opinion=second_opinion,
            suggestions=suggestions,
            label=None if label == NO_LABEL else label,
            preview=preview or b"",
            source=source,
            table=table,
            problem=problem,
            parts=None if problem else parts,
            words=words,
        )
    return [found[number] for number in numbers if number in found]


@dataclass(frozen=True)
class Listing:
    """Items by record number: the journal's `own` columns, and the columns of their `inputs`.

    The two are kept apart, since an input's column may have any name.

    Attributes:
        named: For answered items, whether all ids may be the inputs' own.
    """

    own: "pd.DataFrame"
    inputs: "pd.DataFrame"
    named: bool

    def frame(self) -> "pd.DataFrame":
        """One table. An input's column that is called like one of ours gets `input_` first."""
        import pandas as pd

        inputs = without_names(self.inputs, {"record", *self.own}, "input_")
        return pd.concat([self.own.iloc[:, :2], inputs, self.own.iloc[:, 2:]], axis=1)


def listing(journal: Journal, connection: Connection, answered: bool) -> Listing:
    """What `Queue.listing` gives. No column shows a verdict, and a disputed item is in neither."""
    import pandas as pd

    rows = connection.execute(
        "SELECT id, verdict, suggestions, label, skips, turn, problem, is_file, source, cells, "
        # Of a row of numbers, format 1 has kept only the preview.
        f"CASE WHEN coalesce(cells, source) IS NULL AND length(preview) < {_ROW_PREVIEW_BYTES} "
        "THEN preview END "
        "FROM items NOT INDEXED LEFT JOIN samples USING (number) LEFT JOIN cells USING (number) "
        f"WHERE label IS {'NOT' if answered else ''} NULL AND disputed = 0 ORDER BY number"
    ).fetchall()
    translation = journal.translation(connection)
    ids, blobs, suggested, labels, skips, turns = ([x[i] for x in rows] for i in range(6))
    verdicts = translation.verdicts(blobs)
    codes = {name: verdicts[name].astype(np.int64) for name in SUGGESTED[:2]}
    legend = translation.legend(*codes.values())
    columns: dict[str, Any] = {"id": ids, "time": _times(verdicts["time"])}
    columns |= {name: legend.labels(x) for name, x in codes.items()}
    if verdicts["segment"].any():
        names = segments.names(connection)
        columns["segment"] = [names[x] for x in verdicts["segment"].tolist()]
    if any(problems := [row[6] for row in rows]):
        columns["problem"] = problems
    index = pd.Index(verdicts["number"], name="record")
    inputs = pd.DataFrame([_input(journal, *row[7:]) for row in rows], index)
    inputs = inputs.fillna({name: "" for name in ("text", "path") if name in inputs})
    if answered:
        newest = authors(connection, index.tolist())
        given_by = [newest[number] for number in index.tolist()]
        columns |= {"label": translation.labels(labels), "reviewer": [x for x, _ in given_by]}
        columns["answered"] = _times(np.array([time for _, time in given_by]))
        named = all(x.own is not False for x in identities.by_number(connection, index))
        return Listing(pd.DataFrame(columns, index), inputs, named)
    columns["alternative"] = translation.alternatives(suggested, verdicts)
    columns["alternative"][np.array(problems, bool)] = UNKNOWN
    order = np.lexsort((turns, skips))
    return Listing(pd.DataFrame(columns, index).iloc[order], inputs.iloc[order], False)


def for_people(found: Listing, classes: Classes) -> "pd.DataFrame":
    """With the labels in the form that `Run.review` reads."""
    table = found.own.copy()
    for column in (x for x in (*SUGGESTED, "label") if x in found.own):
        forms_of(classes).show(table, column)
    return replace(found, own=table).frame()


def without_names(table: "pd.DataFrame", taken: Collection[str], prefix: str) -> "pd.DataFrame":
    """`table` with `prefix` before each column whose name is `taken`, until it is free."""

    def free(name: str) -> str:
        return free(prefix + name) if name in taken or name in table else name

    return table.rename(columns={name: free(str(name)) for name in table if name in taken})


def _input(
    journal: Journal, is_file: bool, source: str | None, cells: str | None, preview: bytes | None
) -> dict[str, Any]:
    if source and is_file:
        return {"path": source, **json.loads(cells or "{}")}
    if cells or source:
        return json.loads(cells) if cells else {"text": source}
    values = previews.read(preview or b"")
    if not isinstance(values, np.ndarray):
        return {}
    is_whole = len(values) < previews.VALUES or len(values) == len(journal.features)
    return previews.named_cells(values, journal.features) if is_whole else {}


def _times(seconds: np.ndarray) -> Any:
    import pandas as pd

    return pd.to_datetime((seconds * 1e6).astype(np.int64), unit="us", utc=True)


def _tables(
    journal: Journal, connection: Connection, numbers: list[int]
) -> dict[int, tuple[NeighborTable, dict[str, np.ndarray] | None]]:
    rows = connection.execute(
        "SELECT number, evidence, vectors, verdict FROM observations JOIN items USING (number) "
        f"WHERE number IN {LISTED} AND model = ?",
        [listed(numbers), journal.model],
    )
    places, translation, tables = journal.places(connection), journal.translation(connection), {}
    for number, packed, vectors, verdict in rows:
        # The first items of a pool have no neighbours, and none of its items has a detector.
        if "labels" not in (found := payloads.unpack(packed)):
            continue
        judge = int(Translation().verdicts([verdict])["detector"][0])
        found["labels"] = Translation(None, places.get(judge)).outward(found["labels"])
        if not judge and payloads.NEIGHBOURS in found:
            found["labels"] = translation.outward(found[payloads.NEIGHBOURS])
        arrays = (found[name][None] for name in ("ids", "labels", "distances"))
        table = NeighborTable(tuple(payloads.unpack(vectors)), *arrays)
        tables[number] = table, payloads.parts_in(found) or None
    return tables

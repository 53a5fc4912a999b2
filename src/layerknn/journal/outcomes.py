"""Late labels: true labels that arrived by themselves, for any recorded inputs.

They may be a biased sample, such as complaints. So their items are marked, and whatever needs a
fair sample goes by that mark.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layerknn.core import samples
from layerknn.core.classes import Classes
from layerknn.core.errors import ArgumentError, Either, Option, some
from layerknn.core.tasks import ENTITIES, MULTILABEL
from layerknn.core.wording import loose
from layerknn.data.labels import LabelColumns, usual_names
from layerknn.data.records import Intake, Reading
from layerknn.data.tables.formats import open_table
from layerknn.data.tables.writers import restorer
from layerknn.journal import identities, segments, sheets
from layerknn.journal.database import Connection
from layerknn.journal.forms import Given, as_list, forms_of, is_blank, one_for_each
from layerknn.journal.identities import Identity
from layerknn.journal.journal import Journal
from layerknn.journal.queue import LATE_AUTHOR, Applied, as_late, review

_BY_RECORD = Either("records=", 'a column "record"')


class Outcome(NamedTuple):
    """One row, as it was given. Of `id`, `record`, `segment` and `text`, any may be empty."""

    place: str
    id: str
    record: str
    segment: str
    label: Any
    text: str = ""

    def refusal(self, *problem: object) -> ArgumentError:
        return ArgumentError(f"{self.place}: ", *problem, " No label was stored.")


def given(ids: Any, labels: Any, records: Any, segment: Any, classes: Classes) -> list[Outcome]:
    """The rows that `Run.outcomes` is given."""
    if (ids is None) == (records is None) or labels is None:
        raise ArgumentError("Give the inputs' ids and labels, or else records= and labels=.")
    keys = _column(named := records if ids is None else ids, "ids")
    labels = forms_of(classes).rows(labels, several=not np.isscalar(named))
    names = _column(segment, "segments") if np.ndim(segment) else [segment] * len(keys)
    for kind, column in ("labels", labels), ("segments", names):
        if len(column) != len(keys):
            raise ArgumentError(
                f"There are {len(keys):,} inputs but {len(column):,} {kind}. Give one for each."
            )
    pairs = (("", _spelt(x)) if ids is None else (_spelt(x), "") for x in keys)
    return [
        Outcome(f"At position {row}", *pair, _spelt(name), label)
        for row, (pair, name, label) in enumerate(zip(pairs, names, labels, strict=True))
    ]


def read(
    path: Path, reading: Reading, segment_column: str | None, classes: Classes
) -> list[Outcome]:
    """The rows of a table with labels, and with ids or record numbers."""
    # The files that layerknn writes have the usual names, whatever the training data's were.
    reading = replace(reading, intake=Intake(task=classes.task, classes=classes))
    usual = {"id": reading.names("id"), "label": usual_names(reading)}
    names = {role: [reading.given(role) or role, *own] for role, own in usual.items()}
    by_record = [] if reading.given("id") else ["record"]
    needed = [names["id"] + by_record, names["label"]]
    table = open_table(path, needed, reading.encoding, reading.sheet, classes.task == ENTITIES)
    if (record := table.find(by_record)) is None:
        table.column(names["id"], "Name the inputs' ids with ", Option("id_column"), ".")
    segment = table.find(filter(None, (segment_column, "segment")))
    columns = table.find(names["id"]), record, segment
    text = table.find(["text"]) if classes.task == ENTITIES else None
    restored = restorer(path)
    if classes.task == MULTILABEL and table.find(names["label"]) is None:
        tags = LabelColumns.of(table, reading, True, columns, False)
    else:
        tags, remedy = None, ("Name the true classes with ", Option("label_column"), ".")
        label = table.column(names["label"], *remedy)
    forms = forms_of(classes)

    def outcome(row: int, cells: Sequence[str]) -> Outcome:
        name, number, part, words = (
            "" if x is None else restored(cells[x]) for x in (*columns, text)
        )
        if tags:  # A row without any mark may be one whose outcome is still to come.
            given = tags.label(row, cells) if any(tags.cells(cells)) else ""
        else:
            given = forms.cell(cells, label, restored)
        return Outcome(f"{path}, row {row}", name, number, part, given, words)

    return [outcome(*row) for row in table]


def store(journal: Journal, rows: Sequence[Outcome], classes: Classes) -> Applied:
    """Stores all rows that have a label or none, and closes their items."""
    forms, labelled = forms_of(classes), [row for row in rows if not is_blank(row.label)]
    forms.note_blanks(row.label for row in rows)
    if not labelled:
        return Applied(unanswered=len(rows))
    given = forms.read([Given(row.label, row.place, row.text) for row in labelled])

    def refusal(row: int, other: int) -> ArgumentError:
        earlier = labelled[other].place.rpartition(", ")[2].removeprefix("At ")
        return labelled[row].refusal(f"{earlier} gives the same input another label. Keep one.")

    with journal.database.writing() as connection:
        found = _inputs(journal, connection, labelled)
        numbers = [x.number for x in found]
        given = journal.translation(connection).checked(numbers, given)
        labels = one_for_each(numbers, given, refusal)
        added = sum(as_late(connection, one) for one in found)
        applied = review(journal, connection, labels, LATE_AUTHOR)
    return replace(applied, not_queued=added, unanswered=len(rows) - len(labelled))


def _column(values: Any, name: str) -> list[Any]:
    if hasattr(values, "columns"):
        raise ArgumentError(f"Give the {name} as one column, and not as a whole table.")
    return as_list(values, name)


def _spelt(value: Any) -> str:
    return "" if samples.is_gap(value) else samples.spelt(value)


def _inputs(journal: Journal, connection: Connection, rows: Sequence[Outcome]) -> list[Identity]:
    """The one record that each row is about."""
    numbers = {row.record: sheets.record_number(row.record) for row in rows if row.record.strip()}
    by_number = identities.by_number(connection, filter(None, numbers.values()))
    records = {x.number: x for x in by_number}
    typed = {x for row in rows if row.record not in numbers for x in (row.id, row.id.strip())}
    by_id = identities.by_bare_id(connection, typed)
    names = segments.names(connection)

    def chosen(row: Outcome) -> Identity:
        if row.record in numbers:
            if (found := records.get(numbers[row.record] or 0)) is None:
                raise row.refusal(f'the journal {journal.path} has no record "{row.record:.40}".')
            if row.id and identities.bare(row.id) != identities.bare(found.id):
                raise row.refusal(
                    f'the record {found.number} has the id "{found.id!s:.100}", not '
                    f'"{row.id:.100}". If that column has other numbers, name the ids with ',
                    Option("id_column"),
                    ".",
                )
            return found
        if not (alike := by_id[identities.bare(row.id)]):
            raise row.refusal(
                f'the journal {journal.path} has no input with the id "{row.id:.100}". It was '
                "never recorded, or was erased, or has made room for newer ones. A spreadsheet may "
                "also have changed the id. Correct it, or leave it out."
            )
        return _only(row, [x for x in alike if str(x.id) == row.id] or alike, names)

    return list(map(chosen, rows))


def _only(row: Outcome, alike: Sequence[Identity], names: dict[int, str]) -> Identity:
    """A label on the wrong input would do more harm than a refusal."""
    if not any(x.own for x in alike) or any(x.own is None for x in alike):
        raise row.refusal(
            f"the id {row.id:.100} {'is' if all(x.own is False for x in alike) else 'may be'} a "
            "position, which means another input in every batch. Give the record numbers from "
            "assess as ",
            _BY_RECORD,
            ", or give the inputs ids of their own.",
        )
    own = [x for x in alike if x.own]
    own = [x for x in own if x.stored["detector"]] or own
    if row.segment.strip():
        wanted = loose(row.segment)
        had = {x.number: names[int(x.stored["segment"])] for x in own}
        inside = [x for x in own if had[x.number] == row.segment]
        inside = inside or [x for x in own if loose(had[x.number]) in (wanted, "")]
        if not inside:
            raise row.refusal(
                f'the id "{row.id:.100}" was recorded for the segment {some(had.values())}, '
                f'not "{row.segment:.100}". Correct it, or leave it out.'
            )
        own = inside
    if len(own) > 1:
        raise row.refusal(
            f'the records {some(x.number for x in own)} all have the id "{row.id:.100}", with '
            "different contents or segments. Say which one is meant, with ",
            Either("segment=", 'a column "segment"'),
            " or with ",
            _BY_RECORD,
            ".",
        )
    return own[0]

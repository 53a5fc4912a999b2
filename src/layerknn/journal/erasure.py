"""What the journal has of some inputs, and its deletion from every byte of the file."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from layerknn.core.errors import ArgumentError, Either, Error, some
from layerknn.journal import database, identities, payloads, segments
from layerknn.journal.database import LISTED, Connection, listed, setting
from layerknn.journal.journal import Journal
from layerknn.store.manifest import GROUP_END

_TABLES = (
    "records",
    "named",
    "items",
    "samples",
    "cells",
    "observations",
    "leases",
    "decisions",
    "skipped",
    "answers",
    "seconds",
    "informed",
    "proposals",
    "replies",
    "outbox",
)


@dataclass(frozen=True, eq=False)
class Trace:
    """A record, with what may tell its input elsewhere.

    Attributes:
        id: None unless it is the input's own.
        earlier: Whether another model judged it, so that this one may have been trained on it.
        answered: Whether it is among the reviews.
        preview: The small one. It may be empty.
        text: The whole one, or else nothing.
        vectors: This model's by layer, as `payloads.one_each` gives them, if the journal has them.
    """

    number: int
    id: str | None
    earlier: bool
    answered: bool = False
    preview: bytes = b""
    text: str = ""
    vectors: dict[str, np.ndarray] | None = None


def numbers_of(journal: Journal, ids: Sequence[int | str]) -> list[int]:
    """The records of the inputs with these ids of their own. Refuses what may be a position."""
    with journal.database.reading() as connection:
        found = identities.by_id(connection, ids)
    # An attempt that was cut short may have deleted the inputs whose own ids these were.
    owned = set(map(str, ids)) if unfinished(journal) else {str(x.id) for x in found if x.own}
    for doubtful in found:
        if doubtful.own is None or str(doubtful.id) not in owned:
            numbers = [x.number for x in found if str(x.id) == str(doubtful.id)]
            raise ArgumentError(
                f"The id {doubtful.id} {'may be' if doubtful.own is None else 'is'} a position, "
                f"which means another input in every batch. The records {some(numbers)} show it. "
                "Nothing was erased. Choose among them with ",
                Either("records=", "--records"),
                ".",
            )
    return [x.number for x in found if x.own]


def traces(journal: Journal, numbers: Iterable[int]) -> list[Trace]:
    """Of those of `numbers` that exist."""
    with journal.database.reading() as connection:
        found = identities.by_number(connection, numbers)
        rows = connection.execute(
            "SELECT number, label IS NOT NULL, coalesce(thumbnail, preview, x''), "
            "CASE WHEN is_file = 0 THEN source END, "
            "CASE WHEN model IN (?, ?) THEN vectors END FROM items "
            "LEFT JOIN samples USING (number) LEFT JOIN observations USING (number) "
            f"WHERE number IN {LISTED}",
            (journal.model, journal.model + payloads.TRAINED, listed(x.number for x in found)),
        )
        kept = {x[0]: (bool(x[1]), x[2], x[3] or "", x[4] and _vectors(x[4])) for x in rows}
        judges = journal.translation(connection).verdicts(x.verdict for x in found)["detector"]
        own = {x.number for x in journal.detectors() if x.model == journal.model}
    return [
        Trace(x.number, str(x.id) if x.own else None, judge not in own, *kept.get(x.number, ()))
        for x, judge in zip(found, judges.tolist(), strict=True)
    ]


def erased(journal: Journal, numbers: Iterable[int]) -> list[int]:
    """Those of `numbers`, which were items once, that are gone. Only an erasure deletes an item."""
    with journal.database.reading() as connection:
        last, numbers = setting(connection, "last_record"), list(numbers)
        query = f"SELECT number FROM items WHERE number IN {LISTED}"
        kept = {row[0] for row in connection.execute(query, [listed(numbers)])}
    return [int(x) for x in numbers if x <= last and x not in kept]


def unfinished(journal: Journal) -> bool:
    """Whether an erasure was cut short before the file was free of it."""
    with journal.database.reading() as connection:
        return bool(setting(connection, "erasing"))


def delete(journal: Journal, numbers: Sequence[int], row_ids: Collection[str]) -> None:
    """Deletes these records, and the ids of removed rows from other items' neighbours.

    Their bytes stay in the file until `finish`.
    """
    with journal.database.writing(moved=True) as connection:
        delete_rows(connection, numbers)
        journal.translation(connection).release(LISTED, [listed(numbers)])
        segments.drop_unused(connection)
        if row_ids:
            _forget_neighbours(connection, row_ids)
        # It counts as a change, so that `learn` in any run that shares the journal looks again.
        database.put(connection, "erasing", database.count_on(connection, "last_change", 1))


def delete_rows(connection: Connection, numbers: Sequence[int]) -> None:
    for table in _TABLES:
        connection.execute(f"DELETE FROM {table} WHERE number IN {LISTED}", [listed(numbers)])


def finish(journal: Journal) -> None:
    """Leaves nothing in the file or its log of what was deleted."""
    with journal.database.reading() as connection:
        change = setting(connection, "erasing")
    if not change:
        return
    if not journal.database.scrub():
        raise Error(
            f"The erasure is not finished. Another program keeps reading {journal.path}, whose "
            "files still hold the erased inputs. Close that program, and erase them again."
        )
    with journal.database.writing(moved=True) as connection:
        if setting(connection, "erasing") == change:  # Or another erasure has begun meanwhile.
            database.put(connection, "erasing", 0)


def _vectors(packed: bytes) -> dict[str, np.ndarray]:
    return {layer: payloads.one_each(x)[0] for layer, x in payloads.stacked([packed]).items()}


def _forget_neighbours(connection: Connection, row_ids: Collection[str]) -> None:
    gone, changed = set(row_ids), []
    for number, packed in connection.stream("SELECT number, evidence FROM observations"):
        arrays, found = payloads.unpack(packed), False
        of_words = arrays.keys() & {f"{payloads.PARTS}ids"}
        for name in ("ids", *of_words):
            ids = arrays[name].ravel().tolist()
            # A word's id begins with that of its text.
            inputs = [x.rpartition(GROUP_END)[0] for x in ids] if of_words else ids
            if not gone.isdisjoint(inputs):
                marked = np.reshape([x in gone for x in inputs], arrays[name].shape)
                arrays[name], found = np.where(marked, "", arrays[name]), True
        if found:
            changed.append((payloads.pack(arrays), number))
    connection.executemany("UPDATE observations SET evidence = ? WHERE number = ?", changed)

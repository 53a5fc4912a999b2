"""Removes every trace of some inputs, from the journal and from the rows that `learn` made."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from layerknn.core.errors import ArgumentError, Either, some, warn
from layerknn.detector.detector import Detector
from layerknn.journal import payloads
from layerknn.journal.database import LISTED, listed
from layerknn.journal.journal import Journal
from layerknn.journal.schema import VERDICT
from layerknn.learning import cursor, learn
from layerknn.learning.cursor import LearnCursor
from layerknn.learning.refit import Refit
from layerknn.learning.row_edits import Edit, stored_labels
from layerknn.repository import Repository
from layerknn.store import attachments
from layerknn.store.transaction import Transaction

_TABLES = ("records", "items", *payloads.TABLES, "leases", "decisions", "skipped")


@dataclass(frozen=True)
class Erased:
    """How many records went from the journal, and how many rows from the repository."""

    records: int
    rows: int


def numbers_of(journal: Journal, wanted: Iterable[int | str], column: str = "id") -> list[int]:
    """The records with these values of `column`. An integer id is the same as its digits."""
    given = list(wanted)
    spellings = [*map(str, given), *(x for x in map(_whole, given) if x is not None)]
    query = " UNION ".join(
        f"SELECT number, {column}, verdict FROM {table} WHERE {column} IN {LISTED}"
        for table in ("records", "items")
    )
    with journal.database.reading() as connection:
        found = connection.execute(query, [listed(spellings)] * 2).fetchall()
    present = {str(row[1]) for row in found}
    if absent := [name for name in given if str(name) not in present]:
        what = "input with the id" if column == "id" else "record"
        if not found:
            raise ArgumentError(f"The journal has no {what} {some(absent)}. Nothing was erased.")
        warn(f"The journal has no {what} {some(absent)}.")
    if column == "id":
        _refuse_positions(found)
    return sorted(row[0] for row in found)


def erase(folder: Repository, journal: Journal, numbers: list[int]) -> Erased:
    """The rows go first, so that after a crash the journal still says what is left to erase."""
    identity = journal.identity()
    # Under the writers' lock, no `learn` can store these inputs between the two steps.
    with folder._transaction() as change:
        folder._check_current()
        progress = LearnCursor.of(folder, identity)
        edit = Edit(remove=sorted(stored_labels(folder, progress).keys() & set(numbers)))
        if edit:
            edit.apply(change, folder, journal, progress)
            _keep_guarantees(change, folder, journal, progress)
            change.checkpoint()
        with journal.database.writing() as connection:
            for table in _TABLES:
                query = f"DELETE FROM {table} WHERE number IN {LISTED}"
                connection.execute(query, [listed(numbers)])
    if edit:
        folder._prepare()
    if not journal.database.scrub():
        warn(
            f"Another process is reading the journal, so {journal.path}-wal may hold a copy of the "
            "erased inputs until all processes have closed it."
        )
    return Erased(len(numbers), len(edit.remove))


def _keep_guarantees(
    change: Transaction, folder: Repository, journal: Journal, progress: LearnCursor
) -> None:
    """Fits and calibrates again in the same commit, since any change of the rows voids them."""
    digest = None
    if file := folder._detector_file:
        plan = Refit.planned(folder, journal, Detector.load(file), progress, None)
        new, _ = plan.carried_out(Repository(change.staged()), {})
        learn.warn_if_waiting(new, plan)
        change.attach(attachments.DETECTOR, new.save)
        plan.progress.keep(change.metadata, journal.identity())
        digest = new._digest
    cursor.advance(change.metadata, detector=digest, undo=False)


def _refuse_positions(found: list[tuple[int, int | str, bytes]]) -> None:
    """Inputs without ids go by their position, which means another input in every call."""
    places = Counter(
        name
        for number, name, verdict in found
        if name == number - int(np.frombuffer(verdict, VERDICT)["call"][0])
    )
    if repeated := [name for name, count in places.items() if count > 1]:
        raise ArgumentError(
            f"The id {repeated[0]} is a position, which the records "
            f"{some(sorted(row[0] for row in found if row[1] == repeated[0]))} have in different "
            "batches. Nothing was erased. Choose among them with ",
            Either("records=", "--records"),
            ".",
        )


def _whole(name: int | str) -> int | None:
    try:
        number = int(name)
    except ValueError:
        return None
    return number if str(number) == str(name) and -(2**63) <= number < 2**63 else None

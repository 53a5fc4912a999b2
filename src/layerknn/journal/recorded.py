"""What the journal has of single records: the verdict that was served, and any answer since."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerknn.detector.guarantees import Guarantees
from layerknn.journal import identities, segments
from layerknn.journal.database import LISTED, Connection, listed
from layerknn.journal.journal import Journal
from layerknn.journal.schema import VERDICT

_SELECT = (
    "SELECT number, own.id, own.verdict, content IS NOT NULL, coalesce(problem, ''), label, "
    "coalesce(disputed, 0) FROM"
)
_LISTED = f"LEFT JOIN named USING (number) WHERE number IN {LISTED}"
_RECORDS = f"{_SELECT} records AS own LEFT JOIN items USING (number) {_LISTED}"
_ITEMS = f"{_SELECT} items AS own {_LISTED}"


@dataclass(frozen=True)
class Recorded:
    """One record, with the fields of an `Assessment` as they were when it was judged.

    Attributes:
        id: None if the input had none. Its position could be taken for another input's id.
        time: When the input arose, in seconds since 1970.
        label: The answer that counts. None while there is none, or while it is `disputed`.
        reviewer, answered: Who gave the newest answer, and when.
    """

    number: int
    id: int | str | None
    segment: str
    time: float
    answer: Any
    accepted: bool
    needs_review: bool
    answer_error_probability: float
    problem: str
    label: Any
    disputed: bool
    reviewer: str | None
    answered: float | None


def by_number(journal: Journal, numbers: Iterable[int]) -> dict[int, Recorded]:
    """Those of `numbers` that exist."""
    with journal.database.reading() as connection:
        return read(journal, connection, numbers)


def read(journal: Journal, connection: Connection, numbers: Iterable[int]) -> dict[int, Recorded]:
    """As `by_number`, within a transaction."""
    wanted = set(numbers)
    rows = connection.execute(_RECORDS, [listed(wanted)]).fetchall()
    if len(rows) < len(wanted):  # An item stays when its record makes room for newer ones.
        rows += connection.execute(_ITEMS, [listed(wanted - {x[0] for x in rows})]).fetchall()
    translation = journal.translation(connection)
    verdicts = translation.verdicts(row[2] for row in rows)
    fields = "detector", "segment", "time", "accepted", "answer_error"
    judges, places, times, passed, doubts = (verdicts[x].tolist() for x in fields)
    answers = translation.legend(verdicts["answer"]).labels(verdicts["answer"]).tolist()
    budgeted, names = _budgeted(connection, set(judges)), _segments(connection, set(places))
    given = {row[0]: row[5] for row in rows if row[5] is not None and not row[6]}
    labels = (
        dict(zip(given, translation.labels([*given.values()]).tolist(), strict=True))
        if given
        else {}
    )
    authors = _authors(connection, [row[0] for row in rows if row[5] is not None])
    ids = [None if x.own is False else x.id for x in identities.of_rows(connection, rows)]
    return {
        number: Recorded(
            number,
            ids[at],
            names[places[at]],
            times[at],
            answers[at],
            passed[at] and judges[at] in budgeted,
            not passed[at],
            doubts[at],
            problem,
            labels.get(number),
            bool(disputed),
            *authors.get(number, (None, None)),
        )
        for at, (number, *_, problem, _label, disputed) in enumerate(rows)
    }


def oldest_open(journal: Journal) -> float | None:
    """When the item was queued that has been open the longest, if any is open."""
    with journal.database.reading() as connection:
        found = connection.execute(
            "SELECT queued, verdict FROM items INDEXED BY open_items WHERE label IS NULL "
            "ORDER BY coalesce(queued, 0), number LIMIT 1"
        ).fetchone()
    # The items of a pool, and those of format 1, were queued at the time of their verdicts.
    return found and (found[0] or float(np.frombuffer(found[1], VERDICT)["time"][0]))


def _budgeted(connection: Connection, detectors: set[int]) -> set[int]:
    """Without a budget, a verdict's `accepted` only says that the input needed no review."""
    query = f"SELECT detector, arguments FROM guarantees WHERE detector IN {LISTED}"
    rows = connection.execute(query, [listed(detectors)])
    return {number for number, arguments in rows if _has_budget(json.loads(arguments))}


def _has_budget(arguments: dict[str, Any]) -> bool:
    known = arguments.keys() & Guarantees.__dataclass_fields__.keys()
    return Guarantees(**{name: arguments[name] for name in known}).budgeted


def _segments(connection: Connection, numbers: set[int]) -> dict[int, str]:
    query = f"SELECT number, name FROM segments WHERE number IN {LISTED}"
    named = connection.execute(query, [listed(numbers)]) if numbers - {segments.NONE} else ()
    return {segments.NONE: "", **dict(named)}


def _authors(connection: Connection, numbers: list[int]) -> dict[int, tuple[str, float]]:
    query = f"SELECT number, reviewer, time FROM answers WHERE number IN {LISTED} ORDER BY action"
    rows = connection.execute(query, [listed(numbers)]) if numbers else ()
    return {number: (reviewer, time) for number, reviewer, time in rows}

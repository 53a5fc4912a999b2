"""A reviewer's decisions: which items each may touch, and which kind of action it becomes.

Each is stored once, so a `key` that was used before changes nothing.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from layerknn.journal import actions, leases
from layerknn.journal.database import LISTED, Connection, listed
from layerknn.journal.payloads import Translation


@dataclass(frozen=True)
class Decision:
    """The items that a decision answered, and who had been first with those it came `late` for."""

    answered: list[int]
    late: dict[int, str]


@dataclass(frozen=True)
class Choice:
    """A reviewer's label for some items. `proposal` names a class that the run lacks."""

    numbers: Collection[int]
    label: Any
    reviewer: str
    key: str
    proposal: str = ""


def answer(
    connection: Connection,
    translation: Translation,
    choice: Choice,
    bulk: bool,
    second_share: float,
) -> Decision:
    """What `Queue.decide` does."""
    if (action := actions.serial_of(connection, choice.key)) is None:
        query = f"SELECT number, spot_check, label FROM items WHERE number IN {LISTED}"
        rows = connection.execute(query, [listed(choice.numbers)]).fetchall()
        together = bulk or len(choice.numbers) > 1
        before = {number: label for number, spot, label in rows if not (spot and together)}
        query = f"SELECT 1 FROM informed WHERE number IN {LISTED} AND reviewer = ?"
        knows = connection.execute(query, (listed(before), choice.reviewer)).fetchone()
        kind = actions.INFORMED if knows else actions.BLIND
        action = _store(connection, translation, choice, kind, before)
        first = [number for number, label in before.items() if label is None]
        leases.draw_seconds(connection, first, second_share)
    return Decision(actions.numbers_of(connection, action), _late(connection, action))


def change(
    connection: Connection, translation: Translation, choice: Choice, ruling: bool
) -> Decision:
    """What `Queue.change` does."""
    if (action := actions.serial_of(connection, choice.key)) is None:
        query = f"SELECT number, spot_check, label, verdict FROM items WHERE number IN {LISTED}"
        rows = connection.execute(query, [listed(choice.numbers)]).fetchall()
        codes = translation.verdicts(row[3] for row in rows)["answer"]
        served = translation.legend(codes).labels(codes)
        numbers = [
            number
            for (number, spot, was, _), given in zip(rows, served, strict=True)
            if not (spot and len(choice.numbers) > 1 and (was is None or given == choice.label))
        ]
        kind = actions.RULING if ruling else actions.INFORMED
        action = _store(connection, translation, choice, kind, numbers)
    return Decision(actions.numbers_of(connection, action), {})


def skip(
    connection: Connection, translation: Translation, number: int, reviewer: str, key: str
) -> None:
    if actions.serial_of(connection, key) is None:
        query = "SELECT number FROM items WHERE number = ?"
        labels = dict.fromkeys(row[0] for row in connection.execute(query, [number]))
        kind = actions.BLIND if leases.among(connection, labels) else actions.PASS
        actions.store(connection, translation, key, reviewer, kind, labels)


def _store(
    connection: Connection,
    translation: Translation,
    choice: Choice,
    kind: str,
    numbers: Collection[int],
) -> int:
    numbers = list(numbers)
    given = translation.checked(numbers, [choice.label] * len(numbers))
    labels = dict(zip(numbers, translation.encoded(numbers, given).tolist(), strict=True))
    action = actions.store(connection, translation, choice.key, choice.reviewer, kind, labels)
    if choice.proposal:
        query = "INSERT INTO proposals (number, action, name) VALUES (?, ?, ?)"
        connection.executemany(query, ((x, action, choice.proposal) for x in numbers))
    return action


def _late(connection: Connection, action: int) -> dict[int, str]:
    """Who had answered the action's items before, unless it was the second answer asked for."""
    rows = connection.execute(
        "SELECT own.number, other.reviewer FROM answers AS own "
        "CROSS JOIN answers AS other ON other.number = own.number AND other.action < own.action "
        "WHERE own.action = ? AND NOT EXISTS (SELECT 1 FROM seconds "
        "WHERE seconds.number = own.number AND seconds.reviewer = own.reviewer) "
        "ORDER BY other.action DESC",
        [action],
    )
    return dict(rows)

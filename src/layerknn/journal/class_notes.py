"""What people write about classes: a lead's guidance, and reviewers' proposals of new ones."""

from collections import defaultdict
from dataclasses import dataclass

from layerknn.core.classes import UNKNOWN
from layerknn.core.wording import loose
from layerknn.journal import database
from layerknn.journal.journal import Journal


@dataclass(frozen=True)
class Proposal:
    """A name for a class, and the items that were answered "none of these" with it."""

    name: str
    numbers: list[int]
    reviewers: list[str]


def numbers(journal: Journal, count: int) -> tuple[list[int], list[int]]:
    """The journal's number for each of the run's classes, and the class of each of its numbers.

    Unlike an index, a number keeps its meaning through renames and merges.
    """
    with journal.database.writing(durable=False) as connection:
        translation = journal.translation(connection, writing=True)
    indices = range(count) if translation.to_run is None else translation.to_run.tolist()
    return translation.inward(range(count)).tolist(), list(indices)


def guidance(journal: Journal) -> dict[int, str]:
    """The line of each class that has one. A merged one has that of its first part."""
    with journal.database.reading() as connection:
        translation = journal.translation(connection)
        rows = connection.execute("SELECT class, line FROM guidance ORDER BY class").fetchall()
    lines: dict[int, str] = {}
    for number, line in rows:
        label = int(translation.outward(number))
        if label >= 0 and (label not in lines or translation.inward(label) == number):
            lines[label] = line
    return {label: line for label, line in lines.items() if line}


def guidance_version(journal: Journal) -> int:
    """Differs after each `guide`."""
    with journal.database.reading() as connection:
        return database.setting(connection, "last_guidance")


def guide(journal: Journal, label: int, line: str) -> None:
    """Sets a class's line of guidance. An empty one removes it."""
    with journal.database.writing() as connection:
        number = int(journal.translation(connection, writing=True).inward(label))
        connection.execute(database.replacing("guidance", "class", "line"), (number, line))
        database.count_on(connection, "last_guidance", 1)


def proposals(journal: Journal) -> list[Proposal]:
    """Those whose answers still count, the largest first. Spellings of one name are one."""
    with journal.database.reading() as connection:
        rows = connection.execute(
            "SELECT name, number, reviewer FROM proposals "
            "CROSS JOIN answers USING (action, number) CROSS JOIN items USING (number) "
            "WHERE items.label = ? ORDER BY action, number",
            [UNKNOWN],
        ).fetchall()
    alike = defaultdict(list)
    for row in rows:
        alike[loose(row[0])].append(row)
    found = [
        Proposal(group[0][0], sorted({x[1] for x in group}), sorted({x[2] for x in group}))
        for group in alike.values()
    ]
    return sorted(found, key=lambda proposal: -len(proposal.numbers))


def decline(journal: Journal, name: str) -> None:
    """Drops a proposal. Its items keep their answer "none of these"."""
    with journal.database.writing() as connection:
        names = connection.execute("SELECT DISTINCT name FROM proposals").fetchall()
        spellings = [row for row in names if loose(row[0]) == loose(name)]
        connection.executemany("DELETE FROM proposals WHERE name = ?", spellings)

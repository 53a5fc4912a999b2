"""The answers that people gave: the search among them, the disputes, and the blind pairs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerknn.journal import actions, schema
from layerknn.journal.database import LISTED, Connection, listed
from layerknn.journal.journal import Journal
from layerknn.journal.payloads import Translation


@dataclass(frozen=True)
class GivenAnswer:
    """One person's newest answer to an item. It `stands` unless a later ruling replaced it."""

    reviewer: str
    label: Any
    time: float
    stands: bool


@dataclass(frozen=True)
class Case:
    """An answered item, with the label that counts and each person's answer, oldest first."""

    number: int
    label: Any
    disputed: bool
    answers: tuple[GivenAnswer, ...]


@dataclass(frozen=True)
class Search:
    """What an answer must match. None and the empty text match any.

    Attributes:
        text: Words that the input's id, text, path or cells all hold, whatever the case or accents.
        label: A class that the answer has.
        since, until: In seconds since 1970.
        after: The `place` of the last answer on the page before.
        numbers: The only items to look at.
    """

    text: str = ""
    label: int | None = None
    reviewer: str | None = None
    since: float | None = None
    until: float | None = None
    after: tuple[int, int] | None = None
    numbers: Sequence[int] | None = None


@dataclass(frozen=True)
class Found:
    """The answer of `reviewer` in `case`."""

    place: tuple[int, int]
    reviewer: str
    case: Case


@dataclass(frozen=True)
class Pair:
    """Two people's answers to one item, the second given without knowing the first.

    Attributes:
        accepted: Whether the item was an accepted answer, and so a spot check.
        settled: The label that a third person has ruled since, if one has.
    """

    reviewers: tuple[str, str]
    labels: tuple[Any, Any]
    accepted: bool = False
    settled: Any = None


def search(journal: Journal, wanted: Search, viewer: str, count: int) -> list[Found]:
    """The newest `count` answers that match.

    Second answers stay blind: an item that `viewer` has in hand for one is left out, and none that
    they are shown is handed to them afterwards.
    """
    with journal.database.reading() as connection:
        translation = journal.translation(connection)
        terms = _terms(wanted, translation)
        rows = connection.execute(
            "SELECT action, number, reviewer FROM answers WHERE number NOT IN "
            "(SELECT number FROM seconds WHERE wanted = 1 AND reviewer = ? AND held > ?) "
            + "".join(f"AND {term} " for term, _ in terms)
            + "ORDER BY action DESC, number DESC LIMIT ?",
            (viewer, connection.now(), *(x for _, values in terms for x in values), count),
        ).fetchall()
        cases = _cases(connection, translation, (row[1] for row in rows))
        others = [x for x, y in cases.items() if any(z.reviewer != viewer for z in y.answers)]
        query = f"SELECT number FROM seconds WHERE number IN {LISTED}"
        revealed = [(viewer, row[0]) for row in connection.execute(query, [listed(others)])]
    if revealed:
        with journal.database.writing(durable=False) as connection:
            query = "INSERT INTO informed (reviewer, number) VALUES (?, ?) ON CONFLICT DO NOTHING"
            connection.executemany(query, revealed)
    return [Found((action, number), name, cases[number]) for action, number, name in rows]


def reviewers(journal: Journal) -> list[str]:
    """The names under which answers were given."""
    with journal.database.reading() as connection:
        query = "SELECT DISTINCT reviewer FROM answers ORDER BY reviewer"
        return [row[0] for row in connection.execute(query)]


def disputes(journal: Journal, count: int) -> list[Case]:
    """The first `count` items whose standing answers differ, oldest first."""
    with journal.database.reading() as connection:
        query = "SELECT number FROM items WHERE disputed = 1 ORDER BY changed, number LIMIT ?"
        numbers = [row[0] for row in connection.execute(query, [count])]
        cases = _cases(connection, journal.translation(connection), numbers)
    return [cases[number] for number in numbers]


def disputed(journal: Journal) -> int:
    """How many items wait for a lead to settle them."""
    with journal.database.reading() as connection:
        return connection.execute("SELECT count(*) FROM items WHERE disputed = 1").fetchone()[0]


def reconsider(journal: Journal) -> None:
    """Ends the disputes between classes that have been merged."""
    if disputed(journal):
        with journal.database.writing() as connection:
            rows = connection.execute("SELECT number FROM items WHERE disputed = 1").fetchall()
            actions.recount(connection, journal.translation(connection), (x for (x,) in rows))


def pairs(journal: Journal, most: int) -> list[Pair]:
    """The pairs of the `most` newest items that two people answered.

    One step that answered many items gives one pair, since its items stand or fall together.
    """
    with journal.database.reading() as connection:
        translation = journal.translation(connection)
        rows = connection.execute(
            "SELECT number, verdict FROM items WHERE number IN (SELECT number FROM answers "
            "GROUP BY number HAVING count(*) > 1 ORDER BY number DESC LIMIT ?) ORDER BY number",
            [most],
        ).fetchall()
        logs = actions.entries(connection, (row[0] for row in rows))
        accepted, found = translation.verdicts(row[1] for row in rows)["accepted"].tolist(), {}
        meant = _meanings(translation, logs.values())
    for (number, _), was_accepted in zip(rows, accepted, strict=True):
        log = [x for x in logs[number] if x.label is not None]
        at = next(at for at, x in enumerate(log) if x.reviewer != log[0].reviewer)
        first, second = log[at - 1 : at + 1]
        if second.kind == actions.BLIND:
            names, last = (first.reviewer, second.reviewer), log[-1]
            one, other, ruled = (meant[x.label] for x in (first, second, last))
            neutral = last.kind == actions.RULING and last.reviewer not in names
            found[second.action] = Pair(
                names, (one, other), was_accepted, ruled if neutral else None
            )
    return list(found.values())


def _terms(wanted: Search, translation: Translation) -> list[tuple[str, Sequence[Any]]]:
    """The conditions of a search, each with its values."""
    terms: list[tuple[str, Sequence[Any]]] = [
        (term, [value])
        for term, value in [
            # Through its index, a rare word of a busy reviewer takes longer than reading all.
            ("reviewer || '' = ?", wanted.reviewer),
            ("time >= ?", wanted.since),
            ("time < ?", wanted.until),
        ]
        if value is not None
    ]
    if wanted.numbers is not None:
        terms.append((f"number IN {LISTED}", [listed(wanted.numbers)]))
    if wanted.after:
        terms.append(("(action, number) < (?, ?)", wanted.after))
    if (label := wanted.label) is not None:
        merged = label >= 0 and translation.to_run is not None
        own = np.flatnonzero(translation.to_run == label).tolist() if merged else [label]
        terms.append((f"label IN {LISTED}", [listed(translation.having(own))]))
    # The page writes an id as #id.
    for word in schema.folded(wanted.text).removeprefix("#").split():
        literal = word.replace("!", "!!").replace("%", "!%")
        terms.append(("words LIKE ? ESCAPE '!'", [f"%{literal}%"]))
    return terms


def _cases(
    connection: Connection, translation: Translation, numbers: Iterable[int]
) -> dict[int, Case]:
    logs, cases = actions.entries(connection, numbers), {}
    meant = _meanings(translation, logs.values())
    query = f"SELECT number, label, disputed FROM items WHERE number IN {LISTED}"
    for number, label, in_dispute in connection.execute(query, [listed(logs)]):
        standing = actions.standing(logs[number])
        given = tuple(
            GivenAnswer(x.reviewer, meant[x.label], x.time, x in standing)
            for x in actions.latest(logs[number])
        )
        cases[number] = Case(number, meant[label], bool(in_dispute), given)
    return cases


def _meanings(translation: Translation, logs: Iterable[list[actions.Entry]]) -> dict[Any, Any]:
    """The run's label for each one that is stored in these logs."""
    stored = list({x.label for log in logs for x in log if x.label is not None})
    return dict(zip(stored, translation.labels(stored).tolist(), strict=True))

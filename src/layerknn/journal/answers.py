"""The log of what people did with items, the label that follows from it, and its readers.

Each action has a key, so that sending it twice does no harm, and none is ever overwritten. An item
has one standing answer for each person, and a ruling takes the place of all before it. If those
answers differ, the item is disputed. Its label is then the one of them that is worst for the
budgets, which for an accepted input is always one that differs from the served answer.

`recount` alone writes what follows from the log. The log's labels are the stored integers.
"""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from layerknn.journal import database, guarantees, schema
from layerknn.journal.database import LISTED, Connection, listed
from layerknn.journal.journal import Journal
from layerknn.journal.translation import Translation

# The kinds of action. The first two are one person's word, given without or with knowledge of
# another's. `PASS` skips an item that has an answer already.
BLIND, INFORMED, RULING, PASS = "blind", "informed", "ruling", "pass"
# Puts an item's question again. What was done with it before stays in the log, but does not count.
REOPENING = "reopening"


class Entry(NamedTuple):
    """What one action did with one item. A skip has no label."""

    action: int
    reviewer: str
    kind: str
    time: float
    label: int | None


def serial_of(connection: Connection, key: str) -> int | None:
    found = connection.execute("SELECT serial FROM actions WHERE key = ?", [key]).fetchone()
    return found and found[0]


def numbers_of(connection: Connection, action: int) -> list[int]:
    query = "SELECT number FROM decisions WHERE action = ? ORDER BY number"
    return [row[0] for row in connection.execute(query, [action])]


def entries(connection: Connection, numbers: Iterable[int]) -> dict[int, list[Entry]]:
    """What has been done with each item since any reopening and not undone, oldest first."""
    found = defaultdict(list)
    rows = connection.execute(
        "SELECT number, action, reviewer, kind, time, label FROM decisions "
        f"CROSS JOIN actions ON serial = action WHERE number IN {LISTED} AND undone = 0 "
        "ORDER BY number, action",
        [listed(numbers)],
    )
    for number, *entry in rows:
        found[number].append(Entry(*entry))
        if found[number][-1].kind == REOPENING:
            found[number].clear()
    return found


def latest(log: Sequence[Entry]) -> list[Entry]:
    """Each person's newest answer, oldest first."""
    return sorted({x.reviewer: x for x in log if x.label is not None}.values())


def standing(log: Sequence[Entry]) -> list[Entry]:
    """Those of the `latest` answers that no ruling has replaced."""
    ruled = max((x.action for x in log if x.kind == RULING and x.label is not None), default=0)
    return [x for x in latest(log) if x.action >= ruled]


def store(
    connection: Connection,
    translation: Translation,
    key: str,
    reviewer: str,
    kind: str,
    labels: Mapping[int, int | None],
) -> int:
    """Stores one action, and returns its serial number. The label None skips an item."""
    skipped = [x for x, label in labels.items() if label is None and kind != REOPENING]
    (action,) = connection.execute(
        "INSERT INTO actions (serial, key, reviewer, time, kind) "
        "VALUES ((SELECT coalesce(max(serial), 0) + 1 FROM actions), ?, ?, ?, ?) RETURNING serial",
        (key, reviewer, connection.now(), kind),
    ).fetchone()
    connection.executemany(
        "INSERT INTO decisions (number, action, label) VALUES (?, ?, ?)",
        ((x, action, y) for x, y in labels.items()),
    )
    connection.executemany(
        "INSERT INTO skipped (reviewer, number) VALUES (?, ?) ON CONFLICT DO NOTHING",
        ((reviewer, number) for number in skipped),
    )
    connection.execute(f"DELETE FROM leases WHERE number IN {LISTED}", [listed(labels)])
    recount(connection, translation, labels)
    return action


def withdraw(connection: Connection, translation: Translation, action: int) -> None:
    """Leaves each of the action's items as if it had not happened."""
    query = "UPDATE actions SET undone = 1 WHERE serial = ? AND undone = 0"
    if connection.execute(query, [action]).rowcount:
        connection.execute(
            "DELETE FROM skipped WHERE (reviewer, number) IN (SELECT reviewer, number "
            "FROM decisions JOIN actions ON serial = action WHERE action = ? AND label IS NULL)",
            [action],
        )
        recount(connection, translation, numbers_of(connection, action))


def reopen(connection: Connection, translation: Translation, numbers: Iterable[int]) -> None:
    """Opens answered items as if they were new."""
    store(connection, translation, uuid.uuid4().hex, "", REOPENING, dict.fromkeys(numbers))


def restore(connection: Connection, translation: Translation, numbers: Iterable[int]) -> list[int]:
    """Takes back the last reopening of those items that are still open, and returns them."""
    rows = connection.execute(
        "SELECT number, max(action) FROM decisions CROSS JOIN actions ON serial = action "
        f"CROSS JOIN items USING (number) WHERE number IN {LISTED} AND kind = ? "
        "AND items.label IS NULL GROUP BY number",
        (listed(numbers), REOPENING),
    ).fetchall()
    if restored := [row[0] for row in rows]:
        connection.executemany("DELETE FROM decisions WHERE number = ? AND action = ?", rows)
        recount(connection, translation, restored)
    return restored


def recount(connection: Connection, translation: Translation, numbers: Iterable[int]) -> None:
    """Brings these items, and their rows in `answers` and `seconds`, in line with the log."""
    numbers, change = list(numbers), database.count_on(connection, "last_change", 1)
    logs, chosen = entries(connection, numbers), [listed(numbers)]
    rows = connection.execute(
        "SELECT number, verdict, label, disputed, changed, id, source, cells FROM items "
        f"LEFT JOIN samples USING (number) LEFT JOIN cells USING (number) WHERE number IN {LISTED}",
        chosen,
    ).fetchall()
    items, answers, seconds = [], [], []
    for number, verdict, was, was_disputed, changed, *texts in rows:
        log, words = logs[number], schema.searchable(*texts)
        label, disputed = _outcome(connection, standing(log), verdict, translation)
        skips = sum(x.label is None and x.kind != PASS for x in log)
        changed = changed if (label, disputed) == (was, was_disputed) else change
        items.append((label, int(disputed), changed, skips, number))
        answers += [(x.action, number, x.reviewer, x.time, x.label, words) for x in latest(log)]
        seconds.append((int(len(latest(log)) == 1), number))
    connection.executemany(
        "UPDATE items SET label = ?, disputed = ?, changed = ?, skips = ? WHERE number = ?", items
    )
    connection.execute(f"DELETE FROM answers WHERE number IN {LISTED}", chosen)
    connection.executemany(
        "INSERT INTO answers (action, number, reviewer, time, label, words) "
        "VALUES (?, ?, ?, ?, ?, ?)",
        answers,
    )
    connection.executemany("UPDATE seconds SET wanted = ? WHERE number = ?", seconds)


def _outcome(
    connection: Connection,
    answers: Sequence[Entry],
    packed: bytes,
    translation: Translation,
) -> tuple[int | None, bool]:
    """The label that counts, and whether it is disputed."""
    labels = [x.label for x in answers]
    if len(set(labels)) < 2:
        return (labels[0] if labels else None), False
    verdict, codes = translation.verdicts([packed])[0], translation.codes(labels)
    stored = guarantees.read(connection, [verdict["detector"]]).values()
    watched = [x for entry in stored for budget in entry.asked.class_miss for x in budget.classes]
    served, classes = np.full(len(codes), verdict["answer"]), translation.outward(watched).tolist()
    legend, wrong = translation.legend(codes, served), codes != served
    if verdict["accepted"]:
        harm = 2 * wrong + legend.misses(codes, served, classes)
    else:  # A budget for a class's misses is helped by each of its inputs that went to a person.
        harm = 2 * ~legend.has(codes, classes) + wrong
    return labels[int(harm.argmax())], len(set(codes.tolist())) > 1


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


def authors(connection: Connection, numbers: Sequence[int]) -> dict[int, tuple[str, float]]:
    """Who gave the newest answer to each of these items, and when."""
    query = f"SELECT number, reviewer, time FROM answers WHERE number IN {LISTED} ORDER BY action"
    rows = connection.execute(query, [listed(numbers)]) if numbers else ()
    return {number: (reviewer, time) for number, reviewer, time in rows}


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
            recount(connection, journal.translation(connection), (x for (x,) in rows))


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
        logs = entries(connection, (row[0] for row in rows))
        accepted, found = translation.verdicts(row[1] for row in rows)["accepted"].tolist(), {}
        meant = _meanings(translation, logs.values())
    for (number, _), was_accepted in zip(rows, accepted, strict=True):
        log = [x for x in logs[number] if x.label is not None]
        at = next(at for at, x in enumerate(log) if x.reviewer != log[0].reviewer)
        first, second = log[at - 1 : at + 1]
        if second.kind == BLIND:
            names, last = (first.reviewer, second.reviewer), log[-1]
            one, other, ruled = (meant[x.label] for x in (first, second, last))
            neutral = last.kind == RULING and last.reviewer not in names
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
    logs, cases = entries(connection, numbers), {}
    meant = _meanings(translation, logs.values())
    query = f"SELECT number, label, disputed FROM items WHERE number IN {LISTED}"
    for number, label, in_dispute in connection.execute(query, [listed(logs)]):
        stand = standing(logs[number])
        given = tuple(
            GivenAnswer(x.reviewer, meant[x.label], x.time, x in stand)
            for x in latest(logs[number])
        )
        cases[number] = Case(number, meant[label], bool(in_dispute), given)
    return cases


def _meanings(translation: Translation, logs: Iterable[list[Entry]]) -> dict[Any, Any]:
    """The run's label for each one that is stored in these logs."""
    stored = list({x.label for log in logs for x in log if x.label is not None})
    return dict(zip(stored, translation.labels(stored).tolist(), strict=True))

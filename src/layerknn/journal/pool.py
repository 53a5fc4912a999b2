"""What the journal keeps of a pool that is being labelled: its rounds, guesses and items.

A pool's item has no record and no detector, and is no spot check. So neither the status nor the
account counts it. Its row in `pool_items` holds nothing of the input, and outlasts an erasure,
since a proof must not forget a draw.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from random import SystemRandom

import numpy as np

from layerknn.core.classes import UNKNOWN
from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import UNASKED
from layerknn.data.previews import Original
from layerknn.journal import answers, database, erasure, payloads, schema
from layerknn.journal.database import LISTED, MIXED, Connection, listed
from layerknn.journal.journal import Journal
from layerknn.journal.schema import NO_LABEL
from layerknn.journal.translation import Translation

GUESS = np.dtype([("label", "<i4"), ("doubt", "<f4"), ("reply", "<i4")])
_NO_GUESS = np.array((UNKNOWN, 0, UNASKED), GUESS)
QUESTION = np.dtype(
    [
        *((name, int) for name in ("number", "position", "round", "classes", "attempt")),
        *((name, float) for name in ("chance", "stake", "doubt")),
        ("label", int),
        *((name, bool) for name in ("queued", "reached", "proposed")),
    ]
)
"""An input that people were asked about. `label` is `NO_LABEL` without an undisputed answer."""
# No input has this digest, so one that is assessed later under the same id gets its own record.
_CONTENT = b"pool"


@dataclass(frozen=True)
class Stage:
    """How far the labelling has come.

    Attributes:
        attempt: That of the proof, or 0 before the first.
        named, classes: How many classes the journal and the run had when that began.
        foreseen: How many inputs will probably follow this round, if that can be told yet.
        closed: Whether `learn` has found the work done.
    """

    round: int = 0
    attempt: int = 0
    named: int = 0
    classes: int = 0
    foreseen: int | None = None
    closed: bool = False


@dataclass(frozen=True, eq=False)
class Offer:
    """Inputs of the pool as the queue needs them.

    Attributes:
        problems: Why each could not be read, or nothing.
        suggestions: The likeliest classes of each, (n, any), which may be none.
        table: Their nearest rows, if there are rows.
    """

    ids: Sequence[int | str]
    originals: Sequence[Original]
    problems: Sequence[str]
    vectors: Mapping[str, np.ndarray]
    outputs: Mapping[str, np.ndarray]
    suggestions: np.ndarray
    table: NeighborTable | None


def stage(journal: Journal) -> Stage:
    with journal.database.reading() as connection:
        query = "SELECT round, attempt, named, classes, foreseen, closed = 1 FROM pool"
        return Stage(*connection.execute(query).fetchone() or ())


def guesses(journal: Journal, size: int) -> np.ndarray:
    """By position: an attempt's label, the latest doubt about it, and a second model's reply."""
    with journal.database.reading() as connection:
        if not (row := connection.execute("SELECT guesses FROM pool").fetchone()):
            return np.full(size, _NO_GUESS)
        found = np.frombuffer(row[0], GUESS).copy()
        for name in ("label", "reply"):
            found[name] = journal.translation(connection).outward(found[name])
    return found


def questions(journal: Journal) -> np.ndarray:
    """Of the type `QUESTION`, in the order in which they were chosen."""
    with journal.database.reading() as connection:
        rows = connection.execute(
            "SELECT number, position, round, classes, attempt, chance, stake, doubt, "
            f"coalesce(CASE WHEN disputed = 0 THEN label END, {NO_LABEL}), turn IS NOT NULL, "
            "turn IS NULL OR label IS NOT NULL OR skips > 0, "
            "number IN (SELECT number FROM proposals) "
            "FROM pool_items LEFT JOIN items USING (number) ORDER BY number"
        )
        found = np.array(rows.fetchall(), QUESTION)
        found["label"] = journal.translation(connection).outward(found["label"])
    return found


def reply_numbers(positions: np.ndarray) -> list[int]:
    """What stands for a record number beside the kept replies about these inputs."""
    return (-1 - positions).tolist()


@dataclass(frozen=True)
class Writing:
    """One transaction on the pool's part of a journal."""

    journal: Journal
    connection: Connection

    def keep(self, now: Stage, all_guesses: np.ndarray) -> None:
        stored = all_guesses.copy()
        for name in ("label", "reply"):
            stored[name] = self._translation.inward(stored[name])
        self.connection.execute("DELETE FROM pool")
        self.connection.execute(
            "INSERT INTO pool (round, attempt, named, classes, foreseen, closed, guesses) "
            "VALUES (?, ?, ?, ?, ?, ?, ?)",
            (*astuple(now)[:-1], int(now.closed), stored.tobytes()),
        )

    def add(self, new: np.ndarray) -> list[int]:
        """Notes some questions in their order, and gives each a record number."""
        first = database.count_on(self.connection, "last_record", len(new))
        numbers = list(range(first, first + len(new)))
        names = ["position", "round", "classes", "attempt", "chance", "stake", "doubt"]
        self.connection.executemany(
            f"INSERT INTO pool_items (number, {', '.join(names)}) VALUES (?{', ?' * len(names)})",
            ((number, *row) for number, row in zip(numbers, new[names].tolist(), strict=True)),
        )
        return numbers

    def queue(self, numbers: Sequence[int], offer: Offer) -> None:
        """Makes items of these questions, in a random order that does not show the draws."""
        connection, translation, journal = self.connection, self._translation, self.journal
        suggestions = translation.inward(offer.suggestions).astype("<i4")
        verdicts = np.zeros(len(numbers), schema.VERDICT)
        verdicts["number"], verdicts["call"] = numbers, min(numbers)
        verdicts["time"] = connection.now()
        for field in (*schema.LABEL_FIELDS, *schema.CLASS_FIELDS):
            verdicts[field] = suggestions[:, 0] if suggestions.shape[1] else UNKNOWN
            verdicts[field][np.array(offer.problems, bool)] = UNKNOWN
        evidence = {"ids": np.empty((len(numbers), 0), int)}
        if offer.table is not None:
            evidence = payloads.evidence_of(offer.table, translation)
        observed = payloads.blobs(evidence, offer.outputs, offer.vectors, journal.encoded)
        for row, number in enumerate(numbers):
            name, problem = payloads.plain_id(offer.ids[row]), offer.problems[row]
            likeliest = b"" if problem else suggestions[row].tobytes()
            turn = min(numbers) + SystemRandom().random()
            connection.execute(
                "INSERT INTO items (number, id, verdict, suggestions, spot_check, turn, problem) "
                f"VALUES (?, {MIXED}, ?, ?, 0, ?, ?)",
                (number, name, verdicts[row].tobytes(), likeliest, turn, problem),
            )
            query = "INSERT INTO named (number, id, content) VALUES (?, ?, ?)"
            connection.execute(query, (number, str(name), _CONTENT))
            if offer.originals[row] != Original():
                payloads.keep_sample(connection, number, offer.originals[row])
            if not problem:
                payloads.keep_observed(connection, number, journal.model, observed[row])

    def ask_again(self, numbers: Sequence[int], now: Stage) -> None:
        """Opens answered items again, among today's classes. Their answers stay in the log."""
        self.connection.execute(
            f"UPDATE pool_items SET round = ?, classes = ? WHERE number IN {LISTED}",
            (now.round, len(self.journal.names()), listed(numbers)),
        )
        answers.reopen(self.connection, self._translation, numbers)

    def forget(self, positions: np.ndarray, size: int) -> None:
        """Deletes what was guessed and replied about these inputs of a pool of that `size`."""
        if (now := stage(self.journal)).round:
            found = guesses(self.journal, size)
            found[positions] = _NO_GUESS
            self.keep(now, found)
        query = f"DELETE FROM replies WHERE number IN {LISTED}"
        self.connection.execute(query, [listed(reply_numbers(positions))])

    def withdraw(self, numbers: Sequence[int]) -> None:
        """Takes those of these items out of the queue that still have no answer.

        One that was asked again gets its earlier answer back, as one from before today's classes.
        """
        if restored := answers.restore(self.connection, self._translation, numbers):
            query = f"UPDATE pool_items SET classes = 0 WHERE number IN {LISTED}"
            self.connection.execute(query, [listed(restored)])
        query = f"SELECT number FROM items WHERE number IN {LISTED} AND label IS NULL"
        left = [row[0] for row in self.connection.execute(query, [listed(numbers)])]
        erasure.delete_rows(self.connection, left)

    @property
    def _translation(self) -> Translation:
        return self.journal.translation(self.connection, writing=True)


@contextmanager
def writing(journal: Journal) -> Iterator[Writing]:
    with journal.database.writing() as connection:
        yield Writing(journal, connection)

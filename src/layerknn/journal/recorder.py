"""Records verdicts, queues the doubtful inputs and the spot checks, and reads records back."""

import hashlib
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from random import SystemRandom
from typing import Any

import numpy as np

from layerknn.core.observation import Observation
from layerknn.data.previews import Original
from layerknn.data.side_data import SideData
from layerknn.detector.assessment import Assessment
from layerknn.detector.detector import Detector
from layerknn.detector.drift_reference import DriftSignals
from layerknn.journal import database, guarantees, identities, payloads, schema, segments
from layerknn.journal.answers import authors
from layerknn.journal.database import LISTED, MIXED, Connection, listed
from layerknn.journal.journal import Journal
from layerknn.journal.schema import VERDICT

# `status` dates a change, and the queue goes, call by call. So an endless stream is many calls.
CALL_SECONDS = 600.0
_SELECT = (
    "SELECT number, own.id, own.verdict, content IS NOT NULL, coalesce(problem, ''), label, "
    "coalesce(disputed, 0) FROM"
)
_LISTED = f"LEFT JOIN named USING (number) WHERE number IN {LISTED}"
_RECORDS = f"{_SELECT} records AS own LEFT JOIN items USING (number) {_LISTED}"
_ITEMS = f"{_SELECT} items AS own {_LISTED}"


def draw(
    result: Assessment,
    chance: np.ndarray | float,
    random: np.random.Generator | None = None,
    **steered: np.ndarray,
) -> np.ndarray:
    """The verdicts on these inputs as the journal keeps them, with the spot checks drawn.

    `steered` are the fields that say how the account stood. `record` adds the labels.
    """
    verdicts = np.zeros(len(result), schema.VERDICT)
    for name in ("confidence", "error_probability", "ood_p_value", "ood_score"):
        verdicts[name] = getattr(result, name)
    verdicts["answer_error"] = result.answer_error_probability
    verdicts["accepted"] = ~result.needs_review
    if result._replies is not None:
        verdicts["asked"], verdicts["reply"] = result.asked, result._replies
        for name, before in zip(schema.AIDED_FIELDS, result._before_reply, strict=True):
            verdicts[f"unaided_{name}"] = before
    for name, values in {"risk": verdicts["answer_error"], **steered, "spot_rate": chance}.items():
        verdicts[name] = values
    draws = (random or np.random.default_rng()).random(len(result))
    verdicts["spot_check"] = draws < verdicts["spot_rate"]
    # No detector could ever accept such an input, so it has nothing to check.
    verdicts["spot_check"] &= result.problem == ""
    return verdicts


def queued(verdicts: np.ndarray) -> list[int]:
    """The positions of those inputs that go to a person."""
    return np.flatnonzero(verdicts["spot_check"] | ~verdicts["accepted"]).tolist()


@dataclass(eq=False)
class Call:
    """One call of `assess`, whose blocks are recorded one after the other.

    Attributes:
        endless: Whether the inputs may be a live feed, and not a file that is perhaps sorted.
        first: The number of its first new record.
    """

    endless: bool = False
    first: int | None = None
    began: float = 0.0

    def number(self, next_record: int) -> int:
        """The number of the call that a new record belongs to."""
        if not self.first or (self.endless and time.monotonic() - self.began > CALL_SECONDS):
            self.first, self.began = next_record, time.monotonic()
        return self.first


def record(
    journal: Journal,
    detector: Detector,
    observation: Observation,
    result: Assessment,
    verdicts: np.ndarray,
    samples: Sequence[Original] = (),
    contents: Sequence[bytes | None] = (),
    *,
    side_data: SideData | None = None,
    call: Call | None = None,
    now: float | None = None,
    random: np.random.Generator | None = None,
) -> np.ndarray:
    """Records all of these inputs or none, and returns their record numbers.

    An input whose id, content and segment the journal has keeps its first record and its first
    draw. It is queued only if it now needs review and is no item yet.

    Args:
        observation: Has the vectors of every layer, for those inputs that have no problem.
        verdicts: As `draw` gives them.
        samples: The inputs that are `queued`, if the journal keeps them.
        contents: A digest of each input that has an id of its own.
        side_data: The inputs' segments and times. By default they have no segment, and arose now.
        now, random: A clock and a generator, for simulations.
    """
    if not (count := len(result)):
        return np.empty(0, np.int64)
    verdicts, side_data = verdicts.copy(), side_data or SideData.none(count)
    # Two customers may each have a ticket with the same number and the same words.
    contents = [
        x and hashlib.sha256(x + name.encode()).digest()[: len(x)] if name else x
        for x, name in zip(contents or [None] * count, side_data.segments, strict=True)
    ]
    ids = list(map(payloads.plain_id, result.ids.tolist()))
    signals = DriftSignals.of_result(result)
    distances = [row.tobytes() for row in signals.distances.astype("<f4")]
    nearby = [row.tobytes() for row in signals.nearby.astype("<i4")]
    rows, judged = queued(verdicts), result.problem == ""
    seen = [row for row in rows if judged[row]]
    least_chance = float(verdicts["spot_rate"].min(initial=1, where=verdicts["spot_rate"] > 0))
    shown = result[rows] if 0 < len(rows) < count else result
    key = detector._digest  # Working it out takes a moment, so it is done before the lock.

    # Only what a person is to see is worth the wait for the drive.
    with journal.database.writing(durable=bool(rows)) as connection:
        translation = journal.translation(connection, writing=True)
        settings = connection.settings("last_record", "least_chance")
        first = settings["last_record"] + 1
        now = connection.now() if now is None else now
        numbers = identities.numbered(connection, ids, contents, first)
        # Of inputs that repeat within the block, the first counts.
        new = {x: row for row, x in reversed(list(enumerate(numbers))) if x >= first}
        if new:
            translation.fill(verdicts, result, new)
            database.put(connection, "last_record", max(new))
            if least_chance < settings["least_chance"]:
                database.put(connection, "least_chance", least_chance)
            verdicts["number"], verdicts["call"] = numbers, (call or Call()).number(first)
            verdicts["time"] = np.where(np.isnan(side_data.times), now, side_data.times)
            verdicts["segment"] = segments.enrolled(connection, side_data.segments)
            verdicts["detector"] = judge = journal.enrolled(connection, detector, key, now, first)
            blobs = verdicts.view(f"V{verdicts.itemsize}").tolist()
            times = verdicts["time"].tolist()
            connection.executemany(
                "INSERT INTO records (number, time, detector, id, verdict, distances, nearby) "
                f"VALUES (?, ?, ?, {MIXED}, ?, ?, ?)",
                (
                    (number, times[row], judge, ids[row], blobs[row], distances[row], nearby[row])
                    for number, row in sorted(new.items())
                ),
            )
        places = (judged.cumsum() - 1)[seen].tolist()
        packed = (
            payloads.observed(observation, places, journal.encoded, translation) if seen else []
        )
        observed = dict(zip(seen, packed, strict=True))
        suggestions = translation.suggestions(shown) if rows else []
        for place, row in enumerate(rows):
            number = numbers[row]
            if new.get(number) == row:
                verdict = verdicts[row]
            elif verdicts["accepted"][row] or (verdict := _unqueued(connection, number)) is None:
                continue
            turn = int(verdict["call"]) + (random or SystemRandom()).random()
            spot = bool(verdict["spot_check"])
            # The details may quote an input, which this journal is perhaps not to keep.
            problem = result.problem[row] if samples else result.problem[row].partition(":")[0]
            connection.execute(
                "INSERT INTO items (number, id, verdict, suggestions, spot_check, turn, problem, "
                f"queued) VALUES (?, {MIXED}, ?, ?, ?, ?, ?, ?)",
                (number, ids[row], verdict.tobytes(), suggestions[place], spot, turn, problem, now),
            )
            if row in observed:
                payloads.keep_observed(connection, number, journal.model, observed[row])
            if samples:
                payloads.keep_sample(connection, number, samples[place])
        if new:
            journal.make_room(connection, max(new))
    return np.array(numbers, np.int64)


def _unqueued(connection: Connection, number: int) -> Any:
    """The verdict of this record, or None if it is an item."""
    query = (
        "SELECT verdict FROM records WHERE number = ? "
        "AND NOT EXISTS (SELECT 1 FROM items WHERE items.number = records.number)"
    )
    found = connection.execute(query, [number]).fetchone()
    return found and np.frombuffer(found[0], schema.VERDICT)[0]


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
    budgeted, names = _budgeted(connection, set(judges)), segments.names(connection, set(places))
    given = {row[0]: row[5] for row in rows if row[5] is not None and not row[6]}
    meant = translation.labels([*given.values()]).tolist() if given else []
    labels = dict(zip(given, meant, strict=True))
    given_by = authors(connection, [row[0] for row in rows if row[5] is not None])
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
            *given_by.get(number, (None, None)),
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
    stored = guarantees.read(connection, detectors)
    return {number for number, entry in stored.items() if entry.asked.budgeted}

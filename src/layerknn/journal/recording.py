"""Records verdicts, and queues the doubtful inputs and the spot checks."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from random import SystemRandom
from typing import Any

import numpy as np

from layerknn.core.observation import Observation
from layerknn.data.previews import Original
from layerknn.data.tags import Tags
from layerknn.detector.assessment import Assessment
from layerknn.detector.detector import Detector
from layerknn.detector.drift import DriftSignals
from layerknn.journal import database, identities, payloads, schema, segments
from layerknn.journal.database import MIXED, Connection
from layerknn.journal.journal import Journal

# `status` dates a change, and the queue goes, call by call. So an endless stream is many calls.
CALL_SECONDS = 600.0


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
    tags: Tags | None = None,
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
        tags: The inputs' segments and times. By default they have no segment, and arose now.
        now, random: A clock and a generator, for simulations.
    """
    if not (count := len(result)):
        return np.empty(0, np.int64)
    verdicts, tags = verdicts.copy(), tags or Tags.none(count)
    # Two customers may each have a ticket with the same number and the same words.
    contents = [
        x and hashlib.sha256(x + name.encode()).digest()[: len(x)] if name else x
        for x, name in zip(contents or [None] * count, tags.segments, strict=True)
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
            verdicts["time"] = np.where(np.isnan(tags.times), now, tags.times)
            verdicts["segment"] = segments.enrolled(connection, tags.segments)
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

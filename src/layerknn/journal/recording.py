"""Writes verdicts into the journal, and queues the doubtful inputs and the spot checks."""

import json
import sqlite3
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from layerknn.core.observation import Observation
from layerknn.detector.assessment import Assessment, answer_error
from layerknn.detector.drift import Signs
from layerknn.detector.judge import Judge
from layerknn.journal import database, payloads, retention, schema
from layerknn.journal.journal import Journal
from layerknn.journal.payloads import Sample

SPOT_CHECK = 0.02
# While nothing is accepted, people see every input anyway, so further spot checks cost nothing.
WAITING_SPOT_CHECK = 0.5


def record(
    journal: Journal,
    judge: Judge,
    seen: Observation,
    result: Assessment,
    spot_check: float = SPOT_CHECK,
    sample: Callable[[int], Sample] | None = None,
    *,
    call: int | None = None,
    patience: float = database.PATIENCE_SECONDS,
    now: float | None = None,
    random: np.random.Generator | None = None,
) -> np.ndarray:
    """Records all of these inputs or none, and returns their record numbers.

    Args:
        seen: Has the vectors of every layer.
        sample: Gives the input at a position. It is asked only for those that are queued.
        call: For a later block of one call, the number of the call's first record.
        patience: The seconds to wait for another writer.
        now, random: A clock and a generator, for simulations.
    """
    if not len(seen):
        return np.empty(0, np.int64)
    # A budget that a change of the rows has voided vouches for nothing.
    if judge.budget and result.accepted is None:
        result, waiting = replace(result, accepted=np.zeros(len(result), bool)), True
    else:
        waiting = judge.budget is not None and judge.budget.threshold is None
    if spot_check and waiting:
        spot_check = max(spot_check, WAITING_SPOT_CHECK)
    random = random or np.random.default_rng()
    verdicts = _verdicts(result, spot_check, random)
    ids = list(map(payloads.plain_id, seen.ids.tolist()))
    signs = Signs.of_result(result)
    distances = [row.tobytes() for row in signs.distances.astype("<f4")]
    nearby = [row.tobytes() for row in signs.nearby.astype("<i4")]
    queued = np.flatnonzero(verdicts["spot_check"] | ~verdicts["accepted"])
    observed, samples, shares = [], [], np.empty((0, 1))
    if len(queued):
        observed = payloads.observed(seen, queued.tolist())
        shares = (result if len(queued) == len(seen) else result[queued]).probabilities
        samples = [sample(row) for row in queued.tolist()] if sample else []
    size = sum(len(blob) for blobs in observed for blob in blobs)
    size += sum(len(x.preview) + len(x.source or "") + len(x.thumbnail or b"") for x in samples)
    size += len(seen) * (verdicts.itemsize + len(distances[0]) + len(nearby[0]))
    key = judge.digest

    with journal.database.writing(durable=False, patience=patience) as connection:
        translation = journal.translation(connection, writing=True)
        for name in schema.CLASS_FIELDS if translation.to_journal is not None else ():
            verdicts[name] = translation.inward(verdicts[name])
        first = database.count_on(connection, "last_record", len(seen))
        retention.make_room(connection, journal.path, size, first + len(seen) - 1)
        verdicts["number"] = numbers = np.arange(first, first + len(seen))
        verdicts["call"] = call = call or first
        verdicts["time"] = now = time.time() if now is None else now
        verdicts["detector"] = detector = _enrolled(connection, journal, judge, key, now, first)
        blobs = verdicts.view(f"V{verdicts.itemsize}").tolist()
        columns = zip(ids, blobs, distances, nearby, strict=True)
        connection.executemany(
            "INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?)",
            ((number, now, detector, *cells) for number, cells in enumerate(columns, first)),
        )
        suggestions = payloads.suggestions(shares, translation) if len(queued) else []
        for place, row in enumerate(queued.tolist()):
            spot, turn = bool(verdicts["spot_check"][row]), call + random.random()
            connection.execute(
                "INSERT INTO items (number, id, verdict, suggestions, spot_check, turn) "
                "VALUES (?, ?, ?, ?, ?, ?)",
                (first + row, ids[row], blobs[row], suggestions[place], spot, turn),
            )
            payloads.keep_observed(connection, first + row, journal.model, observed[place])
            if samples:
                payloads.keep_sample(connection, first + row, samples[place])
    return numbers


def _verdicts(result: Assessment, spot_check: float, random: np.random.Generator) -> np.ndarray:
    verdicts = np.zeros(len(result), schema.VERDICT)
    copied = "prediction", "second_opinion", "confidence", "error_probability", "ood_p_value"
    for name in (*copied, "ood_score", "answer"):
        verdicts[name] = getattr(result, name)
    verdicts["answer_error"] = answer_error(result)
    likely = verdicts["answer_error"] < 0.5
    verdicts["accepted"] = likely if result.accepted is None else result.accepted
    verdicts["spot_rate"] = spot_check
    verdicts["spot_check"] = random.random(len(result)) < spot_check
    return verdicts


def _enrolled(
    connection: sqlite3.Connection, journal: Journal, judge: Judge, key: str, now: float, first: int
) -> int:
    """The detector's number, which it gets when it first records."""
    if known := connection.execute("SELECT number FROM detectors WHERE key = ?", [key]).fetchone():
        return known[0]
    budget = judge.budget
    levels = (budget.max_risk, budget.confidence_level) if budget else (None, None)
    usual = json.dumps(judge.drift and judge.drift.to_json())
    row = key, now, journal.model, json.dumps(judge.layers), *levels, usual, first
    added = connection.execute("INSERT INTO detectors VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", row)
    assert added.lastrowid is not None
    return added.lastrowid

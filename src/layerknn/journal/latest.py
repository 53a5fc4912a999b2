"""The latest records and answers of a journal, which `assess` steers by and `learn` fits on."""

import os
import time
from collections.abc import Collection
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from layerknn.core.neighbours import NeighborTable
from layerknn.detector.drift_reference import DriftSignals
from layerknn.detector.guarantees import Guarantees
from layerknn.journal import guarantees, legend, payloads, schema, segments
from layerknn.journal.database import LISTED, MOVED, listed, setting, warn_if_moved
from layerknn.journal.journal import Journal, Records
from layerknn.journal.schema import CLOSED_LATE, IN_TURN

# The fractions of its multiples spread evenly, and are the same in every process.
_MIXER = 2**0.5
# A commit shows only after its log is written. An older log is an idle or a killed writer's.
_QUIET_SECONDS = 60


def position(journal: Journal) -> tuple[Any, int]:
    """A mark that changes with any answer or skip, and the number of the last record."""
    if not journal.exists():
        return None, 0
    with journal.database.reading() as connection:
        found = connection.settings("identity", "last_change", "last_record", MOVED)
        if found.get(MOVED):
            warn_if_moved(connection, journal.path)
    return (found["identity"], found["last_change"]), found["last_record"]


def frozen_at(journal: Journal) -> tuple[int, ...] | None:
    """The state of a read-only file that nobody is writing to. Such a file is slow to read."""
    if not isinstance(path := journal.path, Path) or os.access(path, os.W_OK) or not path.exists():
        return None
    log = Path(f"{path.resolve()}-wal")
    found = [x.stat() for x in (path, log) if x.exists()]
    if any(time.time() - x.st_mtime < _QUIET_SECONDS for x in found[1:]):
        return None
    return tuple(value for x in found for value in (x.st_ino, x.st_mtime_ns))


def terms(journal: Journal) -> dict[int, Guarantees]:
    """The guarantees of each detector, by its number."""
    with journal.database.reading() as connection:
        stored, outward = guarantees.read(connection), journal.translation(connection).outward
    in_run = {entry: entry.in_run(outward) for entry in set(stored.values())}
    return {number: in_run[entry] for number, entry in stored.items()}


def spot_checks(journal: Journal, every: Records | None = None) -> Records:
    """Those of `every` spot check that the account knows, which are those since format 1.

    Unless it was skipped, one has not been passed over while a reviewer is looking at it, or while
    the newest call with answers is half done, as by a sheet that was sorted.
    """
    with journal.database.reading() as connection:
        checks = journal.spot_checks() if every is None else every
        checks = checks[checks["number"] > setting(connection, "last_of_format_1")]
        if not checks.passed_over.any():
            return checks
        rows = connection.execute(
            "SELECT number, coalesce(until, 0) > ? FROM items LEFT JOIN leases USING (number) "
            f"WHERE number IN {LISTED} AND skips = 0",
            (connection.now(), listed(checks["number"][checks.passed_over])),
        ).fetchall()
    waiting = np.isin(checks["number"], [number for number, held in rows if held])
    newest = checks["call"] == checks["call"][checks.answered].max(initial=-1)
    if checks.answered[newest].sum() < 2 * checks.passed_over[newest].sum():
        waiting |= newest & np.isin(checks["number"], [number for number, _ in rows])
    return replace(checks, passed_over=checks.passed_over & ~waiting)


def segment_names(journal: Journal) -> dict[int, str]:
    """Every segment's name, by its number."""
    with journal.database.reading() as connection:
        return segments.names(connection)


def least_chance(journal: Journal) -> float:
    """The smallest chance of a spot check that any input has had, apart from none at all."""
    with journal.database.reading() as connection:
        return float(setting(connection, "least_chance"))


def answers(journal: Journal, most: int, disputed: bool = True) -> Records:
    """The answers about the newest inputs that this model has judged since format 1.

    The oldest call comes first. Its own order is mixed, since it may be a file sorted by class.
    Late labels may be complaints, so they count only for items before which none is still open.
    """
    with journal.database.reading() as connection:
        query = "SELECT min(turn) FROM items WHERE label IS NULL AND skips = 0"
        front = connection.execute(query).fetchone()[0] or np.inf
        rows = connection.execute(
            "SELECT verdict, label FROM items WHERE label IS NOT NULL AND disputed <= ? "
            f"AND number > ? AND (late = {IN_TURN} OR late = {CLOSED_LATE} AND turn < ?) "
            "ORDER BY number DESC LIMIT ?",
            (int(disputed), setting(connection, "last_of_format_1"), front, most),
        ).fetchall()
        translation = journal.translation(connection)
        own = connection.execute("SELECT number FROM detectors WHERE model = ?", [journal.model])
        verdicts = translation.verdicts(row[0] for row in rows)
        labels = translation.codes([row[1] for row in rows])
        found = Records.of(translation, verdicts, labels, np.zeros(len(rows), bool))
        judged = np.isin(verdicts["detector"], [row[0] for row in own]) & (verdicts["answer"] >= 0)
    order = np.lexsort((verdicts["number"] * _MIXER % 1, verdicts["call"]))
    return found[order[judged[order]]]


def with_late_labels(journal: Journal, reached: int, most: int) -> Records | None:
    """The newest records up to `reached` or to a later late label, if any of them has one."""
    with journal.database.reading() as connection:
        (late,) = connection.execute("SELECT max(number) FROM items WHERE late > 0").fetchone()
        if not late or late <= reached - most:
            return None
        last = max(reached, late)
        found = verdicts(journal, last, most)[::-1]
        return journal._labelled(connection, found, f"number > {last - most}")


def served(
    journal: Journal, numbers: Collection[int], like: NeighborTable
) -> tuple[list[int], NeighborTable]:
    """As `payloads.served`, for those of these records that this model has observed."""
    with journal.database.reading() as connection:
        blobs = connection.execute(
            f"SELECT number, evidence FROM observations WHERE number IN {LISTED} AND model = ? "
            "ORDER BY number",
            [listed(numbers), journal.model],
        )
        return payloads.served(dict(blobs), like, journal.translation(connection))


def verdicts(journal: Journal, last: int, most: int) -> np.ndarray:
    """Those of the newest records up to the number `last`, newest first."""
    with journal.database.reading() as connection:
        query = "SELECT verdict FROM records WHERE number <= ? ORDER BY number DESC LIMIT ?"
        rows = connection.execute(query, (last, most))
        return journal.translation(connection).verdicts(chain.from_iterable(rows))


def answered_with(journal: Journal, verdicts: np.ndarray) -> np.ndarray:
    """The labels that these verdicts have as their `answer`."""
    with journal.database.reading() as connection:
        return journal.translation(connection).legend(verdicts["answer"]).labels(verdicts["answer"])


def signals(journal: Journal, keys: Collection[str], first: int, last: int) -> DriftSignals | None:
    """Of the records from `first` to `last` that detectors with these digests have judged."""
    with journal.database.reading() as connection:
        rows = connection.execute(
            "SELECT verdict, distances FROM records WHERE number BETWEEN ? AND ? "
            f"AND detector IN (SELECT number FROM detectors WHERE key IN {LISTED}) ORDER BY number",
            (first, last, listed(keys)),
        ).fetchall()
        found = journal.translation(connection).verdicts(row[0] for row in rows)
    if not (judged := found["answer"] >= 0).any():
        return None
    distances = np.frombuffer(b"".join([row[1] for row in rows]), "<f4").reshape(len(rows), -1)
    answers = legend.empty(journal.classes).leading(found)
    doubts = schema.before_reply(found, "answer_error")
    return DriftSignals.without_nearby(distances, answers, doubts, found["ood_p_value"])[judged]

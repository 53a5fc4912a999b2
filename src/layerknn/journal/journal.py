"""The journal of one run: its records, its detectors and its size.

To stay under its size limit, a journal drops the oldest records, and the samples and vectors of
reviews that `learn` has read. It never drops an open item or a reviewer's answer: when those fill
it, it refuses new records.
"""

import hashlib
import json
import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np

from layerknn.core import checks
from layerknn.core.errors import ArgumentError, Either, Error, some, warn
from layerknn.detector.detector import Detector
from layerknn.detector.guarantees import ClassBudget
from layerknn.journal import database, payloads, schema
from layerknn.journal.database import LISTED, Database, listed, setting
from layerknn.journal.payloads import Translation
from layerknn.journal.schema import NO_LABEL
from layerknn.repository import Repository
from layerknn.store.manifest import RECIPE

FILE = "journal.sqlite"
# The entries of the manifest's metadata that hold the model's digest, or its answers to a probe.
_OF_THE_MODEL = (RECIPE, "probe", "classifier")
# A record takes 100 to 200 bytes, so most of the limit is left for the queue.
BYTES_PER_RECORD = 1_000
LEAST_LIMIT = 10**6
_DROPPED_AT_ONCE = 64
_CLASS_BUDGETS = frozenset(["class_risk", "class_miss"])


@dataclass(frozen=True)
class DetectorRecord:
    """A detector that has judged inputs.

    Attributes:
        number: What the records' `detector` refers to.
        key: Its digest.
        model: The `model_key` of its run.
        guarantees: The fields of its `Guarantees`. Format 1 kept only the first two. A budget
            for a class that this run lacks is left out.
        drift: Its `DriftReference` as JSON values, if it has one.
    """

    number: int
    key: str
    model: str
    layers: tuple[str, ...]
    guarantees: dict[str, Any]
    drift: dict[str, Any] | None


@dataclass(frozen=True, eq=False)
class Records:
    """Recorded inputs, oldest first. `records["accepted"]` is one field of all of them.

    Attributes:
        verdicts: Of the type `schema.VERDICT`. `call` is the first record of the same `assess`,
            `time` is in seconds since 1970, `answer_error` is the probability that `answer` is
            wrong, and `spot_rate` is the chance that the input had of becoming a spot check.
            Without a budget, `accepted` means more likely right than wrong.
        labels: The reviewers' answers, or `NO_LABEL`.
        passed_over: The spot checks without an answer that were skipped, or come before an answered
            one in the queue. They may be the hard ones. Other open ones have not had their turn.
    """

    verdicts: np.ndarray
    labels: np.ndarray
    passed_over: np.ndarray

    @property
    def answered(self) -> np.ndarray:
        return self.labels != NO_LABEL

    def __len__(self) -> int:
        return len(self.verdicts)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self.verdicts[key]
        return Records(self.verdicts[key], self.labels[key], self.passed_over[key])


@dataclass
class Losses:
    """The inputs that this process has failed to record, and its warnings about them."""

    inputs: int = 0
    warnings: int = 0
    warned: float = 0.0
    locked: bool = False


class Journal:
    """One SQLite file. Threads may share this object, and processes the file.

    Classes come and go as the indices of `class_names`. `model` is the `model_key` of the run:
    evidence and vectors that another model left are not handed out. `encoded` are the layers of
    the run's encoder.
    """

    def __init__(
        self,
        path: Path,
        class_names: Sequence[str] | None = None,
        model: str = "",
        encoded: Sequence[str] = (),
    ) -> None:
        self.path, self.model, self.encoded = path, model, encoded
        self.class_names = None if class_names is None else tuple(class_names)
        self.database, self.losses = Database(path), Losses()

    @classmethod
    def of(cls, repository: Repository, path: str | os.PathLike[str] | None = None) -> Self:
        """The journal in the run folder, or at `path`: a file, or a folder that holds it."""
        place = repository.path if path is None else checks.absolute(path, "journal")
        file = place / FILE if place.is_dir() else place
        return cls(file, repository.class_names, model_key(repository), repository._encoded)

    def is_like(self, other: "Journal") -> bool:
        """Whether both read one file for the same model and classes."""
        return all(getattr(self, x) == getattr(other, x) for x in ("path", "model", "class_names"))

    def snapshot(self) -> AbstractContextManager[object]:
        """A context in which all that this thread reads, also of the queue, is of one moment."""
        return self.database.reading()

    def translation(self, connection: sqlite3.Connection, writing: bool = False) -> Translation:
        return payloads.translation(connection, self.class_names, writing)

    def identity(self, create: bool = True) -> str:
        """A random name that no other journal has. Without a file, it lasts only with `create`."""
        if create and not self.path.exists():
            with self.database.writing():
                pass
        with self.database.reading() as connection:
            return setting(connection, "identity")

    def detectors(self) -> list[DetectorRecord]:
        """The detectors, in the order in which they first recorded."""
        with self.database.reading() as connection:
            rows = connection.execute(
                "SELECT number, key, model, layers, coalesce(arguments, '{}'), drift "
                "FROM detectors LEFT JOIN guarantees ON detector = number ORDER BY number"
            ).fetchall()
            outward = self.translation(connection).outward
        return [
            DetectorRecord(
                number,
                key,
                model,
                tuple(json.loads(layers)),
                _renumbered(json.loads(guarantees), outward),
                json.loads(drift),
            )
            for number, key, model, layers, guarantees, drift in rows
        ]

    def enrolled(
        self, connection: sqlite3.Connection, detector: Detector, key: str, now: float, first: int
    ) -> int:
        """The number of the detector with the digest `key`, which it gets when it first records."""
        query = "SELECT number FROM detectors WHERE key = ?"
        if known := connection.execute(query, [key]).fetchone():
            return known[0]
        policy, layers = detector._policy, json.dumps(detector.layers)
        drift = json.dumps(policy.drift and policy.drift.to_json())
        number = connection.execute(
            "INSERT INTO detectors (key, time, model, layers, drift, first) "
            "VALUES (?, ?, ?, ?, ?, ?)",
            (key, now, self.model, layers, drift, first),
        ).lastrowid
        assert number is not None
        arguments = _renumbered(vars(policy.asked), self.translation(connection).inward)
        query = "INSERT INTO guarantees (detector, arguments) VALUES (?, ?)"
        connection.execute(query, (number, json.dumps(arguments)))
        return number

    def first_record(self, key: str) -> int:
        """The number that the detector's first record had, or else that the next one will get."""
        with self.database.reading() as connection:
            found = connection.execute(
                "SELECT first FROM detectors WHERE key = ?", [key]
            ).fetchone()
            return found[0] if found else setting(connection, "last_record") + 1

    def records(self) -> Records:
        """All records, oldest first."""
        with self.database.reading() as connection:
            rows = connection.execute("SELECT verdict FROM records ORDER BY number")
            verdicts = self.translation(connection).verdicts(chain.from_iterable(rows))
            return self._labelled(connection, verdicts)

    def spot_checks(self) -> Records:
        """All spot checks, also those whose records have made room for newer ones."""
        with self.database.reading() as connection:
            rows = connection.execute("SELECT verdict FROM items WHERE spot_check ORDER BY number")
            verdicts = self.translation(connection).verdicts(chain.from_iterable(rows))
            return self._labelled(connection, verdicts, "spot_check")

    def surroundings(self, numbers: Iterable[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Those of one detector's records that exist, in order, and two of their drift signals.

        The classes in `nearby` are numbered as that detector numbered them.
        """
        with self.database.reading() as connection:
            rows = connection.execute(
                f"SELECT number, distances, nearby FROM records WHERE number IN {LISTED} "
                "ORDER BY number",
                [listed(numbers)],
            ).fetchall()

        def column(place: int, kind: str) -> np.ndarray:
            values = np.frombuffer(b"".join([row[place] for row in rows]), kind)
            return values.reshape(len(rows), len(values) // max(len(rows), 1))

        return np.array([row[0] for row in rows], np.int64), column(1, "<f4"), column(2, "<i4")

    def ids(self, numbers: Iterable[int]) -> dict[int, int | str]:
        """The inputs' own ids, by record number."""
        with self.database.reading() as connection:
            query = " UNION ".join(
                f"SELECT number, id FROM {x} WHERE number IN {LISTED}" for x in ("records", "items")
            )
            return dict(connection.execute(query, [listed(numbers)] * 2))

    def observed(self, numbers: Iterable[int]) -> list[int]:
        """Those of `numbers` whose vectors and outputs are kept, in order."""
        return [row[0] for row in self._observations(numbers, "NULL")]

    def vectors(self, numbers: Iterable[int]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Those of `numbers` that are `observed`, and each layer's (n, d) array."""
        return _numbered_arrays(self._observations(numbers, "vectors"))

    def outputs(self, numbers: Iterable[int]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Those of `numbers` that are `observed`, and their `outputs` and any `views`."""
        return _numbered_arrays(self._observations(numbers, "outputs"))

    def thumbnails(self, numbers: Iterable[int]) -> list[bytes]:
        """The small previews of those of `numbers` that are `observed`. Any may be empty."""
        return [row[1] for row in self._observations(numbers, "coalesce(thumbnail, preview, x'')")]

    def find(self, wanted: Iterable[int | str], by_id: bool) -> list[int]:
        """The records to erase, by their ids or numbers. An integer is the same as its digits."""
        given, column = list(wanted), "id" if by_id else "number"
        spellings = [*map(str, given), *(x for x in map(_whole, given) if x is not None)]
        query = " UNION ".join(
            f"SELECT number, {column}, verdict FROM {table} WHERE {column} IN {LISTED}"
            for table in ("records", "items")
        )
        with self.database.reading() as connection:
            found = connection.execute(query, [listed(spellings)] * 2).fetchall()
        present = {str(row[1]) for row in found}
        if absent := [name for name in given if str(name) not in present]:
            what = "input with the id" if by_id else "record"
            lack = f"The journal has no {what} {some(absent)}."
            if not found:
                raise ArgumentError(lack, " Nothing was erased.")
            warn(lack)
        if by_id:
            _refuse_positions(found)
        return sorted(row[0] for row in found)

    def erase(self, numbers: list[int]) -> None:
        """Deletes all that belongs to these records, and overwrites it in the file."""
        with self.database.writing() as connection:
            for table in ("records", "items", *payloads.TABLES, "leases", "decisions", "skipped"):
                query = f"DELETE FROM {table} WHERE number IN {LISTED}"
                connection.execute(query, [listed(numbers)])
        if not self.database.scrub():
            warn(
                f"Another process is reading the journal, so {self.path}-wal may hold a copy of "
                "the erased inputs until all processes have closed it."
            )

    def size(self) -> dict[str, int]:
        """The number of `records`, the `bytes` that hold something, and their `limit`."""
        with self.database.reading() as connection:
            (records,) = connection.execute("SELECT count(*) FROM records").fetchone()
            used = _used(connection) if self.path.exists() else 0
            return {"records": records, "bytes": used, "limit": _limit(connection)}

    def set_limit(self, size: Any) -> None:
        """Sets the limit for every process. The file stops growing, but does not shrink."""
        size = checks.whole_number(size, "The journal's limit in bytes", LEAST_LIMIT, 2**62)
        with self.database.writing() as connection:
            database.put(connection, "limit", size)

    def mark_learnt(self, change: int) -> None:
        """Lets a full journal drop the vectors of the answers up to this change."""
        # This only frees some space, and the next `learn` says it again.
        with suppress(Error), self.database.writing(durable=False) as connection:
            database.put(connection, "learnt", change)

    def make_room(self, connection: sqlite3.Connection, size: int, newest: int) -> None:
        """Frees about `size` bytes for the records up to the number `newest`, or refuses them."""
        most = _limit(connection)
        if (oldest := newest - most // BYTES_PER_RECORD) > 0:
            connection.execute("DELETE FROM records WHERE number <= ?", [oldest])
        while _used(connection) + size > most:
            if not _drop_learnt(connection):
                raise Error(
                    f"The journal {self.path} has reached its limit of {most / 1e6:,.0f} MB. "
                    "Review the queue and learn from it, or raise the limit with ",
                    Either("monitor.limit_journal", "layerknn journal RUN --limit"),
                    ".",
                )

    def _observations(self, numbers: Iterable[int], column: str) -> list[tuple[int, Any]]:
        with self.database.reading() as connection:
            return connection.execute(
                f"SELECT number, {column} FROM observations LEFT JOIN samples USING (number) "
                f"WHERE number IN {LISTED} AND model = ? ORDER BY number",
                [listed(numbers), self.model],
            ).fetchall()

    def _labelled(
        self, connection: sqlite3.Connection, verdicts: np.ndarray, among: str = "1"
    ) -> Records:
        numbers = np.ascontiguousarray(verdicts["number"])
        labels = np.full(len(numbers), NO_LABEL)
        if len(numbers):
            rows = connection.execute(
                f"SELECT number, label FROM items WHERE {among} AND label IS NOT NULL"
            )
            answered, given = np.fromiter(chain.from_iterable(rows), np.int64).reshape(-1, 2).T
            places = np.searchsorted(numbers, answered).clip(max=len(numbers) - 1)
            present = numbers[places] == answered
            labels[places[present]] = self.translation(connection).outward(given[present])
        passed_over = connection.execute(
            "SELECT number FROM items INDEXED BY spot_checks WHERE spot_check AND label IS NULL "
            "AND (skips OR turn < "
            "(SELECT max(turn) FROM items WHERE spot_check AND label IS NOT NULL))"
        )
        return Records(verdicts, labels, np.isin(numbers, [row[0] for row in passed_over]))


def model_key(repository: Repository) -> str:
    """Equal for runs whose vectors and outputs of one input are the same."""
    described = [[*repository._widths.items()], *map(repository._metadata.get, _OF_THE_MODEL)]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:16]


def _numbered_arrays(rows: list[tuple[int, bytes]]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    return np.array([row[0] for row in rows], np.int64), payloads.stacked(row[1] for row in rows)


def _renumbered(arguments: dict[str, Any], renumber: Callable[[Any], np.ndarray]) -> dict[str, Any]:
    """The fields of some `Guarantees`, with their classes in another numbering."""
    found = dict(arguments)
    for name in found.keys() & _CLASS_BUDGETS:
        budgets = (ClassBudget(tuple(sorted(renumber(x).tolist())), y) for x, y in found[name])
        found[name] = tuple(sorted(x for x in budgets if min(x.classes) >= 0))
    return found


def _refuse_positions(found: list[tuple[int, int | str, bytes]]) -> None:
    """Inputs without ids go by their position, which means another input in every call."""
    places = Counter(
        name
        for number, name, verdict in found
        if name == number - int(np.frombuffer(verdict, schema.VERDICT)["call"][0])
    )
    if repeated := [name for name, count in places.items() if count > 1]:
        raise ArgumentError(
            f"The id {repeated[0]} is a position, which the records "
            f"{some(sorted(row[0] for row in found if row[1] == repeated[0]))} have in different "
            "batches. Nothing was erased. Choose among them with ",
            Either("records=", "--records"),
            ".",
        )


def _whole(name: int | str) -> int | None:
    try:
        number = int(name)
    except ValueError:
        return None
    return number if str(number) == str(name) and -(2**63) <= number < 2**63 else None


def _limit(connection: sqlite3.Connection) -> int:
    return setting(connection, "limit") or schema.DEFAULT_LIMIT


def _used(connection: sqlite3.Connection) -> int:
    """The bytes of the file that hold something."""
    pages, free, size = (
        connection.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * size


def _drop_learnt(connection: sqlite3.Connection) -> bool:
    """Frees a few of the earliest reviews. False if none is left."""
    found = connection.execute(
        "SELECT number, changed FROM items CROSS JOIN observations USING (number) "
        "WHERE changed BETWEEN ? AND ? AND label IS NOT NULL ORDER BY changed, number LIMIT ?",
        [setting(connection, "dropped"), setting(connection, "learnt"), _DROPPED_AT_ONCE],
    ).fetchall()
    if found:
        numbers = listed(row[0] for row in found)
        for table in payloads.TABLES:
            connection.execute(f"DELETE FROM {table} WHERE number IN {LISTED}", [numbers])
        database.put(connection, "dropped", found[-1][1])
    return bool(found)

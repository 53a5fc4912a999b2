"""The journal of one run: its records, its detectors, its size and its copies.

To stay under its size limit, a journal drops the oldest records, and the vectors and large previews
of reviews that `learn` has read. It never drops an open item, an answer, or the text or cells that
an answer is about: when those fill it, it refuses new records.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np

from layerknn.core import checks
from layerknn.core.classes import UNKNOWN, Classes, Rename, renumbered
from layerknn.core.errors import Either, Error, some
from layerknn.core.parts import column
from layerknn.core.tasks import SINGLE, task_of
from layerknn.detector import class_changes
from layerknn.detector.detector import Detector
from layerknn.detector.drift_reference import NO_CLASS, DriftReference
from layerknn.journal import address, database, guarantees, payloads, schema, sqlite
from layerknn.journal.address import Address, Url
from layerknn.journal.database import LISTED, MIXED, MOVED, Connection, Database, listed, setting
from layerknn.journal.legend import OF_CLASSES, Legend
from layerknn.journal.schema import NO_LABEL
from layerknn.journal.sqlite import Sqlite
from layerknn.journal.translation import Codebook, Numbering, Translation, numbering_of
from layerknn.repository import Repository

FILE = "journal.sqlite"
# A record takes 100 to 200 bytes, so most of the limit is left for the queue.
BYTES_PER_RECORD = 1_000
LEAST_LIMIT = 10**6
_DROPPED_AT_ONCE = 64
# How far the reviewers have come in the queue, as far as spot checks show it.
_REACHED = (
    "(SELECT turn FROM items INDEXED BY spot_checks WHERE spot_check = 1 AND label IS NOT NULL "
    "AND late = 0 ORDER BY turn DESC LIMIT 1)"
)
_COUNTERS = ("last_record", "last_change")


@dataclass(frozen=True)
class DetectorRecord:
    """A detector that has judged inputs.

    Attributes:
        number: What the records' `detector` refers to.
        key: Its digest.
        model: The `_model_key` of its run.
        drift: Its `DriftReference` as JSON values, if it has one. That of this run's model counts
            today's classes.
        learnt: Whether it comes from `learn`. Format 1 does not say.
    """

    number: int
    key: str
    model: str
    layers: tuple[str, ...]
    drift: dict[str, Any] | None
    learnt: bool = False


@dataclass(frozen=True, eq=False)
class Records:
    """Recorded inputs, oldest first. `records["accepted"]` is one field of all of them.

    Attributes:
        verdicts: Of the type `schema.VERDICT`. `call` is the first record of the same `assess`,
            `time` is in seconds since 1970, `answer_error` is the probability that `answer` is
            wrong, and `spot_rate` is the chance that the input had of becoming a spot check.
            Without a budget, `accepted` means more likely right than wrong.
        labels: The reviewers' answers and the late labels, or `NO_LABEL`.
        passed_over: The spot checks without an answer that were skipped, or come before one in the
            queue that a reviewer answered. They may be the hard ones. Other open ones have not had
            their turn.
        legend: What the codes stand for that `labels` and the verdicts have for whole labels.
    """

    verdicts: np.ndarray
    labels: np.ndarray
    passed_over: np.ndarray
    legend: Legend = OF_CLASSES

    @classmethod
    def of(
        cls, translation: Translation, verdicts: np.ndarray, labels: np.ndarray, passed_over: Any
    ) -> Self:
        legend = translation.legend(verdicts["prediction"], verdicts["answer"], labels)
        return cls(verdicts, labels, passed_over, legend)

    @property
    def answered(self) -> np.ndarray:
        return self.labels != NO_LABEL

    def __len__(self) -> int:
        return len(self.verdicts)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self.verdicts[key]
        return Records(self.verdicts[key], self.labels[key], self.passed_over[key], self.legend)


class Journal:
    """An SQLite file or a PostgreSQL schema. Threads may share this object, and processes `path`.

    Classes come and go as the indices of `class_names`. `model` is the `_model_key` of the run:
    evidence and vectors that another model left are not handed out. `encoded` are the layers of
    the run's encoder, and `features` the names of its columns. `classes` are the run's, and tell
    how they have changed.
    """

    def __init__(
        self,
        path: Address,
        class_names: Sequence[str] | None = None,
        model: str = "",
        encoded: Sequence[str] = (),
        features: Sequence[str] = (),
        classes: Classes | None = None,
    ) -> None:
        self.path, self.model, self.encoded, self.features = path, model, encoded, features
        self.class_names = None if class_names is None else tuple(class_names)
        count = len(self.class_names or ()) or checks.MAX_CLASSES
        self.classes = classes or Classes(count, self.class_names)
        self.database = _database(path)

    @classmethod
    def of(cls, repository: Repository, path: object = None) -> Self:
        """The journal in the run folder, or at `path`: a URL, a file, or a folder that holds it."""
        file = repository.path if path is None else address.read(path)
        if isinstance(file, Path):
            file = checks.absolute(file, "journal")
            file = file / FILE if file.is_dir() else file
        names, features = repository.class_names, repository._feature_names or ()
        model, encoded = repository._model_key, repository._encoded
        return cls(file, names, model, encoded, features, repository._classes)

    def exists(self) -> bool:
        """Whether anything has been written here yet."""
        return self.database.exists()

    def is_like(self, other: "Journal") -> bool:
        """Whether both read one file for the same model and classes."""
        return all(getattr(self, x) == getattr(other, x) for x in ("path", "model", "classes"))

    def snapshot(self) -> AbstractContextManager[object]:
        """A context in which all that this thread reads, also of the queue, is of one moment."""
        return self.database.reading()

    def translation(self, connection: Connection, writing: bool = False) -> Translation:
        """`writing` first gives the journal any of the run's classes and renames that it lacks."""
        found = self._numbering(connection)
        if writing:
            found.keep(connection)
        if self.classes.task == SINGLE:
            return found.translation
        numbers = found.translation.to_journal, found.translation.to_run
        return Codebook(*numbers, connection=connection, task=task_of(self.classes))

    def checked(self, numbers: Sequence[int], labels: Sequence[Any]) -> list[Any]:
        """As `Translation.checked`."""
        with self.database.reading() as connection:
            return self.translation(connection).checked(numbers, labels)

    def names(self) -> tuple[str, ...]:
        """The names of all classes that the journal has met, also those that this run lacks."""
        with self.database.reading() as connection:
            return self._numbering(connection).names

    def all_renames(self) -> tuple[Rename, ...]:
        """The renames of this run and of any other that wrote here, oldest first."""
        with self.database.reading() as connection:
            return self._numbering(connection).renames

    def lacks_renames(self) -> bool:
        """Whether the file still has names that this run has replaced."""
        with self.database.reading() as connection:
            return self._numbering(connection).behind and bool(setting(connection, "last_record"))

    def take_up_renames(self) -> None:
        """Writes the run's renames into the file, so that a run that is built later reads it."""
        if self.lacks_renames():
            with self.database.writing() as connection:
                self.translation(connection, writing=True)

    def identity(self, create: bool = True) -> str:
        """A random name that no other journal has. Without a file, it lasts only with `create`."""
        if create and not self.exists():
            with self.database.writing():
                pass
        with self.database.reading() as connection:
            return setting(connection, "identity")

    def detectors(self, numbers: Iterable[int] | None = None) -> list[DetectorRecord]:
        """All detectors or those with these `numbers`, in the order of their first records."""
        chosen = [] if numbers is None else [listed(numbers)]
        with self.database.reading() as connection:
            rows = connection.execute(
                "SELECT number, key, model, layers, drift FROM detectors "
                f"{f'WHERE number IN {LISTED}' if chosen else ''} ORDER BY number",
                chosen,
            ).fetchall()
            stored = guarantees.read(connection, (row[0] for row in rows))
            places = self.places(connection)
        return [
            DetectorRecord(
                number,
                key,
                model,
                tuple(json.loads(layers)),
                _drift(drift, layers, places.get(number), self.classes.count),
                stored[number].learnt,
            )
            for number, key, model, layers, drift in rows
        ]

    def places(self, connection: Connection) -> dict[int, np.ndarray]:
        """For each detector of this model that had other classes, today's index of each of them.

        The neighbours' classes in its records are numbered as it numbered them.
        """
        own = connection.execute("SELECT number FROM detectors WHERE model = ?", [self.model])
        outward, found = self.translation(connection).outward, {}
        for number, stored in guarantees.read(connection, (row[0] for row in own)).items():
            numbers = stored.numbers
            places = self.classes.columns if numbers is None else tuple(outward(numbers).tolist())
            if places and places != tuple(range(self.classes.count)):
                found[number] = np.array(places)
        return found

    def enrolled(
        self, connection: Connection, detector: Detector, key: str, now: float, first: int
    ) -> int:
        """The number of the detector with the digest `key`, which it gets when it first records."""
        query = "SELECT number FROM detectors WHERE key = ?"
        if known := connection.execute(query, [key]).fetchone():
            return known[0]
        policy, layers = detector._policy, json.dumps(detector.layers)
        drift = json.dumps(policy.drift and policy.drift.to_json())
        query = "SELECT coalesce(max(number), 0) + 1 FROM detectors"
        (number,) = connection.execute(query).fetchone()
        connection.execute(
            "INSERT INTO detectors (number, key, time, model, layers, drift, first) "
            "VALUES (?, ?, ?, ?, ?, ?, ?)",
            (number, key, now, self.model, layers, drift, first),
        )
        inward = self.translation(connection).inward
        guarantees.keep(connection, number, policy, self.classes, inward)
        return number

    def last_of_format_1(self) -> int:
        """The number of the last record that an earlier release has written, or 0."""
        with self.database.reading() as connection:
            return setting(connection, "last_of_format_1")

    def numbers_of(self, keys: Iterable[str]) -> list[int]:
        """Those of the detectors with these digests that have recorded anything."""
        with self.database.reading() as connection:
            query = f"SELECT number FROM detectors WHERE key IN {LISTED}"
            return [row[0] for row in connection.execute(query, [listed(keys)])]

    def records(self, since: float | None = None) -> Records:
        """All records, or those whose inputs arose `since` a time, in the order of recording."""
        with self.database.reading() as connection:
            if since is None:
                rows = connection.execute("SELECT verdict FROM records ORDER BY number")
            else:
                rows = connection.execute("SELECT verdict FROM records WHERE time >= ?", [since])
            verdicts = self.translation(connection).verdicts(chain.from_iterable(rows))
            if since is not None:  # Asked for this order, SQLite would pass over the index.
                verdicts = verdicts[verdicts["number"].argsort(kind="stable")]
            first = int(verdicts["number"][0]) if len(verdicts) else 0
            return self._labelled(connection, verdicts, f"number >= {first}")

    def spot_checks(self) -> Records:
        """All spot checks, also those whose records have made room for newer ones.

        They are a fair sample, so a late label is left out until its spot check's turn has come.
        """
        with self.database.reading() as connection:
            rows = connection.execute(
                "SELECT verdict FROM items WHERE number IN "
                "(SELECT number FROM items INDEXED BY spot_checks WHERE spot_check = 1) "
                "ORDER BY number"
            )
            verdicts = self.translation(connection).verdicts(chain.from_iterable(rows))
            checks = self._labelled(connection, verdicts, "spot_check = 1")
            if (waiting := ~checks.answered & ~checks.passed_over).any():
                early = connection.execute(
                    f"SELECT number FROM items WHERE spot_check = 1 AND late > 0 AND turn >= ? AND "
                    f"turn > coalesce({_REACHED}, 0)",
                    [int(verdicts["call"][waiting].min())],
                )
                checks.labels[np.isin(verdicts["number"], [row[0] for row in early])] = NO_LABEL
        return checks

    def work(self, learnt: int) -> tuple[int, int]:
        """The open items, and the answers after the change `learnt` that could become rows."""
        with self.database.reading() as connection:
            return connection.execute(
                "SELECT (SELECT count(*) FROM items INDEXED BY open_items WHERE label IS NULL), "
                "(SELECT count(*) FROM items CROSS JOIN observations USING (number) "
                "WHERE changed > ? AND label IS NOT NULL AND disputed = 0 AND model = ?)",
                (learnt, self.model),
            ).fetchone()

    def surroundings(self, numbers: Iterable[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Those of one model's records that exist, in order, and two of their drift signals."""
        with self.database.reading() as connection:
            rows = connection.execute(
                f"SELECT number, distances, nearby, detector FROM records WHERE number IN {LISTED} "
                "ORDER BY number",
                [listed(numbers)],
            ).fetchall()
            places = self.places(connection)

        def values_at(place: int, kind: str) -> np.ndarray:
            values = np.frombuffer(b"".join([row[place] for row in rows]), kind)
            return values.reshape(len(rows), len(values) // max(len(rows), 1))

        nearby, judges = values_at(2, "<i4").copy(), np.array([row[3] for row in rows])
        for judge in places.keys() & set(judges.tolist()):
            own = judges == judge
            today = renumbered(nearby[own], places[judge].clip(NO_CLASS))
            # Classes that were merged since are nearby once, or a count could exceed the inputs.
            repeated = np.tril(today[:, :, None] == today[:, None], -1).any(axis=2)
            nearby[own] = np.where(repeated, NO_CLASS, today)
        return np.array([row[0] for row in rows], np.int64), values_at(1, "<f4"), nearby

    def ids(self, numbers: Iterable[int]) -> dict[int, int | str]:
        """The inputs' ids or positions, by record number."""
        with self.database.reading() as connection:
            query = " UNION ".join(
                f"SELECT number, id FROM {x} WHERE number IN {LISTED}" for x in ("records", "items")
            )
            return dict(connection.execute(f"{query} ORDER BY 1", [listed(numbers)] * 2))

    def observed(self, numbers: Iterable[int]) -> list[int]:
        """Those of `numbers` whose vectors and outputs are kept, in order."""
        return [row[0] for row in self._observations(numbers, "NULL")]

    def vectors(self, numbers: Iterable[int]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Those of `numbers` that are `observed`, and each layer's (n, d) array."""
        return _numbered_arrays(self._observations(numbers, "vectors"))

    def outputs(self, numbers: Iterable[int]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Those of `numbers` that are `observed`, and their `outputs` and any `views`."""
        return _numbered_arrays(self._observations(numbers, "outputs"))

    def parts(self, numbers: Sequence[int], without: Collection[str] = ()) -> dict[str, np.ndarray]:
        """The `Observation.parts` of these records, which are `observed` and in order."""

        def of(some: Sequence[int]) -> Iterator[dict[str, np.ndarray]]:
            for _, packed in self._observations(some, "evidence"):
                found = payloads.parts_in(payloads.unpack(packed))
                yield {name: array for name, array in found.items() if name not in without}

        rows = list(of(numbers)) if any(of(numbers[:1])) else [{}]
        shared = (name for name in rows[0] if all(name in row for row in rows))
        return {name: column(row[name] for row in rows) for name in shared}

    def thumbnails(self, numbers: Iterable[int]) -> list[bytes]:
        """The small previews of those of `numbers` that are `observed`. Any may be empty."""
        return [row[1] for row in self._observations(numbers, "coalesce(thumbnail, preview, x'')")]

    def check_answers(self) -> None:
        """Refuses answers in a class that this run lacks, since they would read as `UNKNOWN`."""
        with self.database.reading() as connection:
            translation = self.translation(connection)
            if translation.to_run is None or UNKNOWN not in translation.to_run:
                return
            lacking = np.flatnonzero(translation.to_run == UNKNOWN).tolist()
            query = f"SELECT number, label FROM items WHERE label IN {LISTED} ORDER BY number"
            found = dict(connection.execute(query, [listed(translation.having(lacking))]))
            used = sorted(translation.classes_in(found.values()).intersection(lacking))
            names = self._numbering(connection).names
        if not found:
            return
        remedies: list[object] = [". If it was dropped, answer those records again without it."]
        if self.classes.task == SINGLE:
            remedies = [
                ". If its model lacks the class, add it with ",
                Either("add_classes", "layerknn add-classes RUN NAME"),
                '. If it was dropped, answer those records again, such as with "unknown".',
            ]
        raise Error(
            f"This run has no class {some(names[x] for x in used)}, which is the answer to the "
            f"records {some(found)} in {self.path}. If this run calls it otherwise, say so with ",
            Either("rename_classes({old: new})", "layerknn rename-classes RUN OLD NEW"),
            *remedies,
        )

    def size(self) -> dict[str, int]:
        """The number of `records`, the `bytes` that hold something, and their `limit`."""
        with self.database.reading() as connection:
            database.warn_if_moved(connection, self.path)
            (records,) = connection.execute("SELECT count(*) FROM records").fetchone()
            used = connection.used() if self.exists() else 0
            return {"records": records, "bytes": used, "limit": _limit(connection)}

    def set_limit(self, size: Any) -> None:
        """Sets the limit for every process. The file stops growing, but does not shrink."""
        size = checks.whole_number(size, "The journal's limit in bytes", LEAST_LIMIT, 2**62)
        with self.database.writing() as connection:
            database.put(connection, "limit", size)

    def learnt(self) -> int:
        """The last change that `mark_learnt` was given."""
        with self.database.reading() as connection:
            return setting(connection, "learnt")

    def mark_learnt(self, change: int) -> None:
        """Lets a full journal drop the vectors of the answers up to this change."""
        # This only frees some space, and the next `learn` says it again.
        with suppress(Error), self.database.writing(durable=False) as connection:
            database.put(connection, "learnt", change)

    def is_retired(self) -> bool:
        """Whether a copy has taken its place. It then takes nothing but that copy's erasures."""
        with self.database.reading() as connection:
            return bool(connection.settings(MOVED))

    def refuse_retired(self) -> None:
        with self.database.reading() as connection:
            database.refuse_moved(connection, self.path)

    def make_room(self, connection: Connection, newest: int) -> None:
        """Gets back under the limit after the record `newest`, or refuses the transaction."""
        most = _limit(connection)
        if (oldest := newest - most // BYTES_PER_RECORD) > 0:
            unqueued = (
                "(SELECT number FROM records LEFT JOIN items USING (number) "
                "WHERE number <= ? AND turn IS NULL)"
            )
            connection.execute(f"DELETE FROM named WHERE number IN {unqueued}", [oldest])
            self.translation(connection).release(unqueued, [oldest])
            connection.execute("DELETE FROM records WHERE number <= ?", [oldest])
        while connection.used() > most:
            if not _drop_learnt(connection):
                raise Error(
                    f"The journal {self.path} has reached its limit of {most / 1e6:,.0f} MB. "
                    "Review the queue and learn from it, or raise the limit with ",
                    Either("monitor.limit_journal", "layerknn journal RUN --limit"),
                    ".",
                )

    def _numbering(self, connection: Connection) -> Numbering:
        return numbering_of(connection, self.classes, self.model)

    def _observations(self, numbers: Iterable[int], field: str) -> list[tuple[int, Any]]:
        with self.database.reading() as connection:
            return connection.execute(
                f"SELECT number, {field} FROM observations LEFT JOIN samples USING (number) "
                f"WHERE number IN {LISTED} AND model = ? ORDER BY number",
                [listed(numbers), self.model],
            ).fetchall()

    def _labelled(self, connection: Connection, verdicts: np.ndarray, among: str) -> Records:
        numbers = np.ascontiguousarray(verdicts["number"])
        labels, translation = np.full(len(numbers), NO_LABEL), self.translation(connection)
        if len(numbers):
            rows = connection.execute(
                f"SELECT number, label FROM items WHERE {among} AND label IS NOT NULL"
            )
            answered, given = np.fromiter(chain.from_iterable(rows), np.int64).reshape(-1, 2).T
            places = np.searchsorted(numbers, answered).clip(max=len(numbers) - 1)
            present = numbers[places] == answered
            labels[places[present]] = translation.codes(given[present])
        passed_over = connection.execute(
            "SELECT number FROM items INDEXED BY spot_checks WHERE spot_check = 1 "
            f"AND label IS NULL AND (skips > 0 OR turn < {_REACHED})"
        )
        left = np.isin(numbers, [row[0] for row in passed_over])
        return Records.of(translation, verdicts, labels, left)


def copy_whole(source: Journal, target: Journal, retire: bool) -> None:
    """Copies all of one moment or nothing, with the identity by which a run knows its journal.

    With `retire`, writers wait meanwhile and are refused afterwards, so nothing is left behind.
    The `target` may then also be the retired journal that the `source` was copied from.
    """
    if not source.exists():
        raise Error(f"There is no journal {source.path}, so there is nothing to copy.")
    with source.database.reading() as old:
        known = old.settings(MOVED, "identity", *_COUNTERS)
        # A retired journal lacks all that its copy has taken since, so it must not take over again.
        if not (is_retry := known.get(MOVED) == str(target.path)):
            (database.refuse_moved if retire else database.warn_if_moved)(old, source.path)
    with target.database.reading() as new:
        if not (goes_back := retire and _is_origin(new, source, known)):
            _check_empty(new, target)
    if not goes_back and known["identity"] == target.identity():
        raise Error(f"{target.path} is this journal, or a copy of it. Name a new one.")
    view = source.database.writing(moved=is_retry) if retire else source.database.reading()
    # The source commits first. So no crash leaves two journals in use, and copying again mends it.
    with target.database.writing(moved=goes_back) as new, view as old:
        if not (goes_back and _is_origin(new, source, known)):
            _check_empty(new, target)
        for table, columns in sqlite.tables().items():
            new.execute(f"DELETE FROM {table}")
            names, places = ", ".join(columns), ("?" if x else MIXED for x in columns.values())
            new.executemany(
                f"INSERT INTO {table} ({names}) VALUES ({', '.join(places)})",
                old.stream(f"SELECT {names} FROM {table}"),
            )
        new.execute("DELETE FROM settings WHERE name = ?", [MOVED])
        new.used()  # A server has then taken every row, or has said why not.
        if retire:
            database.put(old, MOVED, str(target.path))


def _database(path: Address) -> Database:
    if isinstance(path, Url):
        from layerknn.journal.postgres import Postgres

        return Postgres(path)
    return Sqlite(path)


def _numbered_arrays(rows: list[tuple[int, bytes]]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    return np.array([row[0] for row in rows], np.int64), payloads.stacked(row[1] for row in rows)


def _drift(stored: str, layers: str, places: np.ndarray | None, count: int) -> Any:
    if (content := json.loads(stored)) is None or places is None:
        return content
    reference = DriftReference.from_json(content, len(json.loads(layers)), len(places))
    return class_changes.drift_reference(reference, places, count).to_json()


def _limit(connection: Connection) -> int:
    return setting(connection, "limit") or schema.DEFAULT_LIMIT


def _drop_learnt(connection: Connection) -> bool:
    """Frees a few of the earliest reviews. False if none is left."""
    found = connection.execute(
        "SELECT number, changed FROM items CROSS JOIN observations USING (number) "
        "WHERE changed BETWEEN ? AND ? AND label IS NOT NULL ORDER BY changed, number LIMIT ?",
        [setting(connection, "dropped"), setting(connection, "learnt"), _DROPPED_AT_ONCE],
    ).fetchall()
    if found:
        numbers = listed(row[0] for row in found)
        connection.execute(f"DELETE FROM observations WHERE number IN {LISTED}", [numbers])
        connection.execute(
            "UPDATE samples SET preview = thumbnail, thumbnail = NULL "
            f"WHERE number IN {LISTED} AND thumbnail IS NOT NULL",
            [numbers],
        )
        database.put(connection, "dropped", found[-1][1])
    return bool(found)


def _is_origin(connection: Connection, copy: Journal, known: dict[str, Any]) -> bool:
    """Whether this journal has moved to the `copy`, whose settings are `known`, and has no more."""
    own = connection.settings(MOVED, "identity", *_COUNTERS)
    is_same = own.get(MOVED) == str(copy.path) and own["identity"] == known["identity"]
    # After a crash between the two commits of a copy back, each of them names the other.
    return is_same and all(own[name] <= known[name] for name in _COUNTERS)


def _check_empty(connection: Connection, journal: Journal) -> None:
    tables = (x for x in sqlite.tables() if x != "settings")
    results = [connection.execute(f"SELECT 1 FROM {x} LIMIT 1") for x in tables]
    if any(x.fetchall() for x in results) or database.setting(connection, "last_record"):
        raise Error(
            f"The journal {journal.path} is not empty, so nothing was copied. Name a new file, or "
            "a new schema with ?schema=NAME at the end of the URL."
        )

"""The journal of one run, and what `status` and `learn` read from it."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np

from layerknn.core import checks
from layerknn.core.errors import Error
from layerknn.journal import numbering, packing
from layerknn.journal.database import LISTED, Database, listed, setting
from layerknn.journal.numbering import Translation
from layerknn.journal.schema import NO_LABEL
from layerknn.repository import RECIPE, Repository

FILE = "journal.sqlite"
# The entries of the manifest's metadata that hold the model's digest, or its answers to a probe.
_OF_THE_MODEL = (RECIPE, "probe", "classifier")


@dataclass(frozen=True)
class DetectorRecord:
    """A detector that has judged inputs.

    Attributes:
        number: What the records' `detector` refers to.
        key: Its digest.
        time: When it first recorded.
        model: The `model_key` of its run.
        drift: Its `DriftReference` as JSON values, if it has one.
    """

    number: int
    key: str
    time: float
    model: str
    layers: tuple[str, ...]
    max_risk: float | None
    confidence_level: float | None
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


class Journal:
    """One SQLite file. Threads may share this object, and processes the file.

    Classes come and go as the indices of `class_names`. `model` is the `model_key` of the run:
    evidence and vectors that another model left are not handed out.
    """

    def __init__(
        self, path: Path, class_names: Sequence[str] | None = None, model: str = ""
    ) -> None:
        self.path, self.model = path, model
        self.class_names = None if class_names is None else tuple(class_names)
        self.database = Database(path)

    @classmethod
    def of(cls, folder: Repository, path: str | os.PathLike[str] | None = None) -> Self:
        """The journal in the run folder, or at `path`: a file, or a folder that holds it."""
        place = folder.path if path is None else checks.absolute(path, "journal")
        return cls(place / FILE if place.is_dir() else place, folder.class_names, model_key(folder))

    def is_like(self, other: "Journal") -> bool:
        """Whether both read one file for the same model and classes."""
        return all(getattr(self, x) == getattr(other, x) for x in ("path", "model", "class_names"))

    def translation(self, connection: sqlite3.Connection, writing: bool = False) -> Translation:
        return numbering.translation(connection, self.class_names, writing)

    def identity(self, create: bool = True) -> str:
        """A random name that no other journal has. Without a file, it lasts only with `create`."""
        if create and not self.path.exists():
            with self.database.writing():
                pass
        with self.database.reading() as connection:
            return setting(connection, "identity")

    def detectors(self) -> list[DetectorRecord]:
        """In the order in which they first recorded."""
        with self.database.reading() as connection:
            rows = connection.execute("SELECT * FROM detectors ORDER BY number").fetchall()
        return [
            DetectorRecord(
                number, key, time, model, tuple(json.loads(layers)), risk, level, json.loads(usual)
            )
            for number, key, time, model, layers, risk, level, usual, _ in rows
        ]

    def first_record(self, key: str) -> int:
        """The number that the detector's first record had, or else that the next one will get."""
        with self.database.reading() as connection:
            found = connection.execute(
                "SELECT first FROM detectors WHERE key = ?", [key]
            ).fetchone()
            return found[0] if found else setting(connection, "last_record") + 1

    def records(self, since: float | None = None, detector: int | None = None) -> Records:
        """All, or those from a time on and of one detector."""
        where, values = _condition(since, detector)
        with self.database.reading() as connection:
            rows = connection.execute(
                f"SELECT verdict FROM records {where} ORDER BY number", values
            )
            verdicts = self.translation(connection).verdicts(chain.from_iterable(rows))
            return self._labelled(connection, verdicts)

    def spot_checks(self) -> Records:
        """All of them, also those whose records have made room for newer ones."""
        with self.database.reading() as connection:
            rows = connection.execute("SELECT verdict FROM items WHERE spot_check ORDER BY number")
            verdicts = self.translation(connection).verdicts(chain.from_iterable(rows))
            return self._labelled(connection, verdicts, "spot_check")

    def surroundings(self, numbers: Iterable[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Those of one detector's records that still exist, in order, and two of their `Signs`.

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

    def vectors(self, numbers: Iterable[int]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Those of `numbers` that have vectors, in order, and each layer's (n, d) array."""
        with self.database.reading() as connection:
            rows = connection.execute(
                f"SELECT number, vectors FROM observations WHERE number IN {LISTED} AND model = ? "
                "ORDER BY number",
                [listed(numbers), self.model],
            ).fetchall()
        return np.array([row[0] for row in rows], np.int64), stacked(row[1] for row in rows)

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


def opened(folder: Path, path: Path | None, needed: bool = True) -> tuple[Repository, Journal]:
    """A run and its journal. If that is `needed`, a misspelt `path` does not pass for empty."""
    run = Repository.open(folder)
    journal = Journal.of(run, path)
    if needed and path and not journal.path.exists():
        raise Error(f"There is no journal {journal.path}. Check the path.")
    return run, journal


def model_key(folder: Repository) -> str:
    """Equal for runs whose vectors and outputs of one input are the same."""
    described = [[*folder._widths.items()], *map(folder._metadata.get, _OF_THE_MODEL)]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:16]


def stacked(blobs: Iterable[bytes]) -> dict[str, np.ndarray]:
    """The packed arrays of single inputs, with the inputs along a first axis."""
    rows = list(map(packing.unpack, blobs))
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]} if rows else {}


def _condition(since: float | None, detector: int | None) -> tuple[str, list[Any]]:
    given = {"time >= ?": since, "detector = ?": detector}
    wanted = {text: value for text, value in given.items() if value is not None}
    return ("WHERE " if wanted else "") + " AND ".join(wanted), list(wanted.values())

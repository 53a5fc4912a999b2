"""Between a run's labels and the integers that its journal stores.

A class's number never changes, so a rename writes no record again. It changes the number's name,
and after a merge several numbers share one. The journal also keeps its renames, each with the names
that it had before. A reader applies those of its run's renames that the journal lacks, and the next
writer stores the result.

A label with several parts gets a code in the first transaction that uses it. `uses` lists the
records that have used each, and a code goes with the last of those. Parts are stored with the class
numbers, so neither a rename nor another model's order changes a code.
"""

import hashlib
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from layerknn.core import checks
from layerknn.core.classes import UNKNOWN, Classes, Rename, distinct, key_of
from layerknn.core.errors import ArgumentError, Error, Option
from layerknn.core.parts import Part, Parts, column, parts_of
from layerknn.core.tasks import SINGLE, Task
from layerknn.detector.assessment import Assessment
from layerknn.detector.wholes import PART
from layerknn.journal import schema
from layerknn.journal.database import LISTED, Connection, listed, put, replacing
from layerknn.journal.legend import OF_CLASSES, Legend, PartsLegend

SUGGESTIONS = 5
_NAMES, _RENAMES, _TASK = "classes", "renames", "task"
_Steps = list[tuple[Rename, list[str]]]
"""Each rename, with the name that each number had before it."""


@dataclass(frozen=True, eq=False)
class Translation:
    """Translates between a run's class indices and the journal's.

    A journal outlives its model, and the next one may have further classes or another order. So the
    journal numbers class names in the order in which it met them. Negative labels stay as they are.
    A class that the run lacks reads as `UNKNOWN`, so see `Journal.check_answers` for answers.

    It also turns labels into the integers that are stored, and back. A single label is stored as
    its class's number. `Codebook` does the same for labels that have parts.
    """

    to_journal: np.ndarray | None = None
    to_run: np.ndarray | None = None

    def inward(self, labels: Any) -> np.ndarray:
        return _looked_up(self.to_journal, labels)

    def outward(self, labels: Any) -> np.ndarray:
        return _looked_up(self.to_run, labels)

    def checked(self, numbers: Sequence[int], labels: Sequence[Any]) -> list[Any]:
        """The labels of these records, once they have been read against their inputs."""
        return list(labels)

    def encoded(self, numbers: Sequence[int], labels: Sequence[Any]) -> np.ndarray:
        """What to store for the labels of these records."""
        return self.inward(labels)

    def stored(self, labels: Mapping[int, Any]) -> dict[int, int]:
        """What to store for each record's label, once that is `checked`."""
        numbers = list(labels)
        codes = self.encoded(numbers, self.checked(numbers, list(labels.values())))
        return dict(zip(numbers, codes.tolist(), strict=True))

    def codes(self, stored: Any) -> np.ndarray:
        """Integers that are equal where the stored labels mean the same to this run."""
        return self.outward(stored)

    def legend(self, *codes: np.ndarray) -> Legend:
        """What these codes stand for. It outlasts the transaction."""
        return OF_CLASSES

    def labels(self, stored: Any) -> np.ndarray:
        """The run's labels for a list of stored ones."""
        codes = self.codes(stored)
        return self.legend(codes).labels(codes)

    def having(self, classes: Iterable[int]) -> list[int]:
        """The stored labels that have any of the journal's `classes`."""
        return list(classes)

    def classes_in(self, stored: Iterable[int]) -> set[int]:
        """The journal's classes that these labels have."""
        return set(stored)

    def verdicts(self, blobs: Any) -> np.ndarray:
        """The array of stored verdicts, with the run's classes and with `codes` for labels."""
        found = np.frombuffer(bytearray().join(blobs), schema.VERDICT)
        if self.to_run is not None:
            for name in schema.LABEL_FIELDS:
                found[name] = self.codes(found[name])
            for name in schema.CLASS_FIELDS:
                found[name] = self.outward(found[name])
        return found

    def fill(self, verdicts: np.ndarray, result: Assessment, new: Mapping[int, int]) -> None:
        """Gives the verdicts their labels as they are stored. `new` has each new record's row."""
        for name in schema.LABEL_FIELDS:
            verdicts[name] = getattr(result, name)
        if self.to_journal is not None:
            for name in (*schema.LABEL_FIELDS, *schema.CLASS_FIELDS):
                verdicts[name] = self.inward(verdicts[name])

    def keep_texts(self, texts: Mapping[int, Any]) -> None:
        """Keeps as much of these records' texts as `checked` needs."""

    def fits(self, number: int, text: Any) -> bool:
        """Whether the record's labels would mean the same in this copy of its text."""
        return True

    def release(self, numbers: str, parameters: Sequence[Any]) -> None:
        """Drops what only some records needed. `numbers` is a subquery with these `parameters`."""

    def suggestions(self, result: Assessment) -> list[bytes]:
        """What each input's item suggests: its likeliest few classes, the likeliest first."""
        likeliest = np.argsort(-result.probabilities, axis=1, kind="stable")[:, :SUGGESTIONS]
        return [row.tobytes() for row in self.inward(likeliest).astype("<i4")]

    def suggested(self, packed: bytes) -> tuple[list[int], np.ndarray | None]:
        """The classes or else the parts in one of the `suggestions`."""
        classes = self.outward(np.frombuffer(packed, "<i4")).tolist()
        return [x for x in dict.fromkeys(classes) if x >= 0], None

    def alternatives(self, suggestions: Sequence[bytes], verdicts: np.ndarray) -> np.ndarray:
        """The likeliest class that is not named yet or, of two classes, the one not predicted."""
        padded = b"".join([row[:12].ljust(12, b"\xff") for row in suggestions])
        likeliest = self.outward(np.frombuffer(padded, "<i4").reshape(-1, 3))
        prediction, second = verdicts["prediction"], verdicts["second_opinion"]
        other = (likeliest >= 0) & (likeliest != prediction[:, None])
        preference = other.astype(int) + (other & (likeliest != second[:, None]))
        chosen = likeliest[np.arange(len(likeliest)), preference.argmax(axis=1)]
        return np.where(other.any(axis=1), chosen, prediction)


@dataclass(frozen=True, eq=False)
class Numbering:
    """A journal's class numbers, as one run sees them.

    Attributes:
        names: Each number's name.
        renames: Those that lead to the run's names, whichever run made them.
        behind: Whether it lacks any.
        changes: The settings that a writer has to store, with their values.
    """

    translation: Translation
    names: tuple[str, ...] = ()
    renames: tuple[Rename, ...] = ()
    behind: bool = False
    changes: tuple[tuple[str, str], ...] = ()

    def keep(self, connection: Connection) -> None:
        for name, value in self.changes:
            put(connection, name, value)


def numbering_of(connection: Connection, classes: Classes, model: str) -> Numbering:
    """The numbering for a run with these classes and this model key."""
    stored = connection.settings(_NAMES, _RENAMES, _TASK, "last_record")
    if (task := stored.get(_TASK, SINGLE)) == classes.task:
        return _of_names(stored, classes, model)
    if stored["last_record"]:
        raise Error(
            "This journal was begun with ",
            Option("task", task),
            ", and this run has ",
            Option("task", classes.task),
            ". Their labels cannot be compared, so give this run a journal of its own.",
        )
    found = _of_names(stored, classes, model)
    return replace(found, changes=(*found.changes, (_TASK, classes.task)))


def _of_names(stored: Mapping[str, str], classes: Classes, model: str) -> Numbering:
    known, history, names = stored[_NAMES], stored.get(_RENAMES, "[]"), classes.names
    if names is None:
        # They go by their index, which a run like this one may have made their name since.
        if classes.count == checks.MAX_CLASSES or not _began_as_numbers(known, history):
            return Numbering(Translation())
        names = list(map(str, range(classes.count)))
    return _between(known, history, tuple(names), classes.renames, model)


@lru_cache(maxsize=8)
def _began_as_numbers(stored: str, history: str) -> bool:
    steps = msgspec.json.decode(history, type=_Steps)
    return (steps[0][1] if steps else json.loads(stored))[:2] == ["0", "1"]


@lru_cache(maxsize=8)
def _between(
    stored: str, history: str, names: tuple[str, ...], renames: tuple[Rename, ...], model: str
) -> Numbering:
    known, own = json.loads(stored), distinct(names)
    steps = msgspec.json.decode(history, type=_Steps)
    taken = {rename.key for rename, _ in steps}
    pending = [rename for rename in renames if rename.key not in taken]
    for rename in pending:
        places, new = _matched(known, steps, rename.before)
        steps.append((rename, known := known + new))
        known = [x if y == UNKNOWN else rename.after[y] for x, y in zip(known, places, strict=True)]
    seen = len(steps) if pending else _seen(steps, own, renames, model)
    earlier = steps[seen][1] if seen < len(steps) else []
    to_run, new = _matched(earlier + known[len(earlier) :], steps, own)
    changes = {_NAMES: json.dumps(known + new)} if new or pending else {}
    if pending:
        changes[_RENAMES] = msgspec.json.encode(steps).decode()
    translation = Translation()
    if to_run != list(range(len(own))):
        numbers = {index: number for number, index in reversed(list(enumerate(to_run)))}
        translation = Translation(np.array([numbers[x] for x in range(len(own))]), np.array(to_run))
    every = tuple(rename for rename, _ in steps[:seen])
    return Numbering(translation, (*known, *new), every, bool(pending), tuple(changes.items()))


def _seen(steps: _Steps, own: Sequence[str], renames: Sequence[Rename], model: str) -> int:
    """How many `steps` come before the first that renamed these very classes without this run.

    A process may be in the middle of a call when another renames, or work on a copy of the run. It
    goes on by the names from before, since a swap would mislead it.
    """

    def begin_alike(names: Sequence[str]) -> bool:
        return all(x == y for x, y in zip(own, names, strict=False))

    for place, (rename, _) in enumerate(steps):
        unseen = rename.model == model and rename not in renames
        if unseen and begin_alike(rename.before) and not begin_alike(rename.after):
            return place
    return len(steps)


def _matched(known: list[str], steps: _Steps, own: Sequence[str]) -> tuple[list[int], list[str]]:
    """Each number's index in `own`, and the names in `own` that get the next numbers.

    A name that is spelt otherwise, but for case and spacing, is the same class. A number whose name
    is not in `own` goes by its former ones, which a retrained model may still use.
    """
    exactly = {name: index for index, name in enumerate(own)}
    uses = Counter(map(key_of, own))
    loosely = {key: index for index, name in enumerate(own) if uses[key := key_of(name)] == 1}
    places = [UNKNOWN] * len(known)
    for names in (known, *(names for _, names in reversed(steps))):
        for number, name in enumerate(names):
            if places[number] == UNKNOWN:
                places[number] = exactly.get(name, loosely.get(key_of(name), UNKNOWN))
    new = sorted(set(range(len(own))).difference(places))
    return places + new, [own[index] for index in new]


def _looked_up(table: np.ndarray | None, labels: Any) -> np.ndarray:
    labels = np.asarray(labels, np.int64)
    if table is None:
        return labels
    inside = np.where(labels < len(table), table[labels.clip(0, len(table) - 1)], UNKNOWN)
    return np.where(labels < 0, labels, inside)


class Outline(NamedTuple):
    """Tells whether offsets mean the same in two copies of a text, without holding a letter of it.

    Attributes:
        spacing: A checksum of where its white space lies.
    """

    characters: int
    spacing: int

    @classmethod
    def of(cls, text: str) -> Self:
        edges = np.array([word.span() for word in re.finditer(r"\S+", text)], "<i4")
        return cls(len(text), zlib.crc32(edges.tobytes()) >> 1)


@dataclass(frozen=True, eq=False)
class Unread:
    """A label as somebody gave it, since it may take its input's text to read it.

    Attributes:
        place: Names it in a refusal.
        text: The one that stood beside it, for an input whose own the journal lacks.
    """

    given: Any
    task: Task
    place: str
    text: str | None = None

    def read(self, text: str | None, outline: Outline | None) -> Parts:
        """The journal may have the input's `text`, or only its `outline`, or neither."""
        if text is None and self.text and outline in (None, Outline.of(self.text)):
            text = self.text
        task, given = self.task, self.given
        try:
            # Parts that are read already would pass unchecked.
            label = task.one(task.to_json(given) if task._is_read(given) else given, text)  # type: ignore[attr-defined]
            if outline and (beyond := [x for x in label if x.end > outline.characters]):
                raise ArgumentError(
                    f"the entity {task.public(column([frozenset(beyond)]))[0][0]} lies outside its "
                    f"text, which has {outline.characters:,} characters."
                )
        except ArgumentError as error:
            raise ArgumentError(f"{self.place}: ", error, " Nothing was stored.") from None
        return label


@dataclass(frozen=True, eq=False, kw_only=True)
class Codebook(Translation):
    """The translation of a journal whose labels have parts, within one transaction."""

    connection: Connection
    task: Task

    def checked(self, numbers: Sequence[int], labels: Sequence[Any]) -> list[Any]:
        query = f"SELECT number, source FROM samples WHERE number IN {LISTED}"
        texts = dict(self.connection.execute(query, [listed(numbers)]))
        outlines = self._outlines(numbers)
        unread = (
            x if isinstance(x, Unread) else Unread(x, self.task, f"Record {number}")
            for number, x in zip(numbers, labels, strict=True)
        )
        return [x.read(texts.get(y), outlines.get(y)) for x, y in zip(unread, numbers, strict=True)]

    def encoded(self, numbers: Sequence[int], labels: Sequence[Any]) -> np.ndarray:
        blobs = {x: self._packed(x) for x in dict.fromkeys(labels) if isinstance(x, frozenset)}
        digests = {label: _digest(blob) for label, blob in blobs.items()}
        query = f"SELECT digest, code FROM codebook WHERE digest IN {LISTED}"
        known = dict(self.connection.execute(query, [listed(digests.values())]))
        if new := [label for label, digest in digests.items() if digest not in known]:
            query = "SELECT coalesce(max(code), 0) + 1 FROM codebook"
            first = self.connection.execute(query).fetchone()[0]
            rows = [(code, digests[x], blobs[x]) for code, x in enumerate(new, first)]
            query = "INSERT INTO codebook (code, digest, parts) VALUES (?, ?, ?)"
            self.connection.executemany(query, rows)
            known |= {digest: code for code, digest, _ in rows}
            for outdated in ("_all", "_merged"):
                vars(self).pop(outdated, None)
        codes = [known[digests[label]] if label in digests else UNKNOWN for label in labels]
        self.connection.executemany(
            "INSERT INTO uses (number, code) VALUES (?, ?) ON CONFLICT DO NOTHING",
            sorted({use for use in zip(numbers, codes, strict=True) if use[1] != UNKNOWN}),
        )
        return np.array(codes, np.int64)

    def codes(self, stored: Any) -> np.ndarray:
        codes = np.asarray(stored, np.int64)
        if not (merged := self._merged):
            return codes
        return np.array([merged.get(x, x) for x in codes.ravel().tolist()]).reshape(codes.shape)

    def legend(self, *codes: np.ndarray) -> PartsLegend:
        query = f"SELECT code, parts FROM codebook WHERE code IN {LISTED}"
        blobs = self.connection.execute(query, [listed(np.unique(np.concatenate(codes)))])
        return PartsLegend(self.task, partial(_labels, dict(blobs), Translation(None, self.to_run)))

    def having(self, classes: Iterable[int]) -> list[int]:
        wanted = set(classes)
        return [code for code, label in self._all.items() if any(x.kind in wanted for x in label)]

    def classes_in(self, stored: Iterable[int]) -> set[int]:
        return {part.kind for code in stored for part in self._all[code]}

    def fill(self, verdicts: np.ndarray, result: Assessment, new: Mapping[int, int]) -> None:
        numbers, rows = list(new), list(new.values())
        labels = np.concatenate([x[rows] for x in result._answers])
        codes = self.encoded(numbers * len(schema.LABEL_FIELDS), labels.tolist())
        for name, own in zip(schema.LABEL_FIELDS, codes.reshape(-1, len(rows)), strict=True):
            verdicts[name][rows] = own
        verdicts["unaided_prediction"] = self.inward(result._leading)
        if result._texts is not None:
            judged = result.problem == ""
            self.keep_texts({x: result._texts[row] for x, row in new.items() if judged[row]})

    def keep_texts(self, texts: Mapping[int, Any]) -> None:
        rows = [(x, *Outline.of(text)) for x, text in texts.items() if isinstance(text, str)]
        self.connection.executemany(replacing("lengths", "number", "characters", "spacing"), rows)

    def fits(self, number: int, text: Any) -> bool:
        kept = self._outlines([number]).get(number)
        return kept is None or not isinstance(text, str) or kept == Outline.of(text)

    def release(self, numbers: str, parameters: Sequence[Any]) -> None:
        connection, query = self.connection, f"SELECT code FROM uses WHERE number IN {numbers}"
        codes = {row[0] for row in connection.execute(query, parameters)}
        for table in ("uses", "lengths"):
            connection.execute(f"DELETE FROM {table} WHERE number IN {numbers}", parameters)
        connection.execute(
            f"DELETE FROM codebook WHERE code IN {LISTED} "
            "AND NOT EXISTS (SELECT 1 FROM uses WHERE uses.code = codebook.code)",
            [listed(codes)],
        )

    def suggestions(self, result: Assessment) -> list[bytes]:
        assert result._parts is not None
        return [self._rated(x, self.inward).tobytes() for x in result._parts]

    def suggested(self, packed: bytes) -> tuple[list[int], np.ndarray | None]:
        rated = self._rated(np.frombuffer(packed, PART), self.outward)
        return [], rated[rated["kind"] != UNKNOWN]

    def alternatives(self, suggestions: Sequence[bytes], verdicts: np.ndarray) -> np.ndarray:
        """The second opinion with its most doubtful part the other way, if that is a third one."""
        legend = self.legend(verdicts["prediction"], verdicts["second_opinion"])
        own, second = (legend.labels(verdicts[x]) for x in ("prediction", "second_opinion"))
        rated = (self.suggested(packed)[1] for packed in suggestions)
        return column(map(_alternative, rated, own, second))

    @cached_property
    def _all(self) -> dict[int, Parts]:
        """Every label, with the journal's class numbers."""
        rows = self.connection.execute("SELECT code, parts FROM codebook ORDER BY code")
        return _labels(dict(rows), Translation())

    @cached_property
    def _merged(self) -> dict[int, int]:
        """The first code that means the same as each, where two class numbers share a class.

        They do once a class of an earlier model has been renamed to one of this model's.
        """
        if self.to_run is None or self.to_journal is None:
            return {}
        if (self.to_run != UNKNOWN).sum() == len(self.to_journal):
            return {}
        same = np.where(self.to_run < 0, np.arange(len(self.to_run)), self.inward(self.to_run))
        first: dict[Parts, int] = {}
        return {
            code: first.setdefault(frozenset(x._replace(kind=same[x.kind]) for x in label), code)
            for code, label in self._all.items()
        }

    def _outlines(self, numbers: Iterable[int]) -> dict[int, Outline]:
        query = f"SELECT number, characters, spacing FROM lengths WHERE number IN {LISTED}"
        return {x: Outline(*rest) for x, *rest in self.connection.execute(query, [listed(numbers)])}

    def _packed(self, label: Parts) -> bytes:
        kinds = self.inward([part.kind for part in label]).tolist()
        stored = sorted((*part[:2], kind) for part, kind in zip(label, kinds, strict=True))
        return np.array(stored, "<i4").tobytes()

    @staticmethod
    def _rated(parts: np.ndarray, renumber: Any) -> np.ndarray:
        found = parts.copy()
        found["kind"] = renumber(parts["kind"])
        return found


def _digest(packed: bytes) -> str:
    """An index cannot hold a long label itself."""
    return hashlib.sha256(packed).hexdigest()[:32]


def _labels(blobs: Mapping[int, bytes], translation: Translation) -> dict[int, Parts]:
    """Parts of a class that the run lacks are left out."""
    values = np.frombuffer(bytearray().join(blobs.values()), "<i4").reshape(-1, len(Part._fields))
    values[:, 2] = translation.outward(values[:, 2])
    parts, found, end = list(map(Part._make, values.tolist())), {}, 0
    for code, blob in blobs.items():
        own = parts[end : (end := end + len(blob) // (4 * len(Part._fields)))]
        found[code] = frozenset(part for part in own if part.kind != UNKNOWN)
    return found


def _alternative(rated: Any, prediction: Any, second: Any) -> Any:
    for row in np.argsort(abs(rated["probability"] - 0.5), kind="stable")[:2]:
        part = Part(*rated[list(Part._fields)][row].tolist())
        apart = frozenset(x for x in parts_of(second) if x.end <= part.start or part.end <= x.start)
        if (other := second - {part} if part in second else apart | {part}) != prediction:
            return other
    return second

"""The codes of labels that have several parts, so that the rest of the journal holds integers.

A label gets its code in the first transaction that uses it. `uses` lists the records that have used
each, and a code goes with the last of those. Parts are stored with the journal's class numbers, so
neither a rename nor another model's order changes a code.
"""

import hashlib
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import ArgumentError
from layerknn.core.parts import Part, Parts, column, parts_of
from layerknn.core.tasks import Task
from layerknn.detector.assessment import Assessment
from layerknn.detector.wholes import PART
from layerknn.journal import schema
from layerknn.journal.database import LISTED, Connection, listed, replacing
from layerknn.journal.legend import PartsLegend
from layerknn.journal.payloads import Translation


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

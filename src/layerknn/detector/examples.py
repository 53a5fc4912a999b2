"""A repository's rows as labelled inputs, for each task: one class, several tags, or entities."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from layerknn.core import checks, neighbours
from layerknn.core import parts as labelling
from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.errors import ArgumentError, some
from layerknn.core.neighbours import Measuring, NeighborTable, checked
from layerknn.core.observation import Observation, first_classes
from layerknn.core.outputs import Activations
from layerknn.core.parts import OUTSIDE, column
from layerknn.core.tasks import ENTITIES, MULTILABEL, SINGLE
from layerknn.detector.entities import MEASURES, SHOWN, TextInputs, by_text, flattened, word_counts
from layerknn.detector.evidence.spelling import shapes_of
from layerknn.detector.multilabel import TaggedInputs
from layerknn.repository import Repository
from layerknn.search.options import SearchOptions
from layerknn.store.manifest import GROUP_END
from layerknn.store.snapshot import word_tags
from layerknn.store.transaction import Transaction

if TYPE_CHECKING:
    from layerknn.data.previews import Original

Arrays = Mapping[str, np.ndarray]
Read = Callable[..., Observation]
"""Checks a table, outputs and `parts=`, as `Scorer.observe` does."""
_PREVIEWS_AT_ONCE = 4_096
_OPENING, _CLOSING, _CONTEXT = "⟦", "⟧", 40
_UNMARKED = str.maketrans(_OPENING + _CLOSING, "[]")


class Content(NamedTuple):
    """All that is stored of some inputs, as `Examples.append` takes it."""

    vectors: Arrays
    labels: np.ndarray
    previews: Sequence[bytes] | None
    parts: Arrays


@dataclass(frozen=True, eq=False)
class Examples:
    """The rows of a repository as labelled inputs. Here, each row is one.

    Make a new one after the rows have changed.
    """

    repository: Repository
    classes: Classes
    observation: ClassVar[type[Observation]] = Observation

    @property
    def ids(self) -> np.ndarray:
        """The inputs' ids, in training order."""
        return self.repository.ids

    @property
    def labels(self) -> np.ndarray:
        """Their labels."""
        return self.repository.labels

    def labels_of(self, ids: Any) -> np.ndarray:
        return self.repository.labels[self.positions(ids)]

    def positions(self, ids: Any) -> np.ndarray:
        """Those of all rows of these inputs."""
        return self.repository._positions(ids)

    def row_ids(self, ids: Any) -> np.ndarray:
        return self.repository.ids[self.positions(ids)]

    def content(self, ids: Any) -> Content:
        repository, positions = self.repository, self.positions(ids)
        vectors = {layer: repository._vectors(layer, positions) for layer in repository.layers}
        previews = repository._snapshot.previews(positions) if repository._keeps_previews else None
        return Content(vectors, self.labels_of(ids), previews, {})

    def showing(self, ids: np.ndarray, originals: Mapping[int, "Original"]) -> dict[int, set[Any]]:
        """For each of the `originals` that can be compared, those of `ids` that show the same."""
        found: dict[int, set[Any]] = {}
        wanted = defaultdict(list)
        for key, original in originals.items():
            if payload := _payload(original.preview):
                wanted[payload].append(found.setdefault(key, set()))
        for first in range(0, len(ids) if wanted else 0, _PREVIEWS_AT_ONCE):
            some = ids[first : first + _PREVIEWS_AT_ONCE]
            for name, preview in zip(some.tolist(), self.repository._previews(some), strict=True):
                for names in wanted.get(_payload(preview), ()):
                    names.add(name)
        return found

    def split(self, layers: Arrays, texts: Sequence[str], shown: bool) -> tuple[Arrays, Arrays]:
        """The `vectors` and `parts` of captured inputs. These quote `texts` that may be `shown`."""
        return layers, {}

    def outputs(self, activations: Activations, texts: Sequence[str]) -> np.ndarray:
        """The outputs of captured inputs, as `observed` takes them."""
        return activations.outputs

    def append(
        self,
        change: Transaction,
        vectors: Arrays,
        labels: np.ndarray,
        ids: Any,
        previews: Sequence[bytes] | None = None,
        parts: Arrays | None = None,
    ) -> None:
        """Makes rows of labelled inputs. `vectors` and `parts` are as in an `Observation`."""
        change.append(vectors, labels, ids, previews)

    def relabel(self, change: Transaction, ids: Any, labels: Any) -> None:
        change.relabel(ids, labels)

    def remove(self, change: Transaction, ids: Any) -> None:
        change.remove(ids)

    def observed(
        self, table: NeighborTable, outputs: np.ndarray, parts: Arrays, read: Read
    ) -> Observation:
        """The observation of some inputs, from the `table` of their rows."""
        return read(table, outputs)

    def inputs_of(self, rows: np.ndarray, parts: Arrays) -> np.ndarray:
        """For each input, the stored one that has the `rows` which were matched with its own."""
        return rows

    def left_out(
        self,
        ids: Any,
        outputs: np.ndarray,
        k: int,
        search: SearchOptions,
        evidence: Measuring,
        read: Read,
    ) -> Observation:
        """Stored inputs with their labels, each as it would be observed if it were not stored."""
        table = self.repository._leave_one_out(k, self.positions(ids), search, evidence)
        found = self.observed(table, outputs, self._parts_of(ids), read)
        return replace(found, labels=self.labels_of(ids))

    def table_like(self, k: int, evidence: Measuring) -> NeighborTable:
        """A table of no inputs, with the shapes and the classes of those to come."""
        widths = self.repository._widths
        nothing = {layer: np.empty((0, width), np.float32) for layer, width in widths.items()}
        return self.repository._search(nothing, k, {}, evidence)

    def _parts_of(self, ids: Any) -> Arrays:
        """What `split` gave in `parts` for these stored inputs, as far as `observed` needs it."""
        return {}


def _payload(preview: bytes) -> bytes:
    """Without the header, whose version may differ."""
    return preview.partition(b"\n")[2]


class TaggedExamples(Examples):
    """Each row has a bit for each tag. Its label in a table is its first tag, or `UNKNOWN`."""

    observation = TaggedInputs

    @cached_property
    def labels(self) -> np.ndarray:
        return self.labels_of(self.ids)

    def labels_of(self, ids: Any) -> np.ndarray:
        if not len(ids):
            return np.empty(0, object)
        return labelling.from_matrix(self.repository._snapshot.tags_at(self.positions(ids)))

    def append(
        self,
        change: Transaction,
        vectors: Arrays,
        labels: np.ndarray,
        ids: Any,
        previews: Sequence[bytes] | None = None,
        parts: Arrays | None = None,
    ) -> None:
        labels = labelling.column(labels)
        tags = labelling.to_matrix(labels, self.classes.count)
        change.append(vectors, first_classes(labels), ids, previews, tags)

    def relabel(self, change: Transaction, ids: Any, labels: Any) -> None:
        labels = labelling.column(labels)
        change.relabel(ids, first_classes(labels), labelling.to_matrix(labels, self.classes.count))


class WordExamples(Examples):
    """A row's id is that of its text and its span, such as "17#4-9". A text without words has none.

    The ids of texts are therefore always strings.
    """

    observation = TextInputs

    @cached_property
    def ids(self) -> np.ndarray:
        firsts = self.repository.ids[self._starts[:-1]].tolist()
        return np.array([name.rpartition(GROUP_END)[0] for name in firsts], str)

    @cached_property
    def labels(self) -> np.ndarray:
        return self.labels_of(self.ids)

    def labels_of(self, ids: Any) -> np.ndarray:
        tags = (self.repository.labels[rows] for rows in self._rows(ids))
        return column(map(labelling.from_tags, tags, self._parts_of(ids)["spans"]))

    def positions(self, ids: Any) -> np.ndarray:
        return flattened(self._rows(ids), (), np.int64)

    def content(self, ids: Any) -> Content:
        from layerknn.data import previews as previewing  # It loads Pillow.

        found, parts = super().content(ids), dict(self._parts_of(ids))
        counts = word_counts(parts)
        if found.previews is not None:
            parts["contexts"] = by_text(
                np.array([*map(previewing.read, found.previews)], str), counts
            )
        vectors = {layer: by_text(x, counts) for layer, x in found.vectors.items()}
        return Content(vectors, found.labels, None, parts)

    def showing(self, ids: np.ndarray, originals: Mapping[int, "Original"]) -> dict[int, set[Any]]:
        from layerknn.data import previews as previewing

        def beginning(text: str) -> str:
            return text.translate(_UNMARKED).replace("…", "").lstrip()[: _CONTEXT // 2]

        def shows(name: str, text: str) -> bool:
            parts = self.content([name]).parts
            return np.array_equal(parts["contexts"][0], _contexts(text, parts["spans"][0]))

        firsts = self.repository._snapshot.previews(self._starts[[self._numbers[x] for x in ids]])
        candidates = defaultdict(list)
        for name, preview in zip(ids.tolist(), firsts, strict=True):
            candidates[beginning("".join(in_context(str(previewing.read(preview)))))].append(name)
        return {
            key: {name for name in candidates[beginning(x.source)] if shows(name, x.source)}
            for key, x in originals.items()
            if x.source
        }

    def split(self, layers: Arrays, texts: Sequence[str], shown: bool) -> tuple[Arrays, Arrays]:
        assert isinstance(layers, Activations)
        assert layers.words is not None
        parts = {"spans": by_text(layers.words.spans, layers.words.counts)}
        parts["length"] = column(np.array([len(text)]) for text in texts)
        if shown:
            parts["contexts"] = column(map(_contexts, texts, parts["spans"]))
        return {layer: by_text(x, layers.words.counts) for layer, x in layers.items()}, parts

    def outputs(self, activations: Activations, texts: Sequence[str]) -> np.ndarray:
        words = activations.words
        assert words is not None
        shapes = flattened([*map(shapes_of, texts, words.split(words.spans))], (), np.float32)
        return by_text(np.column_stack([activations.outputs, shapes]), words.counts)

    def append(
        self,
        change: Transaction,
        vectors: Arrays,
        labels: np.ndarray,
        ids: Any,
        previews: Sequence[bytes] | None = None,
        parts: Arrays | None = None,
    ) -> None:
        from layerknn.data import previews as previewing

        assert parts is not None
        change.group_rows(word_tags(self.classes).count)
        spans, texts = parts["spans"], checks.row_ids(ids, len(labels)).tolist()
        names = [
            f"{text}{GROUP_END}{start}-{end}"
            for text, own in zip(texts, spans, strict=True)
            for start, end in own.tolist()
        ]
        if names:
            shown = [
                previewing.of_text(x) for own in parts.get("contexts", ()) for x in own.tolist()
            ]
            layers = {layer: np.concatenate([*words]) for layer, words in vectors.items()}
            tags = np.concatenate([*map(labelling.to_tags, labels, spans)])
            change.append(layers, tags, np.array(names), shown)

    def relabel(self, change: Transaction, ids: Any, labels: Any) -> None:
        tags = map(labelling.to_tags, labels, self._parts_of(ids)["spans"])
        change.relabel(self.row_ids(ids), flattened([*tags], (), np.int64))

    def remove(self, change: Transaction, ids: Any) -> None:
        # The texts may have been appended in this very change.
        staged = type(self)(type(self.repository)(change.staged()), self.classes)
        change.remove(staged.row_ids(ids))

    def observed(
        self, table: NeighborTable, outputs: np.ndarray, parts: Arrays, read: Read
    ) -> Observation:
        counts, slots = word_counts(parts), word_tags(self.classes).count
        arrays = {
            x: y[:, :, :slots].copy() for x, y in (table._evidence or {}).items() if x in MEASURES
        }
        arrays["ids"] = neighbours.ids_at(table, np.s_[:, :, :SHOWN])
        arrays |= {"labels": table.labels.astype(np.int32), "distances": table.distances}
        found = {name: by_text(array, counts) for name, array in arrays.items()}
        return read(self._of_texts(table, outputs, counts), outputs, parts={**parts, **found})

    def inputs_of(self, rows: np.ndarray, parts: Arrays) -> np.ndarray:
        each = by_text(rows, word_counts(parts))
        texts = ({name.rpartition(GROUP_END)[0] for name in own.tolist()} for own in each)
        return np.array([own.pop() if len(own) == 1 else "" for own in texts], str)

    def table_like(self, k: int, evidence: Measuring) -> NeighborTable:
        return self._of_texts(super().table_like(k, False), column([]), np.empty(0, int))

    def _of_texts(
        self, words: NeighborTable, outputs: np.ndarray, counts: np.ndarray
    ) -> NeighborTable:
        """The table with a row for each text. One without words has no neighbour."""
        shape, worded = (len(counts), *words.labels.shape[1:]), counts > 0
        starts = (counts.cumsum() - counts)[worded]
        chosen = starts + np.array([logs[:, OUTSIDE].argmin() for logs in outputs[worded]], int)
        names, tags = neighbours.ids_at(words, chosen), words.labels[chosen]
        ids, labels = np.full(shape, "", names.dtype), np.full(shape, UNKNOWN)
        ids[worded], labels[worded] = names, np.where(tags == OUTSIDE, UNKNOWN, (tags - 1) // 2)
        distances = np.zeros(shape, np.float32)
        distances[worded] = np.add.reduceat(words.distances, starts) / counts[worded, None, None]
        arrays: dict[str, Any] = {"ids": ids, "labels": labels, "distances": distances}
        classes, firsts = self.classes.by_index, self._first_counts
        return replace(words, **arrays, _classes=classes, _counts=firsts, _evidence=None)

    def _parts_of(self, ids: Any) -> Arrays:
        each = (places(self.repository.ids[rows].tolist())[1:] for rows in self._rows(ids))
        return {"spans": column(map(np.column_stack, each))}

    def _rows(self, ids: Any) -> list[np.ndarray]:
        """The positions of each text's words."""
        names = [str(name) for name in np.asarray(ids).tolist()]
        if absent := [name for name in names if name not in self._numbers]:
            raise ArgumentError(f"The repository has no texts with the ids {some(absent)}.")
        return [np.arange(*self._starts[x : x + 2]) for x in map(self._numbers.__getitem__, names)]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.ids.tolist())}

    @property
    def _starts(self) -> np.ndarray:
        return self.repository._snapshot.group_starts

    @cached_property
    def _first_counts(self) -> np.ndarray:
        """How many stored texts have each type as their first class."""
        tags, count = self.repository.labels, self.classes.count
        firsts = np.minimum.reduceat(np.where(tags > 0, (tags - 1) // 2, count), self._starts[:-1])
        return np.bincount(firsts, minlength=count)[:count]


EXAMPLES: dict[str, type[Examples]] = {
    SINGLE: Examples,
    MULTILABEL: TaggedExamples,
    ENTITIES: WordExamples,
}


def examples_of(repository: Repository, classes: Classes | None = None) -> Examples:
    """The labelled inputs that `repository` holds. One that is being built needs `classes`."""
    classes = classes or repository._classes
    return EXAMPLES[classes.task](repository, classes)


def observed(
    table: Any,
    outputs: Any,
    kind: str = "auto",
    labels: Any = None,
    classes: int = 0,
    parts: Any = None,
) -> Observation:
    """`Observation.of` for the task of the table's run."""
    own = EXAMPLES[checked(table)._classes.task].observation
    return own.of(table, outputs, kind, labels, classes, parts)


def places(ids: Sequence[str]) -> tuple[list[str], np.ndarray, np.ndarray]:
    """From the ids of stored words, the ids of their texts, and their starts and ends."""
    split = [name.rpartition(GROUP_END) for name in ids]
    starts, ends = np.array([x[2].split("-") for x in split]).astype(np.int64).T
    return [x[0] for x in split], starts, ends


def in_context(preview: str) -> tuple[str, str, str]:
    """What comes before a stored word, the word, and what comes after, from its preview's text."""
    before, _, rest = preview.partition(_OPENING)
    word, _, after = rest.partition(_CLOSING)
    return before, word, after


def _contexts(text: str, spans: np.ndarray) -> np.ndarray:
    """The text of each word's preview."""
    text = text.translate(_UNMARKED)

    def marked(start: int, end: int) -> str:
        before = "…" * (start > _CONTEXT) + text[max(start - _CONTEXT, 0) : start]
        after = text[end : end + _CONTEXT] + "…" * (end + _CONTEXT < len(text))
        return f"{before}{_OPENING}{text[start:end][: 2 * _CONTEXT]}{_CLOSING}{after}"

    return np.array([marked(*span) for span in spans.tolist()], str)

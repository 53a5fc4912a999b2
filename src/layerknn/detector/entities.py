"""Entities in a text. A row is a word with its tag, and an input is all the rows of one text.

The evidence model rates each word as if it were an input with one class. A chain then joins the
words into entities, and into whole answers.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
import scipy

from layerknn.core import checks, neighbours
from layerknn.core import parts as labelling
from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import ArgumentError, some
from layerknn.core.neighbours import Measuring, NeighborTable, checked
from layerknn.core.observation import Observation
from layerknn.core.outputs import Activations, Outputs
from layerknn.core.parts import OUTSIDE, column
from layerknn.core.tasks import task_of
from layerknn.detector import wholes
from layerknn.detector.chain import Chain
from layerknn.detector.evidence.hedge import Hedge
from layerknn.detector.evidence.local_fit import LocalFit
from layerknn.detector.evidence.neighbours import Neighbours
from layerknn.detector.evidence.ridge import RidgeScores
from layerknn.detector.evidence.spelling import Spelling, shapes_of
from layerknn.detector.model import EvidenceModel, Sources, weighed
from layerknn.detector.schema import Array
from layerknn.detector.single import Arrays, Content, Examples, Read
from layerknn.detector.wholes import PART, Breakdown, PartedObservation, PartModel, Whole
from layerknn.search.geometry import SLOTS
from layerknn.store.manifest import GROUP_END
from layerknn.store.snapshot import word_tags
from layerknn.store.transaction import Transaction

if TYPE_CHECKING:
    from layerknn.data.previews import Original

# Each word keeps the ids of so many of its neighbours, for people to look at.
SHOWN = 5
# A span is shown from this probability on, and a text has at least so many that are.
LIKELY, LEAST_SHOWN = 0.05, 3
_OPENING, _CLOSING, _CONTEXT = "⟦", "⟧", 40
_UNMARKED = str.maketrans(_OPENING + _CLOSING, "[]")
# There are no Gaussians among them, since those cannot leave out a whole text.
_SOURCES = Neighbours, LocalFit, RidgeScores, Hedge, Spelling
_MEASURES = "fit_classes", "fit_weights", "ridge_classes", "ridge_scores", "ridge_raised"
# A function that gives only spans has log probabilities that no evidence could overrule.
_LEAST_LOG = -20
_LEAST_SPANS = 30
_BLOCK = 2**20


class TextInputs(PartedObservation):
    """Texts. Each entry of `outputs.values`, `vectors` and `parts` has a row for each word.

    The last column of `outputs.values` is the word's shape, which is kept wherever outputs are.
    The `table` has the words' mean distances, and the neighbours of the word that is the likeliest
    to be in an entity.
    """

    @classmethod
    def of(
        cls,
        table: Any,
        outputs: Any,
        kind: str = "auto",
        labels: Any = None,
        classes: int = 0,
        parts: Arrays | None = None,
    ) -> Self:
        assert parts is not None
        count = len(checked(table))
        known = None if labels is None else task_of(table._classes).read(labels, count)
        ragged = {name: column(values) for name, values in parts.items()}
        return cls(table, Outputs(column(outputs), "logits"), np.arange(count), known, parts=ragged)

    @cached_property
    def counts(self) -> np.ndarray:
        """Each text's number of words."""
        return _counts(self.parts)

    @cached_property
    def words(self) -> Observation:
        """All words, as inputs whose classes are the tags."""
        layers, tags = self.table.layers, word_tags(self.table._classes)

        def flat(name: str, last: int, kind: type) -> np.ndarray:
            return _flat(self.parts[name], (len(layers), last), kind)

        labels, slots = flat("labels", self.table.k, np.int64), min(tags.count, SLOTS)
        table = NeighborTable(
            layers,
            np.broadcast_to(0, labels.shape),
            labels,
            flat("distances", self.table.k, np.float32),
            _classes=tags,
            _evidence={
                x: flat(x, slots, np.int32 if x.endswith("_classes") else np.float32)
                for x in _MEASURES
                if x in self.parts
            },
        )
        values = _flat(self.outputs.values, (tags.count + 1,), np.float32)
        outputs, shapes = (
            Outputs(values[:, :-1].clip(_LEAST_LOG), "logits"),
            {"shapes": values[:, -1]},
        )
        truth = None
        if self.labels is not None:
            truth = _flat([*map(labelling.to_tags, self.labels, self.parts["spans"])], (), np.int64)
        return Observation(table, outputs, np.arange(len(values)), truth, parts=shapes)

    @cached_property
    def prediction(self) -> np.ndarray:
        return self.entities([logs.argmax(axis=1) for logs in self._logs])

    @cached_property
    def confidence(self) -> np.ndarray:
        each = (Outputs(logs, "logits").confidence.prod() for logs in self._logs)
        return np.fromiter(each, float)

    @property
    def leading(self) -> np.ndarray:
        each = (logs[:, 1:].max(axis=0, initial=-np.inf).argmax() for logs in self._logs)
        return np.fromiter(each, np.int64) // 2

    @property
    def blank(self) -> np.ndarray:
        return self.counts == 0

    @property
    def outvoted(self) -> np.ndarray:
        wrong = neighbours.dominant_class(self.words.table) != self.words.truth[:, None]
        return np.array([words.any(axis=0) for words in _split(wrong, self.counts)])

    @property
    def shown_words(self) -> np.ndarray:
        def shown(row: int) -> dict[str, np.ndarray]:
            near = {
                x: self.parts[x][row][:, :, :SHOWN].copy() for x in ("ids", "labels", "distances")
            }
            return {"spans": self.parts["spans"][row], **near}

        return column(map(shown, range(len(self))))

    def blocks(self) -> list[slice]:
        tags = 1 + 2 * self.table._classes.count
        # A step of the chain compares all pairs of tags in each text.
        numbers = (tags * (self.counts + tags)).cumsum() // _BLOCK
        starts = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist()]
        return [slice(*ends) for ends in zip(starts, [*starts[1:], len(self)], strict=True)]

    def entities(self, tags: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        """The labels that the `tags` of each text's words spell."""
        return column(map(labelling.from_tags, tags, self.parts["spans"]))

    @property
    def _logs(self) -> list[np.ndarray]:
        return [values[:, :-1] for values in self.outputs.values]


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
        return _flat(self._rows(ids), (), np.int64)

    def content(self, ids: Any) -> Content:
        from layerknn.data import previews as previewing  # It loads Pillow.

        found, parts = super().content(ids), dict(self._parts_of(ids))
        counts = _counts(parts)
        if found.previews is not None:
            parts["contexts"] = _split(
                np.array([*map(previewing.read, found.previews)], str), counts
            )
        vectors = {layer: _split(x, counts) for layer, x in found.vectors.items()}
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
        parts = {"spans": _split(layers.words.spans, layers.words.counts)}
        parts["length"] = column(np.array([len(text)]) for text in texts)
        if shown:
            parts["contexts"] = column(map(_contexts, texts, parts["spans"]))
        return {layer: _split(x, layers.words.counts) for layer, x in layers.items()}, parts

    def outputs(self, activations: Activations, texts: Sequence[str]) -> np.ndarray:
        words = activations.words
        assert words is not None
        shapes = _flat([*map(shapes_of, texts, words.split(words.spans))], (), np.float32)
        return _split(np.column_stack([activations.outputs, shapes]), words.counts)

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
        change.relabel(self.row_ids(ids), _flat([*tags], (), np.int64))

    def remove(self, change: Transaction, ids: Any) -> None:
        # The texts may have been appended in this very change.
        staged = type(self)(type(self.repository)(change.staged()), self.classes)
        change.remove(staged.row_ids(ids))

    def observed(
        self, table: NeighborTable, outputs: np.ndarray, parts: Arrays, read: Read
    ) -> Observation:
        counts, slots = _counts(parts), word_tags(self.classes).count
        arrays = {
            x: y[:, :, :slots].copy() for x, y in (table._evidence or {}).items() if x in _MEASURES
        }
        arrays["ids"] = neighbours.ids_at(table, np.s_[:, :, :SHOWN])
        arrays |= {"labels": table.labels.astype(np.int32), "distances": table.distances}
        found = {name: _split(array, counts) for name, array in arrays.items()}
        return read(self._of_texts(table, outputs, counts), outputs, parts={**parts, **found})

    def inputs_of(self, rows: np.ndarray, parts: Arrays) -> np.ndarray:
        each = _split(rows, _counts(parts))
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


@dataclass(frozen=True, eq=False)
class SpanBreakdown(Breakdown):
    """`tags` has the words' tags for each of the `answers`. `weights` are `SpanModel.spans`."""

    texts: TextInputs
    chain: Chain
    tags: tuple[np.ndarray, np.ndarray]
    weights: np.ndarray

    def parts(self, answer: Whole) -> np.ndarray:
        chain, words = self.chain, np.arange(len(self.tags[0]))
        own, given = (_entities(self.tags[x]) for x in (0, answer is self.answers[1]))
        alone = np.column_stack([words, words, chain.marginals[:, 1::2].argmax(axis=1)])
        shown = own, given, chain.likely(LIKELY)
        rows, inverse = np.unique(np.vstack([*shown, alone]), axis=0, return_inverse=True)
        places = np.split(inverse.ravel(), np.cumsum([*map(len, shown)]))
        (first, last, kind), found = rows.T, np.zeros(len(rows), PART)
        spans = _flat(self.texts.parts["spans"], (2,), np.int64)
        found["start"], found["end"], found["kind"] = spans[first, 0], spans[last, 1], kind
        found["prediction"][places[0]] = found["answer"][places[1]] = True
        found["probability"] = scipy.special.expit(
            wholes.corrected(_features(chain, rows), self.weights)
        )
        logs = self.texts.words.outputs.log_probabilities
        inner = logs[:, 2::2].cumsum(axis=0)
        found["confidence"] = np.exp(
            logs[first, 1 + 2 * kind] + inner[last, kind] - inner[first, kind]
        )
        texts, kept = chain.texts[first], np.isin(np.arange(len(rows)), np.concatenate(places[:3]))
        order = np.lexsort((-found["probability"], ~kept, texts))
        kept[order] |= np.arange(len(rows)) - np.searchsorted(texts, texts) < LEAST_SHOWN
        return _split(found[kept], np.bincount(texts[kept], minlength=len(chain.counts)))


@dataclass(frozen=True, eq=False)
class SpanModel(PartModel):
    """The evidence model of the words' tags, whose probabilities a `Chain` joins.

    Attributes:
        spans: Correct the probability of a span, since its words do not err independently.
    """

    words: EvidenceModel
    spans: Annotated[np.ndarray, Array(3)]

    def breakdown(self, observation: PartedObservation) -> SpanBreakdown:
        assert isinstance(observation, TextInputs)
        outputs, joined = observation.words.outputs, self._chain(observation)
        counts, texts, words = joined.counts, joined.texts, np.arange(len(joined.shares))
        expected = np.zeros((len(counts), observation.table._classes.count))
        np.add.at(expected, texts, joined.marginals[:, 1::2])

        def whole(tags: np.ndarray) -> Whole:
            worst, lacking = np.zeros(len(counts)), expected.copy()
            np.maximum.at(worst, texts, 1 - joined.marginals[words, tags])
            first, last, kind = _entities(tags).T
            np.subtract.at(lacking, (texts[first], kind), joined.of_entities(first, last, kind))
            return Whole(
                observation.entities(_split(tags, counts)),
                joined.log_probability(tags),
                np.bincount(texts, outputs.log_probabilities[words, tags], len(counts)),
                worst,
                counts,
                -np.expm1(-lacking.clip(0)).astype(np.float32),
            )

        own, likeliest = joined.valid(outputs.prediction), joined.likeliest()
        shares, answers = _split(joined.marginals, counts), (whole(own), whole(likeliest))
        return SpanBreakdown(shares, answers, observation, joined, (own, likeliest), self.spans)

    @classmethod
    def _untaught(cls, whole: np.ndarray, observation: PartedObservation) -> Self:
        assert isinstance(observation, TextInputs)
        if not len(words := observation.words):
            raise ArgumentError("None of these texts has a word. Fit on other labelled texts.")
        sources = Sources({kind.name: kind.fit(words) for kind in _SOURCES})
        untaught = np.zeros(1 + sources.width), np.zeros(words.outputs.classes + 1)
        return cls(whole, EvidenceModel(sources, *untaught), np.zeros(3))

    def _taught(self, observation: PartedObservation, counts: np.ndarray, step: float) -> Self:
        assert isinstance(observation, TextInputs)
        if not len(words := observation.words):
            return self
        named = 1 - np.exp(words.outputs.log_probabilities[:, OUTSIDE])
        voted = (words.table.labels != OUTSIDE).mean(axis=(1, 2))
        interest = np.maximum.reduce([words.truth != OUTSIDE, named, voted]) + 1e-3
        kept, times = wholes.thinned(interest, wholes.MOST_PARTS / 2)
        found = weighed(self.words, words[kept], times * counts.repeat(observation.counts)[kept])
        old = self.words.weights, self.words.biases
        weights, biases = (wholes.towards(x, y, step) for x, y in zip(old, found, strict=True))
        model = replace(self, words=replace(self.words, weights=weights, biases=biases))
        return replace(
            model, spans=wholes.towards(self.spans, model._spans(observation, counts), step)
        )

    def _spans(self, observation: TextInputs, counts: np.ndarray) -> np.ndarray:
        """The `spans` that suit these texts."""
        found = []
        for rows, texts in zip(observation.blocks(), observation.in_blocks(), strict=True):
            chain, true = self._chain(texts), {*map(tuple, _entities(texts.words.truth).tolist())}
            likely = chain.likely(LIKELY / 5)
            truth = np.array([tuple(x) in true for x in likely.tolist()], bool)
            found.append((_features(chain, likely), truth, counts[rows][chain.texts[likely[:, 0]]]))
        features, truth, times = map(np.concatenate, zip(*found, strict=True))
        return (
            wholes.logistic(features, truth, times, 1) if len(truth) >= _LEAST_SPANS else self.spans
        )

    def _chain(self, texts: TextInputs) -> Chain:
        shares = [x for *_, x in self.words.by_block(texts.words)]
        return Chain.of(_flat(shares, (texts.words.outputs.classes,), float), texts.counts)

    def _inner_sizes(self, layers: int, classes: int) -> dict[str, int]:
        return {"layers": layers, "classes": 1 + 2 * classes}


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


def _features(chain: Chain, entities: np.ndarray) -> np.ndarray:
    """The log odds of each of the (n, 3) entities, and the log of its number of words."""
    odds = scipy.special.logit(chain.of_entities(*entities.T).clip(1e-9, 1 - 1e-6))
    return np.column_stack([odds, np.log1p(entities[:, 1] - entities[:, 0])])


def _entities(tags: np.ndarray) -> np.ndarray:
    """The first word, last word and kind of each entity in valid `tags`."""
    inner = (tags != OUTSIDE) & (tags % 2 == 0)
    first, last = tags % 2 == 1, (tags != OUTSIDE) & ~np.append(inner[1:], False)[: len(tags)]
    return np.column_stack([np.flatnonzero(first), np.flatnonzero(last), tags[first] // 2])


def _counts(parts: Arrays) -> np.ndarray:
    return np.fromiter(map(len, parts["spans"]), np.int64)


def _split(array: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """An object array with so many of the rows in each entry."""
    return column(np.split(array, counts.cumsum())[:-1])


def _flat(arrays: Any, shape: tuple[int, ...], kind: type) -> np.ndarray:
    """The rows of all `arrays`, of which there may be none."""
    return np.concatenate([np.empty((0, *shape), kind), *arrays], dtype=kind)

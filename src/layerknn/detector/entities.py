"""Entities in a text. A row is a word with its tag, and an input is all the rows of one text.

The evidence model rates each word as if it were an input with one class. A chain then joins the
words into entities, and into whole answers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
import scipy

from layerknn.core import neighbours
from layerknn.core import parts as labelling
from layerknn.core.errors import ArgumentError
from layerknn.core.neighbours import NeighborTable, checked
from layerknn.core.observation import Observation
from layerknn.core.outputs import Outputs
from layerknn.core.parts import OUTSIDE, column, entities_in
from layerknn.core.tasks import task_of
from layerknn.detector.evidence.hedge import Hedge
from layerknn.detector.evidence.local_fit import LocalFit
from layerknn.detector.evidence.neighbours import Neighbours
from layerknn.detector.evidence.ridge import RidgeScores
from layerknn.detector.evidence.spelling import Spelling
from layerknn.detector.logit import MOST_THINNED, corrected_odds, logistic, thinned, towards
from layerknn.detector.model import EvidenceModel, Sources
from layerknn.detector.schema import Array
from layerknn.detector.wholes import PART, Breakdown, PartedObservation, PartModel, WholeAnswer
from layerknn.search.geometry import SLOTS
from layerknn.store.snapshot import word_tags

# Each word keeps the ids of so many of its neighbours, for people to look at.
SHOWN = 5
# A span is shown from this probability on, and a text has at least so many that are.
LIKELY, LEAST_SHOWN = 0.05, 3
# There are no Gaussians among them, since those cannot leave out a whole text.
_SOURCES = Neighbours, LocalFit, RidgeScores, Hedge, Spelling
MEASURES = "fit_classes", "fit_weights", "ridge_classes", "ridge_scores", "ridge_raised"
# A function that gives only spans has log probabilities that no evidence could overrule.
_LEAST_LOG = -20
_LEAST_SPANS = 30
_BLOCK = 2**20
# No tag is taken to be less likely than this, so that every text has a valid sequence.
_LEAST = 1e-18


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
        parts: Mapping[str, np.ndarray] | None = None,
    ) -> Self:
        assert parts is not None
        count = len(checked(table))
        known = None if labels is None else task_of(table._classes).read(labels, count)
        ragged = {name: column(values) for name, values in parts.items()}
        return cls(table, Outputs(column(outputs), "logits"), np.arange(count), known, parts=ragged)

    @cached_property
    def counts(self) -> np.ndarray:
        """Each text's number of words."""
        return word_counts(self.parts)

    @cached_property
    def words(self) -> Observation:
        """All words, as inputs whose classes are the tags."""
        layers, tags = self.table.layers, word_tags(self.table._classes)

        def flat(name: str, last: int, kind: type) -> np.ndarray:
            return flattened(self.parts[name], (len(layers), last), kind)

        labels, slots = flat("labels", self.table.k, np.int64), min(tags.count, SLOTS)
        table = NeighborTable(
            layers,
            np.broadcast_to(0, labels.shape),
            labels,
            flat("distances", self.table.k, np.float32),
            _classes=tags,
            _evidence={
                x: flat(x, slots, np.int32 if x.endswith("_classes") else np.float32)
                for x in MEASURES
                if x in self.parts
            },
        )
        values = flattened(self.outputs.values, (tags.count + 1,), np.float32)
        outputs, shapes = (
            Outputs(values[:, :-1].clip(_LEAST_LOG), "logits"),
            {"shapes": values[:, -1]},
        )
        truth = None
        if self.labels is not None:
            truth = flattened(
                [*map(labelling.to_tags, self.labels, self.parts["spans"])], (), np.int64
            )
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
        return np.array([words.any(axis=0) for words in by_text(wrong, self.counts)])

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


@dataclass(frozen=True, eq=False)
class Chain:
    """The words of some texts, one text after the other, as a Markov chain of their tags.

    A sequence of tags is valid if each inner tag follows a tag of its own type. Its probability is
    the product over its words, divided by the sum of those products over all valid sequences. So a
    word's tag depends on the tag before it and on the words that are still to come.

    Attributes:
        shares: Each word's own probability of each tag, (words, tags).
        counts: Each text's number of words.
    """

    shares: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, shares: np.ndarray, counts: np.ndarray) -> Self:
        return cls(shares.clip(_LEAST), counts)

    @cached_property
    def texts(self) -> np.ndarray:
        """The text of each word."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @cached_property
    def marginals(self) -> np.ndarray:
        """The probability of each word's tags, given its whole text, (words, tags)."""
        found = np.empty_like(self.shares)
        for place, words in enumerate(self._places):
            before = found[words - 1] if place else np.eye(1, found.shape[1], OUTSIDE)
            found[words] = (before / self._totals[words]) @ self._steps * self._ahead[words]
        return found.clip(max=1)

    def likeliest(self) -> np.ndarray:
        """The tags of each text's likeliest sequence, by Viterbi's algorithm."""
        steps, best = np.where(self._steps, 0, -np.inf), np.log(self.shares)
        for words in reversed(self._places[1:]):
            best[words - 1] += (steps + best[words, None]).max(axis=2)
        tags = np.zeros(len(best), np.int64)
        for place, words in enumerate(self._places):
            tags[words] = (steps[tags[words - 1] if place else OUTSIDE] + best[words]).argmax(
                axis=1
            )
        return tags

    def valid(self, tags: np.ndarray) -> np.ndarray:
        """`tags` in which an inner one that continues no entity begins one."""
        return tags - (self._steps[self._before(tags), tags] == 0)

    def log_probability(self, tags: np.ndarray) -> np.ndarray:
        """That of each text's valid sequence of `tags`."""
        words = np.arange(len(tags))
        chances = self._ahead[words, tags] / self._totals[words, self._before(tags)]
        return np.bincount(self.texts, np.log(chances.clip(_LEAST, 1)), len(self.counts))

    def of_entities(self, first: np.ndarray, last: np.ndarray, kind: np.ndarray) -> np.ndarray:
        """The probability of an entity of each `kind` from the word `first` to the word `last`."""
        running = np.log(self._continuing.clip(_LEAST)).cumsum(axis=0)
        going_on = np.exp(running[last, kind] - running[first, kind])
        return (
            self.marginals[first, 1 + 2 * kind] * going_on * (1 - self._continuing[last + 1, kind])
        )

    def likely(self, least: float) -> np.ndarray:
        """The first word, last word and kind of each entity with at least this probability."""
        first, kind = (self.marginals[:, 1::2] >= least).nonzero()
        last, mass, found = first, self.marginals[first, 1 + 2 * kind], [np.empty((0, 3), int)]
        while len(first):
            going_on = self._continuing[last + 1, kind]
            found.append(np.column_stack([first, last, kind])[mass * (1 - going_on) >= least])
            kept = (mass := mass * going_on) >= least
            first, last, kind, mass = first[kept], last[kept] + 1, kind[kept], mass[kept]
        return np.concatenate(found)

    @cached_property
    def _first(self) -> np.ndarray:
        return np.diff(self.texts, prepend=-1) > 0

    @cached_property
    def _places(self) -> list[np.ndarray]:
        """The first words of all texts, then their second ones, and so on."""
        order = np.argsort(-self.counts, kind="stable")
        starts = (self.counts.cumsum() - self.counts)[order]
        longer = np.searchsorted(-self.counts[order], -np.arange(self.counts.max(initial=0)))
        return [starts[:count] + place for place, count in enumerate(longer)]

    @cached_property
    def _steps(self) -> np.ndarray:
        """1 where the tag of the column may follow that of the row, and otherwise 0."""
        tags = np.arange(self.shares.shape[1])
        types, inner = (tags + 1) // 2, (tags != OUTSIDE) & (tags % 2 == 0)
        return (~inner | (types[:, None] == types)).astype(float)

    @cached_property
    def _ahead(self) -> np.ndarray:
        """How well each of a word's tags suits it and the words after it, (words, tags)."""
        found = self.shares.copy()
        for words in reversed(self._places[1:]):
            found[words - 1] *= found[words] @ self._steps.T
            found[words - 1] /= found[words - 1].sum(axis=1, keepdims=True)
        return found

    @cached_property
    def _totals(self) -> np.ndarray:
        """What turns `_ahead` into probabilities, for each tag of the word before."""
        return self._ahead @ self._steps.T

    @cached_property
    def _continuing(self) -> np.ndarray:
        """The chance that each word continues an entity of each type, and 0 after the last word."""
        chances = (self._ahead / self._totals)[:, 2::2].clip(max=1) * ~self._first[:, None]
        return np.pad(chances, [(0, 1), (0, 0)])

    def _before(self, tags: np.ndarray) -> np.ndarray:
        return np.where(self._first, OUTSIDE, np.roll(tags, 1))


@dataclass(frozen=True, eq=False)
class SpanBreakdown(Breakdown):
    """`tags` has the words' tags for each of the `answers`. `weights` are `SpanModel.spans`."""

    texts: TextInputs
    chain: Chain
    tags: tuple[np.ndarray, np.ndarray]
    weights: np.ndarray

    def parts(self, answer: WholeAnswer) -> np.ndarray:
        chain, words = self.chain, np.arange(len(self.tags[0]))
        own, given = (entities_in(self.tags[x]) for x in (0, answer is self.answers[1]))
        alone = np.column_stack([words, words, chain.marginals[:, 1::2].argmax(axis=1)])
        shown = own, given, chain.likely(LIKELY)
        rows, inverse = np.unique(np.vstack([*shown, alone]), axis=0, return_inverse=True)
        places = np.split(inverse.ravel(), np.cumsum([*map(len, shown)]))
        (first, last, kind), found = rows.T, np.zeros(len(rows), PART)
        spans = flattened(self.texts.parts["spans"], (2,), np.int64)
        found["start"], found["end"], found["kind"] = spans[first, 0], spans[last, 1], kind
        found["prediction"][places[0]] = found["answer"][places[1]] = True
        found["probability"] = scipy.special.expit(
            corrected_odds(_features(chain, rows), self.weights)
        )
        logs = self.texts.words.outputs.log_probabilities
        inner = logs[:, 2::2].cumsum(axis=0)
        found["confidence"] = np.exp(
            logs[first, 1 + 2 * kind] + inner[last, kind] - inner[first, kind]
        )
        texts, kept = chain.texts[first], np.isin(np.arange(len(rows)), np.concatenate(places[:3]))
        order = np.lexsort((-found["probability"], ~kept, texts))
        kept[order] |= np.arange(len(rows)) - np.searchsorted(texts, texts) < LEAST_SHOWN
        return by_text(found[kept], np.bincount(texts[kept], minlength=len(chain.counts)))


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

        def whole(tags: np.ndarray) -> WholeAnswer:
            worst, lacking = np.zeros(len(counts)), expected.copy()
            np.maximum.at(worst, texts, 1 - joined.marginals[words, tags])
            first, last, kind = entities_in(tags).T
            np.subtract.at(lacking, (texts[first], kind), joined.of_entities(first, last, kind))
            return WholeAnswer(
                observation.entities(by_text(tags, counts)),
                joined.log_probability(tags),
                np.bincount(texts, outputs.log_probabilities[words, tags], len(counts)),
                worst,
                counts,
                -np.expm1(-lacking.clip(0)).astype(np.float32),
            )

        own, likeliest = joined.valid(outputs.prediction), joined.likeliest()
        shares, answers = by_text(joined.marginals, counts), (whole(own), whole(likeliest))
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
        kept, times = thinned(interest, MOST_THINNED / 2)
        times = times * counts.repeat(observation.counts)[kept]
        model = replace(self, words=self.words.taught(words[kept], times, step))
        return replace(model, spans=towards(self.spans, model._spans(observation, counts), step))

    def _spans(self, observation: TextInputs, counts: np.ndarray) -> np.ndarray:
        """The `spans` that suit these texts."""
        found = []
        for rows, texts in zip(observation.blocks(), observation.in_blocks(), strict=True):
            chain, true = self._chain(texts), {*map(tuple, entities_in(texts.words.truth).tolist())}
            likely = chain.likely(LIKELY / 5)
            truth = np.array([tuple(x) in true for x in likely.tolist()], bool)
            found.append((_features(chain, likely), truth, counts[rows][chain.texts[likely[:, 0]]]))
        features, truth, times = map(np.concatenate, zip(*found, strict=True))
        return logistic(features, truth, times, 1) if len(truth) >= _LEAST_SPANS else self.spans

    def _chain(self, texts: TextInputs) -> Chain:
        shares = [x for *_, x in self.words.by_block(texts.words)]
        return Chain.of(flattened(shares, (texts.words.outputs.classes,), float), texts.counts)

    def _inner_sizes(self, layers: int, classes: int) -> dict[str, int]:
        return {"layers": layers, "classes": 1 + 2 * classes}


def _features(chain: Chain, entities: np.ndarray) -> np.ndarray:
    """The log odds of each of the (n, 3) entities, and the log of its number of words."""
    odds = scipy.special.logit(chain.of_entities(*entities.T).clip(1e-9, 1 - 1e-6))
    return np.column_stack([odds, np.log1p(entities[:, 1] - entities[:, 0])])


def word_counts(parts: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.fromiter(map(len, parts["spans"]), np.int64)


def by_text(array: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """An object array with so many of the rows in each entry."""
    return column(np.split(array, counts.cumsum())[:-1])


def flattened(arrays: Any, shape: tuple[int, ...], kind: type) -> np.ndarray:
    """The rows of all `arrays`, of which there may be none."""
    return np.concatenate([np.empty((0, *shape), kind), *arrays], dtype=kind)

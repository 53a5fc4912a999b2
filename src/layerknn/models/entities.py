"""A model that finds entities in texts, as a row for each word.

Words are small, so that the entities that people mark end at their edges.

A Hugging Face token classifier's tags are read as those of words. The tags may be in any order, and
`class_names` lists them if the model has no names for them.

A function's span is `(start, end, type)`, the same with a probability, or a dictionary with
`start`, `end`, `label` and perhaps `score`. The words are also cut where those spans begin and end.
Without `class_names`, the types are those of the labels and of the model's first 512 answers.
"""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from itertools import pairwise
from numbers import Real
from typing import Any, Self

import numpy as np

from layerknn.core import parts, raw_labels, spans
from layerknn.core.classes import Classes, checked_names
from layerknn.core.errors import ArgumentError, Either, Option, some
from layerknn.core.outputs import Activations, Words
from layerknn.core.parts import Parts
from layerknn.core.raw_labels import is_list
from layerknn.core.tasks import ENTITIES, task_of
from layerknn.data.batches import Batch
from layerknn.models import scores
from layerknn.models.callers import Caller, calling, texts
from layerknn.models.opaque import Opaque, few_batches, recipe_of
from layerknn.models.options import BuildOptions
from layerknn.models.preprocessors import Preparer
from layerknn.models.tokens import Windows, most_tokens

# These scripts put no spaces between words, so each character counts as one.
_UNSPACED = re.compile(r"CJK|IDEOGRAPHIC|HIRAGANA|(HALFWIDTH )?KATAKANA|THAI|LAO|KHMER|MYANMAR")
_EMOJI_MARKS = ("EMOJI MODIFIER", "TAG ", "CANCEL TAG")
# In the letters of `_Roles`: letters and digits, a flag, or one sign with all that is joined to it.
_WORD = re.compile(r"a(?:[jf]*[am])*|rr|[sr](?:m|js)*|m+")
LAYER = "hidden."
# The probability of a tag that the model's scheme lacks.
_LEAST = 1e-12
_SUFFIXED = re.compile(r"(.+)[-_]([BIESLU])")
_NO_TYPE = re.compile(r"o|X|PAD|\[[A-Z]+\]|</?[a-zA-Z]+>")
# The probability that stands for a function's silence about a word.
OUTSIDE_CONFIDENCE = 0.99
# The made-up texts of a probe have no names, so a model might find nothing in them.
_WITH_NAMES = (
    "Anna Berg of Siemens flew from Paris to New York on 3 May 2020.",
    "Dr. John Smith paid Google $50 in London, says Maria Garcia.",
    "Write to alice@example.com, or call Bob in Berlin on +1 202 555 0143.",
    "The United Nations met Peter and Mary in Tokyo, Japan, on Monday.",
)


class _Roles(dict[int, str]):
    """Gives each code point a letter for its role in a word."""

    def __missing__(self, point: int) -> str:
        self[point] = _role(chr(point))
        return self[point]


def _role(character: str) -> str:
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    if character.isspace() or category == "Cc" or name == "ZERO WIDTH SPACE":
        return " "
    if category[0] == "M" or name.startswith(_EMOJI_MARKS):
        return "m"
    if category == "Cf":
        return "j" if name == "ZERO WIDTH JOINER" else "f"
    if name.startswith("REGIONAL INDICATOR"):
        return "r"
    return "a" if category[0] in "LN" and not _UNSPACED.match(name) else "s"


_ROLES = _Roles()


def word_spans(text: str, cuts: Collection[int] = ()) -> np.ndarray:
    """The offsets of the words in code points, (words, 2). No word reaches across any of `cuts`."""
    found = [match.span() for match in _WORD.finditer(text.translate(_ROLES))]
    if cuts:
        edges = ([a, *(x for x in range(a + 1, b) if x in cuts), b] for a, b in found)
        found = [word for inner in edges for word in pairwise(inner)]
    return np.array(found, np.int64).reshape(-1, 2)


def words_of(texts: Sequence[str]) -> Words:
    return Words.of(list(map(word_spans, texts)))


def is_token_classifier(model: Any) -> bool:
    inner = getattr(model, "_orig_mod", model)  # Behind torch.compile.
    return any(kind.__name__.endswith("ForTokenClassification") for kind in type(inner).__mro__)


def middle(layers: Collection[str]) -> str:
    """The default layer. A later one knows little more than the model's own answer."""
    return list(layers)[len(layers) // 2]


class Scheme:
    """A model's `tags` in its order, in BIO, IOB1, IO, BIOES or BILOU."""

    def __init__(self, tags: Sequence[str]) -> None:
        self.tags = list(tags)
        letters, kinds = zip(*map(_split, tags), strict=True)
        self.types = list(dict.fromkeys(filter(None, kinds)))
        if None not in kinds or not self.types:
            raise ArgumentError(
                f"The token classifier calls its {len(tags)} tags {some(tags)}, which are not "
                "those of entities. List them in its order, such as O and B-PER, with ",
                Option("class_names"),
                ".",
            )
        self._ours = np.array(
            [
                parts.OUTSIDE if kind is None else 1 + 2 * self.types.index(kind) + (x in "IEL")
                for x, kind in zip(letters, kinds, strict=True)
            ]
        )
        self._goes_on = np.array([letter in "BI" for letter in letters])
        self.outside = kinds.index(None)

    def edges(self, own: np.ndarray) -> np.ndarray:
        """Before which of a row of the model's tags an entity begins or ends."""
        is_entity = self._ours[own] != parts.OUTSIDE
        return (is_entity | np.roll(is_entity, 1)) & ~self._continue(own)

    def _continue(self, own: np.ndarray) -> np.ndarray:
        """Which of a row of the model's tags continue the entity before them."""
        kinds, is_inner = np.divmod(self._ours[own] - 1, 2)
        return np.roll(self._goes_on[own], 1) & (np.roll(kinds, 1) == kinds) & (is_inner > 0)

    def read(self, shares: np.ndarray, texts: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """Log-probabilities of our tags, whose arg max spells the entities that the model's does.

        `texts` has the number of each word's text, and `shared` marks the words that lie in the
        same token as the word before.
        """
        rows, own = np.arange(len(shares)), shares.argmax(axis=1)
        found = shares @ np.eye(1 + 2 * len(self.types))[self._ours]
        tags = self._ours[own]
        is_inner = shared | (self._continue(own) & (np.diff(texts, prepend=-1) == 0))
        wanted = np.where(tags == parts.OUTSIDE, tags, 1 + 2 * ((tags - 1) // 2) + is_inner)
        # An inner tag that continues nothing is a first one, and a token begins only once.
        moved = rows[wanted != tags]
        found[moved, wanted[moved]] += found[moved, tags[moved]]
        found[moved, tags[moved]] = 0
        return np.log(_ahead(found, wanted).clip(_LEAST)).astype(np.float32)


def _ahead(shares: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Merged tags may outweigh the model's choice, and rounding must not undo a narrow lead."""
    shares = scores.favouring(shares, wanted)
    shares[np.arange(len(shares)), wanted] *= 1 + 1e-6
    return shares / shares.sum(axis=1, keepdims=True)


def _split(tag: str) -> tuple[str, str | None]:
    if _NO_TYPE.fullmatch(tag):
        return "O", None
    if tag[:2] in ("b-", "i-", "M-"):  # M is for the middle.
        return ("B" if tag[0] == "b" else "I"), tag[2:]
    suffixed = None if spans.is_tag(tag) else _SUFFIXED.fullmatch(tag)
    return (suffixed[2], suffixed[1]) if suffixed else spans.split_tag(tag)


class TokenClassifier(Caller):
    """The network of a `preparer`, which has its tokenizer.

    Args:
        strategy: A pipeline's way to tag a word: by its `"average"` or `"max"` piece, or its first.
            A `"simple"` one tags each piece, so its entities may begin and end inside a word.
        ignored: The types that a pipeline leaves out.
    """

    framework = "token-classification"
    tasks = (ENTITIES,)
    layered = True
    takes = "raw"
    learnt = "weights or tags"
    tolerance = 0.03

    def __init__(self, preparer: Preparer, strategy: str = "", ignored: Sequence[str] = ()) -> None:
        super().__init__(preparer.model)
        self.preparer, self._ignored = preparer, set(ignored)
        self._strategy = strategy if strategy in ("average", "max", "simple") else "first"

    def classes(self) -> list[str]:
        """Its tags. Those of an ignored type are no entity."""
        names = self.native.config.id2label
        tags = (str(names[index]) for index in sorted(names, key=int))
        return ["O" if self._ignored & {tag, _split(tag)[1]} else tag for tag in tags]

    def fingerprint(self) -> str:
        reading = hashlib.sha256(repr((self.classes(), self._strategy)).encode()).hexdigest()
        return f"{self.preparer.adapted.fingerprint()} {reading[:16]}"

    def widths(self) -> dict[str, int]:
        """Those of all its layers, of which `hidden.0` is the embeddings."""
        return {f"{LAYER}{depth}": width for depth, width in enumerate(self._windows.widths())}

    def tagged(self, texts: Sequence[str], layers: Sequence[str], scheme: Scheme) -> Activations:
        """The `layers` of each word's first piece, and the log-probabilities of its tags."""
        tokens = self._windows(texts, [int(name.removeprefix(LAYER)) for name in layers])
        pieces = import_module("scipy.special").softmax(np.asarray(tokens.logits, float), axis=1)
        pieces[-1] = np.arange(pieces.shape[1]) == scheme.outside
        is_simple, cuts = self._strategy == "simple", [set[int]() for _ in texts]
        if is_simple:
            every = Words.of(tokens.offsets)
            edges = every.split(scheme.edges(pieces[:-1].argmax(axis=1)))
            cuts = [set(x[y, 0].tolist()) for x, y in zip(tokens.offsets, edges, strict=True)]
        found = Words.of(list(map(word_spans, texts, cuts)))
        first, stop = tokens.of_words(found, with_space=not is_simple)
        shares = pieces[first]
        for word in (
            np.flatnonzero(stop - first > 1) if self._strategy in ("average", "max") else ()
        ):
            own = pieces[first[word] : stop[word]]
            shares[word] = own[own.max(1).argmax()] if self._strategy == "max" else own.mean(0)
        outputs = scheme.read(shares, found.inputs, np.diff(first, prepend=-1) == 0)
        states = {name: x[first] for name, x in zip(layers, tokens.states, strict=True)}
        return Activations(states, outputs, words=found)

    @cached_property
    def _windows(self) -> Windows:
        preparer = self.preparer
        preparer.find_tool()
        if preparer.tool is None:
            remedy = Either("Pass (model, tokenizer).", "Give it with --preprocessor.")
            raise ArgumentError("The token classifier comes without its tokenizer. ", remedy)
        if not hasattr(preparer.tool, "tokenize"):
            raise ArgumentError("Pass a token classifier with its tokenizer, not with a function.")
        most = most_tokens(preparer.tool, self.native, preparer.settings.max_length)
        return Windows(self.native, preparer.tool, most)


def texts_of(batch: Batch) -> list[str]:
    found, *second = texts(batch, "A model of entities")
    if second:
        raise ArgumentError('Entities are found in single texts. Remove "text_pair".')
    return found


@dataclass(frozen=True)
class Tagger(Opaque):
    """A token classifier with its `scheme`, or a function or a column that gives spans."""

    scheme: Scheme | None = None

    @classmethod
    def planned(
        cls, caller: Caller, sample: Batch, names: Callable[[], list[str]], options: BuildOptions
    ) -> Self:
        """The model with its types and layers. `names` gives the types in the labels."""
        texts_of(sample)
        given = None if options.class_names is None else checked_names(options.class_names)
        scheme, widths, bare = None, {}, False
        if isinstance(caller, TokenClassifier):
            own = caller.classes()
            are_tags = given is not None and len(given) == len(own)
            scheme = Scheme(given if given and are_tags else own)
            classes = _renamed(scheme.types, None if are_tags else given)
            widths = caller.widths()
            if options.layers is None:
                options = replace(options, layers=middle(widths))
        elif options.encoder is None:
            raise ArgumentError(
                "This model gives entities, but no vectors of the words. Name a Hugging Face "
                "model that gives them, or a function of a list of texts, with ",
                Option("encoder"),
                ".",
            )
        else:
            batches = few_batches(caller, sample, options)
            rows = [row for batch in batches for row in _asked(caller, batch)]
            found = [pair for row in rows for pair in _scored(row) or ()]
            bare = all(score is None for _, score in found)
            types = given or _types(
                names(), [(spans.fields(x) or {}).get("type") for x, _ in found]
            )
            classes = Classes(len(types), types)
        recipe = recipe_of(caller, widths, 1 + 2 * classes.count, options)
        return cls(caller, replace(classes, task=ENTITIES), recipe, None, bare, scheme=scheme)

    def __call__(self, batch: Batch) -> Activations:
        """A text for which the model gives impossible spans is unanswered, and has no words."""
        given, caller = texts_of(batch), self.caller
        if isinstance(caller, TokenClassifier) and self.scheme:
            layers = [layer.name for layer in self.recipe.layers]
            with calling("The model", given):
                return caller.tagged(given, layers, self.scheme)
        places, outputs, problems = [], [], {}
        for row, (text, said) in enumerate(zip(given, _asked(caller, batch), strict=True)):
            try:
                label, known = self._entities(said, text)
            except ArgumentError as error:
                label, known, text = frozenset(), {}, ""
                problems[row] = f"The model's entities cannot be used: {error}"
            places.append(word_spans(text, {edge for part in label for edge in part[:2]}))
            outputs.append(self._shares(label, known, places[-1]))
        logs = np.log(np.concatenate(outputs)).astype(np.float32)
        found = Activations({}, logs, words=Words.of(places))
        found._unanswered = problems
        return found

    def unasked(self, batch: Batch) -> Activations:
        """The words of training data that lacks the model's column, without any entity."""
        found = words_of(texts_of(batch))
        outputs = np.log(self._shares(frozenset(), {}, found.spans)).astype(np.float32)
        return Activations({}, outputs, words=found)

    def _entities(self, said: Any, text: str) -> tuple[Parts, dict[int, float]]:
        """The entities in one text, and the score of each that has one, by its start."""
        task = task_of(self.classes)
        if (pairs := _scored(said)) is None:
            return task.one(said, text), {}
        label, known = task.one([span for span, _ in pairs], text), {}
        for span, score in pairs:
            if score is not None and not (isinstance(score, Real) and 0 <= float(score) <= 1.001):
                raise ArgumentError(f"the score {score!r:.60} is no probability from 0 to 1.")
            if score is not None:
                known[spans.read([span], text)[0][0]] = float(score)
        return label, known

    def _shares(self, label: Parts, known: Mapping[int, float], places: np.ndarray) -> np.ndarray:
        """The tags' probabilities. Those of an entity's words multiply to its score."""
        width, chosen = self.recipe.output.width, np.full(len(places), OUTSIDE_CONFIDENCE)
        for start, end, _ in label:
            inside = slice(*places[:, 0].searchsorted([start, end]))
            score = known.get(start, scores.BARE_CONFIDENCE)
            chosen[inside] = score ** (1 / max(len(chosen[inside]), 1))
        return scores.spread(parts.to_tags(label, places), chosen.clip(max=1 - 1e-4), width)

    def _outputs(self, batch: Batch) -> np.ndarray:
        """A row for each text, for the probe."""
        own = texts_of(batch)
        own = [f"{_WITH_NAMES[row % len(_WITH_NAMES)]} {text}" for row, text in enumerate(own)]
        found = self(Batch(own, originals={"text": own}))
        assert found.words is not None
        if self.scheme:
            return found.words.sums(np.hstack([np.exp(found.outputs), *found.values()]))
        is_entity = found.outputs.argmax(axis=1) != parts.OUTSIDE
        weights = is_entity * np.log(2 + found.words.spans[:, 0])
        return found.words.sums(np.exp(found.outputs) * weights[:, None])


def _asked(caller: Caller, batch: Batch) -> list[Any]:
    """What the model says about each text."""
    with calling("The model", batch.inputs):
        result = caller(batch)[1]
        # spaCy's `pipe` gives a generator.
        is_listed = hasattr(result, "__iter__") and not isinstance(result, str | Mapping)
        rows = list(result) if is_listed else None
    if rows is None or len(rows) != len(batch):
        raise ArgumentError(
            f"For {len(batch)} texts the model returned {result!r:.60}. It must return a list of "
            "(start, end, type) for each text."
        )
    return rows


def _scored(said: Any) -> list[tuple[Any, Any]] | None:
    """Each span with its score or None. None if the model has not given a list."""
    said = raw_labels.literal(said) if isinstance(said, str) else getattr(said, "ents", said)
    if (listed := spans.entries(said)) is None:
        return None
    return [_with_score(span) for span in listed]


def _with_score(span: Any) -> tuple[Any, Any]:
    if isinstance(span, Mapping):
        return span, span.get("score", span.get("confidence"))
    return (span[:3], span[3]) if is_list(span) and len(span) == 4 else (span, None)


def _types(labelled: Sequence[str], predicted: Sequence[Any]) -> list[str]:
    """The types in the labels, and any others that the model has given."""
    if not (found := scores.with_unlabelled(labelled, predicted)):
        raise ArgumentError(
            "Neither the labels nor the model name a type of entity. List the types with ",
            Option("class_names"),
            ".",
        )
    return found


def _renamed(types: list[str], given: list[str] | None) -> Classes:
    if given and (len(given) != len(types) or (set(given) == set(types) and given != types)):
        raise ArgumentError(
            f"The model's types are {some(types, 12)}. ",
            Option("class_names"),
            " must have a name for each of them in that order, or else all its tags.",
        )
    return Classes(len(types), given or types, None if given in (None, types) else types)

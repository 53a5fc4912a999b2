"""Hugging Face's token classifiers, whose tags are read as those of words.

The tags may be in any order, and `class_names` lists them if the model has no names for them.
"""

import hashlib
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np

from layerknn.core import parts, spans
from layerknn.core.errors import ArgumentError, Either, Option, some
from layerknn.core.outputs import Activations, Words
from layerknn.core.tasks import ENTITIES
from layerknn.models import scores, words
from layerknn.models.calling import Caller
from layerknn.models.preprocessors import Preparer
from layerknn.models.texts import most_tokens
from layerknn.models.windows import Windows

LAYER = "hidden."
# The probability of a tag that the model's scheme lacks.
_LEAST = 1e-12
_SUFFIXED = re.compile(r"(.+)[-_]([BIESLU])")
_NO_TYPE = re.compile(r"o|X|PAD|\[[A-Z]+\]|</?[a-zA-Z]+>")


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
        found = Words.of(list(map(words.split, texts, cuts)))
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

"""A model that finds entities in texts, as a row for each word.

A function's span is `(start, end, type)`, the same with a probability, or a dictionary with
`start`, `end`, `label` and perhaps `score`. The words are also cut where those spans begin and end.
Without `class_names`, the types are those of the labels and of the model's first 512 answers.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from layerknn.core import cells, parts, spans
from layerknn.core.classes import Classes, checked_names
from layerknn.core.errors import ArgumentError, Option, some
from layerknn.core.outputs import Activations, Words
from layerknn.core.parts import Parts
from layerknn.core.tasks import ENTITIES, task_of
from layerknn.data.batches import Batch
from layerknn.models import words
from layerknn.models.calling import Caller, calling, texts
from layerknn.models.opaque import Opaque, few_batches, recipe_of
from layerknn.models.options import BuildOptions
from layerknn.models.scores import BARE_CONFIDENCE, with_unlabelled
from layerknn.models.token_classifier import Scheme, TokenClassifier, middle

# The probability that stands for a function's silence about a word.
OUTSIDE_CONFIDENCE = 0.99
# The made-up texts of a probe have no names, so a model might find nothing in them.
_WITH_NAMES = (
    "Anna Berg of Siemens flew from Paris to New York on 3 May 2020.",
    "Dr. John Smith paid Google $50 in London, says Maria Garcia.",
    "Write to alice@example.com, or call Bob in Berlin on +1 202 555 0143.",
    "The United Nations met Peter and Mary in Tokyo, Japan, on Monday.",
)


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
            places.append(words.split(text, {edge for part in label for edge in part[:2]}))
            outputs.append(self._shares(label, known, places[-1]))
        logs = np.log(np.concatenate(outputs)).astype(np.float32)
        found = Activations({}, logs, words=Words.of(places))
        found._unanswered = problems
        return found

    def unasked(self, batch: Batch) -> Activations:
        """The words of training data that lacks the model's column, without any entity."""
        found = words.of_texts(texts_of(batch))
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
            chosen[inside] = known.get(start, BARE_CONFIDENCE) ** (1 / max(len(chosen[inside]), 1))
        chosen = chosen.clip(1.001 / width, 1 - 1e-4)
        shares = np.repeat((1 - chosen)[:, None] / (width - 1), width, axis=1)
        shares[np.arange(len(places)), parts.to_tags(label, places)] = chosen
        return shares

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
        rows = None if isinstance(result, str | Mapping) else _listed(result)
    if rows is None or len(rows) != len(batch):
        raise ArgumentError(
            f"For {len(batch)} texts the model returned {result!r:.60}. It must return a list of "
            "(start, end, type) for each text."
        )
    return rows


def _listed(result: Any) -> list[Any] | None:
    """spaCy's `pipe` gives a generator."""
    return list(result) if hasattr(result, "__iter__") else None


def _scored(said: Any) -> list[tuple[Any, Any]] | None:
    """Each span with its score or None. None if the model has not given a list."""
    said = cells.literal(said) if isinstance(said, str) else getattr(said, "ents", said)
    if (listed := spans.entries(said)) is None:
        return None
    return [_with_score(span) for span in listed]


def _with_score(span: Any) -> tuple[Any, Any]:
    if isinstance(span, Mapping):
        return span, span.get("score", span.get("confidence"))
    return (span[:3], span[3]) if spans.is_list(span) and len(span) == 4 else (span, None)


def _types(labelled: Sequence[str], predicted: Sequence[Any]) -> list[str]:
    """The types in the labels, and any others that the model has given."""
    if not (found := with_unlabelled(labelled, predicted)):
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

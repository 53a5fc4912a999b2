"""A model of any kind with its encoder and views."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from PIL import Image

from layerknn.core import progress
from layerknn.core.classes import Classes
from layerknn.core.errors import ArgumentError, some
from layerknn.core.outputs import NO_MODEL, Activations, Words
from layerknn.core.tasks import task_of
from layerknn.data.batches import Batch, numeric
from layerknn.data.layout import InputLayout
from layerknn.data.previews import Previewer
from layerknn.data.settings import Settings
from layerknn.models.callers import Layers
from layerknn.models.encoders import Encoder
from layerknn.models.entities import Tagger, texts_of, words_of
from layerknn.models.networks import padding
from layerknn.models.networks.capturer import Capturer, join
from layerknn.models.networks.recipe import CaptureRecipe
from layerknn.models.opaque import Opaque, flat
from layerknn.models.preprocessors import Preparer, flattened
from layerknn.models.probe import COUNT, Pace, Probe, Subject
from layerknn.models.scores import ScoreScale
from layerknn.models.views import View

PREPROCESSOR = "preprocessor"


@dataclass(frozen=True)
class Network:
    """A capturer, behind whatever turns raw samples into its inputs.

    A multi-label one has a `scale`.
    """

    capturer: Capturer
    preparer: Preparer
    scale: ScoreScale | None = None

    @property
    def subjects(self) -> tuple[Subject, ...]:
        """The capturer probes the network itself, and the run remembers the image options."""
        # Libraries differ a little in how they resize.
        subject = Subject(PREPROCESSOR, self._prepared, tolerance=0.03, count=2, ours=True)
        return () if self.preparer.maker in (None, "options") else (subject,)

    @property
    def native(self) -> Any:
        return self.capturer.model.native

    @property
    def recipe(self) -> CaptureRecipe:
        return self.capturer.recipe

    def given(self, batch: Batch) -> Batch:
        """The samples that views change: raw ones if they will be prepared, or else numbers."""
        return self.preparer.raw(batch) if self.preparer.applies(batch) else numeric(batch)

    def __call__(self, batch: Batch) -> Activations:
        capture = self._by_length if self.preparer.pads_to_longest(batch) else self.capturer
        found = join(self.recipe, list(map(capture, self.preparer.numbers(batch))))
        return Activations(found, self.scale.logits(found.outputs)) if self.scale else found

    def fingerprint(self) -> str:
        return self.capturer.model.fingerprint()

    def continues(self, stored: Any) -> bool:
        return self.capturer.continues(stored)

    def _by_length(self, batch: Batch) -> Activations:
        """Captures tokenised texts in groups of like length, since padding costs as words do."""
        tokens = batch.inputs
        mask = padding.token_mask(tokens) if isinstance(tokens, dict) else None
        if mask is None or mask.all() or any(x.shape != mask.shape for x in tokens.values()):
            return self.capturer(batch)
        lengths, threads = mask.sum(axis=1), self.capturer.model.cpu_threads()
        groups = padding.by_length(lengths, padding.TOKENS_PER_PASS * threads or np.inf)
        if len(groups) == 1 or not lengths.all():  # A model cannot run on no tokens at all.
            return self.capturer(batch)
        parts = [self.capturer(Batch(padding.trimmed(tokens, rows, mask))) for rows in groups]
        found, order = join(self.recipe, parts), np.concatenate(groups).argsort()
        return Activations({name: x[order] for name, x in found.items()}, found.outputs[order])

    def _prepared(self, batch: Batch) -> np.ndarray:
        """Each sample's inputs in one row. The probe's samples are of one size."""
        return np.vstack(list(map(flattened, self.preparer.numbers(batch))))


@dataclass(frozen=True)
class Classifier:
    """Turns batches, as the user gave them, into the activations that a run stores and searches.

    Attributes:
        classes: Those that labels are read as. A model that names its answers has its own.
        encoded: The width of each of the encoder's layers.
        settings: How its model is loaded and its data files are read.
        ahead: Prepares the samples before all else, in a network's run from the command line of
            release 2.0 or earlier. The model then has no preprocessor of its own.
    """

    model: Network | Opaque
    classes: Classes
    layout: InputLayout
    encoder: Encoder | None = None
    encoded: Mapping[str, int] = field(default_factory=dict)
    views: Sequence[View] = ()
    probe: Probe = field(default_factory=lambda: Probe(None, {}))
    settings: Settings = field(default_factory=Settings)
    ahead: Preparer | None = None
    _pace: Pace = field(default_factory=Pace)

    @cached_property
    def recipe(self) -> CaptureRecipe:
        """The model's recipe, with the encoder's layers after its own."""
        return replace(self.model.recipe, layers=(*self.model.recipe.layers, *flat(self.encoded)))

    @cached_property
    def previewer(self) -> Previewer:
        """It is kept, since it may load the model's tokenizer."""
        return Previewer(self.model.native)

    def __call__(self, batch: Batch) -> Activations:
        """All layers, and the model's outputs for the samples and for each view of them."""
        batch = self.given(batch)
        views = None
        if self.views:
            with progress.spent("views"):
                views = np.stack([self.model(view(batch)).outputs for view in self.views], axis=1)
        encoded = self._encode(batch)
        with progress.spent("model"):
            own = self.model(batch)
        found = Activations({**own, **encoded}, own.outputs, views)
        found._unanswered = own._unanswered
        return found

    def layers(self, batch: Batch) -> Layers:
        """The layers alone. A model that gives none of its own is not called."""
        batch = self.given(batch)
        encoded = self._encode(batch)
        if isinstance(self.model, Opaque) and not self.model.caller.layered:
            return {**self.model.inputs(batch), **encoded}
        return {**self.model(batch), **encoded}

    def labels(self, batch: Batch, first: int = 0) -> np.ndarray:
        """The batch's labels, read and checked. `first` is the position of its first sample."""
        place = partial(place_of, batch, first)
        return task_of(self.classes).read(batch.labels, len(batch), self._texts(batch), place)

    def given(self, batch: Batch) -> Batch:
        """The batch in the form that the model, the encoder and the views get."""
        return self.model.given(self.layout.conform(batch))

    def in_classes(self, classes: Classes) -> Self:
        """This classifier, reading labels as a run's `classes`. Its outputs stay as they are."""
        if classes.columns is None or classes == self.classes:
            return self
        model = self.model
        if isinstance(model, Opaque):
            model = replace(model, classes=model.classes.also_called(classes), of_run=classes)
        return replace(self, model=model, classes=classes)

    def without_preprocessor(self) -> Self:
        """This classifier, for samples that are a network's inputs already."""
        if not isinstance(model := self.model, Network):
            return self
        bare = replace(model, preparer=model.preparer.with_tool(None))
        return replace(self, model=bare, ahead=None)

    def captured(self, batch: Batch) -> list[tuple[Batch, Activations]]:
        """A batch that is in the layout with its activations, in parts if it is prepared ahead."""
        if self.ahead is None:
            return [(batch, self(batch))]
        return [(x, self(x)) for x in _prepared_ahead(self.ahead, [replace(batch, source=batch)])]

    def join(self, parts: Sequence[Activations]) -> Activations:
        """The activations of successive batches as one. There may be none."""
        return join(self.recipe, parts, len(self.views))

    def check(self, where: object, count: int | None = None) -> None:
        """Refuses another model, encoder or view than the folder `where` was built with.

        `count` is the number of samples that are about to be captured, or 0 if that is not known.
        With a count, slow checks run only now and then.
        """
        model = self.model

        def compare_weights() -> None:
            if model.fingerprint() != model.recipe.fingerprint:
                learnt = "weights" if isinstance(model, Network) else model.caller.learnt
                raise ArgumentError(
                    f"The model has other {learnt} than {where} was built with. Pass that one, in "
                    "the same precision, or build again with this one."
                )

        # Only a large estimator takes a while to read.
        self._pace.run(compare_weights, count if self.recipe.framework == "scikit-learn" else None)
        if isinstance(model, Network):
            model.capturer.check(where, count)
        self.probe.check(self.subjects, where, count)

    @cached_property
    def subjects(self) -> list[Subject]:
        """What the probe tries."""
        found = list(self.model.subjects)
        if encoder := self.encoder:
            count, tolerance = (2, 0.03) if encoder.name else (COUNT, 5e-3)
            found += [Subject("encoder", self._encode, tolerance, count, ours=bool(encoder.name))]
        for number, view in enumerate(self.views, start=1):
            if not view.name:
                found += [Subject(f"view number {number}", partial(_changed, view), count=2)]
        return found

    def encode(self, encoder: Encoder, batch: Batch) -> Layers:
        """What an `encoder` makes of the samples, with a row for each."""
        return encoder(batch)

    def _texts(self, batch: Batch) -> list[str] | None:
        """The texts that the labels point into, if they do."""
        return None

    def _encode(self, batch: Batch) -> Layers:
        if self.encoder is None:
            return {}
        with progress.spent("encoder"):
            return self._checked(self.encode(self.encoder, batch))

    def _checked(self, layers: Layers) -> Layers:
        if (widths := {name: x.shape[1] for name, x in layers.items()}) != self.encoded:
            raise ArgumentError(
                f"The encoder gives {some(widths.values())} values per sample here, and gave "
                f"{some(self.encoded.values())} for the training data. Use the same encoder, and "
                "one whose vectors have a fixed length."
            )
        return layers


@dataclass(frozen=True)
class WordClassifier(Classifier):
    """A classifier of entities. Its activations have a row for each word."""

    def __call__(self, batch: Batch) -> Activations:
        """Refuses a text for which the model gives impossible spans."""
        ((_, found),) = self.captured(batch)
        refuse_unanswered(batch, found)
        return found

    def layers(self, batch: Batch) -> Any:
        """The activations, since the words depend on the model. Its column may be lacking."""
        model, given = self.model, self.given(batch)
        if isinstance(model, Tagger) and not model.caller.can_answer(given):
            return self._with_encoder(given, model.unasked(given))
        return self(batch)

    def captured(self, batch: Batch) -> list[tuple[Batch, Activations]]:
        given = self.given(batch)
        with progress.spent("model"):
            own = self.model(given)
        return [(batch, self._with_encoder(given, own))]

    def join(self, parts: Sequence[Activations]) -> Activations:
        found = super().join(parts)
        spans = [text for x in parts if x.words for text in x.words.split(x.words.spans)]
        return Activations(found, found.outputs, words=Words.of(spans))

    def encode(self, encoder: Encoder, batch: Batch) -> Layers:
        """The sum of each text's words. One word is added, so that there are some."""
        given = [f"{text:.200} word" for text in texts_of(batch)]
        found = words_of(given)
        return {name: found.sums(x) for name, x in encoder.of_words(given, found).items()}

    def _texts(self, batch: Batch) -> list[str] | None:
        return self.given(batch).originals.get("text")

    def _with_encoder(self, batch: Batch, own: Activations) -> Activations:
        encoded = {name: np.empty((0, width), np.float32) for name, width in self.encoded.items()}
        if self.encoder and own.words and len(own.outputs):
            with progress.spent("encoder"):
                encoded = self._checked(self.encoder.of_words(texts_of(batch), own.words))
        found = Activations({**own, **encoded}, own.outputs, words=own.words)
        found._unanswered = own._unanswered
        return found


def described(framework: str) -> str:
    """A kind of model, for a message."""
    return "no model" if framework == NO_MODEL else f"a {framework} model"


def load_views(changes: list[Any], model: Any) -> list[View]:
    expected = model.capturer.model.expected() if changes and isinstance(model, Network) else None
    return [View.of(change, expected) for change in changes]


def device_of(model: Any) -> Any:
    """Where a torch model's weights are."""
    weights = model.native.parameters() if hasattr(model.native, "named_parameters") else ()
    return next((weight.device for weight in weights if weight.device.type != "meta"), None)


def place_of(batch: Batch, first: int, row: int) -> str:
    """Names a row of a batch that starts at the position `first`, for a message."""
    return batch.places[row] if batch.places else f"Sample {first + row}"


def refuse_unanswered(batch: Batch, found: Activations, first: int = 0) -> None:
    """Refuses the first text whose entities cannot be used, by its place."""
    for row, problem in found._unanswered.items():
        raise ArgumentError(f"{place_of(batch, first, row)}: {problem}")


def _changed(view: View, batch: Batch) -> Any:
    return view(batch).inputs


def _prepared_ahead(preparer: Preparer, batches: Iterable[Batch]) -> Iterator[Batch]:
    """The batches as the command line gave them to a network up to release 2.0.

    Its stored runs have detectors and journals in which views changed the prepared arrays, digests
    are of those, and the encoder saw images of at most 1,024 pixels a side.
    """

    def shrunk(image: Any) -> Any:
        if isinstance(image, Image.Image) and max(image.size) > 1_024:
            (image := image.copy()).thumbnail((1_024, 1_024))
        return image

    for batch in preparer.parts(batches):
        if preparer.applies(batch):
            batch = numeric(preparer(preparer.raw(batch)))
            if isinstance(images := batch.originals.get("image"), list):
                batch = replace(
                    batch, originals={**batch.originals, "image": [*map(shrunk, images)]}
                )
        yield batch

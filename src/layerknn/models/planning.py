"""Settles, from a model and its training data, how the classifier of a new run is made."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from layerknn.core import checks
from layerknn.core.classes import Classes, checked_names
from layerknn.core.errors import ArgumentError, Option
from layerknn.data.batches import Batch, numeric
from layerknn.data.layout import Layout
from layerknn.data.streams import Data, peek
from layerknn.models import encoders, kinds, trial, views
from layerknn.models.calling import Caller, lent
from layerknn.models.classifier import Classifier
from layerknn.models.network import Network
from layerknn.models.networks import pooling
from layerknn.models.networks.frameworks import adapt
from layerknn.models.networks.vetting import Vetting
from layerknn.models.preprocessors import Preparer
from layerknn.models.probe import Probe
from layerknn.models.survey import Survey


@dataclass(frozen=True)
class Wishes:
    """The arguments of `Monitor.build` that concern the classifier.

    Attributes:
        previews: Whether the run may keep words from the data.
        unseen: Whether the model was trained on other data than this.
        device: For a pretrained encoder. By default, that of a torch model.
    """

    layers: Iterable[str] | None = None
    pool: str = "auto"
    class_names: Any = None
    previews: bool = True
    encoder: Any = None
    views: Any = None
    output: str | int | None = None
    unseen: bool = False
    device: Any = None


class Planning:
    """Makes the `classifier`. Store `batches`, or those of `again`, and then call `finish`."""

    def __init__(self, model: Any, data: Data, wishes: Wishes) -> None:
        checks.choice(wishes.pool, "pool", pooling.POOLS)
        changes = views.listed(wishes.views)
        first, self.batches = peek(map(_held, data.raw()) if data.whole is None else data.raw())
        self.total = data.estimate(first)
        self._data, self._wishes = data, wishes
        self._vetting: Vetting | None = None
        names = None if wishes.class_names is None else checked_names(wishes.class_names)
        sample: Batch | None
        found = kinds.recognise(model, names)
        if isinstance(found, Caller):
            classifier, sample = self._opaque(found, first)
        else:
            classifier, sample = self._network(found, first), None
        if data.whole is not None and data.whole.labels is not None:
            classifier.classes.indices(data.whole.labels, len(data.whole))
        if sample is None and (wishes.encoder is not None or changes or classifier.subjects):
            survey = Survey(data, first, self.batches)
            sample, self.batches = survey.sample(classifier.given, thorough=False), survey.batches
        self.classifier = self._completed(classifier, sample, changes) if sample else classifier

    def again(self) -> Iterator[Batch]:
        """The batches from the start."""
        if self._vetting is None:
            return self._data.raw()
        return _sources(self._vetting.watch(self._numbers(self._data.raw())))

    def finish(self) -> None:
        """Ends the checks that needed all the data."""
        if self._vetting is not None:
            self._vetting.finish()

    def _network(self, preparer: Preparer, first: Batch) -> Classifier:
        wishes, layout, model = self._wishes, Layout.of_network(first), adapt(preparer.model)
        preparer = preparer.serving(model, wishes.pool)
        self._numbers = partial(_numbers, layout, preparer)
        self._vetting, rest = Vetting.start(
            model,
            self._data.through(self._numbers),
            self._numbers(self.batches),
            layers=wishes.layers,
            pool=wishes.pool,
            output=wishes.output,
            class_names=wishes.class_names,
            unseen=wishes.unseen,
        )
        self.batches = _sources(self._vetting.watch(rest))
        capturer = self._vetting.capturer
        count, own = capturer.recipe.classes, model.class_names()
        own = own if own and len(own) == count else None
        classes = Classes(count, Classes.named(count, wishes.class_names).names or own)
        return Classifier(Network(capturer, preparer), classes, layout)

    def _opaque(self, caller: Caller, first: Batch) -> tuple[Classifier, Batch]:
        wishes = self._wishes
        for name in ("output", *([] if caller.layered else ["layers"])):
            if getattr(wishes, name) is not None:
                raise ArgumentError(
                    Option(name),
                    f" is for neural networks, and this is a {caller.framework} model.",
                )
        if caller.answers and views.listed(wishes.views):
            raise ArgumentError("Views need a model that can be called, not a column of answers.")
        # Beside a column of answers, only the encoder reads the samples.
        takes = "raw" if caller.answers and wishes.encoder is not None else caller.takes
        layout = Layout.of(first, takes, caller.columns(), caller.answers)
        survey = Survey(self._data, first, self.batches)
        sample = survey.sample(layout.conform, thorough=True)
        model = trial.run(caller, sample, survey.labels, self._data.batch_size, wishes)
        self.batches = survey.batches
        return Classifier(model, model.classes, layout), sample

    def _completed(self, classifier: Classifier, sample: Batch, changes: list[Any]) -> Classifier:
        """Adds the encoder, the views and the probe, and tries each before the slow work."""
        wishes, few = self._wishes, sample.take(slice(2))
        if wishes.encoder is not None:
            encoder = encoders.load(wishes.encoder, wishes.device or device_of(classifier.model))
            encoder.survey(sample)
            widths = {name: vectors.shape[1] for name, vectors in encoder(few).items()}
            # A network's own layers may be called so too.
            if set(widths) & {layer.name for layer in classifier.recipe.layers}:
                encoder.layer = f"{encoder.layer}#2"
                widths = {name: vectors.shape[1] for name, vectors in encoder(few).items()}
            classifier = replace(classifier, encoder=encoder, encoded=widths)
        classifier = replace(classifier, views=load_views(changes, classifier.model))
        for view in classifier.views:
            classifier.model(view(few))
        labels = classifier.classes.indices(sample.labels, len(sample))
        probe = Probe.record(classifier.subjects, sample, labels, not wishes.previews)
        return replace(classifier, probe=probe)


def load_views(changes: list[Any], model: Any) -> list[views.View]:
    expected = model.capturer.model.expected() if changes and isinstance(model, Network) else None
    return [views.load(change, expected) for change in changes]


def device_of(model: Any) -> Any:
    """Where a torch model's weights are."""
    weights = model.native.parameters() if hasattr(model.native, "named_parameters") else ()
    return next((weight.device for weight in weights if weight.device.type != "meta"), None)


def _held(batch: Batch) -> Batch:
    """The checks read ahead, and a stream may fill the same arrays again."""
    inputs, labels, ids, originals = map(
        lent, (batch.inputs, batch.labels, batch.ids, dict(batch.originals))
    )
    return replace(batch, inputs=inputs, labels=labels, ids=ids, originals=originals)


def _numbers(layout: Layout, preparer: Preparer, batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in preparer.parts(batches):
        yield replace(numeric(preparer(layout.conform(batch))), source=batch)


def _sources(watched: Iterable[Batch]) -> Iterator[Batch]:
    return (batch.source or batch for batch in watched)

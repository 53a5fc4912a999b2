"""Settles, from a model and its training data, how the classifier of a new run is made."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from layerknn.core import checks
from layerknn.core.classes import Classes
from layerknn.core.errors import ArgumentError, Option
from layerknn.data.batches import Batch, numeric
from layerknn.data.files import Files
from layerknn.data.layout import Layout
from layerknn.data.settings import Settings
from layerknn.data.streams import Data, peek
from layerknn.models import encoders, intake, specs, trial, views
from layerknn.models.calling import Caller, lent
from layerknn.models.classifier import Classifier
from layerknn.models.network import Network
from layerknn.models.networks import pooling
from layerknn.models.networks.vetting import Vetting
from layerknn.models.options import BuildOptions
from layerknn.models.preprocessors import Preparer
from layerknn.models.probe import Probe
from layerknn.models.survey import Survey


class Planning:
    """Makes the `classifier`. Store `batches`, or those of `again`, and then call `finish`."""

    def __init__(self, model: Any, given: Any, options: BuildOptions) -> None:
        checks.choice(options.pool, "pool", pooling.POOLS)
        checks.whole_number(options.batch_size, "batch_size")
        changes = views.listed(options.views)
        found, settings = specs.load(model, Settings(), options.model, options.class_names)
        if isinstance(given, Files):
            found, given, options = intake.for_build(found, settings, given, options)
            settings = given.settings
        self.data = data = Data(given, options.batch_size, options.ids)
        first, self.batches = peek(map(_held, data.raw()) if data.whole is None else data.raw())
        self.total, self.options = data.estimate(first), options
        self._vetting: Vetting | None = None
        sample: Batch | None
        if isinstance(found, Caller):
            classifier, sample = self._opaque(found, first, settings)
        else:
            classifier, sample = self._network(found, first, settings), None
        if data.whole is not None and data.whole.labels is not None:
            classifier.classes.indices(data.whole.labels, len(data.whole))
        if sample is None and (options.encoder is not None or changes or classifier.subjects):
            survey = Survey(data, first, self.batches)
            sample, self.batches = survey.sample(classifier.given, thorough=False), survey.batches
        self.classifier = self._completed(classifier, sample, changes) if sample else classifier

    def again(self) -> Iterator[Batch]:
        """The batches from the start."""
        if self._vetting is None:
            return self.data.raw()
        return _sources(self._vetting.watch(self._numbers(self.data.raw())))

    def finish(self) -> None:
        """Ends the checks that needed all the data."""
        if self._vetting is not None:
            self._vetting.finish()

    def _network(self, preparer: Preparer, first: Batch, settings: Settings) -> Classifier:
        options, layout, model = self.options, Layout.of_network(first), preparer.adapted
        preparer.serve(settings, options.pool)
        preparer.settle(layout.conform(first), building=True)
        preparer.refuse_unused(preparer.kind or "numeric")
        self._numbers = partial(_numbers, layout, preparer)
        self._vetting, rest = Vetting.start(
            model,
            self.data.through(self._numbers),
            self._numbers(self.batches),
            layers=options.layers,
            pool=options.pool,
            output=options.output,
            class_names=options.class_names,
            unseen=options.unseen,
        )
        self.batches = _sources(self._vetting.watch(rest))
        capturer = self._vetting.capturer
        count, own = capturer.recipe.classes, preparer.class_names()
        own = own if own and len(own) == count else None
        classes = Classes(count, Classes.named(count, options.class_names).names or own)
        return Classifier(Network(capturer, preparer), classes, layout, settings=preparer.settings)

    def _opaque(self, caller: Caller, first: Batch, settings: Settings) -> tuple[Classifier, Batch]:
        options = self.options
        for name in ("output", *([] if caller.layered else ["layers"])):
            if getattr(options, name) is not None:
                raise ArgumentError(
                    Option(name),
                    f" is for neural networks, and this is a {caller.framework} model.",
                )
        if caller.answers and views.listed(options.views):
            raise ArgumentError("Views need a model that can be called, not a column of answers.")
        # Beside a column of answers, only the encoder reads the samples.
        takes = "raw" if caller.answers and options.encoder is not None else caller.takes
        layout = Layout.of(first, takes, caller.columns(), caller.answers)
        survey = Survey(self.data, first, self.batches)
        sample = survey.sample(layout.conform, thorough=True)
        model = trial.run(caller, sample, survey.labels, options)
        self.batches = survey.batches
        return Classifier(model, model.classes, layout, settings=settings), sample

    def _completed(self, classifier: Classifier, sample: Batch, changes: list[Any]) -> Classifier:
        """Adds the encoder, the views and the probe, and tries each before the slow work."""
        options, few = self.options, sample.take(slice(2))
        if options.encoder is not None:
            device = options.model.device or device_of(classifier.model)
            encoder = encoders.load(specs.encoder(options.encoder), device)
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
        probe = Probe.record(classifier.subjects, sample, labels, not options.previews)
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

"""The plan of a new run: its classifier, as the model and the training data settle it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from layerknn.core import checks
from layerknn.core.classes import UNKNOWN, Classes, checked_names
from layerknn.core.errors import ArgumentError, Option, warn
from layerknn.core.raw_labels import without_one_hot
from layerknn.core.tasks import ENTITIES, MULTILABEL, SINGLE, task_of
from layerknn.data.batches import Batch
from layerknn.data.files import FileBatches, Files
from layerknn.data.layout import InputLayout
from layerknn.data.settings import Settings, refuse_given
from layerknn.data.streams import Data
from layerknn.models import agreement, encoders, intake, multilabel, specs, task_choice, views
from layerknn.models.agreement import ScoreArrays
from layerknn.models.callers import Caller
from layerknn.models.classifier import (
    Classifier,
    Network,
    WordClassifier,
    described,
    device_of,
    load_views,
)
from layerknn.models.entities import Tagger
from layerknn.models.multilabel import Labeller
from layerknn.models.networks import heads, pooling
from layerknn.models.networks.capturer import Capturer, Planner
from layerknn.models.networks.trace import OUTPUT
from layerknn.models.opaque import TRIED, Opaque
from layerknn.models.options import BuildOptions
from layerknn.models.preprocessors import Preparer
from layerknn.models.probe import Probe
from layerknn.models.scores import ScoreScale, checked_thresholds
from layerknn.models.survey import GLIMPSE, ROWS, Survey, labelled

# A network is checked against the labels of so many samples at most.
CHECKED_ROWS = 1_024


class BuildPlan:
    """Makes the `classifier`. Store `batches`, or those of `again`, and then call `finish`."""

    def __init__(self, model: Any, given: Any, options: BuildOptions) -> None:
        checks.choice(options.pool, "pool", pooling.POOLS)
        checks.whole_number(options.batch_size, "batch_size")
        changes = views.listed(options.views)
        found, settings = specs.load(model, Settings(), options.model, options.class_names)
        if isinstance(given, Files):
            found, given, options = intake.for_build(found, settings, given, options)
            settings = given.settings
        known, answers = task_choice.known(found, options), specs.answer_columns(found)
        self.data = data = Data(given, options.batch_size, options.ids, known, answers)
        self._survey = survey = Survey(data)
        self.total, self.options = data.estimate(survey.first), options
        self._task = task = task_choice.chosen(found, (data.whole or survey.first).labels, options)
        if task != MULTILABEL:
            refuse_given(vars(options.model), ["thresholds"], "unless the model is multi-label")
        if task != SINGLE and np.array_equal(labelled(survey.first).labels[0], UNKNOWN):
            task_of(Classes(2, task=task)).refuse("A pool, or the label lk.UNKNOWN,")
        if changes:
            task_of(Classes(2, task=task)).refuse(Option("views"))
        # The other tasks are checked as they are planned.
        self._is_checked = task != SINGLE
        if isinstance(found, Caller):
            self.classifier = self._opaque(found, settings)
        else:
            self.classifier = self._network(found, settings)
        if data.whole is not None:
            self.classifier.labels(data.whole)
        elif isinstance(given, FileBatches) and task != SINGLE:
            given.labelled_by(self.classifier.classes)  # It checks every row before the slow work.
        if survey.complete:
            self.finish()
        if options.encoder is not None or changes or self.classifier.subjects:
            self.classifier = self._completed(self.classifier, changes)
        self.batches = self._checked(survey.watched())

    def again(self) -> Iterator[Batch]:
        """The batches from the start."""
        return self._checked(self._survey.watched(again=True))

    def finish(self) -> None:
        """Checks the model against the labels, once the survey has seen all the data."""
        if self._is_checked:
            return
        classifier, unseen = self.classifier, self.options.unseen
        model, conform = classifier.model, classifier.layout.conform
        if isinstance(model, Network):
            others = [name for name in self._planner.outputs if name != self._part]
            results = self._scores(model, classifier.layout, classifier.classes, others)
        else:
            results = (
                (_indices(batch, model.classes), {OUTPUT: model(batch).outputs})
                for batch in self._survey.in_batches(conform, TRIED)
                if model.caller.can_answer(batch)
            )
        labels, scores = agreement.gather(results, unseen)
        if isinstance(model, Network) and len(labels):
            agreement.check_output(self._planner, labels, scores, unseen)
        self._check(labels, scores, classifier.classes)

    def _check(self, labels: np.ndarray, scores: ScoreArrays, classes: Classes) -> None:
        if len(labels):
            predictions = agreement.predictions_of(next(iter(scores.values())))
            agreement.check(labels, predictions, classes, self.options.unseen)
        self._is_checked = True

    def _names(self) -> list[str]:
        """The names in labels of several parts."""
        if isinstance(given := self.data.given, FileBatches):
            return given.class_names(self._task) or []
        return self._survey.names(self._task)

    def _checked(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The batches in the parts that the model takes. A network's labels show its task."""
        model, done = self.classifier.model, 0
        for batch in model.preparer.parts(batches) if isinstance(model, Network) else batches:
            if isinstance(model, Network) and self._task == SINGLE:
                heads.check_labels(batch.labels, model.recipe.output.width)
            # The model's own spans are refused by their place too.
            if isinstance(model, Tagger) and not batch.places:
                batch = replace(batch, places=[f"Sample {done + x}" for x in range(len(batch))])
            done += len(batch)
            yield batch

    def _network(self, preparer: Preparer, settings: Settings) -> Classifier:
        options, model, first = self.options, preparer.adapted, self._survey.first
        layout = InputLayout.of_network(first)
        preparer.serve(settings, options.pool)
        preparer.settle(layout.conform(first), building=True)
        preparer.refuse_unused(preparer.kind or "numeric")
        given = options.class_names
        names = model.class_names() if given is None else checked_names(given)
        inputs = next(preparer.numbers(layout.conform(first))).inputs
        choices = options.layers, options.pool, options.output, len(names) if names else None
        self._planner = planner = Planner(model, inputs, *choices)
        planner.check_kind()
        self._part = part = planner.candidates[0]
        labels, spot = (self.data.whole or first).labels, planner.trace.outputs[part]
        rivals = heads.rivals(planner.trace, planner.candidates)
        if self._task == MULTILABEL:
            planner.refuse_rivals(part, rivals, "it also has")
            return self._multilabel(Network(planner.capturer(part), preparer), layout)
        is_sigmoid = spot.lineage.ending == "sigmoid" and spot.size > 1
        if rivals or is_sigmoid or heads.looks_like_features(part, spot):
            heads.check_labels(labels, width=2)
            self._survey.look_for_classes()
            trial = Network(Capturer(model, planner.recipe(part, frames=False)), preparer)
            results = self._scores(trial, layout, Classes(checks.MAX_CLASSES, names), rivals)
            self._part = agreement.choose_output(planner, results, options.unseen)
        heads.check_labels(labels, planner.trace.outputs[self._part].size)
        capturer = planner.capturer(self._part)
        count = capturer.recipe.classes
        classes = Classes(count, Classes.named(count, given).names or _own_names(preparer, count))
        return Classifier(Network(capturer, preparer), classes, layout, settings=preparer.settings)

    def _multilabel(self, network: Network, layout: InputLayout) -> Classifier:
        options, survey, preparer = self.options, self._survey, network.preparer
        count = network.recipe.output.width
        survey.look_ahead()
        batches = list(survey.in_batches(layout.conform, GLIMPSE))
        for batch in batches:
            heads.check_labels(batch.labels, count)
        own = _own_names(preparer, count)
        classes = multilabel.named(count, own, options.class_names, self._names)
        thresholds = checked_thresholds(options.model.thresholds, classes)
        values = np.concatenate([network(batch).outputs for batch in batches])
        scale = ScoreScale(
            heads.are_shares(self._planner.trace.outputs[self._part], values), thresholds
        )
        classes = replace(classes, thresholds=thresholds)
        agreement.check_tags(batches, scale.logits(values), classes)
        return Classifier(
            replace(network, scale=scale), classes, layout, settings=preparer.settings
        )

    def _scores(
        self, network: Network, layout: InputLayout, classes: Classes, others: list[str]
    ) -> Iterator[tuple[np.ndarray, ScoreArrays]]:
        """The survey's labels, with the values of the chosen output and of the `others`."""
        more = {name: self._planner.other_output(name) for name in others}
        names = {self._part: OUTPUT} | {name: layer.name for name, layer in more.items()}
        for batch in self._survey.in_batches(layout.conform, CHECKED_ROWS):
            for part in network.preparer.numbers(batch):
                found = network.recipe.vectors(self._planner.model, part.inputs, [*more.values()])
                yield _indices(part, classes), {name: found[x] for name, x in names.items()}

    def _opaque(self, caller: Caller, settings: Settings) -> Classifier:
        options, survey = self.options, self._survey
        for name in ("output", *([] if caller.layered else ["layers"])):
            if getattr(options, name) is not None:
                raise ArgumentError(
                    Option(name),
                    f" is for neural networks, and this is {described(caller.framework)}.",
                )
        if caller.absent and views.listed(options.views):
            raise ArgumentError(
                "Views need a model, and there is none. Leave out ", Option("views"), "."
            )
        if caller.answers and views.listed(options.views):
            raise ArgumentError("Views need a model that can be called, not a column of answers.")
        # Beside a column of answers, or without a model, only the encoder reads the samples.
        unread = caller.answers or caller.absent
        is_raw = (unread and options.encoder is not None) or self._task == ENTITIES
        takes = "raw" if is_raw else caller.takes
        layout = InputLayout.of(survey.first, takes, caller.columns(), caller.answers)
        survey.look_ahead(thorough=True)
        sample = survey.sample(layout.conform)
        settings = intake.with_schema(settings, layout, self.data.whole or survey.first, sample)
        if self._task == ENTITIES:
            tagger = Tagger.planned(caller, sample, self._names, options)
            return WordClassifier(tagger, tagger.classes, layout, settings=settings)
        if self._task == MULTILABEL:
            labeller, logits = Labeller.planned(caller, sample, self._names, options)
            agreement.check_tags([sample.take(slice(len(logits)))], logits, labeller.classes)
            return Classifier(labeller, labeller.classes, layout, settings=settings)
        model, found = Opaque.tried(caller, sample, survey.labels, options)
        labels = model.classes.indices(sample.labels, len(sample))[: len(found)]
        # Calls may be dear, so these serve for the check too if they are enough.
        if survey.complete and len(found) == min(len(sample), TRIED):
            known = labels >= 0
            self._check(labels[known], {OUTPUT: found[known]}, model.classes)
        return Classifier(model, model.classes, layout, settings=settings)

    def _completed(self, classifier: Classifier, changes: list[Any]) -> Classifier:
        """Adds the encoder, the views and the probe, and tries each before the slow work."""
        self._survey.look_ahead()
        rows = GLIMPSE if isinstance(classifier.model, Network) else ROWS
        sample = self._survey.sample(classifier.given, rows)
        options, few = self.options, sample.take(slice(2))
        if options.encoder is not None:
            device = options.model.device or device_of(classifier.model)
            encoder = encoders.load(specs.encoder(options.encoder), device)
            encoder.survey(sample)
            widths = {name: x.shape[1] for name, x in classifier.encode(encoder, few).items()}
            # A network's own layers may be called so too.
            if set(widths) & {layer.name for layer in classifier.recipe.layers}:
                encoder.layer = f"{encoder.layer}#2"
                widths = {name: x.shape[1] for name, x in classifier.encode(encoder, few).items()}
            classifier = replace(classifier, encoder=encoder, encoded=widths)
        classifier = replace(classifier, views=load_views(changes, classifier.model))
        for view in classifier.views:
            classifier.model(view(few))
        labels = np.zeros(len(sample), np.int64)
        if self._task == SINGLE:
            labels = classifier.labels(sample)
        names = classifier.classes.names or ()
        probe = Probe.record(classifier.subjects, sample, labels, names, not options.previews)
        if classifier.recipe.framework == "function" and not probe.tells_of("model"):
            warn(
                "The model fails on made-up samples, or its results for them are random or all the "
                "same, so the run cannot notice when it changes. Build again whenever it does."
            )
        return replace(classifier, probe=probe)


def _indices(batch: Batch, classes: Classes) -> np.ndarray:
    """The class of each sample, or −1 for all. The build itself refuses bad labels, by place."""
    try:
        return classes.indices(without_one_hot(batch.labels), len(batch))
    except ArgumentError:
        return np.full(len(batch), -1)


def _own_names(preparer: Preparer, count: int) -> list[str] | None:
    """A network's names for its classes, if they are those of an output of so many."""
    own = preparer.classes()
    return own if own and len(own) == count else None

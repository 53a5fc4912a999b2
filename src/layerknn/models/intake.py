"""Reads data files as a model takes them, with their labels as its classes."""

from dataclasses import replace
from typing import Any

from layerknn.core.classes import Classes, checked_names
from layerknn.core.errors import Either, Error, some, warn
from layerknn.core.tasks import SINGLE
from layerknn.core.wording import flag, loose
from layerknn.data import labels
from layerknn.data.batches import Batch, numeric
from layerknn.data.files import FileBatches, Files
from layerknn.data.layout import InputLayout
from layerknn.data.records import Intake
from layerknn.data.schema import Schema
from layerknn.data.settings import Settings
from layerknn.data.sources import settings_like
from layerknn.models import estimators, task_choice
from layerknn.models.callers import Caller
from layerknn.models.classifier import Classifier, Network
from layerknn.models.entities import TokenClassifier
from layerknn.models.estimators import Estimator
from layerknn.models.networks.capturer import Planner
from layerknn.models.options import BuildOptions
from layerknn.models.preprocessors import Preparer


def for_build(
    model: Caller | Preparer, settings: Settings, files: Files, options: BuildOptions
) -> tuple[Caller | Preparer, FileBatches, BuildOptions]:
    """The model, the labelled batches with a new run's settings, and options with the task.

    For a single label, the options name a network's classes. Other labels stay as they are typed.
    """
    given = None if options.class_names is None else checked_names(options.class_names)
    size, task = options.batch_size, task_choice.known(model, options)
    known = given or task_choice.own_names(model)
    of_labels: dict[str, Any] = {
        "task": task,
        "classes": Classes(len(known), known) if known else None,
    }
    if isinstance(model, Preparer):
        model, batches = for_network(model, settings, files, options.pool, size, True, **of_labels)
    else:
        intake = replace(_intake(model), **of_labels)
        if isinstance(model, Estimator) and intake.columns:
            intake = replace(
                intake, schema=estimators.declared_schema(model.native, intake.columns)
            )
        batches = files._read(settings, intake, True, size)
        batches = replace(batches, settings=settings_like(batches.samples, batches.settings))
    options = replace(
        options, task=task_choice.chosen(model, list(batches.samples.labels), options)
    )
    if options.task != SINGLE:
        batches = replace(batches, intake=replace(batches.intake, task=options.task))
        return model, batches.as_typed(), options
    if isinstance(model, Preparer):
        classes = _classes_of_network(model, batches, given, options)
        return model, batches.labelled_by(classes), replace(options, class_names=classes.names)
    if (own := model.classes()) is not None:
        return model, batches.labelled_by(Classes.of(own, given)), options
    if given:
        return model, batches.labelled_by(Classes(len(given), given)), options
    return model, replace(batches, meanings=labels.as_they_are(batches.samples.labels)), options


def with_schema(settings: Settings, layout: InputLayout, given: Batch, sample: Batch) -> Settings:
    """A new run's settings, with the types of a table in memory. A file's are settled already.

    The first batch, as it was `given`, may be all of the data, or less of it than the `sample`.
    """
    if settings.input_kind or layout.form == "plain" or not layout.columns:
        return settings
    tables = [x for x in map(layout.table, (given, sample)) if x is not None]
    table = max(tables, key=len, default=None)
    return settings if table is None else Schema.of(table.items()).into(settings)


def for_network(
    preparer: Preparer,
    settings: Settings,
    files: Files,
    pool: str,
    size: int,
    labelled: bool,
    **of_labels: Any,
) -> tuple[Preparer, FileBatches]:
    """Batches for a network that has no run yet, and its preparer as their first has settled it."""
    preparer.serve(settings, pool)
    batches = files._read(settings, replace(_intake(preparer), **of_labels), labelled, size)
    preparer.refuse_unused(batches.samples.kind)
    settings = settings_like(batches.samples, batches.settings)
    if preparer.maker == "user" and preparer.kind is None:
        settings = replace(settings, function_form="plain")
    preparer.serve(settings, pool)
    if batches.samples.kind == "arrays":  # An archive holds a network's inputs as they are.
        preparer = preparer.with_tool(None)
    preparer.settle(next(iter(batches)), building=True)
    return preparer, replace(batches, settings=preparer.settings)


def for_run(classifier: Classifier, files: Files, labelled: bool | None, size: int) -> FileBatches:
    """Batches by a run's settings. With `labelled` None, labels are used where they fit."""
    settings, names = classifier.settings, classifier.layout.columns
    classes = classifier.classes
    model = _taker(classifier)
    batches = files._read(settings, of_run(classifier), labelled, size)
    samples = batches.samples
    if isinstance(model, Preparer):
        model.refuse_unused(samples.kind)
    # The features that the user lists may have other names than the run's, in the same order.
    if files.feature_columns is not None and len(names or ()) == len(samples.features or ()):
        renamed = set(map(loose, names or ())).isdisjoint(map(loose, samples.features or ()))
        if renamed or isinstance(model, Preparer):
            batches = replace(batches, samples=replace(samples, features=names))
    if samples.features and not (batches.settings.feature_columns or names):
        warn(
            f"The run has no names for its features, so the columns of {samples.path} are taken "
            f"by position: {some(samples.features, 8)}. For another order, see ",
            Either("feature_columns.", "--feature-columns."),
        )
    if settings.input_kind == "image" and batches.settings.bit_depth != settings.bit_depth:
        warn_of_change("bit_depth")
    try:
        if labelled is None and labels.are_placeholders(samples.labels, classes.names):
            raise Error('Every label is "unknown".')
        return batches.labelled_by(classes)
    except Error as error:
        if labelled:
            raise
        warn("The labels are not used. ", error)
        return batches


def of_run(classifier: Classifier) -> Intake:
    """What a run's model takes, with the run's schema."""
    schema = Schema.stored(classifier.settings, classifier.probe.to_json()["description"])
    return replace(
        _intake(_taker(classifier)),
        schema=schema,
        task=classifier.classes.task,
        classes=classifier.classes,
    )


def _taker(classifier: Classifier) -> Caller | Preparer:
    core = classifier.model
    return classifier.ahead or (core.preparer if isinstance(core, Network) else core.caller)


def warn_of_change(option: str) -> None:
    """Says that an option differs from the one that the run was built with."""
    warn(
        "The run was built without this ",
        Either(option, flag(option)),
        ", so these samples may be prepared unlike its training data.",
    )


def _intake(model: Caller | Preparer) -> Intake:
    if isinstance(model, Preparer):
        model.find_tool()
        # The user's function does not tell what it takes, but the training data did.
        kind = (model.kind or model.settings.input_kind) if model.maker == "user" else None
        return Intake("image" if model.maker == "timm" else kind, mixed=False)
    columns = model.columns()
    first: Any = model.first if isinstance(model, Estimator) else None
    is_xgboost = hasattr(first, "get_booster") and getattr(first, "enable_categorical", False)
    # Earlier versions take a category's place in each batch for its place in training.
    if is_xgboost and not hasattr(first.get_booster(), "get_categories"):
        raise Error("A table with categories needs XGBoost 3.1 or later. Upgrade it.")
    categorical = is_xgboost or hasattr(first, "booster_")
    kind = "features" if columns else "text" if isinstance(model, TokenClassifier) else None
    return Intake(kind, columns, model.answers, True, categorical, isinstance(model, Estimator))


def _classes_of_network(
    preparer: Preparer, batches: FileBatches, given: list[str] | None, options: BuildOptions
) -> Classes:
    """The names or the labels help to find the right output, which gives the classes' number."""
    own, typed = preparer.classes() or [], batches.samples.labels
    names = given or own
    labels.warn_if_reordered(names, own)
    first = numeric(preparer(next(iter(replace(batches, batch_size=1)))))
    choices = options.layers, options.pool, options.output, len(names) or len(typed)
    planner = Planner(preparer.adapted, first.inputs, *choices)
    planner.check_kind()
    count = planner.recipe(planner.candidates[0]).classes
    if given or len(names) == count:
        return Classes.named(count, names)
    return Classes(count, labels.names_from(typed, count))

"""Builds and opens runs whose model and data are files, as `options` describe them.

`options` holds the fields of `Settings` and `Reading`, and the arguments of `Monitor.build`.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from layerknn.capturing import Capturer
from layerknn.capturing.data import Data, peek
from layerknn.errors import Error, some, warn
from layerknn.loading import labels, models, preprocessing
from layerknn.loading.models import Loaded
from layerknn.loading.preprocessing import Batches
from layerknn.loading.samples import Samples
from layerknn.loading.settings import Reading, Settings, flag
from layerknn.loading.sources import open_samples
from layerknn.monitor import Monitor, building
from layerknn.run import FEATURE_NAMES, RunFolder

CHECKED_ROWS = 1_000
LEAST_AGREEMENT = 0.5


def load(options: Mapping[str, Any]) -> tuple[Loaded, Reading]:
    """The model of a new run, and how to read its data."""
    chosen: Any = {name: value or None for name, value in _picked(Settings, options).items()}
    paths = {x: models.anchored(options[x]) for x in ("model", "preprocessor") if options[x]}
    settings = Settings(**chosen | paths)
    machine = options.get("device"), options.get("threads")
    loaded = models.load(paths.get("model", ""), settings.preprocessor, *machine)
    return loaded, Reading(settings, **_picked(Reading, options))


def first_batches(
    loaded: Loaded, settings: Settings, samples: Samples, size: int, pool: str
) -> tuple[Batches, Settings]:
    """The samples without labels, and the settings that later commands need to read others."""
    encode, completed = preprocessing.encoder(loaded, settings, samples.kind, samples.first(), pool)
    preprocessing.refuse_unused(loaded, vars(settings), samples.kind)
    kind = None if samples.kind == "arrays" else samples.kind
    stored = replace(completed, input_kind=kind, feature_columns=samples.features)
    if samples.first().pair is not None:
        stored = replace(stored, text_pair_column=stored.text_pair_column or "text_pair")
    return Batches(samples, encode, size), stored


def build(data: Path, out: Path, plan: building.Plan, options: Mapping[str, Any]) -> RunFolder:
    """Stores the activations of the training data in `data`, and how to load further data."""
    loaded, reading = load(options)
    with open_samples(data, reading, loaded.takes, labelled=True) as samples:
        size = options["batch_size"]
        batches, settings = first_batches(loaded, reading.settings, samples, size, plan.pool)
        first, _ = peek(Data(replace(batches, size=1)))
        classes = Capturer.plan(loaded.model, first, plan.layers, plan.pool).recipe.classes
        names = plan.class_names or loaded.class_names or ()
        if plan.class_names and len(names) != classes:
            raise Error(f"The model has {classes} classes, but --class-names has {len(names)}.")
        labels.warn_if_reordered(names, loaded.class_names or ())
        if len(names) != classes:
            names = labels.names_from(samples.labels, classes)
        batches = replace(batches, indices=labels.indices(samples.labels, names, classes))
        features = {FEATURE_NAMES: samples.features} if samples.features else {}
        plan = replace(plan, class_names=names, metadata=settings.to_metadata() | features)
        model = loaded.native if plan.client else loaded.model
        folder, _ = building.build(model, Data(batches), out, plan)
    if plan.layers is None:
        _check_agreement(folder)
    return folder


@contextmanager
def opened(
    folder: RunFolder, data: Path, options: Mapping[str, Any], labelled: bool | None
) -> Iterator[tuple[Monitor, Batches]]:
    """`labelled` says whether to read labels. With None, they are read if the data has them."""
    stored, recipe = folder.settings, folder.recipe
    names = ("preprocessor", "feature_columns", *preprocessing.OPTIONS)
    settings = replace(stored, **{x: options[x] for x in names if options[x] is not None})
    spec = options["model"] or _remembered(settings, folder.path)
    loaded = models.load(spec, settings.preprocessor, options["device"], options["threads"])
    monitor = Monitor.open(folder.path, loaded.model)
    assert recipe is not None
    reading = Reading(settings, **_picked(Reading, options))
    with open_samples(data, reading, loaded.takes, labelled) as samples:
        try:
            indices = labels.indices(samples.labels, folder.class_names, folder.classes)
        except Error as error:
            if labelled:
                raise
            indices = None
            warn("The labels are not used. ", error)
        first = samples.first()
        encode, _ = preprocessing.encoder(loaded, settings, samples.kind, first, recipe.pool)
        preprocessing.refuse_unused(loaded, options, samples.kind)
        _warn_of_mismatches(stored, settings, samples)
        yield monitor, Batches(samples, encode, options["batch_size"], indices)


def _picked(kind: type, options: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: options[field.name] for field in fields(kind) if field.name in options}


def _check_agreement(folder: RunFolder) -> None:
    """A wrong class order or preprocessing shows as a model that fails on its training data."""
    rows, last = folder.rows, list(folder.rows.widths)[-1]
    if rows.widths[last] != folder.classes:
        return
    sample = range(0, len(rows), -(-len(rows) // CHECKED_ROWS))
    agreement = (rows.vectors(last, sample).argmax(axis=1) == rows.labels[sample]).mean()
    if agreement < max(LEAST_AGREEMENT, 1.2 / folder.classes):
        warn(
            f"The model predicts the label of only {agreement:.0%} of its training data. Check the "
            "order of the classes (--class-names) and the preprocessing."
        )


def _warn_of_mismatches(stored: Settings, settings: Settings, samples: Samples) -> None:
    """Says where `samples` may be prepared unlike the training data."""
    if samples.features and not settings.feature_columns:
        warn(
            f"The run has no names for its features, so the columns of {samples.path} are taken "
            f"by position: {some(samples.features, 8)}. For another order, see --feature-columns."
        )
    for name in preprocessing.OPTIONS:
        if stored.input_kind == samples.kind and getattr(settings, name) != getattr(stored, name):
            warn(
                f"The run was built without this {flag(name)}, so these samples may be prepared "
                "unlike its training data."
            )


def _remembered(settings: Settings, folder: Path) -> str:
    if settings.model is None:
        raise Error(f"{folder} was built in Python, so it names no model. Give it with --model.")
    if models.is_python(settings.model):
        raise Error(
            f"The model of {folder} comes from Python code, which a folder never makes layerknn "
            f"import. If you trust that code, add: --model {settings.model}"
        )
    return settings.model

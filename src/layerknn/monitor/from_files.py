"""Builds and opens runs whose model and data are files, as `options` describe them.

`options` holds the fields of `Settings` and `Reading`, and the arguments of `Monitor.build`.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.errors import Error, some, warn
from layerknn.core.wording import flag
from layerknn.data import labels
from layerknn.data.records import Samples
from layerknn.data.settings import Reading, Settings
from layerknn.data.sources import open_samples, settings_like
from layerknn.data.streams import Data, peek
from layerknn.models import preprocessing, raw, specs
from layerknn.models.networks.capturer import Capturer
from layerknn.models.preprocessing import Batches
from layerknn.models.specs import Loaded, Other
from layerknn.monitor import building
from layerknn.monitor.monitor import Monitor
from layerknn.repository import FEATURE_NAMES, Repository


def load(options: Mapping[str, Any]) -> tuple[Loaded | Other, Reading]:
    """The model of a new run, and how to read its data."""
    chosen: Any = {name: value or None for name, value in _picked(Settings, options).items()}
    paths = {x: specs.anchored(options[x]) for x in ("model", "preprocessor") if options[x]}
    settings = Settings(**chosen | paths)
    machine = options.get("device"), options.get("threads")
    loaded = specs.load(paths.get("model", ""), settings, *machine)
    return loaded, _reading(loaded, settings, options)


def first_batches(
    loaded: Loaded | Other, settings: Settings, samples: Samples, size: int, pool: str
) -> tuple[Batches, Settings]:
    """The samples without labels, and the settings that later commands need to read others."""
    batches, completed = _batches(loaded, settings, samples, vars(settings), size, pool)
    return batches, settings_like(samples, completed)


@contextmanager
def training(
    data: Path, plan: building.BuildOptions, options: Mapping[str, Any]
) -> Iterator[tuple[Any, Batches, building.BuildOptions]]:
    """What a build takes: the model, the labelled data, and a plan that says how to load more."""
    loaded, reading = load(options)
    with open_samples(data, reading, loaded.takes, labelled=True) as samples:
        size = options["batch_size"]
        batches, settings = first_batches(loaded, reading.settings, samples, size, plan.pool)
        names = plan.class_names or loaded.class_names
        labels.warn_if_reordered(names or (), loaded.class_names or ())
        if isinstance(loaded, Loaded):
            classes, names = _classes_of_network(loaded, batches, plan)
            indices: Mapping[str, Any] = labels.indices(samples.labels, Classes(classes, names))
        elif names:
            indices = _by_name(samples, names, loaded)
        else:
            indices = labels.as_they_are(samples.labels)
        features = {FEATURE_NAMES: samples.features} if samples.features else {}
        plan = replace(
            plan,
            class_names=names if isinstance(loaded, Loaded) else plan.class_names,
            metadata=settings.to_metadata() | features,
            encoder=specs.encoder(plan.encoder),
        )
        model = loaded.model if isinstance(loaded, Loaded) and not plan.client else loaded.native
        yield model, replace(batches, indices=indices), plan


@contextmanager
def opened(
    folder: Repository, data: Path, options: Mapping[str, Any], labelled: bool | None
) -> Iterator[tuple[Monitor, Batches]]:
    """`labelled` says whether to read labels. With None, they are read if the data has them."""
    stored, recipe, size = folder._settings, folder._recipe, options["batch_size"]
    names = ("preprocessor", "feature_columns", "score_columns", *preprocessing.OPTIONS)
    settings = replace(stored, **{x: options[x] for x in names if options[x] is not None})
    spec = options["model"] or _remembered(settings, folder.path)
    loaded = specs.load(spec, settings, options["device"], options["threads"])
    model = loaded.model if isinstance(loaded, Loaded) else loaded.native
    encoder = specs.encoder(options["encoder"])
    classifier = building.reopen(folder, model, encoder, device=options["device"])
    monitor = Monitor(folder.path, options.get("journal"), classifier, size)
    assert recipe is not None
    with open_samples(data, _reading(loaded, settings, options), loaded.takes, labelled) as samples:
        indices: Mapping[str, Any] | None = None
        try:
            if labelled is None and labels.are_placeholders(samples.labels, folder.class_names):
                raise Error('Every label is "unknown".')
            if isinstance(loaded, Other) and folder.class_names:
                indices = _by_name(samples, folder.class_names, loaded)
            else:
                indices = labels.indices(samples.labels, folder._classes)
        except Error as error:
            if labelled:
                raise
            warn("The labels are not used. ", error)
        batches, _ = _batches(loaded, settings, samples, options, size, recipe.pool)
        _warn_of_mismatches(stored, settings, samples)
        yield monitor, replace(batches, indices=indices)


def _picked(kind: type, options: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: options[field.name] for field in fields(kind) if field.name in options}


def _reading(loaded: Loaded | Other, settings: Settings, options: Mapping[str, Any]) -> Reading:
    if isinstance(loaded, Loaded):
        return Reading(settings, **_picked(Reading, options))
    settings = replace(settings, feature_columns=settings.feature_columns or loaded.columns)
    return Reading(settings, **_picked(Reading, options), answers=loaded.answers, mixed=True)


def _batches(
    loaded: Loaded | Other,
    settings: Settings,
    samples: Samples,
    given: Mapping[str, Any],
    size: int,
    pool: str,
) -> tuple[Batches, Settings]:
    """Refuses those of the options `given` that play no part."""
    if isinstance(loaded, Other):
        raw.refuse_unused(given, samples)
        return Batches(samples, raw.encoder(loaded, settings, samples), size), settings
    encode, settings = preprocessing.encoder(loaded, settings, samples.kind, samples.first(), pool)
    preprocessing.refuse_unused(loaded, given, samples.kind)
    # Padding changes what many audio models hear, so each sound goes alone.
    return Batches(samples, encode, 1 if samples.kind == "audio" else size), settings


def _classes_of_network(
    loaded: Loaded, batches: Batches, plan: building.BuildOptions
) -> tuple[int, Sequence[str] | None]:
    """Their number and their names. The names or the labels help to find the right output."""
    names, typed = plan.class_names or loaded.class_names or (), batches.samples.labels
    first, _ = peek(Data(replace(batches, size=1)))
    wishes = plan.layers, plan.pool, plan.output, len(names) or len(typed)
    classes = Capturer.plan(loaded.model, first, *wishes).recipe.classes
    if plan.class_names and len(names) != classes:
        raise Error(f"The model has {classes} classes, but --class-names has {len(names)}.")
    return classes, names if len(names) == classes else labels.names_from(typed, classes)


def _by_name(samples: Samples, names: Sequence[str], other: Other) -> dict[str, Any]:
    """To such a model, a number may be one of its own classes and no index. A name is safe."""
    own = other.class_names or ()
    # The data may call the classes as the model does, under other names for people.
    spelt = own if len(own) == len(names) and set(samples.labels) <= set(own) else names
    found = labels.indices(samples.labels, Classes(len(names), spelt))
    return {label: x if x == UNKNOWN else names[x] for label, x in found.items()}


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
    if specs.is_python(settings.model):
        raise Error(
            f"The model of {folder} comes from Python code, which a folder never makes layerknn "
            f"import. If you trust that code, add: --model {settings.model}"
        )
    return settings.model

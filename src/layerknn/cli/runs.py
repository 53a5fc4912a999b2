"""Opens what a command works with: the run folder, its model, DATA and the cluster."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, cast

from layerknn.cli import labels, models, preprocessing
from layerknn.cli.messages import warn
from layerknn.cli.options import search_device
from layerknn.cli.preprocessing import Batches
from layerknn.cli.samples import Samples
from layerknn.cli.settings import Reading, Settings, flag
from layerknn.cli.sources import open_samples
from layerknn.errors import Error, some
from layerknn.monitor import Monitor
from layerknn.monitor.blocks import SearchOptions
from layerknn.monitor.detector_file import DETECTOR_FILE
from layerknn.repository import Repository

Options = Mapping[str, Any]


@dataclass(frozen=True)
class Run:
    """A monitor, the data for it, and the keyword arguments of its searches."""

    monitor: Monitor
    data: Batches
    search: SearchOptions


def picked(kind: type, options: Options) -> dict[str, Any]:
    """Those of a command's options that are fields of the data class `kind`."""
    return {field.name: options[field.name] for field in fields(kind) if field.name in options}


@contextmanager
def cluster(address: str | None) -> Iterator[dict[str, Any]]:
    """The `client` argument for `--scheduler`, if that is given."""
    if address is None:
        yield {}
        return
    from layerknn.cluster import connected

    with connected(address) as client:
        yield {"client": client}


@contextmanager
def searching(options: Options) -> Iterator[SearchOptions]:
    """The keyword arguments of `Repository.search` that a command's options give."""
    search = {name: options[name] for name in ("threads", "approximate")}
    search["device"] = search_device(options["device"])
    with cluster(options["scheduler"]) as client:
        given = {name: value for name, value in search.items() if value is not None}
        yield cast(SearchOptions, given | client)


@contextmanager
def open_run(
    folder: Path, data: Path, options: Options, labelled: bool | None, fitted: bool = True
) -> Iterator[Run]:
    """`labelled` says whether to read labels. With None, they are read if DATA has them."""
    repository = Repository.open(folder)
    if fitted and not (repository.path / DETECTOR_FILE).exists():
        raise Error(f"There is no detector yet. First run: layerknn fit {folder} HELDOUT_DATA")
    stored = Settings.from_metadata(repository._metadata, folder)
    names = ("preprocessor", "feature_columns", *preprocessing.OPTIONS)
    settings = replace(stored, **{x: options[x] for x in names if options[x] is not None})
    spec = options["model"] or _remembered(settings, folder)
    loaded = models.load(spec, settings.preprocessor, options["device"], options["threads"])
    monitor = Monitor.open(folder, loaded.model)
    reading = Reading(settings, **picked(Reading, options))
    with (
        open_samples(data, reading, loaded.takes, labelled) as samples,
        searching(options) as search,
    ):
        recipe = monitor._capturer.recipe
        try:
            indices = labels.indices(samples.labels, repository.class_names, recipe.classes)
        except Error as error:
            if labelled:
                raise
            indices = None
            warn(f"The labels are not used. {error}")
        first = samples.first()
        encode, _ = preprocessing.encoder(loaded, settings, samples.kind, first, recipe.pool)
        preprocessing.refuse_unused(loaded, options, samples.kind)
        _warn_of_mismatches(stored, settings, samples)
        yield Run(monitor, Batches(samples, encode, options["batch_size"], indices), search)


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

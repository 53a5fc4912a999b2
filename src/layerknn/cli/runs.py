"""Opens what a command works with: the run folder, its model, DATA and the cluster."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, cast

from layerknn.cli import labels, models
from layerknn.cli.messages import warn
from layerknn.cli.options import search_device
from layerknn.cli.preprocessing import Batches, encoder
from layerknn.cli.settings import Reading, Settings
from layerknn.cli.sources import open_samples
from layerknn.errors import Error
from layerknn.monitor import Monitor
from layerknn.monitor.blocks import SearchOptions
from layerknn.monitor.facade import DETECTOR_FILE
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
    settings = Settings.from_metadata(repository._metadata, folder)
    spec = options["model"] or _remembered(settings, folder)
    loaded = models.load(spec, settings.preprocessor, options["device"], options["threads"])
    monitor = Monitor.open(folder, loaded.model)
    reading = Reading(settings, **picked(Reading, options))
    with (
        open_samples(data, reading, loaded.takes, labelled) as samples,
        searching(options) as search,
    ):
        classes = monitor._capturer.recipe.classes
        try:
            indices = labels.indices(samples.labels, repository.class_names, classes)
        except Error as error:
            if labelled:
                raise
            indices = None
            warn(f"The labels are not used. {error}")
        encode, _ = encoder(loaded, settings, samples.kind, samples.first())
        yield Run(monitor, Batches(samples, encode, options["batch_size"], indices), search)


def _remembered(settings: Settings, folder: Path) -> str:
    if settings.model is None:
        raise Error(f"{folder} was built in Python, so it names no model. Give it with --model.")
    if models.is_python(settings.model):
        raise Error(
            f"The model of {folder} comes from Python code, which a folder never makes layerknn "
            f"import. If you trust that code, add: --model {settings.model}"
        )
    return settings.model

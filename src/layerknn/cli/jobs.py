"""Opens what a command works with: the run folder, its model, DATA and the cluster."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from layerknn.core.errors import Error
from layerknn.core.wording import command
from layerknn.models.preprocessing import Batches
from layerknn.monitor import from_files
from layerknn.monitor.monitor import Monitor
from layerknn.repository import Repository
from layerknn.search.cluster import connected
from layerknn.search.options import SearchOptions


@dataclass(frozen=True)
class Job:
    """A monitor, the data for it, and the keyword arguments of its searches."""

    monitor: Monitor
    data: Batches
    search: SearchOptions


def cluster(address: str | None) -> Any:
    """A context that gives the client for `--scheduler`, or None."""
    return nullcontext() if address is None else connected(address)


@contextmanager
def open_job(
    path: Path, data: Path, options: Mapping[str, Any], labelled: bool | None, fitted: bool = True
) -> Iterator[Job]:
    """`labelled` says whether to read labels. With None, they are read if DATA has them."""
    folder = Repository.open(path)
    if fitted and not folder._detector_file:
        raise Error(f"There is no detector yet. First run: {command('fit', path)} HELDOUT_DATA")
    with (
        from_files.opened(folder, data, options, labelled) as (monitor, batches),
        cluster(options["scheduler"]) as client,
    ):
        given = {**options, "client": client, "device": options["search_device"]}
        search: Any = {
            x: given[x] for x in SearchOptions.__annotations__ if given.get(x) is not None
        }
        yield Job(monitor, batches, search)

"""Turns a command's options into the library's arguments, and opens what it works with."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from layerknn.cli import output
from layerknn.cli.options import chosen, search
from layerknn.data.files import FileBatches, Files
from layerknn.data.settings import refuse_given
from layerknn.data.side_data import SideSource
from layerknn.models import chat
from layerknn.models.options import ModelOptions
from layerknn.monitor.monitor import Monitor
from layerknn.search.cluster import connected
from layerknn.search.options import SearchOptions

_OF_A_CHAT = {
    "ask_url": "base_url",
    "ask_prompt": "prompt",
    "ask_examples": "examples",
    "ask_max_calls": "max_calls",
}


@dataclass(frozen=True)
class Job:
    """A monitor, the checked data for it, and the keyword arguments of its searches."""

    monitor: Monitor
    data: FileBatches
    search: SearchOptions


def files(path: Path, given: Mapping[str, Any]) -> Files:
    """DATA, with those of the `given` options that say how to read it."""
    return Files(path, **chosen(given, *(field.name for field in fields(Files))))


def model_options(given: Mapping[str, Any]) -> ModelOptions:
    """Those of the `given` options that concern the model."""
    return ModelOptions(**chosen(given, *(field.name for field in fields(ModelOptions))))


def second_model(given: Mapping[str, Any]) -> Any:
    """What the `given` options make of `ask=`."""
    spec, flags = given.get("ask") or "", chosen(given, *_OF_A_CHAT)
    if spec.startswith(chat.PREFIX):
        arguments = {_OF_A_CHAT[name]: value for name, value in flags.items()}
        return chat.Chat(spec.removeprefix(chat.PREFIX), **arguments)
    refuse_given(flags, _OF_A_CHAT, "without --ask chat:NAME")
    return spec or None


def cluster(address: str | None) -> Any:
    """A context that gives the client for `--scheduler`, or None."""
    return nullcontext() if address is None else connected(address)


def opened(path: Path, given: Mapping[str, Any]) -> Monitor:
    """The run, with those of the `given` options that concern its models and its journal."""
    output.aside(output.LOADING)
    again = chosen(given, "model", "encoder", "journal", "batch_size")
    return Monitor.open(path, model_options=model_options(given), ask=second_model(given), **again)


@contextmanager
def open_job(
    path: Path, data: Path, given: Mapping[str, Any], labelled: bool | None, fitted: bool = True
) -> Iterator[Job]:
    """`labelled` says whether to read labels. With None, they are read if DATA has them."""
    monitor = opened(path, given)
    pipeline = (monitor._fitted_pipeline if fitted else monitor._pipeline)(monitor._state)
    # A monitor would read the files itself, but commands also tell their count or copy columns.
    side_source = SideSource(given.get("segment"), given.get("time"))
    batches = pipeline.read(files(data, given), labelled, side_source)
    with cluster(given["scheduler"]) as client:
        yield Job(monitor, batches, search({**given, "client": client}))

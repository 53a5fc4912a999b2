"""`Monitor.status`."""

from typing import Any

from layerknn.core.errors import ArgumentError
from layerknn.data import previews
from layerknn.monitor.state import State
from layerknn.search import options
from layerknn.search.options import SearchOptions
from layerknn.status import build, groups
from layerknn.status.result import Status


def status(state: State, inputs: Any, since: Any, search: SearchOptions) -> Status:
    folder, judge = state.folder, state.judge
    if inputs is None:
        options.check(search)
        return build.of_journal(folder, judge, state.journal, since)
    if since is not None:
        raise ArgumentError("since selects from the journal, so give either it or inputs.")
    preview, layers = state.previewer and state.previewer.postponing(), groups.layers_of(folder)
    blocks = state.observe_for(inputs, search, labels=None, layers=layers, preview=preview)
    return build.of_batch(folder, judge, blocks, _text_of)


def _text_of(preview: bytes) -> str | None:
    return sample if isinstance(sample := previews.read(preview), str) else None

"""`Monitor.status`."""

from typing import Any

from layerknn.backends import options
from layerknn.backends.options import SearchOptions
from layerknn.errors import ArgumentError
from layerknn.monitor.state import State
from layerknn.report import previews
from layerknn.status import Status, groups, reading


def status(state: State, inputs: Any, since: Any, search: SearchOptions) -> Status:
    folder, judge = state.folder, state.judge
    if inputs is None:
        options.check(search)
        return reading.of_journal(folder, judge, state.journal, since)
    if since is not None:
        raise ArgumentError("since selects from the journal, so give either it or inputs.")
    preview, layers = state.previewer and state.previewer.postponing(), groups.layers_of(folder)
    blocks = state.observe_for(inputs, search, labels=None, layers=layers, preview=preview)
    return reading.of_batch(folder, judge, blocks, _text_of)


def _text_of(preview: bytes) -> str | None:
    return sample if isinstance(sample := previews.read(preview), str) else None

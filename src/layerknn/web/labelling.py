"""The app's part in labelling a pool: it learns between rounds, and hands out the labels."""

import io
import threading
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from layerknn.data.tables import writing
from layerknn.journal import latest
from layerknn.learning.pool.standing import Standing
from layerknn.run import RunState


class Labelling:
    """Follows the pool of a run, if it has one."""

    def __init__(self, start_learning: Callable[[], None]) -> None:
        self._start_learning, self._lock = start_learning, threading.Lock()
        self._seen: Any = None
        self._learnt: Any = None
        self._news: dict[str, Any] | None = None
        self._due = False

    def news(self, state: RunState, learning: bool) -> dict[str, Any] | None:
        """The progress. Unless the app is `learning`, this starts that when a round is over."""
        with self._lock:
            answers, last = latest.position(state.journal)
            # The end of a `learn` may change nothing that the first three show.
            if (mark := (answers, last, state.stamps, learning)) != self._seen:
                standing = Standing.of(state.repository, state.journal)
                self._seen, self._due = mark, bool(standing and standing.due)
                progress = standing.progress if standing else None
                self._news = asdict(progress) | {"text": str(progress)} if progress else None
            # Where a round has brought nothing, only further answers can.
            if self._due and not learning and answers != self._learnt:
                self._learnt, self._seen = answers, None
                self._start_learning()
            return self._news


def labels_file(state: RunState) -> bytes:
    """What `write_labels` puts in a CSV file."""
    text = io.StringIO()
    writing.delimited([state.pool().file(state.journal)], text, ",")
    return text.getvalue().encode("utf-8-sig")

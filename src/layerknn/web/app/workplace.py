"""The run folder and the journal, as the server sees them while other processes change both."""

import hashlib
import json
import threading
from dataclasses import dataclass
from typing import Any

from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import ArgumentError
from layerknn.detector.detector import Detector
from layerknn.journal.journal import Journal
from layerknn.journal.queue import Queue
from layerknn.repository import Repository
from layerknn.store import manifest
from layerknn.web import document
from layerknn.web.gallery import Gallery


@dataclass(frozen=True, eq=False)
class View:
    """One state of the run folder. `words` is a page's vocabulary of classes."""

    folder: Repository
    queue: Queue
    gallery: Gallery
    words: dict[str, Any]

    @property
    def classes(self) -> list[str]:
        return self.words["classes"]

    def detector(self) -> Detector | None:
        """The detector as it is now."""
        return _judge(self.folder)

    def identity(self) -> str:
        """Differs where a record number or a class index would mean something else."""
        both = json.dumps([self.queue.journal.identity(), self.classes])
        return hashlib.sha256(both.encode()).hexdigest()[:20]

    def checked_label(self, label: int) -> int:
        if label != UNKNOWN and not 0 <= label < len(self.classes):
            raise ArgumentError(f"There is no class {label}. Load the page again.")
        return label


class Workplace:
    """Opens the run folder again whenever its rows have changed, as `learn` changes them."""

    def __init__(self, run: Any, journal: Any = None) -> None:
        self._journal, self._lock = journal, threading.Lock()
        self._view = self._open(run)

    def view(self) -> View:
        with self._lock:
            folder = self._view.folder
            if manifest.read(folder.path).revision != folder._origin.revision:
                self._view = self._open(folder.path)
            return self._view

    def summary(self) -> str:
        """A sentence on what there is to do."""
        queue = self._view.queue
        counts = queue.counts()
        if counts.open or counts.answered:
            return f"Open items in {queue.journal.path}: {counts.open:,}."
        return (
            f"Nothing is queued in {queue.journal.path} yet. Items appear when inputs are assessed "
            "with --record."
        )

    def _open(self, run: Any) -> View:
        folder = Repository.open(run)
        detector = None if folder.class_names else _judge(folder)
        words = document.vocabulary(folder, document.class_count(folder, detector))
        queue = Queue(Journal.of(folder, self._journal))
        return View(folder, queue, Gallery(folder, (), folder._feature_names), words)


def _judge(folder: Repository) -> Detector | None:
    return Detector.load(folder._detector_file) if folder._detector_file else None

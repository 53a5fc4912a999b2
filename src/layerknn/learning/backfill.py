"""Reviewed inputs that this run's model has not seen: an earlier model's, or a report's."""

from collections.abc import Mapping

from layerknn.core.observation import Observation
from layerknn.data.originals import Original
from layerknn.journal.journal import Journal
from layerknn.journal.queue import Queue, Unseen


def unseen(journal: Journal) -> list[Unseen]:
    return Queue(journal).unseen()


def renew(
    journal: Journal, rows: Mapping[int, int], seen: Observation, samples: Mapping[int, Original]
) -> None:
    Queue(journal).renew(rows, seen, samples)

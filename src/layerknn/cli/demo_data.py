"""The demo's story: a week of scikit-learn's digits, in which two new classes appear.

The run has no model. A folder never makes layerknn import code, so a network would have to be
named again in every command, and those that the status and the pages print would not work.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

from layerknn.detector.assessment import Assessment
from layerknn.monitor.monitor import Monitor
from layerknn.status.steering import AUTO

NAMES = np.array(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])
LEARNT, LEFT = "four", "six"
"""The digit that is learnt in the story, and the one that is left to the user's answers."""
MAX_RISK = 0.05

Mix = tuple[int, int, int]
"""How many digits are of the first classes, how many are `LEARNT`, and how many `LEFT`."""
FIRST: Mix = (600, 0, 0)
DAYS: list[Mix] = [(100, 0, 0)] * 2 + [(75, 25, 0)] * 4 + [(55, 15, 30)]
# The two files that are left for the user's own commands have all ten digits about equally often.
NEW: Mix = (80, 10, 10)
LABELLED: Mix = (176, 22, 22)


@dataclass(frozen=True)
class Digits:
    """Images of shape (n, 8, 8), the names of their true classes, and their ids."""

    images: np.ndarray
    truth: np.ndarray
    ids: np.ndarray

    @property
    def unlabelled(self) -> dict[str, np.ndarray]:
        return {"x": self.images, "id": self.ids}

    @property
    def labelled(self) -> dict[str, np.ndarray]:
        return self.unlabelled | {"label": self.truth}

    def save(self, path: Path, labelled: bool) -> None:
        """Writes an archive that the commands read."""
        arrays: dict[str, Any] = self.labelled if labelled else self.unlabelled
        np.savez(path, **arrays)


class Deck:
    """All digits in a fixed order. None is dealt twice, so none is judged after it was learnt."""

    def __init__(self) -> None:
        loaded, self._random = load_digits(), np.random.default_rng(0)
        self._images, self._truth = (loaded.images / 16).astype(np.float32), NAMES[loaded.target]
        order = self._random.permutation(len(self._truth))
        kinds = np.select([self._truth[order] == x for x in (LEARNT, LEFT)], [1, 2])
        self._piles = [iter(order[kinds == kind]) for kind in range(3)]

    def dealt(self, mix: Mix) -> Digits:
        """The next digits of each kind, shuffled."""
        piles = zip(self._piles, mix, strict=True)
        ids = self._random.permutation([x for pile, count in piles for x in islice(pile, count)])
        return Digits(self._images[ids], self._truth[ids], ids)


@dataclass(frozen=True)
class Day:
    """What became of one day's inputs. Each array has an entry for every input.

    Attributes:
        queued: Those for people to see: all that were held back, and the spot checks.
        added: The classes that the reviewer named that evening.
    """

    truth: np.ndarray
    accepted: np.ndarray
    wrong: np.ndarray
    queued: np.ndarray
    added: list[str]


def built(first: Digits, folder: Path) -> Monitor:
    """A fitted run that knows only the classes of these digits."""
    names = [x for x in NAMES.tolist() if x in first.truth]
    return Monitor.from_labelled(None, first.labelled, folder, max_risk=MAX_RISK, class_names=names)


def week(monitor: Monitor, deck: Deck) -> Iterator[Day]:
    """Records each day. On all but the last, the true labels answer the queue, and `learn` runs."""
    random = np.random.default_rng(0)
    for ago, mix in zip(reversed(range(len(DAYS))), DAYS, strict=True):
        digits = deck.dealt(mix)
        result, records = _recorded(monitor, digits, time.time() - ago * 86_400, random)
        known = np.array(monitor.repository.class_names)
        queued = np.isin(records, monitor.queue().index)
        # Also on the last day, or the file of labelled digits could not be read.
        if added := np.setdiff1d(digits.truth[queued], known).tolist():
            monitor.add_classes(added)
        if ago:
            monitor.review(records[queued], digits.truth[queued]).learn()
        wrong = result.accepted & (known[result.answer] != digits.truth)
        yield Day(digits.truth, result.accepted, wrong, queued, added)


def _recorded(
    monitor: Monitor, digits: Digits, when: float, random: np.random.Generator
) -> tuple[Assessment, np.ndarray]:
    """As `assess(record=True)`, which can neither seed its spot checks nor record in the past."""
    pipeline = monitor._pipeline(monitor._current())
    (block,) = pipeline.observe(digits.unlabelled, pipeline.options_to_record({}))
    result, steered = pipeline.judged(block)
    return result, pipeline.record(block, result, steered, AUTO, now=when, random=random)

"""Gets a second model's replies about some inputs: from a column, the journal, or else a call."""

import hashlib
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from layerknn.core import neighbours
from layerknn.core.errors import ArgumentError, Error, warn
from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import NO_REPLY, UNASKED, UNREACHED
from layerknn.core.progress import progress
from layerknn.core.wording import counted
from layerknn.data.batches import Batch
from layerknn.data.previews import content_digests
from layerknn.journal import replies as kept_replies
from layerknn.journal.journal import Journal
from layerknn.models import second
from layerknn.models.classifier import Classifier
from layerknn.models.second import NotCalled, Question, SecondModel, Setting
from layerknn.repository import Repository

# A crash loses no more paid replies than this.
_KEPT_EVERY = 32
_SPOOLED_BYTES = 2**27


@dataclass(frozen=True, eq=False)
class Inputs:
    """Observed inputs as a second model needs them.

    Attributes:
        batches: In the classifier's layout. They can be read again, and may hold further inputs.
        places: Each observed input's position among those of the batches, in increasing order.
        table: The neighbours of the observed inputs, none of which is the input itself.
        said: The cells of the column of replies, like `batches`, if the data has that column.
    """

    batches: Iterable[Batch]
    places: np.ndarray
    table: NeighborTable
    said: np.ndarray | None = None

    def picked(self, rows: np.ndarray) -> Iterator[Question]:
        """The observed inputs at the increasing `rows`, in parts, each with its rows."""
        places, first = self.places[rows], 0
        for batch in self.batches if len(rows) else ():
            start, stop = np.searchsorted(places, (first, first + len(batch)))
            if start < stop:
                yield batch.take(places[start:stop] - first), rows[start:stop].tolist()
            first += len(batch)

    def contents(self, rows: np.ndarray) -> list[str]:
        """A digest of each of those."""
        return [x.hex() for batch, _ in self.picked(rows) for x in content_digests(batch)]


class Spool:
    """Batches that have streamed by, to be read again. Many go to a file without a name."""

    def __init__(self) -> None:
        self._file: Any = None
        self._count = 0

    def add(self, batch: Batch) -> None:
        self._file = self._file or SpooledTemporaryFile(_SPOOLED_BYTES)  # noqa: SIM115
        pickle.dump(batch.copied(), self._file)
        self._count += 1

    def __iter__(self) -> Iterator[Batch]:
        if self._file:
            self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))

    def close(self) -> None:
        if self._file:
            self._file.close()


@dataclass(frozen=True, eq=False)
class ReplySource:
    """A second model in one run."""

    model: SecondModel
    classifier: Classifier
    repository: Repository
    journal: Journal

    def replies(self, inputs: Inputs, wanted: np.ndarray, needed: bool = False) -> np.ndarray:
        """The reply about each input that the mask `wanted` marks, and else `UNASKED`.

        Failures are replies too, and end in a warning. A column that is `needed` has to be there.
        """
        found, rows = np.where(wanted, UNREACHED, UNASKED), np.flatnonzero(wanted)
        if not len(rows):
            return found
        if (column := self.model._column) is None:
            found[rows] = self._asked(inputs, rows)
        elif inputs.said is not None:
            cells = inputs.said[inputs.places[rows]].tolist()
            found[rows] = second.classes_in(cells, len(rows), self.repository._classes)
        elif needed:
            raise ArgumentError(
                f'The second model\'s replies are expected in the column "{column}", which this '
                "data lacks. Add it, or name another with ",
                second.ASK,
                ".",
            )
        else:
            warn(
                f'These inputs lack the column "{column}" with the second model\'s replies, so '
                "more of them need review."
            )
        return found

    def _asked(self, inputs: Inputs, rows: np.ndarray) -> list[int]:
        contents = inputs.contents(rows)
        try:
            known = kept_replies.kept(self.journal, self._key, contents)
        except Error as error:
            known = {}
            warn("The second model's kept replies cannot be read, so it is asked again. ", error)
        first = dict(zip(reversed(contents), rows[::-1].tolist(), strict=True))
        if new := sorted((row, x) for x, row in first.items() if x not in known):
            questions = inputs.picked(np.array([row for row, _ in new]))
            known |= self._called(questions, [x for _, x in new], inputs.table)
        return [known[content] for content in contents]

    def _called(
        self, questions: Iterable[Question], contents: Sequence[str], table: NeighborTable
    ) -> dict[str, int]:
        """Keeps the replies as they come. A failed call is not kept, so a rerun tries it again."""
        classifier, repository = self.classifier, self.repository
        setting = Setting(
            repository._classes if repository.class_names else classifier.classes,
            classifier.layout,
            classifier.previewer,
            self.journal.features,
            partial(self._examples, table),
        )
        found: dict[str, int] = {}
        fresh: dict[str, int] = {}
        causes: dict[int, Exception] = {}
        counts: Counter[int] = Counter()
        replies: Any = self.model._replies(questions, setting)
        try:
            with closing(replies), progress("Asking", len(contents), "calls") as bar:
                for content, reply in zip(contents, replies, strict=True):
                    if isinstance(reply, Exception):
                        found[content] = UNREACHED if isinstance(reply, NotCalled) else NO_REPLY
                        causes.setdefault(found[content], reply)
                        counts[found[content]] += 1
                    else:
                        found[content] = fresh[content] = reply
                    if len(fresh) == _KEPT_EVERY:
                        self._keep(fresh)
                    bar.update()
        finally:
            self._keep(fresh)
        for kind, cause in causes.items():
            what = "failed on" if kind == NO_REPLY else "was not asked about"
            named = "" if isinstance(cause, Error | NotCalled) else f"{type(cause).__name__}: "
            warn(
                f"The second model {what} {counted(counts[kind], 'input')}, so the local model "
                f"judges alone there. {named}{cause!s:.300}"
            )
        return found

    def _keep(self, fresh: dict[str, int]) -> None:
        try:
            if fresh:
                kept_replies.keep(self.journal, self._key, fresh)
        except Error as error:
            warn("The second model's replies cannot be kept, so a rerun will pay again. ", error)
        fresh.clear()

    def _examples(self, table: NeighborTable, row: int) -> list[tuple[bytes, int]]:
        """From the layer that tells best what an input is about."""
        if not self.repository._keeps_previews:
            return []
        layer = table.layers.index((self.journal.encoded or table.layers[-2:][:1])[-1])
        shown = self.repository._previews(neighbours.ids_at(table, np.s_[row, layer]))
        return list(zip(shown, table.labels[row, layer].tolist(), strict=True))

    @property
    def _key(self) -> str:
        return hashlib.sha256(self.model._identity.encode(errors="replace")).hexdigest()[:16]

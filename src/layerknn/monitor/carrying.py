"""Shows this run's model the reviewed inputs of an earlier model, or of an offline report."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from layerknn.core.errors import Either, warn
from layerknn.core.observation import Observation
from layerknn.core.wording import counted
from layerknn.data.previewer import Previewer
from layerknn.journal.import_answers import gist
from layerknn.journal.journal import Journal
from layerknn.journal.payloads import Sample
from layerknn.learning import backfill
from layerknn.learning.backfill import Unseen
from layerknn.monitor.observing import Wanted
from layerknn.monitor.sampling import Holder
from layerknn.monitor.state import State
from layerknn.search.options import SearchOptions

_NEIGHBOURS = 20


def show(state: State, inputs: Any, search: SearchOptions) -> int:
    """Finds the reviewed inputs among `inputs`, and returns how many of them there were."""
    journal, rows = state.journal, state.folder.rows
    waiting = _Waiting(backfill.unseen(journal))

    holder = Holder(state.previewer or Previewer(state.classifier.model.native))
    wanted = Wanted(
        state.judge.k if state.detector else min(_NEIGHBOURS, len(rows)),
        state.options(search),
        partial(Observation.of, kind="logits"),
        preview=holder,
        layers=list(rows.widths),
    )
    first = found = 0
    numbered = True
    for seen, sample in map(holder.parted, state.observe(inputs, wanted)):
        ids = seen.ids.tolist()
        numbered &= ids == list(range(first, first + len(ids)))
        first += len(ids)
        samples = dict(enumerate(map(sample, range(len(ids)))))
        places = {
            number: row
            for row, name in enumerate(ids)
            for number in waiting.take(samples[row], name, numbered)
        }
        if places:
            backfill.renew(journal, places, seen, samples if state.previewer else {})
            found += len(places)
    return found


def warn_of_unseen(journal: Journal) -> None:
    if unseen := backfill.unseen(journal):
        warn(
            f"{counted(len(unseen), 'reviewed input')} cannot be learnt from yet. This model has "
            "not seen the inputs that an earlier model recorded or that were answered in a report. "
            "Give them, with the same content or ids as then, to ",
            Either("learn(inputs)", "learn with --data"),
            ".",
        )


class _Waiting:
    """Recognises an input by its content, or else by an id that only one item has."""

    def __init__(self, items: Sequence[Unseen]) -> None:
        self._left = {item.number for item in items}
        self._by_digest: dict[bytes | None, list[int]] = defaultdict(list)
        self._by_id = {str(item.id): item for item in items if item.only}
        for item in items:
            self._by_digest[item.digest].append(item.number)

    def take(self, sample: Sample, name: object, numbered: bool) -> list[int]:
        """`numbered` says that `name` is only the input's position, which proves nothing."""
        numbers = self._by_digest.get(sample.digest, []) if sample.digest else []
        if not numbers and (item := self._by_id.get(str(name))):
            if item.text and sample.source and not sample.is_file:
                numbers = [item.number] * (gist(item.text) == gist(sample.source))
            elif not numbered:
                numbers = [item.number]
        numbers = [number for number in numbers if number in self._left]
        self._left.difference_update(numbers)
        return numbers

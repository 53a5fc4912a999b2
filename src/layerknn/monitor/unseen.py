"""Shows this run's model the reviewed inputs of an earlier model, or of an offline report."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from layerknn.data.originals import Original
from layerknn.data.previewer import Previewer
from layerknn.journal.import_answers import gist
from layerknn.learning import backfill
from layerknn.learning.backfill import Unseen
from layerknn.monitor.pipeline import ObserveOptions, Pipeline
from layerknn.search.options import SearchOptions

_NEIGHBOURS = 20


def show(pipeline: Pipeline, inputs: Any, search: SearchOptions) -> None:
    """Finds the reviewed inputs among `inputs`, and keeps this model's view of them."""
    state = pipeline.state
    waiting, repository = _Waiting(backfill.unseen(state.journal)), state.repository
    previewer = pipeline.previewer or Previewer(pipeline.classifier.model.native)
    k = state.detector.k if state.detector else min(_NEIGHBOURS, len(repository))
    options = ObserveOptions(
        k, state.options(search), "logits", layers=repository.layers, inputs=True
    )
    first, numbered = 0, True
    for block in pipeline.observe(inputs, options):
        ids = block.observation.ids.tolist()
        numbered &= ids == list(range(first, first + len(ids)))
        first += len(ids)
        originals = dict(enumerate(block.originals(previewer, range(len(ids)))))
        places = {
            number: row
            for row, name in enumerate(ids)
            for number in waiting.take(originals[row], name, numbered)
        }
        if places:
            kept = originals if pipeline.previewer else {}
            backfill.renew(state.journal, places, block.observation, kept)


class _Waiting:
    """Recognises an input by its content, or else by an id that only one item has."""

    def __init__(self, items: Sequence[Unseen]) -> None:
        self._left = {item.number for item in items}
        self._by_digest: dict[bytes | None, list[int]] = defaultdict(list)
        self._by_id = {str(item.id): item for item in items if item.only}
        for item in items:
            self._by_digest[item.digest].append(item.number)

    def take(self, sample: Original, name: object, numbered: bool) -> list[int]:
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

"""Judges and records the inputs of several requests together, each as if it had come alone."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cache
from itertools import count, groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from layerknn.core import samples
from layerknn.core.errors import Error, warn
from layerknn.core.tasks import task_of
from layerknn.data.batches import Batch
from layerknn.data.files import DECODED_BYTES
from layerknn.data.side_data import MAX_SEGMENTS, SideSource
from layerknn.detector.assessment import Assessment
from layerknn.journal import latest, recorder
from layerknn.monitor.monitor import Monitor
from layerknn.monitor.pipeline import Observed, Pipeline
from layerknn.run import RunState
from layerknn.search import engine
from layerknn.search.options import SearchOptions
from layerknn.server import bodies
from layerknn.server.background import Pulse
from layerknn.server.inputs import Field, Input, InputForm
from layerknn.status.steering import AUTO

Result = dict[str, Any]


class Assessor:
    """Threads may share it. An `Error` from it is the server's fault, and no input's."""

    def __init__(self, monitor: Monitor, search: SearchOptions, pulse: Pulse) -> None:
        self._monitor, self._search, self._pulse = monitor, search, pulse
        pipeline = monitor._fitted_pipeline(monitor._latest())
        source = pipeline.reply_source
        replies = source.model._column if source else None
        self._form = InputForm.of(pipeline.classifier).having(
            {replies: Field("reply")} if replies else {}
        )
        self._segments = {""}

    def warm_up(self) -> None:
        """Does what the first request would wait for. The model has been tried as it was loaded."""
        state = self._monitor._latest()
        repository, detector = state.repository, state.fitted
        # Few rows would be searched without the kernels, until loading them has become worth it.
        engine._kernels_of(repository.metric).wanted(0, engine._LOADING_SECONDS)
        for size in (1, self._monitor._batch_size):
            rows = np.arange(min(size, len(repository)))
            vectors = {layer: repository._vectors(layer, rows) for layer in repository.layers}
            repository._search(vectors, detector.k, state.options(self._search), evidence=True)
        _ = detector._digest, state.steering.course

    def read(self, given: Any, position: int) -> Input | Result:
        """One of a request's inputs, or else its result if it is malformed."""
        column = self._monitor._state.fitted._policy.asked.segment_column
        try:
            return self._form.read(given, position, column)
        except (Error, ValueError, TypeError, OverflowError) as error:
            name = given.get("id") if isinstance(given, dict) else None
            return _refusal(name if isinstance(name, str | int) else None, error)

    def __call__(self, inputs: Sequence[Input]) -> list[Result]:
        pipeline = self._monitor._fitted_pipeline(self._monitor._current())
        found: dict[Input, Result] = {}
        call, bits = recorder.Call(), pipeline.classifier.settings.bit_depth
        # Otherwise a text that is also the name of an image here would be taken for that image.
        reading = nullcontext() if self._form.takes_files else samples.without_paths()
        with ExitStack() as files, reading:
            folder = cache(
                lambda: Path(files.enter_context(TemporaryDirectory(prefix="layerknn-")))
            )
            names = (folder() / str(number) for number in count())
            chunk: dict[Input, Input] = {}
            held = 0
            for one in self._with_room(pipeline, inputs, found):
                try:
                    decoded = self._form.decoded(one, lambda: next(names), bits)
                except Exception as error:  # A decoder may raise anything on a broken file.
                    found[one] = _refusal(one.own_id, error)
                    continue
                chunk[decoded] = one
                held += samples.size(decoded.values) if decoded is not one else 0
                if len(chunk) >= pipeline.batch_size or held >= DECODED_BYTES:
                    found |= {chunk[x]: y for x, y in self._results(pipeline, [*chunk], call)}
                    chunk, held = {}, 0
            if chunk:
                found |= {chunk[x]: y for x, y in self._results(pipeline, [*chunk], call)}
        return [found[one] for one in inputs]

    def _with_room(
        self, pipeline: Pipeline, inputs: Sequence[Input], refused: dict[Input, Result]
    ) -> Iterator[Input]:
        """One segment too many would fail the transaction of all inputs."""
        known = self._segments
        if not known.issuperset(x.segment for x in inputs):
            with self._pulse.watching():
                self._segments = known = set(latest.segment_names(pipeline.state.journal).values())
        new: set[str] = set()
        for one in inputs:
            if one.segment not in known and len(known) + len(new) <= MAX_SEGMENTS:
                new.add(one.segment)
            if one.segment in known or one.segment in new:
                yield one
            else:
                full = f"The journal has its {MAX_SEGMENTS:,} segments. Use one of those, or none."
                refused[one] = _refusal(one.own_id, Error(full))

    def _results(
        self, pipeline: Pipeline, inputs: list[Input], call: recorder.Call
    ) -> Iterator[tuple[Input, Result]]:
        try:
            blocks = self._observed(pipeline, inputs)
        except Exception as error:  # The user's model may raise anything.
            pipeline.classifier.check(pipeline.state.repository.path, 0)
            yield from self._halved(pipeline, inputs, call, error)
            return
        for block in blocks:
            own, inputs = inputs[: len(block.side_data.times)], inputs[len(block.side_data.times) :]
            try:
                result = self._recorded(pipeline, block, own, call)
            except Error:  # That is how the journal fails.
                raise
            except Exception as error:
                warn(f"Some inputs could not be judged or recorded: {type(error).__name__}.")
                yield from self._halved(pipeline, own, call, error)
            else:
                yield from zip(own, self._read_back(pipeline.state, result, own), strict=True)

    def _halved(
        self, pipeline: Pipeline, inputs: list[Input], call: recorder.Call, error: Exception
    ) -> Iterator[tuple[Input, Result]]:
        """Tries each half of some inputs that have failed together, down to the one at fault."""
        if half := len(inputs) // 2:
            yield from self._results(pipeline, inputs[:half], call)
            yield from self._results(pipeline, inputs[half:], call)
        else:
            yield inputs[0], _refusal(inputs[0].own_id, error)

    def _observed(self, pipeline: Pipeline, inputs: list[Input]) -> list[Observed]:
        batches: list[Batch] = []
        for _, alike in groupby(inputs, lambda one: one.shape):
            batch = self._form.batch(group := list(alike))
            # Only a batch with ids gets digests. Its real ids may be of any type, and repeat.
            named = any(one.named for one in group)
            batches.append(replace(batch, ids=np.arange(len(group))) if named else batch)
        segments = [x.segment for x in inputs] if any(x.segment for x in inputs) else None
        times = [x.time for x in inputs] if any(x.time == x.time for x in inputs) else None
        options = pipeline.options_to_record(self._search)
        options = replace(options, side_source=SideSource(segments, times))
        return list(pipeline.observe(batches, options))

    def _recorded(
        self, pipeline: Pipeline, block: Observed, inputs: list[Input], call: recorder.Call
    ) -> Assessment:
        pairs = zip(inputs, block.contents, strict=True)
        block = replace(block, contents=[(x.digest or y) if x.named else None for x, y in pairs])
        result, steered = pipeline.judged(block)
        result = replace(result, ids=np.array([x.id for x in inputs], object))
        with self._pulse.watching():
            return replace(result, records=pipeline.record(block, result, steered, AUTO, call=call))

    def _read_back(
        self, state: RunState, result: Assessment, inputs: list[Input]
    ) -> Iterator[Result]:
        """The results come from the journal, so that of a retry is the first record's."""
        assert result.records is not None
        numbers, task = result.records.tolist(), task_of(state.classes)
        with self._pulse.watching():
            records = recorder.by_number(state.journal, numbers)
        for row, (one, number) in enumerate(zip(inputs, numbers, strict=True)):
            if record := records.get(number):
                parts = bodies.doubtful_parts(record, result, row, task)
                yield bodies.verdict(record, task) | {"id": one.own_id} | parts
            else:
                yield _refusal(one.own_id, Error("The input has been erased meanwhile."))


def _refusal(name: int | str | None, error: Exception) -> Result:
    """The result of an input that is not recorded."""
    named = "" if isinstance(error, Error) else f"{type(error).__name__}: "
    return {"id": name, "accepted": False, "error": f"{named}{error!s:.1000}"}

"""The monitor in the loop: it records, takes answers, learns, and follows what others learnt."""

from collections.abc import Callable, Iterator
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import ArgumentError, Error, Option, some, warn
from layerknn.data.tables.formats import loose
from layerknn.detector.assessment import Assessment
from layerknn.detector.judge import Judge
from layerknn.journal import reviewing, sheets
from layerknn.journal.journal import Journal, model_key
from layerknn.journal.recorder import Recorder
from layerknn.journal.recording import SPOT_CHECK
from layerknn.learning import cursor
from layerknn.learning import erase as erasing
from layerknn.learning import learn as learning
from layerknn.monitor.sampling import Holder
from layerknn.monitor.state import State
from layerknn.run import RunFolder
from layerknn.search.options import SearchOptions
from layerknn.status.build import changed_at
from layerknn.store import manifest

if TYPE_CHECKING:
    import pandas as pd

_ATTEMPTS = 5


def recorder(state: State, record: Any, spot_check: Any) -> Recorder | None:
    """Checks the arguments of `assess`."""
    if record not in (True, False):
        raise ArgumentError(f"record must be True or False, not {record!r:.60}.")
    if isinstance(spot_check, bool) or not (
        isinstance(spot_check, Real) and 0 <= float(spot_check) <= 1
    ):
        raise ArgumentError(
            f"spot_check must be a share from 0 to 1, such as 0.02 for 2%, not {spot_check!r:.60}."
        )
    if not record and spot_check != SPOT_CHECK:
        raise ArgumentError(Option("spot_check", float(spot_check)), " needs record=True.")
    return Recorder(state.journal, state.judge, float(spot_check)) if record else None


def assessed(
    state: State, inputs: Any, search: SearchOptions, shown: bool, recorder: Recorder | None
) -> Iterator[Assessment]:
    """Block by block. With `shown`, the results keep the inputs' previews."""
    judge, previewer = state.judge, state.previewer
    preview = previewer.postponing() if previewer and shown else None
    if recorder is None:
        blocks = state.observe_for(inputs, search, preview=preview)
        return (judge.assess(seen, state.folder) for seen in blocks)
    recorder.endless = isinstance(inputs, Iterator)
    holder = previewer and Holder(previewer, preview)
    held = state.observe_for(inputs, search, preview=holder, layers=list(state.folder.rows.widths))

    def recorded() -> Iterator[Assessment]:
        try:
            for block in held:
                seen, sample = holder.parted(block) if holder else (block, None)
                result = judge.assess(seen, state.folder)
                recorder.add(seen, result, sample)
                yield result
        finally:
            recorder.finish()

    return recorded()


def followed(state: State, recording: bool) -> State:
    """The state that another process has learnt meanwhile, or else `state`.

    A monitor that records also follows another's `fit` and `calibrate`. It costs one `stat`.
    """
    folder = state.folder
    # Opening a folder just as it learns can give the old rows with the new detector.
    torn = state.detector and state.judge.origin.revision != folder.rows.origin.revision
    try:
        if not ((changed := folder.detector_changed) or torn):
            return state
        learnt = cursor.stamp(manifest.read(folder.path).metadata) != cursor.stamp(folder.metadata)
        return reopened(state) if learnt or (recording and changed) else state
    except (Error, OSError) as error:
        warn("The run has changed, but the earlier detector stays. ", error)
        return state


def reopened(state: State) -> State:
    """With the folder's rows and detector of one moment."""
    for attempt in range(_ATTEMPTS):
        folder = RunFolder.open(state.folder.path)
        if model_key(folder) != model_key(state.folder):
            raise Error(f"{folder.path} now holds the run of another model. Open it again.")
        moved = state.moved_to(folder)
        try:
            folder.check_current(amending=True)
            break
        except Error:
            if attempt == _ATTEMPTS - 1:
                raise
    if state.detector and not moved.detector:
        raise Error(moved.unfitted)
    return moved


def items(state: State, read: Callable[[Journal], "pd.DataFrame"]) -> "pd.DataFrame":
    journal = state.journal
    return reviewing.for_people(read(journal), journal.class_names, state.classifier.classes.values)


def review(state: State, records: Any, labels: Any, reviewer: Any) -> None:
    """A missing label leaves its item open."""
    if hasattr(records, "columns"):
        raise ArgumentError("Give the record numbers, as queue.index, and not the whole table.")
    numbers = np.atleast_1d(checks.as_array(records, "the records"))
    if numbers.ndim != 1 or (len(numbers) and numbers.dtype.kind not in "iu"):
        raise ArgumentError(
            f"Records must be numbers from the queue's index, not {some(numbers[:3].tolist())}."
        )
    # A column of a queue that was sorted differently still says which record each label is for.
    if hasattr(labels, "loc") and sorted(map(str, labels.index)) == sorted(map(str, numbers)):
        labels = labels.loc[numbers] if labels.index.is_unique else labels
    given = labels if isinstance(labels, list | tuple) else checks.as_array(labels, "the labels")
    given = list(given if isinstance(given, list | tuple) else np.atleast_1d(given).tolist())
    if len(given) != len(numbers):
        raise ArgumentError(
            f"There are {len(numbers)} records but {len(given)} labels. Give one each."
        )
    answered = [place for place, label in enumerate(given) if not _is_blank(label)]
    if not answered:
        return
    # The app and the status say "none of these", and a sheet says "unknown".
    names = state.journal.class_names
    words = {"unknown", "none of these"} - set(map(loose, names or ()))
    words.add(sheets.unknown_word(names))
    known = [x for x in answered if not (isinstance(given[x], str) and loose(given[x]) in words)]
    indices = np.full(len(given), UNKNOWN)
    if known:
        indices[known] = state.classifier.classes.indices([given[x] for x in known], len(known))
    answers: dict[int, int] = {}
    for number, label in zip(numbers[answered].tolist(), indices[answered].tolist(), strict=True):
        if answers.setdefault(number, label) != label:
            raise ArgumentError(f"Record {number} has two different labels. No answer was stored.")
    reviewing.review(state.journal, answers, str(reviewer))


def learn(path: Path, journal: Journal, search: SearchOptions) -> learning.Lesson:
    """Asks `status` whether the inputs have changed, and learns accordingly."""
    folder = RunFolder.open(path)
    file = folder.detector_file
    changed = changed_at(folder, Judge.load(file), journal) if file else None
    return learning.learn(folder, journal, changed, search)


def erase(state: State, ids: Any, records: Any) -> None:
    if (ids is None) == (records is None):
        raise ArgumentError("Give the inputs' ids, or else records= with their record numbers.")
    given = np.atleast_1d(checks.as_array(records if ids is None else ids, "the ids")).tolist()
    if given:
        numbers = erasing.numbers_of(state.journal, given, "number" if ids is None else "id")
        erasing.erase(RunFolder.open(state.folder.path), state.journal, numbers)


def _is_blank(label: Any) -> bool:
    return samples.is_gap(label) or (isinstance(label, str) and not label.strip())

"""The problems of single inputs, which a call sets aside so that the others can be judged."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import groupby
from pathlib import PurePath
from typing import Any

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.errors import Error
from layerknn.core.outputs import Activations
from layerknn.core.samples import SampleError, UnfitValueError
from layerknn.data.batches import RAW_KEYS, Batch, is_bare
from layerknn.models import probe
from layerknn.models.classifier import Classifier, refuse_unanswered
from layerknn.models.networks.frameworks import ModelError

# If more inputs of a batch than this, and than one in so many, fail for no known cause, the fault
# is taken to be the model's. That bounds the calls, which may be paid for.
MOST_FAILING = 8
_BROKEN = re.compile("[\0\ud800-\udfff]")
Attempted = tuple[Batch, Activations | str]
"""Some inputs with their activations, or else with the problem that they have."""


@dataclass(eq=False)
class Attempts:
    """Unless it is `tolerant`, it sets aside only the inputs to which the model gave no answer."""

    classifier: Classifier
    tolerant: bool
    _worked: Batch | None = None
    _seen: int = 0

    def __call__(self, batch: Batch) -> Iterator[Attempted]:
        """The batch in the layout and in its order, in one part or several."""
        if batch.problem:
            yield batch, batch.problem
            return
        conform = self.classifier.layout.conform
        numbers, odd = self._in_numbers(batch) if self.tolerant else (batch, {})
        whole = conform(numbers)
        odd |= self._odd_samples(whole) if self.tolerant else {}
        for rows, problem in _runs(odd, len(batch)):
            # A person is to see the cells as they came.
            some = conform(batch) if problem and numbers is not batch else whole
            some = some.take(rows) if odd else some
            for part, found in [(some, problem)] if problem else self._isolated(some):
                yield from [(part, found)] if isinstance(found, str) else self._sifted(part, found)

    def _isolated(self, batch: Batch) -> list[Attempted]:
        """Halves a batch that fails, down to the inputs that fail alone."""
        parts: list[Attempted] = []
        waiting, unexplained, worked = [batch], list[Exception](), False
        while waiting:
            some = waiting.pop()
            try:
                parts += self.classifier.captured(some)
                self._worked, worked = some, True
            except Exception as error:
                if not self.tolerant or _is_about_the_call(error):
                    raise
                if half := len(some) // 2:
                    waiting += some.take(slice(half, None)), some.take(slice(half))
                elif isinstance(error, SampleError):
                    parts.append((some, f"{samples.UNREADABLE}: {error}"))
                else:
                    unexplained.append(error)
                    if len(unexplained) > max(MOST_FAILING, len(batch) // MOST_FAILING):
                        raise
                    cause = error.__cause__ or error
                    parts.append((some, f"The model failed: {type(cause).__name__}: {cause}"))
                    worked = False
        # Only a later success shows that the model has not broken down on the way.
        if unexplained and not worked and not self._takes_another(batch, unexplained[0]):
            raise unexplained[0]
        return parts

    def _takes_another(self, batch: Batch, error: Exception) -> bool:
        """Whether an earlier or a made-up input of the same form goes through."""
        classifier = self.classifier
        description = classifier.probe.to_json()["description"]
        try:
            if self._worked is not None:
                classifier.captured(other := self._worked.take(slice(1)))
            elif description and isinstance(error, ModelError):
                with probe.made_up(description, 1) as (inputs, originals):
                    other = Batch(inputs, originals=originals).take(slice(1))
                    (classifier.layers if classifier.layout.answers else classifier)(other)
            else:
                return False
        except Exception:  # The caller raises the first error instead.
            return False
        return _form(other) == _form(batch)

    def _sifted(self, batch: Batch, found: Activations) -> Iterator[Attempted]:
        if found.words and not self.tolerant:
            refuse_unanswered(batch, found, self._seen)
        self._seen += len(batch)
        problems = (_not_finite(found) if self.tolerant else {}) | found._unanswered
        if not problems:
            yield batch, found
            return
        for rows, problem in _runs(problems, len(batch)):
            yield batch.take(rows), problem or found._take(rows)

    def _in_numbers(self, batch: Batch) -> tuple[Batch, dict[int, str]]:
        """One word among a data frame's numbers makes objects of them all. This undoes that."""
        types, frame = self.classifier.settings.column_types, batch.inputs
        if not types or not samples.is_frame(frame) or not frame.columns.is_unique:
            return batch, {}
        odd = {}
        for name in frame.columns[[x.kind == "O" for x in frame.dtypes]]:
            if types.get(name, "").lower().startswith(("int", "float")):
                numbers = import_module("pandas").to_numeric(frame[name], errors="coerce")
                for row in np.flatnonzero(numbers.isna() & frame[name].notna()).tolist():
                    cell = f'"{frame[name].iloc[row]!s:.60}" in column "{name}"'
                    odd[row] = f"{samples.UNREADABLE}: {cell} is not a number."
                frame = frame.assign(**{name: numbers})
        return (replace(batch, inputs=frame) if odd else batch), odd

    def _odd_samples(self, batch: Batch) -> dict[int, str]:
        """In a table, a gap is a value like any other, so only bare samples are looked at."""
        layout = self.classifier.layout
        columns: dict[str, Any] = {}
        if layout.form in ("plain", "any") and not samples.is_frame(batch.inputs):
            columns = {key: x for key, x in batch.originals.items() if key in RAW_KEYS}
        if layout.form == "plain" and not layout.pairs:
            # A gap, or the name of a file that does not exist, does not show its kind.
            columns = {x: batch.inputs for x in layout.columns or () if x in RAW_KEYS} or columns
        return {
            row: problem
            for kind, column in (columns.items() if columns and is_bare(batch) else ())
            for row, sample in enumerate(column)
            if (problem := _oddity(sample, kind))
        }


def _oddity(sample: Any, kind: str) -> str:
    if samples.is_gap(sample):
        return samples.MISSING
    if kind in samples.SUFFIXES:
        is_path = isinstance(sample, str | PurePath) and "://" not in str(sample)
        is_lost = is_path and not os.path.isfile(sample)  # noqa: PTH113 (it never raises)
        return f"{samples.UNREADABLE}: there is no file {sample}." if is_lost else ""
    text = sample.decode(errors="surrogateescape") if isinstance(sample, bytes) else sample
    if not isinstance(text, str) or (text.isascii() and "\0" not in text):
        return ""
    found = _BROKEN.search(text)
    return f"{samples.UNREADABLE}: it has the broken character {found[0]!r}." if found else ""


def _not_finite(found: Activations) -> dict[int, str]:
    problems: dict[int, str] = {}
    # A masked class has an output of −inf, so only the largest counts.
    arrays = {"the model's outputs": found.outputs.max(axis=-1)} if found.outputs.size else {}
    arrays |= {} if found.views is None else {"a view's outputs": found.views.max(axis=-1)}
    for name, array in ({f'layer "{x}"': y for x, y in found.items()} | arrays).items():
        if (
            not -checks.MAX_MAGNITUDE
            <= array.min(initial=0)
            <= array.max(initial=0)
            <= checks.MAX_MAGNITUDE
        ):
            usable = (np.abs(array) <= checks.MAX_MAGNITUDE).reshape(len(array), -1).all(axis=1)
            problem = f"The input gives NaN or infinite values: they are in {name}."
            rows = found.words.inputs[~usable] if found.words else np.flatnonzero(~usable)
            problems |= dict.fromkeys(rows.tolist(), problem)
    return problems


def _runs(problems: dict[int, str], count: int) -> Iterator[tuple[slice, str]]:
    """The stretches of `count` rows that have the same problem, or none."""
    for problem, group in groupby(range(count), problems.get):
        rows = list(group)
        yield slice(rows[0], rows[-1] + 1), problem or ""


def _form(batch: Batch) -> Any:
    shapes = samples.each(
        lambda x: tuple(x.shape[1:]) if hasattr(x, "shape") else None, batch.inputs
    )
    return shapes, {*batch.originals} & {*RAW_KEYS}


def _is_about_the_call(error: Exception) -> bool:
    """Our own refusals are, unless their type says otherwise. So is a warning that is raised."""
    if isinstance(error, ModelError | SampleError | UnfitValueError):
        return _is_out_of_memory(error)
    return isinstance(error, Error | Warning) or _is_out_of_memory(error)


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Frameworks tell it by the type of an error, or only by its text."""
    said = f"{type(error).__name__} {error}".lower().replace(" ", "")
    signs = "memoryerror", "outofmemory", "resourceexhausted", "allocatememory"
    return error is not None and (
        any(x in said for x in signs) or _is_out_of_memory(error.__cause__)
    )

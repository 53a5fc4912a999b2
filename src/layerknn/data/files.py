"""Data files as the batches of raw samples that a Python program would give."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from layerknn.core import parts, tasks
from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.errors import ArgumentError, Error, some
from layerknn.core.samples import UNREADABLE, SampleError, is_gap, size
from layerknn.data import labels, media
from layerknn.data.batches import LABEL_KEYS, Batch, at, batch_of
from layerknn.data.records import Intake, Reading, Sample, Samples
from layerknn.data.schema import lacks_gaps
from layerknn.data.settings import FileOptions, Settings, refuse_given
from layerknn.data.sources import read_samples

# A batch ends early once its decoded images or sounds take this much, as two large photos do.
DECODED_BYTES = 2**26
CHECKED_ROWS = 4_096


@dataclass(frozen=True)
class Files(FileOptions):
    """Data on disk, for any method of `Monitor`. It is checked whole, and then streams.

    A run remembers the columns and the bit depth that it was built with, so later files need only
    the options that differ.

    Attributes:
        path: A folder of images or sounds, an .npz archive, or a table in CSV, TSV, Excel, JSON
            Lines or Parquet, or a CoNLL file. A folder of tables is read as one.
        text_column: The column of texts, by default `text`.
        text_pair_column: That of second texts, by default `text_pair`.
        image_column, audio_column: That of the files' paths. Its usual names are `image`,
            `image_path`, `audio`, `audio_path`, `path`, `file`, `filename` and `file_name`. A table
            with both texts and paths needs one of them named, unless the model or the run tells
            which it takes.
        label_column: That of the labels, by default `label` or `labels`.
        id_column: That of the ids, by default `id`.
        feature_columns: The features, in the model's order. By default they are all named columns
            but the labels and ids. A run that was built from arrays takes them by position, with a
            warning, unless they are listed here.
        encoding: That of a text file. By default Unicode.
        sheet: That of a workbook.
        bit_depth: How many bits are used in greyscale image files that have more than 8, such as 12
            for scans in 16-bit files. By default 16. An image that exceeds the range is refused,
            and a warning says if all use only its lowest quarter.
    """

    path: str | os.PathLike[str]

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise ArgumentError(f"Files takes the path of a file or folder, not {self.path!r:.60}.")

    def _read(
        self, settings: Settings, intake: Intake, labelled: bool | None, batch_size: int
    ) -> "FileBatches":
        """Checks all samples. With `labelled` None, labels are read if every sample has one."""
        settings, path = settings.amended(self), Path(self.path).expanduser()
        given = {field.name: getattr(self, field.name) for field in fields(FileOptions)}
        if self.feature_columns is not None:
            given["feature_columns"] = settings.feature_columns
        if intake.columns and not settings.feature_columns:
            settings = replace(settings, feature_columns=list(intake.columns))
        how = self if isinstance(self, InputFiles) else InputFiles(path)
        reading = Reading(settings, intake, how.tolerant, how.aside, **given)
        samples = read_samples(path, reading, labelled)
        if intake.kind not in (None, samples.kind) and samples.kind != "arrays":
            raise Error(f"{path} is {samples.kind} data, but the model takes {intake.kind} data.")
        if samples.kind != "image":
            refuse_given(given, ["bit_depth"], f"on {samples.kind} data")
        taken = {*LABEL_KEYS, "id"} & {*(samples.features or ()), *intake.answers}
        if taken and intake.mixed:
            raise Error(f"{path}: the model's column {some(taken)} needs another name.")
        return FileBatches(samples, settings, intake, batch_size)


@dataclass(frozen=True)
class InputFiles(Files):
    """Files as one call reads them.

    Attributes:
        tolerant: Whether they are inputs to judge, which are not refused for an unreadable row.
        aside: The `loose` names of columns that are no features, unless they are listed as such.
    """

    tolerant: bool = False
    aside: Collection[str] = ()


@dataclass(frozen=True)
class FileBatches:
    """Checked samples as a stream of batches, which can be read again.

    Attributes:
        settings: Those that they were read by.
        meanings: The class for each label as it is typed, if the labels are used.
        checked: In place of that, each label of several parts by its sample's place.
        tolerant: Whether a sample that cannot be read is a batch with a problem, and no refusal.
    """

    samples: Samples
    settings: Settings
    intake: Intake
    batch_size: int
    meanings: Mapping[str, str | int] | None = None
    tolerant: bool = False
    checked: Mapping[str, parts.Parts] | None = None

    @property
    def num_samples(self) -> int:
        return self.samples.count

    def labelled_by(self, classes: Classes) -> Self:
        """These batches with their labels. One that names none of the `classes` is refused."""
        if classes.task != tasks.SINGLE:
            return replace(self, meanings=None, checked=self._checked(tasks.task_of(classes)))
        found = labels.indices(self.samples.labels, classes)
        # To some models a number is one of their own classes and no index, so a name is safer.
        meanings = {x: y if y == UNKNOWN else classes.spelling(y) for x, y in found.items()}
        return replace(self, meanings=meanings)

    def as_typed(self) -> Self:
        """These batches with their labels' cells, for classes that are not known yet."""
        return replace(self, meanings={label: label for label in self.samples.labels})

    def class_names(self, task: str) -> list[str] | None:
        """The names that labels of several parts show. None if they go by numbers."""
        return list(self.samples.tags) or tasks.names_in(list(self.samples.labels), task)

    def _checked(self, task: tasks.Task) -> dict[str, parts.Parts]:
        found: dict[str, parts.Parts] = {}
        samples = iter(self.samples.read() if self.samples.labels else ())
        while rows := [(x.place, x.label, _text(x)) for x in islice(samples, CHECKED_ROWS)]:
            places, given, texts = zip(*rows, strict=True)
            found |= zip(
                places, task.read(given, len(rows), texts, places.__getitem__), strict=True
            )
        return found

    def __iter__(self) -> Iterator[Batch]:
        return map(self.batch, self.chunks(self.samples.read()))

    def chunks(self, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
        """A batch's worth of `samples` at a time, with their images and sounds decoded."""
        depth, held = media.Depth(self.settings.bit_depth), 0
        chunk: list[Sample] = []
        types = self.samples.schema.types.values() if self.intake.mixed else ()
        watched, before = [i for i, kind in enumerate(types) if lacks_gaps(kind)], None
        for sample in (self._decoded(x, depth) for x in samples):
            if sample.problem:
                if not self.tolerant:
                    raise sample.problem
                depth.check()
                yield from filter(None, (chunk, [sample]))
                chunk, held = [], 0
                continue
            # One row's gap must not turn the integers of the other rows into floats.
            gaps = [is_gap(sample.value[i]) for i in watched]
            if chunk and gaps != before:
                yield chunk
                chunk = []
            before = gaps
            chunk.append(sample)
            held += size(chunk[-1].value)
            is_media = self.samples.kind in ("image", "audio")
            if len(chunk) == self.batch_size or (is_media and held >= DECODED_BYTES):
                depth.check()
                yield chunk
                chunk, held = [], 0
        if chunk:
            depth.check()
            yield chunk

    def batch(self, chunk: Sequence[Sample]) -> Batch:
        """One of `chunks` as a dictionary of lists or arrays, or as a data frame of features."""
        if chunk[0].problem:
            return self._unread(chunk[0])
        inputs = self._inputs(chunk)
        if chunk[0].answers:
            answers, *scores = zip(*(sample.answers for sample in chunk), strict=True)
            inputs[self.intake.answers[0]] = [self._answers[cell] for cell in answers]
            for name, column in zip(self.intake.answers[1:], scores, strict=True):
                inputs[name] = np.array(column)
        classes = None
        if self.meanings:
            found = [self.meanings[str(sample.label)] for sample in chunk]
            classes = np.array(found, object if str in map(type, found) else None)
        elif self.checked:
            classes = parts.column(self.checked[sample.place] for sample in chunk)
        ids = None if chunk[0].id is None else [sample.id for sample in chunk]
        return replace(batch_of(inputs), labels=classes, ids=ids, places=[x.place for x in chunk])

    def _decoded(self, sample: Sample, depth: media.Depth) -> Sample:
        if (kind := self.samples.kind) not in ("image", "audio") or sample.problem:
            return sample
        try:
            with at(sample.place):
                path = sample.value
                value = media.picture(path, depth) if kind == "image" else media.sound(path)
        except SampleError as error:
            return sample._replace(problem=error)
        return sample._replace(value=value, file=path)

    def _unread(self, sample: Sample) -> Batch:
        if self.samples.kind == "features":
            batch = Batch(pd.DataFrame([sample.value], columns=list(self.samples.features or ())))
        elif self.samples.kind == "text":
            batch = batch_of(self._inputs([sample]))
        else:
            path = [os.fsencode(sample.value).decode(errors="replace")]
            batch = Batch(path, originals={"path": path})
        ids = None if sample.id is None else [sample.id]
        return replace(batch, ids=ids, problem=f"{UNREADABLE}: {sample.problem}")

    def _inputs(self, chunk: Sequence[Sample]) -> Any:
        kind, values = self.samples.kind, [sample.value for sample in chunk]
        if kind == "features":
            types = self.samples.schema.types.values()
            return self.intake.frame(values, self.samples.features or (), types)
        if kind == "arrays":
            return {key: np.stack([row[key] for row in values]) for key in values[0]}
        if kind != "text":
            paths = [os.fsencode(x.file or "").decode(errors="replace") for x in chunk]
            return {kind: values, "path": paths}
        pairs = {} if chunk[0].pair is None else {"text_pair": [sample.pair for sample in chunk]}
        return {"text": values, **pairs}

    @cached_property
    def _answers(self) -> Mapping[str, Any]:
        """What each cell of the column of answers stands for: a class, or else a score."""
        cells = dict.fromkeys(sample.answers[0] for sample in self.samples.read())
        if self.intake.task not in (None, tasks.SINGLE):  # The task reads its own cells.
            return {cell: cell for cell in cells}
        numbers = {cell: _number(cell) for cell in cells}
        # A cell that is no number must not turn the scores of the others into names.
        fractions = sum(x % 1 > 0 for x in numbers.values())
        if fractions and fractions >= sum(map(math.isnan, numbers.values())):
            return numbers
        return {**labels.as_they_are(filter(None, cells)), "": None}


def _text(sample: Sample) -> str | None:
    return sample.value if isinstance(sample.value, str) else None


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan

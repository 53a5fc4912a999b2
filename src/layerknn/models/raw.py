"""Batches of samples as they are, for a classifier that is no neural network."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from layerknn.core.errors import Error, some
from layerknn.data import labels
from layerknn.data.media import Depth
from layerknn.data.records import Sample, Samples
from layerknn.data.settings import Settings, refuse_given
from layerknn.models import placed
from layerknn.models.preprocessing import OPTIONS, Encoder
from layerknn.models.specs import Other

# A batch holds the labels and the ids under these names.
_RESERVED = {"label", "labels", "id"}


def encoder(other: Other, settings: Settings, samples: Samples) -> Encoder:
    """The function that makes a batch: a dictionary of lists, or a data frame of features."""
    if other.takes not in (None, samples.kind) and samples.kind != "arrays":
        raise Error(f"{samples.path} is {samples.kind} data, but the model takes {other.takes}.")
    if taken := _RESERVED & {*(samples.features or ()), *other.answers}:
        raise Error(f"{samples.path}: the model's column {some(taken)} needs another name.")
    answers = _typed_answers(samples) if other.answers else {}
    return partial(_batch, other, samples, Depth(settings.bit_depth), answers)


def refuse_unused(options: Mapping[str, Any], samples: Samples) -> None:
    """Refuses the options that prepare samples for a network."""
    unused = {"preprocessor", *OPTIONS} - ({"bit_depth"} if samples.kind == "image" else set())
    refuse_given(options, sorted(unused), "with this model, which takes its samples as they are")


def _typed_answers(samples: Samples) -> Mapping[str, Any]:
    """What each cell of the column of answers stands for: a class, or else a score."""
    cells = dict.fromkeys(sample.answers[0] for sample in samples.read() if sample.answers)
    classes = labels.as_they_are(cells)
    if not any(isinstance(answer, str) for answer in classes.values()):
        return classes
    try:
        return {cell: float(cell.replace(",", ".")) for cell in cells}
    except ValueError:
        return classes


def _batch(
    other: Other,
    samples: Samples,
    depth: Depth,
    answers: Mapping[str, Any],
    chunk: Sequence[Sample],
) -> Any:
    values = [sample.value for sample in chunk]
    batch: Any
    if samples.kind == "text":
        batch = {"text": values}
        if chunk[0].pair is not None:
            batch["text_pair"] = [sample.pair for sample in chunk]
    elif samples.kind == "image":
        batch = {"image": [placed.picture(sample, depth) for sample in chunk]}
        depth.check()
    elif samples.kind == "audio":
        batch = {"audio": list(map(placed.sound, chunk))}
    elif samples.kind == "arrays":
        batch = {key: np.stack([row[key] for row in values]) for key in values[0]}
    else:
        import pandas as pd

        kind = "category" if other.categorical else object
        batch = pd.DataFrame(values, columns=list(samples.features or ()), dtype=object)
        batch = batch.astype({x: kind if x in samples.categories else float for x in batch})
        for name in samples.categories if other.categorical else ():
            if batch[name].isna().all():  # XGBoost fails on a column without any category.
                batch[name] = pd.Categorical(batch[name], [""])
    if chunk[0].answers:
        said, *scores = zip(*(sample.answers for sample in chunk), strict=True)
        batch[other.answers[0]] = [answers[cell] for cell in said]
        for name, column in zip(other.answers[1:], scores, strict=True):
            batch[name] = np.array(column)
    return batch

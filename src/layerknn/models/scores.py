"""Reads what a function, an estimator or a column says about a batch as scores for the classes.

A multi-label model's scores have a `ScoreScale`, by which they become logits.
"""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.classes import UNKNOWN, Classes, checked_indices, checked_names
from layerknn.core.errors import ArgumentError, Option, some, warn
from layerknn.core.outputs import LARGEST_LOGIT, cuts_of, logit
from layerknn.core.raw_labels import as_list, is_list
from layerknn.core.wording import loose

# The probability that stands for a bare answer. A certain one would leave no room for evidence.
BARE_CONFIDENCE = 0.9
NO_ANSWER = "The model named no class"
# Likewise for a probability of exactly 0, as forests and rounded columns give.
_LEAST = 1e-4
# What Hugging Face calls a class that has no name.
_UNNAMED = re.compile(r"LABEL_(\d{1,5})")
_TAG = re.compile(r"</?[a-z][\w-]*>", re.IGNORECASE)
_MARKS = "\"'`*_~()[]{}<>|:;!?„“”‚‘’«»‹›「」『』【】¡¿ \t\r\n"
# Headings and bullets. A sign or a point before a digit, and the ends of "A-" and "C#", are kept.
_BULLET = re.compile(r"^(?:#+|[-+•]\s)")
_ACCENTS = re.compile(r"[\u0300-\u036f]")
# By so much is a logit put beyond its threshold where the model decides against its score.
_LEAD = 1e-4


@dataclass(frozen=True)
class Said:
    """What a model said about n samples, in one of three forms.

    Attributes:
        scores: (n, columns), in the order of the classes.
        answers: One class for each sample, (n,).
        keyed: For each sample, the scores of some or all classes by their names.
    """

    scores: np.ndarray | None = None
    answers: np.ndarray | None = None
    keyed: Sequence[Mapping[Any, Any]] | None = None


def parse(result: Any, count: int) -> Said:
    """Tells the form of a model's `result` for `count` samples."""
    result = getattr(result, "logits", result)
    if samples.is_frame(result) and all(isinstance(name, str) for name in result):
        result = result.to_dict("records") if result.shape[1] > 1 else result
    listed = isinstance(result, list | tuple) and len(result) == count
    present = [row for row in result if not _is_empty(row)] if listed else []
    if present and all(map(is_keyed, present)):
        return Said(keyed=[{} if _is_empty(row) else keyed(row) for row in result])
    if listed and len(present) < count:
        gap = np.full(np.shape(present[0]), np.nan) if present and np.ndim(present[0]) else None
        result = [gap if _is_empty(row) else row for row in result]
    try:
        array = checks.as_array(result, "the model's result")
    except ArgumentError:
        raise ArgumentError(
            _misshapen("rows of several lengths", count),
            " If they are lists of labels or of entities, say so with ",
            Option("task"),
            ".",
        ) from None
    if array.dtype.kind == "U" and listed:  # Numbers among names stay numbers.
        array = np.array(result, object)
    if array.dtype == object and {*map(type, array.flat)} - {type(None)} == {float}:
        array = array.astype(float)
    squeezed = array.ndim == 1 and len(array) > 1 and array.dtype.kind == "f"
    if count == 1 and (squeezed or (array.ndim == 0 and array.dtype != object)):
        array = array[None]  # The function squeezed the batch axis away.
    if array.ndim not in (1, 2) or len(array) != count or not array.size:
        what = f"an array of shape {array.shape}" if array.ndim else f"{result!r:.60}"
        raise _misshapen(what, count)
    if array.ndim == 1 or array.shape[1] == 1:
        return Said(answers=array.reshape(count))
    if array.dtype.kind not in "biuf":
        raise _misshapen(f"rows like {array[0].tolist()!r:.60}", count)
    return Said(scores=array)


def joined(parts: Sequence[Said]) -> Said:
    """What a model said about successive batches."""
    forms = [{name: x for name, x in vars(part).items() if x is not None} for part in parts]
    try:
        return Said(**samples.joined(forms))
    except (KeyError, ValueError):
        raise ArgumentError(
            "The model's results have another form or number of scores in each batch. It must "
            "return scores of shape (samples, classes), or one class per sample."
        ) from None


def discover(said: Said, given: Any, labels: Callable[[], list[Any]]) -> Classes:
    """The classes of a model that does not list them, from its result, `given` names or `labels`.

    Names are sorted, as scikit-learn, torchvision and Keras number them.
    """
    names = None if given is None else checked_names(given)
    if said.scores is not None:
        count = said.scores.shape[1]
        known = [] if names else labels()
        if any(isinstance(label, str) for label in known) and len(known) != count:
            raise ArgumentError(
                f"The model returns {count} scores per sample, and the data has {len(known)} "
                f"labels: {some(known, 8)}. Return one score per class, or list the classes in "
                "the model's order with ",
                Option("class_names"),
                ".",
            )
        usable = len(known) == count and not _are_unlabelled(known)
        return Classes.of(known, None) if usable else Classes.named(count, names)
    if names:
        return Classes(len(names), names)
    known = labels()
    if said.keyed is not None:
        keys = list(dict.fromkeys(key for row in said.keyed for key in row))
        numbers = [_UNNAMED.fullmatch(str(key)) for key in keys]
        if all(numbers) and all(type(label) is int for label in known):
            last = max(1, *known, *(int(match[1]) for match in numbers if match))
            return Classes.of([f"LABEL_{index}" for index in range(last + 1)], None)
        if all(list(row) == keys for row in said.keyed) and len(keys) > 1:
            return Classes.of(keys, None)
        if {type(key) for key in keys} == {str}:
            texts = {label for label in known if isinstance(label, str)}
            full = all(len(row) == len(keys) > 1 for row in said.keyed)
            return Classes.of(sorted(keys if full or not texts else texts), None)
    whole = all(type(label) is int for label in known)
    if whole and known and known[0] >= 0 and known[-1] < 2 * len(known) + 10:
        return Classes(max(known[-1] + 1, 2))
    if _are_unlabelled(known):
        checked_indices(known, len(known))
    return Classes.of(known, None)


def width(said: Said, classes: Classes) -> int:
    """The number of outputs: one per class, or 1 for the score of the second class of two."""
    values = said.answers
    if values is None or values.dtype.kind != "f" or classes.count != 2 or not len(values):
        return classes.count
    values = values[~np.isnan(values)]
    return (
        2 if np.isin(values, [x for x in classes.values or () if type(x) is not str]).all() else 1
    )


def unanswered(said: Said, classes: Classes, columns: int) -> dict[int, str]:
    """The problem of each row that names no class."""
    if said.keyed is not None:
        keys = {key for row in said.keyed for key in row}
        strays = {key for key in keys if index_of(key, classes) is None}
        answers = {
            place: next((key for key in row if key in strays), None)
            for place, row in enumerate(said.keyed)
            if not row or strays.intersection(row)
        }
    elif said.answers is None:
        answers = {}
    elif said.answers.dtype.kind == "f" and 1 in (columns, width(said, classes)):
        answers = dict.fromkeys(np.flatnonzero(np.isnan(said.answers)).tolist())
    else:
        found = enumerate(said.answers.tolist())
        answers = {place: x for place, x in found if index_of(x, classes) is None}
    return {
        place: f"{NO_ANSWER}." if _is_empty(x) else f"{NO_ANSWER}: {classes.problem(x)}"
        for place, x in answers.items()
    }


def without_added(said: Said, classes: Classes, run: Classes) -> Said:
    """What was said, with the share of any class that only the `run` has dealt out to all others.

    The model has no column for such a class, so the neighbours have to speak for it.
    """
    answers = () if said.answers is None else said.answers.tolist()
    keys = {key for row in said.keyed for key in row} if said.keyed else set(answers)
    added = {x for x in keys if index_of(x, classes) is None and index_of(x, run) is not None}
    if not added:
        return said

    def dealt(row: Mapping[Any, Any]) -> Mapping[Any, Any]:
        if not (own := {key: x for key, x in row.items() if key not in added}) and row:
            return dict.fromkeys(map(classes.spelling, range(classes.count)), 1 / classes.count)
        if not all(isinstance(x, Real) and 0 <= float(x) <= 1 for x in row.values()):
            return own
        each = sum(row[key] for key in added.intersection(row)) / classes.count
        return {key: x + each for key, x in own.items()}

    return Said(keyed=list(map(dealt, said.keyed or [{x: BARE_CONFIDENCE} for x in answers])))


def answered(said: Said, rows: np.ndarray) -> Said:
    """What was said about the samples at `rows`."""
    return Said(**samples.take({name: x for name, x in vars(said).items() if x is not None}, rows))


def outputs(said: Said, classes: Classes, columns: int, titles: Sequence[str] = ()) -> np.ndarray:
    """Logits or probabilities, float32 (n, columns). `titles` are those of a table's scores."""
    if said.keyed is not None:
        array = _from_keyed(said.keyed, classes)
    elif said.scores is not None:
        array = said.scores[:, order(titles, classes)]
    elif said.answers is not None and columns == 1 and said.answers.dtype.kind in "biuf":
        array = said.answers[:, None]
    elif width(said, classes) == 1 and said.answers is not None and _are_shares(said.answers):
        array = np.column_stack([1 - said.answers, said.answers])  # The build saw no answers.
    else:
        array = spread(indices(said.answers, classes), BARE_CONFIDENCE, classes.count)
    if array.shape[1] != columns:
        raise ArgumentError(
            f"The model returned {array.shape[1]} scores per sample, but it should return "
            f"{columns}: it has {classes.count} classes. Return one score for each."
        )
    return _without_zeros(array.astype(np.float32))


def spread(answers: np.ndarray, confidence: Any, count: int) -> np.ndarray:
    """Probabilities of `count` classes: each answer has its `confidence`, the others are equal."""
    # However low its score, the answer has to stay the likeliest class.
    confidence = np.maximum(np.broadcast_to(confidence, len(answers)), 1.001 / count)
    shares = np.repeat((1 - confidence)[:, None] / (count - 1), count, axis=1)
    shares[np.arange(len(answers)), answers] = confidence
    return shares


def favouring(array: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The scores with each `chosen` class just ahead, where another class was."""
    array = array.copy()
    rows = np.flatnonzero(array.argmax(axis=1) != chosen)
    best, chosen = array[rows].argmax(axis=1), chosen[rows]
    middle = (array[rows, best] + array[rows, chosen]) / 2
    shares = array.min(initial=0) >= 0 and np.allclose(array.sum(axis=1), 1, atol=0.02)
    array[rows, best] = middle
    top = array[rows].max(axis=1, initial=-np.inf)
    array[rows, chosen] = top + 1e-4 * np.maximum(abs(top), 1)
    if shares:
        array[rows] /= array[rows].sum(axis=1, keepdims=True)
    return array


def indices(answers: Any, classes: Classes) -> np.ndarray:
    """The index of each of the model's answers."""
    found = [index_of(answer, classes) for answer in answers.tolist()]
    if None in found:
        refuse(answers.tolist()[found.index(None)], classes)
    return np.array(found, np.int64)


def index_of(answer: Any, classes: Classes) -> int | None:
    """The one class that an answer names, through punctuation, markup and accents, or None."""
    index = classes.parse(answer)
    if index is None and isinstance(answer, str):
        index = classes.parse(_plain(answer))
    if index is None and isinstance(answer, str) and (key := _unaccented(answer)):
        names = (*enumerate(classes.names or ()), *enumerate(classes.values or ()))
        fitting = {index for index, name in names if _unaccented(str(name)) == key}
        index = fitting.pop() if len(fitting) == 1 else None
    return None if index == UNKNOWN else index


def with_unlabelled(labelled: Sequence[str], said: Sequence[Any]) -> list[str]:
    """The `labelled` names, and then those that only the model has `said`, which it tells of."""
    known = Classes(len(labelled), labelled)
    more = {loose(x): x for x in said if isinstance(x, str) and index_of(x, known) is None}
    if more and labelled:
        warn(
            f"The model gives {some(more.values())}, which no label has, so it counts as wrong. "
            f"The labels have {some(labelled, 8)}. If it means one of those, rename its answers."
        )
    return [*labelled, *sorted(more.values())]


def refuse(answer: Any, classes: Classes) -> NoReturn:
    """Refuses an answer that names no class."""
    if isinstance(answer, float) and answer % 1 > 0:
        raise ArgumentError(
            f"The model returned one number per sample, such as {answer:.3g}, which is no "
            f"class. Return a score for each of the {classes.count} classes, or the class."
        )
    raise ArgumentError(
        f"The model's answer {classes.problem(answer)} Map its answers to those, or list all "
        "classes with ",
        Option("class_names"),
        " when you build.",
    )


def _plain(text: str) -> str:
    """`text` without invisible characters, and without the markup and punctuation around it."""
    text = unicodedata.normalize("NFKC", _TAG.sub("", text))
    text = "".join(x for x in text if unicodedata.category(x) != "Cf")
    return _BULLET.sub("", text.lstrip(_MARKS)).lstrip(_MARKS).rstrip(_MARKS + ".,。、।")


def _unaccented(text: str) -> str:
    return _ACCENTS.sub("", unicodedata.normalize("NFD", loose(_plain(text))))


def order(titles: Sequence[str], classes: Classes) -> Any:
    """Each class's column, if titles such as `p_spam` name every class once."""
    names = [f" {loose(name)} " for name in classes.names or ()]

    def named_in(title: str) -> int:
        found = (i for i, name in enumerate(names) if name in f" {loose(title)} ")
        return max(found, key=lambda index: len(names[index]), default=-1)

    found = list(map(named_in, titles))
    return np.argsort(found) if sorted(found) == list(range(classes.count)) else slice(None)


def numbers(values: Any) -> np.ndarray:
    """What is no number becomes NaN, for which its input is set aside."""
    import pandas as pd

    return np.asarray(pd.to_numeric(pd.Series(values), errors="coerce"), float)


def _are_shares(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _from_keyed(rows: Sequence[Mapping[Any, Any]], classes: Classes) -> np.ndarray:
    """Classes that a row leaves out share what its probabilities leave over."""
    if not all(rows):
        refuse(None, classes)
    keys = list(dict.fromkeys(key for row in rows for key in row))
    index = dict(zip(keys, indices(np.fromiter(keys, object), classes), strict=True))
    array = np.empty((len(rows), classes.count))
    for target, row in zip(array, rows, strict=True):
        try:
            given = np.array(list(row.values()), float)
        except (TypeError, ValueError):
            raise _misshapen(f"{row!r:.80}", len(rows)) from None
        # Several spellings of one class add up.
        scored, places = np.unique([index[key] for key in row], return_inverse=True)
        add, nothing = (np.add, 0.0) if _are_shares(given) else (np.logaddexp, -np.inf)
        if np.isnan(given).any():
            target[:] = np.nan
            continue
        add.at(values := np.full(len(scored), nothing), places, given)
        if len(scored) < classes.count and not (values.min() >= 0 and values.sum() <= 1.02):
            raise ArgumentError(
                f"The model scored only some classes, as {row!r:.80}, and not with probabilities "
                "from 0 to 1. Give probabilities, or a score for every class."
            )
        if len(scored) == 1:
            # Of two classes, a score under a half can only be that of the other one.
            values = np.maximum(values, 1 - values) if classes.count == 2 else values
            target[:] = spread(scored, values.clip(max=1), classes.count)
        else:
            rest = max(1 - values.sum(), 0) / max(classes.count - len(scored), 1)
            target[:] = min(rest, 0.999 * values.min())
            target[scored] = values
            if len(scored) < classes.count:
                target /= target.sum()
    return array


def _without_zeros(array: np.ndarray) -> np.ndarray:
    if array.shape[1] == 1:
        return np.where(np.isin(array, (0, 1)), array.clip(_LEAST, 1 - _LEAST), array)
    if array.all():
        return array
    rows = (array.min(axis=1) == 0) & (abs(array.sum(axis=1) - 1) < 0.01)
    smallest = np.where(array > 0, array, 1).min(axis=1, keepdims=True)
    floor = np.minimum(smallest, min(_LEAST, 0.005 / array.shape[1]))
    return np.where(rows[:, None] & (array == 0), floor, array)


def _is_empty(answer: Any) -> bool:
    is_blank = isinstance(answer, str) and not answer.strip()
    return is_blank or samples.is_gap(answer) or (isinstance(answer, list | dict) and not answer)


def is_keyed(row: Any) -> bool:
    """Whether `row` has scores by name."""
    parts = row if isinstance(row, list) else [row]
    return bool(parts) and all(isinstance(part, Mapping) and part for part in parts)


def keyed(row: Any) -> Mapping[Any, Any]:
    """The scores by name. It also reads the results of Hugging Face's pipelines."""
    if isinstance(row, list):
        return {key: score for part in row for key, score in keyed(part).items()}
    if "label" in row:
        return {row["label"]: row.get("score", row.get("confidence", BARE_CONFIDENCE))}
    return dict(zip(row["labels"], row["scores"], strict=True)) if "labels" in row else row


def _are_unlabelled(labels: list[Any]) -> bool:
    """Whether they are indices beside −1 or −100, which often mark samples without a label."""
    return (
        0 in labels
        and len(labels) > 2
        and labels[0] in (-100, -1, UNKNOWN)
        and labels != [-1, 0, 1]
    )


def _misshapen(what: str, count: int) -> ArgumentError:
    return ArgumentError(
        f"For {count} samples the model returned {what}. It must return scores of shape "
        f"({count}, classes), or {count} classes."
    )


@dataclass(frozen=True)
class ScoreScale:
    """It is settled at the build, since a few logits can look like probabilities.

    Attributes:
        probabilities: Whether the scores are those, and no logits.
        imposed: Whether the thresholds are the user's, which overrule the model's own decisions.
    """

    probabilities: bool = False
    thresholds: tuple[float, ...] | None = None
    imposed: bool = False

    def logits(self, values: np.ndarray, stated: np.ndarray | None = None) -> np.ndarray:
        """float32 logits whose thresholds give the `stated` labels. NaN for an impossible score."""
        if self.probabilities:
            if stated is None or self.imposed:
                own = np.array(self.thresholds or 0.5, np.float32)
                rounded = values.astype(np.float32)
                stated = rounded >= own if self.thresholds else rounded > own
            values = np.where(abs(values - 0.5) <= 0.5 + 1e-6, values.astype(float), np.nan)
            values = logit(np.select([values <= 0, values >= 1], [_LEAST, 1 - _LEAST], values))
        elif self.imposed:
            stated = None
        found = values.clip(-LARGEST_LOGIT, LARGEST_LOGIT).astype(np.float32)
        if stated is None:
            return found
        cuts = cuts_of(self.thresholds)
        return np.where(stated, np.maximum(found, cuts + _LEAD), np.minimum(found, cuts - _LEAD))


def checked_thresholds(given: Any, classes: Classes) -> tuple[float, ...] | None:
    """A threshold for each label from one for all, a list, or a dictionary of some by name."""
    if given is None:
        return None
    if isinstance(given, Mapping) or hasattr(given, "to_dict"):
        listed = [0.5] * classes.count
        for name, value in given.items():
            if (index := classes.parse(name)) is None or index == UNKNOWN:
                raise ArgumentError("In ", Option("thresholds"), f", {classes.problem(name)}")
            listed[index] = value
    else:
        listed = as_list(given if is_list(given) else [given])
        listed *= classes.count if len(listed) == 1 else 1
    if len(listed) != classes.count:
        raise ArgumentError(
            f"The model has {classes.count} labels, but ",
            Option("thresholds"),
            f" has {len(listed)} numbers. Give one for all, or one for each in the model's order.",
        )
    return tuple(checks.proportion(value, "A threshold") for value in listed)

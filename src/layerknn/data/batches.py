"""One batch of samples, whatever form the user gave it."""

from collections.abc import Collection, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any, Self

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.errors import ArgumentError, some, warn
from layerknn.core.raw_labels import ragged

LABEL_KEYS = ("labels", "label")
ID_KEYS = ("id", "ids")
# These hold the samples as people see them even if they are arrays.
ORIGINAL_KEYS = ("text", "image")
RAW_KEYS = (*ORIGINAL_KEYS, "text_pair", "audio")
_REMEDY = "Tokenise texts and convert images to tensors first, or pass (model, preprocessor)."


@dataclass(frozen=True)
class Batch:
    """Some samples. The first four fields have them along its first axis.

    Attributes:
        inputs: An array, a tuple of positional arrays or a dictionary of named arrays. Until
            `numeric` has been applied, there may be lists of samples and tables in their place.
        labels: As given, and not checked yet. Lists of tags or entities are in an object array.
        ids: As given, or None for a running counter.
        originals: The samples as people see them, under `text`, `text_pair`, `image` or `audio`,
            and the `path` of each image or sound if the batch has that too.
        left_out: The keys of a dictionary that are not among the inputs, labels or ids, or the
            columns of a data frame that gave the labels and ids.
        source: The batch as the user gave it, if this one was prepared from it for a network.
        places: Where each sample is in its file, for messages.
        problem: Why these samples cannot be read. They are then only for a person to see.
    """

    inputs: Any
    labels: Any = None
    ids: Any = None
    originals: Mapping[str, Any] = field(default_factory=dict)
    left_out: tuple[str, ...] = ()
    source: "Batch | None" = None
    places: Sequence[str] = ()
    problem: str = ""

    def __len__(self) -> int:
        return samples.count(self.inputs)

    def copied(self) -> "Batch":
        """Only the inputs and originals, in memory of their own.

        A stream may fill the same arrays again, and a slice of a tensor would be pickled with all
        of its storage.
        """
        inputs, originals = samples.copied((self.inputs, self.originals))
        return Batch(inputs, originals=originals)

    def take(self, rows: slice | np.ndarray) -> Self:
        """The samples at `rows`."""
        labels, ids = (
            None if part is None else samples.take(_column(part), rows)
            for part in (self.labels, self.ids)
        )
        inputs, originals = (samples.take(x, rows) for x in (self.inputs, dict(self.originals)))
        places = self.places and samples.take(list(self.places), rows)
        whole = self.source is not None and len(self.source) == len(self)
        source = self.source.take(rows) if self.source and whole else None
        taken = {"inputs": inputs, "labels": labels, "ids": ids, "originals": originals}
        return replace(self, **taken, places=places, source=source)


@contextmanager
def at(place: str | None) -> Iterator[None]:
    """Puts a sample's `place` in its file, if it has one, before a refusal that lacks it."""
    try:
        yield
    except ArgumentError as error:
        if place is None or place in str(error):
            raise
        raise type(error)(f"{place}: ", error) from error


def as_batch(item: Any, collated: bool = False) -> Batch:
    """Reads bare inputs, an `(inputs, labels)` pair, a dictionary or a data frame.

    `collated` says that torch's default collation made it, which turns lists inside out.
    """
    if samples.is_frame(item):
        return _from_frame(item)
    if isinstance(item, tuple | list) and not (is_numbers(item) or samples.are_raw(item)):
        if len(item) not in (1, 2) or _are_two_inputs(*item):
            raise ArgumentError(
                f"A batch must be inputs or (inputs, labels), but one has {len(item)} parts of "
                "inputs. For a model with several inputs, use a dictionary or "
                "((first, second), labels), where labels may be None."
            )
        return batch_of(item[0], item[1] if len(item) == 2 else None, collated)
    return batch_of(item, None, collated)


def batch_of(inputs: Any, labels: Any = None, collated: bool = False) -> Batch:
    """The batch of these inputs, with any originals that are among them."""
    if isinstance(inputs, Batch):
        return inputs
    labels = ragged(labels)
    if isinstance(inputs, Mapping):
        return _from_mapping(inputs if labels is None else {**inputs, "labels": labels}, collated)
    if samples.is_frame(inputs):
        return Batch(inputs, labels, None, _originals(inputs))
    if not isinstance(inputs, tuple | list) or is_numbers(inputs) or samples.are_raw(inputs):
        values = _column(inputs)
        if not (isinstance(values, list) or _has_axes(values)):
            raise ArgumentError(f"Inputs must have one row per sample, unlike {inputs!r:.60}.")
        kind = samples.kind_of(values) if isinstance(values, list) else None
        return Batch(values, labels, None, {kind: values} if kind else {})
    count = len(labels) if isinstance(labels, Sequence) or _has_axes(labels) else None
    if len(inputs) == count and all(samples.are_raw(x) and len(x) == 2 for x in inputs):
        first, second = map(list, zip(*inputs, strict=True))
        return Batch(list(inputs), labels, None, {"text": first, "text_pair": second})
    lengths = [
        None if isinstance(x, Mapping) or not isinstance(x, Sized) else len(x) for x in inputs
    ]
    if len(inputs) == count and set(lengths) != {count}:  # A list of samples, not of inputs.
        return Batch(list(inputs), labels)
    if len(set(lengths)) != 1 or None in lengths:
        raise ArgumentError(
            f"Every input needs one row per sample, but their lengths are {some(lengths)}."
        )
    return Batch(tuple(map(_column, inputs)), labels)


def numeric(batch: Batch) -> Batch:
    """The batch with its inputs as a network takes them: nothing but arrays of numbers."""
    inputs = batch.inputs
    if not isinstance(inputs, dict):
        return replace(batch, inputs=samples.each(_numeric, inputs))
    arrays = {
        key: _numeric(value)
        for key, value in inputs.items()
        if is_array(value) or (is_numbers(value) and key not in ORIGINAL_KEYS)
    }
    if not arrays:
        raise ArgumentError(
            f"A batch with the keys {some(inputs)} holds no array of numbers for the model. "
            + _REMEDY
        )
    left_out = (*batch.left_out, *(key for key in inputs if key not in arrays))
    return replace(batch, inputs=arrays, left_out=left_out)


def is_bare(batch: Batch) -> bool:
    """Whether the batch has no array that could be a network's input."""
    parts = batch.inputs.values() if isinstance(batch.inputs, dict) else [batch.inputs]
    return not any(is_array(x) and x.ndim > 1 and not samples.is_frame(x) for x in parts)


def _are_two_inputs(first: Any, second: Any = None) -> bool:
    """Whether `second` has a value for each of `first`'s, as a mask has and labels have not."""
    if not (is_array(first) and is_array(second)) or are_rows_of_labels(first, second):
        return False
    return tuple(first.shape) == tuple(second.shape) and checks.width(second) > 1


def are_rows_of_labels(first: Any, second: Any) -> bool:
    """Whether the matrix `second` labels `first`, rather than being more inputs or a mask."""
    if samples.is_one_hot(second) and not samples.is_one_hot(first):
        return True
    if second.ndim != 2 or not are_flags(second):
        return False
    if tuple(first.shape) != tuple(second.shape):
        return True
    steps = np.diff(checks.as_array(ragged(second), "the labels").astype(np.int8))
    is_padding = (steps <= 0).all() or (steps >= 0).all()
    return "float" in str(getattr(first, "dtype", float)) and not (is_padding or are_flags(first))


def are_flags(values: Any) -> bool:
    """Whether an array, a table or a list holds nothing but zeros and ones."""
    values = values.tocsr().data if samples.is_sparse(values) else values
    array = checks.as_array(values, "the labels")
    if array.dtype == object:  # A table's columns may have several types.
        return all(isinstance(x, Number) and x in (0, 1) for x in array.flat)
    return array.dtype.kind in "biuf" and bool(((array == 0) | (array == 1)).all())


def _from_frame(frame: Any) -> Batch:
    """The labels and ids are columns. The ids stay among the inputs, since a model may use them."""
    label = [key for key in LABEL_KEYS if key in frame][:1]
    name = [key for key in ID_KEYS[:1] if key in frame]
    labels, ids = (frame[key[0]].to_numpy() if key else None for key in (label, name))
    inputs = frame.drop(columns=label) if label else frame
    return Batch(inputs, labels, ids, _originals(frame), (*label, *name))


def _originals(frame: Any) -> dict[str, Any]:
    """The columns under their usual names, or else the only column, or the files under `path`."""
    found = {k: list(frame[k]) for k in RAW_KEYS if k in frame and samples.are_raw(frame[k])}
    names = [name for name in frame if name not in (*LABEL_KEYS, *ID_KEYS)]
    name = names[0] if len(names) == 1 else "path"
    if found or name not in frame or not samples.are_raw(frame[name]):
        return found
    kind = samples.kind_of(values := list(frame[name]))
    return {kind: values} if kind and (len(names) == 1 or kind != "text") else {}


def _from_mapping(item: Mapping[str, Any], collated: bool) -> Batch:
    labels = ragged(next((item[key] for key in LABEL_KEYS if key in item), None))
    # Several `ids` per sample are token ids.
    id_keys = [key for key in ID_KEYS if key in item and not _is_table(item[key])]
    given = {key: _column(x) for key, x in item.items() if key not in (*LABEL_KEYS, *id_keys)}
    lists = {key: x for key, x in given.items() if key not in RAW_KEYS and _are_arrays(x)}
    sure = {key: x for key, x in given.items() if is_array(x) or is_numbers(x)}
    counts = [
        samples.count(x) for key, x in sure.items() if key not in ORIGINAL_KEYS or is_array(x)
    ]
    if len(set(counts)) > 1:
        raise ArgumentError(
            f"Every input needs one row per sample, but their lengths are {some(counts)}."
        )
    columns = [x for key, x in given.items() if key not in lists and isinstance(x, list)]
    counts += [len(x) for x in (_column(labels), *columns) if isinstance(x, list) or is_array(x)]
    for key, arrays in lists.items():
        given[key] = _joined(key, arrays, counts[0] if counts else None, collated, sure)
    inputs = {k: x for k, x in given.items() if isinstance(x, list) or _has_axes(x)}
    if not inputs:
        raise ArgumentError(f"A batch with the keys {some(item)} holds no samples. " + _REMEDY)
    total = samples.count(next((x for x in inputs.values() if is_array(x)), sure or inputs))
    inputs = {key: x for key, x in inputs.items() if samples.count(x) == total}
    left_out = tuple(key for key in given if key not in inputs)
    if nested := [key for key in left_out if _holds_tables(given[key])]:
        warn(f"The arrays under {some(nested)} do not reach the model. Give each a key of its own.")
    originals = {
        key: inputs[key]
        for key in RAW_KEYS
        if key in inputs and (key in ORIGINAL_KEYS or not is_array(inputs[key]))
    }
    if samples.are_raw(inputs.get("path")) and {"image", "audio"} & set(originals):
        originals["path"] = inputs.pop("path")  # It only says where those came from.
    return Batch(inputs, labels, item[id_keys[0]] if id_keys else None, originals, left_out)


def _joined(
    key: str, arrays: list[Any], count: int | None, collated: bool, others: dict[str, Any]
) -> Any:
    """One array from a list of them: one per sample or, from torch's collation, per position."""
    if len({tuple(array.shape) for array in arrays}) > 1:
        return arrays
    stacked = np.stack([checks.as_array(array, f'"{key}"') for array in arrays])
    readings = [stacked.swapaxes(0, 1)] if collated else [stacked, stacked.swapaxes(0, 1)]
    shapes = [tuple(array.shape) for array in others.values() if is_array(array)]
    # Beside arrays, a list is an input if it has an entry per token. Others are bookkeeping.
    per_token = {shape[:2] for shape in shapes if len(shape) in (2, 3)}
    named = not shapes or key.endswith(("mask", "_ids"))
    fitting = [
        x for x in readings if count in (None, len(x)) and (named or x.shape[:2] in per_token)
    ]
    if len(fitting) > 1 and not np.array_equal(fitting[0], fitting[1]):
        raise ArgumentError(
            f'"{key}" is a list of {len(arrays)} arrays, which could be samples or positions. '
            "Stack them in your collate function, with the samples along the first axis."
        )
    return fitting[0] if fitting else None


def _has_axes(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0


def _are_arrays(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_array, value))


def _holds_tables(value: Any) -> bool:
    parts = value.values() if isinstance(value, Mapping) else ()
    return any(_holds_tables(x) or (is_array(x) and x.ndim > 1) for x in parts)


def _is_table(value: Any) -> bool:
    if _are_arrays(value):
        return True
    return is_numbers(value[0]) if is_numbers(value) else getattr(value, "ndim", 0) > 1


def _column(values: Any) -> Any:
    """One value per sample, as an array or table, or else as a list."""
    if samples.is_sound(values) and is_array(values["sampling_rate"]):  # Collated by torch.
        pairs = zip(values["array"], values["sampling_rate"].tolist(), strict=True)
        return [{"array": array, "sampling_rate": rate} for array, rate in pairs]
    if samples.are_raw(values) or isinstance(values, tuple):
        return values.tolist() if hasattr(values, "tolist") else list(values)
    if samples.is_sparse(values):
        return values.tocsr()
    if is_numbers(values):
        try:
            array = np.asarray(values)
        except ValueError:  # Rows of several lengths.
            return values
        if array.dtype == object and all(x is None or isinstance(x, Number) for x in array.flat):
            return array.astype(float)
        return array if array.dtype.kind in "biufc" else np.array(values, object)
    if samples.is_a(values, "pandas.Series") and values.hasnans and values.dtype.kind in "biuf":
        return values.to_numpy(float, na_value=np.nan)
    if hasattr(values, "detach") or samples.is_frame(values) or not hasattr(values, "__array__"):
        return values
    return checks.as_array(values, "the inputs")


def _numeric(values: Any) -> Any:
    if samples.is_frame(values):
        return samples.numbers_of(values)
    if samples.is_sparse(values):
        return values.toarray()
    if isinstance(values, np.ndarray) and values.dtype == object:
        values = values.tolist()
    if not samples.are_raw(values):
        array = values if hasattr(values, "detach") else checks.as_array(values, "the inputs")
        if is_array(array):
            return array
    raise samples.UnfitValueError(
        "Inputs must be numbers with one row per sample, as the model takes them, not "
        f"{values!r:.60}. " + _REMEDY
    )


def is_array(value: Any) -> bool:
    """Whether `value` is an array or tensor of numbers with at least one axis."""
    return holds_numbers(value) and value.ndim > 0


def holds_numbers(value: Any) -> bool:
    """Whether `value` is an array or tensor of numbers, with or without axes."""
    kind = getattr(getattr(value, "dtype", None), "kind", "f")
    return hasattr(value, "ndim") and kind not in "OSUT"


def is_numbers(value: Any) -> bool:
    """Whether `value` is a list of plain numbers, or of such lists."""
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], Number) or is_numbers(value[0])


def arrays_of(inputs: Any) -> list[Any]:
    """The arrays in a batch's inputs."""
    if isinstance(inputs, dict):
        return list(inputs.values())
    return list(inputs) if isinstance(inputs, tuple) else [inputs]


def repeat_first(inputs: Any, count: int) -> Any:
    """Inputs that hold the first sample `count` times."""
    return samples.each(lambda array: array[np.zeros(count, np.int64)], inputs)


def without_originals(inputs: dict[str, Any], asked: Collection[str]) -> dict[str, Any]:
    """Leaves out `text` and `image`, unless the model asks for them or has no other input."""
    kept = {key: inputs[key] for key in inputs if key in asked or key not in ORIGINAL_KEYS}
    # One number per sample, such as an index or a weight, does not stand in for an image.
    return kept if any(key in asked or kept[key].ndim > 1 for key in kept) else inputs


def by_name(inputs: Any, names: Sequence[str]) -> dict[str, np.ndarray]:
    """NumPy inputs for a model whose inputs are called `names`."""
    if isinstance(inputs, dict):
        inputs = without_originals(inputs, names)
        if set(names) <= set(inputs):
            inputs = tuple(inputs[name] for name in names)
        elif len(inputs) > 1:
            raise ArgumentError(
                f"The model's inputs are {some(names)}, but the batch has {some(inputs)}. "
                "Rename its keys."
            )
    arrays = arrays_of(inputs)
    if len(arrays) != len(names):
        raise ArgumentError(
            f"The model's inputs are {some(names)}, but the batch has {len(arrays)}. "
            "Pass a dictionary with those keys."
        )
    return {name: checks.as_array(a, "the inputs") for name, a in zip(names, arrays, strict=True)}

"""One batch of samples, whatever form the user gave it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy as np

from layerknn import checks
from layerknn.errors import ArgumentError, some

LABEL_KEYS = ("labels", "label")
ID_KEYS = ("id", "ids")
ORIGINAL_KEYS = ("text", "image")


@dataclass(frozen=True)
class Batch:
    """Some samples. Every field has them along its first axis.

    Attributes:
        inputs: An array, a tuple of positional arrays or a dictionary of named arrays.
        labels: As given, and not checked yet.
        ids: As given, or None for a running counter.
        originals: The samples as people see them, under `text` or `image`.
    """

    inputs: Any
    labels: Any = None
    ids: Any = None
    originals: Mapping[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(arrays_of(self.inputs)[0])


def as_batch(item: Any) -> Batch:
    """Reads bare inputs, an `(inputs, labels)` pair or a dictionary."""
    if isinstance(item, Mapping):
        batch = _from_mapping(item)
    elif isinstance(item, tuple | list) and not is_numbers(item):
        if len(item) not in (1, 2) or _are_two_inputs(*item):
            raise ArgumentError(
                f"A batch must be inputs or (inputs, labels), but one has {len(item)} parts of "
                "inputs. For a model with several inputs, use a dictionary or "
                "((first, second), labels), where labels may be None."
            )
        inputs, labels = (*item, None)[:2]
        if isinstance(inputs, Mapping):
            batch = _from_mapping(inputs if labels is None else {**inputs, "labels": labels})
        elif isinstance(inputs, tuple | list) and not is_numbers(inputs):
            batch = Batch(tuple(map(_numeric, inputs)), labels)
        else:
            batch = Batch(_numeric(inputs), labels)
    else:
        batch = Batch(_numeric(item))
    counts = [len(array) for array in arrays_of(batch.inputs)]
    if len(set(counts)) != 1:
        raise ArgumentError(
            f"Every input needs one row per sample, but their lengths are {some(counts)}."
        )
    return batch


def _are_two_inputs(first: Any, second: Any = None) -> bool:
    """Whether `second` has a value for each of `first`'s, as a mask has and labels have not."""
    if not (is_array(first) and is_array(second)):
        return False
    return tuple(first.shape) == tuple(second.shape) and checks.width(second) > 1


def _from_mapping(item: Mapping[str, Any]) -> Batch:
    labels = next((item[key] for key in LABEL_KEYS if key in item), None)
    # Several `ids` per sample are token ids.
    id_keys = [key for key in ID_KEYS if key in item and not _is_table(item[key])]
    ids = item[id_keys[0]] if id_keys else None
    inputs = {
        key: _numeric(value)
        for key, value in item.items()
        if key not in (*LABEL_KEYS, *id_keys)
        and (is_array(value) or (is_numbers(value) and key not in ORIGINAL_KEYS))
    }
    if not inputs:
        raise ArgumentError(
            f"A batch with the keys {some(item)} holds no array of numbers for the model. "
            "Tokenise texts and convert images to tensors first."
        )
    return Batch(inputs, labels, ids, {key: item[key] for key in ORIGINAL_KEYS if key in item})


def _is_table(value: Any) -> bool:
    return is_numbers(value[0]) if is_numbers(value) else getattr(value, "ndim", 0) > 1


def _numeric(values: Any) -> Any:
    array = values if hasattr(values, "detach") else checks.as_array(values, "the inputs")
    if not is_array(array):
        raise ArgumentError(
            "Inputs must be numbers with one row per sample, as the model takes them, not "
            f"{values!r:.60}. Tokenise texts and convert images to tensors first."
        )
    return array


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


def map_inputs(function: Callable[[Any], Any], inputs: Any) -> Any:
    """`inputs` with `function` applied to each of its arrays."""
    if isinstance(inputs, dict):
        return {key: function(array) for key, array in inputs.items()}
    return tuple(map(function, inputs)) if isinstance(inputs, tuple) else function(inputs)


def repeat_first(inputs: Any, count: int) -> Any:
    """Inputs that hold the first sample `count` times."""
    return map_inputs(lambda array: array[np.zeros(count, np.int64)], inputs)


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

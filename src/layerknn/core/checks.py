"""The limits on input, and the checks that run once, at the edge."""

import math
import os
from collections.abc import Collection, Mapping, Sized
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from layerknn.core.errors import ArgumentError, some

MAX_K = 10_000
MAX_LAYERS = 1_024
MAX_DIMENSIONS = 2**22
MAX_CLASSES = 1_000_000
MAX_ID_LENGTH = 1_024
# Keeps every distance between two vectors of MAX_DIMENSIONS values finite in float32.
MAX_MAGNITUDE = 1e30


def as_array(values: Any, what: str) -> np.ndarray:
    """Any array, tensor or nested list as a NumPy array, without a copy where possible."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()
    try:
        return np.asarray(values)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"Cannot read {what} as an array: {error}") from error


def is_whole(value: Any) -> bool:
    """Whether `value` is an integer, and no truth value."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def whole_number(value: Any, name: str, least: int = 1, most: int | None = None) -> int:
    """`value` as an int between `least` and `most`."""
    if not is_whole(value) or int(value) < least or (most is not None and int(value) > most):
        allowed = f"of {least} or more" if most is None else f"from {least} to {most:,}"
        raise ArgumentError(f"{name} must be a whole number {allowed}, not {value!r}.")
    return int(value)


def proportion(value: Any, name: str) -> float:
    """`value` as a float strictly between 0 and 1."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ArgumentError(f"{name} must be between 0 and 1, such as 0.1 for 10%, not {value!r}.")
    return float(value)


def choice(value: Any, name: str, allowed: Collection[str]) -> None:
    """Refuses `value` unless it is one of `allowed`."""
    if not isinstance(value, str) or value not in allowed:
        raise ArgumentError(f"{name} must be one of {some(allowed)}, not {value!r}.")


def one_each(values: Sized, count: int, what: str = "labels", of: str = "samples") -> None:
    """Refuses `values` unless there is one for each of `count` samples."""
    if len(values) != count:
        raise ArgumentError(f"There are {count} {of} but {len(values)} {what}. Give one each.")


def selection(rows: Any, count: int) -> np.ndarray:
    """The positions that a position, a slice, positions or a boolean mask picks of `count` rows."""
    if rows is None:
        raise ArgumentError(
            "Rows cannot be selected by None. Give a position, a slice, positions or a mask."
        )
    # NumPy would take a tensor of one truth value for a position.
    positions = np.arange(count)[as_array(rows, "the rows") if hasattr(rows, "detach") else rows]
    if positions.ndim > 1:
        raise ArgumentError(
            "Select rows by a position, a slice, or positions or a mask with one axis."
        )
    return np.atleast_1d(positions)


def absolute(path: Any, kind: str) -> Path:
    """`path` made absolute, so that a later change of working directory does not matter."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"Expected the path of a {kind}, not {type(path).__name__}.")
    return Path(path).expanduser().absolute()


def row_ids(ids: Any, count: int | None = None) -> np.ndarray:
    """Unique ids, as an array of int64 or of str."""
    if isinstance(ids, set | frozenset):
        ids = list(ids)
    # NumPy would turn a list of integers and strings into strings without a word.
    array = np.array(ids, dtype=object) if isinstance(ids, list | tuple) else as_array(ids, "ids")
    array = np.atleast_1d(array)
    if array.ndim != 1:
        raise ArgumentError(f"ids must be a flat sequence, but their shape is {array.shape}.")
    if count is not None:
        one_each(array, count, "ids")
    if array.dtype.kind != "i":
        array = _integers_or_strings(array.tolist())
    values, counts = np.unique(array, return_counts=True)
    if (counts > 1).any():
        raise ArgumentError(f"ids must be unique, but {some(values[counts > 1].tolist())} repeat.")
    return array.astype(np.int64) if array.dtype.kind == "i" else array


def _integers_or_strings(ids: list[Any]) -> np.ndarray:
    if all(is_whole(i) and abs(i) < 2**63 for i in ids):
        return np.array(ids, dtype=np.int64)
    if not all(isinstance(i, str) for i in ids):
        kinds = sorted({type(i).__name__ for i in ids})
        raise ArgumentError(
            f"ids must be all 64-bit integers or all strings, but they are {' and '.join(kinds)}. "
            "Convert them with str()."
        )
    for i in ids:
        if len(i) > MAX_ID_LENGTH or "\0" in i:
            raise ArgumentError(
                f"The id {i[:40]!r} has a NUL character or more than {MAX_ID_LENGTH:,} "
                "characters. Use shorter, printable ids."
            )
    return np.array(ids, dtype=str)


def layer_arrays(activations: Any) -> dict[str, np.ndarray]:
    """A mapping of layers as numeric arrays with one entry per sample. Nothing is copied."""
    if not isinstance(activations, Mapping) or not activations:
        raise ArgumentError(
            'Activations must map layer names to arrays, like {"fc": array}, with at least one '
            f"layer. This is a {type(activations).__name__}."
        )
    if len(activations) > MAX_LAYERS:
        raise ArgumentError(f"{len(activations):,} layers are over the limit of {MAX_LAYERS:,}.")
    arrays = {}
    for name, values in activations.items():
        if not isinstance(name, str):
            raise ArgumentError(f"Layer names must be strings, not {name!r}.")
        array = arrays[name] = as_array(values, f'layer "{name}"')
        if array.dtype.kind not in "biuf" and not np.can_cast(array.dtype, np.float32):
            raise ArgumentError(f'Layer "{name}" must hold real numbers, not {array.dtype}.')
        if array.ndim < 2:
            raise ArgumentError(
                f'Layer "{name}" has shape {array.shape}, not (samples, values). '
                "For a single sample, pass array[None]."
            )
        if not 0 < width(array) <= MAX_DIMENSIONS:
            raise ArgumentError(
                f'Layer "{name}" has {width(array):,} values per sample; a layer may have 1 to '
                f"{MAX_DIMENSIONS:,}. Pool it or leave it out."
            )
    if len({len(array) for array in arrays.values()}) > 1:
        counts = ", ".join(f'"{name}" has {len(array)}' for name, array in arrays.items())
        raise ArgumentError(f"Every layer needs the same number of samples, but {counts}.")
    return arrays


def same_layers(arrays: Mapping[str, np.ndarray], widths: Mapping[str, int], what: str) -> None:
    """Refuses `arrays` unless they have the repository's layers and `widths`, in any order."""
    if set(arrays) != set(widths):
        raise ArgumentError(
            f"The repository has the layers {some(widths, 20)}, and {what} "
            f"{some(arrays, 20)}. Capture the same layers."
        )
    for name, expected in widths.items():
        if width(arrays[name]) != expected:
            raise ArgumentError(
                f'Layer "{name}" has {expected} values per sample in the repository and '
                f"{width(arrays[name])} in {what}. Use the same model, input size and pooling, "
                "or build the repository again."
            )


def width(array: np.ndarray) -> int:
    """The number of values per sample."""
    return math.prod(array.shape[1:])


def vectors(array: np.ndarray, layer: str, first: int = 0) -> np.ndarray:
    """Finite, C-contiguous float32 rows. `first` is the number of the first sample, for errors."""
    rows = array
    if array.dtype != np.float32:
        with np.errstate(over="ignore"):
            rows = array.astype(np.float32, order="C")
    rows = np.ascontiguousarray(rows).reshape(len(array), width(array))
    if rows.size and not -MAX_MAGNITUDE <= rows.min() <= rows.max() <= MAX_MAGNITUDE:
        row, column = np.argwhere(~(np.abs(rows) <= MAX_MAGNITUDE))[0]
        raise ArgumentError(
            f'Sample {first + row} has the value {array[row].flat[column]} in layer "{layer}". '
            f"Activations must not be NaN, infinite or beyond ±{MAX_MAGNITUDE:g}: check that "
            "input and the model's weights."
        )
    return rows

"""Samples as users have them: texts, images, sounds, paths, tables and arrays."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from pathlib import PurePath
from typing import Any

import numpy as np

from layerknn.core import checks
from layerknn.core.errors import ArgumentError, some

_IMAGES = "jpg jpeg jfif png bmp gif tif tiff webp avif ppm pgm"
SUFFIXES = {
    "image": tuple(f".{ending}" for ending in _IMAGES.split()),
    "audio": (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"),
}
# A problem names its kind, and after a colon the details, which may quote the input.
UNREADABLE = "The input cannot be read"
MISSING = "The input is missing."
# From this size on, NumPy asks for huge pages.
_HUGE_BYTES = 2**22
_PATHS = ContextVar("paths", default=True)


class SampleError(ArgumentError):
    """A refusal that is about one sample alone, so that the others of its batch can go on."""


class UnfitValueError(ArgumentError):
    """A batch holds values that are no numbers. That may be one sample's fault, or a column's."""


def is_a(value: Any, kind: str) -> bool:
    """Whether `value` is of the class `kind`, such as `"torch.Tensor"`. Nothing is imported."""
    module, _, name = kind.rpartition(".")
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_frame(value: Any) -> bool:
    return is_a(value, "pandas.DataFrame")


def is_sparse(value: Any) -> bool:
    return hasattr(value, "tocsr")


def is_sound(value: Any) -> bool:
    return isinstance(value, Mapping) and "array" in value and "sampling_rate" in value


def is_raw(value: Any) -> bool:
    """Whether `value` is one text, path, image or sound."""
    plain = isinstance(value, str | bytes | os.PathLike)
    return plain or is_a(value, "PIL.Image.Image") or is_sound(value)


def are_raw(values: Any) -> bool:
    """Whether `values` is a list or column of those, perhaps with gaps."""
    column = getattr(values, "ndim", 0) == 1 and getattr(values.dtype, "kind", "f") in "OSUT"
    if not (column or (isinstance(values, Sequence) and not is_raw(values))):
        return False
    present = (value for value in values if not is_gap(value))
    first = next(present, None)
    # A sample with its label is no such list.
    return is_raw(first) and is_raw(next(present, first))


def is_gap(value: Any) -> bool:
    """Whether `value` is a missing value."""
    missing = value is None or type(value).__name__ in ("NAType", "NaTType")
    return missing or (isinstance(value, float) and value != value)


def kind_of(samples: Sequence[Any]) -> str | None:
    """`text`, `image` or `audio`. Strings are paths if they end like such files, and one exists."""
    present = [sample for sample in samples if not is_gap(sample)]
    first = next(iter(present), None)
    if isinstance(first, str | os.PathLike):
        for kind, suffixes in SUFFIXES.items() if _PATHS.get() else ():
            named = all(str(sample).lower().endswith(suffixes) for sample in present)
            if named and (isinstance(first, PurePath) or any(map(os.path.isfile, present))):
                return kind
        return "text" if isinstance(first, str) else None
    return "audio" if is_sound(first) else "image" if is_a(first, "PIL.Image.Image") else None


@contextmanager
def without_paths() -> Iterator[None]:
    """Has `kind_of` take every string for a text in this thread, as a stranger's must be."""
    token = _PATHS.set(False)
    try:
        yield
    finally:
        _PATHS.reset(token)


def count(values: Any) -> int:
    """The number of samples in an array, list or table, or in a tuple or dictionary of those."""
    if isinstance(values, dict | tuple):
        return count(next(iter(values.values() if isinstance(values, dict) else values)))
    return values.shape[0] if is_sparse(values) else len(values)


def each(function: Callable[[Any], Any], values: Any) -> Any:
    """`function` of `values`, or of each part if they are a tuple or a dictionary."""
    if isinstance(values, dict):
        return {key: function(part) for key, part in values.items()}
    return tuple(map(function, values)) if isinstance(values, tuple) else function(values)


def take(values: Any, rows: slice | np.ndarray) -> Any:
    """The samples at `rows`, in the same form."""

    def cut(part: Any) -> Any:
        if isinstance(rows, slice) or hasattr(part, "ndim"):
            return getattr(part, "iloc", part)[rows]
        return [part[row] for row in rows]

    return each(cut, values)


def copied(values: Any) -> Any:
    """A copy that may be changed. A tensor's slice is copied without the rest of its storage."""
    if isinstance(values, Mapping):
        return {key: copied(part) for key, part in values.items()}
    if isinstance(values, list | tuple):
        return (tuple if isinstance(values, tuple) else list)(map(copied, values))
    if hasattr(values, "detach"):
        return _cloned(values.detach())
    return values.copy() if is_sparse(values) or is_frame(values) else copy(values)


def _cloned(tensor: Any) -> Any:
    """In the huge pages of NumPy, a large copy takes a quarter of the time that torch needs."""
    torch: Any = sys.modules.get("torch")
    plain = torch and type(tensor) is torch.Tensor and tensor.layout == torch.strided
    if not (plain and tensor.is_cpu and tensor.is_floating_point() and not tensor.is_nested):
        return tensor.clone()
    if tensor.nbytes < _HUGE_BYTES or not tensor.is_contiguous():
        return tensor.clone()
    raw = np.empty(tensor.nbytes + 64, np.uint8)
    # It starts on a cache line, as torch's own do, since rounding may depend on that.
    room = torch.from_numpy(raw[-raw.ctypes.data % 64 :][: tensor.nbytes])
    return room.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def numbers_of(frame: Any) -> np.ndarray:
    """A data frame as an array. Truth values become 0 and 1, and missing values NaN."""
    if (array := frame.to_numpy()).dtype.kind in "iuf":
        return array
    frame = frame.infer_objects()
    if others := [name for name, kind in frame.dtypes.items() if kind.kind not in "biuf"]:
        raise UnfitValueError(
            f"The model takes numbers, but the columns {some(others)} hold other values. Encode "
            "them as in training, and tokenise texts."
        )
    whole = all(kind.kind in "iu" for kind in frame.dtypes) and not frame.isna().any(axis=None)
    return frame.to_numpy(np.int64) if whole else frame.to_numpy(np.float64, na_value=np.nan)


def is_one_hot(values: Any) -> bool:
    """Whether `values` has a row of shares for each sample, as one-hot or soft labels have."""
    if getattr(values, "ndim", 0) != 2 or values.shape[1] < 2 or is_sparse(values):
        return False
    array = checks.as_array(values, "the labels")
    if array.dtype.kind not in "biuf" or not array.size:
        return False
    return bool(array.min() >= 0 and np.allclose(array.sum(axis=1), 1, atol=1e-3))


def joined(parts: Sequence[Any]) -> Any:
    """The samples of successive batches in the form of one. Raises ValueError if shapes differ."""
    first = parts[0]
    if isinstance(first, dict):
        return {key: joined([part[key] for part in parts]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(joined, zip(*parts, strict=True)))
    if is_frame(first):
        frame = sys.modules["pandas"].concat(parts)
        # pandas joins columns with other categories as objects, which boosted trees refuse.
        own = first.select_dtypes("category")
        return frame.astype({x: "category" for x in own if frame[x].dtype != "category"})
    if is_sparse(first):
        return sys.modules["scipy.sparse"].vstack(parts).tocsr()
    if any(isinstance(part, list) for part in parts):
        return [sample for part in parts for sample in part]
    array = np.concatenate([checks.as_array(part, "the inputs") for part in parts])
    return sys.modules["torch"].from_numpy(array) if hasattr(first, "detach") else array


def size(values: Any) -> int:
    """Roughly the bytes that `values` take up."""
    if isinstance(values, Mapping | list | tuple):
        return sum(map(size, values.values() if isinstance(values, Mapping) else values))
    if is_a(values, "PIL.Image.Image"):
        return 4 * values.width * values.height
    if is_frame(values):
        return 8 * values.size
    return (
        12 * values.nnz if is_sparse(values) else getattr(values, "nbytes", sys.getsizeof(values))
    )


def spelt(value: Any) -> str:
    """A class or category as text. The number 3 is "3" whatever its type."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def as_bytes(values: Any) -> Iterator[bytes]:
    """The content of any samples, for a digest. A file counts by its path."""
    if isinstance(values, Mapping | list | tuple):
        for part in values.values() if isinstance(values, Mapping) else values:
            yield from as_bytes(part)
    elif is_sparse(values):
        yield from as_bytes((values.data, values.indices, values.indptr))
    elif hasattr(values, "ndim") or is_a(values, "PIL.Image.Image"):
        array = checks.as_array(values, "the inputs")
        yield repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    else:
        yield repr(values).encode()

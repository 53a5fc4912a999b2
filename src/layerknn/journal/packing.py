"""Named arrays as bytes: one line of JSON with their types and shapes, and then their values."""

import json
import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np


def pack(arrays: Mapping[str, np.ndarray]) -> bytes:
    """Arrays of numbers or of texts."""
    header: list[list[object]] = []
    values = []
    for name, array in arrays.items():
        if array.dtype.kind in "biuf":
            header.append([name, array.dtype.str, array.shape])
            values.append(array.tobytes())
        else:
            header.append([name, array.ravel().tolist(), array.shape])
    return b"".join([json.dumps(header).encode(), b"\n", *values])


def unpack(packed: bytes) -> dict[str, np.ndarray]:
    """What `pack` was given, read-only."""
    start = packed.index(b"\n") + 1
    arrays = {}
    for name, kind, shape in _header(packed[:start]):
        if isinstance(kind, list):
            arrays[name] = np.array(kind, str).reshape(shape)
        else:
            arrays[name] = np.frombuffer(packed, kind, math.prod(shape), start).reshape(shape)
            start += arrays[name].nbytes
    return arrays


# Nearly all rows of one table have the same header.
_header = lru_cache(maxsize=8)(json.loads)

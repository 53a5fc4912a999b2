"""An .npz archive of arrays, read a sample at a time and never unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from layerknn.core.errors import Error, some, warn
from layerknn.core.wording import loose
from layerknn.data.records import Sample, Samples
from layerknn.data.settings import Reading

CHUNK_BYTES = 2**22


def read(path: Path, reading: Reading, labelled: bool | None) -> Samples:
    """Its inputs are the texts, or else every array of numbers but the labels and ids."""
    arrays = {}
    with _opened(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                arrays[member.removesuffix(".npy")] = _header(file)

    if {"format", "shape", "data"} <= arrays.keys():
        raise Error(f"{path} is a sparse matrix. Save it with np.savez(path, x=matrix.toarray()).")

    def find(role: str, needed: bool, *also: str) -> str | None:
        wanted = reading.names(role) + ([] if reading.given(role) else list(also))
        found = next((key for name in wanted for key in arrays if loose(key) == loose(name)), None)
        if found is None and (needed or reading.given(role)):
            raise Error(
                f'{path} has no array "{wanted[0]}". It has {some(arrays, 12)}. Name the array '
                f"with --{role}-column."
            )
        return found

    label = find("label", bool(labelled), "y")
    name, text = find("id", False, "ids"), find("text", False)
    labelled = labelled is not False
    rest = [key for key in arrays if key not in (label, name, text)]
    inputs = [key for key in rest if arrays[key][0] and arrays[key][2].kind in "biuf"]
    others = None if inputs else text, label if labelled else None, name
    used = [*inputs, *filter(None, others)]
    if objects := [key for key in (used if inputs or text else rest) if arrays[key][2].hasobject]:
        raise Error(
            f"{path}: {some(objects)} holds pickled objects, which can run code. Save it as an "
            "array of numbers or of str."
        )
    if not inputs and not text:
        raise Error(
            f"{path} holds no inputs: none of {some(arrays, 12) or 'its arrays'} is an array of "
            'numbers besides the labels and ids, or is called "text". Save them with '
            "np.savez(path, x=inputs, y=labels), or see --text-column."
        )
    if label and (twins := [key for key in inputs if loose(key) in ("y", "label", "labels")]):
        warn(f'{path}: the labels are "{label}", so {some(twins)} is one of the model\'s inputs.')
    if ignored := [key for key in rest if key not in inputs]:
        warn(f"{path}: left out {some(ignored)}, not rows of numbers.")
    shapes = {key: arrays[key][0] for key in used}
    if len({shape[:1] for shape in shapes.values()}) > 1 or not all(shapes.values()):
        raise Error(f"{path}: every array needs one row per sample, but the shapes are {shapes}.")
    for key in set(used) - set(inputs):
        if math.prod(shapes[key][1:]) != 1:
            raise Error(
                f'{path}: "{key}" needs one value per sample, but its shape is {shapes[key]}. '
                "For one-hot labels, save labels.argmax(1)."
            )

    def samples() -> Iterator[Sample]:
        with _opened(path) as archive:
            columns = (_rows(archive, key) for key in used)
            for index, values in enumerate(zip(*columns, strict=True)):
                row = dict(zip(used, values, strict=True))
                yield Sample(
                    f"{path}, sample {index}",
                    {key: row[key] for key in inputs} or _text(row[used[0]]),
                    str(_name(row[label])).strip() if label and labelled else None,
                    name and _name(row[name]),
                )

    return Samples.scan(path, "arrays" if inputs else "text", samples)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
        raise Error(f"Cannot read {path} ({error}). Save it again with np.savez.") from error


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    first = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)


def _rows(archive: zipfile.ZipFile, key: str) -> Iterator[Any]:
    with archive.open(f"{key}.npy") as file:
        shape, by_column, dtype = _header(file)
        size = dtype.itemsize * math.prod(shape[1:])
        # An array in Fortran order has no consecutive rows, so it is read whole.
        step = max(1, shape[0] if by_column else CHUNK_BYTES // max(size, 1))
        for start in range(0, shape[0], step):
            count = min(step, shape[0] - start)
            values = np.frombuffer(file.read(count * size), dtype).astype(dtype.newbyteorder("="))
            yield from values.reshape(count, *shape[1:], order="F" if by_column else "C")


def _name(value: Any) -> int | str:
    """An id or a label. In an array of floats, NaN is a gap."""
    if value.dtype.kind in "iu":
        return int(value.item())
    return "" if value.dtype.kind == "f" and math.isnan(value.item()) else _text(value)


def _text(value: Any) -> str:
    value = value.item()
    # Half of a surrogate pair fails here, and not when a result is written.
    return (value if isinstance(value, bytes) else str(value).encode()).decode()

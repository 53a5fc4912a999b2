"""The detector's file: JSON with a format version and a checksum."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from layerknn.core import files
from layerknn.core.errors import Error

FORMAT = "layerknn detector"
VERSION = 2
MAX_BYTES = 2**28

T = TypeVar("T")


def plain(content: dict[str, Any]) -> dict[str, Any]:
    """`content` as it will be read again. Arrays become lists."""
    return json.loads(json.dumps(content, default=lambda x: x.tolist(), allow_nan=False))


def write(path: Path, content: dict[str, Any]) -> None:
    """Replaces `path` atomically."""
    content = plain(content)
    document = {"format": FORMAT, "version": VERSION, "sha256": checksum(content), **content}
    with files.replacing(path) as temporary:
        temporary.write_text(json.dumps(document) + "\n", encoding="ascii")


def read(path: Path, parse: Callable[[dict[str, Any]], T]) -> T:
    """What `parse` makes of the file's content. Whatever it cannot use is reported as damage."""
    try:
        with path.open("rb") as file:
            require(path.stat().st_size <= MAX_BYTES, "it is too large")
            content = json.load(file)
        require(content.pop("format") == FORMAT, "it has another format")
        version = content.pop("version")
        if version > VERSION:
            raise Error(
                f"{path} has detector format {version}, and this layerknn reads up to {VERSION}. "
                "Upgrade layerknn."
            )
        require(version in range(1, VERSION + 1), "its version is unknown")
        require(content.pop("sha256") == checksum(content), "its checksum does not match")
        return parse(content)
    except OSError as error:
        raise Error(f"Cannot read the detector {path}: {error.strerror}.") from error
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise Error(
            f"{path} is damaged or is not a detector ({cause}). Restore it or fit again."
        ) from error


def checksum(content: dict[str, Any]) -> str:
    """Of the values alone, so that indenting the file or changing its line ends does no harm."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def numbers(values: Any, *shape: int, least: float = -1e100, most: float = 1e100) -> np.ndarray:
    """`values` as a float64 array of that shape, within those bounds."""
    array = np.asarray(values)
    require(array.dtype.kind in "if" and array.shape == shape, f"expected {shape} numbers")
    require(((array >= least) & (array <= most)).all(), "a number is out of range")
    return array.astype(np.float64)

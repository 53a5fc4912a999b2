"""Readers for the benchmarks' data sets."""

import csv
import gzip
import hashlib
import io
import os
import tarfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import pooch
from PIL import Image

CACHE = Path(os.environ.get("LAYERKNN_BENCHMARK_CACHE", pooch.os_cache("layerknn-benchmarks")))
DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")


@dataclass(frozen=True)
class Data:
    """A data set: images as uint8 (n, channels, height, width), or texts as an array of str."""

    name: str
    train_inputs: np.ndarray
    train_labels: np.ndarray
    test_inputs: np.ndarray
    test_labels: np.ndarray
    class_names: tuple[str, ...]

    def digest(self) -> str:
        """Identifies the training data, so that a cached model is never used with other data."""
        digest = hashlib.sha256(np.ascontiguousarray(self.train_inputs).data)
        digest.update(self.train_labels.tobytes())
        return digest.hexdigest()[:10]


def load(name: str, folder: Path) -> Data:
    """Reads `mnist`, `fashion`, `cifar10` or `banking77` from a data folder."""
    if name == "mnist":
        return _idx_set(name, folder / "mnist")
    if name == "fashion":
        return _idx_set(name, DEBIAN_FASHION)
    if name == "cifar10":
        return _cifar_images(folder / "cifar10-jpeg.tar.xz")
    return _banking77(folder / "banking77")


def _idx(path: Path) -> np.ndarray:
    raw = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape).copy()


def _idx_set(name: str, folder: Path) -> Data:
    parts = []
    for split in ("train", "t10k"):
        parts.append(_idx(folder / f"{split}-images-idx3-ubyte.gz")[:, None])
        parts.append(_idx(folder / f"{split}-labels-idx1-ubyte.gz").astype(np.int64))
    return Data(name, *parts, tuple(map(str, range(10))))


def _cifar_images(archive: Path) -> Data:
    with tarfile.open(archive) as tar:
        files = [(m.name, tar.extractfile(m).read()) for m in tar if m.name.endswith(".jpg")]
    return _class_folders("cifar10", files)


def _class_folders(name: str, files: Iterable[tuple[str, bytes]]) -> Data:
    """Decodes files named `.../train|test/CLASS/NAME`, in the order of their names."""
    rows = sorted((PurePosixPath(path).parts[-3:], content) for path, content in files)
    classes = sorted({path[1] for path, _ in rows})
    parts = []
    for split in ("train", "test"):
        chosen = [(path[1], content) for path, content in rows if path[0] == split]
        images = [np.asarray(Image.open(io.BytesIO(c)).convert("RGB")) for _, c in chosen]
        parts.append(np.ascontiguousarray(np.stack(images).transpose(0, 3, 1, 2)))
        parts.append(np.array([classes.index(label) for label, _ in chosen]))
    return Data(name, *parts, tuple(classes))


def _banking77(folder: Path) -> Data:
    splits = []
    for split in ("train", "test"):
        with (folder / f"{split}.csv").open(newline="", encoding="utf-8") as file:
            splits.append(list(csv.DictReader(file)))
    classes = sorted({row["category"] for row in splits[0]})
    parts = []
    for rows in splits:
        parts.append(np.array([row["text"] for row in rows]))
        parts.append(np.array([classes.index(row["category"]) for row in rows]))
    return Data("banking77", *parts, tuple(classes))

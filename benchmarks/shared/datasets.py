"""Finds, downloads and reads the benchmarks' data sets."""

import argparse
import csv
import gzip
import hashlib
import io
import os
import tarfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pooch
from PIL import Image

from layerknn.core.errors import Error
from layerknn.core.files import replacing

CACHE = Path(os.environ.get("LAYERKNN_BENCHMARK_CACHE", pooch.os_cache("layerknn-benchmarks")))
DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")
IDX_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
# For each data set, the address of its folder and the checksum of each file there.
DOWNLOADS = {
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion": (
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "cifar10": (
        "https://www.cs.toronto.edu/~kriz/",
        {
            "cifar-10-binary.tar.gz": (
                "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
            )
        },
    ),
    "banking77": (
        "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data/",
        {
            "train.csv": "sha256:b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b",
            "test.csv": "sha256:d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d",
        },
    ),
}
# What a data set may be called inside a folder of several, besides its own name.
ALIASES = {
    "mnist": ("MNIST", "raw"),
    "fashion": ("fashion-mnist", "FashionMNIST", "raw"),
    "cifar10": ("cifar-10-binary.tar*", "cifar-10-batches-*", "cifar-10*.tar*", "cifar10*.tar*"),
    "banking77": ("banking_data",),
}


@dataclass(frozen=True)
class Data:
    """Images as uint8 (n, channels, height, width), float32 waves, or an array of str."""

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


def add_data_option(parser: argparse.ArgumentParser) -> None:
    """Gives a benchmark's command line the `--data` that `load` takes."""
    parser.add_argument(
        "--data",
        type=Path,
        help="a folder of data sets, or the data set's own folder or archive (default: download)",
    )


def load(name: str, folder: Path | None = None) -> Data:
    """Reads `mnist`, `fashion`, `cifar10` or `banking77`.

    `folder` is a folder of data sets, or this one's own folder or archive. Without it the data
    is downloaded into the cache. Fashion-MNIST may also come from Debian's package.
    """
    source = _locate(name, _download(name) if folder is None else folder)
    try:
        if name == "banking77":
            return _questions(name, source)
        if name == "cifar10" and source.is_file():
            return _decoded(name, source)
        return _colour_set(name, source) if name == "cifar10" else _idx_set(name, source)
    except (OSError, EOFError, KeyError, ValueError, tarfile.TarError, zlib.error) as error:
        raise Error(
            f"Cannot read {name} from {source}: {error}. Point --data at an intact copy, or leave "
            "it out to download one."
        ) from error


def cached(name: str, compute: Callable[[], Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The arrays of the cache's file `name`, which `compute` gives if there is none."""
    path = CACHE / f"{name}.npz"
    if not path.exists():
        arrays = compute()
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary, temporary.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
    with np.load(path) as saved:
        return dict(saved)


def _download(name: str) -> Path:
    url, checksums = DOWNLOADS[name]
    for file, checksum in checksums.items():
        try:
            pooch.retrieve(url + file, checksum, file, CACHE / "downloads" / name)
        except (OSError, ValueError) as error:
            raise Error(f"Cannot download {url}{file}: {error} Give a copy with --data.") from error
    return CACHE / "downloads" / name


def _locate(name: str, folder: Path) -> Path:
    if not folder.exists():
        raise Error(f"{folder} does not exist. Correct --data, or leave it out to download {name}.")
    for pattern in (name, *ALIASES[name]):
        if found := sorted(folder.glob(pattern)):
            return _locate(name, found[0])
    # MNIST's files have the same names, so another data set's own folder must not pass for it.
    if name == "fashion" and "fashion" not in str(folder.resolve()).lower():
        return DEBIAN_FASHION if DEBIAN_FASHION.exists() else _download(name)
    return folder


def _decoded(name: str, archive: Path) -> Data:
    """Keeps an archive's arrays, as decoding 60,000 images takes longer than some benchmarks."""
    file = f"decoded/{pooch.file_hash(archive)[:16]}"
    stored: dict[str, Any] = cached(file, lambda: vars(_colour_set(name, archive)))
    return Data(**stored | {"name": name, "class_names": tuple(stored["class_names"].tolist())})


def _idx(path: Path) -> np.ndarray:
    packed = path.with_name(f"{path.name}.gz")
    raw = path.read_bytes() if path.is_file() else gzip.decompress(packed.read_bytes())
    if len(raw) < 4 or raw[:3] != b"\0\0\x08":
        raise ValueError(f"{path.name} is not an IDX file of bytes")
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape).copy()


def _idx_set(name: str, source: Path) -> Data:
    if source.is_file() or (source / "train").is_dir():
        return _class_folders(name, files_in(source), "L")
    train, train_labels, test, test_labels = (_idx(source / file) for file in IDX_FILES)
    if (len(train), len(test)) != (len(train_labels), len(test_labels)):
        raise ValueError("its images and labels differ in number")
    train_labels, test_labels = train_labels.astype(np.int64), test_labels.astype(np.int64)
    names = tuple(map(str, range(train_labels.max() + 1)))
    return Data(name, train[:, None], train_labels, test[:, None], test_labels, names)


def files_in(source: Path) -> dict[tuple[str, ...], bytes]:
    """The files of a folder or tar archive by the parts of their paths, without hidden ones."""
    if source.is_dir():
        paths = (path for path in source.rglob("*") if path.is_file())
        files = {path.relative_to(source).parts: path.read_bytes() for path in paths}
    else:
        with tarfile.open(source) as tar:
            members = ((member.name, tar.extractfile(member)) for member in tar if member.isfile())
            files = {PurePosixPath(name).parts: file.read() for name, file in members if file}
    return {path: files[path] for path in files if not any(part[0] == "." for part in path)}


def _colour_set(name: str, source: Path) -> Data:
    """CIFAR-10's binary batches, in which a record is a label and 3×32×32 values, or images."""
    files = files_in(source)
    named = {path[-1]: content for path, content in files.items()}
    if "test_batch" in named:
        raise ValueError(
            "this is the Python version, whose pickles can run code, not the binary one"
        )
    if "test_batch.bin" not in named:
        return _class_folders(name, files, "RGB")
    splits = []
    for batches in ([f"data_batch_{n}.bin" for n in range(1, 6)], ["test_batch.bin"]):
        records = np.frombuffer(b"".join(named[n] for n in batches), np.uint8).reshape(-1, 3073)
        splits.append(
            (records[:, 1:].reshape(-1, 3, 32, 32).copy(), records[:, 0].astype(np.int64))
        )
    names = tuple(named["batches.meta.txt"].decode().split())
    return Data(name, *splits[0], *splits[1], names)


def _class_folders(name: str, files: dict[tuple[str, ...], bytes], mode: str) -> Data:
    """Decodes the images named `.../train|test/CLASS/NAME`, in the order of their names."""
    suffixes = tuple(Image.registered_extensions())
    images = {path[-3:]: files[path] for path in files if path[-1].lower().endswith(suffixes)}
    paths = sorted(path for path in images if len(path) == 3 and path[0] in ("train", "test"))
    if {path[0] for path in paths} != {"train", "test"}:
        raise ValueError("it has neither the data set's files nor train/CLASS and test/CLASS")
    classes = sorted({path[1] for path in paths})
    splits = []
    for split in ("train", "test"):
        chosen = [path for path in paths if path[0] == split]
        pixels = [np.atleast_3d(Image.open(io.BytesIO(images[p])).convert(mode)) for p in chosen]
        labels = np.array([classes.index(path[1]) for path in chosen])
        splits.append((np.ascontiguousarray(np.stack(pixels).transpose(0, 3, 1, 2)), labels))
    return Data(name, *splits[0], *splits[1], tuple(classes))


def _questions(name: str, folder: Path) -> Data:
    tables = []
    for split in ("train", "test"):
        with (folder / f"{split}.csv").open(newline="", encoding="utf-8-sig") as file:
            tables.append(list(csv.DictReader(file)))
    classes = sorted({row["category"] for row in tables[0]})
    texts = [np.array([row["text"] for row in rows]) for rows in tables]
    labels = [np.array([classes.index(row["category"]) for row in rows]) for rows in tables]
    return Data(name, texts[0], labels[0], texts[1], labels[1], tuple(classes))

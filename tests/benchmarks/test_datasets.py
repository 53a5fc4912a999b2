import gzip
import hashlib
import pickle
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

import layerknn as lk
from benchmarks.shared import datasets

RNG = np.random.default_rng(0)
GREY = RNG.integers(256, size=(12, 1, 28, 28), dtype=np.uint8)
COLOUR = RNG.integers(256, size=(12, 3, 32, 32), dtype=np.uint8)
LABELS = np.array([0] * 5 + [1] * 5 + [0, 1])


def assert_holds(data, images):
    np.testing.assert_array_equal(data.train_inputs, images[:10], strict=True)
    np.testing.assert_array_equal(data.test_inputs, images[10:], strict=True)
    np.testing.assert_array_equal(data.train_labels, LABELS[:10], strict=True)
    np.testing.assert_array_equal(data.test_labels, LABELS[10:], strict=True)


def write_idx(folder, packed=True):
    folder.mkdir(parents=True)
    parts = GREY[:10, 0], LABELS[:10], GREY[10:, 0], LABELS[10:]
    for name, array in zip(datasets.IDX_FILES, parts, strict=True):
        raw = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        raw += array.astype(np.uint8).tobytes()
        (folder / (f"{name}.gz" if packed else name)).write_bytes(
            gzip.compress(raw) if packed else raw
        )
    return folder


def write_batches(parent):
    folder = parent / "cifar-10-batches-bin"
    folder.mkdir(parents=True)
    records = np.column_stack([LABELS, COLOUR.reshape(12, -1)]).astype(np.uint8)
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    for name, batch in zip(names, np.split(records, 6), strict=True):
        (folder / f"{name}.bin").write_bytes(batch.tobytes())
    (folder / "batches.meta.txt").write_text("cat\ndog\n\n")
    return folder


def write_class_folders(folder, images):
    for row, (image, label) in enumerate(zip(images, LABELS, strict=True)):
        parent = folder / ("train" if row < 10 else "test") / ("cat", "dog")[label]
        parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0).squeeze()).save(parent / f"{row:02}.PNG")
        (parent / f"._{row:02}.PNG").write_bytes(b"macOS leaves these behind")
        (parent / "Thumbs.db").write_bytes(b"and Windows these")
    return folder


def pack(folder, archive):
    archive.parent.mkdir(exist_ok=True)
    return shutil.make_archive(archive, "gztar", folder.parent, folder.name)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(
    ("name", "place"), [("mnist", "mnist"), ("mnist", "MNIST/raw"), ("fashion", "fashion-mnist")]
)
def test_idx_files_are_found_from_the_data_folder_or_their_own(tmp_path, name, place, packed):
    own = write_idx(tmp_path / place, packed)
    assert_holds(datasets.load(name, tmp_path), GREY)
    assert_holds(datasets.load(name, own), GREY)


def test_the_official_cifar_archive_is_read_packed_or_not(tmp_path):
    folder = write_batches(tmp_path / "unpacked")
    pack(folder, tmp_path / "data" / "cifar-10-binary")
    for source in folder, folder.parent, tmp_path / "data", *(tmp_path / "data").iterdir():
        data = datasets.load("cifar10", source)
        assert_holds(data, COLOUR)
        assert (data.name, data.class_names) == ("cifar10", ("cat", "dog"))


@pytest.mark.parametrize(("name", "images"), [("mnist", GREY), ("cifar10", COLOUR)])
def test_class_folders_are_read_packed_or_not(tmp_path, name, images):
    folder = write_class_folders(tmp_path / "pictures", images)
    pack(folder, tmp_path / "packed")
    assert_holds(datasets.load(name, folder), images)
    assert_holds(datasets.load(name, tmp_path / "packed.tar.gz"), images)


def test_a_changed_archive_is_decoded_again(tmp_path):
    for images in COLOUR, 255 - COLOUR:
        pack(write_class_folders(tmp_path / "pictures", images), tmp_path / "cifar10")
        assert_holds(datasets.load("cifar10", tmp_path), images)


def test_questions_keep_their_commas_and_line_breaks(tmp_path):
    for split in "train", "test":
        (tmp_path / f"{split}.csv").write_bytes(b'text,category\r\n"Hi,\nwhy?",pin\r\nFee?,fee\r\n')
    data = datasets.load("banking77", tmp_path)
    assert data.train_inputs.tolist() == ["Hi,\nwhy?", "Fee?"]
    assert [data.class_names[label] for label in data.test_labels] == ["pin", "fee"]


def test_pickled_cifar_is_refused(tmp_path):
    (tmp_path / "test_batch").write_bytes(pickle.dumps({}))
    with pytest.raises(lk.Error, match="Python version"):
        datasets.load("cifar10", tmp_path)


@pytest.mark.parametrize("name", ["mnist", "cifar10", "banking77"])
def test_a_missing_or_empty_folder_is_named(tmp_path, name):
    with pytest.raises(lk.Error, match="nowhere does not exist"):
        datasets.load(name, tmp_path / "nowhere")
    with pytest.raises(lk.Error, match=f"Cannot read {name}"):
        datasets.load(name, tmp_path)


@pytest.mark.parametrize("packed", [True, False])
def test_a_file_cut_short_is_refused(tmp_path, packed):
    file = max(write_idx(tmp_path / "mnist", packed).glob("*images*"))
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(lk.Error, match="intact copy"):
        datasets.load("mnist", tmp_path)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder of IDX files that a local server offers as MNIST."""
    folder = write_idx(tmp_path / "served")
    sums = {f.name: f"md5:{hashlib.md5(f.read_bytes()).hexdigest()}" for f in folder.iterdir()}
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setitem(
            datasets.DOWNLOADS, "mnist", (f"http://127.0.0.1:{server.server_port}/", sums)
        )
        yield folder
        server.shutdown()


def test_data_is_downloaded_once(served):
    assert_holds(datasets.load("mnist"), GREY)
    shutil.rmtree(served)
    assert_holds(datasets.load("mnist"), GREY)


def test_a_download_with_another_checksum_is_refused_and_not_kept(served):
    (served / "t10k-labels-idx1-ubyte.gz").write_bytes(b"something else")
    with pytest.raises(lk.Error, match="does not match"):
        datasets.load("mnist")
    assert not list(datasets.CACHE.rglob("t10k-labels*"))


def test_a_failed_download_points_to_the_data_option(served):
    shutil.rmtree(served)
    with pytest.raises(lk.Error, match=r"404.*--data"):
        datasets.load("mnist")

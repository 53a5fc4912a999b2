import tracemalloc

import numpy as np
import pytest

import layerknn as lk
from layerknn.data import records
from layerknn.data.files import FileBatches
from layerknn.data.records import Intake, Reading
from layerknn.data.settings import Settings

X = np.arange(24.0).reshape(4, 2, 3)
Y = np.array([0, 1, 1, 0])


def read(tmp_path, save=np.savez, options=None, **arrays):
    save(tmp_path / "a.npz", **arrays)
    return records.read_archive(tmp_path / "a.npz", Reading(Settings(), **options or {}), True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("inputs", [X, np.asfortranarray(X), X.astype(">f4")])
def test_rows_come_back_whatever_the_memory_layout(tmp_path, monkeypatch, save, inputs):
    monkeypatch.setattr(records, "CHUNK_BYTES", 150)
    samples = list(read(tmp_path, save, X=inputs, y=Y[:, None], ids=[0, 5, 6, 7]).read())
    np.testing.assert_array_equal([sample.value["X"] for sample in samples], X)
    assert all(sample.value["X"].dtype.isnative for sample in samples)
    assert [(sample.id, sample.label) for sample in samples] == [
        (0, "0"),
        (5, "1"),
        (6, "1"),
        (7, "0"),
    ]


def test_it_holds_texts_or_several_inputs(tmp_path):
    texts = read(tmp_path, options={"label_column": "kind"}, text=["NA"], kind=[b"cat"], id=["007"])
    assert (texts.kind, *texts.first()[1:4]) == ("text", "NA", "cat", "007")
    assert list(read(tmp_path, tokens=X, mask=X, labels=Y).first().value) == ["tokens", "mask"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "target": Y}, '"target".*label_column='),
        ({"x": X, "y": Y[:3]}, r"one row per sample.*\(3,\)"),
        ({"x": X, "y": np.eye(2)[Y]}, "one-hot"),
        ({"x": X, "y": Y.astype(object)}, "pickled"),
        ({"x": X.astype(object), "y": Y}, "pickled"),
        ({"y": Y}, "no inputs"),
        ({"texts": Y.astype(str), "y": Y}, 'no inputs.*"texts".*text_column='),
        ({"x": X, "y": [0, np.nan, 1, 0]}, "sample 1: the label is empty"),
        ({"x": X, "y": Y, "id": [0, np.nan, 1, 2]}, "sample 1: the id is empty"),
        ({"format": "csr", "shape": [4, 4], "data": Y}, "sparse matrix"),
    ],
)
def test_an_archive_that_cannot_be_used_says_why(tmp_path, arrays, message):
    with pytest.raises(lk.Error, match=message):
        read(tmp_path, **arrays)


def test_labels_and_ids_may_be_floats_or_padded(tmp_path):
    assert read(tmp_path, x=X, y=Y + 1.0, id=np.arange(7.0, 11)).first()[2:4] == ("1.0", "7.0")
    assert list(read(tmp_path, x=X, y=["a", "a ", " b", "b"]).labels) == ["a", "b"]


def test_a_second_array_of_labels_does_not_become_an_input_unsaid(tmp_path):
    with pytest.warns(UserWarning, match='"y" is one of the model\'s inputs'):
        read(tmp_path, x=X, y=Y, labels=["a", "b", "b", "a"])


def test_a_cut_archive_is_refused(tmp_path):
    path = read(tmp_path, x=X, y=Y).path
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(lk.Error, match=r"Cannot read .*a\.npz"):
        records.read_archive(path, Reading(Settings()), True)


def test_a_large_archive_streams(tmp_path):
    samples = read(tmp_path, x=np.zeros((1000, 10_000)), y=np.zeros(1000))
    tracemalloc.start()
    count = sum(map(len, FileBatches(samples, Settings(), Intake(), 10)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1000
    assert peak < 20e6

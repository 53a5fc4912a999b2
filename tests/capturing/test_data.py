import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils import data as td

import layerknn as lk
from layerknn.capturing.data import Data

X = torch.arange(30.0).reshape(10, 3)
Y = torch.arange(10) % 3
PAIRS = td.TensorDataset(X, Y)


class Stream(td.IterableDataset):
    def __iter__(self):
        return zip(X, Y.tolist(), strict=True)


def read(data, **options):
    batches = list(Data(data, 4, **options))
    inputs = [b.inputs["x"] if isinstance(b.inputs, dict) else b.inputs for b in batches]
    np.testing.assert_array_equal(np.concatenate(inputs), X)
    return batches


class Batches(td.IterableDataset):
    def __iter__(self):
        return zip(X.split(3), Y.split(3), strict=True)


LABELLED = {
    "data set of batches": Batches,
    "lists of indices": lambda: td.DataLoader(
        PAIRS, None, sampler=td.BatchSampler(td.RandomSampler(PAIRS), 4, drop_last=True)
    ),
    "tensors": lambda: (X, Y),
    "arrays": lambda: [X.numpy(), Y.numpy()],
    "lists": lambda: (X.tolist(), Y.tolist()),
    "pandas": lambda: (pd.DataFrame(X.numpy()), pd.Series(Y.numpy(), index=range(5, 15))),
    "dictionary": lambda: {"x": X, "label": Y},
    "dictionary and labels": lambda: ({"x": X}, Y),
    "dataset": lambda: PAIRS,
    "samples": lambda: [{"x": x, "label": int(y)} for x, y in PAIRS],
    "records": lambda: [{"x": x.tolist(), "label": y, "words": ["a"] * y} for x, y in PAIRS],
    "iterable dataset": Stream,
    "two batches": lambda: [(X[:6], Y[:6]), (X[6:], Y[6:])],
    "two batches in a tuple": lambda: ((X[:6], Y[:6]), (X[6:], Y[6:])),
    "generator": lambda: ({"x": X[i : i + 1], "labels": Y[i : i + 1]} for i in range(10)),
    "loader": lambda: td.DataLoader(PAIRS, 3),
    "shuffled": lambda: td.DataLoader(PAIRS, 3, shuffle=True, drop_last=True),
    "weighted": lambda: td.DataLoader(PAIRS, 3, sampler=td.WeightedRandomSampler([1] * 10, 4)),
    "buckets": lambda: td.DataLoader(PAIRS, batch_sampler=[[9, 0, 1], [8, 7, 2, 3], [6, 5, 4]]),
    "dropping stream": lambda: td.DataLoader(Stream(), 4, drop_last=True),
}


@pytest.mark.parametrize("form", LABELLED)
def test_labelled_data_arrives_whole_and_in_order(form):
    batches = read(LABELLED[form]())
    np.testing.assert_array_equal(np.concatenate([batch.labels for batch in batches]), Y)
    assert Data(LABELLED[form]()).total in (None, 10)


@pytest.mark.parametrize(
    "data",
    [X, X.tolist(), {"x": X}, X.split(5), [X], td.TensorDataset(X), td.DataLoader(X, 3, True)],
)
def test_unlabelled_data(data):
    assert all(batch.labels is None for batch in read(data))


@pytest.mark.parametrize(
    ("sampler", "rows"),
    [
        (td.SubsetRandomSampler([7, 2, 5]), [2, 5, 7]),
        (td.WeightedRandomSampler([0, 0, 1, 0, 0, 3, 0, 1, 0, 0], 20), [2, 5, 7]),
        (td.RandomSampler(range(3)), [0, 1, 2]),
    ],
)
def test_a_loader_over_part_of_a_data_set_keeps_its_indices(sampler, rows):
    batches = list(Data(td.DataLoader(PAIRS, 2, sampler=sampler)))
    assert np.concatenate([batch.ids for batch in batches]).tolist() == rows
    assert torch.equal(torch.cat([batch.inputs for batch in batches]), X[rows])


TOKENS = torch.arange(2, 22).reshape(4, 5)


@pytest.mark.parametrize(
    ("pair", "labelled"),
    [
        ([torch.ones(4, 3, 8, 8), torch.ones(4, 3, 6, 6)], False),
        ([TOKENS, TOKENS[:, :3]], False),
        ((X[:, :1], Y[:, None]), True),
        ((TOKENS, Y[:4, None]), True),
    ],
)
def test_two_arrays_are_two_batches_or_inputs_and_labels(pair, labelled):
    batches = list(Data(pair))
    assert [batch.labels is not None for batch in batches] == ([True] if labelled else [False] * 2)


def test_a_dictionary_keeps_every_input():
    (batch,) = Data({"ids": TOKENS, "mask": TOKENS > 3})
    assert (list(batch.inputs), batch.ids) == (["ids", "mask"], None)
    (batch,) = Data([{"x": x, "lengths": y + 1, "label": y} for x, y in PAIRS])
    assert batch.inputs["lengths"].tolist() == (Y + 1).tolist()


def test_an_index_does_not_stand_in_for_the_image():
    class Reader(nn.Module):
        def forward(self, batch):
            return batch["image"]

    np.testing.assert_array_equal(lk.capture(Reader(), {"image": X, "index": Y}).outputs, X)


def test_ids_and_originals_travel_beside_the_inputs():
    names = [f"n{i}" for i in range(10)]
    for batches in (
        read({"x": X, "id": names, "text": names}),
        read({"x": X, "text": names}, ids=names),
    ):
        assert list(batches[1].ids) == batches[1].originals["text"] == names[4:8]


def test_only_what_the_model_takes_reaches_it():
    model = nn.Identity()
    for batch in ({"x": X, "image": -X, "text": ["a"] * 10}, {"image": X}, {"input": X, "row": Y}):
        np.testing.assert_array_equal(lk.capture(model, batch).outputs, X)


def test_several_positional_inputs():
    model = nn.Bilinear(3, 3, 2)
    for labels in (Y, None):
        outputs = lk.capture(model, ((X, -X), labels)).outputs
        np.testing.assert_allclose(outputs, model(X, -X).detach(), 1e-5)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, Y[:9]), "10 samples but 9 labels"),
        ({"a": X, "b": X[:3]}, "lengths are 10, 3"),
        ("train.csv", "Data must be"),
        (None, "Data must be"),
        (["a text", "another", "a third"], "Tokenise"),
        ({"text": ["a text"]}, "Tokenise"),
        (td.TensorDataset(X, X, Y), "3 parts"),
        ((TOKENS, (TOKENS > 3).long()), "several inputs"),
        (((TOKENS, TOKENS > 3),), "several inputs"),
        ([(X[0], 0), (X[0, :2], 1), (X[0], 0)], "cannot share a batch"),
        (iter([]), "no samples"),
        (X[:0], "no samples"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(lk.Error, match=message):
        lk.capture(nn.Identity(), data)

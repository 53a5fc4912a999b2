import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils import data as td

import layerknn as lk
from layerknn.data.streams import Data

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


class Halving(td.DataLoader):
    def __init__(self, data, divisor, **options):
        super().__init__(data, 3, **options)
        self.divisor = divisor

    def __iter__(self):
        return ((x / self.divisor, y) for x, y in super().__iter__())


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "drop_last": True}])
def test_a_loader_subclass_keeps_its_own_iteration(options):
    loader = Halving(td.TensorDataset(2 * X, Y), 2, **options)
    read(loader)
    assert loader.drop_last == bool(options)


def test_a_loader_that_wraps_another_is_put_in_order():
    from accelerate.data_loader import prepare_data_loader

    shuffled = td.DataLoader(td.TensorDataset(X, Y), 2, shuffle=True)
    read(prepare_data_loader(shuffled, num_processes=1, process_index=0))


def test_a_loader_that_shuffles_by_itself_is_refused():
    class Own(td.DataLoader):
        def __iter__(self):
            return iter(td.DataLoader(self.dataset, 2, shuffle=True))

    with pytest.raises(lk.Error, match="This Own shuffles"):
        Data(Own(td.TensorDataset(X, Y), 2, shuffle=True))


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("listed", [["attention_mask"], ["attention_mask", "input_ids"]])
def test_lists_that_a_loader_turns_inside_out_are_inputs(size, listed):
    tokens = torch.arange(2, 27).reshape(5, 5)
    given = {"input_ids": tokens, "attention_mask": (tokens % 3 > 0).long()}
    rows = [
        {key: x[i].tolist() if key in listed else x[i] for key, x in given.items()} | {"label": 0}
        for i in range(5)
    ]
    batches = list(Data(td.DataLoader(rows, size)))
    for key, expected in given.items():
        np.testing.assert_array_equal(np.concatenate([b.inputs[key] for b in batches]), expected)


def test_a_list_of_arrays_is_read_by_the_number_of_samples():
    mask = TOKENS % 3 > 0
    for listed in (list(mask), list(mask.T)):
        (batch,) = Data({"x": TOKENS, "mask": listed, "size": [Y[:4], Y[:4]]})
        assert list(batch.inputs) == ["x", "mask"]
        np.testing.assert_array_equal(batch.inputs["mask"], mask)
    with pytest.raises(lk.Error, match="samples or positions"):
        Data({"x": TOKENS[:, :4], "mask": list(mask[:, :4])})


def test_nested_arrays_are_not_dropped_in_silence():
    with pytest.warns(UserWarning, match='under "more" do not reach'):
        Data({"x": X, "more": {"mask": X > 3}, "about": {"row": Y}})


def test_truth_values_and_nullable_columns_are_numbers():
    frame = pd.DataFrame({"a": [0.5, 2], "b": [True, False], "c": pd.array([3, None], "Int64")})
    (batch,) = Data(frame)
    np.testing.assert_array_equal(batch.inputs, [[0.5, 1, 3], [2, 0, np.nan]])
    with pytest.raises(lk.Error, match='columns "d" hold other values'):
        list(Data(frame.assign(d=["x", "y"])))


@pytest.mark.parametrize("form", ["pair", "batches", "dataset"])
def test_one_hot_labels_of_the_inputs_shape_are_labels(form):
    inputs = X[:, None] if form == "dataset" else X
    pair = inputs, torch.eye(3)[Y]
    data = {"pair": pair, "batches": [pair], "dataset": td.TensorDataset(*pair)}[form]
    batches = list(Data(data))
    np.testing.assert_array_equal(np.concatenate([b.inputs for b in batches]), inputs)
    np.testing.assert_array_equal(np.concatenate([b.labels for b in batches]).argmax(1), Y)


TEXTS = ["one", "two", "three", "four"]


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize(
    "form",
    [
        lambda texts, labels: (texts, labels),
        lambda texts, labels: [texts, labels],
        lambda texts, labels: (pd.Series(texts), pd.Series(labels, dtype="category")),
        lambda texts, labels: list(zip(texts, labels, strict=True)),
        lambda texts, labels: zip(texts, labels, strict=True),
        lambda texts, labels: td.DataLoader(list(zip(texts, labels, strict=True)), 2),
        lambda texts, labels: pd.DataFrame({"text": texts, "label": labels}),
        lambda texts, labels: [{"text": x, "label": y} for x, y in zip(texts, labels, strict=True)],
    ],
)
def test_raw_texts_with_names_as_labels(form, count):
    texts, labels = TEXTS[:count], list("abab")[:count]
    batches = list(Data(form(texts, labels), 3).raw())
    assert [text for batch in batches for text in batch.originals["text"]] == texts
    assert [label for batch in batches for label in batch.labels] == labels

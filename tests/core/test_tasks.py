"""Labels of several parts, in every form that Python programs give them."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import layerknn as lk
from layerknn.core import parts, spans, tasks
from layerknn.core.classes import Classes
from layerknn.core.parts import Part
from layerknn.data.previews import Previewer, original_of
from layerknn.data.streams import Data

NAMES = ["bug", "pay, late", "ui"]
TAGS = tasks.task_of(Classes(3, NAMES, task="multilabel"))
TYPES = tasks.task_of(Classes(2, ["PER", "LOC"], task="entities"))
Y = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0], [1, 1, 1], [0, 0, 1]])
X = np.random.default_rng(0).normal(size=(5, 4))
TEXTS = [f"ticket {x}" for x in range(5)]
INDICES = [np.flatnonzero(row).tolist() for row in Y]
NAMED = [[NAMES[x] for x in row] for row in INDICES]
FRAME = pd.DataFrame(Y, columns=NAMES)[NAMES[::-1]]


def read(task, data, told=None):
    """The public form of the labels, and the texts, as batches of two carry them."""
    batches = list(Data(data, 2, task=told).raw())
    labels = [task.read(x.labels, len(x), x.originals.get("text")) for x in batches]
    texts = [text for x in batches for text in x.originals.get("text", ())]
    return task.public(np.concatenate(labels)), texts


class Rows:
    """A data set, which may describe its columns as Hugging Face's do."""

    def __init__(self, rows, **features):
        self.rows, self.features = list(rows), features

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


@pytest.mark.parametrize(
    "inputs",
    [X, X[:, :3], X > 0, X.tolist(), TEXTS, pd.DataFrame(X), scipy.sparse.csr_matrix(X)],
    ids=lambda x: type(x).__name__,
)
def test_tags_are_read_in_every_form_beside_any_inputs(inputs):
    forms = [Y, Y.astype(bool), Y.astype(float), Y.tolist(), scipy.sparse.csr_matrix(Y), FRAME]
    forms += [INDICES, NAMED, list(map(set, NAMED)), list(map(tuple, INDICES)), pd.Series(NAMED)]
    forms += [list(map(np.array, INDICES)), ["; ".join(row) for row in NAMED], FRAME.astype(bool)]
    for labels in forms:
        assert (read(TAGS, (inputs, labels))[0] == Y).all(), labels


@pytest.mark.parametrize("labels", [list(Y), Y.tolist(), INDICES, NAMED, list(map(set, NAMED))])
def test_tags_are_read_from_samples_and_batches(labels):
    for start in range(5):  # The first sample decides how the others are read.
        order = np.roll(range(5), -start)
        own = [labels[x] for x in order]
        for data in (
            Rows(zip(X, own, strict=True)),
            list(zip(TEXTS, own, strict=True)),
            Rows({"x": x, "labels": y} for x, y in zip(X, own, strict=True)),
            [{"text": x, "labels": y} for x, y in zip(TEXTS, own, strict=True)],
            {"text": TEXTS, "labels": own},
            pd.DataFrame({"text": TEXTS, "labels": own}),
            [(X[:3], own[:3]), (X[3:], own[3:])],
            iter([{"text": TEXTS[:2], "labels": own[:2]}, {"text": TEXTS[2:], "labels": own[2:]}]),
        ):
            assert (read(TAGS, data)[0] == Y[order]).all(), data


def test_torch_data_sets_and_loaders_carry_tags_and_words():
    torch = pytest.importorskip("torch")
    data = torch.utils.data
    images = data.TensorDataset(torch.ones(5, 3, 2, 2), torch.tensor(Y).float())
    listed = [{"x": x, "labels": y} for x, y in zip(X, Y.tolist(), strict=True)]
    ragged = list(zip(TEXTS, NAMED, strict=True))
    for given_ in (
        images,
        data.DataLoader(images, 3, shuffle=True),
        data.DataLoader(listed, 3),
        data.DataLoader(ragged, 1),
        data.DataLoader(ragged, 2, collate_fn=lambda rows: tuple(zip(*rows, strict=True))),
    ):
        assert (read(TAGS, given_)[0] == Y).all()
    for rows in (zip(WORDS, BIO, strict=True), zip(JOINED, SPANS, strict=True)):
        assert read(TYPES, data.DataLoader(list(rows), 1)) == (SPANS, JOINED)


def test_two_classes_tell_flags_from_indices_by_the_other_rows():
    task = tasks.task_of(Classes(2, task="multilabel"))
    assert read(task, (TEXTS[:3], [[1], [], [0, 1]]))[0].tolist() == [[0, 1], [0, 0], [1, 1]]
    assert read(task, (TEXTS[:3], [[1, 1], [0, 0], [0, 1]]))[0].tolist() == [[1, 1], [0, 0], [0, 1]]
    # The last batch of a stream, or one cell, does not show what the other rows are like.
    with pytest.raises(lk.Error, match="Sample 0: with two tags"):
        read(task, Rows(zip(TEXTS, [[1], [], [0, 1]], strict=False)))
    for cell in ("[1]", "1,1"):
        with pytest.raises(lk.Error, match="with two tags"):
            task.one(cell)
    assert read(task, Rows(zip(TEXTS, [{1}, {0}, {0, 1}], strict=False)))[0][2].all()


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([["bug"], ["bgu"]], 'Sample 1: the tag "bgu" is not one'),
        ([["bug"], None], "Sample 1: the label is missing"),
        ([[0], [lk.UNKNOWN]], "Sample 1: the tag -2"),
        (np.array([[1, 0, 0, 1]] * 2), "neither a list of tags nor a zero or one"),
        (np.array([[0.9, 0.1, 0.0]] * 2), "neither a list of tags nor a zero or one"),
        (FRAME.iloc[:2, :2], 'no column for class "bug"'),
        (FRAME[:2].assign(ui=[1, np.nan]), 'Sample 1: "ui" must be 0 or 1'),
        ([["bug"]], "2 samples but 1 labels"),
    ],
)
def test_odd_tags_are_refused_with_their_row(labels, message):
    with pytest.raises(lk.Error, match=message):
        TAGS.read(labels, 2)


WORDS = [["Zoë", "Ba\u0308r", "🙂", "in", "東京", "Rome"], ["nothing", "here"], ["Al", "Bo"]]
JOINED = [" ".join(words) for words in WORDS]
BIO = [["B-PER", "I-PER", "O", "O", "B-LOC", "B-LOC"], ["O", "O"], ["B-PER", "B-PER"]]
SPANS = [[(0, 8, "PER"), (14, 16, "LOC"), (17, 21, "LOC")], [], [(0, 2, "PER"), (3, 5, "PER")]]


@pytest.mark.parametrize(
    "spell",
    [
        lambda *span: list(span),
        lambda s, e, t: {"entity_group": t, "start": np.int64(s), "end": e, "score": 0.9},
        lambda s, e, t: {"start": s, "end": e, "token_start": 0, "label": t},
        lambda s, e, t: {"id": 1, "label": t, "start_offset": s, "end_offset": e},
        lambda s, e, t: {"type": "labels", "value": {"start": s, "end": e, "labels": [t]}},
    ],
)
def test_spans_are_read_as_tools_write_them(spell):
    labels = [[spell(*span) for span in spans] for spans in SPANS]
    for data in (
        (JOINED, labels),
        (WORDS, labels),
        [(x, {"entities": y}) for x, y in zip(JOINED, labels, strict=True)],
        [{"text": x, "spans": y} for x, y in zip(JOINED, labels, strict=True)],
        pd.DataFrame({"text": JOINED, "entities": labels}),
    ):
        assert read(TYPES, data) == (SPANS, JOINED)


@pytest.mark.parametrize(
    "tags",
    [
        BIO,
        [["I-PER", "I-PER", "O", "O", "I-LOC", "B-LOC"], ["O", "O"], ["I-PER", "B-PER"]],
        [["B-PER", "E-PER", "O", "O", "S-LOC", "S-LOC"], ["O", "O"], ["S-PER", "S-PER"]],
        [["B-PER", "L-PER", "O", "O", "U-LOC", "U-LOC"], ["O", "O"], ["U-PER", "U-PER"]],
    ],
)
def test_words_with_tags_become_texts_with_spans(tags):
    names = ["O", *sorted({tag for row in tags for tag in row} - {"O"})]
    feature = type("List", (), {"feature": type("ClassLabel", (), {"names": names})})
    numbered = [[names.index(tag) for tag in row] for row in tags]
    rows = [{"tokens": x, "pos": y, "ner_tags": y} for x, y in zip(WORDS, numbered, strict=True)]
    for data in (
        (WORDS, tags),
        (JOINED, tags),
        list(zip(WORDS, tags, strict=True)),
        [(WORDS[:2], tags[:2]), (WORDS[2:], tags[2:])],
        {"tokens": WORDS, "ner_tags": tags},
        pd.DataFrame({"tokens": WORDS, "ner_tags": tags}),
        [{"tokens": x, "ner_tags": y} for x, y in zip(WORDS, tags, strict=True)],
        Rows(rows, ner_tags=feature),
    ):
        assert read(TYPES, data) == read(TYPES, data, "entities") == (SPANS, JOINED), data
    for data in ((WORDS[:2], tags[:2]), list(zip(WORDS[:2], tags, strict=False))):
        assert read(TYPES, data) == read(TYPES, data, "entities") == (SPANS[:2], JOINED[:2])
    with pytest.raises(lk.Error, match="Sample 0: the tags are numbers"):
        read(TYPES, rows, "entities")


def test_bare_types_are_the_io_scheme():
    data = ([["Al", "Bo", "in", "Rome"]], [["PER", "PER", "O", "LOC"]])
    assert read(TYPES, data, "entities")[0] == [[(0, 5, "PER"), (9, 13, "LOC")]]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_unlabelled_words_are_texts_for_entities_only(count):
    words = WORDS[:count]
    for data in (words, (words, None), {"tokens": words}, [{"tokens": x} for x in words]):
        (batch,) = Data(data, task="entities").raw()
        assert (batch.originals["text"], batch.labels) == (JOINED[:count], None)
    assert [x.inputs for x in Data(WORDS, task="single").raw()] == WORDS


def test_offsets_in_utf16_units_are_put_right_by_their_quote():
    label = [{"start": 15, "end": 17, "text": "東京", "labels": ["LOC"]}]
    assert TYPES.one(label, JOINED[0]) == {Part(14, 16, 1)}


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ([(0, 4, "PER"), (3, 5, "LOC")], "overlap"),
        ([(0, 2, "PER"), (0, 2, "LOC")], "overlap"),
        ([(3, 6, "PER")], "outside its text, which has 5"),
        ([(-1, 2, "PER")], "outside"),
        ([(2, 2, "PER")], "is empty"),
        ([(2, 3, "PER")], "is empty"),
        ([(0, 2, "ORG")], 'the type "ORG" is not one'),
        ([(0.5, 2, "PER")], "is no entity"),
        (["O"], "2 words but 1 tags"),
        ([{"start": 0, "end": 2, "text": "Bo", "label": "PER"}], "quotes 'Bo'"),
        (None, "give an empty list"),
        ("PER: Cy", "has no 'Cy'"),
        ("Al", "Write a type, a colon"),
    ],
)
def test_odd_entities_are_refused_with_their_row(label, message):
    with pytest.raises(lk.Error, match=f"Sample 1: .*{message}"):
        TYPES.read([[], label], 2, ["x", "Al Bo"])


def test_spaces_around_an_entity_are_no_part_of_it():
    assert TYPES.one([(0, 3, "PER"), (2, 7, "LOC")], "Al Bo\n ") == {Part(0, 2, 0), Part(3, 5, 1)}


def test_a_queued_text_is_kept_whole_and_unchanged():
    text = " e\u0301\r\n🙂 " * 5_000
    (batch,) = Data(["x", text], task="entities").raw()
    assert original_of(Previewer(None), batch, 1).source == text


def test_people_can_type_entities():
    text = "US and USA: Paris, or Paris"
    label = TYPES.one(" per:US ;\nLOC: Paris #2;", text)
    assert label == {Part(0, 2, 0), Part(22, 27, 1)}
    assert TYPES.cell(label, text) == "PER: US; LOC: Paris #2"
    with pytest.raises(lk.Error, match="'Paris' in 2 places"):
        TYPES.one("LOC: Paris", text)


@pytest.mark.parametrize("typed", ["Zürich", "Zu\u0308rich"])
@pytest.mark.parametrize("own", ["Zürich", "Zu\u0308rich"])
def test_a_mention_is_found_however_its_accents_are_composed(typed, own):
    assert TYPES.one(f"LOC: {typed}", f"in {own} now") == {Part(3, 3 + len(own), 1)}


def test_a_text_is_searched_once_for_words_that_it_has_often(monkeypatch):
    searched, search = [], spans._places
    monkeypatch.setattr(spans, "_places", lambda x, text: searched.append(x) or search(x, text))
    label = frozenset(Part(4 * x, 4 * x + 3, 0) for x in range(50))
    assert TYPES.cell(label, "Bob " * 50).endswith("PER: Bob #50")
    assert searched == ["Bob", "Bob"]  # To write the cell, and to read it back.


def test_entities_are_read_as_pandas_saves_a_parquet_files_arrays():
    text = "Al } { Bo"
    each = [(0, 6, "PER"), (7, 9, "LOC")]
    objects = [{"start": x, "end": y, "label": kind, "text": text[x:y]} for x, y, kind in each]
    assert TYPES.one(str(np.array(objects)), text) == TYPES.one(each, text)


ODD = st.text('ab ;,|:#"\\\r\n[]()01é🙂', max_size=12)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(ODD, st.sets(st.integers(0, 12)), st.sampled_from(["LOC", "a: b", "none", "1", "x;y"]))
def test_any_label_is_read_back_from_its_cell_and_its_json(text, cuts, name):
    cuts = sorted(x for x in cuts if x <= len(text))
    pairs = enumerate(pairwise(cuts))
    spans = frozenset(Part(*x, i % 2) for i, x in pairs if (y := text[slice(*x)]) == y.strip())
    for kind, label in (("entities", spans), ("multilabel", parts.tagged(x % 3 for x in cuts))):
        task = tasks.task_of(Classes(3, ["x", name, "y"], task=kind))
        assert task.one(task.cell(label, text), text) == label
        assert task.one(task.cell(label)) == task.one(task.to_json(label)) == label


@pytest.mark.parametrize("count", [2, 3, 5])
def test_tags_without_names_are_read_back(count):
    task = tasks.task_of(Classes(count, task="multilabel"))
    for kinds in ([], [0], [0, 1], range(count)):
        label = parts.tagged(kinds)
        assert task.one(task.cell(label)) == task.one(task.to_json(label)) == label
    assert task.one("1,0") == parts.tagged([0, 1])


def test_words_tags_and_parts_convert_both_ways():
    spans = np.array([[0, 2], [3, 5], [6, 8], [9, 11]])
    label = frozenset([Part(0, 5, 1), Part(6, 8, 1)])
    assert parts.to_tags(label, spans).tolist() == [3, 4, 3, 0]
    assert parts.from_tags(np.array([3, 4, 3, 0]), spans) == label
    assert parts.from_tags(np.array([0, 2, 4, 4]), spans) == {Part(3, 5, 0), Part(6, 11, 1)}


def test_a_miss_is_a_true_part_that_the_answer_lacks():
    truth = TYPES.read([[(0, 2, "PER")]] * 3 + [[(0, 2, "LOC")]], 4)
    answer = TYPES.read([[(0, 2, "PER"), (3, 4, "PER")], [(0, 3, "PER")], [], []], 4)
    answer[2] = lk.UNKNOWN
    assert TYPES.has(truth, [0]).tolist() == [True, True, True, False]
    assert TYPES.misses(truth, answer, [0]).tolist() == [False, True, True, False]


def test_the_labels_or_the_model_settle_the_task():
    for labels in (Y, FRAME, NAMED, INDICES):
        assert tasks.settled(labels) == "multilabel"
    assert tasks.settled(SPANS) == tasks.settled(BIO) == "entities"
    assert tasks.settled(["a", "b"]) == tasks.settled(["[0, 5]"], model=["single"]) == "single"
    assert tasks.settled(np.eye(3), model=["multilabel"]) == "multilabel"
    with pytest.raises(lk.Error, match='task="single" or task="multilabel"'):
        tasks.settled(np.eye(3))
    with pytest.raises(lk.Error, match="but the model's is"):
        tasks.settled(SPANS, model=["single"])
    with pytest.raises(lk.Error, match=r'Sample 0 has .* task="multilabel"'):
        Classes(3, NAMES).indices(NAMED, 5)

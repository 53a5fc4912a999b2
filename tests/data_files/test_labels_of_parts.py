"""Tags and entities in data files."""

import csv
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import layerknn as lk
from layerknn.core import tasks
from layerknn.core.classes import Classes
from layerknn.data.files import Intake
from layerknn.data.settings import Settings
from layerknn.data.tables import writers

NAMES = ["bug", "pay, late", "ui"]
TAGS, TYPES = Classes(3, NAMES, task="multilabel"), Classes(2, ["LOC", "PER"], task="entities")
Y = [[1, 0, 1], [0, 0, 0], [0, 1, 1]]
NAMED = [["bug", "ui"], [], ["pay, late", "ui"]]
TEXTS = ["one", "two", "three"]
WORDS = [["#Zoë", "Ba\u0308r", "🙂", '"', "東京"], ["#", "7", ","]]
BIO = [["B-PER", "I-PER", "O", "O", "B-LOC"], ["O", "O", "O"]]
JOINED, SPANS = [" ".join(x) for x in WORDS], [[(0, 9, "PER"), (14, 16, "LOC")], []]


def opened(path, task, classes=None, labelled=True):
    return lk.Files(path)._read(Settings(), Intake(task=task, classes=classes), labelled, 2)


def read(path, classes, told=True, labelled=True):
    """The labels in their public form, and the texts."""
    found = opened(path, classes.task, classes, labelled) if told else opened(path, None)
    batches = list(found.labelled_by(classes))
    texts = [text for x in batches for text in x.originals.get("text", ())]
    if batches[0].labels is None:
        return None, texts
    labels = tasks.task_of(classes).public(np.concatenate([x.labels for x in batches]))
    return labels.tolist() if classes is TAGS else labels, texts


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        path = tmp_path / name
        if isinstance(content, str):
            path.write_bytes(content.encode())
        elif name.endswith(".parquet"):
            pd.DataFrame(content).to_parquet(path)
        else:
            writers.write([pd.DataFrame(content)], path)
        return path

    return save


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl", "parquet"])
def test_tags_are_read_from_lists_separated_names_and_columns(saved, suffix):
    columns = [NAMED, [[0, 2], [], [1, 2]], Y, list(map(str, NAMED))]
    columns += [[str(np.array(x)) for x in NAMED], ["0,2", "", "2,1"], ["bug;ui", "(none)", "1;2"]]
    columns += [[mark.join(x) for x in NAMED] for mark in (",", ", ", ";", " | ")]
    tables = [{"labels": x} for x in columns] + [{"tags": NAMED}]
    for yes, no in ((1, 0), ("1.000e+00", "0,0"), (True, False), ("x", "")):
        tables += [{x.upper(): [yes if y[i] else no for y in Y] for i, x in enumerate(NAMES)}]
    for table in tables:
        path = saved(f"a.{suffix}", {**dict(reversed(table.items())), "text": TEXTS})
        assert read(path, TAGS) == (Y, TEXTS), table


def test_the_labels_name_the_classes(saved):
    for table in ({"label": NAMED}, {"label": [";".join(x) for x in NAMED]}):
        found = opened(saved("a.csv", {"text": TEXTS, **table}), "multilabel")
        assert found.class_names("multilabel") == NAMES
    path = saved("a.csv", "id,text,ui,bug,stars\n0,one,1,0,4\n1,two,1,1,1\n")
    assert opened(path, None).class_names("multilabel") == ["ui", "bug"]
    path = saved("a.csv", 'text,label\none,"0,2"\ntwo,1\n')
    assert opened(path, "multilabel").class_names("multilabel") is None


def test_columns_of_tags_are_no_features(saved, tmp_path):
    path = saved("a.csv", {"age": [1, 2, 3], **dict(zip(NAMES, np.transpose(Y), strict=True))})
    assert opened(path, "multilabel", TAGS).samples.features == ["age"]
    np.savez(tmp_path / "a.npz", x=np.ones((3, 2)), y=Y)
    assert read(path, TAGS)[0] == read(tmp_path / "a.npz", TAGS)[0] == Y


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\none,[]\ntwo,\n", "row 3: the label is empty"),
        ("text,label\none,\ntwo,\n", "row 2: the label is empty"),
        ("text,label\none,bug\ntwo,ui;bgu\n", 'row 3: the tag "bgu" is not one'),
        ('text,bug,"pay, late",ui\none,1,0,0\ntwo,,1,0\n', 'row 3: the column "bug" has ""'),
        ('text,bug,"pay, late",ui\none,1,0,-1\n', 'row 2: the column "ui" has "-1"'),
        ("text,bug,ui\none,1,0\n", 'a column for each tag but "pay, late"'),
    ],
)
def test_missing_and_odd_tags_are_refused(saved, content, message):
    with pytest.raises(lk.Error, match=message):
        read(saved("a.csv", content), TAGS)


def test_tags_are_optional_where_labels_are(saved):
    for content in ("text\none\n", "text,label\none,\n", 'text,bug,"pay, late",ui\none,,,\n'):
        assert read(saved("a.csv", content), TAGS, labelled=None) == (None, ["one"])


def conll(line, gap="\n", head=""):
    texts = (enumerate(zip(*x, strict=True), 1) for x in zip(WORDS, BIO, strict=True))
    return head + gap.join("".join(line.format(i, *x) for i, x in text) for text in texts)


@pytest.mark.parametrize("name", ["a.conll", "a.txt", "a.tsv", "a.annotated"])
def test_conll_files_are_read_as_people_save_them(saved, name):
    for content in (
        conll("{1}\t{2}\n"),
        conll("{1}\t{2}\n", "\t\n").rstrip(),
        conll("{1}  {2} \r\n", " \r\n\r\n", "\ufeff"),
        conll("{1} NN B-NP {2}\n", head="-DOCSTART- -X- -X- O\n\n# sent_id = 1\n"),
        conll("{0}\t{1}\t{2}\tO\n", "\n# text = a b\n", "#\thttp\t[2009]\n"),
        conll("{1}\t{2}\n", head="word\ttag\n"),
    ):
        path = saved(name, content)
        assert read(path, TYPES) == read(path, TYPES, told=False) == (SPANS, JOINED), content
        assert opened(path, None).class_names("entities") == ["LOC", "PER"]
    assert read(saved(name, conll("{1}\n")), TYPES, labelled=None) == (None, JOINED)


@pytest.mark.parametrize(
    ("line", "message"),
    [("Rome", "row 4: it has 1 column,"), ("a LOC", "row 4: 'LOC' is no tag"), ("a B-X", "row 3")],
)
def test_a_broken_conll_line_is_refused(saved, line, message):
    with pytest.raises(lk.Error, match=message):
        read(saved("a.conll", f"Al B-PER\n\nin O\n{line}\n"), TYPES)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_tables_hold_spans_or_words_with_tags(saved, suffix):
    keyed = [[dict(zip(("start", "end", "label"), x, strict=True)) for x in y] for y in SPANS]
    for table in (
        {"text": JOINED, "spans": keyed},
        {"text": JOINED, "label": list(map(json.dumps, SPANS))},
        {"text": JOINED, "tokens": [[{"text": "a"}]] * 2, "spans": [keyed[0], None]},
        {"tokens": WORDS, "ner_tags": BIO},
        {"text": JOINED, "tokens": WORDS, "tags": BIO},
    ):
        path = saved(f"a.{suffix}", table)
        assert read(path, TYPES) == read(path, TYPES, told=False) == (SPANS, JOINED), table
        assert read(path, TYPES, labelled=False) == (None, JOINED)
    path = saved(f"a.{suffix}", {"text": JOINED, "label": ["PER: #Zoë Ba\u0308r; LOC: 東京", ""]})
    assert read(path, TYPES)[0] == SPANS


def test_numbered_tags_need_their_names(saved, tmp_path):
    table = {"tokens": [["in", "Rome"]], "ner_tags": [[0, 1]]}
    with pytest.raises(lk.Error, match="row 1: the tags are numbers"):
        read(saved("a.jsonl", table), TYPES, told=False)
    notes = {"info": {"features": {"ner_tags": {"feature": {"names": ["O", "B-LOC"]}}}}}
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table(table, metadata={"huggingface": json.dumps(notes)}), path)
    assert read(path, TYPES, told=False) == ([[(3, 7, "LOC")]], ["in Rome"])


def test_no_reader_changes_a_text_that_spans_point_into(saved, tmp_path):
    text = " a\r\nb\r\ufeffc\n e\u0301 Rome\t "
    spans = [[text.index("Rome"), text.index("Rome") + 4, "LOC"]]
    with (tmp_path / "crlf.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text", "label"], [text, json.dumps(spans)]])
    table = {"text": [text], "label": [json.dumps(spans)]}
    others = [saved(f"a.{suffix}", table) for suffix in ("csv", "jsonl", "parquet", "xlsx")]
    for path in (tmp_path / "crlf.csv", *others):
        assert read(path, TYPES, told=False) == ([[tuple(spans[0])]], [text]), path


def test_bad_spans_are_refused_with_their_row(saved):
    path = saved("a.jsonl", {"text": ["Al", "Bo"], "label": [[], [[0, 3, "PER"]]]})
    with pytest.raises(lk.Error, match=r"a.jsonl, row 2: the entity .* lies outside"):
        read(path, TYPES)
    record = {"text": ["Al"], "spans": [[]], "_input_hash": [1], "answer": ["reject"]}
    with pytest.raises(lk.Error, match="row 1: it was not accepted"):
        read(saved("a.jsonl", record), TYPES)

"""Several tags and entities, from files to files."""

import json
import shutil

import pandas as pd
import pytest

import layerknn as lk
from layerknn.core import spans
from layerknn.core.tasks import task_of
from layerknn.detector.examples import examples_of
from tests import toy_tasks as toys


def keywords(texts):
    """A multi-label model: the more of a tag's words a text has, the likelier the tag."""
    counts = [[sum(x in own for x in text.split()) for own in toys.TAGS.values()] for text in texts]
    return pd.DataFrame(counts, columns=list(toys.TAGS)).clip(0.1, 3.9) / 4.1


def save_tags(path, count, seed):
    texts, labels = toys.tickets(count, seed)
    pd.DataFrame({"text": texts, "labels": map("; ".join, labels)}).to_csv(path, index=False)


def save_entities(path, count, seed):
    texts, labels = toys.sentences(count, seed)
    pd.DataFrame({"text": texts, "spans": labels}).to_json(path, orient="records", lines=True)


ENCODER = "--encoder", "tests.toy_tasks:bag"
MODELS = {"multilabel": f"{__name__}:keywords", "entities": "tests.toy_tasks:find_names"}


def code(task):
    """The options that let a command import a run's model and encoder."""
    return "--model", MODELS[task], *ENCODER


@pytest.fixture(scope="module")
def runs(cli, tmp_path_factory):
    found = {}
    for task, save, suffix in (
        ("multilabel", save_tags, "csv"),
        ("entities", save_entities, "jsonl"),
    ):
        folder = tmp_path_factory.mktemp(task)
        train, heldout, new = (folder / f"{x}.{suffix}" for x in ("train", "heldout", "new"))
        for seed, (path, count) in enumerate([(train, 150), (heldout, 200), (new, 12)]):
            save(path, count, seed)
        cli("build", MODELS[task], train, *ENCODER, "--out", folder / "run")
        cli("fit", folder / "run", heldout, *code(task))
        found[task] = folder / "run", new
    return found


@pytest.mark.parametrize("task", ["multilabel", "entities"])
@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_assess_writes_the_answers_and_their_parts(cli, runs, task, suffix, tmp_path):
    (run, new), out, parts = runs[task], tmp_path / f"out.{suffix}", tmp_path / "parts.jsonl"
    said = cli(
        "assess", run, new, "--out", out, "--parts", parts, "--keep", "all", *code(task)
    ).stdout
    assert "The most doubtful" in said
    result = lk.Monitor.open(run, MODELS[task], encoder=toys.bag).assess(lk.Files(new))
    readers = {"csv": pd.read_csv, "parquet": pd.read_parquet, "xlsx": calamine}
    frame, expected = readers[suffix](out), result.to_frame()
    assert [*map(json.loads, frame["answer"])] == json.loads(json.dumps([*expected["answer"]]))
    for cell, answer, text in zip(
        frame["answer_name"], expected["answer"], frame["text"], strict=True
    ):
        own = "; ".join(answer) if task == "multilabel" else spans.mentions(answer, text)
        assert cell == (own or "(none)")
    written, own = pd.read_json(parts, lines=True), result.parts().reset_index()
    assert list(written) == list(own)
    assert written["label"].tolist() == own["label"].tolist()
    assert written["probability"].tolist() == pytest.approx(own["probability"].tolist(), abs=1e-6)


def calamine(path):
    return pd.read_excel(path, engine="calamine")


def test_assess_takes_words_without_tags(cli, runs, tmp_path):
    (tmp_path / "new.conll").write_text("🙂\ndear\nBob\n\nthen\n", encoding="utf-8")
    rows = cli.json("assess", runs["entities"][0], tmp_path / "new.conll", *code("entities"))
    assert [x["prediction"] for x in rows] == [[[7, 10, "PER"]], []]
    assert [x["prediction_name"] for x in rows] == ["PER: Bob", "(none)"]


def test_an_unreadable_row_has_no_answer(cli, runs, tmp_path):
    (tmp_path / "new.csv").write_text("id,text\na,refund the invoice fee\nb,\n")
    rows = cli.json("assess", runs["multilabel"][0], tmp_path / "new.csv", *code("multilabel"))
    assert [x["prediction_name"] for x in rows] == ["billing", ""]
    assert "empty" in rows[1]["problem"]


def test_the_parts_overwrite_no_other_file(cli, runs):
    run, new = runs["multilabel"]
    assert "in use" in cli.refusal("assess", run, new, "--parts", new)
    assert "ending in" in cli.refusal("assess", run, new, "--parts", run / "parts.doc")


@pytest.mark.parametrize("task", ["multilabel", "entities"])
def test_condense_is_refused_by_name(cli, runs, task, tmp_path):
    said = cli.refusal("condense", runs[task][0], "--fraction", 0.5, "--out", tmp_path / "small")
    assert (
        f"condense needs one class for each input, so it does not work with --task {task}" in said
    )


@pytest.mark.parametrize("task", ["multilabel", "entities"])
def test_exported_reviews_build_a_run(runs, task, tmp_path):
    texts, labels = (toys.tickets if task == "multilabel" else toys.sentences)(30, 7)
    texts = [f'{text}\r\n=1;"x"' for text in texts]
    run = shutil.copytree(runs[task][0], tmp_path / "run")
    monitor = lk.Monitor.open(run, MODELS[task], encoder=toys.bag)
    monitor.review(monitor.assess(texts, record=True, spot_check=1.0).records, labels)
    for suffix in ("csv", "xlsx"):
        monitor.write_reviews(path := tmp_path / f"reviews.{suffix}")
        built = lk.Monitor.build(MODELS[task], lk.Files(path), tmp_path / suffix, encoder=toys.bag)
        read = task_of(built.repository._classes).read(labels, len(labels))
        assert examples_of(built.repository).labels.tolist() == read.tolist()


@pytest.mark.parametrize(
    ("task", "label"), [("multilabel", "login; urgent"), ("entities", "B-LOC")]
)
def test_relabel_corrects_a_row(cli, runs, task, label, tmp_path):
    run, path = shutil.copytree(runs[task][0], tmp_path / "run"), tmp_path / "corrections.csv"
    row = lk.Repository.open(run).ids[0]
    path.write_text(f"id,label\n{row},{label}\n")
    assert [cli.json("relabel", run, path)["changed"] for _ in range(2)] == [1, 0]
    path.write_text(f"id,label\n{row},B-ORG\n")
    assert "row 2: the" in cli.refusal("relabel", run, path)

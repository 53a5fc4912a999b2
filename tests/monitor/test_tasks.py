"""Several tags and entities, through the public API."""

import json

import numpy as np
import pandas as pd
import pytest

import layerknn as lk
from layerknn.core.errors import ArgumentError
from layerknn.core.tasks import task_of
from layerknn.detector.examples import examples_of, in_context
from tests import toy_tasks as toys

NAMES = list(toys.TAGS)
TASKS = "tags", "entities"


def data_of(task, count, seed):
    return (toys.tickets if task == "tags" else toys.sentences)(count, seed)


def arguments(task):
    if task == "tags":
        return toys.tag_model(*toys.tickets(300)), {"class_names": NAMES, "encoder": toys.bag}
    return toys.find_names, {"encoder": toys.bag}


def wrong(task, answers, labels):
    if task == "tags":
        return (answers != toys.flags(labels)).any(axis=1)
    return np.array([sorted(x) != sorted(y) for x, y in zip(answers, labels, strict=True)])


# Sentences without a name differ only in a word that the encoder hashes.
pytestmark = pytest.mark.filterwarnings("ignore:.*are duplicates of others")


@pytest.fixture(scope="module")
def monitors(tmp_path_factory):
    found = {}
    for task in TASKS:
        model, options = arguments(task)
        path = tmp_path_factory.mktemp(task) / "run"
        monitor = lk.Monitor.build(model, data_of(task, 300, 0), path, **options)
        found[task] = monitor.fit(data_of(task, 600, 1), max_risk=0.1, answer="corrected")
    return found


@pytest.fixture(scope="module")
def results(monitors):
    return {task: monitors[task].assess(data_of(task, 400, 2)[0]) for task in TASKS}


@pytest.mark.parametrize("task", TASKS)
def test_corrected_answers_keep_the_budget(results, task):
    result, labels = results[task], data_of(task, 400, 2)[1]
    own, corrected = (wrong(task, x, labels) for x in (result.prediction, result.answer))
    assert corrected.mean() < own.mean()
    assert result.accepted.mean() > 0.5
    assert corrected[result.accepted].mean() <= 0.1
    assert result.error_probability.mean() == pytest.approx(own.mean(), abs=0.06)
    assert result.answer_error_probability.mean() == pytest.approx(corrected.mean(), abs=0.06)


def test_the_prediction_is_the_models_own(results):
    texts = data_of("tags", 400, 2)[0]
    model, result = arguments("tags")[0], results["tags"]
    chances = model.predict_proba(texts)
    assert result.prediction.dtype == bool
    assert (result.prediction == model.predict(texts)).all()
    assert result.confidence == pytest.approx(np.maximum(chances, 1 - chances).prod(1), rel=1e-4)
    spans = toys.find_names(data_of("entities", 400, 2)[0])
    assert results["entities"].prediction.tolist() == [[x[:3] for x in own] for own in spans]


def test_parts_have_a_row_for_each_tag(results):
    result = results["tags"][5:8]
    parts = result.parts()
    assert parts.index.tolist() == np.repeat([5, 6, 7], 4).tolist()
    assert parts["label"].tolist() == NAMES * 3
    assert (parts["answer"] == result.answer.ravel()).all()
    assert parts["probability"].to_numpy() == pytest.approx(result.probabilities.ravel())
    assert (parts["error_probability"] <= 0.5).all()
    assert result.to_frame()["answer"].tolist() == [[*np.array(NAMES)[x]] for x in result.answer]


def test_parts_have_a_row_for_each_span(results):
    result, (texts, labels) = results["entities"], data_of("entities", 400, 2)
    parts = result.parts()
    for column in ("prediction", "answer"):
        own = parts[parts[column]]
        listed = [
            (row, *span) for row, spans in enumerate(getattr(result, column)) for span in spans
        ]
        assert list(zip(own.index, own.start, own.end, own.label, strict=True)) == listed
    assert [texts[x.Index][x.start : x.end] for x in parts.itertuples()] == parts.text.tolist()
    assert parts.groupby("id").size().min() >= 3
    true = np.array([(x.start, x.end, x.label) in labels[x.Index] for x in parts.itertuples()])
    assert np.abs(parts["probability"] - true).mean() < 0.08
    assert result.probabilities[0].sum(axis=1) == pytest.approx(1)


@pytest.mark.parametrize("task", TASKS)
def test_any_batching_and_reopening_give_the_same(monitors, results, task, monkeypatch):
    model, options = arguments(task)
    monitor = lk.Monitor.open(monitors[task].repository.path, model, encoder=options.get("encoder"))
    assert monitor.detector._digest == monitors[task].detector._digest
    monkeypatch.setattr("layerknn.monitor.pipeline.BLOCK_ROWS", 32)
    monkeypatch.setattr("layerknn.detector.entities._BLOCK", 500)
    monkeypatch.setattr("layerknn.detector.multilabel._BLOCK", 500)
    blocks, whole = list(monitor.stream(data_of(task, 400, 2)[0][:70])), results[task][:70]
    assert len(blocks) > 1
    doubts = np.concatenate([x.error_probability for x in blocks])
    assert doubts == pytest.approx(whole.error_probability, abs=1e-4)
    assert sum(len(x.parts()) for x in blocks) == len(whole.parts())
    assert len(monitor.assess([]).parts()) == len(monitor.assess([]).to_frame()) == 0


def test_odd_texts_do_not_stop_the_others(monitors):
    result = monitors["entities"].assess(["", None, "🙂 we met dear Bob today", "  "])
    assert result.prediction.tolist() == [[], [], [(14, 17, "PER")], []]
    assert (result.problem != "").tolist() == [False, True, False, False]
    assert result.answer_error_probability[[0, 1, 3]].tolist() == [0, 1, 0]
    assert set(result.parts().index) == {2}
    assert [len(x) for x in result.probabilities] == [0, 0, 6, 0]
    assert len(result.to_frame()) == 4
    assert monitors["entities"].assess([""]).answer.tolist() == [[]]
    tagged = monitors["tags"].assess(["invoice refund fee", None])
    assert tagged.prediction.tolist() == [[True, False, False, False], [False] * 4]
    assert tagged.needs_review[1]


@pytest.mark.parametrize("task", TASKS)
def test_training_and_fitting_data_prove_nothing(monitors, task):
    with pytest.raises(ArgumentError, match="training data"):
        monitors[task].calibrate(data_of(task, 300, 0))
    with pytest.raises(ArgumentError, match="used to fit"):
        monitors[task].calibrate(data_of(task, 600, 1))


@pytest.mark.parametrize("task", TASKS)
def test_what_needs_one_class_is_refused_by_name(monitors, task, tmp_path):
    monitor, (model, options) = monitors[task], arguments(task)
    data, path = data_of(task, 30, 3), tmp_path / "run"
    names = {
        "class_names": monitor.repository.class_names,
        "task": monitor.repository._classes.task,
    }
    calls = {
        "class_risk": lambda: monitor.fit(data, class_risk={0: 0.1}),
        "coverage": lambda: monitor.calibrate(data, coverage=0.9),
        "paper": lambda: monitor.fit(data, method="paper"),
        "ask": lambda: lk.Monitor.build(model, data, path, ask=model, **options),
        "from_unlabelled": lambda: lk.Monitor.from_unlabelled(model, data[0], path, **names),
        "Detector": lambda: monitor.detector.assess(
            monitor.assess(data[0]).table, np.ones((30, 4))
        ),
        "add_classes": lambda: monitor.add_classes(["other"]),
        "condense": lambda: monitor.repository.condense(path),
    }
    for name, call in calls.items():
        with pytest.raises(ArgumentError, match=f"{name}.* needs one class"):
            call()
    assert not path.exists()


@pytest.mark.parametrize("task", TASKS)
def test_labelled_data_alone_gives_budgets_by_class_and_segment(task, tmp_path):
    (model, options), (texts, labels) = arguments(task), data_of(task, 500, 4)
    texts[0], labels[0], name = "", [], "login" if task == "tags" else "PER"
    budgets = {"max_risk": None, "class_miss": {name: 0.15}, "segment": ["a", "b"] * 250}
    monitor = lk.Monitor.from_labelled(
        model, (texts, labels), tmp_path / "run", **budgets, **options
    )
    assert f'of class "{name}" are accepted with' in monitor.detector.summary()
    texts, labels = data_of(task, 300, 5)
    result, classes = monitor.assess(texts, segment="a"), monitor.repository._classes
    reader, group = task_of(classes), [classes.index(name)]
    truth = reader.read(labels, len(labels))
    missed = reader.misses(truth, result._answers.answer, group)
    assert result.accepted.mean() > 0.5
    assert (missed & result.accepted).sum() <= 0.15 * reader.has(truth, group).sum()
    assert result._misses(group).clip(0).sum() == pytest.approx(missed.sum(), abs=10)


def test_a_stored_text_is_left_out_whole(monitors):
    repository = monitors["entities"].repository
    examples = examples_of(repository)
    table = repository._leave_one_out(20, examples.positions(["7"]), {}, True)
    assert not np.char.startswith(table.ids, "7#").any()
    texts, labels = data_of("entities", 300, 0)
    assert task_of(repository._classes).public(examples.labels) == labels
    [context] = examples.content(["7"]).parts["contexts"]
    assert in_context(context[0])[1] == texts[7].split()[0]


@pytest.mark.parametrize("task", TASKS)
def test_an_interrupted_build_resumes(monitors, task, tmp_path, monkeypatch):
    (model, options), (texts, labels) = arguments(task), data_of(task, 300, 0)
    monkeypatch.setattr("layerknn.monitor.build.LONGEST_CHECKPOINT_SECONDS", 0)
    append = type(examples_of(monitors[task].repository)).append
    firsts = []

    def failing(self, change, vectors, labels, ids, *rest):
        firsts.append(int(ids[0]))
        if len(firsts) == 3:
            raise KeyboardInterrupt
        append(self, change, vectors, labels, ids, *rest)

    monkeypatch.setattr(type(examples_of(monitors[task].repository)), "append", failing)
    with pytest.raises(KeyboardInterrupt):
        lk.Monitor.build(model, (texts, labels), tmp_path / "run", batch_size=100, **options)
    again = lk.Monitor.build(model, (texts, labels), tmp_path / "run", batch_size=100, **options)
    assert firsts == [0, 100, 200, 200]
    assert (again.repository.ids == monitors[task].repository.ids).all()
    assert (
        examples_of(again.repository).labels == examples_of(monitors[task].repository).labels
    ).all()


@pytest.mark.parametrize("task", TASKS)
def test_stored_labels_can_be_corrected_and_removed(task, tmp_path):
    model, options = arguments(task)
    repository = lk.Monitor.build(
        model, data_of(task, 40, 0), tmp_path / "run", **options
    ).repository
    label = ["login", "urgent"] if task == "tags" else "B-PER"
    repository.relabel(repository.ids[:1], [label])
    repository.remove(repository.ids[-1:])
    repository = lk.Repository.open(repository.path)
    first = task_of(repository._classes).to_json(examples_of(repository).labels[0])
    assert first == label if task == "tags" else first[0][::2] == [0, "PER"]
    assert json.loads((repository.path / "manifest.json").read_text())["version"] == 3


def test_texts_without_words_may_fill_a_batch_and_be_reported_on(tmp_path):
    texts, labels = toys.sentences(64)
    data = [*texts, *[" "] * 64], [*labels, *[[]] * 64]
    monitor = lk.Monitor.from_labelled(toys.find_names, data, tmp_path / "run", toys.bag, None)
    assert monitor.info()["samples"] == 64
    for inputs in ([""], ["dear Bob", " ", None]):
        assert monitor.report(inputs, tmp_path / "report.html").stat().st_size


def test_a_text_is_removed_by_its_own_id(tmp_path):
    ids, data = ["a", "a#0-4", "7"], (["dear you", "in Oslo", "in Lima"], [[], [], [(3, 7, "LOC")]])
    monitor = lk.Monitor.build(toys.find_names, data, tmp_path, ids=ids, encoder=toys.bag)
    monitor.repository.remove([7])
    monitor.repository.remove(["a#0-4"])  # A word's id comes first.
    assert monitor.repository.ids.tolist() == ["a#5-8", "a#0-4#0-2", "a#0-4#3-7"]
    with pytest.raises(lk.Error, match='no rows with the ids "7"'):
        monitor.repository.remove(["a", "7"])


@pytest.mark.filterwarnings("ignore::UserWarning")  # So few samples prove little.
@pytest.mark.parametrize("form", ["frame", "records", "file"])
@pytest.mark.parametrize(
    ("task", "name"), [("entities", "said"), ("entities", "spans"), ("tags", "tags")]
)
def test_a_column_of_answers_is_never_taken_for_the_labels(task, name, form, tmp_path):
    def table(seed, columns):
        texts, labels = data_of(task, 40, seed)
        said = toys.find_names(texts) if task == "entities" else [x[:1] for x in labels]
        frame = pd.DataFrame({"text": texts, name: said, "label": labels})[columns]
        frame.to_json(file := tmp_path / f"{seed}.jsonl", orient="records", lines=True)
        return {"frame": frame, "records": frame.to_dict("records"), "file": lk.Files(file)}[form]

    every, model = ["text", name, "label"], lk.Answers(name)
    how = {"max_risk": 0.9, "segment": ["all"] * 40, "really_unseen": True}
    monitor = lk.Monitor.from_labelled(model, table(0, every), tmp_path / "run", toys.bag, **how)
    examples = examples_of(monitor.repository)
    expected = task_of(examples.classes).read(data_of(task, 40, 0)[1], 40)
    assert examples.labels.tolist() == expected.tolist()
    assert not monitor.fit(table(1, every)).status(table(2, every[:2])).error_rate.labelled

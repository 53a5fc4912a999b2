"""Several tags and entities, from the record to `learn`, through the public API."""

import json
import shutil
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import layerknn as lk
from layerknn.cli import main
from layerknn.core.parts import Part
from layerknn.core.tasks import task_of
from layerknn.detector.examples import examples_of
from layerknn.journal import answers, recorder
from layerknn.journal.queue import Queue
from tests import toy_tasks as toys

TAGS = list(toys.TAGS)
TAG_MODEL = toys.tag_model(*toys.tickets(200))
only_tags, only_entities = (
    pytest.mark.parametrize("desk", [task], indirect=True) for task in ("tags", "entities")
)


def data_of(task, count, seed):
    return (toys.tickets if task == "tags" else toys.sentences)(count, seed)


def built(task, path, /, data=None, **options):
    own = {"encoder": toys.bag} | ({"class_names": TAGS} if task == "tags" else {})
    model = options.pop("model", TAG_MODEL if task == "tags" else toys.find_names)
    return lk.Monitor.build(model, data or data_of(task, 150, 0), path, **own | options)


@dataclass
class Desk:
    """A monitor, and the true label of each record."""

    task: str
    monitor: lk.Monitor

    def __post_init__(self):
        self.truth, self.watched = {}, "urgent" if self.task == "tags" else "PER"

    def record(self, count, seed=2, spot_check=1, data=None):
        texts, labels = data or data_of(self.task, count, seed)
        inputs = {"text": texts, "id": [f"T{seed}-{x}" for x in range(len(texts))]}
        result = self.monitor.assess(inputs, record=True, spot_check=spot_check)
        self.truth |= zip(result.records.tolist(), labels, strict=True)
        return result

    def answer(self):
        records = self.monitor.queue().index
        return self.monitor.review(records, [self.truth[x] for x in records])

    def stored(self):
        """The labels of the records that have become rows."""
        examples = examples_of(self.monitor.repository)
        shown = task_of(examples.classes).to_json
        return {
            abs(int(str(name).removeprefix("review"))): [
                tuple(x) if isinstance(x, list) else x for x in shown(label)
            ]
            for name, label in zip(examples.ids.tolist(), examples.labels, strict=True)
            if str(name).startswith("review-") or (isinstance(name, int) and -(10**9) < name < 0)
        }

    def count(self, table):
        with self.monitor._state.journal.database.reading() as connection:
            return connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0]

    def cli(self, command, *more):
        words = map(str, (command, self.monitor.repository.path, *more))
        return CliRunner().invoke(main, list(words), catch_exceptions=False)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {}
    for task, watched in ("tags", "urgent"), ("entities", "PER"):
        monitor = built(task, tmp_path_factory.mktemp(task) / "run")
        budgets = {"max_risk": 0.15, "class_miss": {watched: 0.2}, "answer": "corrected"}
        found[task] = monitor.fit(data_of(task, 300, 1), k=10, **budgets).repository.path
    return found


@pytest.fixture(params=["tags", "entities"])
def desk(request, folders, tmp_path, monkeypatch):
    task, draw, random = request.param, recorder.draw, np.random.default_rng(0)
    monkeypatch.setattr(recorder, "draw", lambda x, y, _, **z: draw(x, y, random, **z))
    path = shutil.copytree(folders[task], tmp_path / "run")
    model = TAG_MODEL if task == "tags" else toys.find_names
    return Desk(task, lk.Monitor.open(path, model, encoder=toys.bag))


@pytest.mark.both_databases
def test_from_the_record_to_learn_and_back(desk):
    monitor, result = desk.monitor, desk.record(40)
    before, queue = monitor.repository.labels.copy(), monitor.queue().sort_index()
    assert queue["prediction"].tolist() == result.to_frame()["prediction"].tolist()
    assert (queue["alternative"] != queue["prediction"]).all()
    for shown in ("prediction", "second_opinion", "alternative"):
        assert monitor.review(queue.index, queue[shown]).reviews()["label"].equals(queue[shown])
    reviews = monitor.review(list(desk.truth), list(desk.truth.values())).reviews()
    assert reviews["label"].to_dict() == desk.truth

    status = monitor.status()
    errors = (result.to_frame()["answer"].to_numpy() != reviews["label"])[result.accepted]
    assert (status.budgets[0].errors, status.budgets[0].labels) == (errors.sum(), len(errors))
    by_class = status.to_frame("class")["inputs"]
    assert by_class["(none)"] == (queue["prediction"].map(len) == 0).sum()
    assert by_class[desk.watched] == queue["prediction"].map(str).str.contains(desk.watched).sum()
    assert status.to_frame()["inputs"].tolist() == [40]
    assert "_task" not in json.dumps(status.to_dict())
    having = "inputs with a tag" if desk.task == "tags" else "texts with an entity"
    assert f"20% of {having} of {desk.watched} accepted with" in " ".join(str(status).split())

    learnt = monitor.learn().last_learn
    assert (learnt.stored, learnt.held_out, learnt.fitted_on) == (40, 300, 340)
    assert desk.stored() == desk.truth
    changed = next(x for x, label in desk.truth.items() if label)
    assert monitor.review(changed, []).learn().last_learn.corrected == 1
    assert desk.stored() == desk.truth | {changed: []}
    assert monitor.undo_learn() and desk.stored() == desk.truth
    assert desk.record(40, seed=3).accepted.mean() > 0.4
    assert len(monitor.repository) > len(before)


def test_undoing_the_first_learn_keeps_the_held_out_sample(desk):
    monitor, ids = desk.monitor, desk.monitor.repository.ids.tolist()
    desk.record(5)
    first = desk.answer().learn().repository
    assert monitor.undo_learn().repository.ids.tolist() == ids
    again = monitor.learn().repository
    assert again.ids.tolist() == first.ids.tolist()
    assert examples_of(again).labels.tolist() == examples_of(first).labels.tolist()
    assert again._previews(again.ids) == first._previews(first.ids)


def test_an_empty_list_is_an_answer_and_a_gap_is_none(desk):
    desk.record(4)
    with pytest.warns(UserWarning, match=r'1 of the labels are empty.*"\(none\)"'):
        desk.monitor.review([1, 2, 3, 4], [[], None, np.nan, ""])
    assert desk.monitor.reviews()["label"].to_dict() == {1: []}
    with pytest.raises(lk.Error, match="Record 2: "):
        desk.monitor.review([3, 2], [[], lk.UNKNOWN])
    assert len(desk.monitor.queue()) == 3


@only_tags
def test_tags_come_in_any_form(desk):
    result = desk.record(6)
    flags = toys.flags(desk.truth.values())
    frame = pd.DataFrame(flags, result.records, TAGS).iloc[::-1, ::-1]
    for labels in (
        flags,
        flags.astype(bool),
        frame,
        ["; ".join(x) or "(none)" for x in desk.truth.values()],
    ):
        desk.monitor.review(result.records, [[]] * 6).review(result.records, labels)
        assert desk.monitor.reviews()["label"].to_dict() == desk.truth


@only_entities
@pytest.mark.parametrize(
    ("label", "problem"),
    [
        ([(0, 7, "PER"), (5, 9, "LOC")], "overlap"),
        ([(0, 99, "PER")], "lies outside its text, which has 14 characters"),
        ([(0, 3, "ORG")], 'the type "ORG"'),
    ],
)
def test_spans_are_checked_against_their_text(desk, label, problem):
    monitor, texts = desk.monitor, ["😀 dear Zoë, hi"]
    desk.record(1, data=(texts, [[]]))
    with pytest.raises(lk.Error, match=f"Record 1: .*{problem}"):
        monitor.review([1], [label])
    if problem != 'the type "ORG"':
        value = frozenset(Part(start, end, 0) for start, end, _ in label)
        with pytest.raises(lk.Error, match=f"Record 1: .*{problem}"):
            Queue(monitor._state.journal).decide([1], value, "Ada", "key")
    # The journal has only the length of a text that was never queued.
    assert desk.record(1, 3, 0, data=(["dear Bob about"], [[]])).accepted.all()
    with pytest.raises(lk.Error, match=f"position 1: .*{problem}"):
        monitor.outcomes(["T2-0", "T3-0"], [[], label])
    assert monitor.reviews().empty
    assert monitor.review(1, "PER: Zoë").reviews()["label"][1] == [(7, 10, "PER")]


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_sheet_goes_out_and_comes_back(desk, tmp_path, suffix):
    desk.record(12)
    file = tmp_path / f"queue.{suffix}"
    assert '"(none)"' in desk.cli("queue", "--out", file).output
    read, write = (
        (pd.read_csv, "to_csv")
        if suffix == "csv"
        else (partial(pd.read_excel, engine="openpyxl"), "to_excel")
    )
    sheet = read(file, keep_default_na=False)
    expected = desk.monitor.queue()["second_opinion"]
    sheet["label"] = ["", "(None)", *sheet["second_opinion"][2:]]
    getattr(sheet.replace({"label": {"(None)": "XYZ: the"}}), write)(file, index=False)
    assert "row 3: " in desk.cli("review", file).output
    getattr(sheet, write)(file, index=False)
    applied = desk.monitor.review_file(file)
    assert (applied.new, applied.unanswered) == (11, 1)
    assert desk.monitor.reviews()["label"][expected.index[1:]].tolist() == [[], *expected[2:]]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_the_reviews_train_the_next_run_and_pass_as_late_labels(desk, tmp_path, suffix):
    desk.record(30)
    desk.answer().write_reviews(file := tmp_path / f"reviews.{suffix}")
    examples = examples_of(built(desk.task, tmp_path / "next", lk.Files(file)).repository)
    stored = task_of(examples.classes).read(list(desk.truth.values()), 30)
    assert examples.labels.tolist() == stored.tolist()
    desk.monitor.review(list(desk.truth), [[]] * 30).outcomes_file(file)
    assert desk.monitor.reviews()["label"].to_dict() == desk.truth


@pytest.mark.filterwarnings("ignore:1 of the labels are empty")
def test_late_labels_come_in_the_columns_that_training_data_has(desk, tmp_path):
    ids, file = desk.record(12).ids, tmp_path / "late.csv"
    labels = list(desk.truth.values())
    tables = [pd.DataFrame({"tags" if desk.task == "tags" else "spans": map(json.dumps, labels)})]
    if desk.task == "tags":
        tables.append(pd.DataFrame(toys.flags(labels), columns=TAGS).iloc[:, ::-1])
    for table in tables:
        table.iloc[:11].reindex(range(12)).assign(id=ids).to_csv(file, index=False)
        applied = desk.monitor.review(list(desk.truth), [[]] * 12).outcomes_file(file)
        assert desk.monitor.reviews()["label"].tolist() == [*labels[:11], []]
        assert applied.unanswered == 1


@only_entities
@pytest.mark.both_databases
@pytest.mark.filterwarnings("ignore:The new thresholds")
def test_spans_are_not_put_on_a_copy_with_other_spacing(desk, tmp_path):
    text, shifted, label = "we  dear Bob about", "we dear Bob  about", [(9, 12, "PER")]
    assert desk.record(1, spot_check=0, data=([text], [label])).accepted.all()
    late = pd.DataFrame({"id": ["T2-0"], "text": shifted, "label": "PER: Bob"})
    late.to_csv(file := tmp_path / "late.csv", index=False)
    with pytest.raises(lk.Error, match="give offsets"):
        desk.monitor.outcomes_file(file)
    desk.monitor.outcomes(["T2-0"], [label])
    with pytest.warns(UserWarning, match="cannot be learnt from yet"):
        desk.monitor.learn({"text": [shifted], "id": ["T2-0"]})
    assert desk.stored() == {}
    desk.monitor.learn({"text": [text], "id": ["T2-0"]})
    assert desk.stored() == {1: label}


@pytest.mark.filterwarnings("ignore:The new thresholds")
def test_a_reports_export_finds_its_records_and_keeps_other_inputs(desk, tmp_path):
    texts, labels = data_of(desk.task, 8, 2)
    desk.record(6, spot_check=0, data=(texts[:6], labels[:6]))
    inputs = {"text": texts, "id": [f"T2-{x}" for x in range(8)]}
    result, task = desk.monitor.assess(inputs), task_of(desk.monitor.repository._classes)
    table = pd.DataFrame(inputs | {"confidence": result.confidence})
    table["prediction"] = list(map(task.cell, result._answers.prediction, texts))
    table["label"] = list(map(task.cell, task.read(labels, 8), texts))
    table.to_csv(file := tmp_path / "decisions.csv", index=False)
    assert desk.monitor.review_file(file).new == 8
    assert desk.monitor.review_file(file).repeated == 8
    assert desk.monitor.reviews()["label"].to_dict() == dict(enumerate(labels, 1))
    assert desk.monitor.learn(inputs).last_learn.stored == 8
    assert desk.stored() == dict(enumerate(labels, 1))


def test_class_miss_counts_only_what_is_missed_of_its_class(desk):
    result = desk.record(60, spot_check=0)
    answer = result.to_frame()["answer"].tolist()
    having = [x for x in np.flatnonzero(result.accepted) if desk.watched in str(answer[x])]
    lacking = [x for x in np.flatnonzero(result.accepted) if not answer[x]]
    other, own = ("login", "urgent") if desk.task == "tags" else ((0, 1, "LOC"), (0, 1, "PER"))
    otherwise_wrong = [x for x in having if other not in answer[x]][:3]
    for row, part in [*((x, other) for x in otherwise_wrong), *((x, own) for x in lacking[:2])]:
        answer[row] = [*answer[row], part]
    overall, missed = desk.monitor.outcomes(result.ids, answer).status().budgets
    assert (overall.errors, missed.errors) == (5, 2)
    texts = data_of(desk.task, 60, 2)[0]
    overall, missed = desk.monitor.status((texts, answer)).budgets
    assert (overall.errors, missed.errors) == (5, 2)


def test_the_account_catches_a_change_of_meaning(desk):
    """From one day on, people no longer want one of the classes. No input shows that."""
    assert desk.record(100, spot_check=0.9).accepted.mean() > 0.6
    assert not desk.answer().status().alert
    texts, labels = data_of(desk.task, 200, 3)
    desk.record(200, 3, 0.9, (texts, [[x for x in y if desk.watched not in x] for y in labels]))
    assert desk.answer().status().budget == "broken"
    later = desk.monitor.assess(data_of(desk.task, 100, 4)[0])
    affected = later.to_frame()["answer"].map(str).str.contains(desk.watched)
    assert affected.mean() > 0.25
    assert (later.accepted & affected).mean() < 0.05


@only_tags
def test_a_dispute_counts_as_its_worst_answer_and_teaches_nothing(desk):
    result, journal = desk.record(10), desk.monitor._state.journal
    row = next(x for x in range(10) if result.accepted[x] and not result.answer[x, 3])
    served, queue = result._answers.answer[row], Queue(journal)
    queue.decide([row + 1], served, "Ada", "a")
    queue.decide([row + 1], served ^ {Part(0, 0, 0)}, "Bo", "b")
    queue.decide([row + 1], urgent := served | {Part(0, 0, 3)}, "Cy", "c")
    (case,) = answers.disputes(journal, 5)
    assert (case.label, case.answers[0].label) == (urgent, served)
    assert [x.reviewer for x in answers.search(journal, answers.Search(label=3), "", 9)] == ["Cy"]
    assert desk.monitor.status().agreement.confusions[0].classes == ("(none)", "billing")
    assert not desk.monitor.learn().last_learn.changed
    (item,) = queue.items([row + 1])
    assert item.parts.tolist() == result._parts[row].tolist()


@pytest.mark.parametrize("learnt", [False, True])
@pytest.mark.filterwarnings("ignore:The previous detector")
def test_erase_leaves_no_word_and_no_code(desk, learnt):
    secret = "please dear Quillfeather, refund near Xanthorrhoea"
    label = [(12, 24, "PER")] if desk.task == "entities" else TAGS
    desk.monitor.fit(
        tuple(x + y for x, y in zip(data_of(desk.task, 99, 1), ([secret], [label]), strict=True)),
        k=10,
    )
    desk.record(3)
    codes = desk.answer() and desk.count("codebook")
    desk.record(1, 3, data=([secret], [label]))
    desk.answer()
    if learnt:
        desk.monitor.learn()
    desk.monitor.erase(["T3-0"])
    files = [x.read_bytes() for x in desk.monitor.repository.path.rglob("*") if x.is_file()]
    for word in "Quillfeather", "Xanthorrhoea", "quillfeather":
        assert not any(word.encode() in x or word.encode("utf-32-le") in x for x in files)
    assert desk.count("codebook") == codes
    assert len(desk.monitor.learn().reviews()) == len(desk.stored()) == 3


@only_entities
def test_codes_go_with_the_records_that_make_room(desk, monkeypatch):
    monkeypatch.setattr("layerknn.journal.journal.BYTES_PER_RECORD", 10**8)
    desk.record(60, spot_check=0)
    queue = desk.monitor.queue()
    assert desk.count("records") == 20
    assert desk.count("codebook") <= 2 * (len(queue) + 20)
    assert desk.count("lengths") == len({*queue.index, *range(41, 61)})
    assert queue["prediction"].notna().all()


@only_entities
def test_a_text_without_words_and_one_that_cannot_be_judged(desk):
    desk.record(3, data=([" ", None, "dear Bob"], [[], [], [(5, 8, "PER")]]))
    assert desk.monitor.queue().sort_index()["prediction"].tolist()[1:] == [None, [(5, 8, "PER")]]
    assert desk.answer().learn().status().inputs == 3
    assert desk.stored() == {3: [(5, 8, "PER")]}
    assert desk.monitor.undo_learn() and not desk.stored()


def test_a_swap_of_names_keeps_answers_and_earlier_sheets(desk, tmp_path):
    desk.record(20)
    one, other = ("billing", "login") if desk.task == "tags" else ("PER", "LOC")
    sheet, before = desk.monitor.sheet(), desk.monitor.queue()["prediction"]
    desk.monitor.review(before.index[:10], before[:10]).rename_classes({one: other, other: one})
    sheet.assign(label=sheet["prediction"])[10:].to_csv(file := tmp_path / "a.csv", index=False)
    desk.monitor.review_file(file)
    reviews = desk.monitor.learn().reviews()
    assert reviews["label"].equals(reviews["prediction"])
    swapped = repr(before.sort_index().tolist()).replace(one, "?").replace(other, one)
    assert repr(reviews["label"].tolist()) == swapped.replace("?", other)


@only_tags
def test_a_successor_with_other_tags_takes_the_journal_over(desk, tmp_path):
    desk.record(30)
    errors, journal = desk.answer().status().budgets[0].errors, desk.monitor._state.journal.path
    names = ["hot", "shipping", "login", "billing"]

    def model(texts):
        return TAG_MODEL.predict_proba(texts)[:, ::-1]

    def data(count, seed):
        texts, labels = toys.tickets(count, seed)
        return texts, toys.flags(labels)[:, ::-1]

    how = {"model": model, "class_names": names, "task": "multilabel"}
    built("tags", tmp_path / "next", data(100, 0), **how).fit(data(100, 1), k=5, max_risk=0.15)
    successor = lk.Monitor.open(tmp_path / "next", model, encoder=toys.bag, journal=journal)
    with pytest.raises(lk.Error, match='no class "urgent"'):
        successor.reviews()
    successor.assess(data(1, 5)[0], record=True)
    labels = successor.rename_classes({"urgent": "hot"}).reviews()["label"]
    assert [*map(set, labels)] == [
        {x.replace("urgent", "hot") for x in y} for y in desk.truth.values()
    ]
    # The same answers now get the codes of the new name, and must still count as right.
    assert successor.review(labels.index, labels).status().budgets[0].errors == errors
    assert successor.learn(toys.tickets(30, 2)[0]).last_learn.stored == 30


@only_tags
def test_a_journal_refuses_a_run_of_another_task(desk, folders):
    desk.record(1)
    with pytest.raises(lk.Error, match=r"begun with task=.multilabel"):
        lk.Run.open(folders["entities"], journal=desk.monitor._state.journal.path).queue()


def test_stored_labels_are_corrected_from_a_table(desk, tmp_path):
    file, first = tmp_path / "corrections.csv", desk.monitor.repository.ids[:1]

    def corrected(**columns):
        pd.DataFrame(columns).to_csv(file, index=False)
        desk.monitor.relabel_file(file)
        return examples_of(desk.monitor.repository).labels[0]

    if desk.task == "entities":
        word = map(int, first[0].partition("#")[2].split("-"))
        assert Part(*word, 1) in corrected(id=first, label=["B-PER"])
    else:
        assert corrected(id=[0], label=["login; urgent"]) == {Part(0, 0, 1), Part(0, 0, 3)}
        with pytest.raises(lk.Error, match='row 2: the label "2" is a number among names'):
            corrected(id=[0], label=["login; 2"])

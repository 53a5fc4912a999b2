import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import layerknn as lk
from benchmarks.loop.world import NAMES, Inputs, model
from layerknn.journal import database, recorder
from layerknn.monitor import pipeline
from layerknn.web.status_page import write_status
from tests.learning.conftest import built, work

pytestmark = pytest.mark.filterwarnings("error")


def retrained(points):
    return 0.5 * model(points) + 1


def test_recording_changes_no_verdict(monitor, random):
    points = Inputs.drawn(random, 200).points
    plain = monitor.assess(points)
    assert not list(monitor.repository.path.glob("journal*"))
    recorded = monitor.assess(points, record=True)
    pd.testing.assert_frame_equal(recorded.to_frame().drop(columns="record"), plain.to_frame())
    assert plain.records is None
    assert recorded.records.tolist() == recorded.to_frame()["record"].tolist() == [*range(1, 201)]
    assert recorded[[7, 3]].records.tolist() == [8, 4]
    assert sum(map(len, monitor.stream(points, record=True, spot_check=1))) == 200
    assert monitor.assess(points[:0], record=True).prediction.size == 0
    queue = monitor.queue()
    assert sorted(queue["id"][queue.index > 200]) == list(range(200))
    assert queue["prediction_name"].tolist() == [NAMES[x] for x in plain.prediction[queue["id"]]]
    assert monitor.status().inputs == 400


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"record": True, "spot_check": 2}, "share from 0 to 1"),
        ({"record": True, "spot_check": float("nan")}, "share from 0 to 1"),
        ({"spot_check": 0.1}, "needs record=True"),
        ({"record": "journal.db"}, "True or False"),
    ],
)
def test_bad_arguments_are_refused(monitor, arguments, message):
    with pytest.raises(lk.Error, match=message):
        monitor.assess(np.zeros((1, 8), np.float32), **arguments)


def test_no_verdict_is_given_that_the_journal_cannot_take(monitor, random, monkeypatch):
    monkeypatch.setattr(database, "PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(pipeline, "BLOCK_ROWS", 64)
    path, points = monitor.repository.path, Inputs.drawn(random, 600).points
    data = {"x": points, "id": np.arange(600)}
    blocks = monitor.stream(data, record=True, spot_check=1)
    done = len(next(blocks))
    with closing(sqlite3.connect(path / "journal.sqlite", isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(lk.Error, match=f"Only the first {done} inputs were recorded.*locked"):
            next(blocks)
    again = monitor.assess(data, record=True, spot_check=1)
    assert again.records.tolist() == sorted(monitor.queue().index) == [*range(1, 601)]
    lost = lk.Monitor.open(path, model, journal=path / "no" / "such.sqlite")
    with pytest.raises(lk.Error, match=r"No input was recorded.*its folder exists"):
        lost.assess(points, record=True)


def test_review_takes_names_and_gaps_and_stores_all_or_nothing(monitor, random):
    monitor.assess(Inputs.drawn(random, 6).points, record=True, spot_check=1)
    for records, labels, message in [
        ([1, 2], ["ant", "cow"], '"cow" is not one of'),
        ([1, 2], [0, -1], "from 0 to 3"),
        ([1, 0], [0, 0], "never had the records 0"),
        ([1, 1], [0, 1], "two different labels"),
        ([1, 2], [0], "2 records but 1 labels"),
        (["a"], [0], "numbers from the queue's index"),
    ]:
        with pytest.raises(lk.Error, match=message):
            monitor.review(records, labels)
    assert monitor.reviews().empty
    monitor.review([], []).review([1, 2, 3, 4], ["bee", None, lk.UNKNOWN, np.nan])
    monitor.review([5, 6], pd.Series([2.0, 3.0], index=[6, 5]))
    assert monitor.reviews()["label"].to_dict() == {1: 1, 3: lk.UNKNOWN, 5: 3, 6: 2}
    assert monitor.reviews()["label_name"].tolist() == ["bee", "unknown", "dog", "cat"]
    assert sorted(monitor.queue().index) == [2, 4]


def test_a_server_follows_learning_undoing_and_erasing(monitor, random):
    server, later = lk.Monitor.open(monitor.repository.path, model), Inputs.drawn(random, 20).points
    work(monitor, Inputs.drawn(random, 700))
    monitor.review(monitor.reviews().index[:1], [lk.UNKNOWN])
    before = server.assess(later)
    work(monitor, Inputs(np.full((1, 8), 9, np.float32), np.array([lk.UNKNOWN])), 0)
    with ThreadPoolExecutor(1) as pool:
        learning = pool.submit(monitor.learn)
        while not learning.done():
            assert server.assess(later)._background.budget is not None
            time.sleep(0.03)
        assert learning.result() is monitor
    pd.testing.assert_frame_equal(server.assess(later).to_frame(), monitor.assess(later).to_frame())
    assert -701 in server.repository.ids
    monitor.undo_learn()
    pd.testing.assert_frame_equal(server.assess(later).to_frame(), before.to_frame())
    monitor.learn().erase(records=701)
    assert server.assess(later).accepted.any()
    assert -701 not in server.repository.ids


def test_without_previews_the_journal_holds_no_text(tmp_path):
    def classify(texts):
        return np.array([[text.count("a"), text.count("b") + 0.5] for text in texts], float)

    def encode(texts):
        return np.array([[text.count("a"), text.count("b"), len(text)] for text in texts], float)

    random = np.random.default_rng(0)
    texts = ["".join(random.choice(list("abc"), random.integers(9, 200))) for _ in range(200)]
    labels = classify(texts).argmax(axis=1)
    for previews in (True, False):
        path = tmp_path / str(previews)
        data = texts[:100], labels[:100]
        monitor = lk.Monitor.build(classify, data, path, encoder=encode, previews=previews)
        monitor.fit((texts[100:], labels[100:]), k=5)
        monitor.assess(["a secret", "b"], record=True, spot_check=1)
        assert any(b"secret" in x.read_bytes() for x in path.glob("journal*")) == previews
        assert set(monitor.queue().get("text", [])) == ({"a secret", "b"} if previews else set())


def test_a_new_run_takes_over_the_journal_and_its_labels(monitor, random, tmp_path):
    inputs = Inputs.drawn(random, 300)
    work(monitor, inputs, spot_check=0)
    monitor.assess(inputs.points[:2] + 1, record=True, spot_check=1)
    reviews = monitor.reviews()
    assert len(reviews) > 3
    # The new model was also trained on the first of the reviewed inputs.
    train, first = Inputs.drawn(random, 500), reviews["id"].iloc[0]
    train.points[0], train.labels[0] = inputs.points[first], inputs.labels[first]
    _, held = built(tmp_path / "new", retrained, train)
    new = lk.Monitor.open(tmp_path / "new", retrained, journal=monitor.repository.path)
    assert sorted(new.queue().index) == [301, 302]
    # Other inputs at the same positions are not taken for the reviewed ones.
    with pytest.warns(UserWarning, match=f"^{len(reviews)} reviewed inputs cannot be learnt"):
        new.learn(Inputs.drawn(random, 300).points)
    assert len(new.repository) == 500
    new.learn(inputs.points[::-1].copy())
    assert new.repository.ids[500:].tolist() == (-reviews.index[1:]).tolist()
    assert new.repository.labels[500:].tolist() == reviews["label"].tolist()[1:]
    new.fit((held.points, held.labels), k=10, max_risk=0.1)
    assert new.assess(inputs.points, record=True).accepted.any()
    assert new.status().inputs


@pytest.mark.parametrize("classes", ["numbers of its own", "one name twice"])
def test_what_the_queue_shows_can_be_given_back(tmp_path, random, classes):
    train, held, later = (Inputs.drawn(random, count) for count in (200, 100, 40))
    first = int(classes == "numbers of its own")
    names = None if first else ["crane", "b", "crane", "d"]
    estimator = LogisticRegression().fit(train.points, train.labels + first)
    data = train.points, train.labels + first
    monitor = lk.Monitor.build(estimator, data, tmp_path / "run", class_names=names)
    monitor.fit((held.points, held.labels + first), k=5)
    monitor.assess(later.points, record=True, spot_check=1)
    queue = monitor.queue().sort_index()
    assert queue["prediction"].tolist() == estimator.predict(later.points).tolist()
    monitor.review(queue.index, queue["prediction"])
    assert monitor.status().error_rate.value == 0
    assert monitor.review([1], ["unknown"]).reviews()["label"].tolist() == [
        lk.UNKNOWN,
        *queue["prediction"][1:],
    ]


def test_a_live_feed_is_many_calls_and_a_file_is_one(monitor, random, monkeypatch):
    monkeypatch.setattr(recorder, "CALL_SECONDS", 0)
    monkeypatch.setattr(pipeline, "BLOCK_ROWS", 64)
    batches, journal = [Inputs.drawn(random, 100).points] * 2, monitor._state.journal
    assert len(list(monitor.stream(np.concatenate(batches), record=True))) > 1
    assert set(journal.records()["call"]) == {1}
    list(monitor.stream(iter(batches), record=True))
    assert len(set(journal.records()["call"])) > 2
    with pytest.raises(lk.Error, match=r"id 5 is a position.* 6, 206 .*records="):
        monitor.erase(5)


def test_the_words_of_the_app_and_the_sheet_mean_no_class(monitor, random):
    monitor.assess(Inputs.drawn(random, 3).points, record=True, spot_check=1)
    queue = monitor.queue()
    with pytest.raises(lk.Error, match=r"queue\.index"):
        monitor.review(queue, [0, 0, 0])
    monitor.review(queue.index, ["None of these", "Unknown", "unknown"])
    assert monitor.reviews()["label"].tolist() == [lk.UNKNOWN] * 3


def test_the_refusal_of_ids_shows_a_way_that_works(monitor, random):
    points = Inputs.drawn(random, 2).points
    with pytest.raises(lk.Error, match=r'\{"x": inputs, "id": ids\}'):
        monitor.assess(points, ids=["a", "b"])
    result = monitor.assess({"x": points, "id": ["a", "b"]}).to_frame()
    assert result.index.tolist() == ["a", "b"]
    assert result["prediction"].tolist() == monitor.assess(points).prediction.tolist()


@pytest.mark.parametrize("change", ["calibrate", "relabel"])
def test_recording_changes_no_verdict_after_anothers_change(monitor, random, change):
    points, held = Inputs.drawn(random, 200).points, Inputs.drawn(random, 1_500)
    servers = [lk.Monitor.open(monitor.repository.path, model) for _ in range(2)]
    before = servers[0].assess(points)
    if change == "calibrate":
        monitor.calibrate((held.points, held.labels), max_risk=0.03)
    else:
        monitor.repository.relabel([0], [(monitor.repository.labels[0] + 1) % 4])
    with pytest.warns(UserWarning, match="void") if change == "relabel" else nullcontext():
        plain, recorded = servers[0].assess(points), servers[1].assess(points, record=True)
    pd.testing.assert_frame_equal(plain.to_frame(), recorded.to_frame().drop(columns="record"))
    assert not plain.to_frame().equals(before.to_frame())
    assert servers[0].void == (change == "relabel")


def test_a_server_keeps_its_detector_while_the_file_is_gone(monitor, random):
    points, file = Inputs.drawn(random, 50).points, monitor.repository.path / "detector.json"
    before = monitor.assess(points).to_frame()
    aside = file.rename(file.with_name("aside"))
    with pytest.warns(UserWarning, match="earlier detector stays.*is gone"):
        pd.testing.assert_frame_equal(monitor.assess(points).to_frame(), before)
    with pytest.raises(lk.Error, match="is gone"):
        monitor.learn()
    aside.rename(file)
    pd.testing.assert_frame_equal(monitor.assess(points).to_frame(), before)


@pytest.mark.parametrize("kind", [lk.Run, lk.Monitor])
def test_the_loop_needs_no_model(monitor, random, tmp_path, kind):
    inputs = Inputs.drawn(random, 700)
    monitor.assess(inputs.points, record=True, spot_check=0.5)
    run = kind.open(monitor.repository.path)
    queue = run.queue()
    assert run.review(queue.index, inputs.labels[queue["id"]]).status().error_rate.labelled
    stored = run.learn().last_learn.stored
    assert f"Stored {stored} reviewed input" in str(run.last_learn)
    assert (
        run.info()["samples"] == kind.verify(run.repository.path)["samples"] == 500 + 700 + stored
    )
    assert run.erase(records=queue.index[0]).last_removal.records == 1
    assert run.prepare().status().inputs == 699
    assert "error budget" in write_status(run, tmp_path / "status.html").read_text("utf-8")
    (file := tmp_path / "labels.csv").write_text("id,label\n0,unknown\n")
    assert run.relabel_file(file) == {"rows": 1, "changed": 1}
    assert run.void and not run.info()["detector"]["up_to_date"]


def test_a_number_among_names_corrects_no_label(monitor, tmp_path):
    (file := tmp_path / "corrections.csv").write_text("id,label\n0,ant\n1,2\n")
    with pytest.raises(lk.Error, match='row 3: the label "2" is a number among names'):
        monitor.relabel_file(file)

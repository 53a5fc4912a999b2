"""Classes that are added, renamed and merged after a run was built."""

import json
import shutil
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.linear_model import LogisticRegression

import layerknn as lk
from layerknn.cli import main
from layerknn.core.classes import Classes
from layerknn.core.outputs import Outputs
from layerknn.journal import latest
from layerknn.journal.journal import Journal
from layerknn.journal.queue import Queue
from tests import stored_release_2
from tests.test_stored_release_2 import CASES as RELEASED

NAMES = ("ant", "bee", "cat", "dog")
CENTRES = 2.6 * np.eye(20)
pytestmark = pytest.mark.filterwarnings("ignore")


def drawn(count, seed, classes=4, first=0):
    random = np.random.default_rng(seed)
    y = first + np.arange(count) % classes
    return (CENTRES[y] + random.normal(size=(count, 20))).astype(np.float32), y


def logits(classes=4):
    return lambda x: 2 * np.asarray(x)[:, :classes]


def fitted(path, model=None, classes=4, spell=np.asarray, names=NAMES, views=None, **asked):
    (x, y), (held, truth) = drawn(60 * classes, 0, classes), drawn(900, 1, classes)
    model = model or logits(classes)
    monitor = lk.Monitor.build(model, (x, spell(y)), path, class_names=names, views=views)
    return monitor.fit((held, spell(truth)), k=8, **{"max_risk": 0.1} | asked)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run whose first 40 records are queued, and whose first 20 are answered with their truth."""
    with warnings.catch_warnings(action="ignore"):
        monitor = fitted(tmp_path_factory.mktemp("classes") / "run")
    x, y = drawn(40, 2)
    monitor.review(monitor.assess(x, record=True, spot_check=1).records[:20], y[:20])
    monitor._state.journal.database.close()
    return monitor.repository.path


@pytest.fixture
def monitor(original, tmp_path):
    return lk.Monitor.open(shutil.copytree(original, tmp_path / "run"), logits())


def answers(run):
    return run.reviews().sort_index()["label_name"].tolist()


def assert_alike(before, after):
    for name in ("prediction", "confidence", "answer", "accepted", "ood_p_value"):
        np.testing.assert_array_equal(getattr(before, name), getattr(after, name), name)
    np.testing.assert_allclose(before.error_probability, after.error_probability, rtol=1e-12)


def estimator(spell):
    x, y = drawn(240, 0)
    return LogisticRegression().fit(x, spell(y))


def named(y):
    return np.array(NAMES)[y]


def tens(y):
    return 10 * y + 10


def bare(x):
    return named(np.asarray(x)[:, :4].argmax(axis=1)).tolist()


KINDS = {
    "named": lambda: {"coverage": 0.9},
    "numbered": lambda: {"names": None, "answer": "corrected"},
    "as many as are candidates": lambda: {"classes": 16, "names": None, "max_risk": 0.2},
    "own names": lambda: {"model": estimator(named), "spell": named, "names": None},
    "own numbers": lambda: {"model": estimator(tens), "spell": tens, "names": None},
    "one column": lambda: {"model": lambda x: x[:, 1] - x[:, 0], "classes": 2, "names": None},
    "labels only": lambda: {"model": bare, "spell": named, "names": None},
    "views": lambda: {"views": [lambda x: 0.9 * x]},
    "paper": lambda: {"method": "paper"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_run_goes_through_every_change(kind, tmp_path):
    options = KINDS[kind]()
    count, spell = options.get("classes", 4), options.get("spell", np.asarray)
    monitor, (x, y) = fitted(tmp_path / "run", **options), drawn(200, 3, count)
    before, key = monitor.assess(x, record=True, spot_check=1), monitor.repository._model_key
    first, second = spell(np.arange(2)).tolist()
    assert before.accepted.mean() > 0.3

    run = lk.Run.open(tmp_path / "run").add_classes(["elk", "fox"])
    run.rename_classes({second: "wasp"})
    assert_alike(before, after := monitor.assess(x))
    assert after.probabilities.shape == (200, count + 2)
    assert not after.probabilities[:, count:].any()
    assert run.repository.class_names[1::count] == ("wasp", "fox")

    run.review(before.records[:2], ["fox", "wasp"])
    if count == 2:  # It has no two classes to spare, so one goes into an added class.
        run.rename_classes({first: "fox"})
        assert (monitor.assess(x).prediction == 2 - 2 * before.prediction).all()
        assert (monitor.assess(x).accepted == before.accepted).all()
        return
    run.rename_classes({first: "wasp"})
    model = options.get("model") or logits(count)
    reopened = lk.Monitor.open(tmp_path / "run", model, views=options.get("views"))
    assert_alike(merged := monitor.assess(x, record=True), reopened.assess(x))
    # In the run's own journal, the answer "fox" has shown an error, which holds others back.
    fresh = lk.Monitor.open(
        run.repository.path, model, views=options.get("views"), journal=tmp_path
    )
    assert fresh.assess(x).accepted.mean() >= before.accepted.mean() - 0.05
    assert (merged.prediction[before.prediction < 2] == 0).all()
    assert (merged.answer != (y - 1).clip(0))[fresh.assess(x).accepted].mean() < 0.25
    assert answers(run) == ["fox", "wasp"]
    assert (run.repository._model_key, run.void) == (key, False)
    assert not run.status().drift

    held, truth = drawn(600, 4, count)
    labels = [["wasp", "wasp", *spell(np.arange(2, count)).tolist()][index] for index in truth]
    if kind in ("named", "views", "paper"):
        labels = (truth - 1).clip(0).tolist()
    strangers = drawn(60, 5, 1, first=19)[0]
    monitor.fit((np.vstack([held, strangers]), labels + ["elk"] * 60), k=8, max_risk=0.2)
    assert (result := monitor.assess(x)).prediction.max() < count - 1
    assert (result.answer == (y - 1).clip(0)).mean() > 0.6


def test_merged_columns_add_up_and_an_added_class_is_never_predicted():
    shares = np.array([[0.3, 0.3, 0.4], [0.1, 0.1, 0.8]])
    for outputs in (Outputs(shares, "probabilities"), Outputs(np.log(shares) + 5, "logits")):
        read = outputs.in_classes(Classes(3, columns=(2, 2, 0)))
        expected = [[0.4, 1e-4, 0.6], [0.8, 1e-4, 0.2]]
        np.testing.assert_allclose(np.exp(read.log_probabilities), expected)
        np.testing.assert_allclose(read[:1].confidence, [0.6])
        assert (read.prediction.tolist(), read.lacking.tolist()) == ([2, 0], [False, True, False])
        assert read.values is outputs.values


def test_learn_stores_rows_of_an_added_class_and_such_inputs_go_to_a_person(monitor):
    monitor.add_classes(["elk"])
    x, y = drawn(1_000, 6)
    strangers = drawn(250, 7, 1, first=10)[0]
    strangers[:, 10] += 2
    records = monitor.assess(np.vstack([x, strangers[:150]]), record=True, spot_check=1).records
    monitor.review(records, [*y, *["elk"] * 150]).learn()
    assert (monitor.repository.labels == 4).sum() > 20
    assert monitor.assess(strangers[150:]).accepted.mean() < 0.2
    assert monitor.assess(drawn(200, 8)[0]).accepted.mean() > 0.3


def test_calibrating_takes_rows_of_an_added_class_for_unknown_ones(monitor):
    monitor.add_classes(["elk"])
    repository = lk.Repository.open(monitor.repository.path)
    cats = repository.ids[repository.labels == 2]
    repository.relabel(cats, ["elk"] * len(cats))
    x, y = drawn(800, 6)
    result = monitor.calibrate((x[200:], np.where(y == 2, 4, y)[200:])).assess(x[:200])
    assert result.accepted[y[:200] == 2].mean() < 0.2 < result.accepted[y[:200] != 2].mean()


@pytest.mark.parametrize(
    ("asked", "names", "read"),
    [
        ({"ant": "emmet"}, "emmet bee cat dog", "emmet bee cat dog"),
        ({"ANT ": "Ant"}, "Ant bee cat dog", "Ant bee cat dog"),
        ({"ant": "bee", "bee": "ant"}, "bee ant cat dog", "bee ant cat dog"),
        ({"ant": "bee", "bee": "wasp"}, "bee wasp cat dog", "bee wasp cat dog"),
        ({"ant": "cat"}, "bee cat dog", "cat bee cat dog"),
        ({0: 2}, "bee cat dog", "cat bee cat dog"),
        ({"ant": "bee", "bee": "dog"}, "bee cat dog", "bee dog cat dog"),
        ({"bee": "pet", "dog": "pet"}, "ant pet cat", "ant pet cat pet"),
    ],
)
def test_rows_journals_and_sheets_follow_a_rename(monitor, tmp_path, asked, names, read):
    path, read, (x, y) = monitor.repository.path, read.split(), drawn(8, 9)
    second = lk.Monitor.open(path, logits(), journal=tmp_path / "second.sqlite")
    second.review(second.assess(x, record=True, spot_check=1).records, y)
    sheet = monitor.sheet()
    sheet.assign(label=named((sheet["record"] - 1) % 4)).to_csv(tmp_path / "old.csv", index=False)
    stale = monitor._state.journal

    monitor.rename_classes(asked)
    assert monitor.repository.class_names == tuple(names.split())
    assert np.array(names.split())[monitor.repository.labels].tolist() == read * 60
    assert (answers(monitor), answers(second)) == (read * 5, read * 2)
    monitor.review_file(tmp_path / "old.csv")
    assert answers(monitor) == read * 10

    # A process that is in the middle of a call still goes by the earlier names.
    Queue(stale).review({1: 1, 2: 0}, "")
    assert answers(monitor)[:2] == [read[1], read[0]]
    record = monitor.assess(x[:1], record=True, spot_check=1).records[0]
    monitor.sheet().assign(label=read[0]).to_csv(tmp_path / "new.csv", index=False)
    monitor.review_file(tmp_path / "new.csv")
    assert monitor.reviews().loc[record, "label_name"] == read[0]

    order = sorted(set(read), reverse=True)
    data = drawn(60, 0, len(order))
    lk.Monitor.build(logits(len(order)), data, tmp_path / "next", class_names=order)
    rebuilt = lk.Run.open(tmp_path / "next", journal=path / "journal.sqlite")
    assert answers(rebuilt) == answers(monitor)
    rebuilt.review_file(tmp_path / "old.csv")
    assert answers(rebuilt)[20:40] == read * 5


@pytest.mark.parametrize("asked", [{"ant": "emmet"}, {"emmet": "ant"}])
def test_a_retrained_model_may_spell_a_class_differently(monitor, tmp_path, asked):
    names, journal = ["dog", "emmet", "bee", "cat"], monitor.repository.path / "journal.sqlite"
    fitted(tmp_path / "next", lambda x: 3 * x[:, :4], names=names)
    rebuilt = lk.Run.open(tmp_path / "next", journal=journal)
    with pytest.raises(lk.Error, match=r'no class "ant".*rename_classes.*add_classes'):
        rebuilt.learn()
    rebuilt.rename_classes(asked).learn()
    assert answers(rebuilt) == [*asked.values(), *NAMES[1:]] * 5
    assert answers(monitor) == [*NAMES] * 5


@pytest.mark.parametrize("form", ["names", "best score", "all scores"])
def test_a_function_may_go_on_to_name_the_new_classes(form, tmp_path):
    def model(x, names=NAMES):
        x = np.asarray(x)
        scores = np.exp(x[:, : len(names)])
        scores[:, 4:] = 1e6 * (x[:, 4:5] > 8)
        scores /= scores.sum(axis=1, keepdims=True)
        rows = [dict(zip(names, row, strict=True)) for row in scores.tolist()]
        best = [max(row, key=row.get) for row in rows]
        pairs = [{"label": name, "score": row[name]} for name, row in zip(best, rows, strict=True)]
        return {"names": best, "best score": pairs, "all scores": rows}[form]

    x, strangers = drawn(100, 3)[0], drawn(20, 3)[0] + 5 * CENTRES[4].astype(np.float32)
    monitor = fitted(tmp_path / "run", model, spell=named)
    before = monitor.assess(x)
    monitor.add_classes(["elk"]).rename_classes({"ant": "emmet"})
    names = monitor.repository.class_names
    monitor = lk.Monitor.open(tmp_path / "run", lambda x: model(x, names))
    assert_alike(before, monitor.assess(x))
    result = monitor.assess(np.vstack([x, strangers]), record=True)
    assert (result.prediction[:100] == before.prediction).all()
    assert not result.accepted[100:].any()
    assert len(monitor._state.journal.observed(result.records[100:].tolist())) == 20


def test_all_that_reads_a_run_goes_by_its_new_classes(monitor, tmp_path):
    monitor.add_classes(["elk", "fox"]).rename_classes({"ant": "cat"}).review([30], ["elk"])
    x, y = drawn(400, 4)
    data = x, ["fox", *named(y[1:])]
    assert monitor.evaluate(data).attrs["errors"] < 50
    assert "fox" in monitor.report(data, tmp_path / "report.html").read_text("utf-8")
    assert not monitor.status(data).drift
    assert set(lk.audit_labels(monitor.repository)["label"]) == {0, 1, 2}
    monitor.write_reviews(tmp_path / "reviews.csv")
    assert "elk" in (tmp_path / "reviews.csv").read_text("utf-8")
    small = monitor.repository.condense(tmp_path / "small", 0.5)
    result = lk.Monitor.open(small.path, logits()).fit(data, k=5).assess(x)
    assert (result.prediction == np.array([1, 0, 1, 2])[y]).mean() > 0.85
    assert lk.Run.verify(monitor.repository.path)["class_names"] == [*NAMES[1:], "elk", "fox"]


def test_learn_fits_on_the_held_out_labels_as_a_merge_left_them(monitor):
    monitor.rename_classes({"ant": "dog"})
    (x, y), places = drawn(600, 6), np.array([2, 0, 1, 2])
    monitor.review(monitor.assess(x, record=True, spot_check=1).records, places[y]).learn()
    x, y = drawn(300, 7)
    result = monitor.assess(x)
    assert result.accepted.mean() > 0.8
    assert abs(result.error_probability.mean() - (result.prediction != places[y]).mean()) < 0.05


def test_a_repository_of_arrays_is_counted_by_its_detector(tmp_path):
    (x, y), (held, truth) = drawn(200, 0), drawn(200, 1)
    repository = lk.Repository.create(tmp_path / "run")
    repository.add({"x": x[y < 3]}, y[y < 3])
    with pytest.raises(lk.Error, match="how many classes"):
        lk.Run.open(repository.path).add_classes(["elk"])
    detector = lk.Detector.fit(repository.search({"x": held}), logits()(held), truth)
    detector.save(repository.path / "detector.json")
    run = lk.Run.open(repository.path).add_classes(["elk"])
    table = run.repository.search({"x": held})
    assert run.detector.assess(table, logits()(held)).probabilities.shape == (200, 5)
    with pytest.raises(lk.Error, match="as the model gives them"):
        run.detector.assess(table, logits(5)(held))


def test_classes_that_share_a_name_are_renamed_by_index(tmp_path):
    monitor = fitted(tmp_path / "run", names=["crane", "bee", "crane", "dog"])
    monitor.review(monitor.assess(drawn(4, 2)[0], record=True, spot_check=1).records, range(4))
    with pytest.raises(lk.Error, match="fits several classes"):
        monitor.rename_classes({"crane": "bird"})
    assert answers(monitor.rename_classes({"dog": 2})) == ["crane", "bee", "crane", "crane"]
    assert answers(monitor.rename_classes({0: "bird"})) == ["bird", "bee", "crane", "crane"]


@pytest.mark.parametrize("case", [RELEASED[0], RELEASED[3]], ids=lambda case: case.name)
def test_a_run_of_release_2_takes_every_change(case, tmp_path):
    path, inputs = case.unpacked(tmp_path), stored_release_2.Inputs(tmp_path)
    run, sheet = lk.Run.open(path), tmp_path / "sheet.csv"
    first, second, third = run.repository.class_names
    reviewed, waiting = answers(run), run.sheet()
    waiting.assign(label=first).to_csv(sheet, index=False)

    run.add_classes(["elm"]).rename_classes({first: second, second: first})
    found = case.way.assess(path, inputs, "test")
    for name in ("accepted", "error_probability", "confidence"):
        stored_release_2.assert_same(found[name], case.expected["answers"][name], name)
    run.rename_classes({second: third})
    assert answers(run) == [{first: third, second: first}.get(x, x) for x in reviewed]
    run.review_file(sheet)
    assert set(run.reviews().loc[waiting["record"], "label_name"]) == {third}
    case.way.assess(path, inputs, "later", spot_check=1)
    assert run.status().inputs
    assert not run.learn().void


def test_each_segment_keeps_its_rule(tmp_path):
    monitor = fitted(tmp_path / "run", class_risk={"dog": 0.15})
    asked = replace(monitor.detector._policy.asked, by_segment=True)
    rule = replace(monitor.detector._policy.budget, asked=asked)
    before = {"a": rule, "b": replace(rule, class_thresholds=(0.125,))}
    detector = monitor.detector._with(asked=asked, budget=rule, segment_budgets=before)
    detector.save(tmp_path / "run" / "detector.json")
    after = monitor.rename_classes({"ant": "bee"}).detector._policy.segment_budgets
    assert before.keys() == after.keys() == {"a", "b"}
    assert after["b"].asked.class_risk == (((2,), 0.15),)
    assert after["b"].class_thresholds == (0.125,)


def test_a_copy_of_the_run_goes_on_by_its_own_names(monitor, tmp_path):
    path = monitor.repository.path
    copy = lk.Run.open(shutil.copytree(path, tmp_path / "copy"), journal=path / "journal.sqlite")
    monitor.rename_classes({"ant": "bee", "bee": "ant"})
    copy.sheet().assign(label="ant").to_csv(tmp_path / "sheet.csv", index=False)
    copy.review_file(tmp_path / "sheet.csv")
    assert answers(copy) == [*NAMES] * 5 + ["ant"] * 20
    assert set(answers(monitor.review([21], ["bee"]))[20:]) == {"bee"}
    assert answers(copy.rename_classes({"ant": "bee", "bee": "ant"})) == answers(monitor)


def test_a_name_that_is_used_again_is_another_class(monitor):
    monitor.rename_classes({"ant": "bee"}).add_classes(["ant"]).review([21], ["ant"])
    assert answers(monitor) == ["bee", "bee", "cat", "dog"] * 5 + ["ant"]


def test_former_names_label_data_but_answer_no_review(monitor):
    monitor.rename_classes({"ant": "emmet", "bee": "cat"})
    x, y = drawn(600, 4)
    assert monitor.calibrate((x, named(y))).assess(x).accepted.any()
    with pytest.raises(lk.Error, match=r'"ant" is no longer a class\. It is now "emmet"'):
        monitor.review([30], ["ant"])
    with pytest.raises(lk.Error, match='"elk" is not one of the run'):
        monitor.review([30], ["elk"])


def test_a_numbered_class_keeps_its_number_when_a_merge_moves_it(tmp_path):
    monitor = fitted(tmp_path / "run", names=None)
    records = monitor.assess(drawn(3, 2)[0], record=True, spot_check=1).records
    monitor.review(records[:1], [1]).rename_classes({1: 0}).add_classes([7])
    monitor.review(records[1:], [2, 7])
    x, y = drawn(600, 4)
    result = monitor.calibrate((x, y)).assess(x)
    assert (result.answer == (y - 1).clip(0))[result.accepted].mean() > 0.9
    assert monitor.repository.class_names == ("0", "2", "3", "7")
    assert monitor.reviews().sort_index()["label"].tolist() == [0, 2, 7]
    rebuilt = lk.Monitor.build(logits(8), drawn(80, 0, 8), tmp_path / "next").repository.path
    rebuilt = lk.Run.open(rebuilt, journal=tmp_path / "run" / "journal.sqlite")
    assert rebuilt.reviews().sort_index()["label"].tolist() == [0, 2, 7]
    monitor.add_classes(["elk"]).review(records[2:], ["elk"])
    assert monitor.reviews().sort_index()["label"].tolist() == [0, 2, "elk"]


def test_a_merge_keeps_the_stricter_budget_and_the_larger_sets(tmp_path):
    budgets = {"class_risk": {"ant": 0.2, "cat": 0.15}, "class_miss": {"bee": 0.3, "dog": 0.2}}
    monitor = fitted(tmp_path / "run", coverage=0.8, coverage_by_class=True, **budgets)
    x = drawn(200, 3)[0]
    old, before = monitor.detector._policy, monitor.assess(x, record=True)
    sets = monitor.add_classes(["elk"]).assess(x).prediction_set
    assert (sets[:, :4] == before.prediction_set).all()
    assert sets[:, 4].all()
    new = monitor.rename_classes({"ant": "cat", "dog": "bee"}).detector._policy
    assert (new.asked.class_risk, new.asked.class_miss) == ((((1,), 0.15),), (((0,), 0.2),))
    assert new.budget.class_thresholds == (min(old.budget.class_thresholds),)
    assert new.budget.miss_thresholds == (min(old.budget.miss_thresholds),)
    assert new.coverage.threshold[0] == max(old.coverage.threshold[1::2])
    (recorded,) = monitor._state.journal.detectors()
    assert latest.terms(monitor._state.journal)[recorded.number].class_risk == new.asked.class_risk
    assert recorded.drift == new.drift.to_json()
    assert monitor.assess(x).accepted.mean() > 0.5


def test_a_change_neither_revives_a_void_detector_nor_can_an_undo_cross_it(monitor):
    x, y = drawn(1_000, 6)
    monitor.review(monitor.assess(x, record=True, spot_check=1).records, y).learn()
    with pytest.raises(lk.Error, match="undo"):
        monitor.add_classes(["elk"]).undo_learn()
    lk.Repository.open(monitor.repository.path).relabel([0], ["dog"])
    assert monitor.rename_classes({"ant": "bee"}).void


def test_the_neighbours_in_the_queue_follow_a_merge(monitor):
    before = Queue(monitor._state.journal).items([30])[0].table.labels
    monitor.rename_classes({"ant": "dog"})
    (item,) = Queue(monitor._state.journal).items([30])
    assert (item.table.labels == np.array([2, 0, 1, 2])[before]).all()
    assert sorted(item.suggestions) == [0, 1, 2]


@pytest.mark.parametrize("asked", [{"ant": "bee", "bee": "ant"}, {"ant": "bee"}])
def test_the_same_call_finishes_a_rename_that_was_cut_short(monitor, monkeypatch, asked):
    path, expected = monitor.repository.path, [asked.get(x, x) for x in NAMES] * 5
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "take_up_renames", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            monitor.rename_classes(asked)
    assert answers(lk.Run.open(path)) == expected
    lk.Run.open(path).rename_classes(asked)
    assert answers(monitor) == expected
    assert Journal(path / "journal.sqlite", NAMES).names()[:4] == tuple(expected[:4])


def test_a_failed_commit_changes_nothing(monitor, monkeypatch):
    x = drawn(50, 3)[0]
    before = monitor.assess(x)
    with monkeypatch.context() as patch:
        patch.setattr("layerknn.store.manifest.write", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            monitor.rename_classes({"ant": "bee"})
    assert_alike(before, lk.Monitor.open(monitor.repository.path, logits()).assess(x))
    assert answers(monitor) == [*NAMES] * 5


def test_a_writer_with_the_earlier_classes_is_refused(monitor):
    state, stale = monitor._state, lk.Repository.open(monitor.repository.path)
    monitor.add_classes(["elk"])
    with pytest.raises(lk.Error, match="changed the classes"):
        monitor._keep(state.detector, state, amending=False)
    monitor.rename_classes({"ant": "bee", "bee": "ant"})
    with pytest.raises(lk.Error, match="changed the classes"):
        stale.relabel([2], ["ant"])


@pytest.mark.parametrize(
    ("call", "given", "cause"),
    [
        ("add_classes", ["elk", "ant"], 'already stands for class "ant"'),
        ("add_classes", [" ANT"], 'already stands for class "ant"'),
        ("add_classes", ["2"], 'already stands for class "cat"'),
        ("add_classes", ["red fox", "Red_Fox"], "only in case or spacing"),
        ("add_classes", ["elk", "elk"], "are the same"),
        ("add_classes", [" \u200b"], "cannot be empty"),
        ("add_classes", ["a\nb"], "one line"),
        ("add_classes", [None], "a text or a whole number"),
        ("add_classes", ["Unknown"], "belong to no class"),
        ("add_classes", [lk.UNKNOWN], "belong to no class"),
        ("add_classes", {"elk"}, "as a list"),
        ("rename_classes", {"ant": "emmet", "elk": "moose"}, '"elk" is not one of'),
        ("rename_classes", {"unknown": "elk"}, "is not one of"),
        ("rename_classes", {"ant": "BEE"}, 'To merge with it, write "bee"'),
        ("rename_classes", {"ant": "x y", "bee": "X-Y"}, "only in case or spacing"),
        ("rename_classes", {"ant": "x", 0: "y"}, "two new names"),
        ("rename_classes", {"ant": ""}, "cannot be empty"),
        ("rename_classes", {"ant": "none of these"}, "belong to no class"),
        ("rename_classes", dict.fromkeys(NAMES, "all"), "two or more"),
        ("rename_classes", ["ant", "emmet"], "as a dictionary"),
    ],
)
def test_refusals_change_nothing(original, call, given, cause):
    before = (original / "manifest.json").read_bytes()
    with pytest.raises(lk.Error, match=cause):
        getattr(lk.Run.open(original), call)(given)
    assert (original / "manifest.json").read_bytes() == before


def test_the_commands(monitor):
    def command(name, *words):
        return CliRunner().invoke(main, [name, str(monitor.repository.path), *words])

    assert '5 classes: "ant"' in command("add-classes", "red fox").output
    result = command("rename-classes", "ant", "bee", "cat", "lynx", "--json")
    assert json.loads(result.output) == {"class_names": ["bee", "lynx", "dog", "red fox"]}
    assert "has no new name" in command("rename-classes", "bee", "a", "b").output
    assert "renamed twice" in command("rename-classes", "bee", "a", "bee", "b").output
    assert "layerknn rename-classes" in command("add-classes", "Bee").output


def test_after_a_merge_a_surplus_is_still_told_from_the_usual_inputs(monitor):
    (x, _), strange = drawn(400, 5), drawn(80, 6, 1, 9)[0]
    inputs = np.concatenate([x, strange + 5 * CENTRES[9].astype(np.float32)])
    before = monitor.assess(inputs).accepted
    after = monitor.rename_classes({"ant": "dog"}).assess(inputs).accepted
    assert after[:400].mean() > before[:400].mean() - 0.05 > 0.5
    assert after[400:].mean() < 0.1


def test_merged_classes_are_near_an_earlier_record_once(monitor):
    monitor.assess(drawn(600, 5)[0], record=True)
    monitor.rename_classes({"ant": "dog", "bee": "dog"})
    nearby = monitor._state.journal.surroundings(range(1, 641))[2]
    assert (nearby == 1).sum(axis=1).max() == 1
    with np.errstate(invalid="raise"):
        status = monitor.status()
    assert not status.drift and not status.past


@pytest.mark.parametrize("apply", ["review_file", "outcomes_file"])
def test_no_typed_number_passes_silently_for_a_named_class(monitor, tmp_path, apply):
    def applied(*labels):
        monitor.sheet(path := tmp_path / f"{labels[0]}.csv")
        sheet = pd.read_csv(path).head(2).assign(label=labels)
        sheet.to_csv(path, index=False)
        getattr(monitor, apply)(path)
        return monitor.reviews()["label_name"][sheet["record"]].tolist()

    with pytest.raises(lk.Error, match='row 3: the label "1" is a number among names'):
        applied("ant", "1")
    assert len(monitor.reviews()) == 20
    with pytest.warns(UserWarning, match="read as class indices"):
        assert applied("2", "1") == ["cat", "bee"]


def test_a_learnt_class_is_no_drift_in_a_batch_but_another_new_one_is(tmp_path):
    def mixed(seed, new=4):
        known, others = drawn(210, seed), drawn(90, seed + 100, 1, new)
        x, y = map(np.concatenate, zip(known, others, strict=True))
        return np.where((y == new)[:, None], x + 2 * CENTRES[new], x).astype(np.float32), y

    monitor, (x, y) = fitted(tmp_path / "run", answer="corrected").add_classes(["elk"]), mixed(3)
    assert monitor.status(x).drift
    records = monitor.assess(x, record=True, spot_check=0).records
    queued = np.isin(records, monitor.queue().index)
    monitor.review(records[queued], y[queued]).learn()
    for seed in (4, 5):  # At once, and after the journal has shown the drift to be over.
        assert not monitor.status(mixed(seed)[0]).drift
        assert monitor.status(mixed(seed, new=9)[0]).drift
        assert monitor.status(drawn(300, seed, 1)[0]).drift  # These are all of one known class.
        monitor.assess(mixed(seed)[0], record=True, spot_check=0)
        assert not monitor.status().drift

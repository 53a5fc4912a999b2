import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import layerknn as lk
from benchmarks.loop.world import Inputs, World
from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import Error
from layerknn.core.neighbours import NeighborTable
from layerknn.detector.detector import Detector
from layerknn.detector.guarantees import ClassBudget, Guarantees
from layerknn.journal import payloads
from layerknn.journal.queue import Queue
from layerknn.journal.sqlite import Sqlite
from layerknn.journal.translation import Translation
from layerknn.learning import heldout
from layerknn.learning.cursor import LearnCursor, stored_labels
from layerknn.learning.learn import Removed
from tests.learning.conftest import answered, risk

pytestmark = pytest.mark.filterwarnings("error")


def learn(run):
    return run.learn().last_learn


def progress(run):
    return LearnCursor.of(run.repository, run.journal.identity())


def rows(run):
    return stored_labels(run.repository, progress(run))


def files(run):
    return [
        (run.repository.path / name).read_bytes() for name in ("manifest.json", "detector.json")
    ]


def test_every_answer_becomes_a_row_and_a_lesson_and_the_budget_holds_again(run, day, random):
    later = Inputs.drawn(random, 2_000, "new class")
    result = run.detector._assess(run.observed(later))
    assert (result.answer != later.labels)[result.accepted].mean() > 0.08
    day(run, 600, 0.1)
    day(run, 1_200, 0.1, "new class")
    lesson, answers = learn(run), run.reviews()["label"].to_dict()
    assert rows(run) == answers
    assert (lesson.stored, lesson.held_out) == (len(answers), 800)
    assert lesson.fitted_on == 800 + len(answers) == len(run.repository) - 800
    errors, accepted = risk(run, later)
    assert errors < 0.05
    assert accepted > 0.5
    assert not learn(run).changed
    day(run, 100, 0.1)
    assert learn(run).held_out == 0


def test_without_answers_the_proof_stays(run, day):
    day(run, 100, 0.1, answer=False)
    before = files(run)
    assert not learn(run).changed
    assert files(run) == before


@pytest.mark.parametrize("held_out", [True, False])
@pytest.mark.parametrize("spot_check", [0, "auto"])
def test_the_budget_holds_through_every_learn(run, day, random, held_out, spot_check):
    if not held_out:
        (run.repository.path / heldout.FILE).unlink()
    for _ in range(3):
        day(run, 600, spot_check)
        with nullcontext() if spot_check else pytest.warns(UserWarning, match="no spot checks"):
            assert learn(run).stored
    errors, accepted = risk(run, Inputs.drawn(random, 3_000))
    assert errors < 1.1 * 0.05 < 0.6 < accepted


def test_a_changed_meaning_is_learnt(tmp_path, random):
    run = World.built(tmp_path / "run", random, Guarantees(0.05, answer="corrected"), size=800)

    def changed(count):
        inputs = Inputs.drawn(random, count)
        return replace(inputs, labels=np.where(inputs.labels == 0, 1, inputs.labels))

    for _ in range(4):
        inputs = changed(400)
        answered(run, run.record(inputs, "auto", random=random)[1], inputs.labels).learn()
    assert 'what looks like "ant" now counts as "bee"' in run.detector.summary().replace(
        "class ", ""
    )
    result = run.assess(later := changed(1_500))
    assert (result.answer != later.labels)[result.accepted].mean() < 0.05
    assert result.accepted[result.prediction == 0].mean() > 0.4


def test_sets_and_class_budgets_hold_roughly_after_learn(tmp_path, day, random):
    own = {"class_risk": (ClassBudget((1,), 0.04),), "class_miss": (ClassBudget((2,), 0.03),)}
    run = World.built(tmp_path / "run", random, Guarantees(0.1, coverage=0.95, **own), size=1_500)
    for _ in range(3):
        day(run, 600, 0.1)
        learn(run)
    result = run.assess(later := Inputs.drawn(random, 6_000))
    wrong = result.accepted & (result.answer != later.labels)
    assert wrong[result.accepted & (result.answer == 1)].mean() < 1.2 * 0.04
    assert wrong[later.labels == 2].mean() < 1.2 * 0.03
    assert 0.93 < result.prediction_set[np.arange(6_000), later.labels].mean() < 0.99
    assert result.accepted.mean() > 0.7


def test_a_fit_that_proved_nothing_comes_to_accept_within_its_budget(tmp_path, day, random):
    with pytest.warns(UserWarning, match="No threshold"):
        run = World.built(tmp_path / "run", random, Guarantees(0.03), size=80)
    assert risk(run, Inputs.drawn(random, 200))[1] == 0
    found = []
    for count in (10, 100, 500, 500):
        day(run, count, "auto")
        found.append(risk(run.learn(), Inputs.drawn(random, 3_000)))
    assert max(errors for errors, _ in found) < 1.5 * 0.03
    assert found[-1][0] < 0.03 < 0.5 < found[-1][1]


def test_a_void_detector_is_revived_also_before_any_record(run, day, random):
    run.repository.relabel([0], [(run.repository.labels[0] + 1) % 4])
    assert run.void
    with pytest.warns(UserWarning, match="no spot checks"):
        assert not run.learn().void
    errors, accepted = risk(run, Inputs.drawn(random, 2_000))
    assert errors < 1.2 * 0.05 < 0.7 < accepted
    assert run.undo_learn().void
    with pytest.warns(UserWarning, match="void"):
        day(run, 100, 0.5)
    assert -100 <= run.learn().repository.ids[-1] < 0


def test_lessons_read_as_the_merged_classes_would_have():
    """Classes 0 and 2 have become one."""
    evidence = {
        "fit_classes": [2, 1, 0, -1],
        "fit_weights": [0.5, 0.3, 0.2, 0],
        "gaussian_classes": [0, 2, 1, -1],
        "gaussian_distances": [1.0, 4, 9, 0],
    }
    stored = {x: np.array([y]) for x, y in evidence.items()}
    near = {"neighbour_classes": np.array([[2, 1]]), "distances": np.ones((1, 2))}
    arrays = [np.empty((0, 1, 2), kind) for kind in (int, int, np.float32)]
    like = NeighborTable(("x",), *arrays, _evidence={x: y[None][:0] for x, y in stored.items()})
    merged = Translation(to_run=np.array([0, 1, 0]))
    table = payloads.served({7: payloads.pack(stored | near)}, like, merged)[1]
    assert table.labels.tolist() == [[[0, 1]]]
    assert {x: y[0, 0].tolist() for x, y in table._evidence.items()} == {
        "fit_classes": [0, 1, -1, -1],
        "fit_weights": [0.7, 0.3, 0, 0],
        "gaussian_classes": [0, -1, 1, -1],
        "gaussian_distances": [1, 0, 9, 0],
    }


@pytest.mark.both_databases
def test_changed_answers_reach_the_rows_and_undo_brings_all_back(run, day, random):
    day(run, 800, 0.5, answer=False)
    queue, later = Queue(run.journal), Inputs.drawn(random, 100)
    withdrawn, corrected = queue.for_bulk(range(800))[:2]
    queue.decide([withdrawn], 0, "Ada", "key")
    Queue(run.journal).review(run.queue()["prediction"].to_dict())
    run.learn()
    first, before, detector = rows(run), run.assess(later), files(run)[1]

    queue.undo("key", "tab")
    Queue(run.journal).review({corrected: UNKNOWN})
    day(run, 200, 0.1)
    lesson = learn(run)
    assert (lesson.removed, lesson.corrected) == (1, 1)
    assert withdrawn not in rows(run)
    assert rows(run)[corrected] == UNKNOWN
    second = rows(run)

    run.undo_learn()
    assert (rows(run), files(run)[1]) == (first, detector)
    np.testing.assert_allclose(run.assess(later).error_probability, before.error_probability)
    with pytest.raises(Error, match="nothing to undo"):
        run.undo_learn()
    assert rows(run.learn()) == second


def test_a_users_own_change_of_rows_stays(run, day, random):
    day(run, 800, 0.5)
    run.learn()
    gone = min(rows(run))
    lk.Repository.open(run.repository.path).remove([-gone])
    with pytest.raises(Error, match="changed since the last learn"):
        run.undo_learn()
    run.learn()
    assert gone not in rows(run)
    assert run.assess(Inputs.drawn(random, 50)).accepted.any()


def test_a_failure_changes_nothing(run, day, monkeypatch):
    day(run, 800, 0.5)
    before, shards = files(run), sorted((run.repository.path / "shards").iterdir())
    monkeypatch.setattr(Detector, "save", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        learn(run)
    assert files(run) == before
    assert sorted((run.repository.path / "shards").iterdir()) == shards
    monkeypatch.undo()
    assert learn(run).stored


def test_a_run_without_a_guarantee_learns_without_spot_checks(tmp_path, day, random):
    run = World.built(tmp_path / "plain", random, Guarantees(), size=300)
    day(run, 600, 0, "style")
    lesson = learn(run)
    assert lesson.stored > 0
    assert not run.assess(Inputs.drawn(random, 5)).accepted.any()


def test_a_second_journal_gets_ids_of_its_own(run, day):
    day(run, 800, 0.5)
    run.learn()
    first = rows(run)
    other = World(run.repository.path, run.repository.path.with_name("other.sqlite"))
    day(other, 800, 0.5)
    lesson = learn(other)
    assert len(other.repository) == 800 + 800 + len(first) + lesson.stored
    assert rows(run) == first


def test_an_older_copy_of_the_journal_is_refused(run, day, tmp_path):
    day(run, 600, 0.5)
    run.journal.database.close()
    shutil.copy(run.journal.path, tmp_path / "backup")
    day(run, 100, 0.5)
    run.learn()
    restored = World(run.repository.path, tmp_path / "backup")
    day(restored, 100, 0.5)
    with pytest.raises(Error, match="older copy"):
        learn(restored)


def test_rows_beside_text_ids_are_named():
    ids = np.array(["a", "review-12", "review-me", "review2-5"])
    assert LearnCursor(0).row_ids([7], ids).tolist() == ["review-7"]
    assert LearnCursor(0).numbers(ids).tolist() == [12]
    assert LearnCursor(1).numbers(ids).tolist() == [5]


def test_an_erased_input_is_in_no_file_and_the_guarantee_stays(run, random):
    inputs = Inputs.drawn(random, 800)
    run.record(inputs, 0.5, np.array([f"person{x}." for x in range(800)]), random=random)
    queue = run.queue()
    Queue(run.journal).review(dict(zip(queue.index, inputs.labels[queue.index - 1], strict=True)))
    run.learn()
    numbers = [min(rows(run)), int(run.journal.spot_checks()["number"][-1])]
    names = [f"person{x - 1}." for x in numbers]
    traces = [*map(str.encode, names), *(inputs.points[x - 1].tobytes() for x in numbers)]

    def found():
        contents = [x.read_bytes() for x in run.repository.path.rglob("*") if x.is_file()]
        return [any(trace in content for content in contents) for trace in traces]

    assert all(found())
    with pytest.raises(Error, match='no input with the id "nobody"'):
        run.erase(["nobody"])
    assert run.erase(names).last_removal == Removed(records=2, rows=2)
    assert not any(found())
    assert len(run.journal.records()) == 798
    assert risk(run, Inputs.drawn(random, 300))[1] > 0.5
    with pytest.raises(Error, match="nothing to undo"):
        run.undo_learn()


def test_status_and_learn_each_read_the_journal_in_one_transaction(run, day, monkeypatch):
    day(run, 600, 0.5)
    day(run, 600, 0.5, "new class")
    begin, statements = Sqlite._begin, []

    def counted(self, connection, statement):
        statements.append(statement)
        begin(self, connection, statement)

    monkeypatch.setattr(Sqlite, "_begin", counted)
    assert len(run.status().unfamiliar)
    assert statements == ["BEGIN"]
    assert learn(run).stored
    assert statements == ["BEGIN", "BEGIN", "BEGIN IMMEDIATE"]

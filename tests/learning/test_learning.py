import shutil
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from layerknn.learning.window import Window

import layerknn as lk
from benchmarks.loop.world import Inputs, World
from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import Error
from layerknn.detector.detector import Detector
from layerknn.detector.guarantees import Guarantees
from layerknn.journal.database import Database
from layerknn.journal.queue import Queue
from layerknn.learning import heldout, undo
from layerknn.learning.cursor import LearnCursor, stored_labels
from layerknn.learning.refit import RESTARTED, Examples, together

pytestmark = pytest.mark.filterwarnings("error")


def learn(run):
    return run.learn().last_learn


def learn_as_if(run, changed_at):
    """For what `learn` does once it has found a change at this record, or none."""
    with patch("layerknn.learning.learn.changed_at", return_value=changed_at):
        return learn(run)


def progress(run):
    return LearnCursor.of(run.repository, run.journal.identity())


def rows(run):
    return stored_labels(run.repository, progress(run))


def risk(run, inputs):
    result = run.assess(inputs)
    return (result.answer != inputs.labels)[result.accepted].mean(), result.accepted.mean()


def files(run):
    return [
        (run.repository.path / name).read_bytes() for name in ("manifest.json", "detector.json")
    ]


def test_after_a_new_class_the_budget_holds_again(run, day, random):
    day(run, 600, 0.5)
    later = Inputs.drawn(random, 2_000, "new class")
    assert risk(run, later)[0] > 0.08
    truth = day(run, 1_200, 0.5, "new class")
    lesson = learn(run)
    assert str(lesson).startswith(RESTARTED)
    spots = run.journal.spot_checks()["number"]
    answered = run.reviews()["label"]
    # A quarter of those since the drift become rows, and only the others calibrate.
    aside = np.intersect1d(spots, list(rows(run)))
    assert aside.min() >= min(truth)
    assert len(aside) + lesson.spot_checks == (spots >= min(truth)).sum()
    assert 2 < lesson.spot_checks / len(aside) < 4
    assert rows(run) == answered.drop(np.setdiff1d(spots, aside)).to_dict()
    assert len(run.repository) == 800 + len(rows(run))
    assert lesson.fitted_on == 800 + len(answered) - lesson.spot_checks
    errors, accepted = risk(run, later)
    assert errors < 0.05
    assert accepted > 0.5
    assert not learn(run).changed
    Queue(run.journal).review({int(aside[0]): (answered[aside[0]] + 1) % 4})
    assert learn(run).corrected == 1


def test_held_out_samples_stand_in_for_missing_spot_checks(run, day, random):
    day(run, 300, 0.02)
    with pytest.warns(UserWarning, match=r"stands.* rests on the held-out.* about \d+ more spot"):
        lesson = learn(run)
    assert len(run.repository) == 800 + lesson.stored > 800
    # None of them is also fitted on.
    assert lesson.fitted_on + lesson.held_out == 800 + lesson.stored
    assert run.detector._policy.calibrated_samples == lesson.held_out + lesson.spot_checks
    errors, accepted = risk(run, Inputs.drawn(random, 2_000))
    assert errors < 0.05 < 0.7 < accepted
    day(run, 2 * lesson.missing, 1)
    # Nothing has changed, so the spot checks of both detectors add up.
    assert run.status().inputs == 300 + 2 * lesson.missing
    lesson = learn(run)
    assert (lesson.held_out, lesson.missing) == (0, 0)
    assert run.detector._policy.calibrated_samples == lesson.spot_checks


@pytest.mark.parametrize("why", ["no held-out data", "calibrated since", "no proof"])
def test_too_few_spot_checks_leave_a_standing_guarantee_alone(run, day, random, why):
    if why == "no held-out data":
        (run.repository.path / heldout.FILE).unlink()
    elif why == "calibrated since":
        inputs = Inputs.drawn(random, 600)
        seen = replace(run.observed(inputs), labels=inputs.labels)
        detector = run.detector._calibrated(seen, run.detector._policy.asked)
        detector.save(run.repository.path / "detector.json")
    day(run, 300, 0)
    if why == "no proof":
        Queue(run.journal).review(dict.fromkeys(day(run, 40, 1, answer=False), UNKNOWN))
    before, shards = files(run), sorted((run.repository.path / "shards").iterdir())
    with pytest.warns(UserWarning, match=r"Nothing was learnt yet.* about \d+ more spot checks"):
        lesson = learn_as_if(run, None)
    assert not lesson.changed
    assert (files(run), sorted((run.repository.path / "shards").iterdir())) == (before, shards)
    if why != "no proof":
        day(run, 2 * lesson.missing, 1)
        assert learn(run).stored > 0


def test_few_spot_checks_a_day_add_up_although_the_old_drift_still_shows(run, day):
    for _ in range(2):
        truth = day(run, 30, 0.5, "style")
        with pytest.warns(UserWarning, match="nothing is accepted"):
            learn_as_if(run, min(truth))
    assert (progress(run).since, progress(run).compared) == (1, len(run.journal.spot_checks()))


@pytest.mark.parametrize("spot_check", [0, 0.02])
def test_after_a_drift_nothing_is_accepted_until_enough_spot_checks(run, day, random, spot_check):
    day(run, 300, spot_check, "style")
    why = r"waiting for about \d+ more spot checks.*The inputs have drifted.*nothing is accepted"
    with pytest.warns(UserWarning, match=why):
        lesson = learn(run)
    assert lesson.stored > 0 < lesson.missing
    assert not run.assess(Inputs.drawn(random, 50)).accepted.any()
    # People now see every input, so half of them become spot checks.
    day(run, 1_400, 0.02, "style")
    lesson = learn_as_if(run, None)
    assert (lesson.missing, lesson.restarted) == (0, False)
    assert risk(run, Inputs.drawn(random, 1_000, "style"))[1] > 0.5


def test_skipped_spot_checks_count_as_errors(run, day, random, monkeypatch):
    """Reviewers skip all that the model gets wrong, so the answers alone look flawless."""
    truth = day(run, 1_200, 0.6, "meaning", answer=False)
    queue = run.queue()
    easy = {x: truth[x] for x, said in queue["prediction"].items() if truth[x] == said}
    Queue(run.journal).review(easy)
    later = Inputs.drawn(random, 2_000, "meaning")
    careless = World(
        shutil.copytree(run.repository.path, run.repository.path.with_name("careless"))
    )
    with pytest.warns(UserWarning, match=r"\d+ were skipped.* count as errors"):
        lesson = learn_as_if(run, 1)
    assert lesson.unanswered > 50
    assert not run.assess(later).accepted.any()

    monkeypatch.setattr(Window, "of", answered_only(Window.of))
    learn_as_if(careless, 1)
    assert risk(careless, later)[0] > 0.1


def answered_only(of):
    def careless(*arguments):
        window = of(*arguments)
        answered = window.calibrating[window.calibrating.answered]
        return Window(answered, window.usual, window.earlier, 0)

    return careless


def test_a_backlog_is_not_taken_for_skipping(run, day):
    day(run, 800, 0.5)
    day(run, 800, 0.5, answer=False)
    lesson = learn(run)
    assert (lesson.unanswered, lesson.missing) == (0, 0)
    assert lesson.spot_checks < 500


def test_answering_the_newest_items_first_does_not_cost_the_guarantee(run, day):
    day(run, 600, 0.5, answer=False)
    day(run, 600, 0.5)
    with pytest.warns(UserWarning, match="Nothing was learnt yet.*left behind in the queue"):
        assert not learn(run).changed


def test_a_spot_check_does_not_find_its_own_copy(run, random):
    inputs = Inputs.drawn(random, 600)
    for spot_check in (0, 1):
        run.record(inputs, spot_check)
    queue = run.queue()
    Queue(run.journal).review(dict(zip(queue.index, inputs.labels[queue["id"]], strict=True)))
    lesson = learn(run)
    assert lesson.stored > 10
    examples = Examples.like(run.detector, run.repository, run.journal, progress(run), {})
    spots = together(examples.spot_checks(run.journal.spot_checks()))
    assert len(spots) == 600
    assert spots.table.distances[:, 0, 0].min() > 0.01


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
    day(run, 200, 0)
    lesson = learn(run)
    assert (lesson.removed, lesson.corrected) == (1, 1)
    assert withdrawn not in rows(run)
    assert rows(run)[corrected] == UNKNOWN
    second = rows(run)

    run.undo_learn()
    assert (rows(run), files(run)[1]) == (first, detector)
    np.testing.assert_allclose(run.assess(later).error_probability, before.error_probability)
    assert run.assess(later).accepted.tolist() == before.accepted.tolist()
    with pytest.raises(Error, match="nothing to undo"):
        run.undo_learn()
    assert rows(run.learn()) == second


def test_a_users_own_change_of_rows_stays_and_is_proved_again(run, day, random):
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


def test_without_held_out_data_a_few_reviews_keep_the_weights(run, day, random):
    (run.repository.path / heldout.FILE).unlink()
    day(run, 900, 0.5)
    weights = run.detector._scorer.model.weights
    lesson = learn(run)
    assert (lesson.fitted_on, lesson.missing) == (0, 0)
    np.testing.assert_array_equal(run.detector._scorer.model.weights, weights)
    assert risk(run, Inputs.drawn(random, 500))[1] > 0.5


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
    assert len(other.repository) == 800 + len(first) + lesson.stored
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
    numbers = [min(rows(run)), int(run.journal.spot_checks()["number"][0])]
    names = [f"person{x - 1}." for x in numbers]
    traces = [*map(str.encode, names), *(inputs.points[x - 1].tobytes() for x in numbers)]

    def found():
        contents = [x.read_bytes() for x in run.repository.path.rglob("*") if x.is_file()]
        return [any(trace in content for content in contents) for trace in traces]

    assert all(found())
    with pytest.raises(Error, match='no input with the id "nobody"'):
        run.erase(["nobody"])
    assert run.erase(names).last_removal == undo.Removed(records=2, rows=1)
    assert not any(found())
    assert len(run.journal.records()) == 798
    assert risk(run, Inputs.drawn(random, 300))[1] > 0.5
    with pytest.raises(Error, match="nothing to undo"):
        run.undo_learn()


def test_status_and_learn_each_read_the_journal_in_one_transaction(run, day, monkeypatch):
    day(run, 600, 0.5)
    day(run, 600, 0.5, "new class")
    begin, statements = Database._begin, []

    def counted(self, connection, statement):
        statements.append(statement)
        begin(self, connection, statement)

    monkeypatch.setattr(Database, "_begin", counted)
    assert len(run.status().unfamiliar)
    assert statements == ["BEGIN"]
    assert learn(run).stored
    assert statements == ["BEGIN", "BEGIN", "BEGIN IMMEDIATE"]

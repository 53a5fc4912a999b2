import shutil
from dataclasses import replace

import numpy as np
import pytest

import layerknn as lk
from benchmarks.loop.world import Inputs, Run
from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import Error
from layerknn.detector.detector import Detector
from layerknn.detector.guarantees import Guarantees
from layerknn.journal import reviewing
from layerknn.journal.queue import Queue
from layerknn.learning import erase, heldout, undo
from layerknn.learning import learn as learning
from layerknn.learning.cursor import LearnCursor
from layerknn.learning.examples import Examples, together
from layerknn.learning.row_edits import stored_labels
from layerknn.learning.window import Window
from layerknn.status import build

pytestmark = pytest.mark.filterwarnings("error")


def learn(run, changed_at=None):
    return learning.learn(run.again().folder, run.journal, changed_at), run.again()


def progress(run):
    return LearnCursor.of(run.folder, run.journal.identity())


def rows(run):
    return stored_labels(run.folder, progress(run))


def risk(run, inputs):
    result = run.assess(inputs)
    return (result.answer != inputs.labels)[result.accepted].mean(), result.accepted.mean()


def files(run):
    return [(run.folder.path / name).read_bytes() for name in ("manifest.json", "detector.json")]


def test_after_a_new_class_the_budget_holds_again(run, day, random):
    day(run, 600, 0.5)
    later = Inputs.drawn(random, 2_000, "new class")
    assert risk(run, later)[0] > 0.08
    truth = day(run, 1_200, 0.5, "new class")
    lesson, run = learn(run, changed_at=min(truth))
    assert lesson.sentences()[0] == learning.RESTARTED
    spots = run.journal.spot_checks()["number"]
    answered = reviewing.answered_items(run.journal)["label"]
    # A quarter of those since the drift become rows, and only the others calibrate.
    aside = np.intersect1d(spots, list(rows(run)))
    assert aside.min() >= min(truth)
    assert len(aside) + lesson.spot_checks == (spots >= min(truth)).sum()
    assert 2 < lesson.spot_checks / len(aside) < 4
    assert rows(run) == answered.drop(np.setdiff1d(spots, aside)).to_dict()
    assert len(run.folder) == 800 + len(rows(run))
    assert lesson.fitted_on == 800 + len(answered) - lesson.spot_checks
    errors, accepted = risk(run, later)
    assert errors < 0.05
    assert accepted > 0.5
    assert not learn(run)[0].changed
    reviewing.review(run.journal, {int(aside[0]): (answered[aside[0]] + 1) % 4})
    assert learn(run)[0].corrected == 1


def test_held_out_samples_stand_in_for_missing_spot_checks(run, day, random):
    day(run, 300, 0.02)
    with pytest.warns(UserWarning, match=r"stands.* rests on the held-out.* about \d+ more spot"):
        lesson, run = learn(run)
    assert len(run.folder) == 800 + lesson.stored > 800
    # None of them is also fitted on.
    assert lesson.fitted_on + lesson.held_out == 800 + lesson.stored
    assert run.detector._policy.calibrated_samples == lesson.held_out + lesson.spot_checks
    errors, accepted = risk(run, Inputs.drawn(random, 2_000))
    assert errors < 0.05 < 0.7 < accepted
    day(run, 2 * lesson.missing, 1)
    # Nothing has changed, so the spot checks of both detectors add up.
    assert (
        build.of_journal(run.folder, run.detector, run.journal).inputs == 300 + 2 * lesson.missing
    )
    lesson, run = learn(run)
    assert (lesson.held_out, lesson.missing) == (0, 0)
    assert run.detector._policy.calibrated_samples == lesson.spot_checks


@pytest.mark.parametrize("why", ["no held-out data", "calibrated since", "no proof"])
def test_too_few_spot_checks_leave_a_standing_guarantee_alone(run, day, random, why):
    if why == "no held-out data":
        (run.folder.path / heldout.FILE).unlink()
    elif why == "calibrated since":
        inputs = Inputs.drawn(random, 600)
        seen = replace(run.observed(inputs), labels=inputs.labels)
        run.folder.save_detector(
            run.detector._calibrated(seen, run.detector._policy.asked).save, True
        )
        run = run.again()
    day(run, 300, 0)
    if why == "no proof":
        reviewing.review(run.journal, dict.fromkeys(day(run, 40, 1, answer=False), UNKNOWN))
    before, shards = files(run), sorted((run.folder.path / "shards").iterdir())
    with pytest.warns(UserWarning, match=r"Nothing was learnt yet.* about \d+ more spot checks"):
        lesson, run = learn(run)
    assert not lesson.changed
    assert (files(run), sorted((run.folder.path / "shards").iterdir())) == (before, shards)
    if why != "no proof":
        day(run, 2 * lesson.missing, 1)
        assert learn(run)[0].stored > 0


def test_few_spot_checks_a_day_add_up_although_the_old_drift_still_shows(run, day):
    for _ in range(2):
        truth = day(run, 30, 0.5, "style")
        with pytest.warns(UserWarning, match="nothing is accepted"):
            run = learn(run, changed_at=min(truth))[1]
    assert (progress(run).since, progress(run).compared) == (1, len(run.journal.spot_checks()))


@pytest.mark.parametrize("spot_check", [0, 0.02])
def test_after_a_drift_nothing_is_accepted_until_enough_spot_checks(run, day, random, spot_check):
    truth = day(run, 300, spot_check, "style")
    why = r"waiting for about \d+ more spot checks.*The inputs have drifted.*nothing is accepted"
    with pytest.warns(UserWarning, match=why):
        lesson, run = learn(run, min(truth))
    assert lesson.stored > 0 < lesson.missing
    assert not run.assess(Inputs.drawn(random, 50)).accepted.any()
    # People now see every input, so half of them become spot checks.
    day(run, 1_400, 0.02, "style")
    lesson, run = learn(run)
    assert (lesson.missing, lesson.restarted) == (0, False)
    assert risk(run, Inputs.drawn(random, 1_000, "style"))[1] > 0.5


def test_skipped_spot_checks_count_as_errors(run, day, random, monkeypatch):
    """Reviewers skip all that the model gets wrong, so the answers alone look flawless."""
    truth = day(run, 1_200, 0.6, "meaning", answer=False)
    queue = reviewing.open_items(run.journal)
    easy = {x: truth[x] for x, said in queue["prediction"].items() if truth[x] == said}
    reviewing.review(run.journal, easy)
    later = Inputs.drawn(random, 2_000, "meaning")
    careless = Run(shutil.copytree(run.folder.path, run.folder.path.with_name("careless")))
    with pytest.warns(UserWarning, match=r"\d+ were skipped.* count as errors"):
        lesson, run = learn(run, 1)
    assert lesson.unanswered > 50
    assert not run.assess(later).accepted.any()

    monkeypatch.setattr(Window, "of", answered_only(Window.of))
    assert risk(learn(careless, 1)[1], later)[0] > 0.1


def answered_only(of):
    def careless(*arguments):
        window = of(*arguments)
        answered = window.calibrating[window.calibrating.answered]
        return Window(answered, window.usual, window.earlier, 0)

    return careless


def test_a_backlog_is_not_taken_for_skipping(run, day):
    day(run, 800, 0.5)
    day(run, 800, 0.5, answer=False)
    lesson, _ = learn(run)
    assert (lesson.unanswered, lesson.missing) == (0, 0)
    assert lesson.spot_checks < 500


def test_answering_the_newest_items_first_does_not_cost_the_guarantee(run, day):
    day(run, 600, 0.5, answer=False)
    day(run, 600, 0.5)
    with pytest.warns(UserWarning, match="Nothing was learnt yet.*left behind in the queue"):
        assert not learn(run)[0].changed


def test_a_spot_check_does_not_find_its_own_copy(run, random):
    inputs = Inputs.drawn(random, 600)
    for spot_check in (0, 1):
        run.record(inputs, spot_check)
    queue = reviewing.open_items(run.journal)
    reviewing.review(run.journal, dict(zip(queue.index, inputs.labels[queue["id"]], strict=True)))
    lesson, run = learn(run)
    assert lesson.stored > 10
    examples = Examples.like(run.detector, run.folder, run.journal, progress(run), {})
    spots = together(examples.spot_checks(run.journal.spot_checks()))
    assert len(spots) == 600
    assert spots.table.distances[:, 0, 0].min() > 0.01


def test_changed_answers_reach_the_rows_and_undo_brings_all_back(run, day, random):
    day(run, 800, 0.5, answer=False)
    queue, later = Queue(run.journal), Inputs.drawn(random, 100)
    withdrawn, corrected = queue.for_bulk(range(800))[:2]
    queue.decide([withdrawn], 0, "Ada", "key")
    reviewing.review(run.journal, reviewing.open_items(run.journal)["prediction"].to_dict())
    run = learn(run)[1]
    first, before, detector = rows(run), run.assess(later), files(run)[1]

    queue.undo("key", "tab")
    reviewing.review(run.journal, {corrected: UNKNOWN})
    day(run, 200, 0)
    lesson, run = learn(run)
    assert (lesson.removed, lesson.corrected) == (1, 1)
    assert withdrawn not in rows(run)
    assert rows(run)[corrected] == UNKNOWN
    second = rows(run)

    undo.undo(run.folder, run.journal)
    run = run.again()
    assert (rows(run), files(run)[1]) == (first, detector)
    np.testing.assert_allclose(run.assess(later).error_probability, before.error_probability)
    assert run.assess(later).accepted.tolist() == before.accepted.tolist()
    with pytest.raises(Error, match="nothing to undo"):
        undo.undo(run.folder, run.journal)
    assert rows(learn(run)[1]) == second


def test_a_users_own_change_of_rows_stays_and_is_proved_again(run, day, random):
    day(run, 800, 0.5)
    run = learn(run)[1]
    gone = min(rows(run))
    lk.Repository.open(run.folder.path).remove([-gone])
    with pytest.raises(Error, match="changed since the last learn"):
        undo.undo(run.again().folder, run.journal)
    run = learn(run)[1]
    assert gone not in rows(run)
    assert run.assess(Inputs.drawn(random, 50)).accepted.any()


def test_a_failure_changes_nothing(run, day, monkeypatch):
    day(run, 800, 0.5)
    before, shards = files(run), sorted((run.folder.path / "shards").iterdir())
    monkeypatch.setattr(Detector, "save", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        learn(run)
    assert files(run) == before
    assert sorted((run.folder.path / "shards").iterdir()) == shards
    monkeypatch.undo()
    assert learn(run)[0].stored


def test_without_held_out_data_a_few_reviews_keep_the_weights(run, day, random):
    (run.folder.path / heldout.FILE).unlink()
    day(run, 900, 0.5)
    lesson, learnt = learn(run)
    assert (lesson.fitted_on, lesson.missing) == (0, 0)
    np.testing.assert_array_equal(
        learnt.detector._scorer.model.weights, run.detector._scorer.model.weights
    )
    assert risk(learnt, Inputs.drawn(random, 500))[1] > 0.5


def test_a_run_without_a_guarantee_learns_without_spot_checks(tmp_path, day, random):
    run = Run.built(tmp_path / "plain", random, Guarantees(), size=300)
    day(run, 600, 0, "style")
    lesson, run = learn(run)
    assert lesson.stored > 0
    assert run.assess(Inputs.drawn(random, 5)).accepted is None


def test_a_second_journal_gets_ids_of_its_own(run, day):
    day(run, 800, 0.5)
    run = learn(run)[1]
    first = rows(run)
    other = Run(run.folder.path, run.folder.path.with_name("other.sqlite"))
    day(other, 800, 0.5)
    lesson, other = learn(other)
    assert len(other.folder) == 800 + len(first) + lesson.stored
    assert rows(run.again()) == first


def test_an_older_copy_of_the_journal_is_refused(run, day, tmp_path):
    day(run, 600, 0.5)
    run.journal.database.close()
    shutil.copy(run.journal.path, tmp_path / "backup")
    day(run, 100, 0.5)
    run = learn(run)[1]
    restored = Run(run.folder.path, tmp_path / "backup")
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
    queue = reviewing.open_items(run.journal)
    reviewing.review(
        run.journal, dict(zip(queue.index, inputs.labels[queue.index - 1], strict=True))
    )
    run = learn(run)[1]
    numbers = [min(rows(run)), int(run.journal.spot_checks()["number"][0])]
    names = [f"person{x - 1}." for x in numbers]
    traces = [*map(str.encode, names), *(inputs.points[x - 1].tobytes() for x in numbers)]

    def found():
        contents = [x.read_bytes() for x in run.folder.path.rglob("*") if x.is_file()]
        return [any(trace in content for content in contents) for trace in traces]

    assert all(found())
    with pytest.raises(Error, match='no input with the id "nobody"'):
        erase.numbers_of(run.journal, ["nobody"])
    gone = erase.erase(run.folder, run.journal, erase.numbers_of(run.journal, names))
    assert gone == erase.Erased(records=2, rows=1)
    assert not any(found())
    run = run.again()
    assert len(run.journal.records()) == 798
    assert risk(run, Inputs.drawn(random, 300))[1] > 0.5
    with pytest.raises(Error, match="nothing to undo"):
        undo.undo(run.folder, run.journal)

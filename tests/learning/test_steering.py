"""`assess` follows the account in every process, without waiting for `learn`."""

import os
import pickle
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import layerknn as lk
from benchmarks.loop.world import Inputs, World, model
from layerknn.detector.guarantees import ClassBudget, Guarantees
from layerknn.journal import database, latest
from layerknn.journal.queue import Queue
from layerknn.journal.schema import PAUSED
from layerknn.status import steering
from layerknn.status.steering import FIRST_PAUSE, MOST_CREDIT
from tests.learning.conftest import answered, built, risk, work

pytestmark = pytest.mark.filterwarnings("error")


def spoilt(random, count, where=lambda inputs: True):
    """Usual inputs whose labels have all moved on by one class, or only those `where` says."""
    inputs = Inputs.drawn(random, count)
    return replace(inputs, labels=(inputs.labels + where(inputs)) % 4)


def live(run, inputs, random, spot_check="auto"):
    result, records = run.record(inputs, spot_check, random=random)
    answered(run, records, inputs.labels)
    return result


def debt(run, place=0):
    return run._current().steering.course.rules()[place].debt


def test_every_process_follows_the_account_whether_it_records_or_not(monitor, random):
    path, later = monitor.repository.path, Inputs.drawn(random, 200).points
    server = lk.Monitor.open(path, model)
    assert server.assess(later).accepted.mean() > 0.8
    work(monitor, spoilt(random, 400), 0.2)
    others = server, lk.Monitor.open(path, model), pickle.loads(pickle.dumps(server))
    verdicts = [x.assess(later).accepted.tolist() for x in others]
    assert verdicts == [monitor.assess(later, record=True).accepted.tolist()] * 3
    assert np.mean(verdicts[0]) < 0.1
    assert server.detector._digest == monitor.detector._digest
    assert not server.detector._policy.estimated


def test_recording_and_the_size_of_a_call_change_no_verdict_under_debt(monitor, random):
    work(monitor, spoilt(random, 500, lambda x: x.labels == 0), 0.3)
    later = Inputs.drawn(random, 40).points
    whole = monitor.assess(later).accepted
    assert 0.1 < whole.mean() < 0.85
    assert [monitor.assess(x[None]).accepted[0] for x in later] == whole.tolist()
    assert [monitor.assess(x[None], record=True).accepted[0] for x in later] == whole.tolist()


def test_one_input_per_call_is_stopped_soon(run, random):
    accepted = [live(run, spoilt(random, 1), random, 0.3).accepted[0] for _ in range(70)]
    assert any(accepted[:5])
    assert not any(accepted[-15:])


def test_the_last_threshold_stands_while_the_queue_waits(run, random):
    live(run, spoilt(random, 500, lambda x: x.labels == 0), random, 0.3)
    later = Inputs.drawn(random, 300)
    before = run.assess(later).accepted
    assert 0.1 < before.mean() < 0.85
    for _ in range(3):
        run.record(Inputs.drawn(random, 500), 0.3, random=random)
    for process in (run, World(run.repository.path)):
        assert process.assess(later).accepted.tolist() == before.tolist()


def test_a_skipped_spot_check_counts_as_wrong_until_it_is_answered(run, random):
    inputs, later = Inputs.drawn(random, 1_000), Inputs.drawn(random, 300)
    result, records = run.record(inputs, 0.1, random=random)
    hard = np.intersect1d(run.queue().index, records[result.accepted])[:30]
    for number in hard.tolist():
        Queue(run.journal).skip(number, "Ada", f"skip {number}")
    answered(run, np.setdiff1d(records, hard), inputs.labels[~np.isin(records, hard)])
    assert debt(run).errors > 150
    doubting = risk(run, later)[1]
    run.review(hard, inputs.labels[hard - 1])
    assert debt(run).errors < 30
    assert doubting + 0.05 < risk(run, later)[1]


@pytest.mark.both_databases
def test_spot_checks_that_reviewers_leave_behind_count_as_wrong(run, random):
    """They pass over all that the model gets wrong, so the answers alone look flawless."""
    for _ in range(4):
        inputs = Inputs.drawn(random, 500, "meaning")
        result, records = run.record(inputs, 0.3, random=random)
        easy = result.answer == inputs.labels
        answered(run, records[easy], inputs.labels[easy])
    assert debt(run).errors > 50


def test_a_good_year_does_not_excuse_a_bad_week(run, random):
    for _ in range(2):
        inputs = Inputs.drawn(random, 3_500)
        live(run, replace(inputs, labels=inputs.outputs.argmax(axis=1)), random, 0.1)
    assert debt(run).errors >= -MOST_CREDIT - 1e-6
    # These add fewer errors than the 300 that the budget has allowed so far.
    live(run, spoilt(random, 250), random, 0.2)
    assert debt(run).errors > 100
    assert risk(run, Inputs.drawn(random, 300))[1] < 0.3


def treacherous(run, random, calls, size):
    """A stream that is wrong exactly where it is accepted. Gives each call's errors."""
    errors = []
    for _ in range(calls):
        result, records = run.record(Inputs.drawn(random, size), "auto", random=random)
        answered(run, records, (result.answer + result.accepted) % 4)
        errors.append(result.accepted.sum())
    return np.array(errors)


def test_a_stream_that_is_wrong_only_once_accepted_adds_errors_ever_more_rarely(run, random):
    errors = treacherous(run, random, 36, 150)
    assert errors[:9].sum() > errors[9:].sum()
    assert errors[18:].sum() < 0.03 * 18 * 150


@pytest.mark.parametrize("learning", [False, True])
def test_an_honest_stream_recovers_from_one_catastrophic_batch(run, random, learning):
    live(run, Inputs.drawn(random, 500), random)
    live(run, spoilt(random, 500), random)
    shares = []
    for number in range(10):
        if learning and number % 4 == 0:
            run.learn()
        shares.append(live(run, Inputs.drawn(random, 400), random).accepted.mean())
    errors, accepted = risk(run, Inputs.drawn(random, 1_000))
    assert shares[0] < 0.3
    assert errors < 0.05
    assert accepted > 0.5


@pytest.mark.parametrize("kind", ["class_risk", "class_miss"])
def test_a_class_budget_steers_by_its_own_account(tmp_path, random, kind):
    """Few enough go wrong for the overall budget, and all are answers of 1 for members of 0."""
    own = {kind: (ClassBudget((int(kind == "class_risk"),), 0.1),)}
    run = World.built(tmp_path / "run", random, Guarantees(0.3, **own))

    def changed(count):
        inputs = Inputs.drawn(random, count)
        moved = (inputs.labels == 1) & (random.random(count) < 0.5)
        return replace(inputs, labels=np.where(moved, 0, inputs.labels))

    assert risk(run, Inputs.drawn(random, 300))[1] > 0.8
    for _ in range(3):
        live(run, changed(400), random, 0.3)
    assert debt(run, 0).errors <= 0 < debt(run, 1).errors
    result = run.assess(later := changed(1_000))
    wrong = result.accepted & (result.answer == 1) & (later.labels == 0)
    assert wrong.sum() < 0.1 * (later.labels == 0).sum()
    assert result.accepted[result.answer > 1].mean() > 0.7


def test_a_class_is_paused_for_as_long_as_its_own_account_says(tmp_path, random):
    """The inputs of the other classes go on in between, and must not count as the pause's end."""
    run = World.built(tmp_path / "run", random, Guarantees(class_risk=(ClassBudget((1,), 0.1),)))
    for _ in range(100):
        result, records = run.record(Inputs.drawn(random, 400), 0.5, random=random)
        answered(run, records, np.where(result.accepted & (result.answer == 1), 0, result.answer))
        if debt(run).stance == PAUSED:
            break
    assert debt(run).pause_left == FIRST_PAUSE
    left = []
    for _ in range(6):
        live(run, Inputs.drawn(random, FIRST_PAUSE // 4), random, 1)
        left.append(debt(run).pause_left)
    assert FIRST_PAUSE > left[0] > left[1] > left[2] > 0 == left[-1]


@pytest.mark.both_databases
def test_a_segment_steers_by_its_own_account(tmp_path, random):
    monitor, held = built(tmp_path / "run")
    names = np.resize(["north", "south"], 700)
    monitor.fit((held.points, held.labels), k=10, max_risk=0.15, segment=names)
    work(monitor, Inputs.drawn(random, 500), 0.2, segment="north")
    work(monitor, spoilt(random, 100), 0.3, segment="south")
    work(monitor, Inputs.drawn(random, 500), 0.2, segment="north")
    later = Inputs.drawn(random, 200)
    assert risk(monitor, later, segment="north")[1] > 0.7
    assert risk(monitor, later, segment="south")[1] < 0.2


@pytest.mark.parametrize("learning", [False, True])
@pytest.mark.parametrize("changed", ["segment", "class"])
def test_a_change_is_blamed_on_the_segment_or_class_that_has_it(
    tmp_path, random, changed, learning
):
    monitor, held = built(tmp_path / "run")
    names = ["north", "south", "north", "tiny", "south"]
    monitor.fit((held.points, held.labels), k=10, max_risk=0.15, segment=np.resize(names, 700))
    segments = np.resize(names, 300)

    def is_changed(inputs):
        return segments == "tiny" if changed == "segment" else inputs.labels == 0

    for _ in range(3):
        work(monitor, spoilt(random, 300, is_changed), 0.3, segment=segments)
        if learning:
            monitor.learn()
    later = Inputs.drawn(random, 300)
    accepted = monitor.assess(later.points, segment=segments).accepted
    assert accepted[is_changed(later)].mean() < 0.25
    assert accepted[~is_changed(later)].mean() > 0.6


def test_a_surplus_is_held_back_in_its_own_batch_while_familiar_inputs_pass(monitor, random):
    inputs = Inputs.drawn(random, 400)
    inputs.points[::2, -1] += 3
    usual = monitor.assess(inputs.points[1::2]).accepted.mean()
    result = monitor.assess(inputs.points)
    sure = result.answer_error_probability < 0.1
    assert result.accepted[::2][sure[::2]].mean() < 0.7 * result.accepted[1::2].mean()
    assert result.accepted[1::2].mean() > 0.5 * usual
    assert not list(monitor.repository.path.glob("journal*"))


def test_auto_draws_few_while_calm_and_more_after_a_surprise(run, random):
    def chance(spot_check="auto"):
        live(run, Inputs.drawn(random, 500), random, spot_check)
        return run.journal.records()["spot_rate"][-500:]

    calm = np.median([chance().mean() for _ in range(5)])
    live(run, spoilt(random, 300), random)
    assert 0.005 < calm < 0.08
    assert chance().mean() > 2 * calm
    assert (chance(0.04) == np.float32(0.04)).all()
    chance(0)
    rates = run.journal.records()["spot_rate"]
    assert latest.least_chance(run.journal) == rates[rates > 0].min()


def test_a_read_only_journal_steers_and_a_damaged_one_leaves_the_last_thresholds(monitor, random):
    work(monitor, spoilt(random, 300), 0.3)
    later, file = Inputs.drawn(random, 100).points, monitor._state.journal.path
    expected = monitor.assess(later).accepted.tolist()
    monitor._state.journal.database.close()
    file.chmod(0o444)
    content = file.read_bytes()
    assert lk.Monitor.open(file.parent, model).assess(later).accepted.tolist() == expected
    assert file.read_bytes() == content
    file.unlink()
    file.write_bytes(b"no database" * 100)
    with pytest.warns(UserWarning, match="last thresholds stand.*damaged"):
        assert monitor.assess(later).accepted.tolist() == expected


@pytest.mark.skipif(os.name != "posix" or os.geteuid() == 0, reason="needs permissions to count")
def test_a_journal_that_is_missing_or_out_of_reach_stops_no_assess(monitor, random, tmp_path):
    later, closed = Inputs.drawn(random, 50).points, tmp_path / "closed"
    server = lk.Monitor.open(monitor.repository.path, model, journal=closed / "journal.sqlite")
    expected = server.assess(later).accepted.tolist()
    closed.mkdir(0)
    with pytest.warns(UserWarning, match="last thresholds stand"):
        assert server.assess(later).accepted.tolist() == expected
    closed.rmdir()


def test_a_locked_journal_is_waited_for_once_and_not_in_every_call(monitor, random, monkeypatch):
    monkeypatch.setattr(database, "PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(steering, "_NOTICEABLE_SECONDS", 0)
    monkeypatch.setattr(steering, "_RESPITE", 10**6)
    later, journal = Inputs.drawn(random, 50).points, monitor._state.journal
    expected = monitor.assess(later, record=True).accepted.tolist()
    journal.database.close()
    with closing(sqlite3.connect(journal.path, isolation_level=None)) as other:
        other.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        with pytest.warns(UserWarning, match="last thresholds stand.*locked"):
            assert monitor.assess(later).accepted.tolist() == expected
        assert monitor.assess(later).accepted.tolist() == expected


def test_threads_share_a_monitor_while_answers_arrive(monitor, random):
    batches = [spoilt(random, 25) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: work(monitor, inputs), batches))
    assert sorted(np.concatenate([x.records for x in results])) == [*range(1, 401)]
    later = Inputs.drawn(random, 100).points
    fresh = lk.Monitor.open(monitor.repository.path, model).assess(later).accepted
    assert monitor.assess(later).accepted.tolist() == fresh.tolist()
    assert fresh.mean() < 0.1


@pytest.mark.parametrize("recording", [True, False])
def test_a_change_of_classes_keeps_the_latest_inputs(monitor, random, recording):
    strange = Inputs.drawn(random, 330).points
    strange[:, -1] += 3
    monitor.assess(strange[:300], record=recording)
    monitor.add_classes(["elk"]).rename_classes({"ant": "wasp"})
    server = lk.Monitor.open(monitor.repository.path, model) if recording else monitor
    assert server.assess(strange[300:301]).error_probability[0] < 0.1
    assert server._current().steering._last[1][0] > 0.2
    if recording:
        assert monitor.status().now.measured


def test_learn_mentions_late_labels_without_vectors_once(monitor, random):
    inputs = Inputs.drawn(random, 50)
    records = monitor.assess(inputs.points, record=True, spot_check=0).records
    unqueued = ~np.isin(records, monitor.queue().index)
    monitor.outcomes(records=records[unqueued], labels=inputs.labels[unqueued])
    with pytest.warns(UserWarning, match=f"^{unqueued.sum()} reviewed inputs cannot be learnt"):
        monitor.learn()
    assert not monitor.learn().last_learn.changed

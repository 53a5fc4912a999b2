from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.loop.world import Inputs
from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import Error
from layerknn.journal.queue import Counts, Queue

pytestmark = pytest.mark.both_databases


@pytest.fixture
def queue(run, day):
    day(run, 200, 0.2, answer=False)
    return Queue(run.journal)


def spot_checks(queue):
    return set(queue.journal.spot_checks()["number"].tolist())


def test_two_reviewers_are_never_handed_one_item(queue):
    def work(name):
        done = []
        while numbers := queue.take(name, name):
            assert queue.decide(numbers, 1, name, f"{name} {numbers}").answered == numbers
            done += numbers
        return done

    items = sorted(queue.listing().frame().index)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(x for done in pool.map(work, "abcd") for x in done) == items


def test_a_lease_keeps_its_place_until_it_runs_out(queue):
    first = queue.take("tab", "Ada", 3)
    assert first == queue.listing().frame().index[:3].tolist()
    assert queue.take("tab", "Ada", 3) == first
    assert not set(queue.take("other", "Bo", 3)) & set(first)
    queue.take("tab", "Ada", 3, seconds=-1)
    assert queue.take("third", "Cy", 3) == first
    queue.release("third")
    assert queue.take("fourth", "Di", 3) == first


def test_a_decision_may_be_sent_twice_and_undone_twice(queue):
    (number,) = queue.take("tab", "Ada")
    outcome = queue.decide([number], UNKNOWN, "Ada", "key")
    assert queue.decide([number], UNKNOWN, "Ada", "key") == outcome
    assert queue.counts("Ada").answered_by_me == 1
    assert queue.counts("Bo").answered_by_me == 0
    assert queue.undo("key", "tab") == queue.undo("key", "tab") == [number]
    queue.decide([number], UNKNOWN, "Ada", "key")
    assert queue.items([number])[0].label is None
    assert queue.take("tab", "Ada") == [number]
    with pytest.raises(Error, match="none to undo"):
        queue.undo("never sent", "tab")


def test_undo_keeps_a_later_correction(queue):
    (number,) = queue.take("tab", "Ada")
    queue.decide([number], 1, "Ada", "key")
    queue.review({number: 2})
    queue.undo("key", "tab")
    assert queue.items([number])[0].label == 2


def test_a_skipped_item_goes_last_and_to_others(queue):
    total = queue.counts().open
    (number,) = queue.take("tab", "Ada")
    queue.skip(number, "Ada", "key")
    queue.skip(number, "Ada", "key")
    assert queue.counts("Ada") == Counts(total, 0, 0, 1)
    assert number not in queue.take("tab", "Ada", total)
    queue.release("tab")
    assert queue.take("other", "Bo", total)[-1] == number
    queue.release("other")
    queue.unskip("Ada")
    assert queue.take("tab", "Ada", total)[-1] == number
    queue.undo("key", "tab")
    assert queue.take("tab", "Ada") == [number]


def test_bulk_answers_never_reach_a_spot_check(queue):
    items, spots = set(queue.listing().frame().index), spot_checks(queue)
    assert {x for x, _ in queue.similar(min(spots), 1_000)} == items - spots
    assert set(queue.for_bulk(items)) == set(queue.hold(items, "tab")) == items - spots
    assert queue.for_bulk(items, "other") == []
    assert queue.decide([min(spots)], 0, "Ada", "one", bulk=True).answered == []
    assert set(queue.decide(items, 0, "Ada", "all").answered) == items - spots
    assert set(queue.listing().frame().index) == spots


def test_similar_items_come_first(run, random):
    inputs = Inputs.drawn(random, 40)
    inputs.points[:4] = -9 + random.normal(size=(4, 8)) / 10
    run.record(inputs, 0)
    assert sorted(x for x, _ in Queue(run.journal).similar(1, 3)) == [2, 3, 4]


def test_only_spot_checks_that_had_their_turn_are_passed_over(queue):
    spots = spot_checks(queue)
    order = [x for x in queue.listing().frame().index if x in spots]
    queue.decide([order[2]], 0, "Ada", "answer")
    queue.skip(order[-1], "Ada", "skip")
    for records in (queue.journal.records(), queue.journal.spot_checks()):
        assert set(records["number"][records.passed_over]) == {*order[:2], order[-1]}


@pytest.mark.sqlite
def test_the_next_item_takes_no_longer_in_a_long_queue(queue):
    def steps():
        count = 0

        def step():
            nonlocal count
            count += 1

        with queue.journal.database.reading() as connection:
            connection.set_progress_handler(step, 10)
        numbers = queue.take("tab", "Ada")
        queue.items(numbers)
        queue.decide(numbers, 0, "Ada", str(numbers))
        return count

    short = steps()
    with queue.journal.database.writing() as connection:
        connection.executemany(
            "INSERT INTO items (number, id, verdict, suggestions, spot_check, turn) "
            "VALUES (?1, ?1, x'', x'', 0, ?1)",
            np.arange(1_000, 21_000)[:, None].tolist(),
        )
    assert 0 < steps() < 2 * short

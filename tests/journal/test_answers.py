"""Second answers, disputes, and the search of past answers."""

import json
import shutil
from pathlib import Path

import pytest

import layerknn as lk
from layerknn.core.classes import UNKNOWN
from layerknn.detector.guarantees import Clause
from layerknn.journal import answers, class_notes, latest, sqlite
from layerknn.journal.answers import Search
from layerknn.journal.queue import SECOND_SECONDS, Queue, draw_seconds
from layerknn.journal.schema import NO_LABEL
from layerknn.status import agreement
from layerknn.status.account import Account

pytestmark = pytest.mark.both_databases


@pytest.fixture
def queue(run, day):
    day(run, 200, 0.2, answer=False)
    return Queue(run.journal, second_share=1)


@pytest.fixture
def spot(queue):
    """An accepted spot check's number, its served answer, and another class."""
    spots = queue.journal.spot_checks()
    found = spots[spots["accepted"]].verdicts[0]
    return int(found["number"]), int(found["answer"]), (int(found["answer"]) + 1) % 4


def label_of(queue, number):
    return queue.items([number], evidence=False)[0].label


def errors_on_account(queue):
    account = Account.of(
        Clause("max_risk", (), 0.05), queue.journal.spot_checks(), latest.terms(queue.journal)
    )
    return (account[account.checks.answered].excess() > 0).sum()


def found(queue, viewer="Cy", count=1_000, **wanted):
    return answers.search(queue.journal, Search(**wanted), viewer, count)


@pytest.mark.parametrize("order", [1, -1])
def test_a_dispute_counts_as_an_error_until_it_is_settled(queue, spot, order):
    number, served, other = spot
    first, second = (served, other)[::order]
    queue.decide([number], first, "Ada", "a")
    queue.decide([number], second, "Bo", "b")
    assert (label_of(queue, number), errors_on_account(queue)) == (other, 1)
    (case,) = answers.disputes(queue.journal, 10)
    assert [(x.reviewer, x.label) for x in case.answers] == [("Ada", first), ("Bo", second)]

    _, seen = queue.changes(0)
    queue.change([number], served, "Cy", "c", ruling=True)
    assert (label_of(queue, number), answers.disputed(queue.journal)) == (served, 0)
    assert errors_on_account(queue) == 0
    assert queue.changes(seen)[0] == [(number, served, True)]
    queue.undo("c", "tab")
    assert (label_of(queue, number), answers.disputed(queue.journal)) == (other, 1)
    queue.review({number: other})
    assert (label_of(queue, number), answers.disputed(queue.journal)) == (other, 0)


@pytest.mark.parametrize("accepted", [True, False])
def test_a_dispute_never_helps_the_budget_for_a_classs_misses(run, day, accepted):
    day(run, 200, 1, answer=False)
    queue = Queue(run.journal)
    spots = queue.journal.spot_checks()
    for order, verdict in zip((1, -1), spots.verdicts[spots["accepted"] == accepted], strict=False):
        number, (watched, other) = int(verdict["number"]), (verdict["answer"] + [1, 2]) % 4
        with queue.journal.database.writing() as connection:
            arguments = json.dumps({"class_miss": [[[int(watched)], 0.1]]})
            connection.execute("UPDATE guarantees SET arguments = ?", [arguments])
        for name, label in (("Ada", watched), ("Bo", other))[::order]:
            queue.decide([number], label, name, f"{name} {number}")
        assert label_of(queue, number) == (watched if accepted else other)
    assert answers.disputed(queue.journal) == 2


def test_a_merge_of_its_classes_ends_a_dispute(run, queue, spot):
    number, served, other = spot
    queue.decide([number], served, "Ada", "a")
    queue.decide([number], other, "Bo", "b")
    names = [str(run._state.classes.name(x)) for x in (served, other)]
    merged = Queue(run.rename_classes({names[0]: names[1]})._state.journal)
    label = run._state.classes.index(names[1])
    assert (label_of(merged, number), answers.disputed(merged.journal)) == (label, 0)
    assert len(found(merged, label=label)) == 2


def test_a_disputed_item_is_no_row_and_a_settled_one_has_the_settled_label(run, queue):
    number = queue.for_bulk(range(200))[0]

    def learnt():
        repository = run.learn().repository
        return repository.labels[repository.ids == -number].tolist()

    queue.decide([number], 1, "Ada", "a")
    assert learnt() == [1]
    assert queue.decide([number], 2, "Bo", "b").late == {number: "Ada"}
    assert queue.changes(0)[0] == [(number, NO_LABEL, True)]
    assert learnt() == [] and run.reviews().empty
    queue.change([number], 3, "Cy", "c", ruling=True)
    assert learnt() == [3]
    assert run.reviews()[["label", "reviewer"]].to_numpy().tolist() == [[3, "Cy"]]


def test_a_change_replaces_ones_own_answer_and_disputes_anothers(queue, spot):
    number, served, other = spot
    queue.decide([number], other, "Ada", "a")
    queue.change([number], served, "Ada", "again")
    assert (label_of(queue, number), answers.disputed(queue.journal)) == (served, 0)
    queue.change([number], other, "Bo", "b")
    assert answers.disputed(queue.journal) == 1
    assert answers.pairs(queue.journal, 10) == []
    queue.change([number], other, "Ada", "convinced")
    assert (label_of(queue, number), answers.disputed(queue.journal)) == (other, 0)


def test_a_change_of_many_never_makes_a_spot_check_right(queue, spot):
    number, served, other = spot
    plain = queue.for_bulk(range(200))[0]
    assert queue.change([number, plain], other, "Cy", "open", ruling=True).answered == [plain]
    queue.decide([number], UNKNOWN, "Ada", "a")
    assert queue.change([number, plain], served, "Cy", "b", ruling=True).answered == [plain]
    assert len(queue.change([number, plain], other, "Cy", "c", ruling=True).answered) == 2


def test_a_second_answer_goes_to_one_colleague_and_leaves_no_mark_on_the_item(queue, spot):
    number, served, _ = spot
    queue.decide([number], served, "Ada", "a")
    before = queue.journal.spot_checks()
    assert number not in queue.take("one", "Ada", 3)
    assert number in queue.take("two", "Bo", 3)
    assert number not in queue.take("three", "Cy", 3)
    queue.skip(number, "Bo", "skip")
    assert number not in queue.take("two", "Bo", 3)
    assert number in queue.take("three", "Cy", 4)
    with queue.journal.database.reading() as connection:
        query = "SELECT skips, holder FROM items LEFT JOIN leases USING (number) WHERE number = ?"
        assert connection.execute(query, [number]).fetchone() == (0, None)

    _, seen = queue.changes(0)
    assert queue.decide([number], served, "Cy", "c").late == {}
    assert queue.changes(seen)[0] == []
    after = queue.journal.spot_checks()
    assert (after.labels == before.labels).all() and (after.passed_over == before.passed_over).all()
    assert number not in queue.take("four", "Di", 3)
    assert [x.reviewers for x in answers.pairs(queue.journal, 10)] == [("Ada", "Cy")]
    queue.undo("c", "three")
    assert number in queue.take("three", "Cy", 4)


def test_second_answers_are_a_share_that_neither_holds_up_the_queue_nor_piles_up(
    queue, monkeypatch
):
    queue.decide(done := queue.for_bulk(range(200))[:10], 0, "Ada", "a")
    assert len(set(queue.take("tab", "Bo", 3)) & set(done)) == 1
    assert (queue.seconds_for("Ada"), queue.seconds_for("Bo")) == (0, 10)
    with queue.journal.database.reading() as connection:
        later = connection.now() + SECOND_SECONDS + 1
    monkeypatch.setattr(type(connection), "now", lambda _: later)
    assert queue.seconds_for("Bo") == 0
    with queue.journal.database.writing() as connection:
        draw_seconds(connection, range(10_000), 0.05)
    assert 350 < queue.seconds_for("Bo") < 650


def test_the_history_never_gives_a_second_answer_away(queue):
    first, second = queue.for_bulk(range(200))[:2]
    queue.decide([first], 0, "Ada", "a")
    queue.decide([second], 1, "Ada", "b")
    assert first in queue.take("tab", "Bo", 3)
    assert [x.case.number for x in found(queue, "Bo")] == [second]
    queue.decide([first], 0, "Bo", "c")
    assert second not in queue.take("tab", "Bo", 200)
    queue.decide([second], 1, "Bo", "d")
    assert len(answers.pairs(queue.journal, 10)) == 1


def test_answers_are_found_by_text_class_time_and_reviewer(queue):
    numbers = queue.for_bulk(range(200))[:4]
    texts = ["Café_crème is 100% late", "my CARD is late", "card! " + "x" * 3_000 + " late", "lost"]
    with queue.journal.database.writing() as connection:
        connection.executemany(
            "UPDATE samples SET source = ? WHERE number = ?", zip(texts, numbers, strict=True)
        )
    for at, number in enumerate(numbers):
        queue.decide([number], at % 2, "Ada" if at < 3 else "Bo", str(at))

    def places(**wanted):
        return [numbers.index(x.case.number) for x in found(queue, **wanted)]

    assert places(text="LATE") == [1, 0]
    assert places(text="creme cafe") == places(text="%") == [0]
    assert places(text="!") == places(text="card", label=0) == [2]
    assert (places(label=1), places(label=UNKNOWN), places(reviewer="Bo")) == ([3, 1], [], [3])
    moment = found(queue)[1].case.answers[0].time
    assert (places(since=moment), places(until=moment)) == ([3, 2], [1, 0])
    assert places(after=found(queue, count=2)[-1].place) == [1, 0]
    queue.undo("3", "tab")
    assert answers.reviewers(queue.journal) == ["Ada"]


def test_the_answers_of_a_released_journal_can_be_searched(tmp_path):
    stored = Path(__file__).parents[1] / "data" / "run-v2" / "run"
    run = lk.Run.open(shutil.copytree(stored, tmp_path / "old"))
    queue, reviews = Queue(run._state.journal), run.reviews()
    assert {x.case.number for x in found(queue, count=10**6)} == set(reviews.index) != set()
    assert reviews.index[0] in [
        x.case.number for x in found(queue, text=f"#{reviews['id'].iloc[0]}")
    ]


def test_a_proposal_lasts_while_its_answers_count(queue):
    numbers = queue.for_bulk(range(200))[:3]
    for number, name in zip(numbers, ["Lost card", "lost_card", "fees"], strict=True):
        queue.decide([number], UNKNOWN, "Ada", name, proposal=name)
    proposals = class_notes.proposals(queue.journal)
    assert [(x.name, x.numbers) for x in proposals] == [
        ("Lost card", numbers[:2]),
        ("fees", numbers[2:]),
    ]
    queue.change(numbers[2:], 0, "Cy", "ruled", ruling=True)
    class_notes.decline(queue.journal, "LOST CARD")
    assert class_notes.proposals(queue.journal) == []
    assert label_of(queue, numbers[0]) == UNKNOWN


def test_erasing_an_item_leaves_nothing_of_it_in_any_table(run, queue, database_kind):
    number = queue.for_bulk(range(200))[0]
    queue.decide([number], UNKNOWN, "Ada", "a", proposal="a private name")
    assert len(found(queue)) == 1
    run.erase(records=[number])
    with queue.journal.database.reading() as connection:
        tables = [x for x, y in sqlite.tables().items() if "number" in y and x != "detectors"]
        assert len(tables) > 10
        for table in tables:
            assert not connection.execute(
                f"SELECT 1 FROM {table} WHERE number = {number}"
            ).fetchall()
    assert database_kind == "postgres" or b"a private name" not in queue.journal.path.read_bytes()


@pytest.mark.sqlite
def test_a_team_with_a_careless_member_is_told_who_it_is(run, day, random):
    truth, queue = day(run, 600, 1, answer=False), Queue(run.journal, second_share=1)
    slips = {"Ada": 0.02, "Bo": 0.3, "Cy": 0.02}
    for _ in range(40):
        for name in random.permutation(list(slips)).tolist():
            for _ in range(5):
                for number in queue.take(name, name):
                    label = (truth[number] + (random.random() < slips[name])) % 4
                    queue.decide([number], label, name, f"{name} {number}")
    result = agreement.of_journal(run.journal, run._state.classes, 0.05)
    assert result.overall.pairs > 280 and result.flagged == ("Bo",) and result.over_budget
    assert result.disputed == result.overall.pairs - result.overall.agreed
    assert result.advice[0].startswith("Bo agrees with a colleague on only")

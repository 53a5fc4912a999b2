"""The headline and the next step follow the work that has been done."""

from dataclasses import replace

import pytest

import layerknn as lk
from layerknn.core.wording import command
from layerknn.journal.queue import Queue
from layerknn.status import advice


def test_a_calm_run_is_neither_alarming_nor_called_proved(world):
    world.calibrate(max_risk=0.12)
    truth = world.record(world.observe(300), spot_check=0.1)
    status = world.status()
    assert (status.budget, status.tone, status.alert) == ("unknown", "neutral", False)
    assert "no accepted answer has been checked" in status.headline
    assert "proved on the calibration data" in status.advice[-1]
    world.answer(truth)
    assert world.status().headline.startswith("No sign of trouble")


def test_the_next_step_counts_all_open_items_and_then_asks_for_learn(world):
    truth = world.record(world.observe(600, blur=0.5), 1, 0.1)
    step, waiting = world.status().next_step, len(world.queue())
    assert waiting > world.status().unanswered
    assert (step.action, step.command) == ("review", command("review", world.repository.path))
    assert f"the {waiting} open items" in step.text
    world.answer(truth)
    status = world.status()
    assert status.next_step.text.startswith(f"Run learn now, which has {waiting} new answers")
    assert status.advice[0].endswith(status.next_step.command)
    assert f"\n  {command('learn', world.repository.path)}\n" in str(status) + "\n"
    assert world.learn().status().next_step.action is None


def test_spot_checks_are_asked_for_only_while_there_are_none(world):
    world.record(world.observe(300, blur=0.5), 0, 0)
    assert "No spot checks were drawn" in " ".join(world.status().advice)
    world.record(world.observe(300, blur=0.5), 1, 0.5)
    assert "No spot checks were drawn" not in " ".join(world.status().advice)


def test_the_alert_stands_while_nothing_is_accepted(world):
    with pytest.warns(UserWarning, match="nothing is accepted"):
        world.calibrate(max_risk=0.0001)
    truth = world.record(world.observe(200), spot_check=0.5)
    status = world.status()
    assert (status.alert, status.drift, status.headline) == (True, False, "Nothing is accepted")
    assert f"about {world.detector._policy.missing:,} more labels" in status.now.reasons[0]
    assert status.next_step.action == "review"
    world.answer(truth)
    assert world.status().next_step.action == "learn"


def test_figures_over_the_budget_are_never_called_fine(world):
    world.calibrate(max_risk=0.12)
    seen = world.observe(300)
    world.answer(world.record(seen, spot_check=0.1))
    status = world.status()

    def headline(**changed):
        return advice.worded(replace(status, **changed), False, {}, ()).headline

    assert headline().startswith("No sign of trouble")
    over = replace(status.accepted_error_rate, value=0.2)
    assert "cannot tell yet" in headline(accepted_error_rate=over)
    assert "may have risen" in headline(budgets=(replace(status.budgets[0], rising=True),))
    assert "too few inputs" in headline(budget="kept", drift_tested=False)


def test_reviewers_who_disagree_more_than_the_budget_allows_are_reported(world, tmp_path):
    truth = world.record(world.observe(200), spot_check=0.5)
    queue = Queue(world.journal)
    for place, number in enumerate(world.queue().index[:40].tolist()):
        queue.decide([number], truth[number], "Ada", f"a{number}")
        queue.decide([number], (truth[number] + place % 2) % 3, "Bo", f"b{number}")
    status = world.status()
    assert status.to_dict()["agreement"]["over_budget"]
    assert status.to_dict()["agreement"]["overall"]["value"] == 0.5
    assert "the same answer to 50.0% of 40 items" in str(status)
    page = lk.write_status(world, tmp_path / "status.html").read_text("utf-8")
    assert "disagree more often than the budget allows" in page

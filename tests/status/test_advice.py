"""The headline and the next step follow the work that has been done."""

import pytest

from layerknn.core.wording import command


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

"""The advice follows the work that has been done."""

import pytest


def advice(world):
    return " ".join(world.status().advice)


def test_an_unknown_verdict_does_not_deny_the_calibration(world):
    world.calibrate(max_risk=0.12)
    world.record(world.observe(300), spot_check=0.1)
    status = world.status()
    assert status.budget == "unknown"
    assert status.advice[0].startswith("The budget was proved on the calibration data")
    assert f"has {status.unanswered} spot checks among its items" in status.advice[1]


def test_an_answered_queue_is_not_asked_for_again(world):
    world.answer(world.record(world.observe(300), 0, 0.5))
    truth = world.record(world.observe(600, blur=0.5), 1, 0.5)
    assert "Work through the queue and run learn" in world.status().advice[0]
    world.answer(truth)
    assert "the budget is broken. Run learn. Since the drift" in world.status().advice[0]


def test_drift_asks_for_spot_checks_only_while_there_are_none(world):
    world.record(world.observe(300, blur=0.5), 0, 0)
    assert "Raise the share of spot checks" in advice(world)
    world.record(world.observe(300, blur=0.5), 1, 0.5)
    assert "Raise the share of spot checks" not in advice(world)


def test_a_waiting_detector_does_not_ask_for_answers_that_were_given(world):
    with pytest.warns(UserWarning, match="nothing is accepted"):
        world.calibrate(max_risk=0.0001)
    assert f"it was made, it lacked about {world.detector._policy.budget.missing:,} " in advice(
        world
    )
    truth = world.record(world.observe(200), spot_check=0.5)
    assert "Work through the queue and run learn" in advice(world)
    world.answer(truth)
    assert "Work through the queue" not in advice(world)
    assert "run learn, which says if any are still missing" in advice(world)

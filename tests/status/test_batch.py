import json
from dataclasses import replace

import numpy as np
import pytest

from layerknn.core.classes import UNKNOWN
from layerknn.data.previews import of_text
from layerknn.detector.detector import Detector
from layerknn.status import build, groups
from layerknn.status.history import DriftWatch


def unlabelled(seen):
    return replace(seen, labels=None)


def test_only_labels_prove_the_budget(world):
    seen = world.observe(3_000)
    result, guessed, known = (
        world.detector._assess(seen),
        world.status(unlabelled(seen)),
        world.status(seen),
    )
    assert (guessed.drift, guessed.budget, guessed.alert) == (False, "unknown", False)
    assert not guessed.error_rate.labelled
    assert guessed.error_rate.low < seen.wrong.mean() < guessed.error_rate.high
    assert guessed.review_share == pytest.approx(1 - result.accepted.mean())
    assert guessed.unfamiliar.empty
    assert known.budget == "kept"
    assert float(known.accepted_error_rate) == pytest.approx(seen.wrong[result.accepted].mean())
    assert not world.journal.path.exists()


def test_a_shift_that_breaks_the_budget_shows_in_100_inputs(world):
    seen = world.observe(1_000, blur=0.5)
    assert world.status(seen).budget == "broken"
    for first in range(0, 1_000, 100):
        status = world.status(unlabelled(seen[first : first + 100]))
        assert (status.drift, status.budget, status.alert) == (True, "unknown", True)
    assert "early" in status.drift_layers
    assert "closer to the training data" in " ".join(status.drift_signs)


def test_a_new_class_shows_as_one_group_with_examples(world):
    seen = world.observe(1_000, new=0.1)
    previews = np.array([of_text(f"text {x}") for x in seen.ids], object)
    status = world.status(replace(unlabelled(seen), previews=previews))
    group = status.unfamiliar.iloc[0]
    assert status.drift
    assert status.drift_classes == ("bee",)
    assert group["size"] >= 40
    assert np.mean(seen.labels[group["ids"]] == UNKNOWN) > 0.85
    assert (status.unfamiliar["size"][1:] < 15).all()
    assert group["texts"] == [f"text {x}" for x in group["examples"]]
    assert status.to_frame("class")["drift"].to_dict() == {"ant": False, "bee": True, "fly": False}
    assert json.loads(json.dumps(status.to_dict(), allow_nan=False))["unfamiliar"][0]["size"] > 0


def test_blocks_give_what_one_batch_does_and_only_so_many_are_grouped(world, monkeypatch):
    seen = world.observe(600, new=0.3)
    blocks = [seen[first : first + 100] for first in range(0, 600, 100)]
    parts = build.of_batch(world.repository, world.detector, world.journal, blocks)
    # As in `assess`, a surplus is held back block by block.
    parts, whole = parts.to_dict(), world.status(seen).to_dict()
    for name in ("inputs", "drift_signs", "error_rate", "unfamiliar"):
        assert parts[name] == whole[name]
    assert parts["review_share"] == pytest.approx(whole["review_share"], abs=0.03)
    monkeypatch.setattr(groups, "MOST_INPUTS", 30)
    found = build.of_batch(world.repository, world.detector, world.journal, blocks).unfamiliar
    assert groups.LEAST_SIZE <= found["size"].sum() <= 30
    assert min(found["ids"][0]) < 200 < 400 < max(found["ids"][0])


def test_any_answer_to_an_unknown_input_is_an_error(world):
    seen = world.observe(200)
    status = world.status(replace(seen, labels=np.full(200, UNKNOWN)))
    assert (status.error_rate.value, status.accepted_error_rate.value) == (1, 1)
    assert status.budget == "broken"


def test_corrected_answers_are_what_the_budget_is_about(world):
    world.use(Detector._fit(world.observe(400, bias=5), "evidence"))
    world.calibrate(400, {"bias": 5}, answer="corrected", max_risk=0.2)
    seen = world.observe(400, bias=5)
    result = world.detector._assess(seen)
    assert (result.answer != result.prediction)[result.accepted].any()
    status = world.status(replace(seen, labels=result.answer))
    assert status.accepted_error_rate.value == 0
    assert status.error_rate.value == pytest.approx(np.mean(result.answer != result.prediction))


@pytest.mark.parametrize(("kind", "name"), [("class_risk", "bee"), ("class_miss", "ant")])
def test_a_class_budget_can_break_while_the_overall_one_is_kept(world, kind, name):
    world.calibrate(2_000, max_risk=0.2, **{kind: {name: 0.08}})
    seen = world.observe(2_000)
    mislabelled = np.where((seen.labels == 1) & (seen.ids % 4 == 0), 0, seen.labels)
    status = world.status(replace(seen, labels=mislabelled))
    verdicts = {(x.kind, x.classes): x.verdict for x in status.budgets}
    assert verdicts == {("max_risk", ()): "kept", (kind, (name,)): "broken"}
    assert status.budget == "broken"


def test_a_detector_without_a_reference_says_so_and_uses_its_scores(world):
    world.use(world.detector._with(drift=None))
    calm, blurred = (world.status(unlabelled(world.observe(500, blur=x))) for x in (0, 0.5))
    assert (calm.drift, blurred.drift, blurred.drift_layers) == (False, True, ())
    assert "no drift reference" in " ".join(calm.advice)


def test_an_empty_batch_has_no_rates(world):
    status = world.status(world.observe(5)[:0])
    assert (status.inputs, status.drift, status.budget) == (0, False, "unknown")
    assert status.to_dict()["error_rate"]["value"] is None
    assert status.to_frame().empty
    assert status.to_frame("class").empty
    assert "empty" in str(status)


def test_the_watch_warns_only_of_drift(world):
    watch = DriftWatch(world.detector, world.journal)
    watch.add(world.detector._assess(world.observe(200)))
    assert watch.warning() is None
    watch.add(world.detector._assess(world.observe(400, blur=0.5)))
    assert "have drifted" in watch.warning()

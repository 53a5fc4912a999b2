"""Runs without a model, in which the rows and their labels are the classifier."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import layerknn as lk
from layerknn.cli import main

pytestmark = pytest.mark.filterwarnings("ignore")


def named(monitor, classes):
    return np.array(monitor.repository.class_names)[classes]


@pytest.mark.parametrize("answer", ["corrected", "model"])
def test_the_prediction_is_the_detectors_likeliest_class(blobs, run, answer):
    _, known, (x, y) = blobs
    lk.Monitor.from_labelled(None, known, run, max_risk=0.2, answer=answer)
    result = lk.Monitor.open(run).assess(x)
    assert (result.prediction == y).mean() > 0.75 and result.accepted.mean() > 0.5
    for classes in (result.answer, result.second_opinion, result.probabilities.argmax(axis=1)):
        np.testing.assert_array_equal(classes, result.prediction)
    np.testing.assert_allclose(result.confidence, result.probabilities.max(axis=1))
    np.testing.assert_allclose(result.error_probability, 1 - result.confidence, atol=1e-9)
    np.testing.assert_array_equal(result.answer_error_probability, result.error_probability)


def test_a_table_is_built_fitted_and_calibrated_in_steps(people, run):
    train, (held, truth), (x, y) = people
    monitor = lk.Monitor.build(None, train, run).fit((held[:150], truth[:150]))
    monitor.calibrate((held[150:], truth[150:]), max_risk=0.25, coverage=0.9)
    result = lk.Monitor.open(run).assess(x[x.columns[::-1]])
    assert (named(monitor, result.answer) == y).mean() > 0.75
    assert result.accepted.any() and result.prediction_set.any(axis=1).all()
    assert len(monitor.assess(x[:0])) == 0


def test_nothing_is_compared_with_a_softmax(tickets, bag, run, tmp_path):
    known, new, _ = tickets
    monitor = lk.Monitor.from_labelled(None, known, run, bag, max_risk=0.3)
    summary = monitor.detector.summary()
    assert "There is no model" in summary and "Expect to review" in summary
    assert "softmax" not in summary + repr(monitor.detector)
    assert monitor.info()["detector"]["softmax_review_share"] is None
    frame, result = monitor.evaluate(new), monitor.assess(new[0])
    assert frame.attrs["against"] == "ridge + votes" and "softmax" not in frame.index
    assert frame.attrs["errors"] == (named(monitor, result.prediction) != new[1]).sum()
    assert "model" not in [x["source"] for x in frame.attrs["sources"]]
    page = monitor.report(new, tmp_path / "report.html").read_text()
    assert '"scored":false' in page and "s confidence" not in page.partition("<script")[0]
    assert "The answer is right on" in page


def test_it_records_learns_and_takes_a_new_class(run):
    random = np.random.default_rng(0)

    def drawn(labels):
        return 5 * np.eye(8)[labels] + random.normal(size=(len(labels), 8))

    y, names = np.arange(240) % 3, np.array(["ant", "bee", "cat", "dog"])
    monitor = lk.Monitor.from_labelled(None, (drawn(y), names[y]), run, max_risk=None)
    before = monitor.assess(x := drawn(y[:30]))
    monitor.add_classes(["dog"])
    np.testing.assert_array_equal(monitor.assess(x).confidence, before.confidence)
    y = np.arange(160) % 4
    monitor.review(monitor.assess(drawn(y), record=True, spot_check=1).records, names[y])
    monitor.learn()
    assert (lk.Monitor.open(run).assess(drawn(y)).prediction == y).mean() > 0.9
    monitor.rename_classes({"dog": "ant"})
    assert (monitor.assess(drawn(y)).prediction == y % 3).mean() > 0.9


def test_classes_may_have_one_row_or_none(run):
    y = np.append(np.arange(24) % 2, 2)
    x = 6 * np.eye(8)[y] + np.random.default_rng(0).normal(size=(25, 8))
    names = ["ant", "bee", "cat", "dog"]
    monitor = lk.Monitor.from_labelled(None, (x, y), run, np.asarray, None, class_names=names)
    result = monitor.assess(6 * np.eye(8)[:3])
    assert result.prediction.tolist() == [0, 1, 2] and result.probabilities.shape == (3, 4)


def test_flawless_labels_are_not_taken_for_a_models_training_data(run):
    y = np.arange(600) % 2
    noise = np.random.default_rng(0).normal(size=(600, 6))
    layers = lambda x: {"noise": x[:, 1:], "clear": x[:, :2]}  # noqa: E731
    x = noise + 30 * y[:, None] * np.eye(6)[0]
    monitor = lk.Monitor.from_labelled(None, (x[:400], y[:400]), run, layers)
    assert monitor.assess(x[400:]).accepted.mean() > 0.9


def test_what_needs_a_model_is_refused_by_name(blobs, tickets, run):
    for options, message in [
        ({"views": ["mirror"]}, "Views need a model"),
        ({"layers": ["inputs"]}, "layers.* is for neural networks, and this is no model"),
        ({"model_options": lk.ModelOptions(max_length=9)}, "max.length.* without a model"),
    ]:
        with pytest.raises(lk.Error, match=message):
            lk.Monitor.build(None, blobs[0], run, **options)
    with pytest.raises(lk.Error, match="Add an encoder"):
        lk.Monitor.build(None, tickets[0], run)
    lk.Monitor.build(None, blobs[0], run)
    with pytest.raises(lk.Error, match=r"built with no model, .* Leave it out"):
        lk.Monitor.open(run, lambda x: x[:, :3])


def test_a_detector_takes_outputs_only_of_the_kind_that_it_was_fitted_on(blobs, run):
    (x, y), (held, truth), _ = blobs
    repository = lk.Repository.create(run, class_names=["a", "b", "c"])
    repository.add({"x": x[:, :2]}, y)
    table = repository.search({"x": held[:, :2]})
    none, logits = np.empty((400, 0)), held[:, :3]
    alone = lk.Detector.fit(table, none, truth)
    assert (alone.assess(table, none).prediction == truth).mean() > 0.7
    for detector, outputs in (alone, logits), (lk.Detector.fit(table, logits, truth), none):
        with pytest.raises(lk.Error, match=r"without a model|no columns"):
            detector.assess(table, outputs)


def test_the_command_line_calls_it_none(people, tmp_path):
    def command(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    _, known, new = people
    for name, (frame, labels) in {"known": known, "new": new}.items():
        frame.assign(label=labels).to_csv(tmp_path / f"{name}.csv", index=False)
    run, out = tmp_path / "run", tmp_path / "verdicts.csv"
    said = command("build", "none", tmp_path / "known.csv", "--max-risk", 0.25, "--out", run)
    assert "There is no model" in said and "softmax" not in said
    command("assess", run, tmp_path / "new.csv", "--out", out)
    assert (pd.read_csv(out)["answer_name"] == new[1]).mean() > 0.7
    assert "softmax" not in command("evaluate", run, tmp_path / "new.csv")

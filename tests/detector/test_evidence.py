from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize, special
from sklearn.metrics import log_loss, roc_auc_score

import layerknn as lk
from layerknn.core.observation import Observation
from layerknn.detector import model
from layerknn.detector.detector import Detector
from layerknn.detector.evidence import MOST, Candidates
from layerknn.detector.logit import Choices, fit_logit

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def judged(data, fitting=600):
    """Fits on the first rows. Returns the assessment of the others, and which of them are wrong."""
    table, logits, labels = data
    detector = lk.Detector.fit(table[:fitting], logits[:fitting], labels[:fitting])
    result = detector.assess(table[fitting:], logits[fitting:])
    return result, result.prediction != labels[fitting:]


def gain(result, wrong):
    return roc_auc_score(wrong, result.error_probability) - roc_auc_score(wrong, -result.confidence)


@pytest.mark.parametrize(
    "world",
    [
        {"classes": 2, "margin": 1.5},
        {"classes": 4, "priors": [0.9, 0.07, 0.025, 0.005]},
        {"classes": 100, "signal": 4},
        {"k": 1, "signal": 4},
    ],
    ids=["binary", "unbalanced", "many classes", "one neighbour"],
)
def test_informative_neighbours_beat_softmax_and_stay_calibrated(simulate, world):
    result, wrong = judged(simulate(2_600, **world))
    assert gain(result, wrong) > 0.03
    assert result.error_probability.mean() == pytest.approx(wrong.mean(), abs=0.02)
    assert log_loss(wrong, result.error_probability) < log_loss(wrong, 1 - result.confidence)


@pytest.mark.parametrize("fitting", [30, 500])
def test_useless_layers_fall_back_to_the_models_confidence(simulate, fitting):
    assert abs(gain(*judged(simulate(2_500, layers=12, signal=0), fitting))) < 0.005


@pytest.mark.parametrize("factor", [0.05, 30])
def test_logits_on_any_scale_are_calibrated(simulate, factor):
    table, logits, labels = simulate(2_600, signal=0)
    result, wrong = judged((table, factor * logits, labels))
    best = 1 - special.softmax(logits[600:], axis=1).max(axis=1)
    assert log_loss(wrong, result.error_probability) < 1.05 * log_loss(wrong, best)


@pytest.mark.parametrize("factor", [1e-20, 1e20])
def test_the_unit_of_distance_does_not_matter(simulate, factor):
    table, logits, labels = simulate(400)
    scaled = replace(table, distances=table.distances * np.float32(factor))
    expected = judged((table, logits, labels), 300)[0].error_probability
    found = judged((scaled, logits, labels), 300)[0].error_probability
    assert found == pytest.approx(expected, abs=1e-3)


def test_dead_layers_tied_distances_and_far_inputs_are_harmless(simulate):
    table, logits, labels = simulate(1_600)
    table.distances[:, 0], table.labels[:, 0] = 0, 1
    table.distances[:, 1] = 0.5
    table.distances[::100, 2] *= 1e30
    assert gain(*judged((table, logits, labels))) > 0.03


def test_tiny_error_probabilities_keep_their_order(fitted, simulate):
    logits = np.array([[200.0, 0, 0, 0], [300.0, 0, 0, 0]])
    first, second = fitted.assess(simulate(1)[0][[0, 0]], logits).error_probability
    assert 1e-20 > first > second > 0


def test_blocks_and_shared_biases_change_little(simulate, monkeypatch):
    data = simulate(900, classes=30, signal=3)
    expected = judged(data)[0].error_probability
    monkeypatch.setattr(model, "_BLOCK", 10_000)
    assert judged(data)[0].error_probability == pytest.approx(expected)
    monkeypatch.setattr(model, "MOST_BIASES", 5)
    assert np.abs(judged(data)[0].error_probability - expected).mean() < 0.02


def test_options_hold_the_models_and_the_neighbours_favourites():
    log_probabilities = special.log_softmax(-np.arange(1_000.0)[None] / 2, axis=1)
    options = Candidates.choose(np.array([[[999, 999, 500]]]), log_probabilities)
    assert options.classes.tolist() == [[*range(MOST - 2), 500, 999, 1_000]]
    assert np.exp(options.log_probabilities).sum() == pytest.approx(1)
    unchanged = options.class_shares(options.log_probabilities, log_probabilities)
    assert unchanged == pytest.approx(np.exp(log_probabilities))


def test_newtons_method_finds_the_same_optimum_as_scipy():
    random = np.random.default_rng(0)
    features = random.normal(size=(80, 4, 3)).astype(np.float32)
    choices = Choices(random.normal(size=(80, 4)), features, random.integers(5, size=(80, 4)))
    chosen, penalties = (features[:, :, 0] + random.gumbel(size=(80, 4))).argmax(1), np.ones(8)

    def objective(p):
        return p @ p / 2 - choices.log_shares(p)[np.arange(80), chosen].sum()

    expected = optimize.minimize(objective, np.zeros(8))
    assert fit_logit(choices, chosen, penalties) == pytest.approx(expected.x, abs=1e-3)


def test_further_evidence_helps_where_rows_are_few_and_is_ignored_where_it_is_noise(tmp_path):
    random = np.random.default_rng(0)
    labels = random.integers(3, size=2_200)
    truth = np.eye(3)[labels]
    logits = 1.5 * (1.5 * truth + random.normal(size=truth.shape))
    # Distances are ruled by directions that say nothing of the class.
    vectors = random.normal(size=(2_200, 20)) * np.repeat([1, 10], [3, 17])
    gains = {}
    for name, signal in {"clear": 5, "noise": 0}.items():
        vectors[:, :3] = signal * truth + random.normal(size=truth.shape)
        repository = lk.Repository.create(tmp_path / name)
        repository.add({"x": vectors[:200]}, labels[:200])
        for evidence in (False, True):
            table = repository.search({"x": vectors[200:]}, evidence=evidence)
            gains[name, evidence] = gain(*judged((table, logits[200:], labels[200:])))
    assert gains["clear", True] > gains["clear", False] + 0.03
    assert abs(gains["noise", True]) < 0.005


def test_a_view_is_weighed_by_what_it_knows(simulate):
    table, logits, labels = simulate(1_600, signal=0)
    second = 2.5 * (2.5 * np.eye(4)[labels] + np.random.default_rng(1).normal(size=logits.shape))
    seen, aurocs = Observation.of(table, logits, labels=labels), []
    for view in (second, second[::-1]):
        viewed = replace(seen, views=view[:, None])
        detector = Detector._fit(viewed[:600], "evidence")
        aurocs.append(gain(detector._assess(viewed[600:]), seen.wrong[600:]))
    assert aurocs[0] > 0.05 > 0.005 > abs(aurocs[1])
    with pytest.raises(lk.Error, match="fitted with 1 views"):
        detector._assess(seen)

from dataclasses import replace

import numpy as np
import pytest
from scipy import special
from sklearn.metrics import roc_auc_score

import layerknn as lk
from layerknn import outputs
from layerknn.detect.detector import judge_of
from layerknn.evaluate import baselines, evaluate, mahalanobis, mahalanobis_layer
from layerknn.evaluate.metrics import METRICS, Ranking
from layerknn.repository import folder_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def sample(count, seed):
    """Activations and labels of a model that makes poor use of its layer "clear"."""
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=count)
    clear = 2.5 * np.eye(5)[labels] + random.normal(size=(count, 5))
    logits = 4 * (1.5 * np.eye(3)[labels] + random.normal(size=(count, 3)))
    return {"noise": random.normal(size=(count, 4)), "clear": clear, "output": logits}, labels


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    repository = lk.Repository.create(tmp_path_factory.mktemp("run"), "euclidean")
    repository.add(*sample(600, seed=0))
    return repository


def searched(repository, count, seed):
    activations, labels = sample(count, seed)
    return repository.search(activations), activations["output"], labels


@pytest.fixture(scope="module")
def detector(repository):
    return lk.Detector.fit(*searched(repository, 500, seed=1))


def evaluated(detector, repository, seed, rows=slice(None)):
    table, logits, labels = searched(repository, 500, seed)
    activations = {"clear": sample(500, seed)[0]["clear"][rows]}
    seen = replace(judge_of(detector).observe(table, logits, labels)[rows], vectors=activations)
    return evaluate(judge_of(detector), seen, folder_of(repository).rows)


@pytest.fixture(scope="module")
def frame(detector, repository):
    return evaluated(detector, repository, seed=2)


def test_the_table_has_every_score_and_metric(frame, detector, repository):
    table, logits, labels = searched(repository, 500, seed=2)
    result = detector.assess(table, logits)
    wrong = result.prediction != labels
    assert frame.shape == (12, 3 * len(METRICS))
    assert frame.attrs["errors"] == wrong.sum()
    assert frame.auroc["softmax"] == pytest.approx(roc_auc_score(wrong, -result.confidence))
    assert frame.auroc["layerknn"] == pytest.approx(roc_auc_score(wrong, result.error_probability))
    assert frame[list(METRICS[:7])].notna().all(axis=None)
    rankings_only = ["logit margin", "p-norm max-logit", "Mahalanobis", "Deep k-NN credibility"]
    assert frame.index[frame.calibration_error.isna()].tolist() == rankings_only
    assert (frame.auroc.drop("Mahalanobis") > 0.55).all()


def test_intervals_are_of_the_difference_from_softmax(frame):
    gain = frame.auroc["layerknn"] - frame.auroc["softmax"]
    assert 0 < frame.auroc_diff_low["layerknn"] < gain < frame.auroc_diff_high["layerknn"]
    assert (frame.filter(like="_diff_").loc["softmax"] == 0).all()
    assert frame.log_loss_diff_high["temperature scaling"] < 0


def test_the_layer_with_the_signal_is_found(frame):
    noise, clear, output = frame.attrs["layers"]
    assert clear["layer"] == "clear"
    assert clear["auroc_gain"] > 0.1 > 0.02 > max(noise["auroc_gain"], output["auroc_gain"])
    assert noise["auroc_alone"] == pytest.approx(0.5, abs=0.08)


def test_data_without_errors_or_used_for_fitting_is_pointed_out(detector, repository):
    _, logits, labels = searched(repository, 500, seed=2)
    with pytest.raises(lk.Error, match="makes 0 errors"):
        evaluated(detector, repository, seed=2, rows=logits.argmax(1) == labels)
    with pytest.warns(UserWarning, match="also used to fit"):
        evaluated(detector, repository, seed=1, rows=slice(60))


def trial_of(table, logits, labels):
    said = outputs.read(logits, len(labels))
    splits = baselines.cross_validation(said.prediction != labels)
    return baselines.Trial(table, said, labels, splits)


def test_a_baseline_never_scores_rows_that_it_learnt_from(repository):
    trial = trial_of(*searched(repository, 300, seed=2))
    noise = np.random.default_rng(0).normal(size=(300, 150))
    assert Ranking(baselines.regression(trial, noise), trial.wrong).auroc() < 0.6


def test_rescaling_recovers_the_true_temperature_and_biases():
    random = np.random.default_rng(0)
    true = 2 * random.normal(size=(4_000, 3))
    labels = (true + random.gumbel(size=true.shape)).argmax(1)
    for shift, biased in [(0, False), (np.array([3, 0, -2]), True)]:
        trial = trial_of(None, 3 * true + shift, labels)
        expected = 1 - special.softmax(true, axis=1)[np.arange(4_000), trial.outputs.prediction]
        assert np.abs(baselines.rescaled_logits(trial, biased) - expected).mean() < 0.015


def test_mahalanobis_distances_follow_the_formula(repository):
    train, labels = sample(600, seed=0)
    queries = sample(5, seed=1)[0]["clear"]
    means = np.array([train["clear"][labels == label].mean(axis=0) for label in range(3)])
    precision = np.linalg.inv(np.cov((train["clear"] - means[labels]).T, bias=True))
    gaps = queries[:, None] - means
    expected = np.einsum("ncd,de,nce->nc", gaps, precision, gaps)
    assert mahalanobis_layer(folder_of(repository).rows, 3) == "clear"
    assert mahalanobis.distances(folder_of(repository).rows, "clear", queries) == pytest.approx(
        expected, rel=1e-4
    )


def test_mahalanobis_copes_with_wide_and_dead_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(mahalanobis, "MAX_WIDTH", 16)
    labels = np.arange(200) % 2
    wide = np.random.default_rng(0).normal(size=(200, 100)) + 3 * labels[:, None]
    repository = lk.Repository.create(tmp_path)
    repository.add({"dead": np.zeros((200, 3)), "wide": wide}, labels)
    assert mahalanobis_layer(folder_of(repository).rows, 2) == "wide"
    assert (
        mahalanobis.distances(folder_of(repository).rows, "wide", wide).argmin(axis=1) == labels
    ).all()
    assert np.isfinite(
        mahalanobis.distances(folder_of(repository).rows, "dead", np.ones((1, 3)))
    ).all()


def test_mahalanobis_skips_the_logits_when_the_last_class_has_no_rows(tmp_path):
    activations, labels = sample(100, seed=0)
    repository = lk.Repository.create(tmp_path)
    repository.add(activations, labels % 2)
    assert mahalanobis_layer(folder_of(repository).rows, 3) == "clear"

from dataclasses import replace

import numpy as np
import pytest
from scipy import special
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

import layerknn as lk
from layerknn.core import outputs
from layerknn.core.classes import UNKNOWN
from layerknn.evaluate import baselines, comparison
from layerknn.evaluate.baselines import mahalanobis_layer
from layerknn.evaluate.comparison import evaluate
from layerknn.evaluate.metrics import METRICS, Ranking

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module", autouse=True)
def few_resamples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comparison, "RESAMPLES", 50)
        yield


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
    return repository.search(activations, evidence=True), activations["output"], labels


@pytest.fixture(scope="module")
def detector(repository):
    return lk.Detector.fit(*searched(repository, 500, seed=1))


def observed(detector, repository, seed):
    seen = detector._observed(*searched(repository, 500, seed))
    return replace(seen, vectors=sample(500, seed)[0])


def evaluated(detector, repository, seed, rows=slice(None)):
    seen = observed(detector, repository, seed)[rows]
    return evaluate(detector, seen, repository)


@pytest.fixture(scope="module")
def frame(detector, repository):
    return evaluated(detector, repository, seed=2)


def test_the_table_has_every_score_and_metric(frame, detector, repository):
    table, logits, labels = searched(repository, 500, seed=2)
    result = detector.assess(table, logits)
    wrong = result.prediction != labels
    assert frame.shape == (17, 3 * len(METRICS))
    assert frame.attrs["errors"] == wrong.sum()
    assert frame.auroc["softmax"] == pytest.approx(roc_auc_score(wrong, -result.confidence))
    assert frame.auroc["layerknn"] == pytest.approx(roc_auc_score(wrong, result.error_probability))
    assert frame[list(METRICS[:7])].notna().all(axis=None)
    assert frame.calibration_error[["softmax", "Gaussian probes", "layerknn"]].notna().all()
    assert frame.calibration_error[["trust score", baselines.DELTA, "Mahalanobis"]].isna().all()
    assert (frame.auroc[~frame.index.str.contains("Mahalanobis")] > 0.55).all()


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


@pytest.mark.slow
def test_data_without_errors_or_used_for_fitting_is_pointed_out(detector, repository):
    _, logits, labels = searched(repository, 500, seed=2)
    with pytest.raises(lk.Error, match="makes 0 errors"):
        evaluated(detector, repository, seed=2, rows=logits.argmax(1) == labels)
    with pytest.raises(lk.Error, match="also used to fit"):
        evaluated(detector, repository, seed=1, rows=slice(60))


def trial_of(table, logits, labels):
    said = outputs.read(logits, len(labels))
    splits = baselines.cross_validation(said.prediction != labels)
    return baselines.LabelledPredictions(table, said, labels, splits)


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
    assert mahalanobis_layer(repository, 3) == "clear"
    assert baselines.mahalanobis_distances(repository, "clear", queries) == pytest.approx(
        expected, rel=1e-4
    )


def test_mahalanobis_copes_with_wide_and_dead_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(baselines, "MAX_WIDTH", 16)
    labels = np.arange(200) % 2
    wide = np.random.default_rng(0).normal(size=(200, 100)) + 3 * labels[:, None]
    repository = lk.Repository.create(tmp_path)
    repository.add({"dead": np.zeros((200, 3)), "wide": wide}, labels)
    assert mahalanobis_layer(repository, 2) == "wide"
    assert (
        baselines.mahalanobis_distances(repository, "wide", wide).argmin(axis=1) == labels
    ).all()
    assert np.isfinite(baselines.mahalanobis_distances(repository, "dead", np.ones((1, 3)))).all()


def test_mahalanobis_skips_the_logits_when_the_last_class_has_no_rows(tmp_path):
    activations, labels = sample(100, seed=0)
    repository = lk.Repository.create(tmp_path)
    repository.add(activations, labels % 2)
    assert mahalanobis_layer(repository, 3) == "clear"


def test_each_source_is_credited_with_what_it_adds_and_costs(detector, repository):
    seen = observed(detector, repository, seed=2)
    useless = np.random.default_rng(0).normal(size=(500, 1, 3))
    seconds = {"model": 5.0, "encoder": 1.0, "views": 2.0}
    found = comparison.contributions(
        replace(seen, views=useless), ["noise", "output"], 0.05, seconds
    )
    gains = {record["source"]: record["auroc_gain"] for record in found}
    measured = ["neighbours", "local fit", "Gaussians", "kernel ridge"]
    assert list(gains) == ["model", *measured, "encoder", "views"]
    assert gains.pop("model") is None
    assert gains.pop("encoder") > 0.1 > 0.02 > max(map(abs, gains.values()))
    assert [x["seconds_per_input"] for x in found] == [0.01, None, None, None, None, 0.002, 0.004]


@pytest.mark.slow
def test_inputs_of_no_known_class_are_errors_and_teach_no_class(detector, repository):
    seen = observed(detector, repository, seed=2)
    labels = np.where(np.arange(500) < 100, UNKNOWN, seen.labels)
    frame = evaluate(detector, replace(seen, labels=labels), repository)
    assert frame.attrs["errors"] == 100 + seen.wrong[100:].sum()
    split = [(np.arange(400), np.arange(400, 500))], [(np.arange(100, 400), np.arange(400, 500))]
    trials = (
        baselines.LabelledPredictions(seen.table, seen.outputs, labels, rows) for rows in split
    )
    np.testing.assert_array_equal(*(baselines.rescaled_logits(x, biased=True) for x in trials))


def test_a_model_that_gives_only_classes_has_no_confidence_to_rank_by():
    said, labels = np.random.default_rng(0).integers(13, size=(2, 500))
    trial = trial_of(None, np.where(np.eye(13)[said], 0.9, 0.1 / 12), labels)
    assert len(np.unique(baselines.softmax(trial))) == 1


def test_the_p_norm_score_falls_back_on_softmax():
    random = np.random.default_rng(0)
    logits = random.normal(size=(3_000, 5)) * random.uniform(0.2, 6, (3_000, 1))
    trial = trial_of(None, logits, (logits + random.gumbel(size=logits.shape)).argmax(1))
    found, own = (
        Ranking(score(trial), trial.wrong).auroc()
        for score in (baselines.p_norm_max_logit, baselines.softmax)
    )
    assert found == pytest.approx(own, abs=1e-4)


def test_the_trust_score_and_delta_knn_follow_their_formulas(repository):
    (train, labels), rows = sample(600, seed=0), repository
    queries, prediction = sample(6, seed=1)[0]["clear"].astype(np.float32), np.arange(6) % 3
    distances, own = cdist(queries, train["clear"]), labels == prediction[:, None]
    near, other = (distances.min(axis=1, where=x, initial=np.inf) for x in (own, ~own))
    assert baselines.trust(rows, "clear", queries, prediction) == pytest.approx(near / other, 1e-3)
    logs, right = (
        np.log(2 * cdist(queries, train["clear"], "cosine")),
        train["output"].argmax(1) == labels,
    )
    to_right, to_wrong = (np.sort(logs[:, x])[:, :25].mean(axis=1) for x in (right, ~right))
    found = baselines.delta_knn(rows, "clear", "output", queries)
    assert found == pytest.approx(to_right - to_wrong, abs=1e-3)

"""The further evidence from end to end: a real search, a fitted detector and its answers."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import layerknn as lk
from layerknn.core import neighbours
from layerknn.core.classes import UNKNOWN
from layerknn.core.observation import Observation
from layerknn.detector.detector import Detector

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
WIDTH = 12


def sample(count, seed, shift=0.0):
    """The class shows in a narrow direction of "wide", which distances hardly notice."""
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=count)
    spreads = np.append([0.2] * 3, [1] * (WIDTH - 3))
    wide = spreads * (3 * np.eye(WIDTH)[labels] + random.normal(size=(count, WIDTH)))
    deep = 2 * np.eye(6)[labels] + random.normal(size=(count, 6))
    wide[:, -1] += shift
    deep[:, -1] += shift
    return {"wide": wide, "deep": deep}, 2 * deep[:, :3], labels


def searched(repository, count, seed, shift=0.0, evidence=True):
    activations, logits, labels = sample(count, seed, shift)
    return repository.search(activations, evidence=evidence), logits, labels


def filled(path):
    repository = lk.Repository.create(path, "euclidean")
    repository.add(*sample(500, 0)[::2])
    return repository


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return filled(tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def detector(repository):
    fitted = lk.Detector.fit(*searched(repository, 500, 1))
    return fitted.calibrate(*searched(repository, 500, 2), max_risk=0.05)


@pytest.fixture(scope="module")
def new(repository):
    return searched(repository, 1_000, 3)


def auroc(result, labels):
    return roc_auc_score(result.prediction != labels, result.error_probability)


def test_it_finds_errors_that_the_neighbours_alone_miss(repository, detector, new):
    plain = lk.Detector.fit(*searched(repository, 500, 1, evidence=False))
    rich, poor = (x.assess(*new[:2]) for x in (detector, plain))
    assert auroc(rich, new[2]) > auroc(poor, new[2]) + 0.02
    assert rich.error_probability.mean() == pytest.approx(
        (rich.prediction != new[2]).mean(), abs=0.02
    )
    bare = plain.assess(neighbours.without_evidence(new[0]), new[1])
    np.testing.assert_array_equal(bare.error_probability, poor.error_probability)


def test_a_saved_detector_answers_alike_and_asks_for_its_evidence(detector, new, tmp_path):
    detector.save(tmp_path / "detector.json")
    loaded = lk.Detector.load(tmp_path / "detector.json")
    assert loaded.assess(*new[:2]).to_frame().equals(detector.assess(*new[:2]).to_frame())
    with pytest.raises(lk.Error, match="evidence=True"):
        loaded.assess(neighbours.without_evidence(new[0]), new[1])


@pytest.mark.filterwarnings("error")
def test_a_plain_table_is_refused_before_any_warning_about_its_data(repository, detector):
    fitted_on = searched(repository, 500, 1, evidence=False)
    with pytest.raises(lk.Error, match="Search with evidence=True"):
        detector.calibrate(*fitted_on, max_risk=0.1)
    with pytest.raises(lk.Error, match="Search with evidence=True"):
        detector.assess(fitted_on[0][:0], fitted_on[1][:0])


def test_far_inputs_are_doubted_and_not_accepted(repository, detector, new):
    far = detector.assess(*searched(repository, 200, 4, shift=12)[:2])
    assert not far.accepted.any()
    assert far.error_probability.mean() > 0.4
    assert detector.assess(*new[:2]).accepted.mean() > 0.8


def test_copies_of_stored_rows_are_not_strange(repository, detector):
    result = detector.assess(*searched(repository, 500, 0)[:2])
    assert (result.ood_p_value < 0.05).mean() < 0.03


@pytest.mark.parametrize("method", ["evidence", "paper"])
def test_stored_unknown_rows_catch_inputs_like_them(tmp_path, method):
    repository = filled(tmp_path)
    repository.add(sample(30, 5, shift=6)[0], [UNKNOWN] * 30)
    detector = lk.Detector.fit(*searched(repository, 300, 1), method=method)
    alike, usual = (detector.assess(*searched(repository, 200, 6, x)[:2]) for x in (6, 0))
    assert (alike.error_probability > 0.5).mean() > 0.95
    assert (alike.ood_p_value < 0.05).mean() > 0.9
    assert usual.error_probability.mean() < 0.2
    assert alike.second_opinion.min() >= 0


def test_held_out_unknown_inputs_teach_how_often_strange_ones_are_wrong(repository, tmp_path):
    def mixed(seed):
        usual, strange = searched(repository, 400, seed), searched(repository, 100, seed + 1, 2.5)
        table = neighbours.concatenate([usual[0], strange[0]])
        return table, np.vstack([usual[1], strange[1]]), np.append(usual[2], [UNKNOWN] * 100)

    lk.Detector.fit(*mixed(1)).save(tmp_path / "detector.json")
    table, logits, labels = mixed(3)
    result = lk.Detector.load(tmp_path / "detector.json").assess(table, logits)
    wrong = result.prediction != labels
    assert result.error_probability.mean() == pytest.approx(wrong.mean(), abs=0.04)
    assert auroc(result, labels) > 0.85
    with pytest.raises(lk.Error, match="labelled UNKNOWN"):
        lk.Detector.fit(table[400:], logits[400:], labels[400:])


def test_a_classifier_that_gives_only_a_class_gets_calibrated_doubts(repository, new):
    table, logits, labels = searched(repository, 500, 1)
    detector = lk.Detector.fit(table, np.eye(3)[logits.argmax(1)], labels)
    result = detector.assess(new[0], np.eye(3)[new[1].argmax(1)])
    assert auroc(result, new[2]) > 0.9
    wrong = result.prediction != new[2]
    assert result.error_probability.mean() == pytest.approx(wrong.mean(), abs=0.03)


def test_a_view_is_evidence_and_is_then_needed(new):
    table, logits, labels = new
    views = 4 * np.eye(3)[labels] + 2 * np.random.default_rng(0).normal(size=(1_000, 3))
    plain = Observation.of(neighbours.without_evidence(table), logits, labels=labels)
    viewed = replace(plain, views=views[:, None])
    without, detector = (Detector._fit(seen[:500], "evidence") for seen in (plain, viewed))
    poor, rich = without._assess(viewed[500:]), detector._assess(viewed[500:])
    assert auroc(rich, labels[500:]) > auroc(poor, labels[500:]) + 0.02
    with pytest.raises(lk.Error, match="1 views"):
        detector._assess(plain)

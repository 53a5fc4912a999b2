import pickle

import numpy as np
import pytest

import layerknn as lk
from layerknn.core import neighbours
from layerknn.core.classes import UNKNOWN
from layerknn.search import gaussians, local_fit, ridge
from layerknn.search.directions import fitting_rows

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def sample(count, seed=0, classes=3, width=6):
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=count)
    centres = 2 * np.random.default_rng(9).normal(size=(classes, width))
    vectors = (5 + centres[labels] + random.normal(size=(count, width))).astype(np.float32)
    return {"a": vectors, "b": np.tanh(vectors[:, :4] - 5)}, labels


def stored(path, activations, labels, ids=None):
    repository = lk.Repository.create(path)
    repository.add(activations, labels, ids)
    return repository


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("run"), *sample(200))


def by_class(classes, values, count=3):
    return np.stack([(values * (classes == c)).sum(axis=-1) for c in range(count)], axis=-1)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def test_the_neighbours_are_those_of_a_plain_search(repository):
    queries = sample(30, seed=1)[0]
    plain, rich = (repository.search(queries, 7, evidence=x) for x in (False, True))
    assert plain._evidence is None
    for name in ("ids", "labels", "distances"):
        np.testing.assert_array_equal(getattr(plain, name), getattr(rich, name))


def test_the_local_fit_follows_its_formula(repository):
    (stored, labels), queries = sample(200), sample(5, seed=1)[0]
    table, origin = repository.search(queries, 50, evidence=True), stored["a"].mean(axis=0)
    found = {name: x[:, 0] for name, x in table._evidence.items()}
    for row, near in enumerate(table.ids[:, 0]):
        offsets = unit(stored["a"][near] - origin) - unit(queries["a"][row] - origin)
        gram = offsets @ offsets.T
        penalty = local_fit.RIDGE * gram.diagonal().mean()
        weights = np.linalg.solve(gram + penalty * np.eye(50), np.ones(50))
        weights /= weights.sum()
        totals = by_class(found["fit_classes"][row], found["fit_weights"][row])
        assert totals == pytest.approx(np.bincount(labels[near], weights, 3), abs=5e-3)
        assert found["residuals"][row] == pytest.approx(weights @ gram @ weights, 0.05, 1e-5)


def test_the_gaussians_follow_their_formula(repository):
    (stored, labels), queries = sample(200), sample(5, seed=1)[0]
    rows, points = (unit(x["a"] - stored["a"].mean(axis=0)) for x in (stored, queries))
    means = np.array([rows[labels == label].mean(axis=0) for label in range(3)])
    within = np.cov((rows - means[labels]).T, bias=True)
    within += gaussians.SHRINKAGE * within.diagonal().mean() * np.eye(6)
    gaps = points[:, None] - means
    expected = np.einsum("ncd,de,nce->nc", gaps, np.linalg.inv(within), gaps)
    found = repository.search(queries, evidence=True)._evidence
    distances = by_class(found["gaussian_classes"], found["gaussian_distances"])[:, 0]
    assert distances == pytest.approx(expected, rel=0.01)


def test_the_kernel_ridge_is_scikit_learns(repository):
    from sklearn.kernel_ridge import KernelRidge

    (stored, labels), queries = sample(200), sample(5, seed=1)[0]
    rows, points = (unit(x["a"] - stored["a"].mean(axis=0)) for x in (stored, queries))
    fitted = KernelRidge(ridge.PENALTY, kernel="rbf", gamma=ridge.SHARPNESS / 2)
    found = repository.search(queries, evidence=True)._evidence
    scores = by_class(found["ridge_classes"], found["ridge_scores"])[:, 0]
    assert scores == pytest.approx(fitted.fit(rows, np.eye(3)[labels]).predict(points), abs=0.02)


@pytest.mark.parametrize("part_rows", [200, 70])
def test_a_rows_own_label_takes_no_part_in_its_ridge_scores(monkeypatch, part_rows):
    monkeypatch.setattr(ridge, "PART_ROWS", part_rows)
    vectors, labels = sample(200)
    directions, scores = unit(vectors["a"] - 5), []
    for label in range(3):
        labels[7] = label
        fitted = ridge.fit(directions, labels, 3)
        scores.append(fitted.scores(directions[[7]]) - fitted.own_shares(np.array([7])))
    assert np.ptp(scores, axis=0).max() < 1e-3 < 0.5 < np.max(scores)


def test_the_kernel_ridge_answers_with_a_class_of_one_row_beyond_its_cap(tmp_path, monkeypatch):
    monkeypatch.setattr(ridge, "MOST_ROWS", 100)
    activations, labels = sample(400, classes=4, width=30)
    first, *others = np.flatnonzero(labels == 3)
    kept = np.append(np.flatnonzero(labels != 3), first)
    repository = stored(tmp_path, {"a": activations["a"][kept]}, labels[kept])
    found = repository.search({"a": activations["a"][others]}, evidence=True)._evidence
    assert (found["ridge_classes"][:, 0, 0] == 3).all()
    assert len(repository._engine().geometry._ridges[0].fit.points) <= 100


def test_a_detector_without_the_kernel_ridge_does_not_pay_for_it(tmp_path):
    repository, (queries, labels) = stored(tmp_path, *sample(200)), sample(60, seed=1)
    outputs = np.random.default_rng(0).normal(size=(60, 3))
    table = repository._search(queries, 20, {}, neighbours.WITHOUT_RIDGE)
    assert "_ridges" not in vars(repository._engine().geometry)
    earlier = lk.Detector.fit(table, outputs, labels)
    assert earlier._needs_evidence == neighbours.WITHOUT_RIDGE
    full = repository.search(queries, evidence=True)
    assert lk.Detector.fit(full, outputs, labels)._needs_evidence is True
    answers = [earlier.assess(x, outputs).probabilities for x in (table, full)]
    np.testing.assert_array_equal(*answers)


def test_only_the_last_layers_get_a_kernel_ridge(tmp_path):
    activations, labels = sample(60)
    layers = dict.fromkeys("vwxyz", activations["a"])
    found = stored(tmp_path, layers, labels).search(layers, evidence=True)._evidence
    assert (found["ridge_classes"][0, :, 0] >= 0).tolist() == [False, False, True, True, True]


@pytest.mark.parametrize("method", ["evidence", "paper"])
def test_a_detector_says_that_it_needs_the_evidence_that_it_was_fitted_with(repository, method):
    queries, labels = sample(60, seed=1)
    table = repository.search(queries, evidence=True)
    outputs = queries["a"][:, :3]
    detector = lk.Detector.fit(table, outputs, labels, method)
    with pytest.raises(lk.Error, match="evidence=True"):
        detector.assess(repository.search(queries), outputs)


def test_evidence_survives_slicing_and_joining(repository):
    table = repository.search(sample(30, seed=1)[0], evidence=True)
    back = neighbours.concatenate([table[:10], table[np.arange(10, 30)]]).top(3)
    np.testing.assert_equal(back._evidence, table._evidence)
    np.testing.assert_equal(pickle.loads(pickle.dumps(table))._evidence, table._evidence)


def test_a_row_left_out_gets_what_a_repository_without_it_would_give(repository, tmp_path):
    activations, labels = sample(200)
    rest = stored(tmp_path, {x: y[1:] for x, y in activations.items()}, labels[1:], range(1, 200))
    first = {x: y[:1] for x, y in activations.items()}
    expected = rest.search(first, evidence=True)
    found = repository._leave_one_out(20, [0], {}, evidence=True)
    np.testing.assert_array_equal(found.ids, expected.ids)
    for name, values in expected._evidence.items():
        # The origin and the number of rows still count the row itself.
        np.testing.assert_allclose(found._evidence[name], values, rtol=0.05, atol=0.02)


def test_random_labels_cannot_be_told_from_rows_that_are_left_out(tmp_path):
    random = np.random.default_rng(0)
    vectors, labels = {"wide": random.normal(size=(200, 300))}, random.integers(2, size=200)
    repository = stored(tmp_path, vectors, labels)
    inside = repository.search(vectors, evidence=True)
    outside = repository._leave_one_out(20, np.arange(200), {}, evidence=True)
    for name in ("gaussian_classes", "ridge_classes"):
        hits = [(x._evidence[name][:, 0, 0] == labels) for x in (inside, outside)]
        assert hits[0].mean() > 0.95
        assert hits[1].mean() < 0.6


@pytest.mark.parametrize("rows", [1, 2, 60])
def test_dead_huge_tiny_and_unknown_rows_give_finite_evidence(tmp_path, rows):
    noise = np.random.default_rng(0).normal(size=(rows, 5))
    layers = {"dead": 0 * noise, "huge": 1e29 * noise, "tiny": 1e-30 * noise, "one": noise[:, :1]}
    repository = stored(tmp_path, layers, np.resize([UNKNOWN, 0, 0, 1], rows))
    for queries in layers, {x: 1e29 + 0 * y for x, y in layers.items()}:
        found = repository.search(queries, 1, evidence=True)._evidence
        assert all(np.isfinite(values).all() for values in found.values())
        assert UNKNOWN not in found["gaussian_classes"]
    assert not len(repository.search({x: y[:0] for x, y in layers.items()}, 1, evidence=True))


def test_thinning_keeps_rare_classes_whole(monkeypatch):
    monkeypatch.setattr("layerknn.search.directions.MOST_ROWS", 100)
    rows = fitting_rows(np.repeat([0, UNKNOWN, 5, 7], [1_000, 30, 20, 500]))
    assert (rows.classes.tolist(), rows.counts.tolist()) == ([0, 5, 7], [40, 20, 40])


def test_the_gaussians_follow_a_change_of_labels(tmp_path):
    activations, labels = sample(200, width=300)
    repository = stored(tmp_path, activations, labels)
    for shift in range(2):
        repository.relabel(repository.ids, (labels + shift) % 3)
        table = lk.Repository.open(tmp_path).search(activations, evidence=True)
        nearest = table._evidence["gaussian_classes"][:, 0, 0]
        np.testing.assert_array_equal(nearest, repository.labels)
        assert len(list(tmp_path.glob("derived/*gaussians*"))) == 1

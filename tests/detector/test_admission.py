"""Budgets hold on duplicated, leaked and naturally repeating data, and fail without the gate."""

import warnings

import numpy as np
import pytest

import layerknn as lk
from layerknn.core.observation import Observation
from layerknn.detector import repeats
from layerknn.detector.admission import Admission, absent_classes
from layerknn.detector.guarantees import Guarantees

RISK, POOL, STORED, RUNS = 0.15, 8_000, 1_000, 60
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class World:
    """A pool of inputs with their frequencies. The model is sure and right about what is stored."""

    def __init__(self, path, skew, deduplicated=False):
        self.skew = skew
        self.random = random = np.random.default_rng(0)
        self.labels = random.integers(3, size=POOL)
        self.x = 1.5 * np.eye(3, 6)[self.labels] + random.normal(size=(POOL, 6))
        self.logits = 1.5 * self.x[:, :3]
        self.weights = np.arange(3, POOL + 3.0) ** -skew
        self.weights /= self.weights.sum()
        self.train = self.draw(STORED) if skew else np.arange(STORED)
        self.train = np.unique(self.train) if deduplicated else self.train
        self.logits[self.train] += 6 * np.eye(3)[self.labels[self.train]]
        if skew:  # But for one frequent input, on which it is sure and wrong.
            self.logits[1] = 9 * np.eye(3)[self.labels[1] - 1]
        else:
            self.weights[:STORED] = 0
            self.weights /= self.weights.sum()
        repository = lk.Repository.create(path, "euclidean")
        repository.add({"x": self.x[self.train]}, self.labels[self.train])
        self.table = repository.search({"x": self.x}, 10)
        fitting = self.draw(400)
        self.detector = lk.Detector.fit(*self.data(fitting))
        if not skew:
            self.weights[fitting] = 0
            self.weights /= self.weights.sum()

    def draw(self, count):
        return self.random.choice(POOL, count, bool(self.skew), self.weights)

    def data(self, rows):
        return self.table[rows], self.logits[rows], self.labels[rows]

    def observed(self, rows):
        table, logits, labels = self.data(rows)
        return Observation.of(table, logits, labels=labels)

    def outcome(self, rows, gated=True):
        """Whether the budget is broken in the long run, and the share that is accepted."""
        if gated:
            detector = self.detector.calibrate(*self.data(rows), RISK)
        else:
            detector = self.detector._calibrated(self.observed(rows), Guarantees(RISK))
        doubt = self.scores.doubt
        accepted = self.weights * (doubt <= (detector._policy.budget.threshold or -1))
        wrong = accepted @ (self.scores.answer != self.labels)
        return wrong > RISK * accepted.sum(), accepted.sum()

    def simulate(self, make, gated=True):
        [(_, rating)] = self.detector._rated(self.observed(np.arange(POOL)))
        self.scores = rating.scores(Guarantees())
        return np.mean([self.outcome(make(self), gated) for _ in range(RUNS)], axis=0)


@pytest.fixture(scope="module")
def distinct(tmp_path_factory):
    return World(tmp_path_factory.mktemp("run"), 0)


@pytest.fixture(scope="module", params=[False, True], ids=["as it came", "deduplicated"])
def recurring(tmp_path_factory, request):
    return World(tmp_path_factory.mktemp("run"), 1.1, request.param)


SPOILT = {
    "all eight times": lambda w: np.tile(w.draw(300), 8),
    "some sixteen times": lambda w: np.repeat(w.draw(300), [16, 1] * 150),
    "resampled": lambda w: w.random.choice(w.draw(300), 2_400),
    "with training rows": lambda w: np.append(w.draw(300), w.train[:600]),
}


@pytest.mark.parametrize("kind", SPOILT)
def test_the_budget_holds_on_spoilt_data_only_through_the_gate(distinct, kind):
    broken, accepted = distinct.simulate(SPOILT[kind])
    assert broken <= 0.15
    assert accepted > 0.2
    assert distinct.simulate(SPOILT[kind], gated=False)[0] > 0.2


def test_natural_repeats_keep_their_weight(recurring):
    broken, accepted = recurring.simulate(lambda w: w.draw(600))
    assert broken <= 0.15
    assert accepted > 0.8 * recurring.simulate(lambda w: w.draw(600), gated=False)[1] > 0.2


def test_counting_natural_repeats_once_would_break_the_budget(tmp_path):
    world = World(tmp_path, 1.1)
    world.weights[1] += 0.12
    world.weights /= world.weights.sum()
    world.detector = lk.Detector.fit(*world.data(np.arange(4_000, 4_400)))
    assert world.simulate(lambda w: np.unique(w.draw(1_500)), gated=False)[0] > 0.5
    assert world.simulate(lambda w: w.draw(1_500))[0] <= 0.15


@pytest.mark.parametrize("skew", [0.5, 0.8, 1.1, 1.5, 2.5])
def test_nothing_of_natural_traffic_is_left_out(tmp_path, skew):
    world = World(tmp_path, skew)
    sizes = [50, 200, 600, 3_000] * 10
    found = [
        Admission.of(world.observed(world.draw(x)), world.detector._scorer.fitted_on) for x in sizes
    ]
    assert not any(x.obstacle(x.fresh) for x in found)
    assert np.mean([x.counted.all() for x in found]) >= 0.95


def test_recurring_errors_on_training_data_without_its_repeats_are_no_obstacle(tmp_path):
    random = np.random.default_rng(0)
    cells = random.normal(size=(150, 4))
    chance = np.where(np.arange(150) < 40, 0.02, 0.35)  # The frequent inputs are the easy ones.
    weights = np.where(np.arange(150) < 40, 8, 1) / 430

    def draw(count):
        rows = random.choice(150, count, p=weights)
        return cells[rows], (cells[rows, 0] > 0) ^ (random.random(count) < chance[rows])

    def scores(inputs):
        return np.outer(np.sign(inputs[:, 0]), [-1.0, 1.0])

    rows = np.unique(np.column_stack(draw(4_000)), axis=0)
    monitor = lk.Monitor.build(scores, (rows[:, :4], rows[:, 4].astype(int)), tmp_path / "run")
    with pytest.warns(UserWarning, match="removed the training data's repeats"):
        monitor.fit(draw(2_000), max_risk=0.2)
    inputs, labels = draw(5_000)
    result = monitor.assess(inputs)
    assert result.accepted.mean() > 0.5
    assert (result.answer != labels)[result.accepted].mean() < 0.2


def test_a_file_that_was_given_twice_keeps_its_own_repeats():
    inputs = np.random.default_rng(0).zipf(1.3, 1_000)
    surplus = repeats.duplicates(np.tile(inputs, 2), np.zeros(2_000))
    assert sorted(np.tile(inputs, 2)[~surplus]) == sorted(inputs)


def test_what_is_left_gives_the_detector_of_the_clean_data(distinct):
    clean = distinct.draw(500)
    spoilt = np.concatenate([clean, clean[:200], distinct.train[:100]])
    with pytest.warns(
        UserWarning, match="800 samples, 100 are in the repo.* 200 are dup.* 500 rem"
    ):
        detector = distinct.detector.calibrate(*distinct.data(spoilt), RISK)
    with warnings.catch_warnings(action="error"):
        assert detector._digest == distinct.detector.calibrate(*distinct.data(clean), RISK)._digest


def test_too_little_is_refused(distinct):
    with pytest.raises(
        lk.Error, match=r"1,000 are in the repository.* leaves 20, which is too few"
    ):
        distinct.detector.calibrate(*distinct.data(np.arange(STORED + 20)), RISK)


def test_the_rest_of_a_batch_whose_hard_inputs_were_stored_is_refused(distinct):
    table, logits, labels = distinct.data(distinct.draw(600))
    hard = logits.argmax(1) != labels
    table.distances[hard, :, 0], table.labels[hard, 0, 0] = 0, labels[hard]
    with pytest.raises(lk.Error, match="stored ones are the hardest"):
        distinct.detector.calibrate(table, logits, labels, RISK)


@pytest.mark.parametrize(("classes", "count"), [(77, 100), (77, 500), (1_000, 300), (1_000, 3_000)])
@pytest.mark.parametrize("skew", [0, 1])
def test_many_classes_may_be_absent_by_chance(simulate, classes, count, skew):
    priors = np.arange(1.0, classes + 1) ** -skew
    for seed in range(3):
        table, logits, labels = simulate(count, seed, classes, 1, 1, priors=priors / priors.sum())
        table = lk.NeighborTable(
            table.layers, table.ids, table.labels, table.distances, _counts=np.full(classes, 50)
        )
        assert not absent_classes(Observation.of(table, logits, labels=labels))

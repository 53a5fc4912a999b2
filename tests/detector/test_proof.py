"""Simulates calibrations on populations whose every error rate is known."""

import numpy as np
import pytest
from scipy import special, stats

from layerknn.core.classes import Classes
from layerknn.detector.forecast import Forecast, samples_needed
from layerknn.detector.guarantees import Guarantees, Rating, parts
from layerknn.detector.proof import Coverage, Proof

GRID = np.linspace(0, 1, 2_001)[1:]
DOUBTS = GRID**3 / 2
RUNS = 300
# A valid proof stays under this many broken runs 99 times in 100.
ALLOWED = stats.binom.ppf(0.99, RUNS, 0.1)


def rated(shares):
    count = len(shares)
    padded = np.column_stack([shares, np.zeros(count)])
    return Rating(padded, shares.argmax(1), np.zeros(count), np.zeros(count, bool))


def asking(classes=2, **given):
    return Guarantees().amended(Classes(classes, None), **given)


def binary(doubts, asked):
    return rated(np.column_stack([1 - doubts, doubts])).scores(asked)


def prove(doubts, wrong, max_risk):
    asked = asking(max_risk=max_risk)
    return Proof(
        asked, Forecast.of(binary(DOUBTS, asked)), binary(doubts, asked), wrong * 1, Classes(2)
    )


def test_230_right_answers_prove_one_percent_and_229_lack_one():
    doubts, wrong = np.linspace(0, 0.4, 230), np.zeros(230, bool)
    assert samples_needed(0.01, 0.1) == 230
    assert prove(doubts, wrong, 0.01).budget.review_share == 0
    short = prove(doubts[1:], wrong[1:], 0.01).budget
    assert (short.threshold, short.review_share, short.missing) == (None, 1, 1)


def test_the_suggested_budget_and_amount_of_data_both_work():
    random = np.random.default_rng(0)
    doubts = random.random(300) ** 3 / 2
    wrong = random.random(300) < doubts + 0.01
    [short] = prove(doubts, wrong, 0.02).shortfalls
    assert prove(doubts, wrong, short.feasible).budget.threshold
    times = 1 + -(-short.missing // 300)
    assert prove(np.tile(doubts, times), np.tile(wrong, times), 0.02).budget.threshold


def test_no_amount_of_data_is_promised_to_a_model_that_is_always_wrong():
    [short] = prove(DOUBTS, np.ones(len(GRID), bool), 0.3).shortfalls
    assert (short.more, short.feasible) == (None, None)


TRUE_RATES = {
    "as forecast": DOUBTS,
    "three times the forecast": np.minimum(3 * DOUBTS, 1),
    "just over the budget at every threshold": np.full(len(GRID), 0.0501),
    "confident errors": DOUBTS + 0.5 * (GRID < 0.03),
    "waves about the budget": 0.05 + 0.04 * np.cos(40 * GRID),
}


@pytest.mark.parametrize("case", TRUE_RATES)
def test_the_overall_budget_is_broken_no_more_often_than_allowed(case, monkeypatch):
    monkeypatch.setattr("layerknn.detector.proof._ROUND_RISKS", [])  # Suggestions take time.
    monkeypatch.setattr("layerknn.detector.forecast.Tally.lacking", lambda *_: None)
    rates, random, asked = TRUE_RATES[case], np.random.default_rng(0), asking(max_risk=0.05)
    everyone = binary(DOUBTS, asked)
    forecast, broken, shares = Forecast.of(everyone), 0, []
    for _ in range(RUNS):
        drawn = random.integers(len(GRID), size=1_000)
        truth = (random.random(1_000) < rates[drawn]) * 1
        budget = Proof(asked, forecast, binary(DOUBTS[drawn], asked), truth, Classes(2)).budget
        accepted = budget.accepts(everyone)
        broken += rates[accepted].sum() > 0.05 * accepted.sum()
        shares.append(accepted.mean())
    assert broken <= ALLOWED
    if case == "as forecast":
        assert np.mean(shares) > 0.9 * (rates.cumsum() / np.arange(1, 2_001) <= 0.05).mean()


class Population:
    """Three classes, of which the last has 1% of the inputs and is rated too highly."""

    def __init__(self):
        random, priors = np.random.default_rng(0), np.array([0.6, 0.39, 0.01])
        self.truth = random.choice(3, 30_000, p=priors)
        margins = np.array([2.2, 2.2, 3.6])
        logits = margins * (
            margins * (np.eye(3)[self.truth] - 0.5) + random.normal(size=(30_000, 3))
        )
        self.shares = special.softmax(logits + np.log([0.6, 0.39, 0.05]), axis=1)
        self.answer = self.shares.argmax(1)
        self.wrong = self.answer != self.truth

    def rates(self, accepted, asked):
        """Each budget's true rate over its limit."""

        def rate(among):
            return (self.wrong & accepted)[among].sum() / max(among.sum(), 1)

        overall = [rate(accepted) / asked.max_risk] if asked.max_risk else []
        risks = [rate(accepted & np.isin(self.answer, x)) / limit for x, limit in asked.class_risk]
        return overall + risks + [rate(np.isin(self.truth, x)) / y for x, y in asked.class_miss]

    def simulate(self, asked, judged_by=None, runs=RUNS, samples=10_000):
        random, everyone = np.random.default_rng(1), rated(self.shares).scores(asked)
        forecast, rates, shares = Forecast.of(rated(self.shares[:3_000]).scores(asked)), [], []
        for _ in range(runs):
            rows = random.integers(len(self.truth), size=samples)
            drawn = everyone[rows]
            proof = Proof(asked, forecast, drawn, self.truth[rows], Classes(3))
            accepted = proof.budget.accepts(everyone)
            rates.append(self.rates(accepted, judged_by or asked))
            shares.append([accepted.mean(), accepted[self.answer == 2].mean()])
        return np.array(rates), np.mean(shares, axis=0)


@pytest.fixture(scope="module")
def population():
    return Population()


ALL = {"max_risk": 0.03, "class_risk": {2: 0.15}, "class_miss": {2: 0.06}}


def test_an_overall_budget_alone_breaks_those_of_the_rare_class(population):
    rates, _ = population.simulate(asking(3, max_risk=0.06), asking(3, **ALL), runs=10)
    assert (rates[:, 1:].mean(axis=0) > 1).all()


@pytest.mark.parametrize(
    ("given", "least"),
    [
        ({"class_risk": {2: 0.15}}, (0.98, 0.5)),
        ({"class_miss": {2: 0.06}}, (0.9, 0.9)),
        (ALL, (0.75, 0.4)),
        ({"max_risk": 0.02, "class_risk": {0: 0.03, (1, 2): 0.015}}, (0.65, 0)),
        ({"max_risk": 0.02, "class_miss": {(1, 2): 0.015}}, (0.6, 0)),
    ],
    ids=["risk", "miss", "all", "groups", "shared miss"],
)
@pytest.mark.slow
def test_class_budgets_hold_together_and_still_accept_much(population, given, least):
    rates, shares = population.simulate(asking(3, **given), runs=100)
    assert (rates > 1).any(axis=1).sum() <= stats.binom.ppf(0.99, 100, 0.1)
    assert (shares >= least).all()


def test_a_class_keeps_its_budget_at_an_overall_threshold_between_its_own():
    """The fit met only sure answers of class 1, whose errors lie before many right answers."""
    asked, sizes = asking(max_risk=0.05, class_risk={1: 0.1}), [60, 15, 325]
    doubts = np.append(GRID / 2.1, np.repeat([0.0005, 0.15, 0.45], sizes))
    rates = np.append(np.where(GRID < 0.42, 0.005, 0.6), np.repeat([0, 0.9, 0], sizes))
    answers = np.repeat([0, 1], [len(GRID), sum(sizes)])
    everyone = rated(abs(np.eye(2)[answers] - doubts[:, None])).scores(asked)
    forecast = Forecast.of(everyone[np.r_[: len(GRID) : 4, len(GRID) : len(GRID) + 60]])
    random = np.random.default_rng(0)
    for _ in range(10):
        rows = random.integers(len(answers), size=10_000)
        truth = answers[rows] ^ (random.random(len(rows)) < rates[rows])
        budget = Proof(asked, forecast, everyone[rows], truth, Classes(2)).budget
        assert budget.threshold > 0.15
        assert rates[budget.accepts(everyone) & (answers == 1)].mean() <= 0.1


def test_every_class_is_covered_at_once_where_overall_coverage_fails_the_rare_one(population):
    random, truth = np.random.default_rng(0), population.truth
    scores = rated(population.shares).set_scores()[np.arange(len(truth)), truth]
    asked, broken = asking(3, coverage=0.95, coverage_by_class=True), 0
    for _ in range(100):
        rows = random.integers(len(truth), size=10_000)
        rule, _ = Coverage.of_each_class(scores[rows], truth[rows], asked, Classes(3))
        covered = scores <= np.array(rule.threshold)[truth]
        broken += (np.bincount(truth, covered) < 0.95 * np.bincount(truth)).any()
    assert 0 < broken <= stats.binom.ppf(0.99, 100, 0.1)
    overall, _ = Coverage.overall(scores[rows], truth[rows], 0.95)
    assert (scores[truth == 2] <= overall.threshold).mean() < 0.92


def test_overlapping_groups_are_proved_in_parts_with_their_strictest_limit():
    asked = asking(5, class_risk={(0, 1, 2): 0.1, (2, 3): 0.05})
    assert parts(asked.class_risk) == [((0, 1), 0.1), ((2,), 0.05), ((3,), 0.05)]

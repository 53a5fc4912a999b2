"""The proof by itself, against the number of wrong guesses that a made-up pool really has."""

import numpy as np
import pytest
from scipy.stats import binom

from layerknn.learning.pool import proof, strategy

ALPHA, SIZE, BUDGET, TRIALS = 0.1, 2_000, 100, 300
NEEDED = proof.needed(ALPHA, 1)


def drawn(random, wrong_are, count=300):
    """Which guesses are wrong, and draws from them."""
    doubts = random.beta(0.5, 10, SIZE)
    order = {"sure": np.argsort(doubts), "doubted": np.argsort(-doubts), "any": np.arange(SIZE)}
    wrong = np.isin(np.arange(SIZE), order[wrong_are][:BUDGET])
    rows, chances, stake = proof.draw(doubts, count, 0.9, random)
    return wrong, wrong[rows], chances, np.full(count, stake)


def ever_false(wrong, found, chances, stakes, missing, needed=NEEDED, as_right=False):
    """Whether the bound is too low at any of many looks."""
    none = np.zeros(len(found), bool)
    for count in range(10, len(found) + 1, 10):
        parts = chances, stakes, found & ~missing, none if as_right else missing, none
        left = wrong.sum() - (found & ~missing)[:count].sum()
        if proof.Audit(*(x[:count] for x in parts)).best_evidence(left) >= needed:
            return True
    return False


@pytest.mark.parametrize("wrong_are", ["sure", "doubted", "any"])
def test_the_bound_holds_at_every_look_wherever_the_errors_are(wrong_are):
    random = np.random.default_rng(0)
    trials = [drawn(random, wrong_are) for _ in range(TRIALS)]
    assert np.mean([ever_false(*x, np.zeros(300, bool)) for x in trials]) <= ALPHA


def test_a_plain_test_that_is_looked_at_as_often_fails():
    random, counts = np.random.default_rng(0), np.arange(10, 301, 10)
    errors = (random.random((TRIALS, 300)) < BUDGET / SIZE).cumsum(axis=1)[:, counts - 1]
    assert (binom.cdf(errors, counts, BUDGET / SIZE) <= ALPHA).any(axis=1).mean() > 1.5 * ALPHA


def test_skipping_the_hard_inputs_proves_nothing():
    random = np.random.default_rng(1)
    trials = [drawn(random, "any") for _ in range(TRIALS // 2)]
    skipped = [x[1] & (random.random(300) < 0.6) for x in trials]
    both = list(zip(trials, skipped, strict=True))
    assert np.mean([ever_false(*x, y) for x, y in both]) <= ALPHA
    assert np.mean([ever_false(*x, y, as_right=True) for x, y in both]) > 0.5


def test_many_attempts_share_alpha():
    assert sum(np.exp(-proof.needed(ALPHA, x)) for x in range(1, 10_000)) <= ALPHA
    random, none = np.random.default_rng(2), np.zeros(300, bool)
    pools = [[drawn(random, "any") for _ in range(8)] for _ in range(40)]
    shares = [proof.needed(ALPHA, x + 1) for x in range(8)]
    shared = [any(ever_false(*x, none, y) for x, y in zip(z, shares, strict=True)) for z in pools]
    afresh = [any(ever_false(*x, none) for x in attempts) for attempts in pools]
    assert np.mean(shared) <= ALPHA < np.mean(afresh)


def test_inputs_that_were_skipped_before_the_draws_count_in_full():
    def bound(skipped):
        before, none = np.arange(skipped + 200) < skipped, np.zeros(skipped + 200, bool)
        audit = proof.Audit(np.full(len(none), 1 / SIZE), ~before * 0.9 / SIZE, none, before, none)
        return audit.bound(NEEDED, SIZE)

    assert bound(0) == np.ceil(np.expm1(NEEDED / 200) * SIZE / 0.9) - 1
    assert bound(40) == bound(0) + 40


def test_a_plan_takes_the_doubtful_inputs_before_it_draws():
    doubts = np.append(np.full(300, 0.6), np.full(1_700, 0.005))
    plan = strategy.cheapest(doubts, SIZE, BUDGET, NEEDED)
    assert 150 < plan.picks <= 330
    assert 0 < plan.draws < 150
    assert strategy.cheapest(doubts[300:], SIZE, BUDGET, NEEDED).picks == 0

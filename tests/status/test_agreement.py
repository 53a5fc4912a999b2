"""Simulated teams, some of whose members are careless."""

import math

import numpy as np
import pytest
from scipy import stats

from layerknn.core.classes import Classes
from layerknn.journal.answers import Pair
from layerknn.status import agreement
from layerknn.status.agreement import Concord

CLASSES = Classes(5, list("abcde"))


def teams(slips, count, trials, settled=False, shares=None):
    """Each reviewer errs at their own rate, and twice as often on a hard item."""
    random, names = np.random.default_rng(0), np.array(list(slips))
    shares = np.ones(len(names)) if shares is None else np.array(shares)
    for _ in range(trials):
        who = np.argsort(random.exponential(size=(count, len(names))) / shares)[:, :2]
        truth, hardness = (
            random.integers(5, size=(count, 1)),
            random.choice([2 / 3, 4 / 3], (count, 1)),
        )
        wrong = random.random((count, 2)) < np.array(list(slips.values()))[who] * hardness
        labels = (truth + wrong * random.integers(1, 5, (count, 2))) % 5
        rows = zip(names[who].tolist(), labels.tolist(), truth[:, 0].tolist(), strict=True)
        pairs = [Pair(tuple(x), tuple(y), False, z if settled else None) for x, y, z in rows]
        yield agreement.of_pairs(pairs, CLASSES, 0.05)


def test_the_careless_reviewer_of_three_is_named_and_nobody_else():
    flagged = [x.flagged for x in teams({"Ada": 0.03, "Bo": 0.25, "Cy": 0.03}, 450, 50)]
    assert flagged.count(("Bo",)) >= 45 and set(flagged) <= {(), ("Bo",)}


def test_the_usual_partner_of_a_careless_reviewer_is_not_named():
    slips = {"Ada": 0.03, "Bo": 0.25, "Cy": 0.03, "Di": 0.03, "Ed": 0.03}
    flagged = [x.flagged for x in teams(slips, 1_000, 10, shares=[4, 4, 1, 1, 1])]
    assert set(flagged) == {("Bo",)}


@pytest.mark.parametrize("size", [2, 3, 8])
def test_a_careful_team_is_seldom_flagged(size):
    found = teams(dict.fromkeys(map(str, range(size)), 0.05), 300, 200, settled=True)
    assert np.mean([bool(x.flagged) for x in found]) <= agreement.FALSE_ALARM_RATE


def test_two_reviewers_are_told_apart_only_by_a_third():
    slips = {"Ada": 0.03, "Bo": 0.25}
    assert {x.flagged for x in teams(slips, 200, 10)} == {()}
    assert {x.flagged for x in teams(slips, 200, 10, settled=True)} == {("Bo",)}


def test_it_says_when_people_disagree_more_than_the_budget_allows():
    # Two people who each err at 2.5% disagree on just under the budget's 5%.
    at_limit = list(teams({"Ada": 0.025, "Bo": 0.025}, 300, 200))
    assert np.mean([x.over_budget for x in at_limit]) <= 0.025
    assert np.mean([x.overall.low <= 0.951 <= x.overall.high for x in at_limit]) >= 0.93
    for found in teams({"Ada": 0.08, "Bo": 0.08}, 300, 10):
        assert found.over_budget and "more often than the budget of 5% allows" in found.advice[0]


def test_the_figures_of_a_few_pairs_and_of_none():
    labels = [(0, 0), (0, 1), (1, 0), (2, -2)]
    found = agreement.of_pairs([Pair(("Ada", "Bo"), x) for x in labels], CLASSES, None, disputed=3)
    assert [(x.classes, x.pairs) for x in found.confusions] == [
        (("a", "b"), 2),
        (("none of these", "c"), 1),
    ]
    assert (found.overall.low, found.overall.high) == pytest.approx(
        stats.binomtest(1, 4).proportion_ci()
    )
    assert "25.0% of 4 items" in found.sentences[0] and "Settle the 3" in found.sentences[1]
    nothing = agreement.of_pairs([], CLASSES, 0.05)
    assert math.isnan(nothing.overall.value) and not (nothing.sentences or nothing.over_budget)


@pytest.mark.parametrize("table", [[[30, 10], [45, 5]], [[1, 3], [0, 9]], [[0, 0], [5, 1]]])
def test_the_comparison_is_fishers_exact_test(table):
    own, others = (Concord(sum(row), row[0], 0, 0, 1) for row in table)
    assert agreement._worse(own, others) == pytest.approx(stats.fisher_exact(table, "less").pvalue)

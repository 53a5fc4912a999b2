"""The account's bounds hold at all times, against streams that are built to defeat them."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy import stats

from layerknn.detector.guarantees import ClassBudget, Clause, Guarantees, clauses
from layerknn.journal.journal import Records
from layerknn.journal.schema import NO_LABEL, VERDICT
from layerknn.status.account import Account

LIMIT, ALPHA = 0.05, 0.1
RUNS, CALLS, CALL = 40, 8, 1_000
# A valid bound stays under this many broken runs 99 times in 100.
ALLOWED = stats.binom.ppf(0.99, RUNS, ALPHA)
CLAUSES = [
    Clause("max_risk", (), LIMIT),
    Clause("class_risk", (0,), LIMIT),
    Clause("class_miss", (1,), LIMIT),
]


def served(first, labels, chances, random, accepted=True):
    """One call whose answer is always class 0, with its spot checks drawn."""
    verdicts = np.zeros(len(labels), VERDICT)
    verdicts["number"], verdicts["call"] = first + np.arange(len(labels)), first
    verdicts["accepted"], verdicts["spot_rate"] = accepted, chances
    verdicts["spot_check"] = random.random(len(labels)) < verdicts["spot_rate"]
    return verdicts


def account_of(clause, verdicts, labels, passed_over=False):
    drawn = verdicts["spot_check"]
    checks = Records(verdicts, labels, np.broadcast_to(passed_over, len(labels)))[drawn]
    return Account(clause, checks, np.full(len(checks), clause.limit))


def true_excess(clause, verdicts, labels):
    """By the budgets' definitions, and not through the account."""
    wrong = verdicts["accepted"] & (labels != 0)
    if clause.kind == "class_miss":
        return np.where(labels == 1, wrong - LIMIT, 0)
    return np.where(verdicts["accepted"], wrong - LIMIT, 0)


@dataclass
class Defeats:
    """Whether the truth was ever above the allowance and two plain sums, or below the overrun."""

    allowance: bool = False
    overrun: bool = False
    weighted: bool = False
    unweighted: bool = False


def hostile(clause, random, skipping):
    """It sees each draw and each bound, and is judged at whichever moment suits it best.

    Its errors go where the chance is lowest. It adds more while the spot checks are behind the
    truth, and lowers the chances as it goes. Reviewers are late, and may skip the errors.
    """
    blobs, given, skipped, totals = b"", np.zeros(0, int), np.zeros(0, bool), {1: 0.0}
    defeats, lead = Defeats(), 0.0
    for first in range(1, CALLS * CALL, CALL):
        least = 0.03 if first < 3 * CALL else 0.01
        chances = np.where(random.random(CALL) < 0.8, least, 0.2)
        wrong = (chances == least) & (random.random(CALL) < (0.3 if lead > 0 else 0.1))
        held = ~wrong & (random.random(CALL) < 0.2)
        # What a person gets is of class 1, so that its budget has members that were not missed.
        labels = (wrong | held).astype(int)
        new = served(first, labels, chances, random, ~held)
        totals[first + CALL] = totals[first] + true_excess(clause, new, labels).sum()
        drawn = new["spot_check"]
        blobs += new.view(f"V{VERDICT.itemsize}")[drawn].tobytes()
        verdicts, given = np.frombuffer(blobs, VERDICT), np.append(given, labels[drawn])
        skipped = np.append(skipped, (wrong & (random.random(CALL) < skipping))[drawn])
        late = (verdicts["call"] == first) & (random.random() < 0.5)
        checks = Records(verdicts, np.where(skipped | late, NO_LABEL, given), skipped & ~late)
        account, end = Account(clause, checks, np.full(len(checks), LIMIT)).covered
        truly = totals[end := end or first + CALL]
        found = account.excess() * account.checks.answered
        weighted = (found / account.checks["spot_rate"]).sum()
        unweighted = found.sum() * (end - 1) / max(account.checks.answered.sum(), 1)
        defeats.allowance |= truly > account.allowance(ALPHA, least)
        defeats.overrun |= truly < account.overrun(ALPHA, least)
        defeats.weighted |= truly > weighted
        defeats.unweighted |= truly > unweighted + 100
        lead = truly - weighted
    return defeats


@pytest.mark.parametrize(("clause", "skipping"), [*((x, 0) for x in CLAUSES), (CLAUSES[0], 0.5)])
def test_the_bounds_hold_at_all_times_where_plain_averages_fail(clause, skipping):
    random = np.random.default_rng(0)
    runs = [vars(hostile(clause, random, skipping)) for _ in range(RUNS)]
    broken = {name: sum(run[name] for run in runs) for name in runs[0]}
    assert max(broken["allowance"], broken["overrun"]) <= ALLOWED
    assert min(broken["weighted"], broken["unweighted"]) > RUNS / 2


@pytest.mark.parametrize("chance", [0.003, 0.01, 0.03, 0.3])
def test_errors_that_no_spot_check_has_met_outnumber_the_allowance_seldom(chance):
    """The simplest attack is wrong every time and stops at the first check. Its odds are exact."""
    empty = account_of(CLAUSES[0], np.zeros(0, VERDICT), np.zeros(0, int))
    errors = np.floor(empty.allowance(ALPHA, chance) / (1 - LIMIT)) + 1
    assert ALPHA / 1_000 < (1 - chance) ** errors <= ALPHA


@pytest.mark.parametrize("chance", [0.003, 0.03, 0.3])
def test_right_answers_that_no_spot_check_has_met_seldom_hide_a_kept_budget(chance):
    empty = account_of(CLAUSES[0], np.zeros(0, VERDICT), np.zeros(0, int))
    right = np.floor(-empty.overrun(ALPHA, chance) / LIMIT) + 1
    assert 0 < (1 - chance) ** right <= ALPHA


def steady(count, rate, chance=0.03):
    random = np.random.default_rng(count)
    labels = (random.random(count) < rate).astype(int)
    return account_of(CLAUSES[0], served(1, labels, chance, random), labels)


def test_the_allowance_is_a_few_hundred_and_an_ever_smaller_share():
    counts = np.array([1_000, 10_000, 100_000, 400_000])
    accounts = [steady(count, LIMIT) for count in counts]
    found = [(x.excess() / x.checks["spot_rate"]).sum() for x in accounts]
    margins = np.array([x.allowance(ALPHA, 0.03) for x in accounts]) - found
    assert (margins > 50).all()
    assert margins[1] < 500
    assert (np.diff(margins / counts) < 0).all()
    assert margins[-1] / counts[-1] < LIMIT / 4


def test_a_long_account_proves_a_budget_kept_or_broken():
    assert steady(100_000, 0.7 * LIMIT).allowance(ALPHA, 0.03) < 0
    assert steady(10_000, 2.5 * LIMIT).overrun(ALPHA, 0.03) > 0


def test_a_tiny_chance_bounds_nothing():
    assert steady(1_000, 0).allowance(ALPHA, 1e-7) == np.inf


@pytest.mark.parametrize("clause", CLAUSES)
@pytest.mark.parametrize("accepted", [False, True])
@pytest.mark.parametrize("answer", [0, 1, 2])
def test_a_check_without_an_answer_counts_as_the_worst_and_the_best_label(clause, accepted, answer):
    labels = np.array([0, 1, 2, NO_LABEL])
    verdicts = served(1, labels, 1, np.random.default_rng(0), accepted)
    verdicts["answer"] = answer
    account = account_of(clause, verdicts, labels, True)
    worst, best = account.excess(), account.excess(at_worst=False)
    assert worst[-1] >= worst[:-1].max()
    assert best[-1] <= best[:-1].min()


def test_a_new_limit_keeps_the_account_and_another_budget_does_not_enter_it():
    labels = np.ones(3, int)
    verdicts = served(1, labels, 1, np.random.default_rng(0))
    verdicts["detector"] = [1, 2, 3]
    by_class = Guarantees(class_risk=(ClassBudget((0,), 0.2),))
    terms = {1: Guarantees(0.1), 2: by_class, 3: Guarantees(0.02)}
    checks = Records(verdicts, labels, np.zeros(3, bool))
    assert Account.of(clauses(terms[3])[0], checks, terms).excess().tolist() == [0.9, 0.98]
    assert Account.of(clauses(by_class)[0], checks, terms).excess().tolist() == [0.8]

"""Budgets hold although an input's parts are right or wrong together, since inputs are counted."""

import re
from dataclasses import replace

import numpy as np
import pytest

import layerknn as lk
from layerknn.core.observation import concatenate
from layerknn.core.parts import from_matrix
from layerknn.core.tasks import task_of
from layerknn.detector.guarantees import Guarantees, Scores
from layerknn.detector.lessons import Lessons
from layerknn.detector.proof import Proof

TAGS, POPULATION, SAMPLES, TRIALS, LIMIT = 8, 3_000, 300, 100, 0.1
EACH_WORD = [(6 * x, 6 * x + 5, "a") for x in range(TAGS)]


def world(count, seed):
    """An input has all tags or none."""
    random = np.random.default_rng(seed)
    has = random.random(count) < 0.5
    inputs = random.normal(size=(count, 4)).astype(np.float32)
    inputs[:, 0] += np.where(has, 1.1, -1.1)
    return inputs, np.tile(has[:, None], TAGS)


def model(inputs):
    return np.tile(3 * np.asarray(inputs)[:, :1], TAGS)


def texts(count, seed):
    """A text is one word many times, whose digits hint at whether all of them are entities."""
    inputs, labels = world(count, seed)
    words = [f"{round(5e4 + 1e4 * x):05}" for x in inputs[:, 0].clip(-4, 4)]
    return [" ".join([x] * TAGS) for x in words], [EACH_WORD * int(x) for x in labels[:, 0]]


def tagger(given):
    """It is the surer of its entities, the higher the number is."""
    numbers = (float(f"0.{x[:5]}") if x[:5].isdecimal() else 0 for x in given)
    return [[(*span, x) for span in EACH_WORD if x > 0.5] for x in numbers]


def digits(given):
    numbers = np.array([float("0." + "".join(re.findall(r"\d", x))[:5]) for x in given])
    return np.column_stack([numbers, 1 - numbers])


def observed(path, model, data, sizes, **options):
    monitor = lk.Monitor.build(model, data(sizes[0], 0), path, **options).fit(data(sizes[1], 1))
    pipeline = monitor._pipeline(monitor._state)
    blocks = pipeline.observe_for(data(sizes[2], 2), {}, labels=True)
    return monitor.detector._scorer, concatenate(list(blocks))


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    path = tmp_path_factory.mktemp("tags") / "run"
    return observed(path, model, world, (300, 600, POPULATION), task="multilabel")


@pytest.fixture(scope="module")
def of_entities(tmp_path_factory):
    path = tmp_path_factory.mktemp("entities") / "run"
    return observed(path, tagger, texts, (100, 400, 1_000), encoder=digits)


def broken(scorer, observation, budget, by_part):
    """The share of calibrations after which the whole population breaks the budget."""
    classes, every = scorer.classes, tuple(range(scorer.classes.count))
    budget = {budget: {every: LIMIT} if budget == "class_miss" else LIMIT}
    asked, reader = Guarantees().amended(classes, **budget), task_of(classes)
    scores = Scores.joined([rating.scores(asked) for _, rating in scorer.rated(observation)])
    truth = observation.truth
    wrong, members = scores.answer != truth, reader.has(truth, every)
    missed, random, rates = reader.misses(truth, scores.answer, every), np.random.default_rng(0), []
    for _ in range(TRIALS):
        rows = random.integers(len(truth), size=SAMPLES)
        # Each part errs just as its input does, so counting parts counts every input many times.
        rows = rows.repeat(TAGS if by_part else 1)
        proof = Proof(asked, scorer.forecasts["model"], scores[rows], truth[rows], classes)
        accepted = proof.budget.accepts(scores)
        if asked.class_miss:
            rates.append((missed & accepted).sum() / members.sum())
        else:
            rates.append((wrong & accepted).sum() / max(accepted.sum(), 1))
    assert np.median(rates) > LIMIT / 2  # The budget is used, and not kept by accepting nothing.
    return np.mean(np.array(rates) > LIMIT)


@pytest.mark.filterwarnings("ignore:The model fails on made-up samples")
@pytest.mark.parametrize("task", ["fitted", "of_entities"])
@pytest.mark.parametrize("budget", ["max_risk", "class_miss"])
def test_budgets_hold_by_input_and_would_not_by_part(request, task, budget):
    fitted = request.getfixturevalue(task)
    allowed = 0.1 + 2 * np.sqrt(0.1 * 0.9 / TRIALS)
    assert broken(*fitted, budget, by_part=False) <= allowed
    assert broken(*fitted, budget, by_part=True) > allowed


def test_the_error_probability_is_no_product_over_the_parts(fitted):
    scorer, observation = fitted
    [(_, rating)] = scorer.rated(observation)
    product = -np.expm1(rating.breakdown.answers[0].log_probability)
    assert rating.error_probability.mean() == pytest.approx(observation.wrong.mean(), abs=0.04)
    assert product.mean() > 2 * observation.wrong.mean()


def test_lessons_teach_that_a_tag_has_changed(fitted):
    scorer, observation = fitted
    changed = np.tile([False, *[True] * (TAGS - 1)], (len(observation), 1))
    changed &= task_of(scorer.classes).public(observation.truth)
    observation = replace(observation, labels=from_matrix(changed))
    lessons = Lessons(observation[:1_000], np.ones(1_000), np.arange(1_000))
    taught = lessons.taught(scorer, 1_000, None)
    before, after = (next(x.rated(observation[1_000:]))[1] for x in (scorer, taught))
    truth = observation.truth[1_000:]
    assert (before.second_opinion != truth).mean() > 0.5
    assert (after.second_opinion != truth).mean() < 0.3


def test_a_budget_on_misses_alone_accepts_answers_with_other_doubts(tmp_path):
    def with_noise(count, seed):
        inputs, labels = world(count, seed)
        labels[:, 1:] = np.random.default_rng(seed + 9).random((count, TAGS - 1)) < 0.5
        return inputs, labels

    monitor = lk.Monitor.build(model, with_noise(200, 0), tmp_path / "run", task="multilabel")
    inputs, labels = with_noise(1_000, 2)
    monitor.fit(with_noise(900, 1), class_miss={0: LIMIT}, confidence_level=0.999)
    result = monitor.assess(inputs)
    assert result.error_probability.min() > 0.5
    assert result.accepted.mean() > 0.5
    assert (result.accepted & ~result.answer[:, 0])[labels[:, 0]].mean() <= LIMIT

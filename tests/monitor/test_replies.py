"""A second model as evidence, through `ask=`."""

import copy
import json
import shutil
import sqlite3
import warnings
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import layerknn as lk
from layerknn.cli import main

NAMES = list("abcdef")
CENTRES = 2.6 * np.eye(6)
RISK = 0.05


class World:
    """Six classes that overlap, and a second model that is right four times in five."""

    def __init__(self, seed=0):
        self.random, self.truth, self.calls = np.random.default_rng(seed), {}, []
        self.train, self.heldout = self.draw(300), self.draw(900)
        self.model = LinearDiscriminantAnalysis().fit(*self.train)
        self.behave = self.knowing

    def draw(self, count):
        y = self.random.integers(6, size=count)
        x = CENTRES[y] + self.random.normal(size=(count, 6))
        self.truth |= dict(zip(map(bytes, x), y, strict=True))
        return x, y

    def __call__(self, x):
        self.calls += map(bytes, x)
        return self.behave(x)

    def knowing(self, x):
        truth = np.array([self.truth[bytes(row)] for row in x])  # A made-up sample would fail.
        return np.where(self.random.random(len(x)) < 0.8, truth, self.guessing(x))

    def echoing(self, x):
        return self.model.predict(x)

    def guessing(self, x):
        return self.random.integers(6, size=len(x))

    def failing(self, x):
        if self.random.random() < 0.25:
            raise TimeoutError("too slow")
        return [y if self.random.random() < 2 / 3 else "Sorry!" for y in self.knowing(x).tolist()]

    def fitted(self, path, **more):
        monitor = lk.Monitor.build(self.model, self.train, path, class_names=NAMES, ask=self)
        return monitor.fit(self.heldout, max_risk=RISK, answer="corrected", **more)

    def day(self, monitor, count=500):
        """The shares that were asked about and reviewed, and the wrong and all accepted answers."""
        x, y = self.draw(count)
        result = monitor.assess(x, record=True)
        waiting = monitor.queue().index
        monitor.review(waiting, pd.Series(y, result.records)[waiting].to_numpy())
        wrong = (result.answer != y)[result.accepted]
        return result.asked.mean(), result.needs_review.mean(), wrong.sum(), len(wrong)


def error_rate(result, y):
    return (result.answer != y)[result.accepted].mean()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    world, path = World(), tmp_path_factory.mktemp("asking") / "run"
    world.fitted(path, coverage=0.95)
    return world, path


@pytest.fixture
def run(original, tmp_path):
    world, path = copy.deepcopy(original[0]), shutil.copytree(original[1], tmp_path / "run")
    return world, lk.Monitor.open(path, world.model, ask=world)


def test_replies_save_reviews_and_the_budget_holds_with_and_without_them(run):
    world, monitor = run
    x, y = world.draw(4_000)
    result = monitor.assess(x)
    with pytest.warns(UserWarning, match="fitted with a second model .*again with ask="):
        alone = lk.Monitor.open(monitor.repository.path, world.model).assess(x)
    assert error_rate(result, y) < RISK
    assert error_rate(alone, y) < RISK
    assert result.needs_review.mean() < 0.5 * alone.needs_review.mean()
    assert 0.2 < result.asked.mean() < 0.7
    assert not alone.asked.any()
    assert alone.needs_review.mean() == pytest.approx(
        monitor.info()["detector"]["second_model"]["review_share_without"], abs=0.06
    )
    assert "asked" not in alone.to_frame()
    assert result.to_frame()["asked"].tolist() == result.asked.tolist()
    assert result[result.asked].asked.all()
    for one in (result, alone):
        assert one.prediction_set[np.arange(len(y)), y].mean() > 0.93
    # The threshold that the replies allow would break the budget without them.
    lax = alone.answer_error_probability <= monitor.detector._policy.budget.threshold
    assert (alone.answer != y)[lax].mean() > RISK
    shares = monitor.info()["detector"]["second_model"]
    assert shares["asked_share"] == pytest.approx(result.asked.mean(), abs=0.06)
    assert f"the second model {shares['settled_share']:.1%}, and people" in (
        monitor.detector.summary()
    )


def test_status_tells_who_handled_the_inputs_and_an_outage_is_no_drift(run, tmp_path):
    world, monitor = run
    x = world.draw(600)[0]
    result = monitor.assess(x, record=True)
    for status in (monitor.status(), monitor.status(x)):
        assert status.asked_share == result.asked.mean()
        assert status.settled_share == (result.asked & result.accepted).mean()
        assert f"It was asked about {result.asked.mean():.1%}" in str(status)
    lk.write_status(monitor, tmp_path / "status.html")
    assert "It was asked about" in (tmp_path / "status.html").read_text("utf-8")
    world.behave = lambda x: [None] * len(x)
    monitor.assess(world.draw(1_500)[0], record=True)
    assert not monitor.status().drift


def test_an_outage_fails_no_batch_and_keeps_the_budget(run):
    world, monitor = run
    x, y = world.draw(3_000)
    world.behave = lambda x: 1 / 0
    with pytest.warns(UserWarning, match="failed on .* inputs.*ZeroDivisionError"):
        result = monitor.assess(x)
    assert result.accepted.mean() > 0.5
    assert error_rate(result, y) < RISK
    world.behave = world.knowing
    assert monitor.assess(x).accepted.sum() > result.accepted.sum() + 300


@pytest.mark.both_databases
def test_each_input_is_paid_for_once_until_it_is_erased(run):
    world, monitor = run
    x, path = world.draw(200)[0], monitor.repository.path
    first = monitor.assess(np.concatenate([x, x]))[:200]
    reopened = lk.Monitor.open(path, world.model, ask=world)
    again = reopened.assess(x, record=True)
    reopened.fit(world.heldout, max_risk=RISK, answer="corrected", coverage=0.95)
    assert len(world.calls) == len(set(world.calls))
    assert (again.answer == first.answer).all()
    assert (again.accepted == first.accepted).all()
    world.calls.clear()
    row = np.flatnonzero(again.asked & again.accepted)[0]
    reopened.erase(records=again.records[row])
    reopened.assess(x)
    assert world.calls == [bytes(x[row])]


def test_another_function_does_not_get_the_replies_of_the_first(run):
    world, monitor = run
    x = world.draw(50)[0]

    def saying(name):
        ask = lambda x: [name] * len(x)  # noqa: E731
        return lk.Monitor.open(monitor.repository.path, world.model, ask=ask).assess(x)

    assert saying("a").probabilities[:, 0].sum() > saying("b").probabilities[:, 0].sum() + 2


def test_a_function_may_answer_in_any_form_of_a_model(run):
    world, monitor = run
    x, y = world.draw(60)
    truth = lambda x: np.array([world.truth[bytes(row)] for row in x])  # noqa: E731
    forms = [
        lambda x: truth(x),
        lambda x: np.eye(6)[truth(x)],
        lambda x: [f"**{NAMES[y].upper()}**." for y in truth(x)],
        lambda x: [{"label": NAMES[y], "score": 0.7} for y in truth(x)],
    ]
    for ask in forms:
        result = lk.Monitor.open(monitor.repository.path, world.model, ask=ask).assess(x)
        assert result.asked.sum() > 10
        assert (result._replies == y)[result.asked].all()


@pytest.mark.filterwarnings("ignore:The previous detector")
@pytest.mark.parametrize(
    "arguments",
    [
        {"method": "paper", "max_risk": 0.1},
        {"class_miss": {"a": 0.2}, "class_risk": {"b": 0.2}},
        {},
    ],
)
def test_it_goes_with_other_detectors_and_every_use_of_them(arguments, run, tmp_path):
    world, monitor = run
    monitor.fit(world.draw(450), **arguments)
    x, y = world.draw(150)
    asked = monitor.assess(x).asked
    assert asked.any()
    assert lk.Monitor.open(monitor.repository.path).detector._digest == monitor.detector._digest
    if not arguments:
        assert monitor.report((x, y), tmp_path / "report.html").exists()
        assert monitor.evaluate((x, y))["auroc"].iloc[0] > 0.8
    world.day(monitor, 100)
    assert monitor.learn().assess(x).asked.any()
    assert len(world.calls) == len(set(world.calls))


def test_a_dearer_call_is_made_less_often(run):
    world, monitor = run
    x = world.draw(500)[0]
    shares = [monitor.assess(x).asked.mean()]
    for cost in (0.3, 1):
        shares.append(monitor.calibrate(world.draw(400), ask_cost=cost).assess(x).asked.mean())
    assert shares[0] > shares[1] > shares[2]
    assert shares[2] < 0.02
    with pytest.raises(lk.Error, match="ask_cost is the price"):
        monitor.calibrate(world.heldout, ask_cost=5)
    with pytest.raises(lk.Error, match="ask= takes a function"):
        lk.Monitor.open(monitor.repository.path, ask="gpt-5")


def test_inputs_that_cannot_be_judged_are_not_asked_about(run):
    world, monitor = run
    x = world.draw(100)[0]
    whole, broken = monitor.assess(x), x.copy()
    broken[::10] = np.nan
    result = monitor.assess(broken, record=True)
    assert not result.asked[::10].any()
    judged = result.problem == ""
    assert (result._replies == whole._replies)[judged].all()


def test_classes_change_and_learn_makes_no_call(run):
    world, monitor = run
    x, y = world.draw(600)
    world.day(monitor)
    before = monitor.assess(x)
    world.calls.clear()
    monitor.add_classes(["g"]).rename_classes({"a": "z"})
    assert (monitor.assess(x).accepted == before.accepted).all()
    monitor.rename_classes({"c": "b"})
    lk.Run.open(monitor.repository.path).learn()
    assert not world.calls
    merged, after = np.array([0, 1, 1, 2, 3, 4]), monitor.assess(x)
    both = before.asked & after.asked
    assert (after._replies == merged[before._replies])[both].all()
    x, y = world.draw(2_000)
    result = monitor.assess(x)
    assert result.accepted.mean() > 0.8
    assert error_rate(result, merged[y]) < RISK


@pytest.mark.filterwarnings("ignore:The second model failed")
@pytest.mark.parametrize("kind", ["echoing", "guessing", "failing"])
def test_a_poor_model_keeps_the_budget_and_a_useless_one_is_hardly_asked(kind, tmp_path):
    world = World(1)
    world.behave = getattr(world, kind)
    monitor = world.fitted(tmp_path / "run")
    days = np.array([[world.day(monitor), monitor.learn()][0] for _ in range(2)])
    assert days[:, 2].sum() < RISK * days[:, 3].sum()
    assert (days[:, 0] > 0.2).all() if kind == "failing" else (days[:, 0] < 0.04).all()


@pytest.mark.slow
def test_a_model_that_changes_is_dropped_and_later_found_again(run):
    world, monitor = run
    days = []
    for behave in (
        [world.knowing] + [world.echoing] * 5 + [world.knowing] * 4 + [world.guessing] * 3
    ):
        world.behave = behave
        days.append(world.day(monitor))
        monitor.learn()
    asked, _, wrong, accepted = np.array(days).T
    assert wrong.sum() < RISK * accepted.sum()
    assert min(asked[0], asked[9]) > 0.25
    assert max(asked[5], asked[12]) < 0.08


def test_learn_finds_the_worth_of_a_model_that_was_given_after_the_fit(tmp_path):
    world, path = World(2), tmp_path / "run"
    alone = lk.Monitor.build(world.model, world.train, path)
    alone.fit(world.heldout, max_risk=RISK, answer="corrected")
    monitor = lk.Monitor.open(path, world.model, ask=world)
    with pytest.warns(UserWarning, match="fitted without the second model"):
        assert not monitor.assess(world.draw(50)[0]).asked.any()
    first = world.day(monitor)
    later = world.day(monitor.learn(), 2_000)
    assert first[0] == first[1]
    assert later[1] < 0.8 * first[1]
    assert later[2] < RISK * later[3]


def test_an_interrupted_fit_keeps_what_it_has_paid_for(tmp_path):
    world = World(3)

    def interrupted(x):
        if len(world.calls) > 150:
            del world.calls[-len(x) :]
            raise KeyboardInterrupt
        return world.knowing(x)

    world.behave = interrupted
    with pytest.raises(KeyboardInterrupt):
        lk.Monitor.from_labelled(None, world.heldout, tmp_path / "run", ask=world)
    world.behave = world.knowing
    monitor = lk.Monitor.from_labelled(None, world.heldout, tmp_path / "run", ask=world)
    assert len(world.calls) == len(set(world.calls))
    x, y = world.draw(2_000)
    result = monitor.assess(x)
    assert result.accepted.mean() > 0.8
    assert error_rate(result, y) < RISK


def test_a_column_of_replies_is_remembered_and_is_no_feature(tmp_path, monkeypatch):
    world = World(4)
    monkeypatch.chdir(tmp_path)

    def table(x, y):
        said = np.where(world.random.random(len(x)) < 0.05, "", np.take(NAMES, world.knowing(x)))
        return pd.DataFrame(x).add_prefix("x").assign(llm=said, label=np.take(NAMES, y))

    def layerknn(line):
        done = CliRunner().invoke(main, line.split())
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    table(*world.heldout).to_csv("labelled.csv", index=False)
    x, y = world.draw(800)
    (new := table(x, y).drop(columns="label")).to_csv("new.csv", index=False)
    facts = layerknn("build none labelled.csv --out run --ask column:llm --ask-cost 0.03 --json")
    assert facts["layers"][0]["width"] == 6
    assert facts["detector"]["second_model"]["ask_cost"] == 0.03
    counts = layerknn("assess run new.csv --out verdicts.csv --record --json")
    monitor = lk.Monitor.open("run")
    result = monitor.assess(new)
    assert counts["asked"] == result.asked.sum() > 200
    assert pd.read_csv("verdicts.csv")["asked"].tolist() == result.asked.tolist()
    assert error_rate(result, y) < RISK
    with pytest.warns(UserWarning, match='lack the column "llm"'):
        alone = monitor.assess(new.drop(columns="llm"))
    assert alone.accepted.sum() < result.accepted.sum() - 50
    with pytest.raises(lk.Error, match='expected in the column "llm"'):
        monitor.fit(table(*world.draw(200)).drop(columns="llm"), max_risk=RISK)
    with closing(sqlite3.connect("run/journal.sqlite")) as connection:
        assert connection.execute("SELECT count(*) FROM replies").fetchone() == (0,)


def test_segments_keep_their_budgets_without_the_second_model(tmp_path):
    world = World(5)
    world.heldout = world.draw(2_000)
    monitor = world.fitted(tmp_path / "run", segment=np.arange(2_000) % 2)
    x, y = world.draw(2_000)
    with warnings.catch_warnings(action="ignore"):
        alone = lk.Monitor.open(tmp_path / "run", world.model).assess(x, segment="1")
    result = monitor.assess(x, segment="1")
    assert 0.4 < alone.accepted.mean() < result.accepted.mean() - 0.1
    assert max(error_rate(alone, y), error_rate(result, y)) < RISK

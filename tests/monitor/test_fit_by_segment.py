"""A run that is fitted by a column holds each segment to the budget, and remembers the column."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.linear_model import LogisticRegression

import layerknn as lk
from layerknn.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:Not every budget is proven")
FEATURES = list("abc")


def table(count, seed):
    """For the customer "odd", a third of the labels are not what the features say."""
    random = np.random.default_rng(seed)
    kinds = random.integers(3, size=count)
    values = (3.5 * np.eye(3)[kinds] + random.normal(size=(count, 3))).round(4)
    odd = random.random(count) < 0.25
    labels = np.where(odd & (random.random(count) < 1 / 3), (kinds + 1) % 3, kinds)
    frame = pd.DataFrame(values, columns=FEATURES)
    return frame.assign(customer=np.where(odd, "odd", "usual"), said=values.argmax(1), label=labels)


def strict(rows):
    return np.asarray(rows, float).reshape(len(rows), 3)


def assert_held(accepted, new):
    odd = (new["customer"] == "odd").to_numpy()
    assert not accepted[odd].any()
    assert accepted[~odd].mean() > 0.8


def test_a_run_remembers_its_column_until_a_fit_without_it(tmp_path):
    train, held, new = (table(*x).drop(columns="said") for x in [(200, 0), (1_200, 1), (200, 2)])
    monitor = lk.Monitor.build(strict, (train[FEATURES].to_numpy(), train.label), tmp_path / "run")
    with pytest.raises(lk.Error, match='no column "client"'):
        monitor.fit(held, max_risk=0.15, segment="client")
    monitor.fit(held, max_risk=0.15, segment="customer")
    monitor = lk.Monitor.open(tmp_path / "run", strict)
    result = monitor.assess(new, record=True)
    assert_held(result.accepted, new)
    assert monitor.status(new).review_share == pytest.approx(1 - result.accepted.mean())
    assert monitor.assess(new[FEATURES]).accepted.mean() > 0.8
    assert not monitor.assess(new[FEATURES], segment="odd").accepted.any()
    with pytest.raises(lk.Error, match='no column "customer"'):
        monitor.assess(new[FEATURES], segment="customer")

    more = table(800, 3).drop(columns="said")
    with pytest.raises(lk.Error, match='no sample has one in a column "customer"'):
        monitor.calibrate(more.drop(columns="customer"))
    assert_held(monitor.calibrate(more).assess(new).accepted, new)
    with pytest.warns(UserWarning, match='previous detector had segment="customer"'):
        monitor.fit(held, max_risk=0.15)
    assert "segments" not in monitor.info()["detector"]


@pytest.mark.parametrize("form", ["frame", "array", "stream", "list", "file", "trained on it"])
def test_from_labelled_takes_segments_and_stores_no_such_feature(tmp_path, form):
    frame, new = (table(*x).drop(columns="said") for x in [(1_200, 1), (200, 2)])
    frame = pd.concat([frame[:100], frame], ignore_index=True)  # Duplicates are left out.
    model, data, segment, features = strict, frame, "customer", FEATURES
    if form == "array":
        data, segment = (frame[FEATURES], frame["label"]), frame["customer"]
    elif form in ("stream", "list"):
        data = (frame[x : x + 100] for x in range(0, len(frame), 100))
        data = data if form == "stream" else list(data)
    elif form == "file":
        frame.to_csv(tmp_path / "data.csv", index=False)
        data = lk.Files(tmp_path / "data.csv")
    elif form == "trained on it":
        data, train = (x.assign(odd=1 * (x["customer"] == "odd")) for x in (frame, table(300, 0)))
        segment, features = "odd", [*FEATURES, "odd"]
        model = LogisticRegression().fit(train[features], train["label"])
    with pytest.warns(UserWarning, match="100 are duplicates|Not every budget"):
        monitor = lk.Monitor.from_labelled(
            model, data, tmp_path / "run", max_risk=0.1, answer="model", segment=segment
        )
    assert list(monitor.repository._feature_names) == features
    if form == "trained on it":
        accepted = monitor.assess(new.assign(odd=1 * (new["customer"] == "odd"))).accepted
    else:
        accepted = monitor.assess(new[FEATURES], segment=new["customer"]).accepted
    assert_held(accepted, new)


def test_the_commands(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        return result.stdout if result.exit_code == 0 else result.stderr

    folder, new = tmp_path / "run", table(200, 2)
    parts = table(200, 0).drop(columns="customer"), table(1_200, 1), new, table(800, 3)
    train, held, inputs, more = paths = [tmp_path / f"{x}.csv" for x in range(4)]
    for part, path in zip(parts, paths, strict=True):
        part.to_csv(path, index=False)
    run("build", "column:said", train, "--out", folder)
    assert "--segment holds the budgets" in run("fit", folder, held, "--segment", "customer")
    fit = "fit", folder, held, "--max-risk", 0.15, "--segment"
    assert 'no column "client"' in run(*fit, "client")
    assert 'need review for: "odd" 100.0%, "usual"' in run(*fit, "customer")
    run("assess", folder, inputs, "--out", tmp_path / "out.csv")
    verdicts = pd.read_csv(tmp_path / "out.csv")
    assert verdicts["segment"].tolist() == new["customer"].tolist()
    assert_held(verdicts["accepted"], new)
    facts = json.loads(run("calibrate", folder, more, "--json"))["detector"]["segments"]
    assert (facts["column"], facts["own"]["odd"]["threshold"]) == ("customer", None)
    assert "segment" not in run("calibrate", folder, more, "--segment", "none")


def test_build_takes_segments_and_their_budgets_follow_a_merge_of_classes(tmp_path):
    data, folder, new = tmp_path / "data.csv", tmp_path / "run", table(200, 2)
    table(1_200, 1).to_csv(data, index=False)
    flags = "--unseen", "--max-risk", "0.1", "--segment", "customer", "--out", str(folder)
    assert CliRunner().invoke(main, ["build", "column:said", str(data), *flags]).exit_code == 0
    monitor = lk.Monitor.open(folder)
    assert "customer" not in monitor.repository._feature_names
    assert_held(monitor.assess(new).accepted, new)
    monitor.calibrate(table(2_000, 3), class_risk={2: 0.15})
    monitor.rename_classes({1: 0})
    assert monitor.detector._policy.budget_for("usual").asked.class_risk == (((1,), 0.15),)
    assert_held(monitor.assess(new).accepted, new)


def test_learn_forecasts_the_review_under_the_segments_rules(tmp_path):
    train, held, new = (table(*x).drop(columns="said") for x in [(200, 0), (1_200, 1), (400, 2)])
    monitor = lk.Monitor.build(strict, (train[FEATURES].to_numpy(), train.label), tmp_path / "run")
    monitor.fit(held, max_risk=0.15, segment="customer")
    records = monitor.assess(new[:50], record=True, spot_check=1).records
    monitor.review(records, new.label[:50]).learn()
    needed = 1 - monitor.assess(new[50:]).accepted.mean()
    assert needed > 0.2
    assert monitor.last_learn.review_share == pytest.approx(needed, abs=0.1)


def test_learn_accepts_nothing_in_a_segment_until_its_answers_bear_that_out(tmp_path):
    train, held, new = (table(*x).drop(columns="said") for x in [(200, 0), (1_200, 1), (840, 2)])
    monitor = lk.Monitor.build(strict, (train[FEATURES].to_numpy(), train.label), tmp_path / "run")
    monitor.fit(held, max_risk=0.15, segment="customer")
    for start in range(0, 840, 140):
        day = new[start : start + 140]
        result = monitor.assess(day, record=True, spot_check=1)
        assert_held(result.accepted, day)
        monitor.review(result.records, day.label).learn()

"""A table's types belong to the run, whichever file they come in."""

import datetime
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import layerknn as lk
from layerknn.data.schema import Schema
from layerknn.data.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FORMATS = [".csv", ".xlsx", ".jsonl", ".parquet"]
TIMES = st.datetimes(datetime.datetime(2001, 1, 1), datetime.datetime(2035, 1, 1))
VALUES = {
    "postal": st.sampled_from(["01067", "04109", "10115"]),
    "shop": st.sampled_from(["7", "12", None]),
    "region": st.sampled_from(["NA", "EU", "None", None]),
    "when": st.none() | TIMES.map(lambda time: time.replace(microsecond=0)),
    "day": TIMES.map(datetime.datetime.date),
    "member": st.booleans(),
    "count": st.integers(-(10**12), 10**12),
    "weight": st.none() | st.integers(-(10**6), 10**6).map(lambda number: number / 1_000),
}


def typed(count, seed=0):
    random = np.random.default_rng(seed)
    days = pd.Timestamp("2025-01-01") + pd.to_timedelta(random.integers(9**7, size=count), "s")
    weight = random.normal(size=count).round(3)
    return pd.DataFrame(
        {
            "postal": random.choice(["01067", "04109", "10115"], count),
            "shop": random.choice(["07", "12", "300"], count),
            "region": random.choice(np.array(["NA", "EU", "None", None]), count),
            "when": days,
            "day": days.date,
            "member": random.random(count) < 0.5,
            "count": random.integers(50, size=count),
            "weight": np.where(random.random(count) < 0.1, np.nan, weight),
            "label": (weight > 0).astype(int),
        }
    )


def save(frame, path):
    {
        ".csv": lambda: frame.to_csv(path, index=False),
        ".xlsx": lambda: frame.to_excel(path, index=False),
        ".jsonl": lambda: frame.to_json(path, orient="records", lines=True, date_format="iso"),
        ".parquet": lambda: frame.to_parquet(path),
    }[path.suffix]()
    return lk.Files(path)


class Listener:
    """A model that notes the tables that it gets."""

    def __init__(self):
        self.tables = []

    def __call__(self, table):
        self.tables.append(table.copy())
        logit = np.nan_to_num(table["weight"].to_numpy(float))
        return np.c_[-logit, logit]

    def got(self, monitor, data, count):
        monitor.assess(data)
        return pd.concat(self.tables, ignore_index=True).tail(count)


def fitted(folder, data):
    model = Listener()
    lk.Monitor.build(model, data, folder / "run").fit(typed(60, 1), k=3)
    return model, lk.Monitor.open(folder / "run", model)


def contents(frame):
    """Each value with its type."""
    return {
        name: [None if pd.isna(value) else (type(value), value) for value in column.tolist()]
        for name, column in frame.items()
    }


@pytest.fixture(scope="module")
def listening(tmp_path_factory):
    return fitted(tmp_path_factory.mktemp("typed"), typed(80))


@settings(max_examples=12, derandomize=True)
@given(st.lists(st.fixed_dictionaries(VALUES), min_size=1, max_size=6))
def test_the_model_gets_the_same_values_from_every_format(listening, tmp_path, rows):
    (model, monitor), frame = listening, pd.DataFrame(rows)
    for suffix in FORMATS:
        model.tables.clear()
        got = model.got(monitor, save(frame, tmp_path / f"new{suffix}"), len(frame))
        assert contents(got) == contents(frame), suffix


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_build_from_any_format_settles_the_same_types(tmp_path, suffix):
    model, monitor = fitted(tmp_path, save(typed(80).drop(columns="day"), tmp_path / f"a{suffix}"))
    model.tables.clear()
    new = typed(20, 2).drop(columns=["day", "label"]).assign(postal="10115", shop="12")
    assert contents(model.got(monitor, save(new, tmp_path / "new.csv"), 20)) == contents(new)


@pytest.mark.parametrize(
    ("column", "cell", "cause"),
    [
        ("postal", "1067", "dropped its zeros"),
        ("when", "01/02/2025", "not a date like"),
        ("when", "2025-01-02T10:00Z", "has a time zone"),
        ("member", "perhaps", "neither true nor false"),
        ("count", "1.234", "separator of thousands"),
        ("weight", "5 kg", "not a number"),
    ],
)
def test_a_cell_of_another_type_is_named_with_its_place(listening, tmp_path, column, cell, cause):
    new = save(typed(1).assign(weight=1).assign(**{column: cell}), tmp_path / "a.csv")
    (problem,) = listening[1].assess(new).problem
    assert re.search(f'row 2: "{cell}" in column "{column}" .*{cause}', problem)


def test_one_gap_leaves_the_other_rows_their_integers(listening, tmp_path):
    model, monitor = listening
    monitor.assess(save(typed(3).assign(count=["1", "2", ""]), tmp_path / "a.csv"))
    assert model.tables[-2]["count"].astype(str).tolist() == ["1", "2"]


@pytest.mark.parametrize("suffix", FORMATS)
def test_times_come_in_the_runs_zone(tmp_path, suffix):
    def zoned(frame):
        return frame.assign(when=frame["when"].dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata"))

    model, new = Listener(), zoned(typed(5, 2))
    monitor = lk.Monitor.build(model, zoned(typed(80)), tmp_path / "run")
    monitor.fit(zoned(typed(60, 1)), k=3)
    written = new.assign(when=new["when"].dt.tz_convert("UTC"))
    if suffix == ".xlsx":
        written = new.assign(when=new["when"].dt.tz_localize(None))
    monitor.assess(save(written, tmp_path / f"a{suffix}"))
    assert model.tables[-1]["when"].map(str).tolist() == new["when"].map(str).tolist()


def test_the_run_remembers_the_decimal_mark(tmp_path):
    (tmp_path / "a.csv").write_text("weight;label\n" + "1.234;1\n-0,5;0\n2,5;1\n-3;0\n" * 5)
    model = Listener()
    monitor = lk.Monitor.build(model, lk.Files(tmp_path / "a.csv"), tmp_path / "run")
    weights = np.linspace(-2, 2, 60)
    monitor.fit(pd.DataFrame({"weight": weights, "label": (weights > 0) * 1}), k=3)
    for content, expected in {"weight;x\n2.345;1\n": 2345, "weight,x\n2.34,1\n": 2.34}.items():
        (tmp_path / "b.csv").write_text(content)
        assert model.got(monitor, lk.Files(tmp_path / "b.csv"), 1)["weight"].item() == expected
    (tmp_path / "b.csv").write_text("weight,x\n2.345,1\n")
    assert "may be a fraction" in monitor.assess(lk.Files(tmp_path / "b.csv")).problem[0]


def pipeline(*before):
    encoder = make_pipeline(*before, OneHotEncoder(handle_unknown="ignore"))
    columns = make_column_transformer((encoder, ["shop"]), (SimpleImputer(), ["weight"]))
    return make_pipeline(columns, LogisticRegression())


def boosted(library):
    if library == "lightgbm":
        options = {"min_child_samples": 2, "min_data_per_group": 2, "verbose": -1}
        return pytest.importorskip(library).LGBMClassifier(n_estimators=5, n_jobs=1, **options)
    kind = pytest.importorskip(library).XGBClassifier
    return kind(n_estimators=5, n_jobs=1, enable_categorical=True)


MODELS = {
    "digits": (["11", "12"], object, lambda: pipeline(SimpleImputer(strategy="most_frequent"))),
    "NA": (["NA", "EU"], object, pipeline),
    "truth with gaps": ([True, False, np.nan], object, pipeline),
    "calibrated": (["11", "12"], object, lambda: CalibratedClassifierCV(pipeline(), cv=2)),
    "cast": ([11, 12], int, lambda: pipeline(FunctionTransformer(lambda x: x.astype(str)))),
    "lightgbm": ([11, 12], "category", lambda: boosted("lightgbm")),
    "xgboost": (["11", "12"], "category", lambda: boosted("xgboost")),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_says_the_types_that_a_csv_file_cannot(tmp_path, name):
    (codes, kind, make), frame = MODELS[name], typed(120)[["weight"]].fillna(0)
    frame["shop"] = pd.Series(codes * 60, dtype=kind)[:120]
    labels = ((frame["shop"] == codes[0]) ^ (frame["weight"] > 1)).astype(int)
    model = make().fit(frame, labels)
    monitor = lk.Monitor.build(
        model, save(frame.assign(label=labels)[:80], tmp_path / "a.csv"), tmp_path / "run"
    )
    new = frame.assign(weight=frame["weight"] + 0.01)
    monitor.fit(files := save(new.assign(label=labels), tmp_path / "b.csv"), k=3)
    expected = model.predict_proba(new).max(axis=1)
    np.testing.assert_allclose(monitor.assess(files).confidence, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("suffix", "classes"), [(".csv", ["007", "012"]), (".parquet", ["10", "9"])]
)
def test_a_class_of_digits_stays_a_text(tmp_path, suffix, classes):
    frame = typed(80)[["weight", "label"]]
    files = save(frame.assign(label=np.array(classes)[frame["label"]]), tmp_path / f"a{suffix}")
    assert (
        list(lk.Monitor.build(Listener(), files, tmp_path / "run").repository.class_names)
        == classes
    )


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.dt.date, lambda x: x.dt.strftime("%F")])
def test_time_alone_makes_no_input_new(tmp_path, form):
    def dated(frame, days=0):
        return frame[["weight", "label"]].assign(when=form(frame["when"] + pd.Timedelta(days, "D")))

    monitor = lk.Monitor.build(Listener(), dated(typed(200)), tmp_path / "run")
    monitor.fit(dated(typed(100, 1)), k=3)
    now, later = (monitor.assess(dated(typed(30, 2), days)) for days in (0, 400))
    np.testing.assert_array_equal(now.ood_score, later.ood_score)


def test_a_run_of_release_2_has_the_types_that_it_was_read_by():
    stored = {"input_kind": "features", "feature_columns": ["a", "b"], "category_columns": ["b"]}
    old = Settings.from_metadata({"cli": {"version": 2, **stored}}, Path())
    assert Schema.stored(old).types == {"a": "float64", "b": "text"}
    probed = json.loads('{"kind": "frame", "columns": [["a", "object", ["NA", "02"]]]}')
    description = {"kind": "tuple", "parts": [[0, probed]]}
    assert Schema.stored(Settings(), description) == Schema({"a": "text"}, {"a": ["NA"]})


def test_a_run_on_arrays_reads_every_column_as_floats(tmp_path):
    def model(rows):
        assert rows.dtype == float
        return rows

    rows = np.random.default_rng(0).normal(size=(160, 2))
    monitor = lk.Monitor.build(model, (rows[:80], rows[:80].argmax(1)), tmp_path / "run")
    monitor.fit((rows[80:], rows[80:].argmax(1)), k=3)
    (tmp_path / "a.csv").write_text("a,b\n09,1\n02,3\n")
    assert monitor.assess(lk.Files(tmp_path / "a.csv")).prediction.tolist() == [0, 1]


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_build_on_reviews_has_the_inputs_features_alone(tmp_path, suffix):
    def table(count, seed):
        frame = typed(count, seed)[["postal", "count", "weight", "label"]]
        return frame.rename(columns={"count": "time"})

    monitor = lk.Monitor.build(Listener(), table(80, 0), tmp_path / "old").fit(table(60, 1), k=3)
    new = table(40, 2)
    monitor.assess(new.drop(columns="label"), record=True, spot_check=1)
    monitor.review(sorted(monitor.queue().index), new["label"].tolist())
    monitor.write_reviews(tmp_path / f"a{suffix}")
    built = lk.Monitor.build(Listener(), lk.Files(tmp_path / f"a{suffix}"), tmp_path / "new")
    types = {"postal": "digits[5]", "time": "int64", "weight": "float64"}
    assert built.info()["settings"]["column_types"] == types

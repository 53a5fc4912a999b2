"""Models that are no neural networks, on the command line."""

import runpy

import numpy as np
import pandas as pd
import pytest

import layerknn as lk

MODELS = """
import pathlib, numpy, pandas
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

TRAIN = pandas.read_csv(pathlib.Path(__file__).with_name("train.csv"), dtype={"branch": str})

def tfidf():
    return make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(TRAIN.text, TRAIN.label)

def table():
    columns = make_column_transformer((OneHotEncoder(), ["branch"]), (SimpleImputer(), ["age"]))
    return make_pipeline(columns, LogisticRegression()).fit(features(TRAIN), TRAIN.grade)

def features(frame, kind=object):
    return frame[["branch", "age"]].astype({"branch": kind})

def lightgbm():
    from lightgbm import LGBMClassifier
    model = LGBMClassifier(n_estimators=5, min_child_samples=2, min_data_per_group=2, verbose=-1)
    return model.fit(features(TRAIN, "category"), TRAIN.grade)

def rule(texts):
    return ["ham" if "lunch" in text else "spam" for text in texts]

def words(texts):
    return HashingVectorizer(n_features=16).transform(texts).toarray()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three tables of texts, features with gaps and categories, and another model's answers."""
    root, random = tmp_path_factory.mktemp("any"), np.random.default_rng(0)
    (root / "models.py").write_text(MODELS)
    for part, count in {"train": 120, "heldout": 90, "test": 7}.items():
        spam = random.random(count) < 0.5
        words = {False: ["lunch", "meet", "now", "you"], True: ["prize", "win", "now", "you"]}
        branches = ["007", "12", "north"][: 2 if part == "test" else 3]
        frame = pd.DataFrame(
            {
                "id": [f"{part}{i}" for i in range(count)],
                "text": [" ".join(random.choice(words[x], 5)) for x in spam],
                "label": np.where(spam, "spam", "ham"),
                "age": np.where(random.random(count) < 0.2, np.nan, random.normal(size=count)),
                "branch": random.choice(branches, count),
                "said": np.where(spam ^ (random.random(count) < 0.2), "Spam", "Ham"),
                "sure": random.uniform(0.5, 1, count).round(3),
            }
        )
        frame["grade"] = np.where((frame.branch == "007") ^ (frame.age > 1), 1, 5)
        frame.to_csv(root / f"{part}.csv", index=False)
    return root


@pytest.fixture
def assessed(cli, folder, tmp_path):
    """Builds, fits and assesses, and gives the results beside the test table."""

    def run(model, *options, encoder=True):
        named = ["--encoder", f"{folder}/models.py:words"] if encoder else []
        spec = model if model.startswith("column:") else f"{folder}/models.py:{model}"
        cli("build", spec, folder / "train.csv", "--out", tmp_path / "run", *named, *options)
        named += [] if model.startswith("column:") else ["--model", spec]
        cli("fit", tmp_path / "run", folder / "heldout.csv", "-k", 5, *named)
        rows = pd.DataFrame(cli.json("assess", tmp_path / "run", folder / "test.csv", *named))
        test = pd.read_csv(folder / "test.csv", dtype={"branch": str})
        assert rows["id"].tolist() == test["id"].tolist()
        return rows, test

    return run


def test_a_pipeline_gets_raw_texts(assessed, folder):
    rows, test = assessed("tfidf")
    model = runpy.run_path(folder / "models.py")["tfidf"]()
    assert rows.prediction_name.tolist() == model.predict(test.text).tolist()
    np.testing.assert_allclose(rows.confidence, model.predict_proba(test.text).max(1), atol=1e-5)


@pytest.mark.parametrize(("name", "kind"), [("table", object), ("lightgbm", "category")])
def test_a_table_keeps_its_gaps_and_categories_and_the_models_own_classes(
    assessed, folder, name, kind
):
    rows, test = assessed(name, "--label-column", "grade", encoder=False)
    made = runpy.run_path(folder / "models.py")
    model, features = made[name](), made["features"](test, kind)
    assert rows.prediction_name.tolist() == model.predict(features).astype(str).tolist()
    np.testing.assert_allclose(rows.confidence, model.predict_proba(features).max(1), atol=1e-5)


def test_a_function_of_samples_is_itself_the_model(assessed):
    rows, test = assessed("rule")
    assert (rows.prediction_name == "ham").tolist() == test.text.str.contains("lunch").tolist()


@pytest.mark.parametrize("scores", [[], ["--score-columns", "sure"]])
def test_the_answers_may_be_a_column(assessed, cli, folder, tmp_path, scores):
    rows, test = assessed("column:said", *scores)
    assert rows.prediction_name.tolist() == test.said.str.lower().tolist()
    if scores:
        np.testing.assert_allclose(rows.confidence, test.sure, atol=1e-5)
    later = ["assess", tmp_path / "run", tmp_path / "a.csv", "--encoder"]
    later.append(f"{folder}/models.py:words")
    test.drop(columns="said").to_csv(tmp_path / "a.csv")
    assert 'no column "said"' in cli.refusal(*later)
    test.assign(said=["", *test.said[1:]]).to_csv(tmp_path / "a.csv")
    assert [x["problem"] for x in cli.json(*later)[:2]] == ["The model named no class.", ""]
    pd.concat([test, test]).drop(columns="id").assign(said="eggs").to_csv(tmp_path / "a.csv")
    assert "eggs" in cli.refusal(*later)


def test_the_answers_are_no_features(assessed, tmp_path):
    rows, test = assessed("column:said", "--feature-columns", "age,branch", encoder=False)
    assert rows.prediction_name.tolist() == test.said.str.lower().tolist()
    assert lk.Repository.open(tmp_path / "run").layers == ("inputs",)


def test_a_pickle_is_never_loaded_and_layers_need_a_network(cli, folder):
    assert "module:function" in cli.refusal("layers", "model.joblib")
    assert "--encoder" in cli.refusal("layers", f"{folder}/models.py:rule")


def test_a_label_may_be_none_of_the_classes(cli, files, tmp_path):
    frame = pd.read_csv(files / "train.csv", dtype=str)
    frame.loc[:2, "label"] = ["None of these", "-2", "unknown"]
    frame.to_csv(tmp_path / "a.csv", index=False)
    built = cli("build", files / "linear.onnx", tmp_path / "a.csv", "--out", tmp_path / "run")
    assert 'row 4: the label "unknown" is read as' in built.stderr
    labels = lk.Repository.open(tmp_path / "run").labels
    assert np.flatnonzero(labels == lk.UNKNOWN).tolist() == [0, 1, 2]


def test_labelled_answers_alone_make_a_fitted_run(cli, folder, tmp_path):
    encoder = ["--encoder", f"{folder}/models.py:words"]
    build = ["build", "column:said", folder / "train.csv", "--out", tmp_path / "run", *encoder]
    assert "without --unseen" in cli.refusal(*build, "--max-risk", 0.1)
    assert cli.json(*build, "--unseen", "--max-risk", 0.1)["detector"]["max_risk"] == 0.1
    rows = pd.DataFrame(cli.json("assess", tmp_path / "run", folder / "heldout.csv", *encoder))
    truth = (pd.read_csv(folder / "heldout.csv").label == "spam").astype(int)
    assert (rows.prediction != truth).mean() > 0.1
    assert rows.accepted.mean() > 0.5
    assert (rows.answer != truth)[rows.accepted].mean() <= 0.1

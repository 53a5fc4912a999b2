import copy
import io
import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    StackingClassifier,
)
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import RFE
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.multiclass import OneVsRestClassifier, OutputCodeClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.neighbors import KNeighborsClassifier, NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import layerknn as lk
from layerknn.data import previews
from layerknn.data.batches import as_batch
from layerknn.models import scores, standardiser

pytestmark = pytest.mark.filterwarnings("error::layerknn.core.errors.Notice")


def scaled(estimator):
    return make_pipeline(StandardScaler(), estimator)


def reloaded(model):
    file = io.BytesIO()
    joblib.dump(model, file)
    return joblib.load(io.BytesIO(file.getvalue()))


def named(monitor, result):
    return np.array(monitor.repository.class_names)[result.prediction]


def stored(monitor, layer="inputs"):
    rows = monitor.repository
    return rows._vectors(layer, np.arange(len(rows)))


def test_a_text_pipeline_with_an_encoder(tickets, bag, run):
    train, heldout, (texts, _) = tickets
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(*train)
    lk.Monitor.build(model, train, run, encoder=bag).fit(heldout)
    monitor = lk.Monitor.open(run, reloaded(model), encoder=bag)
    assert monitor.repository.layers == ("encoder",)
    np.testing.assert_array_equal(stored(monitor, "encoder"), bag(train[0]))
    forms = [
        texts,
        tuple(texts),
        np.array(texts),
        pd.Series(texts, index=range(5, 105)),
        pd.DataFrame({"text": texts, "other": 1}),
        pd.DataFrame({"question": texts}),
        {"text": texts},
        [{"text": text} for text in texts],
        iter(texts),
        [texts[:2], texts[2:9], texts[9:]],
        [(text, "login") for text in texts],
    ]
    for form in forms:
        result = monitor.assess(form)
        np.testing.assert_array_equal(named(monitor, result), model.predict(texts))
        np.testing.assert_allclose(result.confidence, model.predict_proba(texts).max(1), 1e-6)
    assert len(monitor.assess(texts[:2])) == 2
    (preview,) = monitor.repository._previews([7])
    assert previews.read(preview) == train[0][7]
    with pytest.raises(lk.Error, match="single texts"):
        monitor.assess({"text": texts, "text_pair": texts})


def test_texts_need_an_encoder(tickets, run):
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(*tickets[0])
    with pytest.raises(lk.Error, match="Add an encoder"):
        lk.Monitor.build(model, tickets[0], run)
    assert not run.exists()


ESTIMATORS = {
    "probabilities": lambda: scaled(LogisticRegression()),
    "decisions": lambda: scaled(RidgeClassifier()),
    "classes": lambda: scaled(OutputCodeClassifier(LogisticRegression(), random_state=1)),
    "pairwise": lambda: scaled(SVC(decision_function_shape="ovo")),
    "forest": lambda: RandomForestClassifier(5, random_state=0),
    "tree": lambda: DecisionTreeClassifier(max_depth=3, random_state=0),
    "neighbours": lambda: scaled(KNeighborsClassifier()),
    "search": lambda: GridSearchCV(scaled(LogisticRegression()), {}, cv=2),
}


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_estimators_answer_as_they_do_alone_and_a_refit_is_noticed(blobs, run, kind):
    train, heldout, (inputs, _) = blobs
    model = ESTIMATORS[kind]().fit(*train)
    monitor = lk.Monitor.build(model, train, run, previews=False).fit(heldout)
    np.testing.assert_array_equal(monitor.assess(inputs).prediction, model.predict(inputs))
    lk.Monitor.open(run, reloaded(model))
    model.fit(*heldout)
    with pytest.raises(lk.Error, match="was built with"):
        lk.Monitor.open(run, model)
    with pytest.raises(lk.Error, match="was built with"):
        monitor.assess(inputs)


def test_the_layer_is_the_standardised_inputs(blobs, run):
    inputs, labels = blobs[0]
    monitor = lk.Monitor.build(scaled(LogisticRegression()).fit(inputs, labels), blobs[0], run)
    np.testing.assert_allclose(stored(monitor), StandardScaler().fit_transform(inputs), atol=1e-5)


@pytest.mark.parametrize(
    "values",
    [[1, 2, 3], [30, 20, 10], [-1, 0, 1], [2.0, 1.0, 0.0], ["b", "c", "a"], ["2", "1", "0"]],
)
def test_labels_are_the_estimators_own_classes(blobs, run, values):
    train, heldout, test = ((x, np.array(values)[y]) for x, y in blobs)
    model = scaled(LogisticRegression()).fit(*train)
    lk.Monitor.build(model, train, run)
    monitor = lk.Monitor.open(run, model).fit(heldout)
    np.testing.assert_array_equal(model.classes_[monitor.repository.labels], train[1])
    result = monitor.assess(test[0])
    np.testing.assert_array_equal(model.classes_[result.prediction], model.predict(test[0]))
    assert np.mean(model.classes_[result.second_opinion] == test[1]) > 0.7
    with pytest.raises(lk.Error, match="99"):
        monitor.fit((test[0], [*test[1][1:].tolist(), 99]))


@pytest.mark.parametrize("kind", ["decisions", "threshold"])
def test_two_classes(blobs, run, kind):
    train, heldout, (inputs, _) = ((x, y == 1) for x, y in blobs)
    model = scaled(RidgeClassifier())
    if kind == "threshold":
        model = FixedThresholdClassifier(scaled(LogisticRegression()), threshold=0.2)
    monitor = lk.Monitor.build(model.fit(*train), train, run).fit(heldout)
    assert monitor.repository.class_names == ("False", "True")
    np.testing.assert_array_equal(monitor.assess(inputs).prediction, model.predict(inputs))


def test_unknown_is_a_label_among_names(blobs, run):
    inputs, labels = blobs[0][0], np.array(["a", "b", "c"])[blobs[0][1]]
    model = scaled(LogisticRegression()).fit(inputs, labels)
    monitor = lk.Monitor.build(model, (inputs, [lk.UNKNOWN, *labels[1:].tolist()]), run)
    assert monitor.repository.labels.tolist() == [lk.UNKNOWN, *blobs[0][1][1:]]


def encoding_pipeline():
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer(
        (OneHotEncoder(), ["job"]), (numbers, ["age in years", "children", "owner"])
    )
    return make_pipeline(columns, LogisticRegression())


def xgboost():
    from xgboost import XGBClassifier

    return XGBClassifier(n_estimators=5, enable_categorical=True, n_jobs=1)


def lightgbm():
    from lightgbm import LGBMClassifier

    return LGBMClassifier(n_estimators=9, verbose=-1, n_jobs=1)


def boosting():
    return HistGradientBoostingClassifier(max_iter=9)


@pytest.mark.parametrize("make", [encoding_pipeline, xgboost, lightgbm, boosting])
@pytest.mark.parametrize("private", [False, True])
def test_tables_with_categories_and_missing_values(people, run, make, private):
    train, heldout, (frame, _) = ((x, (y == "yes") * 1) for x, y in people)
    model = make().fit(*train)
    lk.Monitor.build(model, train, run, previews=not private).fit(heldout)
    monitor = lk.Monitor.open(run, reloaded(model))
    result = monitor.assess(frame.iloc[:, ::-1].assign(note="unused"))
    np.testing.assert_allclose(result.confidence, model.predict_proba(frame).max(1), 1e-6)
    np.testing.assert_array_equal(result.table.ids, monitor.assess(frame).table.ids)
    # Three numbers, two of them with gaps, and three jobs or none.
    assert stored(monitor).shape == (300, 3 + 2 + 4)
    assert (b"welder" in b"".join(x.read_bytes() for x in run.rglob("*.*"))) != private
    with pytest.raises(lk.Error, match='"job", which these samples lack'):
        monitor.assess(frame.drop(columns="job"))
    with pytest.raises(lk.Error, match="was built with"):
        lk.Monitor.open(run, make().fit(*heldout))


def test_a_frame_may_hold_its_labels_and_ids(people, run):
    frame, labels = people[0]
    model = encoding_pipeline().fit(frame, labels)
    monitor = lk.Monitor.build(model, frame.assign(label=labels, id=range(7, 307)), run)
    assert monitor.repository.ids[:2].tolist() == [7, 8]
    np.testing.assert_array_equal(model.classes_[monitor.repository.labels], labels)
    (preview,) = monitor.repository._previews([7])
    assert f"job: {frame['job'][0]}\nowner: " in previews.read(preview)


def test_records_and_sparse_matrices(tickets, run, monkeypatch):
    monkeypatch.setattr(standardiser, "MOST_SCALES", 512)
    train, heldout, test = (
        ([{"first": t.split()[0], "n": len(t)} for t in x], y) for x, y in tickets
    )
    model = make_pipeline(DictVectorizer(), LogisticRegression(max_iter=500)).fit(*train)
    monitor = lk.Monitor.build(model, train, run / "a").fit(heldout)
    np.testing.assert_array_equal(named(monitor, monitor.assess(test[0])), model.predict(test[0]))

    counts = TfidfVectorizer().fit(tickets[0][0])
    padding = sparse.csr_matrix((700, 50_000))
    train, heldout, test = (
        (sparse.hstack([padding[: len(x)], counts.transform(x)]), y) for x, y in tickets
    )
    model = RidgeClassifier().fit(*train)
    monitor = lk.Monitor.build(model, train, run / "b").fit(heldout)
    np.testing.assert_array_equal(named(monitor, monitor.assess(test[0])), model.predict(test[0]))
    assert np.median(np.linalg.norm(stored(monitor), axis=1)) == pytest.approx(1, abs=1e-3)


@pytest.mark.filterwarnings("ignore:The model predicts the label")
def test_the_prediction_is_what_predict_says(blobs, run):
    model = NearestCentroid().fit(*blobs[0])
    inputs = blobs[2][0]
    assert (model.predict(inputs) != model.predict_proba(inputs).argmax(1)).any()
    monitor = lk.Monitor.from_labelled(model, blobs[1], run, max_risk=None)
    np.testing.assert_array_equal(monitor.assess(inputs).prediction, model.predict(inputs))


def test_a_moved_threshold_is_noticed(blobs, run):
    data = blobs[0][0], blobs[0][1] > 0
    model = FixedThresholdClassifier(scaled(LogisticRegression()), threshold=0.5).fit(*data)
    lk.Monitor.build(model, data, run)
    with pytest.raises(lk.Error, match="other fitted values"):
        lk.Monitor.open(run, model.set_params(threshold=0.501))


def test_texts_may_be_the_only_column_under_any_name(tickets, bag, tmp_path):
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(*tickets[0])
    texts, labels = tickets[1]
    frame = pd.DataFrame({"question": texts, "label": labels})
    answered = frame.assign(said=model.predict(texts))
    for name, given, data in [("a", model, frame), ("b", "column:said", answered)]:
        monitor = lk.Monitor.build(given, data, tmp_path / name, encoder=bag)
        np.testing.assert_array_equal(stored(monitor, "encoder"), bag(texts))


def test_changed_code_in_a_pipeline_is_noticed(blobs, run):
    model = make_pipeline(FunctionTransformer(np.tanh), LogisticRegression()).fit(*blobs[0])
    lk.Monitor.build(model, blobs[0], run)
    other = copy.deepcopy(model)
    other[0].func = np.sin
    with pytest.raises(lk.Error, match="gives other results"):
        lk.Monitor.open(run, other)


def test_what_is_no_classifier_is_refused(blobs, run):
    inputs, labels = blobs[0]
    several = MultiOutputClassifier(DecisionTreeClassifier()).fit(inputs, np.c_[labels, labels])
    for model, message in [
        (LinearRegression().fit(inputs, labels), "regression"),
        (scaled(LogisticRegression()), "not fitted"),
        (several, "multi-output"),
        (LogisticRegression, "The model must be"),
    ]:
        with pytest.raises(lk.Error, match=message):
            lk.Monitor.build(model, blobs[0], run)
    model = DecisionTreeClassifier().fit(inputs, np.array(["a", "b", "c"])[labels])
    with pytest.raises(lk.Error, match='in the order "a", "b", "c"'):
        lk.Monitor.build(model, blobs[0], run, class_names=["c", "b", "a"])


@pytest.mark.slow
def test_the_core_install_runs_an_estimator(run):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "timm", "soundfile"]))
del sys.modules["torch"]
import numpy as np, layerknn as lk
from sklearn.naive_bayes import GaussianNB
y = np.arange(400) % 2
x = np.random.default_rng(0).normal(size=(400, 3)) + y[:, None]
model = GaussianNB().fit(x[:200], y[:200])
lk.Monitor.build(model, (x[:200], y[:200]), {str(run)!r}).fit((x[200:], y[200:])).assess(x[:5])
assert "torch" not in sys.modules
sys.modules["torch"] = None
try:
    lk.Monitor.build(model, (x, y), "unused", encoder="facebook/dinov2-small")
except lk.Error as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "layerknn[transformers]" in done.stdout, done.stderr


def test_columns_that_a_pipeline_drops_are_no_evidence_and_not_needed(blobs, run):
    frame = pd.DataFrame(blobs[0][0], columns=list("abcd")).assign(label=blobs[0][1])
    columns = make_column_transformer((StandardScaler(), ["c", "a"]), ("passthrough", [1]))
    model = make_pipeline(columns, LogisticRegression()).fit(frame, frame["label"])
    monitor = lk.Monitor.from_labelled(model, frame, run, max_risk=None)
    assert stored(monitor).shape == (300, 3)
    result = monitor.assess(frame[["b", "c", "a"]])
    np.testing.assert_array_equal(result.prediction, model.predict(frame))


def test_steps_of_ones_own_get_frames_and_series(blobs, tickets, bag, tmp_path):
    class Product(TransformerMixin, BaseEstimator):
        def fit(self, frame, labels):
            return self

        def transform(self, frame):
            return frame.assign(ab=frame["a"] * frame["b"])

    frame = pd.DataFrame(blobs[0][0][:, :2], columns=["a", "b"])
    lower = FunctionTransformer(lambda texts: texts.str.lower())
    for name, steps, data, encoder in [
        ("a", [Product()], (frame, blobs[0][1]), None),
        ("b", [lower, TfidfVectorizer()], (pd.Series(tickets[0][0]), tickets[0][1]), bag),
    ]:
        model = make_pipeline(*steps, LogisticRegression()).fit(*data)
        monitor = lk.Monitor.build(model, data, tmp_path / name, encoder=encoder)
        found = monitor._classifier(as_batch(data)).outputs
        np.testing.assert_allclose(found, model.predict_proba(data[0]), atol=1e-6)


def confidence(model, data, run):
    monitor = lk.Monitor.from_labelled(model.fit(*data), data, run, max_risk=None)
    return monitor.assess(data[0]).confidence


@pytest.mark.parametrize("wrap", [RFE, lambda svm: StackingClassifier([("a", SVC())], svm)])
def test_pairwise_decisions_are_no_scores_behind_a_wrapper_either(blobs, run, wrap):
    model = scaled(wrap(SVC(kernel="linear", decision_function_shape="ovo")))
    np.testing.assert_allclose(confidence(model, blobs[0], run), scores.BARE_CONFIDENCE, 1e-6)


def test_one_against_the_rest_has_scores_whatever_its_parts_have(blobs, run):
    model = scaled(OneVsRestClassifier(SVC(decision_function_shape="ovo")))
    found = confidence(model, blobs[0], run)
    expected = special.softmax(model.decision_function(blobs[0][0]), axis=1)
    np.testing.assert_allclose(found, expected.max(1), 1e-5)


def test_one_against_all_probabilities_are_no_logits(blobs, run):
    model = lightgbm().set_params(objective="multiclassova")
    found, shares = confidence(model, blobs[0], run), model.predict_proba(blobs[0][0])
    np.testing.assert_allclose(found, shares.max(1) / shares.sum(1), 2e-3)


def test_xgboosts_margins_are_no_probabilities(blobs, run):
    inputs, labels = blobs[0][0], (blobs[0][1] == 1) * 1
    model = xgboost().set_params(objective="binary:logitraw")
    found = confidence(model, (inputs, labels), run)
    margins = model.predict(inputs, output_margin=True)
    clear = (margins < 0) | (margins > 0.5)  # In between, `predict` answers against the margin.
    np.testing.assert_allclose(found[clear], special.expit(abs(margins[clear])), 1e-5)


def test_xgboost_may_have_a_softmax_over_two_classes(blobs, run):
    inputs, labels = blobs[0][0], (blobs[0][1] == 1) * 1
    model = xgboost().set_params(objective="multi:softprob", num_class=2)
    found = confidence(model, (inputs, labels), run)
    np.testing.assert_allclose(found, model.predict_proba(inputs).max(1), 1e-5)


def test_columns_called_f1_and_so_on_are_matched_by_name(blobs, run):
    frame, labels = pd.DataFrame(blobs[0][0], columns=["f1", "f2", "f3", "f4"]), blobs[0][1]
    model = lightgbm().fit(frame, labels)
    monitor = lk.Monitor.from_labelled(model, (frame.iloc[:, ::-1], labels), run, max_risk=None)
    np.testing.assert_array_equal(monitor.assess(frame).prediction, model.predict(frame))


@pytest.mark.parametrize("make", [xgboost, lightgbm, lambda: GridSearchCV(lightgbm(), {}, cv=2)])
@pytest.mark.slow
def test_batches_of_a_file_may_lack_some_categories_or_all(people, run, tmp_path, make):
    frame, labels = people[0][0][["age in years", "job"]], (people[0][1] == "yes") * 1
    order = np.argsort(frame["job"].cat.codes.to_numpy(), kind="stable")
    frame, labels = frame.iloc[order], labels[order]
    frame.assign(label=labels).to_csv(tmp_path / "a.csv", index=False)
    model, train = make().fit(frame, labels), lk.Files(tmp_path / "a.csv")
    assert frame["job"][:5].isna().all()
    monitor = lk.Monitor.build(model, train, run, batch_size=5)
    monitor.fit((people[1][0], (people[1][1] == "yes") * 1))
    expected = model.predict_proba(frame).max(1)
    np.testing.assert_allclose(monitor.assess(train).confidence, expected, 1e-5)

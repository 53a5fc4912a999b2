"""Multi-label models give their own labels and scores, in a new run and in one that is reopened."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import ClassifierChain, MultiOutputClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import layerknn as lk
from layerknn.core import outputs
from layerknn.data.batches import as_batch
from tests import toy_tasks as toys

TRAIN, (NEW, _) = toys.tickets(150), toys.tickets(60, 1)
TAGS = list(toys.TAGS)


@pytest.fixture(scope="module")
def model():
    return toys.tag_model(*TRAIN)


@pytest.fixture
def said(classifiers):
    """Builds a run, and gives what its model says about `new` inputs."""

    def build(model, data=TRAIN, new=NEW, encoder=toys.bag, **options):
        built, opened = classifiers(model, data, encoder=encoder, **options)
        values = opened(as_batch(new)).outputs
        np.testing.assert_array_equal(values, built(as_batch(new)).outputs)
        assert opened.classes.task == "multilabel"
        return outputs.read(values, len(values)).in_classes(opened.classes)

    return build


def xgboost():
    return pytest.importorskip("xgboost").XGBClassifier(n_estimators=3, n_jobs=1)


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize(
    "make",
    [
        lambda: OneVsRestClassifier(LogisticRegression()),
        lambda: OneVsRestClassifier(LinearSVC()),
        lambda: MultiOutputClassifier(LinearSVC()),
        lambda: MultiOutputClassifier(
            FixedThresholdClassifier(LogisticRegression(), threshold=0.3)
        ),
        lambda: MultiOutputClassifier(TunedThresholdClassifierCV(LogisticRegression(), cv=0.3)),
        lambda: ClassifierChain(LogisticRegression(), order=[2, 0, 3, 1]),
        lambda: RandomForestClassifier(4, random_state=0),
        lambda: KNeighborsClassifier(4),
        lambda: MLPClassifier(8, max_iter=20, learning_rate_init=0.05, random_state=0),
        RidgeClassifier,
        xgboost,
    ],
)
def test_estimators_keep_their_own_decisions_and_scores(said, make):
    model = make_pipeline(TfidfVectorizer(), make()).fit(TRAIN[0], toys.flags(TRAIN[1]))
    found = said(model)
    np.testing.assert_array_equal(found.prediction, model.predict(NEW) > 0)
    assert len(np.unique(found.confidence)) > 5
    if hasattr(model, "predict_proba"):
        shares = model.predict_proba(NEW)
        shares = np.array(shares)[:, :, 1].T if isinstance(shares, list) else shares
        np.testing.assert_allclose(found.probabilities, shares, atol=2e-4)
        decided = np.where(found.prediction, shares, 1 - shares)
        np.testing.assert_allclose(found.confidence, decided.prod(axis=1), atol=1e-3)


def names(rows):
    return [[name for name, flag in zip(TAGS, row, strict=True) if flag] for row in rows]


@pytest.mark.parametrize(
    "form",
    [
        lambda p: p,
        lambda p: p.tolist(),
        outputs.logit,
        lambda p: (p > 0.5) * 1,
        lambda p: names(p > 0.5),
        lambda p: [";".join(row) for row in names(p > 0.5)],
        lambda p: pd.DataFrame(p, columns=TAGS).iloc[:, ::-1],
        lambda p: [[{"label": x, "score": y} for x, y in zip(TAGS, r, strict=True)] for r in p],
    ],
)
def test_functions_answer_in_any_form(said, model, form):
    found = said(lambda texts: form(model.predict_proba(texts)))
    np.testing.assert_array_equal(found.prediction, model.predict(NEW) > 0)


def test_what_scores_are_is_settled_at_the_build(said, model):
    for function, expected in [(model.predict_proba, 0.25), (model.decision_function, 0.5622)]:

        def scores(texts, function=function):
            return np.full((1, 4), 0.25) if list(texts) == ["even"] else function(texts)

        np.testing.assert_allclose(said(scores, new=["even"]).probabilities, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("given", "each"),
    [(0.3, 0.3), ([0.2, 0.7, 0.5, 0.4],) * 2, ({"login": 0.1}, [0.5, 0.1, 0.5, 0.5])],
)
def test_a_users_thresholds_decide_and_leave_the_scores(said, model, given, each):
    shares = model.predict_proba(NEW)
    for own in (model, model.decision_function):
        found = said(own, model_options=lk.ModelOptions(thresholds=given))
        np.testing.assert_array_equal(found.prediction, shares >= each)
        np.testing.assert_allclose(found.probabilities, shares, atol=1e-4)


def table(model, texts):
    frame = pd.DataFrame(model.predict_proba(texts), columns=[f"p_{x}" for x in TAGS])
    return frame.assign(text=texts, said=[", ".join(x) for x in names(model.predict(texts))])


@pytest.mark.parametrize(
    "column",
    [
        "column:said",
        lk.Answers("said", [f"p_{x}" for x in TAGS]),
        lk.Answers([f"p_{x}" for x in reversed(TAGS)]),
        "columns:p_billing,p_login,p_shipping,p_urgent",
    ],
)
def test_columns_hold_names_or_scores(said, model, column):
    found = said(column, (table(model, TRAIN[0]), TRAIN[1]), table(model, NEW))
    np.testing.assert_array_equal(found.prediction, model.predict(NEW) > 0)
    if column != "column:said":
        np.testing.assert_allclose(found.probabilities, model.predict_proba(NEW), atol=1e-4)


def test_an_odd_answer_is_its_inputs_problem(classifiers, model):
    def function(texts):
        rows = names(model.predict(texts))
        return [["spam"] if text == "odd" else row for text, row in zip(texts, rows, strict=True)]

    found = classifiers(function, TRAIN, encoder=toys.bag)[1](as_batch([NEW[0], "odd"]))
    assert list(found._unanswered) == [1]
    assert '"spam"' in found._unanswered[1]


@pytest.mark.filterwarnings("ignore:No hidden layer")
@pytest.mark.parametrize("ending", ["Identity", "Sigmoid"])
def test_networks_give_logits_or_probabilities(said, ending):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    body = torch.nn.Sequential(torch.nn.Linear(96, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4))
    network, new = torch.nn.Sequential(*body, getattr(torch.nn, ending)()), toys.bag(NEW)
    data, options = (toys.bag(TRAIN[0]), toys.flags(TRAIN[1])), lk.ModelOptions(thresholds=0.48)
    found = said(network, data, new, None, model_options=options)
    shares = body(torch.tensor(new)).sigmoid().detach().numpy()
    np.testing.assert_allclose(found.probabilities, shares, atol=1e-4)
    np.testing.assert_array_equal(found.prediction, shares >= 0.48)


def test_a_hugging_face_pipeline_tells_its_task(said):
    transformers = pytest.importorskip("transformers")
    own, tokenizer = toys.token_classifier(TAGS[::-1], most=128)
    own.config.problem_type = "multi_label_classification"
    network = transformers.BertForSequenceClassification(own.config).eval()
    pipeline = transformers.pipeline(
        "text-classification", network, tokenizer=tokenizer, top_k=None
    )
    found = said(pipeline, (TRAIN[0], [x[:1] or ["login"] for x in TRAIN[1]]), NEW[:4], None)
    rows = [{x["label"]: x["score"] for x in row} for row in pipeline(NEW[:4])]
    np.testing.assert_allclose(found.probabilities, pd.DataFrame(rows)[TAGS[::-1]], atol=1e-4)


def test_what_does_not_fit_is_refused(classifiers, model):
    first = [x[0] if x else "none" for x in TRAIN[1]]
    single = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(TRAIN[0], first)
    for own, data, options, message in [
        (model, TRAIN, {"task": "single"}, "does not fit the model"),
        (model.predict_proba, TRAIN, {"task": "entities"}, "does not fit the labels"),
        (model.predict_proba, (TRAIN[0], [[]] * 150), {}, "Neither the model nor the labels"),
        (single, TRAIN, {}, "gives one class per sample"),
        (None, TRAIN, {}, "without a model"),
        (model, (NEW, [lk.UNKNOWN] * len(NEW)), {}, "A pool, or the label lk.UNKNOWN, needs one"),
        (model, TRAIN, {"views": [list]}, "views="),
        (model, TRAIN, {"class_names": TAGS[::-1]}, 'in the order "billing", "login"'),
        (model, TRAIN, {"model_options": lk.ModelOptions(thresholds=[0.1, 0.2])}, "2 numbers"),
        (model, TRAIN, {"model_options": lk.ModelOptions(thresholds=30)}, "between 0 and 1"),
        (model.predict, TRAIN, {"model_options": lk.ModelOptions(thresholds=0.3)}, "no effect"),
        (single, (TRAIN[0], first), {"model_options": lk.ModelOptions(thresholds=0.3)}, "no eff"),
    ]:
        with pytest.raises(lk.Error, match=message):
            classifiers(own, data, encoder=toys.bag, **options)


def test_another_model_or_threshold_is_noticed(classifiers, model):
    with pytest.raises(lk.Error, match="other fitted values"):
        classifiers(model, TRAIN, {"model": toys.tag_model(*toys.tickets(50))}, encoder=toys.bag)
    with pytest.raises(lk.Error, match="without these thresholds"):
        classifiers(model, TRAIN, {"options": lk.ModelOptions(thresholds=0.3)}, encoder=toys.bag)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_file_shows_its_task_and_holds_the_answers(said, model, tmp_path, suffix):
    frame, path = table(model, TRAIN[0]), tmp_path / f"train{suffix}"
    if suffix == ".csv":
        frame.assign(label=list(map(";".join, TRAIN[1]))).to_csv(path, index=False)
    else:
        frame = frame.assign(label=TRAIN[1], said=names(model.predict(TRAIN[0])))
        frame.to_json(path, orient="records", lines=True)
    for column in ("column:said", "columns:p_billing,p_login,p_shipping,p_urgent"):
        found = said(column, lk.Files(path), table(model, NEW))
        np.testing.assert_array_equal(found.prediction, model.predict(NEW) > 0)


def test_a_label_that_only_the_model_gives_is_told(said):
    with pytest.warns(UserWarning, match='"spam", which no label has'):
        found = said(lambda texts: [["spam", "login"][: len(x) % 3] for x in texts], new=["ab"])
    assert found.prediction.tolist() == [[False, True, False, False, True]]


@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize(
    ("classes", "needs_telling"),
    [
        (["[0, 5]", "[5, 10]", "[10, 20]"], False),
        (["[0, 5]", "(5, 10)", "over 10"], False),
        (["['a']", "['a', 'b']", "[]"], True),
        (["food", "drink", "food, drink"], True),
    ],
)
def test_single_classes_may_be_spelt_like_lists(tmp_path, classes, needs_telling, from_file):
    def model(texts):
        return [classes[len(text) % 3] for text in texts]

    data = pd.DataFrame({"text": TRAIN[0][:30], "label": model(TRAIN[0][:30])})
    data.to_csv(file := tmp_path / "train.csv", index=False)
    data = lk.Files(file) if from_file else (data["text"].tolist(), data["label"].tolist())
    ways = [{"task": "single"}, {"class_names": classes}, {}][: 3 - needs_telling]
    for number, options in enumerate(ways):
        monitor = lk.Monitor.build(model, data, tmp_path / str(number), encoder=toys.bag, **options)
        assert monitor.info()["task"] == "single"
        assert sorted(monitor.repository.class_names) == sorted(classes)
    if "food" in classes:
        with pytest.raises(lk.Error, match="classes of their own"):
            lk.Monitor.build(model, data, tmp_path / "open", encoder=toys.bag)


def test_a_models_lists_of_indices_do_not_pass_for_two_flags(said):
    def model(texts):
        return [[[0], [0, 1]][len(text) % 2] for text in texts]

    with pytest.raises(lk.Error, match="with two tags"):
        said(model, (TRAIN[0], toys.flags(TRAIN[1])[:, :2]))

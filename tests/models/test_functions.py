import hashlib

import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import layerknn as lk
from layerknn.data import previews
from layerknn.data.batches import as_batch
from layerknn.models import probe
from layerknn.models.callers import Answers

pytestmark = pytest.mark.filterwarnings("error::layerknn.core.errors.Notice")

NAMES = np.array(["ant", "bee", "cat"])
SCALE = np.array([1, 1, 1000])


def logits(inputs):
    return 2 * np.asarray(inputs)[:, :3] / SCALE


def shares(inputs):
    values = np.exp(logits(inputs))
    return values / values.sum(1, keepdims=True)


def names(inputs):
    return NAMES[logits(inputs).argmax(1)].tolist()


def ranked(inputs, most=3):
    rows = [sorted(zip(row, NAMES.tolist(), strict=True))[::-1] for row in shares(inputs)]
    return [[{"label": name, "score": score} for score, name in row[:most]] for row in rows]


@pytest.fixture(scope="module")
def animals(blobs):
    return [(inputs, NAMES[labels]) for inputs, labels in blobs]


def fitted(model, data, run, **options):
    return lk.Monitor.build(model, data[0], run, **options).fit(data[1], method="paper")


def first_preview(run):
    return previews.read(lk.Repository.open(run)._previews([0])[0])


RESULTS = {
    "logits": logits,
    "probabilities": lambda x: shares(x).tolist(),
    "columns": lambda x: pd.DataFrame(shares(x), columns=NAMES).iloc[:, ::-1],
    "dictionaries": lambda x: [dict(zip(NAMES, row, strict=True)) for row in shares(x)],
    "ranked": ranked,
    "the best two": lambda x: ranked(x, 2),
    "the best": lambda x: [row[0] for row in ranked(x)],
}


@pytest.mark.parametrize("form", RESULTS)
def test_scores_in_any_form(animals, run, form):
    monitor, inputs = fitted(RESULTS[form], animals, run), animals[2][0]
    result = lk.Monitor.open(run, RESULTS[form]).assess(inputs)
    assert np.array(monitor.repository.class_names)[result.prediction].tolist() == names(inputs)
    np.testing.assert_allclose(result.confidence, shares(inputs).max(1), 2e-3)


@pytest.mark.parametrize("form", ["names", "loose names", "indices"])
def test_classes_alone_gain_a_confidence(blobs, animals, run, form):
    model = {
        "names": names,
        "loose names": lambda x: [f" {name.upper()}" for name in names(x)],
        "indices": lambda x: logits(x).argmax(1),
    }[form]
    data = blobs if form == "indices" else animals
    result = lk.Monitor.build(model, data[0], run).fit(data[1]).assess(data[2][0])
    np.testing.assert_array_equal(result.prediction, logits(data[2][0]).argmax(1))
    wrong = result.prediction != blobs[2][1]
    assert np.ptp(result.confidence) < 1e-6
    assert result.error_probability[wrong].mean() > 2 * result.error_probability[~wrong].mean()


def test_one_score_for_two_classes(blobs, run):
    data = [(inputs, np.where(labels == 1, "yes", "no")) for inputs, labels in blobs]
    result = fitted(lambda x: shares(x)[:, 1], data, run).assess(data[2][0])
    np.testing.assert_array_equal(result.prediction, shares(data[2][0])[:, 1] > 0.5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: logits(x)[1:], r"For 64 samples the model returned an array of shape \(63, 3\)"),
        (lambda x: logits(x).T, r"shape \(3, 64\)"),
        (lambda x: logits(x)[:, :, None], r"shape \(64, 3, 1\)"),
        (lambda x: None, "returned None"),
        (lambda x: [[1, 2], *logits(x)[1:].tolist()], "several lengths"),
        (lambda x: x, "4 scores per sample, and the data has 3 labels"),
        (lambda x: shares(x).max(1), "one number per sample"),
        (
            lambda x: ["dog"] * 20 + [*names(x)[20:]],
            "answer .dog. is not one of the model's classes",
        ),
        (lambda x: [None] * 20 + [*names(x)[20:]], "answer None"),
        (lambda x: logits(x).argmax(1) + 1, "answer 3"),
        (lambda x: logits(x) * np.nan, "NaN"),
        (lambda x: x["key"], "The model failed .* IndexError"),
    ],
)
def test_a_bad_result_is_refused_before_anything_is_stored(animals, run, model, message):
    with pytest.raises(lk.Error, match=message):
        lk.Monitor.build(model, animals[0], run)
    assert not run.exists()


def test_a_guessed_order_of_classes_is_checked(animals, run):
    def model(inputs):
        return logits(inputs)[:, [2, 0, 1]]

    inputs, labels = (part[animals[0][1].argsort()] for part in animals[0])
    long = ((inputs[i : i + 1].repeat(50, 0), labels[i : i + 1].repeat(50)) for i in range(300))
    for data in (animals[0], long):
        with pytest.raises(lk.Error, match='in the order "cat", "ant", "bee"'):
            lk.Monitor.build(model, data, run / "a")
    monitor = lk.Monitor.build(model, animals[0], run / "b", class_names=["cat", "ant", "bee"])
    assert monitor.repository.labels[animals[0][1] == "cat"].max() == 0


@pytest.mark.parametrize("model", [logits, names])
@pytest.mark.parametrize("kept", [True, False])
def test_a_changed_function_is_noticed(animals, run, model, kept):
    shift = np.zeros(4)
    monitor = fitted(lambda x: model(x + shift), animals, run, previews=kept)
    lk.Monitor.open(run, model)
    shift[0] = 0.1 if model is logits else 4
    with pytest.raises(lk.Error, match="gives other results"):
        monitor.assess(animals[2][0])
    with pytest.raises(lk.Error, match="gives other results"):
        lk.Monitor.open(run, lambda x: model(x + shift))


def test_the_probe_holds_no_text_of_the_user(tickets, bag, run):
    def model(texts):
        return bag(texts) @ centres.T

    texts, labels = [f"{text} Zebulon" for text in tickets[0][0]], np.array(tickets[0][1])
    centres = np.array([bag(texts)[labels == x].mean(0) for x in sorted(set(labels))])
    lk.Monitor.build(model, (texts, labels), run, encoder=bag)
    manifest = (run / "manifest.json").read_text()
    assert "secret" not in manifest
    assert "Zebulon" not in manifest
    with pytest.raises(lk.Error, match="gives other results"):
        lk.Monitor.open(run, lambda texts: model(texts)[:, ::-1], encoder=bag)


def keywords(*words):
    def model(texts):
        return [[sum(map(text.split().count, x.split())) - 0.5 for x in words] for text in texts]

    return model


def tf_idf(texts, labels):
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, labels)
    return lambda texts: pipeline.predict_proba(texts)


@pytest.mark.parametrize("kind", ["a keyword", "retraining", "answers"])
def test_a_changed_model_of_words_is_noticed(tickets, bag, run, kind):
    def answers(model):
        return lambda texts: np.argmax(model(texts), 1)

    words = "invoice refund fee price", "password locked reset code", "parcel late track address"
    model, changed = {
        "a keyword": lambda: (keywords(*words), keywords(words[0] + " charge", *words[1:])),
        "retraining": lambda: (tf_idf(*tickets[0]), tf_idf(*tickets[1])),
        "answers": lambda: map(answers, (keywords(*words), keywords(*words[::-1]))),
    }[kind]()
    lk.Monitor.build(model, tickets[0], run, encoder=bag)
    lk.Monitor.open(run, model, encoder=bag)
    with pytest.raises(lk.Error, match="gives other results"):
        lk.Monitor.open(run, changed, encoder=bag)


def test_a_function_that_fails_on_made_up_samples_gets_no_real_ones(tickets, bag, run):
    known = dict(zip(*tickets[0], strict=True))

    def model(texts):
        return [known[text] for text in texts]

    with pytest.warns(UserWarning, match="cannot notice when it changes"):
        lk.Monitor.build(model, tickets[0], run, encoder=bag)
    assert len(lk.Monitor.open(run, model, encoder=bag).repository) == 300
    assert "secret" not in (run / "manifest.json").read_text()


def test_rare_values_of_a_table_stay_out_of_the_manifest(animals, run):
    def model(frame):
        return logits(frame[["x0", "x1", "x2"]]) + frame[["town"]].eq("Leeds").to_numpy()

    towns = ["Leeds"] * 150 + ["York"] * 130 + ["Zennor"] * 12 + ["Ugley"] * 8
    frame = table(animals[0]).drop(columns="said").assign(town=towns, debt=np.arange(300) % 290)
    frame.loc[0, "debt"] = -987_654
    repository = lk.Monitor.build(model, frame, run).repository
    manifest = (run / "manifest.json").read_text()
    for secret in ("Zennor", "Ugley", "987654"):
        assert secret not in manifest
        assert hashlib.sha256(secret.encode()).hexdigest()[:12] not in manifest
    flags = repository._vectors("inputs", np.arange(300))[:, 5:]
    assert len(np.unique(flags, axis=0)) == 4
    with pytest.raises(lk.Error, match="gives other results"):
        lk.Monitor.open(run, lambda x: model(x.replace("York", "Leeds")))


def test_an_older_probe_can_be_emptied(tickets, bag, run):
    model = tf_idf(*tickets[0])
    stored = lk.Monitor.build(model, tickets[0], run, encoder=bag).repository._metadata
    stored = stored["classifier"]["probe"]
    assert probe.without_samples(stored) == stored
    texts = {"kind": "list", "values": tickets[0][0][:16]}
    older = stored | {"description": {"kind": "tuple", "parts": [[0, texts]]}}
    emptied = probe.without_samples(older)
    assert "secret" not in str(emptied)
    assert probe.Probe(**emptied).covers("model")
    probe.Probe(**emptied).check([probe.Subject("model", pytest.fail)], run, None)


def test_a_build_calls_the_model_on_a_sample_only(run):
    labels = np.arange(5_000) // 2_500
    inputs, seen = np.random.default_rng(0).normal(size=(5_000, 2)) + 4 * labels[:, None], []

    def model(batch):
        seen.extend(batch[:, 0] > 2)
        return batch[:, 0] > 2

    stream = [(inputs[i : i + 100], labels[i : i + 100]) for i in range(0, 5_000, 100)]
    monitor = lk.Monitor.build(model, stream, run)
    assert len(seen) == 512 + 2 * 16
    assert 0.4 < np.mean(seen) < 0.6
    vectors = monitor.repository._vectors("inputs", np.arange(5_000))
    np.testing.assert_allclose([vectors.mean(), vectors.std()], [0, 1], atol=0.05)


def test_a_function_that_works_in_place_changes_no_data(animals, run):
    def model(inputs):
        inputs[:, :3] /= SCALE
        return inputs[:, :3]

    inputs = animals[0][0].copy()
    monitor = fitted(model, [(inputs, animals[0][1]), animals[1]], run)
    assert monitor.assess(inputs).table.distances[:, 0, 0].max() == 0
    np.testing.assert_array_equal(inputs, animals[0][0])


def test_a_generator_resumes(animals, run, monkeypatch):
    monkeypatch.setattr("layerknn.monitor.build.LONGEST_CHECKPOINT_SECONDS", 0)
    calls = []

    def encoder(batch, stop=False):
        calls.append(len(batch))
        if stop and calls.count(50) == 4:
            raise KeyboardInterrupt
        return batch[:, :2]

    def stream():
        inputs, labels = animals[0]
        return ((inputs[i : i + 50], labels[i : i + 50]) for i in range(0, 300, 50))

    with pytest.raises(KeyboardInterrupt):
        lk.Monitor.build(names, stream(), run, encoder=lambda x: encoder(x, stop=True))
    calls.clear()
    monitor = lk.Monitor.build(names, stream(), run, encoder=encoder)
    assert (calls.count(50), len(monitor.repository)) == (3, 300)


def table(pair, **more):
    inputs, labels = pair
    columns = {f"x{index}": column for index, column in enumerate(inputs.T)}
    scores = {f"p_{name}": column for name, column in zip(NAMES, shares(inputs).T, strict=True)}
    return pd.DataFrame({**columns, "said": names(inputs), "label": labels}).assign(
        **{name: ({"sure": shares(inputs).max(1)} | scores)[name] for name in more}
    )


@pytest.mark.parametrize("scores", [[], ["sure"], ["p_ant", "p_bee", "p_cat"]])
def test_answers_in_a_column(animals, run, scores):
    train, heldout, test = (table(pair, **dict.fromkeys(scores)) for pair in animals)
    model = Answers("said", scores) if scores else "column:said"
    lk.Monitor.build(model, train, run).fit(heldout, method="paper")
    monitor = lk.Monitor.open(run, "column:said")
    assert monitor.repository._widths == {"inputs": 4}
    for form in (test, test.to_dict("list"), test.to_dict("records")):
        result = monitor.assess(form)
        assert NAMES[result.prediction].tolist() == test["said"].tolist()
        confidence = shares(animals[2][0]).max(1) if scores else 0.9
        np.testing.assert_allclose(result.confidence, confidence, 2e-3)
    with pytest.raises(lk.Error, match='column "said", which this data lacks'):
        monitor.assess(test.drop(columns="said"))
    problems = monitor.assess(test.assign(said=[None, *test["said"][1:]])).problem
    assert problems[:2].tolist() == ["The model named no class.", ""]


def test_training_texts_need_no_answers(tickets, bag, run):
    train, (texts, labels), _ = tickets
    said = [*labels[30:60], *labels[30:]]
    monitor = lk.Monitor.build("column:said", train, run, encoder=bag)
    monitor.fit({"text": texts, "said": said, "label": labels})
    result = lk.Monitor.open(run, "column:gpt", encoder=bag).assess({"text": texts, "gpt": said})
    assert np.array(monitor.repository.class_names)[result.prediction].tolist() == said


def test_the_answer_counts_where_the_scores_differ(animals, run):
    columns = ["p_ant", "p_bee", "p_cat"]
    train, heldout, test = (table(pair, **dict.fromkeys(columns)) for pair in animals)
    unnamed = train.rename(columns=dict(zip(columns, "abc", strict=True)))
    with pytest.raises(lk.Error, match="columns of scores are in the order"):
        lk.Monitor.build(Answers("said", list("cba")), unnamed, run)
    monitor = fitted(Answers("said", columns), [train, heldout], run)
    with pytest.warns(UserWarning, match="not the class with the highest score"):
        assert set(monitor.assess(test.assign(said="bee")).prediction) == {1}
    with pytest.raises(lk.Error, match="columns of scores are in the order"):
        monitor.assess(test.assign(p_ant=test["p_bee"], p_bee=test["p_ant"]))


def brightness(samples):
    images = [x if isinstance(x, Image.Image | np.ndarray) else Image.open(x) for x in samples]
    return np.array([np.asarray(image).mean((0, 1)) / 50 for image in images])


@pytest.mark.parametrize("form", ["images", "paths", "strings", "arrays"])
def test_images_of_several_sizes(tmp_path, run, form):
    random, labels = np.random.default_rng(0), np.arange(160) % 3
    colours = 100 * np.eye(3)[labels] + random.uniform(0, 150, (160, 3))
    arrays = [np.full((9 + i % 4, 8, 3), x, np.uint8) for i, x in enumerate(colours)]
    given = arrays if form == "arrays" else list(map(Image.fromarray, arrays))
    if form in ("paths", "strings"):
        paths = [tmp_path / f"{index}.png" for index in range(160)]
        for image, path in zip(given, paths, strict=True):
            image.save(path)
        given = paths if form == "paths" else list(map(str, paths))
    data = (given[:60], labels[:60]), (given[60:], labels[60:])
    result = fitted(brightness, data, run, encoder=brightness).assess(given[:9])
    np.testing.assert_array_equal(result.prediction, brightness(given[:9]).argmax(1))
    np.testing.assert_allclose(first_preview(run).pixels.shape, (9, 8, 3))
    with pytest.raises(lk.Error, match="encoder gives other results"):
        lk.Monitor.open(run, brightness, encoder=lambda x: brightness(x)[:, ::-1])


def spectrum(samples):
    arrays = [x["array"] if isinstance(x, dict) else soundfile.read(x)[0] for x in samples]
    return np.array([abs(np.fft.rfft(x, 800))[1:].reshape(2, -1).max(1) / 50 for x in arrays])


@pytest.mark.parametrize("form", ["sounds", "paths"])
def test_sounds(tmp_path, run, form):
    labels = np.arange(30) % 2
    arrays = [0.5 * np.sin(np.arange(4_000 + i) * (0.5 + 2 * x)) for i, x in enumerate(labels)]
    given = [{"array": array, "sampling_rate": 16_000} for array in arrays]
    if form == "paths":
        given = [tmp_path / f"{index}.flac" for index in range(30)]
        for array, path in zip(arrays, given, strict=True):
            soundfile.write(path, array, 16_000)
    lk.Monitor.build(spectrum, (given, labels), run, encoder=spectrum)
    assert first_preview(run).seconds == 0.25
    lk.Monitor.open(run, spectrum, encoder=spectrum)
    with pytest.raises(lk.Error, match="model gives other results"):
        lk.Monitor.open(run, lambda x: 2 * spectrum(x), encoder=spectrum)


def test_pairs_of_texts(tickets, bag, run):
    (texts, labels), heldout = tickets[0], tickets[1]

    def encoder(pairs):
        return bag([second for _, second in pairs])

    def model(pairs):
        return encoder(pairs) @ centres.T

    centres = np.array([bag(texts)[np.array(labels) == x].mean(0) for x in sorted(set(labels))])
    pairs = [("same", text) for text in texts]
    columns = {"text": ["same"] * 300, "text_pair": heldout[0], "label": heldout[1]}
    monitor = fitted(model, [(pairs, labels), columns], run, encoder=encoder)
    for form in (pairs, (pairs, labels), pd.DataFrame(pairs, columns=["text", "text_pair"])):
        np.testing.assert_array_equal(monitor.assess(form).prediction, model(pairs).argmax(1))
    assert first_preview(run) == f"same\n\n{texts[0]}"
    with pytest.raises(lk.Error, match="built on pairs"):
        monitor.assess(texts)


def test_a_stream_that_refills_its_arrays_is_stored_rightly(blobs, run):
    def stream():
        inputs, labels = np.empty((50, 4)), np.empty(50, int)
        for start in range(0, 300, 50):
            inputs[:], labels[:] = (part[start : start + 50] for part in blobs[0])
            yield inputs, labels

    rows = lk.Monitor.build(logits, stream(), run, encoder=np.array).repository
    np.testing.assert_array_equal(rows.labels, blobs[0][1])
    np.testing.assert_allclose(rows._vectors("encoder", np.arange(300)), blobs[0][0], 1e-6)


def said_of(monitor, **columns):
    frame = pd.DataFrame(columns).assign(x=0.5)
    return monitor._classifier(as_batch(frame)).outputs


@pytest.mark.parametrize("given", [None, ["1", "2", "3", "other"]])
def test_a_number_is_the_class_of_that_name_and_no_index(run, given):
    labels = ["1", "2", "3", "other"] * 10
    table = pd.DataFrame({"x": range(40), "said": labels, "label": labels})
    lk.Monitor.build("column:said", table, run, class_names=given)
    monitor = lk.Monitor.open(run, "column:said")
    assert said_of(monitor, said=[1, 2, 3]).argmax(1).tolist() == [0, 1, 2]
    assert np.isnan(said_of(monitor, said=[0])).all()


def test_columns_of_scores_that_the_training_data_lacks(tmp_path):
    table, said = pd.DataFrame({"x": range(40), "label": ["ham", "spam"] * 20}), ["ham", "spam"]
    named = lk.Monitor.build(Answers("said", ["p_spam", "p_ham"]), table, tmp_path / "a")
    found = said_of(named, said=said, p_spam=[0.1, 0.8], p_ham=[0.9, 0.2])
    np.testing.assert_allclose(found, [[0.9, 0.1], [0.2, 0.8]])
    alone = lk.Monitor.build("column:p", table, tmp_path / "b")
    np.testing.assert_allclose(said_of(alone, p=[0.1, 0.8]), found)
    unnamed = lk.Monitor.build(Answers("said", ["p", "q"]), table, tmp_path / "c")
    with pytest.warns(UserWarning, match='"p", "q" are in the order of the classes'):
        said_of(unnamed, said=said, p=[0.1, 0.8], q=[0.9, 0.2])


def test_unnamed_classes_of_a_pipeline_go_by_their_numbers(run):
    def model(inputs):
        return [{"label": f"LABEL_{round(abs(x)) % 12}", "score": 0.9} for x in inputs[:, 0]]

    labels = np.arange(120) % 12
    monitor = lk.Monitor.build(model, (labels[:, None] * 1.0, labels), run)
    assert monitor.repository.class_names[10] == "LABEL_10"

"""An input that cannot be judged goes to a person, and the others keep their verdicts."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image
from sklearn.linear_model import LogisticRegression

import layerknn as lk
from layerknn.cli import main

NAMES = ["billing", "delivery", "repair"]


def table(count, seed):
    random = np.random.default_rng(seed)
    kinds = random.integers(3, size=count)
    values = (2.5 * np.eye(3, 4)[kinds] + random.normal(size=(count, 4))).round(3)
    said = np.where(random.random(count) < 0.1, random.integers(3, size=count), kinds)
    names = np.array(NAMES, object)
    return pd.DataFrame(values, columns=list("abcd")).assign(label=names[kinds], said=names[said])


class Model:
    """Raises on a row that starts with 77, and gives NaN for one that starts with 88."""

    def __init__(self):
        self.calls, self.error = 0, None

    def __call__(self, rows):
        self.calls += 1
        if self.error and (rows[:, 3] == 99).any():
            raise self.error
        if (rows[:, 0] == 77).any() or rows.shape[1] != 4:
            raise ValueError("a bad row")
        return np.where(rows[:, :1] == 88, np.nan, rows[:, :3])


def arrays(count, seed):
    data = table(count, seed)
    return data[list("abcd")].to_numpy(copy=True), data["label"].map(NAMES.index).to_numpy()


@pytest.fixture
def model():
    return Model()


@pytest.fixture
def called(model, tmp_path):
    monitor = lk.Monitor.build(model, arrays(200, 0), tmp_path / "run", class_names=NAMES)
    return monitor.fit(arrays(600, 1), max_risk=0.15, coverage=0.9)


@pytest.fixture
def hosted(tmp_path):
    table(200, 0).to_csv(tmp_path / "train.csv", index=False)
    monitor = lk.Monitor.build("column:said", lk.Files(tmp_path / "train.csv"), tmp_path / "run")
    return monitor.fit(table(600, 1), max_risk=0.15)


def check(result, clean, odd):
    """The inputs at `odd` go to a person, and the others are as in `clean`."""
    found = result.to_frame()
    assert np.flatnonzero(result.problem != "").tolist() == odd
    assert (result.answer[odd] == lk.UNKNOWN).all()
    assert (result.prediction[odd] == lk.UNKNOWN).all()
    assert (result.error_probability[odd] == 1).all()
    assert result.needs_review[odd].all()
    assert not result.accepted[odd].any()
    assert result.prediction_set is None or result.prediction_set[odd].all()
    expected = clean.to_frame().drop(index=odd)
    pd.testing.assert_frame_equal(found.drop(index=odd)[list(expected)], expected)


@pytest.mark.parametrize("answer", ["There is too little to go on.", "", None, "\ud800"])
def test_an_answer_that_names_no_class(hosted, answer):
    data = table(100, 2).drop(columns="label").astype({"said": object})
    clean = hosted.assess(data)
    data.loc[[0, 70, 99], "said"] = answer
    check(result := hosted.assess(data, record=True), clean, [0, 70, 99])
    assert result.problem[0].startswith("The model named no class")
    assert hosted.assess(data[:1], record=True).problem.tolist() == [result.problem[0]]


@pytest.mark.parametrize(("value", "reason"), [(77, "a bad row"), (88, "NaN")])
def test_a_model_that_fails_on_one_input(called, value, reason):
    rows, _ = arrays(100, 2)
    clean = called.assess(rows)
    rows[[5, 63, 99], 0] = value
    check(result := called.assess(rows), clean, [5, 63, 99])
    assert reason in result.problem[5]
    assert reason in called.assess(rows[5:6]).problem[0]
    assert reason in next(called.stream(rows)).problem[63]
    assert reason in result[5]._repr_html_()


def test_halving_takes_few_calls(called, model):
    rows, _ = arrays(64, 2)
    rows[20, 0], model.calls = 77, 0
    called.assess(rows)
    assert model.calls <= 15
    rows[:, 0], model.calls = 77, 0
    with pytest.raises(lk.Error, match="a bad row"):
        called.assess(rows)
    assert model.calls <= 25


@pytest.mark.parametrize("error", [MemoryError(), KeyboardInterrupt(), OSError("out of memory")])
def test_a_fault_of_the_whole_call_stays_an_error(called, model, error):
    rows, _ = arrays(20, 2)
    rows[3, 3], model.error = 99, error
    with pytest.raises((type(error), lk.Error)):
        called.assess(rows)


@pytest.mark.parametrize("count", [1, 3, 30])
def test_a_wrong_shape_or_a_missing_column_stays_an_error(called, count):
    with pytest.raises(lk.Error):
        called.assess(np.ones((count, 5)))


def test_a_missing_column_of_answers_stays_an_error(hosted):
    for count in (1, 30):
        with pytest.raises(lk.Error, match="said"):
            hosted.assess(table(count, 2).drop(columns="said"))
    with pytest.raises(lk.Error, match="None of these 30"):
        hosted.assess(table(30, 2).assign(said="no idea"))


def test_it_is_queued_answered_and_erased(called, tmp_path):
    rows, labels = arrays(300, 2)
    rows[:60, 0] = 88
    result = called.assess(rows, record=True, spot_check=0.5)
    queue = called.queue()
    assert queue.loc[result.records[:60], "problem"].tolist() == result.problem[:60].tolist()
    for status in (called.status(), called.status(rows), called.status((rows, labels))):
        assert (status.inputs, status.drift) == (300, False)
        assert status.review_share == pytest.approx(result.needs_review.mean())
        assert status.error_rate.value < 0.2
        assert "60 inputs could not be judged" in status.advice[-1]
        assert status.to_frame("class")["inputs"].sum() == 300
        assert status.to_frame("day")["inputs"].sum() == 300
    called.sheet(tmp_path / "sheet.csv")
    assert pd.read_csv(tmp_path / "sheet.csv")["problem"].notna().sum() == 60
    called.review(queue.index, labels[queue["id"]])
    called.write_reviews(tmp_path / "reviews.csv")
    called.learn()
    assert len(called.repository) == 200 + 600 + len(queue) - 60
    called.erase(records=result.records[:60])
    assert "problem" not in called.reviews()


def test_a_report_lists_it_with_its_reason(called, tmp_path):
    rows, labels = arrays(50, 2)
    rows[7, 0] = 77
    for data in ((rows, labels), rows[7:8]):
        page = called.report(data, tmp_path / "report.html").read_text()
        assert "1 input could not be judged" in page
        assert "a bad row" in page
    assert called.status(rows[7:8]).review_share == 1


def test_without_previews_the_journal_keeps_no_details(model, tmp_path):
    monitor = lk.Monitor.build(model, arrays(200, 0), tmp_path / "run", previews=False)
    monitor.fit(arrays(200, 1)).assess(np.full((1, 4), 77.0), record=True)
    assert monitor.queue()["problem"].tolist() == ["The model failed"]


def test_odd_and_missing_texts(tmp_path):
    def texts(count, seed):
        rows, labels = arrays(count, seed)
        return [" ".join(map(str, row)) for row in rows], labels

    def encoder(given):
        return np.array([text.split() for text in given], float)

    def read(given):
        return np.array([[text.count(x) for x in "123"] for text in given], float)

    monitor = lk.Monitor.build(read, texts(100, 0), tmp_path / "run", encoder=encoder)
    given, _ = texts(20, 2)
    clean = monitor.fit(texts(100, 1)).assess(given)
    given[:5] = odd = [None, "a\ud800", "a\0", b"\xff", float("nan")]
    check(monitor.assess(given, record=True), clean, [0, 1, 2, 3, 4])
    for text in odd:
        assert monitor.assess([text], record=True).problem[0].startswith("The input ")
    pd.DataFrame({"id": [1, 2], "text": [given[9], ""]}).to_csv(tmp_path / "a.csv", index=False)
    first, second = monitor.assess(lk.Files(tmp_path / "a.csv")).problem
    assert not first
    assert second.endswith("row 3: its text is empty.")


def test_images_that_are_missing_or_broken(tmp_path):
    random, paths = np.random.default_rng(0), [str(tmp_path / f"{x}.png") for x in range(90)]
    for path in paths:
        Image.fromarray(random.integers(256, size=(2, 2, 3), dtype=np.uint8)).save(path)
    frame = pd.DataFrame({"image": paths, "label": random.integers(3, size=90)})
    for name, part in {"train": frame[:40], "held": frame[40:80], "new": frame[80:]}.items():
        part.to_csv(tmp_path / f"{name}.csv", index=False)

    def colour(images):
        return np.array([np.asarray(x, float).mean(axis=(0, 1)) / 50 for x in images])

    train, held, new = (lk.Files(tmp_path / f"{x}.csv") for x in ("train", "held", "new"))
    monitor = lk.Monitor.build(colour, train, tmp_path / "run", encoder=colour).fit(held)
    clean = monitor.assess(new)
    (tmp_path / "80.png").unlink()
    (tmp_path / "85.png").write_text("no image")
    check(monitor.assess(new, record=True), clean, [0, 5])
    assert {paths[80], paths[85]} <= set(monitor.queue()["path"])
    assert "there is no file" in monitor.assess(paths[80:81]).problem[0]
    with pytest.raises(lk.Error, match="row 2"):
        monitor.fit(new)


def test_the_command_sets_aside_a_cell_that_does_not_fit(hosted, tmp_path):
    data, new, out = table(30, 2).astype(object), tmp_path / "new.csv", tmp_path / "out.csv"
    clean = hosted.assess(table(30, 2))
    data.loc[4, "b"], data.loc[9, "said"] = "12 kg", ""
    data.to_csv(new, index=False)
    words = ["assess", str(tmp_path / "run"), str(new), "--record", "--out", str(out)]
    assert "2 inputs could not be judged" in CliRunner().invoke(main, words).output
    found = pd.read_csv(out)
    assert 'row 6: "12 kg" in column "b"' in found["problem"][4]
    assert found["answer_name"].isna().tolist() == [x in (4, 9) for x in range(30)]
    check(hosted.assess(lk.Files(new)), clean, [4, 9])
    assert "12 kg" in hosted.queue()["b"].tolist()


def test_held_out_data_may_have_a_few_answers_that_name_no_class(hosted):
    data = table(600, 3)
    data.loc[:9, "said"] = "no idea"
    with pytest.warns(UserWarning, match="For 10 of these 600"):
        summary = hosted.fit(data, max_risk=0.15).detector.summary()
    assert summary == hosted.fit(data[10:], max_risk=0.15).detector.summary()
    data.loc[:99, "said"] = "no idea"
    with pytest.raises(lk.Error, match="too many"):
        hosted.fit(data, max_risk=0.15)


@pytest.mark.parametrize("kind", ["column", "estimator"])
def test_a_word_among_the_numbers_of_a_data_frame(hosted, tmp_path, kind):
    monitor, columns = hosted, list("abcd")
    if kind == "estimator":
        train, heldout = (table(200, seed).drop(columns="said") for seed in (0, 1))
        model = LogisticRegression().fit(train[columns], train["label"])
        monitor = lk.Monitor.build(model, train, tmp_path / "other").fit(heldout)
    data = table(20, 2)
    clean = monitor.assess(data)
    data = data.astype({"b": object})
    data.loc[4, "b"] = "12 kg"
    check(monitor.assess(data, record=True), clean, [4])
    assert monitor.assess(data[4:5]).problem[0]


@pytest.mark.parametrize("form", [str, lambda x: {"label": x, "score": 0.8}])
def test_a_function_that_names_no_class_is_not_asked_again(tmp_path, form):
    calls = []

    def model(rows):
        calls.append(len(rows))
        odd = {77: form("no idea"), 88: None}
        return [odd.get(row[0], form(NAMES[row[:3].argmax()])) for row in rows]

    monitor = lk.Monitor.build(model, arrays(200, 0), tmp_path / "run", class_names=NAMES)
    rows, _ = arrays(20, 2)
    clean = monitor.fit(arrays(200, 1)).assess(rows)
    rows[[2, 3], 0], calls[:] = (77, 88), []
    check(monitor.assess(rows), clean, [2, 3])
    assert calls[-1] == 20
    assert monitor.assess(rows[3:4]).problem[0] == "The model named no class."


def test_from_labelled_leaves_out_a_few_answers_that_name_no_class(tmp_path):
    data = table(600, 3)
    data.loc[[0, 300, 599], "said"] = "no idea", "", "no idea"
    data.to_csv(path := tmp_path / "a.csv", index=False)
    with pytest.warns(UserWarning, match="For 3 of these 600"):
        monitor = lk.Monitor.from_labelled("column:said", lk.Files(path), tmp_path / "run")
    assert len(monitor.repository) == 597

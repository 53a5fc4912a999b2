"""Nothing recorded is lost, doubled or put on another input, and nothing erased remains."""

import base64
import io
import shutil
import sqlite3
import subprocess
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import layerknn as lk
from layerknn.data import previews
from layerknn.data.batches import as_batch
from layerknn.journal import database, erasure
from layerknn.web import app_content

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*no spot checks", "ignore:No threshold", "ignore:The model predicts"
)
NAMES = ["billing", "delivery", "repair"]


def points(random, count):
    labels = random.integers(3, size=count)
    return (2.5 * np.eye(3, 6)[labels] + random.normal(size=(count, 6))).astype("f4"), labels


def texts(random, count, tag):
    """Six numbers, and a word that no other text has."""
    values, labels = points(random, count)
    rows = (" ".join(f"{x:.3f}" for x in row) for row in values)
    return [f"{row} secret{tag}{place}z" for place, row in enumerate(rows)], labels


def encoder(batch):
    def vector(text):
        try:
            return [float(text.split()[place]) for place in range(6)]
        except (ValueError, IndexError):
            return np.random.default_rng(sum(text.encode())).normal(size=6)

    return np.array([vector(text) for text in batch], "f4")


def reader(batch):
    return 2.5 * encoder(batch)[:, :3]


def retrained(batch):
    return 2.0 * encoder(batch)[:, :3]


def classes_only(values):
    return np.asarray(values)[:, :3].argmax(axis=1)


def built(path, model=reader, data=None, names=NAMES, **more):
    data = data or texts(np.random.default_rng(0), 300, "train")
    return lk.Monitor.build(model, data, path, encoder=encoder, class_names=names, **more)


def opened(path, model=reader, **more):
    return lk.Monitor.open(path, model, encoder=encoder, **more)


def fitted(monitor):
    return monitor.fit(texts(np.random.default_rng(5), 600, "held"), k=10, max_risk=0.1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return fitted(built(tmp_path_factory.mktemp("records") / "run")).repository.path


@pytest.fixture
def monitor(folder, tmp_path):
    return opened(shutil.copytree(folder, tmp_path / "run"))


def named(batch, tag="ticket"):
    return {"text": list(batch), "id": [f"{tag}-{x}." for x in range(len(batch))]}


def reviewed(monitor, random, count=200, spot_check=0.0, tag="new"):
    """Records inputs with ids, answers the queue, and returns the reviews."""
    batch, labels = texts(random, count, tag)
    records = monitor.assess(named(batch, tag), record=True, spot_check=spot_check).records
    queued = np.isin(records, monitor.queue().index)
    return monitor.review(records[queued], labels[queued]).reviews()


def readable(traces, *folders):
    """Another process reads the files, since closing one here would release SQLite's locks."""
    files = [x for folder in folders for x in folder.rglob("*") if x.is_file()]
    content = subprocess.run(["cat", *files], capture_output=True, check=True).stdout
    return [trace for trace in traces if trace in content]


def traces_of(table):
    vectors = [x.tobytes() for x in encoder(table["text"])]
    words = [*table["id"], *(text.split()[-1] for text in table["text"])]
    return [*vectors, *map(str.encode, words)]


def test_the_same_id_and_content_is_one_record_with_one_draw(monitor, random):
    data = named(texts(random, 100, "a")[0])
    first = monitor.assess(data, record=True, spot_check=0.2)
    queue = monitor.queue()
    backwards = {key: values[::-1] for key, values in data.items()}
    again = monitor.assess(backwards, record=True, spot_check=1)
    assert again.records.tolist() == first.records.tolist()[::-1]
    pd.testing.assert_frame_equal(monitor.queue(), queue)
    # Another text under that id, that text under another id, and texts without ids are new.
    text, name = data["text"][0], data["id"][0]
    frame = pd.DataFrame({"text": [f"{text}!", text, text], "id": [name, "other", "other"]})
    assert monitor.assess(frame, record=True).records.tolist() == [101, 102, 102]
    assert monitor.assess([text, text], record=True).records.tolist() == [103, 104]
    assert monitor.status().inputs == 104


@pytest.mark.filterwarnings("ignore:.*void")
@pytest.mark.both_databases
def test_a_repeat_that_now_needs_review_is_queued_under_its_first_record(monitor, random):
    data = named(texts(random, 30, "a")[0])
    first = monitor.assess(data, record=True, spot_check=0)
    assert first.accepted.any()
    monitor.repository.remove([0])
    assert monitor.assess(data, record=True).needs_review.all()
    assert sorted(monitor.queue().index) == first.records.tolist()


def test_a_file_that_has_changed_is_other_content(tmp_path):
    digests = []
    for colour in ("red", "red", "blue"):
        Image.new("RGB", (4, 4), colour).save(path := tmp_path / "latest.png")
        digests += previews.content_digests(as_batch([str(path)]))
    assert digests[0] == digests[1] != digests[2]


def decisions(path, monitor, result, labels, check=True):
    """The file that a report exports."""
    columns = {"id": result.ids, "prediction": result.prediction, "label": labels}
    columns["confidence"] = result.confidence.round(6)
    if check:
        columns["check"] = [f"{monitor.detector._digest[:8]}/{x:.6g}" for x in result.ood_score]
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


@pytest.mark.both_databases
def test_a_reports_answers_go_to_their_own_inputs_or_nowhere(tmp_path, random):
    monitor = lk.Monitor.build(classes_only, points(random, 300), tmp_path / "run")
    monitor.fit(points(random, 400), k=10)
    (monday, labels), tuesday, path = points(random, 40), points(random, 40)[0], tmp_path / "d.csv"
    monitor.assess(tuesday, record=True)
    with pytest.raises(lk.Error, match="nothing shows that this row is about"):
        monitor.review_file(decisions(path, monitor, monitor.assess(monday), labels, check=False))
    result = monitor.assess(monday, record=True)
    monitor.assess(points(random, 40)[0], record=True)
    assert monitor.review_file(decisions(path, monitor, result, labels)).new == 40
    assert monitor.reviews()["label"].to_dict() == dict(zip(result.records, labels, strict=True))


def test_an_id_never_erases_the_input_at_that_position(monitor, random):
    monitor.assess({"text": texts(random, 2, "a")[0], "id": [7, 0]}, record=True)
    monitor.assess(texts(random, 9, "b")[0], record=True)
    assert monitor.erase([7]).last_removal.records == 1
    with pytest.raises(lk.Error, match=r"id 7 is a position.*records 10 "):
        monitor.erase([7])
    assert (monitor.status().inputs, len(monitor.repository)) == (10, 300)


def test_a_class_that_is_spelt_otherwise_keeps_its_answers(monitor, random, tmp_path):
    reviews, journal = reviewed(monitor, random), monitor.repository.path
    inputs = list(reviews["text"])
    built(tmp_path / "case", retrained, names=["Billing", *NAMES[1:]])
    # The order of fit and learn does not matter.
    same = fitted(opened(tmp_path / "case", retrained, journal=journal)).learn(inputs)
    assert same.repository.labels[300 + 600 :].tolist() == reviews["label"].tolist()

    built(tmp_path / "renamed", retrained, names=["payments", *NAMES[1:]])
    renamed = opened(tmp_path / "renamed", retrained, journal=journal)
    for step in (renamed.reviews, renamed.learn):
        with pytest.raises(lk.Error, match='no class "billing"'):
            step()
    monitor.write_reviews(file := tmp_path / "answers.csv")
    pd.read_csv(file).replace({"label": {"billing": "payments"}}).to_csv(file, index=False)
    renamed.review_file(file)
    assert renamed.learn(inputs).repository.labels[300:].tolist() == reviews["label"].tolist()


def test_a_sorted_sheet_that_is_half_filled_raises_no_alarm(monitor, random, tmp_path):
    batch, labels = texts(random, 1_200, "a")
    monitor.assess(batch, record=True, spot_check=0.5)
    sheet = monitor.sheet().sort_values("prediction")
    sheet.assign(label=labels[sheet["id"]]).head(len(sheet) // 2).to_csv(file := tmp_path / "q.csv")
    monitor.review_file(file)
    assert not monitor.status().alert
    assert monitor.learn().assess(batch).accepted.mean() > 0.5


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv"])
def test_the_export_has_whole_texts_and_who_answered_when(monitor, random, tmp_path, suffix):
    batch, labels = texts(random, 3, "a")
    batch[0] += " and so on" * 5_000
    records = monitor.assess(batch, record=True, spot_check=1).records
    assert monitor.sheet()["text"].str.len().max() == 30_001
    monitor.review(records, (labels + 1) % 3, reviewer="Ada")
    between = pd.Timestamp.now("UTC")
    reviews = monitor.review(records[1:], labels[1:], reviewer="Bo").reviews()
    assert (reviews["text"].tolist(), reviews["reviewer"].tolist()) == (batch, ["Ada", "Bo", "Bo"])
    assert (reviews["answered"] > between).tolist() == [False, True, True]
    monitor.write_reviews(file := tmp_path / f"reviewed{suffix}")
    repository = built(tmp_path / "second", data=lk.Files(file)).repository
    assert repository.labels.tolist() == reviews["label"].tolist()
    assert repository.ids.tolist() == [0, 1, 2]


@pytest.mark.both_databases
def test_a_tables_rows_are_shown_and_exported_under_any_column_names(tmp_path, random):
    def table(count):
        values, labels = points(random, count)
        frame = pd.DataFrame(values[:, :3].astype(float), columns=["a", "time", "check"])
        frame["shop"] = random.choice(["north", "south"], count)
        return frame, np.array(NAMES)[labels]

    columns = make_column_transformer((OneHotEncoder(), ["shop"]), remainder="passthrough")
    model = make_pipeline(columns, LogisticRegression()).fit(*(train := table(200)))
    monitor = lk.Monitor.build(model, train, tmp_path / "run").fit(table(200), k=5)
    frame, labels = table(12)
    for part in (frame[:6], frame[6:]):
        monitor.assess(part, record=True, spot_check=1)
    sheet = monitor.sheet().sort_values("record")
    shown = sheet[["a", "input_time", "input_check", "shop"]]
    assert shown.to_numpy().tolist() == frame.to_numpy().tolist()
    sheet.assign(label=labels).to_csv(file := tmp_path / "queue.csv", index=False)
    monitor.review_file(file)
    monitor.write_reviews(file)
    exported = pd.read_csv(file)
    pd.testing.assert_frame_equal(exported[list(frame)], frame)
    assert "id" not in exported and "review_time" in exported
    second = lk.Monitor.build(model, lk.Files(file), tmp_path / "second")
    assert np.array(NAMES)[second.repository.labels].tolist() == labels.tolist()


@pytest.mark.parametrize("form", ["image", "palette", "array", "file"])
def test_a_drawing_on_a_transparent_background_is_shown_on_white(tmp_path, form):
    image = Image.new("RGBA", (16, 16))
    image.paste("black", (4, 4, 8, 8))
    image.save(file := tmp_path / "drawing.png")
    forms = {"image": [image], "palette": [image.quantize()], "file": [str(file)]}
    batch = as_batch({"image": forms.get(form, np.asarray(image)[None])})
    pixels = previews.read(previews.Previewer(None)(batch)[0]).pixels
    assert (pixels[0, 0].min(), pixels[5, 5].max()) == (255, 0)


def test_the_app_shows_a_transparent_file_on_white(tmp_path):
    Image.new("RGBA", (200, 200)).save(file := tmp_path / "drawing.png")
    item = SimpleNamespace(source=str(file), time=file.stat().st_mtime)
    address = app_content.with_file({"image": "preview"}, item)["image"]
    shown = Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2])))
    assert shown.getpixel((0, 0)) == (255, 255, 255)


def test_after_thousands_of_changes_no_byte_of_an_erased_input_remains(monitor, random):
    reviews = reviewed(monitor, random, 3_000, spot_check=0.7)
    monitor.learn()
    for part in np.array_split(random.permutation(reviews.index), 30):
        monitor.review(part, [lk.UNKNOWN] * len(part)).review(part, reviews["label"][part])
    parts = np.array_split(random.permutation(len(reviews)), 4)
    gone, kept = reviews.iloc[np.concatenate(parts[1:])], reviews.iloc[parts[0][:20]]
    rows = sum(monitor.erase(list(reviews["id"].iloc[x])).last_removal.rows for x in parts[1:])
    assert rows > 0
    assert readable(traces_of(gone), monitor.repository.path) == []
    assert readable(traces_of(kept), monitor.repository.path) == traces_of(kept)
    assert not list(monitor.repository.path.glob("undo*"))


@pytest.mark.parametrize(("ids", "keeps_previews"), [(True, True), (False, True), (False, False)])
def test_erasing_reaches_the_next_models_data_and_the_earlier_run(
    monitor, random, tmp_path, ids, keeps_previews
):
    reviews, first = reviewed(monitor, random, 300), monitor.repository.path
    monitor.learn()
    train, held = reviews[:-2], texts(random, 600, "held")
    batch, labels = texts(random, 300, "train")
    data = {"text": [*batch, *train["text"]], "label": np.r_[labels, train["label"]]}
    data |= {"id": [*named(batch)["id"], *train["id"]]} if ids else {}
    built(tmp_path / "second", retrained, data, previews=keeps_previews)
    second = opened(tmp_path / "second", retrained, journal=first)
    second.learn(list(reviews["text"]))
    gone = reviews.iloc[[0, 1, -1]]
    second.fit(([*held[0], gone["text"].iloc[-1]], [*held[1], 0]), k=10, max_risk=0.1)
    before = len(second.repository), len(monitor.repository)
    assert second.erase(list(gone["id"])).last_removal.rows == 6
    assert (len(second.repository) + 3, len(monitor.repository) + 3) == before
    assert readable(traces_of(gone), first, tmp_path / "second") == []
    assert not second.void and not monitor.void


def test_a_training_row_that_only_shares_the_id_is_never_taken(monitor, random, tmp_path):
    name = reviewed(monitor, random)["id"].iloc[0]
    batch, labels = texts(random, 300, "train")
    built(tmp_path / "second", retrained, named(batch, "new") | {"label": labels})
    second = opened(tmp_path / "second", retrained, journal=monitor.repository.path)
    with pytest.raises(lk.Error, match="also has a row with the id"):
        second.erase([name])
    assert second.erase(records=second.reviews().index[0]).last_removal.records == 1
    with pytest.raises(lk.Error, match=f'training data has "{name}".*repository.remove'):
        second.erase([name])
    assert len(second.repository) == 300


def test_erasing_reaches_what_the_run_has_learnt_from_its_earlier_journal(
    monitor, random, tmp_path
):
    gone = reviewed(monitor, random)[:1]
    monitor.learn()
    later = opened(monitor.repository.path, journal=tmp_path / "later.sqlite")
    assert later.erase(list(gone["id"])).last_removal.rows == 1
    assert readable(traces_of(gone), tmp_path) == []


def test_a_run_that_shares_the_journal_forgets_erased_inputs_when_it_learns(
    monitor, random, tmp_path
):
    gone = reviewed(monitor, random)[:1]
    built(tmp_path / "other", retrained)
    other = opened(tmp_path / "other", retrained, journal=monitor.repository.path)
    other.learn(list(monitor.reviews()["text"]))
    monitor.erase(list(gone["id"]))
    assert other.learn().last_learn.removed == 1
    assert readable(traces_of(gone), tmp_path) == []


@pytest.mark.parametrize("step", ["delete", "finish"])
def test_an_erasure_that_was_cut_short_finishes(monitor, random, monkeypatch, step):
    def interrupted(*_):
        raise KeyboardInterrupt

    gone = reviewed(monitor, random)[:1]
    monitor.learn()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(erasure, step, interrupted)
        monitor.erase(list(gone["id"]))
    assert readable(traces_of(gone), monitor.repository.path)
    monitor.erase(list(gone["id"]))
    assert readable(traces_of(gone), monitor.repository.path) == []


def test_an_erasure_fails_while_a_reader_holds_the_log(monitor, random, monkeypatch):
    monkeypatch.setattr(database, "PATIENCE_SECONDS", 0.05)
    gone, path = reviewed(monitor, random)[:1], monitor.repository.path
    with closing(sqlite3.connect(path / "journal.sqlite", isolation_level=None)) as other:
        other.execute("BEGIN")
        other.execute("SELECT count(*) FROM items").fetchall()
        with pytest.raises(lk.Error, match="not finished"):
            monitor.erase(list(gone["id"]))
    monitor.erase(list(gone["id"]))
    assert readable(traces_of(gone), path) == []
    with pytest.raises(lk.Error, match="no input with the id"):
        monitor.erase(list(gone["id"]))

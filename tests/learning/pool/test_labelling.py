import shutil

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import LogisticRegression

import layerknn as lk
from layerknn.cli import main
from layerknn.journal import pool
from layerknn.journal.queue import Queue
from layerknn.learning.pool import rounds

NAMES = ["ant", "bee", "cat", "dog"]
SIZE = 600


def blobs(count, seed=0, noise=0.7, classes=4):
    random = np.random.default_rng(seed)
    y = random.integers(classes, size=count)
    return (3 * np.eye(classes, 8)[y] + random.normal(0, noise, (count, 8))).astype("f4"), y


def begin(path, x, model=None, **more):
    return lk.Monitor.from_unlabelled(model, x, path, **{"class_names": NAMES} | more)


def answer(run, truth, rounds=99):
    """`truth` gives the labels of some ids."""
    for _ in range(rounds):
        if len(queue := run.queue()):
            run.review(queue.index, truth(queue["id"].to_numpy())).learn()
    return run


def wrong(run, y):
    labels = run.labels()
    assert labels.attrs["proven"]
    assert run.queue().empty
    return (labels["label"].to_numpy() != y).mean()


def encode(texts):
    return HashingVectorizer(n_features=64).transform(list(texts)).toarray()


def tickets(count):
    random = np.random.default_rng(0)
    y = random.integers(4, size=count)
    return [f"the {NAMES[x]} {NAMES[x]}s no{at}x" for at, x in enumerate(y)], y


def cli(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


X, Y = blobs(SIZE)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    path = tmp_path_factory.mktemp("pool") / "run"
    begin(path, X)
    answer(lk.Run.open(path), Y.__getitem__)
    return path


@pytest.fixture
def done(finished, tmp_path):
    return lk.Monitor.open(shutil.copytree(finished, tmp_path / "copy"))


def draws(run):
    asked = pool.questions(run._state.journal)
    return asked[(asked["stake"] > 0) & asked["queued"]]


def test_people_label_a_part_and_the_budget_holds(done):
    labels = done.labels()
    assert wrong(done, Y) <= 0.05
    assert list(labels) == ["label", "label_name", "by", "error_probability"]
    assert labels.index.tolist() == list(range(SIZE))
    people = labels[labels["by"] == "person"]
    assert len(people) < 0.4 * SIZE
    assert sorted(done.reviews()["id"]) == people.index.tolist()
    assert (people["label"] == Y[people.index]).all()
    assert (labels["error_probability"] > 0).equals(labels["by"] == "layerknn")
    assert not done.learn().last_learn.changed


def test_afterwards_it_is_an_ordinary_run_whose_account_is_empty(done):
    status = done.status()
    assert (status.inputs, status.spot_checks, status.budget) == (0, 0, "unknown")
    assert done._state.steering.course.checks is None
    x, y = blobs(600, seed=1)
    result = done.assess(x, record=True, spot_check=0.2)
    assert result.accepted.mean() > 0.8
    assert (result.answer != y)[result.accepted].mean() <= 0.05
    queued = len(done.queue())
    answer(done, y.__getitem__)
    assert done.last_learn.stored == queued
    assert (done.status().inputs, done.status().drift) == (600, False)
    assert wrong(done, Y) <= 0.05


def test_labels_do_not_look_proven_before_they_are(tmp_path):
    run = answer(begin(tmp_path / "run", X), Y.__getitem__, rounds=1)
    labels = run.labels()
    assert not labels.attrs["proven"]
    assert labels["by"].value_counts().to_dict() == {"person": 60}
    assert labels[labels["by"] != "person"].isna().all(axis=None)
    assert "It will probably take about" in str(run.last_learn)
    file = pd.read_csv(run.write_labels(tmp_path / "labels.csv") and tmp_path / "labels.csv")
    assert (len(file), file["label"].count(), file["by"].count()) == (SIZE, 60, 60)
    assert not run.assess(X[:5]).accepted.any()


def test_learn_adds_nothing_to_a_round_that_has_hardly_begun(tmp_path):
    run = begin(tmp_path / "run", X)
    queue = run.queue()
    run.learn().review(queue.index[:25], Y[queue["id"][:25]]).learn()
    assert run.queue().index.tolist() == queue.index[25:].tolist()


def test_a_round_that_began_before_the_last_answers_does_not_take_the_proof_back(tmp_path, done):
    """The app makes the next round while a steady reviewer still answers the last few."""
    run, needed = begin(tmp_path / "run", X), done.reviews()["id"]
    while len(left := (queue := run.queue())[queue["id"].isin(needed)]):
        last = len(run.reviews()) + len(left) == len(needed)
        for part in [left[:-5], left[-5:]] if last else [left]:
            waiting = len(run.review(part.index, Y[part["id"]]).learn().queue())
            assert waiting > 5 or run.labels().attrs["proven"]
    assert wrong(run, Y) <= 0.05


def test_changed_answers_take_the_proof_back_and_the_work_goes_on(done):
    changed, y = draws(done)[:25], Y.copy()
    y[changed["position"]] = (y[changed["position"]] + 1) % 4
    assert not done.review(changed["number"], y[changed["position"]]).labels().attrs["proven"]
    assert len(done.learn().queue())
    assert wrong(answer(done, y.__getitem__), y) <= 0.05


def test_errors_that_the_detector_is_sure_about_are_found(tmp_path):
    """A quarter of the pool has its label by chance, and only the draws can show how many."""
    y, random = Y.copy(), np.random.default_rng(0)
    run = answer(begin(tmp_path / "run", X), Y.__getitem__, rounds=1)
    later = np.setdiff1d(np.arange(SIZE), run.reviews()["id"])
    y[later[::4]] = random.integers(4, size=len(later[::4]))
    assert wrong(answer(run, y.__getitem__), y) <= 0.05


def test_skipped_items_count_as_wrong_and_leave_the_queue_at_the_end(tmp_path):
    def truth(ids):
        return [None if x % 60 == 0 else Y[x] for x in ids]

    run = answer(begin(tmp_path / "run", X), truth)
    assert wrong(run, Y) <= 0.05
    assert run.last_learn.pool.waiting > 0
    assert (run.labels()["by"][::60] == "layerknn").all()


def test_too_many_skips_stop_the_work_until_they_are_answered(tmp_path):
    run = begin(tmp_path / "run", X)
    for _ in range(4):
        queue = run.queue()
        for record in queue.index[queue["id"] % 3 == 0]:
            Queue(run._state.journal).skip(record, "Ada", f"skip {record}")
        run.review(queue.index, [None if x % 3 == 0 else Y[x] for x in queue["id"]]).learn()
    assert not run.labels().attrs["proven"]
    assert (run.queue()["id"] % 3 == 0).all()
    assert "in the queue or in dispute" in str(run.last_learn)
    assert wrong(answer(run, Y.__getitem__), Y) <= 0.05


def test_a_class_that_is_added_on_the_way_starts_the_proof_again(tmp_path):
    run = begin(tmp_path / "run", X, class_names=NAMES[:3])
    while not len(draws(run)):
        answer(run, lambda ids: np.where(Y[ids] == 3, lk.UNKNOWN, Y[ids]), rounds=1)
    answer(run.add_classes(["dog"]), Y.__getitem__)
    assert pool.stage(run._state.journal).attempt >= 2
    assert wrong(run, Y) <= 0.05
    assert (run.reviews()["label"] == Y[run.reviews()["id"]]).all()


def test_classes_that_change_afterwards_change_the_labels(done):
    before = done.labels()["label_name"]
    done.add_classes(["elk"]).rename_classes({"ant": "dog", "bee": "wasp"}).learn()
    assert done.labels()["label_name"].equals(before.replace({"ant": "dog", "bee": "wasp"}))
    assert done.queue().empty


def test_copies_are_asked_about_once_and_counted_each(tmp_path):
    rows = np.append(np.zeros(400, int), np.arange(400))
    run = begin(tmp_path / "run", X[rows])
    assert run.queue()["id"].map(lambda x: rows[x]).is_unique
    assert wrong(answer(run, Y[rows].__getitem__), Y[rows]) <= 0.05


@pytest.mark.parametrize("size", [1, 30, 90])
def test_small_pools(tmp_path, size):
    run = answer(begin(tmp_path / "run", X[:size]), Y.__getitem__)
    assert wrong(run, Y[:size]) <= 0.05


@pytest.mark.parametrize("label", [0, lk.UNKNOWN])
def test_a_pool_of_one_class_or_none(tmp_path, label):
    run = answer(begin(tmp_path / "run", X[:200]), lambda ids: [label] * len(ids))
    assert wrong(run, label) == 0


def test_a_large_pool_is_rated_in_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "_RANDOM", 150)
    monkeypatch.setattr(rounds, "_DOUBTFUL", 50)
    run = answer(begin(tmp_path / "run", X), Y.__getitem__)
    assert wrong(run, Y) <= 0.05
    assert (run.labels()["by"] == "person").mean() < 0.5


def test_a_model_and_examples_give_the_first_suggestions(tmp_path):
    model = LogisticRegression().fit(*blobs(40, seed=2))
    for name, more in {"model": {"model": model}, "examples": {"examples": blobs(12, 3)}}.items():
        run = begin(tmp_path / name, X, **more)
        queue = run.queue()
        assert (queue["prediction"] == Y[queue["id"]]).mean() > 0.7
        assert wrong(answer(run, Y.__getitem__), Y) <= 0.05


def test_a_second_model_is_asked_once_for_each_input_and_saves_work(tmp_path):
    random, shares = np.random.default_rng(0), {}
    x, y = blobs(SIZE, noise=1.3)
    table = pd.DataFrame(x.astype(float).round(4), columns=list("abcdefgh"))
    truth = dict(zip(map(tuple, table.to_numpy().tolist()), y.tolist(), strict=True))
    for name, right in {"good": 0.97, "useless": 0}.items():
        asked = []

        def ask(batch, asked=asked, right=right):
            asked += (rows := list(map(tuple, np.asarray(batch).tolist())))
            return [
                NAMES[truth[x] if random.random() < right else random.integers(4)] for x in rows
            ]

        run = answer(begin(tmp_path / name, table, ask=ask), y.__getitem__)
        assert wrong(run, y) <= 0.05
        assert len(set(asked)) == len(asked) <= (SIZE if right else 200)
        shares[name] = (run.labels()["by"] == "person").mean()
    assert shares["good"] < 0.75 * shares["useless"]
    with run.erase(range(SIZE))._state.journal.database.reading() as connection:
        assert not connection.execute("SELECT count(*) FROM replies").fetchone()[0]


def test_a_learn_that_is_killed_between_its_commits_loses_nothing(tmp_path, monkeypatch, done):
    run = begin(tmp_path / "run", X)
    while len(queue := run.queue()):
        run.review(queue.index, Y[queue["id"]])
        with monkeypatch.context() as patch:
            patch.setattr(pool.Writing, "keep", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                run.learn()
        run = lk.Run.open(tmp_path / "run").learn()
    assert run.labels().equals(done.labels())


def test_an_interrupted_encoding_is_resumed(tmp_path, monkeypatch):
    texts, seen, stop = tickets(300)[0], [], ["the"]
    monkeypatch.setattr("layerknn.monitor.pool.LONGEST_CHECKPOINT_SECONDS", 0)

    def encoder(batch):
        seen.extend(batch)
        if stop and list(batch) == texts[192:256]:
            raise KeyboardInterrupt
        return encode(batch)

    with pytest.raises(KeyboardInterrupt):
        begin(tmp_path / "run", texts, encoder=encoder)
    with pytest.raises(lk.Error, match="has not finished"):
        lk.Run.open(tmp_path / "run")
    other = shutil.copytree(tmp_path / "run", tmp_path / "other")
    stop.clear()
    seen.clear()
    run = begin(tmp_path / "run", texts, encoder=encoder)
    assert len(set(seen) & set(texts[:192])) < 10
    assert run.queue()["text"].tolist() == [texts[x] for x in run.queue()["id"]]
    with pytest.warns(UserWarning, match="starts over"):
        assert len(begin(other, texts[::-1], encoder=encoder).labels()) == 300


@pytest.mark.both_databases
def test_erase_covers_inputs_whether_or_not_they_were_asked_about(tmp_path):
    texts, y = tickets(400)
    ids = [f"ticket-{x}-" for x in range(400)]
    run = begin(tmp_path / "run", texts, encoder=encode, ids=ids)
    answer(run, lambda names: y[[ids.index(x) for x in names]])
    by, reviews = run.labels()["by"], run.reviews()
    gone = [by.index[by == "layerknn"][0], *reviews["id"].iloc[:2]]
    run.erase(gone[:2]).erase(records=[reviews.index[1]])
    assert run.labels().index.tolist() == [x for x in ids if x not in gone]
    files = b"".join(x.read_bytes() for x in (tmp_path / "run").rglob("*") if x.is_file())
    for name in gone:
        traces = name.encode(), name.encode("utf-32-le"), texts[ids.index(name)].encode()
        assert not any(x in files for x in traces)
    assert texts[ids.index(run.labels().index[0])].encode() in files


def test_an_erased_draw_counts_as_wrong(done):
    assert not done.erase(records=draws(done)["number"][:25]).labels().attrs["proven"]
    answer(done.learn(), Y.__getitem__)
    assert wrong(done, Y[done.labels().index]) <= 0.05


def test_a_stream_a_table_and_missing_texts(tmp_path):
    stream = begin(tmp_path / "stream", (X[x : x + 50] for x in range(0, 200, 50)))
    assert len(stream.labels()) == 200
    table = pd.DataFrame(X[:80, :2], columns=["by", "b"]).assign(kind=["p", "q"] * 40)
    run = begin(tmp_path / "table", table.assign(id=range(100, 180), label="ignored"))
    assert {"by", "b", "kind"} < set(run.queue())
    run.write_labels(tmp_path / "table.csv")
    columns = ["id", "input_by", "b", "kind", "label", "by", "error_probability"]
    assert list(pd.read_csv(tmp_path / "table.csv")) == columns
    run = begin(tmp_path / "texts", [None, *tickets(200)[0]], encoder=encode)
    assert run.queue().set_index("id")["problem"][0]


def test_images_and_sounds(tmp_path):
    import soundfile

    def pixels(images):
        return np.array([np.asarray(x.convert("RGB")).mean(axis=(0, 1)) for x in images])

    def loudness(sounds):
        return np.array([[np.std(x["array"] if isinstance(x, dict) else x[0]), 1] for x in sounds])

    for kind in ("images", "sounds"):
        (tmp_path / kind).mkdir()
    for at in range(8):
        Image.new("RGB", (8, 8), (30 * at, 0, 9)).save(tmp_path / "images" / f"{at}.png")
        soundfile.write(tmp_path / "sounds" / f"{at}.wav", np.sin(np.arange(800)) / (at + 2), 8000)
    (tmp_path / "images" / "broken.png").write_bytes(b"no image")
    for kind, encoder, count in [("images", pixels, 9), ("sounds", loudness, 8)]:
        run = begin(tmp_path / f"run-{kind}", lk.Files(tmp_path / kind), encoder=encoder)
        assert run.queue()["path"].str.contains(kind).sum() == count
        assert wrong(answer(run, lambda ids: ["cat"] * len(ids)), 2) == 0


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"class_names": ["ant"]}, "two classes"),
        ({"ask": "column:llm"}, "as the model"),
        ({"ask": encode, "previews": False}, "previews"),
        ({"max_risk": 5}, "max_risk"),
        ({"ids": [0] * 50}, "unique"),
        ({"examples": (X[:2], ["ant", "elk"])}, "elk"),
    ],
)
def test_bad_arguments_leave_no_folder(tmp_path, more, message):
    with pytest.raises(lk.Error, match=message):
        begin(tmp_path / "run", X[:50], **more)
    assert not (tmp_path / "run").exists()


def test_an_ordinary_run_has_no_labels(tmp_path):
    run = lk.Monitor.from_labelled(None, (X[:50], Y[:50]), tmp_path / "run", max_risk=None)
    with pytest.raises(lk.Error, match="has no pool"):
        run.labels()


def test_the_commands_begin_resume_and_write_a_file(tmp_path):
    texts, y = tickets(300)
    texts[0], texts[1], run, data = "=1+1 ant", "", tmp_path / "run", tmp_path / "pool.csv"
    pd.DataFrame({"id": [f"{x:03}" for x in range(300)], "text": texts}).to_csv(data, index=False)
    pd.DataFrame({"text": NAMES, "kind": NAMES}).to_csv(tmp_path / "few.csv", index=False)
    command = ["label", data, "--out", run, "--no-app", "--encoder", f"{__name__}:made_encoder"]
    command += ["--examples", tmp_path / "few.csv", "--label-column", "kind"]
    command += ["--class-names", ",".join(NAMES)]
    assert "labelled 0 of the 300" in cli(*command)
    assert "not proved yet" in cli("labels", run, "--out", tmp_path / "labels.csv")
    while "The work is done" not in cli(*command):
        cli("queue", run, "--out", sheet := tmp_path / "sheet.csv")
        table = pd.read_csv(sheet, dtype=str)
        table.assign(label=np.array(NAMES)[y[table["id"].astype(int)]]).to_csv(sheet, index=False)
        cli("review", run, sheet)
    assert "the budget 0.05" in cli(*command, "--max-risk", 0.1, status=1)
    assert "other classes" in cli(*command[:-1], "ant,elk", status=1)
    data.write_text("text\nanother\n")
    assert "other data" in cli(*command, status=1)
    cli("labels", run, "--out", tmp_path / "labels.csv")
    table = pd.read_csv(tmp_path / "labels.csv", dtype=str)
    assert list(table) == ["id", "text", "label", "by", "error_probability"]
    assert table.loc[0, ["id", "text"]].tolist() == ["000", "'=1+1 ant"]
    assert (table["label"] != np.array(NAMES)[y]).mean() <= 0.05


def made_encoder():
    return encode


@pytest.mark.both_databases
def test_asking_again_after_a_class_is_added_deletes_no_answer(tmp_path):
    run = begin(tmp_path / "run", X[:60], class_names=NAMES[:3])
    queue = run.queue()
    unknown = queue.index[Y[queue["id"]] == 3]
    run.review(queue.index, np.where(Y[queue["id"]] == 3, lk.UNKNOWN, Y[queue["id"]]), reviewer="A")
    assert set(run.add_classes(["dog"]).learn().queue().index) == set(unknown) != set()
    journal = run._state.journal
    with journal.database.reading() as connection:
        logged = connection.execute("SELECT number FROM decisions WHERE label = ?", [lk.UNKNOWN])
        assert {number for (number,) in logged} == set(unknown)
    assert not Queue(journal).decide(unknown[:1], 3, "B", "again").late
    # The work may be done before anybody gets to the others.
    with pool.writing(journal) as writing:
        writing.withdraw(unknown.tolist())
    assert run.reviews()["label"][unknown].tolist() == [3] + [lk.UNKNOWN] * (len(unknown) - 1)

"""What the tests of data/release-2 share: its inputs, the two ways into a run, and the checks.

They use only the public API, the command line and the documented formats of the files.
"""

import copy
import csv
import hashlib
import json
import runpy
import sqlite3
import wave
import zipfile
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image

import layerknn as lk
from layerknn.cli import main
from layerknn.detector.surplus import SurplusWindow

DATA = Path(__file__).parent / "data" / "release-2"
MADE_IN = "/srv/example"
CLASSES = ["ash", "birch", "cedar"]
NUMBERS = ["height", "girth", "age", "lean"]
RATE = 8_000
# Each journal has "first" and then "later". No run has seen "test".
PARTS = {
    "train": range(60),
    "heldout": range(60, 210),
    "first": range(210, 240),
    "later": range(240, 256),
    "test": range(256, 272),
}
ANSWERS = (
    *("prediction", "confidence", "error_probability", "second_opinion", "answer"),
    *("accepted", "prediction_set", "ood_score", "ood_p_value"),
)
STATUS = (
    *("alert", "inputs", "drift", "drift_layers", "budget", "error_rate", "accepted_error_rate"),
    *("review_share", "spot_checks", "unanswered"),
)
BUDGET = ("kind", "classes", "limit", "verdict", "errors", "labels", "unanswered")
ITEM = ("record", "id", "text", "path", "prediction", "second_opinion", "alternative", "label")
# Relative and absolute tolerances. The score has the logarithm of a float32 residual, which is near
# 0 in narrow layers, so another BLAS moves it by 0.5%. That may move its p-value by a rank.
LOOSER = {"ood_score": (2e-2, 1e-3), "ood_p_value": (0, 0.03)}


@cache
def models(file):
    return runpy.run_path(str(DATA / file))


@cache
def samples():
    """A table of every sample's label, text, features and answer, and their pixels and waves."""
    stored = dict(np.load(DATA / "inputs.npz"))
    frame = pd.DataFrame(stored["numbers"] / 1024, columns=NUMBERS)
    frame = frame.assign(
        id=[f"s{row:03}" for row in frame.index],
        label=np.array(CLASSES)[stored["labels"]],
        text=stored["texts"],
        soil=stored["soils"],
        said=np.array(CLASSES)[stored["said"]],
        sure=stored["sure"] / 1024,
    )
    return frame, stored["pixels"], stored["waves"]


class Inputs:
    """Each part of the samples in many forms. Files go to `root` when they are first asked for."""

    def __init__(self, root):
        self.root = root

    def frame(self, part, *columns):
        return samples()[0].loc[PARTS[part], ["id", *columns, "label"]]

    def labels(self, part):
        return self.frame(part)["label"].tolist()

    def numbers(self, part):
        return self.frame(part, *NUMBERS)

    def shuffled(self, part):
        return self.frame(part, "soil", *NUMBERS[::-1])

    def soils(self, part):
        frame = self.frame(part, "soil", *NUMBERS)
        return frame.assign(age=frame["age"].mask(frame.index % 11 == 0))

    def texts(self, part):
        return self.frame(part, "text")

    def text_lists(self, part):
        return self.texts(part)["text"].tolist(), self.labels(part)

    def sentences(self, part):
        return self.texts(part).rename(columns={"text": "sentence", "label": "tree", "id": "key"})

    def answers(self, part):
        return self.frame(part, "text", "said", "sure")

    def arrays(self, part):
        return self.numbers(part)[NUMBERS].to_numpy(np.float32), self.labels(part)

    def images(self, part):
        return [Image.fromarray(samples()[1][row]) for row in PARTS[part]], self.labels(part)

    def sounds(self, part):
        waves = samples()[2][PARTS[part]].astype(np.float32) / 2**15
        return [{"array": x, "sampling_rate": RATE} for x in waves], self.labels(part)

    def image_folders(self, part):
        folder = self.root / "images" / part
        if not folder.exists():
            for name, image, label in zip(self.frame(part)["id"], *self.images(part), strict=True):
                (folder / label).mkdir(parents=True, exist_ok=True)
                image.save(folder / label / f"{name}.png")
        return folder

    def image_paths(self, part):
        self.image_folders(part)
        frame = self.frame(part)
        return frame.assign(image=f"images/{part}/" + frame["label"] + "/" + frame["id"] + ".png")

    def sound_paths(self, part):
        frame = self.frame(part)
        frame = frame.assign(audio="sounds/" + frame["id"] + ".wav")
        (self.root / "sounds").mkdir(exist_ok=True)
        for row, name in frame["audio"].items():
            with wave.open(str(self.root / name), "wb") as file:
                file.setparams((1, 2, RATE, 0, "NONE", ""))
                file.writeframes(samples()[2][row].astype("<i2").tobytes())
        return frame

    def file(self, form, part):
        path = self.root / f"{form}-{part}.csv"
        if not path.exists():
            if isinstance(data := getattr(self, form)(part), Path):
                return data
            data.to_csv(path, index=False)
        return path

    def model_folder(self, pair, name):
        """Where a Hugging Face model and its tokenizer are saved."""
        folder = self.root / name
        if not folder.exists():
            for part in pair():
                part.save_pretrained(folder)
        return folder


def cli(*arguments):
    """The JSON that a command prints. A refusal becomes the error that Python would raise."""
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
    if result.exit_code == 1:
        raise lk.Error(result.stderr)
    assert result.exit_code in (0, 3), result.output
    return json.loads(result.stdout)


@dataclass(frozen=True)
class Python:
    """A way into a run through `Monitor`.

    Attributes:
        file: The module with the models.
        model, encoder, view: Names in that module. With `()`, the name's result is meant.
        form: The method of `Inputs` that gives the data.
        options: Further arguments of `build`.
        train: The part that is stored.
    """

    file: str
    model: str
    form: str
    encoder: str | None = None
    view: str | None = None
    options: dict = field(default_factory=dict)
    train: str = "train"

    def parts(self, variant="same"):
        def find(name):
            found = getattr(models(self.file)[variant], name.removesuffix("()"))
            return found() if name.endswith("()") else found

        model = self.model if self.model.startswith("column:") else find(self.model)
        views = self.view and [find(self.view)]
        return model, {"encoder": self.encoder and find(self.encoder), "views": views}

    def open(self, run, variant="same"):
        model, more = self.parts(variant)
        return lk.Monitor.open(run, model, **more)

    def build(self, run, inputs):
        model, more = self.parts()
        lk.Monitor.build(model, getattr(inputs, self.form)(self.train), run, **more, **self.options)

    def assess(self, run, inputs, part, variant="same", spot_check=None):
        recording = {} if spot_check is None else {"record": True, "spot_check": spot_check}
        result = self.open(run, variant).assess(getattr(inputs, self.form)(part), **recording)
        columns = {x: getattr(result, x) for x in ANSWERS if getattr(result, x) is not None}
        found = {name: column.tolist() for name, column in columns.items()}
        if sets := found.get("prediction_set"):
            found["prediction_set"] = [np.flatnonzero(row).tolist() for row in sets]
        return found

    def journal(self, run):
        monitor = self.open(run)
        lists = (x.reset_index().to_dict("records") for x in (monitor.queue(), monitor.reviews()))
        return _journal(*lists, monitor.status().to_dict())

    def answer_all(self, run):
        monitor = self.open(run)
        queue = monitor.queue()
        monitor.review(queue.index, queue["prediction"])

    def learn(self, run):
        self.open(run).learn()

    def undo(self, run):
        self.open(run).undo_learn()


@dataclass(frozen=True)
class Command:
    """A way into a run through the command line. The attributes are as for `Python`.

    Attributes:
        saved: Whether the model is given as a Hugging Face folder.
    """

    file: str
    model: str
    form: str
    encoder: str | None = None
    options: str = ""
    saved: bool = False
    train: str = "train"

    def spec(self, inputs, variant):
        if self.saved:
            pair = getattr(models(self.file)[variant], self.model)
            return inputs.model_folder(pair, f"{self.model}-{variant}")
        return self.model if ":" in self.model else f"{DATA / self.file}:{variant}.{self.model}"

    def encoding(self, variant):
        return ["--encoder", f"{DATA / self.file}:{variant}.{self.encoder}"] * bool(self.encoder)

    def again(self, inputs, variant="same"):
        """The options that name what the run cannot load by itself."""
        model = [] if ":" in self.model else ["--model", self.spec(inputs, variant)]
        return [*model, *self.encoding(variant)]

    def build(self, run, inputs):
        model, data = self.spec(inputs, "same"), inputs.file(self.form, self.train)
        cli("build", model, data, "--out", run, *self.encoding("same"), *self.options.split())

    def assess(self, run, inputs, part, variant="same", spot_check=None):
        recording = [] if spot_check is None else ["--record", "--spot-check", spot_check]
        data = inputs.file(self.form, part)
        rows = cli("assess", run, data, *self.again(inputs, variant), *recording)
        return {name: [row[name] for row in rows] for name in ANSWERS if name in rows[0]}

    def journal(self, run):
        file = run.with_name("reviews.jsonl")
        cli("journal", run, "--out", file)
        reviews = map(json.loads, file.read_text("utf-8").splitlines())
        return _journal(cli("queue", run), reviews, cli("status", run))

    def answer_all(self, run):
        rows, sheet = cli("queue", run), run.with_name("sheet.csv")
        with sheet.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(row | {"label": row["prediction"]} for row in rows)
        cli("review", run, sheet)

    def learn(self, run):
        cli("learn", run)

    def undo(self, run):
        cli("learn", run, "--undo")


def _journal(queue, reviews, status):
    def columns(rows):
        return {name: [row[name] for row in rows] for name in ITEM if name in rows[0]}

    budgets = [{name: budget[name] for name in BUDGET} for budget in status["budgets"]]
    return {
        "queue": columns(queue),
        "reviews": columns(list(reviews)),
        "status": {name: status[name] for name in STATUS} | {"budgets": budgets},
    }


@dataclass(frozen=True)
class Case:
    """A stored run.

    Attributes:
        way: How it was made.
        other_way: Python for a run from the command line, or the reverse, where that works.
        refuses: The variants of its models that it notices.
        learnt: Whether it has learnt once, between "first" and "later".
    """

    name: str
    way: Python | Command
    other_way: Python | Command | None = None
    refuses: tuple[str, ...] = ("retrained",)
    learnt: bool = False

    def unpacked(self, folder):
        with zipfile.ZipFile(DATA / f"{self.name}.zip") as archive:
            archive.extractall(folder / "run")
        return folder / "run"

    @property
    def expected(self):
        return _expected()[self.name]


@cache
def _expected():
    return json.loads((DATA / "expected.json").read_text("utf-8"))


def query(run, statement):
    with closing(sqlite3.connect(run / "journal.sqlite")) as connection:
        return connection.execute(statement).fetchall()


def unpack(blob):
    header, _, rest = blob.partition(b"\n")
    arrays, start = {}, 0
    for name, kind, shape in json.loads(header):
        if isinstance(kind, str):
            arrays[name] = np.frombuffer(rest, kind, int(np.prod(shape)), start).reshape(shape)
            start += arrays[name].nbytes
        else:
            arrays[name] = np.reshape(kind, shape)
    return arrays


def items(run):
    """What the journal keeps of each queued input, by record number."""
    rows = query(
        run,
        "SELECT number, model, digest, CASE WHEN is_file THEN source END, "
        "vectors, outputs, evidence "
        "FROM observations JOIN samples USING (number)",
    )
    names = "model", "digest", "path", "vectors", "outputs", "evidence"
    return {x[0]: dict(zip(names, [*x[1:4], *map(unpack, x[4:])], strict=True)) for x in rows}


def stored_vectors(run):
    manifest = json.loads((run / "manifest.json").read_text("utf-8"))
    files = [shard["files"] for shard in manifest["shards"]]
    return {
        layer["name"]: np.vstack([np.load(run / "shards" / x[f"layer{i}"]["name"]) for x in files])
        for i, layer in enumerate(manifest["layers"])
    }


def rows(run):
    repository = lk.Repository.open(run)
    return {"ids": repository.ids.tolist(), "labels": repository.labels.tolist()}


def assert_same(found, expected, where="result"):
    """Fractions may differ by another CPU's rounding, and dictionaries may have gained keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{where} lacks {key}"
            assert_same(found[key], value, f"{where}.{key}")
    elif isinstance(expected, list) and expected and isinstance(expected[0], dict):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif _has_fractions(expected):
        tolerance = LOOSER.get(where.rpartition(".")[2], (1e-3, 2e-5))
        np.testing.assert_allclose(found, expected, *tolerance, err_msg=where)
    else:
        np.testing.assert_equal(found, expected, err_msg=where)


def _has_fractions(value):
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "f"
    return any(isinstance(x, float) for x in (value if isinstance(value, list) else [value]))


def assert_same_neighbours(found, expected):
    """Two rows at nearly the same distance may change places."""
    assert_same(found["distances"], expected["distances"], "distances")
    gaps = np.diff(expected["distances"], prepend=-1, append=0) > 1e-4
    clear = gaps[..., :-1] & gaps[..., 1:]
    assert_same(found["ids"][clear], expected["ids"][clear], "neighbours")


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def checks(cases):
    """The class of tests for these runs."""
    ways = pytest.mark.parametrize(
        ("case", "way"),
        [
            pytest.param(case, way, id=f"{case.name}-through-{type(way).__name__.lower()}")
            for case in cases
            for way in (case.way, case.other_way)
            if way
        ],
    )

    @pytest.mark.filterwarnings("ignore::UserWarning")
    class Checks:
        @pytest.fixture(scope="class")
        @classmethod
        def inputs(cls, tmp_path_factory):
            return Inputs(tmp_path_factory.mktemp("inputs"))

        @pytest.fixture
        def run(self, case, tmp_path):
            return case.unpacked(tmp_path)

        @pytest.fixture(autouse=True)
        def without_surplus(self, monkeypatch):
            """The stored verdicts are the detector's own, and some of the inputs are strangers."""
            monkeypatch.setattr(SurplusWindow, "add", lambda _, inputs: np.zeros(len(inputs)))

        @each(cases)
        def test_it_is_intact_with_the_same_rows_queue_reviews_and_status(self, case, run):
            assert_same(cli("verify", run), {"intact": True})
            assert_same(rows(run), case.expected["rows"])
            expected = copy.deepcopy(case.expected["journal"])
            # Only the account proves a budget kept, and it begins with the next record.
            for budget in expected["status"]["budgets"]:
                budget["verdict"] = budget["verdict"].replace("kept", "unknown")
            assert_same(case.way.journal(run), expected)

        @ways
        def test_it_gives_the_same_answers(self, case, way, run, inputs):
            assert_same(way.assess(run, inputs, "test"), case.expected["answers"])

        @ways
        def test_recording_gives_the_same_vectors_and_digests(self, case, way, run, inputs):
            detectors, before = query(run, "SELECT * FROM detectors"), items(run)
            way.assess(run, inputs, "later", spot_check=1)
            assert_same(query(run, "SELECT * FROM detectors"), detectors, "detectors")
            after, count = items(run), len(PARTS["later"])
            assert len(after) == len(before) + count
            later = [number for number in before if number > len(PARTS["first"])]
            assert later
            for number in later:
                old, new = dict(before[number]), after[number + count]
                assert_same_neighbours(new["evidence"], old.pop("evidence"))
                if way is not case.way:  # The sample may come in another form.
                    del old["digest"], old["path"]
                elif old["path"]:  # A file is recognised by its absolute path.
                    path = str(inputs.root / old["path"].removeprefix(f"{MADE_IN}/"))
                    old |= {"path": path, "digest": hashlib.sha256(path.encode()).digest()[:16]}
                assert_same(new, old, f"record {number}")

        @each(cases)
        def test_its_training_inputs_give_the_stored_vectors(self, case, run, inputs):
            before = items(run)
            case.way.assess(run, inputs, case.way.train, spot_check=1)
            new = [item for number, item in sorted(items(run).items()) if number not in before]
            assert len(new) == len(PARTS[case.way.train])
            for name, vectors in stored_vectors(run).items():
                found = np.array([item["vectors"][name] for item in new])
                assert_same(found, vectors[: len(new)], name)

        @each(cases)
        def test_it_refuses_a_changed_model(self, case, run, inputs):
            for variant in case.refuses:
                with pytest.raises(lk.Error, match="built with"):
                    case.way.assess(run, inputs, "test", variant)

        @each(cases)
        def test_a_new_build_has_the_same_vectors(self, case, run, inputs, tmp_path):
            case.way.build(tmp_path / "new", inputs)
            old, new = lk.Repository.open(run), lk.Repository.open(tmp_path / "new")
            count = len(PARTS[case.way.train])
            for name in ("layers", "metric", "class_names"):
                assert_same(getattr(new, name), getattr(old, name), name)
            assert_same(rows(new.path), {x: y[:count] for x, y in rows(run).items()})
            vectors = {name: x[:count] for name, x in stored_vectors(run).items()}
            nearest = new.search(vectors, k=1)
            np.testing.assert_allclose(nearest.distances, 0, atol=1e-4)
            assert (nearest.ids == new.ids[:, None, None]).all()

        @each(cases)
        def test_it_goes_on_learning_and_undoes_that(self, case, run, inputs):
            case.way.answer_all(run)
            case.way.learn(run)
            # That release kept its spot checks and its held-out data from becoming rows.
            learnt, expected = _by_id(rows(run)), _by_id(case.expected["rows_after_learning"])
            assert set(expected) <= set(learnt)
            answered = lk.Run.open(run).reviews().index
            names = {f"review-{x}" for x in answered} | {-x for x in answered}
            assert sum(name in names for name, _ in learnt) == len(answered)
            case.way.undo(run)
            assert_same(_by_id(rows(run)), _by_id(case.expected["rows"]))
            assert_same(case.way.assess(run, inputs, "test"), case.expected["answers"])

        @each(cases[:1])
        def test_it_comes_under_the_account_from_its_next_record(self, case, run, inputs):
            case.way.answer_all(run)
            opened = lk.Run.open(run)
            assert not opened._state.steering.course.rules()
            case.way.assess(run, inputs, "test", spot_check=1)
            opened.review(waiting := opened.queue().index, [lk.UNKNOWN] * len(waiting))
            assert len(opened._state.steering.course.checks) == len(waiting)
            assert sum(case.way.assess(run, inputs, "test")["accepted"]) == 0
            assert any(case.expected["answers"]["accepted"])

        @each([case for case in cases if case.learnt])
        def test_its_stored_learn_can_be_undone(self, case, run, inputs):
            detectors = query(run, "SELECT * FROM detectors")
            case.way.undo(run)
            assert_same(rows(run), case.expected["rows_after_undoing"])
            found = case.way.assess(run, inputs, "test", spot_check=1)
            assert_same(found, case.expected["answers_after_undoing"])
            assert_same(query(run, "SELECT * FROM detectors"), detectors, "detectors")

    return Checks


def _by_id(stored):
    return sorted(zip(stored["ids"], stored["labels"], strict=True))

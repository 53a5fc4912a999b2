"""The same data, labels, model and preprocessor give the same results, whichever way they come."""

import csv
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pytest

import layerknn as lk
from tests import stored_release_2 as stored
from tests.stored_release_2 import CLASSES, DATA, NUMBERS, cli

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FUNCTIONS, NETWORKS = "release_2_models.py", "release_2_networks.py"
SPELLINGS = (str.upper, " {} ".format, str.title, str)
COMPARED = ["prediction", "confidence", "error_probability", "second_opinion", "answer", "accepted"]


def misspelt(labels):
    return [SPELLINGS[row % len(SPELLINGS)](label) for row, label in enumerate(labels)]


@dataclass(frozen=True)
class Case:
    """A model in `file`, and the methods of `Inputs` that give its table and its data in memory."""

    file: str
    model: str
    table: str
    memory: str
    encoder: str | None = None
    views: str | None = None
    options: dict = field(default_factory=dict)
    max_risk: float = 0.1

    def spec(self, name):
        return name and f"{DATA / self.file}:same.{name}"

    def made(self, name):
        found = name and getattr(stored.models(self.file)["same"], name)
        return found() if name and found.__code__.co_argcount == 1 else found

    def path(self, inputs, part):
        frame, path = getattr(inputs, self.table)(part), inputs.root / f"{part}.csv"
        frame.assign(label=misspelt(frame["label"])).to_csv(path, index=False)
        return path

    def samples(self, inputs, part):
        data = getattr(inputs, self.memory)(part)
        if isinstance(data, tuple):
            return data[0], misspelt(data[1])
        return data.assign(label=misspelt(data["label"]))


IMAGE_OPTIONS = {"image_size": (6, 8), "pixel_max": 255, "mean": (120, 128, 136), "std": 64}
CASES = {
    "text function": Case(FUNCTIONS, "text_scores", "texts", "text_lists", "text_encoder"),
    "image function": Case(
        FUNCTIONS, "image_scores", "image_paths", "images", "image_encoder", "mirror"
    ),
    "sound function": Case(FUNCTIONS, "sound_scores", "sound_paths", "sounds", "sound_encoder"),
    "table estimator": Case(FUNCTIONS, "soil_classifier", "soils", "soils"),
    "tokenizer": Case(NETWORKS, "bert_with_tokenizer", "texts", "texts", options={"max_length": 6}),
    "image options": Case(NETWORKS, "cnn", "image_paths", "images", None, "mirror", IMAGE_OPTIONS),
    "one image": Case(NETWORKS, "cnn_of_one_image", "image_paths", "images", views="mirror"),
    "batch of images": Case(NETWORKS, "cnn_of_a_batch", "image_paths", "images"),
    "one sound": Case(NETWORKS, "listener_of_one_sound", "sound_paths", "sounds"),
    "batch of sounds": Case(NETWORKS, "listener_of_a_batch", "sound_paths", "sounds"),
    "scaler": Case(NETWORKS, "mlp_with_scaler", "numbers", "numbers", max_risk=0.03),
}


def answers(inputs):
    """The true label for each record number."""
    return dict(enumerate(misspelt(inputs.labels("first") + inputs.labels("later")), start=1))


def in_python(case, inputs, run, model, encoder, data):
    more = {"views": case.views, "model_options": lk.ModelOptions(**case.options)}
    lk.Monitor.build(model, data("train"), run, class_names=CLASSES, encoder=encoder, **more)
    monitor = lk.Monitor.open(run, model, encoder=encoder)
    monitor.fit(data("heldout"), max_risk=case.max_risk, class_risk={"BIRCH": 0.4})
    before = monitor.assess(data("first"), record=True, spot_check=0).to_frame()
    monitor.assess(data("later"), record=True, spot_check=1)
    records = monitor.queue().index
    monitor.review(records, [answers(inputs)[record] for record in records]).learn()
    return before, monitor.assess(data("test")).to_frame()


def on_the_command_line(case, inputs, run):
    model = case.spec(case.model)
    encoder = ["--encoder", case.spec(case.encoder)] * bool(case.encoder)
    options = ["--class-names", ",".join(CLASSES), *["--views", case.views] * bool(case.views)]
    for name, value in case.options.items():
        joined = ("x" if name == "image_size" else ",").join(map(str, np.atleast_1d(value)))
        options += [f"--{name.replace('_', '-')}", joined]
    cli("build", model, case.path(inputs, "train"), "--out", run, *encoder, *options)

    def command(name, part, *more):
        return cli(name, run, case.path(inputs, part), "--model", model, *encoder, *more)

    command("fit", "heldout", "--max-risk", case.max_risk, "--class-risk", "BIRCH=0.4")
    before = command("assess", "first", "--record", "--spot-check", 0)
    command("assess", "later", "--record", "--spot-check", 1)
    rows = cli("queue", run)
    with (sheet := inputs.root / "sheet.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {"label": answers(inputs)[row["record"]]} for row in rows)
    cli("review", run, sheet)
    unlearnt = cli("info", run)
    cli("learn", run)
    assert cli("info", run) != unlearnt
    return pd.DataFrame(before), pd.DataFrame(command("assess", "test"))


def assert_same(found, expected):
    found, expected = (x[COMPARED].reset_index(drop=True) for x in (found, expected))
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_way_gives_the_same_results_from_build_to_learn(name, tmp_path):
    case, inputs = CASES[name], stored.Inputs(tmp_path)
    objects = case.made(case.model), case.made(case.encoder)
    specs = case.spec(case.model), case.spec(case.encoder)
    expected = on_the_command_line(case, inputs, command_run := tmp_path / "command")
    ways = {
        "memory": (*objects, lambda part: case.samples(inputs, part)),
        "files": (*specs, lambda part: lk.Files(case.path(inputs, part))),
    }
    for way, arguments in ways.items():
        for pair in zip(in_python(case, inputs, tmp_path / way, *arguments), expected, strict=True):
            assert_same(*pair)
        assert stored.rows(tmp_path / way)["labels"] == stored.rows(command_run)["labels"]
    # Python also takes up the settings of the command line's run.
    monitor = lk.Monitor.open(command_run, objects[0], encoder=objects[1])
    assert_same(monitor.assess(case.samples(inputs, "test")).to_frame(), expected[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "spelling", ["Credit Card", "credit-card", " CREDIT_CARD ", "ｃredit card"]
)
def test_a_label_is_read_alike_wherever_it_is_given(spelling, tmp_path):
    inputs, run = stored.Inputs(tmp_path), tmp_path / "run"
    names, model = ["cash", "credit card", "loan"], f"{__name__}:scores"

    def table(part):
        frame = inputs.numbers(part)
        frame["label"] = frame["label"].map(
            dict(zip(CLASSES, ["cash", spelling, "loan"], strict=True))
        )
        frame.to_csv(tmp_path / f"{part}.csv", index=False)
        return frame

    train, heldout = table("train"), table("heldout")
    monitor = lk.Monitor.build(model, lk.Files(tmp_path / "train.csv"), run, class_names=names)
    assert monitor.repository.labels.tolist() == [*map(CLASSES.index, inputs.labels("train"))]

    budget = ["--class-risk", f"{spelling}=0.4"]
    fitted = cli("fit", run, tmp_path / "heldout.csv", "--model", model, *budget)["detector"]
    assert fitted["class_risk"] == [{"classes": [1], "limit": 0.4}]
    monitor.fit(heldout, class_risk={spelling: 0.4})
    assert cli("info", run)["detector"] == fitted

    monitor.assess(heldout[:1], record=True, spot_check=1)
    assert monitor.review(monitor.queue().index, [spelling]).reviews()["label"].tolist() == [1]

    repository = lk.Repository.create(tmp_path / "arrays", class_names=names)
    repository.add({"x": train[NUMBERS].to_numpy()}, train["label"].tolist())
    assert repository.labels.tolist() == monitor.repository.labels.tolist()
    found = repository.search({"x": heldout[NUMBERS].to_numpy()}, k=5, evidence=True)
    indices = [*map(CLASSES.index, inputs.labels("heldout"))]
    by_name, by_index = (
        lk.Detector.fit(found, scores(heldout), labels).assess(found, scores(heldout))
        for labels in (heldout["label"].tolist(), indices)
    )
    np.testing.assert_array_equal(by_name.error_probability, by_index.error_probability)


def scores(frame):
    return stored.models(FUNCTIONS)["same"].regression().predict_proba(frame[NUMBERS])

"""A run that names its model, and data that comes from files."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import layerknn as lk
from layerknn.data import files
from layerknn.data.records import Intake
from layerknn.models import specs

pytestmark = pytest.mark.filterwarnings("ignore:The model (predicts|brings no)")

RANDOM = np.random.default_rng(0)
LABELS = ["ham", "spam"] * 30
TABLE = pd.DataFrame(
    {"x": RANDOM.normal(size=60), "said": RANDOM.permutation(LABELS), "label": LABELS}
)
IMAGES = [Image.fromarray(x) for x in RANDOM.integers(256, size=(60, 8, 8, 3), dtype=np.uint8)]
PICTURES = IMAGES, [0, 1] * 30


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def network(*first):
    torch.manual_seed(0)
    return nn.Sequential(*first, nn.Flatten(), nn.LazyLinear(4), nn.Tanh(), nn.Linear(4, 2))


def ready(shape, *first):
    model = network(*first)
    model(torch.zeros(1, *shape))
    return model


def pixels(images):
    return np.asarray(images, np.float32) / 255


def outputs(monitor):
    repository = monitor.repository
    return repository._vectors(repository.layers[-1], range(len(repository)))


def test_the_named_model_is_loaded_once_when_it_is_first_needed(run, monkeypatch):
    built = lk.Monitor.from_labelled("column:said", TABLE, run, max_risk=None)
    loads, load = [], specs.load
    monkeypatch.setattr(specs, "load", lambda *given: loads.append(given[0]) or load(*given))
    monitor = lk.Monitor.open(run)
    assert monitor.queue().empty
    assert not loads
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(monitor.assess, [TABLE] * 4))
    assert loads == ["column:said"]
    assert all(x.to_frame().equals(built.assess(TABLE).to_frame()) for x in results)


def test_an_encoder_that_is_given_without_the_model_applies_later(run):
    def encoder(frame):
        return np.column_stack([frame["x"], frame["x"] ** 2])

    lk.Monitor.from_labelled("column:said", TABLE, run, encoder, None)
    assert len(lk.Monitor.open(run, encoder=encoder).assess(TABLE)) == 60
    with pytest.raises(lk.Error, match="Give it again with encoder="):
        lk.Monitor.open(run).assess(TABLE)


def test_a_folder_never_imports_code_and_says_what_it_needs(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    mark, spec = tmp_path / "imported", f"{tmp_path / 'rule.py'}:rule"
    code = f"open({str(mark)!r}, 'w').close()\nrule = lambda x: (x[:, 0] > 0) * 1"
    (tmp_path / "rule.py").write_text(code)
    data = TABLE[["x"]].to_numpy(), PICTURES[1]
    lk.Monitor.build(spec, data, run)
    mark.unlink()
    with pytest.raises(lk.Error, match=r'give ".*rule\.py:rule" to Monitor\.open'):
        lk.Monitor.open(run).fit(data)
    assert not mark.exists()
    lk.Monitor.build(lambda x: (x[:, 0] > 0) * 1, data, tmp_path / "other")
    with pytest.raises(lk.Error, match=r"needs the model.*Give it to Monitor\.open"):
        lk.Monitor.open(tmp_path / "other").fit(data)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("one_data_set")
def test_every_method_takes_files_by_the_runs_columns(run, tmp_path):
    TABLE.rename(columns={"label": "kind"}).to_csv(tmp_path / "a.csv", index=False)
    lk.Monitor.from_labelled("column:said", lk.Files(tmp_path / "a.csv", label_column="kind"), run)
    monitor, data = lk.Monitor.open(run), lk.Files(tmp_path / "a.csv")
    monitor.fit(data, 5).calibrate(data, 0.5)
    expected = monitor.assess(TABLE).error_probability
    np.testing.assert_allclose(monitor.assess(data, record=True).error_probability, expected)
    assert sum(map(len, monitor.stream(data))) == monitor.status(data).inputs == 60
    assert monitor.evaluate(data).attrs["errors"] == (TABLE["said"] != TABLE["label"]).sum()
    assert monitor.report(data, tmp_path / "a.html").exists()
    assert monitor.learn(data).last_learn is not None
    with pytest.raises(lk.Error, match=r"no file or folder .*b\.csv"):
        monitor.assess(lk.Files(tmp_path / "b.csv"))


def test_the_label_unknown_gets_a_warning_in_memory_too(run):
    table = TABLE.assign(label=["Unknown", *LABELS[1:]])
    with pytest.warns(UserWarning, match='the label "Unknown" is read as "none of the classes"'):
        monitor = lk.Monitor.build("column:said", table, run, class_names=["ham", "spam"])
    assert monitor.repository.labels[0] == lk.UNKNOWN


def test_large_images_come_a_few_at_a_time(run, tmp_path, monkeypatch):
    for number, image in enumerate(IMAGES[:12]):
        (folder := tmp_path / "images" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{number}.png")
    monkeypatch.setattr(files, "DECODED_BYTES", 3 * 8 * 8 * 4)
    batches = lk.Files(tmp_path / "images")._read(files.Settings(), Intake(), True, 64)
    assert list(map(len, batches)) == [3] * 4


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        # On a list, these run too, but mix the images or cut another axis.
        (lambda image: pixels(image) - pixels(image).mean(), lambda x: x - x.mean()),
        (lambda image: pixels(image)[:, :4], lambda x: x[:, :4]),
        (lambda images: np.stack([pixels(x)[:4] for x in images]), lambda x: x[:4]),
        (pixels, lambda x: x),
    ],
)
def test_a_function_is_called_in_the_form_that_it_was_written_for(run, function, expected):
    inputs = torch.tensor(np.stack([expected(pixels(image)) for image in IMAGES]))
    model = ready(inputs.shape[1:], nn.Conv2d(inputs.shape[1], 2, 1))
    built = lk.Monitor.build((model, function), PICTURES, run)
    np.testing.assert_allclose(outputs(built), model(inputs).detach(), atol=1e-5)
    monitor = lk.Monitor.open(run, (model, function))
    with pytest.raises(lk.Error, match="training data"):
        monitor.fit(PICTURES, 3)
    monitor.fit(([image.rotate(90) for image in IMAGES], PICTURES[1]), 3)
    assert monitor.assess(IMAGES[:1]).table.distances[0, :, 0].max() < 1e-4


def test_a_function_that_could_be_meant_either_way_is_refused(run):
    with pytest.raises(lk.Error, match="both on one sample and on a list"):
        lk.Monitor.build((ready((8, 8, 3)), lambda x: pixels(x)[:, ::-1].copy()), PICTURES, run)
    assert not run.exists()


def test_a_run_that_was_prepared_otherwise_never_guesses(run, tmp_path):
    model = ready((3, 8, 8))
    lk.Monitor.build((model, lambda image: pixels(image).transpose(2, 0, 1) - 1), PICTURES, run)
    with pytest.raises(lk.Error, match=r"pass \(model, preprocessor\)"):
        lk.Monitor.open(run, model).fit(PICTURES)
    arrays = pixels(IMAGES).transpose(0, 3, 1, 2) - 1, PICTURES[1]
    with pytest.raises(lk.Error, match="convert images to tensors"):
        lk.Monitor.build(model, arrays, tmp_path / "arrays").fit(PICTURES)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_run_from_the_released_command_line_still_shrinks_its_encoders_images(run):
    sizes, model = [], ready((3, 8, 8), nn.Conv2d(3, 2, 1))

    def encoder(images):
        sizes.extend(image.size for image in images)
        return pixels([image.resize((2, 2)) for image in images])

    built = lk.Monitor.build(model, PICTURES, run, encoder=encoder)
    built.fit((IMAGES[::-1], PICTURES[1]), 3).assess([Image.new("RGB", (2048, 16))])
    assert sizes[-1] == (2048, 16)
    with lk.Repository.open(run)._transaction() as change:
        change.metadata["cli"] = {**change.metadata["cli"], "version": 2}
    lk.Monitor.open(run, model, encoder=encoder).assess([Image.new("RGB", (2048, 16))])
    assert sizes[-1] == (1024, 8)


def test_a_build_with_other_image_options_starts_over(run, monkeypatch):
    def batches(stop):
        yield IMAGES[:30], PICTURES[1][:30]
        if stop:
            raise KeyboardInterrupt
        yield IMAGES[30:], PICTURES[1][30:]

    monkeypatch.setattr("layerknn.monitor.build.LONGEST_CHECKPOINT_SECONDS", 0)
    model = ready((3, 8, 8), nn.Conv2d(3, 2, 1))
    with pytest.raises(KeyboardInterrupt):
        lk.Monitor.build(model, batches(True), run, model_options=lk.ModelOptions(std=2))
    with pytest.warns(UserWarning, match="starts over"):
        monitor = lk.Monitor.build(model, batches(False), run, model_options=lk.ModelOptions(std=4))
    inputs = torch.tensor(pixels(IMAGES)).permute(0, 3, 1, 2) / 4
    np.testing.assert_allclose(outputs(monitor), model(inputs).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"std": 0}, "wrong value.*std"),
        ({"mean": (1, 2)}, "one for each of three"),
        ({"max_length": 9}, "max_length has no effect"),
        ({"score_columns": "p"}, "score_columns has no effect"),
    ],
)
def test_a_model_option_that_cannot_apply_is_refused(run, options, message):
    with pytest.raises(lk.Error, match=message):
        lk.Monitor.build(ready((3, 8, 8)), PICTURES, run, model_options=lk.ModelOptions(**options))

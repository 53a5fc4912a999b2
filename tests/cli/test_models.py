import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import layerknn as lk

CNN = """
import pathlib, numpy, torch
from torch import nn
pathlib.Path(__file__).with_name("imported").touch()

def make():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(72, 3))

def with_transform():
    return make(), lambda image: torch.tensor(numpy.array(image))[None, :, :, 0] / 16

def talkative():
    print("loading")
    model = make()
    model.register_forward_hook(lambda *_: print("running"))
    return model

def of_texts():
    torch.manual_seed(0)
    counts = lambda texts: numpy.float32([[len(text), text.count("o")] for text in texts])
    return nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2)), counts

def broken():
    raise FileNotFoundError("weights.pt")
"""


def stored_outputs(folder):
    repository = lk.Repository.open(folder)
    return repository.ids, repository._vectors(repository.layers[-1], range(len(repository)))


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "my_cnn.py").write_text(CNN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield "my_cnn"
    sys.modules.pop("my_cnn", None)


def test_python_code_runs_only_when_the_command_names_it(cli, files, module, tmp_path):
    cli("build", f"{module}:make", files / "train", "--out", "run")
    del sys.modules[module]
    (tmp_path / "imported").unlink()
    assert "--model my_cnn:make" in cli.refusal("fit", "run", files / "heldout")
    for command in ("info", "verify", "audit"):
        cli(command, "run")
    assert not (tmp_path / "imported").exists()
    cli("fit", "run", files / "heldout", "--model", "my_cnn.py:make", "--device", "cpu")
    assert len(cli.json("assess", "run", files / "test", "--model", "my_cnn:make")) == 45


def test_a_function_may_bring_its_own_preprocessing(cli, files, digits, module):
    arguments = ["build", f"{module}:with_transform", files / "train", "--out", "run"]
    assert "--std has no effect" in cli.refusal(*arguments, "--std", 2)
    cli(*arguments)
    ids, outputs = stored_outputs("run")
    inputs = torch.tensor(digits.pixels[[int(name[-7:-4]) for name in ids], None]) / 16
    np.testing.assert_allclose(outputs, sys.modules[module].make()(inputs).detach(), atol=1e-5)


def test_layers_shows_shapes_sizes_and_the_default_with_or_without_data(cli, files, module):
    listed = cli.json("layers", f"{module}:make", "--pool", "flatten")
    assert listed == cli.json("layers", f"{module}:make", files / "train", "--pool", "flatten")
    assert (listed[0]["shape"], listed[0]["bytes_per_sample"]) == ([2, 6, 6], 288)
    built = cli.json("build", f"{module}:make", files / "train", "--out", "run")
    assert [x["name"] for x in built["layers"]] == [x["name"] for x in listed if x["default"]]
    assert "2×6×6" in cli("layers", f"{module}:make").stdout
    assert "logits" in cli("layers", files / "linear.onnx").stdout


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("my_cnn:broken", "FileNotFoundError: weights.pt"),
        ("my_cnn:absent", "absent"),
        ("absent:make", "No module named"),
        ("absent.onnx", "no model at absent.onnx"),
        ("./absent", "no model at ./absent"),
        ("weights.pt", "module:function"),
        ("my_cnn.py", "Cannot tell what kind"),
        ("timm:absent", "Unknown model"),
    ],
)
def test_a_model_that_does_not_load_is_a_message(cli, module, spec, message):
    assert message in cli.refusal("layers", spec)


@pytest.fixture(scope="module")
def reviews(tmp_path_factory):
    random = np.random.default_rng(0)
    texts = [
        " ".join(random.choice(["good", "bad", "very", "film"], random.integers(1, 7)))
        for _ in range(30)
    ]
    texts += ["very " * 40, ""]
    frame = pd.DataFrame({"review": texts, "verdict": ["negative", "positive"] * 16})
    path = tmp_path_factory.mktemp("reviews") / "reviews.csv"
    frame.to_csv(path, index=False)
    return [path, "--text-column", "review", "--label-column", "verdict"], texts


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
@pytest.mark.usefixtures("one_data_set")
def test_a_text_model_brings_its_tokenizer_and_names(
    cli, reviews, save_text_model, tmp_path, monkeypatch, kind
):
    (data, texts), run = reviews, tmp_path / "run"
    model, tokenizer = save_text_model(tmp_path / "model", kind)
    monkeypatch.chdir(tmp_path)
    assert "cut to 16 tokens" in cli("build", "model", *data, "--out", run).stderr
    assert lk.Repository.open(run).labels[:2].tolist() == [1, 0]
    monkeypatch.chdir(run)
    cli("fit", run, data[0], "-k", 5)
    rows = cli.json("assess", run, data[0])
    assert len(rows) == len(texts)
    for row, text in zip(rows[:-1], texts, strict=False):
        alone = model(tokenizer(text, return_tensors="pt").input_ids[:, :16]).logits.softmax(1)
        assert row["confidence"] == pytest.approx(alone.max().item(), abs=1e-4)
        assert row["prediction_name"] == model.config.id2label[alone.argmax().item()]
    assert any(layer["default"] for layer in cli.json("layers", tmp_path / "model"))


def test_a_run_remembers_that_a_function_takes_texts(cli, files, reviews, module):
    model, frame = f"{module}:of_texts", pd.read_csv(reviews[0][0])
    frame.set_axis(["text", "label"], axis=1).to_csv("train.csv", index=False)
    cli("build", model, "train.csv", "--out", "run")
    cli("fit", "run", "train.csv", "--model", model, "-k", 5)
    pd.DataFrame({"file": "mail.eml", "text": frame.review}).to_csv("new.csv", index=False)
    found = cli.json("assess", "run", "new.csv", "--model", model)
    expected = cli.json("assess", "run", "train.csv", "--model", model)
    for row in expected:  # One text is empty, and its problem names the file.
        row["problem"] = row["problem"].replace("train.csv", "new.csv")
    assert found == expected
    assert "takes text data" in cli.refusal("assess", "run", files / "test", "--model", model)


def test_what_a_model_prints_stays_out_of_the_results(cli, files, module):
    model = f"{module}:talkative"
    assert cli.json("build", model, files / "train", "--out", "run")["samples"] == 45
    cli("fit", "run", files / "heldout", "--model", model)
    assert len(cli.json("assess", "run", files / "test", "--model", model)) == 45
    piped = cli("assess", "run", files / "test", "--model", model)
    assert len(piped.stdout.splitlines()) == 46
    assert {"loading", "running"} <= set(piped.stderr.split())


@pytest.mark.usefixtures("one_data_set")
def test_flattened_texts_have_one_length_within_the_models_limit(
    cli, reviews, save_text_model, tmp_path
):
    save_text_model(tmp_path / "model")
    run, data = tmp_path / "run", reviews[0]
    arguments = ["build", tmp_path / "model", *data, "--pool", "flatten", "--out", run]
    assert "at most 16 tokens" in cli.refusal(*arguments, "--max-length", 17)
    built = cli(
        *arguments, "--max-length", 12, "--batch-size", 3, "--class-names", "negative,positive"
    )
    assert "own names in another order" in built.stderr
    assert cli.json("info", run)["layers"][0]["width"] == 12 * 8
    cli("fit", run, data[0], "-k", 5, "--batch-size", 1)


def test_a_model_without_its_head_tokenizer_or_code_is_refused(cli, save_text_model, tmp_path):
    save_text_model(tmp_path / "bare", head="")
    assert "not a trained classifier" in cli.refusal("layers", tmp_path / "bare")
    folder = tmp_path / "model"
    save_text_model(folder)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    assert "has no tokenizer" in cli.refusal("layers", folder)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert "code of its own" in cli.refusal("layers", folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("one_data_set")
def test_an_exported_text_model_finds_the_tokenizer_beside_it(
    cli, reviews, save_text_model, tmp_path
):
    model, tokenizer = save_text_model(tmp_path / "model")
    tokens = dict(
        tokenizer(["good film"], padding="max_length", max_length=16, return_tensors="pt")
    )
    torch.onnx.export(
        model, (), tmp_path / "model/m.onnx", kwargs=tokens, input_names=list(tokens), dynamo=False
    )
    (tmp_path / "names.txt").write_text("positive\nnegative\n")
    arguments = [*reviews[0], "--class-names", tmp_path / "names.txt", "--out"]
    cli("build", tmp_path / "model/m.onnx", *arguments, tmp_path / "onnx")
    cli("build", tmp_path / "model", *arguments, tmp_path / "torch")
    np.testing.assert_allclose(
        stored_outputs(tmp_path / "onnx")[1], stored_outputs(tmp_path / "torch")[1], atol=1e-4
    )
    moved = (tmp_path / "model/m.onnx").rename(tmp_path / "m.onnx")
    assert "--preprocessor" in cli.refusal("build", moved, *arguments, tmp_path / "moved")
    cli("build", moved, "--preprocessor", tmp_path / "model", *arguments, tmp_path / "moved")
    later = ["fit", tmp_path / "onnx", reviews[0][0], "-k", 5, "--model", moved]
    assert "--preprocessor" in cli.refusal(*later)
    cli(*later, "--preprocessor", tmp_path / "model")
    assert "exactly 16" in cli.refusal(
        *later, "--preprocessor", tmp_path / "model", "--max-length", 8
    )


def test_an_image_model_brings_its_processor(cli, files, digits, tmp_path):
    import transformers

    names = dict(enumerate(digits.names[::-1]))
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", id2label=names
    )
    model = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    cli("build", tmp_path / "model", files / "train", "--out", tmp_path / "run")
    ids, outputs = stored_outputs(tmp_path / "run")
    first = processor(Image.open(files / "train" / ids[0]).convert("RGB"), return_tensors="pt")
    np.testing.assert_allclose(outputs[:1], model(**first).logits.detach(), atol=1e-5)
    assert lk.Repository.open(tmp_path / "run").labels[0] == 2
    assert 'no column "image"' in cli.refusal(
        "build", tmp_path / "model", files / "train.csv", "--out", tmp_path / "other"
    )


def test_a_timm_model_brings_its_transform(cli, files, digits, tmp_path):
    import timm
    from timm.models._hub import save_for_hf

    model = timm.create_model("test_resnet", num_classes=3).eval()
    save_for_hf(
        model,
        tmp_path / "model",
        model_config={"label_names": digits.names},
        safe_serialization=True,
    )
    spec = f"timm:{tmp_path / 'model'}"
    result = cli("build", spec, files / "train", "--image-size", 32, "--out", tmp_path / "run")
    assert "does not name its classes" not in result.stderr
    ids, outputs = stored_outputs(tmp_path / "run")
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, 32, 32)}
    first = timm.data.create_transform(**config)(
        Image.open(files / "train" / ids[0]).convert("RGB")
    )
    np.testing.assert_allclose(outputs[:1], model(first[None]).detach(), atol=1e-5)
    cli("fit", tmp_path / "run", files / "heldout")


@pytest.mark.parametrize("rescales", [False, True])
def test_a_keras_model_gets_pixels_in_the_range_that_it_expects(
    cli, files, digits, tmp_path, rescales
):
    import keras

    scaling = [keras.layers.Rescaling(1 / 255)] if rescales else []
    layers = [keras.Input((8, 8, 1)), *scaling, keras.layers.Flatten(), keras.layers.Dense(3)]
    model = keras.Sequential(layers)
    model.set_weights([digits.weights.T, digits.bias])
    model.save(tmp_path / "m.keras")
    cli("build", tmp_path / "m.keras", files / "train", "--out", tmp_path / "run")
    cli("fit", tmp_path / "run", files / "heldout")
    for row in cli.json("assess", tmp_path / "run", files / "test"):
        assert row["confidence"] == pytest.approx(
            digits.confidence[int(row["id"][-7:-4])], abs=1e-4
        )
    assert cli.json("layers", tmp_path / "m.keras")[-1]["shape"] == [3]


def test_an_onnx_run_needs_no_torch(files, tmp_path):
    script = f"""
import sys
from layerknn.cli import main
for command in (
    "build {{0}}/linear.onnx {{0}}/train --out run",
    "fit run {{0}}/heldout --device cpu",
    "assess run {{0}}/test --out out.parquet",
    "report run {{0}}/test --out out.html",
):
    main([word.format({str(files)!r}) for word in command.split()], standalone_mode=False)
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert len(pd.read_parquet(tmp_path / "out.parquet")) == 45

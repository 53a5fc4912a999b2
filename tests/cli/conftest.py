import json
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from layerknn.cli import main

WORDS = ["<pad>", "<unk>", "<end>", "good", "bad", "very", "film"]
NAMES = ["eight", "nine", "three"]


@pytest.fixture(scope="session")
def cli():
    """Runs a command that has to end with `status`, and never with a traceback."""

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    run.json = lambda *arguments: json.loads(run(*arguments, "--json").stdout)
    run.refusal = lambda *arguments: run(*arguments, status=1).stderr
    return run


@pytest.fixture(scope="session")
def digits():
    """Three digits that are easy to confuse, as 8×8 bytes, and a weak linear model of them."""
    data = load_digits()
    keep = np.isin(data.target, [8, 9, 3])
    pixels = (data.images[keep] * 15).astype(np.uint8)
    labels = np.array([{8: 0, 9: 1, 3: 2}[digit] for digit in data.target[keep]])
    inputs = pixels.reshape(-1, 64).astype(np.float32) / 255
    linear = LogisticRegression().fit(inputs[:24], labels[:24])
    return SimpleNamespace(
        names=NAMES,
        pixels=pixels,
        inputs=inputs,
        labels=labels,
        weights=linear.coef_.astype(np.float32),
        bias=linear.intercept_.astype(np.float32),
        prediction=linear.predict(inputs),
        confidence=linear.predict_proba(inputs).max(axis=1),
        parts={"train": slice(0, 150), "heldout": slice(150, 400), "test": slice(400, None)},
    )


@pytest.fixture(scope="session")
def save_onnx(digits):
    """Writes the linear model for inputs of a given shape, behind a hidden layer."""

    def save(path, shape, kind=onnx.TensorProto.FLOAT):
        node, value = onnx.helper.make_node, onnx.helper.make_tensor_value_info
        scale = 1 / 255 if kind == onnx.TensorProto.UINT8 else 1
        copies = np.prod(shape) // 64
        spread = (
            np.eye(64).repeat(copies, 0) if shape[-1] == 3 else np.tile(np.eye(64), (copies, 1))
        )
        weights = {"spread": spread * scale / copies, "w": digits.weights.T, "b": digits.bias}
        graph = onnx.helper.make_graph(
            [
                node("Cast", ["x"], ["floats"], to=onnx.TensorProto.FLOAT),
                node("Flatten", ["floats"], ["flat"]),
                node("Gemm", ["flat", "spread"], ["hidden"]),
                node("Gemm", ["hidden", "w", "b"], ["logits"]),
            ],
            "linear",
            [value("x", kind, ["n", *shape])],
            [value("logits", onnx.TensorProto.FLOAT, ["n", 3])],
            [onnx.numpy_helper.from_array(a.astype(np.float32), n) for n, a in weights.items()],
        )
        opsets = [onnx.helper.make_opsetid("", 17)]
        onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
        return path

    return save


@pytest.fixture(scope="session")
def files(tmp_path_factory, digits, save_onnx):
    """`linear.onnx`, and each part of the digits as PART.csv, PART.npz and class folders."""
    root = tmp_path_factory.mktemp("digits")
    save_onnx(root / "linear.onnx", [64])
    frame = pd.DataFrame(digits.inputs, columns=[f"p{i}" for i in range(64)])
    frame.insert(0, "label", np.array(NAMES)[digits.labels])
    frame.insert(0, "id", [f"{i:03}" for i in frame.index])
    for part, rows in digits.parts.items():
        frame[rows].to_csv(root / f"{part}.csv", index=False)
        np.savez(root / f"{part}.npz", x=digits.inputs[rows], y=digits.labels[rows])
        for index in frame.index[rows][:45]:
            folder = root / part / frame.label[index]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(digits.pixels[index]).save(folder / f"{index:03}.png")
    return root


@pytest.fixture(scope="session")
def fitted(tmp_path_factory, cli, files):
    folder = tmp_path_factory.mktemp("runs") / "linear"
    cli("build", files / "linear.onnx", files / "train.csv", "--out", folder)
    cli("fit", folder, files / "heldout.csv", "--max-risk", 0.1, "--coverage", 0.9)
    return folder


@pytest.fixture
def run(fitted, tmp_path):
    """A fitted run on the table of features that a test may change."""
    return shutil.copytree(fitted, tmp_path / "run")


@pytest.fixture
def save_text_model():
    """Writes a tiny Hugging Face model with its tokenizer, and returns both."""
    return _save_text_model


def _save_text_model(folder, kind="bert", head="ForSequenceClassification"):
    import tokenizers
    import torch
    import transformers

    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unk>")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>"} if kind == "bert" else {"eos_token": "<end>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=7, hidden_size=8, num_hidden_layers=1, num_attention_heads=1,
        intermediate_size=8, max_position_embeddings=16, initializer_range=0.5,
        id2label={0: "POSITIVE", 1: "NEGATIVE"},
    )  # fmt: skip
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer

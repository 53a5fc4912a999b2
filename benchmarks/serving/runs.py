"""The runs that are served."""

import argparse
import shutil
from pathlib import Path

import numpy as np

import layerknn as lk
from benchmarks.shared import datasets

WIDTH, CLASSES = 16, 5
_WEIGHTS = np.random.default_rng(0).normal(size=(WIDTH, CLASSES))


def minilm(arguments: argparse.Namespace, folder: Path) -> tuple[Path, list[str]]:
    """A copy in `folder` of the Banking77 run or of `--run`, and questions that it has not seen."""
    data = datasets.load("banking77", arguments.data)
    source = arguments.run or datasets.CACHE / "serving" / data.digest() / "run"
    order = np.random.default_rng(0).permutation(len(data.test_labels))
    heldout, new = np.array_split(order, 2)
    if not (source / "detector.json").exists():
        _build(data, heldout, source)
    return shutil.copytree(source, folder / "run"), data.test_inputs[new].tolist()


def _build(data: datasets.Data, heldout: np.ndarray, path: Path) -> None:
    """The frozen MiniLM-L6, with a logistic regression on its pooled vector as the head."""
    import torch
    from sklearn.linear_model import LogisticRegression
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", data.train_inputs.tolist()
    model = AutoModelForSequenceClassification.from_pretrained(
        name, id2label=dict(enumerate(data.class_names))
    ).eval()
    tokenizer = AutoTokenizer.from_pretrained(name)
    with torch.inference_mode():
        batches = (texts[first : first + 64] for first in range(0, len(texts), 64))
        tokens = (tokenizer(x, padding=True, return_tensors="pt") for x in batches)
        pooled = np.concatenate([model.bert(**x).pooler_output for x in tokens])
    mean, spread = pooled.mean(axis=0), pooled.std(axis=0)
    head = LogisticRegression(C=0.1, max_iter=300).fit((pooled - mean) / spread, data.train_labels)
    weights = {
        "weight": head.coef_ / spread,
        "bias": head.intercept_ - head.coef_ @ (mean / spread),
    }
    model.classifier.load_state_dict({x: torch.tensor(y) for x, y in weights.items()})
    for part in model, tokenizer:
        part.save_pretrained(folder := path.with_name("model"))
    shutil.rmtree(path, ignore_errors=True)
    monitor = lk.Monitor.build(folder, (texts, data.train_labels), path)
    labelled = data.test_inputs[heldout].tolist(), data.test_labels[heldout]
    monitor.fit(labelled, max_risk=0.05, answer="corrected")


def linear():
    """A model that costs next to nothing, so that many requests take little time."""
    return lambda rows: rows @ _WEIGHTS


def tiny(folder: Path) -> Path:
    """A fitted run of `linear`, whose inputs are standard normal."""
    random = np.random.default_rng(1)
    rows = random.normal(size=(2_000, WIDTH))
    labels = (linear()(rows) + random.gumbel(size=(len(rows), CLASSES)) / 2).argmax(axis=1)
    return lk.Monitor.from_labelled(linear(), (rows, labels), folder / "run").repository.path

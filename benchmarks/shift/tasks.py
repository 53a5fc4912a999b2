"""Five models, each with held-out data, usual inputs, and inputs that have shifted."""

import csv
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import ndimage, special
from sklearn.decomposition import TruncatedSVD
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import layerknn as lk
from layerknn.core.classes import UNKNOWN

STORED_IMAGES = 10_000
SPEAKER = "theo"
NEW_INTENTS = 10
NEW_IN_A_TENTH = "New intents in a tenth"


@dataclass(frozen=True)
class Labelled:
    inputs: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Any) -> "Labelled":
        return Labelled(self.inputs[rows], self.labels[rows])

    def shuffled(self) -> "Labelled":
        return self[np.random.default_rng(0).permutation(len(self))]

    @property
    def pair(self) -> tuple[np.ndarray, np.ndarray]:
        return self.inputs, self.labels


@dataclass(frozen=True)
class Task:
    """`build` makes a run folder, and `probabilities` are the model's own. All data is shuffled."""

    model: Any
    probabilities: Callable[[np.ndarray], np.ndarray]
    build: Callable[[Path], object]
    max_risk: float
    heldout: Labelled
    usual: Labelled
    shifts: dict[str, Labelled]
    encoder: Any = None
    newcomers: dict[str, np.ndarray] = field(default_factory=dict)

    def open(self, path: Path) -> lk.Monitor:
        return lk.Monitor.open(path, self.model, encoder=self.encoder)


def cifar(folder: Path) -> Task:
    from benchmarks.shared import captures, training

    data = captures.data("cifar10", folder)
    model = training.trained("resnet", data, 0)
    rows = np.random.default_rng(0).permutation(len(data.train_labels))[:STORED_IMAGES]
    train = data.train_inputs[rows].astype(np.float32) / 255, data.train_labels[rows]
    test = Labelled(data.test_inputs.astype(np.float32) / 255, data.test_labels)
    development, scored = (test[rows] for rows in captures.parts(len(test)))
    later = scored[1_500:4_500]
    images, means = later.inputs, later.inputs.mean(axis=(2, 3), keepdims=True)
    noise = np.random.default_rng(0).standard_normal(images.shape, np.float32)
    shifts = {
        "Low contrast": means + 0.4 * (images - means),
        "Blur": ndimage.gaussian_filter(images, (0, 0, 0.8, 0.8)),
        "Noise": (images + 0.05 * noise).clip(0, 1),
    }
    return Task(
        model,
        partial(_softmax, model),
        partial(lk.Monitor.build, model, train),
        0.02,
        development[:3_000],
        scored[:1_500],
        {name: Labelled(inputs, later.labels) for name, inputs in shifts.items()},
    )


def speech(folder: Path) -> Task:
    from benchmarks.shared import spoken, training

    recordings = spoken.Recordings.read(folder)
    data = recordings.data(without=SPEAKER)
    model = training.trained("audio", data, 0)
    test = Labelled(data.test_inputs, data.test_labels).shuffled()
    new = Labelled(recordings.waves, recordings.labels)[recordings.speakers == SPEAKER].shuffled()
    build = partial(lk.Monitor.build, model, (data.train_inputs, data.train_labels))
    shifts = {"A new speaker": new}
    return Task(model, partial(_softmax, model), build, 0.05, test[:1_000], test[1_000:], shifts)


def reviews(folder: Path) -> Task:
    def read(*names: str) -> Labelled:
        rows = []
        for name in names:
            path = folder / "imdb-edits" / f"{name}.tsv"
            with path.open(newline="", encoding="utf-8") as file:
                rows += csv.DictReader(file, delimiter="\t")
        labels = np.array([row["Sentiment"] == "Positive" for row in rows], int)
        return Labelled(np.array([row["Text"] for row in rows], object), labels).shuffled()

    original = read("orig-train")
    train, words = original[:1_000], TfidfVectorizer(min_df=2, sublinear_tf=True)
    model = make_pipeline(words, LogisticRegression(C=10)).fit(*train.pair)
    topics = TruncatedSVD(100, random_state=0).fit(words.transform(train.inputs))

    def encoder(texts: Any) -> np.ndarray:
        return topics.transform(words.transform(texts))

    build = partial(lk.Monitor.build, model, train.pair, encoder=encoder)
    usual, shifts = read("orig-dev", "orig-test"), {"Edited": read("new-dev", "new-test")}
    return Task(model, model.predict_proba, build, 0.1, original[1_000:], usual, shifts, encoder)


def census(folder: Path) -> Task:
    reference, later, targets = (
        pd.read_parquet(folder / "employment" / f"{name}.parquet")
        for name in ("reference", "analysis", "analysis_target")
    )
    table = pd.concat([reference, later.merge(targets, on="id")])
    features = table.drop(columns=["id", "employed", "year", "prediction", "predicted_probability"])
    rows = Labelled(features.to_numpy(np.float32), table["employed"].to_numpy(int))
    first, *years = (rows[(table["year"] == x).to_numpy()].shuffled() for x in range(2015, 2019))
    model = HistGradientBoostingClassifier(random_state=0).fit(*first[:10_000].pair)
    build = partial(lk.Monitor.build, model, first[:10_000].pair)
    shifts = {str(year): part[:3_000] for year, part in enumerate(years, 2016)}
    heldout, usual = first[10_000:13_000], first[13_000:16_000]
    return Task(model, model.predict_proba, build, 0.1, heldout, usual, shifts)


def banking(folder: Path) -> Task:
    from benchmarks.shared import captures, pretrained

    data, random = captures.data("banking77", folder), np.random.default_rng(0)
    known = np.sort(random.permutation(len(data.class_names))[NEW_INTENTS:])
    indices = np.full(len(data.class_names), UNKNOWN)
    indices[known] = np.arange(len(known))
    questions = Labelled(data.train_inputs.astype(object), indices[data.train_labels]).shuffled()
    old, new = questions[questions.labels != UNKNOWN], questions[questions.labels == UNKNOWN]
    train, heldout, usual, later = old[:3_500], old[3_500:5_000], old[5_000:6_000], old[6_000:]
    typed = np.array([with_typos(text, random) for text in later.inputs])
    vectors = {}
    for texts, layers in [
        (data.train_inputs, captures.frozen("minilm6", data, "train")),
        (
            typed,
            captures.cached(
                f"activations/typos-{data.digest()}", partial(pretrained.layers, "minilm6", typed)
            ),
        ),
    ]:
        vectors |= zip(texts.tolist(), [*layers.values()][-1], strict=True)

    def encoder(texts: Any) -> np.ndarray:
        return np.array([vectors[text] for text in texts])

    head = LogisticRegression(max_iter=300).fit(encoder(train.inputs), train.labels)

    def model(texts: Any) -> np.ndarray:
        return head.predict_proba(encoder(texts))

    both = zip(later.pair, new[: len(later) // 9].pair, strict=True)
    shifts = {
        "Typos": Labelled(typed.astype(object), later.labels),
        NEW_IN_A_TENTH: Labelled(*map(np.concatenate, both)).shuffled(),
    }
    build = partial(lk.Monitor.build, model, train.pair, encoder=encoder)
    newcomers = {
        data.class_names[x]: data.train_inputs[data.train_labels == x].astype(object)
        for x in np.flatnonzero(indices == UNKNOWN)
    }
    return Task(model, model, build, 0.05, heldout, usual, shifts, encoder, newcomers)


def with_typos(text: str, random: np.random.Generator) -> str:
    """In three of ten words of over three letters, a letter is dropped, doubled or swapped."""
    words = text.split()
    for index, word in enumerate(words):
        if len(word) > 3 and random.random() < 0.3:
            at = random.integers(1, len(word) - 1)
            first, second = word[at : at + 2]
            slip = [second, first * 2 + second, second + first][random.integers(3)]
            words[index] = word[:at] + slip + word[at + 2 :]
    return " ".join(words)


def _softmax(model: Any, inputs: np.ndarray) -> np.ndarray:
    import torch

    with torch.inference_mode():
        logits = torch.cat([model(batch) for batch in torch.from_numpy(inputs).split(128)])
    return special.softmax(logits.numpy().astype(float), axis=1)


TASKS: dict[str, tuple[str, Callable[[Path], Task]]] = {
    "cifar": ("CIFAR-10", cifar),
    "speech": ("Spoken digits", speech),
    "reviews": ("Film reviews", reviews),
    "census": ("Census", census),
    "banking": ("Banking77", banking),
}

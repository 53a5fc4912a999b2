import json
import zlib

import numpy as np
import pandas as pd
import pytest

from layerknn.models import schema
from layerknn.models.options import BuildOptions, ModelOptions
from layerknn.models.plan import BuildPlan

TOPICS = {
    "billing": "invoice charge refund payment fee price",
    "login": "password account locked reset email code",
    "shipping": "parcel delivery late courier address track",
}


@pytest.fixture(scope="session")
def tickets():
    """Training, held-out and test pairs of texts and class names."""
    random = np.random.default_rng(0)
    words = {name: text.split() for name, text in TOPICS.items()}
    every = " ".join(TOPICS.values()).split()
    labels = random.choice(list(TOPICS), 700).tolist()
    texts = [
        " ".join([*random.choice(words[label], 2), *random.choice(every, 4), f"secret{index}x"])
        for index, label in enumerate(labels)
    ]
    return [(texts[a:b], labels[a:b]) for a, b in ((0, 300), (300, 600), (600, 700))]


@pytest.fixture(scope="session")
def bag():
    """An encoder of texts."""

    def encode(texts):
        vectors = np.zeros((len(texts), 64))
        for row, text in zip(vectors, texts, strict=True):
            for word in text.split():
                row[zlib.crc32(word.encode()) % 64] += 1
        return vectors

    return encode


@pytest.fixture(scope="session")
def blobs():
    """Training, held-out and test pairs of three overlapping classes, on unlike scales."""
    random = np.random.default_rng(0)
    labels = random.integers(3, size=800)
    inputs = (random.normal(size=(800, 4)) + 2 * np.eye(3, 4)[labels]) * [1, 1, 1000, 0.01]
    return [(inputs[a:b], labels[a:b]) for a, b in ((0, 300), (300, 700), (700, 800))]


@pytest.fixture(scope="session")
def people():
    """Like `blobs`, as data frames with categories, truth values and missing values."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age in years": random.normal(40, 10, 800),
            "job": pd.Categorical(random.choice(["clerk", "nurse", "welder"], 800)),
            "owner": random.random(800) < 0.5,
            "children": pd.array(random.integers(4, size=800), "Int64"),
        }
    )
    score = (frame["age in years"] - 40) / 5 + 2 * (frame["job"] == "nurse") - frame["owner"]
    labels = np.where(score + random.normal(size=800) > 0, "yes", "no")
    for name in ("age in years", "job", "children"):
        frame.loc[random.random(800) < 0.05, name] = None
    return [(frame[a:b], labels[a:b]) for a, b in ((0, 300), (300, 700), (700, 800))]


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def classifiers(tmp_path):
    """Gives a new run's classifier, and the one that is restored from what the run would store.

    `again` has what the user gives on opening, where it is not the same.
    """

    def make(model, data, again=None, model_options=None, **options):
        usual = dict.fromkeys(["layers", "class_names", "ids", "encoder", "views", "output"])
        usual |= {"pool": "auto", "metric": "cosine", "batch_size": 64, "previews": True}
        chosen = BuildOptions(**usual | options, model=model_options or ModelOptions())
        built = BuildPlan(model, data, chosen).classifier
        stored = json.loads(json.dumps(schema.to_json(built)))
        metadata, classes = built.settings.to_metadata(), built.classes
        run = schema.Remembered(
            tmp_path, built.model.recipe, stored, metadata, classes.names, None, classes
        )
        given = {"model": model, "encoder": chosen.encoder} | (again or {})
        return built, schema.restore(run, schema.GivenAgain(**given))

    return make

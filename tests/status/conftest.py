"""A run over three clusters of points, which needs no model and no framework."""

import shutil
from dataclasses import replace
from datetime import datetime

import numpy as np
import pytest

import layerknn as lk
from benchmarks.loop.world import recorded
from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.observation import Observation
from layerknn.detector.detector import Detector
from layerknn.detector.guarantees import Guarantees
from layerknn.status import build

NAMES = ["ant", "bee", "fly"]
WIDTH = 12
CENTRES = 2.4 * np.eye(3, WIDTH)
MIXING = np.random.default_rng(0).normal(size=(WIDTH, 16)) / 3
MONDAY = datetime(2026, 3, 2, 12).timestamp()


def points(random, size, blur=0.0, new=0.0, away=5):
    """`blur` pulls the classes together, and the share `new` is of a fourth, so far `away`."""
    labels = random.integers(3, size=size)
    inputs = (1 - blur) * (CENTRES[labels] + random.normal(size=(size, WIDTH)))
    inputs[:, :3] += 1.5 * blur * random.normal(size=(size, 3))
    strange = random.random(size) < new
    inputs[strange] += away * np.eye(WIDTH)[5] + 0.8 * CENTRES[1] - CENTRES[labels[strange]]
    return inputs.astype(np.float32), np.where(strange, UNKNOWN, labels)


def layers(inputs):
    return {"early": inputs, "late": np.tanh(inputs @ MIXING).astype(np.float32)}


class Clusters(lk.Run):
    """A run that makes up its own inputs."""

    def __init__(self, path, seed=2):
        super().__init__(path)
        self.random = np.random.default_rng(seed)

    def use(self, detector):
        detector.save(self.repository.path / "detector.json")

    def observe(self, size, bias=0.0, **shift):
        """With `bias`, the model favours the first class."""
        inputs, labels = points(self.random, size, **shift)
        table = self.repository._search(layers(inputs), 10, {})
        seen = Observation.of(table, inputs @ CENTRES.T + [bias, 0, 0], "logits", labels)
        return replace(seen, vectors=layers(inputs))

    def calibrate(self, size=1_000, shift=None, **asked):
        asked = Guarantees().amended(Classes(3, NAMES), **{"max_risk": 0.05, **asked})
        self.use(self.detector._calibrated(self.observe(size, **shift or {}), asked))

    @property
    def journal(self):
        return self._current().journal

    def record(self, seen, day=0, spot_check=0.0):
        """Returns the true label of each record."""
        moment = {"now": MONDAY + 86_400 * day, "random": self.random}
        result = self.detector._assess(seen)
        numbers = recorded(self, seen, result, spot_check, **moment)
        return dict(zip(numbers.tolist(), seen.labels.tolist(), strict=True))

    def answer(self, truth, keep=lambda records: True):
        records = self.journal.records()
        queued = (records["spot_check"] | ~records["accepted"]) & ~records.answered & keep(records)
        numbers = [x for x in records["number"][queued].tolist() if x in truth]
        self.review(numbers, [truth[number] for number in numbers])

    def status(self, seen=None, **chosen):
        if seen is None:
            return super().status(**chosen)
        return build.of_batch(self.repository, self.detector, self.journal, [seen])


@pytest.fixture(scope="package")
def fitted(tmp_path_factory):
    path = tmp_path_factory.mktemp("status") / "run"
    inputs, labels = points(np.random.default_rng(0), 900)
    lk.Repository.create(path, "euclidean", class_names=NAMES).add(layers(inputs), labels)
    world = Clusters(path, seed=1)
    world.use(Detector._fit(world.observe(600), "evidence"))
    world.calibrate()
    return path


@pytest.fixture
def world(fitted, tmp_path):
    """A copy of the run, with an empty journal."""
    return Clusters(shutil.copytree(fitted, tmp_path / "run"))

"""A run over three clusters of points, which needs no model and no framework."""

import shutil
from dataclasses import dataclass, field, replace
from datetime import datetime

import numpy as np
import pytest

import layerknn as lk
from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.observation import Observation
from layerknn.detector.detector import Detector
from layerknn.detector.guarantees import Guarantees
from layerknn.journal import recording, reviewing
from layerknn.journal.journal import Journal
from layerknn.repository import Repository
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


@dataclass
class World:
    folder: Repository
    detector: Detector = None
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(1))

    def observe(self, size, bias=0.0, **shift):
        """With `bias`, the model favours the first class."""
        inputs, labels = points(self.random, size, **shift)
        table = self.folder._search(layers(inputs), 10, {})
        seen = Observation.of(table, inputs @ CENTRES.T + [bias, 0, 0], "logits", labels)
        return replace(seen, vectors=layers(inputs))

    def calibrate(self, size=1_000, shift=None, **asked):
        asked = Guarantees().amended(Classes(3, NAMES), **{"max_risk": 0.05, **asked})
        self.detector = self.detector._calibrated(self.observe(size, **shift or {}), asked)

    @property
    def journal(self):
        return Journal.of(self.folder)

    def record(self, seen, day=0, spot_check=0.0):
        """Returns the true label of each record."""
        moment = {"now": MONDAY + 86_400 * day, "random": self.random}
        result = self.detector._assess(seen)
        numbers = recording.record(self.journal, self.detector, seen, result, spot_check, **moment)
        return dict(zip(numbers.tolist(), seen.labels.tolist(), strict=True))

    def review(self, truth, keep=lambda records: True):
        records = self.journal.records()
        queued = (records["spot_check"] | ~records["accepted"]) & ~records.answered & keep(records)
        numbers = [x for x in records["number"][queued].tolist() if x in truth]
        reviewing.review(self.journal, {number: truth[number] for number in numbers})

    def status(self, seen=None, since=None):
        if seen is None:
            return build.of_journal(self.folder, self.detector, self.journal, since)
        return build.of_batch(self.folder, self.detector, [seen], bytes.decode)


@pytest.fixture(scope="package")
def fitted(tmp_path_factory):
    path = tmp_path_factory.mktemp("status") / "run"
    inputs, labels = points(np.random.default_rng(0), 900)
    lk.Repository.create(path, "euclidean", class_names=NAMES).add(layers(inputs), labels)
    world = World(Repository.open(path))
    world.detector = Detector._fit(world.observe(600), "evidence")
    world.calibrate()
    world.folder.save_detector(world.detector.save, amending=False)
    return world


@pytest.fixture
def world(fitted, tmp_path):
    """A copy of the run, with an empty journal."""
    path = shutil.copytree(fitted.folder.path, tmp_path / "run")
    return World(Repository.open(path), fitted.detector, np.random.default_rng(2))

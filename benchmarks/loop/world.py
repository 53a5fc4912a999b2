"""A made-up classifier and its inputs, as arrays: cheap enough to live through many months."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import layerknn as lk
from layerknn.core.classes import UNKNOWN
from layerknn.core.observation import Observation
from layerknn.data.batches import Batch
from layerknn.data.previews import Original, content_digests
from layerknn.detector.assessment import Assessment
from layerknn.detector.detector import fit_and_calibrate
from layerknn.detector.guarantees import Guarantees
from layerknn.journal import recorder
from layerknn.journal.journal import Journal
from layerknn.learning import heldout
from layerknn.status.steering import Steered

NAMES = ("ant", "bee", "cat", "dog")
WIDTH = 8
K = 10
DRIFTS = ("style", "new class", "meaning")
_CENTRES = 2.7 * np.eye(len(NAMES), WIDTH)


def model(points: np.ndarray) -> np.ndarray:
    """The logits of the best classifier before any drift."""
    return (np.asarray(points) @ _CENTRES.T).astype(np.float32)


@dataclass(frozen=True)
class Inputs:
    """Points around one centre for each class."""

    points: np.ndarray
    labels: np.ndarray

    @classmethod
    def drawn(cls, random: np.random.Generator, count: int, drift: str | None = None) -> "Inputs":
        """A drift changes a seventh of the inputs or so, and the model is sure of itself on them.

        - style: half of one class's inputs look like another class's, but for one feature.
        - new class: inputs of no known class look like a known one, but for one feature.
        - meaning: no input changes, but part of one class now counts as another.
        """
        labels = random.integers(len(NAMES), size=count)
        points = _CENTRES[labels] + random.normal(size=(count, WIDTH))
        chance = random.random(count)
        if drift == "style":
            moved = (labels == 0) & (chance < 0.5)
            points[moved] += _CENTRES[1] - _CENTRES[0] + 3.5 * np.eye(WIDTH)[-1]
        elif drift == "new class":
            moved = chance < 0.15
            points[moved] += _CENTRES[2] - _CENTRES[labels[moved]] + 3.5 * np.eye(WIDTH)[-2]
            labels[moved] = UNKNOWN
        elif drift == "meaning":
            labels[(labels == 0) & (points[:, -1] > 0)] = 1
        return cls(points.astype(np.float32), labels)

    @property
    def outputs(self) -> np.ndarray:
        return model(self.points)

    @property
    def vectors(self) -> dict[str, np.ndarray]:
        return {"points": self.points, "scores": self.outputs}


class World(lk.Run):
    """A run that is given vectors and outputs as arrays, where a monitor has a model."""

    @classmethod
    def built(
        cls, path: Path, random: np.random.Generator, asked: Guarantees, size: int = 1_000
    ) -> "World":
        """With `size` training inputs, and as many held out."""
        train, held = Inputs.drawn(random, size), Inputs.drawn(random, size)
        lk.Repository.create(path, "euclidean", class_names=NAMES).add(train.vectors, train.labels)
        run, reservoir = cls(path), heldout.Reservoir()
        observation = reservoir.tap(replace(run.observed(held), labels=held.labels))
        detector = fit_and_calibrate(observation, "evidence", asked)
        detector.save(path / "detector.json")
        reservoir.save(run.repository)
        return run

    @property
    def journal(self) -> Journal:
        return self._current().journal

    def observed(self, inputs: Inputs) -> Observation:
        table = self.repository._search(inputs.vectors, K, {"threads": 1})
        return replace(Observation.of(table, inputs.outputs, "logits"), vectors=inputs.vectors)

    def assess(self, inputs: Inputs) -> Assessment:
        return self._judged(self.observed(inputs))[0]

    def record(
        self, inputs: Inputs, spot_check: float | str, ids: np.ndarray | None = None, **clock: Any
    ) -> tuple[Assessment, np.ndarray]:
        """The verdicts and the record numbers."""
        observation = self.observed(inputs)
        observation = observation if ids is None else replace(observation, ids=ids)
        result, steered = self._judged(observation)
        contents = () if ids is None else content_digests(Batch(inputs.points))
        chance = steered.chance if spot_check == "auto" else spot_check
        return result, recorded(self, observation, result, chance, contents, steered, **clock)

    def _judged(self, observation: Observation) -> tuple[Assessment, Steered]:
        state = self._current()
        result = state.detector._assess(observation)
        steered = state.steering.steered(result, observation.segment_names)
        return replace(result, accepted=steered.accepted), steered


def recorded(
    run: lk.Run,
    observation: Observation,
    result: Assessment,
    spot_check: float | np.ndarray,
    contents: Sequence[bytes] = (),
    steered: Steered | None = None,
    **clock: Any,
) -> np.ndarray:
    """Records as `assess` would, with any `now` and `random`. A text names its input's id."""
    state = run._current()
    fields = steered.fields if steered else {}
    verdicts = recorder.draw(result, spot_check, clock.get("random"), **fields)
    texts = [Original(source=f"text of {observation.ids[x]}") for x in recorder.queued(verdicts)]
    block = observation, result, verdicts, texts, contents
    numbers = recorder.record(state.journal, state.detector, *block, **clock)
    state.steering.recorded(numbers)
    return numbers

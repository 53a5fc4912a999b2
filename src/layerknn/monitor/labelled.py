"""Builds a run and fits its detector on the same labelled data, which the model has not seen.

Each row is searched among all the others, so it meets the repository as a later input will. Its
own label takes no part in its own score, which is what a budget needs. Rows are one another's
neighbours, though, so their scores are exchangeable rather than independent.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from layerknn.core import checks
from layerknn.core.activations import Activations
from layerknn.core.classes import Classes
from layerknn.core.errors import ArgumentError, warn
from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import Observation, joined
from layerknn.data.batches import Batch
from layerknn.data.streams import Data
from layerknn.detector import leaks, splitting
from layerknn.detector.guarantees import Guarantees
from layerknn.detector.scorer import LEAST_SAMPLES
from layerknn.learning import heldout
from layerknn.models.classifier import Classifier
from layerknn.monitor import building
from layerknn.repository import Repository
from layerknn.search import options
from layerknn.search.options import SearchOptions
from layerknn.store import attachments, manifest
from layerknn.store import folder as folders


@dataclass
class _Said:
    """Gathers the model's outputs during the build."""

    path: Any
    guarantees: dict[str, Any]
    outputs: list[np.ndarray] = field(default_factory=list)
    views: list[np.ndarray | None] = field(default_factory=list)

    def __call__(self, _batch: Batch, activations: Activations, _labels: np.ndarray) -> None:
        if not self.outputs:  # The names are known now, and most of the slow work lies ahead.
            names = manifest.read(checks.absolute(self.path, "folder")).class_names
            early = {name: _by_name(value) for name, value in self.guarantees.items()}
            Guarantees().amended(Classes(max(activations.outputs[0].size, 2), names), **early)
        self.outputs.append(activations.outputs)
        self.views.append(activations.views)


def from_labelled(
    model: Any,
    data: Data,
    path: Any,
    plan: building.BuildOptions,
    k: int,
    search: SearchOptions,
    **guarantees: Any,
) -> tuple[Repository, Classifier]:
    """`guarantees` are the arguments of `Detector.calibrate`. A failure leaves no finished run."""
    k = checks.whole_number(k, "k", most=checks.MAX_K)
    options.check(search)
    said = _Said(path, guarantees)
    folder, classifier = building.build(model, data, path, replace(plan, each=said, unseen=True))
    outputs, views = np.concatenate(said.outputs), joined(said.views)
    try:
        asked = Guarantees().amended(classifier.classes, **guarantees)
        table = _left_out(folder, k, search)
        seen = replace(Observation.of(table, outputs, labels=folder.labels), views=views)
        detector = splitting.fitted(seen, "evidence", asked)
    except BaseException:
        # Without the outputs the run could not be fitted later, and it would block a second try.
        manifest.write(folder.path, replace(manifest.read(folder.path), finished=False))
        folders.discard(folder.path)
        raise
    detector.save(folder.path / attachments.DETECTOR)
    heldout.save_stored(folder, detector, outputs, views)
    return folder, classifier


def _by_name(value: Any) -> Any:
    """Of class budgets, only those that name a class. Any other argument stays as it is."""
    if not isinstance(value, Mapping):
        return value
    return {key: limit for key, limit in value.items() if isinstance(key, str)}


def _left_out(rows: Repository, k: int, search: SearchOptions) -> NeighborTable:
    if len(rows) < 2 * LEAST_SAMPLES:
        raise ArgumentError(
            f"This needs at least {2 * LEAST_SAMPLES} labelled samples, and does well from about "
            f"500. There are {len(rows)}."
        )
    table = rows._leave_one_out(min(k, len(rows) - 1), np.arange(len(rows)), search, evidence=True)
    if copies := leaks.copies(table):
        warn(
            f"{copies:,} of these {len(rows):,} samples have a copy among the others. Unless later "
            "inputs repeat them as often, the figures are too good and guarantees do not hold. "
            "Give each sample once."
        )
    return table

"""Fits a run's detector on held-out data."""

from dataclasses import replace
from typing import Any

from layerknn.core.errors import Either, Option, warn
from layerknn.core.observation import concatenate
from layerknn.detector import leaks, splitting
from layerknn.detector.detector import Detector
from layerknn.detector.guarantees import Guarantees
from layerknn.learning import heldout
from layerknn.monitor.pipeline import ObserveOptions, Pipeline


def fit(
    pipeline: Pipeline, data: Any, asked: Guarantees, method: str, wanted: ObserveOptions
) -> tuple[Detector, heldout.Reservoir]:
    """A new detector, and a sample of `data` on which `learn` can fit again."""
    state, reservoir = pipeline.state, heldout.Reservoir()
    # A search for nothing refuses a bad k or option before the slow work.
    state.repository._search(pipeline.classifier.join([]), wanted.k, wanted.search)
    wanted = replace(
        wanted, labels=True, layers=state.repository.layers, evidence=method == "evidence"
    )
    seen = concatenate([reservoir.tap(block.seen) for block in pipeline.observe(data, wanted)])
    leaks.warn_if_training_data(seen.table)
    detector = splitting.fitted(seen, method, asked)
    if state.detector:
        _warn_of_lost_guarantees(state.detector._policy.asked, asked)
    return detector, reservoir


def _warn_of_lost_guarantees(old: Guarantees, new: Guarantees) -> None:
    lost: list[object] = []
    for name, value in old.arguments().items():
        if name not in {*new.arguments(), "confidence_level"}:
            whole = isinstance(value, float | str)
            flag = Either(name, f"--{name.replace('_', '-')}")
            lost += [" and ", Option(name, value) if whole else flag]
    if lost:
        remedy = ", and the new one has not. To keep a guarantee, give it to fit again."
        warn("The previous detector had ", *lost[1:], remedy)

"""Says where drift shows: in which layers and classes, and in what way."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layerknn.core.errors import some
from layerknn.detector.drift import OF_PREDICTIONS, TAILS, DriftReference
from layerknn.detector.guarantees import Names
from layerknn.status.budgets import name_of
from layerknn.status.drift_test import Drift, p_values

# Once drift is established, this level is enough to say where it shows.
SHOWING = 0.02


@dataclass(frozen=True)
class Places:
    """The layers and class indices, the clearest first, and sentences about them."""

    layers: tuple[str, ...] = ()
    classes: tuple[int, ...] = ()
    signs: tuple[str, ...] = ()


def of(
    drift: Drift | None, reference: DriftReference, layers: Sequence[str], names: Names
) -> Places:
    if drift is None:
        return Places()
    tails, by_class = reference.parts(p_values(reference, drift.counts, drift.size))
    (predicted, *kinds), nearby = np.split(by_class, [len(OF_PREDICTIONS)])
    now, usual = drift.counts / drift.size, reference.counts / reference.size
    sides = tails.min(axis=2) * 2 * len(TAILS)
    signs = []

    in_layers = sides[2 : 2 + reference.layers]
    showing = _showing(in_layers.min(axis=1))
    for side, way in enumerate(["closer to", "farther from"]):
        if found := [layers[x] for x in showing if in_layers[x].argmin() == side]:
            where = f"layer{'s' * (len(found) > 1)} {some(found)}"
            signs.append(f"Inputs lie {way} the training data than usual in {where}.")
    if not showing and (sides[2 + reference.layers :] <= SHOWING).any():
        signs.append("The layers' distances to the training data form an unusual pattern.")

    if sides[0].min() <= SHOWING:
        signs.append(f"The detector has {['less', 'more'][sides[0].argmin()]} doubt than usual.")
    if tails[1, 0, -3:].min() * 3 <= SHOWING:  # Those are the cuts at 10% and beyond.
        signs.append("More inputs than usual are unfamiliar.")
    elif sides[1].min() <= SHOWING and not signs:
        signs.append(f"Inputs are a little {['less', 'more'][sides[1].argmin()]} familiar.")

    if frequent := _showing(predicted):
        after, before = (reference.parts(x)[1][0, frequent].sum() for x in (now, usual))
        signs.append(
            f"{after:.0%} of inputs are predicted as {_listed(frequent, names)}, against "
            f"{before:.0%} in the calibration data."
        )
    unusual = np.min(kinds, axis=0) * len(kinds)
    if strange := _showing(unusual):
        listed = _listed(strange, names)
        signs.append(f"More unfamiliar or doubtful inputs than usual are predicted as {listed}.")
    classes = _showing(np.minimum(predicted, unusual))
    if not classes and (classes := _showing(nearby[0])):
        listed = _listed(classes, names)
        signs.append(f"More inputs than usual lie near the training examples of {listed}.")
    # Where all inputs are less familiar, those near any class are, and that names no class.
    if not signs and (classes := _showing(nearby[1:].min(axis=0) * len(nearby[1:]))):
        listed = _listed(classes, names)
        signs.append(f"More unusual inputs than before lie near the training examples of {listed}.")
    return Places(tuple(layers[x] for x in showing), tuple(classes), tuple(signs))


def _showing(p: np.ndarray) -> list[int]:
    return np.argsort(p, kind="stable")[: (p * len(p) <= SHOWING).sum()].tolist()


def _listed(classes: Sequence[int], names: Names) -> str:
    return ("" if names else "class ") + some(name_of(index, names) for index in classes)

"""Puts one prediction's neighbours into words."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from layerknn.core.classes import UNKNOWN
from layerknn.core.measures import dominant_class
from layerknn.core.neighbours import NeighborTable

# With this share of suspect labels behind an answer, the labels are the first thing to check.
SUSPECT_SHARE = 0.2
# A class with a smaller share of the neighbours is not what an input looks like.
LEAST_LEAD = 0.2


def class_labels(names: Sequence[str] | None, count: int) -> list[str]:
    """A distinct text for each of `count` classes: its name, or else its index."""
    given = list(names or ())
    uses = Counter(given)
    named = [x if uses[x] == 1 else f"{x} ({index})" for index, x in enumerate(given)]
    return named + [str(index) for index in range(len(named), count)]


def name_of(classes: Sequence[str], label: int) -> str:
    """The text of a label, which may be `UNKNOWN`."""
    if label == UNKNOWN:
        return "none of these"
    return classes[label] if label < len(classes) else str(label)


def layer_label(name: str) -> str:
    """A layer's name, so that it cannot be taken for a class or a count."""
    return f"layer {name}" if name[:1].isdigit() else name


def sentence(table: NeighborTable, prediction: int, classes: Sequence[str]) -> str:
    """How the vote moves through the layers of a one-row table, and how it ends."""
    final = "final " if len(table.layers) > 1 else ""
    leaders = [
        _called(name_of(classes, x)) if (labels == x).mean() >= LEAST_LEAD else "no one class"
        for x, labels in zip(dominant_class(table)[0], table.labels[0], strict=True)
    ]
    steps = zip(leaders, map(layer_label, table.layers), strict=True)
    runs = [(name, [x for _, x in run]) for name, run in groupby(steps, key=lambda pair: pair[0])]
    last, last_layers = runs[-1]
    if len(runs) == 1:
        course = f"Looks like {last}{' at every layer' if final else ''}"
    elif len(runs) <= 3:
        earlier = "".join(f"like {name} until {layers[-1]}, then " for name, layers in runs[:-1])
        course = f"Looks {earlier}like {last}"
    else:
        course = (
            f"Looks like {runs[0][0]} at first, changes {len(runs) - 1} times, and looks like "
            f"{last} from {last_layers[0]} on"
        )
    against = int((table.labels[0, -1] != prediction).sum())
    if not against:
        ending = (
            f"the {final}neighbour agrees"
            if table.k == 1
            else f"all {table.k} {final}neighbours agree"
        )
    else:
        verb = "disagrees" if against == 1 else "disagree"
        ending = f"{against} of {table.k} {final}neighbours {verb}"
    return f"{course}; {ending} with the model."


def diagnosis(flagged: np.ndarray, name: str) -> str:
    """Whom to blame for an error. `flagged` is of the audited neighbours labelled `name`."""
    if not len(flagged):
        return ""
    found = (
        f"Suspect labels among the neighbours labelled “{name}”: {flagged.sum()} of {len(flagged)}"
    )
    if flagged.mean() >= SUSPECT_SHARE:
        return f"{found}. If this answer is wrong, check those training labels first."
    return f"{found}. If this answer is wrong, suspect the model more than its training labels."


def _called(name: str) -> str:
    if len(name) == 1 and name.isdigit():
        return f"{'an' if name == '8' else 'a'} {name}"
    return f"“{name}”"

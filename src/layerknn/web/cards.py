"""One prediction's evidence as the page's script takes it, in the report and in the app alike."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from layerknn.core import measures
from layerknn.core.neighbours import NeighborTable
from layerknn.web import story
from layerknn.web.gallery import Gallery

COLUMNS = 10
CLASSES_PER_LAYER = 20
# The likeliest classes are offered, and more of the prediction set while there are digit keys.
LEAST_CHOICES, MOST_CHOICES = 5, 9
CHOICES_WITH_EXAMPLES = 3
EXAMPLES = 5


class Pool:
    """The training rows that some evidence shows, each once. The evidence has their numbers.

    Args:
        audit: What the label audit says about some rows, if it has run.
    """

    def __init__(self, audit: pd.DataFrame | None = None) -> None:
        self.ids: list[Any] = []
        self.entries: list[dict[str, Any]] = []
        self._numbers: dict[Any, int] = {}
        self._audit = None
        if audit is not None:
            verdicts = [audit[x].to_numpy() for x in ("suspicion", "suggested_label", "flagged")]
            self._audit = pd.Index(audit["id"]), verdicts

    def number(self, key: Any, label: int) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.ids)
            self.ids.append(key)
            # Ids go as text, because JavaScript would round a 64-bit integer.
            self.entries.append({"id": str(key), "label": label, **self._verdict(key)})
        return self._numbers[key]

    def nearest(self, table: NeighborTable, layer: int) -> dict[str, Any]:
        """The nearest rows in one layer of a one-row table."""
        ids, labels, distances = (
            x[0, layer, :COLUMNS].tolist() for x in (table.ids, table.labels, table.distances)
        )
        return {
            "rows": list(map(self.number, ids, labels)),
            "distances": list(map(rounded, distances)),
        }

    def _verdict(self, key: Any) -> dict[str, Any]:
        if self._audit is None or key not in self._audit[0]:
            return {}
        suspicion, suggested, flagged = (x[self._audit[0].get_loc(key)] for x in self._audit[1])
        return {
            "suspicion": round(float(suspicion), 3),
            "suggested": int(suggested),
            "flagged": bool(flagged),
        }


def short_list(answers: Iterable[int], likeliest: Sequence[int], members: Any = ()) -> list[int]:
    """The classes to offer: `answers`, the `likeliest`, and the `members` of a prediction set."""
    first = list(dict.fromkeys(map(int, [*answers, *likeliest])))
    wanted = set(map(int, members))
    further = [x for x in dict.fromkeys([*first, *sorted(wanted)]) if x in wanted]
    return list(dict.fromkeys(first[:LEAST_CHOICES] + further))[:MOST_CHOICES]


def choices(
    table: NeighborTable, offered: Sequence[int], pool: Pool, gallery: Gallery | None
) -> list[dict[str, Any]]:
    """The `offered` classes for a one-row table, the first ones with their most telling rows.

    A row tells more the nearer it is, and the more layers it is near in. Later layers count for
    more, since early ones see little but the surface. A class without a neighbour is `far`, and
    gets other rows from the `gallery`, so that a reviewer still sees what it means.
    """
    weights: dict[int, dict[Any, float]] = defaultdict(lambda: defaultdict(float))
    for depth, layer in enumerate(
        zip(table.ids[0].tolist(), table.labels[0].tolist(), strict=True)
    ):
        for rank, (key, label) in enumerate(zip(*layer, strict=True)):
            weights[label][key] += (depth + 1) / (rank + 3)
    found: list[dict[str, Any]] = [{"class": label} for label in offered]
    for choice in found[:CHOICES_WITH_EXAMPLES]:
        label = choice["class"]
        best = sorted(weights[label], key=weights[label].__getitem__, reverse=True)[:EXAMPLES]
        if not best:
            choice["far"], best = 1, gallery.members(label) if gallery else []
        choice["rows"] = [pool.number(key, label) for key in best]
    return found


def trace(
    table: NeighborTable, prediction: int, classes: Sequence[str], pool: Pool
) -> dict[str, Any]:
    """The layer-by-layer view of a one-row table, and the same in words."""
    changed, uncertainty = measures.decision_change(table), measures.layer_uncertainty(table)
    layers = [
        {
            "shares": Counter(labels).most_common(CLASSES_PER_LAYER),
            "changed": bool(changed[0, at]),
            "uncertainty": round(float(uncertainty[0, at]), 2),
            **pool.nearest(table, at),
        }
        for at, labels in enumerate(table.labels[0].tolist())
    ]
    shown = (pool.entries[x] for x in {number for layer in layers for number in layer["rows"]})
    flagged = [x["flagged"] for x in shown if x["label"] == prediction and "flagged" in x]
    return {
        "sentence": story.sentence(table, prediction, classes),
        "diagnosis": story.diagnosis(np.array(flagged), story.name_of(classes, prediction)),
        "layers": layers,
    }


def rounded(value: float) -> float:
    return float(f"{value:.4g}")

"""The evidence on a prediction or a training label, as a page's script takes it and in words."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from layerknn.audit.labels import audit_rows
from layerknn.core import neighbours
from layerknn.core.classes import Classes
from layerknn.core.neighbours import NeighborTable, dominant_class
from layerknn.core.outputs import NO_MODEL
from layerknn.repository import Repository
from layerknn.search.options import SearchOptions

COLUMNS = 10
CLASSES_PER_LAYER = 20
# The likeliest classes are offered, and more of the prediction set while there are digit keys.
LEAST_CHOICES, MOST_CHOICES = 5, 9
CHOICES_WITH_EXAMPLES = 3
EXAMPLES = 5
MODEL = "the model"
ExampleIds = Callable[[int, int], list[Any]]


def answerer(repository: Repository) -> str:
    """Who gives the predictions, as a sentence calls them."""
    recipe = repository._recipe
    return "layerknn" if recipe and recipe.framework == NO_MODEL else MODEL


class Pool:
    """The training rows that some evidence shows, each once. The evidence has their numbers.

    Args:
        audit: What the label audit says about some rows, if it has run.
        written: Gives a row's label as a page has it.
    """

    def __init__(self, audit: pd.DataFrame | None, written: Callable[[Any], Any]) -> None:
        self._written = written
        self.ids: list[Any] = []
        self.entries: list[dict[str, Any]] = []
        self._numbers: dict[Any, int] = {}
        self._audit = None
        if audit is not None:
            verdicts = [audit[x].to_numpy() for x in ("suspicion", "suggested_label", "flagged")]
            self._audit = pd.Index(audit["id"]), verdicts

    def number(self, key: Any, label: Any) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.ids)
            self.ids.append(key)
            # Ids go as text, because JavaScript would round a 64-bit integer.
            self.entries.append(
                {"id": str(key), "label": self._written(label), **self._verdict(key)}
            )
        return self._numbers[key]

    def nearest(self, table: NeighborTable, layer: int, labels: Any) -> dict[str, Any]:
        """The nearest rows in one layer of a one-row table, whose `labels` these are."""
        ids, distances = (x[0, layer, :COLUMNS].tolist() for x in (table.ids, table.distances))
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
            "suggested": self._written(suggested),
            "flagged": bool(flagged),
        }


def short_list(answers: Iterable[int], likeliest: Sequence[int], members: Any = ()) -> list[int]:
    """The classes to offer: `answers`, the `likeliest`, and the `members` of a prediction set."""
    first = list(dict.fromkeys(map(int, [*answers, *likeliest])))
    wanted = set(map(int, members))
    further = [x for x in dict.fromkeys([*first, *sorted(wanted)]) if x in wanted]
    return list(dict.fromkeys(first[:LEAST_CHOICES] + further))[:MOST_CHOICES]


def telling(ids: np.ndarray) -> list[Any]:
    """The distinct ones of neighbours' (any, layers, k) `ids`, the most telling first.

    A row tells more the nearer it is, and the more layers it is near in. Later layers count for
    more, since early ones see little but the surface.
    """
    weights: dict[Any, float] = defaultdict(float)
    for layers in ids.tolist():
        for depth, layer in enumerate(layers):
            for rank, key in enumerate(layer):
                weights[key] += (depth + 1) / (rank + 3)
    return sorted(weights, key=weights.__getitem__, reverse=True)


def choices(
    table: NeighborTable, offered: Sequence[int], pool: Pool, examples: ExampleIds | None
) -> list[dict[str, Any]]:
    """The `offered` classes for a one-row table, the first ones with their most telling rows.

    A class without a neighbour is `far`, and gets other rows from `examples`.
    """
    ordered = telling(table.ids)
    labels = dict(zip(table.ids.ravel().tolist(), table.labels.ravel().tolist(), strict=True))
    found: list[dict[str, Any]] = [{"class": label} for label in offered]
    for choice in found[:CHOICES_WITH_EXAMPLES]:
        label = choice["class"]
        best = [key for key in ordered if labels[key] == label][:EXAMPLES]
        if not best:
            choice["far"], best = 1, examples(label, EXAMPLES) if examples else []
        choice["rows"] = [pool.number(key, label) for key in best]
    return found


def trace(
    table: NeighborTable, prediction: int, classes: Classes, pool: Pool, who: str
) -> dict[str, Any]:
    """The layer-by-layer view of a one-row table, and the same in words."""
    changed, uncertainty = neighbours.decision_change(table), neighbours.layer_uncertainty(table)
    layers = [
        {
            "shares": Counter(labels).most_common(CLASSES_PER_LAYER),
            "changed": bool(changed[0, at]),
            "uncertainty": round(float(uncertainty[0, at]), 2),
            **pool.nearest(table, at, labels),
        }
        for at, labels in enumerate(table.labels[0].tolist())
    ]
    shown = (pool.entries[x] for x in {number for layer in layers for number in layer["rows"]})
    flagged = [x["flagged"] for x in shown if x["label"] == prediction and "flagged" in x]
    return {
        "sentence": sentence(table, prediction, classes, who),
        "diagnosis": diagnosis(np.array(flagged), classes.title(prediction), who),
        "layers": layers,
    }


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


# With this share of suspect labels behind an answer, the labels are the first thing to check.
SUSPECT_SHARE = 0.2
# A class with a smaller share of the neighbours is not what an input looks like.
LEAST_LEAD = 0.2


def layer_label(name: str) -> str:
    """A layer's name, so that it cannot be taken for a class or a count."""
    return f"layer {name}" if name[:1].isdigit() else name


def sentence(table: NeighborTable, prediction: int, classes: Classes, who: str = MODEL) -> str:
    """How the vote moves through the layers of a one-row table, and how it ends."""
    final = "final " if len(table.layers) > 1 else ""
    leaders = [
        _called(classes.title(x)) if (labels == x).mean() >= LEAST_LEAD else "no one class"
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
    return f"{course}; {ending} with {who}."


def diagnosis(flagged: np.ndarray, name: str, who: str = MODEL) -> str:
    """Whom to blame for an error. `flagged` is of the audited neighbours labelled `name`."""
    if not len(flagged):
        return ""
    found = (
        f"Suspect labels among the neighbours labelled “{name}”: {flagged.sum()} of {len(flagged)}"
    )
    if flagged.mean() >= SUSPECT_SHARE:
        return f"{found}. If this answer is wrong, check those training labels first."
    return f"{found}. If this answer is wrong, suspect {who} more than its training labels."


def _called(name: str) -> str:
    if len(name) == 1 and name.isdigit():
        return f"{'an' if name == '8' else 'a'} {name}"
    return f"“{name}”"


# Auditing a row compares it with every other. This bounds the values compared in all.
MOST_WORK = 10**13
LEAST_ROWS, MOST_ROWS = 1_000, 100_000
# In a narrower layer, keeping the nearest rows costs more than the distances do.
LEAST_WIDTH = 64
SUSPECTS = 100
K = 20


class PageAudit:
    """The part of the label audit that a page has time for, with its suspects' evidence.

    It needs two rows. Of a large repository it takes the ids `first`, and a sample.

    Attributes:
        verdicts: A row for each audited training row, as `audit_labels` gives.
        suspects, table: The most suspect of those, and their neighbours.
    """

    def __init__(self, repository: Repository, first: np.ndarray, search: SearchOptions) -> None:
        self.verdicts = bounded_audit(repository, first, search)
        flagged = int(self.verdicts["flagged"].sum())
        self.counts = {"rows": len(repository), "audited": len(self.verdicts), "flagged": flagged}
        self.suspects = most_suspect(self.verdicts)
        positions = repository._positions(self.suspects["id"].tolist() or repository.ids[:0])
        self.table = repository._leave_one_out(min(K, len(repository) - 1), positions, search)


def bounded_audit(repository: Repository, first: np.ndarray, search: SearchOptions) -> pd.DataFrame:
    """Audits every row or, if there are too many, the ids `first` and then a random sample."""
    count = len(repository)
    work = count * sum(max(width, LEAST_WIDTH) for width in repository._widths.values())
    allowed = min(max(MOST_WORK // work, LEAST_ROWS), MOST_ROWS)
    wanted = np.append(repository._positions(first), np.random.default_rng(0).permutation(count))
    return audit_rows(repository, np.sort(pd.unique(wanted)[:allowed]), search)


def most_suspect(audit: pd.DataFrame) -> pd.DataFrame:
    """The rows to show: flagged ones first, and none whose neighbours suggest its own label."""
    contested = audit[audit["label"] != audit["suggested_label"]]
    return contested.sort_values("flagged", ascending=False, kind="stable").head(SUSPECTS)

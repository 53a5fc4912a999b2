"""What the page's script gets: the queue, the evidence, the training rows and the suspects."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from layerknn.backends.options import SearchOptions
from layerknn.detect import Assessment
from layerknn.report import audit, overview, story
from layerknn.report.gallery import Gallery, for_page, is_tiny
from layerknn.rows import StoredRows

# A model with very many layers gets fewer predictions in detail.
DETAILED_LAYERS = 4_000
COLUMNS = 10
CLASSES_PER_LAYER = 20


class Limits(NamedTuple):
    """The most predictions to list and to detail, besides a few unlike ones, and the most bytes."""

    listed: int
    detailed: int
    size: int


def as_json(content: Any) -> str:
    """JSON that can stand in a script element, with every text but `<` left searchable."""
    text = json.dumps(content, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    return text.replace("<", "\\u003c")


class Content:
    """Gathers the page's data. Neighbours are indices into `rows`, which has each row once.

    Args:
        result: The predictions.
        classes: A text for each class.
        labels: Their true classes, if known.
    """

    def __init__(
        self,
        result: Assessment,
        classes: Sequence[str],
        labels: np.ndarray | None,
        limits: Limits,
    ) -> None:
        self._result, self._classes = result, classes
        listed, detailed, self._size = limits
        order = np.argsort(-result.error_probability, kind="stable")
        self._doubtful = order[: max(1, min(detailed, DETAILED_LAYERS // len(result.table.layers)))]
        strange = np.argsort(-result.ood_score, kind="stable")[: detailed // 6]
        self._detailed = pd.unique(
            np.append(self._doubtful, strange[overview.unlike(result)[strange]])
        )
        self._queue = _queue(result, pd.unique(np.append(order[:listed], self._detailed)), labels)
        self._rows: dict[Any, dict[str, Any]] = {}
        self._numbers: dict[Any, int] = {}
        # Each training row's claim on the page's room and the audit's time: the lowest goes first.
        self._claims: dict[Any, float] = {}
        self._suspects: list[dict[str, Any]] = []
        self._audit: dict[str, int] | None = None
        self._left_out = self._tiny = False
        for place, index in enumerate(self._detailed):
            self._queue[index] |= self._evidence(result[index], place)

    def add_audit(self, rows: StoredRows, search: SearchOptions) -> None:
        """Marks the neighbours whose own labels look wrong, and lists the most suspect rows."""
        found = audit.bounded_audit(rows, np.array(self._by_claim()), search)
        self._audit = {
            "rows": len(rows),
            "audited": len(found),
            "flagged": int(found["flagged"].sum()),
        }
        suspects = audit.most_suspect(found)
        positions = rows.positions(suspects["id"].tolist() or rows.ids[:0])
        table = rows.leave_one_out(min(audit.K, len(rows) - 1), positions, search)
        for place, suspect in enumerate(suspects.to_dict("records")):
            ids, labels, distances = table.ids[place], table.labels[place], table.distances[place]
            support = (labels == suspect["suggested_label"]).sum(axis=1)
            layer = len(support) - 1 - int(support[::-1].argmax())
            self._suspects.append(
                {
                    "row": self._row(suspect["id"], suspect["label"], 0),
                    "layer": layer,
                    "for": support.tolist(),
                    "against": (labels == suspect["label"]).sum(axis=1).tolist(),
                    "k": table.k,
                    **self._neighbours(ids[layer], labels[layer], distances[layer], place),
                }
            )
        for row in found[found["id"].isin(self._rows)].to_dict("records"):
            self._rows[row["id"]] |= {
                "suspicion": round(row["suspicion"], 3),
                "suggested": row["suggested_label"],
                "flagged": row["flagged"],
            }
        for index in self._detailed:
            entry = self._queue[index]
            shown = pd.unique(self._result.table.ids[index, :, :COLUMNS].ravel()).tolist()
            behind = [x for x in map(self._rows.__getitem__, shown) if x["label"] == entry["class"]]
            flagged = np.array([row["flagged"] for row in behind if "flagged" in row])
            entry["diagnosis"] = story.diagnosis(flagged, self._classes[entry["class"]])

    def add_samples(self, gallery: Gallery) -> None:
        """Adds inputs and training rows, the most wanted first, until the page is full."""
        room = self._size - len(as_json(self.data()).encode())
        ids = self._by_claim()
        inputs = gallery.inputs
        wanted = [
            *((self._queue[index], inputs[index]) for index in self._detailed),
            *zip(map(self._rows.__getitem__, ids), gallery.stored(ids), strict=True),
            *((x, inputs[index]) for index, x in self._queue.items() if "layers" not in x),
        ]
        for entry, preview in wanted:
            if (sample := gallery.read(preview)) is not None:
                shown = for_page(sample)
                room -= len(as_json(shown).encode())
                if room < 0:
                    self._left_out = True
                    return
                entry |= shown
                self._tiny |= is_tiny(sample)

    def data(self) -> dict[str, Any]:
        """Everything gathered so far, as plain JSON values."""
        return {
            "classes": self._classes,
            "layers": self._result.table.layers,
            "k": self._result.table.k,
            "total": len(self._result),
            "budgeted": self._result.accepted is not None,
            "doubtful": len(self._doubtful),
            "detailed": len(self._detailed),
            "leftOut": self._left_out,
            "tiny": self._tiny,
            "audit": self._audit,
            "queue": list(self._queue.values()),
            "rows": list(self._rows.values()),
            "suspects": self._suspects,
        }

    def _evidence(self, one: Assessment, place: int) -> dict[str, Any]:
        table = one.table
        layers = [
            {
                "shares": Counter(labels.tolist()).most_common(CLASSES_PER_LAYER),
                "changed": bool(one.decision_change[0, layer]),
                "uncertainty": round(float(one.layer_uncertainty[0, layer]), 2),
                **self._neighbours(table.ids[0, layer], labels, table.distances[0, layer], place),
            }
            for layer, labels in enumerate(table.labels[0])
        ]
        sets = one.prediction_set
        return {
            "sentence": story.sentence(table, one.prediction[0], self._classes),
            "set": None if sets is None else np.flatnonzero(sets[0]).tolist(),
            "layers": layers,
        }

    def _neighbours(
        self, ids: np.ndarray, labels: np.ndarray, distances: np.ndarray, place: int
    ) -> dict[str, Any]:
        """If room is short, the top of the queue keeps four times the samples of its 300th row."""
        nearest = enumerate(zip(ids[:COLUMNS].tolist(), labels.tolist(), strict=False), 1)
        return {
            "rows": [self._row(key, label, rank * (place + 100)) for rank, (key, label) in nearest],
            "distances": [_rounded(distance) for distance in distances[:COLUMNS]],
        }

    def _row(self, key: Any, label: int, claim: float) -> int:
        # Ids go as text, because JavaScript would round a 64-bit integer.
        self._rows.setdefault(key, {"id": str(key), "label": label})
        self._claims[key] = min(claim, self._claims.get(key, claim))
        return self._numbers.setdefault(key, len(self._numbers))

    def _by_claim(self) -> list[Any]:
        return sorted(self._claims, key=self._claims.__getitem__)


def _queue(
    result: Assessment, listed: np.ndarray, labels: np.ndarray | None
) -> dict[int, dict[str, Any]]:
    review, unlike = overview.to_review(result), overview.unlike(result)
    return {
        index: {
            "id": str(result.ids[index]),
            "index": index,
            "class": int(result.prediction[index]),
            "softmax": round(float(result.confidence[index]), 4),
            "error": _rounded(result.error_probability[index]),
            "second": int(result.second_opinion[index]),
            "ood": _rounded(result.ood_score[index]),
            "p": _rounded(result.ood_p_value[index]),
            **({"review": 1} if review[index] else {}),
            **({"unlike": 1} if unlike[index] else {}),
            **({} if labels is None else {"truth": int(labels[index])}),
        }
        for index in listed.tolist()
    }


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")

"""What a report's script gets: the queue, and as much evidence as the file has room for."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from layerknn.detector.assessment import Assessment
from layerknn.web import cards, overview, story
from layerknn.web.audit import Audit
from layerknn.web.gallery import Gallery

# The samples of the inputs to review go in first, until they fill this share of the file.
INPUTS_SHARE = 0.4
SUSPECTS_SHARE = 0.1
# Evidence fills this share of the file before the farther neighbours get their samples.
EVIDENCE_SHARE = 0.8
SET_SHOWN = 6
_BLOCK = 200


class Limits(NamedTuple):
    """The most predictions to list, besides a few unlike ones, and the most bytes."""

    listed: int
    size: int


def as_json(content: Any) -> str:
    """JSON that can stand in a script element, with every text but `<` left searchable."""
    text = json.dumps(content, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    return text.replace("<", "\\u003c")


def by_need(result: Assessment, most: int) -> np.ndarray:
    """The positions of the predictions to list, in the order in which they get evidence.

    Those to review come first, the most doubtful at the top. The strangest inputs are mixed in,
    since a model can be sure about them.
    """
    order = np.lexsort((-result.error_probability, ~overview.to_review(result)))[:most]
    strange = np.argsort(-result.ood_score, kind="stable")[: min(most // 6, 50)]
    strange = strange[overview.unlike(result)[strange]]
    turns = np.append(np.arange(len(order)), 6 * np.arange(1, len(strange) + 1))
    return pd.unique(np.append(order, strange)[np.argsort(turns, kind="stable")])


class Content:
    """Gathers the page's data, the most wanted first, until the page is full.

    Args:
        result: The predictions.
        classes: A text for each class.
        labels: Their true classes, if known.
        gallery: The samples, if any are to be shown.
    """

    def __init__(
        self,
        result: Assessment,
        classes: Sequence[str],
        labels: np.ndarray | None,
        gallery: Gallery | None,
        audit: Audit | None,
        limits: Limits,
    ) -> None:
        self._result, self._classes, self._gallery, self._audit = result, classes, gallery, audit
        wanted = by_need(result, limits.listed)
        keys = wanted, -result.error_probability[wanted], ~overview.to_review(result)[wanted]
        self._queue = _queue(result, wanted[np.lexsort(keys)], labels)
        self._pool = cards.Pool(audit.verdicts if audit else None)
        self._suspects = audit.suspects(self._pool) if audit else []
        self._sampled: set[int] = set()
        self._with_sample: set[int] = set()
        self._detailed: list[dict[str, Any]] = []
        self._left_out = False
        self._room = limits.size - _size(self.data())
        self._fill(wanted.tolist(), limits.size)

    def data(self) -> dict[str, Any]:
        """Everything gathered, as plain JSON values."""
        return {
            "identity": _identity(self._result),
            "layers": list(map(story.layer_label, self._result.table.layers)),
            "k": self._result.table.k,
            "total": len(self._result),
            "budgeted": self._result.accepted is not None,
            "scored": overview.is_scored(self._result),
            "detailed": len(self._detailed),
            "leftOut": self._left_out,
            "audit": self._audit and self._audit.counts,
            "queue": list(self._queue.values()),
            "rows": self._pool.entries,
            "suspects": self._suspects,
        }

    def _fill(self, wanted: list[int], size: int) -> None:
        least = self._room - INPUTS_SHARE * size
        for index in wanted:
            if self._room > least and "review" in self._queue[index]:
                self._show_input(index)
        least = self._room - SUSPECTS_SHARE * size
        for suspect in self._suspects:
            if self._room > least:
                self._show_rows([suspect["row"]])
        waiting = iter(wanted)
        for index in waiting:
            self._detail(index)
            if self._room < (1 - EVIDENCE_SHARE) * size:
                break
        self._show_rows(self._neighbours_by_claim())
        for index in waiting:
            self._show_input(index)
            if self._room > 0 and not self._left_out:
                self._show_rows(x for layer in self._detail(index)["layers"] for x in layer["rows"])

    def _detail(self, index: int) -> dict[str, Any]:
        """Gives a prediction its evidence, its sample and those of its most telling rows."""
        one, entry, known = self._result[index], self._queue[index], len(self._pool.entries)
        order = np.argsort(-one.probabilities[0], kind="stable")
        members = order[:0] if one.prediction_set is None else order[one.prediction_set[0][order]]
        likeliest = order[: cards.MOST_CHOICES].tolist()
        offered = cards.short_list([entry["class"], entry["second"]], likeliest, members)
        evidence = {
            "choices": cards.choices(one.table, offered, self._pool, self._gallery),
            **cards.trace(one.table, entry["class"], self._classes, self._pool),
        }
        if one.prediction_set is not None:
            evidence |= {"set": list(map(int, members[:SET_SHOWN])), "setSize": len(members)}
        self._room -= _size([evidence, self._pool.entries[known:]])
        entry |= evidence
        self._detailed.append(entry)
        self._show_input(index)
        self._show_rows(x for choice in entry["choices"] for x in choice.get("rows", ()))
        return entry

    def _neighbours_by_claim(self) -> list[int]:
        """If room is short, the top of the queue keeps four times the samples of its 300th row."""
        lines = [list(enumerate(self._suspects))]
        lines += [[(at, x) for x in entry["layers"]] for at, entry in enumerate(self._detailed)]
        claims = [
            (rank * (place + 100), number)
            for group in lines
            for place, line in group
            for rank, number in enumerate(line["rows"], 1)
        ]
        return [number for _, number in sorted(claims)]

    def _show_input(self, index: int) -> None:
        if self._gallery is not None and index not in self._with_sample:
            self._with_sample.add(index)
            self._show(self._gallery, self._queue[index], self._gallery.inputs[index])

    def _show_rows(self, numbers: Iterable[int]) -> None:
        new = [number for number in dict.fromkeys(numbers) if number not in self._sampled]
        self._sampled.update(new)
        for start in range(0, len(new), _BLOCK):
            if self._gallery is None or self._left_out:
                return
            block = new[start : start + _BLOCK]
            stored = self._gallery.stored([self._pool.ids[number] for number in block])
            for number, preview in zip(block, stored, strict=True):
                self._show(self._gallery, self._pool.entries[number], preview)

    def _show(self, gallery: Gallery, entry: dict[str, Any], preview: Any) -> None:
        if not self._left_out and (shown := gallery.for_page(preview)):
            self._left_out = (size := _size(shown)) > self._room
            if not self._left_out:
                self._room -= size
                entry |= shown


def _queue(
    result: Assessment, listed: np.ndarray, labels: np.ndarray | None
) -> dict[int, dict[str, Any]]:
    review, unlike = overview.to_review(result), overview.unlike(result)
    corrected = ~review & (result.answer != result.prediction) & (result.accepted is not None)
    return {
        index: {
            "id": str(result.ids[index]),
            "index": index,
            "class": int(result.prediction[index]),
            "softmax": round(float(result.confidence[index]), 6),
            "error": cards.rounded(result.error_probability[index]),
            "second": int(result.second_opinion[index]),
            "ood": cards.rounded(result.ood_score[index]),
            "p": cards.rounded(result.ood_p_value[index]),
            **({"corrected": 1} if corrected[index] else {}),
            **({"review": 1} if review[index] else {}),
            **({"unlike": 1} if unlike[index] else {}),
            **({} if labels is None else {"truth": int(labels[index])}),
        }
        for index in listed.tolist()
    }


def _identity(result: Assessment) -> str:
    """The same for two reports on the same inputs, so that a browser keeps their answers."""
    said = result.ids.tolist(), result.prediction.tolist(), result.confidence.round(4).tolist()
    return hashlib.sha256(json.dumps(said).encode()).hexdigest()[:20]


def _size(content: Any) -> int:
    return len(as_json(content).encode(errors="replace"))

"""A report as one HTML page, with as much evidence as a file or a notebook has room for."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.errors import ArgumentError, muted
from layerknn.core.observation import Observation, Unjudged
from layerknn.core.outputs import NO_MODEL, Outputs
from layerknn.detector.assessment import Assessment, with_unjudged
from layerknn.evaluate import baselines
from layerknn.evaluate.comparison import layer_signal
from layerknn.evaluate.metrics import Ranking
from layerknn.models.scores import BARE_CONFIDENCE
from layerknn.repository import Repository
from layerknn.run import RunState
from layerknn.search.options import SearchOptions
from layerknn.status import build
from layerknn.status.steering import Steering
from layerknn.web import cards, pages
from layerknn.web.cards import PageAudit
from layerknn.web.editors import Editor, editor_of
from layerknn.web.gallery import Gallery

# The samples of the inputs to review go in first, until they fill this share of the file.
INPUTS_SHARE = 0.4
SUSPECTS_SHARE = 0.1
# Evidence fills this share of the file before the farther neighbours get their samples.
EVIDENCE_SHARE = 0.8
_BLOCK = 200


class Limits(NamedTuple):
    """The most predictions to list, besides a few unlike ones, and the most bytes."""

    listed: int
    size: int


def by_need(result: Assessment, most: int) -> np.ndarray:
    """The positions of the predictions to list, in the order in which they get evidence.

    Those to review come first, the most doubtful at the top. The strangest inputs are mixed in,
    since a model can be sure about them.
    """
    order = np.lexsort((-result.error_probability, ~result.needs_review))[:most]
    strange = np.argsort(-result.ood_score, kind="stable")[: min(most // 6, 50)]
    strange = strange[is_unlike(result)[strange]]
    turns = np.append(np.arange(len(order)), 6 * np.arange(1, len(strange) + 1))
    return pd.unique(np.append(order, strange)[np.argsort(turns, kind="stable")])


class PageContent:
    """Gathers the page's data, the most wanted first, until the page is full.

    Args:
        result: The predictions.
        labels: Their true labels, if known.
        gallery: The samples, if any are to be shown.
    """

    def __init__(
        self,
        result: Assessment,
        editor: Editor,
        labels: np.ndarray | None,
        gallery: Gallery | None,
        audit: PageAudit | None,
        limits: Limits,
    ) -> None:
        self._result, self._editor, self._gallery, self._audit = result, editor, gallery, audit
        wanted = by_need(result, limits.listed)
        keys = wanted, -result.error_probability[wanted], ~result.needs_review[wanted]
        self._queue = _queue(result, wanted[np.lexsort(keys)], labels)
        self._pool = editor.pool(audit.verdicts if audit else None)
        self._suspects = editor.suspects(audit, self._pool) if audit else []
        self._sampled: set[int] = set()
        self._with_sample: set[int] = set()
        self._detailed: list[dict[str, Any]] = []
        self._left_out = False
        self._room = limits.size - _size(self.data())
        self._fill(wanted.tolist(), limits.size)

    def data(self) -> dict[str, Any]:
        """Everything gathered, as plain JSON values."""
        return {
            **pages.vocabulary(self._editor.classes, self._editor.who),
            "identity": _identity(self._result),
            "layers": list(map(cards.layer_label, self._result.table.layers)),
            "k": self._result.table.k,
            "total": len(self._result),
            "budgeted": self._result._background.budgeted,
            "scored": is_scored(self._result),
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
                self._show_rows(
                    x for layer in self._detail(index).get("layers", ()) for x in layer["rows"]
                )

    def _detail(self, index: int) -> dict[str, Any]:
        """Gives a prediction its evidence, its sample and those of its most telling rows."""
        one, entry, known = self._result[index], self._queue[index], len(self._pool.entries)
        evidence = self._editor.of_prediction(one, self._pool, self._gallery is not None)
        self._room -= _size([evidence, self._pool.entries[known:]])
        entry |= evidence
        if not one.problem[0]:
            self._detailed.append(entry)
        self._show_input(index)
        groups = [*evidence.get("choices", ()), *evidence.get("doubts", ())]
        self._show_rows(x for y in groups for z in ("rows", "for", "against") for x in y.get(z, ()))
        return entry

    def _neighbours_by_claim(self) -> list[int]:
        """If room is short, the top of the queue keeps four times the samples of its 300th row."""
        lines = [list(enumerate(self._suspects))]
        lines += [[(at, x) for x in y.get("layers", ())] for at, y in enumerate(self._detailed)]
        claims = [
            (rank * (place + 100), number)
            for group in lines
            for place, line in group
            for rank, number in enumerate(line["rows"], 1)
        ]
        return [number for _, number in sorted(claims)]

    def _show_input(self, index: int) -> None:
        if self._gallery is not None and not self._left_out and index not in self._with_sample:
            self._with_sample.add(index)
            shown, texts = self._gallery.for_page(self._gallery.inputs[index]), self._result._texts
            text = None if texts is None else texts[index]
            self._show(self._queue[index], self._editor.as_input(shown, text))

    def _show_rows(self, numbers: Iterable[int]) -> None:
        new = [number for number in dict.fromkeys(numbers) if number not in self._sampled]
        self._sampled.update(new)
        for start in range(0, len(new), _BLOCK):
            if self._gallery is None or self._left_out:
                return
            block = new[start : start + _BLOCK]
            stored = self._gallery.stored([self._pool.ids[number] for number in block])
            for number, preview in zip(block, stored, strict=True):
                self._show(self._pool.entries[number], self._editor.as_row(self._gallery, preview))

    def _show(self, entry: dict[str, Any], shown: dict[str, Any]) -> None:
        if shown and not self._left_out:
            self._left_out = (size := _size(shown)) > self._room
            if not self._left_out:
                self._room -= size
                entry |= shown


def _queue(
    result: Assessment, listed: np.ndarray, labels: np.ndarray | None
) -> dict[int, dict[str, Any]]:
    review, unlike = result.needs_review, is_unlike(result)
    # JSON has no NaN.
    confidence, ood, p_value = map(
        np.nan_to_num, (result.confidence, result.ood_score, result.ood_p_value)
    )
    prediction, second, answer = result._answers
    corrected = result.accepted & (answer != prediction)
    return {
        index: {
            "id": str(result.ids[index]),
            "index": index,
            "class": prediction[index],
            "softmax": round(float(confidence[index]), 6),
            "error": cards.rounded(result.error_probability[index]),
            "second": second[index],
            "ood": float(f"{ood[index]:.6g}"),
            "p": cards.rounded(p_value[index]),
            **({"corrected": 1} if corrected[index] else {}),
            **({"review": 1} if review[index] else {}),
            **({"unlike": 1} if unlike[index] else {}),
            **({"problem": result.problem[index]} if result.problem[index] else {}),
            **({} if labels is None or result.problem[index] else {"truth": labels[index]}),
        }
        for index in listed.tolist()
    }


def _identity(result: Assessment) -> str:
    """The same for two reports on the same inputs, so that a browser keeps their answers."""
    inputs = result.ids, result._answers.prediction, result.confidence.round(4)
    listed = json.dumps([x.tolist() for x in inputs], default=pages.plain)
    return hashlib.sha256(listed.encode()).hexdigest()[:20]


def _size(content: Any) -> int:
    return len(pages.as_json(content).encode(errors="replace"))


# Of inputs that are like the held-out data, this share is called unlike it by chance.
UNLIKE_P = 0.01
CURVE_POINTS = 100
CLASSES_LISTED = 10


def is_unlike(result: Assessment) -> np.ndarray:
    """Which inputs are unlike the training data, (n,)."""
    return result.ood_p_value <= UNLIKE_P


def is_scored(result: Assessment) -> bool:
    """False without a model, and for one that gives only a class and so has no confidence."""
    if result._background.output_kind == NO_MODEL:
        return False
    return not np.allclose(result._judged.confidence, BARE_CONFIDENCE, 0, 1e-6)


def summary(
    result: Assessment, outputs: Outputs, labels: np.ndarray | None, editor: Editor
) -> dict[str, Any]:
    """Counts for any data, and for labelled data the errors and how well they were foreseen."""
    review, budget = result.needs_review, result._background.budget
    prediction, _, answer = result._answers

    def group(rows: np.ndarray, answers: np.ndarray = prediction) -> dict[str, Any]:
        return {
            "count": int(rows.sum()),
            "expected": float(result.error_probability[rows].sum()),
            "wrong": None if labels is None else int((answers != labels)[rows].sum()),
        }

    members, kinds = editor.members(prediction)
    expected = pd.Series(result.error_probability[members]).groupby(kinds).sum()
    return {
        "all": group(np.ones(len(result), bool)),
        "passed": group(~review, answer if budget else prediction),
        "review": group(review),
        "unlike": group(is_unlike(result)),
        "unlike_p": UNLIKE_P,
        "budget": budget,
        "promises": editor.promises(budget),
        "corrected": bool(budget and budget.asked.answer == "corrected"),
        "coverage": result._background.coverage,
        "histogram": np.histogram(result.error_probability, 20, (0, 1))[0].tolist(),
        "classes": [
            {"index": index, "review": int(review[rows].sum()), **group(rows)}
            for index in expected.nlargest(CLASSES_LISTED).index
            for rows in [editor.task.has(prediction, [index])]
        ],
        "quality": None if labels is None else _quality(result, outputs, labels, editor),
    }


def _quality(
    result: Assessment, outputs: Outputs, labels: np.ndarray, editor: Editor
) -> dict[str, Any] | None:
    prediction, second, _ = result._answers
    wrong = prediction != labels
    if min(wrong.sum(), (~wrong).sum()) < 2:
        return None
    own, layers = 1 - result.confidence, []
    if editor.one_class:
        rivals = baselines.rival_outputs(outputs, prediction)
        folds = baselines.cross_validation(wrong)
        trial = baselines.LabelledPredictions(result.table, rivals, labels, folds)
        own, layers = baselines.softmax(trial), layer_signal(trial)
    scores = {"softmax": own} if is_scored(result) else {}
    scores["layerknn"] = result.error_probability
    return {
        "scores": {name: _curves(Ranking(score, wrong)) for name, score in scores.items()},
        "layers": layers,
        "has_model": outputs.kind != NO_MODEL,
        "second_opinion": float((second == labels).mean()),
    }


def _curves(ranking: Ranking) -> dict[str, Any]:
    coverage, risk = ranking.risk_coverage()
    kept = np.unique(np.searchsorted(coverage, np.arange(1, CURVE_POINTS + 1) / CURVE_POINTS))
    return {
        "auroc": ranking.auroc(),
        "risk": np.column_stack([coverage, risk])[kept].tolist(),
        "reliability": np.column_stack(ranking.reliability()).tolist(),
    }


LIMITS = Limits(listed=10_000, size=12_000_000)
# The audit of a large repository starts with the neighbours of this many predictions.
AUDITED_FIRST = 300


def write(
    path: Path,
    state: RunState,
    observation: Observation,
    search: SearchOptions,
    unjudged: Sequence[Unjudged] = (),
) -> None:
    """Reports on n inputs. Without their previews, the training rows' are left out as well."""
    if not len(observation) and not unjudged:
        raise ArgumentError("There is nothing to report: the data holds no samples.")
    repository, detector, journal = state.repository, state.fitted, state.journal
    # A steering of its own keeps these inputs from counting among the run's latest.
    result, _ = build.judged(Steering(journal, detector), detector, observation)
    with muted():
        status = build.of_batch(repository, detector, journal, [observation])
    classes = replace(repository._classes, count=detector._scorer.classes.count)
    editor, audit = editor_of(repository, classes), None
    if len(repository) > 1:
        first = by_need(result, AUDITED_FIRST)
        shown = result.table.ids[first[~observation.blank[first]], :, : cards.COLUMNS]
        audit = PageAudit(repository, pd.unique(shown.ravel()), search)
    gallery = None
    whole, labels = with_unjudged(result, unjudged), observation.labels
    if (previews := whole._background.previews) is not None:
        gallery = Gallery(repository, previews)
    if labels is not None:
        labels = np.full(len(whole), UNKNOWN, labels.dtype)
        labels[whole.problem == ""] = observation.labels
    content = PageContent(whole, editor, labels, gallery, audit, LIMITS)
    data = content.data() | {"repository": repository._origin.revision}
    data["detector"] = detector._digest[:8]
    overview = summary(result, observation.outputs, observation.labels, editor)
    overview |= {"unjudged": len(unjudged), "status": status}
    pages.save(path, render(data, repository, overview))


def render(
    data: dict[str, Any], repository: Repository, overview: dict[str, Any] | None = None
) -> str:
    """The page for `data`. Without an `overview` it is the queue alone, for a notebook."""
    return pages.render(
        "report.html",
        data=data,
        json=pages.as_json(data),
        summary=overview,
        run=repository.path.resolve().name,
        metric=repository._origin.metric,
        training_rows=len(repository),
    )


# A notebook keeps every output in its file, so a display is much smaller than a report.
NOTEBOOK_LIMITS = Limits(listed=20, size=700_000)


def attached(result: Assessment, repository: Repository) -> Assessment:
    """`result`, able to show the training examples in `repository`."""
    background = replace(result._background, repository=repository, display=html)
    return replace(result, _background=background)


def exhibits(result: Assessment) -> tuple[Classes, Gallery]:
    """The classes and the samples. Previews are empty where none were made."""
    background = result._background
    repository, classes, previews = background.repository, background.classes, background.previews
    inputs = np.full(len(result), b"", object) if previews is None else previews
    if repository is not None:
        classes = replace(repository._classes, count=classes.count)
    return classes, Gallery(repository, inputs)


def html(result: Assessment) -> str:
    """A line of text, which survives where scripts do not, above the report's review queue."""
    line, repository = repr(result), result._background.repository
    if repository is None or not len(result):
        return f"<p>{line}</p>"
    classes, gallery = exhibits(result)
    editor = editor_of(repository, classes)
    if len(result) == 1 and result.problem[0]:
        line = result.problem[0]
    elif len(result) == 1:
        prediction, texts = result._answers.prediction[0], result._texts
        text = texts[0] if texts is not None and gallery.inputs[0] else None
        line = (
            f"The answer of {editor.who} is “{editor.task.title(prediction, text)}”, with an error "
            f"probability of {result.error_probability[0]:.1%}."
        )
        if editor.one_class:
            line += f" {cards.sentence(result.table, prediction, classes, editor.who)}"
    else:
        line += ". The most doubtful come first."
    content = PageContent(result, editor, None, gallery, None, NOTEBOOK_LIMITS)
    page = render(content.data(), repository)
    return (
        f'<p>{escape(line)}</p><iframe title="Evidence" sandbox="allow-scripts" '
        f'style="width: 100%; height: 720px; border: 0" srcdoc="{escape(page)}"></iframe>'
    )

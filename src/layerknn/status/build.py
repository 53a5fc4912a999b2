"""Puts a `Status` together, for one batch or for the journal."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from layerknn.core.observation import Observation
from layerknn.data.previews import is_text, read
from layerknn.detector.detector import Detector
from layerknn.detector.guarantees import Guarantees
from layerknn.journal.journal import Journal
from layerknn.journal.queue import Queue
from layerknn.learning import cursor
from layerknn.learning.refit import accepts_nothing
from layerknn.repository import Repository
from layerknn.status import advice, budgets, drift_explanation, drift_test, frames, groups
from layerknn.status import since as moments
from layerknn.status.changepoints import FALSE_ALARM_RATE
from layerknn.status.drift_test import Drift
from layerknn.status.facts import Facts
from layerknn.status.groups import EXAMPLES, MOST_INPUTS
from layerknn.status.history import History
from layerknn.status.result import BudgetStatus, Status
from layerknn.status.watch import DriftWatch

NEW_DETECTOR = (
    "The detector is new and has judged no input yet, so it has found no drift. The figures are "
    "from before it came into use."
)


def of_batch(
    folder: Repository,
    detector: Detector,
    blocks: Iterable[Observation],
) -> Status:
    """`blocks` have the vectors of `groups.layers_of`."""
    watch, parts, void = DriftWatch(detector), [], False
    random, strange = np.random.default_rng(0), list[_Strange]()
    for seen in blocks:
        result, void = detector._assess(seen), seen.table._origin != detector._scorer.origin
        watch.add(result)
        parts.append(Facts.of_batch(result, seen.labels))
        rows = np.flatnonzero(parts[-1].unfamiliar)
        vectors = {x: groups.narrowed(seen.vectors[x][rows]) for x in groups.layers_of(folder)}
        for place, (row, name) in enumerate(zip(rows, seen.ids[rows].tolist(), strict=True)):
            own = {layer: values[place].copy() for layer, values in vectors.items()}
            preview = b"" if seen.previews is None else seen.previews[row]
            strange.append(_Strange(random.random(), name, result.prediction[row], own, preview))
        strange = sorted(strange, key=lambda x: x.lot)[:MOST_INPUTS]

    facts, drift, names = Facts.joined(parts), watch.found(), folder.class_names
    among = len(facts) * len(strange) / max(facts.unfamiliar.sum(), 1)
    vectors = {x: np.array([one.vectors[x] for one in strange]) for x in groups.layers_of(folder)}
    predicted = np.array([one.prediction for one in strange], int)
    found = groups.find(folder, vectors, predicted, among, watch.reference, bool(drift))
    previews = [[bytes(strange[x].preview) for x in group.members[:EXAMPLES]] for group in found]
    texts = [[str(read(one)) for one in x if one and is_text(one)] for x in previews]
    asked = Guarantees() if void else detector._policy.asked
    verdicts = [claim.status(claim.of_batch(), names) for claim in budgets.claims(asked, facts)]
    budget = budgets.together([x.verdict for x in verdicts])
    status = _status(
        folder,
        detector,
        facts,
        drift,
        verdicts,
        partial(frames.of_batch, facts, _fitted_on(detector), bool(drift), budget),
        source="batch",
        unfamiliar=groups.frame(found, [one.id for one in strange], texts, names),
        previews=tuple(map(tuple, previews)),
    )
    return replace(status, advice=tuple(advice.of(status, detector, void)))


def of_journal(
    folder: Repository, detector: Detector, journal: Journal, since: Any = None
) -> Status:
    """It needs no model. Without `since`, the period begins at the last fresh start."""
    moment = -math.inf if since is None else moments.seconds(since)
    history, names = History(folder, detector, journal), folder.class_names
    facts, end = history.facts, len(history.facts)
    first = int(np.append(facts.time >= moment, True).argmax())
    start = history.start_before(end) if since is None else first
    drift = history.present_drift(first)
    verdicts = []
    for claim, verdict in zip(history.claims, history.present(drift, first), strict=True):
        began = history.moment(verdict.start) if start != verdict.start < end else None
        verdicts.append(claim.status(verdict.word, names, verdict.start, began))
    period, size = facts[start:], _fitted_on(detector)
    own = period.detector == history.current
    status = _status(
        folder,
        detector,
        period,
        drift,
        verdicts,
        partial(frames.by_day, history, first, size),
        source="journal",
        since=history.moment(start) if len(period) else None,
        until=history.moment(end - 1) if len(period) else None,
        drift_since=history.moment(drift.onset.likely) if drift else None,
        spot_checks=int((period.spot | period.waiting).sum()),
        unanswered=int((period.spot & ~period.answered | period.waiting).sum()),
        **_unfamiliar(history, max(start, drift.onset.likely if drift else 0), bool(drift)),
    )
    outdated = int((period.detector[own.argmax() :] < history.current).sum()) if own.any() else 0
    said = list(advice.of(status, detector, history.void, outdated, int(period.waiting.sum())))
    if drift and drift.onset.likely > start:
        lately = facts[drift.onset.likely :].error_rate(size, drifted=True)
        said[0] += f" Since the drift began, the model's own error rate is {lately}."
    if len(period) and not own.any():
        said.insert(0, NEW_DETECTOR)
    return replace(status, advice=tuple(said))


def changed_at(folder: Repository, detector: Detector, journal: Journal) -> int | None:
    """After drift or a rise of the errors, the first record that surely belongs to the new state.

    It does not wait for a budget to be proved broken. A daily `learn` would otherwise mix old spot
    checks with new ones, and stay a little over the budget for weeks without any alert.
    """
    history = History(folder, detector, journal)
    drift = history.present_drift()
    onsets = [x.onset for x in [drift, *history.present(drift)] if x and x.onset]
    onsets = onsets or [
        x for claim in history.claims if (x := claim.risen_from(history.fresh_starts[-1]))
    ]
    if not onsets and accepts_nothing(detector):
        # No accepted answer can show a rise now, and spot checks from before it would pass a proof.
        since = int(history.facts.call.searchsorted(cursor.start_of(folder, journal)[0]))
        onset = budgets.model_worse_from(history.facts, max(since, history.fresh_starts[-1]))
        onsets = [onset] if onset else []
    return int(history.facts.call[max(onset.sure for onset in onsets)]) if onsets else None


@dataclass(frozen=True, eq=False)
class _Strange:
    """An unfamiliar input of a batch. Those with the lowest `lot` are a random sample."""

    lot: float
    id: Any
    prediction: int
    vectors: dict[str, np.ndarray]
    preview: Any


def _status(
    folder: Repository,
    detector: Detector,
    facts: Facts,
    drift: Drift | None,
    verdicts: Sequence[BudgetStatus],
    by_day: Callable[[], Any],
    **more: Any,
) -> Status:
    reference, names, drifted = drift_test.reference_of(detector), folder.class_names, bool(drift)
    where, size = (
        drift_explanation.of(drift, reference, detector.layers, names),
        _fitted_on(detector),
    )
    by_class = partial(frames.by_class, facts, size, drifted, where.classes, names)
    return Status(
        inputs=len(facts),
        drift=drifted,
        false_alarm_rate=FALSE_ALARM_RATE,
        drift_layers=where.layers,
        drift_classes=tuple(budgets.name_of(index, names) for index in where.classes),
        drift_signs=where.signs,
        budget=budgets.together([x.verdict for x in verdicts]),
        budgets=tuple(verdicts),
        error_rate=facts.error_rate(size, drifted),
        accepted_error_rate=facts.accepted_error_rate(size, drifted),
        review_share=float(1 - facts.accepted.mean()) if len(facts) else math.nan,
        _frames={"day": by_day, "class": by_class},
        **more,
    )


def _fitted_on(detector: Detector) -> int:
    return detector._scorer.fitted_samples or drift_test.reference_of(detector).size


def _unfamiliar(history: History, start: int, drifted: bool) -> dict[str, Any]:
    """The groups among the latest inputs. An accepted one would give a spot check away."""
    folder, journal, facts = history.folder, history.journal, history.facts[start:]
    rows = np.flatnonzero(facts.unfamiliar & ~facts.accepted & (facts.prediction >= 0))
    among = len(facts) - (rows[-MOST_INPUTS] if len(rows) > MOST_INPUTS else 0)
    rows = rows[-MOST_INPUTS:]
    numbers, vectors = journal.vectors(facts.number[rows].tolist())
    rows = rows[facts.number[rows].argsort()]
    predicted = facts.prediction[rows[np.isin(facts.number[rows], numbers)]]
    vectors = {x: groups.narrowed(vectors[x]) for x in groups.layers_of(folder) if len(numbers)}
    reference = drift_test.reference_of(history.detector)
    found = groups.find(folder, vectors, predicted, among, reference, drifted)
    records = [numbers[group.members].tolist() for group in found]
    items = [Queue(journal).items(x[:EXAMPLES], evidence=False) for x in records]
    ids = journal.ids([number for x in records for number in x])
    texts = [[x.source for x in group if x.source] for group in items]
    frame = groups.frame(found, [ids.get(x) for x in numbers.tolist()], texts, folder.class_names)
    return {
        "unfamiliar": frame.assign(records=np.fromiter(records, object)),
        "previews": tuple(tuple(x.preview for x in group) for group in items),
    }

"""Puts a `Status` together, for one batch or for the journal, with advice in plain words."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from layerknn.core.observation import Observation, Unjudged
from layerknn.core.wording import counted
from layerknn.data.previews import is_text, read
from layerknn.detector.assessment import with_unjudged
from layerknn.detector.detector import Detector
from layerknn.detector.guarantees import Guarantees
from layerknn.journal.journal import Journal
from layerknn.journal.queue import Queue
from layerknn.repository import Repository
from layerknn.status import budgets, groups
from layerknn.status import drift as drift_test
from layerknn.status.changepoints import FALSE_ALARM_RATE
from layerknn.status.drift import Drift, DriftWatch
from layerknn.status.groups import EXAMPLES, MOST_INPUTS
from layerknn.status.history import History, Period, by_class, by_day, seconds, single_day
from layerknn.status.rates import Verdicts
from layerknn.status.result import BROKEN, KEPT, UNPROVEN, BudgetStatus, Status

NEW_DETECTOR = (
    "The detector is new and has judged no input yet, so it has found no drift. The figures are "
    "from before it came into use."
)


def of_batch(
    repository: Repository,
    detector: Detector,
    blocks: Iterable[Observation],
    unjudged: Sequence[Unjudged] = (),
) -> Status:
    """The status of one batch, whose `blocks` have the vectors of `groups.layers_of`.

    `unjudged` is read once all blocks have been.
    """
    watch, parts, void = DriftWatch(detector), [], False
    random, strange = np.random.default_rng(0), list[_Strange]()
    for observation in blocks:
        result, void = (
            detector._assess(observation),
            observation.table._origin != detector._scorer.origin,
        )
        watch.add(result)
        parts.append(Verdicts.of_batch(result, observation.labels))
        rows = np.flatnonzero(parts[-1].unfamiliar)
        vectors = {
            x: groups.narrowed(observation.vectors[x][rows]) for x in groups.layers_of(repository)
        }
        for place, (row, name) in enumerate(zip(rows, observation.ids[rows].tolist(), strict=True)):
            own = {layer: values[place].copy() for layer, values in vectors.items()}
            preview = b"" if observation.previews is None else observation.previews[row]
            strange.append(_Strange(random.random(), name, result.prediction[row], own, preview))
        strange = sorted(strange, key=lambda x: x.lot)[:MOST_INPUTS]

    # Only their number counts, so they may go last.
    others = [replace(x, position=place) for place, x in enumerate(unjudged)]
    parts.append(Verdicts.of_batch(with_unjudged(result[:0], others), None))
    verdicts, drift, classes = Verdicts.joined(parts), watch.found(), repository._classes
    among = len(verdicts) * len(strange) / max(verdicts.unfamiliar.sum(), 1)
    vectors = {
        x: np.array([one.vectors[x] for one in strange]) for x in groups.layers_of(repository)
    }
    predicted = np.array([one.prediction for one in strange], int)
    found = groups.find(repository, vectors, predicted, among, watch.reference, bool(drift))
    previews = [[bytes(strange[x].preview) for x in group.members[:EXAMPLES]] for group in found]
    texts = [[str(read(one)) for one in x if one and is_text(one)] for x in previews]
    guarantees = Guarantees() if void else detector._policy.asked
    statuses = [
        test.status(test.of_batch(), classes) for test in budgets.budget_tests(guarantees, verdicts)
    ]
    budget = budgets.together([x.verdict for x in statuses])
    status = _status(
        repository,
        detector,
        verdicts,
        drift,
        statuses,
        partial(single_day, verdicts, _fitted_on(detector), bool(drift), budget),
        source="batch",
        unfamiliar=groups.frame(found, [one.id for one in strange], texts, classes),
        previews=tuple(map(tuple, previews)),
    )
    return replace(status, advice=(*advice(status, detector, void), *_unjudged(verdicts)))


def of_journal(
    repository: Repository, detector: Detector, journal: Journal, period: Period, since: Any = None
) -> Status:
    """The status of a journal's snapshot. Without `since`, it begins at the last fresh start."""
    moment = -math.inf if since is None else seconds(since)
    history, classes = History(repository, detector, journal, period), repository._classes
    verdicts, end = history.verdicts, len(history.verdicts)
    first = int(np.append(verdicts.time >= moment, True).argmax())
    start = history.start_before(end) if since is None else first
    drift = history.present_drift(first)
    statuses = []
    for test, verdict in zip(history.tests, history.present(drift, first), strict=True):
        began = history.moment(verdict.start) if start != verdict.start < end else None
        statuses.append(test.status(verdict.word, classes, verdict.start, began))
    shown, size = verdicts[start:], _fitted_on(detector)
    own = shown.detector == history.current
    status = _status(
        repository,
        detector,
        shown,
        drift,
        statuses,
        partial(by_day, history, first, size),
        source="journal",
        since=history.moment(start) if len(shown) else None,
        until=history.moment(end - 1) if len(shown) else None,
        drift_since=history.moment(drift.onset.likely) if drift else None,
        spot_checks=int((shown.spot | shown.waiting).sum()),
        unanswered=int((shown.spot & ~shown.answered | shown.waiting).sum()),
        **_unfamiliar(history, max(start, drift.onset.likely if drift else 0), bool(drift)),
    )
    outdated = int((shown.detector[own.argmax() :] < history.current).sum()) if own.any() else 0
    sentences = list(advice(status, detector, history.void, outdated, int(shown.waiting.sum())))
    if drift and drift.onset.likely > start:
        lately = verdicts[drift.onset.likely :].error_rate(size, drifted=True)
        sentences[0] += f" Since the drift began, the model's own error rate is {lately}."
    if len(shown) and not own.any():
        sentences.insert(0, NEW_DETECTOR)
    return replace(status, advice=(*sentences, *_unjudged(shown)))


@dataclass(frozen=True, eq=False)
class _Strange:
    """An unfamiliar input of a batch. Those with the lowest `lot` are a random sample."""

    lot: float
    id: Any
    prediction: int
    vectors: dict[str, np.ndarray]
    preview: Any


def _status(
    repository: Repository,
    detector: Detector,
    verdicts: Verdicts,
    drift: Drift | None,
    statuses: Sequence[BudgetStatus],
    days: Callable[[], Any],
    **more: Any,
) -> Status:
    reference, classes, drifted = (
        drift_test.reference_of(detector),
        repository._classes,
        bool(drift),
    )
    where = drift_test.explained(drift, reference, detector.layers, classes)
    size = _fitted_on(detector)
    return Status(
        inputs=len(verdicts),
        drift=drifted,
        false_alarm_rate=FALSE_ALARM_RATE,
        drift_layers=where.layers,
        drift_classes=tuple(map(classes.name, where.classes)),
        drift_signs=where.signs,
        budget=budgets.together([x.verdict for x in statuses]),
        budgets=tuple(statuses),
        error_rate=verdicts.error_rate(size, drifted),
        accepted_error_rate=verdicts.accepted_error_rate(size, drifted),
        review_share=float(1 - verdicts.accepted.mean()) if len(verdicts) else math.nan,
        _frames={
            "day": days,
            "class": partial(by_class, verdicts, size, drifted, where.classes, classes),
        },
        **more,
    )


def _unjudged(verdicts: Verdicts) -> Iterator[str]:
    if count := int((~verdicts.judged).sum()):
        yield (
            f"{counted(count, 'input')} could not be judged. Such inputs count as needing review, "
            'and take no part in drift or error rates. The column "problem" says why.'
        )


def _fitted_on(detector: Detector) -> int:
    return detector._scorer.fitted_samples or drift_test.reference_of(detector).size


def _unfamiliar(history: History, start: int, drifted: bool) -> dict[str, Any]:
    """The groups among the latest inputs. An accepted one would give a spot check away."""
    repository, journal, verdicts = history.repository, history.journal, history.verdicts[start:]
    rows = np.flatnonzero(verdicts.unfamiliar & ~verdicts.accepted & (verdicts.prediction >= 0))
    among = len(verdicts) - (rows[-MOST_INPUTS] if len(rows) > MOST_INPUTS else 0)
    rows = rows[-MOST_INPUTS:]
    numbers, vectors = journal.vectors(verdicts.number[rows].tolist())
    rows = rows[verdicts.number[rows].argsort()]
    predicted = verdicts.prediction[rows[np.isin(verdicts.number[rows], numbers)]]
    vectors = {x: groups.narrowed(vectors[x]) for x in groups.layers_of(repository) if len(numbers)}
    reference = drift_test.reference_of(history.detector)
    found = groups.find(repository, vectors, predicted, among, reference, drifted)
    records = [numbers[group.members].tolist() for group in found]
    items = [Queue(journal).items(x[:EXAMPLES], evidence=False) for x in records]
    ids = journal.ids([number for x in records for number in x])
    texts = [[x.source for x in group if x.source] for group in items]
    frame = groups.frame(found, [ids.get(x) for x in numbers.tolist()], texts, repository._classes)
    return {
        "unfamiliar": frame.assign(records=np.fromiter(records, object)),
        "previews": tuple(tuple(x.preview for x in group) for group in items),
    }


# A group is worth a word of advice from this many times its expected size.
STRIKING = 3


def advice(
    status: Status, detector: Detector, void: bool, outdated: int = 0, open_: int = 0
) -> Iterator[str]:
    """What to do next, the most urgent first.

    Args:
        void: Whether the stored rows have changed since the detector was calibrated.
        outdated: How many inputs an older detector has judged since the current one began.
        open_: How many spot checks wait for their turn.
    """
    journal, budget = status.source == "journal", detector._policy.budget
    if void:
        yield (
            "The stored rows or the search mode have changed since the detector was calibrated. So "
            "its guarantees are void, and drift may be reported that is none. Calibrate it again."
        )
    if not status.inputs:
        yield (
            "No inputs were recorded in this period. Run assess with its record option."
            if journal
            else "The batch is empty."
        )
    yield from _alerts(status, open_)
    groups = status.unfamiliar
    if len(striking := groups[groups["size"] >= STRIKING * groups["expected"].clip(2)]):
        yield (
            f"Look at the group of {striking['size'].iloc[0]:,} unfamiliar inputs. If they belong "
            'to none of the classes, answer them with "none of these" and run learn, so that '
            "later ones are caught."
        )
    if outdated:
        yield (
            f"An older detector has judged {counted(outdated, 'input')} since this one came into "
            "use. Reload the process that still uses it."
        )
    if budget is None:
        yield "The detector has no budget. To set one, calibrate it with a maximum risk."
    elif budget.threshold is None:
        yield _waiting(budget.missing, open_)
    elif status.inputs and not void:
        yield from _unproven(status, 1 - budget.confidence_level, open_)
    if detector._policy.drift is None:
        yield (
            "This detector has no drift reference, as those of release 1 have not. So drift is "
            "read only from its scores, which misses more and cannot name layers or classes. "
            "Calibrate or fit it again to add one."
        )
    if status.budget == KEPT and not status.drift:
        yield "The budget is kept." + (" Keep answering spot checks." if journal else "")


def _learn(open_: int) -> str:
    return "Work through the queue and run learn" if open_ else "Run learn"


def _waiting(missing: int, open_: int) -> str:
    """`missing` dates from the making of the detector, so later answers may have made up for it."""
    cause = "The detector accepts nothing, because its budget is not proved."
    lacked = f"about {counted(missing, 'spot check')}" if missing else "spot checks"
    cause += f" When it was made, it lacked {lacked}."
    remedy = _learn(open_) if open_ else "Once more are answered, run learn"
    return (
        f"{cause} {remedy}, which says if any are still missing. Or calibrate the detector on more "
        "labelled data."
    )


def _alerts(status: Status, open_: int) -> Iterator[str]:
    journal = status.source == "journal"
    if status.budget == BROKEN:
        remedy = _learn(open_) if journal else "Record such inputs, review them, and run learn"
        yield f"Do not rely on accepted answers: the budget is broken. {remedy}."
    elif status.drift and status.budget == KEPT:
        remedy = "Run learn" if journal else "Calibrate on such data"
        yield f"The inputs have drifted, but the budget is kept. {remedy} to end the alarm."
    elif status.drift:
        remedy = "Raise the share of spot checks" if journal else "Record them with spot checks"
        remedy = f"Only labels can tell. {remedy}, answer those, and run learn."
        if journal and status.budgets and (open_ or any(x.labels for x in status.budgets)):
            remedy = (
                f"{_learn(open_)}. It proves the budget again on the spot checks since the drift, "
                "or accepts nothing until it can. A higher share of spot checks gets there sooner."
            )
        yield (
            "The inputs have drifted, so there may be more errors than expected, also among "
            f"accepted answers. {remedy}"
        )


def _unproven(status: Status, kept_alpha: float, open_: int) -> Iterator[str]:
    unproven = [budget for budget in status.budgets if budget.verdict == UNPROVEN]
    if status.budget != UNPROVEN or not unproven:
        return
    if status.source == "batch":
        if status.error_rate.labelled:
            yield "These labels neither prove nor disprove the budget. More of them may."
        elif not status.drift:
            yield (
                "No drift was found. A change in what the labels mean would not show as drift, so "
                "only labels can prove that the budget is kept."
            )
        return
    if not status.spot_checks:
        yield "No spot checks were drawn, and only they can prove the budget. Record with some."
        return
    if over := any(x.errors > x.limit * x.labels for x in unproven):
        yield "The spot checks have more errors than the budget allows, but are too few to be sure."
    if skipped := max(budget.unanswered for budget in unproven):
        yield (
            f"Reviewers passed over {counted(skipped, 'spot check')} of accepted answers. These "
            "may be the hard ones, so they count as errors until they are answered."
        )
    needed = [budgets.labels_needed(x.errors, x.labels, x.limit, kept_alpha) or 0 for x in unproven]
    clear = not (skipped or over or status.drift)
    # Alone, "unknown" seems to contradict `fit` and `learn`, which call the budget proven.
    calm = "The budget was proved on the calibration data, and no drift was found."
    if clear and all(needed):
        overall = all(x.kind == "max_risk" for x in unproven)
        about = counted(int(float(f"{max(needed):.2g}")), "more spot check")
        covered = "accepted answers" if overall else "the answers that it covers"
        yield f"{calm} Confirming it on recorded inputs will take about {about} of {covered}."
    elif clear:
        yield f"{calm} The errors are too close to it for spot checks to confirm it."
    if open_:
        yield f"Work through the queue, which has {counted(open_, 'spot check')} among its items."

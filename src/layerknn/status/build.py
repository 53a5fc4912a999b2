"""Puts a `Status` together, for one batch or for the journal."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np

from layerknn.core.classes import Classes
from layerknn.core.errors import ArgumentError, closest
from layerknn.core.keys import by_key
from layerknn.core.observation import Observation, Unjudged
from layerknn.core.wording import command, counted
from layerknn.data.side_data import segment_names
from layerknn.data.times import beginning
from layerknn.detector.assessment import Assessment, with_unjudged
from layerknn.detector.detector import Detector
from layerknn.detector.drift_reference import unfamiliar
from layerknn.detector.guarantees import Guarantees, clauses
from layerknn.journal import latest, legend, segments
from layerknn.journal.journal import FILE, Journal, Records
from layerknn.journal.schema import VERDICT
from layerknn.repository import Repository
from layerknn.status import advice, agreement, frames, groups, present
from layerknn.status import drift as drift_test
from layerknn.status.account import (
    SEGMENTS_SHARE,
    Account,
    Ledger,
    batch_verdict,
    broken_segments,
    ledgers,
    segment_alpha,
    together,
)
from layerknn.status.changepoints import FALSE_ALARM_RATE
from layerknn.status.drift import Drift
from layerknn.status.history import DriftWatch, History
from layerknn.status.rates import Verdicts
from layerknn.status.result import BROKEN, UNPROVEN, BudgetStatus, Status
from layerknn.status.steering import Course, Steered, Steering, forerunners

_NO_REFERENCE = (
    "This detector has no drift reference, as those of release 1 have not. So drift is read only "
    "from its scores, which misses more and cannot name layers or classes. Calibrate or fit it "
    "again to add one."
)


def judged(
    steering: Steering, detector: Detector, observation: Observation
) -> tuple[Assessment, Steered]:
    """What `assess` would say. The inputs then count among the latest ones of `steering`."""
    result = detector._assess(observation)
    steered = steering.steered(result, observation.segment_names)
    return replace(result, accepted=steered.accepted), steered


def of_batch(
    repository: Repository,
    detector: Detector,
    journal: Journal,
    blocks: Iterable[Observation],
    unjudged: Sequence[Unjudged] = (),
) -> Status:
    """The status of one batch, as `assess` would judge it now.

    Groups are looked for if the `blocks` have the vectors of `groups.layers_of`. `unjudged` is read
    once all blocks have been.
    """
    watch = DriftWatch(detector, journal)
    parts, void, numbers = [], False, {"": segments.NONE}
    steering = Steering(journal, detector, forerunners(repository, detector))
    random, codes = np.random.default_rng(0), legend.empty(repository._classes)
    strange, sample = list[groups.Stranger](), list[tuple[float, Any]]()
    for observation in blocks:
        result, steered = judged(steering, detector, observation)
        void = observation.table._origin != detector._scorer.origin
        watch.add(result)
        own = np.array(
            [numbers.setdefault(x, len(numbers)) for x in observation.segment_names], int
        )
        parts.append(Verdicts.of_batch(result, observation.labels, codes, own))
        found = groups.strangers(repository, observation, result, random)
        strange = sorted([*strange, *found], key=lambda x: x.lot)[: groups.MOST_INPUTS]
        if observation.previews is not None:
            # The inputs of a surplus show best what has changed.
            lots = random.random(len(result)) - steered.surplus
            sample += zip(lots.tolist(), observation.previews, strict=True)
            sample = sorted(sample, key=lambda x: x[0])[: drift_test.COLUMN_SAMPLE // 2]

    # Only their number counts, so they may go last.
    others = [replace(x, position=place) for place, x in enumerate(unjudged)]
    parts.append(Verdicts.of_batch(with_unjudged(result[:0], others), None, codes))
    verdicts, drift, classes = Verdicts.joined(parts), watch.found(), repository._classes
    asked, names = detector._policy.asked, dict(enumerate(numbers))
    alpha = FALSE_ALARM_RATE * (1 - SEGMENTS_SHARE * (len(names) > 1))
    statuses = _of_labels(asked, verdicts, classes, alpha, void)

    def verdict(_: int, rows: np.ndarray) -> str:
        own = FALSE_ALARM_RATE * SEGMENTS_SHARE / len(names) if len(names) > 1 else alpha
        return _together(_of_labels(asked, verdicts[rows], classes, own, void))

    by_segment = by_key(verdicts.segment) if len(names) > 1 else ()
    count, now = int(verdicts.judged.sum()), None
    if (budget := detector._policy.budget) is not None:
        usual = 1 - (budget.review_share or 0)
        shares = float(verdicts.accepted.sum() / count) if count else usual, usual
        now = present.described(steering.course, void, *shares, count, True, steered, numbers)
    status = _status(
        repository,
        detector,
        verdicts,
        drift,
        bool(drift),
        [bytes(preview) for _, preview in sample] if drift else [],
        statuses,
        [names[number] for number, rows in by_segment if verdict(number, rows) == BROKEN],
        day=partial(
            frames.single_day, verdicts, _fitted_on(detector), bool(drift), _together(statuses)
        ),
        segments=partial(frames.by_segment, verdicts, names, verdict, bool(drift)),
        source="batch",
        now=now,
        drift_tested=count >= present.LEAST_INPUTS,
        **groups.of_batch(repository, strange, verdicts, watch.reference, bool(drift)),
    )
    return advice.worded(status, void, _commands(repository, journal), _notes(detector, verdicts))


def of_journal(
    repository: Repository,
    detector: Detector,
    journal: Journal,
    learnt: int,
    since: Any = None,
    segment: Any = None,
) -> Status:
    """The status of a journal's snapshot, whose changes up to `learnt` have been learnt."""
    classes, asked = repository._classes, detector._policy.asked
    void = detector._is_void(repository._origin)
    names = latest.segment_names(journal)
    segment = None if segment is None else str(segment_names([segment], lambda _: "segment")[0])
    number = None if segment is None else _segment_number(segment, names)
    history = History(detector, journal, None if since is None else beginning(since))
    records, evidence, verdicts = history.records, history.evidence, history.verdicts
    course = Course.of(journal, detector, evidence.accounted)
    alike = journal.numbers_of([detector._digest, *forerunners(repository, detector)])
    newest = latest.verdicts(journal, latest.position(journal)[1], present.EARLIER)
    alpha = FALSE_ALARM_RATE * (1 - SEGMENTS_SHARE)
    if number is not None:
        rows = np.flatnonzero(verdicts.segment == number)
        evidence, verdicts, alpha = evidence[rows], verdicts[rows], segment_alpha(number)
        newest = newest[newest["segment"] == number]
    lap = history.last_lap
    drift, overall = lap.found.get(len(history)), ledgers(asked, evidence, alpha)
    changed = drift.onset.sure if drift else 0

    def verdict(number: int, rows: np.ndarray) -> str:
        own = ledgers(asked, evidence[rows], segment_alpha(number) if len(names) > 1 else alpha)
        return _together([_of_ledger(x, history, classes, changed, void) for x in own])

    began = drift.onset.likely if drift else max((end for _, end in lap.learnt), default=0)
    times, (waiting, unlearnt) = evidence.records["time"], journal.work(learnt)
    status = _status(
        repository,
        detector,
        verdicts,
        drift,
        bool(drift or lap.learnt or (segment is not None and verdicts.unchecked)),
        journal.thumbnails(_telling(records[began:])) if drift else [],
        [_of_ledger(x, history, classes, changed, void) for x in overall],
        [names[x] for x in broken_segments(asked, evidence)]
        if len(names) > 1 and number is None
        else [],
        day=partial(frames.by_day, history, evidence.positions, _fitted_on(detector), alpha),
        segments=partial(frames.by_segment, verdicts, names, verdict, bool(drift)),
        source="journal",
        segment=segment,
        now=present.of_journal(course, void, newest, journal, alike, names, segment),
        past=tuple(_past(history, overall, classes)),
        since=datetime.fromtimestamp(times.min()).astimezone() if len(times) else None,
        until=datetime.fromtimestamp(times.max()).astimezone() if len(times) else None,
        drift_tested=lap.tested >= present.LEAST_INPUTS and not void,
        drift_since=history.moment(began) if drift else None,
        spot_checks=int(verdicts.drawn.sum()),
        unanswered=int((verdicts.drawn & ~verdicts.answered).sum()),
        open_items=waiting,
        unlearnt=unlearnt,
        agreement=agreement.of_journal(journal, classes, asked.max_risk),
        **groups.of_journal(repository, history, evidence, verdicts, began, bool(drift)),
    )
    notes = [*present.saving(course, classes, newest), *_outdated(newest, history.current)]
    if status.broken_segments and not asked.by_segment:
        notes.append(
            "The thresholds hold the budget over all inputs together. To have assess hold it "
            "within each segment, calibrate by segment on fresh labelled data."
        )
    notes += _notes(detector, verdicts)
    return advice.worded(status, void, _commands(repository, journal), notes)


def _status(
    repository: Repository,
    detector: Detector,
    verdicts: Verdicts,
    drift: Drift | None,
    unusual: bool,
    sample: Sequence[bytes],
    statuses: Sequence[BudgetStatus],
    broken: Sequence[str],
    day: Any,
    segments: Any,
    **more: Any,
) -> Status:
    """The doubts of `unusual` inputs may be far off. `sample` has previews of drifted ones."""
    classes, size = repository._classes, _fitted_on(detector)
    where = drift_test.explained(drift, detector.layers, classes)
    changed = drift_test.changed_columns(repository, sample)
    promised = broken and detector._policy.asked.by_segment
    return Status(
        inputs=len(verdicts),
        drift=bool(drift),
        false_alarm_rate=FALSE_ALARM_RATE,
        drift_layers=where.layers,
        drift_classes=tuple(map(classes.name, where.classes)),
        drift_columns=tuple(changed),
        drift_signs=(*changed.values(), *where.signs),
        budget=BROKEN if promised else _together(statuses),
        budgets=tuple(statuses),
        broken_segments=tuple(broken),
        error_rate=verdicts.error_rate(size, unusual),
        accepted_error_rate=verdicts.accepted_error_rate(size, unusual),
        review_share=float(1 - verdicts.accepted.mean()) if len(verdicts) else math.nan,
        _task=classes.task,
        _segmented=bool(verdicts.segment.any()),
        asked_share=float(verdicts.asked.sum() / max(len(verdicts), 1)),
        settled_share=float((verdicts.asked & verdicts.accepted).sum() / max(len(verdicts), 1)),
        _frames={
            "day": day,
            "class": partial(frames.by_class, verdicts, size, unusual, where.classes, classes),
            "segment": segments,
        },
        **more,
    )


def _together(statuses: Sequence[BudgetStatus]) -> str:
    return together([x.verdict for x in statuses])


def _of_labels(
    asked: Guarantees, verdicts: Verdicts, classes: Classes, alpha: float, void: bool
) -> list[BudgetStatus]:
    """The budgets of a batch. They share the false alarms, and "kept" takes them all."""
    known, found = verdicts[verdicts.answered], []
    served = np.zeros(len(known), VERDICT)
    served["accepted"], served["answer"] = known.accepted, known.answer
    records = Records(served, known.label, ~known.answered, known.legend)
    for clause in (every := clauses(asked)):
        excess = Account(clause, records, np.full(len(known), clause.limit)).excess()
        counts = int((excess > 0).sum()), int(np.count_nonzero(excess))
        alphas = alpha / len(every), 1 - asked.confidence_level
        word = UNPROVEN if void else batch_verdict(*counts, clause.limit, *alphas)
        names = tuple(map(classes.name, clause.classes))
        found.append(BudgetStatus(clause.kind, names, clause.limit, word, *counts, 0))
    return [replace(x, confidence_level=asked.confidence_level, _task=classes.task) for x in found]


def _of_ledger(
    ledger: Ledger, history: History, classes: Classes, changed: int, void: bool
) -> BudgetStatus:
    """The inputs have `changed` by that position, if it is not 0."""
    asked, (kind, members, limit) = history.detector._policy.asked, ledger.clause
    promise, standing = ledger.promise(asked.alpha), ledger.standing
    word = ledger.verdict(promise, asked.alpha, changed)
    errors, labels, unanswered, late = ledger.counts(standing.began if standing else 0)
    return BudgetStatus(
        kind=kind,
        classes=tuple(map(classes.name, members)),
        limit=limit,
        verdict=UNPROVEN if void and not standing else word,
        errors=errors,
        labels=labels,
        unanswered=unanswered,
        since=history.moment(standing.began) if standing else None,
        late=late,
        rising=ledger.rising,
        covered=promise.covered,
        uncovered=promise.uncovered,
        allowance=math.ceil(max(promise.allowance - 1e-6, 0)),
        overrun=math.floor(max(promise.overrun + 1e-6, 0)),
        confidence_level=asked.confidence_level,
        _task=classes.task,
    )


def _segment_number(segment: str, names: Mapping[int, str]) -> int:
    numbers = {name: number for number, name in names.items()}
    if segment not in numbers:
        known = closest(segment, filter(None, numbers))
        remedy = f"The most similar are {known}." if known else "No input was recorded with one."
        raise ArgumentError(f'The journal has no segment "{segment:.100}". {remedy}')
    return numbers[segment]


def _past(history: History, ledgers: Sequence[Ledger], classes: Classes) -> Iterator[str]:
    spans = [
        (*x, "The inputs drifted", ", and that has been learnt") for x in history.last_lap.learnt
    ]
    for ledger in ledgers:
        members = ledger.clause.classes
        what = f"The budget{f' for {classes.phrase(members)}' if members else ''} was broken"
        spans += [(x.began, x.ended, what, "") for x in ledger.breaks if x.ended]
    for first, end, what, outcome in sorted(spans)[-5:]:
        began, ended = (f"{history.moment(x):%Y-%m-%d}" for x in (first, end - 1))
        when = f"on {began}" if began == ended else f"from about {began} to {ended}"
        yield f"{what} {when}{outcome}."


def _telling(records: Records) -> list[int]:
    """The numbers of the items that show best how the inputs have changed."""
    chosen = records["spot_check"] | (records["surplus"] > 0.5)
    if chosen.sum() < present.LEAST_INPUTS:
        chosen |= unfamiliar(records["ood_p_value"])
    return records["number"][chosen][-drift_test.COLUMN_SAMPLE :].tolist()


def _outdated(newest: np.ndarray, current: int | None) -> Iterator[str]:
    judges = newest["detector"][: np.flatnonzero(newest["detector"] == current).max(initial=0)]
    if count := int((judges < (current or 0)).sum()):
        yield (
            f"An older detector has judged {counted(count, 'input')} since this one came into "
            "use. Reload the process that still uses it."
        )


def _notes(detector: Detector, verdicts: Verdicts) -> Iterator[str]:
    if detector._policy.drift is None:
        yield _NO_REFERENCE
    if count := int((~verdicts.judged).sum()):
        yield (
            f"{counted(count, 'input')} could not be judged. Such inputs count as needing review, "
            'and take no part in drift or error rates. The column "problem" says why.'
        )


def _commands(repository: Repository, journal: Journal) -> dict[str, str]:
    elsewhere = None if journal.path == repository.path / FILE else journal.path
    return {x: command(x, repository.path, journal=elsewhere) for x in ("review", "learn")}


def _fitted_on(detector: Detector) -> int:
    return detector._scorer.fitted_samples or drift_test.reference_of(detector).size

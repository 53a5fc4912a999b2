"""Fits a run's detector: on held-out data, or on the very data that the run is built from."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from layerknn.core.errors import ArgumentError, Either, Option, warn
from layerknn.core.observation import Observation, concatenate, joined
from layerknn.core.outputs import Activations
from layerknn.core.wording import flag
from layerknn.data.batches import Batch
from layerknn.data.side_data import (
    NO_SIDE_SOURCE,
    Column,
    SideData,
    SideSource,
    is_several,
)
from layerknn.detector import admission, cascade, repeats
from layerknn.detector.detector import Detector, fit_and_calibrate
from layerknn.detector.examples import examples_of, observed
from layerknn.detector.guarantees import Guarantees
from layerknn.detector.scorer import LEAST_SAMPLES
from layerknn.journal.journal import FILE, Journal
from layerknn.learning import heldout
from layerknn.models.opaque import leave_out
from layerknn.models.plan import BuildPlan
from layerknn.models.second import ASK, SecondModel
from layerknn.monitor.build import build_run
from layerknn.monitor.pipeline import ObserveOptions, Pipeline
from layerknn.monitor.replies import Inputs, ReplySource, Spool
from layerknn.repository import Repository
from layerknn.search.options import SearchOptions
from layerknn.store import attachments
from layerknn.store import folder as folders


def segmenting(segment: Any) -> tuple[SideSource, dict[str, Any]]:
    """Where labelled data has its segments, and what that changes in the `Guarantees`.

    One segment for all of the data would be no use, so a text has to name a column.
    """
    if segment is None or segment is False:
        return NO_SIDE_SOURCE, {"by_segment": segment}
    if isinstance(segment, str):
        return SideSource(Column(segment)), {"by_segment": True, "segment_column": str(segment)}
    if not is_several(segment):
        raise ArgumentError(
            f"segment must be a column's name or a value for each sample, not {segment!r:.60}."
        )
    return SideSource(segment), {"by_segment": True}


def fit_heldout(
    pipeline: Pipeline, data: Any, guarantees: Guarantees, method: str, options: ObserveOptions
) -> tuple[Detector, heldout.Reservoir]:
    """A new detector, and a sample of `data` on which `learn` can fit again."""
    state, source, reservoir = pipeline.state, pipeline.reply_source, heldout.Reservoir()
    # A search for nothing refuses a bad k or option before the slow work.
    state.repository._search(pipeline.classifier.join([]), options.k, options.search)
    options = replace(
        options,
        labels=True,
        layers=state.repository.layers,
        evidence=method == "evidence",
        preview=pipeline.previewer,
        inputs=bool(source and source.model._column is None),
    )
    if pipeline.second_name and not source:
        lacking = f"The run had a second model ({pipeline.second_name}), and is fitted without it. "
        warn(lacking, "To keep it, give it again with ", ASK, ".")
    parts, side_data = [], []
    with closing(Spool()) as spool:
        for block in pipeline.observe(data, options):
            parts.append(reservoir.tap(block.observation, block.rows))
            side_data.append(block.side_data)
            for batch in block.batches:
                spool.add(batch)
        observation = concatenate(parts)
        del parts
        counted = admission.for_proof(observation, guarantees)
        reservoir.restrict(counted)
        observation = observation[counted]
        inputs = Inputs(
            spool, np.flatnonzero(counted), observation.table, SideData.joined(side_data).said
        )
        detector = _fitted(observation, method, guarantees, source, inputs)
    if state.detector:
        _warn_of_lost_guarantees(state.detector._policy.asked, guarantees)
    return detector, reservoir


def build_and_fit(
    plan: BuildPlan,
    side_data: Callable[[], SideData | None],
    path: Any,
    guarantees: Guarantees,
    k: int,
    search: SearchOptions,
    really_unseen: bool,
    second: SecondModel | None = None,
) -> Repository:
    """Builds a run and fits its detector on the same data. A failure leaves no finished run.

    Each row is searched among all the others, so it meets the repository as a later input will.
    Its own label takes no part in its own score, which is what a budget needs. Rows are one
    another's neighbours, though, so their scores are exchangeable rather than independent.
    """
    parts: list[tuple[Any, ...]] = []
    problems: list[str] = []

    def keep(activations: Activations, outputs: np.ndarray, labels: np.ndarray) -> None:
        layers, words = list(activations.values()), activations.words
        projections = np.hstack([repeats.projected(x) for x in (layers[0], layers[-1])])
        stored = np.ones(len(labels), bool)
        if words is not None:
            projections, stored = words.sums(projections), words.counts > 0
        parts.append((outputs, activations.views, labels, projections, stored))
        problems.extend(activations._unanswered.get(x, "") for x in range(len(stored)))

    def spooled(batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            spool.add(plan.classifier.layout.conform(batch))
            yield batch

    spool = Spool()
    if second and second._column is None:
        plan.batches = spooled(plan.batches)
    repository = build_run(plan, path, keep)
    try:
        outputs, views, labels, projections, stored = map(joined, zip(*parts, strict=True))
        leave_out(list(filter(None, problems)), len(problems))
        once = stored & (np.array(problems, object) == "")
        _remove(repository, ~once[stored])
        inputs = repeats.inputs_by(projections[once])
        once[np.flatnonzero(once)] = _remove_duplicates(repository, inputs, labels[once])
        outputs, views = outputs[once], None if views is None else views[once]
        observation = _left_out(repository, outputs, k, search)
        table, segments = (
            observation.table,
            found.segments[once] if (found := side_data()) else None,
        )
        # The rows' labels are rounded to whole words, which would hide some errors.
        observation = replace(observation, labels=labels[once], views=views, segments=segments)
        if guarantees and not really_unseen:
            admission.refuse_if_memorised(observation)
        journal = Journal.of(repository)
        source = ReplySource(second, plan.classifier, repository, journal) if second else None
        rows = Inputs(spool, np.flatnonzero(once), table, found.said if found else None)
        detector = _fitted(observation, "evidence", guarantees, source, rows, stored=True)
    except BaseException:
        # Without the outputs the run could not be fitted later, and it would block a second try.
        folders.unfinish(repository.path)
        if not (repository.path / FILE).exists():  # A second try needs the replies that were paid.
            folders.discard(repository.path)
        raise
    finally:
        spool.close()
    detector.save(repository.path / attachments.DETECTOR)
    heldout.save_stored(repository, outputs, views)
    return repository


def _fitted(
    observation: Observation,
    method: str,
    asked: Guarantees,
    source: ReplySource | None,
    inputs: Inputs,
    stored: bool = False,
) -> Detector:
    if source is None:
        return fit_and_calibrate(observation, method, asked)
    ask = partial(source.replies, inputs, needed=True)
    return cascade.fit_and_calibrate(observation, method, asked, ask, source.model._name, stored)


def _remove(repository: Repository, marked: np.ndarray) -> None:
    """Removes the `marked` ones of the stored inputs."""
    if marked.any():
        examples = examples_of(repository)
        repository.remove(examples.row_ids(examples.ids[marked]))
        repository._prepare()


def _remove_duplicates(
    repository: Repository, inputs: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Marks the rows that stay. A duplicate would vouch for its twin, as no later input can."""
    surplus = repeats.duplicates(inputs, labels)
    if surplus.any():
        warn(
            f"Of these {len(surplus):,} samples, {surplus.sum():,} are duplicates of others. They "
            f"were left out, and {(~surplus).sum():,} remain."
        )
    _remove(repository, surplus)
    return ~surplus


def _left_out(
    repository: Repository, outputs: np.ndarray, k: int, search: SearchOptions
) -> Observation:
    examples = examples_of(repository)
    if (count := len(examples.ids)) < 2 * LEAST_SAMPLES:
        raise ArgumentError(
            f"This needs at least {2 * LEAST_SAMPLES} labelled samples, and does well from about "
            f"500. There are {count}, with duplicates counted once."
        )
    return examples.left_out(examples.ids, outputs, min(k, count - 1), search, True, observed)


def _warn_of_lost_guarantees(old: Guarantees, new: Guarantees) -> None:
    lost: list[object] = []
    for name, value in old.arguments().items():
        if name == "by_segment" and not new.by_segment:
            lost += [" and ", Option("segment", old.segment_column)]
        elif name not in {*new.arguments(), "confidence_level", "segment_column", "ask_cost"}:
            whole = isinstance(value, float | str)
            lost += [" and ", Option(name, value) if whole else Either(name, flag(name))]
    if lost:
        remedy = ", and the new one has not. To keep a guarantee, give it to fit again."
        warn("The previous detector had ", *lost[1:], remedy)

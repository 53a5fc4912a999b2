"""The way of inputs through a run: capture, search, judge, and record, block by block.

A block is small enough for memory, and large enough to search fast.
"""

from bisect import bisect_right
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import ArgumentError, Error, warn
from layerknn.core.neighbours import Measuring
from layerknn.core.observation import Observation, Unjudged
from layerknn.core.outputs import Activations
from layerknn.core.parts import column
from layerknn.core.progress import progress
from layerknn.core.raw_labels import label_array
from layerknn.core.tasks import SINGLE
from layerknn.data.batches import Batch
from layerknn.data.files import FileBatches, Files, InputFiles
from layerknn.data.labels import warn_of_unknown
from layerknn.data.previews import Original, Preview, Previewer, content_digests, original_of
from layerknn.data.side_data import NO_SIDE_SOURCE, SeparatedBatches, SideData, SideSource
from layerknn.data.streams import Data
from layerknn.detector.assessment import Assessment, with_unjudged
from layerknn.detector.examples import examples_of, observed
from layerknn.detector.guarantees import Guarantees
from layerknn.detector.scorer import Scorer
from layerknn.journal import recorder, replies, segments
from layerknn.journal.payloads import storable
from layerknn.journal.unseen import Recogniser, renew
from layerknn.learning import heldout
from layerknn.learning.cursor import unseen
from layerknn.models import intake, second
from layerknn.models.classifier import Classifier
from layerknn.models.opaque import leave_out
from layerknn.models.problems import Attempts
from layerknn.models.second import ASK, SecondModel
from layerknn.models.survey import NO_LABELS
from layerknn.monitor.replies import Inputs, ReplySource
from layerknn.repository import Repository
from layerknn.run import RunState
from layerknn.search.options import SearchOptions
from layerknn.status.steering import Steered
from layerknn.store.manifest import SECOND_MODEL

BLOCK_ROWS = 4_096
BLOCK_BYTES = 2**27
# If a call begins with so many inputs and none can be judged, the fault is the call's.
MANY_UNJUDGED = 8
# For a run that has no detector to say how many.
_NEIGHBOURS = 20
_PROBLEM_CHARACTERS = 500


@dataclass(frozen=True)
class ObserveOptions:
    """What to observe.

    Attributes:
        reader: The scorer whose kind of table and outputs these must be, or else the outputs' kind.
        labels: Whether to read labels. With None, the first batch decides.
        preview: Makes a batch's previews.
        layers: Those whose vectors are kept.
        evidence: Whether the table carries the further evidence.
        inputs: Whether each block keeps its inputs.
        contents: Whether each block has digests of those inputs that have ids of their own.
        side_source: Where the inputs' segments and times are.
        wanted: Marks the inputs of an observation that the second model is to be asked about.
        apart: Whether held-out data that `learn` has made rows of is left out of its own search.
        tolerant: Whether inputs that cannot be judged are set aside. Otherwise they are refused,
            except that a few to which the model gave no answer are left out.
    """

    k: int
    search: SearchOptions
    reader: Scorer | str
    labels: bool | None = False
    preview: Callable[[Batch], Sequence[Preview]] | None = None
    layers: Collection[str] = ()
    evidence: Measuring = False
    inputs: bool = False
    contents: bool = False
    tolerant: bool = False
    apart: bool = True
    side_source: SideSource = NO_SIDE_SOURCE
    wanted: Callable[[Observation], np.ndarray] | None = None


@dataclass(frozen=True, eq=False)
class Observed:
    """Some observed inputs, with their batches and `contents` if those were asked for.

    `side_data`, `batches` and `contents` also cover the `unjudged` inputs, unlike `observation`.
    Labelled inputs have the `rows` that `heldout.apart` gives.
    """

    observation: Observation
    side_data: SideData
    batches: Sequence[Batch] = ()
    contents: Sequence[bytes | None] = ()
    unjudged: Sequence[Unjudged] = ()
    rows: np.ndarray | None = None

    @property
    def inputs(self) -> Inputs:
        """The observed inputs, for a second model."""
        places = _judged(np.arange(len(self.side_data.times)), self.unjudged)
        return Inputs(self.batches, places, self.observation.table, self.side_data.said)

    def originals(
        self, previewer: Previewer, rows: Sequence[int], features: Sequence[str]
    ) -> list[Original]:
        """The inputs at `rows`, as a reviewer needs them. `features` name an array's columns."""
        starts = [0, *accumulate(map(len, self.batches))]
        places = ((bisect_right(starts, row) - 1, row) for row in rows)
        return [original_of(previewer, self.batches[x], y - starts[x], features) for x, y in places]


@dataclass(frozen=True, eq=False)
class Pipeline:
    """One state of a run, joined with its model, and with any second model that was `given`."""

    state: RunState
    classifier: Classifier
    batch_size: int
    given: SecondModel | None = None

    @cached_property
    def reply_source(self) -> ReplySource | None:
        """None unless there is a second model to ask."""
        model, state = self.given or second.remembered(self.second_name), self.state
        if model is None:
            return None
        return ReplySource(model, self.classifier, state.repository, state.journal)

    @property
    def second_name(self) -> str:
        """That of the second model that the run was fitted or built with, or else nothing."""
        fitted = self.state.detector and self.state.detector._scorer.reliability
        return fitted.name if fitted else str(self.state.repository._metadata.get(SECOND_MODEL, ""))

    @property
    def previewer(self) -> Previewer | None:
        """None for a run that keeps no previews."""
        return self.classifier.previewer if self.state.repository._keeps_previews else None

    def assess(
        self,
        data: Any,
        search: SearchOptions,
        shown: bool,
        spot_check: float | str | None,
        side_source: SideSource = NO_SIDE_SOURCE,
    ) -> Iterator[Assessment]:
        """Judges block after block. It records them if there is a share to `spot_check`.

        With `shown`, the results keep the inputs' previews.
        """
        previewer = self.previewer
        preview = previewer.postponing() if previewer and shown else None
        if spot_check is None:
            options = self.options_for(
                search, preview=preview, tolerant=True, side_source=side_source
            )
            return (self.judged(block)[0] for block in self.observe(data, options))
        options = replace(self.options_to_record(search, preview), side_source=side_source)
        classifier, separated = self._separated(data, options)
        if separated.known is not None:
            segments.check_room(self.state.journal, separated.known.segments)
        blocks = self._blocks(classifier, separated, options)
        return self._recorded(blocks, spot_check, recorder.Call(isinstance(data, Iterator)))

    def options_to_record(self, search: SearchOptions, preview: Any = None) -> ObserveOptions:
        """What `record` needs observed."""
        layers, kept = self.state.repository.layers, bool(self.previewer) or self._keeps_replies
        return self.options_for(
            search, preview=preview, layers=layers, inputs=kept, contents=True, tolerant=True
        )

    def judged(self, block: Observed) -> tuple[Assessment, Steered]:
        """The detector's verdict on all of these inputs, less what the account holds back."""
        result = with_unjudged(self.state.fitted._assess(block.observation), block.unjudged)
        steered = self.state.steering.steered(result, block.side_data.segments)
        if (steered.accepted != result.accepted).any():
            result = replace(result, accepted=steered.accepted)
        return result, steered

    def record(
        self,
        block: Observed,
        result: Assessment,
        steered: Steered,
        spot_check: float | str,
        **how: Any,
    ) -> np.ndarray:
        """Writes a judged block to the journal. `how` are the keywords of `recorder.record`."""
        detector, journal, previewer = self.state.fitted, self.state.journal, self.previewer
        chance = steered.chance if isinstance(spot_check, str) else spot_check
        verdicts = recorder.draw(result, chance, how.get("random"), **steered.fields)
        queued = recorder.queued(verdicts)
        kept = block.originals(previewer, queued, journal.features) if previewer else []
        parts = block.observation, result, verdicts, kept, block.contents
        numbers = recorder.record(journal, detector, *parts, side_data=block.side_data, **how)
        self.state.steering.recorded(numbers)
        if self._keeps_replies:
            inputs = block.inputs
            contents = inputs.contents(np.arange(len(inputs.places)))
            try:
                replies.link(journal, numbers[inputs.places].tolist(), contents)
            except Error as error:  # The records stand, so the call must not fail.
                warn("Erasing these records will leave the second model's replies. ", error)
        return numbers

    def options_for(
        self, search: SearchOptions, asked: Guarantees | None = None, **more: Any
    ) -> ObserveOptions:
        """What the detector needs observed, under its own guarantees or those now `asked` for.

        `more` are further fields of `ObserveOptions`.
        """
        detector = self.state.fitted
        more.setdefault("evidence", detector._needs_evidence)
        if asked is not None or not self.state.void:  # A void detector accepts nothing anyway.
            recording = more.get("contents", False)
            more["wanted"] = self._wanted(asked or detector._policy.asked, recording)
        return ObserveOptions(detector.k, self.state.options(search), detector._scorer, **more)

    def observe_for(self, data: Any, search: SearchOptions, **more: Any) -> Iterator[Observation]:
        """The observations of `data` with those options."""
        return (block.observation for block in self.observe(data, self.options_for(search, **more)))

    def observe_some(
        self, data: Any, search: SearchOptions, unjudged: list[Unjudged], **more: Any
    ) -> Iterator[Observation]:
        """As `observe_for`, but adds the inputs that cannot be judged to `unjudged`."""
        count = 0
        for block in self.observe(data, self.options_for(search, tolerant=True, **more)):
            unjudged += [replace(x, position=count + x.position) for x in block.unjudged]
            count += len(block.observation) + len(block.unjudged)
            yield block.observation

    def observe(self, data: Any, options: ObserveOptions) -> Generator[Observed, None, None]:
        """Captures and searches `data`. There is at least one block, even for no data."""
        return self._blocks(*self._separated(data, options), options)

    def read(
        self, files: Files, labelled: bool | None, side_source: SideSource = NO_SIDE_SOURCE
    ) -> FileBatches:
        """Checks `files` by the run's settings. With `labelled` None, fitting labels are used."""
        how: dict[str, Any] = {
            "tolerant": not labelled,
            "aside": self.completed(side_source).aside(self._features),
        }
        files = InputFiles(**vars(files) | how)
        return intake.for_run(self.classifier, files, labelled, self.batch_size)

    def completed(self, side_source: SideSource) -> SideSource:
        """`side_source` with the column of segments that the run remembers, and any of replies."""
        detector, source = self.state.detector, self.reply_source
        usual = detector._policy.asked.segment_column if detector else None
        return replace(side_source, usual=usual, replies=source.model._column if source else None)

    @property
    def _keeps_replies(self) -> bool:
        """Whether the journal may have a second model's replies, which an erasure has to find."""
        source = self.reply_source
        return source.model._column is None if source else bool(self.second_name)

    def _wanted(
        self, asked: Guarantees, recording: bool
    ) -> Callable[[Observation], np.ndarray] | None:
        """What tells which inputs to ask about. It warns if the second model is not as fitted."""
        detector, name = self.state.fitted, self.reply_source and self.reply_source.model._name
        if (fitted := detector._scorer.reliability) is None:
            if name and recording:  # `learn` finds out from these what the replies are worth.
                return lambda observation: detector._assess(observation).needs_review
            if name:
                warn("The detector was fitted without the second model. Fit again to use it.")
            return None
        if not name:
            warn(
                f"The detector was fitted with a second model ({fitted.name or 'from learn'}), so "
                "more inputs need review without it. Give it again with ",
                ASK,
                ".",
            )
            return None
        if fitted.name not in (name, "") and not all(map(second.remembered, (name, fitted.name))):
            warn(
                f"The detector was fitted with {fitted.name} as its second model, and its proof "
                f"does not cover {name}. Fit again, or record and review the spot checks."
            )
        return partial(detector._scorer.wanted, asked=asked)

    def _blocks(
        self, classifier: Classifier, separated: SeparatedBatches, options: ObserveOptions
    ) -> Generator[Observed, None, None]:
        """The observed blocks, with the second model's replies where those are wanted."""
        source, wanted = self.reply_source, options.wanted
        if source and wanted and source.model._column is None:
            options = replace(options, inputs=True)
        with closing(_searched(self.state.repository, classifier, separated, options)) as blocks:
            for block in blocks:
                if source and wanted:
                    found = source.replies(block.inputs, wanted(block.observation))
                    block = replace(block, observation=replace(block.observation, replies=found))
                yield block

    @property
    def _features(self) -> list[str]:
        """The names of the columns and arrays that the model was trained on."""
        layout, probe = self.classifier.layout, self.classifier.model.recipe.probe
        arrays = [str(x.name) for x in (probe.noise if probe else ()) if x.name]
        listed = self.classifier.settings.feature_columns or ()
        return [*(layout.columns or ()), *layout.answers, *listed, *arrays]

    def _separated(self, data: Any, options: ObserveOptions) -> tuple[Classifier, SeparatedBatches]:
        """`data`, checked as far as it can be beforehand, and the classifier that takes it."""
        classifier = self.classifier
        if isinstance(data, Files):
            data = self.read(data, options.labels, options.side_source)
        if isinstance(data, FileBatches):
            data = replace(data, tolerant=options.tolerant)
        elif options.tolerant and isinstance(data, list) and data and all(x is None for x in data):
            data = [Batch(data, problem=samples.MISSING)]  # Gaps alone are no form of data.
        if isinstance(data, FileBatches) and data.samples.kind == "arrays":
            classifier = classifier.without_preprocessor()  # Archives hold prepared inputs.
        layout = classifier.layout
        stream = Data(data, self.batch_size, None, classifier.classes.task, layout.answers)
        stream = stream.of_samples(layout.axes) if layout.axes else stream
        return classifier, SeparatedBatches(
            stream, self.completed(options.side_source), self._features
        )

    def _recorded(
        self, blocks: Generator[Observed, None, None], spot_check: float | str, call: recorder.Call
    ) -> Iterator[Assessment]:
        """No verdict is given out before it is in the journal."""
        count = 0

        def counting(kind: type[Error], error: Error) -> Error:
            blocks.close()  # Or its progress bar would follow the error.
            which = f"Only the first {count:,} inputs were" if count else "No input was"
            return kind(f"{which} recorded. ", error)

        try:
            for block in blocks:
                result, steered = self.judged(block)
                try:
                    numbers = self.record(block, result, steered, spot_check, call=call)
                except Error as error:
                    raise counting(Error, error) from error
                count += len(result)
                yield replace(result, records=numbers)
        except ArgumentError as error:  # A stream shows a fault only when it gets there.
            if not count:
                raise
            raise counting(ArgumentError, error) from error


def _searched(
    repository: Repository,
    classifier: Classifier,
    separated: SeparatedBatches,
    options: ObserveOptions,
) -> Generator[Observed, None, None]:
    """Takes batches through the model, and searches for a block of them at a time."""
    reader, data = options.reader, separated.data
    read = reader.observe if isinstance(reader, Scorer) else partial(observed, kind=reader)
    examples, quoted = examples_of(repository), repository._keeps_previews and bool(options.layers)
    classifier.check(repository.path, data.total or 0)
    labelled = options.labels
    if labelled is not False and data.whole is not None and data.whole.labels is not None:
        labels_of(data.whole, classifier, 0)
    most = min(BLOCK_ROWS, max(1, BLOCK_BYTES // classifier.recipe.bytes_per_sample))
    parts: list[Activations] = []
    labels: list[np.ndarray] = []
    ids: list[np.ndarray] = []
    previews: list[Any] = []
    texts: list[str] = []
    batches: list[Batch] = []
    contents: list[bytes | None] = []
    unjudged: list[Unjudged] = []
    side_data: list[SideData] = []

    def block() -> Observed:
        if not parts and count == len(unjudged) >= MANY_UNJUDGED:
            raise ArgumentError(
                f"None of these {count:,} inputs can be judged. The first: {unjudged[0].problem}"
            )
        activations = classifier.join(parts)
        table = repository._search(activations, options.k, options.search, options.evidence)
        all_side_data, (vectors, split) = (
            SideData.joined(side_data),
            examples.split(activations, texts, quoted),
        )
        rows = None
        if labelled and options.apart:
            table, rows = heldout.apart(repository, table, options.search, options.evidence)
            rows = examples.inputs_of(rows, split)
        found = replace(
            examples.observed(table, examples.outputs(activations, texts), split, read),
            # Without any judged input, the ids must still be of the others' type.
            ids=_joined(ids or [np.array([x.id for x in unjudged] or [0])[:0]]),
            labels=_joined(labels) if labelled else None,
            vectors={layer: vectors[layer] for layer in options.layers},
            previews=np.fromiter(previews, object) if options.preview else None,
            views=activations.views,
            texts=column(texts) if split else None,
            segments=_judged(all_side_data.segments, unjudged),
        )
        whole = Observed(
            found, all_side_data, tuple(batches), tuple(contents), tuple(unjudged), rows
        )
        for pending in (
            parts,
            labels,
            ids,
            previews,
            texts,
            batches,
            contents,
            unjudged,
            side_data,
        ):
            pending.clear()
        return whole

    count = given = held = searched = 0
    unanswered: list[str] = []
    with progress("Searching", data.total, hidden=data.total == 1) as bar:
        for batch, found, own_side_data in _attempted(
            Attempts(classifier, options.tolerant), separated
        ):
            if bar.total is None and not count:
                bar.total = data.estimate(batch)
            bar.update(len(batch))
            first, count = count, count + len(batch)
            own = np.arange(first, count) if batch.ids is None else batch.ids
            names = np.atleast_1d(checks.as_array(own, "the ids"))
            if len(names) != len(batch):
                checks.row_ids(own, len(batch))
            shown = options.preview(batch) if options.preview else [b""] * len(batch)
            if not isinstance(found, str):
                parts.append(found)
                ids.append(names)
                previews += shown
                texts += texts_of(batch, classifier)
                searched += len(found.outputs) * classifier.recipe.bytes_per_sample
                for layer, vectors in () if options.tolerant else found.items():
                    checks.vectors(vectors, layer, first)
                if labelled is None:
                    labelled = batch.labels is not None
                if labelled:
                    labels.append(labels_of(batch, classifier, first))
            elif options.tolerant:
                problem = one_line(found)
                rows = zip(range(first - given, count - given), names, shown, strict=True)
                unjudged += [Unjudged(row, name, problem, x) for row, name, x in rows]
            else:
                unanswered += [found] * len(batch)
            if options.tolerant or not isinstance(found, str):
                side_data.append(own_side_data)
            # A batch of sounds is prepared one by one.
            source = batch.source if batch.source and len(batch.source) == len(batch) else batch
            if options.inputs and (options.tolerant or not isinstance(found, str)):
                is_table = source is not batch and samples.is_frame(source.inputs)
                copy = batch.copied()
                batches.append(replace(copy, source=source.copied()) if is_table else copy)
                held += samples.size((batch.inputs, batch.originals))
            if options.contents:
                # The ids that `data` itself gives are positions in a data set.
                named = batch.ids is not None and data._ids is None
                contents += content_digests(source) if named else [None] * len(batch)
            if count - given >= most or max(held, searched) >= BLOCK_BYTES:
                given, held, searched = count, 0, 0
                yield block()
                classifier.check(repository.path, 0)
        leave_out(unanswered, count)
        if count > given or not count:
            yield block()


def _judged(values: np.ndarray, unjudged: Sequence[Unjudged]) -> np.ndarray:
    """Of a value for each input, those of the inputs that can be judged."""
    return np.delete(values, [x.position for x in unjudged]) if unjudged else values


def _attempted(
    attempts: Attempts, separated: SeparatedBatches
) -> Iterator[tuple[Batch, Activations | str, SideData]]:
    """The parts in which the model takes each batch, each with its own side data."""
    for batch, side_data in separated:
        start = 0
        for part, found in attempts(batch):
            yield part, found, side_data[start : (start := start + len(part))]


def one_line(problem: str) -> str:
    """Why an input cannot be judged, as a table or a journal holds it."""
    return " ".join(storable(problem).split())[:_PROBLEM_CHARACTERS]


def texts_of(batch: Batch, classifier: Classifier) -> list[Any]:
    """The batch's texts, where labels are spans of them."""
    return list(classifier._texts(batch) or ())


def labels_of(batch: Batch, classifier: Classifier, first: int) -> np.ndarray:
    """The batch's labels. `first` is the position of its first sample, for errors."""
    if batch.labels is None:
        raise ArgumentError(NO_LABELS)
    try:
        indices = classifier.labels(batch, first)
    except ArgumentError as error:
        if not first or classifier.classes.task != SINGLE:
            raise
        raise ArgumentError(f"In the batch that starts at sample {first}: ", error) from None
    if (indices == UNKNOWN).any():
        typed = label_array(batch.labels)[indices == UNKNOWN].ravel().tolist()
        warn_of_unknown(
            {x: "In this data" for x in typed if isinstance(x, str)}, classifier.classes
        )
    return indices


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays) if arrays else np.empty(0, np.int64)


def show_unseen(pipeline: Pipeline, inputs: Any, search: SearchOptions) -> None:
    """Shows this run's model the reviewed inputs of an earlier model, or of an offline report.

    It finds them among `inputs`, and keeps this model's view of them.
    """
    state = pipeline.state
    waiting, repository = Recogniser(unseen(state.repository, state.journal)), state.repository
    previewer = pipeline.classifier.previewer
    k = state.detector.k if state.detector else min(_NEIGHBOURS, len(repository))
    options = ObserveOptions(
        k,
        state.options(search),
        "logits",
        layers=repository.layers,
        inputs=True,
        contents=True,
        evidence=state.detector._needs_evidence if state.detector else False,
    )
    for block in pipeline.observe(inputs, options):
        ids = block.observation.ids.tolist()
        found = block.originals(previewer, range(len(ids)), state.journal.features)
        originals = dict(enumerate(found))
        places = {
            number: row
            for row, name in enumerate(ids)
            for number in waiting.take(originals[row], name, block.contents[row] is not None)
        }
        if places:
            kept = originals if pipeline.previewer else {}
            renew(state.journal, places, block.observation, kept)

"""The `Monitor`: a model, its repository and its detector, kept in one run folder."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from layerknn.core.observation import concatenate
from layerknn.data.streams import BATCH_SIZE, Data
from layerknn.detector import assessment
from layerknn.detector.assessment import Assessment
from layerknn.detector.detector import Detector
from layerknn.detector.guarantees import ClassBudgets
from layerknn.journal import retention, reviewing
from layerknn.journal.recording import SPOT_CHECK
from layerknn.learning import undo
from layerknn.monitor import building, carrying, fitting, labelled, looping, watching
from layerknn.monitor.state import State
from layerknn.repository import Repository, folder_of
from layerknn.run import RunFolder
from layerknn.search.options import SearchOptions
from layerknn.status.result import Status
from layerknn.web import document

if TYPE_CHECKING:
    import pandas as pd


class Monitor:
    """Tells which predictions of a model to distrust. Make one with `build` or `open`.

    Data is an `(inputs, labels)` pair of arrays or tensors, a `Dataset`, or an iterable of batches:
    such pairs, or dictionaries with a `labels` or `label` key. It streams. Methods that search take
    `threads`, `device`, `approximate`, `client` and `memory` as `Repository.search` does.

    Example:
        >>> import layerknn as lk
        >>> from sklearn.datasets import load_digits
        >>> from sklearn.naive_bayes import GaussianNB
        >>> x, y = load_digits(return_X_y=True)
        >>> model = GaussianNB().fit(x[::3], y[::3])
        >>> monitor = lk.Monitor.build(model, (x[::3], y[::3]), "run")
        >>> monitor = monitor.fit((x[1::3], y[1::3]), max_risk=0.05)
        >>> result = monitor.assess(x[2::3], record=True)
        >>> wrong = result.answer != y[2::3]
        >>> print(wrong.mean() > 0.1, wrong[result.accepted].mean() < 0.05)
        True True
    """

    def __init__(self, state: State) -> None:
        self._state = state

    @property
    def repository(self) -> Repository:
        """The training data's activations."""
        return self._state.repository

    @repository.setter
    def repository(self, repository: Repository) -> None:
        self._state = replace(self._state, repository=repository, folder=folder_of(repository))

    @property
    def detector(self) -> Detector | None:
        """What `fit` made, or None before that."""
        return self._state.detector

    @detector.setter
    def detector(self, detector: Detector | None) -> None:
        self._state = replace(self._state, detector=detector)

    @classmethod
    def build(
        cls,
        model: Any,
        train_data: Any,
        path: str | os.PathLike[str],
        layers: Iterable[str] | None = None,
        pool: str = "auto",
        metric: str = "braycurtis",
        *,
        class_names: Sequence[str] | None = None,
        ids: Any = None,
        batch_size: int = BATCH_SIZE,
        previews: bool = True,
        client: Any = None,
        encoder: Any = None,
        views: Any = None,
        output: str | int | None = None,
    ) -> Self:
        """Stores the activations of the model's training data in the new folder `path`.

        If a build is interrupted, the same call resumes it.

        Args:
            model: A torch, Keras or ONNX model, a fitted scikit-learn estimator, a Hugging Face
                pipeline, a sentence-transformers model with a head, a `LabelWords`, `"column:NAME"`
                for answers that are in the data, or a function from a batch of samples to scores
                or classes.
            layers: As for `capture`.
            pool: As for `capture`.
            metric: As for `Repository.create`.
            class_names: One name per class index. By default the model's own, if it has any.
            ids: A unique integer or string per sample. By default the `id` entry of dictionary
                batches, or else the position in the data.
            batch_size: Samples per forward pass, for data that is not batches already.
            previews: Whether to store a small copy of each sample, for reports. Without them,
                reports show no sample at all, only ids and labels.
            client: A `dask.distributed.Client`. This process reads the data, and workers that see
                the same folder capture and write it. An interrupted build then starts over.
            encoder: A second model whose vectors are stored as further layers: a Hugging Face or
                timm name, or a function from a batch of samples to an array. It sees the original
                texts, images or sounds where the batch has them.
            views: Changes of the input that keep its class: `"mirror"`, or functions from a batch
                of inputs to another. The model's outputs for each are evidence.
            output: As for `capture`.
        """
        more = {"encoder": encoder, "views": views, "output": output}
        plan = building.Plan(layers, pool, metric, class_names, previews, client, **more)
        built = building.build(model, Data(train_data, batch_size, ids), path, plan)
        return cls(State.of(*built, batch_size))

    @classmethod
    def from_labelled(
        cls,
        model: Any,
        labelled_data: Any,
        path: str | os.PathLike[str],
        encoder: Any = None,
        max_risk: float | None = 0.05,
        answer: str = "corrected",
        *,
        confidence_level: float = 0.9,
        coverage: float | None = None,
        class_risk: ClassBudgets | None = None,
        class_miss: ClassBudgets | None = None,
        coverage_by_class: bool = False,
        k: int = 20,
        layers: Iterable[str] | None = None,
        pool: str = "auto",
        metric: str = "braycurtis",
        class_names: Sequence[str] | None = None,
        ids: Any = None,
        batch_size: int = BATCH_SIZE,
        previews: bool = True,
        views: Any = None,
        output: str | int | None = None,
        **search: Unpack[SearchOptions],
    ) -> Self:
        """Builds and fits in one call, on labelled data that the model was not trained on.

        It is for a model whose training data is not at hand. Every sample is stored as a
        neighbour, and also serves to fit or calibrate, left out of its own search. The arguments
        are those of `build` and `fit`.
        """
        more = {"encoder": encoder, "views": views, "output": output}
        plan = building.Plan(layers, pool, metric, class_names, previews, None, **more)
        state = labelled.from_labelled(
            *(model, Data(labelled_data, batch_size, ids), path, plan, batch_size, k, search),
            max_risk=max_risk,
            confidence_level=confidence_level,
            coverage=coverage,
            answer=answer,
            class_risk=class_risk,
            class_miss=class_miss,
            coverage_by_class=coverage_by_class,
        )
        return cls(state)

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        model: Any,
        *,
        batch_size: int = BATCH_SIZE,
        encoder: Any = None,
        views: Any = None,
        journal: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Opens a run folder with the model that it was built with.

        The folder remembers the names of its `encoder` and `views`. Give functions again.
        `journal` is the file of recorded inputs, by default journal.sqlite in the folder.
        """
        folder = RunFolder.open(path)
        classifier = building.reopen(folder, model, encoder, views)
        return cls(State.of(folder, classifier, batch_size, journal))

    def fit(
        self,
        heldout_data: Any,
        k: int = 20,
        max_risk: float | None = None,
        *,
        method: str = "evidence",
        confidence_level: float = 0.9,
        coverage: float | None = None,
        output_kind: str = "auto",
        answer: str = "model",
        class_risk: ClassBudgets | None = None,
        class_miss: ClassBudgets | None = None,
        coverage_by_class: bool = False,
        **search: Unpack[SearchOptions],
    ) -> Self:
        """Learns the detector from labelled data that the model was not trained on, and saves it.

        With a budget or `coverage`, a seeded random part of the data is kept for calibration.
        `detector.summary()` then tells the split and the share of inputs to review. The arguments
        are those of `Detector.fit` and `Detector.calibrate`. Returns the monitor.
        """
        self._state = fitting.fit(
            *(self._state, heldout_data, k, method, output_kind, search),
            max_risk=max_risk,
            confidence_level=confidence_level,
            coverage=coverage,
            answer=answer,
            class_risk=class_risk,
            class_miss=class_miss,
            coverage_by_class=coverage_by_class,
        )
        return self

    def calibrate(
        self,
        heldout_data: Any,
        max_risk: float | None = None,
        *,
        confidence_level: float | None = None,
        coverage: float | None = None,
        answer: str | None = None,
        class_risk: ClassBudgets | None = None,
        class_miss: ClassBudgets | None = None,
        coverage_by_class: bool | None = None,
        **search: Unpack[SearchOptions],
    ) -> Self:
        """Sets the guarantees anew on labelled data that `fit` has not seen, and saves them.

        Arguments that are left out stay as they were, and `{}` removes the budgets of classes.
        Returns the monitor.
        """
        self._state = fitting.calibrate(
            *(self._state, heldout_data, search),
            max_risk=max_risk,
            confidence_level=confidence_level,
            coverage=coverage,
            answer=answer,
            class_risk=class_risk,
            class_miss=class_miss,
            coverage_by_class=coverage_by_class,
        )
        return self

    def assess(
        self,
        inputs: Any,
        *,
        record: bool = False,
        spot_check: float = SPOT_CHECK,
        **search: Unpack[SearchOptions],
    ) -> Assessment:
        """Judges the model's predictions for `inputs`. Labels are ignored. Threads may share it.

        If another process has run `learn` on the folder, this takes up the result first.

        Args:
            record: Whether to write the verdicts to the journal, and queue the doubtful inputs for
                review. If that fails, a warning counts what was not recorded.
            spot_check: The share of all inputs that is also queued, at random.
        """
        state = self._followed(record)
        recorder = looping.recorder(state, record, spot_check)
        return assessment.concatenate(list(looping.assessed(state, inputs, search, True, recorder)))

    def stream(
        self,
        inputs: Any,
        *,
        record: bool = False,
        spot_check: float = SPOT_CHECK,
        **search: Unpack[SearchOptions],
    ) -> Iterator[Assessment]:
        """What `assess` gives, for a few thousand inputs at a time, so that memory stays bounded.

        The assessments keep no copy of the inputs, so their figures show only training examples.
        """
        state = self._followed(record)
        recorder = looping.recorder(state, record, spot_check)
        return looping.assessed(state, inputs, search, False, recorder)

    def queue(self) -> "pd.DataFrame":
        """The recorded inputs that wait for review, indexed by record number.

        The columns are `id`, `time`, any `text` or `path`, and three suggested classes:
        `prediction`, `second_opinion` and `alternative`. Nothing shows which are spot checks.
        Classes are spelt as `review` reads them: as indices, or as the model's own numbers.
        """
        return looping.items(self._state, reviewing.open_items)

    def review(self, records: Any, labels: Any, *, reviewer: str = "") -> Self:
        """Stores the true classes of queued inputs, all or none. Returns the monitor.

        Args:
            records: Record numbers from the index of `queue`. An earlier answer is replaced.
            labels: A class for each, or `UNKNOWN`. None or NaN leaves the item open.

        Example:
            This goes on from the class's example, in which an id is a position among the inputs.

            >>> queue = monitor.queue()
            >>> len(monitor.review(queue.index, y[2::3][queue["id"]]).queue())
            0
        """
        looping.review(self._state, records, labels, reviewer)
        return self

    def reviews(self) -> "pd.DataFrame":
        """The answered inputs with their `label`, such as to train the next model on."""
        return looping.items(self._state, reviewing.answered_items)

    def learn(self, inputs: Any = None, **search: Unpack[SearchOptions]) -> Self:
        """Stores reviewed inputs as rows, fits again, and calibrates on recent spot checks.

        It is all or nothing. With too few spot checks, a warning says how many are missing.
        Held-out samples stand in for them, unless `status` shows drift or a broken budget: then
        nothing is accepted until a later `learn` has enough. Returns the monitor.

        Args:
            inputs: Reviewed inputs that this model has not seen, since an earlier model recorded
                them or their answers came from a report. They are matched by content or by id.
        """
        state = self._state = looping.reopened(self._state)
        state.options(search)
        if inputs is not None:
            carrying.show(state, inputs, search)
        carrying.warn_of_unseen(state.journal)
        looping.learn(state.folder.path, state.journal, search)
        self._state = looping.reopened(state)
        return self

    def undo_learn(self) -> Self:
        """Brings back the rows and the detector from before the last `learn`. Answers stay."""
        state = self._state
        undo.undo(RunFolder.open(state.folder.path), state.journal)
        self._state = looping.reopened(state)
        return self

    def erase(self, ids: Any = None, *, records: Any = None) -> Self:
        """Deletes recorded inputs for good, by id or record number, also from the learnt rows."""
        looping.erase(self._state, ids, records)
        self._state = looping.reopened(self._state)
        return self

    def limit_journal(self, size: int) -> Self:
        """Sets the bytes that the journal may take, for every process. The default is 2 GB."""
        retention.set_limit(self._state.journal, size)
        return self

    def status(
        self, inputs: Any = None, *, since: Any = None, **search: Unpack[SearchOptions]
    ) -> Status:
        """Tells whether the inputs have drifted, how many errors there are, and what to do.

        Args:
            inputs: One batch, whose labels are used if it has any. Nothing is stored. Without it,
                the status is that of the inputs in the journal.
            since: Where to begin in the journal: a `datetime`, a date such as `"2026-03-01"`, or a
                span such as `"7d"`. By default, where a new detector last answered a change.

        Example:
            >>> monitor.status(16 - x[:100]).drift  # Inverted digits
            True
        """
        return watching.status(self._followed(), inputs, since, search)

    def evaluate(
        self, test_data: Any, *, max_risk: float | None = None, **search: Unpack[SearchOptions]
    ) -> "pd.DataFrame":
        """Scores the detector beside softmax and other baselines on new labelled data.

        `max_risk` is for the coverage column: by default the detector's budget, or else 2%.
        `attrs["sources"]` of the result tells what each source of evidence adds, and its time.
        """
        from layerknn.evaluate.comparison import observe_and_evaluate

        state = self._state
        observe, rows = partial(state.observe_for, test_data, search), state.folder.rows
        return observe_and_evaluate(state.judge, observe, rows, state.options(search), max_risk)

    def report(
        self,
        inputs: Any,
        path: str | os.PathLike[str],
        *,
        previews: bool = True,
        **search: Unpack[SearchOptions],
    ) -> Path:
        """Writes one HTML file with an overview, a review queue and a label audit.

        If `inputs` has labels, the report also compares the detector with softmax. With
        `previews=False` it shows no samples, only ids and labels. Returns the file's path.
        """
        state = self._state
        judge, target = state.judge, document.destination(path)
        preview = state.previewer.for_report if state.previewer and previews else None
        blocks = state.observe_for(inputs, search, labels=None, preview=preview)
        document.write(target, state.folder, judge, concatenate(list(blocks)), search)
        return target

    def __repr__(self) -> str:
        return f"Monitor({self.repository!r}, {self.detector or 'not fitted'})"

    def _followed(self, recording: bool = False) -> State:
        state = self._state
        if (latest := looping.followed(state, recording)) is not state:
            self._state = latest
        return latest


def state_of(monitor: Monitor) -> State:
    """What `monitor` works with."""
    return monitor._state

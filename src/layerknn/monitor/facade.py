"""The `Monitor`: a model, its repository and its detector, kept in one run folder."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from layerknn.backends.options import SearchOptions
from layerknn.capturing.data import BATCH_SIZE, Data
from layerknn.detect import Assessment, Detector, assessment
from layerknn.detect.guarantees import ClassBudgets
from layerknn.monitor import building, fitting, labelled, watching
from layerknn.monitor.state import State
from layerknn.observation import concatenate
from layerknn.report import document
from layerknn.repository import Repository, folder_of
from layerknn.run import RunFolder
from layerknn.status import Status

if TYPE_CHECKING:
    import pandas as pd


class Monitor:
    """Tells which predictions of a model to distrust. Make one with `build` or `open`.

    Data is an `(inputs, labels)` pair of arrays or tensors, a `Dataset`, or an iterable of batches:
    such pairs, or dictionaries with a `labels` or `label` key. It streams. Methods that search take
    `threads`, `device`, `approximate`, `client` and `memory` as `Repository.search` does.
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
    ) -> Self:
        """Opens a run folder with the model that it was built with.

        The folder remembers the names of its `encoder` and `views`. Give functions again.
        """
        folder = RunFolder.open(path)
        return cls(State.of(folder, building.reopen(folder, model, encoder, views), batch_size))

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

    def assess(self, inputs: Any, **search: Unpack[SearchOptions]) -> Assessment:
        """Judges the model's predictions for `inputs`. Labels are ignored. Threads may share it."""
        state = self._state
        preview = state.previewer and state.previewer.postponing()
        return assessment.concatenate(list(_stream(state, inputs, search, preview)))

    def stream(self, inputs: Any, **search: Unpack[SearchOptions]) -> Iterator[Assessment]:
        """What `assess` gives, for a few thousand inputs at a time, so that memory stays bounded.

        The assessments keep no copy of the inputs, so their figures show only training examples.
        """
        return _stream(self._state, inputs, search)

    def status(
        self, inputs: Any = None, *, since: Any = None, **search: Unpack[SearchOptions]
    ) -> Status:
        """Tells whether the inputs have drifted, how many errors there are, and what to do.

        Args:
            inputs: One batch, whose labels are used if it has any. Nothing is stored. Without it,
                the status is that of the inputs in the journal.
            since: Where to begin in the journal: a `datetime`, a date such as `"2026-03-01"`, or a
                span such as `"7d"`. By default, where a new detector last answered a change.
        """
        return watching.status(self._state, inputs, since, search)

    def evaluate(
        self, test_data: Any, *, max_risk: float | None = None, **search: Unpack[SearchOptions]
    ) -> "pd.DataFrame":
        """Scores the detector beside softmax and other baselines on new labelled data.

        `max_risk` is for the coverage column: by default the detector's budget, or else 2%.
        """
        from layerknn.evaluate import evaluate, mahalanobis_layer

        state = self._state
        judge, rows = state.judge, state.folder.rows
        layers = [mahalanobis_layer(rows, judge.classes)]
        blocks = state.observe_for(test_data, search, labels=True, layers=layers)
        return evaluate(judge, concatenate(list(blocks)), rows, max_risk)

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
        preview = state.previewer if previews else None
        blocks = state.observe_for(inputs, search, labels=None, preview=preview)
        document.write(target, state.folder, judge, concatenate(list(blocks)), search)
        return target

    def __repr__(self) -> str:
        return f"Monitor({self.repository!r}, {self.detector or 'not fitted'})"


def _stream(
    state: State, inputs: Any, search: SearchOptions, preview: Any = None
) -> Iterator[Assessment]:
    blocks = state.observe_for(inputs, search, preview=preview)
    return (state.judge.assess(seen, state.folder) for seen in blocks)

"""The `Monitor`: a model, its repository and its detector, kept in one run folder."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from layerknn import checks
from layerknn.capturing import Capturer
from layerknn.capturing.data import BATCH_SIZE, Data, peek
from layerknn.capturing.frameworks import adapt
from layerknn.capturing.recipe import RECIPE, Recipe
from layerknn.detect import Assessment, Detector
from layerknn.detect.detector import METHODS
from layerknn.detect.outputs import KINDS
from layerknn.detect.splitting import split
from layerknn.errors import ArgumentError, Error, some
from layerknn.monitor import blocks, building
from layerknn.monitor.blocks import Block, SearchOptions
from layerknn.monitor.detector_file import DetectorFile
from layerknn.report import document
from layerknn.report.notebook import Display
from layerknn.report.previewer import Previewer
from layerknn.repository import Repository

if TYPE_CHECKING:
    import pandas as pd


class Monitor:
    """Tells which predictions of a model to distrust. Make one with `build` or `open`.

    Data is an `(inputs, labels)` pair of arrays or tensors, a `Dataset`, or an iterable of batches:
    such pairs, or dictionaries with a `labels` or `label` key. It streams. Methods that search take
    `threads`, `device`, `approximate`, `client` and `memory` as `Repository.search` does.

    Attributes:
        repository: The training data's activations.
        detector: What `fit` made, or None before that.
    """

    def __init__(self, repository: Repository, capturer: Capturer, batch_size: int) -> None:
        self.repository = repository
        self.detector: Detector | None = None
        self._unfitted = "There is no detector yet. Run fit on held-out data first."
        self._file = DetectorFile(repository)
        if self._file.path.exists():
            try:
                self.detector = Detector.load(self._file.path)
            except Error as error:  # Fitting again is the remedy, and needs a monitor.
                self._unfitted = str(error)
                warnings.warn(self._unfitted, stacklevel=3)
        self._capturer = capturer
        kept = repository._metadata.get(building.PREVIEWS)
        self._previewer = Previewer(capturer.model) if kept else None
        self._batch_size = checks.whole_number(batch_size, "batch_size")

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
        _metadata: dict[str, Any] | None = None,
    ) -> Self:
        """Stores the activations of the model's training data in the new folder `path`.

        If a build is interrupted, the same call resumes it.

        Args:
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
        """
        data = Data(train_data, batch_size, ids)
        first, batches = peek(data)
        capturer = Capturer.plan(adapt(model), first, layers, pool).signed()
        names = building.class_names_for(capturer, class_names)
        data.check_labels(capturer.recipe.classes)
        repository = Repository._start_build(path, metric, names)
        metadata = {**(_metadata or {}), building.PREVIEWS: bool(previews)}
        building.fill(repository, capturer, data, batches, data.estimate(first), metadata, client)
        repository._prepare(client)
        return cls(repository, capturer, batch_size)

    @classmethod
    def open(
        cls, path: str | os.PathLike[str], model: Any, *, batch_size: int = BATCH_SIZE
    ) -> Self:
        """Opens a run folder with the model that it was built with."""
        repository = Repository.open(path)
        if RECIPE not in repository._metadata:
            raise Error(
                f"{repository.path} was filled from arrays, so it does not say how to capture a "
                "model. Use lk.Repository.open, or make it with lk.Monitor.build."
            )
        recipe = Recipe.from_json(repository._metadata[RECIPE])
        monitor = cls(repository, Capturer(adapt(model), recipe), batch_size)
        monitor._check_model()
        return monitor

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
        **search: Unpack[SearchOptions],
    ) -> Self:
        """Learns the detector from labelled data that the model was not trained on, and saves it.

        With `max_risk` or `coverage`, a seeded random part of the data is kept for calibration.
        The arguments are those of `Detector.fit` and `Detector.calibrate`. Returns the monitor.
        """
        _check_choice("method", method, list(METHODS))
        _check_choice("output_kind", output_kind, ["auto", *KINDS])
        _check_guarantees(max_risk, confidence_level, coverage)
        self._file.check(amending=False)
        search = self._options(search)
        # A search for nothing refuses a bad k or option before the slow work.
        self.repository.search(self._capturer.join([]), k, **search)
        found = blocks.gathered(self._search(heldout_data, k, search, labelled=True))
        if max_risk is None and coverage is None:
            detector = Detector.fit(*_rows(found), method, output_kind=output_kind)
        else:
            fitting, rest = split(len(found.table))
            detector = Detector.fit(*_rows(found, fitting), method, output_kind=output_kind)
            detector = detector.calibrate(*_rows(found, rest), max_risk, confidence_level, coverage)
        _warn_of_lost_guarantees(self.detector, detector)
        return self._keep(detector, amending=False)

    def calibrate(
        self,
        heldout_data: Any,
        max_risk: float | None = None,
        *,
        confidence_level: float | None = None,
        coverage: float | None = None,
        **search: Unpack[SearchOptions],
    ) -> Self:
        """Sets the guarantees anew on labelled data that `fit` has not seen, and saves them.

        Arguments that are left out stay as they were. Returns the monitor.
        """
        detector = self._fitted()
        if budget := detector._budget:
            max_risk = budget.max_risk if max_risk is None else max_risk
        if confidence_level is None:
            confidence_level = budget.confidence_level if budget else 0.9
        if coverage is None and detector._coverage:
            coverage = detector._coverage.coverage
        _check_guarantees(max_risk, confidence_level, coverage)
        self._file.check(amending=True)
        found = blocks.gathered(self._search_for(detector, heldout_data, search, labelled=True))
        detector = detector.calibrate(*_rows(found), max_risk, confidence_level, coverage)
        return self._keep(detector, amending=True)

    def assess(self, inputs: Any, **search: Unpack[SearchOptions]) -> Assessment:
        """Judges the model's predictions for `inputs`. Labels are ignored. Threads may share it."""
        detector = self._fitted()
        found = blocks.gathered(self._search_for(detector, inputs, search, previews=True))
        result = detector.assess(found.table, found.activations.outputs)
        display = Display(self.repository, detector._classes)
        return replace(result, ids=found.ids, _previews=found.previews, _display=display)

    def evaluate(
        self, test_data: Any, *, max_risk: float | None = None, **search: Unpack[SearchOptions]
    ) -> "pd.DataFrame":
        """Scores the detector beside softmax and other baselines on new labelled data.

        `max_risk` is for the coverage column: by default the detector's budget, or else 2%.
        """
        from layerknn.evaluate import evaluate, mahalanobis_layer

        detector = self._fitted()
        stream = self._search_for(detector, test_data, search, labelled=True)
        found = blocks.gathered(stream, [mahalanobis_layer(self.repository)])
        return evaluate(
            detector,
            *_rows(found),
            repository=self.repository,
            activations=found.activations,
            max_risk=max_risk,
        )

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
        detector, target = self._fitted(), document.destination(path)
        found = blocks.gathered(self._search_for(detector, inputs, search, None, previews))
        rows = found.table, found.activations.outputs, found.labels, found.ids, found.previews
        document.write(target, self.repository, detector, *rows, search)
        return target

    def __repr__(self) -> str:
        return f"Monitor({self.repository!r}, {self.detector or 'not fitted'})"

    def _search(
        self,
        data: Any,
        k: int,
        options: SearchOptions,
        labelled: bool | None,
        previews: bool = False,
    ) -> Iterator[Block]:
        self._check_model()
        stream = Data(data, self._batch_size)
        preview = self._previewer if previews else None
        return blocks.searched(
            self.repository, self._capturer, stream, k, options, labelled, preview
        )

    def _search_for(
        self,
        detector: Detector,
        data: Any,
        options: SearchOptions,
        labelled: bool | None = False,
        previews: bool = False,
    ) -> Iterator[Block]:
        return self._search(data, detector.k, self._options(options), labelled, previews)

    def _options(self, given: SearchOptions) -> SearchOptions:
        """The search mode is the detector's, unless `given` says otherwise."""
        known = SearchOptions.__annotations__
        if unknown := [name for name in given if name not in known]:
            raise ArgumentError(
                f"This method has no argument {some(unknown)}. The search options are "
                f"{some(known)}, and k is set by fit."
            )
        return {"approximate": bool(self.detector and self.detector._origin.approximate), **given}

    def _check_model(self) -> None:
        model, recipe = self._capturer.model, self._capturer.recipe
        if model.framework != recipe.framework:
            raise ArgumentError(
                f"{self.repository.path} was built with a {recipe.framework} model, and this is a "
                f"{model.framework} model. Pass that one, or build again with this one."
            )
        if model.fingerprint() != recipe.fingerprint:
            raise ArgumentError(
                f"The model has other weights than {self.repository.path} was built with. Load the "
                "same weights in the same precision, or build again with this model."
            )

    def _fitted(self) -> Detector:
        if self.detector is None:
            raise Error(self._unfitted)
        return self.detector

    def _keep(self, detector: Detector, amending: bool) -> Self:
        self._file.save(detector, amending)
        self.detector = detector
        return self


def _rows(found: Block, rows: Any = slice(None)) -> tuple[Any, Any, Any]:
    """The table, outputs and labels of some rows of a labelled block."""
    assert found.labels is not None
    return found.table[rows], found.activations.outputs[rows], found.labels[rows]


def _warn_of_lost_guarantees(old: Detector | None, new: Detector) -> None:
    lost = []
    if old and old._budget and not new._budget:
        lost.append(f"max_risk={old._budget.max_risk:g}")
    if old and old._coverage and not new._coverage:
        lost.append(f"coverage={old._coverage.coverage:g}")
    if lost:
        warnings.warn(
            f"The previous detector had {' and '.join(lost)}, and the new one has not. To keep a "
            "guarantee, give it to fit again.",
            stacklevel=3,
        )


# The detector checks these too, but only after the data has been captured and searched.
def _check_choice(name: str, value: Any, allowed: list[str]) -> None:
    if value not in allowed:
        raise ArgumentError(f"{name} must be one of {some(allowed)}, not {value!r}.")


def _check_guarantees(max_risk: Any, confidence_level: Any, coverage: Any) -> None:
    checks.proportion(confidence_level, "confidence_level")
    for name, value in (("max_risk", max_risk), ("coverage", coverage)):
        if value is not None:
            checks.proportion(value, name)

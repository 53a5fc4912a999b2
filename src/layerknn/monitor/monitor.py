"""The `Monitor`: a run with its model."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from layerknn.core import checks
from layerknn.core.errors import ArgumentError, Error, Option
from layerknn.core.observation import Unjudged, concatenate
from layerknn.core.outputs import KINDS
from layerknn.core.tasks import task_of
from layerknn.data.side_data import SideSource
from layerknn.data.streams import BATCH_SIZE
from layerknn.detector import admission, assessment
from layerknn.detector.assessment import Assessment
from layerknn.detector.detector import check_method
from layerknn.detector.guarantees import ClassBudgets, Guarantees
from layerknn.detector.scorer import METHODS
from layerknn.learning.pool.inputs import Terms
from layerknn.learning.pool.rounds import AskAbout
from layerknn.models import second
from layerknn.models.classifier import Classifier
from layerknn.models.options import BuildOptions, ModelOptions
from layerknn.models.schema import GivenAgain
from layerknn.monitor.build import build_run, planned, reopen
from layerknn.monitor.fit import build_and_fit, fit_heldout, segmenting
from layerknn.monitor.pipeline import ObserveOptions, Pipeline, show_unseen
from layerknn.monitor.pool import begin_pool, pool_replies
from layerknn.run import Run, RunState
from layerknn.search import options
from layerknn.search.options import SearchOptions
from layerknn.status import groups
from layerknn.status.build import of_batch
from layerknn.status.result import Status
from layerknn.status.steering import AUTO
from layerknn.web import pages, report

if TYPE_CHECKING:
    import pandas as pd

# Reentrant, since the code that makes a model may itself use a monitor.
_LOADING = threading.RLock()


class Monitor(Run):
    """Tells which predictions of a model to distrust. Make one with `build` or `open`.

    Data is `Files`, an `(inputs, labels)` pair of arrays or tensors, a `Dataset`, or an iterable of
    batches: such pairs, or dictionaries with a `labels` or `label` key. It streams. A monitor also
    has all members of `Run`. Its methods that search take `threads`, `device`, `approximate`,
    `client` and `memory` as `Repository.search` does.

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

    def __init__(
        self,
        path: Any,
        journal: Any = None,
        classifier: Classifier | None = None,
        batch_size: int = BATCH_SIZE,
        given: GivenAgain | None = None,
        ask: Any = None,
    ) -> None:
        super().__init__(path, journal)
        self._second = second.load(ask)
        if self._second:
            task_of(self._state.repository._classes).refuse(second.ASK)
        self._classifier, self._given = classifier, given or GivenAgain()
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
        task: str | None = None,
        class_names: Sequence[str] | None = None,
        ids: Any = None,
        batch_size: int = BATCH_SIZE,
        previews: bool = True,
        client: Any = None,
        encoder: Any = None,
        views: Any = None,
        output: str | int | None = None,
        model_options: ModelOptions | None = None,
        ask: Any = None,
    ) -> Self:
        """Stores the activations of the model's training data in the new folder `path`.

        If a build is interrupted, its folder cannot be opened until the same call has resumed it.
        The stored samples are then compared, but not captured again. If they, the model or the
        layers differ, it warns and starts over, which a stream of unknown length cannot do. A build
        that would not fit on the disk is refused after its first batch.

        Args:
            model: A torch, Keras or ONNX model, a fitted scikit-learn estimator, a Hugging Face
                pipeline, a sentence-transformers model with a head, a `LabelWords`, `"column:NAME"`
                for answers that are in the data, or a function from a batch of samples to scores
                or classes. It may also be a spec, which the run remembers: a Hugging Face name or
                folder, `"timm:NAME"`, an .onnx or .keras file, or `"module:function"`. With
                None there is no model: the rows and their labels are the classifier.
            train_data: Labelled data. For a model with several inputs, give dictionaries or
                `((first, second), labels)`. A dictionary's arrays go to the model by name, and one
                that it has no argument for is left out. Inputs are moved to the model's device and
                precision.
            layers: As for `capture`.
            pool: As for `capture`.
            metric: As for `Repository.create`.
            task: `"single"`, `"multilabel"` for several tags, or `"entities"` in texts. By default
                it is read from the model and the labels.
            class_names: One name per class index. By default the model's own, if it has any.
            ids: A unique integer or string per sample. By default the `id` entry of dictionary
                batches, or else the position in the data. A `DataLoader` that covers only part of
                its data set gives its indices there.
            batch_size: The most samples per forward pass, for data that is not batches already.
            previews: Whether to store a small copy of each sample, for reports. Without them,
                reports show no sample at all, only ids and labels.
            client: A `dask.distributed.Client`. This process reads the data, and workers that see
                the same folder capture and write it. An interrupted build then starts over.
            encoder: A second model whose vectors are stored as further layers: a Hugging Face or
                timm name, a torch module, a `SentenceTransformer`, a fitted scikit-learn
                transformer, or a function from a batch of samples to an array, or to a dictionary
                of them for several layers. It sees the original texts, images or sounds where the
                batch has them. The whole of a long text or sound counts, up to 250,000 characters
                or 30 minutes.
            views: Changes of the input that keep its class: `"mirror"`, or functions from a batch
                of inputs to another. The model's outputs for each are evidence. A function gets a
                copy, and returns the same form. `"mirror"` takes PIL images, and arrays with their
                channels first, last or absent.
            output: As for `capture`.
            model_options: How to load the model and prepare its samples. The run remembers them.
            ask: A second, dearer model for the doubtful inputs: a function as for `model`,
                `"column:NAME"` or a `Chat`. Its replies are evidence, and `fit` learns their worth.
        """
        chosen = _build_options(locals())
        ask = second.load(ask)
        plan = planned(model, train_data, chosen, second=ask)[0]
        folder = build_run(plan, path).path
        return cls(folder, None, plan.classifier, batch_size, ask=ask)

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
        segment: Any = None,
        ask: Any = None,
        ask_cost: float = 0.02,
        really_unseen: bool = False,
        k: int = 20,
        layers: Iterable[str] | None = None,
        pool: str = "auto",
        metric: str = "braycurtis",
        task: str | None = None,
        class_names: Sequence[str] | None = None,
        ids: Any = None,
        batch_size: int = BATCH_SIZE,
        previews: bool = True,
        views: Any = None,
        output: str | int | None = None,
        model_options: ModelOptions | None = None,
        **search: Unpack[SearchOptions],
    ) -> Self:
        """Builds and fits in one call, on labelled data that the model was not trained on.

        It is for a model whose training data is not at hand, and for None as the model. Every
        sample is stored as a neighbour, and also serves to fit or calibrate, left out of its own
        search. The other arguments are those of `build` and `fit`.

        Args:
            labelled_data: The samples with their true labels. Duplicates are stored once.
            really_unseen: Data that the model seems to know by heart is refused, unless this says
                that it was not trained on it. Only plain cases show: a model that gets more than 1%
                of its training data wrong always passes.
        """
        k = checks.whole_number(k, "k", most=checks.MAX_K)
        options.check(search)
        chosen = _build_options(locals(), unseen=True)
        asked = _guarantees(locals())
        side_source, by_segment = segmenting(segment)
        ask = second.load(ask)
        plan, side_data = planned(model, labelled_data, chosen, side_source, ask)
        guarantees = Guarantees().amended(plan.classifier.classes, **asked, **by_segment)
        repository = build_and_fit(plan, side_data, path, guarantees, k, search, really_unseen, ask)
        return cls(repository.path, None, plan.classifier, batch_size, ask=ask)

    @classmethod
    def from_unlabelled(
        cls,
        model: Any,
        data: Any,
        path: str | os.PathLike[str],
        *,
        class_names: Sequence[str],
        encoder: Any = None,
        max_risk: float = 0.05,
        examples: Any = None,
        ask: Any = None,
        ask_cost: float = 0.02,
        confidence_level: float = 0.9,
        seed: int = 0,
        task: str | None = None,
        layers: Iterable[str] | None = None,
        pool: str = "auto",
        metric: str = "braycurtis",
        ids: Any = None,
        batch_size: int = BATCH_SIZE,
        previews: bool = True,
        views: Any = None,
        output: str | int | None = None,
        model_options: ModelOptions | None = None,
    ) -> Self:
        """Begins to label a finite pool of inputs, with as few answers from people as it can.

        `queue` holds the inputs to answer, and `learn` fills it again until the work is done. With
        probability `confidence_level`, at most `max_risk` of all `labels` are then wrong, and the
        run assesses new inputs under that budget. If this call is interrupted, the same one
        resumes it. The other arguments are those of `build`.

        Args:
            model: A classifier to start from, as for `build`, or None.
            data: The inputs. Any labels that they have are ignored.
            class_names: The classes that people answer with.
            max_risk: The highest share of wrong labels.
            examples: A few labelled inputs that are not in the pool.
            ask: A function or a `Chat`, which `learn` asks about the doubtful inputs, once each. It
                needs a pool of texts, files or a table's rows, with previews.
            ask_cost: The price of one such call, in units of a person's answer.
            confidence_level: The probability that the labels keep within it.
            seed: That of the random draws.
            task: Only `"single"` is possible.
        """
        chosen = _build_options(locals(), unseen=True)
        terms, ask = Terms.checked(max_risk, confidence_level, seed, ask_cost), second.load(ask)
        classifier = begin_pool(model, data, path, examples, chosen, terms, ask)
        return cls(path, None, classifier, batch_size, ask=ask)

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        model: Any = None,
        *,
        batch_size: int = BATCH_SIZE,
        encoder: Any = None,
        views: Any = None,
        journal: str | os.PathLike[str] | None = None,
        model_options: ModelOptions | None = None,
        ask: Any = None,
    ) -> Self:
        """Opens the run folder `path` with the model that it was built with.

        The folder holds no copy of the model, and refuses one that has changed.

        Args:
            model: The model or its spec. Without it, nothing is loaded until a call needs the
                model. That loads the one that the run names, unless it is `module:function`: a
                folder never makes layerknn import code.
            batch_size: As for `build`.
            encoder, views: The folder remembers their names. Give them again if they were
                functions.
            journal: As for `Run.open`.
            model_options: Those that differ from the ones that the folder remembers.
            ask: Give the second model again, unless it is a column: a folder never makes layerknn
                send an input anywhere. Without it the budgets still hold, and more inputs need
                review.
        """
        given = GivenAgain(model, encoder, views, model_options or ModelOptions())
        monitor = cls(path, journal, None, batch_size, given, ask)
        if model is not None:
            monitor._pipeline(monitor._state)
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
        answer: str = "model",
        class_risk: ClassBudgets | None = None,
        class_miss: ClassBudgets | None = None,
        coverage_by_class: bool = False,
        segment: Any = None,
        ask_cost: float = 0.02,
        **search: Unpack[SearchOptions],
    ) -> Self:
        """Learns the detector from labelled data that the model was not trained on, and saves it.

        With a budget or `coverage`, a seeded random part of the data is kept for calibration.
        `detector.summary()` then tells the split and the share of inputs to review. It warns if the
        new detector lacks a guarantee of the old one. The other arguments are those of
        `Detector.fit` and `Detector.calibrate`. Returns the monitor.

        With guarantees, it learns from a third of the data, or from a quarter of fewer than about
        500 samples. With 300 to 2,000 samples and a tight `max_risk` as the only guarantee, it also
        learns from the samples that are too doubtful ever to be accepted. To choose the parts
        yourself, `fit` without guarantees on one and `calibrate` on the other.

        Args:
            heldout_data: The samples with their true labels. About 500 do well, and a guarantee
                needs more.
            k: The number of neighbours in each layer.
            segment: Each sample's segment, or the name of a column, which the run then remembers
                for `assess`. The budgets hold within each segment. Segments that are too small or
                new share one budget.
            ask_cost: The price of one call of the second model, in reviews by a person.
        """
        checks.choice(method, "method", METHODS)
        checks.choice(output_kind, "output_kind", ["auto", *KINDS])
        asked = _guarantees(locals())
        side_source, by_segment = segmenting(segment)
        pipeline = self._pipeline(state := self._latest())
        check_method(method, pipeline.classifier.classes)
        guarantees = Guarantees().amended(pipeline.classifier.classes, **asked, **by_segment)
        observed = ObserveOptions(k, state.options(search), output_kind, side_source=side_source)
        detector, reservoir = fit_heldout(pipeline, heldout_data, guarantees, method, observed)
        self._keep(detector, state, amending=False)
        reservoir.save(state.repository)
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
        segment: Any = None,
        ask_cost: float | None = None,
        **search: Unpack[SearchOptions],
    ) -> Self:
        """Sets the guarantees anew on labelled data that `fit` has not seen, and saves them.

        Arguments that are left out stay as they were, and `{}` removes the budgets of classes.
        `segment=False` removes those of segments. The other arguments are those of
        `Detector.calibrate`. Returns the monitor.

        Args:
            heldout_data: The samples with their true labels. The model was not trained on them
                either.
            segment, ask_cost: As for `fit`.
        """
        asked = _guarantees(locals())
        side_source, by_segment = segmenting(segment)
        pipeline = self._fitted_pipeline(state := self._latest())
        guarantees = state.fitted._policy.asked.amended(
            pipeline.classifier.classes, **asked, **by_segment
        )
        guarantees.require_any()
        # What `learn` has fitted on can prove nothing, so such inputs are to show as rows.
        blocks = pipeline.observe_for(
            heldout_data,
            search,
            labels=True,
            side_source=side_source,
            apart=False,
            asked=guarantees,
        )
        observation = concatenate(list(blocks))
        self._keep(state.fitted._recalibrated(observation, guarantees), state, amending=True)
        return self

    def assess(
        self,
        inputs: Any,
        *,
        record: bool = False,
        spot_check: float | str = AUTO,
        segment: Any = None,
        time: Any = None,
        **search: Unpack[SearchOptions],
    ) -> Assessment:
        """Judges the model's predictions for `inputs`. Labels are ignored. Threads may share it.

        If another process has changed the folder, this takes up the result first. An input that
        cannot be judged needs review, and has its reason in `problem`.

        A segment's name is a text of up to 200 characters, so `7`, `7.0` and `"7"` are one segment.
        Letter case counts, and spaces around it do not. An empty cell, None, NaN, `null` and `N/A`
        mean no segment, but `NA` is a name. A journal has up to 10,000 segments, and the same id in
        two segments is two inputs.

        A time may be a time or date of Python, NumPy or pandas, a text such as `2026-03-14
        09:30:00+01:00` or `14 Mar 2026`, or the seconds, milli-, micro- or nanoseconds since 1970.
        `04/03/2026` is refused unless another row shows whether the day comes first, and
        `04.03.2026` has the day first. A time before 1973, or over two days ahead, is refused.
        Record numbers keep the order of recording.

        Segments and times in arrays, tables and files are checked before the first input is
        recorded. A generator or a loader shows a fault only when it gets there.

        Args:
            record: Whether to write the verdicts to the journal, and queue the doubtful inputs for
                review. If that fails, the error counts what was recorded.
            spot_check: The share of all inputs that is also queued, at random. `"auto"` draws a
                few while all is calm, and more after a surprise.
            segment: What the inputs belong to, such as a customer: one value, one for each input,
                or the name of a column. A text names a column if the inputs have such a one. That
                column is no feature, unless the model was trained on it. By default it is the one
                that the run was fitted by, if the inputs have it. A text that is spelt almost like
                a column is refused. If a name comes from elsewhere and could be that of a column,
                give a list with it for each input. A run that was built from arrays knows no names
                of features, so if the segment is one of them, give it as an array.
            time: When the inputs arose, in the same three ways. The default, and a missing time, is
                now. A time without a zone is in this machine's.
        """
        results = self._assessed(
            inputs, record, spot_check, True, SideSource(segment, time), search
        )
        return assessment.concatenate(list(results))

    def stream(
        self,
        inputs: Any,
        *,
        record: bool = False,
        spot_check: float | str = AUTO,
        segment: Any = None,
        time: Any = None,
        **search: Unpack[SearchOptions],
    ) -> Iterator[Assessment]:
        """What `assess` gives, for a few thousand inputs at a time, so that memory stays bounded.

        The assessments keep no copy of the inputs, so their figures show only training examples.
        The arguments are those of `assess`.
        """
        return self._assessed(inputs, record, spot_check, False, SideSource(segment, time), search)

    def learn(self, inputs: Any = None, **search: Unpack[SearchOptions]) -> Self:
        """Makes a row and a lesson of every answer, as `Run.learn` does. Returns the monitor.

        Args:
            inputs: Reviewed inputs that this model has not seen, since an earlier model recorded
                them or their answers came from a report. They are matched by content or by id.
        """
        if inputs is not None:
            show_unseen(self._pipeline(self._latest()), inputs, search)
        return super().learn(**search)

    def status(
        self,
        inputs: Any = None,
        *,
        since: Any = None,
        segment: Any = None,
        **search: Unpack[SearchOptions],
    ) -> Status:
        """Tells whether the inputs have drifted, how many errors there are, and what to do.

        Args:
            inputs: One batch, which is judged as `assess` would judge it now. Its labels are used
                if it has any, and nothing is stored. Without it, the status is the journal's.
            since: Leaves out the journal's inputs that arose before a `datetime`, a date such as
                `"2026-03-01"`, or a span such as `"7d"`.
            segment: Leaves out the journal's inputs of all other segments. With `inputs`, it gives
                their segments as for `assess`.

        Example:
            >>> monitor.status(16 - x[:100]).drift  # Inverted digits
            True
        """
        if inputs is None:
            options.check(search)
            return super().status(since=since, segment=segment)
        if since is not None:
            raise ArgumentError("since selects from the journal, so give either it or inputs.")
        pipeline = self._fitted_pipeline(state := self._current())
        preview = pipeline.previewer and pipeline.previewer.postponing()
        layers = groups.layers_of(state.repository)
        unjudged: list[Unjudged] = []
        kept = {"layers": layers, "preview": preview, "side_source": SideSource(segment)}
        blocks = pipeline.observe_some(inputs, search, unjudged, labels=None, **kept)
        admitted = admission.for_status(blocks, state.fitted._scorer.fitted_on)
        return of_batch(state.repository, state.fitted, state.journal, admitted, unjudged)

    def evaluate(
        self, test_data: Any, *, max_risk: float | None = None, **search: Unpack[SearchOptions]
    ) -> "pd.DataFrame":
        """Scores the detector beside softmax and other baselines on new labelled `test_data`.

        The result has a row for each score. Its columns are fractions, except for `log_loss`, and
        none depends on the order of ties.

        - `auroc` is the probability that a wrong prediction gets more doubt than a right one.
        - `aupr_plus` and `aupr_minus` are the average precision for finding right predictions, and
          wrong ones.
        - `aurc` is the error rate among accepted predictions, averaged over all shares accepted.
          `augrc` likewise averages the accepted errors as a share of all inputs.
        - `fpr_at_95_tpr` is the share of errors that is accepted when 95% of right predictions are.
        - `coverage_at_risk` is the largest share that any threshold accepts within `max_risk`, in
          hindsight.
        - `calibration_error` is the mean gap between error probability and error rate in 15 bins of
          equal mass, and `log_loss` is in nats. Both are NaN for a score that is no probability.
        - `METRIC_diff_low` and `METRIC_diff_high` are a paired 95% interval of the difference from
          the row `attrs["against"]`, from 500 bootstrap resamples.

        `attrs["sources"]` adds one source of evidence after another, and gives each one's
        cross-validated `auroc`, `auroc_gain`, `coverage_at_risk` and `seconds_per_input`. In
        `attrs["layers"]`, `auroc_alone` is that of a layer's agreement with the prediction, and
        `auroc_gain` is what it adds to the model's confidence. Both lists are empty for tags and
        entities.

        Args:
            max_risk: The error rate for `coverage_at_risk`. By default it is the detector's budget,
                or else 2%.
        """
        from layerknn.evaluate.comparison import observe_and_evaluate

        pipeline = self._fitted_pipeline(state := self._current())
        observe, chosen = partial(pipeline.observe_for, test_data, search), state.options(search)
        return observe_and_evaluate(state.fitted, observe, state.repository, chosen, max_risk)

    def report(
        self,
        inputs: Any,
        path: str | os.PathLike[str],
        *,
        previews: bool = True,
        **search: Unpack[SearchOptions],
    ) -> Path:
        """Writes the HTML file `path`, with an overview, a review queue and a label audit.

        If `inputs` has labels, the report also compares the detector with softmax. With
        `previews=False` it shows no samples, only ids and labels. Returns the file's path.

        The path must end in .html or .htm. The queue lists 10,000 predictions, and up to 50 more
        that are unlike the training data. An input is shown with up to 4,000 characters, 128 pixels
        a side or 6 seconds of sound. Evidence is added from the top of the queue while there is
        room. The audit shows the 100 most suspect rows, and of a large repository it checks only a
        part.
        """
        pipeline = self._fitted_pipeline(state := self._current())
        detector, target = state.fitted, pages.destination(path)
        preview = pipeline.previewer.for_report if pipeline.previewer and previews else None
        unjudged: list[Unjudged] = []
        blocks = pipeline.observe_some(inputs, search, unjudged, labels=None, preview=preview)
        observation = admission.for_report(concatenate(list(blocks)), detector._scorer.fitted_on)
        report.write(target, state, observation, search, unjudged)
        return target

    def _assessed(
        self,
        inputs: Any,
        record: Any,
        spot_check: Any,
        shown: bool,
        side_source: SideSource,
        search: SearchOptions,
    ) -> Iterator[Assessment]:
        share, state = _checked_spot_check(record, spot_check), self._current()
        results = self._fitted_pipeline(state).assess(inputs, search, shown, share, side_source)
        return (report.attached(result, state.repository) for result in results)

    def _fitted_pipeline(self, state: RunState) -> Pipeline:
        """As `_pipeline`, but a run without a detector is refused before the model is loaded."""
        _ = state.fitted
        return self._pipeline(state)

    def _pipeline(self, state: RunState) -> Pipeline:
        """`state` with the model, which the first call that needs it loads."""
        if self._classifier is None:
            with _LOADING:
                if self._classifier is None:
                    self._classifier = reopen(state.repository, self._given)
        self._classifier = classifier = self._classifier.in_classes(state.repository._classes)
        return Pipeline(state, classifier, self._batch_size, self._second)

    def _ask_about(self) -> AskAbout | None:
        model = self._second
        if model is None or model._column:
            return None
        # The model is loaded only if a round has a question.
        return partial(pool_replies, model, lambda: self._pipeline(self._latest()))

    def _check_successor(self, old: RunState, new: RunState) -> None:
        super()._check_successor(old, new)
        if self._classifier and old.journal.model != new.journal.model:
            raise Error(f"{old.repository.path} now holds the run of another model. Open it again.")


def _build_options(arguments: dict[str, Any], unseen: bool = False) -> BuildOptions:
    """Those of a method's `arguments` that say how to build. They have the names of the fields."""
    own = {x.name: arguments[x.name] for x in fields(BuildOptions) if x.name in arguments}
    own["model"] = arguments["model_options"] or ModelOptions()
    return BuildOptions(**own, unseen=unseen)


def _guarantees(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of a method's `arguments` that `Guarantees.amended` takes as they are."""
    budgets = "max_risk", "confidence_level", "answer", "class_risk", "class_miss", "ask_cost"
    return {name: arguments[name] for name in (*budgets, "coverage", "coverage_by_class")}


def _checked_spot_check(record: Any, spot_check: Any) -> float | str | None:
    """The share of spot checks that these arguments of `assess` ask for, or None not to record."""
    if record not in (True, False):
        raise ArgumentError(f"record must be True or False, not {record!r:.60}.")
    if isinstance(spot_check, str) and spot_check == AUTO:
        return AUTO if record else None
    if isinstance(spot_check, bool) or not (
        isinstance(spot_check, Real) and 0 <= float(spot_check) <= 1
    ):
        raise ArgumentError(
            'spot_check must be "auto" or a share from 0 to 1, such as 0.02 for 2%, not '
            f"{spot_check!r:.60}."
        )
    if not record:
        raise ArgumentError(Option("spot_check", float(spot_check)), " needs record=True.")
    return float(spot_check)

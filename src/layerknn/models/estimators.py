"""Estimators and pipelines with scikit-learn's interface, so also XGBoost's and LightGBM's.

A fitted one also tells something of the types of a table's columns.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd

from layerknn.core import checks, samples
from layerknn.core.classes import Classes
from layerknn.core.errors import ArgumentError, Option, some
from layerknn.core.samples import is_a
from layerknn.core.tasks import MULTILABEL, SINGLE
from layerknn.data.batches import Batch
from layerknn.data.schema import GAPS, Schema
from layerknn.models import scores
from layerknn.models.callers import Caller, Independent, Layers, lent
from layerknn.models.scores import ScoreScale

METHODS = ("predict_proba", "decision_function", "predict")
# These describe the fitting, or are not kept when a model is saved.
_INCIDENTAL = re.compile(r"time|stop_words|evals?_result|cv_results|^n_iter")
NamedColumns = Iterator[tuple[str, Any]]
_NUMBERS = pd.Series([0.0])
# A vectoriser takes any text, and no gap.
_TEXTS = pd.Series(sorted(GAPS))
# Where searches, calibrators and ensembles keep a fitted estimator that gets their own inputs.
_INNER = ("best_estimator_", "calibrated_classifiers_", "estimators_", "estimator_", "estimator")


def is_estimator(model: Any) -> bool:
    return not isinstance(model, type) and any(hasattr(model, name) for name in METHODS)


class Estimator(Caller):
    """Takes the probabilities, or else the decision function, or else the classes.

    Attributes:
        first: The step that gets the samples.
    """

    framework = "scikit-learn"
    learnt = "fitted values"
    tolerance = 1e-5

    def __init__(self, native: Any) -> None:
        super().__init__(native)
        steps = list(_steps(native))
        self.first, last = steps[0], steps[-1]
        self._is_usual = hasattr(native, "get_params")
        # A library's step would have noted the names of columns, but one's own need not.
        is_own = not type(self.first).__module__.startswith("sklearn.")
        if self._is_usual and (hasattr(self.first, "n_features_in_") or not is_own):
            self.takes = "records" if type(self.first).__name__ == "DictVectorizer" else "array"
        if samples.is_a(last, "sklearn.base.RegressorMixin"):
            raise ArgumentError(f"{type(last).__name__} is a regression model, not a classifier.")
        if samples.is_a(last, "sklearn.base.ClassifierMixin") and not hasattr(native, "classes_"):
            raise ArgumentError(f"This {type(last).__name__} is not fitted. Call its fit first.")
        self.tasks = (MULTILABEL,) if _is_multilabel(native, last) else (SINGLE, MULTILABEL)
        # One-against-one decisions are no scores of classes.
        pairwise = getattr(_decider(last), "decision_function_shape", None) == "ovo"
        unusable = "decision_function" if pairwise and len(self.classes() or ()) > 2 else None
        self._method = next(x for x in METHODS if x != unusable and hasattr(native, x))
        # Support vector machines, tuned thresholds and others may answer against the highest score.
        self._decides_apart = self._method != "predict" and hasattr(native, "predict")
        objective = getattr(last, "objective", None)
        # With this objective, XGBoost's "probabilities" are 1 − margin and margin.
        self._gives_margins = objective == "binary:logitraw"
        # With this one it answers the likeliest class, but as a one-hot row if there are two.
        self._decides_apart &= objective != "multi:softprob"

    def __call__(self, batch: Batch) -> tuple[Layers, Any]:
        result = getattr(self.native, self._method)(self._given(batch.inputs))
        if self._gives_margins:
            result = np.column_stack([-result[:, 1] / 2, result[:, 1] / 2])
        elif self._method == "decision_function" and np.ndim(result) == 1:
            result = np.column_stack([-result / 2, result / 2])
        elif self._method == "predict_proba" and self._is_usual:
            result = _as_shares(result)
        return {}, result

    def stated(self, batch: Batch) -> Any:
        if not self._decides_apart:
            return None
        answers = self.native.predict(self._given(batch.inputs))
        answers = answers if isinstance(answers, list) else checks.as_array(answers, "the answers")
        several = np.ndim(answers) == 2 and np.shape(answers)[1] > 1
        # Several libraries' multi-label models look like any other until they answer.
        if several and self._is_usual:
            raise ArgumentError(
                "This is a multi-label model. Give the labels of its training, or build with ",
                Option("task", MULTILABEL),
                ".",
            )
        answers = np.ravel(answers)
        # Outside scikit-learn's conventions, `predict` may give scores, as Keras's does.
        are_scores = several or (answers.dtype.kind == "f" and (answers % 1).any())
        return None if are_scores and not self._is_usual else answers

    def independent(self, batch: Batch) -> Independent:
        native, given = self.native, partial(self._given, batch.inputs)
        stated: Any = native.predict(given()) if hasattr(native, "predict") else None
        if np.ndim(stated) == 1 and self._is_usual:
            raise ArgumentError(
                f"This {type(native).__name__} gives one class per sample, so it is no multi-label "
                "model. Give it one label for each sample, or fit it on a column for each label."
            )
        *before, last = _steps(native)
        if self._method == "predict":
            inner = _one_for_each(last)
            if not inner or not all(hasattr(x, "decision_function") for x in inner):
                return Independent({}, stated)
            # `MultiOutputClassifier` does not pass on its estimators' decision functions.
            features = given()
            for step in (step for step in before if hasattr(step, "transform")):
                features = step.transform(features)
            margins = np.column_stack([x.decision_function(features) for x in inner])
            return Independent({}, margins, stated, "logits")
        result = getattr(native, self._method)(given())
        if isinstance(result, list) and self._is_usual:
            # A label that was always or never there in training has a single column.
            pairs = zip(result, native.classes_, strict=True)
            result = np.column_stack([x[:, np.asarray(own) == 1].sum(axis=1) for x, own in pairs])
        if not self._is_usual:  # Its `predict` may give scores, as Keras's does.
            are_scores = getattr(stated, "dtype", np.dtype(int)).kind == "f" and (stated % 1).any()
            return Independent({}, result, None if are_scores else stated)
        are_logits = self._gives_margins or self._method == "decision_function"
        return Independent({}, result, stated, "logits" if are_logits else "probabilities")

    def thresholds(self) -> tuple[float, ...] | None:
        *_, last = _steps(self.native)
        found = tuple(map(_threshold, _one_for_each(last)))
        return found if set(found) - {0.5} else None

    def decided(self, batch: Batch) -> Any:
        """Its scores with its own answers ahead, for a model of which it is the last part."""
        if SINGLE not in self.tasks:
            _, result, stated, gives = self.independent(batch)
            return (
                ScoreScale(gives == "probabilities").logits(result, stated > 0) if gives else result
            )
        result, answers, own = self(batch)[1], self.stated(batch), self.classes()
        if answers is None:
            return result
        result = checks.as_array(result, "the scores")
        classes = Classes(result.shape[1]) if own is None else Classes.of(own, None)
        return scores.favouring(result, scores.indices(answers, classes))

    def classes(self) -> Sequence[Any] | None:
        classes = getattr(self.native, "classes_", None)
        return None if classes is None or SINGLE not in self.tasks else list(classes)

    def columns(self) -> Sequence[str] | None:
        names = list(getattr(self.native, "feature_names_in_", ()))
        # Some versions of LightGBM name the columns of an array so.
        numbered = names == [f"Column_{index}" for index in range(len(names))]
        made_up = numbered and type(self.first).__module__.startswith("lightgbm")
        # What a ColumnTransformer drops is no input. It may even be the label.
        if read := getattr(self.first, "_transformer_to_input_indices", None):
            kept = (name for name, step, _ in self.first.transformers_ if step != "drop")
            used = {index for name in kept for index in read[name]}
            names = [name for index, name in enumerate(names) if index in used]
        return None if made_up or not names else list(map(str, names))

    def fingerprint(self) -> str:
        if not self._is_usual:  # Its attributes could be anything.
            return ""
        digest = hashlib.sha256()
        for part in _learnt(self.native, set()):
            digest.update(part)
        return digest.hexdigest()

    def _given(self, inputs: Any) -> Any:
        if self._is_usual and isinstance(inputs, list) and isinstance(inputs[0], str):
            return pd.Series(inputs)  # It serves as a list, and has `.str`.
        if hasattr(inputs, "detach") and not samples.is_a(self.native, "torch.nn.Module"):
            return checks.as_array(inputs, "the inputs")
        return lent(inputs)


def _steps(model: Any) -> Iterator[Any]:
    """The estimators that a batch passes through."""
    model = getattr(model, "best_estimator_", model)
    if not isinstance(getattr(model, "steps", None), list):
        yield model
        return
    for _, step in model.steps:
        yield from _steps(step)


def _is_multilabel(model: Any, last: Any) -> bool:
    """As far as it shows without a call. Outputs of other classes than 0 and 1 are refused."""
    outputs = [own for own in getattr(model, "classes_", ()) if np.ndim(own)]
    if others := [own for own in outputs if not set(own) <= {0, 1}]:
        raise ArgumentError(
            f"This is a multi-output model, with an output of the classes {some(list(others[0]))}. "
            "Make a run for each output, or fit it on a column of zeros and ones for each label."
        )
    if hasattr(last, "get_booster"):
        stated = json.loads(last.get_booster().save_config())["learner"]["learner_model_param"]
        return int(stated.get("num_target", 1)) > 1
    seen = getattr(getattr(last, "_label_binarizer", None), "y_type_", "")
    return bool(outputs) or getattr(last, "multilabel_", False) or seen.startswith("multilabel")


def _one_for_each(model: Any) -> list[Any]:
    """The estimator that decides each label. One-against-the-rest does not ask its own to."""
    if samples.is_a(model, "sklearn.multioutput.ClassifierChain"):
        return [model.estimators_[place] for place in np.argsort(model.order_)]
    is_several = samples.is_a(model, "sklearn.multioutput.MultiOutputClassifier")
    return list(model.estimators_) if is_several else []


def _threshold(model: Any) -> float:
    """The probability from which a binary estimator with a tuned or fixed threshold says 1."""
    *_, last = _steps(model)
    if not type(last).__name__.startswith(("TunedThreshold", "FixedThreshold")):
        return 0.5
    found = getattr(last, "best_threshold_", getattr(last, "threshold", "auto"))
    if found == "auto":
        return 0.5
    if last.response_method == "decision_function" or not hasattr(last, "predict_proba"):
        found = import_module("scipy.special").expit(found)
    return float(np.clip(found, 1e-6, 1 - 1e-6))


def _decider(model: Any) -> Any:
    """The estimator whose decision function a wrapper passes on as its own."""
    *_, last = _steps(model)
    for name in ("final_estimator_", "estimator_"):
        if (inner := getattr(last, name, None)) is not None:
            return _decider(inner)
    return last


def _as_shares(result: Any) -> Any:
    """Scales rows of one-against-all probabilities to a sum of 1. They would pass for logits."""
    if not isinstance(result, np.ndarray) or result.ndim != 2 or result.shape[1] < 2:
        return result
    sums = result.sum(axis=1, keepdims=True)
    unscaled = (abs(sums - 1) > 1e-3) & (sums > 0)
    return (
        result / np.where(unscaled, sums, 1) if 0 <= result.min() <= result.max() <= 1 else result
    )


def _learnt(value: Any, seen: set[int]) -> Iterator[bytes]:
    """The fitted values in an estimator, in an order that saving and loading it keeps."""
    if isinstance(value, str | int | float | np.generic):
        yield samples.spelt(value).encode(errors="replace")
    elif samples.is_sparse(value):
        yield from _learnt(value.data, seen)
    elif isinstance(value, np.ndarray) and value.dtype.names:  # The gaps between fields are noise.
        yield from _learnt([value[name] for name in value.dtype.names], seen)
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield value.tobytes()
    elif isinstance(value, Mapping):
        yield from _learnt(sorted(value.items(), key=lambda item: str(item[0])), seen)
    elif isinstance(value, list | tuple | np.ndarray):
        for part in value.flat if isinstance(value, np.ndarray) else value:
            yield from _learnt(part, seen)
    elif id(value) not in seen and not callable(value):
        seen.add(id(value))
        yield from _learnt(_fitted(value), seen)


def _fitted(model: Any) -> Any:
    if hasattr(model, "get_booster"):
        # A wrapper keeps the unfitted estimator of which it has fitted copies.
        return model.get_booster().get_dump() if model.__sklearn_is_fitted__() else []
    if hasattr(model, "booster_"):
        return model.booster_.model_to_string().partition("end of trees")[0]
    if hasattr(model, "node_count"):  # A tree.
        return [model.feature, model.threshold, model.value]
    fields = getattr(model, "__dict__", {})
    if not hasattr(model, "get_params"):
        return [x for x in fields.values() if isinstance(x, np.ndarray) or hasattr(x, "get_params")]
    kept = ("steps", "transformer_list", "estimator", "threshold", "_predictors", "_fit_X", "_y")
    return {
        name: value
        for name, value in fields.items()
        if name in kept or (name.endswith("_") and name[0] != "_" and not _INCIDENTAL.search(name))
    }


def declared_schema(model: Any, names: Sequence[str]) -> Schema:
    """What the encoders, scalers and trees in `model` have learnt of the columns `names`."""
    schema = Schema.of(_columns([model], list(names)))
    return replace(schema, types={x: schema.types[x] for x in names if x in schema.types})


def _columns(steps: list[Any], names: list[str]) -> NamedColumns:
    """Examples of each column, from the first of `steps` that does more than pass it on."""
    step, *rest = steps or [None]
    own = getattr(step, "__dict__", {})
    if isinstance(own.get("steps"), list):
        yield from _columns([*(inner for _, inner in step.steps), *rest], names)
    elif _passes_on(step):
        yield from _columns(rest, names)
    elif "transformers_" in own:
        for title, inner, _ in step.transformers_ if "feature_names_in_" in own else ():
            taken = step.feature_names_in_[step._transformer_to_input_indices[title]]
            yield from _columns([inner], [name for name in taken if name in names])
    elif "vocabulary_" in own and len(names) == 1 and hasattr(step, "build_analyzer"):
        yield names[0], _TEXTS
    elif getattr(step, "n_features_in_", len(names)) != len(names):
        return
    elif "categories_" in own:
        # As a series of objects, they keep the type that the encoder compares with.
        yield from zip(names, (pd.Series(x, dtype=x.dtype) for x in step.categories_), strict=True)
    elif hasattr(step, "get_booster"):
        yield from _of_xgboost(step.get_booster(), names)
    elif hasattr(step, "booster_"):
        yield from _of_lightgbm(step.booster_, names)
    elif own.get("_preprocessor") is not None:  # That of scikit-learn's boosted trees.
        yield from _columns([step._preprocessor], names)
    elif own.keys() & {"scale_", "coef_", "coefs_", "tree_", "support_vectors_"}:
        yield from ((name, _NUMBERS) for name in names)
    elif (inner := next((own[x] for x in _INNER if own.get(x) is not None), None)) is not None:
        inner = inner[0] if isinstance(inner, list) else inner
        if _is_fitted(inner):
            yield from _columns([inner], names)


def _passes_on(step: Any) -> bool:
    unchanged = is_a(step, "sklearn.preprocessing.FunctionTransformer") and step.func is None
    return unchanged or is_a(step, "sklearn.impute.SimpleImputer") or step == "passthrough"


def _is_fitted(model: Any) -> bool:
    """A calibrator's parts have no features of their own, but do hold the estimator."""
    return hasattr(model, "n_features_in_") or hasattr(model, "calibrators")


def _of_xgboost(booster: Any, names: list[str]) -> NamedColumns:
    if "c" not in (booster.feature_types or ()):
        yield from ((name, _NUMBERS) for name in names)
    elif hasattr(booster, "get_categories"):
        known = booster.get_categories(export_to_arrow=True).to_arrow()
        for name, (_, values) in zip(names, known or (), strict=False):
            yield name, _NUMBERS if values is None else pd.Categorical(values.to_pylist())


def _of_lightgbm(booster: Any, names: list[str]) -> NamedColumns:
    positions, known = booster.params.get("categorical_column") or [], booster.pandas_categorical
    # It lists ordered categories too, but does not say where those are.
    if not known or len(positions) == len(known):
        values = dict(zip(positions, known or (), strict=False))
        for position, name in enumerate(names):
            yield name, pd.Categorical(values[position]) if position in values else _NUMBERS

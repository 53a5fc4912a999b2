"""The types of a table's columns, as far as a fitted estimator says."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from layerknn.core.samples import is_a
from layerknn.data.schema import GAPS, Schema

Columns = Iterator[tuple[str, Any]]
_NUMBERS = pd.Series([0.0])
# A vectoriser takes any text, and no gap.
_TEXTS = pd.Series(sorted(GAPS))
# Where searches, calibrators and ensembles keep a fitted estimator that gets their own inputs.
_INNER = ("best_estimator_", "calibrated_classifiers_", "estimators_", "estimator_", "estimator")


def declared(model: Any, names: Sequence[str]) -> Schema:
    """What the encoders, scalers and trees in `model` have learnt of the columns `names`."""
    schema = Schema.of(_columns([model], list(names)))
    return replace(schema, types={x: schema.types[x] for x in names if x in schema.types})


def _columns(steps: list[Any], names: list[str]) -> Columns:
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


def _of_xgboost(booster: Any, names: list[str]) -> Columns:
    if "c" not in (booster.feature_types or ()):
        yield from ((name, _NUMBERS) for name in names)
    elif hasattr(booster, "get_categories"):
        known = booster.get_categories(export_to_arrow=True).to_arrow()
        for name, (_, values) in zip(names, known or (), strict=False):
            yield name, _NUMBERS if values is None else pd.Categorical(values.to_pylist())


def _of_lightgbm(booster: Any, names: list[str]) -> Columns:
    positions, known = booster.params.get("categorical_column") or [], booster.pandas_categorical
    # It lists ordered categories too, but does not say where those are.
    if not known or len(positions) == len(known):
        values = dict(zip(positions, known or (), strict=False))
        for position, name in enumerate(names):
            yield name, pd.Categorical(values[position]) if position in values else _NUMBERS

"""Chooses a manifest's format version: the lowest at which every reader reads it rightly.

Version 1 is what release 1.0 understands. That release refuses a higher version and says why, so
anything that it would misread, or call damaged, makes the version 2.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from layerknn.core.classes import UNKNOWN

_METADATA = {"capture", "cli", "previews", "feature_names", "data_digest"}
_RECIPE = {"version", "framework", "pool", "layers", "output", "fingerprint"}
_FRAMEWORKS = ("torch", "keras", "onnx")
_LAYER = {"name", "shape", "width", "method", "batch_axis", "channels_first", "grid"}
_METHODS = ("flatten", "grid", "mean", "last")
_SETTINGS = {
    *("version", "model", "input_kind", "preprocessor", "max_length", "image_size", "channels"),
    *("pixel_max", "mean", "std", "text_column", "label_column", "id_column", "image_column"),
    "feature_columns",
}
_INPUT_KINDS = (None, "text", "image", "features")


def needed(metadata: Mapping[str, Any], labels: Iterable[np.ndarray]) -> int:
    """The version of a folder with this `metadata`, and these `labels` in its shards."""
    first = (
        set(metadata) <= _METADATA
        and ("capture" not in metadata or _first_recipe(metadata["capture"]))
        and ("cli" not in metadata or _first_settings(metadata["cli"]))
        and not any(UNKNOWN in part for part in labels)
    )
    return 1 if first else 2


def _first_recipe(recipe: Any) -> bool:
    return (
        _within(recipe, _RECIPE)
        and recipe.get("version") == 1
        and recipe.get("framework") in _FRAMEWORKS
        and all(
            _within(layer, _LAYER) and layer.get("method") in _METHODS
            for layer in (*recipe.get("layers", ()), recipe.get("output"))
        )
    )


def _first_settings(settings: Any) -> bool:
    return (
        _within(settings, _SETTINGS)
        and settings.get("version") == 1
        and settings.get("input_kind") in _INPUT_KINDS
    )


def _within(entry: Any, keys: set[str]) -> bool:
    return isinstance(entry, Mapping) and set(entry) <= keys

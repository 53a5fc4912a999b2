"""Lists a model's layers when there is no data to run it on."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from layerknn.capturing import list_layers
from layerknn.capturing.capturer import ListedLayer
from layerknn.capturing.frameworks import ModelError
from layerknn.cli.messages import note
from layerknn.cli.models import Loaded
from layerknn.cli.preprocessing import encoder, refuse_unused
from layerknn.cli.samples import Sample
from layerknn.cli.settings import Settings, refuse_given
from layerknn.errors import Error

USUAL_SIDES = (224, 32, 28, 64, 96, 128, 256, 16, 8)
TOKENS = 16
_PLACE = "the made-up sample"


def layers_without_data(loaded: Loaded, settings: Settings, pool: str) -> list[ListedLayer]:
    """The layers for the first made-up input that the model runs on."""
    given = vars(settings)
    refuse_given(given, ("pixel_max", "mean", "std"), "without DATA")
    refuse_unused(loaded, given, loaded.takes or "image")
    cause = None
    for inputs in _guesses(loaded, settings, pool):
        try:
            layers = list_layers(loaded.model, inputs, pool)
        except ModelError as error:
            cause = error
            continue
        shapes = [array.shape[1:] for array in inputs.values() if isinstance(array, np.ndarray)]
        note(f"Shapes are for a made-up input of shape {shapes[0]}. Add DATA for a real one.")
        return layers
    raise Error(
        "Cannot tell what input this model takes. Add some: layerknn layers MODEL DATA"
    ) from cause


def _guesses(loaded: Loaded, settings: Settings, pool: str) -> Iterator[dict[str, Any]]:
    if loaded.takes == "text":
        sample = Sample(_PLACE, "A short text.")
        yield encoder(loaded, settings, "text", sample, pool)[0]([sample])
    elif loaded.takes or settings.image_size:
        sample = Sample(_PLACE, Image.new("RGB", (224, 224), "red"))
        yield encoder(loaded, settings, "image", sample, pool)[0]([sample])
    else:
        for side in USUAL_SIDES:
            if shapes := _shapes(loaded, side):
                yield {name: np.ones((1, *shape), kind) for name, (shape, kind) in shapes.items()}


def _shapes(loaded: Loaded, side: int) -> dict[str, tuple[tuple[int, ...], type]]:
    """Each input's shape and type, as declared or as a torch model's first layer suggests."""
    if loaded.model.framework != "torch":
        # These frameworks' adapters cast whole numbers to the declared type.
        return {
            name: (tuple(n or (side if len(shape) == 3 else TOKENS) for n in shape), np.int32)
            for name, shape in getattr(loaded.model, "input_shapes", {}).items()
        }
    for module in loaded.native.modules():
        if hasattr(module, "num_embeddings"):
            return {"inputs": ((TOKENS,), np.int64)}
        if hasattr(module, "in_channels") and hasattr(module, "kernel_size"):
            return {"inputs": ((module.in_channels, *[side] * len(module.kernel_size)), np.float32)}
        if hasattr(module, "input_size") and hasattr(module, "hidden_size"):
            return {"inputs": ((TOKENS, module.input_size), np.float32)}
        if hasattr(module, "in_features"):
            return {"inputs": ((module.in_features,), np.float32)}
    return {}

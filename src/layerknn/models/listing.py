"""Lists a model's layers when there is no data to run it on."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from layerknn.core.errors import Error
from layerknn.data.records import Sample
from layerknn.data.settings import Settings, refuse_given
from layerknn.models.networks.capturer import ListedLayer, list_layers
from layerknn.models.networks.frameworks import ModelError
from layerknn.models.preprocessing import encoder, refuse_unused
from layerknn.models.specs import Loaded

USUAL_SIDES = (224, 32, 28, 64, 96, 128, 256, 16, 8)
TOKENS = 16
_PLACE = "the made-up sample"


def layers_without_data(
    loaded: Loaded, settings: Settings, pool: str, output: str | None
) -> tuple[list[ListedLayer], tuple[int, ...]]:
    """The layers for the first made-up input that the model runs on, and that input's shape."""
    given = vars(settings)
    refuse_given(given, ("bit_depth", "pixel_max", "mean", "std"), "without DATA")
    refuse_unused(loaded, given, loaded.takes or "image")
    cause = None
    for inputs in _guesses(loaded, settings, pool):
        try:
            layers = list_layers(loaded.model, inputs, pool, output)
        except ModelError as error:
            cause = error
            continue
        shapes = [array.shape[1:] for array in inputs.values() if isinstance(array, np.ndarray)]
        return layers, shapes[0]
    raise Error(
        "Cannot tell what input this model takes. Add some: layerknn layers MODEL DATA"
    ) from cause


def _guesses(loaded: Loaded, settings: Settings, pool: str) -> Iterator[dict[str, Any]]:
    if loaded.takes == "text":
        sample = Sample(_PLACE, "A short text.")
        yield encoder(loaded, settings, "text", sample, pool)[0]([sample])
    elif loaded.takes == "audio":
        sample = Sample(_PLACE, {"array": np.sin(np.arange(16_000.0)), "sampling_rate": 16_000})
        yield encoder(loaded, settings, "audio", sample, pool)[0]([sample])
    elif loaded.takes or settings.image_size:
        sample = Sample(_PLACE, Image.new("RGB", (224, 224), "red"))
        yield encoder(loaded, settings, "image", sample, pool)[0]([sample])
    else:
        expected = loaded.model.expected()
        kind = np.int32 if expected.whole_numbers else np.float32
        for side in USUAL_SIDES if expected.shapes else ():
            yield {
                name: np.ones(
                    (1, *(n or (side if len(shape) > 1 else TOKENS) for n in shape)), kind
                )
                for name, shape in expected.shapes.items()
            }

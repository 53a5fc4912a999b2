"""What a repository remembers of its capture, so that queries are captured the same way."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from layerknn.capturing.pooling import GRID_SIDE, METHODS, Layer
from layerknn.errors import Error

VERSION = 1


@dataclass(frozen=True)
class Recipe:
    """The layers and their pooling, the model's output, and a digest of its weights."""

    framework: str
    pool: str
    layers: tuple[Layer, ...]
    output: Layer
    fingerprint: str = ""

    @property
    def classes(self) -> int:
        """The number of classes. A single output column stands for two."""
        return max(self.output.width, 2)

    @property
    def bytes_per_sample(self) -> int:
        """The size of one sample's float32 vectors."""
        return 4 * sum(layer.width for layer in self.layers)

    def to_json(self) -> dict[str, Any]:
        """The recipe as plain values."""
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        """Reads what `to_json` gave."""
        try:
            fields = dict(stored)
            version = fields.pop("version")
            if version != VERSION:
                raise Error(
                    f"The capture recipe has format version {version}, and this layerknn reads "
                    f"version {VERSION}. Upgrade layerknn."
                )
            layers = tuple(map(_layer, fields.pop("layers")))
            return cls(layers=layers, output=_layer(fields.pop("output")), **fields)
        except (KeyError, TypeError, ValueError) as error:
            raise Error(
                f"The capture recipe is damaged ({error!r}). Build the repository again."
            ) from error


def _layer(fields: Any) -> Layer:
    layer = Layer(**{**fields, "shape": tuple(fields["shape"]), "grid": tuple(fields["grid"])})
    numbers = (*layer.shape, *layer.grid, layer.width, layer.batch_axis + 1)
    axes = {"flatten": len(layer.shape), "grid": len(layer.grid) + 1, "mean": 2, "last": 2}
    if not (
        isinstance(layer.name, str)
        and all(isinstance(number, int) and number > 0 for number in numbers)
        and layer.method in METHODS
        and layer.batch_axis <= len(layer.shape) == axes[layer.method]
        and max(layer.grid, default=1) <= GRID_SIDE
    ):
        raise ValueError(f"invalid layer {layer.name!r}")
    return layer

"""What a repository remembers of its capture, so that queries are captured the same way."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from layerknn.core.errors import Error
from layerknn.models.networks.padding import Padding
from layerknn.models.networks.pooling import FRAME_ORDERS, GRID_SIDE, METHODS, Layer
from layerknn.models.networks.probe import Probe

VERSION = 2
_SINGLY = (None, "padded", "unpadded")


@dataclass(frozen=True)
class Recipe:
    """The layers and their pooling, the model's output, and a digest of its weights.

    Attributes:
        autocast: The precision of any `torch.autocast` at the build, by kind of device. Version 1
            has None, and leaves that to the caller.
        padding: What marks padding, for a model that takes no known mask.
        singly: `padded` or `unpadded`, if each sample is to have a forward pass of its own.
    """

    framework: str
    pool: str
    layers: tuple[Layer, ...]
    output: Layer
    fingerprint: str = ""
    autocast: Mapping[str, str] | None = None
    padding: Padding | None = None
    singly: str | None = None
    probe: Probe | None = field(default=None, compare=False)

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
        plain = _without_defaults(self) | {"fingerprint": self.fingerprint}
        plain.update(layers=list(map(_without_defaults, self.layers)))
        return {"version": VERSION, **plain, "output": _without_defaults(self.output)}

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        """Reads what `to_json` gave."""
        try:
            given = dict(stored)
            version = given.pop("version")
            if version not in range(1, VERSION + 1):
                raise Error(
                    f"The capture recipe has format version {version}, and this layerknn reads "
                    f"up to version {VERSION}. Upgrade layerknn."
                )
            layers, output = tuple(map(_layer, given.pop("layers"))), _layer(given.pop("output"))
            if "probe" in given:
                widths = {layer.name: layer.width for layer in (*layers, output)}
                given["probe"] = Probe.from_json(given["probe"], widths)
            if "padding" in given:
                name, position, value = given["padding"]
                given["padding"] = Padding(name and str(name), abs(int(position)), int(value))
            precisions = set(dict(given.get("autocast", {})).values())
            if (
                precisions - {"float16", "bfloat16", "float32"}
                or given.get("singly") not in _SINGLY
            ):
                raise ValueError("invalid way of running")
            return cls(layers=layers, output=output, **given)
        except (KeyError, TypeError, ValueError) as error:
            raise Error(
                f"The capture recipe is damaged ({error!r}). Build the repository again."
            ) from error


def _without_defaults(item: Any) -> dict[str, Any]:
    plain = asdict(item)
    return {x.name: plain[x.name] for x in fields(item) if plain[x.name] != x.default}


def _layer(given: Any) -> Layer:
    layer = Layer(**{**given, "shape": tuple(given["shape"]), "grid": tuple(given["grid"])})
    numbers = (*layer.shape, *layer.grid, layer.width, layer.batch_axis + 1, layer.stride + 1)
    axes = {"flatten": len(layer.shape), "grid": len(layer.grid) + 1, "mean": 2, "last": 2}
    if not (
        isinstance(layer.name, str)
        and all(isinstance(number, int) and number > 0 for number in numbers)
        and layer.method in METHODS
        and layer.batch_axis <= len(layer.shape) == axes[layer.method]
        and max(layer.grid, default=1) <= GRID_SIDE
        and isinstance(layer.part, str | None)
        and layer.frames in (None, *FRAME_ORDERS)
        and isinstance(layer.offset + layer.appended, int)
    ):
        raise ValueError(f"invalid layer {layer.name!r}")
    return layer

"""What a repository remembers of its capture, so that queries are captured the same way.

The manifest's entry `capture` has the fields of `Recipe`, without those at their default, and a
`version`, of which a higher one is refused. Each of `layers`, and `output`, has the fields of
`pooling.Layer`. `padding` has an input's name, the position and the value that mark padding. In the
`probe`, `form` and `noise` give each input's shape, type and range, from which two inputs are drawn
with seed 0. Its `sketches` have up to 16 sums for each layer and input, which must agree within
`tolerance`. Runs of release 1.0 have no probe.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from itertools import pairwise
from math import prod
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np

from layerknn.core import samples
from layerknn.core.errors import ArgumentError, Error, Option, some
from layerknn.data.batches import arrays_of
from layerknn.models.networks.frameworks import Model, running
from layerknn.models.networks.padding import Padding, guessed_mask, unpadded
from layerknn.models.networks.pooling import Layer, casting
from layerknn.models.probe import Response

VERSION = 2
# A pass on the CPU gets feature maps of this size for every two threads, and a few samples anyway.
_MAP_BYTES, _LEAST_SAMPLES = 2**24, 4
_PRECISIONS = {"float16", "bfloat16", "float32"}

Vectors = dict[str, np.ndarray]


@dataclass(frozen=True)
class Recipe:
    """The layers and their pooling, the model's output, and a digest of its weights.

    Attributes:
        framework: `torch`, `keras` or `onnx`, and `none` for no model. One that is only called has
            `scikit-learn`, `function`, `column`, `sentence-transformers`, `cross-encoder`,
            `language`, `zero-shot` or `token-classification`.
        fingerprint: A SHA-256 of the weights or the fitted values. It is empty for a function.
        autocast: The precision of any `torch.autocast` at the build, by kind of device. None
            leaves that to the caller. It is all that version 1, which had no such key, needs.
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
    singly: Literal["padded", "unpadded"] | None = None
    probe: Response | None = field(default=None, compare=False)

    @property
    def classes(self) -> int:
        """The number of classes. A single output column stands for two."""
        return max(self.output.width, 2)

    @property
    def bytes_per_sample(self) -> int:
        """The size of one sample's float32 vectors."""
        return 4 * sum(layer.width for layer in self.layers)

    def vectors(self, model: Model, inputs: Any, more: Sequence[Layer] = ()) -> Vectors:
        """Runs `model` on one batch, for the vectors of the layers, the output and `more`."""
        wanted = {layer.name: layer for layer in (*self.layers, self.output, *more)}
        axes = len(self.probe.noise[0].shape) if self.probe else None
        with running(inputs, axes), casting(self.autocast):
            found = [
                model.run(part, list(wanted.values()), guessed_mask(part, self.padding))
                for part in self._parts(model, inputs)
            ]
        if missing := [name for name in wanted if any(name not in part for part in found)]:
            raise ArgumentError(
                f"The model did not run {some(missing)} for these inputs. Choose layers that "
                "every input passes through, with ",
                Option("layers"),
                ".",
            )
        if len(found) == 1:
            return found[0]
        return {name: np.concatenate([part[name] for part in found]) for name in wanted}

    def attempt(self, model: Model, inputs: Any) -> Vectors | None:
        """`vectors`, for inputs of our own making, which the model is free to reject."""
        try:
            return self.vectors(model, inputs)
        except ArgumentError:
            return None

    def mask(self, model: Model, inputs: Any) -> np.ndarray | None:
        """Which tokens are real, (n, tokens), if that is known."""
        guessed = guessed_mask(inputs, self.padding)
        with running(inputs):
            return model.mask(inputs) if guessed is None else guessed

    def _parts(self, model: Model, inputs: Any) -> list[Any]:
        count = len(arrays_of(inputs)[0])
        if self.singly:
            real = self.mask(model, inputs) if self.singly == "unpadded" else None
            return [unpadded(inputs, row, real) for row in range(count)]
        if (passes := self._passes(model, count)) == 1:
            return [inputs]
        ends = [count * number // passes for number in range(passes + 1)]
        return [samples.take(inputs, slice(*rows)) for rows in pairwise(ends)]

    def _passes(self, model: Model, count: int) -> int:
        """On the CPU, large feature maps are quicker in several passes.

        Each large tensor gets new pages from the system, which takes a ResNet a fifth of its time.
        Only a model that has answered the probe is known to take batches of other sizes.
        """
        size = 4 * max((prod(x.shape) for x in self.layers if x.method == "grid"), default=0)
        if not self.probe or size * count <= _MAP_BYTES or not (threads := model.cpu_threads()):
            return 1
        return -(-count // max(_MAP_BYTES * max(threads, 2) // 2 // size, _LEAST_SAMPLES))

    def to_json(self) -> dict[str, Any]:
        """The recipe as plain values."""
        plain = _without_defaults(self) | {"fingerprint": self.fingerprint}
        plain.update(layers=list(map(_without_defaults, self.layers)))
        return {"version": VERSION, **plain, "output": _without_defaults(self.output)}

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        """Reads what `to_json` gave."""
        try:
            if (version := msgspec.convert(stored, _Versioned).version) > VERSION:
                raise Error(
                    f"The capture recipe has format version {version}, and this layerknn reads "
                    f"up to version {VERSION}. Upgrade layerknn."
                )
            recipe = msgspec.convert(stored, cls)
            _refuse_unknown(stored, {"version": version, **asdict(recipe)})
            recipe._check()
        except (msgspec.ValidationError, TypeError, ValueError) as error:
            raise Error(
                f"The capture recipe is damaged ({error}). Build the repository again."
            ) from error
        return recipe

    def _check(self) -> None:
        """Raises `ValueError` for values that have the right types and still cannot be."""
        layers = (*self.layers, self.output)
        if unsound := [layer.name for layer in layers if not layer.is_sound]:
            raise ValueError(f"invalid layer {some(unsound)}")
        if self.probe and not self.probe.fits({layer.name: layer.width for layer in layers}):
            raise ValueError("invalid probe")
        if self.autocast and not _PRECISIONS.issuperset(self.autocast.values()):
            raise ValueError("invalid precision")


class _Versioned(msgspec.Struct):
    version: Annotated[int, msgspec.Meta(ge=1)]


def _refuse_unknown(stored: Any, known: Any) -> None:
    """msgspec skips the keys that a dataclass lacks, and one of them might change the vectors."""
    if isinstance(stored, dict):
        if unknown := stored.keys() - known.keys():
            raise ValueError(f"unknown entry {some(unknown)}")
        stored, known = list(stored.values()), [known[key] for key in stored]
    if isinstance(stored, list | tuple):
        for pair in zip(stored, known, strict=True):
            _refuse_unknown(*pair)


def _without_defaults(item: Any) -> dict[str, Any]:
    plain = asdict(item)
    return {x.name: plain[x.name] for x in fields(item) if plain[x.name] != x.default}

"""What a repository remembers of its capture, so that queries are captured the same way.

The manifest's entry `capture` has the fields of `CaptureRecipe`, without those at their default,
and a `version`, of which a higher one is refused. Each of `layers`, and `output`, has the fields of
`pooling.Layer`. `padding` has an input's name, the position and the value that mark padding. In the
`probe`, `form` and `noise` give each input's shape, type and range, from which two inputs are drawn
with seed 0. Its `sketches` have up to 16 sums for each layer and input, which must agree within
`tolerance`. Runs of release 1.0 have no probe.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import pairwise, product
from math import prod
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np

from layerknn.core import checks, samples
from layerknn.core.errors import ArgumentError, Error, Option, some
from layerknn.data.batches import arrays_of
from layerknn.models.networks.frameworks import Model, running
from layerknn.models.networks.padding import Padding, guessed_mask, unpadded
from layerknn.models.networks.pooling import ROUNDING, Layer, gap

VERSION = 2
# A pass on the CPU gets feature maps of this size for every two threads, and a few samples anyway.
_MAP_BYTES, _LEAST_SAMPLES = 2**24, 4
_PRECISIONS = {"float16", "bfloat16", "float32"}
_DEVICES = ("cpu", "cuda", "mps", "xpu")
NOISE_SAMPLES, MOST_VALUES, LAYER_SKETCHED = 2, 2**27, 16

Vectors = dict[str, np.ndarray]


@dataclass(frozen=True)
class Noise:
    """One input of a network: seeded uniform noise from `low` to `high`, with none of the data.

    Attributes:
        whole: Whether it consists of whole numbers.
        last: The token that ends every sequence, if there is one.
    """

    name: str | int | None
    shape: tuple[int, ...]
    dtype: str
    low: float
    high: float
    whole: bool
    last: int | None = None

    @property
    def is_sound(self) -> bool:
        """Whether it can be drawn, as a stored one must be."""
        return (
            min(self.shape, default=0) >= 0
            and prod(self.shape) <= MOST_VALUES
            and np.dtype(self.dtype).kind in "biuf"
            and bool(np.isfinite([self.low, self.high, self.last or 0]).all())
        )

    def draw(self, random: np.random.RandomState) -> np.ndarray:
        values = random.uniform(self.low, self.high + self.whole, (NOISE_SAMPLES, *self.shape))
        values = np.floor(values).clip(max=self.high) if self.whole else values
        if self.last is not None:
            values[:, -1] = self.last
        return values.astype(self.dtype)


@dataclass(frozen=True)
class Response:
    """A network's inputs of noise, a sketch of each layer, and the gap that is rounding."""

    form: Literal["array", "tuple", "dict"]
    noise: tuple[Noise, ...]
    sketches: Mapping[str, list[list[float]]]
    tolerance: float

    @classmethod
    def blanks(cls, inputs: Any, mask: np.ndarray | None, lengths: list[int]) -> Iterator[Self]:
        """Noise in the form of the batch `inputs`, as yet without sketches, the best first.

        `mask` marks its real tokens, and sequences get each of `lengths` in turn.
        """
        form: Any = next((x.__name__ for x in (dict, tuple) if isinstance(inputs, x)), "array")
        arrays = [checks.as_array(array, "the inputs") for array in arrays_of(inputs)]
        names = list(inputs) if form == "dict" else [None] * len(arrays)
        for constant, length in product((False, True), lengths):
            noise = tuple(
                _noise_like(name, array, mask, length, constant)
                for name, array in zip(names, arrays, strict=True)
            )
            if all(x.is_sound for x in noise):
                yield cls(form, noise, {}, 0)

    def inputs(self) -> Any:
        # Unlike a Generator's, this stream stays the same in every version of NumPy.
        random = np.random.RandomState(0)
        arrays = [noise.draw(random) for noise in self.noise]
        if self.form == "dict":
            return {noise.name: array for noise, array in zip(self.noise, arrays, strict=True)}
        return tuple(arrays) if self.form == "tuple" else arrays[0]

    def of(self, vectors: Mapping[str, np.ndarray], tolerance: float) -> Self | None:
        """This noise with the `vectors` that it gave, if they are finite."""
        sketches = {name: _layer_sketch(rows) for name, rows in vectors.items()}
        is_finite = all(np.isfinite(rows).all() for rows in sketches.values())
        return replace(self, sketches=sketches, tolerance=tolerance) if is_finite else None

    def change(self, vectors: Mapping[str, np.ndarray], rounding: float) -> str:
        """The first layer whose `vectors` are not the stored ones, and by how much, if any."""
        for name, stored in self.sketches.items():
            found = gap(np.array(stored), np.array(_layer_sketch(vectors[name])))
            if found > max(self.tolerance, rounding):
                return f'"{name}" differs by {found:.0%}'
        return ""

    def fits(self, widths: Mapping[str, int]) -> bool:
        """Whether a stored one can be drawn, and has sketches of layers of these widths."""
        sketched = all(
            np.shape(rows) == (NOISE_SAMPLES, min(widths.get(name, -1), LAYER_SKETCHED))
            for name, rows in self.sketches.items()
        )
        return sketched and bool(self.noise) and all(x.is_sound for x in self.noise)


@dataclass(frozen=True)
class CaptureRecipe:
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
    def widths(self) -> dict[str, int]:
        """Each layer's values per sample."""
        return {layer.name: layer.width for layer in self.layers}

    @property
    def bytes_per_sample(self) -> int:
        """The size of one sample's float32 vectors."""
        return 4 * sum(layer.width for layer in self.layers)

    def vectors(self, model: Model, inputs: Any, more: Sequence[Layer] = ()) -> Vectors:
        """Runs `model` on one batch, for the vectors of the layers, the output and `more`."""
        wanted = {layer.name: layer for layer in (*self.layers, self.output, *more)}
        axes = len(self.probe.noise[0].shape) if self.probe else None
        with running(inputs, axes), _casting(self.autocast):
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

    def rounding(self, model: Model) -> float:
        """The largest gap that rounding explains when `model` runs by this recipe."""
        precisions = (self.autocast or {}).values()
        return max([model.rounding(), *(ROUNDING.get(x, 0) for x in precisions)])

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


def _noise_like(name: Any, array: np.ndarray, mask: Any, length: int, constant: bool) -> Noise:
    """Noise like a batch's `array`, whose sequences under `mask` get this `length`.

    The range lies within the data's, because an index beyond it can disable a GPU.
    """
    shape, last = list(array.shape[1:]), None
    values = np.nan_to_num(array[:64].astype(np.float32), posinf=0, neginf=0)
    whole_columns = (values == values.round()).reshape(-1, (shape or [1])[-1]).all(0)
    whole = bool(whole_columns.all())
    is_sequence = mask is not None and mask.shape[1] in shape
    if is_sequence:
        shape[shape.index(mask.shape[1])] = length
    if is_sequence and array.shape == mask.shape and whole:
        real = array[mask]
        low, high = _toward_zero(real.min()), _toward_zero(real.max())
        # Special tokens tend to have the lowest numbers.
        low = max(low, high // 2) if high > 1 else low
        ends = array[np.arange(len(array)), mask.shape[1] - 1 - mask[:, ::-1].argmax(1)]
        if len(np.unique(array, axis=0)) > 1 and (ends == ends[0]).all():
            last = int(ends[0])
    elif mask is not None and array.ndim == 1 and np.array_equal(array, mask.sum(1)):
        low = high = length
    elif array.dtype != np.uint8 and (whole or (array.ndim == 2 and whole_columns.any())):
        # Each column may number categories of its own.
        low = float(values.min() >= 1)
        high = max(_toward_zero(values.reshape(-1, len(whole_columns)).max(0).min()), 1)
    else:
        low, high = map(_toward_zero, np.percentile(values, [2, 98]))
        low, high = (low, high) if low < high else (min(low, 0), max(high, 1))
    low = high if constant else low
    return Noise(name, tuple(shape), array.dtype.name, float(low), float(high), whole, last)


def _toward_zero(value: Any) -> float:
    """The next power of two, so that no more than a magnitude is kept."""
    return (
        float(np.sign(float(value)) * 2.0 ** np.floor(np.log2(abs(float(value))))) if value else 0
    )


def _layer_sketch(vectors: np.ndarray) -> list[list[float]]:
    """A few signed sums of each row's values. Distances stay about what they were."""
    # A masked class has a score of −inf or −1e9, which would hide all the others.
    rows = np.where(vectors < -1e8, 0, vectors).astype(np.float64)
    if rows.shape[1] > LAYER_SKETCHED:
        rows *= np.random.RandomState(0).randint(2, size=rows.shape[1]) * 2 - 1
        rows = np.stack([rows[:, i::LAYER_SKETCHED].sum(1) for i in range(LAYER_SKETCHED)], 1)
    return [[float(f"{value:.6g}") for value in row] for row in rows]


def autocast() -> dict[str, str]:
    """The precision that a `torch.autocast` around this call sets, for each kind of device."""
    torch = sys.modules.get("torch")
    return {
        device: str(torch.get_autocast_dtype(device)).removeprefix("torch.")
        for device in _DEVICES
        if torch is not None and torch.is_autocast_enabled(device)
    }


@contextmanager
def _casting(wanted: Mapping[str, str] | None) -> Iterator[None]:
    """Puts what `autocast` once gave in place of the caller's. None leaves the caller's."""
    torch, present = sys.modules.get("torch"), autocast()
    if torch is None or wanted is None or wanted == present:
        yield
        return
    with ExitStack() as stack:
        for device in _DEVICES:
            name = wanted.get(device)
            if name != present.get(device) and getattr(torch, device).is_available():
                dtype = name and getattr(torch, name)
                stack.enter_context(torch.autocast(device, dtype, enabled=bool(name)))
        yield

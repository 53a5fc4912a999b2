"""Turns texts, images, sounds and tables into the inputs of a network."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib import import_module
from typing import Any, Literal, Self

import numpy as np
from PIL import Image

from layerknn.core import checks, samples
from layerknn.core.errors import ArgumentError, Either, Error, require, warn
from layerknn.core.tasks import MULTILABEL, SINGLE
from layerknn.data import media
from layerknn.data.batches import Batch, arrays_of, at, batch_of, is_array, is_bare, numeric
from layerknn.data.settings import MAX_SIDE, Kind, Settings, refuse_given
from layerknn.models import hub
from layerknn.models.callers import calling, originals, texts
from layerknn.models.networks.frameworks import Expected, Model, adapt
from layerknn.models.options import IMAGE_OPTIONS, PREPROCESSING, ModelOptions
from layerknn.models.tokens import OwnTokens, Tokenizing, fixed_length, give_padding, most_tokens

KINDS: dict[str, Kind] = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_values": "audio",
    "input_features": "audio",
}
_PROBLEM_TYPES = {
    "single_label_classification": (SINGLE,),
    "multi_label_classification": (MULTILABEL,),
}
# A model without a stated size gets the first image's, unless that looks like a camera's.
LARGEST_ASSUMED_SIDE = 1_024
# A function's form is tried on so many samples. No image has as many channels.
TRIED = 5
_SETTLING = threading.RLock()
_MAX_LENGTH = Either("max_length", "--max-length")
_IMAGE_SIZE = Either("ModelOptions.image_size", "--image-size")
_MEAN_AND_STD = Either("mean and std", "--mean and --std")
_SCALING = Either("pixel_max, ", "--pixel-max, "), _MEAN_AND_STD


@dataclass(frozen=True)
class Transform:
    """A function in its plain form, as opposed to a function of a batch as the user gave it.

    By its `kind`, it takes one RGB PIL image, or one waveform and its rate, or a list of texts and
    a list of their second texts, or a float32 array of features.

    Attributes:
        maker: Who made the function: the user, timm, or layerknn from the image options.
    """

    function: Callable[..., Any]
    kind: Kind = "image"
    maker: Literal["user", "timm", "options"] = "user"

    def __call__(self, batch: Batch) -> Any:
        """The network's inputs for a batch that `Preparer.raw` has given."""
        if self.kind == "text":
            return self.function(*texts(batch, "The model"))
        if self.kind == "features":
            is_frame = samples.is_frame(rows := batch.inputs)
            return self.function(
                np.array(samples.numbers_of(rows), np.float32) if is_frame else rows
            )
        found: list[Any] = []
        for row, sample in enumerate(batch.inputs):
            given = [sample] if self.kind == "image" else media.sound(sample).values()
            with at(batch.places[row] if batch.places else None):
                with calling("The preprocessor", [sample]):
                    found.append(_one_row(self.function(*given)))
                if _shapes(found[-1]) != _shapes(found[0]):
                    raise ArgumentError(
                        "Preprocessing gives this image another size than the others. Make it "
                        "resize them."
                    )
        return samples.joined(found)


@dataclass
class Preparer:
    """A network, and what turns a batch of raw samples into its inputs.

    Attributes:
        tool: A tokenizer, an image processor, a feature extractor, a `Transform`, or the user's
            function. Without one, the model's own is loaded or made when raw samples first come.
        own_tokens: How the model's library uses that tokenizer, as for `Tokenizing`.
        source: The Hugging Face name or folder that has the tool.
        options: What the user has given this time.
        settings: The run's, amended by those, and by what the first raw samples have settled.
        guesses: Whether images may get a guessed preprocessing, for want of any other.
    """

    model: Any
    tool: Any = None
    own_tokens: OwnTokens | None = None
    source: str | None = None
    options: ModelOptions = field(default_factory=ModelOptions)
    settings: Settings = field(default_factory=Settings)
    pool: str = "auto"
    guesses: bool = True
    _settled: bool = False

    @cached_property
    def adapted(self) -> Model:
        """The network behind its adapter."""
        return adapt(self.model)

    @property
    def kind(self) -> Kind | None:
        """Whether it takes `text`, `image` or `audio`. A function of a batch does not say."""
        if self.tool is None:
            own: Kind | None = "image" if hasattr(self.model, "pretrained_cfg") else None
            return KINDS.get(getattr(self.model, "main_input_name", ""), own)
        if isinstance(self.tool, Transform):
            return None if self.tool.kind == "features" else self.tool.kind
        if hasattr(self.tool, "tokenize"):
            return "text"
        if hasattr(self.tool, "sampling_rate"):
            return "audio"
        return "image" if "pixel_values" in getattr(self.tool, "model_input_names", ()) else None

    @property
    def maker(self) -> str | None:
        """Who made the tool, as for `Transform`. None while there is none."""
        return None if self.tool is None else getattr(self.tool, "maker", "user")

    @property
    def tasks(self) -> Sequence[str]:
        """Those that the network may have, by what it declares."""
        return _PROBLEM_TYPES.get(self.adapted.task() or "", (SINGLE, MULTILABEL))

    def classes(self) -> list[str] | None:
        """The model's own. timm's ImageNet models leave out theirs, which are folder names."""
        names = self.adapted.class_names()
        tag = (getattr(self.model, "pretrained_cfg", None) or {}).get("tag") or ""
        if not names and tag.endswith("in1k") and self.model.num_classes == 1000:
            return import_module("timm.data").ImageNetInfo().label_names()
        return names

    def serve(self, settings: Settings, pool: str) -> None:
        """Takes up the settings of a run that pools so."""
        self.settings, self.pool = settings, pool
        if hasattr(self.tool, "tokenize"):
            give_padding(self.tool, self.model)

    def with_tool(self, tool: Any) -> Self:
        """The same network behind another tool, or behind none."""
        other = copy(self)
        other.tool, other.source, other._settled = tool, None, True
        return other

    def find_tool(self) -> None:
        """Loads the model's own, if it has one and there is no other."""
        if self.tool is None and self.source:
            tool = hub.preprocessor(
                self.source, self.kind, hub.revision_of(self.model, self.source)
            )
            if hasattr(tool, "tokenize"):
                give_padding(tool, self.model)
            self.tool = tool
        elif self.tool is None and hasattr(self.model, "pretrained_cfg"):
            chosen = self.settings.image_size, self.settings.mean, self.settings.std
            self.tool = Transform(timm_transform(self.model, *chosen), maker="timm")

    def refuse_unused(self, kind: str) -> None:
        """Refuses those of the user's options that play no part in preparing samples of `kind`."""
        used = {"max_length"} if kind == "text" and hasattr(self.tool, "tokenize") else set()
        if kind == "image" and self.maker != "user":
            used = set(IMAGE_OPTIONS) - ({"pixel_max"} if self.maker == "timm" else set())
        refuse_given(
            vars(self.options),
            (name for name in PREPROCESSING if name not in used),
            f"on {kind} data with this model, which takes it as it is or brings its own "
            "preprocessing",
        )

    def settle(self, batch: Batch, building: bool = False) -> None:
        """Finds the tool, or a function's form, if `batch` is the first of raw samples."""
        if self._settled:
            return
        with _SETTLING:
            if self.tool is None and self._lacks_numbers(batch):
                self.find_tool()
                self.tool = self._from_options(batch, building) if self.tool is None else self.tool
                self._settled = True
            elif self._has_function and (kind := _plain_kind(batch)) and not self._settled:
                forms = {"batch": self.tool, "plain": Transform(self.tool, kind)}
                form = self._form(forms, batch.take(np.arange(TRIED) % len(batch)), building)
                self.tool, self._settled = forms[form], True
                self.settings = replace(self.settings, function_form=form)

    def applies(self, batch: Batch) -> bool:
        """Whether the batch is not yet as the network takes it."""
        self.settle(batch)
        if self.tool is None or self.kind is None:
            return self.tool is not None
        return not self._has_main_input(batch) and (is_bare(batch) or self._has_pixels(batch))

    def parts(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Each sound goes alone, because padding changes what many audio models hear."""
        for batch in batches:
            if self.applies(batch) and self.kind == "audio":
                yield from (batch.take(slice(row, row + 1)) for row in range(len(batch)))
            else:
                yield batch

    def pads_to_longest(self, batch: Batch) -> bool:
        """Whether it tokenises the batch, and pads it no further than its longest text needs."""
        if not (self.applies(batch) and self.kind == "text") or isinstance(self.tool, Transform):
            return False
        return self._tokenize.pads_to_longest

    def raw(self, batch: Batch) -> Batch:
        """The batch with its texts, images or sounds as its inputs, in a list."""
        found, kind = batch.originals, self.kind
        if kind and not is_array(batch.inputs):
            originals(batch, kind, "The model")
        if "image" in found and kind in (None, "image"):
            images = self._pictures(found["image"]) if kind else found["image"]
            return replace(batch, inputs=images, originals={**found, "image": images})
        if kind == "audio":
            return replace(batch, inputs=found.get("audio", batch.inputs))
        if "text_pair" in found and "text" in found:
            return replace(batch, inputs=list(zip(found["text"], found["text_pair"], strict=True)))
        return replace(batch, inputs=found.get("text", found.get("audio", batch.inputs)))

    def __call__(self, batch: Batch) -> Batch:
        """One of `parts`, with the network's inputs."""
        if not self.applies(batch):
            return batch
        # A transform of single samples names the very one that fails.
        is_single = isinstance(self.tool, Transform) and self.kind in ("image", "audio")
        place = f"{batch.places[0]}, or later" if batch.places and not is_single else None
        with at(place), calling("The preprocessor", batch.inputs):
            inputs = self._inputs(self.raw(batch))
        return replace(batch, inputs=batch_of(inputs).inputs, left_out=())

    def numbers(self, batch: Batch) -> Iterator[Batch]:
        """The batch as the network's inputs, in one part or several."""
        return (numeric(self(part)) for part in self.parts([batch]))

    def _inputs(self, batch: Batch) -> Any:
        if self.kind == "image" and is_array(batch.inputs):
            batch = replace(batch, inputs=self._pictures(batch.inputs))
        if isinstance(self.tool, Transform):
            return self.tool(batch)
        if self.kind == "text":
            return self._tokenize(*texts(batch, "The model"))
        if self.kind == "audio":
            (sound,) = originals(batch, "audio", "The model")
            return media.features(self.tool, sound)
        if self.kind == "image":  # Some processors return only torch's tensors.
            tensors = "pt" if self.adapted.framework == "torch" else "np"
            return self.tool(batch.inputs, return_tensors=tensors)
        return self.tool(batch.inputs)

    def _pictures(self, images: Any) -> list[Image.Image]:
        return media.all_pictures(images, bits=self.settings.bit_depth)

    @cached_property
    def _tokenize(self) -> Tokenizing:
        fixed, chosen = fixed_length(self.adapted), self.settings.max_length
        if fixed and chosen not in (None, fixed):
            raise Error(f"The model takes exactly {fixed} tokens. Leave out ", _MAX_LENGTH, ".")
        if chosen and chosen > (most := fixed or most_tokens(self.tool, self.model, chosen)):
            raise Error(f"The model takes at most {most} tokens. Lower ", _MAX_LENGTH, ".")
        return Tokenizing(self.tool, self.adapted, self.pool, chosen, self.own_tokens)

    @property
    def _has_function(self) -> bool:
        return self.tool is not None and self.kind is None

    @property
    def _has_image_options(self) -> bool:
        return any(getattr(self.settings, name) for name in IMAGE_OPTIONS)

    def _has_main_input(self, batch: Batch) -> bool:
        main = getattr(self.model, "main_input_name", None)
        return isinstance(batch.inputs, dict) and is_array(batch.inputs.get(main))

    def _has_pixels(self, batch: Batch) -> bool:
        """Bytes are images still to be processed, and other arrays are what a processor made."""
        dtype = getattr(batch.inputs, "dtype", "")
        # NumPy is slow to spell out a type.
        is_bytes = (
            dtype == np.uint8 if isinstance(dtype, np.dtype) else str(dtype).endswith("uint8")
        )
        return self.kind in (None, "image") and is_bytes and media.are_pictures(batch.inputs)

    def _lacks_numbers(self, batch: Batch) -> bool:
        """Whether the network could not take the batch without a tool."""
        if self._has_pixels(batch):
            return self._has_image_options
        if self.kind in batch.originals:
            return is_bare(batch) and not self._has_main_input(batch)
        if samples.is_frame(inputs := batch.inputs):
            return bool(batch.originals) and any(x.kind not in "biuf" for x in inputs.dtypes)
        return bool(batch.originals) and not any(map(is_array, arrays_of(inputs)))

    def _from_options(self, batch: Batch, building: bool) -> Transform:
        """The tool for a model that brings none."""
        images = batch.inputs if is_array(batch.inputs) else batch.originals.get("image")
        # A build checks its guess against the labels, and files cannot bring prepared inputs.
        may_guess = self.guesses and (building or batch.places)
        if images is None or not (may_guess or self._has_image_options):
            with at(batch.places[0] if batch.places else None):
                raise ArgumentError(
                    "The model takes numbers, and brings no preprocessor for these samples. ",
                    Either(
                        "Tokenise texts and convert images to tensors first, or pass (model, "
                        "preprocessor).",
                        "Give one with --preprocessor, have module:function return (model, "
                        "preprocessor), or for images see --pixel-max.",
                    ),
                )
        expected = self.adapted.expected()
        (first,) = self._pictures(images[:1])
        self.settings = _completed(self.settings, expected, first)
        return Transform(_scaling(self.settings, expected), maker="options")

    def _form(self, forms: Mapping[str, Any], few: Batch, building: bool) -> Any:
        """The form of the user's function that the network can use. The run's own comes first."""
        usual = self.settings.function_form or "batch"
        other = "plain" if usual == "batch" else "batch"
        usual_rows = self.with_tool(forms[usual])._rows(few)
        # A function of texts or of features takes a whole batch in either form.
        if usual_rows and not (building and forms["plain"].kind in ("image", "audio")):
            return usual
        other_rows = self.with_tool(forms[other])._rows(few)
        if not (usual_rows and other_rows) or _agree(usual_rows, other_rows):
            return other if other_rows and not usual_rows else usual
        # A function of one image may well run on several, as if they were one.
        alone = self.with_tool(forms["batch"])._rows(few.take(slice(1)))
        if not _agree(alone, (usual_rows if usual == "batch" else other_rows)[:1]):
            return "plain"
        raise ArgumentError(
            "The preprocessor runs both on one sample and on a list of them, with different "
            "results. Make it take only what it is meant for, as with image.convert('RGB') or "
            "list(images) in its first line."
        )

    def _rows(self, batch: Batch) -> list[np.ndarray]:
        """Each sample's inputs. None, unless each has a row and the network takes them."""
        try:
            with warnings.catch_warnings(action="ignore"):
                parts = list(self.numbers(batch))
                self.adapted.trace(parts[0].inputs)
            rows = [row for part in parts for row in flattened(part)]
        except Exception:  # The user's code may raise anything.
            return []
        return rows if len(rows) == len(batch) else []


def flattened(batch: Batch) -> np.ndarray:
    """All the inputs of each of a prepared batch's samples in one row."""
    arrays = (checks.as_array(array, "the inputs") for array in arrays_of(batch.inputs))
    return np.hstack([array.reshape(len(array), -1) for array in arrays])


def _plain_kind(batch: Batch) -> Kind | None:
    """The kind of these samples, if a function of them has a plain form besides that of a batch."""
    found = batch.originals
    if "image" in found or ("audio" in found and "text" not in found):
        kind: Kind = "image" if "image" in found else "audio"
        return kind if isinstance(found[kind], list) else None
    if "text" in found:
        return "text" if "text_pair" in found else None
    return "features" if samples.is_frame(batch.inputs) else None


def _agree(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return len(first) == len(second) and all(
        a.shape == b.shape and np.allclose(a, b, 1e-4, 1e-5, equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )


def _one_row(inputs: Any) -> Any:
    """One sample's array, or its dictionary of arrays, as a batch of one."""
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    return samples.each(lambda x: checks.as_array(x, "the preprocessed inputs")[None], inputs)


def _shapes(inputs: Any) -> list[tuple[int, ...]]:
    return [array.shape for array in arrays_of(inputs)]


def _completed(settings: Settings, expected: Expected, image: Image.Image) -> Settings:
    """Fills in the size, channels and pixel range: from the model, or else the first image."""
    shape = expected.image
    channels, size = (1, shape) if len(shape) == 2 else (None, (None, None))
    if len(shape) == 3:
        channels, size = (
            (shape[0], shape[1:]) if _channels_first(expected) else (shape[2], shape[:2])
        )
    height, width = settings.image_size or (size[0] or image.height, size[1] or image.width)
    largest = MAX_SIDE if settings.image_size or all(size) else LARGEST_ASSUMED_SIDE
    if max(height, width) > largest:
        raise Error(
            "The model does not state the size of its images. Give it with ", _IMAGE_SIZE, "."
        )
    channels = (
        settings.channels or channels or (1 if np.ptp(np.asarray(image), axis=2).max() == 0 else 3)
    )
    if channels not in (1, 3) or len(shape) not in (1, 2, 3):
        raise Error(
            f"The model takes arrays of shape {shape}, not images. Give arrays, or an .npz."
        )
    if len(shape) == 1 and shape[0] not in (None, height * width * channels):
        raise Error(
            f"The model takes {shape[0]} values, not images of {height}×{width}×{channels}. See ",
            _IMAGE_SIZE,
            ".",
        )
    mean, std = settings.mean or [0.0], settings.std or [1.0]
    if max(len(mean), len(std)) > channels:
        raise Error(
            "The model takes greyscale images. Give one number each for ", _MEAN_AND_STD, "."
        )
    if expected.takes_bytes and (settings.mean or settings.std or settings.pixel_max == 1):
        raise Error("The model takes pixels as bytes. Leave out ", *_SCALING, ".")
    pixel_max = settings.pixel_max or expected.pixel_max
    sized = settings.image_size or all(size) or (len(shape) == 1 and shape[0])
    if not (settings.pixel_max or settings.mean or settings.std):
        warn(
            f"The model brings no preprocessing, so it gets {height}×{width} "
            f"{'RGB' if channels == 3 else 'greyscale'} images with values from 0 to {pixel_max}. "
            "If it was trained on others, see ",
            _IMAGE_SIZE,
            ", ",
            *_SCALING,
            ".",
        )
    elif not sized:
        warn(f"Images get the size of the first one, {height}×{width}. See ", _IMAGE_SIZE, ".")
    return replace(
        settings,
        image_size=[height, width],
        channels=1 if channels == 1 else 3,
        pixel_max=pixel_max,
    )


def _scaling(settings: Settings, expected: Expected) -> Callable[[Image.Image], np.ndarray]:
    """Resizes an image, and gives (pixel / 255 × pixel_max − mean) / std in the model's layout."""
    assert settings.image_size and settings.pixel_max
    (height, width), divisor = settings.image_size, np.float32(255 / settings.pixel_max)
    mean, std = (np.array(x, np.float32) for x in (settings.mean or [0], settings.std or [1]))
    axes, channels_first = len(expected.image), _channels_first(expected)

    def transform(image: Image.Image) -> np.ndarray:
        image = image.convert("L") if settings.channels == 1 else image
        pixels = np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)))
        if not expected.takes_bytes:
            pixels = (pixels / divisor - mean) / std
        pixels = pixels.transpose(2, 0, 1) if channels_first else pixels
        return pixels.reshape({1: (-1,), 2: (height, width)}.get(axes, pixels.shape))

    return transform


def _channels_first(expected: Expected) -> bool:
    shape = expected.image
    if len(shape) == 3 and (shape[0] in (1, 3)) != (shape[2] in (1, 3)):
        return shape[0] in (1, 3)
    return expected.channels_first


def timm_transform(
    model: Any, size: Any = None, mean: Any = None, std: Any = None
) -> Callable[[Any], Any]:
    """The model's own evaluation transform, with any size, mean and deviation of the user's."""
    data = require("timm.data", "timm")
    config = data.resolve_model_data_config(model)
    channels, *own = config["input_size"]
    config["input_size"] = (channels, *(size or own))
    config.update(mean=mean or config["mean"], std=std or config["std"])
    return partial(_in_mode, "L" if channels == 1 else "RGB", data.create_transform(**config))


def _in_mode(mode: str, transform: Callable[[Any], Any], image: Any) -> Any:
    return transform(image.convert(mode))

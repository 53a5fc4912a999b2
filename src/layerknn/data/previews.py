"""What a person sees of a sample: its previews, and their stored format.

A preview is one line of JSON, a newline and a payload. No bytes, no preview. The JSON has a
`version`, of which 1 lacks sounds, and a `kind`:

- `text` is UTF-8, and `numbers` are little-endian float32.
- `pixels` are uint8, row by row, and `jpeg` is a JPEG file. Their `shape` is the height, the width,
  and 1 or 3 channels. One from a tensor also has `span`: two lists with the input values that 0 and
  255 stand for in each channel.
- `audio` is a WAV file of one channel in 8 bits. `seconds` is the length of the whole sound.
"""

import hashlib
import io
import json
import os
import sys
import wave
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from layerknn.core import checks, samples
from layerknn.core.errors import Error
from layerknn.data import media
from layerknn.data.batches import RAW_KEYS, Batch, arrays_of, is_array, is_bare
from layerknn.data.layout import ANSWER

VERSION = 2
SIDE = 64
CHARACTERS = 500
VALUES = 64
# Up to this many bytes, pixels are stored as they are: that is exact, and faster than JPEG.
RAW_BYTES = 32 * 32 * 3


@dataclass(frozen=True)
class Size:
    """How much of a sample a preview keeps. `rate` is a sound's values per second."""

    side: int
    characters: int
    seconds: int
    rate: int


SMALL = Size(SIDE, CHARACTERS, 3, 8_000)
MEDIUM = Size(128, 4_000, 6, 8_000)
"""For the inputs of a report, which may be many."""
LARGE = Size(384, 10_000, 20, 16_000)
"""For the few inputs that a person has to decide on."""


@dataclass(frozen=True, eq=False)
class Picture:
    """An image of at most `SIDE` pixels a side, unless it is a large preview.

    Attributes:
        pixels: uint8 of shape (height, width, 1 or 3).
        span: The model's input values that 0 and 255 stand for in each channel, (2, channels).
            None if the pixels are the colours themselves.
    """

    pixels: np.ndarray
    span: np.ndarray | None


@dataclass(frozen=True)
class Clip:
    """The start of a sound as a whole WAV file, and how long all of the sound is."""

    wav: bytes
    seconds: float

    def outline(self, points: int) -> tuple[list[float], float]:
        """The peak, from 0 to 1, in each of so many stretches of `wav`, and its seconds."""
        with wave.open(io.BytesIO(self.wav)) as reader:
            levels = np.frombuffer(reader.readframes(reader.getnframes()), np.uint8)
            stretches = np.array_split(np.abs(levels / 128 - 1), points)
            return [float(x.max(initial=0)) for x in stretches], len(levels) / reader.getframerate()


Shown = Picture | Clip | str | np.ndarray


def of_text(*texts: str, size: Size = SMALL) -> bytes:
    """The start of a text, or of each of a pair as two paragraphs."""
    most = size.characters // len(texts)
    shown = (text if len(text) <= most else text[: most - 1] + "…" for text in texts)
    return _packed("text", "\n\n".join(shown).encode(errors="replace"))


def of_sound(values: np.ndarray, seconds: float, size: Size = SMALL) -> bytes:
    """Mono `values` at the size's rate, in 8 bits and as loud as those allow."""
    values, file = values[: size.seconds * size.rate], io.BytesIO()
    levels = np.rint(128 + values * (127 / max(np.abs(values).max(), 1e-6)))
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 1, size.rate, len(values), "NONE", ""))
        writer.writeframes(levels.astype(np.uint8).tobytes())
    return _packed("audio", file.getvalue(), seconds=round(seconds, 3))


def of_numbers(rows: np.ndarray) -> list[bytes]:
    """The first values of each of the (n, d) rows."""
    header = _packed("numbers", b"")
    return [header + row.tobytes() for row in rows[:, :VALUES].astype("<f4")]


def of_tensors(images: np.ndarray, size: Size = SMALL) -> list[bytes]:
    """Model inputs of shape (n, 1 or 3, height, width), on whatever scale.

    Each channel is stretched over 0 to 255 and keeps its range, so nothing has to be known yet
    about how the data was normalised.
    """
    values = np.array(images, np.float32, order="C")
    if not np.isfinite(values).all():
        np.nan_to_num(values, copy=False, posinf=0, neginf=0)
    low, high = values.min(axis=(2, 3)), values.max(axis=(2, 3))
    values -= low[:, :, None, None]
    values *= 255 / (high - low).clip(1e-30)[:, :, None, None]
    pixels = np.rint(values, out=values).astype(np.uint8).transpose(0, 2, 3, 1)
    spans = np.stack([low, high], axis=1).tolist()
    return [_of_pixels(one, size, span=span) for one, span in zip(pixels, spans, strict=True)]


def of_image(image: Image.Image, size: Size = SMALL) -> bytes:
    """An image in its own colours, with anything transparent on white."""
    if image.mode.startswith(("I", "F")):  # Converting these to 8 bits would clip them.
        return of_tensors(np.asarray(image)[None, None], size)[0]
    is_plain = image.mode in ("L", "RGB") and not image.has_transparency_data
    plain = image if is_plain else media.picture(image)
    return _of_pixels(np.atleast_3d(np.asarray(_small(plain, size.side))), size)


def as_image(pixels: np.ndarray) -> Image.Image:
    """The grey or colour image of uint8 (height, width, 1 or 3)."""
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def read(preview: bytes) -> Shown | None:
    """What a preview holds. A damaged one, or one from a newer version, is an error."""
    if not preview:
        return None
    line, _, payload = preview.partition(b"\n")
    try:
        header = json.loads(line)
        if header["version"] > VERSION:
            raise Error("These previews come from a newer layerknn. Upgrade it to show them.")
        return _unpacked(header, payload)
    except (KeyError, TypeError, ValueError, OSError, EOFError, wave.Error) as error:
        raise Error(
            f"A stored preview is damaged ({error}). Build the repository again, or make the "
            "report without previews."
        ) from error


def _unpacked(header: dict[str, Any], payload: bytes) -> Shown:
    kind = header["kind"]
    if kind == "text":
        return payload.decode()
    if kind == "audio":
        with wave.open(io.BytesIO(payload)):
            return Clip(payload, float(header["seconds"]))
    if kind == "numbers":
        return np.frombuffer(payload, "<f4")
    height, width, channels = header["shape"]
    if kind not in ("pixels", "jpeg") or channels not in (1, 3) or min(height, width) < 1:
        raise ValueError(f"its header is {header!r:.80}")
    if kind == "jpeg":
        payload = Image.open(io.BytesIO(payload), formats=["JPEG"]).tobytes()
    pixels = np.frombuffer(payload, np.uint8).reshape(height, width, channels)
    if "span" not in header:
        return Picture(pixels, None)
    return Picture(pixels, np.asarray_chkfinite(header["span"], float).reshape(2, channels))


def _of_pixels(pixels: np.ndarray, size: Size, **header: Any) -> bytes:
    if pixels.size <= RAW_BYTES and max(pixels.shape) <= size.side:
        return _packed("pixels", pixels.tobytes(), shape=pixels.shape, **header)
    image, file = _small(as_image(pixels), size.side), io.BytesIO()
    image.save(file, "JPEG", quality=90)
    shape = image.height, image.width, pixels.shape[2]
    return _packed("jpeg", file.getvalue(), shape=shape, **header)


def _small(image: Image.Image, most: int) -> Image.Image:
    scale = min(1, most / max(image.size))
    width, height = (max(1, round(side * scale)) for side in image.size)
    return image.resize((width, height), Image.Resampling.BOX, reducing_gap=2)


def _packed(kind: str, payload: bytes, **header: Any) -> bytes:
    return json.dumps({"version": VERSION, "kind": kind, **header}).encode() + b"\n" + payload


def is_text(preview: bytes) -> bool:
    """Whether `preview` holds a text. Nothing is decoded to find out."""
    return json.loads(preview.partition(b"\n")[0]).get("kind") == "text"


# Smaller matrices are more likely to be a few features over time than an image.
LEAST_SIDE = 8
POSTPONED_BYTES = 2**26


@dataclass(frozen=True, eq=False)
class _Kept:
    """A copy of a batch, whose previews are made when one is first read."""

    previewer: "Previewer"
    batch: Batch

    @cached_property
    def previews(self) -> list[bytes]:
        return self.previewer(self.batch)


@dataclass(frozen=True)
class Postponed:
    """The preview of one sample of a batch. `bytes` makes it, together with the batch's others."""

    kept: _Kept
    position: int

    def __bytes__(self) -> bytes:
        return self.kept.previews[self.position]

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)


Preview = bytes | Postponed


class Previewer:
    """Makes a preview of each sample: from the batch's originals, or else from its inputs.

    Args:
        model: The framework's own model. A Hugging Face one names the tokenizer for token ids.
    """

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, batch: Batch, size: Size = SMALL) -> list[bytes]:
        found, inputs = batch.originals, batch.inputs
        if "text" in found and "text_pair" in found:
            pairs = zip(found["text"], found["text_pair"], strict=True)
            return [of_text(*map(str, pair), size=size) for pair in pairs]
        for key, make in _ORIGINALS.items():
            if is_array(found.get(key)):
                return _of_array(found[key], size)
            if any(made := [make(original, size) for original in found.get(key, ())]):
                return made
        if samples.is_frame(inputs):
            return _of_table(inputs, size)
        if isinstance(inputs, list):
            return [_of_sample(sample, size) for sample in inputs]
        if isinstance(inputs, dict) and is_bare(batch) and not all(map(is_array, inputs.values())):
            rows = zip(*inputs.values(), strict=True)
            return [_of_row(zip(inputs, row, strict=True), size) for row in rows]
        return self._of_arrays(inputs, size)

    def for_report(self, batch: Batch) -> list[bytes]:
        """Large enough for a person to answer the input."""
        return self(batch, MEDIUM)

    def _of_arrays(self, inputs: Any, size: Size) -> list[bytes]:
        named = inputs if isinstance(inputs, dict) else {}
        arrays = [part for part in arrays_of(inputs) if hasattr(part, "ndim")]
        main = named.get("pixel_values", named.get("input_ids", next(iter(arrays), None)))
        if main is None or not hasattr(main, "ndim"):
            return [b""] * samples.count(inputs)
        if samples.is_frame(main):
            return _of_table(main, size)
        if main.ndim == 2 and "int" in str(main.dtype) and not samples.is_sparse(main):
            tokens = checks.as_array(main, "the inputs")
            # A folder without tokenizer files yields one that knows the special tokens only.
            if self._tokenizer is not None and tokens.max(initial=0) < len(self._tokenizer):
                texts = self._tokenizer.batch_decode(tokens.tolist(), skip_special_tokens=True)
                # WordPiece decodes "don't" as "don ' t".
                return [of_text(text.replace(" ' ", "'"), size=size) for text in texts]
            if "attention_mask" in named:
                masks = checks.as_array(named["attention_mask"], "the inputs") != 0
                if masks.shape == tokens.shape:
                    pairs = zip(tokens, masks, strict=True)
                    return [of_numbers(row[None, mask])[0] for row, mask in pairs]
        return _of_array(main, size)

    def postponing(self) -> Callable[[Batch], Sequence[Preview]]:
        """For previews that may never be shown: keeps a copy of each batch while there is room.

        A copy costs far less than a preview, but it is larger.
        """
        room = POSTPONED_BYTES

        def preview(batch: Batch) -> Sequence[Preview]:
            nonlocal room
            room -= samples.size((batch.inputs, batch.originals))
            if room < 0:
                return self(batch)
            copy = Batch(samples.copied(batch.inputs), originals=samples.copied(batch.originals))
            kept = _Kept(self, copy)
            return [Postponed(kept, position) for position in range(len(batch))]

        return preview

    @cached_property
    def _tokenizer(self) -> Any:
        """The tokenizer that lies beside the model's weights. Nothing is downloaded."""
        transformers = sys.modules.get("transformers")
        if transformers is None or not hasattr(self._model, "modules"):
            return None
        for module in self._model.modules():
            if name := getattr(module, "name_or_path", None):
                # Whatever keeps a tokenizer from loading, the build can go on with token ids.
                with suppress(Exception):
                    return transformers.AutoTokenizer.from_pretrained(
                        name, local_files_only=True, trust_remote_code=False
                    )
                break
        return None


def _of_sample(sample: Any, size: Size) -> bytes:
    """Whatever the model was given in a list."""
    if isinstance(sample, Mapping) and not samples.is_sound(sample):
        return _of_row(sample.items(), size)
    if isinstance(sample, tuple | list) and samples.are_raw(sample):
        return of_text(*map(str, sample), size=size)
    if hasattr(sample, "ndim") and sample.ndim:
        return _of_array(sample[None], size)[0]
    return of_text(str(sample), size=size)


def _of_row(cells: Iterable[tuple[Any, Any]], size: Size) -> bytes:
    def shown(value: Any) -> str:
        if samples.is_gap(value):
            return "(missing)"
        return f"{value:.7g}" if isinstance(value, float | np.floating) else str(value)

    return of_text("\n".join(f"{name}: {shown(x)}" for name, x in cells), size=size)


def _of_table(frame: Any, size: Size) -> list[bytes]:
    """Plain numbers stay numbers, which a report names by the run's columns."""
    if all(kind.kind in "biuf" for kind in frame.dtypes) and not frame.isna().any(axis=None):
        return of_numbers(samples.numbers_of(frame))
    cells = frame.iloc[:, :VALUES].to_numpy(object)
    return [_of_row(zip(frame, row, strict=False), size) for row in cells]


def _of_text(text: Any, size: Size) -> bytes:
    return of_text(text, size=size) if isinstance(text, str) else b""


def _of_audio(original: Any, size: Size) -> bytes:
    with suppress(Error):
        array, rate = media.sound(original).values()
        start = {"array": array[: size.seconds * rate], "sampling_rate": rate}
        return of_sound(media.resampled(start, size.rate), len(array) / rate, size)
    return b""


def _of_image(original: Any, size: Size) -> bytes:
    if isinstance(original, Image.Image):
        return of_image(original, size)
    if is_array(original):
        return _of_array(original[None], size)[0]
    if isinstance(original, str | os.PathLike):
        with (
            suppress(OSError, Error, Image.DecompressionBombError),
            media.open_image(original) as image,
        ):
            image.draft(None, (size.side, size.side))
            return of_image(ImageOps.exif_transpose(image), size)
    return b""


def _of_array(array: Any, size: Size) -> list[bytes]:
    """Images with channels first, last or absent. Anything else is a row of numbers."""
    if samples.is_sparse(array):
        return of_numbers(array[:, :VALUES].toarray())
    if not is_array(array):
        return [_of_row(enumerate(row), size) for row in array.reshape(len(array), -1)]
    shape = tuple(array.shape[1:])
    if len(shape) == 2 and min(shape) >= LEAST_SIDE:
        return _of_array(array[:, None], size)
    if len(shape) != 3:
        return of_numbers(checks.as_array(array, "the inputs").reshape(len(array), -1))
    # Skipping pixels before the copy keeps large images cheap, also on an accelerator.
    step = max(1, max(shape) // (size.side * 3 // 2))
    if shape[2] < shape[0]:
        images = checks.as_array(array[:, ::step, ::step], "the inputs")
        if images.dtype == np.uint8 and shape[2] == 4:  # As Pillow gives a file with transparency.
            return [of_image(Image.fromarray(image), size) for image in images]
        images = images.transpose(0, 3, 1, 2)
    else:
        images = checks.as_array(array[:, :, ::step, ::step], "the inputs")
    return of_tensors(images[:, : 3 if images.shape[1] in (3, 4) else 1], size)


_ORIGINALS = {"text": _of_text, "image": _of_image, "audio": _of_audio}


# A wider array without names is an embedding or an image, which nobody reads in a table.
MOST_UNNAMED = 1_000
# Of a large input, so many evenly spread values tell it from others.
_DIGESTED = 4_096


@dataclass(frozen=True)
class Original:
    """An input itself.

    Attributes:
        preview: As `previews` makes it, large enough to review.
        thumbnail: The preview for its row, if that is a smaller one.
        source: Its whole text, or the path of its file.
        digest: Recognises it when it is given again, for another model to see.
        cells: Its values by column, as JSON holds them, unless `source` is all of it.
    """

    preview: bytes = b""
    source: str | None = None
    digest: bytes | None = None
    is_file: bool = False
    thumbnail: bytes | None = None
    cells: Mapping[str, Any] | None = None


def original_of(
    previewer: Previewer, batch: Batch, row: int, features: Sequence[str] = ()
) -> Original:
    """One input of a batch. `features` name the columns of an array."""
    one = batch if len(batch) == 1 else batch.take(slice(row, row + 1))
    (large,), (small,) = previewer(one, LARGE), previewer(one)
    cells = _cells(batch.source.take(slice(row, row + 1)) if batch.source else one, features)
    if cells and not one.originals and large and is_text(large) and not is_bare(one):
        cells = None  # Token ids, which say less than their text.
    made = partial(Original, large, thumbnail=None if small == large else small, cells=cells)
    text, path = _strings(one, "text", "text_pair"), _strings(one, "path", "image", "audio")
    if path and not text:
        whole = os.path.abspath(path[0])  # noqa: PTH100 (a link keeps the name that people know)
        return made(whole, _text_digest(whole), is_file=True)
    # Token ids and the rows of a table are previewed as text.
    if not text and large and is_text(large):
        text = [str(read(large))]
    if text:
        return made("\n\n".join(text), _text_digest(" ".join([*text, *path])))
    return made(digest=_number_digest(one))


def named_cells(values: np.ndarray, features: Sequence[str]) -> dict[str, Any]:
    """One row of an array, under the names of the `features` or else x0, x1 and so on."""
    if len(features) != len(values):
        features = [f"x{x}" for x in range(len(values))] if len(values) <= MOST_UNNAMED else ()
    if values.dtype.kind == "f" and values.itemsize < 8:
        values = values.astype(str).astype(float)  # So that 0.1 does not become 0.10000000149.
    is_plain = values.dtype.kind in "biuf" and np.isfinite(values).all()
    return dict(zip(features, values.tolist() if is_plain else map(_plain, values), strict=False))


def content_digests(batch: Batch) -> list[bytes]:
    """A digest of all that the model is given of each input. A file counts by its bytes."""
    parts = [*arrays_of(batch.inputs), *_answers(batch).values()]
    files = (batch.originals.get(key, ()) for key in ("image", "audio"))
    parts += [list(map(_file_digest, x)) for x in files if isinstance(x, list)]
    digests = [hashlib.sha256() for _ in range(len(batch))]
    for part in parts:
        for digest, content in zip(digests, _row_bytes(part), strict=True):
            digest.update(b"%d " % len(content) + content)
    return [digest.digest()[:16] for digest in digests]


def _row_bytes(part: Any) -> Iterable[bytes]:
    if samples.is_frame(part):
        # Whether 3 is an integer depends on the gaps in the other rows.
        return (ascii([*map(samples.spelt, row)]).encode() for row in part.to_numpy(object))
    if is_array(part) and not samples.is_sparse(part):
        return (row.tobytes() for row in checks.as_array(part, "the inputs"))
    return (b"\0".join(samples.as_bytes(row)) for row in part)


def _file_digest(sample: Any) -> bytes:
    if isinstance(sample, str | os.PathLike):
        with suppress(OSError), Path(sample).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    return b""


def _answers(batch: Batch) -> dict[str, Any]:
    """The columns in which the data has the model's answers."""
    found = batch.originals.items()
    return {key.removeprefix(ANSWER): x for key, x in found if key.startswith(ANSWER)}


def _cells(one: Batch, features: Sequence[str]) -> dict[str, Any] | None:
    inputs, cells = one.inputs, {}
    if isinstance(inputs, dict | tuple) and len(arrays := arrays_of(inputs)) == 1:
        inputs = arrays[0] if getattr(arrays[0], "ndim", 0) == 2 else inputs
    if samples.is_frame(inputs):
        cells = dict(zip(inputs, inputs.to_numpy(object)[0], strict=True))
    elif isinstance(inputs, dict) and is_bare(one):
        cells = {name: column[0] for name, column in inputs.items()}
    elif isinstance(inputs, list) and isinstance(inputs[0], Mapping):
        cells = {} if samples.is_sound(inputs[0]) else dict(inputs[0])
    elif getattr(inputs, "ndim", 0) == 2 and not samples.is_sparse(inputs):
        cells = named_cells(checks.as_array(inputs, "the inputs")[0], features)
    raw = {key: one.originals[key][0] for key in (*RAW_KEYS, "path") if key in one.originals}
    if set(raw) & set(RAW_KEYS) and not (samples.is_frame(inputs) or is_bare(one)):
        cells = {}  # Those numbers are what was made of a text, an image or a sound.
    cells |= {name: column[0] for name, column in _answers(one).items()}
    cells = {str(x): y for x, y in cells.items() if x != "id" and _fits_a_cell(y)}
    if not cells.keys() - raw.keys() and "text_pair" not in raw:
        return None
    if not samples.is_frame(inputs):  # A frame has its texts under the model's own names.
        cells = {key: raw[key] for key in ("text", "text_pair") if key in raw} | cells
    return {name: _plain(value) for name, value in cells.items()}


def _fits_a_cell(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) or not samples.is_raw(value)


def _plain(value: Any) -> Any:
    """`value` as JSON holds it."""
    if isinstance(value, np.number | np.bool_) or hasattr(value, "detach"):
        value = value.tolist()
    if samples.is_gap(value):
        return None
    if isinstance(value, int | float):
        return value
    return str(value).encode(errors="replace").decode()


def _strings(one: Batch, *keys: str) -> list[str]:
    values = (one.originals[key][0] for key in keys if key in one.originals)
    return [os.fspath(value) for value in values if isinstance(value, str | os.PathLike)]


def _text_digest(text: str) -> bytes:
    return _digest(" ".join(text.split()).encode(errors="replace"))


def _number_digest(one: Batch) -> bytes | None:
    """None unless the inputs are all arrays."""
    parts = [samples.numbers_of(x) if samples.is_frame(x) else x for x in arrays_of(one.inputs)]
    if not all(is_array(part) and not samples.is_sparse(part) for part in parts):
        return None
    # An odd step does not meet the same column of every line of an image.
    flat = (part.reshape(-1) for part in parts)
    spread = [checks.as_array(x[:: (len(x) // _DIGESTED) | 1], "the inputs") for x in flat]
    return _digest(np.concatenate(spread).astype(np.float32).tobytes())


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]

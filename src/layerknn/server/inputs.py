"""Reads the inputs of a request, and gives them to the model in the form of its training data.

A request never names a file or an address: images and sounds come as base64.
"""

import base64
import hashlib
import io
import json
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from layerknn.core import checks, samples
from layerknn.core.errors import ArgumentError, Error, require, some
from layerknn.data import media, schema, side_data, times
from layerknn.data.batches import RAW_KEYS, Batch, batch_of
from layerknn.data.records import Intake
from layerknn.data.schema import Features, Schema
from layerknn.data.sources import MAX_TEXT_LENGTH
from layerknn.data.tables.table import Number, Table, Text
from layerknn.models import intake
from layerknn.models.classifier import Classifier, Network

# A small file may hold far more than its bytes suggest.
MOST_PIXELS, MOST_SOUND_VALUES = 50_000_000, 60_000_000
# The name of a model's only array, and with a number that of each of several without names.
ARRAY = "x"
_MEDIA = ("image", "audio")
_SOUNDS = {b"RIFF": ".wav", b"fLaC": ".flac", b"OggS": ".ogg", b"FORM": ".aiff"}
_HOLDERS = ("array", "tensor", "sparse", "arrays")
_NOWHERE = Path("request")
Described = Mapping[str, Any]
"""A part of a probe's description of the training data."""


@dataclass(frozen=True)
class Upload:
    """The bytes of an image's or a sound's file."""

    kind: str
    content: bytes


@dataclass(frozen=True, eq=False)
class Input:
    """One input that has been read.

    Attributes:
        id: Its own, or else its position in the request.
        named: Whether it is its own.
        time: In seconds since 1970, or NaN for now.
        values: What the model gets, by field.
        shape: Inputs in which this is the same can be in one call of the model.
        digest: Of its content, where the model gets a file whose name differs in each request.
    """

    id: int | str
    named: bool
    segment: str
    time: float
    values: Mapping[str, Any]
    shape: Hashable
    digest: bytes | None = None

    @property
    def own_id(self) -> int | str | None:
        return self.id if self.named else None


@dataclass(frozen=True)
class Field:
    """One part of an input.

    Attributes:
        kind: `text`, `image`, `audio`, `array`, a table's `cell`, the model's `answer`, or the
            second model's `reply`.
        dtype: An array's in the training data, if that is known.
        holder: Which of `_HOLDERS` held the arrays there. `arrays` is a list of them.
        as_file: Whether the model takes the path of the image or sound.
    """

    kind: str
    dtype: str | None = None
    holder: str = "array"
    as_file: bool = False


@dataclass(frozen=True, eq=False)
class InputForm:
    """The fields of one run's inputs.

    Attributes:
        container: How the model gets them: as a `frame`, a `dict`, a `tuple` or `bare`.
        optional: Whether any may be left out.
        aliases: Further names of fields, such as the column of texts in the training file.
        fallback: The form of an input that lacks a field. A network takes both samples and arrays.
    """

    fields: Mapping[str, Field]
    container: str = "dict"
    optional: bool = False
    aliases: Mapping[str, str] = field(default_factory=dict)
    schema: Schema = field(default_factory=Schema)
    intake: Intake = field(default_factory=Intake)
    fallback: Self | None = None

    @classmethod
    def of(cls, classifier: Classifier) -> Self:
        layout, settings = classifier.layout, classifier.settings
        description = classifier.probe.to_json()["description"]
        own, originals = (x for _, x in description["parts"]) if description else ({}, {})
        # The texts, images and sounds of the training data, unless those were arrays.
        shown = {name: x for name, x in originals.get("parts", ()) if not _are_arrays(x)}
        names = [str(x) for x in settings.feature_columns or layout.columns or ()]
        if settings.input_kind == "features" or (names and layout.form != "plain"):
            form = cls._of_table(classifier, own, names, shown)
        else:
            raw = cls._of_raw(classifier, own, names, shown)
            arrays = cls._of_arrays(classifier, own)
            if _are_arrays(own) and not settings.input_kind:
                # An encoder may have seen the texts beside a network's tokens.
                beside = {name: Field(name.removesuffix("_pair")) for name in shown}
                form = replace(arrays.having(beside), fallback=raw)
            elif raw and isinstance(classifier.model, Network):
                form = replace(raw, fallback=cls._of_arrays(classifier, {}))
            else:
                form = raw or arrays
        return form.having({str(x): Field("answer") for x in layout.answers})

    @classmethod
    def _of_table(
        cls, classifier: Classifier, own: Described, names: list[str], shown: Described
    ) -> Self:
        parts, taken = dict(own.get("parts", ())), intake.of_run(classifier)
        fields = {name: _column(name, parts.get(name, {}), names, shown) for name in names}
        container = "frame" if all(x.kind == "cell" for x in fields.values()) else "dict"
        optional = classifier.layout.form == "records"
        return cls(fields, container, optional, schema=taken.schema.named(names), intake=taken)

    @classmethod
    def _of_raw(
        cls, classifier: Classifier, own: Described, names: list[str], shown: Described
    ) -> Self | None:
        """That of texts, images or sounds, if anything shows that the model takes those."""
        layout, settings, model = classifier.layout, classifier.settings, classifier.model
        kinds = [settings.input_kind, *(name for name in RAW_KEYS if name in shown)]
        if isinstance(model, Network):
            preparer = classifier.ahead or model.preparer
            kinds += [preparer.kind, "image" if preparer._has_image_options else None]
        elif not _are_arrays(own):
            kinds += [name for name in names if name in RAW_KEYS]
        if (kind := next(filter(None, kinds), None)) is None:
            return None
        name = names[0] if names else kind
        fields = {name: Field(kind, as_file="suffix" in own)}
        aliases = {name: getattr(settings, f"{kind}_column") or kind}
        if layout.pairs or settings.text_pair_column:
            fields["text_pair"] = Field("text")
            aliases["text_pair"] = settings.text_pair_column or "text_pair"
        return cls(fields, aliases=aliases)

    @classmethod
    def _of_arrays(cls, classifier: Classifier, own: Described) -> Self:
        """By the description of the training data, or else by a network's probe."""
        container, parts = own.get("kind"), own.get("parts", [[None, own]])
        if not own and (probe := classifier.model.recipe.probe):
            container = probe.form
            parts = [[x.name, {"kind": "array", "dtype": x.dtype}] for x in probe.noise]
        if container == "dict":
            return cls({str(name): _array_field(x) for name, x in parts if _are_arrays(x)})
        if container == "tuple":
            fields = {f"{ARRAY}{at}": _array_field(part) for at, (_, part) in enumerate(parts)}
            return cls(fields, "tuple")
        name, *_ = classifier.layout.columns or [ARRAY]
        return cls({str(name): _array_field(parts[0][1])}, "bare")

    def having(self, more: Mapping[str, Field]) -> Self:
        """This form with further fields. Arrays that go by their position can have none."""
        new = {x: more[x] for x in more if x not in self.fields}
        if not new or self.container == "tuple":
            return self
        container = "dict" if self.container == "bare" else self.container
        fallback = self.fallback and self.fallback.having(more)
        return replace(self, fields={**self.fields, **new}, container=container, fallback=fallback)

    def read(self, given: Any, position: int, segment_column: str | None) -> Input:
        """Checks one JSON value. `segment_column` is the one that the run was fitted by."""
        if not isinstance(given, dict):
            raise ArgumentError(f"An input is an object with the fields {some(self.fields, 12)}.")
        form = self
        if self.fallback and self._lacking(given) and not self.fallback._lacking(given):
            form = self.fallback
        values = form._values(given)
        # A feature may be called like side data, and mean something else.
        side = {x: given.get(x) for x in ("segment", "time") if x not in form.fields}
        if side.get("segment") is None and segment_column:
            side["segment"] = given.get(segment_column)
        segment, time, name = side.get("segment"), side.get("time"), given.get("id")
        return Input(
            position if name is None else _checked_id(name),
            name is not None,
            "" if segment is None else side_data.segment_names([segment], lambda _: '"segment"')[0],
            math.nan if time is None else float(times.seconds([time], lambda _: '"time"')[0]),
            values,
            (form, *(form._shape(x, y) for x, y in values.items())),
            hashlib.sha256(repr(values).encode()).digest()[:16] if form.takes_files else None,
        )

    @cached_property
    def takes_files(self) -> bool:
        return any(x.as_file for x in self.fields.values())

    @cached_property
    def _arrays(self) -> int:
        return sum(x.kind == "array" for x in self.fields.values())

    def decoded(self, one: Input, new_file: Callable[[], Path], bit_depth: int | None) -> Input:
        """The input with its images and sounds as the model takes them."""
        uploads = {x: y for x, y in one.values.items() if isinstance(y, Upload)}
        found = {x: _decoded(y, self.fields[x], new_file, bit_depth) for x, y in uploads.items()}
        return replace(one, values={**one.values, **found}) if found else one

    def batch(self, inputs: Sequence[Input]) -> Batch:
        """Of `decoded` inputs that have the same `shape`."""
        form: Self = inputs[0].shape[0]  # type: ignore[index]
        columns = {name: [x.values[name] for x in inputs] for name in inputs[0].values}
        for name, own in form.fields.items():
            if own.kind == "array":
                columns[name] = _stacked(columns[name], own)
            elif own.kind == "cell" and form.container == "dict":
                kind = schema.plain(form.schema.types.get(name, "text"))
                columns[name] = schema.column_of(columns[name], kind)
        if form.container == "frame":
            return batch_of(form._frame(columns))
        if form.container == "dict":
            return batch_of(columns)
        parts = tuple(columns.values())
        return Batch(parts if form.container == "tuple" else parts[0])

    def _found(self, given: Mapping[str, Any], name: str) -> str | None:
        """The key under which an input has a field."""
        if name in given:
            return name
        if (alias := self.aliases.get(name)) in given:
            return alias
        if self.fields[name].kind != "array" or self._arrays > 1:
            return None
        # The only array may have any name.
        lists = [key for key, value in given.items() if isinstance(value, list)]
        return lists[0] if len(lists) == 1 else None

    def _lacking(self, given: Mapping[str, Any]) -> list[str]:
        needed = (name for name, own in self.fields.items() if own.kind != "reply")
        return [name for name in needed if self._found(given, name) is None]

    def _values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        lacking = self._lacking(given)
        if lacking and (not self.optional or len(lacking) == len(self.fields)):
            raise ArgumentError(
                f"The input lacks {some(lacking, 12)}. The model takes {some(self.fields, 12)}."
            )
        if given.get("text_pair") is not None and "text_pair" not in self.fields:
            raise ArgumentError('The run was built on single texts. Leave out "text_pair".')
        values = {x: given.get(self._found(given, x) or x) for x in self.fields}
        cells = {x: values[x] for x, own in self.fields.items() if own.kind == "cell"}
        others = {x: _value(x, y, self.fields[x]) for x, y in values.items() if x not in cells}
        return values | others | self._cells(cells)

    def _cells(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A row by the run's types, as the same line of a JSON Lines file would be read."""
        if not given:
            return {}
        names, cells = list(given), [_cell(name, value) for name, value in given.items()]
        typed = replace(self.schema, types=self._types(given))
        row = Features(Table(_NOWHERE, names, list), names, range(len(names)), ".", typed)
        try:
            values = (row.record if self.intake.mixed else row.vector)(0, cells)
        except Error as error:
            raise ArgumentError(*error.parts[1:]) from None
        return dict(zip(names, values, strict=True))

    def _types(self, row: Mapping[str, Any]) -> dict[str, str]:
        """A column that had no value in the training data has no type."""
        known = self.schema.types
        return {
            x: known.get(x, "text" if isinstance(y, str) else "float64") for x, y in row.items()
        }

    def _shape(self, name: str, value: Any) -> Hashable:
        """Keeps one input from changing the type in which the model gets the others."""
        kind = self.fields[name].kind
        if kind == "array":
            return value.shape, value.dtype
        if kind in ("answer", "reply") or (kind == "cell" and name not in self.schema.types):
            return type(value).__name__
        # A gap or a fraction turns a column of whole numbers into floats.
        is_odd = isinstance(value, float)
        return kind == "cell" and schema.lacks_gaps(self.schema.types[name]) and is_odd

    def _frame(self, columns: Mapping[str, list[Any]]) -> Any:
        names = [name for name, own in self.fields.items() if own.kind == "cell"]
        types = self._types({x: columns[x][0] for x in names})
        rows = list(zip(*(columns[name] for name in names), strict=True))
        frame = self.intake.frame(rows, names, types.values())
        others = {name: column for name, column in columns.items() if name not in names}
        return frame.assign(**others) if others else frame


def _are_arrays(part: Described) -> bool:
    inner = (x for _, x in part.get("parts", ()))
    return part.get("kind") in _HOLDERS or any(map(_are_arrays, inner))


def _column(name: str, part: Described, names: list[str], shown: Described) -> Field:
    """One column of a table. Any that would be taken for paths is an image or a sound."""
    if part.get("shape") or "of" in part:
        return _array_field(part)
    kinds = [x for x in _MEDIA if x == name or (x in shown and (name == "path" or [name] == names))]
    if kinds:
        return Field(kinds[0], as_file="suffix" in shown.get(kinds[0], ["suffix"]))
    return Field("cell")


def _array_field(part: Described) -> Field:
    return Field("array", part.get("of", part).get("dtype"), part.get("kind", "array"))


def _checked_id(name: Any) -> int | str:
    if type(name) is int and abs(name) < 2**63:
        return name
    if isinstance(name, str) and 0 < len(name) <= checks.MAX_ID_LENGTH and name.isprintable():
        return name
    raise ArgumentError(
        f'"id" is a whole number, or a text of 1 to {checks.MAX_ID_LENGTH:,} printable characters.'
    )


def _cell(name: str, value: Any) -> str:
    if isinstance(value, list | dict):
        raise ArgumentError(f'"{name}" is one text, number or truth value, or null.')
    if isinstance(value, str):
        if value.encode(errors="replace").decode() != value:
            raise ArgumentError(f'"{name}" has half of a surrogate pair, which is no character.')
        return Text(value)
    if samples.is_gap(value):
        return ""
    return Number(value) if isinstance(value, float) else json.dumps(value)


def _value(name: str, value: Any, own: Field) -> Any:
    if own.kind in ("answer", "reply"):
        return value
    if own.kind == "array":
        return _array(name, value, own.dtype)
    if own.kind == "text":
        if not isinstance(value, str) or len(value) > MAX_TEXT_LENGTH:
            raise ArgumentError(f'"{name}" is a text of up to {MAX_TEXT_LENGTH:,} characters.')
        return value
    try:
        # Browsers give a file as "data:image/png;base64,...", and tools break the lines.
        code = value.partition(",")[2] if value.startswith("data:") else value
        return Upload(own.kind, base64.b64decode("".join(code.split()), validate=True))
    except (AttributeError, ValueError):
        raise ArgumentError(
            f'"{name}" is the content of a file in base64. The server reads no path or URL.'
        ) from None


def _array(name: str, value: Any, dtype: str | None) -> np.ndarray:
    """In the training data's type, unless that cannot hold the values."""
    try:
        if dtype == "object":
            return np.array(value, object)
        array = np.array(value, float)
    except (TypeError, ValueError, OverflowError):
        raise ArgumentError(f'"{name}" is a list of numbers, or of equally long lists.') from None
    with np.errstate(all="ignore"):
        typed = array.astype(dtype or float)
    return typed if typed.dtype.kind == "f" or np.array_equal(typed, array) else array


def _stacked(arrays: list[np.ndarray], own: Field) -> Any:
    if own.holder == "arrays":
        return arrays
    if own.holder == "sparse":
        return import_module("scipy.sparse").csr_matrix(np.stack(arrays))
    stacked = np.stack(arrays)
    return import_module("torch").from_numpy(stacked) if own.holder == "tensor" else stacked


def _check_sound(content: bytes) -> None:
    soundfile = require("soundfile", "audio")
    with suppress(soundfile.SoundFileError):  # The reader words that.
        facts = soundfile.info(io.BytesIO(content))
        if facts.frames * facts.channels > MOST_SOUND_VALUES:
            most = f"{MOST_SOUND_VALUES:,} values in all its channels"
            raise ArgumentError(f"A sound has to state its length, and may have {most}.")


def _decoded(upload: Upload, own: Field, new_file: Callable[[], Path], bits: int | None) -> Any:
    """The decoded image or sound, or else the path of a file that holds it."""

    def saved(suffix: str) -> Path:
        (path := new_file().with_suffix(suffix)).write_bytes(upload.content)
        return path

    try:
        if upload.kind == "audio":
            _check_sound(upload.content)
            found = media.sound(path := saved(_SOUNDS.get(upload.content[:4], ".mp3")))
            return str(path) if own.as_file else found
        with media.open_image(io.BytesIO(upload.content)) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            (picture,) = media.all_pictures([image], bits=bits)
            suffix = ".jpg" if image.format == "MPO" else f".{str(image.format).lower()}"
        return str(saved(suffix)) if own.as_file else picture
    except Image.DecompressionBombError:
        raise ArgumentError(f"An image may have up to {MOST_PIXELS:,} pixels. Shrink it.") from None
    except (OSError, samples.SampleError) as error:
        # The message has the name of the temporary file, and the cause in brackets.
        cause = str(error).partition(" (")[2].rpartition(")")[0] or "its format is not known"
        raise ArgumentError(f"The {upload.kind} cannot be read: {cause}.") from None

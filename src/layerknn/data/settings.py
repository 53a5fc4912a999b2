"""What a run folder remembers of its model and its data files, and the options that read those.

The manifest's entry `cli` has the fields of `Settings` and a `version`. A run has it if it was
built from files, from a table, from a model's name or with model options. An unknown key or a
higher version is refused. Versions 1 and 2 mark a run of an earlier command line, which prepared a
network's samples before its views and its encoder saw them. `model` and `preprocessor` are names or
absolute paths, and `image_size` is the height and the width.

The command line's help imports this file, so it must not load NumPy.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from layerknn.core.errors import ArgumentError, Either, Error
from layerknn.core.wording import flag

Kind = Literal["text", "image", "audio", "features", "arrays"]
KEY = "cli"
VERSION = 3
MAX_SIDE = 4_096
USUAL_COLUMNS = {
    "text": ("text",),
    "text_pair": ("text_pair",),
    "label": ("label", "labels"),
    "id": ("id",),
    "image": ("image", "image_path", "path", "file", "filename", "file_name"),
    "audio": ("audio", "audio_path", "path", "file", "filename", "file_name"),
}

_Name = Annotated[str, Meta(min_length=1)]
_Names = Annotated[list[_Name], Meta(min_length=1)]
_Count = Annotated[int, Meta(gt=0)]
_Side = Annotated[int, Meta(gt=0, le=MAX_SIDE)]
_Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
_PLAIN = (
    r"(text|digits\[\d+\]|date|bool|boolean|[Ii]nt64|[Ff]loat(32|64)"
    r"|(datetime|timedelta)64\[[mun]?s(, [^\]]+)?\])"
)
_Type = Annotated[str, Meta(pattern=rf"^({_PLAIN}|(category|object)\[{_PLAIN}\])$")]


@dataclass(frozen=True)
class Settings:
    """The options of a build, under their names. None leaves one to the model or the data.

    Attributes:
        model: Its spec, if it was given by one.
        input_kind: What the training files held. None for arrays, and for data in memory.
        category_columns: The features that held words, in a run of release 2.0.
        column_types, category_words, decimal_mark, separator: The table's `Schema`.
        function_form: How a preprocessor that is the user's own function was called.
    """

    model: _Name | None = None
    input_kind: Literal["text", "image", "audio", "features"] | None = None
    preprocessor: _Name | None = None
    max_length: _Count | None = None
    image_size: Annotated[list[_Side], Meta(min_length=2, max_length=2)] | None = None
    channels: Literal[1, 3] | None = None
    pixel_max: _Count | _Positive | None = None
    mean: list[_Finite] | None = None
    std: list[_Positive] | None = None
    text_column: _Name | None = None
    label_column: _Name | None = None
    id_column: _Name | None = None
    image_column: _Name | None = None
    feature_columns: _Names | None = None
    text_pair_column: _Name | None = None
    audio_column: _Name | None = None
    bit_depth: Annotated[int, Meta(gt=0, le=32)] | None = None
    score_columns: _Names | None = None
    category_columns: _Names | None = None
    function_form: Literal["batch", "plain"] | None = None
    column_types: dict[str, _Type] | None = None
    category_words: dict[str, list[str]] | None = None
    decimal_mark: Literal[".", ","] | None = None
    separator: str | None = None

    def __post_init__(self) -> None:
        if any(
            values is not None and len(values) not in (1, 3) for values in (self.mean, self.std)
        ):
            raise ValueError("mean and std take one number, or one for each of three channels")

    def amended(self, options: object) -> Self:
        """With those attributes of a user's `options` that are settings and are not None."""
        changes = {
            name: value.tolist() if hasattr(value, "tolist") else value
            for name, value in vars(options).items()
            if name in vars(self) and value is not None
        }
        try:
            return msgspec.convert(vars(self) | changes, type(self))
        except msgspec.ValidationError as error:
            raise ArgumentError(f"An option has a wrong value: {error}. Correct it.") from error

    def to_metadata(self) -> dict[str, Any]:
        """The entry for the repository's metadata."""
        return {KEY: {"version": VERSION, **asdict(self)}}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], folder: Path) -> Self:
        """Reads what `to_metadata` gave, in this release or an earlier one."""
        stored = metadata.get(KEY, {"version": VERSION})
        try:
            stored = msgspec.convert(stored, dict[str, Any])
            if msgspec.convert(stored.get("version"), _Count) > VERSION:
                raise Error(f"{folder} was built by a newer layerknn. Upgrade layerknn.")
            if unknown := stored.keys() - {"version", *cls.__dataclass_fields__}:
                raise msgspec.ValidationError(f"there is no setting {min(unknown)}")
            return msgspec.convert(stored, cls)
        except msgspec.ValidationError as error:
            raise Error(
                f"The settings in the manifest of {folder} are damaged ({error}). Build it again."
            ) from error


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """How to read a data file. `Files` describes the options."""

    text_column: str | None = None
    text_pair_column: str | None = None
    image_column: str | None = None
    audio_column: str | None = None
    label_column: str | None = None
    id_column: str | None = None
    feature_columns: Sequence[str] | None = None
    encoding: str | None = None
    sheet: str | None = None
    bit_depth: int | None = None


def refuse_given(options: Mapping[str, Any], names: Iterable[str], where: str) -> None:
    """An option that would have no effect is a misunderstanding, which should not pass."""
    for name in names:
        if options.get(name) is not None:
            option = Either(name, flag(name))
            raise ArgumentError(option, f" has no effect {where}. Leave the option out.")

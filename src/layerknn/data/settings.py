"""What a run folder remembers for the command line: its model, columns and preprocessing."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Self

from layerknn.core.errors import Error
from layerknn.core.wording import flag

Kind = Literal["text", "image", "audio", "features", "arrays"]
KEY = "cli"
VERSION = 2
MAX_SIDE = 4_096
USUAL_COLUMNS = {
    "text": ("text",),
    "text_pair": ("text_pair",),
    "label": ("label", "labels"),
    "id": ("id",),
    "image": ("image", "image_path", "path", "file", "filename", "file_name"),
    "audio": ("audio", "audio_path", "path", "file", "filename", "file_name"),
}


@dataclass(frozen=True)
class Settings:
    """The options of `layerknn build`, under their names. None leaves one to the model or data.

    Attributes:
        input_kind: What the training data held. None for arrays, which need no preprocessing.
        category_columns: Those of the features that held words in the training data.
    """

    model: str | None = None
    input_kind: Kind | None = None
    preprocessor: str | None = None
    max_length: int | None = None
    image_size: Sequence[int] | None = None
    channels: int | None = None
    pixel_max: float | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    text_column: str | None = None
    label_column: str | None = None
    id_column: str | None = None
    image_column: str | None = None
    feature_columns: Sequence[str] | None = None
    text_pair_column: str | None = None
    audio_column: str | None = None
    bit_depth: int | None = None
    score_columns: Sequence[str] | None = None
    category_columns: Sequence[str] | None = None

    def to_metadata(self) -> dict[str, Any]:
        """The entry for the repository's metadata."""
        return {KEY: {"version": VERSION, **asdict(self)}}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], folder: Path) -> Self:
        """Reads what `to_metadata` gave. A run that was built in Python has no settings."""
        stored = metadata.get(KEY, {"version": VERSION})
        fields = dict(stored) if isinstance(stored, dict) else {}
        version = fields.pop("version", None)
        if isinstance(version, int) and version > VERSION:
            raise Error(f"{folder} was built by a newer layerknn. Upgrade layerknn.")
        if version not in (1, VERSION) or not all(
            name in cls.__dataclass_fields__ and (value is None or _VALID.get(name, _text)(value))
            for name, value in fields.items()
        ):
            raise Error(f"The settings in the manifest of {folder} are damaged. Build it again.")
        return cls(**fields)


@dataclass(frozen=True)
class Reading:
    """How to read one command's DATA: its options, then the run's settings, then the usual.

    Attributes:
        answers: The columns with the model's answer and its scores.
        mixed: Whether features may be words, or missing.
    """

    settings: Settings
    text_column: str | None = None
    label_column: str | None = None
    id_column: str | None = None
    image_column: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    feature_columns: Sequence[str] | None = None
    text_pair_column: str | None = None
    audio_column: str | None = None
    answers: Sequence[str] = ()
    mixed: bool = False

    def given(self, role: str) -> str | None:
        """The column that this command's options name for a role of `USUAL_COLUMNS`."""
        return getattr(self, f"{role}_column")

    def names(self, role: str) -> list[str]:
        """The names that such a column may have, best first."""
        if given := self.given(role):
            return [given]
        remembered = getattr(self.settings, f"{role}_column")
        return [name for name in (remembered, *USUAL_COLUMNS[role]) if name]

    def kind(self) -> Kind | None:
        """What a table's inputs are, if the options or the run tell."""
        kinds: tuple[Kind, ...] = ("image", "audio", "text")
        named: list[Kind | None] = [kind for kind in kinds if self.given(kind)]
        named += ["features"] if self.feature_columns else [self.settings.input_kind]
        return named[0]


def refuse_given(options: Mapping[str, Any], names: Iterable[str], where: str) -> None:
    """An option that would have no effect is a misunderstanding, which should not pass."""
    for name in names:
        if options.get(name) is not None:
            raise Error(f"{flag(name)} has no effect {where}. Leave the option out.")


def _text(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def _count(value: Any) -> bool:
    return type(value) is int and value > 0


def _number(value: Any) -> bool:
    return type(value) in (int, float) and -math.inf < value < math.inf


def _each(valid: Callable[[Any], bool], *lengths: int) -> Callable[[Any], bool]:
    return lambda values: (
        isinstance(values, list)
        and (len(values) in lengths if lengths else bool(values))
        and all(map(valid, values))
    )


_VALID: dict[str, Callable[[Any], bool]] = {
    "input_kind": lambda value: value in ("text", "image", "audio", "features"),
    "bit_depth": lambda value: _count(value) and value <= 32,
    "max_length": _count,
    "image_size": _each(lambda side: _count(side) and side <= MAX_SIDE, 2),
    "channels": lambda value: _count(value) and value in (1, 3),
    "pixel_max": _number,
    "mean": _each(_number, 1, 3),
    "std": _each(lambda value: _number(value) and value > 0, 1, 3),
    "feature_columns": _each(_text),
    "score_columns": _each(_text),
    "category_columns": _each(_text),
}

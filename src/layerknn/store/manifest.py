"""The manifest: the one file that says what a repository holds. docs/format.md describes it.

These are the entries of its `metadata`, each of which may be missing:

- `capture` is the recipe of `models/networks/recipe.py`, `classifier` is what `models/schema.py`
  says surrounds the model, and `cli` has the settings of `data/settings.py`.
- `model_key` is the model's key in a journal, where `classifier` no longer gives it because the
  probe was emptied. `second_model` names the one that is asked.
- `previews` says whether samples are kept, `feature_names` names a table's columns, and `grouped`
  says that the rows are words.
- `classes` is there once they have changed. It has `model_names` (or null), `columns` (today's
  index of each of the model's classes), `values` (what labels may also call each class, or null),
  `former` (the index for each name that is out of use) and `renames` (each with `key`, `model`, and
  all names `before` and `after`). A merge moves the revision on.
- `learning` is described in `learning/cursor.py`, and `forerunners` in `status/steering.py`.
- An unfinished build has `inputs_done`, its number of samples, and `data_digest`, their SHA-256.
"""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from layerknn.core import checks
from layerknn.core.classes import checked_names
from layerknn.core.errors import Error
from layerknn.core.files import MANIFEST, replacing

NAME = MANIFEST
FORMAT = "layerknn-repository"
VERSION = 3
SHARD_ROWS = 2**16
SHARD_FILE = re.compile(r"[0-9a-f]{32}\.[a-z0-9_]+\.npy")
ALTERED = "its content does not match its checksum"
# The keys of the metadata that say how the rows were made.
RECIPE, CLASSIFIER, PREVIEWS, FEATURE_NAMES = "capture", "classifier", "previews", "feature_names"
# That of the name of the second model that a run was built with.
SECOND_MODEL = "second_model"
# That of the run's classes, once they are no longer the model's.
CLASSES = "classes"
# It is true where consecutive rows are one input, whose id is theirs up to the last `GROUP_END`.
GROUPED, GROUP_END = "grouped", "#"


@dataclass(frozen=True)
class File:
    """A file in the `shards` folder."""

    name: str
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Shard:
    """Consecutive rows. `files` has `ids`, `labels`, `layer0`, ..., perhaps tags and previews."""

    rows: Annotated[int, Meta(ge=1, le=SHARD_ROWS)]
    files: dict[str, File]

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self.files.values())


@dataclass(frozen=True)
class Manifest:
    """One committed state. `layers` maps names to widths, in execution order.

    Each version is a part of the next, and is read alike. A manifest keeps the `version` that it
    was read with until it is changed, because pending files are named after its `digest`.
    """

    metric: str
    class_names: list[str] | None = None
    finished: bool = True
    layers: dict[str, int] = field(default_factory=dict)
    shards: list[Shard] = field(default_factory=list)
    next_id: int = 0
    revision: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    version: int = VERSION

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def files(self) -> list[File]:
        return [file for shard in self.shards for file in shard.files.values()]


class _StoredLayer(msgspec.Struct):
    name: str
    width: Annotated[int, Meta(ge=1, le=checks.MAX_DIMENSIONS)]


class _StoredManifest(msgspec.Struct):
    """The file's form, in which no entry may be left out."""

    metric: str
    class_names: list[str] | None
    finished: bool
    layers: list[_StoredLayer]
    shards: list[Shard]
    next_id: Annotated[int, Meta(ge=0)]
    revision: str
    metadata: dict[str, Any]
    version: Annotated[int, Meta(ge=1)]


def damaged(path: Path, cause: str) -> Error:
    """The refusal of a file that is not as it was written."""
    return Error(f"{path} is damaged: {cause}. Restore it from a copy, or build the folder again.")


def write(folder: Path, manifest: Manifest) -> None:
    """Replaces the manifest atomically."""
    content = _content(manifest)
    text = json.dumps({**content, "checksum": _checksum(content)}, indent=1)
    with replacing(folder / NAME) as temporary:
        temporary.write_text(text, encoding="utf-8")


def digest(manifest: Manifest) -> str:
    """32 hexadecimal digits that tell `manifest` from any other."""
    return _checksum(_content(manifest))[:32]


def read(folder: Path) -> Manifest:
    """The committed state of `folder`."""
    path = folder / NAME
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise Error(
            f"There is no repository in {folder}: {NAME} is missing. Check the path, or build one."
        ) from None
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({error})") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise Error(f"{path} is not a layerknn manifest. Check the path.")
    if isinstance(content.get("version"), int) and content["version"] > VERSION:
        raise Error(
            f"{path} has format version {content['version']}, which is newer than this layerknn "
            f"reads ({VERSION}). Upgrade layerknn."
        )
    try:
        return _parse(content)
    except (msgspec.ValidationError, ValueError) as error:
        raise damaged(path, str(error).rstrip(".")) from error


def _content(manifest: Manifest) -> dict[str, Any]:
    # The metadata can hold a model's made-up samples, which are slow to copy.
    entries = asdict(replace(manifest, metadata={})) | {"metadata": manifest.metadata}
    content = {"format": FORMAT, "version": manifest.version, **entries}
    # A list keeps the layers' order through tools that sort keys.
    content["layers"] = [{"name": name, "width": d} for name, d in manifest.layers.items()]
    return content


def _checksum(content: dict[str, Any]) -> str:
    text = json.dumps(json.loads(json.dumps(content)), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _parse(content: dict[str, Any]) -> Manifest:
    if content.pop("checksum", None) != _checksum(content):
        raise ValueError(ALTERED)
    stored = msgspec.convert(content, _StoredManifest)
    if stored.class_names is not None:
        checked_names(stored.class_names)
    layers = {layer.name: layer.width for layer in stored.layers}
    for shard in stored.shards:
        _check_files(shard.files, len(layers))
    entries: dict[str, Any] = {**msgspec.structs.asdict(stored), "layers": layers}
    return Manifest(**entries)


def _check_files(files: dict[str, File], layers: int) -> None:
    for file in files.values():
        if not SHARD_FILE.fullmatch(file.name):
            raise ValueError(f"it points at {file.name!r}, outside the repository's own files")
    needed = {"ids", "labels", *(f"layer{index}" for index in range(layers))}
    if not layers or set(files) - {"tags"} not in (needed, needed | {"previews", "preview_ends"}):
        raise ValueError(f"a shard lists {sorted(files)} in place of {sorted(needed)}")

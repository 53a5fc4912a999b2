"""The manifest: the one file that says what a repository holds. docs/format.md describes it."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from layerknn.core import checks
from layerknn.core.classes import checked_names
from layerknn.core.errors import Error
from layerknn.core.files import replacing

NAME = "manifest.json"
FORMAT = "layerknn-repository"
VERSION = 2
"""The newest version that is read. `versions.needed` says which one is written."""
SHARD_ROWS = 2**16
SHARD_FILE = re.compile(r"[0-9a-f]{32}\.[a-z0-9_]+\.npy")
ALTERED = "its content does not match its checksum"


@dataclass(frozen=True)
class File:
    """A file in the `shards` folder."""

    name: str
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Shard:
    """Consecutive rows. `files` has `ids`, `labels`, `layer0`, ... and perhaps the previews."""

    rows: int
    files: dict[str, File]

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self.files.values())


@dataclass(frozen=True)
class Manifest:
    """One committed state. `layers` maps names to widths, in execution order."""

    metric: str
    class_names: list[str] | None = None
    finished: bool = True
    layers: dict[str, int] = field(default_factory=dict)
    shards: list[Shard] = field(default_factory=list)
    next_id: int = 0
    revision: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    version: int = 1

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def files(self) -> list[File]:
        return [file for shard in self.shards for file in shard.files.values()]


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
    except KeyError as error:
        raise damaged(path, f"the entry {error} is missing") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise damaged(path, str(error).rstrip(".")) from error


def _content(manifest: Manifest) -> dict[str, Any]:
    content = {"format": FORMAT, "version": manifest.version, **asdict(manifest)}
    # A list keeps the layers' order through tools that sort keys.
    content["layers"] = [{"name": name, "width": d} for name, d in manifest.layers.items()]
    return content


def _checksum(content: dict[str, Any]) -> str:
    text = json.dumps(json.loads(json.dumps(content)), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _parse(content: dict[str, Any]) -> Manifest:
    checksum = content.pop("checksum")
    layers = {
        _typed(layer, "name", str): checks.whole_number(
            layer["width"], "width", most=checks.MAX_DIMENSIONS
        )
        for layer in _typed(content, "layers", list)
    }
    names = content["class_names"]
    manifest = Manifest(
        metric=_typed(content, "metric", str),
        class_names=None if names is None else checked_names(names),
        finished=_typed(content, "finished", bool),
        layers=layers,
        shards=[_parse_shard(shard, len(layers)) for shard in _typed(content, "shards", list)],
        next_id=checks.whole_number(content["next_id"], "next_id", least=0),
        revision=_typed(content, "revision", str),
        metadata=_typed(content, "metadata", dict),
        version=checks.whole_number(content["version"], "version"),
    )
    if checksum != _checksum(content):
        raise ValueError(ALTERED)
    return manifest


def _parse_shard(entry: dict[str, Any], layers: int) -> Shard:
    files = {
        role: File(_typed(f, "name", str), _typed(f, "bytes", int), _typed(f, "sha256", str))
        for role, f in entry["files"].items()
    }
    for file in files.values():
        if not SHARD_FILE.fullmatch(file.name):
            raise ValueError(f"it points at {file.name!r}, outside the repository's own files")
    needed = {"ids", "labels", *(f"layer{index}" for index in range(layers))}
    if not layers or set(files) not in (needed, needed | {"previews", "preview_ends"}):
        raise ValueError(f"a shard lists {sorted(files)} in place of {sorted(needed)}")
    return Shard(checks.whole_number(entry["rows"], "rows", most=SHARD_ROWS), files)


def _typed(entry: dict[str, Any], key: str, kind: type) -> Any:
    if type(entry[key]) is not kind:
        raise TypeError(f'"{key}" is not of type {kind.__name__}')
    return entry[key]

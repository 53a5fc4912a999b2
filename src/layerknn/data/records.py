"""The samples in data files, how a call reads them, and the readers of folders and archives."""

import math
import os
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.lib import format as npy

from layerknn.core.checks import MAX_ID_LENGTH
from layerknn.core.classes import Classes
from layerknn.core.errors import Error, Option, some, warn
from layerknn.core.samples import SUFFIXES
from layerknn.core.tasks import SINGLE, Place
from layerknn.core.wording import loose
from layerknn.data.schema import Schema, column_of, is_text, plain
from layerknn.data.settings import USUAL_COLUMNS, FileOptions, Kind, Settings
from layerknn.data.tables.formats import spelling
from layerknn.data.tables.table import Table

ENDINGS: dict[Kind, tuple[str, ...]] = {x: SUFFIXES[x] for x in ("image", "audio")}
MEDIA_SUFFIXES = (*ENDINGS["image"], *ENDINGS["audio"])
_CALLED = {"image": "images", "audio": "audio files"}
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r")
CHUNK_BYTES = 2**22


@dataclass(frozen=True)
class Intake:
    """What a model takes from data files.

    Attributes:
        kind: That of its samples, if it tells.
        columns: The features that it asks for by name.
        answers: The columns that hold its answer, and then its scores.
        mixed: Whether features may be words, or missing.
        categorical: Whether it needs pandas' own type for categories.
        by_value: Whether it may get that type. A function could use a category's code, which
            depends on the other categories in a batch.
        schema: What it says of its features' types, or what its run does.
        task: What its labels are, or None if they have to show it.
        classes: Its own or its run's, if they are known. Each may have a column of labels.
    """

    kind: Kind | None = None
    columns: Sequence[str] | None = None
    answers: Sequence[str] = ()
    mixed: bool = True
    categorical: bool = False
    by_value: bool = False
    schema: Schema = field(default_factory=Schema)
    task: str | None = SINGLE
    classes: Classes | None = None

    def frame(self, rows: Sequence[Any], names: Sequence[str], types: Iterable[str]) -> Any:
        """Rows of features with these `names` and `types`, as the data frame that it takes."""
        if not self.mixed:
            return pd.DataFrame(np.stack(rows), columns=list(names), copy=False)
        if self.categorical:
            types = [f"category[{x}]" if is_text(x) and plain(x) == x else x for x in types]
        elif not self.by_value:
            types = [plain(x) if x.startswith("category") else x for x in types]
        columns = map(column_of, zip(*rows, strict=True), types)
        return pd.DataFrame(dict(zip(names, columns, strict=True)))


@dataclass(frozen=True)
class Reading(FileOptions):
    """How to read one data file: by its options, then by the run's settings, then as is usual.

    Attributes:
        tolerant: Whether a row that cannot be read is a sample with a problem, and no refusal.
        aside: The `loose` names of columns that are no features, unless they are listed as such.
    """

    settings: Settings
    intake: Intake = field(default_factory=Intake)
    tolerant: bool = False
    aside: Collection[str] = ()

    @property
    def task(self) -> str | None:
        return self.intake.task

    @property
    def kind(self) -> Kind | None:
        """What a table's inputs are, if the model, the options or the run tell."""
        kinds: tuple[Kind, ...] = ("image", "audio", "text")
        named: list[Kind | None] = [kind for kind in kinds if self.given(kind)]
        named += ["features"] if self.feature_columns else [self.settings.input_kind]
        return self.intake.kind or named[0]

    def given(self, role: str) -> str | None:
        """The column that the options name for a role of `USUAL_COLUMNS`."""
        return getattr(self, f"{role}_column")

    def names(self, role: str) -> list[str]:
        """The names that such a column may have, best first."""
        if given := self.given(role):
            return [given]
        remembered = getattr(self.settings, f"{role}_column")
        return [name for name in (remembered, *USUAL_COLUMNS[role]) if name]


class Sample(NamedTuple):
    """One sample, before any preprocessing.

    Attributes:
        place: Where it is, for messages.
        value: A text, a file's path, a vector of features or a dictionary of arrays.
        label: As typed, and a list as JSON spells it. None if labels were not asked for.
        id: None if the data has no ids.
        pair: The second text, for a model that takes two.
        answers: The model's answer as typed, and then its scores, if they are in the table.
        row: Its number, if it is a table's row.
        file: The path of an image or a sound, once `value` is its content.
        problem: Why it cannot be read. Its `value` is then what its cells say.
    """

    place: str
    value: Any
    label: str | None = None
    id: str | int | None = None
    pair: str | None = None
    answers: Sequence[Any] = ()
    row: int | None = None
    file: Path | None = None
    problem: Error | None = None


@dataclass(frozen=True)
class Samples:
    """Samples that have been read through once, and can be streamed again.

    Attributes:
        labels: Each distinct label, with the place where it first occurs.
        features: The names of a table's numeric columns, in the model's order.
        tables: Those whose rows they are, one for each file.
        schema: That by which the features are read.
        arrays: The names of those in an archive.
        tags: The names of the labels' columns, if each tag has one.
    """

    path: Path
    kind: Kind
    count: int
    labels: Mapping[str, str]
    features: Sequence[str] | None
    read: Callable[[], Iterable[Sample]]
    tables: Sequence[Table] = ()
    schema: Schema = field(default_factory=Schema)
    arrays: Sequence[str] = ()
    tags: Sequence[str] = ()

    @classmethod
    def scan(
        cls,
        path: Path,
        kind: Kind,
        read: Callable[[], Iterable[Sample]],
        features: Sequence[str] | None = None,
    ) -> Self:
        """Reads all of it, so that a broken row is refused before the slow work starts."""
        count, ids = 0, set()
        labels: dict[str, str] = {}
        for place, _, label, name, *_ in read():
            count += 1
            if label == "":
                raise Error(f"{place}: the label is empty. Fill it in, or delete the row.")
            if label is not None:
                labels.setdefault(label, place)
            if name == "":
                raise Error(f"{place}: the id is empty. Give every sample an id of its own.")
            if isinstance(name, str) and (len(name) > MAX_ID_LENGTH or "\0" in name):
                raise Error(
                    f"{place}: the id has a NUL character, or over {MAX_ID_LENGTH:,} characters. "
                    "Shorten it, or name another column with ",
                    Option("id_column"),
                    ".",
                )
            if name is not None and name in ids:
                raise Error(
                    f'{place}: an earlier sample has the id "{name}" too. Make the ids unique, or '
                    "name another column with ",
                    Option("id_column"),
                    ".",
                )
            ids.add(name)
        if not count:
            raise Error(f"{path} holds no samples.")
        return cls(path, kind, count, labels, features, read)

    def first(self) -> Sample:
        """The first sample."""
        return next(iter(self.read()))

    @property
    def names(self) -> Sequence[str]:
        """Those of all columns or arrays, whether or not they are read."""
        return [x for x in self.tables[0].header if x] if self.tables else self.arrays

    def column(self, name: str) -> tuple[list[Any], Place]:
        """Each sample's value under one of the `names`, and what tells a sample's place."""
        values: list[Any]
        if self.tables:
            values = [row[name] for row in self.columns([name])]
        else:
            with _opened(self.path) as archive:
                values = [np.asarray(row).squeeze()[()] for row in _rows(archive, name)]
            if len(values) != self.count:
                raise Error(f'{self.path}: "{name}" needs one value per sample.')

        def place(position: int) -> str:
            return f'{next(islice(self.read(), position, None)).place}, column "{name}"'

        return values, place

    def columns(self, names: Sequence[str] | None) -> Iterator[dict[str, str]]:
        """Each sample's cells as typed, in the columns `names` or else in all that have a name."""
        if not self.tables:
            raise Error(f"{self.path} is no table, so it has no columns to keep.")
        first, remedy = self.tables[0], "Check its spelling."
        names = [first.header[first.column([x], remedy)] for x in names or first.header if x]
        found = [(table, {x: table.column([x], remedy) for x in names}) for table in self.tables]
        return (
            {name: str(spelling(cells, position)) for name, position in positions.items()}
            for table, positions in found
            for _, cells in table
        )


def read_folder(root: Path, labelled: bool | None, kind: Kind | None = None) -> Samples:
    """The files at any depth, sorted by path. The path is the id, its first part the label.

    They are of `kind` if the folder has any, and otherwise of the kind that it has most of.
    """
    files = list(files_in(root)) if root.is_dir() else [root.name]
    folder = root if root.is_dir() else root.parent
    found = {x: [name for name in files if name.lower().endswith(ENDINGS[x])] for x in ENDINGS}
    if kind is None or not found.get(kind):
        kind = max(found, key=lambda x: len(found[x]))
    if not (names := found[kind]):
        raise Error(
            f"{root} holds no tables, and no images or audio files, whose names end in "
            f"{some(MEDIA_SUFFIXES, 20)}."
        )
    if others := [name for name in files if not name.lower().endswith(ENDINGS[kind])]:
        warn(f"{root}: left out {some(others)}, not named as {_CALLED[kind]}.")
    stray = [name for name in names if "/" not in name]
    labelled = not stray if labelled is None else labelled
    if labelled and stray:
        raise Error(
            f"{root}: {some(stray)} lie in no class folder, so they have no label. This step "
            f"needs a folder with one folder of {_CALLED[kind]} per class."
        )

    def samples() -> Iterator[Sample]:
        for name in names:
            # A name that is not valid Unicode could not be written to a result file.
            shown = os.fsencode(name).decode(errors="backslashreplace")
            label = shown.partition("/")[0] if labelled else None
            yield Sample(str(folder / shown), folder / name, label, shown)

    return Samples.scan(root, kind, samples)


def files_in(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Follows links, except to a folder that it is already in."""
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith((".", "~$")) or entry.name.lower() in _SYSTEM_FILES:
            continue
        if entry.is_dir():
            yield from files_in(Path(entry), f"{prefix}{entry.name}/", (*above, real))
        else:
            yield prefix + entry.name


def read_archive(path: Path, reading: Reading, labelled: bool | None) -> Samples:
    """An .npz archive, read a sample at a time and never unpickled.

    Its inputs are the texts, or else every array of numbers but the labels and ids.
    """
    arrays = {}
    with _opened(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                arrays[member.removesuffix(".npy")] = _header(file)

    if {"format", "shape", "data"} <= arrays.keys():
        raise Error(f"{path} is a sparse matrix. Save it with np.savez(path, x=matrix.toarray()).")

    def find(role: str, needed: bool, *also: str) -> str | None:
        wanted = reading.names(role) + ([] if reading.given(role) else list(also))
        found = next((key for name in wanted for key in arrays if loose(key) == loose(name)), None)
        if found is None and (needed or reading.given(role)):
            raise Error(
                f'{path} has no array "{wanted[0]}". It has {some(arrays, 12)}. Name the array '
                "with ",
                Option(f"{role}_column"),
                ".",
            )
        return found

    label = find("label", bool(labelled), "y")
    name, text = find("id", False, "ids"), find("text", False)
    labelled = labelled is not False
    rest = [key for key in arrays if key not in (label, name, text)]
    rest = [key for key in rest if loose(key) not in reading.aside]
    inputs = [key for key in rest if arrays[key][0] and arrays[key][2].kind in "biuf"]
    others = None if inputs else text, label if labelled else None, name
    used = [*inputs, *filter(None, others)]
    if objects := [key for key in (used if inputs or text else rest) if arrays[key][2].hasobject]:
        raise Error(
            f"{path}: {some(objects)} holds pickled objects, which can run code. Save it as an "
            "array of numbers or of str."
        )
    if not inputs and not text:
        raise Error(
            f"{path} holds no inputs: none of {some(arrays, 12) or 'its arrays'} is an array of "
            'numbers besides the labels and ids, or is called "text". Save them with '
            "np.savez(path, x=inputs, y=labels), or see ",
            Option("text_column"),
            ".",
        )
    if label and (twins := [key for key in inputs if loose(key) in ("y", "label", "labels")]):
        warn(f'{path}: the labels are "{label}", so {some(twins)} is one of the model\'s inputs.')
    if ignored := [key for key in rest if key not in inputs]:
        warn(f"{path}: left out {some(ignored)}, not rows of numbers.")
    shapes = {key: arrays[key][0] for key in used}
    if len({shape[:1] for shape in shapes.values()}) > 1 or not all(shapes.values()):
        raise Error(f"{path}: every array needs one row per sample, but the shapes are {shapes}.")
    has_rows = label in shapes and len(shapes[label]) == 2 and shapes[label][1] > 1
    has_rows = has_rows and reading.task != SINGLE
    for key in set(used) - set(inputs) - {label if has_rows else None}:
        if math.prod(shapes[key][1:]) != 1:
            raise Error(
                f'{path}: "{key}" needs one value per sample, but its shape is {shapes[key]}. '
                "For one-hot labels, save labels.argmax(1)."
            )

    def samples() -> Iterator[Sample]:
        with _opened(path) as archive:
            columns = (_rows(archive, key) for key in used)
            for index, values in enumerate(zip(*columns, strict=True)):
                row = dict(zip(used, values, strict=True))
                yield Sample(
                    f"{path}, sample {index}",
                    {key: row[key] for key in inputs} or _text(row[used[0]]),
                    _label(row[label]) if label and labelled else None,
                    name and _name(row[name]),
                )

    return replace(Samples.scan(path, "arrays" if inputs else "text", samples), arrays=list(arrays))


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
        raise Error(f"Cannot read {path} ({error}). Save it again with np.savez.") from error


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    first = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)


def _rows(archive: zipfile.ZipFile, key: str) -> Iterator[Any]:
    with archive.open(f"{key}.npy") as file:
        shape, by_column, dtype = _header(file)
        size = dtype.itemsize * math.prod(shape[1:])
        # An array in Fortran order has no consecutive rows, so it is read whole.
        step = max(1, shape[0] if by_column else CHUNK_BYTES // max(size, 1))
        for start in range(0, shape[0], step):
            count = min(step, shape[0] - start)
            values = np.frombuffer(file.read(count * size), dtype).astype(dtype.newbyteorder("="))
            yield from values.reshape(count, *shape[1:], order="F" if by_column else "C")


def _label(value: Any) -> str:
    return str(value.tolist()) if value.size > 1 else str(_name(value)).strip()


def _name(value: Any) -> int | str:
    """An id or a label. In an array of floats, NaN is a gap."""
    if value.dtype.kind in "iu":
        return int(value.item())
    return "" if value.dtype.kind == "f" and math.isnan(value.item()) else _text(value)


def _text(value: Any) -> str:
    value = value.item()
    # Half of a surrogate pair fails here, and not when a result is written.
    return (value if isinstance(value, bytes) else str(value).encode()).decode()

"""Opens DATA: a folder of images, an .npz archive or a table."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from layerknn.cli import archives, features, folders
from layerknn.cli.messages import warn
from layerknn.cli.samples import Kind, Sample, Samples
from layerknn.cli.settings import USUAL_COLUMNS, Reading
from layerknn.cli.tables import SUFFIXES, Table, open_table
from layerknn.errors import Error, some

MAX_TEXT_LENGTH = 1_000_000


@contextmanager
def open_samples(
    path: Path, reading: Reading, takes: Kind | None, labelled: bool | None
) -> Iterator[Samples]:
    """Checks all of DATA, and keeps it open.

    Args:
        takes: What the model is known to take. Without it, a table's columns tell.
        labelled: Whether to read labels. With None, they are read if every sample has one.
    """
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in folders.SUFFIXES:
        yield folders.read(path, labelled)
    elif suffix == ".npz":
        yield archives.read(path, reading, labelled)
    elif suffix in SUFFIXES:
        expected = [name for role in USUAL_COLUMNS for name in reading.names(role)]
        expected += reading.settings.feature_columns or []
        with open_table(path, expected, reading.encoding, reading.sheet) as table:
            yield _from_table(table, reading, takes, labelled)
    else:
        raise Error(
            f"Cannot tell the format of {path}. DATA is a folder of images, or a file that ends "
            f"in {some(['.npz', *SUFFIXES], 20)}."
        )


def _from_table(
    table: Table, reading: Reading, takes: Kind | None, labelled: bool | None
) -> Samples:
    def column(role: str, needed: bool) -> int | None:
        if needed or reading.given(role):
            return table.column(reading.names(role), f"Name the column with --{role}-column.")
        return table.find(reading.names(role))

    kind = takes or _kind(table, reading)
    label = column("label", bool(labelled))
    name = column("id", False)
    numbers = None
    if kind == "features":
        numbers = features.Features.of(table, reading.settings.feature_columns, {name, label})
    if labelled is None and label is not None:
        labelled = all(cells[label].strip() for _, cells in table)
    source = 0 if numbers else column(kind, True) or 0
    folder, empty = table.path.parent, []

    def read() -> Iterator[Sample]:
        for number, cells in table:
            value: object = cells[source]
            if numbers:
                value = numbers.vector(number, cells)
            elif kind == "image":
                value = _image(table, number, folder, cells[source])
            elif len(cells[source]) > MAX_TEXT_LENGTH:
                raise table.error(
                    number, f"its text is over {MAX_TEXT_LENGTH:,} characters. Cut it."
                )
            elif not cells[source].strip():
                empty.append(number)
            yield Sample(
                f"{table.path}, row {number}",
                value,
                cells[label].strip() if labelled and label is not None else None,
                None if name is None else cells[name].strip(),
            )

    samples = Samples.scan(table.path, kind, read, numbers.names if numbers else None)
    if empty:
        warn(f"{table.path}: the text is empty in row {some(empty)}.")
    return samples


def _kind(table: Table, reading: Reading) -> Kind:
    if reading.settings.feature_columns:
        return "features"
    if reading.settings.channels:
        return "image"
    kinds: tuple[Kind, ...] = ("image", "text")
    named = [kind for kind in kinds if reading.given(kind)]
    named += [kind for kind in kinds if getattr(reading.settings, f"{kind}_column")]
    present = [kind for kind in kinds if table.find(reading.names(kind)) is not None]
    return next(iter(named + present), "features")


def _image(table: Table, number: int, folder: Path, cell: str) -> Path:
    """A relative path starts at the table's folder, or else at the working directory."""
    # A table that was written on Windows has backslashes.
    for name in (cell.strip(), cell.strip().replace("\\", "/")):
        for path in (folder / name, Path(name)):
            if len(name) < 1024 and path.is_file():
                return path
    raise table.error(
        number, f'there is no image "{cell:.200}". Write its path from {folder.absolute()}.'
    )

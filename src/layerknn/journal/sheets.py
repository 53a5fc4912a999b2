"""The queue as a sheet, and reviewers' answers as they come back, in a file or from Python."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.classes import UNKNOWN, Classes, Rename, distinct
from layerknn.core.errors import ArgumentError, Error, muted, some
from layerknn.data.labels import check_numbers, placed
from layerknn.data.tables import writing
from layerknn.data.tables.formats import DELIMITED, WORKBOOKS, open_table
from layerknn.data.tables.table import Table
from layerknn.journal.items import SUGGESTED, Listing, without_names

if TYPE_CHECKING:
    import pandas as pd

# A workbook's cell holds little more, and no reviewer reads as much.
MOST_CHARACTERS = 30_000
# Without vowels and digits, a spreadsheet takes no code for a number, a date or a word.
_LETTERS = "bcdfghjkmnpqrstv"
_CHECK = re.compile(r"([A-Za-z]+)(?:_(\d{1,9}))?")
# A spreadsheet may show 1234 as 1,234, 1.234, 1 234 or 1234.0.
_RECORD = re.compile(r"(\d{1,3}(?:[,.\s'’]\d{3}){1,5}|\d{1,18})(?:[.,]00?)?")


@dataclass(frozen=True)
class Answer:
    """One answered row. A queue's has `record` and `check`. A report's has no `record`."""

    row: int
    label: int
    record: int | None
    check: str
    id: str
    prediction: int | None
    confidence: float | None
    text: str


def check_code(identity: str, record: int) -> str:
    """Ties a row to its journal, since every journal counts its records from 1."""
    digest = hashlib.blake2s(f"{identity} {record}".encode(), digest_size=6).digest()
    return "".join(_LETTERS[byte % 16] for byte in digest)


def sheet(
    queue: Listing, most: int | None, identity: str, classes: Classes, edition: int = 0
) -> "pd.DataFrame":
    """The first `most` items to hand out: classes by name, and an empty column `label`.

    `edition` counts the journal's renames. Each row's check ends with it, so that the row's label
    can be read by the names of that time.
    """
    mark = f"_{edition}" if edition else ""
    own, inputs = _spelt(queue.own.iloc[:most], classes), queue.inputs.iloc[:most]
    own = own.assign(label="", check=[check_code(identity, x) + mark for x in own.index.tolist()])
    if any(isinstance(x, str) and len(x) > MOST_CHARACTERS for x in inputs.to_numpy(object).flat):
        inputs = inputs.map(_shortened)
    return replace(queue, own=own, inputs=inputs).frame().reset_index()


def training_table(reviews: Listing, classes: Classes) -> "pd.DataFrame":
    """The answered items as a table to train the next model on, which knows inputs by name."""
    own = without_names(_spelt(reviews.own, classes), {*reviews.inputs} - {"label"}, "review_")
    table = replace(reviews, own=own).frame().reset_index()
    # A position would pass for an id, and a table whose ids repeat is refused as data.
    return table if reviews.named and table["id"].is_unique else table.drop(columns="id")


def _spelt(own: "pd.DataFrame", classes: Classes) -> "pd.DataFrame":
    times = {x: own[x].dt.strftime("%Y-%m-%dT%H:%M:%SZ") for x in ("time", "answered") if x in own}
    return in_words(own.assign(**times), classes)


def _shortened(cell: Any) -> Any:
    is_long = isinstance(cell, str) and len(cell) > MOST_CHARACTERS
    return f"{cell[:MOST_CHARACTERS]}…" if is_long else cell


def in_words(frame: "pd.DataFrame", classes: Classes) -> "pd.DataFrame":
    """With every class spelt as `read` takes it: by its name, or its index if that is shared."""
    columns = (column for column in (*SUGGESTED, "label", "suggested_label") if column in frame)
    return frame.assign(**{x: list(map(classes.spelling, frame[x].tolist())) for x in columns})


def read(
    path: Path,
    classes: Classes,
    encoding: str | None = None,
    sheet: str | None = None,
    renames: Sequence[Rename] = (),
) -> tuple[list[Answer], int]:
    """The rows that have a label, and the number of those that have none.

    `renames` are the journal's. A row that was handed out before some of them follows those.
    """
    table = open_table(path, [["record", "id"], ["label"]], encoding, sheet)
    label = table.column(["label"], "The answers go in that column.")
    optional = ("record", "check", "id", "prediction", "confidence", "text")
    columns = {name: table.find([name]) for name in optional}
    if columns["record"] is None and columns["id"] is None:
        table.column(["record"], "It says which input a row is about, so keep it in the sheet.")
    restored = writing.unguarded if path.suffix.lower() in DELIMITED + WORKBOOKS else str
    rows, unanswered = [], 0
    for number, cells in table:
        if cells[label].strip():
            found = {name: "" if x is None else restored(cells[x]) for name, x in columns.items()}
            rows.append((number, restored(cells[label].strip()), found))
        else:
            unanswered += 1
    if not rows:
        raise Error(f'{path} has no answer in its column "label". Fill that in, and save the file.')
    by_record = columns["record"] is not None
    for place, (number, typed, found) in enumerate(rows if by_record else ()):
        if check := _CHECK.fullmatch(found["check"].strip()):
            today = _renamed(typed, renames[int(check[2] or 0) :], classes)
            rows[place] = number, today, found | {"check": check[1]}
    labels = {x: f"{path}, row {number}" for number, x, _ in rows[::-1]}
    indices = _indices(labels, classes)
    check_numbers(labels, classes)
    places = {x["prediction"]: f"{path}, row {row}" for row, _, x in rows[::-1] if not by_record}
    predicted = _indices({x: place for x, place in places.items() if x.strip()}, classes)
    answers = [
        Answer(
            row=number,
            label=indices[typed],
            record=_record(table, number, cells["record"]) if by_record else None,
            check=cells["check"].strip().lower(),
            id=cells["id"],
            prediction=predicted.get(cells["prediction"]),
            confidence=None if by_record else _confidence(table, number, cells["confidence"]),
            text=cells["text"],
        )
        for number, typed, cells in rows
    ]
    return answers, unanswered


def write(table: "pd.DataFrame", path: Path, classes: Classes | None = None) -> None:
    """Writes a table. With `classes`, it is a sheet to fill in, whose `label` offers them."""
    if path.suffix.lower() not in writing.SUFFIXES:
        raise ArgumentError(f"The name of {path} must end in {' or '.join(writing.SUFFIXES)}.")
    choices = None
    if classes is not None:
        choices = {"label": [str(classes.spelling(x)) for x in (*range(classes.count), UNKNOWN)]}
    writing.write([table], path, choices)


def protect(path: Path, apply: object, still_open: set[int]) -> None:
    """Refuses to overwrite yesterday's sheet if it holds work that nobody has applied yet.

    `apply` is the call or command that would apply it.
    """
    try:
        with muted():
            answered = _answered(path) if path.stat().st_size else set()
    except Error as error:
        raise Error(
            f"{path} may have answers that are not in the journal yet. Apply it with layerknn "
            "review and then delete it, or choose another file. It cannot be checked, and review "
            "will say the same: ",
            error,
        ) from error
    if answered & still_open:
        raise Error(
            f"{path} has answers that are not in the journal yet. Choose another file, or "
            "first run: ",
            apply,
        )


def _answered(path: Path) -> set[int | None]:
    """The records that have a label. Another kind of table has none."""
    table = open_table(path, [["record"], ["label"]])
    record, label = table.find(["record"]), table.find(["label"])
    if record is None or label is None:
        return set()
    return {_number(cells[record]) for _, cells in table if cells[label].strip()}


def _renamed(typed: str, renames: Sequence[Rename], classes: Classes) -> str:
    """Today's spelling of what `typed` meant before `renames`, or else `typed` itself."""
    name = typed
    for rename in renames:
        name = rename.applied(name, by_index=not classes._by_value)
    if name != typed and name in (names := distinct(classes.names or ())):
        return str(classes.spelling(names.index(name)))
    return typed if classes.parse(name) is None else name


def _indices(places: dict[str, str], classes: Classes) -> dict[str, int]:
    remedy = (
        f'Correct it, write "{classes.spelling(UNKNOWN)}" for an input of no known class, or leave '
        "the cell empty. No answer was stored."
    )
    return placed(places, classes, remedy)


def _record(table: Table, row: int, cell: str) -> int:
    if (number := _number(cell)) is None:
        raise table.error(row, f'"{cell:.40}" is not a record number. Restore it from the queue.')
    return number


def _number(cell: str) -> int | None:
    match = _RECORD.fullmatch(cell.strip())
    return int(re.sub(r"\D", "", match[1])) if match else None


def _confidence(table: Table, row: int, cell: str) -> float | None:
    if not (text := cell.strip().replace(",", ".")):
        return None
    with suppress(ValueError):
        if 0 <= (share := float(text[:-1]) / 100 if text.endswith("%") else float(text)) <= 1.001:
            return share
    raise table.error(row, f'the confidence "{cell:.40}" is not a number from 0 to 1.')


def by_record(records: Any, labels: Any, classes: Classes) -> dict[int, int]:
    """The class index for each record that has a label, as `Run.review` is given them."""
    if hasattr(records, "columns"):
        raise ArgumentError("Give the record numbers, as queue.index, and not the whole table.")
    numbers = np.atleast_1d(checks.as_array(records, "the records"))
    if numbers.ndim != 1 or (len(numbers) and numbers.dtype.kind not in "iu"):
        raise ArgumentError(
            f"Records must be numbers from the queue's index, not {some(numbers[:3].tolist())}."
        )
    # A column of a queue that was sorted differently still says which record each label is for.
    if hasattr(labels, "loc") and sorted(map(str, labels.index)) == sorted(map(str, numbers)):
        labels = labels.loc[numbers] if labels.index.is_unique else labels
    given = labels if isinstance(labels, list | tuple) else checks.as_array(labels, "the labels")
    given = list(given if isinstance(given, list | tuple) else np.atleast_1d(given).tolist())
    if len(given) != len(numbers):
        raise ArgumentError(
            f"There are {len(numbers)} records but {len(given)} labels. Give one each."
        )
    answers: dict[int, int] = {}
    answered = [place for place, label in enumerate(given) if not _is_blank(label)]
    for label in (given[place] for place in answered if classes.former):
        if classes.today.parse(label) != classes.parse(label):
            raise ArgumentError(f"The label {classes.problem(label)} No answer was stored.")
    indices = classes.indices([given[place] for place in answered], len(answered))
    for number, label in zip(numbers[answered].tolist(), indices.tolist(), strict=True):
        if answers.setdefault(number, label) != label:
            raise ArgumentError(f"Record {number} has two different labels. No answer was stored.")
    return answers


def _is_blank(label: Any) -> bool:
    return samples.is_gap(label) or (isinstance(label, str) and not label.strip())

"""The queue as a sheet, and reviewers' answers as they come back, in a file or from Python."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from layerknn.core import checks
from layerknn.core.classes import Classes, Rename
from layerknn.core.errors import ArgumentError, Error, muted, some
from layerknn.core.parts import column
from layerknn.core.tasks import ENTITIES, task_of
from layerknn.data.tables import writing
from layerknn.data.tables.formats import DELIMITED, WORKBOOKS, open_table
from layerknn.data.tables.table import Table
from layerknn.journal.forms import Given, forms_of, is_blank
from layerknn.journal.items import SUGGESTED, Listing, without_names
from layerknn.journal.journal import Journal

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
    """One answered row. A queue's has `record` and `check`. A report's has no `record`.

    Its `label` and any `prediction` are as `Forms.read` gives them.
    """

    row: int
    label: Any
    record: int | None
    check: str
    id: str
    prediction: Any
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
    inputs = queue.inputs.iloc[:most]
    own = _spelt(queue.own.iloc[:most], inputs.get("text"), classes)
    own = own.assign(label="", check=[check_code(identity, x) + mark for x in own.index.tolist()])
    if any(isinstance(x, str) and len(x) > MOST_CHARACTERS for x in inputs.to_numpy(object).flat):
        inputs = inputs.map(_shortened)
    return replace(queue, own=own, inputs=inputs).frame().reset_index()


def training_table(reviews: Listing, classes: Classes, nested: bool = False) -> "pd.DataFrame":
    """The answered items as a table to train the next model on, which knows inputs by name.

    Programs read it, so entities have their offsets. If the file can be `nested`, lists stay lists.
    """
    own, as_json = _spelt(reviews.own, None, classes), task_of(classes).to_json
    for name in (x for x in (*SUGGESTED, "label") if nested and x in own):
        own[name] = column(map(as_json, reviews.own[name].tolist()))
    own = without_names(own, {*reviews.inputs} - {"label"}, "review_")
    table = replace(reviews, own=own).frame().reset_index()
    # A position would pass for an id, and a table whose ids repeat is refused as data.
    return table if reviews.named and table["id"].is_unique else table.drop(columns="id")


def _spelt(own: "pd.DataFrame", texts: Any, classes: Classes) -> "pd.DataFrame":
    times = {x: own[x].dt.strftime("%Y-%m-%dT%H:%M:%SZ") for x in ("time", "answered") if x in own}
    return in_words(own.assign(**times), classes, texts)


def _shortened(cell: Any) -> Any:
    is_long = isinstance(cell, str) and len(cell) > MOST_CHARACTERS
    return f"{cell[:MOST_CHARACTERS]}…" if is_long else cell


def in_words(frame: "pd.DataFrame", classes: Classes, texts: Any = None) -> "pd.DataFrame":
    """With every label as a cell that `read` takes. Entities quote the rows' `texts`, if given."""
    columns = (x for x in (*SUGGESTED, "label", "suggested_label") if x in frame)
    cell, texts = task_of(classes).cell, [None] * len(frame) if texts is None else list(texts)
    return frame.assign(**{x: list(map(cell, frame[x].tolist(), texts)) for x in columns})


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
    table = open_table(
        path, [["record", "id"], ["label"]], encoding, sheet, classes.task == ENTITIES
    )
    label = table.column(["label"], "The answers go in that column.")
    columns = {x: table.find([x]) for x in ("record", "check", "id", "confidence", "text")}
    by_record = columns["record"] is not None
    prediction = None if by_record else table.find(["prediction"])
    if not by_record and columns["id"] is None:
        table.column(["record"], "It says which input a row is about, so keep it in the sheet.")
    restored = writing.unguarded if path.suffix.lower() in DELIMITED + WORKBOOKS else str
    rows, typed, shown, forms = [], [], {}, forms_of(classes)
    for number, cells in table:
        typed.append(forms.cell(cells, label, restored))
        if not is_blank(typed[-1]):
            found = {name: "" if x is None else restored(cells[x]) for name, x in columns.items()}
            given = Given(typed[-1], f"{path}, row {number}", found["text"])
            rows.append((number, found, given))
            if prediction is not None and not is_blank(
                own := forms.cell(cells, prediction, restored)
            ):
                shown[number] = given._replace(label=own)
    forms.note_blanks(typed)
    if not rows:
        raise Error(f'{path} has no answer in its column "label". Fill that in, and save the file.')
    for place, (number, found, given) in enumerate(rows if by_record else ()):
        if check := _CHECK.fullmatch(found["check"].strip()):
            since = given._replace(renames=renames[int(check[2] or 0) :])
            rows[place] = number, found | {"check": check[1]}, since
    labels = forms.read([given for _, _, given in rows])
    predicted = dict(zip(shown, forms.read([*shown.values()], by_people=False), strict=True))
    answers = [
        Answer(
            row=number,
            label=answer,
            record=_record(table, number, cells["record"]) if by_record else None,
            check=cells["check"].strip().lower(),
            id=cells["id"],
            prediction=predicted.get(number),
            confidence=None if by_record else _confidence(table, number, cells["confidence"]),
            text=cells["text"],
        )
        for (number, cells, _), answer in zip(rows, labels, strict=True)
    ]
    return answers, len(typed) - len(rows)


def write(table: "pd.DataFrame", path: Path, classes: Classes | None = None) -> None:
    """Writes a table. With `classes`, it is a sheet to fill in, whose `label` offers them."""
    if path.suffix.lower() not in writing.SUFFIXES:
        raise ArgumentError(f"The name of {path} must end in {' or '.join(writing.SUFFIXES)}.")
    offered = forms_of(classes).choices if classes else []
    writing.write([table], path, {"label": offered} if offered else None)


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


def by_record(records: Any, labels: Any, journal: Journal) -> dict[int, Any]:
    """The label of each record that has one, as `Run.review` is given them."""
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
    forms = forms_of(journal.classes)
    given = forms.rows(labels, several=not np.isscalar(records))
    if len(given) != len(numbers):
        raise ArgumentError(
            f"There are {len(numbers)} records but {len(given)} labels. Give one each."
        )
    forms.note_blanks(given)
    rows = [(x, y) for x, y in zip(numbers.tolist(), given, strict=True) if not is_blank(y)]
    answered = [number for number, _ in rows]
    unchecked = forms.of_reviewer([Given(label, f"Record {number}") for number, label in rows])
    answers: dict[int, Any] = {}
    for number, label in zip(answered, journal.checked(answered, unchecked), strict=True):
        if answers.setdefault(number, label) != label:
            raise ArgumentError(f"Record {number} has two different labels. No answer was stored.")
    return answers

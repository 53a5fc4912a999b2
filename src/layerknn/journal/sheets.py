"""The queue as a file for a spreadsheet, and the answers in such a file."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.errors import Error, muted
from layerknn.data import labels
from layerknn.data.tables.formats import DELIMITED, WORKBOOKS, Table, open_table
from layerknn.data.tables.writing import unguarded

if TYPE_CHECKING:
    import pandas as pd

SUGGESTED = ("prediction", "second_opinion", "alternative")
# Without vowels and digits, a spreadsheet takes no code for a number, a date or a word.
_LETTERS = "bcdfghjkmnpqrstv"
# A spreadsheet may show 1234 as 1,234, 1.234, 1 234 or 1234.0.
_RECORD = re.compile(r"(\d{1,3}(?:[,.\s'’]\d{3}){1,5}|\d{1,18})(?:[.,]00?)?")


@dataclass(frozen=True)
class Answer:
    """One answered row. A queue's has `record` and `check`, and a report's has the other fields."""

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


def sheet(queue: "pd.DataFrame", identity: str, classes: Classes) -> "pd.DataFrame":
    """The table to hand out: classes by name, and an empty column `label`."""
    frame = queue.drop(columns="time").reset_index()
    codes = [check_code(identity, record) for record in frame["record"].tolist()]
    return in_words(frame, classes).assign(label="", check=codes)


def in_words(frame: "pd.DataFrame", classes: Classes) -> "pd.DataFrame":
    """With every class spelt as `read` takes it: by its name, or its index if that is shared."""
    columns = (column for column in (*SUGGESTED, "label", "suggested_label") if column in frame)
    return frame.assign(**{x: list(map(classes.spelling, frame[x].tolist())) for x in columns})


def read(
    path: Path,
    classes: Classes,
    encoding: str | None = None,
    sheet: str | None = None,
) -> tuple[list[Answer], int]:
    """The rows that have a label, and the number of those that have none."""
    table = open_table(path, [["record", "id"], ["label"]], encoding, sheet)
    label = table.column(["label"], "The answers go in that column.")
    optional = ("record", "check", "id", "prediction", "confidence", "text")
    columns = {name: table.find([name]) for name in optional}
    if columns["record"] is None and columns["id"] is None:
        table.column(["record"], "It says which input a row is about, so keep it in the sheet.")
    restored = unguarded if path.suffix.lower() in DELIMITED + WORKBOOKS else str
    rows, unanswered = [], 0
    for number, cells in table:
        if cells[label].strip():
            found = {name: "" if x is None else restored(cells[x]) for name, x in columns.items()}
            rows.append((number, restored(cells[label].strip()), found))
        else:
            unanswered += 1
    if not rows:
        raise Error(f'{path} has no answer in its column "label". Fill that in, and save the file.')
    indices = _indices({x: f"{path}, row {number}" for number, x, _ in rows[::-1]}, classes)
    by_record = columns["record"] is not None
    said = {x["prediction"]: f"{path}, row {row}" for row, _, x in rows[::-1] if not by_record}
    predicted = _indices({x: place for x, place in said.items() if x.strip()}, classes)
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


def protect(path: Path, apply: str, still_open: set[int]) -> None:
    """Refuses to overwrite yesterday's sheet if it holds work that nobody has applied yet.

    `apply` is the command that would apply it.
    """
    try:
        with muted():
            answered = _answered(path) if path.stat().st_size else set()
    except Error as error:
        raise Error(
            f"{path} may have answers that are not in the journal yet, but it cannot be checked "
            f"({str(error).partition('. ')[0]}). Apply it with layerknn review and then delete "
            "it, or choose another file for --out."
        ) from error
    if answered & still_open:
        raise Error(
            f"{path} has answers that are not in the journal yet. First run: {apply}. Or "
            "choose another file for --out."
        )


def _answered(path: Path) -> set[int]:
    """The records that have a label. Another kind of table has none."""
    table = open_table(path, [["record"], ["label"]])
    record, label = table.find(["record"]), table.find(["label"])
    if record is None or label is None:
        return set()
    found = (_RECORD.fullmatch(cells[record].strip()) for _, cells in table if cells[label].strip())
    return {int(re.sub(r"\D", "", match[1])) for match in found if match}


def _indices(places: dict[str, str], classes: Classes) -> dict[str, int]:
    remedy = (
        f'Correct it, write "{classes.spelling(UNKNOWN)}" for an input of no known class, or leave '
        "the cell empty. No answer was stored."
    )
    return labels.placed(places, classes, remedy)


def _record(table: Table, row: int, cell: str) -> int:
    if not (match := _RECORD.fullmatch(cell.strip())):
        raise table.error(row, f'"{cell:.40}" is not a record number. Restore it from the queue.')
    return int(re.sub(r"\D", "", match[1]))


def _confidence(table: Table, row: int, cell: str) -> float | None:
    if not (text := cell.strip().replace(",", ".")):
        return None
    with suppress(ValueError):
        if 0 <= (share := float(text[:-1]) / 100 if text.endswith("%") else float(text)) <= 1.001:
            return share
    raise table.error(row, f'the confidence "{cell:.40}" is not a number from 0 to 1.')

"""Finds the input that each row of a file of answers is about, or keeps it as a new one."""

import re
import sqlite3
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import some
from layerknn.data.previews import Original
from layerknn.data.tables.table import row_error
from layerknn.journal import database, payloads, schema, sheets
from layerknn.journal.database import LISTED, listed
from layerknn.journal.journal import Journal
from layerknn.journal.payloads import Translation
from layerknn.journal.sheets import Answer

# A report rounds the confidence, and another batch size changes its last digits.
SAME_CONFIDENCE = 1e-4
_NOTHING_STORED = " No answer was stored."


def matched(
    journal: Journal,
    connection: sqlite3.Connection,
    path: Path,
    answers: Sequence[Answer],
    texts: bool,
) -> tuple[dict[int, int], int]:
    """The label of each item, and how many of those items had to be added to the queue."""
    if answers and answers[0].record is None:
        numbers, added = _by_id(journal, connection, path, answers, texts)
    else:
        numbers, added = _by_record(connection, path, answers), 0
    first: dict[int, Answer] = {}
    for number, answer in zip(numbers, answers, strict=True):
        if (other := first.setdefault(number, answer)).label != answer.label:
            problem = f"row {other.row} gives the same input another label. Keep one."
            raise row_error(path, answer.row, problem + _NOTHING_STORED)
    return {number: answer.label for number, answer in first.items()}, added


def gist(text: str) -> str:
    """The first letters and digits, which survive a report's cut and a spreadsheet."""
    return re.sub(r"\W", "", text[:400])[:100]


def _by_record(connection: sqlite3.Connection, path: Path, answers: Sequence[Answer]) -> list[int]:
    numbers = [answer.record or 0 for answer in answers]
    query = f"SELECT number, id FROM items WHERE number IN {LISTED}"
    ids = dict(connection.execute(query, [listed(numbers)]))
    identity = database.setting(connection, "identity")
    for number, answer in zip(numbers, answers, strict=True):
        if answer.check:
            belongs = answer.check == sheets.check_code(identity, number)
        else:
            belongs = not answer.id or _key(answer.id) == _key(ids.get(number, answer.id))
        if not belongs:
            problem = (
                f"this is not the queue's record {number}. The sheet is from another journal, or "
                "the row's record number was changed."
            )
            raise row_error(path, answer.row, problem + _NOTHING_STORED)
        if number not in ids:
            problem = f"the queue has no record {number}. If it was erased, delete the row."
            raise row_error(path, answer.row, problem + _NOTHING_STORED)
    return numbers


def _by_id(
    journal: Journal,
    connection: sqlite3.Connection,
    path: Path,
    answers: Sequence[Answer],
    texts: bool,
) -> tuple[list[int], int]:
    """Ids may be mere positions in a file, so the model's answer has to agree too."""
    translation = journal.translation(connection, writing=True)
    spellings = {x for answer in answers for x in (answer.id, _key(answer.id))}
    wanted = [*spellings, *(str(x) for x in spellings)]
    known: dict[int | str, dict[int, tuple[int | str, bytes]]] = defaultdict(dict)
    for table in ("records", "items"):
        query = f"SELECT number, id, verdict FROM {table} WHERE id IN {LISTED}"
        for number, name, verdict in connection.execute(query, [listed(wanted)]):
            known[_key(name)][number] = name, verdict
    numbers, added = [], 0
    for answer in answers:
        if not answer.id.strip():
            raise row_error(path, answer.row, "the id is empty." + _NOTHING_STORED)
        candidates = known[_key(answer.id)]
        exact = {x: found for x, found in candidates.items() if str(found[0]) == answer.id}
        fitting = [x for x, y in (exact or candidates).items() if _fits(answer, y[1], translation)]
        fitting = [x for x in fitting if _same_text(connection, x, answer.text) is not False]
        if len(fitting) > 1:
            fitting = _one_of(connection, path, answer, fitting)
        if not fitting:
            fitting = [database.count_on(connection, "last_record", 1)]
            name = _key(answer.id) if str(_key(answer.id)) == answer.id else answer.id
            candidates[fitting[0]] = name, _verdict(fitting[0], answer, translation)
        numbers.append(number := fitting[0])
        if connection.execute(
            "INSERT OR IGNORE INTO items (number, id, verdict, suggestions, spot_check, turn) "
            "VALUES (?, ?, ?, x'', 0, ?)",
            (number, *candidates[number], number),
        ).rowcount:
            added += 1
            if texts and answer.text:
                payloads.keep_sample(connection, number, Original(source=answer.text))
    return numbers, added


def _one_of(
    connection: sqlite3.Connection, path: Path, answer: Answer, numbers: list[int]
) -> list[int]:
    """A file that was recorded twice has the same input twice, and the latest will do."""
    # Many different inputs share a confidence of 1, or of 0.5 from a model that has none.
    if answer.confidence is not None and 0.5 != answer.confidence < 1 - 10 * SAME_CONFIDENCE:
        return [max(numbers)]
    if same := [x for x in numbers if _same_text(connection, x, answer.text)]:
        return [max(same)]
    problem = (
        f'the id "{answer.id:.100}" fits the records {some(sorted(numbers))}. Give inputs ids of '
        "their own, or answer this one in the queue and delete the row."
    )
    raise row_error(path, answer.row, problem + _NOTHING_STORED)


def _same_text(connection: sqlite3.Connection, number: int, text: str) -> bool | None:
    """None if either has no text."""
    query = "SELECT source FROM samples WHERE number = ? AND NOT is_file AND source != ''"
    if not text or not (kept := connection.execute(query, [number]).fetchone()):
        return None
    return gist(text) == gist(kept[0])


def _fits(answer: Answer, blob: bytes, translation: Translation) -> bool:
    verdict = translation.verdicts([blob])[0]
    gap = 0 if answer.confidence is None else abs(answer.confidence - verdict["confidence"])
    return answer.prediction in (None, verdict["prediction"]) and not gap > SAME_CONFIDENCE


def _verdict(number: int, answer: Answer, translation: Translation) -> bytes:
    """Of an input that was never recorded. It has no detector, and counts in no statistic."""
    verdict = np.zeros(1, schema.VERDICT)
    verdict["number"], verdict["call"], verdict["time"] = number, number, time.time()
    verdict["confidence"] = np.nan if answer.confidence is None else answer.confidence
    prediction = UNKNOWN if answer.prediction is None else answer.prediction
    for name in schema.CLASS_FIELDS:
        verdict[name] = translation.inward(prediction)
    return verdict.tobytes()


def _key(name: int | str) -> int | str:
    """An id without what a spreadsheet does to a number, such as 007 to 7 or 7 to 7.0."""
    match = re.fullmatch(r"([+-]?\d{1,18})(?:[.,]0)?", text := str(name).strip())
    return int(match[1]) if match else text

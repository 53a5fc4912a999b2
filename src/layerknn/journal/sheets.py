"""The queue as a sheet, and reviewers' answers as they come back, in a file or from Python.

A sheet's row names its record. That of a report's export has to be matched with one, or else is
kept as a new input.
"""

import hashlib
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from layerknn.core import checks
from layerknn.core.classes import UNKNOWN, Classes, Rename
from layerknn.core.errors import ArgumentError, Error, muted, some
from layerknn.core.parts import column
from layerknn.core.tasks import ENTITIES, task_of
from layerknn.data import previews
from layerknn.data.previews import Original
from layerknn.data.tables import writers
from layerknn.data.tables.formats import open_table
from layerknn.data.tables.table import Table, row_error
from layerknn.journal import database, identities, payloads, schema
from layerknn.journal.database import LISTED, MIXED, Connection, listed
from layerknn.journal.forms import Given, forms_of, is_blank, one_for_each
from layerknn.journal.identities import Identity, bare
from layerknn.journal.items import SUGGESTED, Listing, without_names
from layerknn.journal.journal import Journal
from layerknn.journal.queue import Applied, as_late, review
from layerknn.journal.translation import Translation

if TYPE_CHECKING:
    import pandas as pd

# A workbook's cell holds little more, and no reviewer reads as much.
MOST_CHARACTERS = 30_000
# Without vowels and digits, a spreadsheet takes no code for a number, a date or a word.
_LETTERS = "bcdfghjkmnpqrstv"
_CHECK = re.compile(r"([A-Za-z]+)(?:_(\d{1,9}))?")
# A spreadsheet may show 1234 as 1,234, 1.234, 1 234 or 1234.0.
_RECORD = re.compile(r"(\d{1,3}(?:[,.\s'’]\d{3}){1,5}|\d{1,18})(?:[.,]00?)?")
# A report rounds the confidence, and another batch size changes its last digits.
SAME_CONFIDENCE = 1e-4
# Scores in between prove nothing, since half precision moves them that much.
SAME_SCORE, OTHER_SCORE = 1e-4, 1e-2
# So many records before and after one show whether the model often gives its confidence.
_AROUND = 500
_NOTHING_STORED = " No answer was stored."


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
    restored = writers.restorer(path)
    rows, typed, shown, forms = [], [], {}, forms_of(classes)
    for number, cells in table:
        typed.append(forms.cell(cells, label, restored))
        if not is_blank(typed[-1]):
            found = {name: "" if x is None else restored(cells[x]) for name, x in columns.items()}
            given = Given(typed[-1], f"{path}, row {number}", found["text"])
            rows.append((number, found, given))
            own = "" if prediction is None else forms.cell(cells, prediction, restored)
            if not is_blank(own):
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
    if path.suffix.lower() not in writers.SUFFIXES:
        raise ArgumentError(f"The name of {path} must end in {' or '.join(writers.SUFFIXES)}.")
    offered = forms_of(classes).choices if classes else []
    writers.write([table], path, {"label": offered} if offered else None)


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
    return {record_number(cells[record]) for _, cells in table if cells[label].strip()}


def _record(table: Table, row: int, cell: str) -> int:
    if (number := record_number(cell)) is None:
        raise table.error(row, f'"{cell:.40}" is not a record number. Restore it from the queue.')
    return number


def record_number(cell: str) -> int | None:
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

    def refusal(row: int, _: int) -> ArgumentError:
        said = f"Record {answered[row]} has two different labels. No answer was stored."
        return ArgumentError(said)

    return one_for_each(answered, journal.checked(answered, unchecked), refusal)


def store(
    journal: Journal, path: Path, answers: Sequence[Answer], reviewer: str, texts: bool
) -> Applied:
    """Stores a file's rows, all or none. `texts` says whether those of new inputs may be kept."""

    def refusal(row: int, other: int) -> Error:
        problem = f"row {answers[other].row} gives the same input another label. Keep one."
        return row_error(path, answers[row].row, problem + _NOTHING_STORED)

    with journal.database.writing() as connection:
        if answers and answers[0].record is None:
            numbers, added = _by_id(journal, connection, path, answers, texts)
        else:
            numbers, added = _by_record(connection, path, answers), 0
        given = journal.translation(connection).checked(numbers, [x.label for x in answers])
        labels = one_for_each(numbers, given, refusal)
        return replace(review(journal, connection, labels, reviewer), not_queued=added)


def gist(text: str) -> str:
    """The first letters and digits, which survive a report's cut and a spreadsheet."""
    return re.sub(r"\W", "", text[:400])[:100]


def _by_record(connection: Connection, path: Path, answers: Sequence[Answer]) -> list[int]:
    numbers = [answer.record or 0 for answer in answers]
    query = f"SELECT number, id FROM items WHERE number IN {LISTED}"
    ids = dict(connection.execute(query, [listed(numbers)]))
    identity = database.setting(connection, "identity")
    for number, answer in zip(numbers, answers, strict=True):
        if answer.check:
            belongs = answer.check == check_code(identity, number)
        else:
            belongs = not answer.id or bare(answer.id) == bare(ids.get(number, answer.id))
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
    connection: Connection,
    path: Path,
    answers: Sequence[Answer],
    texts: bool,
) -> tuple[list[int], int]:
    matcher, added, numbers = _Matcher(journal, connection, path), 0, []
    known = identities.by_bare_id(connection, (x.id for x in answers))
    for answer in answers:
        if not answer.id.strip():
            raise row_error(path, answer.row, "the id is empty." + _NOTHING_STORED)
        candidates = known[bare(answer.id)]
        exact = [x for x in candidates if str(x.id) == answer.id]
        if not (chosen := matcher.choice(answer, exact or candidates)):
            number = database.count_on(connection, "last_record", 1)
            name = bare(answer.id) if str(bare(answer.id)) == answer.id else answer.id
            verdict = _verdict(number, answer, matcher.translation, connection.now())
            candidates.append(chosen := Identity(number, name, verdict, own=True))
        numbers.append(chosen.number)
        if as_late(connection, chosen):
            added += 1
            if texts and answer.text and matcher.translation.fits(chosen.number, answer.text):
                sample = Original(previews.of_text(answer.text), answer.text)
                payloads.keep_sample(connection, chosen.number, sample)
    return numbers, added


class _Matcher:
    """Tells which record a report's row is about.

    An id may be a position or may repeat, so a row also has the model's answer, perhaps its text,
    and a `check`: the start of its detector's digest, a slash, and its `ood_score`.
    """

    def __init__(self, journal: Journal, connection: Connection, path: Path) -> None:
        self._connection, self._path = connection, path
        self.translation = journal.translation(connection, writing=True)
        self._detectors = dict(connection.execute("SELECT number, key FROM detectors"))

    def choice(self, answer: Answer, candidates: Sequence[Identity]) -> Identity | None:
        """None if the journal lacks the input. Of one that it has twice, the latest will do."""
        if not (fitting := [x for x in candidates if self._fits(answer, x)]):
            return None
        if len(fitting) == 1 and fitting[0].own:
            return fitting[0]
        if same := [x for x in fitting if _same_text(self._connection, x.number, answer.text)]:
            return same[-1]
        if same := [x for x in fitting if _gap(answer, x) <= SAME_SCORE]:
            return min(reversed(same), key=lambda x: _gap(answer, x))
        confidences = [float(x.stored["confidence"]) for x in fitting]
        if np.ptp(confidences) < SAME_CONFIDENCE / 100 and self._is_rare(answer, fitting):
            return fitting[-1]
        if repeated := [x for x in fitting if self._was_imported(answer, x)]:
            return repeated[-1]
        problem = (
            f'the id "{answer.id:.100}" fits the records {some(x.number for x in fitting)}, and '
            "nothing shows that this row is about one of them. Record the inputs, make the report "
            "again and download its decisions, or answer this one in the queue and delete the row."
        )
        raise row_error(self._path, answer.row, problem + _NOTHING_STORED)

    def _fits(self, answer: Answer, candidate: Identity) -> bool:
        """Whether nothing shows that they are different inputs."""
        verdict = self.translation.verdicts([candidate.verdict])[0]
        gap = 0 if answer.confidence is None else abs(answer.confidence - verdict["confidence"])
        if gap > SAME_CONFIDENCE:
            return False
        predicted = candidate.stored["prediction"]
        if answer.prediction is not None and not self._is(answer.prediction, candidate, predicted):
            return False
        if (same := _same_text(self._connection, candidate.number, answer.text)) is not None:
            return same
        # Another detector gives the same input another score. An imported row has no detector.
        key = self._detectors.get(verdict["detector"])
        comparable = key.startswith(answer.check.partition("/")[0]) if key else not candidate.own
        return not (comparable and _gap(answer, candidate) > OTHER_SCORE)

    def _is_rare(self, answer: Answer, fitting: Sequence[Identity]) -> bool:
        """Whether the confidence tells this input from others. Many models have only a few."""
        if answer.confidence is None or answer.confidence > 1 - 10 * SAME_CONFIDENCE:
            return False
        number, own = fitting[-1].number, fitting[-1].stored["confidence"]
        rows = self._connection.execute(
            f"SELECT verdict FROM records WHERE number BETWEEN ? AND ? AND id != {MIXED}",
            (number - _AROUND, number + _AROUND, fitting[-1].id),
        )
        others = self.translation.verdicts(row[0] for row in rows)["confidence"]
        return len(others) > 0 and own not in others

    def _was_imported(self, answer: Answer, candidate: Identity) -> bool:
        """Whether an earlier file has added this very answer, so that taking it changes nothing."""
        query = "SELECT label FROM items WHERE number = ? AND label IS NOT NULL"
        found = self._connection.execute(query, [candidate.number]).fetchone()
        is_added = not candidate.stored["detector"]
        return is_added and found is not None and self._is(answer.label, candidate, found[0])

    def _is(self, given: Any, candidate: Identity, stored: int) -> bool:
        """Whether a row's label is the `stored` one. It is not if it does not fit the input."""
        try:
            (label,) = self.translation.checked([candidate.number], [given])
        except ArgumentError:
            return False
        return bool(label == self.translation.labels([stored])[0])


def _score(answer: Answer) -> float:
    """The `ood_score` in the row's `check`, or NaN."""
    try:
        return float(answer.check.partition("/")[2])
    except ValueError:
        return math.nan


def _gap(answer: Answer, candidate: Identity) -> float:
    """The relative difference of their `ood_score`, or NaN."""
    score = float(candidate.stored["ood_score"])
    return abs(_score(answer) - score) / max(abs(score), 1)


def _same_text(connection: Connection, number: int, text: str) -> bool | None:
    """None if either has no text."""
    query = "SELECT source FROM samples WHERE number = ? AND is_file = 0 AND source != ''"
    if not text or not (kept := connection.execute(query, [number]).fetchone()):
        return None
    return gist(text) == gist(kept[0])


def _verdict(number: int, answer: Answer, translation: Translation, now: float) -> bytes:
    """Of an input that was never recorded. It has no detector, and counts in no statistic."""
    verdict = np.zeros(1, schema.VERDICT)
    verdict["number"], verdict["call"], verdict["time"] = number, number, now
    verdict["confidence"] = np.nan if answer.confidence is None else answer.confidence
    verdict["ood_score"] = _score(answer)
    stored = UNKNOWN
    if answer.prediction is not None:
        stored = translation.stored({number: answer.prediction})[number]
    for name in (*schema.LABEL_FIELDS, *schema.CLASS_FIELDS):
        verdict[name] = stored
    translation.keep_texts({number: answer.text or None})
    return verdict.tobytes()

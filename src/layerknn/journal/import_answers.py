"""Finds the input that each row of a file of answers is about, or keeps it as a new one."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import ArgumentError, some
from layerknn.data import previews
from layerknn.data.previews import Original
from layerknn.data.tables.table import row_error
from layerknn.journal import database, identities, payloads, schema, sheets
from layerknn.journal.database import LISTED, MIXED, Connection, listed
from layerknn.journal.identities import Identity, bare
from layerknn.journal.journal import Journal
from layerknn.journal.payloads import Translation
from layerknn.journal.sheets import Answer

# A report rounds the confidence, and another batch size changes its last digits.
SAME_CONFIDENCE = 1e-4
# Scores in between prove nothing, since half precision moves them that much.
SAME_SCORE, OTHER_SCORE = 1e-4, 1e-2
# So many records before and after one show whether the model often gives its confidence.
_AROUND = 500
_NOTHING_STORED = " No answer was stored."


def matched(
    journal: Journal,
    connection: Connection,
    path: Path,
    answers: Sequence[Answer],
    texts: bool,
) -> tuple[dict[int, Any], int]:
    """The label of each item, and how many of those items had to be added to the queue."""
    if answers and answers[0].record is None:
        numbers, added = _by_id(journal, connection, path, answers, texts)
    else:
        numbers, added = _by_record(connection, path, answers), 0
    labels = journal.translation(connection).checked(numbers, [x.label for x in answers])
    first: dict[int, tuple[Any, int]] = {}
    for number, label, answer in zip(numbers, labels, answers, strict=True):
        if (other := first.setdefault(number, (label, answer.row)))[0] != label:
            problem = f"row {other[1]} gives the same input another label. Keep one."
            raise row_error(path, answer.row, problem + _NOTHING_STORED)
    return {number: label for number, (label, _) in first.items()}, added


def as_late(connection: Connection, found: Identity) -> bool:
    """Marks an input whose label does not come in the queue's order. True if it was no item yet."""
    query = "UPDATE items SET late = ? WHERE number = ? AND label IS NULL AND late = ?"
    connection.execute(query, (schema.CLOSED_LATE, found.number, schema.IN_TURN))
    added = connection.execute(
        "INSERT INTO items (number, id, verdict, suggestions, spot_check, turn, late) "
        f"VALUES (?, {MIXED}, ?, x'', 0, ?, ?) ON CONFLICT DO NOTHING",
        (found.number, found.id, found.verdict, found.number, schema.NEVER_QUEUED),
    )
    return bool(added.rowcount)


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
            belongs = answer.check == sheets.check_code(identity, number)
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
    known: dict[int | str, list[Identity]] = defaultdict(list)
    for found in identities.by_id(connection, {x for y in answers for x in (y.id, bare(y.id))}):
        known[bare(found.id)].append(found)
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
        stored = translation.encoded([number], translation.checked([number], [answer.prediction]))[
            0
        ]
    for name in (*schema.LABEL_FIELDS, *schema.CLASS_FIELDS):
        verdict[name] = stored
    translation.keep_texts({number: answer.text or None})
    return verdict.tobytes()

"""Records as JSON values, with the classes by name."""

from datetime import UTC, datetime
from typing import Any

from layerknn.core.parts import parts_of
from layerknn.core.tasks import Task
from layerknn.detector.assessment import Assessment
from layerknn.journal.recorded import Recorded

# A part is listed if the answer is at least so likely to be wrong about it.
LEAST_DOUBT = 0.02


def verdict(record: Recorded, task: Task) -> dict[str, Any]:
    """What was served. An input that could not be judged has an `error`, and no answer."""
    found = {
        "id": record.id,
        "record": record.number,
        "answer": None if record.problem else task.to_json(record.answer),
        "accepted": record.accepted,
        "needs_review": record.needs_review,
        # The journal has single precision, whose further digits mean nothing.
        "answer_error_probability": float(f"{record.answer_error_probability:.7g}"),
    }
    return found | {"error": record.problem} if record.problem else found


def whole(record: Recorded, task: Task) -> dict[str, Any]:
    """The verdict, the input's segment and time, and a person's answer if there is one."""
    return verdict(record, task) | {
        "segment": record.segment or None,
        "time": moment(record.time),
        "label": None if record.label is None else task.to_json(record.label),
        "disputed": record.disputed,
        "reviewer": record.reviewer,
        "answered": record.answered and moment(record.answered),
    }


def doubtful_parts(record: Recorded, result: Assessment, row: int, task: Task) -> dict[str, Any]:
    """The tags or spans that the recorded answer may be wrong about, the most doubtful first."""
    if result._parts is None:
        return {}
    answered, found = set(parts_of(record.answer)), []
    for start, end, kind, chance in result._parts[row][
        ["start", "end", "kind", "probability"]
    ].tolist():
        is_in = (start, end, kind) in answered
        if (doubt := 1 - chance if is_in else chance) >= LEAST_DOUBT:
            span = {"start": start, "end": end} if end else {}
            part = {"label": task.classes.spelling(kind), **span, "in_answer": is_in}
            found.append((doubt, part | {"probability": round(chance, 4)}))
    return {"parts": [part for _, part in sorted(found, key=lambda x: -x[0])]}


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")

"""Records as JSON values, with the classes by name."""

from datetime import UTC, datetime
from typing import Any

from layerknn.core.tasks import Task
from layerknn.journal.recorded import Recorded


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


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")

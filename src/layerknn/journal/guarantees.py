"""What each detector that has recorded inputs was asked to guarantee.

A detector has one JSON object, with the fields of its `Guarantees` and two more. Format 1 kept only
`max_risk` and `confidence_level`. Classes have the journal's numbers.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from layerknn.core.classes import Classes
from layerknn.detector.class_changes import strictest
from layerknn.detector.guarantees import ClassBudget, Guarantees
from layerknn.detector.policy import Policy
from layerknn.journal.database import LISTED, Connection, listed

_CLASS_BUDGETS = "class_risk", "class_miss"
_NUMBERS, _LEARNT = "classes", "learnt"

Renumber = Callable[[Any], np.ndarray]


@dataclass(frozen=True)
class StoredGuarantees:
    """One detector's entry.

    Attributes:
        numbers: Those of its classes, unless they are its model's.
        learnt: Whether it comes from `learn`. Format 1 does not say.
    """

    asked: Guarantees = field(default_factory=Guarantees)
    numbers: tuple[int, ...] | None = None
    learnt: bool = False

    def in_run(self, outward: Renumber) -> Guarantees:
        """With a run's classes. A budget for a class that it lacks is left out."""
        return replace(self.asked, **_class_budgets(self.asked, outward))


def read(
    connection: Connection, detectors: Iterable[int] | None = None
) -> dict[int, StoredGuarantees]:
    """The entries of all detectors or of those with these numbers, by number."""
    chosen = [] if detectors is None else [listed(detectors)]
    rows = connection.execute(
        "SELECT number, coalesce(arguments, '{}') FROM detectors "
        "LEFT JOIN guarantees ON detector = number "
        f"{f'WHERE number IN {LISTED}' if chosen else ''}",
        chosen,
    ).fetchall()
    # Each `learn` adds a detector, and nearly all have the same entry.
    decoded = {text: _decoded(text) for text in {row[1] for row in rows}}
    return {number: decoded[text] for number, text in rows}


def keep(
    connection: Connection, detector: int, policy: Policy, classes: Classes, inward: Renumber
) -> None:
    """Writes the entry of the detector with that number."""
    entry = vars(policy.asked) | _class_budgets(policy.asked, inward)
    if classes.columns:
        entry[_NUMBERS] = inward(np.arange(classes.count)).tolist()
    if policy.estimated:
        entry[_LEARNT] = True
    query = "INSERT INTO guarantees (detector, arguments) VALUES (?, ?)"
    connection.execute(query, (detector, json.dumps(entry)))


def _decoded(text: str) -> StoredGuarantees:
    entry = json.loads(text)
    asked = {x.name: entry[x.name] for x in fields(Guarantees) if x.name in entry}
    for name in _CLASS_BUDGETS:
        asked[name] = tuple(ClassBudget(tuple(x), limit) for x, limit in entry.get(name, ()))
    numbers = tuple(entry[_NUMBERS]) if _NUMBERS in entry else None
    return StoredGuarantees(Guarantees(**asked), numbers, _LEARNT in entry)


def _class_budgets(asked: Guarantees, renumber: Renumber) -> dict[str, Any]:
    """The fields that name classes, in another numbering."""
    found = {}
    for name in _CLASS_BUDGETS:
        budgets = (
            ClassBudget(tuple(np.unique(renumber(list(classes))).tolist()), limit)
            for classes, limit in getattr(asked, name)
        )
        found[name] = strictest(x for x in budgets if min(x.classes) >= 0)
    return found

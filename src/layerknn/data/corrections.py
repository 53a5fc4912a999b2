"""Reads a table of ids and their correct labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from layerknn.core.classes import Classes
from layerknn.core.errors import some
from layerknn.data import labels
from layerknn.data.settings import Reading
from layerknn.data.tables.formats import DELIMITED, WORKBOOKS, open_table
from layerknn.data.tables.writing import unguarded


def read(
    path: Path,
    reading: Reading,
    stored_ids: Sequence[Any],
    classes: Classes,
) -> dict[int, int]:
    """The class index for each position in `stored_ids` that the table names."""
    # The files that layerknn writes have the usual names, whatever the training data's were.
    wanted = {role: [reading.given(role) or role, *reading.names(role)] for role in ("id", "label")}
    positions = {str(name): position for position, name in enumerate(stored_ids)}
    restored = unguarded if path.suffix.lower() in DELIMITED + WORKBOOKS else str
    table = open_table(path, wanted.values(), reading.encoding, reading.sheet)
    ids, given = (table.column(wanted[role], f"See --{role}-column.") for role in wanted)
    rows = [(number, cells[ids], cells[given]) for number, cells in table]
    for number, _, label in rows:
        if not label.strip():
            raise table.error(number, "the label is empty. Fill it in, or delete the row.")
    places = {restored(label.strip()): f"{path}, row {number}" for number, _, label in rows[::-1]}
    indices = labels.placed(places, classes)
    found: dict[int, int] = {}
    for number, name, label in rows:
        spellings = (restored(name), name, restored(name.strip()))
        position = next((positions[x] for x in spellings if x in positions), None)
        if position is None:
            raise table.error(
                number,
                f'the run has no id "{name:.200}". Its ids look like {some(list(positions)[:3])}. '
                "A spreadsheet may have changed it, as 007 to 7: import that column as text.",
            )
        index = indices[restored(label.strip())]
        if found.setdefault(position, index) != index:
            raise table.error(number, f'an earlier row gives "{name}" another label. Keep one.')
    return found

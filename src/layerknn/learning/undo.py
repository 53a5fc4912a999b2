"""Takes back the last `learn`.

What an undo needs is written in the same commit as the new rows.

`EDIT_FILE` has the changes of rows that take it back, and `DETECTOR_COPY` the detector from before.
"""

import json
import shutil
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from layerknn.core.errors import Error
from layerknn.core.parts import Part
from layerknn.detector.detector import Detector
from layerknn.detector.examples import examples_of
from layerknn.journal.journal import Journal
from layerknn.learning import heldout
from layerknn.learning.cursor import KEY, Edit, LearnCursor, advance, stored_labels
from layerknn.repository import Repository
from layerknn.store import attachments
from layerknn.store.transaction import Transaction

EDIT_FILE, DETECTOR_COPY = "undo.json", "undo-detector.json"
_ENTRIES = "detector", "measured"


@dataclass(frozen=True)
class Removed:
    """How many records went from the journal, and how many inputs from the repository."""

    records: int
    rows: int


def prepare(
    change: Transaction, repository: Repository, identity: str, edit: Edit, held_out: np.ndarray
) -> None:
    """Writes what an undo needs, once `edit` is applied and before the metadata says so.

    `held_out` are the ids of the rows that the same commit makes of held-out data.
    """
    cursor = LearnCursor.of(repository, identity)
    back = edit.inverse(stored_labels(repository, cursor) if edit.remove or edit.relabel else {})
    content = {
        "journal": identity,
        "before": repository._origin.revision,
        "after": change.staged().manifest.revision,
        **{name: repository._metadata.get(KEY, {}).get(name) for name in _ENTRIES},
        "held_out": held_out.tolist(),
        "progress": asdict(cursor),
        "add": list(back.add.items()),
        "relabel": list(back.relabel.items()),
        "remove": back.remove,
    }
    change.attach(EDIT_FILE, lambda path: path.write_text(json.dumps(content, default=sorted)))
    if file := repository._detector_file:
        # A copy of the file stays readable by whichever release wrote it.
        change.attach(DETECTOR_COPY, lambda path: shutil.copyfile(file, path))
    change.metadata.setdefault(KEY, {})["undo"] = True


def undo(repository: Repository, journal: Journal) -> Removed:
    """Brings back the rows and the detector from before the last `learn`. Answers stay."""
    with repository._transaction() as change, journal.snapshot():
        repository._check_current()
        state = repository._metadata.get(KEY, {})
        if not state.get("undo"):
            raise Error(
                "There is nothing to undo. Only the last learn can be, and not after an erasure."
            )
        path = attachments.current(repository.path, EDIT_FILE)
        try:
            content = json.loads(path.read_bytes())
            cursor = LearnCursor.read(content["progress"])
            edit = Edit(_labels(content["add"]), _labels(content["relabel"]), content["remove"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Error(f"Cannot undo, since {path} is missing or damaged ({error}).") from error
        digest = Detector.load(file)._digest if (file := repository._detector_file) else None
        if (content["after"], state.get("detector")) != (repository._origin.revision, digest):
            raise Error(
                "The rows or the detector have changed since the last learn, so it cannot be "
                "undone. Correct the answers with review, and learn again."
            )
        if content["journal"] != journal.identity(create=False):
            raise Error(f"The last learn read another journal than {journal.path}. Give that one.")
        edit.apply(change, repository, journal, cursor)
        if held_out := content.get("held_out", []):
            heldout.load(repository).restore(change, repository)
            examples_of(repository).remove(change, held_out)
        change.restore(content["before"])
        if digest:
            copy = attachments.current(repository.path, DETECTOR_COPY)
            Detector.load(copy)
            change.attach(attachments.DETECTOR, lambda path: shutil.copyfile(copy, path))
        cursor.keep(change.metadata, content["journal"])
        advance(change.metadata, **{x: content.get(x) for x in _ENTRIES}, undo=False)
    repository._prepare()
    journal.mark_learnt(cursor.change)
    return Removed(0, len(edit.remove) + len(held_out))


def _labels(pairs: list[list[Any]]) -> dict[int, Any]:
    """Each record's label, from JSON, in which a set of parts is a list."""
    return {x: frozenset(map(Part._make, y)) if isinstance(y, list) else y for x, y in pairs}

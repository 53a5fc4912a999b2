"""Takes back the last `learn`. What that needs is written in the same commit as the new rows."""

import json
import shutil
from contextlib import suppress
from dataclasses import asdict

from layerknn.core.errors import Error
from layerknn.detector.detector import Detector
from layerknn.journal import database
from layerknn.journal.journal import Journal
from layerknn.learning import cursor
from layerknn.learning.cursor import KEY, LearnCursor
from layerknn.learning.row_edits import Edit, stored_labels
from layerknn.repository import Repository
from layerknn.store import attachments
from layerknn.store.transaction import Transaction

EDIT_FILE, DETECTOR_COPY = "undo.json", "undo-detector.json"


def prepare(
    change: Transaction, folder: Repository, identity: str, edit: Edit, old: Detector | None
) -> None:
    """Call it once `edit` has been applied, and before the metadata says so."""
    progress = LearnCursor.of(folder, identity)
    back = edit.inverse(stored_labels(folder, progress) if edit.remove or edit.relabel else {})
    content = {
        "journal": identity,
        "before": folder._origin.revision,
        "after": change.staged().manifest.revision,
        "detector": folder._metadata.get(KEY, {}).get("detector"),
        "progress": asdict(progress),
        "add": list(back.add.items()),
        "relabel": list(back.relabel.items()),
        "remove": back.remove,
    }
    change.attach(EDIT_FILE, lambda path: path.write_text(json.dumps(content)))
    if old and (file := folder._detector_file):
        # A copy of the file stays readable by whichever release wrote it.
        change.attach(DETECTOR_COPY, lambda path: shutil.copyfile(file, path))
    change.metadata.setdefault(KEY, {})["undo"] = True


def undo(folder: Repository, journal: Journal) -> Edit:
    """Brings back the rows and the detector from before the last `learn`. Answers stay."""
    with folder._transaction() as change:
        folder._check_current()
        state = folder._metadata.get(KEY, {})
        if not state.get("undo"):
            raise Error(
                "There is nothing to undo. Only the last learn can be, and not after an erasure."
            )
        path = attachments.current(folder.path, EDIT_FILE)
        try:
            content = json.loads(path.read_bytes())
            progress = LearnCursor(**content["progress"])
            edit = Edit(dict(content["add"]), dict(content["relabel"]), content["remove"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Error(f"Cannot undo, since {path} is missing or damaged ({error}).") from error
        digest = Detector.load(file)._digest if (file := folder._detector_file) else None
        if (content["after"], state["detector"]) != (folder._origin.revision, digest):
            raise Error(
                "The rows or the detector have changed since the last learn, so it cannot be "
                "undone. Correct the answers with review, and learn again."
            )
        if content["journal"] != journal.identity(create=False):
            raise Error(f"The last learn read another journal than {journal.path}. Give that one.")
        edit.apply(change, folder, journal, progress)
        change.restore(content["before"])
        if digest:
            copy = attachments.current(folder.path, DETECTOR_COPY)
            Detector.load(copy)
            change.attach(attachments.DETECTOR, lambda path: shutil.copyfile(copy, path))
        progress.keep(change.metadata, content["journal"])
        cursor.advance(change.metadata, detector=content["detector"], undo=False)
    folder._prepare()
    with suppress(Error), journal.database.writing(durable=False) as connection:
        database.put(connection, "learnt", progress.change)
    return edit

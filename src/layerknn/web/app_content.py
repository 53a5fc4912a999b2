"""What the review app shows of a run: queued inputs, their evidence, and the training labels.

An input carries no verdict and no probability, and as many choices as any other, so that a reviewer
cannot tell a spot check from a doubtful input.

The path of an input's file comes from the journal, never from a request. The file is decoded and
encoded anew, so only a picture or a sound can leave the machine this way.
"""

import io
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image

from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import ArgumentError, Error, require, some
from layerknn.core.wording import percent
from layerknn.data import media
from layerknn.journal import class_notes
from layerknn.journal.answers import Case
from layerknn.journal.items import Item
from layerknn.journal.queue import Queue
from layerknn.repository import Repository
from layerknn.run import RunState
from layerknn.web import cards, editors
from layerknn.web.gallery import TINY_SIDE, Gallery, address

SIDE = 900
SECONDS = 60


class AppState:
    """One state of a run, with its queue and the samples that the app shows."""

    def __init__(self, state: RunState, second_share: float = 0.0) -> None:
        self.state, self.repository, self.classes = state, state.repository, state.classes
        self.queue = Queue(state.journal, second_share)
        self.gallery = Gallery(self.repository)
        self.editor = editors.editor_of(self.repository, self.classes)
        self.titles = list(map(self.classes.title, range(self.classes.count)))
        # The journal's number for each class, and the class of each of its numbers.
        self.numbers, self.indices = class_notes.numbers(state.journal, self.classes.count)

    @property
    def identity(self) -> str:
        """Differs where a record number would mean another input."""
        return self.state.journal.identity()

    def label_of(self, number: int) -> int:
        """The class that the journal has under this number, or `UNKNOWN` for that."""
        if number == UNKNOWN:
            return number
        if not 0 <= number < len(self.indices) or self.indices[number] == UNKNOWN:
            raise ArgumentError("The run does not have the class of this answer.")
        return self.indices[number]


def plain(app: AppState, item: Item) -> dict[str, Any]:
    """The input and the answers, as a group lists them."""
    unrated = editors.is_unrated(item)
    shown = with_whole_text(app.gallery.if_readable(item.preview), item)
    return {
        "record": item.number,
        "id": str(item.id),
        **({} if unrated else {"class": item.prediction, "second": item.second_opinion}),
        **({"problem": item.problem} if item.problem else {}),
        **app.editor.as_input(shown, item.source),
    }


def cases(app: AppState, found: Sequence[Case]) -> list[dict[str, Any]]:
    """Answered inputs, each once, with what each person answered."""
    by_number = {case.number: asdict(case) for case in found}
    return [plain(app, x) | by_number[x.number] for x in app.queue.items(by_number, evidence=False)]


def card(
    app: AppState, item: Item, audit: pd.DataFrame | None, given: Sequence[int] = ()
) -> dict[str, Any]:
    """Also the evidence, with its training rows. Classes that are `given` lead the choices."""
    pool = app.editor.pool(audit)
    evidence = app.editor.of_item(item, pool, given)
    shown = with_file(plain(app, item), item)
    return shown | evidence | {"time": item.time, "pool": shown_rows(app, pool)}


def trace(app: AppState, item: Item, audit: pd.DataFrame | None) -> dict[str, Any]:
    """The layer-by-layer view."""
    app.editor.task.refuse("The view of the layers")
    if item.table is None:
        cause = (
            "This input could not be judged"
            if item.problem
            else "An earlier model recorded this input"
        )
        raise ArgumentError(f"{cause}, so it has no neighbours here.")
    pool = app.editor.pool(audit)
    found = cards.trace(item.table, item.prediction, app.classes, pool, app.editor.who)
    names = list(map(cards.layer_label, item.table.layers))
    return found | {"names": names, "k": item.table.k, "pool": shown_rows(app, pool)}


def group(app: AppState, members: list[Item]) -> dict[str, Any]:
    """Inputs to answer together, and the classes that are likeliest for them."""
    votes: Counter[int] = Counter()
    for member in members:
        votes.update({x: cards.LEAST_CHOICES - at for at, x in enumerate(member.suggestions)})
    return {
        "items": [plain(app, member) for member in members],
        "labels": [label for label, _ in votes.most_common(cards.LEAST_CHOICES)],
    }


def shown_rows(app: AppState, pool: cards.Pool) -> list[dict[str, Any]]:
    """The pool's rows with their samples and labels, as the repository has them now."""
    editor, labels = app.editor, app.editor.stored(pool.ids)
    for key, entry, preview in zip(
        pool.ids, pool.entries, app.gallery.stored(pool.ids), strict=True
    ):
        entry |= {"label": editor.row_label(labels[key])} if key in labels else {"removed": True}
        with suppress(Error):  # A damaged preview shows as missing, and holds up nobody's work.
            entry |= editor.as_row(app.gallery, preview)
    return pool.entries


def with_whole_text(shown: dict[str, Any], item: Item) -> dict[str, Any]:
    """A preview that ends in an ellipsis was cut."""
    cut = shown.get("text", "")
    if not cut.endswith("…") or not item.source or not item.source.startswith(cut[:-1]):
        return shown
    return shown | {"text": item.source}


def with_file(shown: dict[str, Any], item: Item) -> dict[str, Any]:
    """The preview stands if the file is gone, unreadable, or newer than the record."""
    if not item.source or not ("image" in shown or "audio" in shown):
        return shown
    path = Path(item.source)
    with suppress(OSError, ValueError, RuntimeError, Error, Image.DecompressionBombError):
        if path.is_absolute() and path.is_file() and path.stat().st_mtime <= item.time:
            return shown | (_picture(path) if "image" in shown else _sound(path))
    return shown


def _picture(path: Path) -> dict[str, Any]:
    with media.open_image(path) as image:
        # Eight bits would clip deeper images, whose previews are scaled instead.
        if image.mode.startswith(("I", "F")) or max(image.size) <= TINY_SIDE:
            return {}
        image.thumbnail((SIDE, SIDE))
        file = io.BytesIO()
        media.picture(image).save(file, "JPEG", quality=92, subsampling=0)
    return {"image": address("image/jpeg", file.getvalue())}


def _sound(path: Path) -> dict[str, Any]:
    soundfile, file = require("soundfile", "audio"), io.BytesIO()
    with soundfile.SoundFile(path) as sound:
        samples = sound.read(SECONDS * sound.samplerate, always_2d=True)
        soundfile.write(file, samples.mean(axis=1), sound.samplerate, "PCM_16", format="WAV")
        kept = round(len(samples) / sound.samplerate, 1)
    return {"audio": address("audio/wav", file.getvalue()), "kept": kept}


def guarantees(app: AppState) -> list[str]:
    """The promises that a change of training labels would void, in words."""
    detector = app.state.detector
    if detector is None or app.state.void:
        return []
    found = app.editor.promises(detector._policy.budget)
    if detector._policy.coverage:
        share = percent(detector._policy.coverage.coverage)
        found.append(f"prediction sets hold the true class {share} of the time")
    return found


def relabel(app: AppState, changes: Sequence[tuple[str, Any, Any]]) -> int:
    """Applies (id, old label, new label) to the repository, all or none. Returns how many changed.

    One that has been applied already counts too, so the request can be sent again.
    """
    # A repository of its own, since other threads are reading the app's.
    repository = Repository.open(app.repository.path)
    names = [name for name, _, _ in changes]
    try:
        ids = list(map(int, names)) if repository.ids.dtype.kind in "iu" else names
    except ValueError as error:
        raise ArgumentError(f"These are not all ids of training rows: {some(names)}.") from error
    editor = editors.editor_of(repository, app.classes)
    now = map(editor.row_label, editor.row_labels[repository._positions(ids)].tolist())
    wanted, outdated = {}, []
    for key, current, (name, *labels) in zip(ids, now, changes, strict=True):
        was, label = map(editor.read_row_label, labels)
        if current != label:
            wanted[key] = label
            outdated += [name] * (current != was)
    if outdated:
        raise ArgumentError(
            f"Somebody else has changed the label of {some(outdated)}, so nothing was applied. "
            "Drop those corrections, and try again."
        )
    if wanted:
        repository.relabel(list(wanted), list(wanted.values()))
    return sum(was != label for _, was, label in changes)

"""Adds, renames and merges a run's classes, in one commit with its rows and its detector.

The journal follows after that commit. It reads right even if it never does, since every reader
applies the renames that it lacks, so only a run that is built later depends on that step.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from layerknn.core import checks
from layerknn.core.class_changes import ClassChange, repeats
from layerknn.core.classes import Classes, renumbered
from layerknn.core.errors import Either, Error
from layerknn.core.tasks import task_of
from layerknn.detector import class_changes
from layerknn.detector.detector import Detector
from layerknn.journal import answers
from layerknn.journal.journal import Journal
from layerknn.learning import heldout
from layerknn.learning.learn import stored_detector
from layerknn.repository import Repository
from layerknn.status import steering
from layerknn.store import attachments


def add(repository: Repository, names: Any) -> None:
    """Appends classes. A journal numbers them when it first needs to."""
    task_of(repository._classes).refuse(Either("add_classes", "add-classes"))
    _commit(repository, partial(ClassChange.adding, names=names))


def rename(repository: Repository, journal: Journal, asked: Any) -> None:
    """Renames and merges classes, or finishes the same call if that was cut short."""
    if not (repeats(repository._classes, asked) and journal.lacks_renames()):
        recorded, model = journal.names(), repository._model_key
        _commit(repository, lambda classes: ClassChange.renaming(classes, asked, recorded, model))
    try:
        renamed = Journal.of(repository, journal.path)
        answers.reconsider(renamed)
        renamed.take_up_renames()
    except Error as error:
        raise Error(
            "The classes are renamed in the run, but not yet in its journal. Repeat this step to "
            "finish it. ",
            error,
        ) from error


def _commit(repository: Repository, planned: Callable[[Classes], ClassChange]) -> None:
    with repository._transaction() as transaction:
        latest = Repository(transaction.base)
        old = stored_detector(repository)
        classes = _counted(latest, old)
        if (change := planned(classes)).classes == classes:
            return
        transaction.change_classes(change)
        if old:
            # The rows that a merge relabels must neither void a proof nor revive one.
            void = old._is_void(latest._origin)
            rows = old._scorer.origin if void else transaction.staged().manifest
            new = class_changes.after(old, change, rows.revision)
            transaction.attach(attachments.DETECTOR, new.save)
            steering.succeed(transaction, old, new)
        if len(kept := heldout.load(repository)):
            arrays = dict(kept.arrays)
            if "labels" in arrays and change.merges:
                arrays["labels"] = renumbered(arrays["labels"], change.places)
            heldout.attach(transaction, arrays)
    if change.merges and len(repository):
        repository._prepare()


def _counted(repository: Repository, detector: Detector | None) -> Classes:
    """The classes. Where neither names nor a model count them, the detector does."""
    if (classes := repository._classes).count < checks.MAX_CLASSES:
        return classes
    if detector is None:
        raise Error(
            f"{repository.path} does not say how many classes its model has. Save a detector "
            "there first, or create it with class_names."
        )
    return replace(classes, count=detector._scorer.classes.count)

"""Picks, by a run's task, how its rows hold labelled inputs, and how inputs are observed."""

from typing import Any

from layerknn.core.classes import Classes
from layerknn.core.neighbours import checked
from layerknn.core.observation import Observation
from layerknn.core.tasks import ENTITIES, MULTILABEL, SINGLE
from layerknn.detector.entities import WordExamples
from layerknn.detector.multilabel import TaggedExamples
from layerknn.detector.single import Examples
from layerknn.repository import Repository

EXAMPLES: dict[str, type[Examples]] = {
    SINGLE: Examples,
    MULTILABEL: TaggedExamples,
    ENTITIES: WordExamples,
}


def examples_of(repository: Repository, classes: Classes | None = None) -> Examples:
    """The labelled inputs that `repository` holds. One that is being built needs `classes`."""
    classes = classes or repository._classes
    return EXAMPLES[classes.task](repository, classes)


def observed(
    table: Any,
    outputs: Any,
    kind: str = "auto",
    labels: Any = None,
    classes: int = 0,
    parts: Any = None,
) -> Observation:
    """`Observation.of` for the task of the table's run."""
    own = EXAMPLES[checked(table)._classes.task].observation
    return own.of(table, outputs, kind, labels, classes, parts)

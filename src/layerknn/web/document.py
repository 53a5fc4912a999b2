"""A report as one self-contained HTML page, in a file or in a notebook."""

from collections.abc import Sequence
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerknn.core import checks
from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.errors import ArgumentError, muted
from layerknn.core.files import writing_to
from layerknn.core.observation import Observation, Unjudged
from layerknn.detector.assessment import Assessment, with_unjudged
from layerknn.repository import Repository
from layerknn.run import RunState
from layerknn.search.options import SearchOptions
from layerknn.status import build
from layerknn.status.steering import Steering
from layerknn.web import cards, pages
from layerknn.web.cards import PageAudit
from layerknn.web.content import Limits, PageContent, by_need, summary
from layerknn.web.editors import editor_of
from layerknn.web.gallery import Gallery

LIMITS = Limits(listed=10_000, size=12_000_000)
# The audit of a large repository starts with the neighbours of this many predictions.
AUDITED_FIRST = 300


def destination(path: Any) -> Path:
    """Refuses, before the slow work, a path that a report should not or cannot be written to."""
    target = checks.absolute(path, "file")
    # A slip of the arguments must not replace the user's data, or the repository's own files.
    if target.is_dir() or target.suffix.lower() not in (".html", ".htm"):
        raise ArgumentError(f"A report is an HTML file, so name one like report.html, not {path}.")
    with writing_to(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    return target


def write(
    path: Path,
    state: RunState,
    observation: Observation,
    search: SearchOptions,
    unjudged: Sequence[Unjudged] = (),
) -> None:
    """Reports on n inputs. Without their previews, the training rows' are left out as well."""
    if not len(observation) and not unjudged:
        raise ArgumentError("There is nothing to report: the data holds no samples.")
    repository, detector, journal = state.repository, state.fitted, state.journal
    # A steering of its own keeps these inputs from counting among the run's latest.
    result, _ = build.judged(Steering(journal, detector), detector, observation)
    with muted():
        status = build.of_batch(repository, detector, journal, [observation])
    classes = replace(repository._classes, count=detector._scorer.classes.count)
    editor, audit = editor_of(repository, classes), None
    if len(repository) > 1:
        first = by_need(result, AUDITED_FIRST)
        shown = result.table.ids[first[~observation.blank[first]], :, : cards.COLUMNS]
        audit = PageAudit(repository, pd.unique(shown.ravel()), search)
    gallery = None
    whole, labels = with_unjudged(result, unjudged), observation.labels
    if (previews := whole._background.previews) is not None:
        gallery = Gallery(repository, previews, repository._feature_names)
    if labels is not None:
        labels = np.full(len(whole), UNKNOWN, labels.dtype)
        labels[whole.problem == ""] = observation.labels
    content = PageContent(whole, editor, labels, gallery, audit, LIMITS)
    data = content.data() | {"repository": repository._origin.revision}
    data["detector"] = detector._digest[:8]
    overview = summary(result, observation.outputs, observation.labels, editor)
    overview |= {"unjudged": len(unjudged), "status": status}
    pages.save(path, render(data, repository, overview))


def render(
    data: dict[str, Any], repository: Repository, overview: dict[str, Any] | None = None
) -> str:
    """The page for `data`. Without an `overview` it is the queue alone, for a notebook."""
    return pages.render(
        "report.html",
        data=data,
        json=pages.as_json(data),
        summary=overview,
        run=repository.path.resolve().name,
        metric=repository._origin.metric,
        training_rows=len(repository),
    )


# A notebook keeps every output in its file, so a display is much smaller than a report.
NOTEBOOK_LIMITS = Limits(listed=20, size=700_000)


def attached(result: Assessment, repository: Repository) -> Assessment:
    """`result`, able to show the training examples in `repository`."""
    background = replace(result._background, repository=repository, display=html)
    return replace(result, _background=background)


def exhibits(result: Assessment) -> tuple[Classes, Gallery]:
    """The classes and the samples. Previews are empty where none were made."""
    background = result._background
    repository, classes, previews = background.repository, background.classes, background.previews
    inputs = np.full(len(result), b"", object) if previews is None else previews
    if repository is None:
        return classes, Gallery(None, inputs)
    classes = replace(repository._classes, count=classes.count)
    return classes, Gallery(repository, inputs, repository._feature_names)


def html(result: Assessment) -> str:
    """A line of text, which survives where scripts do not, above the report's review queue."""
    line, repository = repr(result), result._background.repository
    if repository is None or not len(result):
        return f"<p>{line}</p>"
    classes, gallery = exhibits(result)
    editor = editor_of(repository, classes)
    if len(result) == 1 and result.problem[0]:
        line = result.problem[0]
    elif len(result) == 1:
        prediction, texts = result._answers.prediction[0], result._texts
        text = texts[0] if texts is not None and gallery.inputs[0] else None
        line = (
            f"The answer of {editor.who} is “{editor.task.title(prediction, text)}”, with an error "
            f"probability of {result.error_probability[0]:.1%}."
        )
        if editor.one_class:
            line += f" {cards.sentence(result.table, prediction, classes, editor.who)}"
    else:
        line += ". The most doubtful come first."
    content = PageContent(result, editor, None, gallery, None, NOTEBOOK_LIMITS)
    page = render(content.data(), repository)
    return (
        f'<p>{escape(line)}</p><iframe title="Evidence" sandbox="allow-scripts" '
        f'style="width: 100%; height: 720px; border: 0" srcdoc="{escape(page)}"></iframe>'
    )

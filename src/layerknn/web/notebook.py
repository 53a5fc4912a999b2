"""How an `Assessment` shows itself in a notebook."""

from dataclasses import replace
from html import escape

import numpy as np

from layerknn.core.classes import Classes
from layerknn.detector.assessment import Assessment
from layerknn.repository import Repository
from layerknn.web import cards, pages
from layerknn.web.content import Content, Limits
from layerknn.web.document import render
from layerknn.web.gallery import Gallery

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
    if len(result) == 1:
        line = (
            f"The model says “{classes.title(result.prediction[0])}”, with an error "
            f"probability of {result.error_probability[0]:.1%}. "
            + cards.sentence(result.table, result.prediction[0], classes)
        )
    else:
        line += ". The most doubtful come first."
    content = Content(result, classes, None, gallery, None, NOTEBOOK_LIMITS)
    page = render(content.data() | pages.vocabulary(classes), repository)
    return (
        f'<p>{escape(line)}</p><iframe title="Evidence" sandbox="allow-scripts" '
        f'style="width: 100%; height: 720px; border: 0" srcdoc="{escape(page)}"></iframe>'
    )

"""How an `Assessment` shows itself in a notebook."""

from dataclasses import replace
from html import escape

import numpy as np

from layerknn.detector.assessment import Assessment
from layerknn.repository import Repository
from layerknn.web import document, story
from layerknn.web.content import Content, Limits
from layerknn.web.gallery import Gallery

# A notebook keeps every output in its file, so a display is much smaller than a report.
LIMITS = Limits(listed=20, size=700_000)


def attached(result: Assessment, repository: Repository) -> Assessment:
    """`result`, able to show the training examples in `repository`."""
    background = replace(result._background, repository=repository, display=html)
    return replace(result, _background=background)


def exhibits(result: Assessment) -> tuple[list[str], Gallery]:
    """A text for each class, and the samples. Previews are empty where none were made."""
    background = result._background
    folder, previews = background.repository, background.previews
    classes = story.class_labels(folder.class_names if folder else None, background.classes.count)
    inputs = np.full(len(result), b"", object) if previews is None else previews
    rows, names = (folder, folder._feature_names) if folder else (None, None)
    return classes, Gallery(rows, inputs, names)


def html(result: Assessment) -> str:
    """A line of text, which survives where scripts do not, above the report's review queue."""
    line, folder = repr(result), result._background.repository
    if folder is None or not len(result):
        return f"<p>{line}</p>"
    classes, gallery = exhibits(result)
    if len(result) == 1:
        line = (
            f"The model says “{classes[result.prediction[0]]}”, with an error probability of "
            f"{result.error_probability[0]:.1%}. "
            + story.sentence(result.table, result.prediction[0], classes)
        )
    else:
        line += ". The most doubtful come first."
    content = Content(result, classes, None, gallery, None, LIMITS)
    page = document.render(content.data() | document.vocabulary(folder, len(classes)), folder)
    return (
        f'<p>{escape(line)}</p><iframe title="Evidence" sandbox="allow-scripts" '
        f'style="width: 100%; height: 720px; border: 0" srcdoc="{escape(page)}"></iframe>'
    )

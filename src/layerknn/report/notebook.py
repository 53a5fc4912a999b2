"""How an `Assessment` shows itself in a notebook."""

from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from layerknn.detect import Assessment
from layerknn.report import document, story
from layerknn.report.content import Content, Limits
from layerknn.report.gallery import Gallery
from layerknn.repository import Repository

# A notebook keeps every output in its file, so a display is much smaller than a report.
LIMITS = Limits(listed=20, detailed=20, size=700_000)


def previews_of(result: Assessment) -> np.ndarray:
    """The inputs' previews, which are empty where none were made."""
    return np.full(len(result), b"", object) if result._previews is None else result._previews


@dataclass(frozen=True, eq=False)
class Display:
    """Gives an assessment the class names and training samples of its repository."""

    repository: Repository
    classes: int

    def __call__(self, result: Assessment) -> str:
        """A line of text, which survives where scripts do not, above the report's review queue."""
        if not len(result):
            return f"<p>{escape(repr(result))}</p>"
        classes = self.class_labels()
        if len(result) == 1:
            line = (
                f"The model says “{classes[result.prediction[0]]}”, with an error probability of "
                f"{result.error_probability[0]:.1%}. "
                + story.sentence(result.table, result.prediction[0], classes)
            )
        else:
            line = f"{result!r}. The most doubtful come first."
        content = Content(result, classes, result.ids, None, LIMITS)
        content.add_samples(Gallery(self.repository, previews_of(result)))
        page = document.render(content.data(), self.repository)
        return (
            f'<p>{escape(line)}</p><iframe title="Evidence" sandbox="allow-scripts" '
            f'style="width: 100%; height: 720px; border: 0" srcdoc="{escape(page)}"></iframe>'
        )

    def class_labels(self) -> list[str]:
        """A text for each class."""
        return story.class_labels(self.repository.class_names, self.classes)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process may not have the repository, so a copy gets the plain display."""
        return type(None), ()

"""One self-contained HTML page."""

from pathlib import Path
from typing import Any

import pandas as pd

from layerknn.core import checks
from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import ArgumentError
from layerknn.core.files import replacing, writing_to
from layerknn.core.observation import Observation
from layerknn.detector.detector import Detector
from layerknn.repository import Repository
from layerknn.search.options import SearchOptions
from layerknn.web import cards, overview, pages, story
from layerknn.web.audit import Audit
from layerknn.web.content import Content, Limits, as_json, by_need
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
    path: Path, folder: Repository, detector: Detector, seen: Observation, search: SearchOptions
) -> None:
    """Reports on n inputs. Without their previews, the training rows' are left out as well."""
    if not len(seen):
        raise ArgumentError("There is nothing to report: the data holds no samples.")
    result = detector._assess(seen)
    words = vocabulary(folder, detector._scorer.classes.count)
    audit = None
    if len(folder) > 1:
        shown = result.table.ids[by_need(result, AUDITED_FIRST), :, : cards.COLUMNS]
        audit = Audit(folder, pd.unique(shown.ravel()), search)
    gallery = None
    if seen.previews is not None:
        gallery = Gallery(folder, seen.previews, folder._feature_names)
    content = Content(result, words["classes"], seen.labels, gallery, audit, LIMITS)
    data = content.data() | words | {"repository": folder._origin.revision}
    summary = overview.summary(result, seen.outputs, seen.labels, words["classes"])
    save(path, render(data, folder, summary))


def save(path: Path, page: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")


def class_count(folder: Repository, detector: Detector | None) -> int:
    """If neither names nor a model say how many classes there are, the stored labels do."""
    if detector and not folder.class_names:
        return detector._scorer.classes.count
    if folder.class_names or folder._recipe:
        return folder._classes.count
    return int(folder.labels.max(initial=0)) + 1


def vocabulary(folder: Repository, count: int) -> dict[str, Any]:
    """What a page calls each of `count` classes, and how the command line reads them."""
    names = folder.class_names or ()
    classes = story.class_labels(names, count)
    return {
        "classes": classes,
        # A class is spelt by its name, unless two classes share that.
        "spellings": [str(folder._classes.spelling(index)) for index in range(count)],
        "unknown": UNKNOWN,
        "unknownSpelling": str(folder._classes.spelling(UNKNOWN)),
    }


def render(data: dict[str, Any], folder: Repository, summary: dict[str, Any] | None = None) -> str:
    """The page for `data`. Without a `summary` it is the queue alone, for a notebook."""
    return pages.render(
        "report.html",
        data=data,
        json=as_json(data),
        summary=summary,
        run=folder.path.resolve().name,
        metric=folder._origin.metric,
        training_rows=len(folder),
    )

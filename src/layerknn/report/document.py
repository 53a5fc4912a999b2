"""One self-contained HTML page."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from layerknn import checks
from layerknn.backends.options import SearchOptions
from layerknn.detect.judge import Judge
from layerknn.errors import ArgumentError
from layerknn.files import replacing, writing_to
from layerknn.observation import Observation
from layerknn.report import overview, story
from layerknn.report.content import Content, Limits, as_json
from layerknn.report.gallery import Gallery
from layerknn.run import RunFolder

LIMITS = Limits(listed=10_000, detailed=300, size=12_000_000)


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
    path: Path, folder: RunFolder, judge: Judge, seen: Observation, search: SearchOptions
) -> None:
    """Reports on n inputs. Without their previews, the training rows' are left out as well."""
    if not len(seen):
        raise ArgumentError("There is nothing to report: the data holds no samples.")
    result = judge.assess(seen)
    classes = story.class_labels(folder.class_names, judge.classes)
    content = Content(result, classes, seen.labels, LIMITS)
    if len(folder.rows) > 1:
        content.add_audit(folder.rows, search)
    if seen.previews is not None:
        content.add_samples(Gallery(folder.rows, seen.previews))
    names = folder.class_names or ()
    data = content.data() | {
        "revision": folder.rows.origin.revision,
        # What `layerknn relabel` reads as each class: its name, unless two classes share that.
        "spellings": [
            name if name in names[index : index + 1] else str(index)
            for index, name in enumerate(classes)
        ],
    }
    page = render(data, folder, overview.summary(result, seen.outputs, seen.labels))
    with replacing(path) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")


def render(data: dict[str, Any], folder: RunFolder, summary: dict[str, Any] | None = None) -> str:
    """The page for `data`. Without a `summary` it is the queue alone, for a notebook."""
    return (
        _templates()
        .get_template("report.html")
        .render(
            data=data,
            json=as_json(data | {"features": folder.feature_names}),
            summary=summary,
            run=folder.path.resolve().name,
            metric=folder.rows.origin.metric,
            training_rows=len(folder.rows),
        )
    )


def _percent(share: float, digits: int = 1) -> str:
    return f"{share:.{digits}%}"


def _round_top(values: Sequence[float]) -> float:
    """An end for an axis, at or above `values`, whose quarters are round numbers."""
    # Rounding keeps a share that is 1 but for its last bit from getting an axis to 120%.
    most = round(max(*values, 1e-3), 9)
    unit = 10 ** np.floor(np.log10(most))
    return float(next(x * unit for x in (1, 1.2, 1.6, 2, 4, 6, 8, 10) if x * unit >= most))


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("layerknn.report", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(percent=_percent, thousands="{:,.0f}".format, round_top=_round_top)
    return templates

"""What the report, the status page and the app share: the templates in `page`, and their data."""

import json
import operator
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from layerknn.core import checks, wording
from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.errors import ArgumentError
from layerknn.core.files import replacing, writing_to
from layerknn.core.parts import Part
from layerknn.web import cards


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


def destination(path: Any) -> Path:
    """Refuses, before the slow work, a path that a report should not or cannot be written to."""
    target = checks.absolute(path, "file")
    # A slip of the arguments must not replace the user's data, or the repository's own files.
    if target.is_dir() or target.suffix.lower() not in (".html", ".htm"):
        raise ArgumentError(f"A report is an HTML file, so name one like report.html, not {path}.")
    with writing_to(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    return target


def save(path: Path, page: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")


def as_json(content: Any) -> str:
    """JSON that can stand in a script element, with every text but `<` left searchable."""
    text = json.dumps(
        content, ensure_ascii=False, separators=(",", ":"), allow_nan=False, default=plain
    )
    return text.replace("<", "\\u003c")


def vocabulary(classes: Classes, who: str = cards.MODEL) -> dict[str, Any]:
    """What a page calls each class and `who` predicts, and how the command line reads classes."""
    return {
        "task": classes.task,
        "who": who,
        "hasModel": who == cards.MODEL,
        "answer": "Model's answer" if who == cards.MODEL else "Suggested answer",
        "classes": list(map(classes.title, range(classes.count))),
        "spellings": [str(classes.spelling(index)) for index in range(classes.count)],
        "unknown": UNKNOWN,
        "unknownSpelling": str(classes.spelling(UNKNOWN)),
    }


def plain(value: frozenset[Part] | np.integer) -> list[Part] | int:
    """A label as JSON holds it."""
    return sorted(value) if isinstance(value, frozenset) else operator.index(value)


def _percent(share: float, digits: int = 1) -> str:
    return f"{share:.{digits}%}"


def _round_top(values: Sequence[float]) -> float:
    """An end for an axis, at or above `values`, whose quarters are round numbers."""
    # Rounding keeps a share that is 1 but for its last bit from getting an axis to 120%.
    most = round(max([*values, 1e-3]), 9)
    unit = 10 ** np.floor(np.log10(most))
    return float(next(x * unit for x in (1, 1.2, 1.6, 2, 4, 6, 8, 10) if x * unit >= most))


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("layerknn.web", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        percent=_percent,
        as_given=wording.percent,
        thousands="{:,.0f}".format,
        moment=lambda time: f"{time.day} {time:%b %Y, %H:%M}",
        round_top=_round_top,
        layer_label=cards.layer_label,
    )
    return templates

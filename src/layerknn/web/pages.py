"""What the report, the status page and the app share: the templates in `page`, and their data."""

import json
import operator
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.files import replacing
from layerknn.core.parts import Part
from layerknn.web import cards


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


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


def _as_given(share: float) -> str:
    """A percentage that a user chose, without added zeros."""
    return f"{100 * share:g}%"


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
        as_given=_as_given,
        thousands="{:,.0f}".format,
        moment=lambda time: f"{time.day} {time:%b %Y, %H:%M}",
        round_top=_round_top,
        layer_label=cards.layer_label,
    )
    return templates

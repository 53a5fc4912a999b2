"""Fills the templates in `page`, which the report, the status page and the app share."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2
import numpy as np

from layerknn.web import story


def render(template: str, package: str = "layerknn.web", **values: Any) -> str:
    """A template of `package`, whose own `page` folder is searched before the shared one."""
    return _templates(package).get_template(template).render(**values)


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
def _templates(package: str) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.PackageLoader(x, "page") for x in (package, __package__)]
        ),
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
        layer_label=story.layer_label,
    )
    return templates

"""Budgets of classes as they are typed: `fraud=0.01`, or `A,B=0.05` for one that is shared."""

from collections.abc import Sequence
from typing import Any

from layerknn.core.classes import Classes
from layerknn.core.errors import Error


def parse(texts: Sequence[str], classes: Classes, option: str) -> dict[Any, float]:
    """From tuples of labels to their limit. The word "none" gives no budget."""
    if [text.lower() for text in texts] == ["none"]:
        return {}
    budgets: dict[Any, float] = {}
    for text in texts:
        named, _, limit = text.rpartition("=")
        # A name may itself hold a comma.
        key = (named,) if classes.parse(named) is not None else tuple(named.split(","))
        stray = any("=" in word and classes.parse(word) is None for word in key)
        try:
            if not named or key in budgets or stray:
                raise ValueError
            budgets[key] = float(limit)
        except ValueError:
            raise Error(
                f'{option} takes CLASS=R, such as fraud=0.01, once for each class, not "{text}".'
            ) from None
    return budgets

"""Budgets of classes as they are typed: `fraud=0.01`, or `A,B=0.05` for one that is shared."""

from collections.abc import Sequence
from typing import Any

from layerknn.core.errors import Error


def parse(texts: Sequence[str], names: Sequence[str], option: str) -> dict[Any, float]:
    """From tuples of class names or indices to their limit. The word "none" gives no budget."""

    def one(word: str) -> str | int:
        word = word.strip()
        alike = [name for name in names if name.strip().casefold() == word.casefold()]
        if word not in names and len(alike) == 1:
            return alike[0]
        return int(word) if word.isdecimal() and word not in names else word

    if [text.lower() for text in texts] == ["none"]:
        return {}
    budgets: dict[Any, float] = {}
    for text in texts:
        classes, _, limit = text.rpartition("=")
        # A name may itself hold a comma.
        key = tuple(map(one, [classes] if one(classes) in names else classes.split(",")))
        try:
            if not classes or key in budgets or "=" in "".join({*map(str, key)} - {*names}):
                raise ValueError
            budgets[key] = float(limit)
        except ValueError:
            raise Error(
                f'{option} takes CLASS=R, such as fraud=0.01, once for each class, not "{text}".'
            ) from None
    return budgets

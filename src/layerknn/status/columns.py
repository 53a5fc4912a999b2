"""The columns of a table in which some inputs differ from the stored rows.

Both are read from their previews, so recording pays nothing for it.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import special

from layerknn.core.errors import Error
from layerknn.data import previews
from layerknn.repository import Repository

SAMPLE, MOST_NAMED = 600, 5
_LEVEL = 0.01
# Inputs that were picked as unfamiliar are a little extreme in every column. So a column is named
# only if its evidence is this part of the clearest one's.
_OF_CLEAREST = 1 / 3


def changed(repository: Repository, inputs: Sequence[bytes]) -> dict[str, str]:
    """A sentence for each such column, the clearest first. `inputs` are previews."""
    names = repository._feature_names or ()
    if not (new := _table(inputs, names)):
        return {}
    sample = np.sort(np.random.default_rng(0).permutation(len(repository))[:SAMPLE])
    old = _table(repository._previews(repository.ids[sample]), names)
    events = [(*x, name) for name in new if name in old for x in _events(old[name], new[name])]
    events.sort(key=lambda x: -x[0])
    least = max(math.log(len(events) / _LEVEL), _OF_CLEAREST * events[0][0]) if events else 0
    found: dict[str, str] = {}
    for evidence, words, name in events:
        if evidence >= least and len(found) < MOST_NAMED:
            found.setdefault(name, f'The column "{name}" is {words} than in the training data.')
    return found


def _table(rows: Iterable[bytes], names: Sequence[str]) -> dict[str, list[Any]]:
    """Empty unless these are the previews of a table's rows."""
    columns: dict[str, list[Any]] = {}
    known = set(names)
    for shown in map(_read, rows):
        cells: Iterable[tuple[str, Any]] = ()
        if isinstance(shown, np.ndarray) and (names or len(shown) < previews.VALUES):
            own = names or [f"x{x}" for x in range(len(shown))]
            cells = zip(own, shown.tolist(), strict=False)
        elif isinstance(shown, str):
            lines = (line.partition(": ") for line in shown.split("\n") if not line.endswith("…"))
            cells = ((name, _value(cell)) for name, _, cell in lines if name in known)
        for name, value in cells:
            columns.setdefault(name, []).append("(missing)" if value != value else value)
    return columns


def _read(preview: bytes) -> previews.Shown | None:
    """A damaged preview is no reason to withhold the status."""
    with suppress(Error):
        return previews.read(preview)
    return None


def _value(cell: str) -> float | str:
    try:
        return float(np.float32(cell))
    except ValueError:
        return cell


def _events(old: Sequence[Any], new: Sequence[Any]) -> Iterator[tuple[float, str]]:
    """Ways in which a column may have changed, each with its log likelihood ratio."""

    def evidence(before: int, after: int) -> float:
        table = np.array([[before, len(old) - before], [after, len(new) - after]])
        expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
        return float(special.rel_entr(table, expected).sum()) * (after > expected[1, 0])

    was, now = (Counter(x for x in y if isinstance(x, str)) for y in (old, new))
    for value, count in now.most_common(20):
        words = "missing" if value == "(missing)" else f'"{value:.40}"'
        yield evidence(was[value], count), f"more often {words}"
    before, after = (np.array([x for x in y if not isinstance(x, str)]) for y in (old, new))
    for cut in (
        np.quantile(before, [0.01, 0.1, 0.5, 0.9, 0.99], method="nearest") if len(before) else ()
    ):
        yield evidence((before > cut).sum(), (after > cut).sum()), "higher"
        yield evidence((before < cut).sum(), (after < cut).sum()), "lower"

"""Keeps what was worked out for all rows, until the rows or their labels change."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from layerknn.repository import Repository
from layerknn.search.options import SearchOptions
from layerknn.store import derived

Arrays = dict[str, np.ndarray]


def kept(
    repository: Repository, kind: str, search: SearchOptions, make: Callable[[], Arrays]
) -> Arrays:
    """The result of `make`. That of an exact search also serves for an approximate one."""
    exact = not search.get("approximate") or _file(repository, kind, exact=True).exists()
    subject, _, name = _file(repository, kind, exact).name.partition(".")
    sources = repository._snapshot.files()
    return derived.copied(repository.path, subject, name, make, costly=True, sources=sources)


def at_hand(repository: Repository, kind: str) -> SearchOptions | None:
    """The best search mode for which the result is kept, if there is one."""
    modes = [exact for exact in (True, False) if _file(repository, kind, exact).exists()]
    return {"approximate": not modes[0]} if modes else None


def _file(repository: Repository, kind: str, exact: bool) -> Path:
    key = derived.revision_key(repository._origin.revision)
    return repository.path / derived.FOLDER / f"{key}.{kind}{'' if exact else '-approximate'}"

"""Erases inputs from a run's pool, whether or not people were asked about them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from layerknn.journal import identities, pool
from layerknn.journal.journal import Journal
from layerknn.learning.pool.inputs import PoolInputs
from layerknn.store import folder


@dataclass(frozen=True)
class Pooled:
    """Some inputs of the pool in the folder `run`.

    Attributes:
        names: The ids or the record numbers by which they were found.
    """

    run: Path
    journal: Journal
    ids: Sequence[int | str] = ()
    names: frozenset[str] = frozenset()

    @classmethod
    def of(cls, run: Path, journal: Journal, given: Sequence[int | str], by_id: bool) -> Self:
        if (inputs := PoolInputs.of(run)) is None:
            return cls(run, journal)
        if by_id:
            wanted = set(map(str, given))
            ids = [x for x in inputs.store.ids.tolist() if str(x) in wanted]
            return cls(run, journal, ids, frozenset(map(str, ids)))
        asked = pool.questions(journal)
        asked = asked[np.isin(asked["number"], [identities.as_number(x) or 0 for x in given])]
        rows = inputs.rows_of(asked["position"])
        ids, numbers = inputs.store.ids[rows[rows >= 0]], asked["number"][rows >= 0]
        return cls(run, journal, ids.tolist(), frozenset(map(str, numbers.tolist())))

    def erase(self) -> None:
        """Also deletes any files that an earlier attempt left. Their items are the caller's."""
        if (inputs := PoolInputs.of(self.run)) is None:
            return
        with folder.locked(self.run), inputs.store._transaction() as change:
            change.erasing = True
            if self.ids:
                positions = inputs.positions[inputs.store._positions(self.ids)]
                with pool.writing(self.journal) as writing:
                    writing.forget(positions, inputs.size)
                change.remove(np.array(self.ids))

"""The index for Bray-Curtis and Manhattan: a cascade of ever finer byte codes."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain

import numpy as np

from layerknn.search.kernels import planning
from layerknn.search.kernels.arrays import TILE, aligned, read_only
from layerknn.search.kernels.codes import Level, encode, panels
from layerknn.search.kernels.leaders import Coarse
from layerknn.search.kernels.metrics import METRICS
from layerknn.search.kernels.refine import Pairs
from layerknn.search.kernels.slabs import Arrays, Layout, Slab
from layerknn.search.kernels.workers import Workers

# Change the name whenever the meaning of the derived arrays changes.
_NAME = "cascade1"


class Cascade:
    """The codes of one slab. The coarsest level is scanned; the others check its survivors."""

    def __init__(
        self, slab: Slab, metric: str, workers: Workers, like: "Cascade | None" = None
    ) -> None:
        self.slab = slab
        self._metric = metric
        self.arrays = arrays = slab.derived(_NAME, lambda: self._recipe(workers, like))
        self._use(
            [
                Level(arrays[f"group{i}"], arrays[f"offset{i}"], arrays[f"span{i}"], step)
                for i, step in enumerate(arrays["steps"].tolist())
            ]
        )

    def _use(self, levels: list[Level]) -> None:
        self.levels = levels
        self._width = levels[0].width(8)
        self._edges = read_only(np.cumsum([0, *(level.width(64) for level in levels[1:])]))
        self.cost = self._width * min(len(levels), 2) + 64

    def against(self, queries: np.ndarray) -> tuple[Coarse, Pairs]:
        """The codes to scan, and those that check the survivors."""
        arrays, (coarse, finer) = self.arrays, self._encode(queries)
        levels = self._edges, arrays["codes"], arrays["terms"], *finer
        pairs = Pairs.of(METRICS.index(self._metric), queries, self.slab, *levels)
        return Coarse(arrays["panels"], arrays["panel_terms"], *coarse), pairs

    def _encode(self, vectors: np.ndarray) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
        """The codes and terms of the coarsest level, and those of the others side by side."""
        braycurtis = self._metric == "braycurtis"
        coarse = encode(self.levels[0], vectors, self._width, braycurtis)
        if len(self.levels) == 1:
            return coarse, _no_finer_codes(len(vectors))
        codes = aligned((len(vectors), self._edges[-1]), np.uint8)
        terms = np.empty((len(vectors), len(self.levels) - 1, 3), np.float32)
        for i, level in enumerate(self.levels[1:]):
            start, stop = self._edges[i : i + 2]
            codes[:, start:stop], terms[:, i] = encode(level, vectors, stop - start, braycurtis)
        return coarse, (read_only(codes), read_only(terms))

    def _recipe(self, workers: Workers, like: "Cascade | None") -> tuple[Layout, Iterator[Arrays]]:
        slab = self.slab
        # Learning the groups takes as long as coding the rows, so like slabs share them.
        grouped = like and len(like.levels[0].offset) < slab.width
        if like and grouped and slab.rows <= 2 * like.slab.rows <= 4 * slab.rows:
            sample = slab.sample(planning.SAMPLE_ROWS // 2)
            self._use([Level.learn(sample, level.group) for level in like.levels])
        else:
            sample = slab.sample(planning.SAMPLE_ROWS)
            self._use(planning.plan(sample, slab.rows, self._metric, workers))
        grids = {"steps": np.array([level.step for level in self.levels])}
        for i, level in enumerate(self.levels):
            grids |= {f"group{i}": level.group, f"offset{i}": level.offset, f"span{i}": level.span}
        layout = {name: (array.dtype.str, array.shape) for name, array in grids.items()} | {
            "panels": ("u1", (slab.tiles, TILE * self._width)),
            "panel_terms": ("f4", (slab.tiles, 3, TILE)),
            "codes": ("u1", (slab.rows, int(self._edges[-1]))),
            "terms": ("f4", (slab.rows, len(self.levels) - 1, 3)),
        }

        def piece(rows: slice) -> Arrays:
            coarse, finer = self._encode(slab.sound(slab.read(rows)))
            names = "panels", "panel_terms", "codes", "terms"
            return dict(zip(names, (*panels(*coarse), *finer), strict=True))

        return layout, chain([grids], workers.map(piece, slab.pieces(2**19)))


@lru_cache(maxsize=16)
def _no_finer_codes(count: int) -> tuple[np.ndarray, np.ndarray]:
    return read_only(np.empty((count, 0), np.uint8)), read_only(np.empty((count, 0, 3), np.float32))

"""How inputs lie among the stored rows, beyond their distances to the nearest ones.

These are the arrays that `search(..., evidence=True)` adds to a table. `detector.evidence` makes
features of them.
"""

from collections.abc import Sequence

import numpy as np

from layerknn.core import checks, stopwatch
from layerknn.core.progress import progress
from layerknn.search import gaussians, local_fit
from layerknn.store.snapshot import Snapshot

_BLOCK_ROWS = 512
_BLOCK_VALUES = 2**23


class Geometry:
    """Measures inputs against one state of a repository."""

    def __init__(self, state: Snapshot) -> None:
        self.state = state
        self._gaussians = gaussians.of_every_layer(state)

    def measure(
        self, queries: Sequence[np.ndarray], neighbours: np.ndarray, own: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Arrays of shape (n, layers, ...).

        Args:
            queries: Each layer's checked activations.
            neighbours: The positions of the nearest rows, (n, layers, k).
            own: If the inputs are stored rows, their positions. Each is left out of its Gaussians.
        """
        count, widths = len(neighbours), self.state.manifest.layers
        step = max(1, min(_BLOCK_ROWS, _BLOCK_VALUES // sum(widths.values())))
        found: dict[str, np.ndarray] = {}
        with progress("Measuring", count, hidden=count <= step) as bar:
            for start in range(0, max(count, 1), step):
                rows = slice(start, start + step)
                vectors = [
                    checks.vectors(x[rows], layer) for x, layer in zip(queries, widths, strict=True)
                ]
                with stopwatch.spent("local fit"):
                    origins = [fitted.origin for fitted in self._gaussians]
                    parts = local_fit.measure(self.state, origins, vectors, neighbours[rows])
                with stopwatch.spent("Gaussians"):
                    left_out = None if own is None else own[rows]
                    each = [
                        x.measure(v, left_out)
                        for x, v in zip(self._gaussians, vectors, strict=True)
                    ]
                parts |= {name: np.stack([x[name] for x in each], axis=1) for name in each[0]}
                if count <= step:
                    return parts
                for name, part in parts.items():
                    if name not in found:
                        found[name] = np.empty((count, *part.shape[1:]), part.dtype)
                    found[name][rows] = part
                bar.update(len(vectors[0]))
        return found

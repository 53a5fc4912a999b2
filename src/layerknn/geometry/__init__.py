"""How inputs lie among the stored rows, beyond their distances to the nearest ones.

These are the arrays that `search(..., evidence=True)` adds to a table. `layerknn.evidence` makes
features of them.
"""

from collections.abc import Sequence

import numpy as np

from layerknn import checks, stopwatch
from layerknn.geometry import gaussians, local_fit
from layerknn.progress import progress
from layerknn.store.snapshot import Snapshot

_BLOCK_ROWS = 512
_BLOCK_VALUES = 2**22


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
        step = max(1, min(_BLOCK_ROWS, _BLOCK_VALUES // max(widths.values())))
        found: dict[str, np.ndarray] = {}
        with progress("Measuring", count, hidden=count <= step) as bar:
            for start in range(0, max(count, 1), step):
                rows = slice(start, start + step)
                for number, layer in enumerate(widths):
                    vectors = checks.vectors(queries[number][rows], layer)
                    fitted, near = self._gaussians[number], neighbours[rows, number]
                    with stopwatch.spent("local fit"):
                        parts = local_fit.measure(self.state, layer, fitted.origin, vectors, near)
                    with stopwatch.spent("Gaussians"):
                        parts |= fitted.measure(vectors, None if own is None else own[rows])
                    for name, part in parts.items():
                        if name not in found:
                            shape = (count, len(widths), *part.shape[1:])
                            found[name] = np.empty(shape, part.dtype)
                        found[name][rows, number] = part
                bar.update(len(vectors))
        return found

"""What a model computed for some inputs."""

from collections.abc import Iterator, Mapping

import numpy as np


class Activations(Mapping[str, np.ndarray]):
    """Maps each layer's name to float32 vectors of shape (n, d), in execution order.

    Attributes:
        outputs: The model's own outputs, of shape (n, classes).
        views: Its outputs for each view of the inputs, (n, views, classes), if there are views.
    """

    def __init__(
        self, layers: Mapping[str, np.ndarray], outputs: np.ndarray, views: np.ndarray | None = None
    ) -> None:
        self._layers = dict(layers)
        self.outputs = outputs
        self.views = views

    def __getitem__(self, layer: str) -> np.ndarray:
        return self._layers[layer]

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __repr__(self) -> str:
        widths = ", ".join(f"{name}: {array.shape[1]}" for name, array in self.items())
        return f"Activations({len(self.outputs)} samples; {widths})"

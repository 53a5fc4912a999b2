"""Random CIFAR-10 images, as photographs and in other styles, through a frozen ResNet-18."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from benchmarks.shared import datasets

SIDE = 96
PHOTOGRAPHS = "photographs"
# Each style has so many images, and what it does to one. No image is in two styles.
STYLES: dict[str, tuple[int, Callable[[Image.Image], Image.Image]]] = {
    PHOTOGRAPHS: (14_000, lambda image: image),
    "sketches": (3_000, lambda image: image.convert("L").filter(ImageFilter.CONTOUR)),
    "blurred": (1_000, lambda image: image.filter(ImageFilter.GaussianBlur(1.2))),
    "negatives": (1_000, ImageOps.invert),
    "posters": (1_000, lambda image: ImageOps.posterize(image, 2)),
    "embossed": (1_000, lambda image: image.filter(ImageFilter.EMBOSS)),
}


def drawn(style: str, pixels: np.ndarray) -> np.ndarray:
    """uint8 images of shape (n, 3, height, width) in another style."""
    images = (STYLES[style][1](Image.fromarray(x.transpose(1, 2, 0))) for x in pixels)
    return np.stack([np.asarray(image.convert("RGB")).transpose(2, 0, 1) for image in images])


def layers(style: str, folder: Path | None) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The network's default layers for a style's images, and their labels. Both are cached."""

    def capture() -> dict[str, np.ndarray]:
        from benchmarks.shared import pretrained

        data, counts = datasets.load("cifar10", folder), [count for count, _ in STYLES.values()]
        order = np.random.default_rng(0).permutation(len(data.train_labels))
        rows = np.split(order, np.cumsum(counts))[list(STYLES).index(style)]
        found = pretrained.layers("resnet18", drawn(style, data.train_inputs[rows]), SIDE)
        return found | {"labels": data.train_labels[rows]}

    found = datasets.cached(f"styles/{style}", capture)
    return found, found.pop("labels")

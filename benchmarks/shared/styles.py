"""Random CIFAR-10 images, as photographs and in other styles, through a frozen ResNet-18."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from benchmarks.shared import datasets

SIDE = 96
PHOTOGRAPHS = "photographs"


def _pencilled(image: Image.Image) -> Image.Image:
    """Only what is darker than its surroundings stays, which leaves edges and their shading."""
    grey = image.convert("L")
    own, around = (np.asarray(x) + 1.0 for x in (grey, grey.filter(ImageFilter.GaussianBlur(4))))
    return Image.fromarray((255 * np.minimum(own / around, 1)).astype(np.uint8))


# Each style has so many images, and what it does to one. No image is in two styles.
STYLES: dict[str, tuple[int, Callable[[Image.Image], Image.Image]]] = {
    PHOTOGRAPHS: (14_000, lambda image: image),
    "sketches": (3_000, _pencilled),
    "blurred": (1_000, lambda image: image.filter(ImageFilter.GaussianBlur(1.2))),
    "negatives": (1_000, ImageOps.invert),
    "posters": (1_000, lambda image: ImageOps.posterize(image, 2)),
    "embossed": (1_000, lambda image: image.filter(ImageFilter.EMBOSS)),
    "outlines": (1_000, lambda image: image.convert("L").filter(ImageFilter.CONTOUR)),
}


def drawn(style: str, pixels: np.ndarray) -> np.ndarray:
    """uint8 images of shape (n, 3, height, width) in another style."""
    images = (STYLES[style][1](Image.fromarray(x.transpose(1, 2, 0))) for x in pixels)
    return np.stack([np.asarray(image.convert("RGB")).transpose(2, 0, 1) for image in images])


def rows(style: str, images: int) -> np.ndarray:
    """Which of so many training images a style has."""
    order = np.random.default_rng(0).permutation(images)
    ends = np.cumsum([count for count, _ in STYLES.values()])
    return np.split(order, ends)[list(STYLES).index(style)]


def layers(style: str, folder: Path | None) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The network's default layers for a style's images, and their labels. Both are cached."""

    def capture() -> dict[str, np.ndarray]:
        from benchmarks.shared import pretrained

        data = datasets.load("cifar10", folder)
        own = rows(style, len(data.train_labels))
        found = pretrained.layers("resnet18", drawn(style, data.train_inputs[own]), SIDE)
        return found | {"labels": data.train_labels[own]}

    found = datasets.cached(f"styles/{style}", capture)
    return found, found.pop("labels")

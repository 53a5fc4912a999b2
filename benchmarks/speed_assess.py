"""What `Monitor.assess` adds to the forward pass of a ResNet-18 at 224×224."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import timm
import torch
from torch.nn import functional

import layerknn as lk
from benchmarks import datasets, markdown, training
from benchmarks.speed_data import FOLDER, cached
from benchmarks.speed_peers import timed

BATCH = 64


def _resized(pixels: np.ndarray, side: int) -> torch.Tensor:
    return functional.interpolate((training.images(pixels) - 0.45) / 0.225, side, mode="bilinear")


def report(folder: Path | None, stored_side: int, repeats: int = 5) -> str:
    """Stores CIFAR-10's training set at `stored_side` pixels, and assesses its test set at 224."""
    data = datasets.load("cifar10", folder)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()

    def batches() -> Iterator[torch.Tensor]:
        for start in range(0, len(data.train_labels), BATCH):
            yield _resized(data.train_inputs[start : start + BATCH], stored_side)

    def build(path: Path) -> None:
        # The model keeps its 1,000 ImageNet classes, so its own answers serve as the labels.
        first = _resized(data.train_inputs[:1], 224), [0]
        monitor = lk.Monitor.build(model, first, path)
        repository = monitor.repository
        repository.remove(repository.ids)
        with repository._transaction() as change:
            for images in batches():
                activations = lk.capture(model, images, repository.layers)
                change.append(activations, activations.outputs.argmax(axis=1))
        heldout = _resized(data.test_inputs[1::80], 224)
        # Mirroring changes some answers, which gives the detector errors to learn from.
        monitor.fit((heldout, lk.capture(model, heldout.flip(3)).outputs.argmax(axis=1)))

    monitor = lk.Monitor.open(cached(FOLDER / f"resnet18-{stored_side}", build), model)
    bare, assessed = [], []
    for start in range(repeats + 1):
        images = _resized(data.test_inputs[2 * start :: 150][:BATCH], 224)
        with torch.inference_mode():
            bare.append(timed(lambda images=images: model(images))[0])
        assessed.append(timed(lambda images=images: monitor.assess(images))[0])
    forward, whole = np.median(bare[1:]), np.median(assessed[1:])
    widths = monitor.repository._widths
    size = (
        f"{len(monitor.repository):,} rows, {len(widths)} layers, {sum(widths.values()):,} values"
    )
    return markdown.table(
        ["Repository", "Forward pass", "Monitor.assess", "Ratio"],
        [[size, f"{forward:.3f} s", f"{whole:.3f} s", f"{whole / forward:.2f}×"]],
    )

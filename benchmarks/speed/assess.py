"""What `Monitor.assess` adds to the forward pass of a ResNet-18 at 224×224."""

import copy
from pathlib import Path

import numpy as np
import timm
import torch
from torch.nn import functional

import layerknn as lk
from benchmarks.shared import datasets, markdown, training
from benchmarks.speed.data import FOLDER, Setup, cached
from benchmarks.speed.peers import timed
from layerknn.repository import folder_of

BATCH = 64


def _resized(pixels: np.ndarray) -> torch.Tensor:
    return functional.interpolate((training.images(pixels) - 0.45) / 0.225, 224, mode="bilinear")


def report(setup: Setup, repeats: int = 10) -> str:
    """Stores CIFAR-10's training set, and assesses batches of its test set in float32."""
    data = datasets.load("cifar10", setup.data)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()

    def build(path: Path) -> None:
        # The model keeps its 1,000 ImageNet classes, so its own answers serve as the labels.
        first = _resized(data.train_inputs[:1]), [0]
        monitor = lk.Monitor.build(model, first, path)
        repository = monitor.repository
        repository.remove(repository.ids)
        with folder_of(repository).rows.transaction() as change:
            # Storing takes a third of the time this way, where the CPU has bfloat16.
            quick = copy.deepcopy(model).to(memory_format=torch.channels_last)
            for pixels in np.array_split(data.train_inputs, 100):
                images = _resized(pixels)
                with training.mixed_precision():
                    activations = lk.capture(quick, images, repository.layers, batch_size=4)
                change.append(activations, activations.outputs.argmax(axis=1))
        heldout = _resized(data.test_inputs[1::80])
        # Mirroring changes some answers, which gives the detector errors to learn from.
        monitor.fit((heldout, lk.capture(model, heldout.flip(3)).outputs.argmax(axis=1)))

    monitor = lk.Monitor.open(cached(FOLDER / "resnet18", build), model)
    bare, assessed = [], []
    for start in range(repeats + 1):
        images = _resized(data.test_inputs[2 * start :: 150][:BATCH])
        with torch.inference_mode():
            bare.append(timed(lambda images=images: model(images))[0])
        assessed.append(timed(lambda images=images: monitor.assess(images))[0])
    forward, whole = np.median(bare[1:]), np.median(assessed[1:])
    widths = folder_of(monitor.repository).rows.widths
    size = (
        f"{len(monitor.repository):,} rows, {len(widths)} layers, {sum(widths.values()):,} values"
    )
    return markdown.table(
        ["Repository", "Forward pass", "Monitor.assess", "Ratio"],
        [[size, f"{forward:.3f} s", f"{whole:.3f} s", f"{whole / forward:.2f}×"]],
    )

"""What `Monitor.assess` adds to the forward pass of a ResNet-18 at 224×224."""

import copy
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from torch.nn import functional

import layerknn as lk
from benchmarks.shared import datasets, markdown, training
from benchmarks.speed.data import FOLDER, Setup, cached
from benchmarks.speed.peers import timed

BATCH = 64


def _resized(pixels: np.ndarray) -> torch.Tensor:
    return functional.interpolate((training.images(pixels) - 0.45) / 0.225, 224, mode="bilinear")


def fitted(setup: Setup) -> lk.Monitor:
    """A monitor that has stored some of CIFAR-10's training set."""
    data = datasets.load("cifar10", setup.data)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()

    def build(path: Path) -> None:
        # The model keeps its 1,000 ImageNet classes, so its own answers serve as the labels.
        first = _resized(data.train_inputs[:8])
        monitor = lk.Monitor.build(model, (first, model(first).argmax(dim=1)), path)
        repository = monitor.repository
        # Storing takes less than half the time this way, where the CPU has bfloat16.
        quick = copy.deepcopy(model).to(memory_format=torch.channels_last)
        with repository._transaction() as change:
            for pixels in np.array_split(data.train_inputs[8 : setup.stored], setup.stored // 500):
                images = _resized(pixels)
                with training.mixed_precision():
                    activations = lk.capture(quick, images, repository.layers, batch_size=4)
                change.append(activations, activations.outputs.argmax(axis=1))

    monitor = lk.Monitor.open(cached(FOLDER / f"resnet18-{setup.stored}", build), model)
    if monitor.detector is None:
        heldout = _resized(data.test_inputs[1::50])
        # Mirroring changes some answers, which gives the detector errors to learn from.
        monitor.fit((heldout, lk.capture(model, heldout.flip(3)).outputs.argmax(axis=1)))
    return monitor


def report(setup: Setup, repeats: int = 5) -> str:
    """Assesses CIFAR-10's test images in float32. The two sides take turns."""
    monitor, pixels = fitted(setup), datasets.load("cifar10", setup.data).test_inputs
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    rows = []
    for count, turns in ((BATCH, repeats), (1, 5 * repeats)):
        times = []
        for start in range(turns + 1):
            images = _resized(pixels[2 * start :: 150][:count])
            with torch.inference_mode():
                bare = timed(partial(model, images))[0]
            times.append((bare, timed(partial(monitor.assess, images))[0]))
        forward, whole = 1e3 * np.median(times[1:], axis=0)
        rows.append([count, f"{forward:,.0f} ms", f"{whole:,.0f} ms", f"{whole / forward:.2f}×"])
    widths = monitor.repository._widths
    size = (
        f"{len(monitor.repository):,} rows, {len(widths)} layers, {sum(widths.values()):,} values"
    )
    return f"{size}:\n\n" + markdown.table(["Inputs", "Forward pass", "`assess`", "Ratio"], rows)

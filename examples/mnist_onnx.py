"""Trains the paper's CNN on MNIST as the benchmarks do, and exports it to ONNX with its data.

    python -m examples.mnist_onnx --data DATA --out mnist

DATA/mnist holds MNIST's IDX files. Only this script needs torch. The rest runs with the extra
`onnx` alone, and makes a run of 808 MB:

    layerknn build mnist/cnn.onnx mnist/train.npz --out mnist/run
    layerknn fit mnist/run mnist/heldout.npz --max-risk 0.002
    layerknn evaluate mnist/run mnist/test.npz
    layerknn assess mnist/run mnist/test.npz --out mnist/all.csv
    layerknn assess mnist/run mnist/new --image-size 28 --pixel-max 1 --out mnist/verdicts.csv

mnist/new is a folder of 200 PNG files. A run that was built from arrays knows no preprocessing, so
the last command states it. docs/benchmarks/quality.md has the results.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.shared import datasets, training

NEW_IMAGES = 200


def save(model: torch.nn.Module, data: datasets.Data, out: Path) -> None:
    """Writes cnn.onnx, three archives, and some of the test images in a flat folder."""
    (out / "new").mkdir(parents=True)
    example = (training.images(data.train_inputs[:2]),)
    torch.onnx.export(
        model, example, out / "cnn.onnx", dynamic_shapes=[{0: "batch"}], verbose=False
    )
    heldout, test = np.array_split(np.random.default_rng(0).permutation(len(data.test_labels)), 2)
    for name, pixels, labels in (
        ("train", data.train_inputs, data.train_labels),
        ("heldout", data.test_inputs[heldout], data.test_labels[heldout]),
        ("test", data.test_inputs[test], data.test_labels[test]),
    ):
        np.savez(out / f"{name}.npz", x=training.images(pixels).numpy(), y=labels)
    for row in test[:NEW_IMAGES]:
        Image.fromarray(data.test_inputs[row, 0]).save(out / "new" / f"{row}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    datasets.add_data_option(parser)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    arguments = parser.parse_args()
    data = datasets.load("mnist", arguments.data)
    save(training.trained("cnn", data, seed=0), data, arguments.out)


if __name__ == "__main__":
    main()

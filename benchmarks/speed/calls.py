"""Measures calls of `assess`, and prints the figures as JSON. `overhead` runs it for each checkout.

It may run with another checkout, so it uses only public names and nothing else of the benchmarks.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np

import layerknn as lk

WIDTHS = (16, 32, 32, 5)
CALLS, TURN = 600, 20
# For each size of a batch, the calls that count. Each is long enough for one probe of the model.
TURNS = {64: 8, 1: 100}
# `assess` cuts a batch of large images into passes of about so many, and so could the bare model.
SMALL_PASS = 5
SPLITS, MAX_RISK = 5, 0.05


def tiny_monitor(folder: Path) -> tuple[lk.Monitor, np.ndarray]:
    """A fitted monitor of `folder`/tiny.onnx, a small random network, and new inputs for it."""
    import onnx
    from onnx import helper, numpy_helper

    random, nodes, weights, name = np.random.default_rng(0), [], [], "x"
    inputs = scores = random.normal(size=(3_000 + CALLS, WIDTHS[0])).astype(np.float32)
    for number, shape in enumerate(pairwise(WIDTHS)):
        matrix = (2 * random.normal(size=shape) / shape[0] ** 0.5).astype(np.float32)
        weights.append(numpy_helper.from_array(matrix, f"w{number}"))
        nodes.append(helper.make_node("MatMul", [name, f"w{number}"], [name := f"sum{number}"]))
        scores = scores @ matrix
        if number < len(WIDTHS) - 2:
            nodes.append(helper.make_node("Relu", [name], [name := f"hidden{number}"]))
            scores = np.maximum(scores, 0)
    ends = (("x", WIDTHS[0]), (name, WIDTHS[-1]))
    ports = [[helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, ["n", d])] for x, d in ends]
    graph = helper.make_graph(nodes, "tiny", *ports, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, folder / "tiny.onnx")
    labels = (scores + random.gumbel(size=scores.shape) / 2).argmax(axis=1)
    monitor = lk.Monitor.build(folder / "tiny.onnx", (inputs[:2000], labels[:2000]), folder / "run")
    return monitor.fit((inputs[2000:3000], labels[2000:3000]), max_risk=0.1), inputs[3000:]


def _milliseconds(calls: dict[str, Callable[[int], object]]) -> dict[str, float]:
    """Each one's median. They take turns of a few calls, so that all meet the same noise."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for rows, (name, call) in product(np.arange(CALLS).reshape(-1, TURN), calls.items()):
        for row in rows:
            start = time.process_time()
            call(row)
            times[name].append(time.process_time() - start)
    return {name: 1e3 * float(np.median(each)) for name, each in times.items()}


def fixed_cost() -> dict[str, float]:
    """The CPU milliseconds of a call with one input, and of its steps."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as name:
        monitor, inputs = tiny_monitor(Path(name))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(Path(name, "tiny.onnx"), options)
        layers = lk.capture(Path(name, "tiny.onnx"), inputs)
        vectors = [{x: layers[x][[row]] for x in layers} for row in range(CALLS)]
        search, assess = monitor.repository.search, monitor.assess
        return _milliseconds(
            {
                "The forward pass": lambda row: session.run(None, {"x": inputs[[row]]}),
                "The search for 20 neighbours": lambda row: search(vectors[row]),
                "The search with evidence": lambda row: search(vectors[row], evidence=True),
                "The whole of `assess`": lambda row: assess(inputs[[row]]),
                "The same with `record=True`": lambda row: assess(inputs[[row]], record=True),
            }
        )


def resnet() -> Any:
    """It keeps its 1,000 ImageNet classes, so its own answers serve as the labels."""
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


def resized(pixels: np.ndarray) -> Any:
    """uint8 images as the ResNet takes them."""
    import torch

    images = (torch.from_numpy(pixels) / 255 - 0.45) / 0.225
    return torch.nn.functional.interpolate(images, 224, mode="bilinear")


def _fitted(path: Path, pixels: Any, rows: list[str]) -> lk.Monitor:
    """The run at `path`. If there is none, it is made of the `first` images and files of `rows`."""
    model = resnet()
    if not path.exists():
        first, files = resized(pixels["first"]), [np.load(file) for file in rows]
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            unfinished = Path(folder, "run")
            monitor = lk.Monitor.build(model, (first, model(first).argmax(dim=1)), unfinished)
            layers = {x: np.concatenate([file[x] for file in files]) for x in files[0]}
            labels = layers.pop("").argmax(axis=1)
            monitor.repository.add(layers, labels)
            heldout = resized(pixels["test"][1::50])
            # Mirroring changes some answers, which gives the detector errors to learn from.
            monitor.fit((heldout, lk.capture(model, heldout.flip(3)).outputs.argmax(axis=1)))
            unfinished.rename(path)
    return lk.Monitor.open(path, model)


def beside_forward(clock: str, path: str, images: str, *rows: str) -> dict[int, list[list[float]]]:
    """For each size of a batch, each turn's seconds: the model's, in small passes, and ours."""
    import torch

    pixels, now = np.load(images), getattr(time, clock)
    monitor, model, test = _fitted(Path(path), pixels, list(rows)), resnet(), pixels["test"]
    forward = torch.inference_mode()(model)
    sides = forward, lambda batch: list(map(forward, batch.split(SMALL_PASS))), monitor.assess

    def turn(count: int, number: int) -> list[float]:
        batch, seconds = resized(test[2 * number :: 150][:count]), [0.0] * len(sides)
        for side in np.roll(range(len(sides)), number):
            start = now()
            sides[side](batch)
            seconds[side] = now() - start
        return seconds

    # The first turn loads the kernels and the indexes.
    return {x: list(map(partial(turn, x), range(1 + turns)))[1:] for x, turns in TURNS.items()}


def review_load(train: str, test: str) -> list[list[float]]:
    """For each random split of the test set, the share to review and the error of the others."""
    rows, inputs = dict(np.load(train)), dict(np.load(test))
    labels, outputs, found = inputs.pop("labels"), inputs.pop(""), []
    with tempfile.TemporaryDirectory() as folder:
        repository, classes = lk.Repository.create(Path(folder, "run")), rows.pop("labels")
        repository.add(rows, classes)
        table = repository.search(inputs, evidence=True)
    for seed in range(SPLITS):
        order = np.random.default_rng(seed).permutation(len(labels))
        fit, proof, new = np.split(order, [len(order) // 4, len(order) * 5 // 8])
        detector = lk.Detector.fit(table[fit], outputs[fit], labels[fit])
        detector = detector.calibrate(table[proof], outputs[proof], labels[proof], MAX_RISK)
        result = detector.assess(table[new], outputs[new])
        wrong = result.prediction != labels[new]
        found.append([1 - result.accepted.mean(), wrong[result.accepted].mean()])
    return found


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))

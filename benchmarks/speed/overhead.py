"""The processor time that one `assess` of one input adds to the forward pass and the search."""

import tempfile
import time
from collections.abc import Callable
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import layerknn as lk
from benchmarks.shared import markdown
from benchmarks.speed.data import Setup

WIDTHS = (16, 32, 32, 5)
CALLS, TURN = 600, 20


def tiny_monitor(folder: Path) -> tuple[lk.Monitor, np.ndarray]:
    """A fitted monitor of `folder`/tiny.onnx, a small random network, and new inputs for it."""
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


def report(setup: Setup) -> str:
    with tempfile.TemporaryDirectory() as name:
        monitor, inputs = tiny_monitor(Path(name))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(Path(name, "tiny.onnx"), options)
        layers = lk.capture(Path(name, "tiny.onnx"), inputs)
        vectors = [{x: layers[x][[row]] for x in layers} for row in range(CALLS)]
        search = monitor.repository.search
        times = _milliseconds(
            {
                "The forward pass": lambda row: session.run(None, {"x": inputs[[row]]}),
                "The search for neighbours": lambda row: search(vectors[row]),
                "The search with evidence": lambda row: search(vectors[row], evidence=True),
                "`assess`": lambda row: monitor.assess(inputs[[row]]),
                "`assess` with `record=True`": lambda row: monitor.assess(
                    inputs[[row]], record=True
                ),
            }
        )
    forward, _, searching, whole, recorded = times.values()
    times["`assess`, less the forward pass and the search with evidence"] = (
        whole - forward - searching
    )
    times["What `record=True` adds"] = recorded - whole
    return markdown.table(["One input", "CPU time"], [[x, f"{t:.2f} ms"] for x, t in times.items()])

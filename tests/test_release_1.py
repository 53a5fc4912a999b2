"""Every column and JSON key of release 1.0's results is still there.

data/release-1/columns.json holds what `results` gave under that release.
"""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner

import layerknn as lk
from layerknn.cli import main

DATA = Path(__file__).parent / "data"


def keys(value, path=""):
    if isinstance(value, list):
        return {key for part in value for key in keys(part, path)}
    if isinstance(value, dict):
        return {path} | {key for name in value for key in keys(value[name], f"{path}.{name}")}
    return {path}


def results(scratch):
    old = DATA / "run-v1"
    run, model = shutil.copytree(old / "run", scratch / "run"), f"{old / 'v1_model.py'}:make"
    random, shape = np.random.default_rng(0), np.load(old / "inputs.npz")["x"].shape[1:]
    x, y = random.random((3, 60, *shape), np.float32), random.integers(0, 3, (3, 60))
    files = [scratch / f"{part}.npz" for part in range(3)]
    for file, inputs, labels in zip(files, x, y, strict=True):
        np.savez(file, x=inputs, y=labels)

    monitor = lk.Monitor.open(run, runpy.run_path(old / "v1_model.py")["make"]())
    result, scores = monitor.assess(torch.tensor(x[0])), monitor.evaluate((x[0], y[0]))
    found = {
        "Assessment": list(result.to_frame()),
        "NeighborTable": list(result.table.to_frame()),
        "audit_labels": list(lk.audit_labels(monitor.repository)),
        "evaluate": [*scores, *scores.index, *scores.attrs],
    }
    given = ["--model", model]
    commands = {
        "info": ["info", run],
        "verify": ["verify", run],
        "audit": ["audit", run],
        "audit --out": ["audit", run, "--out", scratch / "audit.csv"],
        "relabel": ["relabel", run, scratch / "audit.csv"],
        "assess": ["assess", run, files[0], *given],
        "assess --out": ["assess", run, files[0], *given, "--out", scratch / "out.csv"],
        "report": ["report", run, files[0], *given, "--out", scratch / "report.html"],
        "layerknn evaluate": ["evaluate", run, files[0], *given],
        "fit": ["fit", run, files[1], *given],
        "calibrate": ["calibrate", run, files[2], *given, "--max-risk", 0.5, "--coverage", 0.8],
        "condense": ["condense", run, "--fraction", 0.5, "--out", scratch / "small"],
        "layers": ["layers", model, files[0]],
        "build": ["build", model, files[0], "--out", scratch / "new"],
    }
    for name, arguments in commands.items():
        done = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        found[name] = sorted(keys(json.loads(done.stdout)) - {""})
    return found


def test_no_column_or_key_has_gone(tmp_path):
    then = json.loads((DATA / "release-1" / "columns.json").read_text("utf-8"))
    now = results(tmp_path)
    assert {name: set(then[name]) - set(now[name]) for name in then} == {x: set() for x in then}

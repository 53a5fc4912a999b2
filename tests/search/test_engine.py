"""Search within a memory budget."""

from pathlib import Path

import numpy as np
import pytest

import layerknn as lk
from layerknn.search.indexed import Indexed

BUDGET = 2**24


def resident_bytes(folder):
    """What this process has in memory of the files in `folder`."""
    total, inside = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        name, value, *_ = line.split()
        if not name.endswith(":"):
            inside = str(folder) in line
        elif inside and name == "Rss:":
            total += 1024 * int(value)
    return total


@pytest.mark.parametrize("metric", ["braycurtis", "euclidean"])
@pytest.mark.slow
def test_a_larger_repository_streams_through_the_budget_once(tmp_path, monkeypatch, metric):
    rng = np.random.default_rng(0)
    wide = (rng.normal(size=(70_400, 4)) @ rng.normal(size=(4, 256))).astype(np.float32)
    layers = {"wide": wide, "ties": rng.integers(3, size=(70_400, 2))}
    repo = lk.Repository.create(tmp_path, metric)
    repo.add({name: x[:70_001] for name, x in layers.items()}, np.zeros(70_001))
    queries = {name: x[70_001:] for name, x in layers.items()}
    expected = repo.search(queries, memory=2**40)
    assert resident_bytes(tmp_path) > 4 * BUDGET

    step, peaks, seen = Indexed._step, [], np.zeros((70_001, 2), int)

    def watched(engine, *arguments):
        step(engine, *arguments)
        peaks.append(resident_bytes(tmp_path))
        for run, layer in (scope := arguments[-1]):
            seen[engine.slabs[run][0].position :][scope.rows, layer] += 1

    monkeypatch.setattr(Indexed, "_step", watched)
    table = repo.search(queries, memory=BUDGET)
    assert np.array_equal(table.ids, expected.ids)
    assert np.array_equal(table.distances, expected.distances)
    assert (seen == 1).all() and 0 < max(peaks) <= BUDGET and resident_bytes(tmp_path) == 0

"""The first search of a process, and the cache of compiled kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

from layerknn.search import engine, rehearsal
from layerknn.search.kernels import compilation
from layerknn.search.kernels.compilation import kernel

LARGE = engine.TINY_VALUES + 1
WANTED = engine.Kernels.wanted


def double(x):
    return 2 * x


def compilations():
    """How often a process that calls `double` compiles it."""
    fresh = kernel(double)
    assert fresh(21) == 42
    return len(fresh.stats.cache_misses)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path / "layerknn"


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:900] + bytes(99) + x[999:]],
    ids=["emptied", "truncated", "altered"],
)
def test_a_damaged_kernel_is_compiled_again(folder, damage):
    assert [compilations(), compilations()] == [1, 0]
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [compilations(), compilations()] == [1, 0]


def test_a_cache_that_cannot_be_written_is_still_read(folder, monkeypatch):
    def refuse(*arguments, **options):  # Permissions would not stop root.
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", refuse)
        assert [compilations(), compilations()] == [1, 1]
    compilations()
    monkeypatch.setattr(Path, "write_bytes", refuse)
    monkeypatch.setattr(Path, "mkdir", refuse)
    assert compilations() == 0


def test_a_change_to_the_code_that_kernels_call_is_noticed(folder, monkeypatch):
    compilations()
    monkeypatch.setattr(compilation, "_sources", lambda _: "changed")
    assert compilations() == 1


def first_search(repo, script="", **environment):
    """What a new process prints after one search."""
    start = (
        "import sys, layerknn as lk; from layerknn.search import engine\n"
        "repo = lk.Repository.open(sys.argv[1]); state = engine._kernels_of(repo.metric)\n"
        "print(repo.search({'x': [[7] * 8]}, 1).ids.item())\n"
    )
    command = [sys.executable, "-c", start + script, repo.path]
    return subprocess.check_output(command, env=os.environ | environment, text=True).split()


def counting(rows):
    return np.arange(rows)[:, None].repeat(8, axis=1)


def test_a_tiny_repository_is_searched_without_numba(stored):
    script = "print('numba' in sys.modules, 'torch' in sys.modules)"
    assert first_search(stored(counting(300)), script) == ["7", "False", "False"]


def test_without_kernels_the_answer_comes_first_and_the_compiler_ends_with_the_process(
    stored, tmp_path
):
    repo, empty = stored(counting(40_000)), tmp_path / "kernels"
    script = "print(state._compiler.poll(), state._compiler.pid)"
    answer, status, pid = first_search(repo, script, NUMBA_CACHE_DIR=str(empty))
    assert (answer, status) == ("7", "None")
    assert not empty.exists() and not Path("/proc", pid).exists()


@pytest.mark.parametrize("metric", ["braycurtis", "cosine"])
@pytest.mark.slow
def test_what_the_other_process_compiles_is_all_that_a_search_needs(stored, smooth, metric):
    state = engine.Kernels(metric)
    state._missing = True
    state.compile_meanwhile()
    assert state._compiler.wait() == 0
    script = (
        "import sys, numpy as np, layerknn as lk\n"
        "from layerknn.search.kernels.compilation import KernelCache\n"
        "from layerknn.search.engine import _kernels_of as kernels\n"
        "KernelCache.save_overload = None; repo = lk.Repository.open(sys.argv[1])\n"
        "repo.search({'x': np.ones((9, 256))}); print(kernels(repo.metric)._in_use)"
    )
    command = [sys.executable, "-c", script, stored(smooth[0], metric=metric).path]
    assert subprocess.check_output(command, text=True) == "True\n"


class Compiler:
    status = None

    def poll(self):
        return self.status

    def wait(self):
        self.status = 0


@pytest.fixture
def state(monkeypatch):
    """A process with no cached kernels, whose compiler is `state.other`."""
    monkeypatch.setattr(engine.Kernels, "wanted", WANTED)
    monkeypatch.setattr(rehearsal, "cached", lambda _: False)
    state = engine.Kernels("cosine")
    state.other = Compiler()
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: state.other)
    return state


def test_short_searches_do_without_kernels_until_they_are_compiled(state):
    for _ in range(100):
        assert not state.wanted(LARGE, 0.2)
        state.compile_meanwhile()
    state.other.status = 0
    assert state.wanted(LARGE, 0.2)


def test_a_long_search_waits_for_the_compiler(state):
    state.wanted(LARGE, 0.2)
    state.compile_meanwhile()
    assert state.wanted(LARGE, 60) and state.other.status == 0


def test_a_tiny_repository_gets_kernels_once_they_pay(state, monkeypatch):
    monkeypatch.setattr(rehearsal, "cached", lambda _: True)
    assert [state.wanted(100, 0.2) for _ in range(4)] == [False, False, True, True]


@pytest.mark.parametrize("executable", ["/nowhere/python3", shutil.which("true"), None])
def test_kernels_are_compiled_here_if_no_python_can_be_started(state, monkeypatch, executable):
    monkeypatch.undo()
    monkeypatch.setattr(sys, "executable", executable)
    state._missing = True
    state.compile_meanwhile()
    assert state._compiler is None and WANTED(state, LARGE, 0.2)

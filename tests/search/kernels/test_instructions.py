"""Each instruction set's kernels: run where this CPU can, and compiled everywhere."""

import ctypes
import os
import platform
import re
import subprocess
import sys
from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llvmlite import ir

from layerknn.search.kernels import candidates, metrics, simd
from layerknn.search.kernels.codes import Level, all_bounds, bound, encode, panels
from layerknn.search.kernels.points import BYTES, Points
from layerknn.search.kernels.points import pair as product_pair
from layerknn.search.kernels.simd import (
    AVX2,
    AVX2_VNNI,
    AVX512,
    AVX512_VNNI,
    I64,
    NEON,
    PORTABLE,
    QUERIES,
    ZEN4,
    Emitter,
)
from layerknn.search.kernels.slabs import TILE
from layerknn.search.kernels.workers import Workers

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
FEATURES = llvm.get_host_cpu_features()
RUNNABLE = [PORTABLE]
RUNNABLE += [AVX2] if FEATURES.get("avx2") else []
RUNNABLE += [AVX2_VNNI] if FEATURES.get("avxvnni") else []
RUNNABLE += [AVX512] if FEATURES.get("avx512bw") else []
RUNNABLE += [AVX512_VNNI, ZEN4] if FEATURES.get("avx512vnni") else []
RUNNABLE += [NEON] if platform.machine() in ("aarch64", "arm64") else []


FUNCTIONS = {
    "tile": (8, lambda emitter, *x: emitter.tile(QUERIES, *x)),
    "pair": (3, Emitter.pair),
    "leaders": (9, lambda emitter, *x: candidates.write_marks(emitter, QUERIES, False, *x)),
    "marks": (9, lambda emitter, *x: candidates.write_marks(emitter, 1, True, *x)),
    "product_pair": (3, product_pair),
}


def module(isa):
    """The vector code as plain functions of integers."""
    code = ir.Module()
    for name, (count, emit) in FUNCTIONS.items():
        function = ir.Function(code, ir.FunctionType(I64, [I64] * count), name)
        builder = ir.IRBuilder(function.append_basic_block())
        result = emit(Emitter(builder, isa), *function.args)
        builder.ret(I64(0) if result is None else builder.sext(result, I64))
    return llvm.parse_assembly(str(code))


@pytest.mark.parametrize(
    ("isa", "triple", "cpu", "instruction"),
    [
        (AVX512, "x86_64-linux-gnu", "skylake-avx512", "vpsadbw.*zmm.*vpmaddwd[^\n]*zmm"),
        (ZEN4, "x86_64-linux-gnu", "znver4", "vaddpd"),
        (AVX2, "x86_64-linux-gnu", "haswell", "vpsadbw.*vpmaddwd"),
        (AVX2_VNNI, "x86_64-linux-gnu", "alderlake", "vpdpbusd"),
        (NEON, "aarch64-linux-gnu", "neoverse-n1", "uadalp"),
        (NEON, "arm64-apple-darwin", "apple-m1", "uabd"),
        (PORTABLE, "powerpc64le-linux-gnu", "pwr9", "vabsdub"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_compiles_to_its_instructions(isa, triple, cpu, instruction):
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu)
    assert re.search(instruction, machine.emit_assembly(module(isa)), re.DOTALL)


@cache
def compiled(isa):
    """The engine, which must stay alive, and the functions."""
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=FEATURES.flatten(), jit=True
    )
    engine = llvm.create_mcjit_compiler(module(isa), machine)
    engine.finalize_object()
    return engine, *(
        ctypes.CFUNCTYPE(*[ctypes.c_int64] * (count + 1))(engine.get_function_address(name))
        for name, (count, _) in FUNCTIONS.items()
    )


def marked(isa, unit, rows, queries):
    """The bounds in a tile's marks. Its leaders, found for several queries at once, must agree."""
    _, _, _, lead, mark, _ = compiled(isa)
    codes, terms = queries
    marks, found = np.empty((QUERIES, TILE), np.int32), np.empty((QUERIES, 4), np.int32)

    def arguments(target, query):
        arrays = target[query], *rows, codes[query], terms[query]
        first, *others = (array.ctypes.data for array in arrays)
        return unit, first, target.strides[0], *others, codes.shape[1], first

    lead(*arguments(found, 0))
    for query in range(QUERIES):
        mark(*arguments(marks, query))
    least = np.sort(marks.reshape(QUERIES, -1, 2), axis=1)[:, :2].reshape(QUERIES, 4)
    assert np.array_equal(found, least) and (marks & candidates.PLACE == range(TILE)).all()
    return (marks & ~candidates.PLACE).view(np.float32)


def widened(builder, total, a, b):
    return total


# The loops of AVX-512 around portable instructions, which run on any CPU.
@pytest.mark.parametrize(
    "isa",
    [*RUNNABLE, replace(AVX512, name="wide", add=widened, multiply=None)],
    ids=lambda x: x.name,
)
def test_products_equal_numpys(isa):
    *_, pair = compiled(isa)
    rng = np.random.default_rng(0)
    for width in (1, 6, 64, 1001):
        vectors = np.float32(rng.normal(size=(TILE + QUERIES, width)))
        vectors[0] = vectors[-1] = 1  # The most that a sum of two products has to hold.
        points = Points.of(vectors, np.zeros(width), 1.0, cosine=False)
        codes, terms = points.coded(np.int16, 4)
        rows, one = panels(codes[:TILE], terms[:TILE], np.uint32), np.float32(1).view(np.int32)
        bounds = marked(isa, int(one), rows, (codes[TILE:], terms[TILE:]))
        true = np.array([metrics.distances("euclidean", x, vectors[:TILE]) for x in vectors[TILE:]])
        assert (bounds <= true).all() and np.allclose(bounds, true, rtol=2e-3, atol=5e-2)
        rows, queries = points.as_bytes(stored=True), points.as_bytes(stored=False)
        tiled = panels(rows[0][:TILE], rows[1][:TILE], np.uint32)
        bounds = marked(isa, int(one) + BYTES, tiled, [x[TILE:] for x in queries])
        assert (bounds <= true).all() and np.allclose(bounds, true, rtol=0.05, atol=0.2)
        a, b = points.coded(np.int8, 64)[0][:2].view(np.int8)
        assert pair(a.ctypes.data, b.ctypes.data, len(a)) == a.astype(int) @ b


@pytest.mark.parametrize("isa", RUNNABLE, ids=lambda isa: isa.name)
def test_sums_equal_numpys(isa):
    _, tile, pair, *_ = compiled(isa)
    rng = np.random.default_rng(0)
    for width in (8, 64, 1024, 1032, 8256):
        rows, queries = (rng.integers(0, 256, (n, width), np.uint8) for n in (TILE, QUERIES))
        rows[0], queries[0] = 255, 0  # The most that an accumulator has to hold.
        expected = np.abs(queries[:, None].astype(int) - rows).sum(axis=2)
        terms = np.tile(np.float32([0, 0, 0.5]), (TILE, 1))
        bounds, minima = np.empty((QUERIES, TILE), np.float32), np.empty(QUERIES, np.float32)
        arrays = bounds, minima, *panels(rows, terms), queries, terms
        tile(*(array.ctypes.data for array in arrays), width, rows.ctypes.data)
        marks = marked(isa, candidates.DIFFERENCES, arrays[2:4], (queries, terms))
        assert (marks <= bounds).all() and np.allclose(marks, bounds, rtol=2**-18)
        assert np.array_equal(bounds, np.float32(expected) * np.float32(1 - 2**-20))
        assert np.array_equal(minima, bounds.min(axis=1))
        if width % 64 == 0:
            for row in (0, 1):
                assert pair(rows[row].ctypes.data, queries.ctypes.data, width) == expected[0, row]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 names")
@pytest.mark.parametrize(
    ("cpu", "isa"),
    [
        ("x86-64", PORTABLE),
        ("haswell", AVX2),
        ("alderlake", AVX2_VNNI),
        ("skylake-avx512", AVX512),
        ("icelake-server", AVX512_VNNI),
        ("znver4", ZEN4),
    ],
)
def test_the_cpu_name_selects_the_set(monkeypatch, cpu, isa):
    monkeypatch.setattr(simd.config, "CPU_NAME", cpu)
    assert simd.selected.__wrapped__() is isa


@pytest.mark.slow
def test_a_whole_search_runs_on_a_generic_cpu(stored, smooth):
    rows, queries = smooth
    repo = stored(rows)
    # The index is saved here, so that the other process has less to compile.
    expected = repo.search({"x": queries[:5]}, 3).ids
    script = (
        "import sys, layerknn as lk\n"
        f"print(lk.Repository.open(sys.argv[1]).search({{'x': {queries[:5].tolist()}}}, 3, "
        "memory=2**30).ids)"
    )
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic"}
    output = subprocess.check_output([sys.executable, "-c", script, repo.path], env=environment)
    assert output.decode() == f"{expected}\n"


@given(
    seed=st.integers(0, 2**16),
    size=st.sampled_from([1, 2, 5]),
    offset=st.sampled_from([0, 1000]),
    braycurtis=st.booleans(),
)
def test_bounds_never_exceed_the_distance(seed, size, offset, braycurtis):
    rng = np.random.default_rng(seed)
    vectors = np.float32(offset + rng.standard_t(2, (70, 40)) * np.geomspace(1, 30, 40))
    level = Level.learn(vectors[:20], np.arange(40, dtype=np.int32) // size)
    codes, terms = encode(level, vectors, level.width(8), braycurtis)
    with Workers(1) as workers:
        bounds = workers.call(all_bounds, (codes, terms), (codes, terms))
    metric = "braycurtis" if braycurtis else "manhattan"
    true = np.array([metrics.distances(metric, vector, vectors) for vector in vectors])
    assert (bounds <= true).all()
    assert np.median(bounds / np.maximum(true, 1e-30)) > (0.7 if size == 1 else 0.2)
    sums = np.abs(codes[0].astype(int) - codes).sum(axis=1)
    singly = [bound(total, terms[0], row) for total, row in zip(sums, terms, strict=True)]
    np.testing.assert_allclose(singly, bounds[0], rtol=1e-4, atol=1e-7)

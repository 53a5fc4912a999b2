"""The last step of every search: the exact distances of candidates, and heaps of the nearest rows.

The heaps hold keys (see `metrics`). The distances are vector code that gives the same bits as
`metrics.distances`.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from layerknn.search.kernels import simd
from layerknn.search.kernels.codes import Coded
from layerknn.search.kernels.compilation import helper, kernel
from layerknn.search.kernels.metrics import LANES, METRICS, POSITION
from layerknn.search.kernels.simd import F32, F64, I32, I64, Emitter, call, intrinsic_of, shuffle
from layerknn.search.kernels.slabs import Slab, read_only

_FLOATS, _DOUBLES = ir.VectorType(F32, LANES), ir.VectorType(F64, LANES)
_BURST = 48


class Pairs(NamedTuple):
    """Some queries against the rows of a slab.

    Attributes:
        queries: float32 (queries, d).
        starts: The first row of each of the slab's arrays, and then the number of rows.
        addresses: Where each of those arrays is in memory.
        position: The position of the slab's first row in the repository.
        unit: The length in which `points` measures.
        edges: Where each finer level starts in a row of `codes`, and then the row's width.
        codes: The rows' finer codes side by side, coarsest first. `query_codes` is alike.
        terms: Their terms, (rows, levels, 3). `query_terms` is alike.
    """

    metric: int
    queries: np.ndarray
    starts: np.ndarray
    addresses: np.ndarray
    position: int
    unit: float
    edges: np.ndarray
    codes: np.ndarray
    terms: np.ndarray
    query_codes: np.ndarray
    query_terms: np.ndarray

    @staticmethod
    def of(
        metric: int, queries: np.ndarray, slab: Slab, *levels: np.ndarray, unit: float = 1.0
    ) -> "Pairs":
        """`levels` are the fields from `edges` on, if there are finer codes."""
        block = np.ascontiguousarray(queries, np.float32).reshape(len(queries), slab.width)
        vectors = read_only(block), slab.starts, slab.addresses, slab.position, unit
        return Pairs(metric, *vectors, *(levels or _NO_LEVELS))


@lru_cache(maxsize=16)
def no_finer_codes(count: int) -> Coded:
    """The `codes` and `terms` of `Pairs` for so many vectors, where there is only one level."""
    return read_only(np.empty((count, 0), np.uint8)), read_only(np.empty((count, 0, 3), np.float32))


_NO_LEVELS = read_only(np.zeros(1, np.int64)), *no_finer_codes(0), *no_finer_codes(0)


@helper
def key(value: float, position: int) -> np.int64:
    return np.int64(np.float32(value).view(np.uint32) & 0x7FFFFFFF) << 32 | position


@helper
def keep(heaps: np.ndarray, query: int, new: int | np.int64) -> None:
    """Puts `new` in place of the worst key of a query's max-heap, if it is better."""
    if new >= heaps[query, 0]:
        return
    size, at = heaps.shape[1], 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size:
            child += heaps[query, child + 1] > heaps[query, child]
        if heaps[query, child] <= new:
            break
        heaps[query, at] = heaps[query, child]
        at = child
    heaps[query, at] = new


@kernel
def merge(heaps: np.ndarray, found: np.ndarray, first: int, stop: int) -> None:
    """Adds to `heaps` those keys of `found` whose positions are in [first, stop)."""
    for query in range(len(heaps)):
        for place in range(found.shape[1]):
            if first <= found[query, place] & POSITION < stop:
                keep(heaps, query, found[query, place])


class _Distance:
    """Writes the distance of the vectors at `a` and `b`, and fetches that at `following`.

    Each metric has a method of its name.
    """

    def __init__(self, emitter: Emitter, *arguments: ir.Value) -> None:
        self._emitter, self._builder = emitter, emitter.builder
        self._a, self._b, self._width, self._following = arguments
        self._add, self._subtract, self._multiply = emitter.add, emitter.subtract, emitter.multiply

    def braycurtis(self) -> ir.Value:
        add, size = self._add, self._size
        total, norms = self._sums(
            2, lambda x, y: [size(self._subtract(x, y)), add(size(x), size(y))]
        )
        return self._bits(self._share(total, norms))

    def manhattan(self) -> ir.Value:
        return self._bits(*self._sums(1, lambda x, y: [self._size(self._subtract(x, y))]))

    def euclidean(self) -> ir.Value:
        (total,) = self._sums(1, lambda x, y: [self._multiply(d := self._subtract(x, y), d)])
        return self._bits(call(self._builder, "llvm.sqrt.f64", F64, total))

    def cosine(self) -> ir.Value:
        builder, times = self._builder, self._multiply
        total, first, second = self._sums(3, lambda x, y: [times(x, y), times(x, x), times(y, y)])
        norms = call(builder, "llvm.sqrt.f64", F64, times(first, second))
        value = self._subtract(F64(1), self._share(total, norms))
        for outside, end in (("<", F64(0)), (">", F64(2))):
            value = builder.select(builder.fcmp_ordered(outside, value, end), end, value)
        return self._bits(value)

    def _sums(self, count: int, terms: Callable[..., list[ir.Value]]) -> list[ir.Value]:
        """The sums of each of `count` `terms(x, y)`, in the order of `metrics._total`."""
        emitter, builder = self._emitter, self._builder
        slots = emitter.zeros(_DOUBLES, count)

        def step(start: ir.Value, load: Callable[[ir.Value], ir.Value]) -> None:
            emitter.prefetch(emitter.at(self._following, start, 4), locality=2)
            x, y = (
                builder.fpext(load(emitter.at(v, start, 4)), _DOUBLES) for v in (self._a, self._b)
            )
            for slot, term in zip(slots, terms(x, y), strict=True):
                builder.store(self._add(builder.load(slot), term), slot)

        whole = builder.and_(self._width, I64(-LANES))
        with cgutils.for_range_slice(builder, I64(0), whole, I64(LANES)) as (start, _):
            step(start, lambda address: emitter.load(address, _FLOATS))
        rest = builder.sub(self._width, whole)
        with builder.if_then(builder.icmp_signed(">", rest, I64(0))):
            step(whole, lambda address: emitter.load_some(address, _FLOATS, rest))
        return [self._total(builder.load(slot)) for slot in slots]

    def _total(self, lanes: ir.Value) -> ir.Value:
        while (half := lanes.type.count // 2) > 0:
            halves = (shuffle(self._builder, lanes, range(i, i + half)) for i in (0, half))
            lanes = self._add(*halves)
        return self._builder.extract_element(lanes, I32(0))

    def _share(self, total: ir.Value, whole: ir.Value) -> ir.Value:
        builder = self._builder
        whole = builder.select(builder.fcmp_ordered("==", whole, F64(0)), F64(1), whole)
        return self._emitter.divide(total, whole)

    def _bits(self, value: ir.Value) -> ir.Value:
        builder = self._builder
        return builder.and_(builder.bitcast(builder.fptrunc(value, F32), I32), I32(0x7FFFFFFF))

    def _size(self, values: ir.Value) -> ir.Value:
        return call(self._builder, f"llvm.fabs.v{LANES}f64", _DOUBLES, values)


def _write_distance(emitter: Emitter, metric: ir.Value, *arguments: ir.Value) -> ir.Value:
    builder, (bits,) = emitter.builder, emitter.zeros(I32, 1)
    for number, name in enumerate(METRICS):
        with builder.if_then(builder.icmp_signed("==", metric, I64(number))):
            builder.store(getattr(_Distance(emitter, *arguments), name)(), bits)
    return builder.load(bits)


_distance = intrinsic_of(5, _write_distance)
"""The bits of a float32 distance, from a metric's place in `METRICS` and what `_Distance` takes."""


@kernel
def measure(
    pairs: Pairs, keys: np.ndarray, owners: np.ndarray, count: int, heaps: np.ndarray
) -> None:
    """`measured` for callers in Python."""
    measured(pairs, keys, owners, count, heaps)


@helper
def measured(
    pairs: Pairs, keys: np.ndarray, owners: np.ndarray, count: int, heaps: np.ndarray
) -> None:
    """Takes the exact distance of those of `count` candidates that can still win.

    It overwrites `keys` and `owners`.
    """
    width, queries = pairs.queries.shape[1], np.int64(pairs.queries.ctypes.data)
    for start in range(0, count, _BURST):
        # Finding a row's page takes longer than reading it, unless many are looked for at once.
        end = start
        for index in range(start, min(start + _BURST, count)):
            keys[end], owners[end] = keys[index], owners[index]
            if keys[end] < heaps[owners[end], 0]:
                vector = _vector(pairs, keys[end])
                simd.prefetch(vector)
                simd.prefetch(vector + min(4 * width - 1, 4096))
                end += 1
        for index in range(start, end):
            candidate, owner = keys[index], owners[index]
            if candidate < heaps[owner, 0]:
                query, vector = queries + owner * width * 4, _vector(pairs, candidate)
                following = _vector(pairs, keys[min(index + 2, end - 1)])
                bits = _distance(pairs.metric, query, vector, width, following)
                keep(heaps, owner, bits << 32 | candidate & POSITION)


@helper
def _vector(pairs: Pairs, candidate: int) -> int:
    """The address of a candidate's row."""
    row, part = (candidate & POSITION) - pairs.position, 0
    while pairs.starts[part + 1] <= row:
        part += 1
    return pairs.addresses[part] + (row - pairs.starts[part]) * pairs.queries.shape[1] * 4

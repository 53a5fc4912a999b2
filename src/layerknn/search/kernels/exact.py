"""`metrics.distances` for one pair of float32 vectors, as vector code that gives the same bits."""

from collections.abc import Callable

from llvmlite import ir
from numba.core import cgutils

from layerknn.search.kernels.instructions import I32, I64, call, shuffle
from layerknn.search.kernels.metrics import LANES, METRICS
from layerknn.search.kernels.simd import F32, F64, Emitter, intrinsic_of

_FLOATS, _DOUBLES = ir.VectorType(F32, LANES), ir.VectorType(F64, LANES)


class _Pair:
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


def _distance(emitter: Emitter, metric: ir.Value, *arguments: ir.Value) -> ir.Value:
    builder, (bits,) = emitter.builder, emitter.zeros(I32, 1)
    for number, name in enumerate(METRICS):
        with builder.if_then(builder.icmp_signed("==", metric, I64(number))):
            builder.store(getattr(_Pair(emitter, *arguments), name)(), bits)
    return builder.load(bits)


distance = intrinsic_of(5, _distance)
"""The bits of a float32 distance, from a metric's place in `METRICS` and what `_Pair` takes."""

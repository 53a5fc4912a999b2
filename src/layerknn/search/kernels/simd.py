"""Vector code that numba cannot derive from loops, as LLVM IR for each instruction set.

The intrinsics take raw addresses. A *panel* holds the codes of `TILE` rows: 8 bytes of each row in
turn, then the next 8 of each. One instruction then compares a query with several rows, and no sum
across lanes is needed: each set adds |a − b| into an accumulator whose lanes keep every group of 8
bytes apart.

`NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=` selects AVX2, and `NUMBA_CPU_NAME=generic` the portable
set. Those and AVX-512 have been tested on Zen 5, the x86 sets with and without VNNI. NEON is
compiled to assembly in the tests, but has never run.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from layerknn.search.kernels.slabs import TILE

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
QUERIES = 4
# Covers the float32 rounding of the few operations in a bound.
SHRINK = 1 - 2**-20
F32, F64 = ir.FloatType(), ir.DoubleType()
BOUNDS = ir.VectorType(F32, TILE)
BITS = ir.VectorType(I32, TILE)
# Numba lets LLVM reorder any operation that has no flag of its own. This one changes nothing.
_IN_ORDER = ("nsz",)
_BYTE_PAIRS = {32: "llvm.x86.avx2.pmadd.ub.sw", 64: "llvm.x86.avx512.pmaddubs.w.512"}


@dataclass(frozen=True)
class InstructionSet:
    """`add(builder, accumulator, a, b)` on vectors of `size` bytes, at most `steps` times over.

    `vectors` says how many accumulators per query, of four queries, fit in the registers.
    `multiply` names the LLVM intrinsic behind `products`, if the set has one. `fused` says that it
    also has VNNI, which multiplies and adds bytes in one step.
    """

    name: str
    size: int
    vectors: int
    accumulator: ir.VectorType
    steps: int
    add: Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value]
    multiply: str | None = None
    fused: bool = False

    def products(self, builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        """The products of two vectors' 16-bit lanes, summed two by two into 32 bits."""
        count = a.type.count
        if self.multiply:
            return call(builder, self.multiply, ir.VectorType(I32, count // 2), a, b)
        each = builder.mul(*(builder.sext(x, ir.VectorType(I32, count)) for x in (a, b)))
        return builder.add(*(shuffle(builder, each, range(start, count, 2)) for start in (0, 1)))

    def add_byte_products(
        self, builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value
    ) -> ir.Value:
        """Adds to each 32-bit lane the products of its bytes in `a`, 0 to 127, and in `b`."""
        if self.fused:
            name = f"llvm.x86.avx512.vpdpbusd.{8 * self.size}"
            return call(builder, name, total.type, total, a, b)
        words = ir.VectorType(I16, self.size // 2)
        a, b = (builder.bitcast(x, ir.VectorType(I8, self.size)) for x in (a, b))
        if self.multiply:
            pairs = call(builder, _BYTE_PAIRS[self.size], words, a, b)
        else:
            each = builder.mul(*(builder.sext(x, ir.VectorType(I16, self.size)) for x in (a, b)))
            pairs = builder.add(*(shuffle(builder, each, range(i, self.size, 2)) for i in (0, 1)))
        return builder.add(total, self.products(builder, pairs, words([1] * words.count)))

    def totals(self, builder: ir.IRBuilder, accumulator: ir.Value) -> ir.Value:
        """One 32-bit sum per group of 8 bytes."""
        wide = ir.VectorType(I32, self.accumulator.count)
        resize = builder.trunc if self.accumulator.element.width > 32 else builder.zext
        sums = resize(accumulator, wide)
        while sums.type.count > self.size // 8:
            even, odd = (range(start, sums.type.count, 2) for start in (0, 1))
            sums = builder.add(shuffle(builder, sums, even), shuffle(builder, sums, odd))
        return sums


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Calls an LLVM intrinsic."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def shuffle(
    builder: ir.IRBuilder, a: ir.Value, lanes: Sequence[int], b: ir.Value | None = None
) -> ir.Value:
    """Some lanes of `a`, or of `a` followed by `b`."""
    mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
    return builder.shuffle_vector(a, a if b is None else b, mask)


def _psadbw(name: str, size: int, vectors: int, intrinsic: str, multiply: str) -> InstructionSet:
    def add(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        return builder.add(total, call(builder, intrinsic, total.type, a, b))

    return InstructionSet(name, size, vectors, ir.VectorType(I64, size // 8), 2**40, add, multiply)


def _add_as_doubles(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """Integers below 2⁵² are denormal doubles, which add up exactly as the integers do.

    On Zen 4 that is a fifth faster, because floating-point additions have ports of their own.
    """
    doubles = ir.VectorType(ir.DoubleType(), 8)
    sums = call(builder, "llvm.x86.avx512.psad.bw.512", total.type, a, b)
    added = builder.fadd(builder.bitcast(total, doubles), builder.bitcast(sums, doubles))
    return builder.bitcast(added, total.type)


def _add_neon(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    difference = call(builder, "llvm.aarch64.neon.uabd.v16i8", a.type, a, b)
    pairs = call(builder, "llvm.aarch64.neon.uaddlp.v8i16.v16i8", total.type, difference)
    return builder.add(total, pairs)


def _add_portable(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    high, low = (call(builder, f"llvm.{end}.v16i8", a.type, a, b) for end in ("umax", "umin"))
    pairs = builder.bitcast(builder.sub(high, low), total.type)
    first = builder.and_(pairs, ir.Constant(total.type, [255] * 8))
    second = builder.lshr(pairs, ir.Constant(total.type, [8] * 8))
    return builder.add(total, builder.add(first, second))


AVX512 = _psadbw("avx512", 64, 4, "llvm.x86.avx512.psad.bw.512", "llvm.x86.avx512.pmaddw.d.512")
AVX512_VNNI = replace(AVX512, name="avx512-vnni", fused=True)
ZEN4 = replace(AVX512_VNNI, name="avx512-zen4", add=_add_as_doubles)
AVX2 = _psadbw("avx2", 32, 2, "llvm.x86.avx2.psad.bw", "llvm.x86.avx2.pmadd.wd")
AVX2_VNNI = replace(AVX2, name="avx2-vnni", fused=True)
# A 16-bit lane gains up to 2 × 255 per step, so it holds 128 steps.
NEON = InstructionSet("neon", 16, 4, ir.VectorType(I16, 8), 128, _add_neon)
PORTABLE = InstructionSet("portable", 16, 2, ir.VectorType(I16, 8), 128, _add_portable)


_PROBE = """
define <64 x i8> @add(<64 x i8> %a, <64 x i8> %b) { %c = add <64 x i8> %a, %b  ret <64 x i8> %c }
declare i32 @llvm.vector.reduce.add.v64i32(<64 x i32>)
define i32 @dot(<64 x i8> %a, <64 x i8> %b) {
  %x = zext <64 x i8> %a to <64 x i32>
  %y = sext <64 x i8> %b to <64 x i32>
  %products = mul <64 x i32> %x, %y
  %sum = call i32 @llvm.vector.reduce.add.v64i32(<64 x i32> %products)
  ret i32 %sum
}
"""


@cache
def selected() -> InstructionSet:
    """The best set of the CPU that numba compiles for: this one, or `NUMBA_CPU_NAME`."""
    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        return NEON
    # A CPU's name implies features that only LLVM knows, so see what it makes of some wide code.
    features = config.CPU_FEATURES
    if features is None:
        features = "" if config.CPU_NAME else get_host_cpu_features()
    cpu = config.CPU_NAME or llvm.get_host_cpu_name()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features)
    assembly = machine.emit_assembly(llvm.parse_assembly(_PROBE))
    fused = "vpdpbusd" in assembly
    if re.search(r"vpaddb.*zmm", assembly):
        return (ZEN4 if cpu == "znver4" else AVX512_VNNI) if fused else AVX512
    if re.search(r"vpaddb.*ymm", assembly):
        return AVX2_VNNI if fused else AVX2
    return PORTABLE


class Emitter:
    """Writes the loops of one intrinsic for one instruction set."""

    def __init__(self, builder: ir.IRBuilder, isa: InstructionSet) -> None:
        self.builder = builder
        self.isa = isa

    def at(self, address: ir.Value, offset: ir.Value | int, scale: int = 1) -> ir.Value:
        offset = I64(offset) if isinstance(offset, int) else offset
        return self.builder.add(address, self.builder.mul(offset, I64(scale)))

    def add(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """Like the three below, it gives the same bits wherever it is compiled."""
        return self.builder.fadd(a, b, flags=_IN_ORDER)

    def subtract(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.fsub(a, b, flags=_IN_ORDER)

    def multiply(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.fmul(a, b, flags=_IN_ORDER)

    def divide(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.fdiv(a, b, flags=_IN_ORDER)

    def load(self, address: ir.Value, kind: ir.Type) -> ir.Value:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=1)

    def load_some(self, address: ir.Value, kind: ir.VectorType, count: ir.Value) -> ir.Value:
        """The first `count` lanes, and zeros. Memory after them is not touched."""
        builder, lanes = self.builder, ir.VectorType(I32, kind.count)(list(range(kind.count)))
        mask = builder.icmp_signed("<", lanes, self.splat(builder.trunc(count, I32), kind.count))
        pointer = builder.inttoptr(address, kind.as_pointer())
        name = f"llvm.masked.load.v{kind.count}{kind.element.intrinsic_name}.p0"
        return call(builder, name, kind, pointer, I32(1), mask, kind(None))

    def store(self, address: ir.Value, value: ir.Value) -> None:
        self.builder.store(value, self.builder.inttoptr(address, value.type.as_pointer()), align=1)

    def splat(self, value: ir.Value, count: int) -> ir.Value:
        empty = ir.Constant(ir.VectorType(value.type, count), ir.Undefined)
        return shuffle(self.builder, self.builder.insert_element(empty, value, I32(0)), [0] * count)

    def prefetch(self, address: ir.Value, locality: int = 3) -> None:
        pointer = self.builder.inttoptr(address, I8.as_pointer())
        call(
            self.builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(locality), I32(1)
        )

    def fetch_panel(self, ahead: ir.Value, step: ir.Value, size: int, queries: int) -> None:
        """Asks for `size` bytes a step for a lone query, and a quarter of that for a group."""
        size = size if queries == 1 else size // 4
        for line in range(0, size, 64):
            self.prefetch(self.at(self.at(ahead, step, size), line), locality=2)

    def keep_denormals(self) -> None:
        """Resets this thread's x86 floating-point mode, in which denormals may be set to zero."""
        if self.builder.module.triple.startswith("x86_64"):
            mode = cgutils.alloca_once_value(self.builder, I32(0x1F80))
            pointer = self.builder.bitcast(mode, I8.as_pointer())
            call(self.builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), pointer)

    def join(self, vectors: list[ir.Value]) -> ir.Value:
        if len(vectors) == 1:
            return vectors[0]
        a, b = self.join(vectors[: len(vectors) // 2]), self.join(vectors[len(vectors) // 2 :])
        return shuffle(self.builder, a, range(2 * a.type.count), b)

    def zeros(self, kind: ir.Type, count: int) -> list[ir.Value]:
        return [cgutils.alloca_once_value(self.builder, kind(None)) for _ in range(count)]

    @contextmanager
    def _spans(self, steps: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
        """Cuts a loop into spans in which no accumulator overflows."""
        builder, most = self.builder, I64(self.isa.steps)
        if self.isa.steps > 2**32:
            yield I64(0), steps
            return
        with cgutils.for_range_slice(builder, I64(0), steps, most) as (start, _):
            yield start, call(builder, "llvm.smin.i64", I64, builder.add(start, most), steps)

    def sums(
        self, steps: ir.Value, count: int, pairs: Callable[[ir.Value], list[tuple[Any, Any]]]
    ) -> list[ir.Value]:
        """Σ|a − b| over `steps` steps and groups of 8 bytes, for each of `count` `pairs(step)`."""
        builder, isa = self.builder, self.isa
        totals = self.zeros(ir.VectorType(I32, isa.size // 8), count)
        with self._spans(steps) as (start, stop):
            accumulators = self.zeros(isa.accumulator, count)
            with cgutils.for_range(builder, stop, start) as loop:
                for slot, (a, b) in zip(accumulators, pairs(loop.index), strict=True):
                    builder.store(isa.add(builder, builder.load(slot), a, b), slot)
            for total, slot in zip(totals, accumulators, strict=True):
                gained = isa.totals(builder, builder.load(slot))
                builder.store(builder.add(builder.load(total), gained), total)
        return [builder.load(total) for total in totals]

    def pair(self, a: ir.Value, b: ir.Value, width: ir.Value) -> ir.Value:
        """Σ|a − b| over `width` bytes, a multiple of 64."""
        if self.isa is ZEN4:  # A single sum would wait for each slower addition.
            return Emitter(self.builder, AVX512).pair(a, b, width)
        builder, size = self.builder, self.isa.size
        vector = ir.VectorType(I8, size)

        def pairs(step: ir.Value) -> list[tuple[Any, Any]]:
            return [
                (
                    self.load(self.at(self.at(a, step, 64), offset), vector),
                    self.load(self.at(self.at(b, step, 64), offset), vector),
                )
                for offset in range(0, 64, size)
            ]

        sums = self.join(self.sums(builder.lshr(width, I64(6)), 64 // size, pairs))
        return call(builder, "llvm.vector.reduce.add.v8i32", I32, sums)

    def panel(
        self, panel: ir.Value, queries: list[ir.Value], width: ir.Value, ahead: ir.Value
    ) -> list[ir.Value]:
        """Σ|query − row| for each query and `TILE` rows. It fetches from `ahead` meanwhile."""
        builder, size, vectors = self.builder, self.isa.size, self.isa.vectors
        vector = ir.VectorType(I8, size)
        parts: list[list[ir.Value]] = [[] for _ in queries]
        for first in range(0, 8 * TILE, size * vectors):

            def pairs(step: ir.Value, first: int = first) -> list[tuple[Any, Any]]:
                if first == 0:
                    self.fetch_panel(ahead, step, 8 * TILE, len(queries))
                start = self.at(self.at(panel, step, 8 * TILE), first)
                rows = [self.load(self.at(start, v, size), vector) for v in range(vectors)]
                words = (self.load(self.at(query, step, 8), I64) for query in queries)
                spread = [builder.bitcast(self.splat(word, size // 8), vector) for word in words]
                return [(row, query) for query in spread for row in rows]

            sums = self.sums(builder.lshr(width, I64(3)), len(queries) * vectors, pairs)
            for index, part in enumerate(parts):
                part += sums[index * vectors : (index + 1) * vectors]
        return [self.join(part) for part in parts]

    def bounds(self, sums: ir.Value, row_terms: ir.Value, query_terms: ir.Value) -> ir.Value:
        """`codes.bound` for one query and `TILE` rows."""
        builder = self.builder
        slack, excess, weight = (
            self.load(self.at(row_terms, i, 4 * TILE), BOUNDS) for i in range(3)
        )
        own = [self.splat(self.load(self.at(query_terms, i, 4), F32), TILE) for i in range(3)]
        inside = self.multiply(builder.sitofp(sums, BOUNDS), BOUNDS([SHRINK] * TILE))
        outside = call(builder, f"llvm.fabs.v{TILE}f32", BOUNDS, self.subtract(excess, own[1]))
        steps = self.subtract(self.add(inside, outside), self.add(slack, own[0]))
        return self.positive(self.divide(steps, self.add(weight, own[2])))

    def positive(self, values: ir.Value) -> ir.Value:
        """Zero in place of negative values and NaN, so that the bits sort as the values do."""
        zeros = values.type(None)
        return self.builder.select(self.builder.fcmp_ordered(">", values, zeros), values, zeros)

    def least(self, bits: ir.Value) -> ir.Value:
        return call(self.builder, f"llvm.vector.reduce.umin.v{TILE}i32", I32, bits)

    def tile_bounds(self, count: int, *arguments: ir.Value) -> list[ir.Value]:
        """The bounds of each of `count` queries against a panel."""
        panel, row_terms, codes, terms, width, ahead = arguments
        queries = [self.at(codes, width, index) for index in range(count)]
        return [
            self.bounds(sums, row_terms, self.at(terms, index, 12))
            for index, sums in enumerate(self.panel(panel, queries, width, ahead))
        ]

    def tile(self, count: int, *arguments: ir.Value) -> None:
        """Writes those bounds, and each query's least one, at the first two arguments."""
        bounds, minima, *inputs = arguments
        for index, values in enumerate(self.tile_bounds(count, *inputs)):
            bits = self.builder.bitcast(values, BITS)
            self.store(self.at(bounds, index, 4 * TILE), bits)
            self.store(self.at(minima, index, 4), self.least(bits))

    def at_most(self, bounds: ir.Value, limit: ir.Value) -> ir.Value:
        """A bit for each of `TILE` int32 values that is at most `limit`."""
        builder = self.builder
        limits = self.splat(builder.trunc(limit, I32), TILE)
        return builder.bitcast(builder.icmp_signed("<=", self.load(bounds, BITS), limits), I32)


def intrinsic_of(arguments: int, emit: Callable[..., ir.Value | None]) -> Any:
    """A numba function of some int64 values. It returns what `emit` does, as an int64."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        unpacked = cgutils.unpack_tuple(builder, values[0])
        integers = [
            context.cast(builder, value, kind, types.int64)
            for value, kind in zip(unpacked, signature.args[0], strict=True)
        ]
        result = emit(Emitter(builder, selected()), *integers)
        return I64(0) if result is None else builder.zext(result, I64)

    def typer(context: Any, *values: Any) -> Any:
        if len(values) == arguments:
            return types.int64(types.StarArgTuple.from_types(values)), generate
        return None

    return intrinsic(typer)


tile_of_four = intrinsic_of(8, lambda e, *arguments: e.tile(QUERIES, *arguments))
tile_of_one = intrinsic_of(8, lambda e, *arguments: e.tile(1, *arguments))
absolute_differences = intrinsic_of(3, Emitter.pair)
at_most = intrinsic_of(2, Emitter.at_most)
keep_denormals = intrinsic_of(1, lambda e, _: e.keep_denormals())
prefetch = intrinsic_of(1, Emitter.prefetch)
lowest_bit = intrinsic_of(
    1, lambda e, mask: call(e.builder, "llvm.cttz.i64", I64, mask, ir.IntType(1)(0))
)


def _pointer_to(kind: Any) -> Any:
    """A numba function that gives an address as a pointer to values of that kind."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    def pointer(context: Any, address: Any) -> Any:
        return types.CPointer(kind)(types.int64), generate

    return intrinsic(pointer)


floats_at, integers_at = _pointer_to(types.float32), _pointer_to(types.int32)

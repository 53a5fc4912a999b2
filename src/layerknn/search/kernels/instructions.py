"""Sums of absolute differences and of products, as LLVM IR for each instruction set.

Each set adds |a − b| into an accumulator whose lanes keep every group of 8 bytes apart.

`NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=` selects AVX2, and `NUMBA_CPU_NAME=generic` the portable
set. Those and AVX-512 have been tested on Zen 5, the x86 sets with and without VNNI. NEON is
compiled to assembly in the tests, but has never run.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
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

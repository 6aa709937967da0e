"""How each instruction set adds products of small integers to sums of 32 bits, all exactly.

A lane's left operand is a word that holds `depth` neighbours, and its weights are `depth` bytes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from fusetune.core.device import Cpu
from fusetune.core.families.integer import IntegerProduct
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import loops
from fusetune.schedules.words import bits_as
from fusetune.tir.statements import Expr
from fusetune.tir.vectors import converted, lanes_of, splat

# x86 names its instructions by the width of their vectors, here in lanes of 32 bits.
_PAIRS_OF_WORDS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PAIRS_OF_BYTES = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


@dataclass(frozen=True)
class Dot:
    """`number` stands for it in records. `product` adds the left words times the weights to the
    sums. It takes `slowdown` times as long as a multiply-add of floats, and `spare` more registers.
    """

    number: int
    left: str
    depth: int
    product: Callable[[Expr, Expr, Expr], Expr]
    slowdown: float = 1
    spare: int = 0

    def add(self, sums: Expr, words: Expr, weights: Expr) -> Expr:
        """`words` has the type of the sums."""
        return self.product(
            sums, tirx.reinterpret(f"{self.left}x{lanes_of(weights)}", words), weights
        )

    def shift(self, dtype: str) -> int:
        """Return what `as_left` adds to an integer of this type."""
        return {("int8", "uint8"): 128, ("uint8", "int8"): -128}.get((dtype, self.left), 0)

    def as_left(self, x: Expr) -> Expr:
        """Convert bytes to the left operand's type. Their differences stay the same."""
        lanes, dtype = lanes_of(x), str(x.ty.dtype).partition("x")[0]
        if self.shift(dtype):
            x = tirx.bitwise_xor(converted(x, "uint8"), splat(tirx.const(128, "uint8"), lanes))
        return converted(x, self.left)


def _intrinsic(name: str, dtype: str, lanes: int, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(f"{dtype}x{lanes}", f"llvm.{name}", *operands)


def _wrapped(sums: Expr, terms: Expr) -> Expr:
    """Add modulo 2³². LLVM takes a sum of signed integers never to overflow."""
    return bits_as(bits_as(sums, "uint32") + bits_as(terms, "uint32"), "int32")


def _vnni(sums: Expr, left: Expr, weights: Expr) -> Expr:
    lanes = lanes_of(sums)
    return _intrinsic(f"x86.avx512.vpdpbusd.{32 * lanes}", "int32", lanes, sums, left, weights)


def _neon_dot(sums: Expr, left: Expr, weights: Expr) -> Expr:
    return _intrinsic("aarch64.neon.sdot", "int32", lanes_of(sums), sums, left, weights)


def _x86_pairs(sums: Expr, left: Expr, weights: Expr) -> Expr:
    lanes, wide = lanes_of(sums), converted(weights, "int16")
    return _wrapped(sums, _intrinsic(f"x86.{_PAIRS_OF_WORDS[lanes]}", "int32", lanes, left, wide))


def _x86_saturating(sums: Expr, left: Expr, weights: Expr) -> Expr:
    """The sum of each two products would stop at the ends of int16, but for small weights."""
    lanes = lanes_of(sums)
    pairs = _intrinsic(f"x86.{_PAIRS_OF_BYTES[lanes]}", "int16", 2 * lanes, left, weights)
    return _x86_pairs(sums, pairs, splat(tirx.const(1, "int16"), 2 * lanes))


def _plain_pairs(sums: Expr, left: Expr, weights: Expr) -> Expr:
    products = loops.keep(converted(left, "int32") * converted(weights, "int32"))
    return _wrapped(sums, loops.every_other(products, 0) + loops.every_other(products, 1))


def pairs_of_int16(device: Cpu) -> Dot:
    """With VNNI, LLVM makes one instruction of the product and the sum."""
    if device.is_x86 and device.has_dot_products:
        return Dot(0, "int16", 2, _x86_pairs)
    if device.is_x86:
        return Dot(0, "int16", 2, _x86_pairs, slowdown=1.3, spare=1)
    return Dot(0, "int16", 2, _plain_pairs, slowdown=3, spare=3)


def dot_for(workload: Workload, device: Cpu) -> Dot:
    """Return the fastest way that this device has, and that these weights allow."""
    if device.has_dot_products:
        return Dot(2, "uint8", 4, _vnni) if device.is_x86 else Dot(2, "int8", 4, _neon_dot)
    if device.is_x86 and workload.attributes(IntegerProduct).small_weights:
        return Dot(1, "uint8", 4, _x86_saturating, slowdown=2, spare=2)
    return pairs_of_int16(device)

"""bfloat16 on a processor with avx512_bf16. Buffers hold its bits, as uint16.

TVM's code generator has no such type, so the back end adds `INSTRUCTIONS` as LLVM's own text.
"""

from __future__ import annotations

from tvm import tirx

from fusetune.core.device import Cpu
from fusetune.core.precision import BRAIN_FLOAT
from fusetune.core.workload import Workload
from fusetune.schedules.words import bits_as, like
from fusetune.tir.statements import Expr, ceil_div, keep
from fusetune.tir.vectors import converted, lanes_of

INSTRUCTIONS = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
define linkonce_odr <16 x float> @add_pairs(
    <16 x float> %sums, <16 x float> %left, <16 x float> %right) {
  %x = bitcast <16 x float> %left to <32 x bfloat>
  %w = bitcast <16 x float> %right to <32 x bfloat>
  %added = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
    <16 x float> %sums, <32 x bfloat> %x, <32 x bfloat> %w)
  ret <16 x float> %added
}
declare <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float>)
define linkonce_odr <16 x i16> @to_bfloat16(<16 x float> %x) {
  %rounded = call <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float> %x)
  %bits = bitcast <16 x bfloat> %rounded to <16 x i16>
  ret <16 x i16> %bits
}
"""
_LANES = 16


def may_round(workload: Workload, device: Cpu) -> bool:
    return device.has_bfloat16 and workload.precision == BRAIN_FLOAT


def add_pairs(sums: Expr, left: Expr, right: Expr) -> Expr:
    """Each lane of the operands is a word with two bfloat16."""
    return tirx.call_pure_extern(str(sums.ty.dtype), "add_pairs", sums, left, right)


def rounded_vector(x: Expr) -> Expr:
    return tirx.call_pure_extern(f"uint16x{_LANES}", "to_bfloat16", x)


def narrowed(x: Expr) -> Expr:
    """Round any number of float32, and return the bits."""
    lanes, x = lanes_of(x), keep(x)
    vectors = []
    for start in range(0, lanes, _LANES):
        own = [lane % lanes for lane in range(start, start + _LANES)]
        # TVM wants as many elements to choose from as are chosen.
        vectors.append(keep(rounded_vector(tirx.Shuffle([x] * ceil_div(_LANES, lanes), own))))
    return tirx.Shuffle(vectors, list(range(lanes)))


def widened(bits: Expr) -> Expr:
    words = converted(bits, "uint32")
    return bits_as(words << like(16, words), "float32")

"""The instructions that TIR cannot spell, as calls of small device functions.

TVM's own vector accesses fall back to scalars wherever it cannot prove their alignment, and its
tensor-core intrinsics need headers that take NVRTC seconds. A place here is (buffer, index).
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tvm import tirx

from fusetune.schedules.cuda.device_functions import call, shared_address, value
from fusetune.schedules.cuda.threads import WARP, Place, all_of
from fusetune.tir.statements import Expr

WIDEST_BYTES = 16
ASYNC_FROM = 80
"""The first compute capability that copies to shared memory without going through registers."""

_WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int", 8: "uint2", 16: "uint4"}
PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}
"""The types that tensor cores multiply, as their instructions name them."""
_SHARED_ADDRESS = f"unsigned address = {shared_address('shared')};"


def _bytes(place: Place, count: int) -> int:
    return count * np.dtype(str(place[0].ty.dtype)).itemsize


def move(target: Place, source: Place, count: int, conditions: Sequence[Expr] = ()) -> None:
    """Copy `count` aligned elements, 16 bytes at once. Unless `conditions` hold, write zeros."""
    size = _bytes(source, count)
    if size > WIDEST_BYTES:
        for first in (0, count // 2):
            places = (target[0], target[1] + first), (source[0], source[1] + first)
            move(*places, count // 2, conditions)
        return
    word = _WORDS[size]
    call(
        f"move_{size}",
        "void* target, const void* source, bool valid",
        [
            f"{word} value = {{}};",
            f"if (valid) value = *(const {word}*)source;",
            f"*({word}*)target = value;",
        ],
        target,
        source,
        all_of(conditions),
    )


def move_or_fill(
    target: Place, source: Place, size: int, conditions: Sequence[Expr], byte: Expr
) -> None:
    """Copy up to 16 aligned bytes. Unless `conditions` hold, write `byte` in their place."""
    word = _WORDS[size]
    fill = ", ".join(["fill"] * (size // 4)) or f"({word})fill"
    call(
        f"move_or_fill_{size}",
        "void* target, const void* source, bool valid, int byte",
        [
            "const unsigned fill = (byte & 255) * 0x01010101u;",
            f"{word} value = {{{fill}}};",
            f"if (valid) value = *(const {word}*)source;",
            f"*({word}*)target = value;",
        ],
        target,
        source,
        all_of(conditions),
        byte,
    )


def move_async(target: Place, source: Place, count: int, conditions: Sequence[Expr]) -> None:
    """Start a `move` of 4, 8 or 16 bytes from global to shared memory."""
    size = _bytes(source, count)
    level = "cg" if size == WIDEST_BYTES else "ca"
    call(
        f"move_async_{size}",
        "void* shared, const void* source, bool valid",
        [
            _SHARED_ADDRESS,
            f'asm volatile("cp.async.{level}.shared.global [%0], [%1], {size}, %2;"',
            f'  :: "r"(address), "l"(source), "r"(valid ? {size} : 0) : "memory");',
        ],
        target,
        source,
        all_of(conditions),
    )


def close_async_group() -> None:
    call("close_group", "", ['asm volatile("cp.async.commit_group;" ::: "memory");'])


def wait_for_async_groups(pending: int) -> None:
    """Wait until at most the last `pending` of this thread's groups are unfinished."""
    body = f'asm volatile("cp.async.wait_group {pending};" ::: "memory");'
    call(f"wait_for_groups_{pending}", "", [body])


def load_matrices(target: Place, line: Place, *, transposed: bool) -> None:
    """A warp loads four 8×8 matrices of 16 bits. Lane 8m + r points at line r of matrix m."""
    suffix = ".trans" if transposed else ""
    call(
        "load_matrices" + suffix.replace(".", "_"),
        "unsigned* r, const void* shared",
        [
            _SHARED_ADDRESS,
            f'asm volatile("ldmatrix.sync.aligned.m8n8.x4{suffix}.shared.b16 '
            '{%0, %1, %2, %3}, [%4];"',
            '  : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");',
        ],
        target,
        line,
    )


def multiply_matrices(sums: Place, left: Place, right: Place, dtype: str) -> None:
    """A warp adds a 16×16 by 16×8 product of `dtype` to float32 sums, on tensor cores."""
    kind = PTX_TYPES[dtype]

    def mma(depth: int, operands: str, inputs: str) -> list[str]:
        return [
            f'asm volatile("mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32 '
            f'{{%0, %1, %2, %3}}, {operands}, {{%0, %1, %2, %3}};"',
            f'  : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : {inputs});',
        ]

    whole = '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])'
    call(
        "multiply_matrices",
        "float* c, const unsigned* a, const unsigned* b",
        [
            "#if __CUDA_ARCH__ >= 800",
            *mma(16, "{%4, %5, %6, %7}, {%8, %9}", whole),
            "#else",
            *mma(8, "{%4, %5}, {%6}", '"r"(a[0]), "r"(a[1]), "r"(b[0])'),
            *mma(8, "{%4, %5}, {%6}", '"r"(a[2]), "r"(a[3]), "r"(b[1])'),
            "#endif",
        ],
        sums,
        left,
        right,
    )


def multiply_tf32(sums: Place, left: Place, right: Place) -> None:
    """A warp adds a 16×8 by 8×8 product to float32 sums, on tensor cores."""
    call(
        "multiply_tf32",
        "float* c, const unsigned* a, const unsigned* b",
        [
            'asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 '
            '{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"',
            '  : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])',
            '  : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));',
        ],
        sums,
        left,
        right,
    )


def round_to_tf32(bits: Place) -> None:
    """Tensor cores would cut the last digits off, which makes every product too small."""
    body = 'asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(*bits) : "f"(__uint_as_float(*bits)));'
    call("round_to_tf32", "unsigned* bits", [body], bits)


def multiply_bytes(sums: Place, left: Place, right: Place, left_dtype: str) -> None:
    """A warp adds a 16×32 by 32×8 product to int32 sums. The right side is int8."""
    kind = {"int8": "s8", "uint8": "u8"}[left_dtype]
    types = f"row.col.s32.{kind}.s8.s32"
    quarters = (
        f'asm volatile("mma.sync.aligned.m8n8k16.{types} {{%0, %1}}, {{%2}}, {{%3}}, {{%0, %1}};" '
        f': "+r"(c[{a % 2 * 2}]), "+r"(c[{a % 2 * 2 + 1}]) : "r"(a[{a}]), "r"(b[{a // 2}]));'
        for a in range(4)
    )
    call(
        f"multiply_{kind}",
        "int* c, const unsigned* a, const unsigned* b",
        [
            "#if __CUDA_ARCH__ >= 800",
            f'asm volatile("mma.sync.aligned.m16n8k32.{types} '
            '{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"',
            '  : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])',
            '  : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));',
            "#else",
            *quarters,
            "#endif",
        ],
        sums,
        left,
        right,
    )


def round_pair(target: Place, low: Expr, high: Expr, dtype: str) -> None:
    """Round two floats into one register of an operand of the tensor cores."""
    kind = PTX_TYPES[dtype]
    body = f'asm("cvt.rn.{kind}x2.f32 %0, %1, %2;" : "=r"(*pair) : "f"(high), "f"(low));'
    call(f"round_pair_{kind}", "unsigned* pair, float low, float high", [body], target, low, high)


def power_of_two(exponent: Expr) -> Expr:
    """In one instruction, with an error of two units in the last place."""
    body = ['asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));', "return x;"]
    return value("float32", "power_of_two", "float x", body, exponent)


def exchange(own: Expr, distance: int) -> Expr:
    """Return `own` of the lane whose number differs in the bit `distance`. All lanes must ask."""
    everyone = tirx.const(2**WARP - 1, "uint32")
    return tirx.op.tvm_warp_shuffle_xor(everyone, own, distance, WARP, WARP)

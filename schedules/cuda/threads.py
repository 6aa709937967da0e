"""Launches, loops and arrays of a thread's program, written directly as TIR.

Indices are 32 bits wide. Loops are left for NVRTC to unroll, which keeps the source short.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import accumulate
from math import prod
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.script import builder as tir

from fusetune.core.precision import NARROW
from fusetune.core.size import gcd, live
from fusetune.schedules.template import Launch
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    ceil_div,
    in_launch,
    let,
    registers,
    unravel,
    unrolled,
    when,
)
from fusetune.tir.statements import keep as keep

WARP = 32
MOST_COUNTED = 2**31 - 2**24
"""Kernels count in 32 bits, and their last tiles reach past a tensor's end."""
_ALIGNMENT = 16
CLUSTER_AXIS = "clusterCtaIdx.x"
Place = tuple[Buffer, Index]


def powers_of_two(low: int, high: int) -> list[int]:
    return [1 << n for n in range(high.bit_length()) if 1 << n >= low]


@contextmanager
def launch(what: Launch) -> Iterator[tuple[list[Index], Index]]:
    """Give a block's place in the row-major grid, and the thread's number in the block."""
    with tir.launch_thread("blockIdx.x", live(what.blocks)) as block:
        with tir.launch_thread("threadIdx.x", what.threads) as thread, in_launch():
            yield unravel(block, what.grid), thread


def in_clusters(blocks: int) -> Any:
    """Around a `launch`, make clusters of so many neighbouring blocks."""
    return tir.launch_thread(CLUSTER_AXIS, blocks) if blocks > 1 else nullcontext()


def leave_room_for(blocks: int) -> Any:
    """Inside a `launch`, cap the registers so that a multiprocessor holds so many blocks."""
    bound = {"tirx.launch_bounds_min_blocks_per_sm": blocks}
    return tir.attr(bound) if blocks > 1 else nullcontext()


def covering(extents: Sequence[int], threads: int) -> Launch:
    """Describe what `one_thread_each` launches."""
    return Launch((ceil_div(prod(extents), threads),), threads)


@contextmanager
def one_thread_each(extents: Sequence[int], threads: int) -> Iterator[list[Index]]:
    """Launch a thread for each point of a row-major grid."""
    count = prod(extents)
    with launch(covering(extents, threads)) as ((block,), thread):
        number = let(block * threads + thread)
        with provided(below(number, count, threads)):
            yield unravel(number, extents)


@contextmanager
def rolled(extent: Index) -> Iterator[Index]:
    """Loop, and keep NVRTC from unrolling the loop by itself."""
    with tir.serial(0, live(extent), annotations={"disable_unroll": True}) as index:
        yield index


def below(index: Index, length: int, tile: int) -> list[Expr]:
    """Return the condition that `index` is inside `length`, or none where whole tiles cover it."""
    return [tirx.convert(index) < live(length)] if length % tile else []


def inside(index: Index, length: int) -> Expr:
    """Return whether 0 ≤ `index` < `length`, in one comparison."""
    return tirx.convert(index).astype("uint32") < tirx.convert(live(length)).astype("uint32")


def all_of(conditions: Sequence[Expr]) -> Expr:
    return tirx.all(*conditions) if conditions else tirx.const(True)


def provided(conditions: Sequence[Expr]) -> Any:
    return when(all_of(conditions)) if conditions else nullcontext()


@contextmanager
def pieces(first: Index, count: int, length: int) -> Iterator[tuple[Index, int]]:
    """Cover `count` indices from `first` in pieces that each lie wholly inside `length`.

    Gives a piece's distance from `first`, and its size. `first` is a multiple of `count`.
    """
    size = gcd(count, length)
    with unrolled(count // size) as number, when(first + number * size < live(length)):
        yield number * size, size


def filled(size: int, value: float | Expr) -> Buffer:
    array = registers(size)
    with unrolled(size) as index:
        store(array, index, value)
    return array


def shared(size: int, dtype: str = "float32") -> Buffer:
    """Allocate a block's shared memory. A launch does so once, here or in `shared_arrays`."""
    return tir.alloc_buffer([size], dtype, scope="shared.dyn", layout=None)


def shared_arrays(*arrays: tuple[int, str]) -> list[Buffer]:
    """Allocate it as several arrays of (size, dtype), each aligned for the widest access."""
    spans = [size * tvm.DataType(dtype).itemsize for size, dtype in arrays]
    *starts, total = accumulate((each + -each % _ALIGNMENT for each in spans), initial=0)
    memory = shared(total, "uint8")
    return [
        tir.decl_buffer(
            [size],
            dtype,
            tir.ptr_byte_offset(memory.data, start, dtype),
            scope="shared.dyn",
            layout=None,
        )
        for (size, dtype), start in zip(arrays, starts, strict=True)
    ]


def store(buffer: Buffer, index: Index, value: Expr) -> None:
    """Store `value`, converted to the buffer's type."""
    value = tirx.convert(value)
    # CUDA has no conversion from one narrow type to the other.
    value = value if str(value.ty.dtype) == str(buffer.ty.dtype) else widened(value)
    tir.buffer_store(buffer, value.astype(buffer.ty.dtype), [index])


def widened(value: Expr) -> Expr:
    """A narrow type is only a form of storage: all arithmetic on it is in float32."""
    return value.astype("float32") if str(value.ty.dtype) in NARROW else value


def barrier() -> None:
    tir.evaluate(tirx.op.tvm_storage_sync("shared"))

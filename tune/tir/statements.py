"""The TIR statements that templates for every kind of device, and the frontends' algorithms, write.

An `Index` is an integer, a `Size` or a TIR expression. It has 64 bits, or 32 inside a GPU's launch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from math import ceil, prod
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as tir

from fusetune.core.size import Size, live

Index = Any
Expr = Any
Buffer = Any
Loop = Callable[[Index], AbstractContextManager[Index]]
"""Writes a loop of so many steps, and gives the step."""

_IN_LAUNCH = ContextVar("whether a GPU's thread runs what is being written", default=False)


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def power_of_two_above(count: float) -> int:
    """Return the least one that is at least `count`."""
    return 1 << max(ceil(count) - 1, 0).bit_length()


@contextmanager
def in_launch() -> Iterator[None]:
    token = _IN_LAUNCH.set(True)
    try:
        yield
    finally:
        _IN_LAUNCH.reset(token)


def integer(value: Index) -> Expr:
    dtype = "int32" if _IN_LAUNCH.get() else "int64"
    return tirx.IntImm(dtype, value) if isinstance(value, int) else live(value)


def wide(value: Index) -> Expr:
    """Return it as TIR of 64 bits."""
    value = live(value)
    return tirx.IntImm("int64", value) if isinstance(value, int) else value.astype("int64")


def as_float(count: Index) -> Expr | float:
    return float(count) if isinstance(count, int) else live(count).astype("float32")


def known_or(count: Index, otherwise: int) -> int:
    """Return `count`, unless only a call knows it."""
    return count if isinstance(count, int) else otherwise


def let(value: Index) -> Index:
    """Compute `value` here, once."""
    return value if isinstance(value, int | Size) else tir.Bind(value)


def keep(value: Expr) -> Expr:
    """Like `let`, for long chains of arithmetic.

    TVM's analyser expands each bound name inside the next, which takes exponential time. It does
    not look through memory, and the compiler turns the memory back into a register.
    """
    lanes = value.ty.dtype.lanes
    cell = registers(lanes, str(value.ty.dtype).partition("x")[0])
    whole = tirx.Ramp(integer(0), integer(1), lanes) if lanes > 1 else integer(0)
    tir.buffer_store(cell, value, [whole])
    return tirx.BufferLoad(cell, [whole])


def unravel(index: Index, extents: Sequence[int]) -> list[Index]:
    """Split a row-major index into one index for each extent."""
    indices = []
    for extent in reversed(extents[1:]):
        indices.append(let(index % extent) if known_or(extent, 0) != 1 else 0)
        index = index // extent
    return [let(index), *reversed(indices)] if extents else []


@contextmanager
def serial(start: Index, stop: Index | None = None) -> Iterator[Index]:
    if stop is None:
        start, stop = 0, start
    with tir.serial(integer(start), integer(stop)) as index:
        yield index


@contextmanager
def unrolled(extent: int) -> Iterator[Index]:
    # A GPU's loops are left for NVRTC to unroll, so even one of a single step would be printed.
    if extent == 1 and _IN_LAUNCH.get():
        yield 0
        return
    with tir.unroll(integer(0), integer(extent)) as index:
        yield index


@contextmanager
def parallel(*extents: int) -> Iterator[list[Index]]:
    """Loop over a grid. Each of a CPU's threads takes one contiguous, equal run of it."""
    with tir.parallel(integer(0), integer(prod(extents))) as task:
        yield unravel(task, extents)


@contextmanager
def while_(condition: Expr) -> Iterator[None]:
    with tir.While(condition):
        yield


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with tir.If(condition), tir.Then():
        yield


def branches(condition: Expr) -> Iterator[bool]:
    """Write both sides of a branch, giving the condition's value on each."""
    with tir.If(condition):
        with tir.Then():
            yield True
        with tir.Else():
            yield False


def registers(size: int, dtype: str = "float32") -> Buffer:
    """Allocate a small array, which stays in registers if only constants index it."""
    if _IN_LAUNCH.get():
        return tir.alloc_buffer([size], dtype, scope="local", layout=None)
    # Without the annotation TVM takes even a "local" buffer from its workspace pool.
    on_stack = {"disable_lower_builtin": True}
    return tir.alloc_buffer([integer(size)], dtype, layout=None, annotations=on_stack)


def parameter(size: int, dtype: str = "float32") -> Buffer:
    """Declare the function's next argument, a flat buffer."""
    return tir.arg("buffer", tir.buffer([wide(size)], dtype, layout=None))


def define(write_body: Callable[[], None]) -> tirx.PrimFunc:
    """Return the function whose arguments and statements `write_body` declares."""
    with IRBuilder() as builder, tir.prim_func():
        tir.func_attr({"tirx.noalias": True, "fusetune.direct": True})
        write_body()
    return builder.get()

"""The TIR statements that templates for every kind of device write.

An `Index` is an integer, a `Size` or a TIR expression.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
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


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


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


def unravel(index: Index, extents: Sequence[int]) -> list[Index]:
    """Split a row-major index into one index for each extent."""
    indices = []
    for extent in reversed(extents[1:]):
        indices.append(let(index % extent) if known_or(extent, 0) != 1 else 0)
        index = index // extent
    return [let(index), *reversed(indices)] if extents else []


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


def parameter(size: int, dtype: str = "float32") -> Buffer:
    """Declare the function's next argument, a flat buffer."""
    return tir.arg("buffer", tir.buffer([wide(size)], dtype, layout=None))


def define(write_body: Callable[[], None]) -> tirx.PrimFunc:
    """Return the function whose arguments and statements `write_body` declares."""
    with IRBuilder() as builder, tir.prim_func():
        tir.func_attr({"tirx.noalias": True, "fusetune.direct": True})
        write_body()
    return builder.get()

"""Expressions that are the same for a scalar and for a vector."""

from collections.abc import Callable
from typing import Any

from tvm import tirx

Expr = Any
Let = Callable[[Expr], Expr]
"""Names a value, so that reading it twice costs nothing."""


def splat(value: Expr | float, lanes: int) -> Expr:
    scalar = tirx.FloatImm("float32", value) if isinstance(value, int | float) else value
    return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def lanes_of(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def number(value: float, like: Expr) -> Expr:
    """Return a float32 constant with as many lanes as `like`."""
    return splat(value, like.ty.dtype.lanes)


def converted(value: Expr, dtype: str) -> Expr:
    """Convert each lane to the scalar type `dtype`."""
    lanes = value.ty.dtype.lanes
    return value.astype(f"{dtype}x{lanes}" if lanes > 1 else dtype)


def clamped(x: Expr, low: Expr, high: Expr, let: Let) -> Expr:
    """Keep a NaN in `x`. Spelled so, each bound is one instruction on x86."""
    raised = let(tirx.Select(x < low, low, x))
    return tirx.Select(high < raised, high, raised)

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


def scalar_type(value: Expr) -> str:
    return str(value.ty.dtype).partition("x")[0]


def number(value: float, like: Expr) -> Expr:
    """Return a constant with as many lanes as `like`: a float64 if that is one, else a float32."""
    dtype = "float64" if scalar_type(like) == "float64" else "float32"
    return splat(tirx.FloatImm(dtype, value), like.ty.dtype.lanes)


def converted(value: Expr, dtype: str) -> Expr:
    """Convert each lane to the scalar type `dtype`."""
    lanes = value.ty.dtype.lanes
    return value.astype(f"{dtype}x{lanes}" if lanes > 1 else dtype)


def clamped(x: Expr, low: Expr, high: Expr, let: Let) -> Expr:
    """Keep a NaN in `x`. Spelled so, each bound is one instruction on x86."""
    raised = let(tirx.Select(x < low, low, x))
    return tirx.Select(high < raised, high, raised)

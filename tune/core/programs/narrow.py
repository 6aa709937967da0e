"""Floats of 16 bits, which are only a form of storage. A program knows bfloat16 as its bits."""

from __future__ import annotations

from fusetune.core.programs.arithmetic import apply, cast, number, select
from fusetune.core.programs.values import Value

_HALF_BITS, _QUIET_NAN = 16, 0x7FC0


def from_storage(stored: Value, dtype: str) -> Value:
    if dtype == "bfloat16":
        bits = apply("left_shift", cast(stored, "uint32"), _HALF_BITS)
        return Value.of("reinterpret", "float32", [bits])
    return cast(stored, "float32") if dtype == "float16" else stored


def to_storage(value: Value, dtype: str) -> Value:
    """It rounds to the nearest, and a tie to even."""
    if dtype != "bfloat16":
        return cast(value, dtype)
    wide = cast(value, "float32")
    bits = Value.of("reinterpret", "uint32", [wide])
    is_odd = apply("and", apply("right_shift", bits, _HALF_BITS), 1)
    raised = apply("add", bits, apply("add", is_odd, (1 << _HALF_BITS - 1) - 1))
    rounded = cast(apply("right_shift", raised, _HALF_BITS), "uint16")
    return select(apply("isnan", wide), number(_QUIET_NAN, "uint16"), rounded)

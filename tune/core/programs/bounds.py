"""The least and the greatest that an integer of a program can be. Either may be a formula."""

from __future__ import annotations

from functools import cache, lru_cache

import numpy as np

from fusetune.core.programs.values import AXIS_KINDS, Value, Whole
from fusetune.core.size import least, most

Bounds = tuple[Whole, Whole]


def is_at_most(a: Whole, b: Whole) -> bool:
    """Tell whether that is so at every size. Unlike `<=`, this never cuts a region."""
    return most(a - b) <= 0


def lower(a: Whole, b: Whole) -> Whole:
    """Return what is at most both."""
    return a if is_at_most(a, b) else b if is_at_most(b, a) else min(least(a), least(b))


def upper(a: Whole, b: Whole) -> Whole:
    return -lower(-a, -b)


@cache
def type_bounds(dtype: str) -> Bounds:
    return (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def fits(ends: Bounds, dtype: str) -> bool:
    low, high = type_bounds(dtype)
    return bool(low <= least(ends[0]) and most(ends[1]) <= high)


@lru_cache(1 << 14)
def bounds(value: Value) -> Bounds:
    """What may wrap around can be anything of its type."""
    found = _unwrapped(value)
    return found if found and fits(found, value.dtype) else type_bounds(value.dtype)


def linear_bounds(terms: dict[Value, Whole], constant: Whole) -> Bounds:
    low = high = constant
    for term, factor in terms.items():
        ends = [each * factor for each in bounds(term)]
        if least(factor) < 0:
            ends = ends[::-1] if most(factor) <= 0 else [lower(*ends), upper(*ends)]
        low, high = low + ends[0], high + ends[1]
    return low, high


def _unwrapped(value: Value) -> Bounds | None:
    if value.op in AXIS_KINDS:
        return 0, value.extent - 1
    if value.op in ("number", "linear"):
        return linear_bounds(*value.linear)
    if value.op == "cast" and not value.args[0].is_float:
        return bounds(value.args[0])
    if value.op not in ("select", "minimum", "maximum", "floor_divide", "floor_mod", "mod"):
        return None
    (low, high), (other_low, other_high) = map(bounds, value.args[-2:])
    if value.op == "select":
        return lower(low, other_low), upper(high, other_high)
    if value.op == "minimum":
        return lower(low, other_low), high if is_at_most(high, other_high) else other_high
    if value.op == "maximum":
        return low if is_at_most(other_low, low) else other_low, upper(high, other_high)
    if least(other_low) < 1:
        return None
    if value.op != "floor_divide":
        return (1 - other_high) * (value.op == "mod"), other_high - 1
    divisors = least(other_low), most(other_high)
    return min(least(low) // n for n in divisors), max(most(high) // n for n in divisors)

"""Searches along the last axis: in a sorted row, and for the extreme value so far."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from tvm import tirx

from fusetune.frontends.algebra import loops
from fusetune.frontends.algebra.loops import Variable, Vector, fixed
from fusetune.frontends.algebra.tensor import Tensor, emit_kernel, zeros
from fusetune.tir.sizes import formula
from fusetune.tir.statements import serial, while_


def _bisect(rows: Any, values: Any, *, length: int, right: bool) -> Any:
    size = formula(values.shape[0])
    per_row = size // (formula(rows.shape[0]) // length)

    def write(ordered: Vector, wanted: Vector, result: Vector) -> None:
        with loops.parallel(size) as i:
            start, low, high = fixed(i // per_row * length), Variable(0), Variable(length)
            with while_(low.value < high.value):
                middle = fixed((low.value + high.value) // 2)
                found = ordered[start + middle]
                is_before = fixed(found > wanted[i] if right else found >= wanted[i])
                high.value = tirx.Select(is_before, middle, high.value)
                low.value = tirx.Select(is_before, low.value, middle + 1)
            result[i] = low.value

    return loops.by_statements(write, [rows, values], [(size, "int64")])


def search_sorted(rows: Tensor, values: Tensor, *, right: bool) -> Tensor:
    """Return where each value would go in its row. A single row serves all. NaN goes last."""
    if not rows.size or not values.size:
        return zeros(values.shape, np.int64)
    length, flat = rows.shape[-1], values.relabelled(None).reshape([-1])
    places = emit_kernel("bisect", _bisect, rows.reshape([-1]), flat, length=length, right=right)
    places.below = length + 1
    return places.reshape(values.shape).relabelled(values.live)


def _running_extreme(x: Any, *, length: int, largest: bool, places: bool) -> Any:
    size = formula(x.shape[0])

    def write(source: Vector, result: Vector) -> None:
        with loops.parallel(size // length) as row:
            best = Variable(0)
            with serial(length) as i:
                old, new = source[row * length + best.value], source[row * length + i]
                wins = new >= old if largest else new <= old
                wins = tirx.Or(wins, tirx.isnan(new)) if "float" in str(x.dtype) else wins
                best.value = tirx.Select(wins, i, best.value)
                result[row * length + i] = (
                    best.value if places else source[row * length + best.value]
                )

    return loops.by_statements(write, [x], [(size, "int64" if places else str(x.dtype))])


def extreme_so_far(x: Tensor, *, largest: bool) -> list[Tensor]:
    """Return the extreme among each element and those before it, or a NaN, and its last place."""
    if not x.size:
        return [x, x.astype("int64")]
    flat = x.astype("int32" if x.dtype == "bool" else x.dtype).reshape([-1])
    attrs: dict[str, Any] = {"length": x.shape[-1], "largest": largest}
    values, places = (
        emit_kernel("running_extreme", _running_extreme, flat, **attrs, places=each)
        for each in (False, True)
    )
    places.below = x.shape[-1]
    return [values.astype(x.dtype).reshape(x.shape), places.reshape(x.shape)]


def _running_log_sum_exp(x: Any, *, length: int) -> Any:
    size = formula(x.shape[0])

    def write(source: Vector, result: Vector) -> None:
        with loops.parallel(size // length) as row:
            total = Variable(tirx.const(-math.inf, "float64"), "float64")
            with serial(length) as i:
                old, new = fixed(total.value), fixed(source[row * length + i].astype("float64"))
                # Two equal infinities have no difference.
                gap = tirx.Select(tirx.EQ(old, new), tirx.const(0, "float64"), tirx.abs(old - new))
                total.value = tirx.Select(old > new, old, new) + tirx.log1p(tirx.exp(-gap))
                result[row * length + i] = total.value

    return loops.by_statements(write, [x], [(size, str(x.dtype))])


def log_sum_exp_so_far(x: Tensor) -> Tensor:
    if not x.size:
        return x
    flat = x.reshape([-1])
    return emit_kernel("logcumsumexp", _running_log_sum_exp, flat, length=x.shape[-1]).reshape(
        x.shape
    )

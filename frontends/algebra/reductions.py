"""Reductions, and the places of extreme values."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from fusetune.core.region import are_fixed
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.lengths import filled
from fusetune.frontends.algebra.shapes import flip, squeeze
from fusetune.frontends.algebra.tensor import Tensor, emit, emit_kernel, tabled, tables_of


def reduce(op: str, x: Tensor, axes: Iterable[int] | None, keep: bool) -> Tensor:
    """`op` is `sum`, `prod`, `mean`, `max` or `min`. None stands for all axes, and [] for none."""
    chosen = sorted(range(x.rank) if axes is None else {*map(x.axis, axes)})
    count = math.prod(x.shape[axis] for axis in chosen)
    if x.live and x.live.axis in chosen:
        return _reduce_live(op, x, chosen, keep)
    if count == 1:
        return x if keep else squeeze(x, chosen)
    if x.dtype == "bool":
        return el.greater(reduce(op, x.astype("float32"), chosen, keep), 0)
    if op == "mean" and (not x.is_float or not count):
        return el.divide(reduce("sum", x, chosen, keep), count)
    tables = tables_of([x], [axis - x.rank for axis in chosen]) if are_fixed(count) else None
    if tables is None:
        return emit(getattr(relax.op, op)(x.expr, chosen, keep))
    options: dict[str, Any] = {"dtype": "float64" if x.is_float else x.dtype}
    if op in ("max", "min"):
        options = {"initial": identity(op, x.dtype)}
    folded = np.asarray(getattr(np, op)(tables[0], tuple(chosen), keepdims=keep, **options))
    shape = [1 if i in chosen else n for i, n in enumerate(x.shape) if keep or i not in chosen]
    return tabled(folded, shape, [x]).astype(x.dtype)


def identity(op: str, dtype: str) -> Any:
    if op in ("max", "min") and "int" in dtype:
        return np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min
    lowest = 0 if dtype == "bool" else -math.inf
    return {"sum": 0, "mean": 0, "prod": 1, "max": lowest, "min": math.inf}[op]


def _reduce_live(op: str, x: Tensor, axes: list[int], keep: bool) -> Tensor:
    """The padding is filled with what leaves the result as it is."""
    result = reduce("sum" if op == "mean" else op, filled(x, identity(op, x.dtype)), axes, keep)
    return el.divide(result, _count(x, axes)) if op == "mean" else result


def _count(x: Tensor, axes: list[int]) -> Tensor:
    """Return how many elements a reduction over `axes` takes in."""
    whole = math.prod(x.shape[axis] for axis in axes)
    if x.live and x.live.axis in axes:
        count: Tensor = x.live.count
        return (count * (whole // x.shape[x.live.axis])).astype(x.dtype)
    return x.like(whole)


def variance(x: Tensor, axes: Iterable[int] | None, keep: bool, correction: float = 0) -> Tensor:
    chosen = sorted(range(x.rank) if axes is None else {*map(x.axis, axes)})
    if x.dtype == "float32" and x.array is None and chosen and not x.live:
        biased = emit(relax.op.variance(x.expr, chosen, keep))
    else:
        biased = reduce("mean", el.square(x - reduce("mean", x, chosen, True)), chosen, keep)
    if not correction:
        return biased
    count = _count(x, chosen)
    return biased * count / el.maximum(count - correction, 0)


def log_sum_exp(x: Tensor, axes: Iterable[int] | None, keep: bool) -> Tensor:
    axes = None if axes is None else list(axes)
    largest = float(np.finfo(x.dtype).max)
    peak = el.clip(reduce("max", x, axes, True), -largest, largest)
    total = el.log(reduce("sum", el.exp(x - peak), axes, keep))
    return total + peak.reshape(total.shape)


def softmax(x: Tensor, axis: int, *, log: bool = False) -> Tensor:
    if x.rank == 0:
        return softmax(x.reshape([1]), axis, log=log).reshape([])
    op = relax.op.nn.log_softmax if log else relax.op.nn.softmax
    return emit(op(x.expr, x.axis(axis))) if x.size else x


def _arg_extremum(x: Any, *, axis: int, largest: bool) -> Any:
    """TVM's own passes over NaN, and gives -1 for a row of infinities."""
    is_float = "float" in str(x.dtype)

    def choose(old: Any, new: Any) -> tuple[Any, Any]:
        better = tirx.Or(old[0] < 0, new[1] > old[1] if largest else new[1] < old[1])
        if is_float:
            better = tirx.Or(better, tirx.And(tirx.isnan(new[1]), tirx.Not(tirx.isnan(old[1]))))
        return tirx.Select(better, new[0], old[0]), tirx.Select(better, new[1], old[1])

    first = te.comm_reducer(choose, lambda i, v: (tirx.const(-1, i), tirx.const(0, v)))
    k = te.reduce_axis((0, x.shape[axis]))
    shape = [1 if i == axis else size for i, size in enumerate(x.shape)]
    found, _ = te.compute(
        shape, lambda *i: first((k.var.astype("int64"), x(*i[:axis], k, *i[axis + 1 :])), axis=k)
    )
    return te.compute(shape, lambda *i: found(*i))


def arg_extremum(x: Tensor, axis: int, keep: bool, *, largest: bool, last: bool = False) -> Tensor:
    """Return where the first extreme value is, or the `last`. A NaN is the most extreme."""
    axis = x.axis(axis)
    if x.live and not last:
        whole = filled(x, identity("max" if largest else "min", x.dtype))
        found = arg_extremum(whole, axis, True, largest=largest)
        found = found if x.live.axis == axis else found.relabelled(x.live)
        return found if keep else squeeze(found, [axis])
    if last:
        return -arg_extremum(flip(x, [axis]), axis, keep, largest=largest) + (x.shape[axis] - 1)
    if x.array is not None:
        return Tensor((np.argmax if largest else np.argmin)(x.array, axis, keepdims=keep))
    x = x.astype("int32") if x.dtype == "bool" else x
    name = "argmax" if largest else "argmin"
    result = emit_kernel(name, _arg_extremum, x, axis=axis, largest=largest)
    result.below = x.shape[axis]
    return result if keep else squeeze(result, [axis])

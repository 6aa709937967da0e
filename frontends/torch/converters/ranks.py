"""ATen's operators that depend on the order of values: sorts, medians and searches."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra import indexing, shapes
from fusetune.frontends.algebra.algorithms import searches
from fusetune.frontends.algebra.algorithms.ordering import top_k
from fusetune.frontends.algebra.converters import Converter
from fusetune.frontends.algebra.lengths import length_of
from fusetune.frontends.algebra.reductions import arg_extremum, reduce
from fusetune.frontends.algebra.tensor import Tensor
from fusetune.frontends.torch.converters.node import Node, as_tensor, computed_in, with_an_axis


def _top_k(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, *, node: Node
) -> list[Tensor]:
    """Where no order is asked for, a sorted one serves."""
    results = top_k(with_an_axis(x), k, dim, largest=largest)
    return [each.reshape(node.shape) for each in results]


def _sort(
    x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None, node: Node
) -> list[Tensor]:
    return _top_k(x, with_an_axis(x).shape[dim], dim, descending, node=node)


def _rows(x: Tensor, dim: int) -> Tensor:
    return with_an_axis(x).move(dim, -1)


def _picked(rows: Tensor, places: Tensor) -> Tensor:
    """`places` are among the live entries, and carry any live axis that the result has."""
    whole = rows.relabelled(None)
    return indexing.gather(whole, indexing.along_axis(whole, places, -1))


def _in_order(rows: Tensor) -> list[Tensor]:
    return top_k(rows, rows.shape[-1], -1, largest=False)


def _kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False, *, node: Node) -> Any:
    least = top_k(_rows(x, dim), k, -1, largest=False)
    return [shapes.select(each, -1, k - 1).reshape(node.shape) for each in least]


def _median(
    skips_nan: bool, x: Tensor, dim: int, keepdim: bool = False, *, node: Node
) -> list[Tensor]:
    """Of two middle values, it is the lower. NaN is sorted last."""
    rows = _rows(x, dim)
    length = length_of(rows, -1)
    numbers = reduce("sum", el.equal(rows, rows).astype("int64"), [-1], True)
    count = el.where(el.greater(numbers, 0), numbers, length)
    place = el.floor_divide(el.maximum(count - 1, 0), 2)
    place = place if skips_nan else el.where(el.less(numbers, length), numbers, place)
    values, indices = (_picked(each, place) for each in _in_order(rows))
    if length.array is None and x.is_float:
        values = el.where(el.greater(length, 0), values, math.nan)
    return [values.reshape(node.shape), indices.reshape(node.shape)]


def _median_of_all(skips_nan: bool, x: Tensor, *, node: Node) -> Tensor:
    return _median(skips_nan, x.reshape([-1]), 0, node=node)[0]


def _mode(x: Tensor, dim: int = -1, keepdim: bool = False, *, node: Node) -> list[Tensor]:
    """Of the most frequent values it is the least, at its last place."""
    values, indices = _in_order(_rows(x, dim))
    keys = values.astype("int32") if x.dtype == "bool" else values
    starts, ends = (searches.search_sorted(keys, keys, right=side) for side in (False, True))
    last = _picked(ends, arg_extremum(ends - starts, -1, True, largest=True)) - 1
    return [_picked(each, last).reshape(node.shape) for each in (values, indices)]


def _extreme_so_far(largest: bool, x: Tensor, dim: int) -> list[Tensor]:
    found = searches.extreme_so_far(_rows(x, dim), largest=largest)
    return [each.move(-1, dim).reshape(x.shape) for each in found]


def _log_sum_exp_so_far(x: Tensor, dim: int) -> Tensor:
    return searches.log_sum_exp_so_far(_rows(x, dim)).move(-1, dim).reshape(x.shape)


def _search_sorted(
    rows: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
    node: Node,
) -> Tensor:
    dtype = computed_in(torch.result_type(*node.operands))
    rows = (_picked(rows, sorter) if sorter else rows).astype(dtype)
    places = searches.search_sorted(rows, as_tensor(values, dtype), right=right or side == "right")
    return places.astype(node.dtype)


def _bucketize(
    x: Any, edges: Tensor, *, out_int32: bool = False, right: bool = False, node: Node
) -> Tensor:
    return _search_sorted(edges, x, right=right, node=node)


def _histogram(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    """Without a range it takes that of the values, and widens one that is a point."""
    flat, first, last = x.reshape([-1]), x.like(low), x.like(high)
    if low == high:
        first, last = (reduce(op, flat, None, False) for op in ("min", "max"))
        margin = el.equal(first, last).astype(x.dtype)
        first, last = first - margin, last + margin
    is_inside = el.both(el.greater_equal(flat, first), el.less_equal(flat, last))
    places = el.where(is_inside, (flat - first) * bins / (last - first), 0).astype("int64")
    counts = Tensor(np.zeros(bins, np.int64))
    counts = indexing.scatter(
        counts, [el.minimum(places, bins - 1)], is_inside.astype("int64"), "add"
    )
    return counts.astype(x.dtype)


CONVERTERS: dict[str, Converter] = {
    "topk": _top_k,
    "sort": _sort,
    "kthvalue": _kth_value,
    "median.dim": partial(_median, False),
    "nanmedian.dim": partial(_median, True),
    "median.default": partial(_median_of_all, False),
    "nanmedian.default": partial(_median_of_all, True),
    "mode": _mode,
    "cummax": partial(_extreme_so_far, True),
    "cummin": partial(_extreme_so_far, False),
    "logcumsumexp": _log_sum_exp_so_far,
    "searchsorted": _search_sorted,
    "bucketize": _bucketize,
    "histc": _histogram,
}

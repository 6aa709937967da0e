"""ONNX's operators that keep as many entries as the values decide."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from fusetune.core.size import most
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.algorithms.distinct import distinct
from fusetune.frontends.algebra.algorithms.ordering import top_k
from fusetune.frontends.algebra.algorithms.scans import compress, true_positions
from fusetune.frontends.algebra.algorithms.suppression import non_maximum_suppression
from fusetune.frontends.algebra.converters import Converter
from fusetune.frontends.algebra.lengths import filled, length_of, with_length
from fusetune.frontends.algebra.live_shapes import (
    is_live_on,
    matched,
    require_at_most,
    require_range,
    reshaped,
    with_capacity,
)
from fusetune.frontends.algebra.shapes import chunks, concat, stack
from fusetune.frontends.algebra.symbols import as_count, bounds, entries
from fusetune.frontends.algebra.tensor import Tensor, iota


def _scalar(value: Tensor | None) -> Tensor | None:
    return value.reshape([]) if value and value.size else None


def _non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    overlap = _scalar(overlap) or scores.like(0)
    if overlap.array is not None and not 0 <= overlap.array <= 1:
        raise ValueError(f"its iou_threshold is {overlap.array}, and not from 0 to 1")
    if center_point_box and boxes.shape[-1:] == (4,):
        centres, sizes = chunks(boxes, 2, -1)
        boxes = concat([centres - sizes / 2, centres + sizes / 2], -1)
    boxes, scores = matched([boxes, scores])
    return non_maximum_suppression(boxes, scores, _scalar(most) or 0, overlap, _scalar(least_score))


def _non_zero(x: Tensor) -> Tensor:
    if x.array is not None:
        return Tensor(np.argwhere(np.atleast_1d(x.array)).T)
    places = true_positions(filled(x if x.dtype == "bool" else el.not_equal(x, 0), False))
    if x.rank < 2:
        return places.reshape([1, -1])
    strides = [prod(x.shape[axis + 1 :]) for axis in range(x.rank)]
    pairs = zip(strides, x.shape, strict=True)
    return stack([el.remainder(el.floor_divide(places, s), size) for s, size in pairs], 0)


def _compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    """The condition and the axis may differ in length. The shorter one counts."""
    x, axis = (reshaped(x, [-1]), 0) if axis is None else (x, x.axis(axis))
    if condition.rank != 1:
        raise ValueError(f"its condition has the shape {condition.shape}, and is not a vector")
    mask = with_capacity(filled(condition, False), 0, x.shape[axis])
    if is_live_on(x, axis):
        mask = el.both(mask, el.less(iota(mask.size), length_of(x, axis)))
    return compress(x, mask, axis)


def _unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Sequence[Tensor]:
    found = distinct(reshaped(x, [-1]) if axis is None else x, axis or 0, ascending=bool(sorted))
    return found.values, found.firsts, found.inverse, found.counts


def _top_k(
    x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Sequence[Tensor]:
    """Where no order is asked for, a sorted one serves."""
    (count,), size = entries(k), x.shape[x.axis(axis)]
    if count.formula is not None and not is_live_on(x, axis):
        return top_k(x, count.formula, axis, largest=bool(largest))
    require_range(count, 0, size + 1, "k")
    require_at_most(count, length_of(x, axis))
    capacity = min(size, bounds(count)[1], key=most)
    length = as_count(count, capacity)
    return [
        with_length(each, axis, length) for each in top_k(x, capacity, axis, largest=bool(largest))
    ]


CONVERTERS: dict[str, Converter] = {
    "NonMaxSuppression": _non_max_suppression,
    "NonZero": _non_zero,
    "Compress": _compress,
    "Unique": _unique,
    "TopK": _top_k,
}

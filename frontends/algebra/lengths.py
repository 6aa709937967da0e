"""Makes, fills and packs tensors with an axis whose length depends on the values. See live.py."""

from __future__ import annotations

from math import prod
from typing import Any

from tvm import te, tirx

from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.live import TWO_AXES, Live
from fusetune.frontends.algebra.tensor import Number, Tensor, emit_kernel, iota


def with_length(x: Tensor, axis: int, count: Tensor) -> Tensor:
    """Return `x`, of which only the first `count` entries along `axis` exist."""
    axis = x.axis(axis)
    if x.live and x.live.axis != axis:
        raise ValueError(TWO_AXES)
    if (number := count.formula) is not None:
        return x.relabelled(None).slice(axis, 0, number)
    if x.size and x.shape[axis] == 1:
        # After a reshape, an axis of capacity 1 could not be told from others of that size.
        x = x.relabelled(None).broadcast((*x.shape[:axis], 2, *x.shape[axis + 1 :]))
    return x.relabelled(Live(axis, count)) if x.size else x


def length_of(x: Tensor, axis: int) -> Tensor:
    """Return an axis's true length, as a scalar of int64."""
    if x.live and x.live.axis == x.axis(axis):
        count: Tensor = x.live.count
        return count
    return Tensor(x.shape[axis])


def filled(x: Tensor, value: Number) -> Tensor:
    """Return an ordinary tensor of the whole capacity, with `value` in the padding."""
    if x.live is None:
        return x
    places = iota(x.shape[x.live.axis]).reshape([-1, *[1] * (x.rank - 1 - x.live.axis)])
    return el.where(el.less(places, x.live.count), x.relabelled(None), value)


def _packed(x: Any, count: Any, *, outer: int, capacity: int, inner: int) -> Any:
    def element(i: Any) -> Any:
        row = tirx.min(tirx.max(count(), 1), capacity) * inner
        return x(tirx.min(i // row, outer - 1) * (capacity * inner) + i % row)

    return te.compute(x.shape, element)


def packed(x: Tensor) -> Tensor:
    """Return an ordinary tensor whose memory starts with the live part, in row-major order."""
    assert x.live is not None
    axis, whole = x.live.axis, x.relabelled(None)
    if (outer := prod(x.shape[:axis])) == 1:
        return whole
    flat, capacity, inner = whole.reshape([-1]), x.shape[axis], prod(x.shape[axis + 1 :])
    moved = emit_kernel(
        "pack", _packed, flat, x.live.count, outer=outer, capacity=capacity, inner=inner
    )
    return moved.reshape(x.shape)

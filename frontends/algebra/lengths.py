"""Makes, fills and packs tensors with an axis whose length depends on the values. See live.py."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
from tvm import te, tirx

from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.live import Live
from fusetune.frontends.algebra.tensor import Number, Tensor, emit_kernel


def with_length(x: Tensor, axis: int, count: Tensor) -> Tensor:
    """Return `x`, of which only the first `count` entries along `axis` exist."""
    return x.relabelled(Live(x.axis(axis), count)) if x.size else x


def filled(x: Tensor, value: Number) -> Tensor:
    """Return an ordinary tensor of the whole capacity, with `value` in the padding."""
    if x.live is None:
        return x
    places = np.arange(x.shape[x.live.axis]).reshape(-1, *[1] * (x.rank - 1 - x.live.axis))
    return el.where(el.less(Tensor(places), x.live.count), x.relabelled(None), value)


def _packed(x: Any, count: Any, *, outer: int, capacity: int, inner: int) -> Any:
    def element(i: Any) -> Any:
        row = tirx.max(count(), 1) * inner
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

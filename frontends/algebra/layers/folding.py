"""Adds overlapping windows back into one image."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from tvm import te, tirx

from fusetune.core.region import minimum
from fusetune.frontends.algebra.layers.windows import Window
from fusetune.frontends.algebra.tensor import Tensor, emit_kernel
from fusetune.tir.sizes import formula, variable


def col2im(columns: Tensor, windows: Sequence[Window]) -> Tensor:
    """Make [images, channels * taps, windows] into [images, channels, *lengths].

    Each of `windows`, of which there may be any number, describes one axis of the result.
    """
    taps, counts = [w.taps for w in windows], [w.count() for w in windows]
    if columns.rank != 3 or columns.shape[1] % prod(taps) or columns.shape[2] != prod(counts):
        raise ValueError(
            f"a tensor of shape {columns.shape} does not hold {prod(counts)} windows of {taps}"
        )
    outer = columns.shape[0], columns.shape[1] // prod(taps)
    if not columns.size or not all(w.length for w in windows):
        return columns.like(0).broadcast((*outer, *(w.length for w in windows)))
    live = columns.live if columns.live and columns.live.axis == 0 else None
    spread = (columns.relabelled(None) if live else columns).reshape([*outer, *taps, *counts])
    spread = spread.astype("int32") if columns.dtype == "bool" else spread
    result = emit_kernel("col2im", _col2im, spread, windows=[[*vars(w).values()] for w in windows])
    return result.astype(columns.dtype).relabelled(live)


def _col2im(x: Any, *, windows: Sequence[Sequence[int]]) -> Any:
    """Each result gathers its terms, by the taps or by the windows that can reach it."""
    axes = [Window(*each) for each in windows]
    terms = [te.reduce_axis((0, minimum(w.taps, -(-w.span // w.stride)))) for w in axes]

    def element(*i: Any) -> Any:
        taps, numbers, found = [], [], []
        for w, place, term in zip(axes, i[2:], terms, strict=True):
            at = place + w.before
            if formula(term.dom.extent) == w.taps:
                tap, number = term.var, (at - term.var * w.dilation) // w.stride
            else:
                tap = (at % w.stride + term.var * w.stride) // w.dilation
                number = at // w.stride - term.var
            taps.append(tirx.min(tap, w.taps - 1))
            numbers.append(tirx.max(tirx.min(number, w.count() - 1), 0))
            found.append(tirx.EQ(number * w.stride + tap * w.dilation, at))
            found += [tap < w.taps, number >= 0, number < w.count()]
        value = x(*i[:2], *taps, *numbers)
        return te.sum(tirx.Select(tirx.all(*found), value, tirx.const(0, x.dtype)), axis=terms)

    return te.compute([*x.shape[:2], *(variable(w.length) for w in axes)], element)

"""Reads an image at points that are known only at run time."""

from __future__ import annotations

import operator
from functools import reduce as fold
from typing import Any

from tvm import te, tirx

from fusetune.core.size import live
from fusetune.frontends.algebra.tensor import Tensor, emit_kernel
from fusetune.tir.sizes import formula

Expr = Any

_CUBIC = -0.75
_FAR = 2.0**30
"""A coordinate is kept within this, so that it converts to an integer."""


def sample_grid(x: Tensor, grid: Tensor, mode: str, padding: str, corners: bool) -> Tensor:
    """`grid` has a point from -1 to 1 for each result, with the image's last axis first."""
    if mode not in ("nearest", "linear", "cubic"):
        raise ValueError(f"the mode {mode!r} is not supported")
    if padding not in ("zeros", "border", "reflection"):
        raise ValueError(f"the padding mode {padding!r} is not supported")
    fits = (grid.rank, grid.shape[0], grid.shape[-1]) == (x.rank, x.shape[0], x.rank - 2)
    if not x.is_float or not fits:
        raise ValueError(f"a grid of shape {grid.shape} does not fit {x.dtype}{list(x.shape)}")
    return emit_kernel(
        "grid_sample", _sample, x, grid.astype(x.dtype), mode=mode, padding=padding, corners=corners
    )


def _like(value: Expr, number: Any) -> Expr:
    number = live(number)
    is_plain = isinstance(number, int | float)
    return tirx.const(number, value.ty.dtype) if is_plain else number.astype(value.ty.dtype)


def clamp(value: Expr, low: float, high: float) -> Expr:
    """NaN gives `low`, so that the result converts to an integer."""
    least, most = (_like(value, each) for each in (low, high))
    return tirx.Select(value > least, tirx.Select(value < most, value, most), least)


def _padded(at: Expr, length: int, padding: str, corners: bool) -> Expr:
    low, span = 0.0 if corners else -0.5, _like(at, length - corners)
    if padding == "reflection" and length > corners:
        turns = (at - low) / (2 * span)
        at = low + 2 * span * tirx.abs(turns - tirx.floor(turns + 0.5))
    return at if padding == "zeros" else clamp(at, 0, length - 1)


def _tap(point: Expr, tap: Expr, length: int, mode: str, padding: str, corners: bool) -> Expr:
    """Return where one tap of one axis reads, and its weight."""
    at = (point + 1) * (_like(point, length - corners) / 2) - (0 if corners else 0.5)
    at = clamp(at if mode == "cubic" else _padded(at, length, padding, corners), -_FAR, _FAR)
    if mode == "nearest":
        return tirx.nearbyint(at), tirx.const(1, at.ty.dtype)
    place = tirx.floor(at) + tap.astype(at.ty.dtype) - (1 if mode == "cubic" else 0)
    d = tirx.abs(at - place)
    if mode == "linear":
        return place, 1 - d
    near, far = ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1, _CUBIC * (d - 1) * (d - 2) * (d - 2)
    return _padded(place, length, padding, corners), tirx.Select(d <= 1, near, far)


def _sample(x: Any, grid: Any, *, mode: str, padding: str, corners: bool) -> Any:
    lengths, count = list(map(formula, x.shape[2:])), {"nearest": 1, "linear": 2, "cubic": 4}[mode]
    taps = [te.reduce_axis((0, count)) for _ in lengths]

    def element(*i: Any) -> Any:
        image, channel, *result = i
        indices, weights, inside = [], [], []
        for axis, (length, tap) in enumerate(zip(lengths, taps, strict=True)):
            point = grid(image, *result, len(lengths) - 1 - axis)
            place, weight = _tap(point, tap.var, length, mode, padding, corners)
            indices.append(clamp(tirx.floor(place + 0.5).astype("int64"), 0, length - 1))
            inside += [place > -0.5, place < _like(place, length) - 0.5]
            weights.append(weight)
        term = fold(operator.mul, weights, x(image, channel, *indices))
        return te.sum(tirx.Select(tirx.all(*inside), term, tirx.const(0, x.dtype)), axis=taps)

    return te.compute([*x.shape[:2], *grid.shape[1:-1]], element)

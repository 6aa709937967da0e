"""ONNX's operators that read or take sizes, any of which may be the length of a live axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from fusetune.core.region import maximum, minimum
from fusetune.core.size import most
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra import live_shapes, shapes
from fusetune.frontends.algebra.converters import Converter, integer, integers, known
from fusetune.frontends.algebra.lengths import length_of, with_length
from fusetune.frontends.algebra.live_shapes import (
    is_live_on,
    require_equal,
    require_range,
    reshaped,
    sliced,
)
from fusetune.frontends.algebra.symbols import (
    are_equal,
    as_count,
    bounds,
    capacity_for,
    entries,
    settled,
)
from fusetune.frontends.algebra.tensor import MOST_ELEMENTS, Tensor, iota
from fusetune.frontends.onnx.converters.node import Node
from fusetune.frontends.onnx.precision import like
from fusetune.operators.shapes import broadcast_shapes


def _capacity(size: Tensor, what: str) -> int:
    """A size that depends on the inputs needs a limit, as the length of a live axis has."""
    capacity = capacity_for(size)
    return capacity if most(capacity) <= MOST_ELEMENTS else integer(size, what)


def _is_live(size: Tensor) -> bool:
    return size.formula is None


def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    if not (axes := range(x.rank)[start:end]):
        return Tensor(np.zeros(0, np.int64))
    if not x.live:
        return Tensor([x.shape[axis] for axis in axes])
    return shapes.stack([length_of(x, axis) for axis in axes], 0)


def _size(x: Tensor) -> Tensor:
    return x.live.count * (x.size // x.shape[x.live.axis]) if x.live else Tensor(x.size)


def _expand(x: Tensor, shape: Tensor) -> Tensor:
    sizes = entries(shape)
    sizes = [*[Tensor(1)] * (x.rank - len(sizes)), *sizes]
    x = x.reshape([*[1] * (len(sizes) - x.rank), *x.shape])
    made = {i: n for i, n in enumerate(sizes) if _is_live(n) and x.shape[i] == 1}
    for axis, size in enumerate(sizes):
        if _is_live(size) and axis not in made:
            # A size of 1 leaves the axis as it is, and any other must be the axis's own.
            own = length_of(x, axis)
            if not are_equal(size, own):
                require_equal(el.where(el.equal(size, 1), own, size), own)
            sizes[axis] = Tensor(1)
    x = x.broadcast(broadcast_shapes(x.shape, tuple(_capacity(n, "shape") for n in sizes)))
    for axis, size in made.items():
        x = with_length(x, axis, as_count(size, x.shape[axis]))
    return x


def _constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    value = value or Tensor(np.float32(0))
    return like(_expand(value.reshape([]), shape), value)


def _tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = entries(repeats)
    if len(counts) != x.rank:
        raise ValueError(f"it has {len(counts)} repeats for {x.rank} axes")
    tiled = shapes.tile(x, [_capacity(each, "repeats") for each in counts])
    for axis, count in enumerate(counts):
        if _is_live(count):
            tiled = with_length(tiled, axis, as_count(count * x.shape[axis], tiled.shape[axis]))
    return tiled


def _range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    if not (step := known(delta, "range").item()):
        raise ValueError("its step is 0")
    if start.is_float:
        first, last = [each.astype("float64").reshape([]) for each in (start, limit)]
        count = maximum(integer(el.ceil((last - first) / step), "range"), 0)
        values: Tensor = first + iota(count, "float64") * step
        return values.astype(start.dtype)
    (first,), (last,) = entries(start), entries(limit)
    span = last - first if step > 0 else first - last
    length = settled(span if abs(step) == 1 else el.floor_divide(span + (abs(step) - 1), abs(step)))
    capacity = maximum(_capacity(length, "range"), 0)
    values = (first + iota(capacity) * step).astype(start.dtype)
    return with_length(values, 0, as_count(length, capacity))


def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    if x.live is None:
        sizes = integers(shape, "shape")
        return x.reshape([n if n or allowzero else x.shape[x.axis(i)] for i, n in enumerate(sizes)])
    given = [
        length_of(x, i) if not allowzero and bounds(n) == (0, 0) else n
        for i, n in enumerate(entries(shape))
    ]
    if not (unknown := [i for i, n in enumerate(given) if _is_live(n)]):
        return reshaped(x, [integer(n, "shape") for n in given])
    axis = unknown[0]
    sizes = [1 if i == axis else integer(n, "shape") for i, n in enumerate(given)]
    if -1 in sizes:
        capacity = x.shape[x.live.axis]
        factor = bounds(given[axis])[1] // most(capacity)
        factor = (
            factor
            if 0 < factor < most(x.size) and are_equal(given[axis], x.live.count * factor)
            else 1
        )
        sizes[sizes.index(-1)] = x.size // (capacity * factor * -math.prod(sizes))
    result = reshaped(x, [*sizes[:axis], -1, *sizes[axis + 1 :]])
    require_equal(length_of(result, axis), given[axis])
    return result


def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    first = axis if axis == x.rank else x.axis(axis)
    sizes = [math.prod(x.shape[:first]), math.prod(x.shape[first:])]
    if x.live:
        sizes[x.live.axis >= first] = -1
    return reshaped(x, sizes)


def _squeeze(x: Tensor, axes: Any = None) -> Tensor:
    chosen = None if axes is None else integers(axes, "axes") or None
    is_pinned = any(is_live_on(x, axis) for axis in chosen or ())
    return shapes.squeeze(live_shapes.pinned(x, 1) if is_pinned else x, chosen)


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    firsts, lasts = entries(starts), entries(ends)
    chosen = range(len(firsts)) if axes is None else integers(axes, "axes")
    strides = [1] * len(firsts) if steps is None else integers(steps, "steps")
    for axis, start, stop, step in zip(chosen, firsts, lasts, strides, strict=True):
        x = sliced(x, axis, start, stop, step)
    return x


def _split(
    x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int = 0, node: Node
) -> Sequence[Tensor]:
    if split is not None and (sizes := entries(split)):
        if not is_live_on(x, axis) and all(not _is_live(each) for each in sizes):
            return tuple(shapes.split(x, integers(split, "split"), axis))
        edges = [Tensor(0), *map(settled, accumulate(sizes))]
        require_equal(edges[-1], length_of(x, axis))
        return tuple(sliced(x, axis, *pair, 1) for pair in pairwise(edges))
    count = num_outputs or len(node.outputs)
    size = el.floor_divide(length_of(x, axis) + (count - 1), count)
    return tuple(sliced(x, axis, settled(size * i), size * (i + 1), 1) for i in range(count))


def _border(x: Tensor, axis: int, width: Tensor, value: Tensor) -> Tensor:
    capacity = _capacity(width, "pads")
    require_range(width, 0, maximum(capacity, 0) + 1, "pads")
    block = value.broadcast((*x.shape[:axis], capacity, *x.shape[axis + 1 :]))
    return with_length(block, axis, as_count(width, capacity))


def _pad(
    x: Tensor,
    pads: Any,
    value: Any = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    sides, widths = entries(pads), [(0, 0)] * x.rank
    is_missing = value is None or (isinstance(value, Tensor) and not value.size)
    value = x.like(0 if is_missing else value).astype(x.dtype).reshape([])
    chosen = range(x.rank) if axes is None else integers(axes, "axes")
    for axis, *pair in zip(
        map(x.axis, chosen), sides[: len(chosen)], sides[len(chosen) :], strict=True
    ):
        if mode == "constant" and (is_live_on(x, axis) or any(_is_live(n) for n in pair)):
            before, after = (_border(x, axis, width, value) for width in pair)
            x = live_shapes.joined([before, x, after], axis)
        else:
            widths[axis] = integer(pair[0], "pads"), integer(pair[1], "pads")
    # ONNX crops first, and reflects or wraps only what is left.
    x = shapes.pad(x, [(minimum(a, 0), minimum(b, 0)) for a, b in widths])
    return shapes.pad(x, [(maximum(a, 0), maximum(b, 0)) for a, b in widths], mode, value)


CONVERTERS: dict[str, Converter] = {
    "Shape": _shape,
    "Size": _size,
    "Expand": _expand,
    "ConstantOfShape": _constant_of_shape,
    "Tile": _tile,
    "Range": _range,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
    "Concat": lambda *xs, axis: live_shapes.joined(xs, axis),
}

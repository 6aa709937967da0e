"""Reshapes, joins and slices that change a live axis, or make one. See live.py."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import prod

import numpy as np

from fusetune.core.region import is_within, maximum
from fusetune.core.size import least, most
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.indexing import look_up
from fusetune.frontends.algebra.lengths import length_of, packed, with_length
from fusetune.frontends.algebra.shapes import concat, pad
from fusetune.frontends.algebra.symbols import are_equal, as_count, bounds, is_at_most, settled
from fusetune.frontends.algebra.tensor import MOST_ELEMENTS, Requirement, Tensor, iota
from fusetune.frontends.algebra.trace import CURRENT


def require_range(value: Tensor, low: int, high: int, what: str) -> None:
    """Make it an error of the call if a scalar is outside [low, high)."""
    number = value.formula
    lowest, highest = bounds(value) if number is None else (number, number)
    if is_within(lowest, low, high) and is_within(highest, low, high):
        return
    if number is not None or highest < least(low) or lowest >= most(high):
        raise ValueError(f"its {what} must be from {low} to {high - 1}")
    trace = CURRENT.get()
    trace.requirements.append(Requirement(value, low, high, f"the {what} of {trace.label}"))


def require_equal(length: Tensor, wanted: Tensor | int) -> None:
    require_range(length - wanted, 0, 1, "differences between the true and the needed lengths")


def require_at_most(count: Tensor, length: Tensor) -> None:
    if not is_at_most(count, length):
        require_range(length - count, 0, MOST_ELEMENTS + 1, "numbers of entries to spare")


def with_capacity(x: Tensor, axis: int, capacity: int) -> Tensor:
    """Return an ordinary tensor that is cut, or padded with zeros, to `capacity` along `axis`."""
    widths = [(0, (capacity - size) * (i == axis)) for i, size in enumerate(x.shape)]
    return pad(x.relabelled(None) if is_live_on(x, axis) else x, widths)


def is_live_on(x: Tensor, axis: int) -> bool:
    return x.live is not None and x.live.axis == x.axis(axis)


def pinned(x: Tensor, length: int) -> Tensor:
    """Give the live axis a fixed length. Any other is an error of the call."""
    assert x.live is not None
    require_equal(x.live.count, length)
    return with_capacity(x, x.live.axis, length)


def matched(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Give one capacity to live axes that must have one length."""
    capacity = max((x.shape[x.live.axis] for x in tensors if x.live), key=most, default=0)
    return [
        with_capacity(x, x.live.axis, capacity).relabelled(x.live)
        if x.live and x.shape[x.live.axis] != capacity
        else x
        for x in tensors
    ]


def reshaped(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """Like `Tensor.reshape`. The size -1 takes up a live axis, whatever it is merged with."""
    if (live := x.live) is None:
        return x.reshape(sizes)
    each = x.size // x.shape[live.axis]
    if -1 not in sizes:
        return pinned(x, prod(sizes) // each).reshape(sizes)
    axis = list(sizes).index(-1)
    outer, inner = prod(sizes[:axis]), prod(sizes[axis + 1 :])
    if any(n < 1 for n in (*sizes[:axis], *sizes[axis + 1 :])):
        raise ValueError(f"a tensor of shape {x.shape} cannot take the shape {tuple(sizes)}")
    if each % (outer * inner):
        require_equal(el.remainder(live.count * each, outer * inner), 0)
        count = el.floor_divide(live.count * each, outer * inner)
    else:
        count = live.count if each == outer * inner else live.count * (each // (outer * inner))
    capacity = -(-x.size // (outer * inner))
    if outer == prod(x.shape[: live.axis]):
        rows = x.relabelled(None).reshape([outer, -1])
    elif outer == 1:
        rows = packed(x).reshape([1, -1])
    else:
        starts = iota(outer).reshape([-1, 1]) * inner * count
        places = starts + iota(capacity * inner)
        rows = look_up(packed(x).reshape([-1]), places, 0, "clip")
    whole = with_capacity(rows, 1, capacity * inner)
    return with_length(whole.reshape([*sizes[:axis], capacity, *sizes[axis + 1 :]]), axis, count)


def joined(pieces: Sequence[Tensor], axis: int) -> Tensor:
    """Like `concat`. Along a live axis, each piece follows the live part of the one before."""
    if not any(is_live_on(each, axis) for each in pieces):
        return concat(matched(pieces), axis)
    if len(pieces := [each for each in pieces if each.size]) == 1:
        return pieces[0]
    whole = concat([x.relabelled(None) if is_live_on(x, axis) else x for x in pieces], axis)
    sources = places = iota(whole.shape[axis])
    end = length_of(pieces[0], axis)
    for before, piece in pairwise(pieces):
        gap = -length_of(before, axis) + before.shape[axis]
        sources = sources + el.where(el.greater_equal(places, end), gap, 0)
        end = end + length_of(piece, axis)
    return with_length(look_up(whole, sources, axis, "clip"), axis, as_count(end, places.size))


def sliced(x: Tensor, axis: int, start: Tensor, stop: Tensor, step: int) -> Tensor:
    """Slice between scalars that may be known only at run time. Negative ones count from the end.

    Where they are a fixed distance apart, the result has a fixed length, and a window that leaves
    the axis is an error of the call. Otherwise they are clamped as in ONNX, and the axis is live.
    """
    axis, size = x.axis(axis), x.shape[x.axis(axis)]
    if not step:
        raise ValueError("its step is 0")
    if not is_live_on(x, axis):
        if None not in (ends := (start.formula, stop.formula)):
            # Going backwards from before the first element, ONNX starts at that one, unlike Python.
            return x.slice(axis, maximum(ends[0], -size) if step < 0 else ends[0], ends[1], step)
        low, high = bounds(stop - start) if ends == (None, None) else (0, 1)
        if low == high and 0 < low <= least(size) and step > 0:
            first = el.where(el.less(stop, 0), start + size, start)
            require_range(first, 0, size - low + 1, "starts")
            return look_up(x, first + Tensor(np.arange(0, low, step)), axis, "clip")
    length, is_back = length_of(x, axis), step < 0
    if step == 1 and bounds(start) == (0, 0) and bounds(stop)[0] >= most(size):
        return x

    def clamped(bound: Tensor, low: int) -> Tensor:
        # The limit keeps an end of 2⁶³ - 1 from overflowing in what follows.
        bound = (
            settled(el.clip(bound, -most(size) - 1, most(size)))
            if bound.array is not None
            else bound
        )
        bound = el.where(settled(el.less(bound, 0)), bound + length, bound)
        return settled(el.clip(bound, low, length - int(is_back)))

    first, last = clamped(start, 0), clamped(stop, -is_back)
    span, stride = first - last if is_back else last - first, min(abs(step), most(size) + 1)
    count = el.maximum(el.floor_divide(span + (stride - 1), stride) if stride > 1 else span, 0)
    capacity = min(-(-size // stride), bounds(count)[1], key=most)
    whole = x.relabelled(None) if is_live_on(x, axis) else x
    places = first + iota(capacity) * (-stride if is_back else stride)
    return with_length(look_up(whole, places, axis, "clip"), axis, as_count(count, capacity))


def indexable(data: Tensor, coordinates: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return `data` as an ordinary tensor, if `coordinates` index its live axis, and them for it.

    A constant coordinate, which spans a capacity, comes to have the live axis of the others.
    """
    coordinates, live = matched(coordinates), data.live
    if live is None or live.axis >= len(coordinates):
        return data, coordinates
    at, size = coordinates[live.axis].astype("int64"), data.shape[live.axis]
    if at.live is None and (other := next((each for each in coordinates if each.live), None)):
        at = at.broadcast(other.shape).relabelled(other.live)
    at = el.where(el.less(at, 0), at + live.count, at)
    # An index outside the live part is made one that the whole axis lacks too.
    is_inside = el.both(el.greater_equal(at, 0), el.less(at, live.count))
    coordinates[live.axis] = el.where(is_inside, at, size)
    return data.relabelled(None), coordinates


def chosen(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Return `a` if a scalar holds, or else `b`. An axis on which they differ becomes live."""
    if a.array is not None and b.array is not None and np.array_equal(a.array, b.array):
        return a
    axes = {i for i, (m, n) in enumerate(zip(a.shape, b.shape, strict=False)) if m != n}
    axes |= {each.live.axis for each in (a, b) if each.live}
    if a.rank != b.rank or len(axes) > 1:
        raise ValueError(
            f"a value of the inputs chooses between the shapes {a.shape} and {b.shape}, which "
            "differ on more than one axis; make its condition a constant"
        )
    if not axes:
        return el.where(condition, a, b)
    (axis,) = axes
    capacity, (m, n) = maximum(a.shape[axis], b.shape[axis]), (length_of(x, axis) for x in (a, b))
    whole = el.where(condition, *(with_capacity(each, axis, capacity) for each in (a, b)))
    return with_length(whole, axis, m if are_equal(m, n) else el.where(condition, m, n))

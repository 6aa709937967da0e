"""The sizes of the operators that make, cut, join and rearrange tensors."""

from __future__ import annotations

import operator
from dataclasses import replace
from functools import partial
from functools import reduce as fold
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from fusetune.core.region import Whole
from fusetune.frontends.onnx.sizes.scalars import REDUCTIONS, on_elements, tabled, whole
from fusetune.frontends.onnx.sizes.values import (
    Length,
    Open,
    Rule,
    Sized,
    Step,
    applied,
    are_fixed,
    holding,
    is_small,
    product,
    total,
)


def reshaped(x: Sized, shape: Any) -> Sized:
    return x.moved(shape, lambda a: a.reshape(shape))


def _reshape(step: Step, x: Sized, shape: Sized, allowzero: int = 0) -> Sized:
    sizes = step.entries(shape)
    for axis, size in enumerate(sizes):
        if not isinstance(size, Open) and not step.region.holds(operator.gt, size, 0):
            size = step.pinned(size)
            sizes[axis] = size if size or allowzero else x.shape[axis]
    if -1 in sizes:
        axis, rest = sizes.index(-1), product([each for each in sizes if each != -1])
        is_open = isinstance(rest, Open)
        sizes[axis] = (
            Open() if is_open else applied(lambda n: step.region.quotient(n, rest), x.size)
        )
    step.require(operator.eq, product(sizes), x.size, "cannot give its operand that shape")
    return reshaped(x, sizes)


def squeeze(step: Step, x: Sized, axes: Any = None) -> Sized:
    dropped = [axis % x.rank for axis in step.fixed(axes)] or [
        axis
        for axis, length in enumerate(x.shape)
        if not isinstance(length, Open) and step.region.holds(operator.eq, length, 1)
    ]
    for axis in dropped:
        step.require(operator.eq, x.shape[axis], 1, "drops an axis whose length is not 1")
    return reshaped(x, [n for axis, n in enumerate(x.shape) if axis not in dropped])


def unsqueeze(step: Step, x: Sized, axes: Any) -> Sized:
    added, lengths = step.fixed(axes), iter(x.shape)
    rank = x.rank + len(added)
    return reshaped(x, [1 if {i, i - rank} & {*added} else next(lengths) for i in range(rank)])


def _transpose(step: Step, x: Sized, perm: Any = ()) -> Sized:
    order = perm or range(x.rank)[::-1]
    return x.moved([x.shape[axis] for axis in order], lambda a: a.transpose(order))


def _expand(step: Step, x: Sized, shape: Sized) -> Sized:
    lengths = step.broadcast(x.shape, step.entries(shape))
    return x.moved(lengths, lambda a: np.broadcast_to(a, lengths))


def _constant_of_shape(step: Step, shape: Sized, value: Sized | None = None) -> Sized:
    value = reshaped(value or holding(0, "float32"), ())
    return replace(_expand(step, value, shape), line=(step.entries(value)[0], 0))


def _tile(step: Step, x: Sized, repeats: Sized) -> Sized:
    counts = step.entries(repeats)
    lengths = list(map(product, zip(x.shape, counts, strict=True)))
    return x.moved(lengths, lambda a: np.tile(a, counts))


def _range(step: Step, start: Sized, limit: Sized, delta: Sized, **_: Any) -> Sized:
    first, last, stride = (step.entries(each)[0] for each in (start, limit, delta))
    step.extents.difference_update((start, delta))
    if any(isinstance(each, Open) for each in (first, last, stride)):
        step.extents.update((start, delta))
        return start.shaped([last if (first, stride) == (0, 1) else Open()])
    if "float" in start.dtype:
        counts = tabled(step, lambda a, b, d: np.ceil((b - a) / d), "float64", first, last, stride)
        return start.shaped([step.region.maximum(whole(step, counts), 0)])
    count = _count(step, first, last, stride)
    if is_small([count]):
        return holding([first + i * stride for i in range(count)], start.dtype)
    return replace(start.shaped([count]), line=(first, stride))


def _on_line(x: Sized, places: Any) -> Sized | None:
    """Exporters take a size from the end of a range of positions."""
    if x.line is None or not x.is_constant or x.rank != 1 or "int" not in x.dtype:
        return None
    first, stride = x.line
    return holding(np.frompyfunc(lambda place: first + place * stride, 1, 1)(places), x.dtype)


def _count(step: Step, first: Whole, last: Whole, stride: Whole) -> Whole:
    if not step.region.holds(operator.gt, stride, 0):
        first, last, stride = last, first, -stride
    return step.region.maximum(step.region.quotient(last - first + stride - 1, stride), 0)


def sliced(step: Step, x: Sized, axis: int, start: Length, stop: Length, stride: Whole) -> Sized:
    region, length = step.region, x.shape[axis]
    if any(isinstance(each, Open) for each in (length, start, stop)):
        # Its capacity is what the axis, or a bound that counts from its start, leaves room for.
        room, end = (each.capacity if isinstance(each, Open) else each for each in (length, stop))
        if None not in (room, end) and start == 0 and region.holds(operator.ge, end, 0):
            return x.with_length(axis, Open(_count(step, 0, region.minimum(room, end), stride)))
        return x.with_length(axis, Open(room if stride == 1 else None))
    is_back = region.holds(operator.lt, stride, 0)

    def clamped(bound: Whole, lowest: int) -> Whole:
        bound = bound + length if region.holds(operator.lt, bound, 0) else bound
        return region.note(region.minimum(region.maximum(bound, lowest), length - is_back))

    first, last = clamped(start, 0), clamped(stop, -is_back)
    count = _count(step, first, last, region.note(stride))
    result = x.with_length(axis, count)
    if is_small([count]) and (found := _on_line(x, [first + i * stride for i in range(count)])):
        return found
    if not are_fixed(first):
        step.moving.add(axis % x.rank)
    if x.values is None or not is_small(result.shape) or not are_fixed(first):
        return result
    places = first + np.arange(count) * step.pinned(stride)
    return x.moved(result.shape, lambda a: a.take(places, axis))


def _slice(
    step: Step, x: Sized, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Any:
    firsts, lasts = step.entries(starts), step.entries(ends)
    chosen, strides = (
        step.fixed(axes) or range(len(firsts)),
        step.entries(steps) or [1] * len(firsts),
    )
    for own in zip(chosen, firsts, lasts, strides, strict=True):
        x = sliced(step, x, *own)
    return x


def split_into(step: Step, x: Sized, split: Any = None, axis: int = 0, **_: Any) -> Any:
    if sizes := step.entries(split):
        step.same(total(*sizes), x.shape[axis])
    else:
        sizes = [applied(lambda n: -(-n // step.outputs), x.shape[axis])] * step.outputs
    edges = pairwise(accumulate(sizes, total, initial=0))
    return tuple(sliced(step, x, axis, *pair, 1) for pair in edges)


def concat(step: Step, *pieces: Sized, axis: int) -> Sized:
    pieces = tuple(each for each in pieces if 0 not in each.shape) or pieces
    columns = enumerate(zip(*(each.shape for each in pieces), strict=True))
    shape = [total(*c) if i == axis % pieces[0].rank else fold(step.same, c) for i, c in columns]
    if not is_small(shape) or all(each.values is None for each in pieces):
        return pieces[0].shaped(shape)
    if any(each.values is None and each.is_constant for each in pieces):
        return pieces[0].shaped(shape)
    arrays = [
        np.full(each.shape, Open()) if each.values is None else each.values.astype(object)
        for each in pieces
    ]
    return holding(np.concatenate(arrays, axis), pieces[0].dtype)


def _pad(
    step: Step, x: Sized, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant"
) -> Sized:
    sides, chosen, region = step.entries(pads), step.fixed(axes) or range(x.rank), step.region
    for axis, *pair in zip(chosen, sides[: len(chosen)], sides[len(chosen) :], strict=True):
        if pair != [0, 0] and not any(isinstance(n, Open) for n in (*pair, x.shape[axis])):
            kept = x.shape[axis] + sum(region.note(region.minimum(each, 0)) for each in pair)
            step.require(operator.ge, kept, 0, "crops more than its operand has")
            region.length(kept)
            widths = [region.note(region.maximum(each, 0)) for each in pair]
            if not are_fixed(*widths) or (mode != "constant" and not are_fixed(kept)):
                step.moving.add(axis % x.rank)
            for each in pair if mode == "reflect" else ():
                step.require(operator.lt, each, kept, "reflects more than its operand has")
        x = x.with_length(axis, total(x.shape[axis], *pair))
    return x.shaped(x.shape)


def _gather(step: Step, x: Sized, indices: Sized, axis: int = 0) -> Sized:
    axis, length = axis % x.rank, x.shape[axis]
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if indices.values is None or not indices.is_constant or isinstance(length, Open):
        return x.shaped(shape)
    places = indices.values

    def from_start(place: Whole) -> Whole:
        step.require(operator.lt, place, length, "has an index outside its axis")
        step.require(operator.ge, place, -length, "has an index outside its axis")
        return step.region.note(
            place + length if step.region.holds(operator.lt, place, 0) else place
        )

    is_many = indices.is_fixed and not is_small(places.shape)
    own = list(
        map(
            from_start,
            [int(places.min()), int(places.max())] if is_many else places.ravel().tolist(),
        )
    )
    if not is_many and (found := _on_line(x, np.array(own, object).reshape(places.shape))):
        return found
    if not are_fixed(*own):
        step.moving.add(axis)
    if indices.is_fixed:
        return x.moved(shape, lambda a: a.take(places, axis))
    if indices.size == 1 and not x.is_constant:
        step.extents.add(indices)
    return x.shaped(shape)


def _reduce(
    op: str,
    step: Step,
    x: Sized,
    axes: Any = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Sized:
    chosen = [a % x.rank for a in step.fixed(axes)] or range(0 if noop_with_empty_axes else x.rank)
    shape = [1 if i in chosen else n for i, n in enumerate(x.shape) if keepdims or i not in chosen]
    if op in ("ReduceMin", "ReduceMax") and chosen and x.is_constant:
        x = _on_line(x, [0, x.size - 1]) or x
    if op not in REDUCTIONS or x.values is None or not x.size:
        return x.shaped(shape)
    rows = np.moveaxis(x.values, chosen, range(-len(chosen), 0)).reshape(product(shape), -1)
    results = [on_elements(REDUCTIONS[op], step, x.dtype, *row) for row in rows.tolist()]
    return reshaped(holding(results, x.dtype), shape)


def _depth_to_space(step: Step, x: Sized, blocksize: int, **_: Any) -> Sized:
    images, channels, *sides = x.shape
    return x.shaped([images, channels // blocksize**2, *(each * blocksize for each in sides)])


def _space_to_depth(step: Step, x: Sized, blocksize: int, **_: Any) -> Sized:
    images, channels, *sides = x.shape
    for each in sides:
        step.require(operator.eq, each % blocksize, 0, "has no whole number of blocks")
    return x.shaped([images, channels * blocksize**2, *(each // blocksize for each in sides)])


def _one_hot(step: Step, indices: Sized, depth: Sized, values: Sized, axis: int = -1) -> Sized:
    count = whole(step, step.entries(depth)[0])
    return values.shaped(unsqueeze(step, indices, [axis]).with_length(axis, count).shape)


def _gather_nd(step: Step, x: Sized, indices: Sized, batch_dims: int = 0) -> Sized:
    return x.shaped([*indices.shape[:-1], *x.shape[batch_dims + step.pinned(indices.shape[-1]) :]])


def _scatter_nd(step: Step, x: Sized, indices: Sized, updates: Sized, **how: Any) -> Sized:
    """Exporters write `shape[i] = n` so."""
    is_followed = x.values is not None and updates.values is not None and indices.is_fixed
    if not is_followed or how.get("reduction", "none") != "none":
        return x.shaped(x.shape)
    values = np.array(x.values, object)
    values[tuple(np.moveaxis(np.asarray(indices.values), -1, 0))] = updates.values
    return holding(values, x.dtype)


_REDUCED = ("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")

RULES: dict[str, Rule] = {
    "Shape": lambda step, x, start=0, end=None: holding(x.shape[start:end], "int64"),
    "Size": lambda step, x: holding(x.size, "int64"),
    "Reshape": _reshape,
    "Flatten": lambda step, x, axis=1: reshaped(
        x, [product(x.shape[:axis]), product(x.shape[axis:])]
    ),
    "Squeeze": squeeze,
    "Unsqueeze": unsqueeze,
    "Transpose": _transpose,
    "Expand": _expand,
    "ConstantOfShape": _constant_of_shape,
    "Tile": _tile,
    "Range": _range,
    "Slice": _slice,
    "Split": split_into,
    "Concat": concat,
    "Pad": _pad,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "OneHot": _one_hot,
    **{f"Reduce{name}": partial(_reduce, f"Reduce{name}") for name in _REDUCED},
}

"""Reads and writes at computed indices.

No kernel here touches memory outside its table, whatever the indices hold. One that is out of
range is an error: at once if it is a constant, and otherwise of the call.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from fusetune.core.arrays import Array
from fusetune.core.quantization import in_bytes
from fusetune.core.region import are_fixed, current, is_within
from fusetune.core.size import least, most
from fusetune.frontends.algebra.elementwise import less, where
from fusetune.frontends.algebra.lengths import filled
from fusetune.frontends.algebra.scattering import write_lines
from fusetune.frontends.algebra.tensor import (
    Requirement,
    Tensor,
    check_shape,
    derived,
    emit,
    emit_kernel,
    iota,
    tabled,
    tables_of,
    zeros,
)
from fusetune.frontends.algebra.trace import CURRENT, Layer
from fusetune.operators.shapes import broadcast_shapes
from fusetune.tir.sizes import lengths as lengths_of
from fusetune.tir.sizes import variable


def require(values: Tensor, low: int, high: int, what: str) -> None:
    """An integer outside [low, high) is an error: now if it is known, and else of the call."""
    trace = CURRENT.get()
    if (outlier := _outlier(values, low, high)) is None:
        trace.requirements.append(Requirement(values, low, high, f"{what} of {trace.label}"))
    elif outlier:
        raise ValueError(f"{what} must lie from {low} to {high - 1}, and one is {outlier}")


def require_indices(indices: Tensor, length: int, *, from_end: bool = True) -> None:
    """With `from_end`, negative indices are valid too."""
    low, trace = -length if from_end else 0, CURRENT.get()
    if "int" not in indices.dtype:
        raise ValueError(f"its indices are {indices.dtype}, and not integers")
    if outlier := _outlier(indices, low, length):
        raise ValueError(f"the index {outlier} is outside an axis of size {length}")
    if outlier is None and length == 0:
        raise ValueError("it indexes an axis that is empty")
    if outlier is None and (indices.below is None or not is_within(indices.below, 0, length + 1)):
        subject = f"the indices of {trace.label}"
        trace.requirements.append(Requirement(indices, low, length, subject))


def _outlier(values: Tensor, low: int, high: int) -> str | None:
    """Name a value outside [low, high), or give no text. None is for what only a call knows."""
    region = current()
    if (table := values.table) is not None:
        if not table.size or (table.min() >= most(low) and table.max() < least(high)):
            return ""
        ends = [
            _in_each_corner(extreme, table, values.shape) for extreme in (np.minimum, np.maximum)
        ]
    elif (formulas := values.formulas) is not None:
        ends = [region.table(np.asarray, n) for n in formulas if not is_within(n, low, high)]
    else:
        return None
    for end in ends:
        wrong = region.table(lambda x, a, b: (x < a) | (x >= b), end, low, high)
        if wrong.any():
            place = region.first(wrong)
            return (
                f"{np.broadcast_to(end, wrong.shape)[wrong].flat[0]}{f' at {place}' * bool(place)}"
            )
    return ""


def _in_each_corner(extreme: np.ufunc, table: Array, shape: Sequence[int]) -> Array:
    for axis in range(table.ndim):
        table = extreme.accumulate(table, axis)
    lasts = (n - 1 if own > 1 else 0 for n, own in zip(shape, table.shape, strict=True))
    return current().table(lambda *place: table[place], *lasts)


def take(table: Tensor, indices: Tensor, axis: int, *, from_end: bool = True) -> Tensor:
    if (live := table.live) and live.axis == table.axis(axis):
        indices, table = indices.astype("int64"), table.relabelled(None)
        indices = where(less(indices, 0), indices + live.count, indices) if from_end else indices
        # An index from `count` on is made one that no axis has.
        indices, from_end = where(less(indices, live.count), indices, -1), False
    require_indices(indices, table.shape[table.axis(axis)], from_end=from_end)
    return look_up(table, indices, axis, "wrap" if from_end else "clip")


def look_up(table: Tensor, indices: Tensor, axis: int, mode: str) -> Tensor:
    """Like `take`, but an index outside the axis is valid. `mode` is `wrap` or `clip`."""
    axis = table.axis(axis)
    length = table.shape[axis]
    check_shape(shape := (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]))
    if 0 in shape:
        return zeros(shape, table.dtype)
    if length == 0 or "int" not in indices.dtype:
        raise ValueError("it needs integer indices into an axis that is not empty")
    if (found := _at_known_places(table, indices, axis, mode)) is not None:
        return found.broadcast(shape)
    if indices.array is not None and are_fixed(length):
        indices, mode = Tensor(_inside(indices.array, length, mode)), "clip"
    if table.quantized and (result := _quantized_rows(table, indices, axis, mode)):
        return result
    # TVM computes with the axis's length in the indices' type.
    indices = indices if indices.dtype in ("int32", "int64") else indices.astype("int64")
    result = emit(relax.op.take(table.expr, indices.expr, axis, mode))
    result.below = table.below
    if table.array is not None and table.rank == 2 and axis == 0:
        CURRENT.get().layers.append(Layer(table.array, table.expr, 0, is_table=True))
    return result


def _inside(indices: Array, length: int, mode: str) -> Array:
    wide = indices.astype(np.int64)
    return np.asarray(wide % length if mode == "wrap" else wide.clip(0, length - 1))


def _at_known_places(table: Tensor, indices: Tensor, axis: int, mode: str) -> Tensor | None:
    """Return a slice or another table if there is one. It broadcasts to the look-up's result."""
    length, before, after = table.shape[axis], table.shape[:axis], table.shape[axis + 1 :]
    if (places := indices.table) is None:
        if (index := indices.formula) is None:
            return None
        first, own, step = index, [1] * indices.rank, 1
    else:
        places = _inside(places, length, mode) if are_fixed(length) else places.astype(np.int64)
        own = [1 if n == 1 else size for n, size in zip(places.shape, indices.shape, strict=True)]
        first, steps = int(places.flat[0]), np.unique(np.diff(places.ravel()))
        # Row after row, a corner is evenly spaced only if all but its outermost axis are whole.
        is_even = len(steps) < 2 and are_fixed(*[n for n in own if n != 1][1:])
        step = int(next(iter(steps), 1)) if is_even else 0
    last = first + (prod(own) - 1) * step
    if mode == "wrap" and is_within(first, -length, 0) and is_within(last, -length, 0):
        first, last = first + length, last + length
    if step and is_within(first, 0, length) and is_within(last, 0, length):
        is_live = table.live and table.live.axis == axis
        kept = (
            table.slice(axis, first, last + 1, step)
            if is_live
            else table.part(axis, first, prod(own), step)
        )
        return kept.reshape([*before, *own, *after])
    if (
        places is not None
        and are_fixed(length)
        and (tables := tables_of([table], [axis - table.rank]))
    ):
        return tabled(tables[0].take(places, axis), [*before, *own, *after], [table])
    return None


def _quantized_rows(table: Tensor, indices: Tensor, axis: int, mode: str) -> Tensor | None:
    """Look the integers up, and scale only those, so that the module holds the table in bytes."""
    assert table.quantized is not None
    scales = table.quantized.scales
    own_axis = int(np.argmax(scales.shape)) if scales.size > 1 else None
    found = in_bytes(table.quantized.integers, own_axis)
    if found is None or scales.size > max(scales.shape):
        return None

    def rows(values: Array) -> Tensor:
        whole = derived(values, [table])
        if values.shape[axis] == table.shape[axis]:
            return look_up(whole, indices, axis, mode).astype("float32")
        shape = [*values.shape[:axis], *[1] * indices.rank, *values.shape[axis + 1 :]]
        return whole.reshape(shape).astype("float32")

    integers, points = found
    return (rows(integers) - rows(points) if points.any() else rows(integers)) * rows(scales)


def positions(shape: Sequence[int]) -> list[Tensor]:
    """Return each axis's own indices, shaped to broadcast against one another."""
    return [
        iota(n).reshape([n if i == axis else 1 for i in range(len(shape))])
        for axis, n in enumerate(shape)
    ]


def _linear_index(*coordinates: Any, lengths: Sequence[int], shape: Sequence[int]) -> Any:
    def element(*at: Any) -> Any:
        total = tirx.IntImm("int64", 0)
        for each, length in zip(coordinates, lengths, strict=True):
            own = zip(at[len(at) - len(each.shape) :], lengths_of(each.shape), strict=True)
            index = each(*(i if size != 1 else 0 for i, size in own)).astype("int64")
            index = tirx.Select(index < 0, index + variable(length), index)
            total = total * length + tirx.max(tirx.min(index, variable(length) - 1), 0)
        return total

    return te.compute(list(map(variable, shape)), element)


def _rows(data: Tensor, coordinates: Sequence[Tensor], from_end: bool) -> tuple[Tensor, Tensor]:
    """Merge the axes that `coordinates` index. Return that table, and the row of each point."""
    if (count := len(coordinates)) > data.rank:
        raise ValueError(f"it has {count} indices for a tensor with {data.rank} axes")
    lengths = data.shape[:count]
    for each, length in zip(coordinates, lengths, strict=True):
        require_indices(each, length, from_end=from_end)
    check_shape(shape := broadcast_shapes(*(each.shape for each in coordinates)))
    if 0 in shape:
        rows = zeros(shape, np.int64)
    elif are_fixed(*lengths) and (arrays := tables_of(coordinates)):
        rows = tabled(np.asarray(np.ravel_multi_index(arrays, lengths, mode="wrap")), shape)
    else:
        rows = emit_kernel(
            "flat_index",
            _linear_index,
            *coordinates,
            is_elementwise=True,
            lengths=lengths,
            shape=shape,
        )
    return data.reshape((prod(lengths), *data.shape[count:])), rows


def gather(data: Tensor, coordinates: Sequence[Tensor], *, from_end: bool = True) -> Tensor:
    """Return `data[coordinates]`, which index its first axes and broadcast against one another."""
    if len(coordinates) == 1:
        return take(data, coordinates[0], 0, from_end=from_end)
    shape = broadcast_shapes(*(each.shape for each in coordinates))
    if not are_fixed(*shape) and (axes := _own_axes(coordinates, len(shape))) and not data.live:
        # Each axis is looked up alone, which for positions is a slice.
        sizes, rest = [1] * len(shape), data.shape[len(coordinates) :]
        for own, (each, axis) in enumerate(zip(coordinates, axes, strict=True)):
            data, sizes[axis] = take(data, each.reshape([-1]), own, from_end=from_end), each.size
        return data.reshape([*sizes, *rest]).broadcast([*shape, *rest])
    return look_up(*_rows(data, coordinates, from_end), 0, "clip")


def _own_axes(coordinates: Sequence[Tensor], rank: int) -> list[int] | None:
    """Return the one axis of the result along which each lies, if those come in order."""
    long = [[rank - x.rank + i for i, n in enumerate(x.shape) if n != 1] for x in coordinates]
    axes = [axis for own in long for axis in own]
    return axes if set(map(len, long)) == {1} and axes == sorted(set(axes)) else None


def scatter(
    data: Tensor,
    coordinates: Sequence[Tensor],
    updates: Tensor,
    reduction: str = "update",
    *,
    from_end: bool = True,
) -> Tensor:
    """Return `data` with `updates` at `coordinates`, in order. `reduction` combines the two."""
    if (live := data.live) and live.axis >= len(coordinates):
        if updates.live:
            _require_length(updates.live.count, live.count)
        whole, updates = data.relabelled(None), updates.relabelled(None)
        return scatter(whole, coordinates, updates, reduction, from_end=from_end).relabelled(live)
    table, rows = _rows(data, coordinates, from_end)
    values = updates.broadcast((*rows.shape, *table.shape[1:]))
    if rows.live:
        given = [*[1] * (values.rank - updates.rank), *updates.shape][rows.live.axis]
        if values.live or given != 1:
            _require_length(rows.live.count, values.live.count if values.live else given)
        rows, values = filled(rows, -1), values.relabelled(None)
    width = prod(table.shape[1:])
    return write_lines(
        table.reshape([1, table.shape[0], width]),
        rows.reshape([1, rows.size, 1]),
        values.reshape([1, rows.size, width]),
        reduction,
    ).reshape(data.shape)


def _require_length(count: Tensor, wanted: Tensor | int) -> None:
    if count is not wanted:
        require(count - wanted, 0, 1, "the differences in length between the operands")


def scatter_along(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int,
    reduction: str = "update",
    *,
    from_end: bool = True,
) -> Tensor:
    """Scatter at `along_axis(data, indices, axis)`, with the lines of that axis side by side."""
    coordinates, axis = along_axis(data, indices, axis), data.axis(axis)
    outer, length, inner = data.shape[:axis], data.shape[axis], data.shape[axis + 1 :]
    if indices.live or not indices.size or indices.shape != (*outer, indices.shape[axis], *inner):
        return scatter(data, coordinates, updates, reduction, from_end=from_end)
    require_indices(indices, length, from_end=from_end)
    places = indices.astype("int64")
    places = where(less(places, 0), places + length, places) if from_end else places
    operands = data, places, updates.broadcast(indices.shape)
    table, places, values = (x.reshape([prod(outer), x.shape[axis], prod(inner)]) for x in operands)
    return write_lines(table, places, values, reduction).reshape(data.shape)


def along_axis(data: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    """Return the coordinates that are `indices` on one axis, and their own place on the others."""
    if indices.rank != data.rank:
        raise ValueError(f"its indices have {indices.rank} axes, and its data {data.rank}")
    coordinates = positions(indices.shape)
    coordinates[data.axis(axis)] = indices
    return coordinates

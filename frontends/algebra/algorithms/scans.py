"""Running sums and products, and the positions that a mask picks."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
from tvm import tirx

from fusetune.core.size import most
from fusetune.frontends.algebra import loops
from fusetune.frontends.algebra.indexing import look_up
from fusetune.frontends.algebra.lengths import filled, with_length
from fusetune.frontends.algebra.loops import Variable, Vector, fixed
from fusetune.frontends.algebra.shapes import pad
from fusetune.frontends.algebra.tensor import Tensor, emit_kernel, iota, tabled, tables_of
from fusetune.tir.sizes import formula
from fusetune.tir.statements import integer, serial, while_

_CHUNK = 256
"""The elements of a mask that one thread goes through."""


def _scan(x: Any, *, multiplies: bool, length: int, inner: int, exclusive: bool) -> Any:
    """In float32, a long sum would soon be too large for its terms to count in full."""
    size, dtype = formula(x.shape[0]), str(x.dtype)
    wide = "float64" if "float" in dtype else dtype

    def write(source: Vector, target: Vector) -> None:
        with loops.parallel(size // length) as line:
            total = Variable(int(multiplies), wide)
            with serial(length) as step:
                at = (line // inner * length + step) * inner + line % inner
                term = source[at].astype(wide)
                if exclusive:
                    target[at] = total.value
                total.value = total.value * term if multiplies else total.value + term
                if not exclusive:
                    target[at] = total.value

    return loops.by_statements(write, [x], [(size, dtype)])


def scan(op: str, x: Tensor, axis: int, *, exclusive: bool = False) -> Tensor:
    """`op` is `cumsum` or `cumprod`."""
    axis = x.axis(axis)
    if (not exclusive or not x.size) and (tables := tables_of([x], [axis - x.rank])):
        wide = "float64" if x.is_float else x.dtype
        return tabled(getattr(np, op)(tables[0], axis, wide), x.shape, [x]).astype(x.dtype)
    # Padding comes last, so it reaches nothing that is live.
    result = emit_kernel(
        op,
        _scan,
        x.relabelled(None).reshape([-1]),
        multiplies=op == "cumprod",
        length=x.shape[axis],
        inner=prod(x.shape[axis + 1 :]),
        exclusive=exclusive,
    )
    return result.reshape(x.shape).relabelled(x.live)


def _positions(ranks: Any, *, capacity: int, length: int) -> Any:
    """Search for each result: the first place at which the count of true elements exceeds it."""

    def write(counted: Vector, positions: Vector) -> None:
        with loops.parallel(capacity) as number:
            low = Variable(0)
            high = Variable(
                tirx.Select(number < counted[length - 1], integer(length - 1), integer(0))
            )
            with while_(low.value < high.value):
                middle = fixed((low.value + high.value) // 2)
                is_after = fixed(counted[middle] <= number)
                low.value = tirx.Select(is_after, middle + 1, low.value)
                high.value = tirx.Select(is_after, high.value, middle)
            positions[number] = low.value

    return loops.by_statements(write, [ranks], [(capacity, "int64")])


def true_positions(mask: Tensor) -> Tensor:
    """Return where the flattened `mask` holds, in order: a vector whose length depends on it."""
    if mask.array is not None:
        return Tensor(np.flatnonzero(mask.array))
    if mask.table is not None and mask.table.all():
        return iota(mask.size)
    if mask.live and prod(mask.shape[: mask.live.axis]) != 1:
        raise ValueError("the positions in its operand depend on that operand's own length")
    flags = filled(mask.astype("bool"), False).reshape([-1]).astype("int64")
    # In two levels, so that no thread has to count the whole mask.
    chunk = min(_CHUNK, most(mask.size))
    ranks = scan("cumsum", pad(flags, [(0, -mask.size % chunk)]).reshape([-1, chunk]), 1)
    if most(mask.size) > chunk:
        ranks += scan("cumsum", ranks.slice(1, -1, None), 0, exclusive=True)
    ranks = ranks.reshape([-1])
    # An axis of capacity 1 could not be told from others of that size.
    capacity = 2 if mask.size == 1 else mask.size
    positions = emit_kernel(
        "true_positions", _positions, ranks, capacity=capacity, length=mask.size
    )
    positions.below = mask.size
    return with_length(positions, 0, ranks.slice(0, -1, None).reshape([]))


def compress(x: Tensor, mask: Tensor, axis: int) -> Tensor:
    """Keep the entries of `axis` at which the vector `mask` holds."""
    on_axis = x.live is not None and x.live.axis == x.axis(axis)
    return look_up(x.relabelled(None) if on_axis else x, true_positions(mask), axis, "clip")

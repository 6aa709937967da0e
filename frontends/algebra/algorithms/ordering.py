"""Sorting and top-k, by one merge sort for every device.

    keys: each value as an integer that orders as the value does, with NaN above all
    for short runs:                           insertion sort
    until one run is left:
        for segments of each merged pair:     search for the segment's start, then merge in order

A run keeps only its first k elements. With a small k the first runs can thus be long, and most
elements cost one comparison.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx

from fusetune.core.size import most
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra import loops
from fusetune.frontends.algebra.indexing import along_axis, gather
from fusetune.frontends.algebra.lengths import filled, with_length
from fusetune.frontends.algebra.loops import Variable, Vector, fixed
from fusetune.frontends.algebra.tensor import Tensor, emit_kernel
from fusetune.tir.orders import ordering_key
from fusetune.tir.sizes import formula
from fusetune.tir.statements import Expr, integer, serial, when, while_

_SEGMENT = 32
"""The elements of a merged run that one thread writes."""
_LARGEST_SMALL_K = 128

Runs = tuple[Vector, Vector]
"""Keys, and where each was in its row."""


def _order(x: Any, *, length: int, count: int, largest: bool) -> Any:
    """Return the places of the first `count` of each row of `length`."""
    size = formula(x.shape[0])
    is_small = most(count) <= _LARGEST_SMALL_K
    rows, run = size // length, min(32 * most(count), 1024) if is_small else 16

    def write(given: Vector, result: Vector, *scratch: Vector) -> None:
        source, target, merged = (scratch[0], scratch[1]), (scratch[-2], scratch[-1]), run
        _sort_runs(lambda i: ordering_key(given[i], largest), source, rows, length, run, count)
        while merged < most(length):
            _merge(source, target, rows, length, merged, count)
            source, target, merged = target, source, 2 * merged
        with loops.parallel(rows * count) as i:
            result[i] = source[1][i // count * length + i % count]

    keys, places = (
        str(x.dtype).replace("float", "int"),
        "int32" if most(length) < 2**31 else "int64",
    )
    scratch = [(size, keys), (size, places)] * (2 if most(length) > run else 1)
    return loops.by_statements(write, [x], [(rows * count, "int64"), *scratch])


def _sort_runs(
    key_at: Callable[[Expr], Expr], target: Runs, rows: int, length: int, run: int, count: int
) -> None:
    runs, (keys, places) = -(-length // run), target
    with loops.parallel(rows * runs) as number:
        first = fixed(number % runs * run)
        start = fixed(number // runs * length + first)
        with serial(fixed(tirx.min(length - first, integer(run)))) as step:
            key = fixed(key_at(start + step))
            with when(tirx.if_then_else(step < count, True, key < keys[start + count - 1])):
                hole = Variable(start + tirx.min(step, integer(count - 1)))
                is_behind = tirx.if_then_else(hole.value > start, key < keys[hole.value - 1], False)
                with while_(is_behind):
                    for each in target:
                        each[hole.value] = each[hole.value - 1]
                    hole.value -= 1
                keys[hole.value], places[hole.value] = key, first + step


def _merge(source: Runs, target: Runs, rows: int, length: int, run: int, count: int) -> None:
    """Merge each row's runs in pairs. Of equal keys, the left run's comes first."""
    pairs, segments = (
        -(-length // (2 * run)),
        -(-min(2 * run, most(count), most(length)) // _SEGMENT),
    )
    keys, kept = source[0], tirx.min(integer(run), integer(count))
    with loops.parallel(rows * pairs * segments) as number:
        start = fixed(number // segments % pairs * (2 * run))
        left = fixed(number // (segments * pairs) * length + start)
        lefts = fixed(tirx.min(length - start, kept))
        rights = fixed(tirx.max(tirx.min(length - start - run, kept), integer(0)))
        first = fixed(number % segments * _SEGMENT)

        # How many of the `first` elements before this segment come from the left run?
        taken, high = (
            Variable(tirx.max(first - rights, integer(0))),
            Variable(tirx.min(first, lefts)),
        )
        with while_(taken.value < high.value):
            middle = fixed((taken.value + high.value) // 2)
            is_left = fixed(keys[left + middle] <= keys[left + run + first - 1 - middle])
            taken.value = tirx.Select(is_left, middle + 1, taken.value)
            high.value = tirx.Select(is_left, high.value, middle)

        remaining = tirx.min(lefts + rights, integer(count)) - first
        with serial(fixed(tirx.min(remaining, integer(_SEGMENT)))) as step:
            a, b = taken.value, first + step - taken.value
            both_left = tirx.if_then_else(a < lefts, keys[left + a] <= keys[left + run + b], False)
            is_left = fixed(tirx.if_then_else(b < rights, both_left, True).astype("int64"))
            at = fixed(left + run + b + is_left * (a - run - b))
            for written, read in zip(target, source, strict=True):
                written[left + first + step] = read[at]
            taken.value += is_left


def top_k(x: Tensor, count: int, axis: int, *, largest: bool) -> list[Tensor]:
    """Return the values in order, and their indices.

    NaN is the largest value. Of equal ones, the earlier comes first.
    """
    axis, live = x.axis(axis), x.live
    if not 0 <= count <= (length := x.shape[axis]):
        raise ValueError(f"it asks for {count} of {length} elements")
    if not count or not x.size:
        none = x.slice(axis, 0, count)
        return [none, none.astype("int64")]
    keys = x if x.is_float or x.dtype == "int64" else x.astype("int32")
    if live and live.axis == axis:
        ends = (
            (-np.inf, np.nan)
            if x.is_float
            else (np.iinfo(keys.dtype).min, np.iinfo(keys.dtype).max)
        )
        keys = filled(keys, ends[not largest])
    rows = keys.relabelled(None).move(axis, -1)
    order = emit_kernel(
        "order", _order, rows.reshape([-1]), length=length, count=count, largest=largest
    )
    order.below = length
    indices = order.reshape([*rows.shape[:-1], count]).move(-1, axis)
    results = [gather(x.relabelled(None), along_axis(x, indices, axis)), indices]
    if live is None:
        return results
    kept = el.minimum(live.count, count) if live.axis == axis else live.count
    return [with_length(each, live.axis, kept) for each in results]

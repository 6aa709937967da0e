"""Sorting and top-k, by one merge sort for every device.

    keys: each value as an integer that orders as the value does, with NaN above all
    for runs of 8:                            each element counts the ones that come before it
    until one run is left:
        for segments of each merged pair:     search for the segment's start, then merge in order

A run keeps only its first k elements, so a small k takes linear time.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from tvm import te, tirx

from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra import loops
from fusetune.frontends.algebra.indexing import along_axis, gather
from fusetune.frontends.algebra.lengths import filled, with_length
from fusetune.frontends.algebra.loops import Expr, Variable, Vector, fixed, long
from fusetune.frontends.algebra.tensor import Tensor, emit_kernel

_FIRST_RUN, _SEGMENT = 8, 32

Runs = tuple[Vector, Vector]
"""Keys, and where each was in its row."""


def _key(value: Expr, largest: bool) -> Expr:
    """The wanted value has the least key."""
    dtype = str(value.ty.dtype)
    if "float" in dtype:
        integer = dtype.replace("float", "int")
        top = tirx.const(np.iinfo(integer).max, integer)
        bits = tirx.reinterpret(integer, value)
        magnitude = tirx.bitwise_and(bits, top)
        value = tirx.Select(tirx.isnan(value), top, tirx.Select(bits < 0, -magnitude, magnitude))
    return tirx.bitwise_not(value) if largest else value


def _order(x: Any, *, length: int, count: int, largest: bool) -> Any:
    """Return the places of the first `count` of each row of `length`."""
    size = int(x.shape[0])
    rows, keys = size // length, te.compute(x.shape, lambda i: _key(x(i), largest))

    def write(given: Vector, result: Vector, *scratch: Vector) -> None:
        source, target = (scratch[0], scratch[1]), (scratch[-2], scratch[-1])
        _sort_first_runs(given, source, rows, length)
        run = _FIRST_RUN
        while run < length:
            _merge(source, target, rows, length, run, count)
            source, target, run = target, source, 2 * run
        with loops.parallel(rows * count) as i:
            result[i] = source[1][i // count * length + i % count]

    scratch = [(size, str(keys.dtype)), (size, "int32" if length < 2**31 else "int64")]
    scratch *= 2 if length > _FIRST_RUN else 1
    return loops.by_statements(write, [keys], [(rows * count, "int64"), *scratch])


def _sort_first_runs(keys: Vector, target: Runs, rows: int, length: int) -> None:
    with loops.parallel(rows * length) as i:
        place, key = fixed(i % length), fixed(keys[i])
        start, rank = fixed(i - place % _FIRST_RUN), Variable(0)
        with loops.serial(_FIRST_RUN) as step, loops.when(start + step < i - place + length):
            other = keys[start + step]
            is_ahead = tirx.Or(other < key, tirx.And(tirx.EQ(other, key), start + step < i))
            rank.value += is_ahead.astype("int64")
        target[0][start + rank.value], target[1][start + rank.value] = key, place


def _merge(source: Runs, target: Runs, rows: int, length: int, run: int, count: int) -> None:
    """Merge each row's runs in pairs. Of equal keys, the left run's comes first."""
    pairs, segments = -(-length // (2 * run)), -(-min(2 * run, count, length) // _SEGMENT)
    keys = source[0]
    with loops.parallel(rows * pairs * segments) as number:
        start = fixed(number // segments % pairs * (2 * run))
        left = fixed(number // (segments * pairs) * length + start)
        lefts = fixed(tirx.min(length - start, long(min(run, count))))
        rights = fixed(tirx.max(tirx.min(length - start - run, long(min(run, count))), long(0)))
        first = fixed(number % segments * _SEGMENT)

        # How many of the `first` elements before this segment come from the left run?
        taken, high = Variable(tirx.max(first - rights, long(0))), Variable(tirx.min(first, lefts))
        with loops.while_(taken.value < high.value):
            middle = fixed((taken.value + high.value) // 2)
            is_left = fixed(keys[left + middle] <= keys[left + run + first - 1 - middle])
            taken.value = tirx.Select(is_left, middle + 1, taken.value)
            high.value = tirx.Select(is_left, high.value, middle)

        remaining = tirx.min(lefts + rights, long(count)) - first
        with loops.serial(fixed(tirx.min(remaining, long(_SEGMENT)))) as step:
            a, b = taken.value, first + step - taken.value
            both_left = tirx.if_then_else(a < lefts, keys[left + a] <= keys[left + run + b], False)
            is_left = fixed(tirx.if_then_else(b < rights, both_left, True))
            at = fixed(tirx.Select(is_left, left + a, left + run + b))
            for written, read in zip(target, source, strict=True):
                written[left + first + step] = read[at]
            taken.value += is_left.astype("int64")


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

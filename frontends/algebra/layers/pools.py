"""Pooling of images whose channels come first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce as fold
from math import prod
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from fusetune.core.arrays import Array
from fusetune.core.region import are_fixed, current
from fusetune.core.size import exact_quotient
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.converters import known
from fusetune.frontends.algebra.indexing import gather, look_up, positions, take
from fusetune.frontends.algebra.layers.resampling import weigh
from fusetune.frontends.algebra.layers.strides import strided
from fusetune.frontends.algebra.layers.windows import Window, geometry
from fusetune.frontends.algebra.reductions import arg_extremum, reduce
from fusetune.frontends.algebra.shapes import pad, unsqueeze
from fusetune.frontends.algebra.tensor import Tensor, emit, emit_kernel
from fusetune.tir.sizes import variable


def _pool(kind: str, x: Tensor, windows: Sequence[Window], ceil: bool, padding: bool) -> Tensor:
    """TVM's own `ceil_mode` keeps a window that lies in the padding, so it is never used."""
    if any(w.before < 0 or w.after < 0 for w in windows):
        raise ValueError("its padding is negative")
    covered = [_covered(w, ceil) for w in windows]
    for i, w in enumerate(covered):
        if not are_fixed(w.taps, w.stride, w.before, w.after):
            x, covered[i] = _by_frames(kind, x, 2 + i, w), Window(w.count(), 1)
    placing, op = geometry(covered), getattr(relax.op.nn, f"{kind}_pool{len(windows)}d")
    if all((w.taps, w.stride, w.before, w.after) == (1, 1, 0, 0) for w in covered) and not all(
        w.is_fixed for w in windows
    ):
        return x
    return emit(op(x.expr, [w.taps for w in covered], *placing, False, padding))


def _covered(w: Window, ceil: bool) -> Window:
    return w.rounding_up() if ceil and not w.is_fixed else w.covering(w.count(ceil))


def _by_frames(kind: str, x: Tensor, axis: int, w: Window) -> Tensor:
    """Pool one axis whose geometry follows the sizes, as Relax's cannot. Its padding counts."""
    lowest = -np.inf if x.is_float else np.iinfo(x.dtype).min
    widths = [(w.before, w.after) if i == axis else (0, 0) for i in range(x.rank)]
    padded = pad(x, widths, value=lowest if kind == "max" else 0)
    frames = strided(padded, axis, [w.count(), w.taps], [w.stride, w.dilation])
    return reduce("max" if kind == "max" else "mean", frames, [axis + 1], False)


def max_pool(x: Tensor, windows: Sequence[Window], ceil: bool = False) -> Tensor:
    return _pool("max", x, windows, ceil, False)


def sum_pool(x: Tensor, windows: Sequence[Window], ceil: bool = False) -> Tensor:
    return _pool("avg", x, windows, ceil, True) * prod(w.taps for w in windows)


def average_pool(x: Tensor, windows: Sequence[Window], ceil: bool, count_padding: bool) -> Tensor:
    if not all(w.is_fixed for w in windows):
        return _average_over_ranges(x, windows, ceil, count_padding)
    if all(w.dilation == 1 and w.covering(w.count(ceil)) == w for w in windows):
        return _pool("avg", x, windows, ceil, count_padding)
    # The overhang never counts, and TVM miscounts the taps of a dilated window.
    factors = []
    for w in windows:
        places = known(w.places(w.count(ceil)), "windows")
        low, high = (-w.before, w.length + w.after) if count_padding else (0, w.length)
        factors.append(w.taps / ((places >= low) & (places < high)).sum(1).clip(1))
    factor = Tensor(fold(np.multiply.outer, factors)).astype(x.dtype)
    return _pool("avg", x, windows, ceil, True) * factor


def _average_over_ranges(
    x: Tensor, windows: Sequence[Window], ceil: bool, count_padding: bool
) -> Tensor:
    """The overhang differs with the length, and never counts. Padding that does is made real."""
    covered = [_covered(w, ceil) for w in windows]
    if count_padding and covered == list(windows):
        return _pool("avg", x, windows, False, True)
    sides = [(w.before, w.after) if count_padding else (0, 0) for w in windows]
    x = pad(x, [(0, 0), (0, 0), *sides])
    rest = [
        replace(w, length=w.length + a + b, before=w.before - a, after=w.after - b)
        for w, (a, b) in zip(covered, sides, strict=True)
    ]
    is_plain = all(w.dilation == 1 and are_fixed(w.taps, w.stride, w.before, w.after) for w in rest)
    if is_plain or not any(w.before or w.after for w in rest):
        return _pool("avg", x, rest, False, not is_plain)
    ones = x.like(1).broadcast([1, 1, *x.shape[2:]])
    return _pool("avg", x, rest, False, True) / _pool("avg", ones, rest, False, True)


def where_largest(x: Tensor, places: Sequence[Tensor]) -> Tensor:
    """Return the row-major position in its image of each window's first maximum.

    `places` has, for each spatial axis, the index that each tap of each window reads.
    """
    rank, lengths, table = len(places), x.shape[2:], Tensor(0)
    for axis, (each, length) in enumerate(zip(places, lengths, strict=True)):
        inside = el.both(el.greater_equal(each, 0), el.less(each, length))
        # A tap in the padding repeats the window's first one inside the image.
        first = reduce("min", el.where(inside, each, length - 1), [1], True)
        others = [i for i in range(2 * rank) if i not in (axis, rank + axis)]
        table = table * length + unsqueeze(el.where(inside, each, first), others)
    counts = table.shape[:rank]
    sources = table.reshape([*counts, -1])
    taps = look_up(x.reshape([*x.shape[:2], prod(lengths)]), sources, 2, "clip")
    return gather(sources, [*positions(counts), arg_extremum(taps, -1, False, largest=True)])


def adaptive_places(length: int, count: int) -> Array:
    """Return the taps of `count` windows that cover an axis. -1 fills the shorter ones."""
    edges = np.arange(count + 1)[:, None] * length
    starts, stops = edges[:-1] // count, -(-edges[1:] // count)
    places = starts + np.arange((stops - starts).max())
    return np.where(places < stops, places, -1)


def adaptive_pool(kind: str, x: Tensor, counts: Sequence[int]) -> Tensor:
    """`kind` is `max` or `mean`. The last axes come to have the sizes `counts`."""
    first = x.rank - len(counts)
    if first < 0 or any(n < 1 for n in counts):
        raise ValueError(f"a tensor of shape {x.shape} cannot be pooled to {list(counts)}")
    pairs = list(zip(x.shape[first:], counts, strict=True))
    if set(counts) == {1}:
        return reduce(kind, x, range(first, x.rank), True)
    if first == 2 and all(isinstance(exact_quotient(*pair), int) for pair in pairs):
        windows = [Window(length, length // count, length // count) for length, count in pairs]
        return max_pool(x, windows) if kind == "max" else average_pool(x, windows, False, False)
    for axis, pair in enumerate(pairs, start=first):
        if pair[0] == pair[1] and not are_fixed(*pair):
            continue
        if not are_fixed(*pair):
            taps = int(current().table(np.floor_divide, *pair).max()) + 2
            taps = pair[0] // pair[1] + 2 if are_fixed(pair[1]) else taps
            frames = emit_kernel(
                "adaptive", _adaptive_frames, x, axis=axis, count=pair[1], taps=taps, kind=kind
            )
            x = reduce("max" if kind == "max" else "sum", frames, [axis + 1], False)
            continue
        inside = (places := adaptive_places(*pair)) >= 0
        places = np.where(inside, places, places[:, :1])
        if kind == "max":
            x = reduce("max", take(x, Tensor(places), axis), [axis + 1], False)
        else:
            x = weigh(x, axis, Tensor(places), Tensor(inside / inside.sum(1, keepdims=True)))
    return x


def _adaptive_frames(x: Any, *, axis: int, count: int, taps: int, kind: str) -> Any:
    """Give each window's elements: for a maximum with the last repeated, and for a mean each
    divided by their number, with zeros after them.
    """
    length, windows = x.shape[axis], variable(count)

    def element(*i: Any) -> Any:
        start = tirx.truncdiv(i[axis] * length, windows)
        stop = tirx.truncdiv((i[axis] + 1) * length + windows - 1, windows)
        place = start + i[axis + 1]
        value = x(*i[:axis], tirx.min(place, stop - 1), *i[axis + 2 :])
        if kind == "max":
            return value
        share = value / (stop - start).astype(x.dtype)
        return tirx.Select(place < stop, share, tirx.const(0, x.dtype))

    return te.compute([*x.shape[:axis], windows, variable(taps), *x.shape[axis + 1 :]], element)

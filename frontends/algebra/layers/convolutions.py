"""Convolutions of images whose channels come first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import prod

import numpy as np
from tvm import relax

from fusetune.core.arrays import Array
from fusetune.core.region import are_fixed
from fusetune.frontends.algebra.converters import known
from fusetune.frontends.algebra.indexing import take
from fusetune.frontends.algebra.layers.folding import col2im
from fusetune.frontends.algebra.layers.sampling import sample_grid
from fusetune.frontends.algebra.layers.windows import Window, geometry
from fusetune.frontends.algebra.products import matmul
from fusetune.frontends.algebra.shapes import along, concat, flip, pad
from fusetune.frontends.algebra.tensor import Tensor, emit, layer_result

_WHOLE = [(0, 0), (0, 0)]


def _check(x: Tensor, weight: Tensor, groups: int, channels: int) -> None:
    fits = x.rank == weight.rank and groups > 0 and weight.shape[0] % groups == 0
    if not fits or x.shape[1] != channels or x.dtype != weight.dtype:
        raise ValueError(
            f"weights of {weight.dtype}{list(weight.shape)} in {groups} group(s) do not fit an "
            f"input of {x.dtype}{list(x.shape)}"
        )


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int = 1
) -> Tensor:
    """Negative padding crops."""
    _check(x, weight, groups, weight.shape[1] * groups)
    shape = (x.shape[0], weight.shape[0], *(window.count() for window in windows))
    # Relax's own padding is neither negative nor a formula.
    padded = [replace(w, before=_own(w.before), after=_own(w.after)) for w in windows]
    pairs = zip(windows, padded, strict=True)
    x = pad(x, [*_WHOLE, *((w.before - own.before, w.after - own.after) for w, own in pairs)])
    if x.size and weight.size:
        placing, op = geometry(padded), getattr(relax.op.nn, f"conv{len(windows)}d")
        result = layer_result(emit(op(x.expr, weight.expr, *placing, groups)), weight, 0)
    else:
        result = x.like(0).broadcast(shape)
    return result if bias is None else result + along(bias, 1, x.rank)


def _own(padding: int) -> int:
    return max(padding, 0) if are_fixed(padding) else 0


def lengthened(windows: Sequence[Window], extras: Sequence[int] | None) -> list[Window]:
    """Add `output_padding` to a transposed convolution's result. One number serves every axis."""
    counts = np.broadcast_to(extras or 0, len(windows)).tolist()
    return [replace(w, after=w.after - n) for w, n in zip(windows, counts, strict=True)]


def convolve_transposed(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int = 1
) -> Tensor:
    """Each window's padding is cut from the whole result, which a negative one extends.

    No input meets a weight that is not the model's, since an infinity times 0 would be NaN.
    """
    _check(x, weight, groups, weight.shape[0])
    lengths = [(w.length - 1) * w.stride + w.span - w.before - w.after for w in windows]
    if any(n < 1 for n in lengths):
        raise ValueError("its padding leaves nothing of its result")
    # A plain convolution multiplies its padding by the weights, so those must be finite.
    if weight.array is not None and np.isfinite(weight.array).all() and len(windows) <= 3:
        y = _by_phases(x, weight, windows, lengths, groups)
    else:
        rows = weight.reshape([groups, x.shape[1] // groups, -1]).move(1, 2)
        columns = matmul(rows, x.reshape([x.shape[0], groups, rows.shape[2], -1]))
        results = [replace(w, length=n) for w, n in zip(windows, lengths, strict=True)]
        y = col2im(columns.reshape([x.shape[0], -1, columns.shape[3]]), results)
    return y if bias is None else y + along(bias, 1, x.rank)


@dataclass(frozen=True)
class _Phases:
    """Neighbouring phases of a stride, which read the same inputs through the plain `window`.

    `taps` has the weight that each tap of that window has in each phase. Some phases have none.
    """

    taps: Array
    window: Window | None


def _phases(w: Window, first: int, last: int) -> list[_Phases]:
    """Make result[q * stride + phase], for q from `first` to `last`, of the inputs x[q - lag]."""

    def taps(phase: int) -> list[int]:
        return [t for t in reversed(range(w.taps)) if t * w.dilation % w.stride == phase]

    found = []
    by_lags = groupby(
        map(taps, range(w.stride)), lambda ts: [t * w.dilation // w.stride for t in ts]
    )
    for lags, run in by_lags:
        window = None
        if lags:
            gap = lags[0] - lags[1] if lags[1:] else 1
            window = Window(
                w.length, len(lags), 1, gap, lags[0] - first, last + 1 - lags[-1] - w.length
            )
        found.append(_Phases(np.array(list(run), np.int64).T, window))
    return found


def _by_phases(
    x: Tensor, weight: Tensor, windows: Sequence[Window], lengths: Sequence[int], groups: int
) -> Tensor:
    """Plain convolutions compute each phase of the strides as channels of their own.

    One serves all the phases if each window is a multiple of its stride. A phase's features are
    neighbours, as they are in a result whose channels come last.
    """
    rank, features = len(windows), weight.shape[1]
    axes, counts, crops = [], [], []
    for w, length in zip(windows, lengths, strict=True):
        first, last = w.before // w.stride, (w.before + length - 1) // w.stride
        axes.append(_phases(w, first, last))
        counts.append(last + 1 - first)
        crops.append((first * w.stride - w.before, w.before + length - (last + 1) * w.stride))

    def block(chosen: Sequence[_Phases]) -> Tensor:
        if len(chosen) < rank:
            return concat([block([*chosen, each]) for each in axes[len(chosen)]], 2 + len(chosen))
        shape = [x.shape[0], groups, *(p.taps.shape[1] for p in chosen), features, *counts]
        if len(plain := [p.window for p in chosen if p.window]) < rank:
            return x.like(0).broadcast(shape)
        own, pairs = weight.reshape([groups, -1, *weight.shape[1:]]), range(3, 3 + 2 * rank, 2)
        for axis, p in zip(pairs, chosen, strict=True):
            own = take(own, Tensor(p.taps), axis)
        own = own.permute([0, *(axis + 1 for axis in pairs), 2, 1, *pairs])
        own = own.reshape([-1, x.shape[1] // groups, *(w.taps for w in plain)])
        return convolve(x, own, None, plain, groups).reshape(shape)

    order = [0, 1, 2 + rank, *(n for i in range(2, 2 + rank) for n in (i + rank + 1, i))]
    whole = (count * w.stride for count, w in zip(counts, windows, strict=True))
    y = block([]).permute(order).reshape([x.shape[0], groups * features, *whole])
    return pad(y, [*_WHOLE, *crops])


def convolve_deformed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    mask: Tensor | None,
    windows: Sequence[Window],
    groups: int,
) -> Tensor:
    """Each tap of each window is moved by its own offset, and scaled by its own `mask`.

    `offsets` is [images, groups of channels * taps * axes, *windows], and `mask` lacks the axes.
    """
    _check(x, weight, groups, weight.shape[1] * groups)
    (images, channels), rank = x.shape[:2], len(windows)
    taps, counts = prod(w.taps for w in windows), [w.count() for w in windows]
    sets = offsets.size // (images * taps * rank * prod(counts) or 1)
    fits = sets and not channels % sets and offsets.shape == (images, sets * taps * rank, *counts)
    if not fits or (mask and mask.shape != (images, sets * taps, *counts)):
        raise ValueError(f"its offsets or mask do not fit {counts} windows of {taps} taps")
    numbers = np.indices([*(w.taps for w in windows), *counts])
    places = [
        known(w.places(counts[i]), "windows")[numbers[rank + i], numbers[i]]
        for i, w in enumerate(windows)
    ]
    rests = Tensor(np.stack(places, -1).reshape(taps, *counts, rank)).astype(x.dtype)
    points = offsets.reshape([-1, taps, rank, *counts]).move(2, -1) + rests
    grid = flip((points * 2 + 1) / Tensor(np.array(x.shape[2:], x.dtype)) - 1, [-1])
    columns = sample_grid(
        x.reshape([images * sets, -1, *x.shape[2:]]),
        grid.reshape([images * sets, -1, *counts[1:], rank]),
        "linear",
        "zeros",
        False,
    ).reshape([images, sets, -1, taps, *counts])
    columns = columns * mask.reshape([images, sets, 1, taps, *counts]) if mask else columns
    filters = weight.reshape([weight.shape[0], -1, *[1] * rank])
    pointwise = [Window(count, 1) for count in counts]
    return convolve(columns.reshape([images, -1, *counts]), filters, bias, pointwise, groups)

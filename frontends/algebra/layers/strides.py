"""Views whose elements overlap, such as the frames of a signal. Each is a copy by one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from tvm import te

from fusetune.core.size import most
from fusetune.frontends.algebra.tensor import Tensor, check_shape, emit_kernel, zeros
from fusetune.tir.sizes import variable


def _read(x: Any, *, axis: int, sizes: Sequence[int], strides: Sequence[int], start: int) -> Any:
    end = axis + len(sizes)

    def element(*i: Any) -> Any:
        steps = (index * stride for index, stride in zip(i[axis:end], strides, strict=True))
        return x(*i[:axis], sum(steps, variable(start)), *i[end:])

    new = list(map(variable, sizes))
    return te.compute([*x.shape[:axis], *new, *x.shape[axis + 1 :]], element)


def strided(
    x: Tensor, axis: int, sizes: Sequence[int], strides: Sequence[int], start: int = 0
) -> Tensor:
    """Replace `axis` by axes of `sizes`, a step along which is one of `strides` along `axis`."""
    axis, live = x.axis(axis), x.live
    check_shape(shape := (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))
    if 0 in shape:
        return zeros(shape, x.dtype)
    last = start + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if any(n < 0 for n in (start, *strides)) or last >= x.shape[axis]:
        raise ValueError(f"it reads from {start} to {last} of {x.shape[axis]} elements")
    long = sorted((i for i, n in enumerate(sizes) if n != 1), key=lambda i: -most(strides[i]))
    if all(strides[i] == prod(sizes[j] for j in long[k + 1 :]) for k, i in enumerate(long)):
        # Nothing overlaps, so this is a plain view, which fuses.
        kept = x.slice(axis, start, last + 1)
        kept = kept.reshape([*shape[:axis], *(sizes[i] for i in long), *x.shape[axis + 1 :]])
        order = [*range(axis), *(axis + np.argsort(long)), *range(axis + len(long), kept.rank)]
        return kept.permute([int(each) for each in order]).reshape(shape)
    live = live if live and live.axis < axis else None
    source = x.relabelled(None) if live else x
    result = emit_kernel(
        "strided", _read, source, axis=axis, sizes=list(sizes), strides=list(strides), start=start
    )
    result.below = x.below
    return result.relabelled(live)

"""Relay's operators on tensors in general, with the defaults that its text leaves out."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra import indexing, reductions, shapes
from fusetune.frontends.algebra.converters import Converter
from fusetune.frontends.algebra.reductions import reduce
from fusetune.frontends.algebra.tensor import MOST_AXES, Tensor, check_shape
from fusetune.operators.shapes import kept_by_slice

Axes = Sequence[int] | int | None

_MOST_PIECES = 4096


def _listed(axis: Axes) -> list[int]:
    return [axis] if isinstance(axis, int) else list(axis or ())


def _axes(x: Tensor, axis: Axes, exclude: bool) -> list[int]:
    chosen = {x.axis(each) for each in _listed(axis)}
    return [each for each in range(x.rank) if axis is None or (each in chosen) != bool(exclude)]


def _reduction(
    op: str, x: Tensor, *, axis: Axes = None, keepdims: bool = False, exclude: bool = False
) -> Tensor:
    return reduce(op, x, _axes(x, axis, exclude), bool(keepdims))


def _variance(
    x: Tensor,
    mean: Tensor,
    *,
    axis: Axes = None,
    keepdims: bool = False,
    exclude: bool = False,
    unbiased: bool = False,
) -> Tensor:
    axes = _axes(x, axis, exclude)
    biased = reduce("mean", el.square(x - mean), axes, bool(keepdims))
    count = math.prod(x.shape[each] for each in axes)
    return biased * count / (count - 1) if unbiased else biased


def _arg_extremum(
    largest: bool,
    x: Tensor,
    *,
    axis: Axes = None,
    keepdims: bool = False,
    exclude: bool = False,
    select_last_index: bool = False,
) -> Tensor:
    axes = _axes(x, axis, exclude)
    kept = [each for each in range(x.rank) if each not in axes]
    rows = x.permute(kept + axes).reshape([*(x.shape[each] for each in kept), -1])
    found = reductions.arg_extremum(rows, -1, False, largest=largest, last=select_last_index)
    return shapes.unsqueeze(found.astype("int32"), axes if keepdims else [])


def _reshape(x: Tensor, *, newshape: Sequence[int], allowzero: bool = False) -> Tensor:
    """0 keeps a size, -1 infers one, -2 keeps the rest, -3 merges two, and -4 splits one."""
    sizes, codes, at = list[int](), iter(_listed(newshape)), 0
    for code in codes:
        if code == -2:
            sizes, at = [*sizes, *x.shape[at:]], x.rank
        elif code == -3:
            sizes, at = [*sizes, x.shape[x.axis(at)] * x.shape[x.axis(at + 1)]], at + 2
        elif code == -4:
            whole = x.like(0).broadcast([x.shape[x.axis(at)]])
            sizes, at = [*sizes, *whole.reshape([next(codes, -2), next(codes, -2)]).shape], at + 1
        else:
            sizes, at = [*sizes, code if code or allowzero else x.shape[x.axis(at)]], at + 1
    return x.reshape(sizes)


def _expand_dims(x: Tensor, *, axis: int, num_newaxis: int = 1) -> Tensor:
    check_shape([1] * min(num_newaxis, MOST_AXES + 1))
    first = x.axis(axis, 1)
    return shapes.unsqueeze(x, range(first, first + num_newaxis))


def _split(x: Tensor, *, indices_or_sections: Axes, axis: int = 0) -> tuple[Tensor, ...]:
    length = x.shape[x.axis(axis)]
    if not isinstance(indices_or_sections, int):
        edges = [0, *_listed(indices_or_sections), length]
        return tuple(shapes.split(x, [end - start for start, end in pairwise(edges)], axis))
    if not 0 < indices_or_sections <= _MOST_PIECES or length % indices_or_sections:
        raise ValueError(f"an axis of {length} cannot be split into {indices_or_sections} sections")
    return tuple(shapes.split(x, [length // indices_or_sections] * indices_or_sections, axis))


def _take(
    x: Tensor, indices: Tensor, *, axis: int | None = None, batch_dims: int = 0, mode: str = "clip"
) -> Tensor:
    if batch_dims or mode not in ("clip", "wrap", "fast"):
        raise ValueError(
            "batch_dims is not supported" if batch_dims else f"it has no mode {mode!r}"
        )
    table = x.reshape([-1]) if axis is None else x
    if mode == "fast":
        return indexing.take(table, indices, axis or 0, from_end=False)
    return indexing.look_up(table, indices, axis or 0, mode)


def _strided_slice(
    x: Tensor,
    *,
    begin: Sequence[int | None],
    end: Sequence[int | None],
    strides: Sequence[int] | None = None,
    axes: Axes = None,
    slice_mode: str = "end",
) -> Tensor:
    if slice_mode not in ("end", "size"):
        raise ValueError(f"it has no slice_mode {slice_mode!r}")
    for i, axis in enumerate(range(max(len(begin), len(end))) if axes is None else _listed(axes)):
        start, stop, step = (next(iter(each[i:]), None) for each in (begin, end, strides or ()))
        if slice_mode == "size":
            start = kept_by_slice(x.shape[x.axis(axis)], start, None, 1)[0]
            stop, step = None if stop is None or stop < 0 else start + stop, 1
        x = x.slice(axis, start, stop, 1 if step is None else step)
    return x


def _filled(value: Tensor | int, *, shape: Sequence[int], dtype: str | None = None) -> Tensor:
    tensor = value if isinstance(value, Tensor) else Tensor(np.float32(value))
    return tensor.astype(dtype or tensor.dtype).broadcast(_listed(shape))


def _of_tuple(join: Callable[..., Tensor], pieces: Any, *, axis: int = 0) -> Tensor:
    return join(pieces, axis)


def _round(x: Tensor) -> Tensor:
    """Relay rounds halves away from zero."""
    whole = el.trunc(x)
    return whole + el.trunc((x - whole) * 2) if x.is_float else x


CONVERTERS: dict[str, Converter] = {
    **el.FUNCTIONS,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": el.divide,
    "floor_divide": el.floor_divide,
    "mod": el.fmod,
    "floor_mod": el.remainder,
    "negative": operator.neg,
    "power": el.power,
    "rsqrt": el.rsqrt,
    "round": _round,
    "trunc": el.trunc,
    "maximum": el.maximum,
    "minimum": el.minimum,
    "clip": lambda x, *, a_min, a_max: el.clip(x, a_min, a_max),
    "equal": el.equal,
    "not_equal": el.not_equal,
    "less": el.less,
    "less_equal": el.less_equal,
    "greater": el.greater,
    "greater_equal": el.greater_equal,
    "logical_and": el.both,
    "logical_or": el.either,
    "logical_not": el.invert,
    "where": el.where,
    "cast": lambda x, *, dtype: x.astype(dtype),
    "copy": lambda x: x,
    **{op: partial(_reduction, op) for op in ("sum", "mean", "prod", "max", "min")},
    "variance": _variance,
    "argmax": partial(_arg_extremum, True),
    "argmin": partial(_arg_extremum, False),
    "reshape": _reshape,
    "transpose": lambda x, *, axes=None: x.permute(axes or range(x.rank)[::-1]),
    "expand_dims": _expand_dims,
    "squeeze": lambda x, *, axis=None: shapes.squeeze(x, None if axis is None else _listed(axis)),
    "broadcast_to": lambda x, *, shape, dtype="": x.broadcast(shape),
    "tile": lambda x, *, reps: shapes.tile(x, reps),
    "repeat": lambda x, *, repeats, axis: shapes.repeat(x, repeats, axis),
    "concatenate": partial(_of_tuple, shapes.concat),
    "stack": partial(_of_tuple, shapes.stack),
    "split": _split,
    "take": _take,
    "strided_slice": _strided_slice,
    "full": _filled,
    "zeros": partial(_filled, 0),
    "ones": partial(_filled, 1),
}

"""Recognises the operators that have templates of their own, and states them canonically."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusetune.core.view import Shape, View
from fusetune.fusion.ir.calls import Call, dtype_of, is_tensor, op_name, operands, shape_of


@dataclass(frozen=True)
class Anchor:
    """A call in the terms of its family, which may add axes to what the call reads and gives."""

    family: str
    params: Mapping[str, Any]
    shape: Shape
    """The call's result, with any unit axes that the family adds."""
    order: tuple[int, ...] | None = None
    """The layout in which the call's result is best stored. None follows the first operand."""
    read: Callable[[int, View], View] = lambda position, view: view
    plain_strides: bool = False
    """Whether each axis of an operand must have a single stride."""


def recognize(call: Call) -> Anchor | None:
    match = _MATCHERS.get(op_name(call) or "")
    if match is None or not is_tensor(call):
        return None
    tensors = [call, *operands(call)]
    if any(dtype_of(tensor) != "float32" or 0 in shape_of(tensor) for tensor in tensors):
        return None
    return match(call)


def _matmul(call: Call) -> Anchor:
    left, right = (shape_of(arg) for arg in call.args)
    result = shape_of(call)
    batch = result[: len(result) - (len(left) > 1) - (len(right) > 1)]
    rows, columns = left[-2] if len(left) > 1 else 1, right[-1] if len(right) > 1 else 1

    def read(position: int, view: View) -> View:
        if position == 0:
            return view.broadcast((*batch, rows, left[-1]))
        if len(right) == 1:
            return view.merge(1, 0)
        if all(size == 1 for size in right[:-2]):
            return view.merge(len(right) - 1, 1)
        return view.broadcast((*batch, *right[-2:]))

    return Anchor("matmul", {}, (*batch, rows, columns), tuple(range(len(result))), read)


def _windowed(family: str, call: Call, shape: Shape, **params: Any) -> Anchor:
    rank = len(shape_of(call))
    return Anchor(family, params, shape, (0, *range(2, rank), 1), plain_strides=True)


def _geometry(attrs: Any) -> dict[str, Any]:
    padding, rank = _integers(attrs.padding), len(attrs.strides)
    return {
        "strides": _integers(attrs.strides),
        "dilation": _integers(attrs.dilation),
        "padding": [[padding[axis], padding[rank + axis]] for axis in range(rank)],
    }


def _integers(values: Sequence[Any]) -> list[int]:
    return [int(value) for value in values]


def _channels_first(*layouts: str) -> bool:
    return all(
        layout[2:] in ("W", "HW", "DHW") and layout[:2] in ("NC", "OI") for layout in layouts
    )


def _conv(call: Call) -> Anchor | None:
    attrs = call.attrs
    if not _channels_first(attrs.data_layout, attrs.kernel_layout, attrs.out_layout):
        return None
    return _windowed("conv", call, shape_of(call), groups=int(attrs.groups), **_geometry(attrs))


def _pool(call: Call) -> Anchor | None:
    attrs, is_max = call.attrs, str(op_name(call)).startswith("max")
    if not _channels_first(attrs.layout, attrs.out_layout):
        return None
    return _windowed(
        "pool",
        call,
        shape_of(call),
        mode="max" if is_max else "average",
        window=_integers(attrs.pool_size),
        count_padding=not is_max and bool(attrs.count_include_pad),
        **_geometry(attrs),
    )


def _tiled_average(call: Call, sizes: Shape) -> Anchor | None:
    """Return the average over equal windows that tile the image, and give it `sizes`."""
    images, channels, *lengths = shape_of(call.args[0])
    if any(length % size for length, size in zip(lengths, sizes, strict=True)):
        return None
    window = [length // size for length, size in zip(lengths, sizes, strict=True)]
    return _windowed(
        "pool",
        call,
        (images, channels, *sizes),
        mode="average",
        window=window,
        count_padding=False,
        strides=window,
        dilation=[1] * len(sizes),
        padding=[[0, 0]] * len(sizes),
    )


def _adaptive_pool(call: Call) -> Anchor | None:
    if not _channels_first(call.attrs.layout, call.attrs.out_layout):
        return None
    return _tiled_average(call, shape_of(call)[2:])


def _mean(call: Call) -> Anchor | None:
    rank, axes = len(shape_of(call.args[0])), call.attrs.axis or ()
    if rank < 4 or sorted(int(axis) % rank for axis in axes) != list(range(2, rank)):
        return _rows(call)
    return _tiled_average(call, (1,) * (rank - 2))


_NORMS = ("layer_norm", "rms_norm")
_SOFTMAXES = ("softmax", "log_softmax")
_REDUCTIONS = ("sum", "prod", "max", "min", "variance", "std")


def row_axes(call: Call) -> list[int] | None:
    """Return the axes that a softmax, norm or reduction runs over, unless it has none."""
    op, attrs, rank = op_name(call), call.attrs, len(shape_of(call.args[0]))
    given = attrs.axes if op in _NORMS else [attrs.axis] if op in _SOFTMAXES else attrs.axis
    return [int(axis) % rank for axis in (range(rank) if given is None else given) if rank] or None


def _rows(call: Call) -> Anchor | None:
    op, attrs, shape = op_name(call), call.attrs, shape_of(call.args[0])
    if (axes := row_axes(call)) is None:
        return None
    params = {"op": op, "axes": sorted(axes)}
    if op in _SOFTMAXES:
        return Anchor("rows", params, shape)
    if op not in _NORMS:
        return Anchor("rows", params, tuple(1 if i in axes else n for i, n in enumerate(shape)))
    row = tuple(shape[axis] for axis in axes)
    is_plain = op == "rms_norm" or (attrs.center and attrs.scale)
    if not is_plain or axes != sorted(axes) or any(shape_of(w) != row for w in call.args[1:]):
        return None

    def read(position: int, view: View) -> View:
        own = dict(zip(axes, view.axes, strict=False))
        spread = View(tuple(own.get(axis, ()) for axis in range(len(shape))), view.offset)
        return spread.broadcast(shape) if position else view

    return Anchor("rows", params | {"epsilon": float(attrs.epsilon)}, shape, read=read)


_MATCHERS: dict[str, Callable[[Call], Anchor | None]] = {
    "matmul": _matmul,
    "mean": _mean,
    **dict.fromkeys((*_NORMS, *_SOFTMAXES, *_REDUCTIONS), _rows),
    **{f"conv{rank}d": _conv for rank in (1, 2, 3)},
    **{f"{mode}_pool{rank}d": _pool for mode in ("max", "avg") for rank in (1, 2, 3)},
    **{f"adaptive_avg_pool{rank}d": _adaptive_pool for rank in (1, 2, 3)},
}

"""Operators that only change where elements are, and so can become part of a map."""

from __future__ import annotations

from fusetune.core.view import View
from fusetune.fusion.calls import Call, op_name, shape_of

_RESHAPES = {"reshape", "flatten", "batch_flatten", "squeeze", "expand_dims"}


def is_reordering(call: Call) -> bool:
    """Tell whether `call` keeps each element exactly once, so that it can be undone."""
    return op_name(call) in _RESHAPES or op_name(call) == "permute_dims"


def is_view(call: Call) -> bool:
    return is_reordering(call) or op_name(call) in ("broadcast_to", "strided_slice")


def apply_view(call: Call, view: View) -> View | None:
    """From the map of the call's operand, return its result's. A dense one never gives None."""
    name = op_name(call)
    if name == "permute_dims":
        return view.permute(_permutation(call))
    if name == "broadcast_to":
        return view.broadcast(shape_of(call))
    if name == "strided_slice":
        return _slice(call, view)
    return view.reshape(shape_of(call))


def undo_reordering(call: Call, view: View) -> View | None:
    """From a map over the call's result, return the same one over its operand."""
    if op_name(call) == "permute_dims":
        order = _permutation(call)
        return view.permute([order.index(axis) for axis in range(len(order))])
    return view.reshape(shape_of(call.args[0]))


def _permutation(call: Call) -> list[int]:
    rank = len(shape_of(call))
    axes = call.attrs.axes
    return list(reversed(range(rank))) if axes is None else [int(axis) % rank for axis in axes]


def _slice(call: Call, view: View) -> View | None:
    axes, *bounds = ([int(field) for field in arg.fields] for arg in call.args[1:])
    for axis, *limits in zip(axes, *bounds, strict=True):
        kept = range(view.shape[axis])[slice(*limits)]
        sliced = view.slice(axis % len(view.axes), kept)
        if sliced is None:
            return None
        view = sliced
    return view

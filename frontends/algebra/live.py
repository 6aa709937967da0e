"""Follows an axis whose length depends on the values, such as the boxes that a detector keeps.

Such an axis has a fixed capacity. Only its first `count` entries are live, and the rest is padding.
An operator may touch the tensor only if it treats each entry of that axis by itself, so that the
padding cannot reach a live value. lengths.py has the ways to make, fill and pack such tensors.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from fusetune.core.size import exact_quotient
from fusetune.operators.calls import shape_of
from fusetune.operators.plain_calls import flat_arguments

ELEMENTWISE = frozenset(
    """abs acos acosh add asin asinh astype atan atanh bitwise_and bitwise_not bitwise_or
    bitwise_xor broadcast_to ceil clip cos cosh divide equal erf exp floor floor_divide floor_mod
    gelu gelu_tanh greater greater_equal isnan leakyrelu left_shift less less_equal log logical_and
    logical_not logical_or logical_xor maximum minimum mod multiply negative not_equal power relu
    right_shift round rsqrt sigmoid sign silu sin sinh sqrt square subtract tan tanh trunc
    where quantize dequantize""".split()  # noqa: SIM905
)
_REDUCTIONS = ("sum", "prod", "mean", "max", "min", "variance")
_BY_IMAGE = tuple(f"{op}{n}d" for op in ("conv", "max_pool", "avg_pool") for n in (1, 2, 3))

MIXES = (
    "it would mix the entries of an axis whose length depends on the inputs' values; end the model "
    "before it, or select with `where` instead"
)
TWO_AXES = "its result would have two axes whose lengths depend on the inputs' values"


@dataclass(frozen=True, eq=False)
class Live:
    """`count` is a scalar Tensor of int64."""

    axis: int
    count: Any


def op_name(call: Any) -> str:
    return str(getattr(getattr(call, "op", None), "name", "")).rpartition(".")[2]


def follow(call: Any, result: Any, known: Mapping[Any, Live], is_elementwise: bool) -> list[Live]:
    """Return where each live axis of the operands of `call` is in its `result`."""
    found = []
    for position, operand in enumerate(flat_arguments(call)):
        if (live := known.get(operand)) is None:
            continue
        if not hasattr(result.ty, "shape"):
            raise ValueError(MIXES)
        op = "add" if is_elementwise else op_name(call)
        before, after = (shape_of(each) for each in (operand, result))
        axis = _moved(op, call, position, live.axis, before, after)
        if axis is None or (merged := exact_quotient(after[axis], before[live.axis])) is None:
            raise ValueError(MIXES)
        if merged not in (0, 1) and op != "reshape":
            raise ValueError(MIXES)
        found.append(
            Live(axis, live.count * merged) if merged not in (0, 1) else replace(live, axis=axis)
        )
    if len({each.axis for each in found}) > 1:
        raise ValueError(TWO_AXES)
    return found


def _moved(
    op: str, call: Any, position: int, axis: int, before: tuple[int, ...], after: tuple[int, ...]
) -> int | None:
    from_end, attrs = len(after) - len(before) + axis, call.attrs

    def named(axes: Any) -> list[int]:
        return [int(each) % len(before) for each in axes]

    if op in ELEMENTWISE:
        return from_end
    if op == "reshape":
        # The axis may swallow those after it. With a capacity of 1, it could be any of several.
        starts = (i for i, size in enumerate(after) if size not in (0, 1))
        found = (i for i in starts if prod(after[:i]) == prod(before[:axis]))
        return next(found, None) if before[axis] != 1 else None
    if op == "permute_dims":
        return named(attrs.axes).index(axis)
    if op == "strided_slice":
        return None if axis in named(call.args[1].fields) else axis
    if op == "flip":
        return None if axis in named([attrs.axis]) else axis
    if op == "pad":
        return axis
    if op in ("concat", "softmax", "log_softmax"):
        return None if axis in named([attrs.axis]) else axis
    if op in _REDUCTIONS and attrs.axis is not None and axis not in named(attrs.axis):
        return axis if attrs.keepdims else axis - sum(each < axis for each in named(attrs.axis))
    if op == "layer_norm" and position == 0:
        return None if axis in named(attrs.axes) else axis
    if op == "take":
        taken = int(attrs.axis)
        if position == 1:
            return taken + axis
        return axis if axis < taken else from_end if axis > taken else None
    if op == "matmul" and min(len(each.ty.shape) for each in call.args) > 1:
        return None if axis == len(before) - 1 - position else from_end
    return 0 if op in _BY_IMAGE and position == axis == 0 else None

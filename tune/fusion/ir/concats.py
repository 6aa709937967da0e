"""Reading a concat."""

from __future__ import annotations

from fusetune.operators import calls
from fusetune.operators.calls import Call, Expr, op_name, shape_of
from fusetune.tir.sizes import has_known_shape


def is_concat(call: Call) -> bool:
    if op_name(call) != "concat" or call.attrs.axis is None or not has_known_shape(call.ty):
        return False
    return 0 not in shape_of(call) and all(calls.is_tensor(each) for each in calls.operands(call))


def concat_axis(call: Call) -> int:
    return int(call.attrs.axis) % len(shape_of(call))


def pieces_of(call: Call) -> list[tuple[Expr, tuple[int, int]]]:
    """Return each input that is not empty, with its start and length along the concat's axis."""
    start, pieces = 0, []
    for value in calls.operands(call):
        if 0 not in shape_of(value):
            length = shape_of(value)[concat_axis(call)]
            pieces.append((value, (start, length)))
            start += length
    return pieces

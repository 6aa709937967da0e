"""The operators by which an epilogue takes its anchor's columns in pairs.

a = y[..., 0::2]; b = y[..., 1::2]     the halves
c = silu(a) * b                        a result with a column for each pair, or
d = stack([a * cos - b * sin, b * cos + a * sin], -1)      one with both again
"""

from __future__ import annotations

from collections.abc import Callable

from tvm import relax

from fusetune.core.region import are_fixed
from fusetune.core.view import View
from fusetune.core.workload import HALVES, INTERLEAVE, Step
from fusetune.fusion.ir.graph import Graph
from fusetune.operators import calls
from fusetune.operators.calls import Call, Expr, Var, op_name, shape_of
from fusetune.operators.views import apply_view


def half_columns(length: int, side: int, *, interleaved: bool) -> range:
    """Return where the first or the second of each pair is: side by side, or half a row apart."""
    half = length // 2
    return range(side, length, 2) if interleaved else range(side * half, (side + 1) * half)


def half_view(view: View, side: int, *, interleaved: bool) -> View | None:
    if not view.axes or not are_fixed(view.shape[-1]) or view.shape[-1] % 2 or 0 in view.shape:
        return None
    kept = half_columns(view.shape[-1], side, interleaved=interleaved)
    return view.slice(len(view.axes) - 1, kept.start, len(kept), kept.step)


def half_of(value: Expr, side: int, *, interleaved: bool = True) -> Call:
    shape = shape_of(value)
    kept = half_columns(shape[-1], side, interleaved=interleaved)
    return relax.op.strided_slice(value, [len(shape) - 1], [kept.start], [kept.stop], [kept.step])


def side_of(call: Call, *, interleaved: bool = True) -> int | None:
    """Return which half of its operand's columns `call` takes, if it takes one."""
    if op_name(call) != "strided_slice":
        return None
    whole = View.dense(shape_of(call.args[0]))
    halves = [half_view(whole, side, interleaved=interleaved) for side in range(2)]
    return halves.index(taken) if (taken := apply_view(call, whole)) in halves else None


def is_read_in_pairs(graph: Graph, value: Var, *, interleaved: bool = True) -> bool:
    """Tell whether the two halves of its columns are all that is read of `value`."""
    readers = map(graph.producer, graph.consumers[value])
    return [side_of(each, interleaved=interleaved) for each in readers] in ([0, 1], [1, 0])


def is_interleaving(call: Call) -> bool:
    """Simplification leaves no stack of the model's own."""
    return op_name(call) == "stack" and len(list(calls.operands(call))) == shape_of(call)[-1] == 2


def pairing_step(call: Call, name_of: Callable[[Expr], str]) -> Step:
    side = side_of(call)
    op = INTERLEAVE if side is None else HALVES[side]
    return Step(op, tuple(map(name_of, calls.operands(call))))

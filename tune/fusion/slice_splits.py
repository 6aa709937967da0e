"""Turns a split into slices, which consumers read in place."""

from __future__ import annotations

from tvm import relax

from fusetune.fusion.calls import Expr, Var, has_fixed_shape, is_tensor, op_name
from fusetune.fusion.graph import Graph, Rewriter, rewrite


def slice_splits(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(rewriter: Rewriter, var: Var, call: Expr) -> Expr | None:
    if op_name(call) != "split" or not has_fixed_shape(var.ty):
        return None
    if is_tensor(var):
        return call.args[0]
    axis, start, pieces = call.attrs.axis, 0, []
    for piece in var.ty.fields:
        stop = start + int(piece.shape.values[axis])
        sliced = relax.op.strided_slice(call.args[0], [axis], [start], [stop])
        pieces.append(rewriter.emit(sliced, ["split"]))
        start = stop
    return relax.Tuple(pieces)

"""Leaves each matrix that is to be packed only where a product or a look-up reads it.

There it is a variable with no values, which no pass can fold or copy. Any other reader gets a plain
constant.
"""

from __future__ import annotations

from fusetune.core.view import View
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.operators import calls
from fusetune.operators.calls import Call, Expr, Var, is_constant, op_name, shape_of
from fusetune.operators.views import apply_view, is_view


def defer_weights(graph: Graph) -> Graph:
    return (
        rewrite(graph, _rule) if any(each.matrix for each in graph.provenance.values()) else graph
    )


def _rule(rewriter: Rewriter, var: Var, call: Call) -> Expr | None:
    read = list(calls.operands(call))
    if not any(map(rewriter.matrix, read)):
        return None
    if is_view(call) and not is_constant(read[0]) and (matrix := rewriter.matrix(read[0])):
        whole = View.dense(matrix.shape)
        if (view := apply_view(call, whole)) in (whole, whole.permute([1, 0])):
            return rewriter.defer(matrix if view == whole else matrix.transposed(), read[:1])

    def operand(position: int, value: Expr) -> Expr:
        if (matrix := rewriter.matrix(value)) is None:
            return value
        if position == place_of_weights(call, is_table=matrix.is_table):
            return rewriter.defer(matrix, [value]) if is_constant(value) else value
        return rewriter.derive(
            calls.value_of(value) if is_constant(value) else matrix.values(), [value]
        )

    operands = map(operand, range(len(read)), read)
    return calls.map_operands(call, lambda _: next(operands))


def place_of_weights(call: Call, *, is_table: bool) -> int | None:
    if not is_table:
        return 1 if op_name(call) == "matmul" and shape_of(call.args[0]) else None
    is_by_rows = op_name(call) == "take" and call.attrs.axis in (0, -2)
    return 0 if is_by_rows and call.attrs.mode in ("clip", "wrap") else None

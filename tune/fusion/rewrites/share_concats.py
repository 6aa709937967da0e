"""Builds a concat on an earlier one that lacks only its last input, as in a DenseNet block.

The earlier one can then lie inside the later one's buffer, and nothing is written twice.
"""

from __future__ import annotations

from tvm import relax

from fusetune.fusion.ir.concats import concat_axis, is_concat
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.operators import calls
from fusetune.operators.calls import Expr, Var


def share_concats(graph: Graph) -> Graph:
    earlier: dict[tuple[object, ...], Var] = {}

    def rule(rewriter: Rewriter, var: Var, call: Expr) -> Expr | None:
        if not is_concat(call):
            return None
        axis, inputs = concat_axis(call), list(calls.operands(call))
        if len(inputs) == 1:
            return inputs[0]
        result = None
        if (prefix := earlier.get((axis, *inputs[:-1]))) is not None:
            joined = relax.op.concat([prefix, inputs[-1]], axis)
            result = rewriter.emit(joined, graph.sources[var])
        earlier[axis, *inputs] = var if result is None else result
        return result

    return rewrite(graph, rule)

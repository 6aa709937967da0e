"""Takes the least or the greatest of a whole tensor in two steps, of which the first has many rows.

As one row, it would have one thread of a CPU, or one block of a GPU. A scale that is chosen at run
time starts so.
"""

from __future__ import annotations

from tvm import relax

from fusetune.fusion.ir.anchors import row_axes
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.operators.calls import Call, Expr, Var, dtype_of, op_name, shape_of


def split_extremes(graph: Graph) -> Graph:
    has_quantizers = any(op_name(call) == "quantize" for call in graph.bindings.values())
    return rewrite(graph, _rule) if has_quantizers else graph


def _rule(rewriter: Rewriter, var: Var, call: Call) -> Expr | None:
    if (op := op_name(call)) not in ("min", "max") or dtype_of(call) != "float32":
        return None
    x, rank = call.args[0], len(shape_of(call.args[0]))
    if rank < 2 or len(row_axes(call)) < rank:
        return None
    # An image's line is contiguous if its channels come last, and else made of long runs.
    axes = [1, rank - 1] if rank > 3 else [rank - 1]
    reduce = getattr(relax.op, str(op))
    rows = rewriter.emit(reduce(x, axes, True), rewriter.original.sources[var])
    return rewriter.emit(reduce(rows, None, call.attrs.keepdims), rewriter.original.sources[var])

"""Keeps table look-ups inside their tables. TVM's default reads wherever an index points."""

from __future__ import annotations

from tvm import relax

from fusetune.fusion.calls import Expr, Var, dtype_of, op_name
from fusetune.fusion.graph import Graph, Rewriter, rewrite


def bound_takes(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(rewriter: Rewriter, var: Var, call: Expr) -> Expr | None:
    if op_name(call) != "take" or call.attrs.mode != "fast":
        return None
    mode = "nan" if dtype_of(var).startswith("float") else "clip"
    return rewriter.emit(relax.op.take(*call.args, axis=call.attrs.axis, mode=mode), ["take"])

"""Applies the two halves of `constant & variable` to attention's scores one after the other.

Models join a fixed mask, causal or all true, with each input's padding. Apart, the fixed one is
dropped or becomes a bound on the keys, and the padding needs no value for each query.
"""

from __future__ import annotations

from tvm import relax

from fusetune.fusion.ir import calls
from fusetune.fusion.ir.calls import Expr, Var, is_constant, is_literal, op_name, shape_of, value_of
from fusetune.fusion.ir.epilogues import is_elementwise
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite


def split_masks(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(rewriter: Rewriter, var: Var, call: Expr) -> Expr | None:
    if op_name(call) != "where" or not is_elementwise(call):
        return None
    condition, scores, fill = call.args
    both = rewriter.producer(condition)
    if op_name(both) != "logical_and" or not is_literal(fill) or shape_of(scores) != shape_of(var):
        return None
    fixed, variable = sorted(both.args, key=is_constant, reverse=True)
    readers = map(rewriter.original.producer, rewriter.original.consumers[var])
    if not is_constant(fixed) or "softmax" not in map(op_name, readers):
        return None
    padded = relax.op.where(variable, scores, fill)
    result = rewriter.emit(padded, rewriter.original.sources[var])
    if value_of(fixed).all():
        return result
    return rewriter.emit(calls.remade(call, [fixed, result, fill]), rewriter.sources[condition])

"""Applies the two halves of `constant & variable` to attention's scores one after the other.

Models join a fixed mask, causal or all true, with each input's padding. Apart, the fixed one is
dropped or becomes a bound on the keys, and the padding needs no value for each query.
"""

from __future__ import annotations

from dataclasses import replace

from tvm import relax

from fusetune.fusion.ir.epilogues import is_elementwise
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.operators.calls import Expr, Var, is_scalar, op_name, shape_of
from fusetune.operators.named_attention import NamedAttention, ScoreStep
from fusetune.operators.tables import table_of


def split_masks(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(rewriter: Rewriter, var: Var, call: Expr) -> Expr | None:
    if attention := NamedAttention.of(call):
        *earlier, last = attention.steps
        if last.op != "where" or not (halves := _halves(rewriter, last)):
            return None
        split = replace(attention, steps=(*earlier, *halves))
        return rewriter.emit(split.as_call(var.ty), split.sources)
    if op_name(call) != "where" or not is_elementwise(call):
        return None
    condition, scores, fill = call.args
    readers = map(rewriter.original.producer, rewriter.original.consumers[var])
    if not is_scalar(fill) or shape_of(scores) != shape_of(var):
        return None
    if "softmax" not in map(op_name, readers):
        return None
    halves = _halves(rewriter, ScoreStep("where", condition, rewriter.original.sources[var]))
    for half in halves:
        scores = rewriter.emit(relax.op.where(half.operand, scores, fill), half.sources)
    return scores if halves else None


def _halves(rewriter: Rewriter, mask: ScoreStep) -> list[ScoreStep]:
    """Return the variable half, and then the fixed one unless it hides nothing."""
    if op_name(both := rewriter.producer(mask.operand)) != "logical_and":
        return []
    variable, fixed = sorted(both.args, key=lambda x: table_of(x, rewriter.producer) is not None)
    if (table := table_of(fixed, rewriter.producer)) is None:
        return []
    padding = replace(mask, operand=variable)
    if table.values.all():
        return [padding]
    return [padding, ScoreStep("where", fixed, rewriter.sources[mask.operand])]

"""Replaces a named attention by its definition, where it is not to become one kernel."""

from __future__ import annotations

from fusetune.core.families import Attention
from fusetune.core.size import most
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.fusion.options import FusionOptions
from fusetune.operators.calls import Expr, Var, shape_of
from fusetune.operators.named_attention import NamedAttention


def spell_out_attention(graph: Graph, options: FusionOptions) -> Graph:
    """A user's pattern comes before attention, and may name the operators inside one."""
    is_fused = options.allows("attention") and Attention in options.families

    def rule(rewriter: Rewriter, var: Var, call: Expr) -> Expr | None:
        if (attention := NamedAttention.of(call)) is None:
            return None
        widest = max(most(shape_of(each)[-1]) for each in (attention.query, attention.value))
        if is_fused and not options.patterns and widest <= Attention.widest_head:
            return None
        return rewriter.emit(attention.spell_out(rewriter.emit), ["matmul"])

    return rewrite(graph, rule)

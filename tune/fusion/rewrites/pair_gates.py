"""Puts column j of a layer's first half next to column j of its second, where a gate joins them.

    y = x @ [g₀ g₁ … u₀ u₁ …]; silu(y[:, :n]) * y[:, n:]           becomes
    y = x @ [g₀ u₀ g₁ u₁ …]; silu(y[:, 0::2]) * y[:, 1::2]

Whatever tile holds one of them then holds the other too, so the gate can be the layer's epilogue.
Two layers that share an input have been merged into one by now.
"""

from __future__ import annotations

import numpy as np

from fusetune.fusion.ir.epilogues import compares, is_elementwise
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.fusion.ir.pairs import half_of, is_read_in_pairs, side_of
from fusetune.fusion.ir.reasons import Cause
from fusetune.fusion.rewrites.linear_layers import linear_layers
from fusetune.operators.calls import Expr, Var, is_constant, op_name, shape_of

_MOST_STEPS = 24
"""Between the halves and where they meet."""


def pair_gates(graph: Graph) -> Graph:
    layers = {
        layer.result: layer
        for layer in linear_layers(graph)
        if is_read_in_pairs(graph, layer.result, interleaved=False)
    }
    sides: dict[Var, int | None] = {}

    def rule(rewriter: Rewriter, var: Var, call: Expr) -> Expr | None:
        if (side := sides.get(var)) is not None:
            return rewriter.emit(half_of(call.args[0], side), graph.sources[var])
        if (layer := layers.get(var)) is None:
            return None
        halves = graph.in_order(graph.consumers[var])
        steps, reason = _until_joined(graph, halves)
        if reason is None:
            sides.update({h: side_of(graph.bindings[h], interleaved=False) for h in halves})
            return layer.emit_reordered(rewriter, np.arange(layer.columns).reshape(2, -1).T.ravel())
        if steps:
            rewriter.refuse("gates", graph.ops([*layer.members, *steps]), reason)
        return None

    return rewrite(graph, rule)


def _until_joined(graph: Graph, halves: tuple[Var, ...]) -> tuple[list[Var], str | None]:
    """Return the steps after the halves, and why they do not end in one value, if they do not."""
    members = list(halves)
    while len(members) < _MOST_STEPS:
        readers = (r for var in members for r in graph.consumers[var] if r is not None)
        steps = (r for r in graph.in_order(readers) if r not in members)
        if (step := next((r for r in steps if _can_follow(graph, r, members)), None)) is None:
            break
        members.append(step)
        if graph.escape(members[:-1], members) is None:
            return members[2:], None
    live = (var for var in members if graph.escape([var], members))
    names = " and ".join(str(op_name(graph.bindings[var])) for var in live)
    return members[2:], Cause.GATE_IS_READ(f"the results of {names} are each needed elsewhere")


def _can_follow(graph: Graph, step: Var, members: list[Var]) -> bool:
    call = graph.bindings[step]
    if not is_elementwise(call) or compares(call, members):
        return False
    is_closed = all(each in members or is_constant(each) for each in graph.reads[step])
    return is_closed and shape_of(step) == shape_of(members[0])

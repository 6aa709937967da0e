"""Puts a quantiser before each chosen layer, and rounds its weights.

With static ranges, all that read a convolution's input read its integers, so that the floats need
not be stored. A matmul's input stays in floats for the others: a transformer's residual stream has
outliers, and would lose too much.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial

from tvm import relax

from fusetune.core.arrays import Array
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.integers.encodings import Static
from fusetune.integers.plan import Choice, find_layers
from fusetune.operators import calls
from fusetune.operators.calls import Call, Expr, Var, op_name


def insert_quantizers(graph: Graph, plan: Mapping[Hashable, Choice], has_ranges: bool) -> Graph:
    """Each quantiser is tapped, and named for the first layer that reads it."""
    found = find_layers(graph, has_ranges)
    layers = dict(found.values())
    chosen = {var: plan[key] for key, (var, _) in found.items() if key in plan}
    chosen = {var: each for var, each in chosen.items() if each.is_taken}
    shared = {
        x: var
        for var, each in reversed(chosen.items())
        if isinstance(each.encoding, Static) and layers[var].family.takes_images
        if (x := graph.reads[var][0]) in graph.bindings
    }
    rounded: dict[tuple[Expr, object], Var] = {}
    taps: dict[str, Var] = {}

    def input_of(rewriter: Rewriter, var: Var) -> Var:
        x, choice = rewriter.current(graph.reads[var][0]), chosen[var]
        if (key := (x, (choice.encoding, id(choice.factors)))) not in rounded:
            read = partial(_evened, rewriter, x, choice.factors)
            integers, rounded[key] = choice.encoding.emit(rewriter, read)
            taps[f"{len(taps)}: the input of {chosen[var].name}"] = integers
        return rounded[key]

    def rule(rewriter: Rewriter, var: Var, call: Call) -> Expr | None:
        if var in chosen:
            stated = chosen[var].weights
            weights = rewriter.derive(stated.values, call.args[1:], stated)
            product = calls.remade(call, [input_of(rewriter, var), weights])
            return rewriter.emit(product, graph.sources[var])
        read = [x for x in graph.reads[var] if x in shared and var not in layers and op_name(call)]
        return (
            calls.substitute(call, {x: input_of(rewriter, shared[x]) for x in read})
            if read
            else None
        )

    return replace(rewrite(graph, rule), taps=taps)


def _evened(rewriter: Rewriter, x: Expr, factors: Array | None) -> Expr:
    return x if factors is None else rewriter.emit(relax.op.multiply(x, rewriter.weight(factors)))

"""Moves a number that scales one side of a product of activations to the product's result.

Exporters scale attention's queries, its keys or both. On the scores, the scale costs no kernel.
"""

from __future__ import annotations

from dataclasses import replace

from tvm import relax

from fusetune.fusion.ir.epilogues import is_elementwise
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.operators import calls
from fusetune.operators.calls import Expr, Var, is_scalar, op_name, shape_of
from fusetune.operators.named_attention import NamedAttention, ScoreStep
from fusetune.operators.views import is_view

_MOST_VIEWS = 8
_FACTORS = 2**-10, 2**10
"""A factor beyond these may be what keeps the product within range."""


def sink_scales(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(rewriter: Rewriter, var: Var, call: Expr) -> Expr | None:
    if attention := NamedAttention.of(call):
        return _into_attention(rewriter, var, attention)
    if op_name(call) != "matmul" or any(map(calls.is_constant, call.args)):
        return None
    sides = [_unscaled(rewriter, arg, _MOST_VIEWS) for arg in call.args]
    scales = [scale for _, scale in sides if scale is not None]
    if not scales:
        return None
    product = calls.remade(call, [value for value, _ in sides])
    result = rewriter.emit(product, rewriter.original.sources[var])
    for op, number, sources in scales:
        result = rewriter.emit(getattr(relax.op, op)(result, number), sources)
    return result


def _into_attention(rewriter: Rewriter, var: Var, old: NamedAttention) -> Expr | None:
    """The scales of the queries and the keys go to the scores, and the values' to the result."""
    sides = (_unscaled(rewriter, each, _MOST_VIEWS) for each in (old.query, old.key, old.value))
    (query, key, value), (*of_scores, of_result) = zip(*sides, strict=True)
    sunk = tuple(ScoreStep(*scale) for scale in of_scores if scale)
    if not sunk and not of_result:
        return None
    new = replace(old, query=query, key=key, value=value, steps=sunk + old.steps)
    result = rewriter.emit(new.as_call(var.ty), new.sources)
    if of_result:
        op, number, sources = of_result
        result = rewriter.emit(getattr(relax.op, op)(result, number), sources)
    return result


def _unscaled(
    rewriter: Rewriter, value: Expr, views: int
) -> tuple[Expr, tuple[str, Expr, tuple[str, ...]] | None]:
    """Return `value` without its scale, and that scale's operator, number and sources."""
    call = rewriter.sole_producer(value)
    if is_view(call) and views:
        inner, scale = _unscaled(rewriter, call.args[0], views - 1)
        if scale is not None:
            view = calls.remade(call, [inner, *call.args[1:]])
            return rewriter.emit(view, rewriter.sources[value]), scale
    elif (op := op_name(call)) in ("multiply", "divide") and is_elementwise(call):
        x, number = call.args
        if op == "multiply" and is_scalar(x):
            x, number = number, x
        is_plain = is_scalar(number) and not shape_of(number)
        if is_plain and _FACTORS[0] <= abs(calls.scalar_value(number)) <= _FACTORS[1]:
            return x, (str(op), number, rewriter.sources[value])
    return value, None

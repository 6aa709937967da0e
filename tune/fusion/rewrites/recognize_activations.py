"""Turns GELU and SiLU, as exporters spell them out, back into one operator each."""

from __future__ import annotations

import math

from tvm import relax

from fusetune.fusion.ir.epilogues import is_elementwise
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.fusion.ir.match import match
from fusetune.fusion.ir.pattern import Operators, Term
from fusetune.operators.calls import Expr, Var, op_name, shape_of

_op, _x = Operators(), Term()


def _product(a: Term | float, b: Term, c: Term) -> Term:
    return (a * b) * c | (a * c) * b | (b * c) * a


def _gated(curve: Term) -> Term:
    return _product(0.5, _x, 1 + curve) | _x * (1 + curve) / 2


_CUBIC = _x + 0.044715 * (_x**3 | _x * _x * _x) | _x * (1 + _product(0.044715, _x, _x))
_FORMS = (
    (relax.op.nn.silu, _x * _op.sigmoid(_x) | _x / (1 + _op.exp(-_x))),
    (relax.op.nn.gelu, _gated(_op.erf(_x / math.sqrt(2) | _x * math.sqrt(0.5)))),
    (relax.op.nn.gelu_tanh, _gated(_op.tanh(math.sqrt(2 / math.pi) * _CUBIC))),
)


def recognize_activations(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(rewriter: Rewriter, var: Var, call: Expr) -> Expr | None:
    if op_name(call) not in ("multiply", "divide") or not is_elementwise(call):
        return None
    original = rewriter.original
    for activation, form in _FORMS:
        found = match(form, var, original.bindings)
        if found is None or shape_of(found.inputs[_x]) != shape_of(var):
            continue
        members = original.in_order(found.members)
        if reason := original.escape(members[:-1], members):
            rewriter.refuse("activations", original.ops(members), reason)
            return None
        return rewriter.emit(activation(rewriter.current(found.inputs[_x])), original.ops(members))
    return None

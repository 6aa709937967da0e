"""Recognises layer norms and RMS norms that an exporter has spelled out.

Any scale and shift after one become its epilogue.
"""

from __future__ import annotations

from fusetune.core.families.family import Anchor
from fusetune.core.families.rows import Rows
from fusetune.frontends.algebra.literals import is_round
from fusetune.fusion.grouping.heads import Head, Input, uses_of
from fusetune.fusion.ir.anchors import row_axes
from fusetune.fusion.ir.epilogues import is_elementwise
from fusetune.fusion.ir.fused import Refusal
from fusetune.fusion.ir.graph import Graph
from fusetune.fusion.ir.match import match
from fusetune.fusion.ir.pattern import Operators, Term
from fusetune.fusion.ir.reasons import Cause
from fusetune.operators import calls
from fusetune.operators.calls import Expr, Var, op_name, shape_of

_op, _x, _epsilon = Operators(), Term(), Term()


def _mean(term: Term) -> Term:
    return Term("mean", (term,), {"keepdims": True})


def _normalised(term: Term, variance: Term) -> Term:
    padded = variance + _epsilon
    root = _op.sqrt(padded) | padded**0.5
    return term / root | term * (_op.rsqrt(padded) | 1 / root | padded**-0.5)


_CENTRED = _x - _mean(_x)
_VARIANCE = _mean(_op.square(_CENTRED)) | _op.variance(_x, keepdims=True)
_FORMS = {
    "layer_norm": _normalised(_CENTRED, _VARIANCE),
    "rms_norm": _normalised(_x, _mean(_op.square(_x))),
}


def _is_setting(graph: Graph, epsilon: Expr) -> bool:
    """A record holds the epsilon. Some models keep it in a buffer, and a few learn it."""
    return graph.is_number(epsilon) or (
        calls.is_scalar(epsilon) and is_round(calls.scalar_value(epsilon))
    )


def recognize_norm(graph: Graph, var: Var) -> Head | Refusal | None:
    """Return the norm whose result is `var`, if there is one."""
    call = graph.bindings[var]
    if op_name(call) not in ("divide", "multiply") or not is_elementwise(call):
        return None
    for op, form in _FORMS.items():
        found = match(form, var, graph.bindings)
        if found is None or not _is_setting(graph, found.inputs[_epsilon]):
            continue
        x, members = found.inputs[_x], graph.in_order(found.members)
        reductions = [graph.bindings[m] for m in members if not is_elementwise(graph.bindings[m])]
        axes = {tuple(sorted(row_axes(each))) for each in reductions}
        if shape_of(x) != shape_of(var) or () in axes:
            continue
        reason = graph.escape(members[:-1], members)
        if len(axes) > 1:
            reason = Cause.NORM_AXES("its mean and its variance are over different axes")
        if reason:
            return Refusal("norms", graph.ops(members), reason)
        epsilon = calls.scalar_value(found.inputs[_epsilon])
        anchor = Anchor(Rows(op, axes.pop(), epsilon), shape_of(x))
        return Head(anchor, members, (Input(x, uses_of(graph, members, x)),), label=(op,))
    return None

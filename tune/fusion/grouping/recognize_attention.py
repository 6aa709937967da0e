"""Recognises softmax(f(Q Kᵀ)) V, where f is any elementwise chain: scales, masks and biases.

That is how exporters and hand-written layers spell it. One that the source names needs no search.
"""

from __future__ import annotations

from functools import partial
from math import inf, prod

from fusetune.core.families.attention import Attention
from fusetune.core.size import most
from fusetune.fusion.grouping.attention_head import (
    as_batch,
    attention_head,
    causal_diagonal,
    head_of_named,
)
from fusetune.fusion.grouping.heads import Head, Input, uses_of
from fusetune.fusion.ir.anchors import recognize, row_axes
from fusetune.fusion.ir.epilogues import is_elementwise, to_prologue
from fusetune.fusion.ir.fused import Refusal
from fusetune.fusion.ir.graph import Graph
from fusetune.fusion.ir.match import match
from fusetune.fusion.ir.pattern import Operators, Term
from fusetune.fusion.ir.reasons import Cause
from fusetune.operators import calls
from fusetune.operators.calls import Expr, Var, is_constant, op_name, shape_of
from fusetune.operators.named_attention import NamedAttention
from fusetune.operators.tables import table_of
from fusetune.operators.views import is_reshape

_MOST_STEPS = 8

_op, _weights, _scores = Operators(), Term(), Term()
_PEAK = _op.max(_scores, keepdims=True)
# What frameworks put after the softmax, for rows whose every score is masked.
_GUARDS = {
    "empty": _op.where(_op.equal(_PEAK, -inf), 0, _weights),
    "nan": _op.where(_op.isnan(_weights), 0, _weights),
}


def recognize_attention(graph: Graph, var: Var) -> Head | Refusal | None:
    """Return the attention whose result is `var`, if there is one."""
    if named := NamedAttention.of(graph.bindings[var]):
        return head_of_named(graph, var, named)
    if not _is_product(graph, var):
        return None
    if (found := _softmax_before(graph, graph.bindings[var].args[0])) is None:
        return None
    scores, after, zero_rows = found
    if (path := _path_from_product(graph, scores, _MOST_STEPS)) is None:
        return None
    (product, *steps), members = path, graph.in_order([*path, *after, var])
    (q, k), v = graph.bindings[product].args, graph.bindings[var].args[1]
    batch, depth, features = shape_of(product)[:-2], shape_of(q)[-1], shape_of(v)[-1]
    reason = graph.escape(members[:-1], members)
    if prod(shape_of(var)[:-2]) != prod(batch):
        reason = "its values have a larger batch than its scores"
    if max(most(depth), most(features)) > Attention.widest_head:
        reason = Cause.WIDE_HEADS(f"its heads are wider than {Attention.widest_head}")
    if reason:
        return Refusal("attention", graph.ops(members), reason)

    is_alone = sum(not calls.is_scalar(x) for x, _ in to_prologue(graph, product, steps)[1]) == 1
    diagonals = {step: _causal_diagonal(graph, step, steps, is_alone) for step in steps}
    causal = next((step for step in steps if diagonals[step] is not None), None)
    prologue, masks = to_prologue(graph, product, steps, skipped=causal)
    computed = [step for step in steps if step is not causal]
    return attention_head(
        Attention(diagonals.get(causal), zero_rows),
        members,
        [(q, (product, 0)), (k, (product, 1)), (v, (var, 1))],
        batch,
        prologue,
        [
            Input(mask, uses_of(graph, computed, mask), partial(as_batch, shape_of(reader)))
            for mask, reader in masks
        ],
    )


def _softmax_before(graph: Graph, weights: Expr) -> tuple[Expr, list[Var], str | None] | None:
    """Return the scores whose softmax `weights` are, the bindings from there on, and a guard."""
    members: list[Var] = []
    while _keeps_matrices(graph, weights) and len(members) < _MOST_STEPS:
        members.append(weights)
        weights = graph.bindings[weights].args[0]
    guards = ((name, match(form, weights, graph.bindings)) for name, form in _GUARDS.items())
    name, guard = next((each for each in guards if each[1] is not None), ("", None))
    if guard is not None:
        weights, members = guard.inputs[_weights], [*members, *guard.members]
    if op_name(softmax := graph.producer(weights)) != "softmax":
        return None
    scores, members = softmax.args[0], [*members, weights]
    for call in (graph.bindings[var] for var in members):
        if op_name(call) in ("softmax", "max"):
            is_over_keys = row_axes(call) == (len(shape_of(scores)) - 1,)
            if not is_over_keys or not call.args[0].same_as(scores):
                return None
    return scores, members, name or None


def _is_product(graph: Graph, value: Expr) -> bool:
    call = graph.producer(value)
    if op_name(call) != "matmul" or recognize(graph, call) is None:
        return False
    return all(len(shape_of(arg)) > 1 and not is_constant(arg) for arg in call.args)


def _keeps_matrices(graph: Graph, value: Expr) -> bool:
    """Tell whether `value` is a reshape of the batch axes alone."""
    call = graph.producer(value)
    return is_reshape(call) and shape_of(call.args[0])[-2:] == shape_of(value)[-2:]


def _path_from_product(graph: Graph, scores: Expr, most: int) -> list[Var] | None:
    """Return a matmul, and the chain of steps from it to `scores`."""
    if _is_product(graph, scores):
        return [scores]
    call = graph.producer(scores)
    if most and _keeps_matrices(graph, scores):
        sources = [call.args[0]]
    elif most and call is not None and is_elementwise(call) and calls.dtype_of(call) == "float32":
        sources = [each for each in calls.operands(call) if shape_of(each) == shape_of(scores)]
    else:
        return None
    paths = (_path_from_product(graph, source, most - 1) for source in sources)
    return next(([*path, scores] for path in paths if path), None)


def _causal_diagonal(graph: Graph, step: Var, steps: list[Var], is_alone: bool) -> int | None:
    """Return the diagonal, if `step` applies a constant mask that is causal."""
    call, later = graph.bindings[step], steps[steps.index(step) + 1 :]
    tables = [table_of(each, graph.producer) for each in calls.operands(call)]
    constants = [each.values for each in tables if each]
    # Only sums leave a hidden score hidden.
    if not all(op_name(each) == "add" or is_reshape(each) for each in map(graph.producer, later)):
        return None
    if op_name(call) == "add" and len(constants) == 1:
        visible = constants[0] == 0
        return causal_diagonal(visible, constants[0][~visible], shape_of(step), is_alone)
    if op_name(call) == "where" and len(constants) == 2 and tables[0]:
        visible = ~constants[0] if tables[1] else constants[0]
        return causal_diagonal(visible, constants[1], shape_of(step), is_alone)
    return None

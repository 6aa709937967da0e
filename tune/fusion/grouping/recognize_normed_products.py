"""Gives a packed matmul the norm before it. Its kernels copy the rows that they multiply anyway."""

from __future__ import annotations

from dataclasses import replace

from fusetune.core.families.rows import Rows
from fusetune.fusion.grouping.heads import Head, Input, head_of_call, uses_of
from fusetune.fusion.grouping.recognize_norms import recognize_norm
from fusetune.fusion.ir.anchors import recognize
from fusetune.fusion.ir.fused import Refusal
from fusetune.fusion.ir.graph import Graph
from fusetune.operators.calls import Expr, Var, is_constant, op_name, shape_of
from fusetune.operators.views import is_reshape


def recognize_normed_product(graph: Graph, var: Var) -> Head | Refusal | None:
    """Return the product whose result is `var`, if it follows a norm."""
    if op_name(call := graph.bindings[var]) != "call_dps_packed":
        return None
    if (anchor := recognize(graph, call)) is None or not anchor.family.after_norm("rms_norm", 0):
        return None
    (value, panels), members = graph.reads[var], [var]
    shape = shape_of(value)
    while is_reshape(graph.producer(value)) and shape_of(graph.reads[value][0])[-1:] == shape[-1:]:
        members.append(value)
        value = graph.reads[value][0]
    rows: list[Expr] = []
    for op in ("add", "multiply"):
        if step := _by_a_row(graph, value, op):
            members.append(value)
            value, rows = step[0], [step[1], *rows]
    if (norm := _norm(graph, value)) is None:
        return None
    x, *own = (each.value for each in norm.inputs)
    kind = norm.anchor.family.norm_over(len(shape_of(x)) - 1)
    normed = kind and anchor.family.after_norm(*kind)
    only_shifts = op_name(graph.bindings[members[-1]]) == "add"
    if only_shifts or (own and rows) or not normed:
        return None
    inside = graph.in_order([*norm.members, *members])
    if reason := graph.escape(inside[:-1], inside):
        return Refusal("norms", graph.ops(inside), reason)
    inputs = (
        Input(x, uses_of(graph, inside, x), lambda view: view.reshape(shape)),
        Input(panels, ((var, 1),)),
        *(
            Input(r, uses_of(graph, inside, r), lambda v: v.broadcast(shape[-1:]))
            for r in own + rows
        ),
    )
    return Head(replace(anchor, family=normed), inside, inputs, label=norm.label)


def _by_a_row(graph: Graph, value: Expr, op: str) -> tuple[Expr, Expr] | None:
    """Return the two operands, if `value` is `op` of a tensor and one constant row, or number."""
    if op_name(graph.producer(value)) != op:
        return None
    x, row = sorted(graph.reads[value], key=is_constant)
    is_row = is_constant(row) and shape_of(row) in ((), shape_of(value)[-1:])
    return (x, row) if is_row and shape_of(x) == shape_of(value) else None


def _norm(graph: Graph, value: Expr) -> Head | None:
    if op_name(graph.producer(value)) in ("layer_norm", "rms_norm"):
        return head_of_call(graph, value, [Rows])
    found = recognize_norm(graph, value) if value in graph.bindings else None
    return found if isinstance(found, Head) else None

"""Anchors for the operators that have no template of their own: TVM's definition is used."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax

from fusetune.fusion import calls
from fusetune.fusion.calls import Call, Expr, Var
from fusetune.fusion.graph import Graph
from fusetune.schedules.generic_body import merge_calls


def describe(graph: Graph, call: Call) -> Mapping[str, Any]:
    """Return the workload parameters that identify `call`, apart from its tensors."""
    name = calls.op_name(call)
    if name == "call_tir":
        # Opaque TIR has no description but its text.
        text = graph.functions[call.args[0]].without_attr("global_symbol").script()
        return {"op": "tir", "sha256": hashlib.sha256(text.encode()).hexdigest()}
    return {"op": name, "args": _plain(call.args), "attrs": _plain(call.attrs)}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, tvm.tirx.IntImm):
        return value.value
    if isinstance(value, float | tvm.tirx.FloatImm):
        # As text, since JSON has no infinity.
        return repr(float(getattr(value, "value", value)))
    if isinstance(value, tvm.ir.Tuple | relax.ShapeExpr):
        return _plain(value.fields if isinstance(value, tvm.ir.Tuple) else value.values)
    if isinstance(value, tvm.ir.Expr) and calls.is_tensor(value):
        return "tensor"
    if isinstance(value, tvm.ir.Array | list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, tvm.ir.Attrs):
        fields = type(value).__tvm_ffi_type_info__.fields
        return {field.name: _plain(getattr(value, field.name)) for field in fields}
    return str(value)


def legalize(graph: Graph, var: Var) -> tvm.tirx.PrimFunc:
    """Return the unscheduled function of a binding, which takes its operands, then its results."""
    params: list[Var] = []

    def to_param(operand: Expr) -> Var:
        params.append(relax.Var(f"input{len(params)}", operand.ty))
        return params[-1]

    call = calls.map_operands(graph.bindings[var], to_param)
    return merge_calls(graph.extract(params, [(var, call)]))

"""Anchors for the operators that have no template of their own: TVM's definition is used."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax

from fusetune.fusion.ir import calls
from fusetune.fusion.ir.calls import Call
from fusetune.fusion.ir.graph import Graph


def describe(graph: Graph, call: Call) -> Mapping[str, Any]:
    """Return the workload parameters that identify `call`, apart from its tensors."""
    name = calls.op_name(call)
    if name == "call_tir":
        function = graph.functions[call.args[0]]
        if "fusetune.operator" in function.attrs:
            return dict(json.loads(function.attrs["fusetune.operator"]))
        # A user's own TIR has no description but its text.
        text = function.without_attr("global_symbol").script()
        return {"op": "tir", "sha256": hashlib.sha256(text.encode()).hexdigest()}
    return {"op": name, "args": plain_attribute(call.args), "attrs": plain_attribute(call.attrs)}


def plain_attribute(value: Any) -> Any:
    """Return an attribute or an argument as JSON can hold it."""
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, tvm.tirx.IntImm):
        return value.value
    if isinstance(value, float | tvm.tirx.FloatImm):
        # As text, since JSON has no infinity.
        return repr(float(getattr(value, "value", value)))
    if isinstance(value, tvm.ir.Tuple | relax.ShapeExpr):
        return plain_attribute(value.fields if isinstance(value, tvm.ir.Tuple) else value.values)
    if isinstance(value, tvm.ir.Expr) and calls.is_tensor(value):
        return "tensor"
    if isinstance(value, tvm.ir.Array | list | tuple):
        return [plain_attribute(item) for item in value]
    if isinstance(value, tvm.ir.Attrs):
        fields = type(value).__tvm_ffi_type_info__.fields
        return {field.name: plain_attribute(getattr(value, field.name)) for field in fields}
    return str(value)

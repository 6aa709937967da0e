"""Relax calls as plain data, which families recognise and records can hold."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax

from fusetune.core.families.family import Operator
from fusetune.core.families.generic import Generic
from fusetune.operators.calls import shape_of
from fusetune.tir.sizes import name_of, size_named

Functions = Mapping[tvm.ir.GlobalVar, Any]
"""What the `call_tir` calls of a module call."""


def _own_kernel(call: Any, functions: Functions) -> dict[str, Any] | None:
    """Return the name and the attributes that `emit_kernel` gave a call, if it made it."""
    is_tir = call.op.name == "relax.call_tir"
    text = (functions[call.args[0]].attrs or {}).get("fusetune.operator") if is_tir else None
    return dict(json.loads(text, object_hook=_with_sizes)) if text else None


def described(name: str, attributes: Mapping[str, Any]) -> dict[str, str]:
    """Return the attribute by which records know a function that defines an operator of ours."""
    own = {"op": name, "attrs": attributes}
    return {"fusetune.operator": json.dumps(own, default=lambda size: {"size": name_of(size)})}


def _with_sizes(data: dict[str, Any]) -> Any:
    return size_named(data["size"]) if [*data] == ["size"] else data


def operator_name(call: Any, functions: Functions) -> str:
    own = _own_kernel(call, functions)
    return str(own["op"] if own else call.op.name.rpartition(".")[2])


def as_operator(call: Any, functions: Functions) -> Operator:
    """The call must give one tensor, and all its shapes must be known."""
    own = _own_kernel(call, functions)
    attributes = own["attrs"] if own else plain_attribute(call.attrs) or {}
    shapes = tuple(map(shape_of, tensors_of(call)))
    return Operator(operator_name(call, functions), attributes, shapes, shape_of(call))


def flat_arguments(call: Any) -> list[Any]:
    """Return a call's arguments, with those in a tuple spelled out."""
    nested = (each.fields if isinstance(each, tvm.ir.Tuple) else [each] for each in call.args)
    return [each for fields in nested for each in fields]


def tensors_of(call: Any) -> list[Any]:
    return [each for each in flat_arguments(call) if isinstance(each.ty, relax.TensorType)]


def as_generic(call: Any, functions: Functions) -> Generic:
    """Return what identifies a call, apart from its tensors."""
    if own := _own_kernel(call, functions):
        return Generic.from_json(own)
    if (name := operator_name(call, functions)) == "call_tir":
        # A user's own TIR has no description but its text.
        text = functions[call.args[0]].without_attr("global_symbol").script()
        return Generic("tir", {"sha256": hashlib.sha256(text.encode()).hexdigest()})
    return Generic(name, {"args": plain_attribute(call.args), "attrs": plain_attribute(call.attrs)})


def plain_attribute(value: Any) -> Any:
    """Return an attribute or an argument as JSON can hold it."""
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, tvm.tirx.IntImm):
        return value.value
    if isinstance(value, tvm.ir.Var) and (size := size_named(value.name)):
        return size
    if isinstance(value, float | tvm.tirx.FloatImm):
        # As text, since JSON has no infinity.
        return repr(float(getattr(value, "value", value)))
    if isinstance(value, tvm.ir.Tuple | relax.ShapeExpr):
        return plain_attribute(value.fields if isinstance(value, tvm.ir.Tuple) else value.values)
    if isinstance(value, tvm.ir.Expr) and isinstance(value.ty, relax.TensorType):
        return "tensor"
    if isinstance(value, tvm.ir.Array | list | tuple):
        return [plain_attribute(item) for item in value]
    if isinstance(value, tvm.ir.Attrs):
        fields = type(value).__tvm_ffi_type_info__.fields
        return {field.name: plain_attribute(getattr(value, field.name)) for field in fields}
    return str(value)

"""The operators that the model or the standard defines as functions of others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, helper

from fusetune.core.errors import FusetuneError

OLDEST_OPSET = 7
_STANDARD = ("", "ai.onnx")
_DEEPEST_CALLS = 32


def _opset(imports: Iterable[onnx.OperatorSetIdProto], default: int) -> int:
    return next((each.version for each in imports if each.domain in _STANDARD), default)


def operator_of(node: NodeProto) -> str:
    return str(node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}")


def schema_of(node: NodeProto, opset: int) -> Any:
    domain = "" if node.domain in _STANDARD else node.domain
    try:
        return onnx.defs.get_schema(node.op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def tensor_type(dtype: str, shape: Sequence[int | str | None]) -> TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


@dataclass(frozen=True)
class Scope:
    """`arguments` are the attributes of the function being expanded, and `depth` its nesting."""

    functions: Mapping[tuple[str, str, str], FunctionProto]
    opset: int
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    depth: int = 0

    @staticmethod
    def of(model: onnx.ModelProto) -> Scope:
        functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        return Scope(functions, _opset(model.opset_import, OLDEST_OPSET))

    def function(self, node: NodeProto) -> FunctionProto | None:
        """Return the model's own."""
        return self.functions.get((node.domain, node.op_type, node.overload))

    def defines(self, node: NodeProto) -> bool:
        schema = schema_of(node, self.opset)
        is_standard = schema and (schema.has_function or schema.has_context_dependent_function)
        return bool(self.function(node) or is_standard)

    def attributes(self, node: NodeProto) -> dict[str, AttributeProto]:
        return {
            each.name: given
            for each in node.attribute
            if (given := self.arguments.get(each.ref_attr_name) if each.ref_attr_name else each)
        }

    def standalone(self, node: NodeProto) -> NodeProto:
        """Return a copy that has values for the attributes which refer to the `arguments`."""
        call = helper.make_node(node.op_type, node.input, node.output)
        for name, attribute in self.attributes(node).items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        return call

    def entered(self, node: NodeProto, types: Iterable[TypeProto]) -> tuple[Scope, FunctionProto]:
        """Return the function that defines a node for operands of these types, and its scope."""
        if not self.defines(node):
            raise ValueError("that operator is not supported")
        attributes = self.attributes(node)
        if body := self.function(node):
            defaults = {each.name: each for each in body.attribute_proto}
        else:
            schema = schema_of(node, self.opset)
            if unknown := sorted(attributes.keys() - schema.attributes.keys()):
                raise ValueError(f"its attribute {unknown[0]!r} is not supported")
            listed = schema.attributes.items()
            defaults = {n: a.default_value for n, a in listed if a.default_value.type}
            body = FunctionProto.FromString(_standard_body(schema, self.standalone(node), types))
        if self.depth == _DEEPEST_CALLS:
            raise FusetuneError(f"the function {body.name!r} of the model calls itself")
        opset, arguments = _opset(body.opset_import, self.opset), defaults | attributes
        return replace(self, opset=opset, arguments=arguments, depth=self.depth + 1), body


def _standard_body(schema: Any, call: NodeProto, types: Iterable[TypeProto]) -> bytes:
    if not schema.has_context_dependent_function:
        return bytes(schema.function_body.SerializeToString())
    body = schema.get_context_dependent_function_with_opset_version(
        min(schema.context_dependent_function_opset_versions),
        call.SerializeToString(),
        [each.SerializeToString() for each in types],
    )
    if not body:
        raise ValueError("the standard does not define it for these operands")
    return bytes(body)

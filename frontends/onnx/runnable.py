"""For the reference only: a copy of a model that ONNX Runtime computes rightly on a CPU.

Its nodes are in order, and some have stand-ins. Half precision becomes float32 that is
rounded before a jump: ONNX Runtime lacks bfloat16, and rounds float16 only where it has a kernel.
"""

from __future__ import annotations

import copy
from collections.abc import Container, Iterator, Mapping

import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from fusetune.frontends.onnx.converters.node import dtype_name
from fusetune.frontends.onnx.order import (
    bodies,
    graphs,
    in_order,
    model_nodes,
    replace_nodes,
    subgraphs,
)
from fusetune.frontends.onnx.precision import can_jump
from fusetune.frontends.onnx.stand_ins import stand_in
from fusetune.frontends.onnx.unsaturated import stated_types, unsaturated

HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_PASSING_ON = frozenset(
    """Abs Acos Acosh Add Asin Asinh Atan Atanh Cast CastLike Ceil Celu Clip Concat Cos Cosh Div
    Dropout Elu Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gelu HardSigmoid
    HardSwish Identity LeakyRelu Log Max Mean Min Mish Mod Mul Neg PRelu Pad Pow Reciprocal Relu
    Reshape Round Selu Sigmoid Sign Sin Sinh Slice Softplus Softsign Split Sqrt Squeeze Sub Sum Tan
    Tanh Tile Transpose Unsqueeze Where""".split()  # noqa: SIM905
)
"""The elementwise operators and views, through which a rounding reaches a jump."""


def _constants(model: ModelProto) -> Iterator[TensorProto]:
    yield from (tensor for graph in graphs(model) for tensor in graph.initializer)
    yield from (each.t for node in model_nodes(model) for each in node.attribute)


def _type_attributes(model: ModelProto) -> list[onnx.AttributeProto]:
    attributes = (each for node in model_nodes(model) for each in node.attribute)
    return [each for each in attributes if each.name in ("to", "dtype")]


def _has_halves(model: ModelProto) -> bool:
    return (
        any(each.type.tensor_type.elem_type in HALVES for each in model.graph.input)
        or any(each.data_type in HALVES for each in _constants(model))
        or any(each.i in HALVES for each in _type_attributes(model))
    )


def runnable(model: ModelProto) -> tuple[ModelProto, list[int]]:
    """Return the copy, or the model itself if that serves, and the types of any half outputs."""
    is_sorted = all(in_order(each.node) == list(range(len(each.node))) for each in bodies(model))
    has_halves, stated = _has_halves(model), stated_types(model)

    def in_place_of(node: NodeProto) -> list[NodeProto]:
        return stand_in(node) or unsaturated(node, stated)

    if not is_sorted or has_halves or any(map(in_place_of, model_nodes(model))):
        model = copy.deepcopy(model)
        for body in bodies(model):
            replace_nodes(body, [body.node[i] for i in in_order(body.node)])
        if has_halves:
            inlined = onnx.inliner.inline_local_functions(model) if model.functions else model
            model = onnx.shape_inference.infer_shapes(inlined)
    types = _types(model) if has_halves else {}
    if has_halves:
        _widen(model, types)
    for body in bodies(model):
        if any(map(in_place_of, body.node)):
            replace_nodes(body, [new for node in body.node for new in in_place_of(node) or [node]])
    return model, [types.get(each.name, 0) for each in model.graph.output]


def _values(model: ModelProto) -> list[onnx.ValueInfoProto]:
    return [v for g in graphs(model) for v in (*g.input, *g.value_info, *g.output)]


def _types(model: ModelProto) -> dict[str, int]:
    """Inference stops at an operator of ONNX Runtime's. From there, a result is like an operand."""
    types = {each.name: each.type.tensor_type.elem_type for each in _values(model)}
    types |= {each.name: each.data_type for graph in graphs(model) for each in graph.initializer}
    for node in model_nodes(model):
        given = [types[name] for name in node.input if types.get(name)]
        choices = [each.i for each in node.attribute if each.name == "to"]
        choices += [*(code for code in given if "float" in dtype_name(code)), *given, 0]
        for position, name in enumerate(node.output):
            if name and not types.get(name):
                types[name] = TensorProto.INT64 if _is_discrete(node, position) else choices[0]
    return types


def _is_discrete(node: NodeProto, position: int) -> bool:
    if not onnx.defs.has(node.op_type, node.domain):
        return node.op_type == "EmbedLayerNormalization" and position == 1
    outputs = onnx.defs.get_schema(node.op_type, node.domain).outputs
    return not any("float" in each for each in outputs[min(position, len(outputs) - 1)].types)


def _exposed(graph: GraphProto, types: Mapping[str, int], names: set[str]) -> set[str]:
    """Add to `names` the values that a jump reads, directly or through elementwise operators."""
    for node in reversed(graph.node):
        for inner in subgraphs(node):
            pairs = zip(reversed(node.output), reversed(inner.output), strict=False)
            names.update([result.name for name, result in pairs if name in names])
            _exposed(inner, types, names)
        results = (dtype_name(types[name]) for name in node.output if types.get(name))
        is_passed = node.op_type in _PASSING_ON and not names.isdisjoint(node.output)
        if is_passed or can_jump(node.op_type, results):
            names.update(node.input)
    return names


def retype(model: ModelProto, old: Container[int], new: int) -> None:
    """Give all its values, constants and casts of the `old` types the `new` one."""
    for each in _values(model):
        for kind in (each.type.tensor_type, each.type.sequence_type.elem_type.tensor_type):
            if kind.elem_type in old:
                kind.elem_type = new
    for tensor in _constants(model):
        if tensor.data_type in old:
            wide = numpy_helper.to_array(tensor).astype(dtype_name(new))
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    for attribute in _type_attributes(model):
        if attribute.i in old:
            attribute.i = new


def _widen(model: ModelProto, types: Mapping[str, int]) -> None:
    exposed = _exposed(model.graph, types, set())
    retype(model, HALVES, TensorProto.FLOAT)
    for graph in graphs(model):
        nodes = []
        for node in graph.node:
            nodes.append(node)
            for i, name in enumerate(node.output):
                if types.get(name) in HALVES and (name in exposed or "Cast" in node.op_type):
                    node.output[i], half = f"{name}/unrounded", f"{name}/rounded"
                    nodes.append(helper.make_node("Cast", [node.output[i]], [half], to=types[name]))
                    nodes.append(helper.make_node("Cast", [half], [name], to=TensorProto.FLOAT))
        replace_nodes(graph, nodes)

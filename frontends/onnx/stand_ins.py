"""For the reference only: operators that ONNX Runtime cannot run well on a CPU, in others.

Each is lines of ONNX's text format, with the inputs `x0`, `x1`, … and the outputs `y0`, `y1`, ….
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import onnx
from onnx import NodeProto, helper

Attributes = Mapping[str, Any]

_GELU = "com.microsoft.Gelu"


def _constant(name: str, values: list[int] | int) -> str:
    if isinstance(values, int):
        return f"{name} = Constant<value = int64 {{{values}}}>()"
    return f"{name} = Constant<value = int64[{len(values)}] {{{str(values)[1:-1]}}}>()"


def _given(node: NodeProto, position: int) -> bool:
    return any(node.input[position : position + 1])


def _group_norm(x: str, attributes: Attributes) -> list[str]:
    to_first, to_last = ("0, 3, 1, 2", "0, 2, 3, 1")
    is_last, epsilon = attributes.get("channels_last", 1), attributes.get("epsilon", 1e-5)
    return [
        f"image = Transpose<perm = [{to_first}]>({x})" if is_last else f"image = Identity({x})",
        _constant("grouping", [0, attributes["groups"], -1]),
        "groups = Reshape(image, grouping)",
        _constant("count", [attributes["groups"]]),
        "ones = ConstantOfShape<value = float[1] {1}>(count)",
        "zeros = ConstantOfShape(count)",
        f"even = InstanceNormalization<epsilon = {epsilon:e}>(groups, ones, zeros)",
        "shape = Shape(image)",
        "whole = Reshape(even, shape)",
        f"pixels = Transpose<perm = [{to_last}]>(whole)",
        "scaled = Mul(pixels, x1)",
        "normal = Add(scaled, x2)",
        "gate = Sigmoid(normal)",
        "active = Mul(normal, gate)" if attributes["activation"] else "active = Identity(normal)",
        "y0 = Identity(active)" if is_last else f"y0 = Transpose<perm = [{to_first}]>(active)",
    ]


def _skip_group_norm(node: NodeProto, attributes: Attributes) -> list[str]:
    return [
        # Seen as [images, pixels or 1, channels], each form of the skip broadcasts.
        "sizes = Shape(x0)",
        "channels = Shape(x1)",
        _constant("front", [0, -1]),
        "flat = Concat<axis = 0>(front, channels)",
        "a = Reshape(x0, flat)",
        "b = Reshape(x3, flat)",
        f"sum = Sum(a, b{', x4' * _given(node, 4)})",
        "y1 = Reshape(sum, sizes)",
        *_group_norm("y1", attributes),
    ]


def _parts(x: str, names: list[str], axis: int) -> list[str]:
    return [
        line
        for i, name in enumerate(names)
        for line in (_constant(f"at_{name}", i), f"{name} = Gather<axis = {axis}>({x}, at_{name})")
    ]


def _bias_split_gelu(node: NodeProto, attributes: Attributes) -> list[str]:
    return [
        "sum = Add(x0, x1)",
        _constant("halving", [0, 0, 2, -1]),
        "halves = Reshape(sum, halving)",
        *_parts("halves", ["left", "right"], 2),
        f"gate = {_GELU}(right)",
        "y0 = Mul(left, gate)",
    ]


def _bias_softmax(node: NodeProto, attributes: Attributes) -> list[str]:
    return [
        "sum = Add(x0, x1)",
        f"rows = Flatten<axis = {attributes.get('axis', 1)}>(sum)",
        "weights = Softmax<axis = 1>(rows)",
        "shape = Shape(x0)",
        "y0 = Reshape(weights, shape)",
    ]


def _nhwc_conv(node: NodeProto, attributes: Attributes) -> list[str]:
    return [
        *(f"first{i} = Transpose<perm = [0, 3, 1, 2]>(x{i})" for i in (0, 1)),
        f"image = Conv(first0, first1{', x2' * _given(node, 2)})",
        "y0 = Transpose<perm = [0, 2, 3, 1]>(image)",
    ]


def _packed_attention(node: NodeProto, attributes: Attributes) -> list[str]:
    if _given(node, 2):
        return []
    packed, names = ("x1", ["k", "v"]) if _given(node, 1) else ("x0", ["q", "k", "v"])
    operands = [f"flat_{each}" if each in names else "x0" for each in "qkv"]
    operands += [f"x{i}" for i in range(3, len(node.input))]
    results = ", ".join(f"y{i}" for i in range(len(node.output)))
    return [
        _constant("merging", [0, 0, -1]),
        *_parts(packed, names, 3),
        *(f"flat_{each} = Reshape({each}, merging)" for each in names),
        f"{results} = com.microsoft.MultiHeadAttention({', '.join(operands)})",
    ]


def _in_float64(node: NodeProto, attributes: Attributes) -> list[str]:
    """In float32, its transform of a length that is no power of two can be off by 0.4%."""
    floats = [i for i in ((0, 2) if node.op_type == "STFT" else (0,)) if _given(node, i)]
    operands = (f"wide{i}" if i in floats else f"x{i}" for i in range(len(node.input)))
    return [
        *(f"wide{i} = Cast<to = {onnx.TensorProto.DOUBLE}>(x{i})" for i in floats),
        f"bins = {node.op_type}({', '.join(operands)})",
        "y0 = CastLike(bins, x0)",
    ]


_LINES: dict[str, Callable[[NodeProto, Attributes], list[str]]] = {
    "GroupNorm": lambda node, attributes: _group_norm("x0", attributes),
    "SkipGroupNorm": _skip_group_norm,
    "BiasAdd": lambda node, attributes: ["y0 = Sum(x0, x1, x2)"],
    "BiasSplitGelu": _bias_split_gelu,
    "BiasSoftmax": _bias_softmax,
    "GemmFastGelu": lambda node, attributes: [
        "product = MatMul(x0, x1)",
        f"y0 = com.microsoft.FastGelu(product{', x2' * _given(node, 2)})",
    ],
    "NhwcConv": _nhwc_conv,
    "MultiHeadAttention": _packed_attention,
}
_KEEP_ATTRIBUTES = ("Conv", "MultiHeadAttention", "DFT", "STFT")


def stand_in(node: NodeProto) -> list[NodeProto]:
    """Return the nodes to run in the place of `node`, or none if it runs as it is."""
    if node.domain == "com.microsoft" and node.op_type in _LINES:
        lines = _LINES[node.op_type]
    elif not node.domain and node.op_type in ("DFT", "STFT"):
        lines = _in_float64
    else:
        return []
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    outer = {f"x{i}": name for i, name in enumerate(node.input)}
    outer |= {f"y{i}": name for i, name in enumerate(node.output) if name}
    nodes = list(map(onnx.parser.parse_node, lines(node, attributes)))
    for each in nodes:
        for names in (each.input, each.output):
            names[:] = [outer.get(name, f"{node.output[0]}/stand-in/{name}") for name in names]
        if each.op_type in _KEEP_ATTRIBUTES:
            each.attribute.extend(node.attribute)
    return nodes

"""Runs an ONNX model from one quantiser to the next, so that each can be steered."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from fusetune.core.arrays import Array
from fusetune.frontends.algebra.tensor import Tensor
from fusetune.frontends.onnx.converters.quantized import spread
from fusetune.frontends.onnx.order import reads
from fusetune.frontends.onnx.stand_ins import attributes_of
from fusetune.frontends.steering import Rounding, Steer

Run = Callable[[Mapping[str, Any]], Sequence[Any]]

_WHOLE_BYTES = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)


def quantizers(graph: GraphProto) -> list[NodeProto]:
    """Return those that can be steered. ONNX Runtime hands over no tensor of narrower integers."""
    types = {each.name: each.type.tensor_type.elem_type for each in graph.input}
    types |= {each.name: each.data_type for each in graph.initializer}

    def dtype(node: NodeProto) -> object:
        stated = attributes_of(node).get("output_dtype") or TensorProto.UINT8
        return types.get("".join(node.input[2:]), stated)

    return [n for n in graph.node if n.op_type == "QuantizeLinear" and dtype(n) in _WHOLE_BYTES]


class Stretches:
    """The model's nodes are in order. `start` makes a model runnable."""

    def __init__(self, model: ModelProto, start: Callable[[ModelProto], Run]) -> None:
        self._model, self._start, nodes = model, start, list(model.graph.node)
        self._weights = {each.name: each for each in model.graph.initializer}
        self._steered = {each.output[0] for each in quantizers(model.graph)}
        ends = [i + 1 for i, node in enumerate(nodes) if self._steered.intersection(node.output)]
        bounds = zip([0, *ends], [*ends, len(nodes)], strict=True)
        self._stretches = [nodes[start:end] for start, end in bounds if start < end]
        self._reads = [set().union(*map(reads, each)) for each in self._stretches]
        self._last_use = {name: i for i, names in enumerate(self._reads) for name in names}
        self._last_use |= {each.name: len(self._stretches) for each in model.graph.output}
        self._started: dict[int, tuple[Run, list[str], list[str]]] = {}

    def __call__(self, inputs: Mapping[str, Array], steer: Steer) -> list[Array]:
        values: dict[str, Any] = dict(inputs)
        for number, (*_, last) in enumerate(self._stretches):
            if number not in self._started:
                self._started[number] = self._prepared(number, values)
            run, taken, given = self._started[number]
            values.update(zip(given, run({n: values[n] for n in taken}), strict=True))
            if self._steered.intersection(last.output):
                values[last.output[0]] = steer(self._rounding(last, values))
            values = {n: each for n, each in values.items() if self._last_use.get(n, 0) > number}
        return [self._value(each.name, values) for each in self._model.graph.output]

    def _value(self, name: str, values: Mapping[str, Any]) -> Any:
        return values[name] if name in values else onnx.numpy_helper.to_array(self._weights[name])

    def _prepared(self, number: int, values: Mapping[str, Any]) -> tuple[Run, list[str], list[str]]:
        """Return the stretch as a model of its own, with the names of its inputs and outputs."""
        nodes, read = self._stretches[number], self._reads[number]
        shown = {*nodes[-1].input, *nodes[-1].output}
        made = (name for node in nodes for name in node.output if name)
        given = [name for name in made if name in shown or self._last_use.get(name, 0) > number]
        taken = sorted(read & values.keys())
        graph = helper.make_graph(
            nodes,
            f"stretch {number}",
            [_declared(name, values[name]) for name in taken],
            [onnx.ValueInfoProto(name=name) for name in given],
            [self._weights[name] for name in sorted(read & self._weights.keys() - values.keys())],
            sparse_initializer=self._model.graph.sparse_initializer,
        )
        model = helper.make_model(
            graph,
            ir_version=max(self._model.ir_version, onnx.IR_VERSION_2019_1_22),
            opset_imports=self._model.opset_import,
            functions=self._model.functions,
        )
        return self._start(model), taken, given

    def _rounding(self, node: NodeProto, values: Mapping[str, Any]) -> Rounding:
        x, *both = (Tensor(self._value(name, values) if name else 0) for name in [*node.input, ""])
        attributes = attributes_of(node)
        axis, block = attributes.get("axis", 1), attributes.get("block_size", 0)
        scale, zero = (spread(t, x, axis, block if t.rank else 0).array for t in both[:2])
        operands: Any = x.array, scale, zero
        return Rounding.of(node.output[0], values[node.output[0]], operands)


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        kind = helper.np_dtype_to_tensor_dtype(value[0].dtype if value else np.dtype(np.float32))
        return helper.make_tensor_sequence_value_info(name, kind, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)

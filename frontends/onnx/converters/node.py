"""What a converter may need to know about its node, and ONNX's types."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from fusetune.frontends.algebra.literals import is_round, judged
from fusetune.frontends.algebra.tensor import Tensor
from fusetune.frontends.onnx.precision import computed

_FOLDED_INTO = {
    **{f"com.microsoft.{op}": ("alpha",) for op in ("FusedMatMul", "TransposeMatMul", "QuickGelu")},
    "com.microsoft.FusedConv": ("activation_params",),
    "Clip": ("min", "max"),
}
"""The attributes into which exporters and optimisers fold a scalar that may have been learnt."""


@dataclass(frozen=True)
class Node:
    """`outputs` has an empty name for each one that is left out. `run` translates a subgraph."""

    opset: int
    outputs: Sequence[str]
    run: Callable[[onnx.GraphProto, Sequence[Any]], list[Any]]

    def gives(self, position: int) -> bool:
        return any(self.outputs[position : position + 1])


def dtype_name(code: int) -> str:
    return str(onnx.helper.tensor_dtype_to_np_dtype(code).name)


def constant(proto: onnx.TensorProto | onnx.SparseTensorProto) -> Tensor:
    if isinstance(proto, onnx.TensorProto):
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError(
                f"the data of {proto.name!r} is in another file; give the model's path, or load it "
                "with its external data"
            )
        return computed(judged(Tensor(numpy_helper.to_array(proto))))
    values, indices = numpy_helper.to_array(proto.values), numpy_helper.to_array(proto.indices)
    dense = np.zeros(tuple(proto.dims), values.dtype)
    dense[tuple(indices.T) if indices.ndim > 1 else np.unravel_index(indices, dense.shape)] = values
    return computed(judged(Tensor(dense)))


def with_weights(op: str, attributes: Mapping[str, Any], operands: Sequence[Any]) -> dict[str, Any]:
    """Return a node's attributes, with a Tensor for each number that is really a weight."""

    def lifted(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(lifted, value))
        return value if is_round(value) else operands[0].like(value).as_weight()

    names = _FOLDED_INTO.get(op, ())
    return {name: lifted(each) if name in names else each for name, each in attributes.items()}


def initializer(proto: onnx.TensorProto | onnx.SparseTensorProto, name: str) -> Tensor:
    """Exporters store literals here too, but with no axes. Integers are mostly sizes."""
    tensor = constant(proto)
    tensor.names = (name,)
    tensor.is_weight |= tensor.is_float and tensor.rank > 0
    return tensor

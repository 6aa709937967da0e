"""An ONNX model in float64, which tells rounding from a fault."""

from __future__ import annotations

import copy
from collections.abc import Mapping

from onnx import ModelProto, TensorProto

from fusetune.core.arrays import Array
from fusetune.frontends.onnx.reference import OnnxReference
from fusetune.frontends.onnx.runnable import retype


def run_in_float64(model: ModelProto, inputs: Mapping[str, Array]) -> list[Array]:
    """ONNX Runtime lacks many operators in that type, and the onnx package then stands in."""
    model = copy.deepcopy(model)
    retype(model, [TensorProto.FLOAT], TensorProto.DOUBLE)
    return OnnxReference(model, None)(inputs)

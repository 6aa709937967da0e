"""An ONNX model's inputs, outputs and reference."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import onnx

from fusetune.core.arrays import CODES, DTYPES, Array
from fusetune.core.errors import FusetuneError
from fusetune.frontends.algebra.graph import trace_graph
from fusetune.frontends.inputs import Given
from fusetune.frontends.model import Model
from fusetune.frontends.onnx.converters.node import dtype_name
from fusetune.frontends.onnx.exact import run_in_float64
from fusetune.frontends.onnx.qdq_form import in_qdq_form
from fusetune.frontends.onnx.reference import OnnxReference
from fusetune.frontends.onnx.translate import check_operators, opset_of, translate
from fusetune.frontends.regions import over_regions
from fusetune.frontends.sizes import Declared, Sizing, fix_sizes


def import_onnx(proto: onnx.ModelProto, given: Given, path: Path | None = None) -> list[Model]:
    spelled = in_qdq_form(proto, opset_of(proto))
    check_operators(spelled)
    graph, reference = proto.graph, OnnxReference(proto, path)
    weights = {
        each.name for each in (*graph.initializer, *(s.values for s in graph.sparse_initializer))
    }
    # An initializer that is listed as an input is a weight, unless the user describes it.
    weights -= {hint.name for hint in given.hints}
    declared = [_declared(value) for value in graph.input if value.name not in weights]
    names, outputs = [each.name for each in declared], [each.name for each in graph.output]

    def reweighted(changed: Mapping[str, Array]) -> list[Model]:
        other = copy.deepcopy(proto)
        for weight in other.graph.initializer:
            if weight.name in changed:
                weight.CopyFrom(onnx.numpy_helper.from_array(changed[weight.name], weight.name))
        return import_onnx(other, given)

    def model(sizing: Sizing) -> Model:
        traced = trace_graph(
            sizing, lambda own: translate(spelled, dict(zip(names, own, strict=True)))
        )
        return Model(
            traced,
            tuple(outputs),
            sizing,
            reference,
            reweighted=reweighted,
            steered=reference.steered if traced.taps else None,
            exact=partial(run_in_float64, proto),
        )

    return over_regions(fix_sizes(declared, given), model, reference)


def _declared(value: onnx.ValueInfoProto) -> Declared:
    tensor = value.type.tensor_type
    if not tensor.elem_type or (dtype := dtype_name(tensor.elem_type)) not in (*DTYPES, *CODES):
        raise FusetuneError(f"input {value.name!r} is not a tensor of {', '.join(DTYPES)}")
    sizes = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    return Declared(value.name, sizes if tensor.HasField("shape") else None, dtype)

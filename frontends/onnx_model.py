"""The ONNX frontend: a file's inputs, outputs and reference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

from fusetune.core.arrays import Array
from fusetune.core.errors import FusetuneError, summarize
from fusetune.core.manifest import TensorSpec
from fusetune.frontends.indices import with_index_ranges
from fusetune.frontends.inputs import DTYPES, InputHint, check_hint, examples_of, match_hints
from fusetune.frontends.model import Model, Reference
from fusetune.frontends.onnx_convert import check_operators, convert_graph


def read_onnx(path: Path) -> onnx.ModelProto:
    try:
        proto = onnx.load(path, format="protobuf")
    except Exception as error:
        raise FusetuneError(f"cannot read {path} as ONNX: {summarize(error)}") from error
    if not proto.graph.output:
        raise FusetuneError(f"{path} is empty, or holds no ONNX graph with outputs")
    return proto


def import_onnx(proto: onnx.ModelProto, hints: Sequence[InputHint]) -> Model:
    check_operators(proto)
    initializers = {tensor.name for tensor in proto.graph.initializer}
    declared = [value for value in proto.graph.input if value.name not in initializers]
    matched = match_hints(hints, [value.name for value in declared])
    specs = _fix_inputs(declared, matched)
    module = convert_graph(proto, specs)
    inputs = with_index_ranges(module, specs)
    outputs = tuple(value.name for value in proto.graph.output)
    return Model(module, inputs, outputs, examples_of(matched), *_reference(proto))


def _fix_inputs(
    declared: Sequence[onnx.ValueInfoProto], hints: Mapping[str, InputHint]
) -> list[TensorSpec]:
    specs, open_shapes = [], []
    for value in declared:
        name, tensor = value.name, value.type.tensor_type
        kind = tensor.elem_type and onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
        if kind not in DTYPES:
            raise FusetuneError(f"input {name!r} is not a tensor of {', '.join(DTYPES)}")
        sizes: list[int | str] = [
            dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in tensor.shape.dim
        ]
        ranked = tensor.HasField("shape")
        if name in hints:
            check_hint(name, hints[name], sizes if ranked else None, str(kind))
            specs.append(TensorSpec(name, hints[name].shape, str(kind)))
        elif ranked and all(isinstance(size, int) for size in sizes):
            specs.append(TensorSpec(name, tuple(map(int, sizes)), str(kind)))
        else:
            open_shapes.append(f"--input {name}={','.join(map(str, sizes)) if ranked else 'SHAPE'}")
    if open_shapes:
        raise FusetuneError(
            "the model has dynamic axes, and a module is built for fixed shapes; add these, with "
            f"numbers for the open sizes: {' '.join(open_shapes)}"
        )
    return specs


def _reference(proto: onnx.ModelProto) -> tuple[Reference, str]:
    options = onnxruntime.SessionOptions()
    # Its own fusions are no part of what the model means, and its idle threads must not spin.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 4
    try:
        runner = onnxruntime.InferenceSession(
            proto.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        name = "ONNX Runtime"
    except Exception as refusal:
        try:
            runner, name = ReferenceEvaluator(proto), "onnx.reference"
        except Exception:
            raise FusetuneError(
                f"ONNX Runtime refuses the model, so it cannot be verified: {summarize(refusal)}"
            ) from refusal

    def reference(inputs: Mapping[str, Array]) -> list[Array]:
        return list(runner.run(None, dict(inputs)))

    return reference, name

"""Reads an ONNX file, and the external data that lies beside it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import onnx

from fusetune.core.errors import FusetuneError
from fusetune.frontends.file_kinds import misread
from fusetune.frontends.onnx.order import model_nodes


def read_onnx(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:
        raise misread(path, "an ONNX model") from error
    # A file that is cut between two fields still parses. The opset is written after the graph.
    if not model.graph.output or not model.opset_import:
        raise misread(path, "an ONNX model")
    for tensor in _tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.raw_data = _external_data(path, tensor)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    return model


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    attributes = [attribute for node in model_nodes(model) for attribute in node.attribute]
    graphs = [model.graph, *(graph for each in attributes for graph in (each.g, *each.graphs))]
    sparse = [each.sparse_tensor for each in attributes]
    sparse += [each for graph in graphs for each in graph.sparse_initializer]
    yield from (tensor for graph in graphs for tensor in graph.initializer)
    yield from (tensor for each in attributes for tensor in (each.t, *each.tensors))
    yield from (tensor for each in sparse for tensor in (each.values, each.indices))


def _external_data(model: Path, tensor: onnx.TensorProto) -> bytes:
    fields = {each.key: each.value for each in tensor.external_data}
    location = fields.get("location", "")
    where = f"{model} keeps the data of {tensor.name!r} in {location!r}"
    try:
        folder = model.parent.resolve()
        path = Path(os.path.normpath(folder / location))
        # A model hub's cache links each file to a blob, so a link may lead to the model's own.
        homes = (folder, model.resolve().parent)
        if not path.is_relative_to(folder) or not any(map(path.resolve().is_relative_to, homes)):
            raise FusetuneError(
                f"{where}, which is outside the model's folder and so is not read; save the model "
                "again with its data beside it"
            )
        if not path.is_file():
            raise FusetuneError(f"{where}, and there is no such file; copy it beside the model")
        size, offset = path.stat().st_size, int(fields.get("offset", 0))
        length = int(fields.get("length", size - offset))
        if min(offset, length) < 0 or offset + length > size:
            raise FusetuneError(f"{where}, which is cut short; copy it again")
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
    except (OSError, ValueError, RuntimeError) as error:
        raise FusetuneError(f"{where}, which cannot be read: {error}") from error

"""What an ONNX model computes, according to ONNX Runtime, or else to the onnx package."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

from fusetune.core.arrays import Array
from fusetune.frontends.onnx.node import dtype_name
from fusetune.frontends.onnx.runnable import HALVES, runnable


class OnnxReference:
    """`path` serves a model that is too large for one protobuf message."""

    def __init__(self, model: onnx.ModelProto, path: Path | None) -> None:
        self._source, self._path = model, path

    @cached_property
    def _runnable(self) -> tuple[onnx.ModelProto, list[int]]:
        with suppress(Exception):
            return runnable(self._source)
        return self._source, [0] * len(self._source.graph.output)

    @property
    def _model(self) -> onnx.ModelProto:
        return self._runnable[0]

    @cached_property
    def _session(self) -> Any:
        options = onnxruntime.SessionOptions()
        # Its own fusions are no part of what the model means, and its idle threads must not spin.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = 4
        for source in (self._model.SerializeToString, lambda: self._path):
            with suppress(Exception):
                return onnxruntime.InferenceSession(
                    source(), options, ["CPUExecutionProvider"], enable_fallback=False
                )
        return None

    @cached_property
    def _evaluator(self) -> ReferenceEvaluator:
        return ReferenceEvaluator(self._model)

    @property
    def name(self) -> str:
        return "ONNX Runtime" if self._session else "onnx.reference"

    def __call__(self, inputs: Mapping[str, Array]) -> list[Array]:
        types = {each.name: each.type.tensor_type.elem_type for each in self._model.graph.input}
        wide = {name: x.astype(dtype_name(types[name]), copy=False) for name, x in inputs.items()}
        pairs = zip(self._run(wide), self._runnable[1], strict=True)
        with np.errstate(over="ignore"):
            return [x.astype(dtype_name(code)) if code in HALVES else x for x, code in pairs]

    def _run(self, inputs: Mapping[str, Array]) -> list[Array]:
        if self._session:
            try:
                return list(self._session.run(None, dict(inputs)))
            except Exception as refusal:
                # It finds some of its own limits only when it runs.
                try:
                    outputs = self._evaluate(inputs)
                except Exception:
                    raise refusal from None
                self._session = None
                return outputs
        return self._evaluate(inputs)

    def _evaluate(self, inputs: Mapping[str, Array]) -> list[Array]:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return list(map(np.asarray, self._evaluator.run(None, dict(inputs))))

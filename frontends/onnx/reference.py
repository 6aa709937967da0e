"""What an ONNX model computes, according to ONNX Runtime, or else to the onnx package."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

from fusetune.core.arrays import Array
from fusetune.frontends.onnx.converters.node import dtype_name
from fusetune.frontends.onnx.definitions import SideBySide
from fusetune.frontends.onnx.qdq_form import in_qdq_form, is_defined
from fusetune.frontends.onnx.runnable import HALVES, runnable
from fusetune.frontends.onnx.stretches import Run, Stretches
from fusetune.frontends.onnx.translate import opset_of
from fusetune.frontends.steering import Steer


class _Runner:
    """ONNX Runtime, or else the onnx package. `path` serves a model too large for one message.

    No session outlives its call. A forked child that collected one would wait for ever for its
    threads.
    """

    def __init__(self, model: onnx.ModelProto, path: Path | None = None) -> None:
        self._model, self._path, self.is_refused = model, path, False

    def _session(self) -> Any:
        return self._started(onnxruntime.SessionOptions())

    def _started(self, options: Any) -> Any:
        # Its own fusions are no part of what the model means, and its idle threads must not spin.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = 4
        for source in (self._model.SerializeToString, lambda: self._path):
            with suppress(Exception):
                return onnxruntime.InferenceSession(
                    source(), options, ["CPUExecutionProvider"], enable_fallback=False
                )
        self.is_refused = True
        return None

    @cached_property
    def _evaluator(self) -> ReferenceEvaluator:
        return ReferenceEvaluator(self._model)

    def __call__(self, inputs: Mapping[str, Array]) -> list[Array]:
        if self.is_refused or (session := self._session()) is None:
            return self._evaluate(inputs)
        try:
            return list(session.run(None, dict(inputs)))
        except Exception as error:
            refusal = error.with_traceback(None)
        finally:
            del session
        # It finds some of its own limits only when it runs.
        try:
            outputs = self._evaluate(inputs)
        except Exception:
            raise refusal from None
        self.is_refused = True
        return outputs

    def _evaluate(self, inputs: Mapping[str, Array]) -> list[Array]:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return list(map(np.asarray, self._evaluator.run(None, dict(inputs))))


class _StretchRunner(_Runner):
    """A model has hundreds of stretches, so each keeps its session, with no threads or memory."""

    _kept: Any = None

    def _session(self) -> Any:
        if self._kept is None:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
            self._kept = self._started(options)
        return self._kept


class _Runnable:
    """A model as `runnable` changes it, with the inputs and outputs of the original."""

    def __init__(self, source: onnx.ModelProto, path: Path | None = None) -> None:
        self.model, self._codes = source, [0] * len(source.graph.output)
        with suppress(Exception):
            self.model, self._codes = runnable(source)
        self.runner = _Runner(self.model, path)

    def __call__(self, inputs: Mapping[str, Array], run: Run | None = None) -> list[Array]:
        types = {each.name: each.type.tensor_type.elem_type for each in self.model.graph.input}
        wide = {name: x.astype(dtype_name(types[name]), copy=False) for name, x in inputs.items()}
        pairs = zip((run or self.runner)(wide), self._codes, strict=True)
        with np.errstate(over="ignore"):
            return [x.astype(dtype_name(code)) if code in HALVES else x for x, code in pairs]


class OnnxReference:
    """`model` is the user's own. `path` serves one that is too large for a protobuf message."""

    def __init__(self, model: onnx.ModelProto, path: Path | None) -> None:
        self._source, self._path = model, path

    @cached_property
    def _as_given(self) -> _Runnable:
        return _Runnable(self._source, self._path)

    @cached_property
    def _spelled(self) -> tuple[_Runnable, Stretches]:
        model = in_qdq_form(self._source, opset_of(self._source), nested=False)
        whole = self._as_given if model is self._source else _Runnable(model)
        return whole, Stretches(whole.model, _StretchRunner)

    @property
    def name(self) -> str:
        return "onnx.reference" if self._as_given.runner.is_refused else "ONNX Runtime"

    def __call__(self, inputs: Mapping[str, Array]) -> list[Array]:
        return self._as_given(inputs)

    def steered(self, inputs: Mapping[str, Array], steer: Steer) -> list[Array]:
        """Only a spelling has quantisers to steer. So each is first held to its own operator."""
        if any(map(is_defined, self._source.graph.node)):
            both = SideBySide(self._source, opset_of(self._source))
            both.check(_Runnable(both.model)(inputs))
        whole, stretches = self._spelled
        return whole(inputs, partial(stretches, steer=steer))

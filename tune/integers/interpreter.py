"""Runs a graph unfused and unscheduled, with some of its calls left to Python."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import numpy as np
import tvm
from tvm import relax

from fusetune.core.arrays import Array, as_stored, from_stored
from fusetune.core.manifest import TensorSpec
from fusetune.frontends.algebra.graph import Traced
from fusetune.frontends.unscheduled import run_unscheduled
from fusetune.fusion.ir.graph import Graph
from fusetune.operators.calls import Var, shape_of
from fusetune.runtime.lengths import trimmed

Callback = Callable[[int, Sequence[Array]], Array]
"""From a call's number among those that are left to it, and its operands, to its result."""

_FUNCTION = "fusetune.callback"
_CURRENT: ContextVar[Callback] = ContextVar("callback")


def _call_back(number: str, *tensors: Any) -> None:
    *operands, result = map(np.from_dlpack, tensors)
    tensors[-1].copyfrom(np.asarray(_CURRENT.get()(int(number), operands), result.dtype))


class Interpreter:
    """`traced` describes the inputs and the outputs of `graph`."""

    def __init__(self, graph: Graph, traced: Traced, left: Sequence[Var]) -> None:
        self._graph, self._traced, self._left = graph, traced, left

    @cached_property
    def _run(self) -> Callable[[Sequence[Array]], list[Array]]:
        graph, bindings = self._graph, dict(self._graph.bindings)
        for number, var in enumerate(self._left):
            operands = [tvm.ir.StringImm(str(number)), *graph.reads[var]]
            bindings[var] = relax.call_dps_packed(_FUNCTION, operands, var.ty)
        tvm.register_global_func(_FUNCTION, _call_back, override=True)
        return run_unscheduled(graph.extract(graph.params, bindings.items(), graph.outputs))

    def __call__(self, inputs: Mapping[str, Array], callback: Callback) -> list[Array]:
        forms, token = self._traced.forms, _CURRENT.set(callback)
        try:
            results = self._run([as_stored(inputs[spec.name]) for spec in self._traced.inputs])
        finally:
            _CURRENT.reset(token)
        specs = [
            TensorSpec("", shape_of(value), form.dtype, length_axis=form.length_axis)
            for value, form in zip(self._graph.outputs, forms, strict=False)
        ]
        has_lengths = any(each.length_axis is not None for each in forms)
        outputs = trimmed(specs, results[: len(forms) + has_lengths])
        return list(map(from_stored, outputs, (each.dtype for each in forms)))

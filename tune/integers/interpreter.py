"""Runs a graph unfused and unscheduled, with some of its calls left to Python."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any

import numpy as np
import tvm
from tvm import relax

from fusetune.core.arrays import Array, as_stored, from_stored
from fusetune.core.manifest import TensorSpec
from fusetune.frontends.model import Model
from fusetune.frontends.unscheduled import run_unscheduled
from fusetune.fusion.ir.graph import Graph
from fusetune.operators.calls import Var
from fusetune.runtime.lengths import trimmed
from fusetune.tir.sizes import at_sizes, deciding

Callback = Callable[[int, Sequence[Array]], Array]
"""From a call's number among those that are left to it, and its operands, to its result."""

_FUNCTION = "fusetune.callback"
_CURRENT: ContextVar[Callback] = ContextVar("callback")


def _call_back(number: str, *tensors: Any) -> None:
    *operands, result = map(np.from_dlpack, tensors)
    tensors[-1].copyfrom(np.asarray(_CURRENT.get()(int(number), operands), result.dtype))


class Interpreter:
    """`model` describes the inputs and the outputs of `graph`. It is built for each size."""

    def __init__(self, graph: Graph, model: Model, left: Sequence[Var]) -> None:
        self._graph, self._traced, self._sizing, self._left = (
            graph,
            model.traced,
            model.sizing,
            left,
        )
        self._run = cache(lambda sizes: run_unscheduled(at_sizes(self._module, dict(sizes))))

    @cached_property
    def _module(self) -> tvm.IRModule:
        graph, bindings = self._graph, dict(self._graph.bindings)
        for number, var in enumerate(self._left):
            operands = [tvm.ir.StringImm(str(number)), *graph.reads[var]]
            bindings[var] = relax.call_dps_packed(_FUNCTION, operands, var.ty)
        tvm.register_global_func(_FUNCTION, _call_back, override=True)
        with deciding(self._traced.region):
            return graph.extract(graph.params, bindings.items(), graph.outputs)

    def __call__(self, inputs: Mapping[str, Array], callback: Callback) -> list[Array]:
        sizes = self._sizing.sizes_of(inputs)
        forms, token = self._traced.forms, _CURRENT.set(callback)
        try:
            run = self._run(tuple(sizes.items()))
            results = run([as_stored(inputs[spec.name]) for spec in self._traced.inputs])
        finally:
            _CURRENT.reset(token)
        specs = [
            TensorSpec("", result.shape, form.dtype, length_axis=form.length_axis)
            for result, form in zip(results, forms, strict=False)
        ]
        has_lengths = any(each.length_axis is not None for each in forms)
        outputs = trimmed(specs, results[: len(forms) + has_lengths])
        return list(map(from_stored, outputs, (each.dtype for each in forms)))

"""Runs a graph one call at a time, unscheduled, with some of its calls left to Python."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import tvm
from tvm import relax

from fusetune.core.arrays import Array, as_stored, from_stored
from fusetune.core.signature import TensorSpec
from fusetune.core.size import at, formulas_in
from fusetune.core.view import View
from fusetune.frontends.model import Model
from fusetune.frontends.steering import Rounding, Steer
from fusetune.frontends.unscheduled import run_unscheduled
from fusetune.fusion.ir.graph import Graph
from fusetune.operators import calls
from fusetune.operators.calls import Expr, Var, dtype_of, is_constant, op_name, shape_of, value_of
from fusetune.operators.plain_calls import as_generic
from fusetune.operators.views import apply_view, is_view
from fusetune.runtime.lengths import trimmed
from fusetune.tir.sizes import at_sizes, deciding, sizes_in

Callback = Callable[[int, Sequence[Array]], Array]
"""From a call's number among those that are left to it, and its operands, to its result."""
Reading = Callable[[Var, int, Any], Any]
"""From a call, an operand's position and its value, to what the call gets instead."""
Sizes = tuple[tuple[str, int], ...]
_Step = Callable[[Sizes, Sequence[Any]], Any]


@dataclass(frozen=True)
class Run:
    """The values that are still needed, before the call at `position`."""

    sizes: Sizes
    values: Mapping[Expr, Any]
    position: int = 0


class Interpreter:
    """`model` describes the inputs and the outputs of `graph`. Equal calls are compiled once, and
    most of them for all sizes.
    """

    def __init__(self, graph: Graph, model: Model, left: Sequence[Var]) -> None:
        self._graph, self._model = graph, model
        self._left = {var: number for number, var in enumerate(left)}
        self._steps: dict[Var, _Step] = {}
        self._compiled: dict[str, _Step] = {}

    def __call__(
        self, inputs: Mapping[str, Array], callback: Callback, reading: Reading | None = None
    ) -> list[Array]:
        return self.outputs(self.advance(self.start(inputs), callback, reading))

    def start(self, inputs: Mapping[str, Array]) -> Run:
        pairs = zip(self._graph.params, self._model.traced.inputs, strict=True)
        sizes = tuple(self._model.sizing.sizes_of(inputs).items())
        return Run(sizes, {param: as_stored(inputs[spec.name]) for param, spec in pairs})

    def advance(
        self, run: Run, callback: Callback, reading: Reading | None, end: int | None = None
    ) -> Run:
        """Make the calls before the one at the position `end`, or else all. `run` stays valid."""
        graph, values = self._graph, dict(run.values)
        end = len(graph.reads) if end is None else end
        for var, read in islice(graph.reads.items(), run.position, end):
            operands = [_value(values, each) for each in read]
            if reading:
                operands = [reading(var, *each) for each in enumerate(operands)]
            if var in self._left:
                values[var] = np.asarray(callback(self._left[var], operands), dtype_of(var))
            else:
                values[var] = self._step(var)(run.sizes, operands)
            for each in read:
                if graph.consumers[each][-1] is var:
                    values.pop(each, None)
        return Run(run.sizes, values, end)

    def outputs(self, run: Run) -> list[Array]:
        results = [np.array(_value(run.values, each), order="C") for each in self._graph.outputs]
        pairs = zip(results, self._model.traced.forms, strict=False)
        specs = [TensorSpec("", x.shape, f.dtype, length_axis=f.length_axis) for x, f in pairs]
        has_lengths = any(each.length_axis is not None for each in specs)
        outputs = trimmed(specs, results[: len(specs) + has_lengths])
        return list(map(from_stored, outputs, (each.dtype for each in specs)))

    def _step(self, var: Var) -> _Step:
        if var not in self._steps:
            with deciding(self._model.traced.region):
                self._steps[var] = self._new_step(var, self._graph.bindings[var])
        return self._steps[var]

    def _new_step(self, var: Var, call: Expr) -> _Step:
        if isinstance(call, tvm.ir.TupleGetItem):
            return lambda _, operands: operands[0][call.index]
        if is_view(call) and (view := apply_view(call, View.dense(shape_of(call.args[0])))):
            return lambda sizes, operands: at(view, dict(sizes)).gather(
                np.asarray(operands[0], order="C")
            )
        graph, read = self._graph, self._graph.reads[var]
        forms = [(shape_of(each), dtype_of(each)) for each in read]
        key = json.dumps(
            [as_generic(call, graph.functions).to_json(), forms, str(var.ty)], default=str
        )
        if key not in self._compiled:
            params = [relax.Var(f"input{i}", each.ty) for i, each in enumerate(read)]
            unread = iter(params)
            module = graph.extract(
                params, [(var, calls.map_operands(call, lambda _: next(unread)))]
            )
            callee = graph.functions[call.args[0]] if op_name(call) == "call_tir" else None
            is_closed = {*sizes_in([call, var.ty, callee])} <= {*formulas_in(tuple(forms))}
            is_closed = is_closed and var not in graph.loops
            self._compiled[key] = _compiled(module, is_closed, calls.is_tensor(var))
        return self._compiled[key]


@dataclass(frozen=True)
class SameIntegers:
    """Computes in floats on the values that the integers stand for.

    A module that rounds floats finds a slightly other range for a row than this does, and its
    integers would be misread, more so with each layer. So for the calls that are `refitted`, which
    read the quantiser of that number, the range is the one that fits those integers best.
    """

    interpreter: Interpreter
    quantizers: Sequence[str]
    refitted: Mapping[Var, int]

    name = "the same integers, unfused"

    def __call__(self, inputs: Mapping[str, Array]) -> list[Array]:
        return self.steered(inputs, lambda rounding: rounding.integers)

    def steered(self, inputs: Mapping[str, Array], steer: Steer) -> list[Array]:
        exact: dict[int, Array] = {}

        def reading(var: Var, position: int, value: Array) -> Array:
            is_refitted = not position and var in self.refitted
            return _fitted(value, exact.pop(self.refitted[var])) if is_refitted else value

        def quantize(number: int, operands: Sequence[Array]) -> Array:
            x, scale, zero = operands
            open_end = Rounding.of(self.quantizers[number], zero, (x, scale, zero))
            integers = np.rint(np.nan_to_num(open_end.exact)).astype(zero.dtype)
            if number in self.refitted.values():
                exact[number] = open_end.exact
            return steer(replace(open_end, integers=integers))

        return self.interpreter(inputs, quantize, reading)


def _fitted(steps: Array, exact: Array) -> Array:
    """Scale and shift each row of `steps`, to come nearest to `exact`."""
    centred = steps - steps.mean(-1, keepdims=True)
    covariance, variance = ((centred * each).sum(-1, keepdims=True) for each in (exact, centred))
    slope = covariance / np.where(variance, variance, 1)
    return np.asarray(exact.mean(-1, keepdims=True) + slope * centred, np.float32)


def _value(values: Mapping[Expr, Any], operand: Expr) -> Any:
    return value_of(operand) if is_constant(operand) else values[operand]


def _compiled(module: tvm.IRModule, is_closed: bool, is_single: bool) -> _Step:
    """If it `is_closed`, the operands' shapes tell every size that it needs."""
    for_all = run_unscheduled(module) if is_closed else None
    for_one = cache(lambda sizes: run_unscheduled(at_sizes(module, dict(sizes))))

    def step(sizes: Sizes, operands: Sequence[Array]) -> Any:
        results = (for_all or for_one(sizes))(operands)
        return results[0] if is_single else results

    return step

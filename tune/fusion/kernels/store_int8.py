"""`--quantize`: stores as int8 the weights that are exact multiples of a scale for each channel.

Folding a batch norm and merging layers both keep that so. The kernel sums the integers' products,
and the scale becomes the first step of its epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.quantization import INT8_PEAK
from fusetune.core.view import Shape, View
from fusetune.core.workload import ANCHOR, Operand, Step, Workload
from fusetune.fusion.ir.fused import FusedFunction, FusedGraph, KernelCall, Refusal

_ROUNDING = 2e-4
"""How far from a whole number float32 arithmetic may have left a weight."""
_GLANCE = 32

Store = Callable[[Array], int]
"""Adds a constant, and returns its buffer."""


@dataclass(frozen=True)
class _Factored:
    """A kernel's constant input as integers and scales. `scales_shape` broadcasts to the input."""

    position: int
    operand: Operand
    integers: Array
    scales: Array
    scales_shape: Shape


def factor(rows: Array) -> tuple[Array, Array] | None:
    """Return int8 rows and a scale for each, whose product is `rows`, if there are any."""
    peaks, pending = np.abs(rows).max(1, keepdims=True), np.arange(len(rows))
    if not np.isfinite(peaks).all():
        return None
    units = rows / np.where(peaks, peaks, 1)
    integers, scales = np.zeros(rows.shape, np.int8), np.zeros(len(rows), np.float32)
    # Under one scale for a whole tensor, a channel's largest weight can be any number of steps.
    for steps in range(INT8_PEAK, 0, -1):
        found = pending
        for columns in (_GLANCE, None):
            scaled = units[found, :columns] * steps
            found = found[np.abs(scaled - np.rint(scaled)).max(1) < _ROUNDING]
        integers[found], scales[found] = np.rint(units[found] * steps), peaks[found, 0] / steps
        if not len(pending := np.setdiff1d(pending, found, assume_unique=True)):
            return integers, scales
    return None


def store_int8(graph: FusedGraph, *, biases: bool) -> FusedGraph:
    constants, refusals = dict(graph.constants), list(graph.refusals)
    used = [buffer for call in graph.calls for buffer in (*call.inputs, *call.outputs)]
    numbers = count(1 + max([*used, *(result.buffer for result in graph.results)]))

    def store(array: Array) -> int:
        constants[number := next(numbers)] = array
        return number

    calls, functions = [], {}
    for call in graph.calls:
        function, workload = graph.functions[call.workload], call.workload
        if workload.family in ("matmul", "conv") and workload.operands[1].constant:
            if weights := _weights(workload, constants[call.inputs[1]]):
                found = [weights, *_biases(call, constants)] if biases else [weights]
                for each in found:
                    call, function = _with_int8(call, function, each, store)
            else:
                reason = (
                    "its weights are computed, or shared with a layer that rounds them otherwise"
                )
                refusals.append(Refusal("quantize", call.ops, reason))
        calls.append(call)
        functions[call.workload] = function
    read = {buffer for call in calls for buffer in call.inputs}
    kept = {buffer: array for buffer, array in constants.items() if buffer in read}
    return replace(
        graph, constants=kept, functions=functions, calls=tuple(calls), refusals=tuple(refusals)
    )


def _channel_axis(workload: Workload) -> int:
    return 1 if workload.family == "conv" else len(workload.output.shape) - 1


def _weights(workload: Workload, buffer: Array) -> _Factored | None:
    weights, is_conv = workload.operands[1].view.gather(buffer), workload.family == "conv"
    if not is_conv and weights.ndim != 2:
        return None
    if not (found := factor(weights.reshape(len(weights), -1) if is_conv else weights.T)):
        return None
    integers, scales = found
    operand = Operand("int8", weights.size, View.dense(weights.shape), True)
    along = (len(scales), *[1] * (weights.ndim - 1) * is_conv) if len(scales) > 1 else ()
    return _Factored(1, operand, integers if is_conv else integers.T, scales, along)


def _biases(call: KernelCall, constants: Mapping[int, Array]) -> Iterator[_Factored]:
    """A bias is an extra with a value for each channel. It has a single scale."""
    workload = call.workload
    channels = workload.output.shape[_channel_axis(workload)]
    for position, extra in enumerate(workload.extras, start=2):
        is_bias = extra.constant and extra.dtype == "float32" and extra.size == channels
        if is_bias and (found := factor(constants[call.inputs[position]].reshape(1, -1))):
            yield _Factored(position, replace(extra, dtype="int8"), *found, ())


def _with_int8(
    call: KernelCall, function: FusedFunction, new: _Factored, store: Store
) -> tuple[KernelCall, FusedFunction]:
    """Replace one input by its integers, and add their scales as the last."""
    old, (unfused,), position = call.workload, function.unfused, new.position
    shape, axis, scales = old.output.shape, _channel_axis(old), len(new.scales)
    spread = View.dense([scales if i == axis else 1 for i in range(len(shape))]).broadcast(shape)
    inputs = [*old.inputs, Operand("float32", scales, spread, True)]
    buffers, reads = [*call.inputs, store(new.scales)], list(unfused.reads)
    inputs[position], buffers[position] = new.operand, store(np.ascontiguousarray(new.integers))
    if position == 1:
        reads[1] = 1, View.dense(reads[1][1].shape)
    epilogue = _scaling(old, ANCHOR if position == 1 else f"x{position - 2}")
    workload = replace(old, operands=tuple(inputs[:2]), extras=tuple(inputs[2:]), epilogue=epilogue)
    scale = len(old.inputs), View.dense(new.scales_shape)
    part = replace(unfused, reads=tuple(reads), scales={**unfused.scales, position: scale})
    return replace(call, workload=workload, inputs=tuple(buffers)), FusedFunction(workload, (part,))


def _scaling(workload: Workload, name: str) -> tuple[Step, ...]:
    """Return the epilogue with a first step that multiplies `name` by one more extra."""
    renamed = {name: "t0", **{f"t{i}": f"t{i + 1}" for i in range(len(workload.epilogue))}}
    later = (Step(s.op, tuple(renamed.get(a, a) for a in s.args)) for s in workload.epilogue)
    return Step("multiply", (name, f"x{len(workload.extras)}")), *later

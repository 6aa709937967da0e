"""Stores as int8 the constants that the graph states to be quantised.

The kernel sums the integers' products, and the scales become the first step of its epilogue:

    matmul(x, W float32)     extras: bias            add y x0; relu t0
    matmul(x, W int8)        extras: bias, scales    multiply y x1; add t0 x0; relu t1

A bias that is quantised gets such a step too, and one scale.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.operand import Operand
from fusetune.core.provenance import Provenance
from fusetune.core.quantization import Quantization
from fusetune.core.view import Shape, View
from fusetune.core.workload import ANCHOR, Step, Workload
from fusetune.fusion.ir.fused import FusedFunction, FusedGraph, KernelCall, Refusal
from fusetune.fusion.ir.reasons import Cause

_WEIGHTS = 1
"""Their position among a kernel's inputs. The extras follow them."""


@dataclass(frozen=True)
class _Integers:
    """What replaces a kernel's input at `position`. `scales_shape` broadcasts to that input."""

    position: int
    operand: Operand
    integers: Array
    scales: Array
    scales_shape: Shape


def store_int8(graph: FusedGraph, asked: Quantization | None) -> FusedGraph:
    """Where nothing is `asked`, there are only the weights that the model has as integers."""
    store, refusals = _Store(graph), list(graph.refusals)
    calls, functions = [], {}
    for call in graph.calls:
        function, workload = graph.functions[call.workload], call.workload
        family, biases = workload.family, asked and asked.biases
        if family.has_weights and family.is_product and workload.operands[_WEIGHTS].constant:
            axes = workload.family.channel_axes(workload.operands, workload.output.shape)
            if axes and (weights := _weights(graph, call, axes[0])):
                for each in [weights, *(_biases(graph, call, axes[1]) if biases else ())]:
                    call, function = store.with_integers(call, function, each, axes[1])
            elif asked:
                reason = Cause.COMPUTED_WEIGHTS(
                    "its weights are computed, or shared with a layer that rounds them otherwise"
                )
                refusals.append(Refusal("quantize", call.ops, reason))
        calls.append(call)
        functions[call.workload] = function
    read = {buffer for call in calls for buffer in call.inputs}
    return replace(
        graph,
        constants={buffer: array for buffer, array in store.constants.items() if buffer in read},
        provenance=store.provenance,
        functions=functions,
        calls=tuple(calls),
        refusals=tuple(refusals),
    )


def _weights(graph: FusedGraph, call: KernelCall, axis: int) -> _Integers | None:
    """`axis` is that of the channels. Each gets a scale, also where the whole tensor has one."""
    view = call.workload.operands[_WEIGHTS].view
    stated, channels = graph.provenance[call.inputs[_WEIGHTS]].quantized, view.shape[axis]
    if (
        stated is None
        or stated.integers.dtype != np.int8
        or stated.scales.size not in (1, channels)
    ):
        return None
    if not stated.varies_only_along(max(axis - len(view.shape), -stated.scales.ndim)):
        return None
    integers, scales = view.gather(stated.integers), np.resize(stated.scales, channels)
    operand = Operand("int8", integers.size, View.dense(view.shape), constant=True)
    along = (channels, *[1] * (len(view.shape) - 1 - axis)) if channels > 1 else ()
    return _Integers(_WEIGHTS, operand, integers, scales, along)


def _biases(graph: FusedGraph, call: KernelCall, axis: int) -> Iterator[_Integers]:
    """A bias is an extra with a value for each channel of the result, which lie along `axis`."""
    for position, extra in enumerate(call.workload.extras, start=_WEIGHTS + 1):
        stated = graph.provenance[call.inputs[position]].quantized if extra.constant else None
        if stated and extra.size == extra.shape[axis] and stated.scales.size == 1:
            operand = replace(extra, dtype="int8")
            yield _Integers(position, operand, stated.integers, stated.scales.reshape(1), ())


class _Store:
    """The graph's constants, and those that this pass adds."""

    def __init__(self, graph: FusedGraph) -> None:
        self.constants, self.provenance = dict(graph.constants), dict(graph.provenance)
        used = [buffer for call in graph.calls for buffer in (*call.inputs, *call.outputs)]
        self._numbers = count(1 + max([*used, *(result.buffer for result in graph.results)]))

    def _add(self, array: Array, replaced: int) -> int:
        self.constants[number := next(self._numbers)] = np.ascontiguousarray(array)
        self.provenance[number] = Provenance(self.provenance[replaced].names)
        return number

    def with_integers(
        self, call: KernelCall, function: FusedFunction, new: _Integers, axis: int
    ) -> tuple[KernelCall, FusedFunction]:
        """Replace one input by its integers. Their scales, along the result's `axis`, come last."""
        old, position, scales = call.workload, new.position, len(new.scales)
        shape, replaced = list(old.inputs[position].shape), call.inputs[position]
        if position == _WEIGHTS:
            # The anchor's result may have more channels than the output, if it is taken in pairs.
            shape = [scales if i == axis else size for i, size in enumerate(old.output.shape)]
        spread = View.dense([scales if i == axis else 1 for i in range(len(shape))])
        inputs = [*old.inputs, Operand("float32", scales, spread.broadcast(shape), constant=True)]
        buffers = [*call.inputs, self._add(new.scales, replaced)]
        inputs[position], buffers[position] = new.operand, self._add(new.integers, replaced)

        extras = _WEIGHTS + 1
        workload = replace(
            old,
            operands=tuple(inputs[:extras]),
            extras=tuple(inputs[extras:]),
            epilogue=_scaling(old, ANCHOR if position == _WEIGHTS else f"x{position - extras}"),
        )

        # The reference still takes floats, so it is told what to multiply the integers by.
        (unfused,) = function.unfused
        reads = list(unfused.reads)
        if position == _WEIGHTS:
            reads[position] = position, View.dense(reads[position][1].shape)
        scale = len(old.inputs), View.dense(new.scales_shape)
        part = replace(unfused, reads=tuple(reads), scales={**unfused.scales, position: scale})
        call = replace(call, workload=workload, inputs=tuple(buffers))
        return call, FusedFunction(workload, (part,))


def _scaling(workload: Workload, name: str) -> tuple[Step, ...]:
    """Return the epilogue with a first step that multiplies `name` by one more extra."""
    renamed = {name: "t0", **{f"t{i}": f"t{i + 1}" for i in range(len(workload.epilogue))}}
    later = (Step(s.op, tuple(renamed.get(a, a) for a in s.args)) for s in workload.epilogue)
    return Step("multiply", (name, f"x{len(workload.extras)}")), *later

"""Joins the scheduled kernels and their packed weights into one IRModule."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import tvm
from tvm import relax

from fusetune.codegen.lower import tvm_target
from fusetune.codegen.plan import Buffer, Plan, ScheduledFunction
from fusetune.codegen.weights import Weights
from fusetune.core.device import Gpu


def assemble(
    plans: Iterable[Plan], functions: Iterable[ScheduledFunction], weights: Weights
) -> tvm.IRModule:
    """Return a module with a function for each variant. They share their kernels and weights."""
    builder = relax.BlockBuilder()
    callees = {each.name: builder.add_func(_targeted(each), each.name) for each in functions}
    for plan in plans:
        _add_variant(builder, plan, callees, weights)
    weights.add_functions(builder)
    return builder.get()


def _add_variant(
    builder: relax.BlockBuilder, plan: Plan, callees: Mapping[str, Any], weights: Weights
) -> None:
    """Add the function that calls the kernels in order, and returns a tuple."""
    values = {
        each.number: relax.Var(f"input{i}", relax.TensorType(list(each.shape), each.dtype))
        for i, each in enumerate(plan.inputs)
    }

    # Buffers are allocated outright, and not by call_tir, since several kernels may fill one.
    def value(buffer: Buffer) -> Any:
        if buffer.is_weight:
            return builder.emit(weights.expression(buffer.number))
        shape = relax.ShapeExpr(list(buffer.shape))
        if buffer.number not in values:
            values[buffer.number] = builder.emit(
                relax.op.builtin.alloc_tensor(shape, buffer.dtype, 0)
            )
        held = values[buffer.number]
        if tuple(map(int, held.ty.shape)) == buffer.shape:
            return held
        return builder.emit(relax.op.reshape(held, shape))

    with builder.function(plan.variant.function, list(values.values()), pure=False):
        for call in plan.calls:
            builder.emit(callees[call.function](*map(value, call.arguments)))
        builder.emit_func_output(relax.Tuple(list(map(value, plan.results))))


def _targeted(function: ScheduledFunction) -> tvm.tirx.PrimFunc:
    """Give a GPU function a source of its own, so that NVRTC can compile them side by side."""
    device, tir = function.schedule.template.device, function.program.function
    return (
        tir.with_attr("target", tvm_target(device, function.name))
        if isinstance(device, Gpu)
        else tir
    )

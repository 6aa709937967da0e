"""Joins the scheduled kernels and their packed weights into one library."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from fusetune.codegen.lower import pipeline_name, signature, tvm_target
from fusetune.core.device import Device
from fusetune.core.errors import FusetuneError, summarize
from fusetune.core.manifest import TensorSpec
from fusetune.core.view import Shape
from fusetune.core.workload import Workload
from fusetune.fusion.fused import FusedGraph
from fusetune.schedules.template import Program, Schedule

# TVM's own pipeline, less the legalisation that would turn each free reshape into a copy.
_VM_PASSES = (
    "ToNonDataflow",
    "RemovePurityChecking",
    "CallTIRRewrite",
    "StaticPlanBlockMemory",
    "LowerAllocTensor",
    "KillAfterLastUse",
    "LowerRuntimeBuiltin",
    "ComputePrimValue",
    "VMShapeLower",
    "AttachGlobalSymbol",
)


@dataclass(frozen=True)
class ScheduledFunction:
    name: str
    schedule: Schedule
    program: Program


def assemble(
    graph: FusedGraph, inputs: Sequence[TensorSpec], functions: Mapping[Workload, ScheduledFunction]
) -> tvm.IRModule:
    """Return a module whose `main` calls the kernels in order, and returns a tuple."""
    builder = relax.BlockBuilder()
    params = [
        relax.Var(f"input{i}", relax.TensorType(list(spec.shape), spec.dtype))
        for i, spec in enumerate(inputs)
    ]
    callees = {w: builder.add_func(f.program.function, f.name) for w, f in functions.items()}
    values: dict[int, Any] = dict(enumerate(params))
    weights: dict[object, Any] = {}

    def shaped(value: Any, shape: Shape) -> Any:
        if tuple(map(int, value.ty.shape)) == shape:
            return value
        return builder.emit(relax.op.reshape(value, relax.ShapeExpr(list(shape))))

    def argument(workload: Workload, position: int, buffer: int, shape: Shape) -> Any:
        if buffer not in graph.constants:
            return shaped(values[buffer], shape)
        schedule, raw = functions[workload].schedule, graph.constants[buffer]
        packed = schedule.template.pack(schedule.knobs, position, raw)
        key = (buffer, shape) if packed is raw else (buffer, workload, position)
        if key not in weights:
            weights[key] = relax.const(tvm.runtime.tensor(np.ravel(packed).reshape(shape)))
        return weights[key]

    with builder.function("main", params):
        with builder.dataflow():
            for call in graph.calls:
                declared = signature(functions[call.workload].program.function)
                args = [
                    argument(call.workload, position, buffer, declared[position][0])
                    for position, buffer in enumerate(call.inputs)
                ]
                # Scratch buffers are results that nothing reads, so TVM plans their memory too.
                types = [relax.TensorType(list(s), dtype) for s, dtype in declared[len(args) :]]
                result = builder.emit(relax.call_tir(callees[call.workload], args, types))
                for position, buffer in enumerate(call.outputs):
                    values[buffer] = builder.emit(result[position]) if len(types) > 1 else result
            results = [shaped(values[each.buffer], each.shape) for each in graph.results]
            output = builder.emit_output(relax.Tuple(results))
        builder.emit_func_output(output)
    return builder.get()


def export(module: tvm.IRModule, device: Device, path: Path) -> None:
    """Compile and link `module`."""
    passes = tvm.transform.Sequential([getattr(relax.transform, name)() for name in _VM_PASSES])
    try:
        executable = relax.build(
            module, tvm_target(device), relax_pipeline=passes, tir_pipeline=pipeline_name()
        )
        with tempfile.TemporaryDirectory(prefix="fusetune-") as folder:
            executable.export_library(str(path), workspace_dir=folder)
    except Exception as error:
        raise FusetuneError(f"compiling the module failed with {summarize(error)}") from error

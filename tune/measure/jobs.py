"""What the worker processes do with a candidate: build it, verify it and time it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import tvm_ffi

from fusetune.codegen.link import link
from fusetune.codegen.lower import compile_function, signature
from fusetune.codegen.spills import spilled_bytes
from fusetune.core.device import Gpu
from fusetune.core.view import Shape
from fusetune.fusion.ir.fused import Access, FusedFunction
from fusetune.measure.cases import Case, make_case
from fusetune.measure.compare import compare, kernel_tolerance
from fusetune.measure.cpu_kernel import CpuKernel
from fusetune.measure.cuda_kernel import CudaKernel
from fusetune.measure.guarded import Guarded
from fusetune.measure.timing import LoadedKernel, time_in_turn
from fusetune.measure.worker import JobError
from fusetune.records.record import Timing
from fusetune.runtime.cuda_context import start_cuda
from fusetune.schedules.template import Schedule


@dataclass(frozen=True)
class Built:
    """A compiled candidate, and the (shape, dtype) of each of its arguments."""

    schedule: Schedule
    library: Path
    arguments: Sequence[tuple[Shape, str]]


def write_case(function: FusedFunction, path: Path) -> None:
    make_case(function).save(path)


def build(schedule: Schedule, library: Path) -> Built:
    function, device = schedule.template.emit(schedule.knobs).function, schedule.template.device
    module = compile_function(function, device)
    if spilled := spilled_bytes(module, device):
        raise JobError("spill", f"each thread would spill {spilled} bytes of registers")
    link(module, device, library)
    return Built(schedule, library, signature(function))


def verify_and_time(built: Built, case_path: Path, writes: Sequence[Access]) -> list[Timing]:
    """Return the candidate's one time, unless its output is wrong."""
    case, tolerance = _load_case(case_path), kernel_tolerance(built.schedule.template.workload)
    kernel, buffers = _load(built, case)
    kernel.run()
    outputs = buffers[len(case.inputs) :]
    for (number, view), expected in zip(writes, case.expected, strict=True):
        if problem := compare(view.gather(outputs[number].array), expected, tolerance).problem:
            raise JobError("wrong", problem)
    maps = [operand.view for operand in built.schedule.template.workload.outputs]
    if any(map(Guarded.was_overrun, buffers)) or any(map(Guarded.has_strays, outputs, maps)):
        raise JobError("wrong", "it wrote outside its buffers, or outside its part of one")
    return time_in_turn([kernel], 3)


def time_finalists(finalists: Sequence[Built], case_path: Path) -> list[Timing]:
    return time_in_turn([_load(built, _load_case(case_path))[0] for built in finalists], 8)


_load_case = lru_cache(maxsize=2)(Case.load)


def _load(built: Built, case: Case) -> tuple[LoadedKernel, list[Guarded]]:
    """Return the kernel, and its arguments. The outputs and the scratch are poisoned."""
    template, knobs = built.schedule.template, built.schedule.knobs
    buffers = [Guarded(shape, dtype) for shape, dtype in built.arguments]
    arrays = [buffer.array for buffer in buffers]
    constants = [i for i, operand in enumerate(template.workload.inputs) if operand.constant]
    for position, values in enumerate(case.inputs):
        packed = template.pack(knobs, position, values) if position in constants else values
        arrays[position][...] = packed.reshape(arrays[position].shape)
    if isinstance(template.device, Gpu):
        start_cuda()
    function = tvm_ffi.load_module(built.library, keep_module_alive=False)["kernel"]
    if isinstance(template.device, Gpu):
        return CudaKernel(function, buffers, constants), buffers
    return CpuKernel(function, arrays, constants, template.device.threads), buffers

"""What the worker processes do with a candidate: build it, verify it and time it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import tvm_ffi

from fusetune.codegen.lower import compile_function, signature
from fusetune.core.arrays import ALIGNMENT, Array, aligned_empty
from fusetune.core.view import Shape, View
from fusetune.fusion.fused import FusedFunction
from fusetune.measure.cases import Case, make_case
from fusetune.measure.compare import KERNEL_TOLERANCE, compare
from fusetune.measure.timing import ColdMemory, LoadedKernel, time_in_turn
from fusetune.records.record import Timing
from fusetune.runtime.threads import use_threads
from fusetune.schedules.template import Schedule

_POISON = 0xFF
"""In every byte, this is a NaN of any width, -1, and not a valid bool."""
_GUARD_BYTES = 16 * ALIGNMENT


@dataclass(frozen=True)
class Built:
    """A compiled candidate, and the (shape, dtype) of each of its arguments."""

    schedule: Schedule
    library: Path
    arguments: Sequence[tuple[Shape, str]]


def write_case(function: FusedFunction, path: Path) -> None:
    make_case(function).save(path)


def build(schedule: Schedule, library: Path) -> Built:
    function = schedule.template.emit(schedule.knobs).function
    compile_function(function, schedule.template.device).export_library(str(library))
    return Built(schedule, library, signature(function))


def verify_and_time(built: Built, case_path: Path, writes: Sequence[View]) -> Timing | str:
    """Return the candidate's time, or else what is wrong with its output."""
    case = _load_case(case_path)
    kernel, guards = _load(built, case)
    kernel.function(*map(tvm_ffi.from_dlpack, kernel.buffers))
    if any((guard != _POISON).any() for guard in guards):
        return "it wrote outside its buffers"
    outputs = kernel.buffers[len(case.inputs) :]
    for view, output, expected in zip(writes, outputs, case.expected, strict=False):
        if problem := compare(view.gather(output), expected, KERNEL_TOLERANCE).problem:
            return problem
    return time_in_turn([kernel], 3, _cold_memory())[0]


def time_finalists(finalists: Sequence[Built], case_path: Path) -> list[Timing]:
    kernels = [_load(built, _load_case(case_path))[0] for built in finalists]
    return time_in_turn(kernels, 8, _cold_memory())


_load_case = lru_cache(maxsize=2)(Case.load)
_cold_memory = cache(ColdMemory)


def _load(built: Built, case: Case) -> tuple[LoadedKernel, list[Array]]:
    """Return the kernel with poisoned outputs and scratch, and the guards around its buffers."""
    template, knobs = built.schedule.template, built.schedule.knobs
    use_threads(template.device.threads)
    buffers, guards = [], []
    for shape, dtype in built.arguments:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        raw = aligned_empty([size + 2 * _GUARD_BYTES], np.uint8)
        raw.fill(_POISON)
        buffers.append(raw[_GUARD_BYTES:-_GUARD_BYTES].view(dtype).reshape(shape))
        guards += [raw[:_GUARD_BYTES], raw[-_GUARD_BYTES:]]
    constants = [i for i, operand in enumerate(template.workload.inputs) if operand.constant]
    for position, values in enumerate(case.inputs):
        packed = template.pack(knobs, position, values) if position in constants else values
        buffers[position][...] = packed.reshape(buffers[position].shape)
    library = tvm_ffi.load_module(built.library, keep_module_alive=False)
    return LoadedKernel(library["kernel"], buffers, constants), guards

"""What the worker processes do with a candidate: build it, verify it and time it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from fusetune.backends.backend import LoadedKernel
from fusetune.backends.guarded import Guarded
from fusetune.backends.registry import backend_for
from fusetune.codegen.lower import signature
from fusetune.core.arrays import from_stored
from fusetune.core.view import Shape
from fusetune.fusion.ir.fused import Access, FusedFunction
from fusetune.measure.cases import Case, load_cases, make_cases, save_cases
from fusetune.measure.compare import compare_kernel
from fusetune.measure.timing import time_in_turn
from fusetune.measure.worker import JobError
from fusetune.records.record import Timing
from fusetune.schedules.template import Schedule


@dataclass(frozen=True)
class Built:
    """A compiled candidate, and the (shape, dtype) of each of its arguments."""

    schedule: Schedule
    library: Path
    arguments: Sequence[tuple[Shape, str]]


def write_case(function: FusedFunction, path: Path) -> None:
    save_cases(make_cases(function), path)


def build(schedule: Schedule, library: Path) -> Built:
    backend = backend_for(schedule.template.device)
    module = backend.compile_trial(schedule.function)
    if spilled := backend.spilled_bytes(module):
        raise JobError("spill", f"each thread would spill {spilled} bytes of registers")
    backend.link(module, library)
    return Built(schedule, library, signature(schedule.function))


def verify_and_time(built: Built, case_path: Path, writes: Sequence[Access]) -> list[Timing]:
    """Return the candidate's one time, unless its output is wrong."""
    usual, *others = _load_cases(case_path)
    for case in others:
        _verified(built, case, writes)
    return time_in_turn([_verified(built, usual, writes)], 3)


def _verified(built: Built, case: Case, writes: Sequence[Access]) -> LoadedKernel:
    workload, (kernel, buffers) = built.schedule.template.workload, _load(built, case)
    kernel.run()
    outputs = buffers[len(case.inputs) :]
    for position, ((number, view), expected) in enumerate(zip(writes, case.expected, strict=True)):
        output = view.gather(from_stored(outputs[number].array, workload.outputs[number].dtype))
        drifted = case.drifted[position : position + 1]
        if problem := compare_kernel(output, expected, workload, drifted).problem:
            raise JobError("wrong", problem)
    maps = [operand.view for operand in workload.outputs]
    if any(map(Guarded.was_overrun, buffers)) or any(map(Guarded.has_strays, outputs, maps)):
        raise JobError("wrong", "it wrote outside its buffers, or outside its part of one")
    return kernel


def time_finalists(finalists: Sequence[Built], case_path: Path) -> list[Timing]:
    return time_in_turn([_load(built, _load_cases(case_path)[0])[0] for built in finalists], 8)


_load_cases = lru_cache(maxsize=2)(load_cases)


def _load(built: Built, case: Case) -> tuple[LoadedKernel, list[Guarded]]:
    """Return the kernel, and its arguments. The outputs and the scratch are poisoned."""
    template, knobs = built.schedule.template, built.schedule.knobs
    buffers = [Guarded(shape, dtype) for shape, dtype in built.arguments]
    arrays = [buffer.array for buffer in buffers]
    constants = [i for i, operand in enumerate(template.workload.inputs) if operand.constant]
    for position, values in enumerate(case.inputs):
        if position in constants:
            target, packed = arrays[position], template.pack(knobs, position, values)
        else:
            target, packed = from_stored(arrays[position], values.dtype.name), values
        target[...] = packed.reshape(target.shape)
    if (table := template.workload.family.table) is not None:
        arrays[len(case.inputs)][...] = arrays[table]
    cold = [*constants, *template.workload.family.caches]
    return backend_for(template.device).load_kernel(built.library, buffers, cold), buffers

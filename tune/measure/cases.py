"""Random inputs for one fused function, and what its unfused operators make of them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from fusetune.core.arrays import FLOAT_RANGES, Array, aligned, random_array
from fusetune.core.manifest import TensorSpec
from fusetune.core.workload import Operand, Workload
from fusetune.fusion.fused import FusedFunction
from fusetune.measure.compare import is_informative
from fusetune.schedules.generic_body import define_operators

_INDEXING = ("take", "gather", "scatter", "index", "tir")


@dataclass(frozen=True)
class Case:
    """Flat input buffers, with constants not yet packed, and the expected logical outputs."""

    inputs: list[Array]
    expected: list[Array]

    def save(self, path: Path) -> None:
        np.savez(path, np.array(len(self.inputs)), *self.inputs, *self.expected)

    @staticmethod
    def load(path: Path) -> Case:
        with np.load(path) as file:
            count, *arrays = file.values()
        return Case(arrays[: int(count)], arrays[int(count) :])


def make_case(function: FusedFunction, seed: int = 0) -> Case:
    """Run the unfused, unscheduled operators, on the first draw that gives a telling result."""
    workload, unfused = function.workload, function.unfused
    executable = relax.build(define_operators(unfused.module.clone()), "llvm")
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    rng, cases = np.random.default_rng(seed), []
    for floats in FLOAT_RANGES:
        inputs = [random_array(_spec(workload, each), rng, floats) for each in workload.inputs]
        logical = (view.gather(each) for view, each in zip(unfused.reads, inputs, strict=True))
        results = main(*(tvm_ffi.from_dlpack(aligned(each)) for each in logical))
        results = [results] if isinstance(results, tvm_ffi.Tensor) else results
        cases.append(Case(inputs, [np.from_dlpack(result).copy() for result in results]))
        if is_informative(cases[-1].expected):
            return cases[-1]
    return max(cases, key=lambda case: sum(np.isfinite(each).sum() for each in case.expected))


def _spec(workload: Workload, operand: Operand) -> TensorSpec:
    """Integers are drawn so that they are valid as indices, or else as divisors."""
    op, values = str(workload.params.get("op", "")), (1, 8)
    if op.startswith(_INDEXING):
        table, axis = workload.operands[0].shape, workload.params.get("attrs", {}).get("axis")
        values = 0, max(1, table[axis] if isinstance(axis, int) else min(table, default=1))
    return TensorSpec(
        "", (operand.size,), operand.dtype, values if "int" in operand.dtype else None
    )

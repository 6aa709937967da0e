"""Any function that has no template of its own, scheduled block by block."""

from __future__ import annotations

from contextlib import suppress
from math import log2, prod

from tvm import s_tir, tirx
from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Cpu
from fusetune.core.size import most
from fusetune.schedules.cpu import costs
from fusetune.schedules.from_body import FromBody
from fusetune.schedules.generic_blocks import (
    Block,
    final_reduction,
    fixed_length,
    fused,
    inlined,
    iterations,
    length,
    loops_by_kind,
    usual,
)
from fusetune.schedules.generic_sums import with_long_sums
from fusetune.schedules.template import Estimate, Knobs, Launch, Space

_THREADS_PAY_FROM = 2048
"""Iterations below which starting the threads costs more than they save."""
_MERGE_CYCLES = 6
"""For an element, in each pass of a sort."""


class Generic(FromBody[Cpu]):
    """Inlines the maps and the producers that are read once. Each block that remains becomes

    parallel for outer spatial axes:
        for reduction axes:
            vector for `lanes` of the last spatial axis

    A last reduction is computed inside the loop of the epilogue and the write that follow it.
    A block that TVM will not transform, such as a sort or a scatter, keeps its own loops.
    """

    name = "cpu.generic"
    revision = 1

    def define_space(self) -> Space:
        lanes = sorted({1, 4, self.device.lanes})
        # Several vectors in a step keep more of a look-up's rows on their way from memory.
        return Space({"lanes": [*lanes, 32], "reduction_lanes": lanes})

    def estimate(self, knobs: Knobs) -> Estimate:
        inputs = (operand for operand in self.workload.inputs if not operand.constant)
        elements = sum(prod(operand.shape) for operand in (*inputs, *self.workload.outputs))
        cycles = elements * (1 + 1 / knobs["lanes"] + 1 / knobs["reduction_lanes"])
        if (family := self.workload.attributes(families.Generic)).op == "order":
            cycles *= _MERGE_CYCLES * log2(2 * most(family.details["attrs"]["length"]))
        return Estimate(
            costs.seconds(cycles, self.device),
            {"elements": elements, "inputs": len(self.workload.inputs)},
        )

    def schedule_body(self, knobs: Knobs) -> tuple[PrimFunc, list[Launch]]:
        schedule, blocks = inlined(self.mapped())
        reduction, apart = final_reduction(schedule, blocks), list(blocks)
        for block in reversed(blocks):
            with suppress(s_tir.ScheduleError):
                if block is reduction:
                    _sink(schedule, block, blocks[-1], knobs)
                    apart = [each for each in blocks if each is not block]
                else:
                    _tile(schedule, block, knobs, reduction if block is blocks[-1] else None)
        launches = [Launch((_tasks(schedule, block),)) for block in apart]
        return with_long_sums(schedule.mod["main"]), launches or [Launch((1,))]


def _tasks(schedule: s_tir.Schedule, block: Block) -> int:
    nest = schedule.get_loops(block)
    return prod(length(schedule, n) for n in nest if schedule.get(n).kind == tirx.ForKind.PARALLEL)


def _is_one_store(schedule: s_tir.Schedule, block: Block) -> bool:
    """TVM miscompiles vectorised statements that pass values on, as an argmax's do."""
    return isinstance(schedule.get(block).body, tirx.BufferStore)


def _sink(schedule: s_tir.Schedule, reduction: Block, reader: Block, knobs: Knobs) -> None:
    """Compute a reduction in its reader's outer loop, with its last spatial axis innermost."""
    schedule.compute_at(reduction, schedule.get_loops(reader)[0])
    axes = schedule.get(reduction).iter_vars
    extents = (usual(schedule, a.dom.extent) for a in axes if a.iter_type == a.CommReduce)
    inner, count = schedule.get_loops(reduction)[1:], sum(extent != 1 for extent in extents)
    if 0 < count < len(inner):
        last = inner[-count - 1]
        schedule.reorder(*inner[-count:], last)
        if fixed_length(schedule, last) == knobs["reduction_lanes"] and _is_one_store(
            schedule, reduction
        ):
            schedule.vectorize(last)


def _tile(schedule: s_tir.Schedule, block: Block, knobs: Knobs, sunk: Block | None) -> None:
    """`sunk` is a reduction that will be computed inside `block`."""
    spatial, reduced = loops_by_kind(schedule, block) or ([], [])
    long = [loop for loop in spatial if fixed_length(schedule, loop) != 1]
    if not long:
        return

    threaded = iterations(schedule, block if sunk is None else sunk) >= _THREADS_PAY_FROM
    last, extent = long[-1], fixed_length(schedule, long[-1])
    lanes = knobs["reduction_lanes" if reduced or sunk is not None else "lanes"]
    if not _is_one_store(schedule, block):
        lanes = 1
    outer, inner = [loop for loop in spatial if not loop.same_as(last)], []
    if lanes > 1 and extent and extent % lanes == 0:
        last, vector = schedule.split(last, [None, lanes])
        inner = [vector]
    # Where no vector divides the axis, LLVM vectorises the whole loop and peels its tail.
    if inner or reduced or len(long) == 1:
        outer.append(last)
        schedule.reorder(*outer, *reduced, *inner)
    else:
        schedule.reorder(*outer, last)
    tasks = fused(schedule, outer)
    if threaded:
        schedule.parallel(tasks)
    if inner:
        schedule.vectorize(inner[0])

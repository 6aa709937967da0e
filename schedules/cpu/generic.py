"""Any function that has no template of its own, scheduled block by block."""

from __future__ import annotations

from contextlib import suppress
from math import prod
from typing import Any

from tvm import s_tir, tirx

from fusetune.core.workload import Workload
from fusetune.schedules.cpu import register_tile as rt
from fusetune.schedules.generic_body import with_maps
from fusetune.schedules.template import Estimate, Knobs, Program, Space, Template

Block = Any

_THREADS_PAY_FROM = 2048
"""Iterations below which starting the threads costs more than they save."""


class Generic(Template):
    """Inlines the maps and the producers that are read once. Each block that remains becomes

    parallel for outer spatial axes:
        for reduction axes:
            vector for `lanes` of the last spatial axis

    A block that TVM will not transform, such as a sort or a scatter, keeps its own loops.
    """

    name = "cpu.generic"
    revision = 1

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return workload.family == "generic"

    def define_space(self) -> Space:
        lanes = sorted({1, 4, self.device.lanes})
        return Space({"lanes": lanes, "reduction_lanes": lanes})

    def estimate(self, knobs: Knobs) -> Estimate:
        inputs = (operand for operand in self.workload.inputs if not operand.constant)
        elements = sum(prod(operand.shape) for operand in (*inputs, *self.workload.outputs))
        cycles = elements * (1 + 1 / knobs["lanes"] + 1 / knobs["reduction_lanes"])
        return Estimate(
            (cycles / self.device.threads + 3000) * rt.SECONDS_PER_CYCLE,
            {"elements": elements, "inputs": len(self.workload.inputs)},
        )

    def emit(self, knobs: Knobs) -> Program:
        schedule = s_tir.Schedule(with_maps(self.workload, self.body))
        for block in reversed(_blocks(schedule)):
            with suppress(s_tir.ScheduleError):
                if _worth_inlining(schedule, block):
                    schedule.compute_inline(block)
        blocks = _blocks(schedule)
        for block in blocks:
            with suppress(s_tir.ScheduleError):
                _tile(schedule, block, knobs)
        return Program(schedule.mod["main"], max(1, len(blocks)))


def _blocks(schedule: s_tir.Schedule) -> list[Block]:
    return list(schedule.get_child_blocks(schedule.get_sblock("root")))


def _iterations(schedule: s_tir.Schedule, block: Block) -> int:
    extents = (schedule.get(loop).extent for loop in schedule.get_loops(block))
    return prod(int(extent) for extent in extents if isinstance(extent, tirx.IntImm))


def _worth_inlining(schedule: s_tir.Schedule, block: Block) -> bool:
    """Inline a read map, and any block whose elements would not be computed more often for it."""
    consumers = schedule.get_consumers(block)
    # An opaque consumer takes the buffer's address, so the buffer has to exist.
    if not consumers or not all(schedule.get(each).iter_vars for each in consumers):
        return False
    if schedule.get(block).name_hint.startswith("read"):
        return True
    return sum(_iterations(schedule, each) for each in consumers) <= _iterations(schedule, block)


def _tile(schedule: s_tir.Schedule, block: Block, knobs: Knobs) -> None:
    loops, axes = schedule.get_loops(block), schedule.get(block).iter_vars
    extents = [schedule.get(loop).extent for loop in loops]
    if len(loops) != len(axes) or not all(isinstance(extent, tirx.IntImm) for extent in extents):
        return
    kinds = [(loop, axis.iter_type) for loop, axis in zip(loops, axes, strict=True)]
    spatial = [loop for loop, kind in kinds if kind == tirx.IterVar.DataPar]
    reduced = [loop for loop, kind in kinds if kind == tirx.IterVar.CommReduce]
    long = [loop for loop in spatial if int(schedule.get(loop).extent) > 1]
    if not long or len(spatial) + len(reduced) < len(loops):
        return

    threaded = _iterations(schedule, block) >= _THREADS_PAY_FROM
    last, length = long[-1], int(schedule.get(long[-1]).extent)
    lanes = knobs["reduction_lanes" if reduced else "lanes"]
    outer, inner = [loop for loop in spatial if not loop.same_as(last)], []
    if lanes > 1 and length % lanes == 0:
        last, vector = schedule.split(last, [None, lanes])
        inner = [vector]
    # Where no vector divides the axis, LLVM vectorises the whole loop and peels its tail.
    if inner or reduced or len(long) == 1:
        outer.append(last)
        schedule.reorder(*outer, *reduced, *inner)
    else:
        schedule.reorder(*outer, last)
    if threaded:
        schedule.parallel(schedule.fuse(*outer))
    if inner:
        schedule.vectorize(inner[0])

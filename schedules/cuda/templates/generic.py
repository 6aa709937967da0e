"""Any function that has no template of its own. Every statement ends up in some launch."""

from __future__ import annotations

from contextlib import suppress
from math import prod

from tvm import s_tir
from tvm.tirx import PrimFunc

from fusetune.core.device import Gpu
from fusetune.schedules.cuda.launches import Launches
from fusetune.schedules.cuda.occupancy import (
    LOADS_IN_FLIGHT,
    MEMORY_CYCLES,
    LaunchCost,
)
from fusetune.schedules.cuda.scratch import with_scratch_arguments
from fusetune.schedules.from_body import FromBody
from fusetune.schedules.generic_blocks import (
    Block,
    final_reduction,
    fused,
    inlined,
    loops_by_kind,
    size_arguments,
)
from fusetune.schedules.generic_sums import with_long_sums
from fusetune.schedules.template import Estimate, Knobs, Launch, Space

_NOMINAL_REGISTERS = 32
_READS_PER_CYCLE = 8
"""For a multiprocessor, with the index arithmetic of TVM's own loops."""


class Generic(FromBody[Gpu]):
    """Inlines the maps and the producers that are read once. Each block that remains is a launch:

    thread for each point of the spatial axes:
        for reduction axes: ...

    A block that TVM will not transform, such as a scan or a scatter, is left to `Launches`.
    """

    name = "cuda.generic"
    revision = 2

    def define_space(self) -> Space:
        return Space({"threads": [64, 128, 256]})

    def estimate(self, knobs: Knobs) -> Estimate:
        """Each launch is taken to go once through the operands, or through the result."""
        workload, launches = self.workload, self.launches(knobs) or [Launch((1,))]
        read = [each for each in workload.inputs if not each.constant]
        elements = max(1, prod(workload.output.shape), sum(prod(each.shape) for each in read))
        traffic = sum(each.touched_bytes for each in (*read, *workload.outputs))

        def cost(launch: Launch) -> Estimate:
            blocks = max(int(launch.blocks), 1)
            work = max(1, elements / (blocks * launch.threads))
            return LaunchCost(
                blocks=blocks,
                threads=launch.threads,
                registers=_NOMINAL_REGISTERS,
                busy_cycles=work * launch.threads / _READS_PER_CYCLE,
                serial_cycles=(1 + work / LOADS_IN_FLIGHT) * MEMORY_CYCLES,
                dram_traffic=traffic,
                l2_traffic=traffic,
            ).estimate(self.device, elements=elements, work=work)

        own = list(map(cost, launches))
        return Estimate(sum(each.seconds for each in own), own[0].features)

    def schedule_body(self, knobs: Knobs) -> tuple[PrimFunc, list[Launch]]:
        schedule, blocks = inlined(self.mapped())
        reduction = final_reduction(schedule, blocks)
        for block in reversed(blocks):
            if block is reduction:
                with suppress(s_tir.ScheduleError):
                    schedule.compute_at(block, schedule.get_loops(blocks[-1])[-1])
                    schedule.set_scope(block, 0, "local")
                    continue
            with suppress(s_tir.ScheduleError):
                _bind_spatial_axes(schedule, block, knobs["threads"])
        function = with_long_sums(schedule.mod["main"])
        launches = Launches(knobs["threads"], size_arguments(function))
        bound = function.with_body(launches.bind(function.body))
        return with_scratch_arguments(bound), launches.found


def _bind_spatial_axes(schedule: s_tir.Schedule, block: Block, threads: int) -> None:
    spatial, reduced = loops_by_kind(schedule, block) or ([], [])
    if spatial:
        schedule.reorder(*spatial, *reduced)
        outer, inner = schedule.split(fused(schedule, spatial), [None, threads])
        schedule.bind(outer, "blockIdx.x")
        schedule.bind(inner, "threadIdx.x")

"""What a plan's launch costs: its instructions, its waits, and the bytes at each level."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache
from math import prod

from fusetune.core.device import Gpu
from fusetune.core.programs.stages import Stage
from fusetune.core.programs.tiles import distinct_accesses, itemsize, reach, touched_bytes
from fusetune.core.size import most
from fusetune.schedules.cuda.occupancy import (
    LONE_WARP_CYCLES,
    MEMORY_CYCLES,
    SCHEDULERS,
    SECTOR_BYTES,
    LaunchCost,
)
from fusetune.schedules.cuda.programs import work
from fusetune.schedules.cuda.programs.plan import Plan
from fusetune.schedules.cuda.programs.products import ProductStep
from fusetune.schedules.cuda.programs.steps import Step
from fusetune.schedules.cuda.programs.warps import LINE_BYTES, first_warp, request
from fusetune.schedules.cuda.threads import WARP
from fusetune.tir.statements import ceil_div

_BARRIER_CYCLES, _L1_BYTES = 40, 64 << 10
_MISSES = 4
"""Of the requests for a box that L1 cannot hold, one in so many goes on to L2."""

Bytes = Counter[tuple[str, int]]
"""For the loads and for the stores of each buffer."""


class Tally:
    """What one block does.

    It issues so many `instructions` of warps, and alone it `waits` so many cycles. It makes
    `passes` through L1 or shared memory. Each buffer's `traffic` with L2 is in bytes, of which a
    step needs the `footprint` at once. `code` counts the instructions that are written.
    """

    def __init__(self, plan: Plan, gpu: Gpu) -> None:
        self.plan, self.gpu = plan, gpu
        self.instructions = self.waits = self.code = 0.0
        self.passes = self.registers = self.footprint = 0
        self.traffic, self._left_in_l1 = Counter[int](), Counter[int]()
        tiles = plan.share or (most(plan.sweep.extent) if plan.sweep else 1)
        for step in plan.steps:
            runs = tiles if step in plan.each else 1
            self.waits += runs * (self._add(step, runs) + _BARRIER_CYCLES * bool(plan.arrays))

    def _add(self, step: Step, runs: int) -> float:
        """Count so many runs of a step. Return the cycles for which one of them waits."""
        if isinstance(step, ProductStep):
            return self._add_product(step, runs)
        stage, turns, rounds = step.stage, most(step.turns), most(step.round_count)
        busy = prod(map(most, step.grid(step.spatial))) * step.teams.size
        warps = ceil_div(turns * self.plan.threads if step.is_collective else busy, WARP)
        inner = rounds * most(step.inner_turns) * step.unrolled
        once, each = work.instructions(step, self.gpu)
        self.instructions += runs * warps * (once + inner * each)
        self.code += once + step.unrolled * each
        self.registers = max(self.registers, work.registers(step))
        self._add_traffic(step, runs, self._add_requests(step, runs, warps, inner))

        copied = runs * (rounds * turns if stage.inner else 1)
        filling = max((self._add(x, copied) + 2 * _BARRIER_CYCLES for x in step.copies), default=0)
        waiting = work.latency(step, set(stage.loads) - stage.repeated, self.plan.arrays)
        if not stage.inner:
            return (
                filling
                + waiting * (1 if step.unrolls_turns else turns)
                + turns * LONE_WARP_CYCLES * once
            )
        stepping = work.latency(step, stage.repeated.intersection(stage.loads), self.plan.arrays)
        stepping += MEMORY_CYCLES * step.unrolled * (stage.written <= stage.read)
        waiting += rounds * stepping * most(step.inner_turns) + step.teams.reduction_cycles
        return turns * (rounds * filling + waiting + LONE_WARP_CYCLES * (once + inner * each))

    def _add_product(self, step: ProductStep, runs: int) -> float:
        (warp, *_, depth), rounds = step.matrices, most(step.round_count)
        held, cycles, loaded = warp.costs(self.gpu)
        own = rounds * depth * cycles + 2 * warp.sums
        self.instructions += runs * step.busy_warps * own
        self.passes += (
            runs * step.busy_warps * int(rounds * depth * loaded / LINE_BYTES + warp.sums)
        )
        self.code += depth * cycles
        filling = max(self._add(each, runs * rounds) for each in step.copies)
        self.registers = max(
            self.registers, warp.sums + held + max(map(work.registers, step.copies))
        )
        return rounds * (filling + 2 * _BARRIER_CYCLES) + LONE_WARP_CYCLES * own

    def _add_requests(self, step: Step, runs: int, warps: int, inner: int) -> Bytes:
        """Return the sectors that the warps ask for in one run."""
        lanes, asked = first_warp(step), Bytes()
        for access, address in step.addresses.items():
            own = tuple(each for each in lanes if each[0] in access.axes)
            one = request(
                access, address, step.width(access), own, access.detail in self.plan.arrays
            )
            count = warps * work.moves(step, access)
            count *= inner if work.is_in_steps(step.stage, access) else 1
            self.passes += runs * count * one.passes
            asked[access.op, access.detail] += count * one.sectors * SECTOR_BYTES
        return asked

    def _add_traffic(self, step: Step, runs: int, asked: Bytes) -> None:
        """L1 keeps what a block reads again, if its box fits there. Stores go straight through."""
        boxes, lengths = Bytes(), {axis: most(step.box[axis].length) for axis in step.stage.axes}
        for access in distinct_accesses(step.stage):
            if access.detail not in self.plan.arrays:
                gap = SECTOR_BYTES // itemsize(access)
                count, length = reach(step.addresses[access], lengths, gap)
                count *= most(step.round_count) if work.is_in_steps(step.stage, access) else 1
                boxes[access.op, access.detail] += count * ceil_div(length, gap) * SECTOR_BYTES
        self.footprint = max(self.footprint, total := boxes.total())
        for (op, buffer), size in boxes.items():
            if op == "store":
                self.traffic[buffer] += runs * max(size, asked[op, buffer])
                continue
            missed = asked[op, buffer] // _MISSES if total > _L1_BYTES else 0
            self.traffic[buffer] += runs * max(size - self._left_in_l1[buffer], missed)
            if runs == 1 and total <= _L1_BYTES // 2:
                self._left_in_l1 |= {buffer: size}

    @property
    def cost(self) -> LaunchCost:
        """A buffer comes from DRAM once, unless L2 cannot hold what the running blocks need."""
        plan, gpu, blocks = self.plan, self.gpu, most(self.plan.launch.blocks)
        distinct, room = Counter[int](), gpu.l2_bytes // 2
        for step in (each for whole in plan.steps for each in (whole, *whole.copies)):
            distinct |= _distinct_bytes(step.stage)
        overflows = self.footprint * min(blocks, 2 * gpu.multiprocessors) > room
        again = (
            blocks * size * (overflows and distinct[n] > room) for n, size in self.traffic.items()
        )
        return LaunchCost(
            blocks=blocks,
            threads=plan.threads,
            registers=self.registers,
            busy_cycles=self.instructions / SCHEDULERS,
            serial_cycles=self.waits,
            dram_traffic=sum(map(max, (distinct[n] for n in self.traffic), again)),
            l2_traffic=blocks * self.traffic.total(),
            shared_traffic=blocks * self.passes * LINE_BYTES,
            shared_bytes=plan.shared_bytes,
            overlap=2,
        )


@lru_cache(1024)
def _distinct_bytes(stage: Stage) -> Counter[int]:
    found = Counter[int]()
    for access in distinct_accesses(stage):
        lengths = {each: most(each.extent) for each in access.axes}
        found |= {access.detail: touched_bytes(access, lengths)}
    return found

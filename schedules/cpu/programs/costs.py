"""Estimates a program's plans, from each stage's instructions and its traffic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusetune.core.device import Cpu
from fusetune.core.size import most
from fusetune.schedules.cpu import costs
from fusetune.schedules.cpu.programs.instructions import accesses_of, compute_cycles, mix_of
from fusetune.schedules.cpu.programs.plan import Plan
from fusetune.schedules.cpu.programs.traffic import LINE, Traffic, missed

_L3_BYTES = 16 << 20
_HIDDEN = 0.3
"""This much of the shorter of two times that overlap is still added."""
_STREAM_BYTES = 256
"""A run from afar takes as long as if it were this much longer, until the prefetcher sees it."""
_STORE_WEIGHT = 1.5


@dataclass
class Tally:
    """The `cycles` of the busiest thread. The rest is of all threads, in the first launch."""

    cycles: float = 0
    launches: int = 1
    balance: float = 1
    compute: float = 0
    code: float = 0
    near_bytes: float = 0
    far_bytes: float = 0
    far_stores: float = 0
    far_cycles: float = 0
    shortest_run: float = 1 << 20
    workspace: float = 0
    tile_bytes: float = 0
    all_bytes: float = 0
    longest: int = 0
    """The position of the stage that takes longest."""
    longest_cycles: float = 0


def tally(plans: Sequence[Plan], device: Cpu) -> Tally:
    first, *joins = (_launch(each, device) for each in plans)
    first.cycles += sum(each.cycles for each in joins)
    first.launches = len(plans)
    return first


def _busiest_share(plan: Plan, threads: int) -> float:
    tiling = plan.tiling
    share = costs.imbalance(plan.tiles, threads) / threads
    for along, size in tiling.sizes.items():
        count = tiling.counts[along]
        share *= count * size / most(tiling.tiler.extent(along))
        share *= costs.imbalance(count, plan.parts) if along == tiling.swept else 1
    return min(share, 1)


def _launch(plan: Plan, device: Cpu) -> Tally:
    traffic, threads = Traffic(plan, device), min(device.threads, plan.tiles)
    own = Tally(tile_bytes=traffic.tile_bytes, all_bytes=traffic.all_bytes)
    own.workspace = sum(traffic.held[each] for each in plan.layouts)
    from_memory = missed(traffic.all_bytes, _L3_BYTES)
    far_rate = 1 / costs.L3_BYTES_PER_CYCLE + from_memory / costs.DRAM_BYTES_PER_CYCLE
    for position, step in enumerate(plan.steps):
        along, across = step.shape.along, step.shape.across
        accesses = accesses_of(plan, step, along, across)
        mix = mix_of(step.stage, along, across, accesses, step.lanes, 4 * device.lanes)
        compute, code = compute_cycles(step, step.shape, mix, device.registers)
        runs, near, far_cycles = max(step.runs, threads * plan.lasts(step)), 0.0, 0.0
        for each in traffic.of(step, runs):
            weight = (_STORE_WEIGHT if each.is_store else 1) * (
                1 + _STREAM_BYTES / max(each.run, LINE)
            )
            near, far_cycles = near + each.near, far_cycles + each.far * weight * far_rate
            own.far_bytes += runs * each.far
            own.far_stores += runs * each.far * each.is_store
            if runs * each.far > traffic.all_bytes / 10:
                own.shortest_run = min(own.shortest_run, each.run)
        moving = max(near / costs.L2_BYTES_PER_CYCLE, far_cycles)
        cycles = runs * (max(compute, moving) + _HIDDEN * min(compute, moving))
        if cycles > own.longest_cycles:
            own.longest, own.longest_cycles = position, cycles
        own.cycles += cycles
        own.compute += runs * compute
        own.near_bytes += runs * near
        own.far_cycles += runs * far_cycles
        own.code += code
    share = _busiest_share(plan, device.threads)
    own.cycles, own.balance = (
        own.cycles * share + costs.LAUNCH_CYCLES * (threads > 1),
        share * device.threads,
    )
    return own

"""What a plan's launch costs: its instructions, its waits, and the bytes at each level."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod

from fusetune.core.device import Gpu
from fusetune.core.programs.stages import Stage, computed, cost
from fusetune.core.programs.tiles import distinct_accesses, itemsize, reach, touched_bytes
from fusetune.core.programs.values import INDEX, SCANNED, Value
from fusetune.core.size import most
from fusetune.schedules.cuda.occupancy import (
    LONE_WARP_CYCLES,
    MEMORY_CYCLES,
    SCHEDULERS,
    SECTOR_BYTES,
    LaunchCost,
)
from fusetune.schedules.cuda.programs.nest import UNROLLED_TURNS
from fusetune.schedules.cuda.programs.plan import Plan
from fusetune.schedules.cuda.programs.steps import Step
from fusetune.schedules.cuda.programs.warps import first_warp, is_gathered, request
from fusetune.schedules.cuda.team import CYCLES_PER_INSTRUCTION
from fusetune.schedules.cuda.threads import WARP
from fusetune.schedules.programs.totals import totals_of
from fusetune.tir.statements import ceil_div

_SHARED_CYCLES, _BARRIER_CYCLES = 30, 40
_PASS_BYTES, _L1_BYTES = 128, 64 << 10
_CELL_INSTRUCTIONS, _AXIS_INSTRUCTIONS, _RAGGED_INSTRUCTIONS = 3, 4, 2
"""To loop over cells; to find a cell's place along one more axis; and to keep a run inside."""
_MOST_INSTRUCTIONS, _INDEX_INSTRUCTIONS = 40, 4
"""No function takes more on a GPU, which has units for them; and no operation on an index."""
_FULL_DOUBLES = (80, 90, 100)
"""These compute in float64 at half the rate of float32. The others have a 64th of it."""
_OTHER_REGISTERS, _AHEAD = 24, 24


@lru_cache(1024)
def _arithmetic(stage: Stage, double: int) -> Counter[tuple[frozenset[Value], bool]]:
    """Count instructions by the axes along which they vary, and by whether each step has them."""
    counts: Counter[tuple[frozenset[Value], bool]] = Counter()
    for value in computed(stage):
        own = min(cost(value), _INDEX_INSTRUCTIONS if value.dtype == INDEX else _MOST_INSTRUCTIONS)
        own -= value.op == "sum" and value.args[0].op == "multiply"
        is_double = any(each.dtype == "float64" for each in (value, *value.args[:1]))
        axes = frozenset(stage.axes) if value in stage.reductions else value.axes
        counts[axes, value in stage.repeated] += own * (double if is_double else 1)
    return counts


@dataclass
class Tally:
    """For one block. `instructions` are those of warps, and `waits` the cycles of its latencies."""

    plan: Plan
    gpu: Gpu
    instructions: float = 0
    waits: float = 0
    passes: float = 0
    registers: int = 0
    code: float = 0
    """The instructions that are written, when all loops over a tile are unrolled."""
    traffic: Counter[int] = field(default_factory=Counter)
    """The bytes of each buffer that come from L2, or go there."""
    footprint: int = 0
    """Those that it needs at once."""
    _kept: Counter[int] = field(default_factory=Counter)
    """Those that an earlier step has left in L1."""

    def add(self, step: Step, runs: float) -> float:
        """Count so many runs of a step. Return the cycles for which one of them waits."""
        stage, teams = step.stage, step.teams
        cells = prod(map(most, step.grid(step.spatial)))
        warps = ceil_div(cells * teams.size, WARP)
        warps = most(step.turns) * self.plan.threads // WARP if step.is_collective else warps
        rounds = most(prod(each.extent for each in step.rounds))
        inner = rounds * most(step.inner_turns) * step.unrolled if stage.inner else 0

        once, each = self._instructions(step)
        once += teams.reduction_cycles / CYCLES_PER_INSTRUCTION * self._totals(step)
        self.instructions += runs * warps * (once + inner * each)
        self.code += once + step.unrolled * each * bool(stage.inner)
        self._add_accesses(step, runs, warps, inner)
        self.registers = max(self.registers, self._registers(step))

        copied = runs * (rounds * most(step.turns) if stage.inner else 1)
        filling = max((self.add(copy, copied) for copy in step.copies), default=0)
        filling += 2 * _BARRIER_CYCLES * bool(step.copies)
        in_steps = [x for x in stage.loads if x in stage.repeated]
        latency = self._latency([x for x in stage.loads if x not in in_steps], step)
        if not stage.inner:
            turns = most(step.turns)
            together = turns if turns <= UNROLLED_TURNS else 1
            return filling + turns * (latency / together + LONE_WARP_CYCLES * once)
        stepping = self._latency(in_steps, step) / step.unrolled + LONE_WARP_CYCLES * each
        if stage.scatters:
            stepping += MEMORY_CYCLES * (stage.written <= stage.read)
        joining = teams.reduction_cycles + LONE_WARP_CYCLES * once
        return most(step.turns) * (rounds * filling + inner * stepping + joining + latency)

    def _latency(self, loads: list[Value], step: Step) -> int:
        def cycles(load: Value) -> int:
            own = _SHARED_CYCLES if load.detail in self.plan.arrays else MEMORY_CYCLES
            return own + MEMORY_CYCLES * is_gathered(step.addresses[load])

        return max(map(cycles, loads), default=0)

    def _totals(self, step: Step) -> int:
        """Count the registers of a thread's totals."""
        olds = (old for each in totals_of(step.stage) for old in each.olds)
        return step.points(step.spatial) * sum(ceil_div(itemsize(old), 4) for old in olds)

    def _registers(self, step: Step) -> int:
        """The compiler loads ahead for the unrolled steps, but not without end."""
        held = (x for x in distinct_accesses(step.stage) if x.op == "load" or not step.stage.inner)
        loaded = sum(step.points(x.axes) * ceil_div(itemsize(x), 4) for x in held)
        ahead = min(loaded * (step.unrolled - 1), max(loaded, _AHEAD)) * bool(step.stage.inner)
        return _OTHER_REGISTERS + self._totals(step) + loaded + ahead

    def _instructions(self, step: Step) -> tuple[float, float]:
        """Return a thread's for a cell, and for each cell of the inner axes."""
        stage, double = step.stage, 2 if self.gpu.capability in _FULL_DOUBLES else 64
        counts = [0.0, 0.0]
        for (axes, is_repeated), count in _arithmetic(stage, double).items():
            counts[is_repeated] += count * step.points(axes)
        for access in step.addresses:
            counts[_is_repeated(stage, access)] += 2 * _moves(step, access)
        for is_repeated, own in enumerate((step.spatial, stage.inner)):
            walked = sum(most(each) > 1 for each in step.grid(own))
            ragged = sum(step.strips[each].repeats for each in own if step.is_ragged(each))
            counts[is_repeated] += _CELL_INSTRUCTIONS / (step.unrolled if is_repeated else 1)
            counts[is_repeated] += (
                _AXIS_INSTRUCTIONS * max(walked - 1, 0) + _RAGGED_INSTRUCTIONS * ragged
            )
        if any(map(step.is_ragged, stage.inner)):
            counts[1] += self._totals(step) * step.points(stage.inner)
        return counts[0], counts[1]

    def _add_accesses(self, step: Step, runs: float, warps: int, inner: int) -> None:
        """L1 keeps what a block reads again, if its box fits there. Stores go straight through."""
        stage, lanes, sectors = step.stage, first_warp(step), Counter[tuple[str, int]]()
        for access, address in step.addresses.items():
            is_shared, (_, width) = (
                access.detail in self.plan.arrays,
                step.vectors.get(access, (0, 1)),
            )
            own = tuple(each for each in lanes if each[0] in access.axes)
            asked = request(access, address, width, own, is_shared)
            count = warps * _moves(step, access) * (inner if _is_repeated(stage, access) else 1)
            self.passes += runs * count * asked.passes
            sectors[access.op, access.detail] += count * asked.sectors * SECTOR_BYTES
        lengths = {axis: most(step.box[axis].length) for axis in stage.axes}
        rounds = most(prod(each.extent for each in step.rounds))
        boxes = Counter[tuple[str, int]]()
        for access in distinct_accesses(stage):
            if access.detail not in self.plan.arrays:
                gap = SECTOR_BYTES // itemsize(access)
                count, length = reach(step.addresses[access], lengths, gap)
                size = count * ceil_div(length, gap) * SECTOR_BYTES
                boxes[access.op, access.detail] += size * (
                    rounds if _is_repeated(stage, access) else 1
                )
        is_held = boxes.total() <= _L1_BYTES
        self.footprint = max(self.footprint, boxes.total())
        for (op, buffer), size in boxes.items():
            asked = sectors[op, buffer]
            missed = asked if op == "store" else 0 if is_held else asked / 4
            is_kept = op == "load" and buffer in self._kept and not self.plan.sweep
            self.traffic[buffer] += runs * max(size - self._kept[buffer] * is_kept, missed)
            if op == "load" and runs == 1 and boxes.total() <= _L1_BYTES // 2:
                self._kept[buffer] = max(self._kept[buffer], size)


def _is_repeated(stage: Stage, access: Value) -> bool:
    return access in stage.repeated and (access.op == "load" or bool(stage.of_kind(SCANNED)))


def _moves(step: Step, access: Value) -> int:
    return step.points(access.axes) // step.vectors.get(access, (0, 1))[1]


def tally(plan: Plan, gpu: Gpu) -> Tally:
    own, tiles = Tally(plan, gpu), plan.share or (most(plan.sweep.extent) if plan.sweep else 1)
    for step in plan.steps:
        runs = tiles if step in plan.each else 1
        waits = own.add(step, runs)
        own.waits += runs * (waits + _BARRIER_CYCLES * bool(plan.arrays))
    return own


@lru_cache(1024)
def _distinct_bytes(stage: Stage) -> Counter[int]:
    lengths, found = Counter({each: most(each.extent) for each in stage.axes}), Counter[int]()
    for access in distinct_accesses(stage):
        own = {each: most(each.extent) for each in access.axes} | lengths
        found[access.detail] = max(found[access.detail], touched_bytes(access, own))
    return found


def launch_cost(own: Tally) -> LaunchCost:
    """A buffer comes from DRAM once, unless L2 is too small for what the running blocks need."""
    plan, gpu, blocks = own.plan, own.gpu, most(own.plan.launch.blocks)
    distinct: Counter[int] = Counter()
    for step in (each for whole in plan.steps for each in (whole, *whole.copies)):
        distinct |= _distinct_bytes(step.stage)
    room = gpu.l2_bytes // 2
    overflows = own.footprint * min(blocks, 2 * gpu.multiprocessors) > room
    dram = sum(
        max(distinct[n], blocks * size * (overflows and distinct[n] > room))
        for n, size in own.traffic.items()
    )
    return LaunchCost(
        blocks=blocks,
        threads=plan.threads,
        registers=own.registers,
        busy_cycles=own.instructions / SCHEDULERS,
        serial_cycles=own.waits,
        dram_traffic=dram,
        l2_traffic=blocks * own.traffic.total(),
        shared_traffic=blocks * own.passes * _PASS_BYTES,
        shared_bytes=plan.shared_bytes,
        overlap=2,
    )

"""One schedule of `WarpgroupGemm` in numbers: its tiles, its threads, its memory and its cost."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from math import prod

from fusetune.core.device import Gpu
from fusetune.core.workload import Workload
from fusetune.schedules.cuda.feeds import Gather, PackedWeights
from fusetune.schedules.cuda.hopper import BARRIER_BYTES
from fusetune.schedules.cuda.occupancy import (
    L2_BYTES_PER_CYCLE,
    MEMORY_CYCLES,
    OVERLAPPED_SECONDS,
    SCHEDULERS,
    LaunchCost,
)
from fusetune.schedules.cuda.product import Product
from fusetune.schedules.cuda.staging import Staging
from fusetune.schedules.cuda.swizzle import ALIGNMENT_BYTES, ELEMENT_BYTES, LINE, SwizzledTile
from fusetune.schedules.cuda.threads import WARP
from fusetune.schedules.cuda.warpgroup_product import WARPGROUP, WarpgroupProduct
from fusetune.schedules.template import Estimate
from fusetune.tir.statements import ceil_div

_OTHER_REGISTERS = 32

# These are fitted to the reference kernel's times on an H100, in docs/performance.md.
_OVERLAP = 8
"""Copies and products both run on their own, so the slowest limit is nearly all."""
_LINE_BYTES_PER_CYCLE, _CLUSTER_BYTES_PER_CYCLE = 40, 24
"""Into one multiprocessor: whole lines from L2, and a split's parts from the cluster."""
_CLUSTER_CYCLES = 2200
"""For the blocks of a cluster to start together, and for their two barriers."""
_BARRIER_CYCLES = 60
"""For all warps to meet in each step."""
_SETUP_CYCLES = (0, 800, 900)
"""By `Loads`: to start the mbarriers and the bulk copies, and to fetch a tensor map."""
_WRITE_CYCLES, _STEP_CYCLES = 8, 2
"""For each sum of a warp, and for each step of its epilogue."""


class Loads(IntEnum):
    """Who loads the tiles."""

    ALL = 0
    """The warps that multiply, between barriers of the whole block."""
    WARPGROUP = 1
    """A warpgroup of its own. Packed weights come by bulk copies."""
    THREAD = 2
    """One thread: the left factor through a tensor map, and the weights by bulk copies."""


@dataclass(frozen=True)
class Plan:
    product: Product
    warps: WarpgroupProduct
    groups: int
    """The warpgroups that multiply."""
    left: Staging[SwizzledTile]
    right: Staging[SwizzledTile]
    weights: PackedWeights | None
    loads: Loads
    stages: int
    split: int
    persistent: int
    """With so many blocks for each multiprocessor, each takes tiles in turn. With 0, only one."""
    multiprocessors: int

    @property
    def multipliers(self) -> int:
        return self.groups * WARPGROUP

    @property
    def threads(self) -> int:
        return self.multipliers + (0, WARPGROUP, WARP)[self.loads]

    @cached_property
    def tiles(self) -> tuple[int, int, int]:
        return self.product.tiles(self.left.tile.outer, self.right.tile.outer)

    @property
    def blocks(self) -> int:
        return self.persistent * self.multiprocessors or prod(self.tiles) * self.split

    @property
    def steps(self) -> int:
        """For each block of a cluster."""
        return ceil_div(self.product.depth, LINE) // self.split

    @property
    def ahead(self) -> int:
        """The stages that are being filled. With `Loads.ALL`, a product of the step before is
        still in flight when the next loads start.
        """
        return self.stages - 1 - (self.loads == Loads.ALL)

    @property
    def staged(self) -> list[Staging[SwizzledTile]]:
        """What the loading threads bring chunk by chunk."""
        if self.loads == Loads.THREAD:
            return []
        return [self.left] if self.weights and self.loads else [self.left, self.right]

    @property
    def stage_size(self) -> int:
        return self.left.tile.size + self.right.tile.size

    @property
    def parts_start(self) -> int:
        """Shared memory holds the stages, the parts of a split's sums, and then the barriers."""
        return self.stage_size * (self.stages if self.persistent else min(self.stages, self.steps))

    @property
    def barriers_start(self) -> int:
        sums = self.warps.sums * self.multipliers * (self.split > 1)
        return self.parts_start + sums * 4 // ELEMENT_BYTES

    @property
    def shared_size(self) -> int:
        barriers = 2 * self.stages * (self.loads != Loads.ALL)
        return self.barriers_start + barriers * BARRIER_BYTES // ELEMENT_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.shared_size * ELEMENT_BYTES + ALIGNMENT_BYTES

    @property
    def registers(self) -> int:
        loading = sum(each.registers for each in self.staged if each.is_unrolled)
        return _OTHER_REGISTERS + (max if self.loads else sum)([self.warps.sums, loading])

    def estimate(self, workload: Workload, gpu: Gpu) -> Estimate:
        """A step takes its products, its bytes from L2, or the latency that no stage hides."""
        product, sides = self.product, (self.left, self.right)
        _, product_cycles, operand_bytes = self.warps.costs(gpu)
        issuing: float = sum(
            side.instructions * (1 if Gather.takes(side) else 2) for side in self.staged
        )
        issuing *= self.left.block_threads / WARP / SCHEDULERS
        busy = LINE * product_cycles * self.groups + issuing
        loaded = LINE * sum(side.tile.outer * side.factor.bytes_per_element for side in sides)
        arriving = (MEMORY_CYCLES + loaded / _LINE_BYTES_PER_CYCLE) / self.ahead
        stalled = MEMORY_CYCLES * sum(side.waits for side in self.staged)
        step = max(busy, arriving, stalled + issuing) + _BARRIER_CYCLES * (not self.loads)
        writing = _WRITE_CYCLES + _STEP_CYCLES * len(workload.epilogue)
        ending = self.warps.sums * writing * self.groups / self.split

        turns = 1.0
        if self.persistent:
            turns = ceil_div(prod(self.tiles), gpu.multiprocessors) / self.persistent
        steps, tile = self.blocks * turns * self.steps, self.left.tile.outer * self.right.tile.outer
        operands = LINE * operand_bytes * self.multipliers / WARP
        lines = steps * loaded + product.result_bytes
        work = product.batch * product.rows * product.columns * product.depth
        fixed = float(_SETUP_CYCLES[self.loads])
        if self.split > 1:
            fixed += _CLUSTER_CYCLES + 4 * tile / _CLUSTER_BYTES_PER_CYCLE
        return LaunchCost(
            blocks=self.blocks,
            threads=self.threads,
            registers=self.registers,
            busy_cycles=turns * (self.steps * busy + ending / 2),
            serial_cycles=turns * (self.steps * step + ending + MEMORY_CYCLES) + 2 * MEMORY_CYCLES,
            dram_traffic=product.dram_traffic,
            l2_traffic=lines * L2_BYTES_PER_CYCLE / _LINE_BYTES_PER_CYCLE,
            shared_traffic=steps * operands,
            shared_bytes=self.shared_bytes,
            useful=work / (steps * LINE * tile),
            overlap=_OVERLAP,
        ).estimate(
            gpu,
            fixed / (1e6 * gpu.megahertz) - OVERLAPPED_SECONDS,
            steps=self.steps,
            rows=product.rows,
            columns=product.columns,
            left_width=product.left.width,
            padded=product.left.padded is not None,
        )

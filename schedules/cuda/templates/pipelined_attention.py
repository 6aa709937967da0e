"""Attention on tensor cores, whose loads run ahead and whose weights stay in registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from tvm import tirx
from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Gpu
from fusetune.core.size import most
from fusetune.core.workload import Workload
from fusetune.schedules import online_softmax
from fusetune.schedules.cuda import hopper, instructions, occupancy, threads
from fusetune.schedules.cuda.attention import AttentionNest
from fusetune.schedules.cuda.occupancy import MEMORY_CYCLES, OVERLAPPED_SECONDS, LaunchCost
from fusetune.schedules.cuda.register_softmax import RegisterSoftmax
from fusetune.schedules.cuda.staging import Stager, Staging
from fusetune.schedules.cuda.swizzle import (
    ALIGNMENT_BYTES,
    ELEMENT_BYTES,
    LINE,
    SwizzledTile,
    aligned_shared,
)
from fusetune.schedules.cuda.tensor import Tensor
from fusetune.schedules.cuda.threads import WARP, Place
from fusetune.schedules.cuda.warpgroup_product import (
    SLAB,
    STEP,
    WARPGROUP,
    SharedOperand,
    WarpgroupProduct,
    warpgroup_of,
)
from fusetune.schedules.template import Estimate, Knobs, Launch, Space
from fusetune.tir.statements import Buffer, Index, ceil_div, define, let, registers, when

_OTHER_REGISTERS = 50
_SCORE_CYCLES, _STEP_CYCLES, _MASK_CYCLES = 8, 2, 4
"""For a score's peak, exp and rounding; for each step of the prologue; and to load each mask."""
_CHUNK_INSTRUCTIONS, _CHUNK_CYCLES = 120, 250
"""For its loop, descriptors and peaks; and to wait for its barrier, shuffles and products."""


@dataclass(frozen=True)
class _Plan:
    scoring: WarpgroupProduct
    mixing: WarpgroupProduct
    queries: Staging[SwizzledTile]
    keys: Staging[SwizzledTile]
    values: Staging[SwizzledTile]
    slots: int
    grid: tuple[int, int]
    """Tiles of queries, and heads."""

    @property
    def threads(self) -> int:
        return self.queries.block_threads

    @property
    def stage_size(self) -> int:
        return self.keys.tile.size + self.values.tile.size

    @property
    def shared_size(self) -> int:
        return self.queries.tile.size + self.slots * self.stage_size

    @property
    def shared_bytes(self) -> int:
        return self.shared_size * ELEMENT_BYTES + ALIGNMENT_BYTES

    @property
    def registers(self) -> int:
        loading = max(each.registers * each.is_unrolled for each in (self.keys, self.values))
        return _OTHER_REGISTERS + self.scoring.sums * 5 // 4 + self.mixing.sums + loading


class PipelinedAttention(AttentionNest):
    """Each of a block's `groups` of four warps has 64 queries of one head. Hopper uses wgmma.

    stage the queries
    for chunk of `keys`, up to the diagonal if causal:
        wait for its keys and values | barrier
        start scores = Q Kᵀ, and start loading the chunk `stages` − 1 ahead
        turn the scores into weights, in the same registers; sums += weights × V
    write sums / total through the epilogue

    Registers are capped so that a multiprocessor holds `resident` blocks, since only another
    warpgroup's products can run beside a softmax.
    """

    name = "cuda.pipelined_attention"
    revision = 2

    @classmethod
    def accepts(cls, workload: Workload, device: Gpu) -> bool:
        if workload.attributes(families.Attention).window:
            return False
        return workload.precision.is_narrow and device.capability >= instructions.ASYNC_FROM

    @property
    def _overlaps(self) -> bool:
        return self.device.capability >= hopper.CAPABILITY

    def _plan(self, knobs: Knobs) -> _Plan:
        """Heads are padded to whole lines. Fewer keys than a line are staged across it."""
        (q, k, v), keys, height = self._factors, knobs["keys"], SLAB * knobs["groups"]
        (batch, queries, depth), (_, features, length) = q.view.shape, v.view.shape
        depth, features = (ceil_div(most(each), LINE) * LINE for each in (depth, features))
        dtype, capability = self.workload.precision.dtype, self.device.capability
        is_line = keys >= LINE
        along_depth = (
            (q.along_depth, k.along_depth or not is_line),
            (True, v.along_depth and is_line),
        )
        scoring, mixing = (
            WarpgroupProduct(16, columns, 4, dtype, along, capability=capability)
            for columns, along in zip((keys, features), along_depth, strict=True)
        )
        count = WARPGROUP * knobs["groups"]
        return _Plan(
            scoring,
            mixing,
            Staging(q, scoring.shared_tile(0, height, depth), count, has_async=True),
            Staging(k, scoring.shared_tile(1, keys, depth), count, has_async=True),
            Staging(v, mixing.shared_tile(1, features, keys), count, has_async=True),
            min(knobs["stages"], ceil_div(most(length), keys)),
            (ceil_div(queries, height), batch),
        )

    def define_space(self) -> Space:
        queries, keys = (factor.view.shape[1] for factor in self._factors[:2])

        def rule(knobs: Knobs) -> bool:
            plan, resident = self._plan(knobs), knobs["resident"]
            return (
                knobs["stages"] <= plan.slots + 1
                and (resident - 1) * self.device.multiprocessors < prod(plan.grid)
                and resident * plan.threads <= self.device.resident_threads
                and self.fits_ranges(knobs)
            )

        choices = {
            "groups": [n for n in (1, 2, 4) if n * SLAB < 2 * max(queries, SLAB)],
            "keys": threads.powers_of_two(STEP, min(128, 2 * max(keys, STEP) - 1)),
            "stages": [2, 3, 4],
            "resident": [1, 2, 3, 4],
        }
        return Space(choices, rule)

    def fits_ranges(self, knobs: Knobs) -> bool:
        plan, resident = self._plan(knobs), knobs["resident"]
        return occupancy.fits(
            self.device, plan.threads, plan.registers, plan.shared_bytes, resident
        )

    def estimate(self, knobs: Knobs) -> Estimate:
        """A warpgroup's products and softmax take turns, and overlap only with those of others."""
        workload, plan = self.workload, self._plan(knobs)
        keys, groups = knobs["keys"], knobs["groups"]
        chunks = ceil_div(self._factors[1].view.shape[1], keys)
        if workload.attributes(families.Attention).causal is not None:
            chunks = min(chunks, (chunks + ceil_div(groups * SLAB, keys) + 1) // 2)
        (_, *scoring), (_, *mixing) = (w.costs(self.device) for w in (plan.scoring, plan.mixing))
        products, traffic = (
            a * self._depth + b * keys for a, b in zip(scoring, mixing, strict=True)
        )
        score = _SCORE_CYCLES + _STEP_CYCLES * len(workload.prologue)
        score += _MASK_CYCLES * len(workload.operands[3:])
        sides = plan.keys, plan.values
        softmax = plan.scoring.sums * score + plan.mixing.sums + sum(s.instructions for s in sides)
        softmax += _CHUNK_INSTRUCTIONS
        busy = groups * (max(products, softmax) + min(products, softmax) / 3)
        waits = sum(each.waits for each in sides) + bool(workload.operands[3:]) / 2
        chunk = max(busy, products + softmax) + _CHUNK_CYCLES + waits * MEMORY_CYCLES
        blocks, staged = prod(plan.grid), plan.stage_size * ELEMENT_BYTES
        work = 2 * blocks * groups * SLAB * chunks * plan.stage_size
        # The compiler takes as many as it may, so room for one more block cannot be counted on.
        registers = occupancy.most_registers(plan.threads, knobs["resident"])
        return LaunchCost(
            blocks=blocks,
            threads=plan.threads,
            registers=registers,
            busy_cycles=chunks * busy,
            serial_cycles=chunks * max(chunk, MEMORY_CYCLES / (knobs["stages"] - 1))
            + 2 * MEMORY_CYCLES,
            dram_traffic=workload.touched_bytes,
            l2_traffic=blocks * chunks * staged,
            shared_traffic=blocks * chunks * (plan.threads / WARP * traffic + staged),
            shared_bytes=plan.shared_bytes,
            useful=min(1, workload.flops / work),
        ).estimate(
            self.device, -OVERLAPPED_SECONDS * self._overlaps, chunks=chunks, depth=self._depth
        )

    @property
    def _depth(self) -> int:
        """How much of the padded depth is multiplied."""
        return ceil_div(most(self._factors[0].view.shape[2]), STEP) * STEP

    def launches(self, knobs: Knobs) -> list[Launch]:
        plan = self._plan(knobs)
        return [Launch(plan.grid, plan.threads)]

    def emit(self, knobs: Knobs) -> PrimFunc:
        plan = self._plan(knobs)

        def body() -> None:
            sources, masks, writer = self._declare()
            with threads.launch(*self.launches(knobs)) as ((number, batch), thread):
                with threads.leave_room_for(knobs["resident"]):
                    if self._overlaps:
                        hopper.let_next_kernel_start()
                        hopper.await_previous_kernel()
                    # Under a causal mask the last queries have the most keys, so they start first.
                    top = let((plan.grid[0] - 1 - number) * plan.queries.tile.outer)
                    self._emit_block(knobs, sources, masks, (batch, top), thread).write(writer)

        return define(body)

    def _emit_block(
        self,
        knobs: Knobs,
        sources: Sequence[Buffer],
        masks: Sequence[Tensor],
        origin: tuple[Index, Index],
        thread: Index,
    ) -> RegisterSoftmax:
        plan, (batch, top) = self._plan(knobs), origin
        keys, ahead = knobs["keys"], knobs["stages"] - 1
        memory, start = aligned_shared(plan.shared_size, plan.scoring.dtype)
        own, lane = let(warpgroup_of(thread) * SLAB), let(thread % WARPGROUP)
        needed = online_softmax.keys_needed(self.workload, top + plan.queries.tile.outer - 1)
        chunks = let((needed + keys - 1) // keys)

        def slots(chunk: Index) -> tuple[Place, Place]:
            first = let(start + plan.queries.tile.size + chunk % (ahead + 1) * plan.stage_size)
            return (memory, first), (memory, first + plan.keys.tile.size)

        def load(chunk: Index) -> None:
            with when(tirx.convert(chunk) < chunks):
                first, (key_slot, value_slot) = let(chunk * keys), slots(chunk)
                Stager(plan.keys, sources[1], (batch, first), thread).bring(0, key_slot)
                Stager(plan.values, sources[2], (batch, 0), thread).bring(first, value_slot)
            instructions.close_async_group()

        Stager(plan.queries, sources[0], origin, thread).bring(0, (memory, start))
        with threads.rolled(ahead) as chunk:
            load(chunk)
        queries = SharedOperand(plan.queries.tile, (memory, start), own)
        softmax = RegisterSoftmax(
            self.workload, plan.scoring, plan.mixing, (batch, top + own), lane
        )
        with softmax.chunks(chunks) as chunk:
            instructions.wait_for_async_groups(ahead - 1)
            plan.scoring.publish_tiles()
            # This also says that all warps have left the slot that is filled next.
            threads.barrier()
            scores, (key_slot, value_slot) = registers(plan.scoring.sums), slots(chunk)
            key_tile = SharedOperand(plan.keys.tile, key_slot)
            plan.scoring.start(self._depth, lane, scores, queries, key_tile, adds=False)
            load(chunk + ahead)
            plan.scoring.finish(scores)
            weights = softmax.weigh(scores, masks, let(chunk * keys))
            for each in (weights, softmax.sums):
                plan.mixing.pin(each)
            value_tile = SharedOperand(plan.values.tile, value_slot)
            plan.mixing.start(keys, lane, softmax.sums, weights, value_tile)
            plan.mixing.finish(softmax.sums)
        # Queries that see no key at all are still on their way.
        instructions.wait_for_async_groups(0)
        return softmax

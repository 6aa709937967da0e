"""Attention with an online softmax, which never stores more scores than one tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import inf, prod

from tvm import tirx
from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.size import most
from fusetune.schedules import online_softmax
from fusetune.schedules.cuda import instructions, occupancy, threads
from fusetune.schedules.cuda.attention import AttentionNest, SoftmaxRows
from fusetune.schedules.cuda.occupancy import (
    LONE_WARP_CYCLES,
    MEMORY_CYCLES,
    SCHEDULERS,
    LaunchCost,
)
from fusetune.schedules.cuda.staging import SharedTile, Stager, Staging
from fusetune.schedules.cuda.tensor import Tensor, item_bytes
from fusetune.schedules.cuda.threads import WARP
from fusetune.schedules.cuda.warp_product import CoreProduct, Locate, TensorProduct, WarpProduct
from fusetune.schedules.elementwise import LIBRARY, apply_steps, maximum
from fusetune.schedules.template import Estimate, Knobs, Launch, Space
from fusetune.tir.statements import (
    Buffer,
    Index,
    ceil_div,
    define,
    let,
    power_of_two_above,
    unravel,
    unrolled,
)

_NARROWEST = 16
_Q, _K, _V, _WEIGHTS = range(4)

_OTHER_REGISTERS = 56
"""Addresses, fragments, and each row's peak and total."""
_MOST_SCORES = 32
"""For a lane. The softmax is written out for each, so more take long to compile."""
_SCORE_CYCLES, _STEP_CYCLES = 16, 4
"""For a score's mask, peak, exp and store; and for each step of the prologue."""
_ROW_CYCLES = 40
"""The shuffles that find a row's peak, and the exp of its factor."""


@dataclass(frozen=True)
class _Plan:
    """The two products of a warp, and the block's tiles of Q, K, V and the weights."""

    scoring: WarpProduct
    mixing: WarpProduct
    tiles: Sequence[SharedTile]
    threads: int
    grid: tuple[int, int]

    @property
    def shared_bytes(self) -> int:
        return sum(tile.size * item_bytes(tile.dtype) for tile in self.tiles)

    @property
    def registers(self) -> int:
        return _OTHER_REGISTERS + self.scoring.sums + self.mixing.sums * 5 // 4


class Attention(AttentionNest):
    """A block has `warps` × `warp_rows` queries of one head, on tensor cores in fp16:

    stage the queries
    for chunk of `keys`, up to the diagonal if causal:
        stage the keys and values; scores = prologue(Q Kᵀ)
        for each row: raise its peak, scale down its total and sums to match, and store its weights
        sums += weights × V
    write sums / total through the epilogue
    """

    name = "cuda.attention"
    revision = 1

    def _plan(self, knobs: Knobs) -> _Plan:
        """Heads are padded to a power of two. Each warp takes `warp_rows` queries whole."""
        (q, k, v), rows, keys = self._factors, knobs["warp_rows"], knobs["keys"]
        batch, queries, depth = q.view.shape
        depth, features = (
            max(_NARROWEST, power_of_two_above(most(n))) for n in (depth, v.view.shape[1])
        )
        scoring: WarpProduct = CoreProduct(rows, keys, 8)
        mixing: WarpProduct = CoreProduct(rows, features, 8)
        if (precision := self.workload.precision).is_narrow:
            scoring = TensorProduct(rows, keys, 4, precision.dtype, (q.along_depth, k.along_depth))
            mixing = TensorProduct(rows, features, 4, precision.dtype, (True, v.along_depth))
        height = rows * knobs["warps"]
        tiles = (
            scoring.shared_tile(0, height, depth),
            scoring.shared_tile(1, keys, depth),
            mixing.shared_tile(1, features, keys),
            mixing.shared_tile(0, height, keys),
        )
        return _Plan(
            scoring, mixing, tiles, WARP * knobs["warps"], (batch, ceil_div(queries, height))
        )

    def define_space(self) -> Space:
        queries, keys = (factor.view.shape[1] for factor in self._factors[:2])
        heights = [16, 32] if self.workload.precision.is_narrow else [8, 16, 32]

        def rule(knobs: Knobs) -> bool:
            plan = self._plan(knobs)
            is_needed = plan.tiles[_Q].outer < 2 * max(queries, 4 * heights[0])
            return is_needed and self.fits_ranges(knobs) and plan.scoring.sums <= _MOST_SCORES

        chunks = threads.powers_of_two(_NARROWEST, min(64, 2 * max(keys, _NARROWEST) - 1))
        return Space({"warps": [1, 2, 4, 8], "warp_rows": heights, "keys": chunks}, rule)

    def fits_ranges(self, knobs: Knobs) -> bool:
        plan = self._plan(knobs)
        return occupancy.fits(self.device, plan.threads, plan.registers, plan.shared_bytes)

    def estimate(self, knobs: Knobs) -> Estimate:
        """Each chunk takes its two products, its softmax, and one wait for its keys and values."""
        plan, keys, warps = self._plan(knobs), knobs["keys"], knobs["warps"]
        _, key_tile, value_tile, _ = plan.tiles
        chunks = ceil_div(self._factors[1].view.shape[1], keys)
        if self.workload.attributes(families.Attention).causal is not None:
            chunks = ceil_div(chunks, 2)
        (_, *scoring), (_, *mixing) = (w.costs(self.device) for w in (plan.scoring, plan.mixing))
        cycles, traffic = (
            a * key_tile.depth + b * keys for a, b in zip(scoring, mixing, strict=True)
        )
        staged = (key_tile.size + value_tile.size) * item_bytes(key_tile.dtype)
        cycles += (
            plan.scoring.sums * (_SCORE_CYCLES + _STEP_CYCLES * len(self.workload.prologue))
            + plan.mixing.sums
        )
        cycles += _ROW_CYCLES * plan.scoring.thread_rows + staged / plan.threads
        blocks, height = prod(plan.grid), plan.tiles[_Q].outer
        work = 2 * blocks * height * chunks * keys * (key_tile.depth + value_tile.outer)
        return LaunchCost(
            blocks=blocks,
            threads=plan.threads,
            registers=plan.registers,
            busy_cycles=chunks * cycles * warps / SCHEDULERS,
            serial_cycles=chunks
            * (cycles * max(LONE_WARP_CYCLES, warps / SCHEDULERS) + MEMORY_CYCLES),
            dram_traffic=self.workload.touched_bytes,
            l2_traffic=blocks * chunks * staged,
            shared_traffic=blocks * chunks * (warps * traffic + staged),
            shared_bytes=plan.shared_bytes,
            useful=min(1, self.workload.flops / work),
        ).estimate(self.device, chunks=chunks, depth=key_tile.depth)

    def launches(self, knobs: Knobs) -> list[Launch]:
        plan = self._plan(knobs)
        return [Launch(plan.grid, plan.threads)]

    def emit(self, knobs: Knobs) -> PrimFunc:
        """Write the class's nest. A chunk has three barriers:

        stage K and V                       | barrier
        scores = Q Kᵀ; store their weights  | barrier
        sums += weights × V                 | barrier, before the next chunk overwrites them
        """
        workload, plan, keys = self.workload, self._plan(knobs), knobs["keys"]
        scoring, mixing, height = plan.scoring, plan.mixing, plan.tiles[_Q].outer
        *starts, size = accumulate((tile.size for tile in plan.tiles), initial=0)
        has_async = self.device.capability >= instructions.ASYNC_FROM

        def body() -> None:
            sources, masks, writer = self._declare()
            with threads.launch(*self.launches(knobs)) as ((batch, number), thread):
                memory, top = threads.shared(size, plan.tiles[_Q].dtype), let(number * height)
                warp, lane = unravel(thread, [knobs["warps"], WARP])

                def stage(which: int, outer: Index, depth: Index) -> None:
                    factor, target = self._factors[which], (memory, starts[which])
                    staging = Staging(factor, plan.tiles[which], plan.threads, has_async)
                    Stager(staging, sources[which], (batch, outer), thread).copy(depth, target)

                def tile(which: int, first: Index = 0) -> Locate:
                    start, layout = starts[which], plan.tiles[which]
                    return lambda i, k: (memory, start + layout.locate(first + i, k))

                mine = let(warp * scoring.rows)
                rows = _Rows(workload, scoring, mixing, (batch, top + mine), lane)
                stage(_Q, top, 0)
                needed = online_softmax.keys_needed(workload, top + height - 1)
                with rows.chunks(ceil_div(needed, keys)) as chunk:
                    first = let(chunk * keys)
                    stage(_K, first, 0)
                    stage(_V, 0, first)
                    if has_async:
                        instructions.close_async_group()
                        instructions.wait_for_async_groups(0)
                    threads.barrier()
                    scores = threads.filled(scoring.sums, 0.0)
                    scoring.multiply(plan.tiles[_Q].depth, lane, scores, tile(_Q, mine), tile(_K))
                    rows.weigh(scores, masks, first, tile(_WEIGHTS, mine))
                    threads.barrier()
                    mixing.multiply(keys, lane, rows.sums, tile(_WEIGHTS, mine), tile(_V))
                    threads.barrier()
                rows.write(writer, may_overhang=bool(workload.output.shape[1] % height))

        return define(body)


class _Rows(SoftmaxRows):
    """Its weights go through shared memory."""

    def weigh(self, scores: Buffer, masks: Sequence[Tensor], first: Index, weights: Locate) -> None:
        """Turn the scores of the keys from `first` into weights, and rescale what came before."""
        scoring, totals = self._scoring, self._totals
        with unrolled(scoring.thread_rows) as i:
            row = let(scoring.row(self._lane, i))
            peak = self._finish_scores(scores, masks, self._top + row, first, i)
            self._team.reduce(peak, maximum, self._lane, None)
            shift = self._raise_peak(i, peak[0])
            with unrolled(scoring.thread_columns) as j:
                weight = threads.keep(LIBRARY.exp(scores[scoring.index(i, j)] - shift))
                threads.store(totals, i, totals[i] + weight)
                threads.store(*weights(row, scoring.column(self._lane, j)), weight)

    def _finish_scores(
        self, scores: Buffer, masks: Sequence[Tensor], query: Index, first: Index, i: Index
    ) -> Buffer:
        """Apply the prologue to the lane's row `i`, hide what it cannot see; return its peak."""
        workload, scoring, peak = self._workload, self._scoring, threads.filled(1, -inf)
        with unrolled(scoring.thread_columns) as j:
            key, at = let(first + scoring.column(self._lane, j)), scoring.index(i, j)
            place, valid = [self._batch, query, key], [*self._exists(key), query < self._queries]
            operands = [mask.load(place, 1, valid)(0) for mask in masks]
            score = apply_steps(workload.prologue, scores[at], operands, threads.keep, LIBRARY)
            visible = threads.all_of(self._is_visible(query, key))
            threads.store(scores, at, tirx.Select(visible, score, -inf))
            threads.store(peak, 0, maximum(peak[0], scores[at]))
        return peak

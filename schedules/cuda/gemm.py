"""The block tiling and the pipeline that the GEMMs on CUDA cores and on tensor cores share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from tvm.tirx import PrimFunc

from fusetune.core.size import gcd
from fusetune.core.view import View
from fusetune.schedules.cuda import instructions, occupancy, threads
from fusetune.schedules.cuda.long_sums import ThreadSums
from fusetune.schedules.cuda.occupancy import (
    LONE_WARP_CYCLES,
    MEMORY_CYCLES,
    SCHEDULERS,
    LaunchCost,
)
from fusetune.schedules.cuda.product import ProductTemplate
from fusetune.schedules.cuda.staging import SharedTile, Stager, Staging
from fusetune.schedules.cuda.tensor import Run, Tensor, Writer, item_bytes
from fusetune.schedules.cuda.threads import WARP, Place
from fusetune.schedules.cuda.warp_product import WarpProduct
from fusetune.schedules.long_sums import PRODUCT_CHAIN
from fusetune.schedules.template import Estimate, Knobs, Launch, Space
from fusetune.tir.statements import (
    Buffer,
    Index,
    ceil_div,
    define,
    let,
    parameter,
    unravel,
    unrolled,
    when,
)

_MOST_SPLIT_WAVES = 4
"""With more blocks for each multiprocessor, a split has nothing left to fill."""
_SUMMING_THREADS = 128

_OTHER_REGISTERS = 24
_STEP_INSTRUCTIONS, _BARRIER_CYCLES = 10, 40
"""For each step of the depth: its loop and its slots' addresses, and meeting the other warps."""
_WRITE_INSTRUCTIONS = 2
"""For each sum, besides its epilogue."""
_PARTS_BYTES_PER_DRAM_BYTE = 2
"""The parts of a split are read back mostly from L2."""


@dataclass(frozen=True)
class _Plan:
    warp: WarpProduct
    costs: tuple[int, float, float]
    left: Staging[SharedTile]
    right: Staging[SharedTile]
    grid: tuple[int, int, int, int]
    """Parts of the depth, batch, row tiles and column tiles."""
    steps: int
    stages: int

    @property
    def threads(self) -> int:
        return self.left.block_threads

    @property
    def stage_size(self) -> int:
        return self.left.tile.size + self.right.tile.size

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_size * item_bytes(self.left.tile.dtype)

    @property
    def registers(self) -> int:
        staging = self.left.registers + self.right.registers
        return _OTHER_REGISTERS + self.warp.sums + self.costs[0] + staging


class Gemm(ProductTemplate):
    """A block of `warps_down` × `warps_across` warps computes one tile of the result.

    block for part of the depth (`split`), batch, row tile, column tile:
        for step of `depth`:
            start loading the tiles of the step `stages` − 1 ahead
            each warp multiplies its part of this step's tiles, from shared memory
        write the sums through the epilogue

    With a split, the parts go to scratch, and a second launch adds them in a fixed order.
    """

    @abstractmethod
    def warp_choices(self) -> Mapping[str, Sequence[int]]:
        """Return the knobs of the warp's tile, and `depth`."""

    @abstractmethod
    def warp_product(self, knobs: Knobs) -> WarpProduct:
        """Describe the warp's work."""

    @cached_property
    def _stagings(self) -> dict[tuple[int, ...], Staging[SharedTile]]:
        return {}

    def _staging(
        self, warp: WarpProduct, side: int, outer: int, depth: int, count: int
    ) -> Staging[SharedTile]:
        key = side, outer, depth, count
        if key not in self._stagings:
            factor = self.product.right if side else self.product.left
            has_async = self.device.capability >= instructions.ASYNC_FROM
            tile = warp.shared_tile(side, outer, depth)
            self._stagings[key] = Staging(factor, tile, count, has_async)
        return self._stagings[key]

    def _plan(self, knobs: Knobs) -> _Plan:
        product, warp, depth = self.product, self.warp_product(knobs), knobs["depth"]
        rows, columns = warp.rows * knobs["warps_down"], warp.columns * knobs["warps_across"]
        count = WARP * knobs["warps_down"] * knobs["warps_across"]
        return _Plan(
            warp,
            warp.costs(self.device),
            self._staging(warp, 0, rows, depth, count),
            self._staging(warp, 1, columns, depth, count),
            (knobs["split"], *product.tiles(rows, columns)),
            ceil_div(product.depth, depth * knobs["split"]),
            knobs["stages"],
        )

    def define_space(self) -> Space:
        """No tile is over twice the matrix. Only asynchronous copies have over two stages."""
        product, choices = self.product, dict(self.warp_choices())
        smallest = self.warp_product({name: values[0] for name, values in choices.items()})
        choices["depth"] = [n for n in choices["depth"] if n < 2 * max(product.depth, 16)]

        def rule(knobs: Knobs) -> bool:
            plan = self._plan(knobs)
            left, right, split = plan.left, plan.right, knobs["split"]
            most_stages = 4 if left.is_async and right.is_async else 2
            return (
                plan.threads <= 8 * WARP
                and left.tile.outer < 2 * max(product.rows, 2 * smallest.rows)
                and right.tile.outer < 2 * max(product.columns, 2 * smallest.columns)
                and left.is_unrolled
                and right.is_unrolled
                and plan.stages <= min(most_stages, plan.steps + 1)
                and (split == 1 or self._is_worth_splitting(plan))
                and occupancy.fits(self.device, plan.threads, plan.registers, plan.shared_bytes)
            )

        tiling = {"warps_down": [1, 2, 4], "warps_across": [1, 2, 4], "stages": [1, 2, 3, 4]}
        splits = threads.powers_of_two(1, min(64, max(1, product.depth // 32)))
        return Space({**choices, **tiling, "split": splits}, rule)

    def _is_worth_splitting(self, plan: _Plan) -> bool:
        """A split serves to fill the GPU, and leaves no part without work."""
        all_work = (plan.grid[0] - 1) * plan.steps * plan.left.tile.depth < self.product.depth
        return all_work and prod(plan.grid) <= _MOST_SPLIT_WAVES * self.device.multiprocessors

    def estimate(self, knobs: Knobs) -> Estimate:
        """A step takes its products, its loads, and the latency that the stages do not hide."""
        product, plan = self.product, self._plan(knobs)
        depth, split = knobs["depth"], knobs["split"]
        sides, blocks, warps = (plan.left, plan.right), prod(plan.grid), plan.threads // WARP
        tile = plan.left.tile.outer * plan.right.tile.outer
        _, issue_cycles, operand_bytes = plan.costs
        step = depth * issue_cycles + sum(side.instructions for side in sides) + _STEP_INSTRUCTIONS
        ending = plan.warp.sums * (_WRITE_INSTRUCTIONS + len(self.workload.epilogue))
        alone = step * max(LONE_WARP_CYCLES, warps / SCHEDULERS)
        waiting = MEMORY_CYCLES if plan.stages == 1 else MEMORY_CYCLES / (plan.stages - 1) - alone
        results = product.batch * product.rows * product.columns
        partial_bytes = 4 * split * results * (split > 1)
        loaded = sum(side.tile.outer * side.factor.bytes_per_element for side in sides)
        steps = blocks * plan.steps
        launch = LaunchCost(
            blocks=blocks,
            threads=plan.threads,
            registers=plan.registers,
            busy_cycles=(plan.steps * step + ending) * warps / SCHEDULERS,
            serial_cycles=plan.steps * (alone + max(waiting, 0) + _BARRIER_CYCLES)
            + ending
            + 2 * MEMORY_CYCLES,
            dram_traffic=product.dram_traffic,
            l2_traffic=steps * depth * loaded + (partial_bytes or product.result_bytes),
            shared_traffic=steps
            * (warps * depth * operand_bytes + plan.shared_bytes / plan.stages),
            shared_bytes=plan.shared_bytes,
            useful=results * product.depth / (tile * steps * depth),
        )
        rate = _PARTS_BYTES_PER_DRAM_BYTE * 1e9 * self.device.gigabytes_per_second
        summing = occupancy.LAUNCH_SECONDS + partial_bytes / rate
        return launch.estimate(
            self.device,
            summing * (split > 1),
            steps=plan.steps,
            rows=product.rows,
            columns=product.columns,
            left_width=product.left.width,
            right_width=product.right.width,
            padded=product.left.padded is not None,
        )

    def launches(self, knobs: Knobs) -> list[Launch]:
        plan = self._plan(knobs)
        summing = [threads.covering(self._summed_runs, _SUMMING_THREADS)] * (knobs["split"] > 1)
        return [Launch(plan.grid, plan.threads), *summing]

    @property
    def _summed_runs(self) -> list[int]:
        """The parts of a split are added by a thread for each run of up to four columns."""
        product = self.product
        return [product.batch, product.rows, product.columns // gcd(product.columns, 4)]

    def emit(self, knobs: Knobs) -> PrimFunc:
        """Write the class's nest. `_emit_pipeline` has the steps of the depth, and then:

        for row of the lane that is inside the matrix:
            for run of its columns: write it, or with a split store it to this part's scratch
        """
        product, plan, split = self.product, self._plan(knobs), knobs["split"]
        run = plan.warp.run

        def body() -> None:
            left, right, writer = product.declare()
            if split > 1:
                layout = View.dense([split, product.batch, product.rows, product.columns])
                parts = Tensor(parameter(prod(layout.shape)), layout)
            with threads.launch(self.launches(knobs)[0]) as ((part, batch, *tile), thread):
                top = let(tile[0] * plan.left.tile.outer)
                first = let(tile[1] * plan.right.tile.outer)
                down, across, lane = unravel(
                    thread, [knobs["warps_down"], knobs["warps_across"], WARP]
                )
                corner = let(down * plan.warp.rows), let(across * plan.warp.columns)
                stagers = (
                    Stager(plan.left, left, (batch, top), thread),
                    Stager(plan.right, right, (batch, first), thread, plan.warp.reorder),
                )
                sums = self._emit_pipeline(knobs, stagers, part, corner, lane)

                def write(at: Sequence[Index], size: int, values: Run) -> None:
                    if split > 1:
                        parts.store([part, *at], size, values)
                    else:
                        product.write(writer, at, size, values)

                with unrolled(plan.warp.thread_rows) as i:
                    row = let(top + corner[0] + plan.warp.row(lane, i))
                    with threads.provided(threads.below(row, product.rows, plan.left.tile.outer)):
                        with plan.warp.runs(lane, sums, i) as (offset, values):
                            column = let(first + corner[1] + offset)
                            with threads.pieces(column, run, product.columns) as (at, size):
                                write([batch, row, column + at], size, lambda c: values(at + c))
            if split > 1:
                self._emit_summing(parts, writer)

        return define(body)

    def _emit_pipeline(
        self,
        knobs: Knobs,
        stagers: Sequence[Stager],
        part: Index,
        corner: tuple[Index, Index],
        lane: Index,
    ) -> Buffer:
        """Run all the steps of a part of the depth, and return the lane's sums."""
        plan, depth = self._plan(knobs), knobs["depth"]
        memory = threads.shared(plan.stages * plan.stage_size, plan.left.tile.dtype)
        sums, ahead = threads.filled(plan.warp.sums, 0.0), plan.stages - 1
        has_async = plan.left.is_async or plan.right.is_async
        for stager in stagers:
            stager.hold()

        def slots(step: Index) -> list[Place]:
            start = let(step % plan.stages * plan.stage_size)
            return [(memory, start), (memory, start + plan.left.tile.size)]

        def fetch(step: Index) -> None:
            with when(step < plan.steps):
                start = let((part * plan.steps + step) * depth)
                for stager, slot in zip(stagers, slots(step), strict=True):
                    stager.fetch(start, depth * knobs["split"], slot)
            if has_async:
                instructions.close_async_group()

        def deposit(step: Index) -> None:
            with when(step < plan.steps):
                for stager, slot in zip(stagers, slots(step), strict=True):
                    stager.deposit(slot)

        def await_tiles() -> None:
            if has_async:
                instructions.wait_for_async_groups(max(ahead - 1, 0))
            threads.barrier()

        def multiply(step: Index) -> None:
            (_, left), (_, right) = slots(step)
            plan.warp.multiply(
                depth,
                lane,
                sums,
                lambda row, k: (memory, left + plan.left.tile.locate(corner[0] + row, k)),
                lambda column, k: (memory, right + plan.right.tile.locate(corner[1] + column, k)),
            )

        each = plan.warp.additions(depth)
        summing = ThreadSums.of(sums, plan.steps * each, PRODUCT_CHAIN)
        with summing, summing.loop(plan.steps + ahead, each, kind=threads.rolled) as step:
            if ahead:
                # The barrier also says that all warps have left the slot that is filled next.
                await_tiles()
                fetch(step)
                with when(step >= ahead):
                    multiply(step - ahead)
                deposit(step)
            else:
                fetch(step)
                deposit(step)
                await_tiles()
                multiply(step)
                threads.barrier()
        return sums

    def _emit_summing(self, parts: Tensor, writer: Writer) -> None:
        split, width = parts.view.shape[0], gcd(self.product.columns, 4)
        with threads.one_thread_each(self._summed_runs, _SUMMING_THREADS) as point:
            at, total = [*point[:2], point[2] * width], threads.filled(width, 0.0)
            with unrolled(split) as part:
                values = parts.load([part, *at], width)
                with unrolled(width) as lane:
                    threads.store(total, lane, total[lane] + values(lane))
            self.product.write(writer, at, width, total.__getitem__)

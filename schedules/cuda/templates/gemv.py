"""Products with only a few rows, whose time is that of reading the right operand once."""

from __future__ import annotations

import operator
from functools import cached_property
from math import prod

from tvm.tirx import PrimFunc

from fusetune.core.device import Gpu
from fusetune.core.workload import Workload
from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.long_sums import ThreadSums
from fusetune.schedules.cuda.occupancy import MEMORY_CYCLES, SCHEDULERS, LaunchCost
from fusetune.schedules.cuda.product import Product, ProductTemplate
from fusetune.schedules.cuda.team import CYCLES_PER_INSTRUCTION, Teams
from fusetune.schedules.cuda.tensor import Tensor, item_bytes
from fusetune.schedules.cuda.threads import WARP
from fusetune.schedules.long_sums import PRODUCT_CHAIN
from fusetune.schedules.template import Estimate, Knobs, Launch, Space
from fusetune.schedules.windows import is_depthwise
from fusetune.tir.statements import Expr, Index, ceil_div, define, let, unrolled, when

_MOST_ROWS = 8

_MOST_HELD = 128
"""The values that a thread has loaded at once, before they would spill."""
_LOAD_INSTRUCTIONS = 3
_DEPENDENT_CYCLES = 2
"""For each instruction of a thread, some of which wait for the one before."""
_BURST_BYTES = 64
"""Neighbouring threads that read less than this together waste the rest."""
_OTHER_REGISTERS = 20


class Gemv(ProductTemplate):
    """A team of threads has `columns` columns of every row, and needs no shared tiles:

    for each member's turn along the depth, `unroll` at a time:
        load a run of each column, and of each row; add their products to the sums
    add up the team's sums by shuffles, and write them through the epilogue
    """

    name = "cuda.gemv"
    revision = 1

    @classmethod
    def accepts(cls, workload: Workload, device: Gpu) -> bool:
        if is_depthwise(workload):
            return False
        product = Product(workload, pack_along_depth=True)
        return product.rows <= _MOST_ROWS and product.left.padded is None

    @cached_property
    def _run(self) -> int:
        right = self.product.right
        width = right.width if right.along_depth else 1
        return max(n for n in threads.powers_of_two(1, width) if self.product.depth % n == 0)

    def fits_ranges(self, knobs: Knobs) -> bool:
        return isinstance(self.product.rows, int)

    def _teams(self, knobs: Knobs) -> Teams:
        return Teams(knobs["threads"], knobs["team"], not self.product.right.along_depth)

    def _grid(self, knobs: Knobs) -> list[int]:
        span = self._teams(knobs).count * knobs["columns"]
        return [self.product.batch, ceil_div(self.product.columns, span)]

    def _turns(self, knobs: Knobs) -> int:
        return ceil_div(self.product.depth, knobs["team"] * self._run * knobs["unroll"])

    def define_space(self) -> Space:
        runs = self.product.depth // self._run

        def rule(knobs: Knobs) -> bool:
            held = (self.product.rows + knobs["columns"]) * self._run * knobs["unroll"]
            return (
                knobs["team"] <= knobs["threads"]
                and knobs["team"] * knobs["unroll"] < 2 * runs
                and held <= _MOST_HELD
            )

        teams = threads.powers_of_two(1, 256)
        columns = threads.powers_of_two(self.product.shortest_run, 4)
        choices = {"threads": [64, 128, 256], "team": teams, "columns": columns}
        return Space(choices | {"unroll": [1, 2, 4]}, rule)

    def estimate(self, knobs: Knobs) -> Estimate:
        """A thread waits for memory once a turn, and once more for what its epilogue reads."""
        product, teams, run = self.product, self._teams(knobs), self._run
        blocks = prod(self._grid(knobs))
        turns = self._turns(knobs)
        sums = product.rows * knobs["columns"]
        loads = turns * knobs["unroll"]
        instructions = loads * (sums * run + _LOAD_INSTRUCTIONS * (product.rows + knobs["columns"]))
        instructions += sums * teams.reduction_cycles // CYCLES_PER_INSTRUCTION
        together = (teams.count if teams.interleaved else teams.size) * run
        waste = max(1, _BURST_BYTES / (together * item_bytes(product.right.dtype)))
        return LaunchCost(
            blocks=blocks,
            threads=knobs["threads"],
            registers=_OTHER_REGISTERS
            + sums
            + (product.rows + knobs["columns"]) * run * knobs["unroll"] // 2,
            busy_cycles=instructions * knobs["threads"] / WARP / SCHEDULERS,
            serial_cycles=(turns + 1) * MEMORY_CYCLES
            + _DEPENDENT_CYCLES * instructions
            + teams.reduction_cycles,
            dram_traffic=product.dram_traffic,
            l2_traffic=waste * product.dram_traffic + blocks * 4 * product.rows * product.depth,
            useful=self.workload.flops / (2 * blocks * knobs["threads"] * loads * sums * run),
        ).estimate(self.device, rows=product.rows, depth=product.depth, run=run)

    def launches(self, knobs: Knobs) -> list[Launch]:
        return [Launch(tuple(self._grid(knobs)), knobs["threads"])]

    def emit(self, knobs: Knobs) -> PrimFunc:
        """Write the class's nest. In each turn, a member does:

        for `unroll` runs of the depth, for each of its columns, for row:
            sums[column, row] += the run of `left` · the run of `right`

        The team's first member then writes all of its sums.
        """
        product, teams, run = self.product, self._teams(knobs), self._run
        rows, columns, span = product.rows, knobs["columns"], teams.count * knobs["columns"]
        together = product.shortest_run

        def body() -> None:
            *buffers, writer = product.declare()
            left, right = map(Tensor, buffers, (product.left.view, product.right.view))
            with threads.launch(*self.launches(knobs)) as ((batch, block), thread):
                memory, (team, member) = teams.allocate(rows * columns), teams.place(thread)
                sums = threads.filled(rows * columns, 0.0)

                def column(number: Index) -> tuple[Index, list[Expr]]:
                    start = block * span + number // together * together * teams.count
                    index = let(start + team * together + number % together)
                    return index, threads.below(index, product.columns, span)

                turns, each = self._turns(knobs), knobs["unroll"] * run
                summing = ThreadSums.of(sums, turns * each, PRODUCT_CHAIN)
                with summing, summing.loop(turns, each) as turn:
                    with unrolled(knobs["unroll"]) as copy:
                        k = let(((turn * knobs["unroll"] + copy) * teams.size + member) * run)
                        valid = threads.below(k, product.depth, knobs["unroll"] * teams.size * run)
                        with unrolled(columns) as j:
                            index, exists = column(j)
                            weights = right.load([batch, index, k], run, valid + exists)
                            with unrolled(rows) as i:
                                values, at = left.load([batch, i, k], run, valid), j * rows + i
                                with unrolled(run) as lane:
                                    threads.store(
                                        sums,
                                        at,
                                        values(lane) * weights(lane).astype("float32") + sums[at],
                                    )
                teams.reduce(sums, operator.add, thread, memory)
                with when(threads.inside(member, 1)), unrolled(columns // together) as j:
                    index, exists = column(first := j * together)
                    with threads.provided(exists), unrolled(rows) as i:
                        product.write(
                            writer,
                            [batch, i, index],
                            together,
                            lambda lane: sums[(first + lane) * rows + i],
                        )

        return define(body)


class GemvAcross(Gemv):
    """Gemv's nest on the weights as `CoreGemm` packs them, to share those with larger sizes."""

    name = "cuda.gemv_across"
    packs_along_depth = False

    @classmethod
    def accepts(cls, workload: Workload, device: Gpu) -> bool:
        is_packed_so = workload.operands[1].constant and not workload.precision.is_narrow
        return is_packed_so and super().accepts(workload, device)

"""Elementwise regions, and copies from one layout to another."""

from __future__ import annotations

from functools import cached_property
from math import prod

from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Gpu
from fusetune.core.view import View
from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.instructions import WIDEST_BYTES
from fusetune.schedules.cuda.occupancy import (
    DEPENDENT_CYCLES,
    MEMORY_CYCLES,
    SCHEDULERS,
    SECTOR_BYTES,
    LaunchCost,
)
from fusetune.schedules.cuda.tensor import Tensor, Writer, item_bytes
from fusetune.schedules.cuda.threads import WARP
from fusetune.schedules.template import Estimate, Knobs, Launch, Space, Template
from fusetune.tir.statements import ceil_div, define, let

_THREAD_INSTRUCTIONS, _ACCESS_INSTRUCTIONS, _STEP_INSTRUCTIONS = 10, 6, 2
"""To find a thread's run; to address and move 16 bytes; and for a step on one element."""
_OTHER_REGISTERS = 16


class Elementwise(Template[Gpu]):
    """Each thread writes one `run` of the output's memory, from the first operand."""

    name = "cuda.elementwise"
    revision = 1
    computes = (families.Elementwise,)

    def _arrange(self, view: View) -> View:
        return view.permute(self.workload.output.view.order).merge(len(view.axes))

    @cached_property
    def _elements(self) -> int:
        return prod(self.workload.output.shape)

    def define_space(self) -> Space:
        runs = [n for n in (1, 2, 4, 8) if self._elements % n == 0]
        return Space({"threads": [64, 128, 256, 512], "run": runs})

    def fits_ranges(self, knobs: Knobs) -> bool:
        return self._elements % knobs["run"] == 0

    def estimate(self, knobs: Knobs) -> Estimate:
        """L2 moves whole sectors, so a strided operand costs more than its bytes."""
        operands, run = [*self.workload.inputs, self.workload.output], knobs["run"]
        instructions = _THREAD_INSTRUCTIONS + _STEP_INSTRUCTIONS * run * len(self.workload.epilogue)
        instructions += _ACCESS_INSTRUCTIONS * len(operands) * ceil_div(run, 4)
        strides = [(self._arrange(each.view).axes[0] or ((1, 0),))[-1][1] for each in operands]
        # Of a run longer than one access, each access uses only a part of its sectors.
        sectors = sum(
            min(SECTOR_BYTES, size * abs(stride) * max(1, run * size // WIDEST_BYTES))
            for stride, size in zip(strides, (item_bytes(o.dtype) for o in operands), strict=True)
        )
        return LaunchCost(
            blocks=max(1, ceil_div(self._elements, knobs["threads"] * run)),
            threads=knobs["threads"],
            registers=_OTHER_REGISTERS + run * len(operands),
            busy_cycles=instructions * knobs["threads"] / WARP / SCHEDULERS,
            serial_cycles=MEMORY_CYCLES + DEPENDENT_CYCLES * instructions,
            dram_traffic=self.workload.touched_bytes,
            l2_traffic=self._elements * sectors,
        ).estimate(self.device)

    def launches(self, knobs: Knobs) -> list[Launch]:
        runs = self._elements // knobs["run"]
        return [threads.covering([runs], knobs["threads"])] if runs else []

    def emit(self, knobs: Knobs) -> PrimFunc:
        run = knobs["run"]

        def body() -> None:
            source = Tensor.declare(self.workload.operands[0], self._arrange)
            writer = Writer.declare(self.workload, self._arrange)
            if self._elements:
                with threads.one_thread_each([self._elements // run], knobs["threads"]) as (
                    number,
                ):
                    at = [let(number * run)]
                    writer.write(at, run, source.load(at, run))

        return define(body)

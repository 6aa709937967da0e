"""Elementwise regions, and copies from one layout to another."""

from functools import cached_property
from math import prod

from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Cpu
from fusetune.core.view import View
from fusetune.schedules.cpu import costs, loops
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.writer import Writer
from fusetune.schedules.template import Estimate, Knobs, Launch, Space, Template
from fusetune.tir.statements import ceil_div, define, parallel, parameter

_TASK_CYCLES = 10
"""Finding a task's row and span in each tensor."""


class Elementwise(Template[Cpu]):
    """Walks the output in memory order, as rows along which every operand has a single stride.

    parallel for row, span of the row:
        for vector of the span: write the first operand through the epilogue
    """

    name = "cpu.elementwise"
    revision = 1
    computes = (families.Elementwise,)

    @cached_property
    def _row_axes(self) -> int:
        order = self.workload.output.view.order
        views = [
            each.view.permute(order) for each in (*self.workload.inputs, *self.workload.outputs)
        ]
        for count in range(len(order), 1, -1):
            if all(len(view.merge(len(order) - count, count).axes[1]) <= 1 for view in views):
                return count
        return min(1, len(order))

    def _arrange(self, view: View) -> View:
        ordered = view.permute(self.workload.output.view.order)
        return ordered.merge(len(view.axes) - self._row_axes, self._row_axes)

    def define_space(self) -> Space:
        _, length = self._arrange(self.workload.output.view).shape
        return Space({"span": [n for n in (256, 2048, 16384) if n == 256 or n < 8 * length]})

    def estimate(self, knobs: Knobs) -> Estimate:
        rows, length = self._arrange(self.workload.output.view).shape
        tasks = rows * ceil_div(length, knobs["span"])
        balance = costs.imbalance(tasks, self.device.threads)
        traffic = 4 * prod(self.workload.output.shape) * (1 + len(self.workload.inputs))
        cycles = traffic / costs.L3_BYTES_PER_CYCLE + _TASK_CYCLES * tasks
        return Estimate(
            costs.seconds(cycles * balance, self.device),
            {"rows": rows, "length": length, "balance": balance},
        )

    def launches(self, knobs: Knobs) -> list[Launch]:
        rows, length = self._arrange(self.workload.output.view).shape
        return [Launch((rows, ceil_div(length, knobs["span"])))]

    def emit(self, knobs: Knobs) -> PrimFunc:
        workload, span = self.workload, knobs["span"]
        first, (launch,) = workload.operands[0], self.launches(knobs)
        _, length = self._arrange(workload.output.view).shape
        lanes = self.device.lanes if first.dtype == "float32" or workload.epilogue else 1

        def body() -> None:
            buffer = parameter(first.size, first.dtype)
            source = Tensor(buffer, self._arrange(first.view), lanes)
            writer = Writer.declare(workload, self._arrange, lanes)
            with parallel(*launch.grid) as (row, number):
                for size in loops.tile_sizes(number, length, span):
                    for start, count in loops.wide_tiles(size, lanes, writer.abreast):
                        indices = [row, number * span + start]
                        writer.write(indices, source.load(indices, count), count)

        return define(body)

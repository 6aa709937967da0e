"""Matrix multiplication, batched or not."""

from functools import cached_property

from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.gemm import Gemm
from fusetune.schedules.cpu.writer import Writer
from fusetune.schedules.template import Knobs, Program


class Matmul(Gemm):
    """Gemm's nest. Where all of a batch shares the right operand, the batch becomes more rows."""

    name = "cpu.matmul"
    revision = 1

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return workload.family == "matmul"

    def _arrange(self, view: View) -> View:
        leading = len(view.axes) - 2
        if len(self.workload.operands[1].shape) == 2:
            return view.merge(0, leading + 1, 1)
        return view.merge(leading, 1, 1)

    @cached_property
    def left(self) -> View:
        return self._arrange(self.workload.operands[0].view)

    @cached_property
    def right(self) -> View:
        return self._arrange(self.workload.operands[1].view)

    def emit(self, knobs: Knobs) -> Program:
        def body() -> None:
            left, right = loops.parameter(self.workload.operands[0].size), self.declare_right(knobs)
            writer = Writer.declare(self.workload, self._arrange, self.device.lanes)
            packed = self.emit_panels(knobs, right)
            self.emit_product(knobs, left, packed, writer, lambda *indices: indices)

        return Program(loops.define(body), 1 + (not self.workload.operands[1].constant))

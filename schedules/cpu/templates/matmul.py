"""Matrix multiplication, batched or not."""

from functools import cached_property

from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Cpu
from fusetune.core.precision import NARROW
from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.schedules.cpu.gemm import Gemm
from fusetune.schedules.cpu.writer import Writer
from fusetune.schedules.matrices import as_matrices
from fusetune.schedules.template import Knobs
from fusetune.tir.statements import define, parameter


class Matmul(Gemm):
    """Gemm's nest, on the operands as they lie."""

    name = "cpu.matmul"
    revision = 2
    computes = (families.Matmul,)

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        return workload.operands[0].dtype not in NARROW

    def _arrange(self, view: View) -> View:
        return as_matrices(self.workload, view)

    @cached_property
    def left(self) -> View:
        return self._arrange(self.workload.operands[0].view)

    @cached_property
    def right(self) -> View:
        return self._arrange(self.workload.operands[1].view)

    def emit(self, knobs: Knobs) -> PrimFunc:
        def body() -> None:
            left, right = parameter(self.workload.operands[0].size), self.declare_right(knobs)
            writer = Writer.declare(self.workload, self._arrange, self.device.lanes)
            packed = self.emit_panels(knobs, right)
            self.emit_product(knobs, left, packed, writer, lambda *indices: indices)

        return define(body)

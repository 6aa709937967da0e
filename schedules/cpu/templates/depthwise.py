"""Convolution in which each channel has one filter of its own."""

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any

from numpy.typing import NDArray

from fusetune.core import families
from fusetune.core.device import Cpu
from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.window import Window
from fusetune.schedules.template import Knobs
from fusetune.schedules.windows import is_depthwise, pack_filters, packed_filters
from fusetune.tir.statements import Buffer, Expr, Index, parameter
from fusetune.tir.vectors import converted


class Depthwise(Window):
    """Window's nest, with the filters packed as [tap..., channel]."""

    name = "cpu.depthwise"
    revision = 2
    computes = (families.Conv,)

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        return is_depthwise(workload)

    @cached_property
    def _packed(self) -> View:
        return packed_filters(self.workload)

    def pack(self, knobs: Knobs, position: int, buffer: NDArray[Any]) -> NDArray[Any]:
        return pack_filters(self.workload, buffer) if position == 1 else buffer

    def declare_weights(self) -> list[Buffer]:
        return [parameter(prod(self._packed.shape), self.workload.operands[1].dtype)]

    def combine(
        self, total: Expr, value: Expr, weights: Sequence[Buffer], at: Sequence[Index], lanes: int
    ) -> Expr:
        return (
            value * converted(Tensor(weights[0], self._packed).load(at, lanes), "float32") + total
        )

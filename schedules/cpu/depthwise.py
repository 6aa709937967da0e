"""Convolution in which each channel has one filter of its own."""

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.schedules.cpu.loops import Buffer, Expr, Index, Tensor
from fusetune.schedules.cpu.window import Window
from fusetune.schedules.template import Knobs


class Depthwise(Window):
    """Window's nest, with the filters packed as [tap..., channel]."""

    name = "cpu.depthwise"
    revision = 1

    @staticmethod
    def accepts(workload: Workload) -> bool:
        if workload.family != "conv":
            return False
        image, filters = workload.operands
        return filters.constant and workload.params["groups"] == image.shape[1] == filters.shape[0]

    @property
    def taps(self) -> Sequence[int]:
        return self.workload.operands[1].shape[2:]

    @cached_property
    def _packed(self) -> View:
        return View.dense([*self.taps, self.workload.output.shape[1]])

    def pack(self, knobs: Knobs, position: int, buffer: NDArray[Any]) -> NDArray[Any]:
        if position != 1:
            return buffer
        return np.moveaxis(self.workload.operands[1].view.gather(buffer)[:, 0], 0, -1)

    def operand_sizes(self) -> list[int]:
        return [self.workload.operands[0].size, prod(self._packed.shape)]

    def combine(
        self, total: Expr, value: Expr, weights: Sequence[Buffer], at: Sequence[Index], lanes: int
    ) -> Expr:
        return value * Tensor(weights[0], self._packed).load(at, lanes) + total

"""3×3 convolution by Winograd's F(m×m, 3×3), which needs up to five times fewer products."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusetune.core import families
from fusetune.core.device import Cpu
from fusetune.core.shorts import gains_of
from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.uneven_patches import UnevenPatches
from fusetune.schedules.cpu.winograd_block import Block
from fusetune.schedules.cpu.winograd_nest import WinogradNest
from fusetune.schedules.cpu.winograd_patches import Patch, Plan, Write, transform
from fusetune.schedules.template import Knobs
from fusetune.tir.statements import Buffer, Expr, Index, parameter, when
from fusetune.tir.vectors import lanes_of


class FloatBlock(Block):
    """What a much louder pixel of its patch would spoil is computed directly."""

    def __init__(self, plan: Plan, weights: Buffer, device: Cpu) -> None:
        super().__init__(plan, weights, device)
        self.gains = Tensor(weights, View.dense([plan.channels]).shifted(plan.transformed_size))
        self._uneven = UnevenPatches(plan, self.gains, self.filters, self.lanes)

    def filters(self, panel: Index, point: Index, channel: Index, start: Index) -> Expr:
        at = self.plan.filter_word(panel, point, channel) + start
        return loops.load(self.weights, at, self.lanes)

    def read(self, patch: Patch, slot: Index) -> None:
        for point, channel, value in self.points(patch, slot):
            at = self.plan.patch_word(point, slot, channel)
            loops.store(self.patches, at, value, lanes_of(value))

    def points(self, patch: Patch, slot: Index) -> Iterator[tuple[Index, Index, Expr]]:
        """Give each transformed (point, first channel, value), and then judge the patch."""
        plan, energy = self.plan, loops.filled(0.0, self.lanes)
        for channel, lanes in loops.tiles(plan.channels, self.lanes):

            def column(x: Index, channel: Index = channel, lanes: int = lanes) -> list[Expr]:
                values = [patch.read(patch.pixel(y, x), channel, lanes) for y in range(plan.side)]
                self._uneven.add_energy(energy, values, channel)
                return values

            for y, x, value in transform(plan.matrices[0], column, lanes):
                yield y * plan.side + x, channel, value
        self._uneven.judge(patch, slot, energy)

    def write(self, patch: Patch, slot: Index, panel: Index, size: int, write: Write) -> None:
        is_written = self._uneven.by_transform(slot)
        for y, x, start, value in self.results(slot, size):
            with when(is_written(y, x)):
                write(y, x, start, value)
        self._uneven.write_rest(patch, slot, panel, size, write)


class Winograd(WinogradNest):
    name = "cpu.winograd"
    revision = 1
    computes = (families.Conv,)

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        return super().accepts(workload, device) and workload.operands[1].dtype == "float32"

    def pack(self, knobs: Knobs, position: int, buffer: NDArray[Any]) -> NDArray[Any]:
        """Transform the filters, in float64, into [panel, point, channel, filter of the panel].

        Each channel's gain follows them.
        """
        if position != 1:
            return buffer
        (taps, panels), matrix = self._panels(knobs, buffer), self._matrices(knobs["m"])[1]
        both_axes = np.kron(matrix, matrix)
        transformed = [(both_axes @ panel).astype(np.float32).ravel() for panel in panels]
        return np.concatenate([*transformed, gains_of(taps)])

    def _declare_weights(self, plan: Plan) -> Sequence[Buffer]:
        return [parameter(plan.transformed_size + plan.channels)]

    def _new_block(self, plan: Plan, weights: Sequence[Buffer]) -> Block:
        return FloatBlock(plan, weights[0], self.device)

"""Winograd's convolution with its products in int16. bfloat16 has too few bits for that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusetune.core.device import Cpu
from fusetune.core.shorts import as_shorts, column_scales, gains_of, row_error
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.cook_toom import POINTS, Transforms, transforms
from fusetune.schedules.cpu.pairs import ShortTile, nearest_shorts, paired, row_scale
from fusetune.schedules.cpu.templates.winograd import FloatBlock, Winograd
from fusetune.schedules.cpu.winograd_block import Block
from fusetune.schedules.cpu.winograd_patches import Patch, Plan
from fusetune.schedules.template import Knobs
from fusetune.schedules.words import bits_as, like
from fusetune.tir.statements import Buffer, Expr, Index, ceil_div, let, parameter, serial
from fusetune.tir.vectors import converted, lanes_of

_POINTS = {
    3: (0.375, -0.375, 1.25, -1.25),
    4: (0.0, 0.625, -0.625, 1.5, -1.5),
    5: (0.25, -0.25, 0.875, -0.875, 1.75, -1.75),
}
"""For each m, the eighths that amplify rounding least. The usual points do so twice as much."""
_MOST_ERROR = 1.2e-3
"""Half that of a direct convolution in bfloat16."""


class _ShortBlock(FloatBlock):
    """Each point of each patch has a scale, and so has each point of each filter."""

    def __init__(self, plan: Plan, weights: Buffer, device: Cpu) -> None:
        super().__init__(plan, weights, device)
        self._pitch = ceil_div(plan.points, self.lanes) * self.lanes
        self._scales = loops.workspace(plan.block_patches * self._pitch)
        self._floats = loops.workspace(plan.points * plan.channels)
        self._squares = loops.workspace(self._pitch * self.lanes)

    def _filter_scales(self, panel: Index, point: Index, start: Index) -> Expr:
        plan = self.plan
        at = (panel * plan.points + point) * plan.width + start
        return loops.load(self.weights, plan.transformed_size + 2 * plan.channels + at, self.lanes)

    def _loudness(self, channel: Index, lanes: int) -> Expr:
        return self.gains.load([self.plan.channels + channel], lanes)

    def filters(self, panel: Index, point: Index, channel: Index, start: Index) -> Expr:
        words = bits_as(super().filters(panel, point, channel, start), "uint32")
        raised = bits_as(words << like(16 - channel % 2 * 16, words), "int32")
        steps = converted(raised >> like(16, raised), "float32")
        loudness = loops.splat(self._loudness(channel, 1), self.lanes)
        return let(steps * self._filter_scales(panel, point, start) * loudness)

    def read(self, patch: Patch, slot: Index) -> None:
        plan, lanes, squares = self.plan, self.lanes, self._squares
        with serial(self._pitch) as point:
            loops.store(squares, point * lanes, loops.splat(0.0, lanes), lanes)
        for point, channel, value in self.points(patch, slot):
            count = lanes_of(value)
            evened = let(value * self._loudness(channel, count))
            loops.store(self._floats, point * plan.channels + channel, evened, count)
            total = evened * evened + loops.load(squares, point * lanes, count)
            loops.store(squares, point * lanes, total, count)
        inverses, origin = loops.stack(self._pitch)
        for first, _ in loops.tiles(self._pitch, lanes):
            vectors = [loops.load(squares, (first + n) * lanes, lanes) for n in range(lanes)]
            scales = row_scale(loops.keep(loops.lane_totals(vectors)))
            loops.store(self._scales, slot * self._pitch + first, scales, lanes)
            loops.store(inverses, origin + first, loops.splat(1.0, lanes) / scales, lanes)
        with serial(plan.points) as point:
            inverse = let(loops.load(inverses, origin + point))
            for channel, count in loops.tiles(plan.channels, 2 * lanes):
                evened = loops.load(self._floats, point * plan.channels + channel, count)
                words = bits_as(nearest_shorts(evened * loops.splat(inverse, count)), "float32")
                loops.store(self.patches, plan.patch_word(point, slot, channel), words, count // 2)

    def new_tile(self, rows: int, vectors: int) -> ShortTile:
        return ShortTile(rows, vectors, self.device)

    def as_product(self, sums: Expr, point: Index, slot: Index, panel: Index, start: Index) -> Expr:
        own = loops.splat(loops.load(self._scales, slot * self._pitch + point), self.lanes)
        return converted(sums, "float32") * own * self._filter_scales(panel, point, start)


class ShortWinograd(Winograd):
    name = "cpu.short_winograd"
    revision = 1
    rounds_operands = True
    _step = 2
    _transform_cost = 1.5

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        return (
            workload.precision.allows_shorts
            and super().accepts(workload, device)
            and cls(workload, device)._allows(2)
        )

    def _matrices(self, m: int) -> Transforms:
        return transforms(m, 3, _POINTS.get(m, POINTS))

    def _allows(self, m: int) -> bool:
        """Each point's error is in proportion to the lengths of its two transforms."""
        inputs, filters, outputs = (each**2 for each in self._matrices(m))
        gain = np.mean(outputs @ (inputs.sum(1) * filters.sum(1))) / 3
        _, *terms, _, _ = self.workload.operands[1].shape
        return bool(gain * row_error(int(np.prod(terms))) <= _MOST_ERROR)

    def pack(self, knobs: Knobs, position: int, buffer: NDArray[Any]) -> NDArray[Any]:
        """After the words come each channel's gain, its loudness, and the filters' scales."""
        if position != 1:
            return buffer
        (taps, panels), matrix = self._panels(knobs, buffer), self._matrices(knobs["m"])[1]
        both_axes, gains = np.kron(matrix, matrix), gains_of(taps)
        loudness, words, scales = np.sqrt(gains), [], []
        for panel in panels:
            evened = (both_axes @ panel).reshape(len(both_axes), len(gains), -1) / loudness[:, None]
            scales.append(column_scales(evened))
            words.append(paired(as_shorts(evened, scales[-1])))
        return np.concatenate([each.ravel() for each in (*words, gains, loudness, *scales)])

    def _declare_weights(self, plan: Plan) -> Sequence[Buffer]:
        scales = plan.panels * plan.points * plan.width
        return [parameter(plan.transformed_size + 2 * plan.channels + scales)]

    def _new_block(self, plan: Plan, weights: Sequence[Buffer]) -> Block:
        return _ShortBlock(plan, weights[0], self.device)

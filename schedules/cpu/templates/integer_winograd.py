"""Winograd's convolution of 8-bit integers, with exactly the sums of a direct one.

With whole numbers for its points, both transforms fit int16, once the filters' has been multiplied
by its denominators. All sums are modulo 2³². The odd part of that factor has an inverse there, and
a shift takes out the rest, so the result is exact while it fits the bits that are left.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusetune.core import families
from fusetune.core.device import Cpu
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.cook_toom import Transforms, transforms
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.pairs import ShortTile, paired
from fusetune.schedules.cpu.winograd_block import Block
from fusetune.schedules.cpu.winograd_nest import WinogradNest
from fusetune.schedules.cpu.winograd_patches import Patch, Plan, Write, transform
from fusetune.schedules.matrices import channels_last
from fusetune.schedules.template import Knobs
from fusetune.schedules.words import bits_as, like
from fusetune.tir.statements import Buffer, Expr, Index, let, parameter, when
from fusetune.tir.vectors import converted, lanes_of, scalar_type

_DENOMINATORS = {2: 2, 3: 6, 4: 24}
"""For each m, the least common one of the filters' transform."""
_PEAK = 128
"""Of a weight, and of an input once it is centred."""


def _factor(m: int) -> tuple[int, int]:
    """Return the odd part of what the results come multiplied by, and its power of two."""
    whole = _DENOMINATORS[m] ** 2
    bits = (whole & -whole).bit_length() - 1
    return whole >> bits, bits


def _centred(x: Expr) -> Expr:
    wide = converted(x, "int16")
    return bits_as(wide - like(_PEAK * (scalar_type(x) == "uint8"), wide), "uint16")


class _IntegerBlock(Block):
    """The filters' totals follow the panels. They make up for the inputs' `zero`."""

    products_dtype = "uint32"

    def __init__(self, plan: Plan, weights: Buffer, device: Cpu, zero: Expr) -> None:
        super().__init__(plan, weights, device)
        self._zero = let(zero)

    def read(self, patch: Patch, slot: Index) -> None:
        plan = self.plan
        for channel, lanes in loops.tiles(plan.channels, 2 * self.lanes):

            def column(x: Index, channel: Index = channel, lanes: int = lanes) -> list[Expr]:
                pixels = (patch.pixel(y, x) for y in range(plan.side))
                return [let(_centred(patch.read(at, channel, lanes, self._zero))) for at in pixels]

            for y, x, value in transform(plan.matrices[0], column, lanes, "uint16"):
                at = plan.patch_word(y * plan.side + x, slot, channel)
                loops.store(self.patches, at, bits_as(value, "float32"), lanes // 2)

    def new_tile(self, rows: int, vectors: int) -> ShortTile:
        return ShortTile(rows, vectors, self.device)

    def as_product(self, sums: Expr, point: Index, slot: Index, panel: Index, start: Index) -> Expr:
        return bits_as(sums, "uint32")

    def write(self, patch: Patch, slot: Index, panel: Index, size: int, write: Write) -> None:
        plan, (odd, bits) = self.plan, _factor(self.plan.m)
        zero, first = bits_as(_centred(self._zero), "int16"), plan.transformed_size
        for y, x, start, value in self.results(slot, size):
            with when(loops.within(patch.output(y, x)[-2:], plan.extents)):
                raised = bits_as(value * like(pow(odd, -1, 2**32), value), "int32")
                totals = loops.load(
                    self.weights, first + panel * plan.width + start, lanes_of(value)
                )
                offsets = bits_as(totals, "int32") * like(zero, raised)
                write(y, x, start, let((raised >> like(bits, raised)) - offsets))


class IntegerWinograd(WinogradNest):
    name = "cpu.integer_winograd"
    revision = 1
    computes = (families.IntegerConv,)
    _step = 2
    _transform_cost = 0.8

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        return (
            super().accepts(workload, device)
            and Tensor(None, channels_last(workload.operands[0].view)).has_plain_vectors
            and cls(workload, device)._allows(2)
        )

    def _matrices(self, m: int) -> Transforms:
        """The point at infinity gets the factor in the output's transform, as int16 has no room."""
        inputs, filters, outputs = transforms(m, 3)
        factors = np.append(np.full(m + 1, _DENOMINATORS[m]), 1)
        return inputs, np.rint(filters * factors[:, None]), outputs * _DENOMINATORS[m] / factors

    def _allows(self, m: int) -> bool:
        largest = _PEAK**2 * prod(self.workload.operands[1].shape[1:])
        return m in _DENOMINATORS and largest << _factor(m)[1] < 2**31

    def pack(self, knobs: Knobs, position: int, buffer: NDArray[Any]) -> NDArray[Any]:
        if position != 1:
            return buffer
        (_, panels), matrix = self._panels(knobs, buffer), self._matrices(knobs["m"])[1]
        width = knobs["vectors"] * self.device.lanes
        words = paired((np.kron(matrix, matrix) @ panels).astype(np.int16).reshape(-1, width))
        totals = panels.reshape(len(panels), -1, width).sum(1, np.int32)
        return np.concatenate([words.ravel(), totals.ravel().view(np.float32)])

    def _declare_weights(self, plan: Plan) -> Sequence[Buffer]:
        zero, size = self.workload.operands[2], plan.transformed_size + plan.panels * plan.width
        return [parameter(size), parameter(zero.size, zero.dtype)]

    def _new_block(self, plan: Plan, weights: Sequence[Buffer]) -> Block:
        zero = loops.load(weights[1], self.workload.operands[2].view.offset)
        return _IntegerBlock(plan, weights[0], self.device, zero)

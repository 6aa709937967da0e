"""The loop nest of 3×3 convolutions by Winograd's F(m×m, 3×3), in any arithmetic."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Cpu
from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import costs, loops
from fusetune.schedules.cpu import register_tile as rt
from fusetune.schedules.cpu.cook_toom import Transforms, transforms
from fusetune.schedules.cpu.dots import Dot, pairs_of_int16
from fusetune.schedules.cpu.image_copies import copy_launch, emit_copy, is_transposed
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.winograd_block import Block
from fusetune.schedules.cpu.winograd_patches import Patch, Plan
from fusetune.schedules.cpu.writer import Writer
from fusetune.schedules.matrices import channels_last
from fusetune.schedules.template import Estimate, Knobs, Launch, Space, Template
from fusetune.schedules.windows import window_axes
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    ceil_div,
    define,
    let,
    parallel,
    serial,
    unravel,
)
from fusetune.tir.vectors import lanes_of

_FEWEST_CHANNELS = 8
"""With fewer, the transforms cost more than the products save."""
_POINT_CYCLES, _POINT_CYCLES_BY_M = 2, 0.4
"""Transforming a vector at one point: its load and store, and terms that grow with the patch."""
_L2_ROOM = 0.6
"""The share of L2 that a block can have while the weights stream through."""
_EXPOSED = 0.2
"""The share of the shorter of products and streaming that the longer does not hide."""
_LAUNCH_CYCLES = 5000
"""A launch, in which each task also takes two workspaces."""


class WinogradNest(Template[Cpu]):
    """Transforms patches, multiplies them point by point with the filters, and transforms back.

    parallel for block of patches, group of panels:
        transform the block's patches                  # they stay in this core's cache
        for panel of filters in the group:
            for point, tile of patches: product[point] = patches[point] × panel[point]
            transform the products back, and write them through the epilogue

    A volume is convolved slice by slice, with the slices under the window as more channels.
    Small images with many channels are shared out by groups, so that each weight is read once.
    Each group then repeats the input transform, which costs less than passing it between cores.
    """

    _step = 1
    """As in `Plan`."""
    _transform_cost = 1.0
    """Beside that of floats."""

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        filters, conv = workload.operands[1], workload.attributes(families.Conv)
        has_whole_slices = conv.groups == 1 and filters.shape[1] % device.lanes == 0
        return (
            filters.constant
            and (cls._step == 1 or (conv.groups == 1 and filters.shape[1] % cls._step == 0))
            and filters.shape[2:][-2:] == (3, 3)
            and (len(filters.shape) == 4 or has_whole_slices)
            and min(filters.shape[0] // conv.groups, filters.shape[1]) >= _FEWEST_CHANNELS
            and {*conv.strides[-2:], *conv.dilation[-2:]} == {1}
        )

    @abstractmethod
    def _declare_weights(self, plan: Plan) -> Sequence[Buffer]:
        """Declare the operands after the first."""

    @abstractmethod
    def _new_block(self, plan: Plan, weights: Sequence[Buffer]) -> Block: ...

    def _matrices(self, m: int) -> Transforms:
        return transforms(m, 3)

    def _allows(self, m: int) -> bool:
        return True

    @property
    def _dot(self) -> Dot | None:
        return pairs_of_int16(self.device) if self._step > 1 else None

    def added_bytes(self, knobs: Knobs) -> int:
        filters, points = self.workload.operands[1], (knobs["m"] + 2) ** 2
        return max(prod(filters.shape) // 9 * points * 4 // self._step - filters.touched_bytes, 0)

    def peak_flops(self, knobs: Knobs) -> float:
        return self._step * self.device.roofline[0] * 9 * (knobs["m"] / (knobs["m"] + 2)) ** 2

    @property
    def _bundles(self) -> int:
        return self.workload.attributes(families.Conv).groups

    def _grid(self, m: int) -> tuple[int, ...]:
        images, _, *slices, height, width = self.workload.output.shape
        return images, *slices, ceil_div(height, m), ceil_div(width, m)

    def _plan(self, knobs: Knobs) -> Plan:
        """A tile is `rows` patches by `vectors` vectors of filters, and a panel is that wide."""
        channels, filters = self.workload.operands[0].shape[1], self.workload.output.shape[1]
        channels *= prod(self.workload.operands[1].shape[2:-2])
        filters //= self._bundles
        m, height, width = knobs["m"], knobs["rows"], knobs["vectors"] * self.device.lanes
        grid = self._grid(m)
        patches = prod(grid)
        tiles = ceil_div(patches, height)
        tuned = ceil_div(prod(self.tuned._grid(m)), height), knobs["blocks"]
        tile_bytes = 4 * (m + 2) ** 2 * height * (channels // self._step + width)
        fitting = int(_L2_ROOM * self.device.l2_bytes / tile_bytes)
        return Plan(
            m=m,
            side=m + 2,
            extents=self.workload.output.shape[-2:],
            grid=grid,
            patches=patches,
            bundles=self._bundles,
            channels=channels,
            filters=filters,
            height=height,
            width=width,
            tiles=tiles,
            panels=self._bundles * ceil_div(filters, width),
            blocks=rt.Blocks.of(tiles, tuned, fitting, self.device.threads),
            groups=knobs["groups"],
            unroll=knobs["unroll"],
            matrices=self._matrices(m),
            step=self._step,
        )

    def define_space(self) -> Space:
        """A patch has `m`×`m` results. Tiles are cut into `blocks`, and panels into `groups`."""
        _, filters, *_, height, width = self.workload.output.shape
        threads, filters = self.device.threads, filters // self._bundles
        most, spare = prod(self._grid(2)), self._dot.spare if self._dot else 0

        def rule(knobs: Knobs) -> bool:
            plan = self._plan(knobs)
            return (
                plan.height <= plan.patches
                and plan.blocks.count <= plan.tiles
                and plan.groups <= plan.panels
                and (plan.groups == 1 or plan.blocks.count * plan.groups <= 2 * threads)
                and rt.fills_registers(
                    plan.height, knobs["vectors"], plan.patches, filters, self.device, spare
                )
            )

        choices = rt.tile_choices(most, filters, self.device) | {
            "m": [
                m
                for m in (2, 3, 4, 5, 6)
                if m == 2 or (m <= max(height, width) and self._allows(m))
            ],
            "blocks": rt.block_choices(most // 4, threads),
            "groups": rt.divisors(threads),
            "unroll": [1, 2, 4],
        }
        dots = {"dots": [int(self.device.has_dot_products)]} if self._dot else {}
        return Space(choices | dots, rule)

    def estimate(self, knobs: Knobs) -> Estimate:
        """The products beside streaming the weights, then the transforms, and what overflows L2."""
        plan, device = self._plan(knobs), self.device
        steps = plan.depth // plan.step
        size = plan.patches, steps, plan.filters
        products = (
            plan.bundles
            * plan.points
            * costs.product_cycles(size, plan.height, knobs["vectors"], steps, device)
        )
        products *= costs.unrolling(knobs["unroll"]) * (self._dot.slowdown if self._dot else 1)
        vectors = ceil_div(plan.channels * plan.groups + plan.bundles * plan.filters, device.lanes)
        transforming = (
            plan.patches * plan.points * vectors * (_POINT_CYCLES + _POINT_CYCLES_BY_M * plan.m)
        ) * self._transform_cost
        weight_bytes = 4 * plan.points * plan.channels * plan.filters / plan.step
        block_bytes = 4 * plan.points * (plan.input_plane + plan.product_plane)
        readers = min(plan.blocks.count, device.threads)
        streaming = weight_bytes * readers / costs.DRAM_BYTES_PER_CYCLE
        if weight_bytes + block_bytes > device.l2_bytes:
            streaming += weight_bytes * (plan.blocks.count - readers) / costs.L3_BYTES_PER_CYCLE
        spilled = max(0.0, 1 - _L2_ROOM * device.l2_bytes / block_bytes)
        spills = (
            spilled
            * block_bytes
            * plan.blocks.count
            * (1 + plan.bundle_panels)
            / costs.L3_BYTES_PER_CYCLE
        )
        balance = costs.balance(plan.blocks.count, plan.groups, plan.tiles, device.threads)
        balance *= costs.imbalance(plan.panels, plan.groups)
        cycles = (
            max(products, streaming) + _EXPOSED * min(products, streaming) + transforming + spills
        )
        return Estimate(
            costs.seconds(cycles * balance, device, _LAUNCH_CYCLES),
            {
                "patches": plan.patches,
                "channels": plan.depth,
                "filters": plan.filters,
                "sums": plan.height * knobs["vectors"],
                "ragged_rows": plan.patches % plan.height,
                "ragged_columns": plan.filters % plan.width,
                "tiles_per_block": plan.tiles / plan.blocks.count,
                "panel_in_l1": 4 * steps * plan.width / device.l1_bytes,
                "block_in_l2": block_bytes / device.l2_bytes,
                "weights_in_l2": weight_bytes / device.l2_bytes,
                "balance": balance,
                "streaming_share": streaming / products,
                "transform_share": transforming / products,
            },
        )

    def _panels(self, knobs: Knobs, buffer: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the filters as [bundle, tap, channel, filter], and as [panel, tap, the rest]."""
        plan = self.tuned._plan(knobs)
        filters = np.moveaxis(self.workload.operands[1].view.gather(buffer), 1, -3)
        taps = filters.reshape(plan.bundles, plan.filters, plan.depth, 9).transpose(0, 3, 2, 1)
        return taps, rt.pack_panels(taps, plan.width).swapaxes(1, 2).reshape(plan.panels, 9, -1)

    def packing(self, knobs: Knobs) -> Hashable:
        return self.name, knobs["m"], knobs["vectors"]

    @property
    def _source(self) -> View:
        return channels_last(self.workload.operands[0].view)

    @property
    def _copies_image(self) -> bool:
        return is_transposed(self._source, self.device.lanes)

    def launches(self, knobs: Knobs) -> list[Launch]:
        copies = [copy_launch(self._source)] if self._copies_image else []
        return [*copies, Launch((knobs["blocks"], knobs["groups"]))]

    def emit(self, knobs: Knobs) -> PrimFunc:
        """Write the class's nest. `patches` and `products` each have a plane for each point."""
        plan, operand, lanes = self._plan(knobs), self.workload.operands[0], self.device.lanes

        def body() -> None:
            image, weights = loops.declare(operand, self._source), self._declare_weights(plan)
            is_even = plan.bundles == 1 or plan.filters % lanes == 0
            writer = Writer.declare(self.workload, channels_last, lanes if is_even else 1)
            if self._copies_image:
                image = emit_copy(image, [(0, 0)] * (len(operand.shape) - 2), lanes)

            with parallel(plan.blocks.count, plan.groups) as (number, group):
                block, tiles = self._new_block(plan, weights), plan.blocks.span(number)
                for patch, slot in self._patches(plan, image, tiles):
                    block.read(patch, slot)
                with serial(*loops.share(group, plan.groups, plan.panels)) as panel:
                    bundle, own = unravel(panel, [plan.bundles, plan.bundle_panels])
                    first = let(bundle * plan.filters + own * plan.width)
                    for size in loops.tile_sizes(own, plan.filters, plan.width):
                        block.multiply(tiles, panel, size)
                        for patch, slot in self._patches(plan, image, tiles):
                            block.write(
                                patch, slot, panel, size, partial(_write, writer, patch, first)
                            )

        return define(body)

    def _patches(
        self, plan: Plan, image: Tensor, tiles: tuple[Index, Index]
    ) -> Iterator[tuple[Patch, Index]]:
        """Loop over the patches of a block's tiles, giving each with its number in the block."""
        first, axes = tiles[0] * plan.height, window_axes(self.workload)
        with serial(first, loops.smaller(tiles[1] * plan.height, plan.patches)) as patch:
            *number, y, x = unravel(patch, plan.grid)
            yield Patch(image, axes, number, [y * plan.m, x * plan.m]), patch - first


def _write(
    writer: Writer, patch: Patch, first: Index, y: Index, x: Index, start: Index, value: Expr
) -> None:
    writer.write([*patch.output(y, x), first + start], value, lanes_of(value))

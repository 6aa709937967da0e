"""3×3 convolution by Winograd's F(m×m, 3×3), which needs up to five times fewer products."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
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
from fusetune.schedules.cpu.cook_toom import transforms
from fusetune.schedules.cpu.image_copies import copy_launch, emit_copy, is_transposed
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.uneven_patches import UnevenPatches, Write, gains_of
from fusetune.schedules.cpu.winograd_patches import Patch, Plan, transform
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
    known_or,
    let,
    parallel,
    parameter,
    serial,
    unravel,
    when,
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


class Winograd(Template[Cpu]):
    """Transforms patches, multiplies them point by point with the filters, and transforms back.

    parallel for block of patches, group of panels:
        transform the block's patches                  # they stay in this core's cache
        for panel of filters in the group:
            for point, tile of patches: product[point] = patches[point] × panel[point]
            transform the products back, and write them through the epilogue
            compute directly what a much louder pixel of its patch would spoil

    A volume is convolved slice by slice, with the slices under the window as more channels.
    Small images with many channels are shared out by groups, so that each weight is read once.
    Each group then repeats the input transform, which costs less than passing it between cores.
    """

    name = "cpu.winograd"
    revision = 1
    computes = (families.Conv,)

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        filters, conv = workload.operands[1], workload.attributes(families.Conv)
        has_whole_slices = conv.groups == 1 and filters.shape[1] % device.lanes == 0
        return (
            filters.constant
            and filters.dtype == "float32"
            and filters.shape[2:][-2:] == (3, 3)
            and (len(filters.shape) == 4 or has_whole_slices)
            and min(filters.shape[0] // conv.groups, filters.shape[1]) >= _FEWEST_CHANNELS
            and {*conv.strides[-2:], *conv.dilation[-2:]} == {1}
        )

    def added_bytes(self, knobs: Knobs) -> int:
        return self.workload.operands[1].touched_bytes // 9 * ((knobs["m"] + 2) ** 2 - 9)

    def peak_flops(self, knobs: Knobs) -> float:
        return super().peak_flops(knobs) * 9 * (knobs["m"] / (knobs["m"] + 2)) ** 2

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
        tile_bytes = 4 * (m + 2) ** 2 * height * (channels + width)
        fitting = int(_L2_ROOM * self.device.l2_bytes / tile_bytes)
        return Plan(
            m=m,
            side=m + 2,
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
        )

    def define_space(self) -> Space:
        """A patch has `m`×`m` results. Tiles are cut into `blocks`, and panels into `groups`."""
        _, filters, *_, height, width = self.workload.output.shape
        threads, filters = self.device.threads, filters // self._bundles
        most = prod(self._grid(2))

        def rule(knobs: Knobs) -> bool:
            plan = self._plan(knobs)
            return (
                plan.height <= plan.patches
                and plan.blocks.count <= plan.tiles
                and plan.groups <= plan.panels
                and (plan.groups == 1 or plan.blocks.count * plan.groups <= 2 * threads)
                and rt.fills_registers(
                    plan.height, knobs["vectors"], plan.patches, filters, self.device
                )
            )

        choices = rt.tile_choices(most, filters, self.device) | {
            "m": [m for m in (2, 3, 4, 5, 6) if m == 2 or m <= max(height, width)],
            "blocks": rt.block_choices(most // 4, threads),
            "groups": rt.divisors(threads),
            "unroll": [1, 2, 4],
        }
        return Space(choices, rule)

    def estimate(self, knobs: Knobs) -> Estimate:
        """The products beside streaming the weights, then the transforms, and what overflows L2."""
        plan, device = self._plan(knobs), self.device
        size = plan.patches, plan.depth, plan.filters
        products = (
            plan.bundles
            * plan.points
            * costs.product_cycles(size, plan.height, knobs["vectors"], plan.depth, device)
        )
        products *= costs.unrolling(knobs["unroll"])
        vectors = ceil_div(plan.channels * plan.groups + plan.bundles * plan.filters, device.lanes)
        transforming = (
            plan.patches * plan.points * vectors * (_POINT_CYCLES + _POINT_CYCLES_BY_M * plan.m)
        )
        weight_bytes = 4 * plan.points * plan.channels * plan.filters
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
                "panel_in_l1": 4 * plan.depth * plan.width / device.l1_bytes,
                "block_in_l2": block_bytes / device.l2_bytes,
                "weights_in_l2": weight_bytes / device.l2_bytes,
                "balance": balance,
                "streaming_share": streaming / products,
                "transform_share": transforming / products,
            },
        )

    def pack(self, knobs: Knobs, position: int, buffer: NDArray[Any]) -> NDArray[Any]:
        """Transform the filters, in float64, into [panel, point, channel, filter of the panel].

        Each channel's gain follows them.
        """
        if position != 1:
            return buffer
        plan, matrix = self.tuned._plan(knobs), transforms(knobs["m"], 3)[1]
        filters = np.moveaxis(self.workload.operands[1].view.gather(buffer), 1, -3)
        taps = filters.reshape(plan.bundles, plan.filters, plan.depth, 9).transpose(0, 3, 2, 1)
        panels = rt.pack_panels(taps, plan.width).swapaxes(1, 2).reshape(plan.panels, 9, -1)
        both_axes = np.kron(matrix, matrix)
        transformed = [(both_axes @ panel).astype(np.float32).ravel() for panel in panels]
        return np.concatenate([*transformed, gains_of(taps)])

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
            image = Tensor(parameter(operand.size), self._source)
            weights = parameter(plan.transformed_size + plan.channels)
            is_even = plan.bundles == 1 or plan.filters % lanes == 0
            writer = Writer.declare(self.workload, channels_last, lanes if is_even else 1)
            if self._copies_image:
                image = emit_copy(image, [(0, 0)] * (len(operand.shape) - 2), lanes)

            with parallel(plan.blocks.count, plan.groups) as (block, group):
                patches = loops.workspace(plan.points * plan.input_plane)
                products = loops.workspace(plan.points * plan.product_plane)
                tiles = plan.blocks.span(block)
                uneven = UnevenPatches(plan, weights, self.workload.output.shape[-2:], lanes)
                for patch, slot in self._patches(plan, image, tiles):
                    self._read_patch(plan, patch, slot, patches, uneven)
                with serial(*loops.share(group, plan.groups, plan.panels)) as panel:
                    bundle, own = unravel(panel, [plan.bundles, plan.bundle_panels])
                    first = let(bundle * plan.filters + own * plan.width)
                    for size in loops.tile_sizes(own, plan.filters, plan.width):
                        self._multiply(plan, patches, weights, products, tiles, panel, size)
                        for patch, slot in self._patches(plan, image, tiles):
                            write = partial(_write, writer, patch, first)
                            is_written = uneven.by_transform(slot)
                            self._write_patch(plan, products, slot, size, is_written, write)
                            uneven.write_rest(patch, slot, panel, size, write)

        return define(body)

    def _patches(
        self, plan: Plan, image: Tensor, tiles: tuple[Index, Index]
    ) -> Iterator[tuple[Patch, Index]]:
        """Loop over the patches of a block's tiles, giving each with its number in the block."""
        first, axes = tiles[0] * plan.height, window_axes(self.workload)
        with serial(first, loops.smaller(tiles[1] * plan.height, plan.patches)) as patch:
            *number, y, x = unravel(patch, plan.grid)
            yield Patch(image, axes, number, [y * plan.m, x * plan.m]), patch - first

    def _read_patch(
        self, plan: Plan, patch: Patch, slot: Index, patches: Buffer, uneven: UnevenPatches
    ) -> None:
        energy = loops.filled(0.0, self.device.lanes)
        for channel, lanes in loops.tiles(plan.channels, self.device.lanes):

            def column(x: Index, channel: Index = channel, lanes: int = lanes) -> list[Expr]:
                values = [patch.read(patch.pixel(y, x), channel, lanes) for y in range(plan.side)]
                uneven.add_energy(energy, values, channel)
                return values

            for y, x, value in transform(transforms(plan.m, 3)[0], column, lanes):
                position = (y * plan.side + x) * plan.input_plane + slot * plan.channels + channel
                loops.store(patches, position, value, lanes)
        uneven.judge(patch, slot, energy)

    def _multiply(
        self,
        plan: Plan,
        patches: Buffer,
        weights: Buffer,
        products: Buffer,
        tiles: tuple[Index, Index],
        panel: Index,
        size: int,
    ) -> None:
        """Multiply the block's patches by one panel, of which `size` filters exist:

        for point, tile of patches:
            for channel: sums += patches[point, tile, channel] × weights[panel, point, channel]
            store the sums to products[point, tile]
        """
        lanes, channels = self.device.lanes, plan.channels
        offset = let(panel // plan.bundle_panels * plan.depth)
        lookahead = plan.blocks.lookahead(plan.width)
        with serial(plan.points) as point, serial(*tiles) as tile:
            slot = let((tile - tiles[0]) * plan.height)
            start = let(point * plan.input_plane + slot * channels + offset)
            for count in loops.tile_sizes(tile, plan.patches, plan.height):
                sums = rt.RegisterTile(known_or(count, plan.height), ceil_div(size, lanes), lanes)
                rows = rt.rows_up_to(count, plan.height)
                sums.accumulate(
                    patches,
                    [start + row * channels for row in rows],
                    ((plan.depth, 1),),
                    weights,
                    let((panel * plan.points + point) * plan.depth * plan.width),
                    plan.width,
                    unroll=plan.unroll,
                    ahead=lookahead(tile - tiles[0]),
                )
                for row, vector in sums.cells():
                    position = point * plan.product_plane + (slot + row) * plan.width
                    loops.store(products, position + vector * lanes, sums.get(row, vector), lanes)

    def _write_patch(
        self,
        plan: Plan,
        products: Buffer,
        slot: Index,
        size: int,
        is_written: Callable[[Index, Index], Expr],
        write: Write,
    ) -> None:
        """for vector of the panel: transform it to m×m pixels, and write those that are to be"""
        for start, lanes in loops.tiles(size, self.device.lanes):

            def column(x: Index, start: Index = start, lanes: int = lanes) -> list[Expr]:
                points = (y * plan.side + x for y in range(plan.side))
                places = (each * plan.product_plane + slot * plan.width + start for each in points)
                return [let(loops.load(products, each, lanes)) for each in places]

            for y, x, value in transform(transforms(plan.m, 3)[2], column, lanes):
                with when(is_written(y, x)):
                    write(y, x, start, value)


def _write(
    writer: Writer, patch: Patch, first: Index, y: Index, x: Index, start: Index, value: Expr
) -> None:
    writer.write([*patch.output(y, x), first + start], value, lanes_of(value))

"""The blocked matrix product that matmul and direct convolution share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from fusetune.core.view import Axis, View, axis_offset
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu import register_tile as rt
from fusetune.schedules.cpu.loops import LINE, Buffer, Index, Tensor, ceil_div
from fusetune.schedules.cpu.writer import Writer
from fusetune.schedules.template import Estimate, Knobs, Space, Template

Place = Callable[[Index, Index, Index], Sequence[Index]]
"""From (batch, row, column) to the writer's indices."""


class Gemm(Template):
    """[batch, M, K] × [batch, K, N], with the right operand packed into panels.

    parallel for batch, block of rows, panel of columns:
        for chunk of K:                    # the panel's chunk stays in the nearest cache
            for tile of the block:
                for k: sums[rows][vectors] += left[row, k] * panel[k, vector]
                keep the sums, or after the last chunk write them through the epilogue
    """

    @property
    @abstractmethod
    def left(self) -> View:
        """The [batch, M, K] map of the left operand."""

    @property
    @abstractmethod
    def right(self) -> View:
        """The [batch, K, N] map of the right operand, before it is packed."""

    @cached_property
    def size(self) -> tuple[int, int, int, int]:
        batch, rows, depth = self.left.shape
        return batch, rows, depth, self.right.shape[2]

    def _split_depth(self, chunks: int) -> tuple[Axis, ...] | None:
        depth = self.size[2]
        if depth % chunks or (chunks > 1 and depth // chunks < 48):
            return None
        split = View(self.left.axes[2:]).reshape([chunks, depth // chunks])
        return None if split is None else split.axes

    def define_space(self) -> Space:
        _, rows, _, columns = self.size

        def rule(knobs: Knobs) -> bool:
            tiles = ceil_div(rows, knobs["rows"])
            return (
                rt.fills_registers(knobs["rows"], knobs["vectors"], rows, columns, self.device)
                and knobs["blocks"] <= tiles
                and (knobs["chunks"] == 1 or knobs["blocks"] < tiles)
            )

        choices = rt.tile_choices(rows, columns, self.device) | {
            "blocks": rt.block_choices(rows // 4, self.device.threads),
            "chunks": [n for n in (1, 2, 3, 4, 8, 9, 16, 18, 32, 36) if self._split_depth(n)],
            "unroll": [1, 2, 4],
            "prefetch_output": [0, 1],
        }
        return Space(choices, rule)

    def estimate(self, knobs: Knobs) -> Estimate:
        device, (batch, rows, depth, columns) = self.device, self.size
        width, chunk = knobs["vectors"] * device.lanes, depth // knobs["chunks"]
        panels, tiles = ceil_div(columns, width), ceil_div(rows, knobs["rows"])
        block_rows = ceil_div(tiles, knobs["blocks"]) * knobs["rows"]
        left_bytes = 4 * self.workload.operands[0].size / batch
        block_bytes, right_bytes = left_bytes * block_rows / rows, 4 * depth * columns
        output_bytes = 4 * rows * columns
        room = device.l2_bytes / 2

        arithmetic = rt.product_cycles(
            (rows, depth, columns), knobs["rows"], knobs["vectors"], chunk, device
        )
        arithmetic *= 1 + 0.01 * abs(knobs["unroll"] - 2)
        left_passes = panels if block_bytes > room else 1
        right_passes = knobs["blocks"] if right_bytes + block_bytes > room else 1
        # Narrow strips of a tall block defeat the hardware's prefetcher.
        scattered = panels > 1 and 4 * block_rows * columns > room
        output_cost = (0.6 if knobs["prefetch_output"] else 1) * (2 if scattered else 1)
        traffic = left_bytes * left_passes + right_bytes * right_passes + output_bytes * output_cost
        balance = rt.balance(batch * knobs["blocks"], panels, batch * tiles, device.threads)
        streaming = right_bytes * min(knobs["blocks"], device.threads) / rt.DRAM_BYTES_PER_CYCLE
        cycles = max(arithmetic, streaming) + 0.3 * traffic / rt.L3_BYTES_PER_CYCLE
        return Estimate(
            (batch * cycles * balance / device.threads + 3000) * rt.SECONDS_PER_CYCLE,
            {
                "M": rows,
                "K": depth,
                "N": columns,
                "sums": knobs["rows"] * knobs["vectors"],
                "ragged_rows": rows % knobs["rows"],
                "ragged_columns": columns % width,
                "row_stride": self.left.axes[1][-1][1] if rows > 1 else 0,
                "rows_wrap": self._rows_wrap(knobs["rows"]),
                "chunk": chunk,
                "chunk_in_l1": 4 * chunk * width / device.l1_bytes,
                "block_in_l2": block_bytes / device.l2_bytes,
                "right_in_l2": right_bytes / device.l2_bytes,
                "block_output_in_l2": 4 * block_rows * columns / device.l2_bytes,
                "tiles_per_block": block_rows / knobs["rows"],
                "panels": panels,
                "balance": balance,
                "traffic_per_cycle": traffic / arithmetic,
                "streaming_share": streaming / arithmetic,
            },
        )

    def pack(self, knobs: Knobs, position: int, buffer: NDArray[Any]) -> NDArray[Any]:
        if position != 1:
            return buffer
        return rt.pack_panels(self.right.gather(buffer), knobs["vectors"] * self.device.lanes)

    def _packed_size(self, knobs: Knobs) -> int:
        batch, _, depth, columns = self.size
        width = knobs["vectors"] * self.device.lanes
        return batch * ceil_div(columns, width) * depth * width

    def declare_right(self, knobs: Knobs) -> Buffer:
        operand = self.workload.operands[1]
        return loops.parameter(self._packed_size(knobs) if operand.constant else operand.size)

    def emit_panels(self, knobs: Knobs, right: Buffer) -> Buffer:
        """Return the packed right operand. One that is not constant is packed here, in scratch."""
        if self.workload.operands[1].constant:
            return right
        (batches, _, depth, columns), lanes = self.size, self.device.lanes
        width = knobs["vectors"] * lanes
        panels = ceil_div(columns, width)
        source, packed = Tensor(right, self.right, lanes), loops.parameter(self._packed_size(knobs))
        with loops.parallel(batches, panels) as (batch, panel):
            for size in loops.tile_sizes(panel, columns, width):
                with loops.serial(depth) as k:
                    row = loops.let(((batch * panels + panel) * depth + k) * width)
                    if size % lanes:
                        last = row + size - size % lanes
                        loops.store(packed, last, loops.splat(0.0, lanes), lanes)
                    for start, count in loops.tiles(size, lanes):
                        values = source.load([batch, k, panel * width + start], count)
                        loops.store(packed, row + start, values, count)
        return packed

    def _rows_wrap(self, height: int) -> bool:
        """Tell whether a tile can straddle two runs of rows, such as two lines of an image."""
        axis = self.left.axes[1]
        return len(axis) > 1 and axis[-1][0] % height != 0

    def _row_starts(self, base: Index, first: Index, count: int, height: int) -> list[Index]:
        axis = self.left.axes[1]
        if self._rows_wrap(height):
            return [loops.let(base + axis_offset(axis, first + row)) for row in range(count)]
        start = loops.let(base + axis_offset(axis, first))
        return [start + row * (axis[-1][1] if axis else 0) for row in range(count)]

    def emit_product(
        self, knobs: Knobs, left: Buffer, packed: Buffer, writer: Writer, place: Place
    ) -> None:
        (batches, rows, depth, columns), lanes = self.size, self.device.lanes
        height, blocks, chunks = knobs["rows"], knobs["blocks"], knobs["chunks"]
        width = knobs["vectors"] * lanes
        panels, tiles = ceil_div(columns, width), ceil_div(rows, height)
        chunk_axis, depth_axis = self._split_depth(chunks) or ()

        def emit_tile(count: int, size: int) -> None:
            sums = rt.RegisterTile(count, ceil_div(size, lanes), lanes)
            first_row, first_column = loops.let(tile * height), loops.let(panel * width)
            kept = loops.let((tile - first_tile) * height * width)
            if chunks > 1:
                with loops.when(chunk > 0):
                    for row, vector in sums.cells():
                        earlier = loops.load(partial, kept + row * width + vector * lanes, lanes)
                        sums.put(row, vector, earlier)
            if knobs["prefetch_output"]:
                with loops.when(chunk == chunks - 1), loops.unrolled(count) as row:
                    for line in range(0, size, LINE):
                        writer.prefetch(place(batch, first_row + row, first_column + line))
            base = self.left.offset + axis_offset(self.left.axes[0], batch)
            sums.accumulate(
                left,
                self._row_starts(base + axis_offset(chunk_axis, chunk), first_row, count, height),
                depth_axis,
                packed,
                loops.let(((batch * panels + panel) * depth + chunk * (depth // chunks)) * width),
                width,
                unroll=knobs["unroll"],
                ahead=(tile - first_tile, tiles // blocks),
            )
            if chunks > 1:
                with loops.when(chunk < chunks - 1):
                    for row, vector in sums.cells():
                        position = kept + row * width + vector * lanes
                        loops.store(partial, position, sums.get(row, vector), lanes)
            with loops.when(chunk == chunks - 1):
                for row, column, value, used in sums.results(size, in_loop=writer.is_bulky):
                    writer.write(place(batch, first_row + row, first_column + column), value, used)

        with loops.parallel(batches, blocks, panels) as (batch, block, panel):
            first_tile, end_tile = loops.share(block, blocks, tiles)
            if chunks > 1:
                partial = loops.workspace(ceil_div(tiles, blocks) * height * width)
            with loops.serial(chunks) as chunk, loops.serial(first_tile, end_tile) as tile:
                for size in loops.tile_sizes(panel, columns, width):
                    for count in loops.tile_sizes(tile, rows, height):
                        emit_tile(count, size)

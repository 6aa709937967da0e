"""The blocked matrix product that matmul and direct convolution share."""

from __future__ import annotations

import operator
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from fusetune.core.device import Cpu
from fusetune.core.operand import Operand
from fusetune.core.view import Axis, View, axis_offset
from fusetune.schedules.cpu import costs, loops
from fusetune.schedules.cpu import register_tile as rt
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.square import Square
from fusetune.schedules.cpu.writer import Writer
from fusetune.schedules.template import Estimate, Knobs, Launch, Space, Template
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    ceil_div,
    known_or,
    let,
    parallel,
    parameter,
    serial,
    unrolled,
    when,
)

Place = Callable[[Index, Index, Index], Sequence[Index]]
"""From (batch, row, column) to the writer's indices."""

NewTile = Callable[[int, int, tuple[Index, Index, Index]], rt.RegisterTile]
"""From its rows and vectors, and from its first (batch, row, column), to a tile's first sums."""

Rows = tuple[Buffer, Sequence[Index], Axis]
"""A buffer, where each of a tile's rows starts in it, and the map of their depth."""

_STRIP_ROWS = 128
"""So many rows of a panel's sums stay in the nearest cache while they are turned."""
_FEW_ROWS = 16
"""With no more rows than this, reading the weights may take longer than multiplying by them."""

_SHORTEST_CHUNK = 48
"""In a shorter one, loading and storing the sums takes more than the nearer cache saves."""
_PREFETCHED, _SCATTERED = 0.6, 2
"""What writing a byte of the output costs, where it was asked for early or lies in strips."""
_EXPOSED = 0.3
"""The share of the traffic from L3 that the arithmetic does not hide."""
_CROSSING_BYTES_PER_CYCLE, _UNCHANGED = 10, 0.1
"""From one core's cache to another's. A further copy of weights costs only that share as much."""
_STREAMS_GAIN = 0.25
"""Reading n streams at once is taken to be n to this power times as fast."""


@dataclass(frozen=True)
class Arithmetic:
    """One step of the depth adds `products` to each of the `sums`. It takes `slowdown` times as
    long as a multiply-add of floats, and `spare` more registers. For each column, it reads so many
    `elements` of the panel.
    """

    sums: str = "float32"
    products: int = 1
    slowdown: float = 1
    spare: int = 0
    elements: int = 1


class Gemm(Template[Cpu]):
    """[batch, M, K] × [batch, K, N], with the right operand packed into panels.

    parallel for batch, block of rows, panel of columns:
        for chunk of K:                    # the panel's chunk stays in the nearest cache
            for tile of the block:
                for k: sums[rows][vectors] += left[row, k] * panel[k, vector]
                keep the sums, or after the last chunk write them through the epilogue

    An output that lies along the rows is kept to the end of the block, and then written turned.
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
    def arithmetic(self) -> Arithmetic:
        return Arithmetic()

    @cached_property
    def size(self) -> tuple[int, int, int, int]:
        batch, rows, depth = self.left.shape
        return batch, rows, depth, self.right.shape[2]

    @property
    def _operand_bytes(self) -> Sequence[int]:
        """Of an element of each, as the product reads it."""
        return list(map(_item_bytes, self.workload.operands))

    def _split_depth(self, chunks: int, left: View | None = None) -> tuple[Axis, ...] | None:
        depth = self.size[2]
        if depth % chunks or (chunks > 1 and known_or(depth, 0) // chunks < _SHORTEST_CHUNK):
            return None
        split = View((left or self.left).axes[2:]).reshape([chunks, depth // chunks])
        return None if split is None else split.axes

    @cached_property
    def _chunk_counts(self) -> list[int]:
        return [n for n in (1, 2, 3, 4, 8, 9, 16, 18, 32, 36) if self._split_depth(n)]

    def define_space(self) -> Space:
        """A tile is `rows` × `vectors`. M is cut into `blocks`, and K into `chunks`.

        `unroll` steps of K are written out. With `spread`, those steps lie far apart in the panel.
        """
        _, rows, _, columns = self.size

        def rule(knobs: Knobs) -> bool:
            tile, tiles = (knobs["rows"], knobs["vectors"]), ceil_div(rows, knobs["rows"])
            return (
                rt.fills_registers(*tile, rows, columns, self.device, self.arithmetic.spare)
                and knobs["blocks"] <= tiles
                and not (knobs["spread"] and knobs["unroll"] == 1)
                and (knobs["chunks"] == 1 or knobs["blocks"] < tiles)
            )

        choices = rt.tile_choices(rows, columns, self.device) | {
            "blocks": rt.block_choices(rows // 4, self.device.threads),
            "chunks": self._chunk_counts,
            "unroll": [1, 2, 4],
            "prefetch_output": [0, 1],
            "spread": [0, 1] if rows <= _FEW_ROWS else [0],
        }
        return Space(choices, rule)

    def estimate(self, knobs: Knobs) -> Estimate:
        """The longer of the arithmetic and of streaming the weights, plus some other traffic.

        An operand that does not fit half of L2 is read again for each panel, or for each block.
        """
        device, (batch, rows, depth, columns) = self.device, self.size
        width, chunk = knobs["vectors"] * device.lanes, depth // knobs["chunks"]
        panels, tiles = ceil_div(columns, width), ceil_div(rows, knobs["rows"])
        block_rows = ceil_div(tiles, knobs["blocks"]) * knobs["rows"]
        left_bytes = self._operand_bytes[0] * self.workload.operands[0].size / batch
        block_bytes = left_bytes * block_rows / rows
        right_bytes = self._operand_bytes[1] * self.arithmetic.products * depth * columns
        row_bytes = _item_bytes(self.workload.output) * columns
        output_bytes = rows * row_bytes
        room = device.l2_bytes / 2

        arithmetic = costs.product_cycles(
            (rows, depth, columns), knobs["rows"], knobs["vectors"], chunk, device
        )
        arithmetic *= costs.unrolling(knobs["unroll"]) * self.arithmetic.slowdown
        left_passes = panels if block_bytes > room else 1
        right_passes = knobs["blocks"] if right_bytes + block_bytes > room else 1
        # Narrow strips of a tall block defeat the hardware's prefetcher.
        scattered = panels > 1 and block_rows * row_bytes > room
        output_cost = (_PREFETCHED if knobs["prefetch_output"] else 1) * (
            _SCATTERED if scattered else 1
        )
        traffic = left_bytes * left_passes + right_bytes * right_passes + output_bytes * output_cost
        balance = costs.balance(batch * knobs["blocks"], panels, batch * tiles, device.threads)
        streaming = right_bytes * min(knobs["blocks"], device.threads) / costs.DRAM_BYTES_PER_CYCLE
        streaming /= knobs["unroll"] ** _STREAMS_GAIN if knobs["spread"] and tiles == 1 else 1
        cycles = max(arithmetic, streaming) + _EXPOSED * traffic / costs.L3_BYTES_PER_CYCLE
        # Threads that share a block's rows pass them between their cores, before and after.
        sharing = max(device.threads / (batch * knobs["blocks"]) - 1, 0)
        copies = min(knobs["blocks"], device.threads) - 1
        crossing = sharing * (left_bytes + output_bytes) + _UNCHANGED * copies * right_bytes
        cycles += crossing / _CROSSING_BYTES_PER_CYCLE
        return Estimate(
            costs.seconds(batch * cycles * balance, device),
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
                "block_output_in_l2": block_rows * row_bytes / device.l2_bytes,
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

    def packing(self, knobs: Knobs) -> Hashable:
        return self.name, knobs["vectors"]

    def fits_ranges(self, knobs: Knobs) -> bool:
        return knobs["chunks"] in self._chunk_counts

    def _blocks(self, knobs: Knobs) -> rt.Blocks:
        (_, rows, depth, _), height = self.tuned.size, knobs["rows"]
        fitting = self.device.l2_bytes // 4 // (4 * depth * height)
        tuned = ceil_div(rows, height), knobs["blocks"]
        return rt.Blocks.of(ceil_div(self.size[1], height), tuned, fitting, self.device.threads)

    def packed_size(self, knobs: Knobs) -> int:
        batch, _, depth, columns = self.size
        width = knobs["vectors"] * self.device.lanes
        return batch * ceil_div(columns, width) * depth * width * self.arithmetic.elements

    def launches(self, knobs: Knobs) -> list[Launch]:
        batches, _, _, columns = self.size
        panels = ceil_div(columns, knobs["vectors"] * self.device.lanes)
        packing = [] if self.workload.operands[1].constant else [Launch((batches, panels))]
        return [*packing, Launch((batches, knobs["blocks"], panels))]

    def declare_right(self, knobs: Knobs) -> Buffer:
        operand = self.workload.operands[1]
        return parameter(
            self.packed_size(knobs) if operand.constant else operand.size, operand.dtype
        )

    def emit_panels(self, knobs: Knobs, right: Buffer) -> Buffer:
        """Return the packed right operand. One that is not constant is packed here, in scratch."""
        if self.workload.operands[1].constant:
            return right
        (batches, _, depth, columns), lanes = self.size, self.device.lanes
        width = knobs["vectors"] * lanes
        panels = ceil_div(columns, width)
        source, packed = Tensor(right, self.right, lanes), parameter(self.packed_size(knobs))
        with parallel(batches, panels) as (batch, panel):
            for size in loops.tile_sizes(panel, columns, width):
                with serial(depth) as k:
                    row = let(((batch * panels + panel) * depth + k) * width)
                    if not isinstance(size, int):
                        loops.store(packed, row, loops.splat(0.0, width), width)
                    elif size % lanes:
                        last = row + size - size % lanes
                        loops.store(packed, last, loops.splat(0.0, lanes), lanes)
                    for start, count in loops.tiles(size, lanes):
                        values = self._right_step(source, [batch, k, panel * width + start], count)
                        loops.store(packed, row + start, values, count)
        return packed

    def _right_step(self, right: Tensor, at: Sequence[Index], count: int) -> Expr:
        """Return what a panel holds at a (batch, step of the depth, column)."""
        return right.load(at, count)

    def _rows_wrap(self, height: int) -> bool:
        """Tell whether a tile can straddle two runs of rows, such as two lines of an image."""
        axis = self.left.axes[1]
        return len(axis) > 1 and axis[-1][0] % height != 0

    def _row_starts(self, base: Index, first: Index, count: int, height: int) -> list[Index]:
        axis = self.left.axes[1]
        if self._rows_wrap(height) or not isinstance(count, int):
            rows = rt.rows_up_to(count, height)
            return [let(base + axis_offset(axis, first + row)) for row in rows]
        start = let(base + axis_offset(axis, first))
        return [start + row * (axis[-1][1] if axis else 0) for row in range(count)]

    def read_rows(
        self, knobs: Knobs, left: Buffer, batch: Index, chunk: Index, first: Index, count: int
    ) -> Iterator[Rows]:
        """Give one chunk of a tile's rows, in each branch that finds them in a way of its own."""
        chunk_axis, depth_axis = self._split_depth(knobs["chunks"]) or ()
        base = self.left.offset + axis_offset(self.left.axes[0], batch)
        base += axis_offset(chunk_axis, chunk)
        yield left, self._row_starts(base, first, count, knobs["rows"]), depth_axis

    def emit_product(
        self,
        knobs: Knobs,
        left: Buffer,
        packed: Buffer,
        writer: Writer,
        place: Place,
        new_tile: NewTile | None = None,
    ) -> None:
        """Write the class's nest, in which a tile is:

        if this is the last chunk: ask for the output's lines
        sums = the rows of `left` × this chunk of the panel, plus the chunks before in `partial`
        store the sums to `partial`, or after the last chunk write them at their `place`

        Integers go on from `partial`. Floats add it last, so that it does not round each product.
        A ragged last panel and a ragged last tile each get a branch with code of its own. Where
        only a call knows their sizes, they are computed whole, with the last row repeated.
        """
        (batches, rows, depth, columns), lanes = self.size, self.device.lanes
        height, blocks, chunks = knobs["rows"], self._blocks(knobs), knobs["chunks"]
        width = knobs["vectors"] * lanes
        panels, tiles = ceil_div(columns, width), blocks.tiles
        turned, line = writer.turned(lanes, in_runs=True), width * self.arithmetic.elements
        new_tile = new_tile or (lambda rows, vectors, _: rt.RegisterTile(rows, vectors, lanes))
        # Sums are kept until this chunk, and so always if they are to be turned.
        last_chunk, is_rounded = chunks if turned else chunks - 1, self.arithmetic.sums == "float32"

        def emit_tile(count: int, size: int) -> None:
            vectors = ceil_div(known_or(size, width), lanes)
            first_row, first_column = let(tile * height), let(panel * width)
            sums = new_tile(known_or(count, height), vectors, (batch, first_row, first_column))
            kept = let((tile - first_tile) * height * width)

            def take_up(combine: Callable[[Expr, Expr], Expr]) -> None:
                with when(chunk > 0):
                    for row, vector in sums.cells():
                        earlier = loops.load(partial, kept + row * width + vector * lanes, lanes)
                        sums.put(row, vector, combine(earlier, sums.get(row, vector)))

            if chunks > 1 and not is_rounded:
                take_up(lambda earlier, _: earlier)
            if knobs["prefetch_output"] and not turned:
                with when(chunk == chunks - 1), unrolled(sums.rows) as row:
                    for column in range(0, known_or(size, width), writer.columns_in_a_line):
                        writer.prefetch(place(batch, first_row + row, first_column + column))
            start = let(((batch * panels + panel) * depth + chunk * (depth // chunks)) * line)
            for own in self.read_rows(knobs, left, batch, chunk, first_row, count):
                sums.accumulate(
                    *own,
                    packed,
                    start,
                    line,
                    unroll=knobs["unroll"],
                    ahead=lookahead(tile - first_tile),
                    spread=bool(knobs["spread"]),
                )
            if chunks > 1 and is_rounded:
                take_up(operator.add)
            if last_chunk:
                with when(chunk < last_chunk):
                    for row, vector in sums.cells():
                        position = kept + row * width + vector * lanes
                        loops.store(partial, position, sums.get(row, vector), lanes)
            if not turned:
                with when(chunk == last_chunk):
                    for row, column, value, used in sums.results(count, size, writer):
                        at = place(batch, first_row + row, first_column + column)
                        writer.write(at, value, used)

        with parallel(batches, blocks.count, panels) as (batch, block, panel):
            (first_tile, end_tile), lookahead = blocks.span(block), blocks.lookahead(line)
            if last_chunk:
                partial = loops.workspace(blocks.longest * height * width, self.arithmetic.sums)
            with serial(chunks) as chunk, serial(first_tile, end_tile) as tile:
                for size in loops.tile_sizes(panel, columns, width):
                    for count in loops.tile_sizes(tile, rows, height):
                        emit_tile(count, size)
            if turned:
                span = let(first_tile * height), let(loops.smaller(end_tile * height, rows))
                kept_sums = Tensor(partial, View.dense([tiles * height, width]))
                for size in loops.tile_sizes(panel, columns, width):
                    self._write_turned(
                        (writer, turned),
                        kept_sums,
                        span,
                        size,
                        lambda row, column: place(batch, row, panel * width + column),
                    )

    def _write_turned(
        self,
        writers: tuple[Writer, Writer],
        sums: Tensor,
        rows: tuple[Index, Index],
        columns: int,
        place: Callable[[Index, Index], Sequence[Index]],
    ) -> None:
        """Write a block's sums in vectors along the rows, and as usual what fills no vector."""
        (plain, turned), first, lanes = writers, rows[0], self.device.lanes
        strip = _STRIP_ROWS // lanes
        for low, start, end in _runs(*rows, turned.outputs[0].grain, lanes):
            vectors = let((end - low) // lanes)
            with serial(ceil_div(vectors, strip)) as number:
                stop = let(loops.smaller((number + 1) * strip, vectors))
                for left, count in loops.tiles(columns, lanes):
                    with serial(number * strip, stop) as vector:
                        row, square = let(low + vector * lanes), Square(lanes, self.arithmetic.sums)
                        with unrolled(lanes) as own:
                            square.put(own, sums.load([row - first + own, left], count))
                        square.transpose()
                        with serial(count) as column:
                            *outer, along, across = place(row, left + column)
                            turned.write([*outer, across, along], square.get(column), lanes)
            with serial(start, end - vectors * lanes) as number:
                row = let(tirx.Select(number < low, number, number + vectors * lanes))
                for left, count in loops.tiles(columns, lanes):
                    plain.write(place(row, left), sums.load([row - first, left], count), count)


def _runs(first: Index, end: Index, grain: int, lanes: int) -> Iterator[tuple[Index, Index, Index]]:
    """Cut rows where no vector may cross. Give each part's first vector, its start and its end."""
    if grain == lanes:
        yield let(loops.smaller(ceil_div(first, lanes) * lanes, end)), first, end
        return
    with serial(first // grain, ceil_div(end, grain)) as run:
        start = let(tirx.max(run * grain, first))
        yield start, start, let(loops.smaller((run + 1) * grain, end))


def _item_bytes(operand: Operand) -> int:
    return np.dtype(operand.dtype).itemsize

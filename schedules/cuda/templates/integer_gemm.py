"""Matmuls and convolutions of 8-bit integers, on the tensor cores."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Gpu
from fusetune.core.size import gcd
from fusetune.core.workload import Workload
from fusetune.schedules.cuda import instructions, threads
from fusetune.schedules.cuda.instructions import WIDEST_BYTES, move
from fusetune.schedules.cuda.occupancy import MEMORY_CYCLES, SCHEDULERS, LaunchCost, fits
from fusetune.schedules.cuda.product import ProductTemplate
from fusetune.schedules.cuda.templates.window import IntegerDepthwise
from fusetune.schedules.cuda.tensor import Tensor, Writer, run_length
from fusetune.schedules.cuda.threads import WARP
from fusetune.schedules.template import Estimate, Knobs, Launch, Space
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    ceil_div,
    define,
    let,
    parameter,
    registers,
    unravel,
    unrolled,
    when,
)

_SLAB = 64
"""The depth that is staged at a time."""
_PITCH = _SLAB + WIDEST_BYTES
"""Of a staged line, so that the eight lines of a matrix lie in different banks."""
_ROWS, _COLUMNS, _DEPTH = 16, 8, 32
"""Of one instruction."""
_STRIP, _RUN = 32, 8
"""A warp's columns come in strips, of which each lane ends up with a run of neighbours."""
_MOST_PIECES = 32
"""More loads of a slab would not fit a thread's registers."""

_PRODUCTS_PER_CYCLE, _LOAD_INSTRUCTIONS, _WRITE_INSTRUCTIONS = 2048, 12, 12
_OTHER_REGISTERS = 64


class IntegerGemm(ProductTemplate):
    """A block of `warps_down` × `warps_across` warps has a tile of the result. Each warp has
    `fragments` × 16 of its rows and `strips` × 32 of its columns:

    sums = -zero × each column's total of weights
    for slab of the depth:
        put the slab, which the registers hold, into shared memory
        start loading the next one, with the zero point for the padding
        for step of 32: sums += left fragments × right fragments
    write the sums through the epilogue
    """

    name = "cuda.integer_gemm"
    revision = 1
    computes = (families.IntegerMatmul, families.IntegerConv)

    @classmethod
    def accepts(cls, workload: Workload, device: Gpu) -> bool:
        return not IntegerDepthwise.applies(workload, device)

    @cached_property
    def _piece(self) -> int:
        """How many bytes of the left operand one load takes."""
        left = self.product.left
        return gcd(run_length(left.view, 2, left.dtype), left.tap_depth)

    @cached_property
    def _packed_shape(self) -> tuple[int, int, int]:
        """The weights are [batch, column, depth]. Each column's total follows them, in int32."""
        product = self.product
        columns, depth = ceil_div(product.columns, _STRIP), ceil_div(product.depth, _SLAB)
        return product.batch, columns * _STRIP, depth * _SLAB

    def pack(self, knobs: Knobs, position: int, buffer: NDArray[Any]) -> NDArray[Any]:
        if position != 1:
            return buffer
        (batch, _, depth), lines = self._packed_shape, self.product.pack(position, buffer)
        weights = np.zeros(self._packed_shape, np.int8)
        weights[:, : lines.shape[1], : lines.shape[2]] = lines
        # Lane q gets columns 2q and 2q + 1 of each of a strip's four fragments.
        by_fragment = weights.reshape(batch, -1, 4, 4, 2, depth).swapaxes(2, 3)
        return np.concatenate([by_fragment.ravel(), weights.sum(2, np.int32).ravel().view(np.int8)])

    def packing(self, knobs: Knobs) -> Hashable:
        return self.name

    def _tile(self, knobs: Knobs) -> tuple[int, int, int]:
        """Return a block's rows, columns and threads."""
        down, across = knobs["warps_down"], knobs["warps_across"]
        rows, columns = down * knobs["fragments"] * _ROWS, across * knobs["strips"] * _STRIP
        return rows, columns, down * across * WARP

    def _turns(self, knobs: Knobs) -> tuple[int, int]:
        """Count a thread's loads of a slab, on each side."""
        rows, columns, count = self._tile(knobs)
        left, right = rows * _SLAB // self._piece, columns * _SLAB // WIDEST_BYTES
        return ceil_div(left, count), ceil_div(right, count)

    def _registers(self, knobs: Knobs) -> int:
        (left, right), fragments, strips = self._turns(knobs), knobs["fragments"], knobs["strips"]
        held = left * max(2, self._piece // 4) + 4 * right
        return _OTHER_REGISTERS + 16 * fragments * strips + 4 * fragments + 8 * strips + held

    def define_space(self) -> Space:
        rows, columns = self.product.rows, self.product.columns

        def rule(knobs: Knobs) -> bool:
            height, width, count = self._tile(knobs)
            return (
                height < 2 * max(rows, _ROWS)
                and width < 2 * max(columns, _STRIP)
                and self._turns(knobs)[0] <= _MOST_PIECES
                and fits(self.device, count, self._registers(knobs), (height + width) * _PITCH)
            )

        choices = {"warps_down": [1, 2, 4], "warps_across": [1, 2, 4]}
        return Space(choices | {"fragments": [1, 2, 4], "strips": [1, 2]}, rule)

    def launches(self, knobs: Knobs) -> list[Launch]:
        rows, columns, count = self._tile(knobs)
        return [Launch(self.product.tiles(rows, columns), count)]

    def estimate(self, knobs: Knobs) -> Estimate:
        (rows, columns, count), product = self._tile(knobs), self.product
        blocks, depth = self.launches(knobs)[0].blocks, self._packed_shape[2]
        slabs, results = depth // _SLAB, rows * columns
        each = _LOAD_INSTRUCTIONS * slabs * sum(self._turns(knobs))
        each += _WRITE_INSTRUCTIONS * results // count
        busy = results * depth / _PRODUCTS_PER_CYCLE + each * count / WARP / SCHEDULERS
        fragment_lines = knobs["fragments"] * _ROWS + knobs["strips"] * _STRIP
        return LaunchCost(
            blocks=blocks,
            threads=count,
            registers=self._registers(knobs),
            busy_cycles=busy,
            serial_cycles=busy + (slabs + 2) * MEMORY_CYCLES,
            dram_traffic=product.dram_traffic,
            l2_traffic=blocks * depth * (rows + columns) + product.result_bytes,
            shared_traffic=blocks * depth * (rows + columns + count // WARP * fragment_lines),
            shared_bytes=(rows + columns) * _PITCH,
            useful=product.batch * product.rows * product.columns / (blocks * results),
        ).estimate(self.device, slabs=slabs, piece=self._piece)

    def emit(self, knobs: Knobs) -> PrimFunc:
        (rows, columns, _), product = self._tile(knobs), self.product
        batches, packed_columns, depth = self._packed_shape
        fragments, strips = knobs["fragments"], knobs["strips"]

        def body() -> None:
            left = parameter(product.left.size, product.left.dtype)
            right = parameter(batches * packed_columns * (depth + 4), "int8")
            point = Tensor.declare(self.workload.operands[2], lambda view: view)
            writer = product.declare_writer()
            with threads.launch(self.launches(knobs)[0]) as ((batch, down, across), thread):
                corner = batch, let(down * rows), let(across * columns)
                zero = let(point.buffer[point.view.offset].astype("int32"))
                shared = threads.shared((rows + columns) * _PITCH, "uint8")
                slabs = _Slabs(self, knobs, (left, right, shared), corner, thread, zero)
                *warp, lane = unravel(thread, [knobs["warps_down"], knobs["warps_across"], WARP])
                row, column = let(warp[0] * fragments * _ROWS), let(warp[1] * strips * _STRIP)
                first = batch, corner[1] + row + lane // 4, corner[2] + column + lane % 4 * _RUN
                sums = self._emit_start(knobs, right, first, zero)
                slabs.load(0)
                with threads.rolled(depth // _SLAB) as slab:
                    slabs.stage()
                    with when(slab + 1 < depth // _SLAB):
                        slabs.load(slab + 1)
                    self._emit_products(knobs, sums, shared, (row, rows + column), lane)
                self._emit_results(knobs, writer, sums, first)

        return define(body)

    def _emit_start(
        self, knobs: Knobs, packed: Buffer, first: tuple[Index, Index, Index], zero: Expr
    ) -> Buffer:
        """The sums are [fragment, strip, fragment of the strip, half of the rows, 2 columns]."""
        (batches, columns, depth), strips = self._packed_shape, knobs["strips"]
        sums = registers(knobs["fragments"] * strips * 2 * _RUN, "int32")
        totals = registers(_RUN, "int32")
        with unrolled(strips) as strip:
            column = let(first[2] + strip * _STRIP)
            place = batches * columns * depth + 4 * (first[0] * columns + column)
            for half in range(2):
                at = half * WIDEST_BYTES
                move((totals, at // 4), (packed, place + at), WIDEST_BYTES, [column < columns])
            with unrolled(knobs["fragments"]) as fragment, unrolled(2 * _RUN) as i:
                start = -zero * totals[i // 4 * 2 + i % 2]
                threads.store(sums, (fragment * strips + strip) * 2 * _RUN + i, start)
        return sums

    def _emit_products(
        self, knobs: Knobs, sums: Buffer, shared: Buffer, lines: tuple[Index, Index], lane: Index
    ) -> None:
        """`lines` are the warp's first in shared memory, of the left side and of the right."""
        fragments, pairs = knobs["fragments"], knobs["strips"] * _STRIP // (2 * _COLUMNS)
        left, right = (registers(4 * count, "uint32") for count in (fragments, pairs))
        own_left = let((lines[0] + lane % 16) * _PITCH + lane // 16 * WIDEST_BYTES)
        own_right = let((lines[1] + lane // 16 * 8 + lane % 8) * _PITCH + lane // 8 % 2 * 16)
        with unrolled(_SLAB // _DEPTH) as step:
            for held, own, count in ((left, own_left, fragments), (right, own_right, pairs)):
                with unrolled(count) as i:
                    line = shared, own + i * 16 * _PITCH + step * _DEPTH
                    instructions.load_matrices((held, 4 * i), line, transposed=False)
            with unrolled(fragments) as i, unrolled(2 * pairs) as j:
                instructions.multiply_bytes(
                    (sums, 4 * (i * 2 * pairs + j)),
                    (left, 4 * i),
                    (right, 2 * j),
                    self.product.left.dtype,
                )

    def _emit_results(
        self, knobs: Knobs, writer: Writer, sums: Buffer, first: tuple[Index, Index, Index]
    ) -> None:
        product, strips = self.product, knobs["strips"]
        with unrolled(2 * knobs["fragments"]) as half, unrolled(strips) as strip:
            row, column = let(first[1] + half * (_ROWS // 2)), let(first[2] + strip * _STRIP)
            start = (half // 2 * strips + strip) * 2 * _RUN + half % 2 * 2
            with (
                threads.provided(threads.below(row, product.rows, self._tile(knobs)[0])),
                threads.pieces(column, _RUN, product.columns) as (at, count),
            ):
                product.write(
                    writer,
                    [first[0], row, column + at],
                    count,
                    lambda i: sums[start + (at + i) // 2 * 4 + (at + i) % 2],
                )


class _Slabs:
    """A thread's share of each slab, on its way through the registers to shared memory."""

    def __init__(
        self,
        gemm: IntegerGemm,
        knobs: Knobs,
        buffers: tuple[Buffer, Buffer, Buffer],
        corner: tuple[Index, Index, Index],
        thread: Index,
        zero: Expr,
    ) -> None:
        self._gemm, self._corner, self._thread, self._zero = gemm, corner, thread, zero
        *self._sources, self._shared = buffers
        *self._lines, self._threads = gemm._tile(knobs)
        self._pieces, self._turns = (gemm._piece, WIDEST_BYTES), gemm._turns(knobs)
        sizes = (piece * turns for piece, turns in zip(self._pieces, self._turns, strict=True))
        self._held = [registers(size, "uint8") for size in sizes]

    def _shares(self, side: int) -> Any:
        """Loop over the thread's pieces: where each is held, its line, and its place in that."""
        piece, lines = self._pieces[side], self._lines[side]
        with unrolled(self._turns[side]) as turn:
            number, in_a_line = let(turn * self._threads + self._thread), _SLAB // piece
            with threads.provided(threads.below(number, lines * in_a_line, self._threads)):
                held = self._held[side], turn * piece
                yield held, let(number // in_a_line), let(number % in_a_line * piece)

    def load(self, slab: Index) -> None:
        product, (_, columns, depth) = self._gemm.product, self._gemm._packed_shape
        (left, right), (batch, first_row, first_column) = self._sources, self._corner
        for held, line, place in self._shares(0):
            row, k = let(first_row + line), let(slab * _SLAB + place)
            valid = threads.below(row, product.rows, self._lines[0])
            valid += threads.below(k, product.depth, _SLAB) + product.left.outside_padding(row, k)
            source = left, product.left.view.locate([batch, row, k])
            instructions.move_or_fill(held, source, self._pieces[0], valid, self._zero)
        for held, line, place in self._shares(1):
            column = let(first_column + line)
            source = right, (batch * columns + column) * depth + slab * _SLAB + place
            move(held, source, WIDEST_BYTES, threads.below(column, columns, self._lines[1]))

    def stage(self) -> None:
        threads.barrier()
        for side, first in enumerate((0, self._lines[0])):
            for held, line, place in self._shares(side):
                move((self._shared, (first + line) * _PITCH + place), held, self._pieces[side])
        threads.barrier()

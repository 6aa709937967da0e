"""The innermost block of every matrix product: rows × vectors of sums, held in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from fusetune.core.device import Cpu
from fusetune.core.view import Axis, axis_length
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.long_sums import VectorSums, in_registers
from fusetune.schedules.cpu.loops import LINE
from fusetune.schedules.cpu.writer import Writer
from fusetune.schedules.long_sums import PRODUCT_CHAIN
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    ceil_div,
    known_or,
    let,
    registers,
    serial,
    unrolled,
)
from fusetune.tir.vectors import converted

_MOST_ROWS = 14
"""The addresses of more rows no longer fit the general registers."""
_LEAST_FILL = 3 / 8
"""A tile with a smaller share of the registers loads too much for each product."""


@dataclass(frozen=True)
class Lookahead:
    """Tile `number` fetches a `share` of the next panel's width at each step. Over ranges, the
    code has only as many prefetches as its `usual_share` takes.
    """

    number: Index
    share: Index
    usual_share: int


@dataclass(frozen=True)
class Blocks:
    """`tiles` of rows, cut into `count` nearly equal runs. Each has about `usual` tiles."""

    tiles: Index
    count: Index
    usual: int

    @staticmethod
    def of(tiles: Index, tuned: tuple[int, int], fitting: int, threads: int) -> Blocks:
        """`tuned` are the tiles and the blocks that were chosen for them. Other numbers of tiles
        get blocks no longer than those, unless those were short only to share them out among the
        threads: then as many may be added as are `fitting` the cache.
        """
        tuned_tiles, count = tuned
        usual, longest = tuned_tiles // count, ceil_div(tuned_tiles, count)
        if isinstance(tiles, int):
            return Blocks(tiles, count, usual)
        longest = max(longest, fitting) if count <= threads else longest
        unit = min(count, threads)
        return Blocks(tiles, loops.smaller(ceil_div(tiles, longest * unit) * unit, tiles), usual)

    @property
    def longest(self) -> Index:
        return ceil_div(self.tiles, self.count)

    def span(self, block: Index) -> tuple[Index, Index]:
        return loops.share(block, self.count, self.tiles)

    def lookahead(self, width: int) -> Callable[[Index], Lookahead]:
        """Return what gives each tile of a block its part of a panel that is so wide."""
        share = let(ceil_div(width, self.tiles // self.count))
        return partial(Lookahead, share=share, usual_share=ceil_div(width, self.usual))


class RegisterTile:
    """Sums for `rows` rows of `vectors` vectors each, which begin at `start`."""

    needed: tuple[Index, Index] | None = None
    """The part of the depth's outermost factor that adds anything, if that is not all of it."""

    def __init__(
        self, rows: int, vectors: int, lanes: int, start: float = 0, dtype: str = "float32"
    ) -> None:
        self.rows, self.vectors, self.lanes, self.dtype = rows, vectors, lanes, dtype
        self._sums = registers(rows * vectors * lanes, dtype)
        for row, vector in self.cells():
            self.put(row, vector, loops.splat(tirx.const(start, dtype), lanes))

    def cells(self) -> Iterator[tuple[Index, Index]]:
        with unrolled(self.rows) as row, unrolled(self.vectors) as vector:
            yield row, vector

    def get(self, row: Index, vector: Index) -> Expr:
        return loops.load(self._sums, (row * self.vectors + vector) * self.lanes, self.lanes)

    def put(self, row: Index, vector: Index, value: Expr) -> None:
        loops.store(self._sums, (row * self.vectors + vector) * self.lanes, value, self.lanes)

    def long_sums(self, additions: Index, chain: int = PRODUCT_CHAIN) -> VectorSums:
        """Integers add exactly, so to them no sum is long."""
        return in_registers(self._sums, self.lanes, additions * (self.dtype == "float32"), chain)

    def results(
        self, rows: Index, columns: Index, writer: Writer
    ) -> Iterator[tuple[Index, Index, Expr, int]]:
        """Give the (row, column, value, lanes) of the first `rows` and `columns`, to be written.

        The sums go to the stack where only a call knows those, and for a bulky writer, so that its
        code stands only once.
        """
        lanes, width = self.lanes, self.vectors * self.lanes
        if writer.is_bulky or not (isinstance(rows, int) and isinstance(columns, int)):
            stacked, first = loops.stack(self.rows * width, self.dtype)
            for row, vector in self.cells():
                at = first + row * width + vector * lanes
                loops.store(stacked, at, self.get(row, vector), lanes)
            abreast = min(max(1, known_or(columns, lanes) // lanes), writer.abreast)
            if writer.pairs and abreast > 1:
                # The halves of an even number of vectors are whole vectors.
                abreast -= abreast % 2
            with serial(rows) as row:
                for column, used in loops.wide_tiles(columns, lanes, abreast):
                    yield row, column, loops.load(stacked, first + row * width + column, used), used
            return
        with unrolled(self.rows) as row:
            for vector in range(self.vectors):
                used = min(lanes, columns - vector * lanes)
                yield row, vector * lanes, loops.part(self.get(row, vector), 0, used), used

    def accumulate(
        self,
        left: Buffer,
        row_starts: Sequence[Index],
        depth: Axis,
        panel: Buffer,
        panel_start: Index,
        panel_width: int,
        *,
        unroll: int,
        ahead: Lookahead | None,
        spread: bool = False,
        longest: int | None = None,
        after_run: Callable[[Index], None] = lambda offset: None,
    ) -> None:
        """Add the products of rows of `left`, each walked along `depth`, with a packed panel.

        Weights come from main memory, so the tiles that share a panel fetch the next one between
        them while they compute, with `ahead`.
        Where memory sets the pace, `spread` takes the unrolled steps from far apart instead: the
        hardware fetches several streams faster than one, and faster than it does when asked to.
        A depth that is an expression of TIR needs the `longest` that it may be.
        `after_run` follows each walk along the depth's innermost factor, and is told its offset.
        """
        length = axis_length(depth)
        *outer, (inner, stride) = depth or ((1, 0),)
        with self.long_sums(longest or length) as summing, ExitStack() as nest:
            offset, step = 0, 0
            for number, (extent, outer_stride) in enumerate(outer):
                index = nest.enter_context(
                    serial(*self.needed)
                    if self.needed and not number
                    else summing.loop(extent, axis_length(depth[number + 1 :]))
                )
                offset, step = offset + index * outer_stride, step * extent + index
            for start, size in loops.tiles(inner, unroll, partial(summing.loop, each=unroll)):
                gap = 1
                if spread and size == unroll:
                    start, gap = start // unroll, inner // unroll
                first = let(step * inner + start)
                if ahead is not None and not spread:
                    target = panel_start + length * panel_width
                    target += (ahead.number * length + first) * ahead.share
                    in_a_line = 4 * LINE // np.dtype(str(panel.ty.dtype)).itemsize
                    for line in range(0, size * ahead.usual_share, in_a_line):
                        loops.prefetch(panel, target + line)
                with unrolled(size) as k:
                    column = offset + (start + k * gap) * stride
                    scalars = [self._read(left, row + column) for row in row_starts]
                    self._multiply_add(
                        scalars, panel, panel_start + (first + k * gap) * panel_width
                    )
            after_run(offset)

    def _read(self, left: Buffer, position: Index) -> Expr:
        return loops.load(left, position)

    def _multiply_add(self, scalars: Sequence[Expr], panel: Buffer, start: Index) -> None:
        for row, scalar in enumerate(scalars):
            repeated = let(loops.splat(scalar, self.lanes))
            with unrolled(self.vectors) as vector:
                weights = loops.load(panel, start + vector * self.lanes, self.lanes)
                self.put(row, vector, self._added(self.get(row, vector), repeated, weights))

    def _added(self, sums: Expr, left: Expr, weights: Expr) -> Expr:
        return left * converted(weights, "float32") + sums


def rows_up_to(count: Index, height: int) -> list[Index]:
    """Return a tile's rows. If only a call knows their `count`, the last fills up its `height`."""
    if isinstance(count, int):
        return list(range(count))
    return [let(loops.smaller(row, count - 1)) for row in range(height)]


def pack_panels(matrices: NDArray[Any], width: int) -> NDArray[Any]:
    """Rearrange [..., depth, columns] into [..., panel, depth, width], padded with zeros."""
    *batch, depth, columns = matrices.shape
    packed = np.zeros((*batch, ceil_div(columns, width), depth, width), matrices.dtype)
    for panel, start in enumerate(range(0, columns, width)):
        block = matrices[..., start : start + width]
        packed[..., panel, :, : block.shape[-1]] = block
    return packed


def tile_choices(rows: int, columns: int, device: Cpu) -> dict[str, list[int]]:
    """Return the heights and widths of tile that suit a product of this size."""
    heights = [h for h in range(1, min(rows, _MOST_ROWS) + 1) if h >= min(rows, 2)]
    widths = [w for w in (1, 2, 3, 4, 5, 6, 8) if w <= ceil_div(columns, device.lanes)]
    return {"rows": heights, "vectors": widths}


def registers_needed(rows: int, vectors: int) -> int:
    """Count those of a tile's sums, and of one step's operands."""
    return rows * vectors + (vectors + 1 if rows > 1 else 2)


def fills_registers(
    rows: int, vectors: int, all_rows: int, columns: int, device: Cpu, spare: int = 0
) -> bool:
    """Tell whether a tile fits all but `spare` registers, and uses enough to be worth trying."""
    largest = min(all_rows, 8) * min(ceil_div(columns, device.lanes), 4)
    needed = registers_needed(rows, vectors) + spare
    return needed <= device.registers and rows * vectors >= _LEAST_FILL * min(
        device.registers, largest
    )


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def block_choices(tiles: int, threads: int) -> list[int]:
    """Return the numbers of blocks to cut `tiles` into that share out evenly among the threads."""
    counts = [*divisors(threads), *(threads * factor for factor in (2, 4, 7, 14, 28, 56, 112))]
    return [count for count in counts if count == 1 or count <= tiles]

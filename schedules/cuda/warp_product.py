"""How one warp multiplies tiles in shared memory: on the CUDA cores, or on tensor cores."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import isroutine

from fusetune.core.device import Gpu
from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.instructions import (
    WIDEST_BYTES,
    load_matrices,
    move,
    multiply_matrices,
    multiply_tf32,
    round_to_tf32,
)
from fusetune.schedules.cuda.staging import SharedTile
from fusetune.schedules.cuda.tensor import Run
from fusetune.schedules.cuda.threads import WARP, Place
from fusetune.tir.statements import Buffer, Index, registers, unrolled

Locate = Callable[[Index, Index], Place]
"""Finds an operand's element by (outer index within the warp's tile, depth)."""

_RUN = 4
"""The float32 elements of one 16-byte load."""
_UNROLLED_PRODUCTS = 512
"""A longer loop body would hide no more latency, and only compile more slowly."""
_FAST_TENSOR_CORES = (80, 90, 100, 103)
"""The data-centre architectures, whose tensor cores each do 256 products a cycle and not 128."""

_FAST_RATE, _USUAL_RATE = 256, 128
"""The multiply-adds of one tensor core in a cycle."""
_LOAD_BYTES = 256
"""What a warp's load of one run is charged in shared memory."""


@dataclass(frozen=True)
class WarpProduct(ABC):
    """A `rows` × `columns` tile of sums. Each row is held by `lanes_across` neighbouring lanes."""

    rows: int
    columns: int
    lanes_across: int

    @property
    def thread_rows(self) -> int:
        return self.rows * self.lanes_across // WARP

    @property
    def thread_columns(self) -> int:
        return self.columns // self.lanes_across

    @property
    def sums(self) -> int:
        return self.rows * self.columns // WARP

    @property
    @abstractmethod
    def run(self) -> int:
        """How many of a lane's columns are neighbours."""

    @abstractmethod
    def costs(self, gpu: Gpu) -> tuple[int, float, float]:
        """Return a lane's registers for operands, and the warp's cycles and bytes of shared memory
        for one element of depth.
        """

    @abstractmethod
    def shared_tile(self, side: int, outer: int, depth: int) -> SharedTile:
        """Return how the left (0) or right (1) operand must lie."""

    @abstractmethod
    def row(self, lane: Index, i: Index) -> Index:
        """Return where in the tile a lane's row number `i` is."""

    def additions(self, depth: int) -> int:
        """Return how many times a product of that depth rounds each sum."""
        return depth

    def column(self, lane: Index, j: Index) -> Index:
        return _interleaved(j, self.run, lane % self.lanes_across, self.lanes_across)

    @abstractmethod
    def index(self, i: Index, j: Index) -> Index:
        """Return where among its sums a lane keeps its row `i` and column `j`."""

    def reorder(self, column: Index) -> Index:
        """Return where the right tile keeps a column."""
        return column

    @abstractmethod
    def multiply(self, depth: int, lane: Index, sums: Buffer, left: Locate, right: Locate) -> None:
        """Add a product of that depth to `sums`."""

    @contextmanager
    def runs(self, lane: Index, sums: Buffer, i: Index) -> Iterator[tuple[Index, Run]]:
        """Loop over the runs of a lane's row `i`, giving the first column and the sums."""
        with unrolled(self.thread_columns // self.run) as number:
            first = number * self.run
            yield self.column(lane, first), lambda offset: sums[self.index(i, first + offset)]


def _interleaved(number: Index, run: int, place: Index, places: int) -> Index:
    return (number // run * places + place) * run + number % run


@dataclass(frozen=True)
class CoreProduct(WarpProduct):
    """In float32. Each lane has a tile of its own, in runs that interleave across the warp:

    for k: load the lane's values of both operands, and add their outer product to its sums
    """

    @property
    def run(self) -> int:
        return min(self.thread_columns, _RUN)

    def costs(self, gpu: Gpu) -> tuple[int, float, float]:
        rows, columns = self.thread_rows, self.thread_columns
        loads = rows / min(rows, _RUN) + columns / self.run
        # Up to sm_80, a scheduler has 16 float32 lanes, and loads issue between the products.
        cycles = 2 * self.sums if gpu.capability <= 80 else self.sums + loads
        return 2 * (rows + columns), cycles, _LOAD_BYTES * loads

    def shared_tile(self, side: int, outer: int, depth: int) -> SharedTile:
        return SharedTile(outer, depth, "float32", along_depth=False)

    def row(self, lane: Index, i: Index) -> Index:
        run, across = min(self.thread_rows, _RUN), self.lanes_across
        return _interleaved(i, run, lane // across, WARP // across)

    def index(self, i: Index, j: Index) -> Index:
        return i * self.thread_columns + j

    def multiply(self, depth: int, lane: Index, sums: Buffer, left: Locate, right: Locate) -> None:
        sides = (left, self.thread_rows, self.row), (right, self.thread_columns, self.column)
        span = min(depth, max(8, _UNROLLED_PRODUCTS // self.sums), 32)
        with threads.rolled(depth // span) as outer, unrolled(span) as inner:
            operands = []
            for tile, count, owned in sides:
                operands.append(registers(count))
                run = min(count, _RUN)
                with unrolled(count // run) as number:
                    source = tile(owned(lane, number * run), outer * span + inner)
                    move((operands[-1], number * run), source, run)
            with (
                unrolled(self.thread_rows) as i,
                unrolled(self.thread_columns) as j,
            ):
                at = self.index(i, j)
                threads.store(sums, at, operands[0][i] * operands[1][j] + sums[at])


@dataclass(frozen=True)
class TensorProduct(WarpProduct):
    """Operands in a `dtype` of 16 bits, and sums in float32, in fragments of 16×8:

    for 16 of the depth:
        load the fragments of both tiles, transposing a tile that does not lie `along_depth`
        for each fragment of sums: multiply

    Of a fragment's sums, lane 4r + q has rows r and r + 8, and columns 2q and 2q + 1. The columns
    of `joined` fragments interleave, so that a lane's are neighbours.
    """

    dtype: str
    along_depth: tuple[bool, bool]
    joined: int = 1

    @property
    def run(self) -> int:
        return 2 * self.joined

    def additions(self, depth: int) -> int:
        return depth // 16

    def costs(self, gpu: Gpu) -> tuple[int, float, float]:
        rate = _FAST_RATE if gpu.capability in _FAST_TENSOR_CORES else _USUAL_RATE
        edge = self.rows + self.columns
        return min(edge // 2, 64), self.rows * self.columns / rate, 2 * edge

    def shared_tile(self, side: int, outer: int, depth: int) -> SharedTile:
        return SharedTile(outer, depth, self.dtype, self.along_depth[side])

    def row(self, lane: Index, i: Index) -> Index:
        return i * 8 + lane // 4

    def index(self, i: Index, j: Index) -> Index:
        return (i // 2 * (self.columns // 8) + j // 2) * 4 + i % 2 * 2 + j % 2

    def reorder(self, column: Index) -> Index:
        if (run := self.run) == 2:
            return column
        group, quarter, fragment = column // (4 * run), column // run % 4, column % run // 2
        return group * 4 * run + fragment * 8 + quarter * 2 + column % 2

    def multiply(
        self, depth: int, lane: Index, sums: Buffer, left: Locate | Buffer, right: Locate
    ) -> None:
        """Write the class's nest. A left operand of 16 rows may be in registers already."""
        with unrolled(depth // 16) as k:
            own, start = (
                (self._fragments(0, left, lane, k), 0) if isroutine(left) else (left, 4 * k)
            )
            theirs = self._fragments(1, right, lane, k)
            with unrolled(self.rows // 16) as i, unrolled(self.columns // 8) as j:
                target = sums, self.index(2 * i, 2 * j)
                multiply_matrices(target, (own, start + i * 4), (theirs, j * 2), self.dtype)

    def _fragments(self, side: int, tile: Locate, lane: Index, k: Index) -> Buffer:
        """Each `ldmatrix` brings a 16×16 block, as four 8×8 matrices. These go down the rows first
        on the left, and along the depth first on the right, where they are two fragments.
        """
        line, odd, late = lane % 8, lane // 8 % 2 * 8, lane // 16 * 8
        count, outer, inner = (self.columns, late, odd) if side else (self.rows, odd, late)
        along_depth, fragments = self.along_depth[side], registers(count // 4, "uint32")
        at = (outer + line, inner) if along_depth else (outer, inner + line)
        with unrolled(count // 16) as block:
            source = tile(block * 16 + at[0], k * 16 + at[1])
            load_matrices((fragments, block * 4), source, transposed=not along_depth)
        return fragments


@dataclass(frozen=True)
class Tf32Product(TensorProduct):
    """The same with operands in float32, 8 of the depth at a time. Lane 4r + q holds depth q of
    line r, in each block of 8 lines by 4 of the depth.
    """

    def additions(self, depth: int) -> int:
        return depth // 8

    def costs(self, gpu: Gpu) -> tuple[int, float, float]:
        """A fragment has half the depth. Each of its registers takes an instruction to round."""
        registers, cycles, loaded = super().costs(gpu)
        return registers, 2 * cycles + (self.rows + self.columns) / WARP, 2 * loaded

    def shared_tile(self, side: int, outer: int, depth: int) -> SharedTile:
        """Across the depth, a warp reads 8 neighbours in each of 4 lines."""
        along_depth = self.along_depth[side]
        padding = WIDEST_BYTES * (1 if along_depth else 2)
        return SharedTile(outer, depth, self.dtype, along_depth, padding=padding)

    def multiply(
        self, depth: int, lane: Index, sums: Buffer, left: Locate | Buffer, right: Locate
    ) -> None:
        with unrolled(depth // 8) as k:
            own, theirs = (self._fragments(*each, lane, k) for each in enumerate((left, right)))
            with unrolled(self.rows // 16) as i, unrolled(self.columns // 8) as j:
                multiply_tf32((sums, self.index(2 * i, 2 * j)), (own, i * 4), (theirs, j * 2))

    def _fragments(self, side: int, tile: Locate, lane: Index, k: Index) -> Buffer:
        """Four blocks come at once, in the order of the other product's matrices."""
        count = self.columns if side else self.rows
        fragments = registers(count // 4, "uint32")

        def source(block: Index, part: Index, line: Index, depth: Index) -> Place:
            outer, inner = (part // 2, part % 2) if side else (part % 2, part // 2)
            return tile(block * 16 + outer * 8 + line, k * 8 + inner * 4 + depth)

        with unrolled(count // 16) as block:
            if self.along_depth[side]:
                lines = source(block, lane // 8, lane % 8, 0)
                load_matrices((fragments, block * 4), lines, transposed=False)
            with unrolled(4) as part:
                own = fragments, block * 4 + part
                if not self.along_depth[side]:
                    move(own, source(block, part, lane // 4, lane % 4), 1)
                round_to_tf32(own)
        return fragments

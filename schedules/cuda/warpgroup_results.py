"""The end of a tile of `WarpgroupGemm`: adding up a cluster's parts, and writing the results."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from fusetune.core.size import gcd
from fusetune.schedules.cuda import hopper, threads
from fusetune.schedules.cuda.swizzle import ELEMENT_BYTES
from fusetune.schedules.cuda.tensor import Writer
from fusetune.schedules.cuda.threads import WARP, Place
from fusetune.schedules.cuda.warpgroup_plan import Plan
from fusetune.schedules.cuda.warpgroup_product import WARPGROUP
from fusetune.tir.statements import Buffer, Index, let, registers, unrolled, when

_WIDEST_FLOATS = 4
_BATCH_SUMS = 32
"""The extras of more would not fit the registers beside a large tile."""


@dataclass(frozen=True)
class _Run:
    """Neighbouring columns that a lane holds. `number` counts the runs of the block's warps."""

    number: Index
    row: Index
    column: Index
    i: Index
    j: Index


class Results:
    """One thread's `sums` of the tile at `origin`: (batch, first row, first column)."""

    def __init__(
        self, plan: Plan, sums: Buffer, origin: tuple[Index, Index, Index], thread: Index
    ) -> None:
        self._plan, self._sums, self._thread = plan, sums, thread
        self._batch, top, self._first = origin
        self._across = plan.warps.thread_columns // plan.warps.run
        self._top = let(top + thread // WARPGROUP * (plan.left.tile.outer // plan.groups))

    def write(self, writer: Writer) -> None:
        """No load can pass a store, so a batch's epilogues come first, and their loads overlap."""
        warps, product = self._plan.warps, self._plan.product
        together = gcd(self._across, max(1, _BATCH_SUMS // (warps.thread_rows * warps.run)))
        with unrolled(self._across // together) as batch:
            with self._runs(together, batch) as run:
                self._finish(writer, run)
            with self._runs(together, batch) as run, self._pieces(run) as (at, size):
                place = product.written([self._batch, run.row, run.column + at])
                writer.store(place, size, lambda c: self._sums[self._index(run, at + c)])

    def _finish(self, writer: Writer, run: _Run) -> None:
        """Replace the sums by results. Beyond the matrix its edge is read, with no branch."""
        plan, product = self._plan, self._plan.product
        size = gcd(plan.warps.run, product.columns)
        with unrolled(plan.warps.run // size) as piece:
            row, column, at = run.row, run.column + piece * size, piece * size
            if product.rows % plan.left.tile.outer:
                row = tirx.min(row, product.rows - 1)
            if product.columns % plan.right.tile.outer:
                column = tirx.min(column, product.columns - size)
            place = product.written([self._batch, let(row), let(column)])
            results = writer.finish(place, size, lambda c: self._sums[self._index(run, at + c)])
            with unrolled(writer.results(size)) as c:
                threads.store(self._sums, self._index(run, at + c), results(c))

    def add_and_write(self, writer: Writer, rank: Index, parts: Place) -> None:
        """Each run has one owner in the cluster. Every block sends it its part, and it adds them in
        the order of the ranks, so that results never vary.
        """
        split, length = self._plan.split, self._plan.warps.run
        width = min(length, _WIDEST_FLOATS)

        def part(run: _Run, sender: Index, vector: Index) -> Place:
            slot = run.number // split * split + sender
            floats = (slot * length + vector * width) * WARP + self._thread % WARP * width
            return parts[0], parts[1] + floats * (4 // ELEMENT_BYTES)

        hopper.await_cluster()
        with self._runs(self._across) as run, unrolled(length // width) as vector:
            held = registers(width)
            with unrolled(width) as c:
                threads.store(held, c, self._sums[self._index(run, vector * width + c)])
            hopper.send(run.number % split, part(run, rank, vector), (held, 0), width)
        hopper.cluster_barrier()
        with self._runs(self._across) as run, when(run.number % split == rank):
            total = threads.filled(length, 0.0)
            with unrolled(split) as sender, unrolled(length // width) as vector:
                held = registers(width)
                hopper.receive((held, 0), part(run, sender, vector), width)
                with unrolled(width) as c:
                    threads.store(total, vector * width + c, total[vector * width + c] + held[c])
            with self._pieces(run) as (at, size):
                place = [self._batch, run.row, run.column + at]
                self._plan.product.write(writer, place, size, lambda c: total[at + c])

    @contextmanager
    def _runs(self, count: int, batch: Index = 0) -> Iterator[_Run]:
        """Loop over the lane's rows, and in each over that batch of `count` runs."""
        warps, lane = self._plan.warps, self._thread % WARPGROUP
        with unrolled(warps.thread_rows) as i, unrolled(count) as inside:
            j = batch * count + inside
            number = let((self._thread // WARP * warps.thread_rows + i) * self._across + j)
            row, column = warps.row(lane, i), warps.column(lane, j * warps.run)
            yield _Run(number, let(self._top + row), let(self._first + column), i, j * warps.run)

    @contextmanager
    def _pieces(self, run: _Run) -> Iterator[tuple[Index, int]]:
        """Give the place in the run, and the size, of each piece that lies inside the matrix."""
        plan, product = self._plan, self._plan.product
        with threads.provided(threads.below(run.row, product.rows, plan.left.tile.outer)):
            with threads.pieces(run.column, plan.warps.run, product.columns) as piece:
                yield piece

    def _index(self, run: _Run, offset: Index) -> Index:
        return self._plan.warps.index(run.i, run.j + offset)

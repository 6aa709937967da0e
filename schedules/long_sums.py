"""Sums that stay exact at any length, on any device.

An addition rounds to the size of the sum so far, so a plain chain of a million terms can be a
percent off. A long sum is therefore taken in blocks:

for block:
    for step of the block: recent += its terms
    total += recent, and recent keeps what that addition rounded away
recent += total

This is Kahan's summation with one correction for each block. A short sum stays a plain loop.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from math import inf
from typing import Self

from tvm import tirx

from fusetune.core.size import live, most
from fusetune.schedules.elementwise import Functions
from fusetune.schedules.online_softmax import raise_peak
from fusetune.tir.statements import Buffer, Expr, Index, Loop, ceil_div, let
from fusetune.tir.vectors import lanes_of, splat

ROW_CHAIN = 64
"""The most additions in a block of a reduction or a pool, which torch sums pairwise."""
PRODUCT_CHAIN = 1024
"""The same for a product. BLAS has blocks of this order, and a carry costs under 1% of one."""
CHUNK_CHAIN = 256
"""The same for attention, in which each addition is a whole chunk of keys."""


def rounded_away(recent: Expr, before: Expr, after: Expr) -> Expr:
    """Return the part of `recent` that `after = before + recent` lost. An infinity lost none."""
    dtype, lanes = str(after.ty.dtype).partition("x")[0], lanes_of(after)
    zero, infinity = (splat(tirx.const(each, dtype), lanes) for each in (0.0, inf))
    return tirx.Select(tirx.abs(after) < infinity, recent - (after - before), zero)


@dataclass(frozen=True)
class Cell:
    """So many `lanes` of recent sums `at` a place in a buffer, and their total's `slot`.

    An online softmax's sums are relative to their row's `peak`, which rises on the way.
    """

    buffer: Buffer
    at: Index
    slot: Index
    lanes: int = 1
    peak: Expr = None


class LongSums(ABC):
    """A context in which each of the `cells` takes up to so many `additions`, in its own loops.

    Their slots are below `size`. Cells with peaks need the softmax's `functions`.
    """

    def __init__(
        self,
        cells: Callable[[], Iterator[Cell]],
        size: Index,
        additions: Index,
        chain: int,
        functions: Functions | None = None,
        dtype: str = "float32",
    ) -> None:
        self._dtype = dtype
        self._cells, self._size, self._chain, self._functions = cells, size, chain, functions
        self.is_long, self._carries = most(additions) > chain, 0

    @abstractmethod
    def _allocate(self, size: Index) -> tuple[Buffer, Index]:
        """Return room that takes no registers from the recent sums, and where it starts."""

    @abstractmethod
    def _load(self, buffer: Buffer, at: Index, lanes: int) -> Expr: ...

    @abstractmethod
    def _store(self, buffer: Buffer, at: Index, value: Expr) -> None: ...

    @abstractmethod
    def _keep(self, value: Expr) -> Expr: ...

    @abstractmethod
    def _serial(self, count: Index) -> AbstractContextManager[Index]: ...

    def __enter__(self) -> Self:
        if self.is_long:
            self._totals, self._first = self._allocate(self._size * (1 + bool(self._functions)))
            for cell in self._cells():
                zeros = splat(tirx.FloatImm(self._dtype, 0), cell.lanes)
                self._put(cell, zeros, splat(-inf, cell.lanes))
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self.is_long and error is None:
            for cell in self._cells():
                recent = self._load(cell.buffer, cell.at, cell.lanes)
                self._store(cell.buffer, cell.at, self._total(cell) + recent)

    @contextmanager
    def loop(
        self, count: Index, each: Index = 1, *, longest: Index = None, kind: Loop | None = None
    ) -> Iterator[Index]:
        """Loop over steps of `each` additions. A `count` in TIR needs the `longest` it may be.

        Such loops may nest. `kind` writes a loop of another kind than the device's usual one.
        """
        kind, longest = kind or self._serial, count if longest is None else longest
        if not self.is_long or (steps := most(longest)) * most(each) <= self._chain:
            with kind(count) as step:
                yield step
            return
        period = ceil_div(steps, ceil_div(steps, max(1, self._chain // most(each))))
        with self._serial(ceil_div(count, period)) as block:
            first, carries = let(block * period), self._carries
            is_even = isinstance(count, int) and count % period == 0
            with kind(period if is_even else let(tirx.min(live(count) - first, period))) as step:
                yield let(first + step)
            if self._carries == carries:
                self.carry()

    def carry(self) -> None:
        """End a block."""
        self._carries += 1
        for cell in self._cells():
            recent = self._keep(self._load(cell.buffer, cell.at, cell.lanes))
            before = self._keep(self._total(cell))
            after = self._keep(before + recent)
            self._put(cell, after, cell.peak)
            self._store(cell.buffer, cell.at, rounded_away(recent, before, after))

    def _put(self, cell: Cell, total: Expr, peak: Expr) -> None:
        self._store(self._totals, self._first + cell.slot, total)
        if self._functions:
            self._store(self._totals, self._first + self._size + cell.slot, peak)

    def _total(self, cell: Cell) -> Expr:
        """Return a cell's total, relative to the peak that it has now."""
        total = self._load(self._totals, self._first + cell.slot, cell.lanes)
        if not self._functions:
            return total
        earlier = self._load(self._totals, self._first + self._size + cell.slot, cell.lanes)
        return total * raise_peak(earlier, cell.peak, self._keep, self._functions)[2]

"""Long sums of vectors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager

from fusetune.schedules.cpu import loops
from fusetune.schedules.long_sums import Cell, LongSums
from fusetune.tir.statements import Buffer, Expr, Index, serial, unrolled
from fusetune.tir.vectors import lanes_of

_MOST_ON_STACK = 4096


class VectorSums(LongSums):
    def _allocate(self, size: Index) -> tuple[Buffer, Index]:
        is_small = isinstance(size, int) and size <= _MOST_ON_STACK
        return (
            loops.stack(size, self._dtype) if is_small else (loops.workspace(size, self._dtype), 0)
        )

    def _load(self, buffer: Buffer, at: Index, lanes: int) -> Expr:
        return loops.load(buffer, at, lanes)

    def _store(self, buffer: Buffer, at: Index, value: Expr) -> None:
        loops.store(buffer, at, value, lanes_of(value))

    def _keep(self, value: Expr) -> Expr:
        return loops.keep(value)

    def _serial(self, count: Index) -> AbstractContextManager[Index]:
        return serial(count)


def in_registers(sums: Buffer, lanes: int, additions: Index, chain: int) -> VectorSums:
    """Return the context for a whole array of `registers`, in vectors of `lanes`."""
    size = int(sums.ty.shape[0])

    def cells() -> Iterator[Cell]:
        with unrolled(size // lanes) as vector:
            yield Cell(sums, vector * lanes, vector * lanes, lanes)

    return VectorSums(cells, size, additions, chain)

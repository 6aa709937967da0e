"""Long sums of one thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Self

from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.device_functions import value
from fusetune.schedules.elementwise import Functions
from fusetune.schedules.long_sums import PRODUCT_CHAIN, Cell, LongSums
from fusetune.tir.statements import Buffer, Expr, Index, registers, serial, unrolled

_MOST_IN_REGISTERS = 8


class ThreadSums(LongSums):
    @classmethod
    def of(cls, sums: Buffer, additions: Index, chain: int) -> Self:
        """Return the context for a whole array of `registers`."""
        return cls.of_all([sums], additions, chain)

    @classmethod
    def of_all(cls, arrays: Sequence[Buffer], additions: Index, chain: int) -> Self:
        return cls(partial(_cells, arrays), sum(map(_size, arrays)), additions, chain)

    @classmethod
    def of_softmax(
        cls,
        sums: Buffer,
        rows: tuple[Buffer, Buffer],
        index: Callable[[Index, Index], Index],
        additions: Index,
        functions: Functions,
    ) -> Self:
        """`rows` has each row's total and its peak. `index` finds a row's column in the `sums`."""
        totals, peaks = rows

        def cells() -> Iterator[Cell]:
            with unrolled(_size(peaks)) as row:
                yield Cell(totals, row, _size(sums) + row, peak=peaks[row])
                with unrolled(_size(sums) // _size(peaks)) as column:
                    yield Cell(sums, index(row, column), index(row, column), peak=peaks[row])

        return cls(cells, _size(sums) + _size(totals), additions, PRODUCT_CHAIN, functions)

    def _allocate(self, size: Index) -> tuple[Buffer, Index]:
        return registers(size), 0

    def _load(self, buffer: Buffer, at: Index, lanes: int) -> Expr:
        """A volatile load keeps many totals in local memory, so that nothing else has to spill."""
        if buffer is not self._totals or self._size <= _MOST_IN_REGISTERS:
            return buffer[at]
        body = ["return *(const volatile float*)total;"]
        return value("float32", "load_total", "const float* total", body, (buffer, at))

    def _store(self, buffer: Buffer, at: Index, value: Expr) -> None:
        threads.store(buffer, at, value)

    def _keep(self, value: Expr) -> Expr:
        return threads.keep(value)

    def _serial(self, count: Index) -> AbstractContextManager[Index]:
        return serial(count)


def _size(array: Buffer) -> int:
    return int(array.ty.shape[0])


def _cells(arrays: Sequence[Buffer]) -> Iterator[Cell]:
    for position, sums in enumerate(arrays):
        with unrolled(_size(sums)) as at:
            yield Cell(sums, at, sum(map(_size, arrays[:position])) + at)

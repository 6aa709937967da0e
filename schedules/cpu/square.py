"""Transposing in registers, which takes a few instructions a vector and not one an element."""

from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx

from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.loops import Tensor
from fusetune.tir.statements import Expr, Index, registers, serial, unrolled
from fusetune.tir.vectors import converted


class Square:
    """As many vectors as each has lanes. What is not `put` is zero."""

    def __init__(self, lanes: int, dtype: str = "float32") -> None:
        self._lanes, self._dtype, self._cells = lanes, dtype, registers(lanes * lanes, dtype)
        with unrolled(lanes) as row:
            self.put(row, loops.splat(tirx.const(0, dtype), lanes))

    def get(self, row: Index) -> Expr:
        return loops.load(self._cells, row * self._lanes, self._lanes)

    def put(self, row: Index, vector: Expr) -> None:
        lanes = vector.ty.dtype.lanes
        loops.store(self._cells, row * self._lanes, converted(vector, self._dtype), lanes)

    def transpose(self) -> None:
        """Swap the two off-diagonal quarters of each block, for blocks of every size."""
        lanes, half = self._lanes, self._lanes
        while half := half // 2:
            upper = [i + (lanes - half if i & half else 0) for i in range(lanes)]
            with unrolled(lanes // half // 2) as block, unrolled(half) as offset:
                rows = [(2 * block + side) * half + offset for side in (0, 1)]
                pair = [loops.keep(self.get(row)) for row in rows]
                for row, shift in zip(rows, (0, half), strict=True):
                    self.put(row, tirx.Shuffle(pair, [i + shift for i in upper]))


def turned(source: Tensor, lanes: int) -> Tensor | None:
    """Return a matrix with its axes swapped, if only then its vectors are plain."""
    swapped = replace(source, view=source.view.permute([1, 0]), grain=lanes)
    is_long = isinstance(length := source.view.shape[0], int) and 2 * length >= lanes
    return (
        swapped if is_long and swapped.has_plain_vectors and not source.has_plain_vectors else None
    )


def columns(source: Tensor, first: Index, count: int, lanes: int) -> Iterator[tuple[Index, Expr]]:
    """Loop over the first axis of [element, row], giving each element of `count` rows."""
    length, rows = source.view.shape[0], turned(source, lanes)
    if rows is None or count != lanes:
        with serial(length) as index:
            yield index, source.load([index, first], count)
        return
    for start, size in loops.tiles(length, lanes):
        square = Square(lanes)
        with unrolled(lanes) as row:
            square.put(row, rows.load([first + row, start], size))
        square.transpose()
        with unrolled(size) as column:
            yield start + column, square.get(column)

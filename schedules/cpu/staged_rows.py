"""A task's own copy of the rows that it multiplies by a packed matrix.

They are normalised, if there is a norm, and filled up with zeros to whole blocks. Before integer
weights they are rounded to int16, with a scale for each chunk of a row. That scale keeps every sum
of the chunk within 32 bits.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from fusetune.core.words import BLOCK, GROUP, INT4_ZERO
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.bfloat16 import narrowed
from fusetune.schedules.cpu.long_sums import in_registers
from fusetune.schedules.cpu.loops import LINE, Tensor
from fusetune.schedules.cpu.writer import FUNCTIONS
from fusetune.schedules.long_sums import ROW_CHAIN
from fusetune.schedules.packed import PackedProduct
from fusetune.schedules.row_operators import PEAK, SUM, Reducer
from fusetune.schedules.words import bits_as
from fusetune.tir.statements import Buffer, Expr, Index, let, serial
from fusetune.tir.vectors import converted

_INT16_PEAK = 32767
_SUM_PEAK = 0.99 * 2**31
"""The rest leaves room for the roundings."""
_LEAST_SCALE = float(np.finfo(np.float32).tiny)


class StagedRows:
    """`shape` counts the rows and their chunks. A `dtype` of uint16 holds bfloat16.

    With `offsets`, it also holds for each group what undoes the 8 that is added to an int4.
    """

    def __init__(
        self,
        product: PackedProduct,
        shape: tuple[Index, int],
        lanes: int,
        dtype: str,
        offsets: bool,
    ) -> None:
        (rows, chunks), self._is_wide = shape, dtype == "float32"
        self._product, self._chunks, self._lanes = product, chunks, lanes
        self._length, self._is_integer = product.blocks * BLOCK, product.form.peak > 0
        # An odd number of cache lines from row to row reaches every set of the cache.
        self._pitch = self._length + LINE * (2 - self._is_wide)
        self._values = loops.workspace(rows * self._pitch, dtype)
        self._floats = self._values if self._is_wide else loops.workspace(self._length)
        self._scales = loops.workspace(rows * chunks) if self._is_integer else None
        self._offsets = loops.workspace(rows * self._length // GROUP, "int32") if offsets else None

    def blocks_of(self, chunk: Index) -> tuple[Index, Index]:
        return loops.share(chunk, self._chunks, self._product.blocks)

    def read(self, row: Index, depth: Index) -> Expr:
        """Return a vector that repeats one float, or a pair of 16 bits."""
        at = row * self._pitch + depth
        if self._is_wide:
            return loops.splat(loops.load(self._values, at), self._lanes)
        return loops.splat(bits_as(loops.load(self._values, at, 2), "int32"), self._lanes)

    def scale(self, row: Index, chunk: Index) -> Expr:
        return loops.splat(loops.load(self._scales, row * self._chunks + chunk), self._lanes)

    def offset(self, row: Index, group: Index) -> Expr:
        at = row * (self._length // GROUP) + group
        return loops.splat(loops.load(self._offsets, at), self._lanes)

    def fill(self, row: Index, left: Tensor, source_row: Index, norm: Sequence[Tensor]) -> None:
        """`norm` has the gain and any shift."""
        depth, start = self._product.depth, let(row * self._pitch) if self._is_wide else 0
        for at, count in loops.tiles(depth, self._lanes):
            loops.store(self._floats, start + at, left.load([source_row, at], count), count)
        for at, count in loops.tiles(self._length - depth, self._lanes):
            loops.store(self._floats, start + depth + at, loops.splat(0.0, count), count)
        if self._product.norm:
            self._normalise(start, norm)
        if self._is_integer:
            with serial(self._chunks) as chunk:
                self._round(row, chunk)
        elif not self._is_wide:
            for at, count in loops.tiles(self._length, self._lanes):
                rounded = narrowed(loops.load(self._floats, at, count))
                loops.store(self._values, row * self._pitch + at, rounded, count)

    def _normalise(self, start: Index, weights: Sequence[Tensor]) -> None:
        depth, floats = self._product.depth, self._floats

        def reduce(reducer: Reducer, term: Callable[[Expr], Expr]) -> Expr:
            return self._reduced(reducer, term, floats, start, depth)

        assert self._product.norm is not None
        result = self._product.norm.emit(reduce, loops.keep, FUNCTIONS)
        for at, count in loops.tiles(depth, self._lanes):
            own = (each.load([at], count) for each in weights)
            loops.store(
                floats, start + at, result(loops.load(floats, start + at, count), *own), count
            )

    def _round(self, row: Index, chunk: Index) -> None:
        """An element that is not finite makes the scale so too."""
        first, end = self.blocks_of(chunk)
        start, width = let(first * BLOCK), loops.ABREAST * self._lanes
        peaks, totals = (loops.filled(0.0, width) for _ in range(2))
        with serial(first * (BLOCK // width), end * (BLOCK // width)) as number:
            sizes = loops.keep(tirx.abs(loops.load(self._floats, number * width, width)))
            for cell, reducer in ((peaks, PEAK), (totals, SUM)):
                loops.store(cell, 0, reducer.combine(loops.load(cell, 0, width), sizes), width)
        peak = loops.folded(loops.load(peaks, 0, width), PEAK.combine) / _INT16_PEAK
        total = loops.folded(loops.load(totals, 0, width), SUM.combine)
        bound = loops.keep(total * (self._product.form.peak / _SUM_PEAK))
        scale = loops.keep(PEAK.combine(bound, loops.keep(peak + _LEAST_SCALE)))
        loops.store(self._scales, row * self._chunks + chunk, scale)
        inverse = loops.keep(loops.splat(1.0 / scale, GROUP))
        with serial((end - first) * (BLOCK // GROUP)) as group:
            at = let(start + group * GROUP)
            steps = FUNCTIONS.round(loops.load(self._floats, at, GROUP) * inverse)
            integers = loops.keep(converted(steps, "int32"))
            loops.store(self._values, row * self._pitch + at, converted(integers, "int16"), GROUP)
            if self._offsets is not None:
                offset = loops.folded(integers, operator.add) * -INT4_ZERO
                loops.store(self._offsets, (row * self._length + at) // GROUP, offset)

    def _reduced(
        self, reducer: Reducer, term: Callable[[Expr], Expr], row: Buffer, start: Index, length: int
    ) -> Expr:
        width = loops.ABREAST * self._lanes
        totals = loops.filled(reducer.identity, width)
        with in_registers(totals, width, reducer.additions(length // width), ROW_CHAIN) as summing:
            for at, count in loops.tiles(length, width, summing.loop):
                new = loops.keep(term(loops.load(row, start + at, count)))
                loops.store(totals, 0, reducer.combine(loops.load(totals, 0, count), new), count)
        return loops.folded(loops.load(totals, 0, width), reducer.combine)

"""Depthwise convolution of 8-bit integers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

from numpy.typing import NDArray
from tvm import tirx

from fusetune.core import families
from fusetune.core.device import Cpu
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.dots import Dot, dot_for
from fusetune.schedules.cpu.integer_tile import WORD, IntegerTile, as_words, pack_runs
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.window import Run, Window
from fusetune.schedules.template import Knobs, Space
from fusetune.schedules.windows import is_depthwise, pack_filters
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    ceil_div,
    integer,
    let,
    parameter,
    unravel,
    unrolled,
)
from fusetune.tir.vectors import lanes_of


class IntegerDepthwise(Window):
    """Window's nest, in which a lane's word holds one channel from several lines of the window:

    for each group of as many lines as a word holds:
        for column that the run's windows cover:
            weave the lines into words, with the zero point for what lies outside the image
            for pixel and tap that meet there: sums[pixel] += words · weights[tap]

    So a window of 3×3 takes three instructions for each vector of results.
    """

    name = "cpu.integer_depthwise"
    revision = 1
    computes = (families.IntegerConv,)

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        return is_depthwise(workload)

    @cached_property
    def _dot(self) -> Dot:
        return dot_for(self.workload, self.device)

    @property
    def _lines(self) -> int:
        return prod(self._taps[:-1])

    @property
    def _groups(self) -> int:
        return ceil_div(self._lines, self._dot.depth)

    @property
    def _width(self) -> int:
        """The weights are one panel of [tap along the line, group of lines, channel]."""
        return ceil_div(self.workload.output.shape[1], self.lanes) * self.lanes

    @property
    def _panel_size(self) -> int:
        return self._taps[-1] * self._groups * self._width * self._dot.depth

    def define_space(self) -> Space:
        space = super().define_space()
        return replace(space, choices={**space.choices, "dot": [self._dot.number]})

    def pack(self, knobs: Knobs, position: int, buffer: NDArray[Any]) -> NDArray[Any]:
        if position != 1:
            return buffer
        filters = pack_filters(self.workload, buffer).reshape(1, self._lines, self._taps[-1], -1)
        return pack_runs(filters.swapaxes(1, 2), self._dot.depth, self._width)

    def packing(self, knobs: Knobs) -> Hashable:
        return self.name, knobs["dot"]

    def declare_weights(self) -> list[Buffer]:
        zero, size = self.workload.operands[2], self._panel_size + WORD * self._width
        return [parameter(size, "int8"), parameter(zero.size, zero.dtype)]

    def emit_sums(
        self, image: Tensor, weights: Sequence[Buffer], run: Run, first: Index, size: int
    ) -> IntegerTile:
        (packed, point), dot, last = weights, self._dot, self._axes[-1]
        vectors, count = ceil_div(size, self.lanes), min(size, self.lanes)
        zero = let(loops.load(point, self.workload.operands[2].view.offset))
        shape, totals = (run.count, vectors, self.lanes), self._panel_size + WORD * first
        sums = IntegerTile(shape, dot, packed, totals, dot.as_left(zero))
        meetings: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(run.count):
            for tap in range(last.taps):
                meetings.setdefault(last.point(pixel, tap), []).append((pixel, tap))

        for line, used in loops.tiles(self._lines, dot.depth):
            lines = [self._find_line(run, line + place) for place in range(used)]
            for distance, pairs in sorted(meetings.items()):
                column, flags = let(run.first * last.stride + distance), [on for _, on in lines]
                if not run.is_inside:
                    flags = [
                        tirx.And(each, loops.within([column], [last.length])) for each in flags
                    ]
                    column = let(_clamped(column, last.length))
                with unrolled(vectors) as vector:
                    channel = first + vector * self.lanes
                    loaded = [image.load([*at, column, channel], count) for at, _ in lines]
                    words = let(as_words(dot.as_left(self._woven(loaded, flags, zero))))
                    for pixel, tap in pairs:
                        step = tap * self._groups + line // dot.depth
                        start = (step * self._width + channel) * dot.depth
                        sums.add(pixel, vector, words, packed, start)
        return sums

    def _find_line(self, run: Run, line: Index) -> tuple[list[Index], Expr]:
        """Return the nearest line of the image to one of the window, and whether it is that one."""
        (number, *pixel), outer = run.line, self._axes[:-1]
        taps, lengths = unravel(integer(line), self._taps[:-1]), [a.length for a in outer]
        point = [let(axis.point(p, t)) for axis, p, t in zip(outer, pixel, taps, strict=True)]
        nearest = [number, *(let(each) for each in map(_clamped, point, lengths))]
        return nearest, let(loops.within(point, lengths)) if outer else tirx.const(True)

    def _woven(self, lines: Sequence[Expr], flags: Sequence[Expr], zero: Expr) -> Expr:
        """Each line is spread over the words, and blended into its place if its flag is set.

        AVX-512 does both in one instruction. Lanes past the last channel repeat the others.
        """
        depth, count = self._dot.depth, lanes_of(lines[0])
        size = self.lanes * depth
        order = [place // depth % count for place in range(size)]
        places = loops.joined(
            [tirx.Ramp(tirx.const(0, "int8"), tirx.const(1, "int8"), depth)] * self.lanes
        )
        woven = loops.splat(zero, size)
        for place, (line, flag) in enumerate(zip(lines, flags, strict=True)):
            own = tirx.Select(flag, tirx.const(place, "int8"), tirx.const(depth, "int8"))
            # TVM wants as many elements to choose from as are chosen.
            spread = tirx.Shuffle([line] * ceil_div(size, count), order)
            woven = let(tirx.Select(tirx.EQ(places, loops.splat(own, size)), spread, woven))
        return woven


def _clamped(index: Index, length: int) -> Expr:
    return tirx.max(loops.smaller(index, length - 1), 0)

"""Matmuls and direct convolutions in int16, which is as fast as bfloat16 and far more exact."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import tirx
from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Cpu
from fusetune.core.precision import SHORTS
from fusetune.core.shorts import LONGEST_SUM, as_shorts, column_scales, gains_of
from fusetune.core.view import Axis, View, axis_length
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import costs, loops
from fusetune.schedules.cpu.dots import pairs_of_int16
from fusetune.schedules.cpu.gemm import Arithmetic
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.pairs import ShortTile, nearest_shorts, paired, row_scale
from fusetune.schedules.cpu.register_tile import RegisterTile, pack_panels
from fusetune.schedules.cpu.word_gemm import WordConv, WordGemm, WordMatmul
from fusetune.schedules.template import Estimate, Knobs, Space
from fusetune.schedules.words import bits_as
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    ceil_div,
    define,
    integer,
    let,
    parameter,
    serial,
    unrolled,
)
from fusetune.tir.vectors import converted

_FEWEST_CHANNELS = 16
_SCALE = 2
"""The int16 that a pixel's scale takes, after its channels."""
_FOLDING_CYCLES = 1.2
"""For each vector of sums and each pixel of a window."""


class _ScaledTile(RegisterTile):
    """Sums in floats. Each pixel's products are added up in int32, and then take its scale."""

    def __init__(self, shape: tuple[int, int], device: Cpu, channels: int, scales: Index) -> None:
        super().__init__(*shape, device.lanes)
        self._device, self._channels, self._scales = device, channels, scales

    def accumulate(
        self,
        left: Buffer,
        row_starts: Sequence[Index],
        depth: Axis,
        panel: Buffer,
        *place: Index,
        **options: Any,
    ) -> None:
        integers, pitch = ShortTile(self.rows, self.vectors, self._device), self._channels + _SCALE
        is_one_pixel = axis_length(depth) <= self._channels // 2

        def fold(offset: Index) -> None:
            for row, start in enumerate(row_starts):
                at = tirx.truncdiv(integer(start + offset), pitch) * pitch + self._channels
                scale = bits_as(loops.load(left, at, _SCALE), "float32")
                scale = let(loops.splat(scale, self.lanes))
                with unrolled(self.vectors) as vector:
                    own = converted(integers.get(row, vector), "float32") * scale
                    self.put(row, vector, own if is_one_pixel else own + self.get(row, vector))
                    integers.put(row, vector, loops.splat(tirx.const(0, "int32"), self.lanes))

        integers.needed = self.needed
        integers.accumulate(left, row_starts, depth, panel, *place, after_run=fold, **options)
        for row, vector in self.cells():
            scales = loops.load(panel, self._scales + vector * self.lanes, self.lanes)
            self.put(row, vector, self.get(row, vector) * scales)


class ShortGemm(WordGemm):
    """Each staged pixel, or row of a matmul, has a scale of its own, as in `fusetune.core.shorts`.

    After the panels come each column's scale, and then each channel's gain.
    """

    rounds_operands = True
    _left_dtype = "int16"
    _operand_bytes = (2, 2)
    _staged_per_cycle = 3
    _is_staged = True
    _spare_channels = _SCALE

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        weights = workload.operands[1]
        return workload.precision == SHORTS and weights.constant and weights.dtype == "float32"

    @staticmethod
    def _takes(channels: int) -> bool:
        return channels % 2 == 0 and _FEWEST_CHANNELS <= channels <= LONGEST_SUM

    @cached_property
    def arithmetic(self) -> Arithmetic:
        dot = pairs_of_int16(self.device)
        return Arithmetic(products=2, slowdown=dot.slowdown, spare=dot.spare)

    def define_space(self) -> Space:
        """Gemm's knobs, and whether the device has `dots`."""
        space, dots = super().define_space(), int(self.device.has_dot_products)
        return replace(space, choices={**space.choices, "dots": [dots]})

    def estimate(self, knobs: Knobs) -> Estimate:
        (_, rows, depth, columns), own = self.size, super().estimate(knobs)
        folds = rows * ceil_div(columns, self.device.lanes) * depth // self._words[0]
        folding = costs.seconds(_FOLDING_CYCLES * folds, self.device, 0)
        return replace(own, seconds=own.seconds + folding)

    def peak_flops(self, knobs: Knobs) -> float:
        return 2 * super().peak_flops(knobs)

    def pack(self, knobs: Knobs, position: int, buffer: NDArray[Any]) -> NDArray[Any]:
        if position != 1:
            return buffer
        columns, width = self.right.shape[2], knobs["vectors"] * self.device.lanes
        taps = self.right.gather(buffer).reshape(-1, self._run, columns)
        gains = np.sqrt(gains_of(taps[None]))
        evened = taps / gains[:, None]
        scales = column_scales(evened).max(0)
        words = paired(as_shorts(evened, scales)).reshape(-1, columns)
        return np.concatenate([*(pack_panels(x, width).ravel() for x in (words, scales)), gains])

    def _round_line(
        self, gains: Tensor, source: Tensor, line: list[Index], staged: Buffer, start: Index
    ) -> None:
        (*_, pixels, channels), lanes = source.view.shape, self.device.lanes
        with serial(pixels) as pixel:

            def evened(channel: Index, count: int) -> Expr:
                values = source.load([*line, pixel, channel], count)
                return loops.keep(values * gains.load([channel], count))

            width = loops.ABREAST * lanes
            squares, first = loops.filled(0.0, width), let(start + pixel * (channels + _SCALE))
            for channel, count in loops.wide_tiles(channels, lanes, loops.ABREAST):
                own = evened(channel, count)
                loops.store(squares, 0, own * own + loops.load(squares, 0, count), count)
            scale = row_scale(loops.folded(loops.load(squares, 0, width), operator.add))
            inverse = loops.keep(1.0 / scale)
            for channel, count in loops.tiles(channels, 2 * lanes):
                steps = evened(channel, count) * loops.splat(inverse, count)
                loops.store(staged, first + channel, nearest_shorts(steps), count)
            loops.store(staged, first + channels, bits_as(scale, "int16"), _SCALE)

    def emit(self, knobs: Knobs) -> PrimFunc:
        scales, width = self.packed_size(knobs), knobs["vectors"] * self.device.lanes
        gains = View.dense([self._run]).shifted(scales + ceil_div(self.size[3], width) * width)
        zero = tirx.const(0, self._left_dtype)

        def new_tile(rows: int, vectors: int, first: tuple[Index, Index, Index]) -> _ScaledTile:
            tile = _ScaledTile((rows, vectors), self.device, self._run, scales + first[2])
            tile.needed = self._needed(first[1], rows, zero) if knobs["chunks"] == 1 else None
            return tile

        def body() -> None:
            source = loops.declare(self.workload.operands[0], self._source)
            packed, writer = parameter(gains.offset + self._run), self._declare_writer()
            copy_line = partial(self._round_line, Tensor(packed, gains))
            left = self._emit_staging(source, zero, copy_line)
            self.emit_product(knobs, left, packed, writer, self._place, new_tile)

        return define(body)


class ShortMatmul(ShortGemm, WordMatmul):
    name = "cpu.short_matmul"
    revision = 1
    computes = (families.Matmul,)

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        shape = workload.operands[1].shape
        return super().accepts(workload, device) and len(shape) == 2 and cls._takes(shape[0])


class ShortConv(ShortGemm, WordConv):
    name = "cpu.short_conv"
    revision = 1
    computes = (families.Conv,)

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        is_whole = workload.attributes(families.Conv).groups == 1
        channels = workload.operands[1].shape[1]
        return super().accepts(workload, device) and is_whole and cls._takes(channels)

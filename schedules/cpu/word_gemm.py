"""What matmuls and direct convolutions share whose instruction multiplies several neighbours."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from math import inf, prod

from tvm import tirx

from fusetune.core import families
from fusetune.core.arrays import stored_dtype
from fusetune.core.view import View, coalesce
from fusetune.schedules import matrices
from fusetune.schedules.cpu import costs, loops
from fusetune.schedules.cpu.gemm import Gemm
from fusetune.schedules.cpu.integer_tile import WORD
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.writer import Writer
from fusetune.schedules.template import Estimate, Knobs, Launch
from fusetune.schedules.windows import useful_taps, window_axes
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    branches,
    ceil_div,
    let,
    parallel,
    parameter,
    serial,
)

_FEW_CHANNELS = 4
"""A picture's colours are staged from a vector of each, not pixel by pixel."""

_Copy = Callable[[Tensor, list[Index], Buffer, Index], None]
"""Stages one line of a source, from some place in a buffer on."""


class WordGemm(Gemm):
    """Gemm's nest, in which one step of the depth is a word: four bytes, or two of 16 bits.

    The left operand is read where it lies if it is made of such words. Any other is first staged
    in scratch: converted, channels last, and with a border that means zero. A run of neighbours
    that does not fill its last word is read past its end, where the weights are zeros.
    """

    _spare_channels = 0
    """Staged after each pixel's own."""
    _staged_per_cycle = inf
    """Elements that are read in vectors, converted and stored. Plain copies hardly count."""

    @property
    @abstractmethod
    def _source(self) -> View:
        """The left operand as [line..., pixel, channel]."""

    @property
    @abstractmethod
    def _padding(self) -> Sequence[tuple[int, int]]:
        """For each axis of `_source` but the last."""

    @property
    @abstractmethod
    def _run(self) -> int:
        """How many steps of the depth are neighbours once staged, at any size of a range."""

    @abstractmethod
    def _left_of(self, image: View) -> View:
        """Return `left`, from a map like `_source` of what the product reads."""

    @abstractmethod
    def _declare_writer(self) -> Writer: ...

    @abstractmethod
    def _place(self, batch: Index, row: Index, column: Index) -> Sequence[Index]: ...

    @property
    @abstractmethod
    def _left_dtype(self) -> str:
        """Of the parts of the left operand's words."""

    def _as_left(self, x: Expr) -> Expr:
        return x

    def _needed(self, first_row: Index, rows: int, zero: Expr) -> tuple[Index, Index] | None:
        """Return a tile's `needed`."""
        return None

    @cached_property
    def _is_staged(self) -> bool:
        channels = self._source.axes[-1]
        has_words = len(channels) == 1 and channels[0][1] == 1 and self._has_whole_words
        is_typed = stored_dtype(self.workload.operands[0].dtype) == self._left_dtype
        return not (has_words and is_typed) or any(map(any, self._padding))

    @property
    def _has_whole_words(self) -> bool:
        return self._run % self.arithmetic.products == 0

    @cached_property
    def _image(self) -> View:
        if not self._is_staged:
            return self._source
        borders = [*map(sum, self._padding), self._spare_channels]
        return View.dense([n + more for n, more in zip(self._source.shape, borders, strict=True)])

    @cached_property
    def left(self) -> View:
        return self._left_of(self._image)

    @property
    def _words(self) -> tuple[int, int]:
        """The extent and the stride of a run's words."""
        return ceil_div(self._run, self.arithmetic.products), self.arithmetic.products

    def launches(self, knobs: Knobs) -> list[Launch]:
        return [*[Launch(self._image.shape[:-2])] * self._is_staged, *super().launches(knobs)]

    def estimate(self, knobs: Knobs) -> Estimate:
        own = super().estimate(knobs)
        if not self._is_staged or self._staged_per_cycle == inf:
            return own
        rate = self._staged_per_cycle if Tensor(None, self._source).has_plain_vectors else 1
        staging = costs.seconds(prod(self._image.shape) / rate, self.device)
        return replace(own, seconds=own.seconds + staging)

    def _emit_staging(self, source: Tensor, zero: Expr, copy_line: _Copy | None = None) -> Buffer:
        copy_line = copy_line or self._copy_line
        *lines, pixels, channels = self._image.shape
        *outer, (before, after) = self._padding
        staged = parameter(prod(self._image.shape) + WORD, self._left_dtype)
        with parallel(*lines) as line:
            start = let(self._image.locate([*line, 0, 0]))
            inner = [index - first for index, (first, _) in zip(line, outer, strict=True)]

            def fill(first: Index, count: int) -> None:
                for at, size in loops.tiles(count * channels, WORD * self.device.lanes):
                    loops.store(
                        staged, start + first * channels + at, loops.splat(zero, size), size
                    )

            for is_inside in branches(loops.within(inner, source.view.shape[:-2])):
                if is_inside:
                    fill(0, before)
                    copy_line(source, inner, staged, start + before * channels)
                    fill(pixels - after, after)
                else:
                    fill(0, pixels)
        return staged

    def _copy_line(self, source: Tensor, line: list[Index], staged: Buffer, start: Index) -> None:
        *_, pixels, channels = source.view.shape
        last, lanes = len(line) + 1, self.device.lanes
        planes = replace(source, view=source.view.permute([*range(last - 1), last, last - 1]))
        if channels <= _FEW_CHANNELS and planes.has_plain_vectors:
            for pixel, count in loops.tiles(pixels, lanes):
                colours = [planes.load([*line, each, pixel], count) for each in range(channels)]
                values = self._as_left(loops.interleaved(colours))
                loops.store(staged, start + pixel * channels, values, count * channels)
            return
        with serial(pixels) as pixel:
            for channel, count in loops.tiles(channels, lanes * self.arithmetic.products):
                values = self._as_left(source.load([*line, pixel, channel], count))
                loops.store(staged, start + pixel * channels + channel, values, count)


class WordMatmul(WordGemm):
    """Each row is a line, with a pixel for each of a batch's matrices."""

    _padding = ((0, 0), (0, 0))

    def _arrange(self, view: View) -> View:
        return matrices.as_matrices(self.workload, view)

    @cached_property
    def _source(self) -> View:
        return self._arrange(self.workload.operands[0].view).permute([1, 0, 2])

    @property
    def _run(self) -> int:
        return self.right.shape[1]

    def _left_of(self, image: View) -> View:
        return View((image.axes[1], image.axes[0], coalesce([self._words])), image.offset)

    @cached_property
    def right(self) -> View:
        return self._arrange(self.workload.operands[1].view)

    def _declare_writer(self) -> Writer:
        return Writer.declare(self.workload, self._arrange, self.device.lanes)

    def _place(self, batch: Index, row: Index, column: Index) -> Sequence[Index]:
        return batch, row, column


class WordConv(WordGemm):
    """As in DirectConv, groups are the batch, output pixels the rows, and (tap, channel) the depth.

    Where the channels do not fill whole words, a run takes the taps along a line too.
    """

    @property
    def _conv(self) -> families.Conv:
        return self.workload.attributes(families.Conv)

    @cached_property
    def _source(self) -> View:
        return matrices.channels_last(self.workload.operands[0].view)

    @property
    def _padding(self) -> Sequence[tuple[int, int]]:
        return (0, 0), *self._conv.padding

    @property
    def _has_whole_words(self) -> bool:
        return self.workload.operands[1].shape[1] % self.arithmetic.products == 0

    @property
    def _run(self) -> int:
        _, channels, *_, taps = self.workload.operands[1].shape
        are_neighbours = self._conv.groups == self._conv.dilation[-1] == 1
        return channels * taps if are_neighbours and not self._has_whole_words else channels

    def _left_of(self, image: View) -> View:
        patches = matrices.patches(self.workload, image)
        _, channels, *taps = self.workload.operands[1].shape
        strides = (axis[0][1] if axis else 0 for axis in image.axes[1:-1])
        walk = [(n, gap * s) for n, gap, s in zip(taps, self._conv.dilation, strides, strict=True)]
        depth = coalesce([*(walk if self._run == channels else walk[:-1]), self._words])
        return View((*patches.axes[:2], depth), patches.offset)

    @cached_property
    def right(self) -> View:
        return matrices.filter_matrices(self.workload)

    def _needed(self, first_row: Index, rows: int, zero: Expr) -> tuple[Index, Index] | None:
        """A tile skips the taps that meet only the border, if that holds zeros."""
        axis, depth = window_axes(self.workload)[0], self.left.axes[2]
        if len(depth) < 2 or depth[0][0] != axis.taps or not (axis.before or axis.after):
            return None
        if axis.taps == 1 or (len(self._conv.padding) == 1 and not self._has_whole_words):
            return None
        return useful_taps(self.workload, first_row, rows, tirx.EQ(zero.astype("int32"), 0))

    def _declare_writer(self) -> Writer:
        (groups, _, _, filters), lanes = self.size, self.device.lanes
        grain = lanes if groups == 1 or filters % lanes == 0 else filters
        return Writer.declare(self.workload, matrices.as_pixels, grain)

    def _place(self, batch: Index, row: Index, column: Index) -> Sequence[Index]:
        return row, batch * self.size[3] + column

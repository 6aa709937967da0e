"""The sliding window that pooling and depthwise convolution share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import prod

import numpy as np
from tvm.tirx import PrimFunc

from fusetune.core.device import Cpu
from fusetune.core.size import most
from fusetune.schedules.cpu import costs, loops
from fusetune.schedules.cpu import register_tile as rt
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.writer import Writer
from fusetune.schedules.matrices import channels_last
from fusetune.schedules.template import Estimate, Knobs, Launch, Space, Template
from fusetune.schedules.windows import WindowAxis, chain_of, window_axes
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    branches,
    ceil_div,
    define,
    integer,
    let,
    parallel,
    parameter,
    serial,
    unrolled,
    when,
)
from fusetune.tir.vectors import converted

_MOST_UNROLLED_TAPS = 7

_WRITE_CYCLES, _RUN_CYCLES = 1.5, 10
"""For each vector of results, and for finding a run's place and its taps."""
_EXPOSED = 0.3
"""The share of its traffic that the arithmetic does not hide."""
_SPLIT_LOSS = 0.05
"""A task with only some of the channels uses only a part of each pixel's memory."""
_MOST_SUMS = 5 / 8
"""Of the registers. The rest hold the inputs and the weights."""


@dataclass(frozen=True)
class Run:
    """Neighbouring output pixels of a line. Along it, their windows may all be inside the image."""

    line: Sequence[Index]
    first: Index
    count: int
    is_inside: bool


class Window(Template[Cpu]):
    """Each channel is reduced over a window on its own, with vectors along the channels.

    parallel for image, line of output pixels, part of the channels:
        for run of `pixels` of the line:
            for `vectors` vectors of channels:
                for tap inside the image: for pixel: sums = combine(sums, input[pixel + tap], tap)
                write the sums through the epilogue

    A run's pixels share each tap's weight, and the inputs where their windows overlap. Only the
    runs at a line's ends test their taps, and LLVM settles those tests.
    """

    @property
    def identity(self) -> float:
        """What the reduction starts from."""
        return 0.0

    @property
    def sums_dtype(self) -> str:
        return "float32"

    @property
    def lanes(self) -> int:
        return self.device.lanes * 4 // np.dtype(self.sums_dtype).itemsize

    @cached_property
    def _axes(self) -> list[WindowAxis]:
        return window_axes(self.workload)

    @cached_property
    def _taps(self) -> list[int]:
        return [axis.taps for axis in self._axes]

    def combine(
        self, total: Expr, value: Expr, weights: Sequence[Buffer], at: Sequence[Index], lanes: int
    ) -> Expr:
        """Fold in the input `value` at (tap..., channel). `weights` are the other operands."""
        raise NotImplementedError

    def finish(self, total: Expr, pixel: Sequence[Index], lanes: int) -> Expr:
        return total

    def define_space(self) -> Space:
        (_, channels, *_, length), device = self.workload.output.shape, self.device
        choices = {
            "pixels": [n for n in (1, 2, 3, 4, 7, 8, 14) if n <= length],
            "vectors": [n for n in (1, 2, 3, 4, 8) if n <= ceil_div(channels, self.lanes)],
            "split_channels": [0, 1],
        }
        return Space(choices, lambda k: k["pixels"] * k["vectors"] <= device.registers * _MOST_SUMS)

    def _tasks(self, knobs: Knobs) -> list[int]:
        images, channels, *lines, _ = self.workload.output.shape
        parts = ceil_div(channels, knobs["vectors"] * self.lanes)
        return [images, *lines, parts if knobs["split_channels"] else 1]

    def estimate(self, knobs: Knobs) -> Estimate:
        """Each line of a window takes as long as its loads, or as its arithmetic."""
        (_, channels, *_, length), last = self.workload.output.shape, self._axes[-1]
        run, vectors = knobs["pixels"], knobs["vectors"]
        pixels, taps = prod(self.workload.output.shape) // channels, prod(self._taps)
        groups = ceil_div(channels, vectors * self.lanes)
        inputs = min(run * last.taps, (run - 1) * last.stride + last.taps)
        loads = vectors * (inputs + last.taps * self.workload.family.has_weights)
        tap_cycles = max(run * vectors / costs.FMA_UNITS, costs.FMA_LATENCY)
        each = taps / last.taps * max(loads / costs.LOAD_UNITS, last.taps * tap_cycles)
        runs = pixels // length * ceil_div(length, run)
        balance = costs.imbalance(prod(self._tasks(knobs)), self.device.threads)
        cycles = runs * groups * (each + _WRITE_CYCLES * run * vectors + _RUN_CYCLES) * balance
        cycles += _EXPOSED * self.workload.touched_bytes / costs.L2_BYTES_PER_CYCLE
        return Estimate(
            costs.seconds(cycles * (1 + _SPLIT_LOSS * knobs["split_channels"]), self.device),
            {
                "channels": channels,
                "all_pixels": pixels,
                "taps": taps,
                "sums": run * vectors,
                "ragged_pixels": length % run,
                "balance": balance,
            },
        )

    def launches(self, knobs: Knobs) -> list[Launch]:
        return [Launch(tuple(self._tasks(knobs)))]

    def emit(self, knobs: Knobs) -> PrimFunc:
        """Write the class's nest, on an image that is seen with its channels last."""
        workload, lanes = self.workload, self.lanes

        def body() -> None:
            image = loops.declare(workload.operands[0], channels_last(workload.operands[0].view))
            weights = self.declare_weights()
            writer = Writer.declare(workload, channels_last, lanes)
            with parallel(*self._tasks(knobs)) as (*line, part):
                for run in self._runs(line, knobs["pixels"]):
                    for first, size in self._spans(knobs, part):
                        sums = self.emit_sums(image, weights, run, first, size)
                        for pixel, start, total, count in sums.results(run.count, size, writer):
                            place = [*line, run.first + pixel]
                            result = self.finish(total, place[1:], count)
                            writer.write([*place, first + start], result, count)

        return define(body)

    def declare_weights(self) -> list[Buffer]:
        return [parameter(each.size, each.dtype) for each in self.workload.operands[1:]]

    def _runs(self, line: Sequence[Index], pixels: int) -> Iterator[Run]:
        axis, length = self._axes[-1], self.workload.output.shape[-1]
        if not isinstance(length, int) or not isinstance(axis.length, int):
            yield from self._ranged_runs(line, pixels)
            return
        starts = range(0, length, pixels)

        def kind(start: int) -> tuple[int, bool]:
            count = min(pixels, length - start)
            ends = axis.point(start, 0), axis.point(start + count - 1, axis.taps - 1)
            return count, ends[0] >= 0 and ends[1] < axis.length

        for (count, is_inside), group in groupby(starts, kind):
            alike = list(group)
            with serial(len(alike)) as number:
                yield Run(line, let(alike[0] + number * pixels), count, is_inside)

    def _ranged_runs(self, line: Sequence[Index], pixels: int) -> Iterator[Run]:
        """Each run asks whether it lies inside, unless the windows never leave the image."""
        axis, length = self._axes[-1], self.workload.output.shape[-1]
        beyond = axis.point(length - 1, axis.taps - 1) - axis.length
        for start, count in loops.tiles(length, pixels):
            first = let(start)
            ends = [axis.point(first, 0), axis.point(first + count - 1, axis.taps - 1)]
            if not axis.before and most(beyond) < 0:
                yield Run(line, first, count, True)
            elif count < pixels:
                yield Run(line, first, count, False)
            else:
                for is_inside in branches(loops.within(ends, [axis.length] * 2)):
                    yield Run(line, first, count, is_inside)

    def _spans(self, knobs: Knobs, part: Index) -> Iterator[tuple[Index, int]]:
        """Give the (first, count) of channels: whole vectors, or else one that is short."""
        channels, lanes = self.workload.output.shape[1], self.lanes
        width = knobs["vectors"] * lanes
        if knobs["split_channels"]:
            spans = ((part * width, size) for size in loops.tile_sizes(part, channels, width))
        else:
            spans = (span for span in loops.tiles(channels, width))
        for first, size in spans:
            whole, rest = size - size % lanes, size % lanes
            yield from [
                (at, count) for at, count in ((first, whole), (first + whole, rest)) if count
            ]

    def emit_sums(
        self, image: Tensor, weights: Sequence[Buffer], run: Run, first: Index, size: int
    ) -> rt.RegisterTile:
        """Reduce the windows of one run, for `size` channels from `first`:

        for each tap on the outer axes that lies inside the image:
            for tap along the line, for pixel, for vector: combine it, if it lies inside too
        """
        lanes, (number, *line), (*outer, last) = min(self.lanes, size), run.line, self._axes
        sums = rt.RegisterTile(run.count, size // lanes, lanes, self.identity, self.sums_dtype)
        is_short = isinstance(last.taps, int) and last.taps <= _MOST_UNROLLED_TAPS
        with sums.long_sums(*chain_of(self.workload)) as summing, ExitStack() as nest:
            tap = []
            for position, (axis, index) in enumerate(zip(outer, line, strict=True)):
                low, high = axis.tap_range(integer(index))
                if not summing.is_long:
                    tap.append(nest.enter_context(serial(low, high)))
                    continue
                loop = summing.loop(high - low, prod(self._taps[position + 1 :]), longest=axis.taps)
                tap.append(low + nest.enter_context(loop))
            along = unrolled if is_short else summing.loop
            tap.append(nest.enter_context(along(last.taps)))
            for pixel, vector in sums.cells():
                point = list(map(WindowAxis.point, self._axes, [*line, run.first + pixel], tap))
                with (
                    nullcontext()
                    if run.is_inside
                    else when(loops.within(point[-1:], [last.length]))
                ):
                    channel = first + vector * lanes
                    value = let(converted(image.load([number, *point, channel], lanes), sums.dtype))
                    total = sums.get(pixel, vector)
                    sums.put(
                        pixel, vector, self.combine(total, value, weights, [*tap, channel], lanes)
                    )
        return sums

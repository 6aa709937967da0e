"""Pooling and depthwise convolution."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from math import inf, prod
from typing import Any, ClassVar

from numpy.typing import NDArray
from tvm import tirx
from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Gpu
from fusetune.core.size import most
from fusetune.core.workload import Workload
from fusetune.schedules import windows
from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.long_sums import ThreadSums
from fusetune.schedules.cuda.occupancy import MEMORY_CYCLES, SCHEDULERS, LaunchCost
from fusetune.schedules.cuda.tensor import Tensor, Writer, item_bytes, run_length
from fusetune.schedules.cuda.threads import WARP
from fusetune.schedules.elementwise import maximum
from fusetune.schedules.matrices import channels_last
from fusetune.schedules.template import Estimate, Knobs, Launch, Space, Template
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    ceil_div,
    define,
    let,
    parameter,
    registers,
    unrolled,
)

_MOST_HELD = 64
_MOST_UNROLLED_TAPS = 9
_MOST_EXACT_TAPS = 2**24 // (255 * 128)

Fold = Callable[[Expr, Expr, Index], Expr]
"""From the total so far, an input and the number of its channel in the run: the new total."""

_THREAD_INSTRUCTIONS, _LOAD_INSTRUCTIONS, _WRITE_INSTRUCTIONS = 40, 5, 4
"""To find a thread's pixels; to address, guard and make a load; and to write one total."""
_DEPENDENT_CYCLES = 2
"""For each instruction of a thread, some of which wait for the one before."""
_LOADS_PER_L2_LOAD = 2
"""Neighbouring threads' windows overlap, so L1 serves the others."""
_OTHER_REGISTERS = 24


class Window(Template[Gpu]):
    """A thread has a run of `channels` channels at `pixels` neighbouring output pixels:

    for each line of the window:
        load the inputs that those pixels' windows cover on that line, each once
        for tap, pixel, channel: fold the input into the total
    write the totals through the epilogue
    """

    @property
    def identity(self) -> float:
        """What the totals start from, and what the padding holds."""
        return 0.0

    @abstractmethod
    def declare_weights(self) -> Callable[[Sequence[Index], int], Fold]:
        """Declare the other operands. Return the fold for a run at (tap..., first channel)."""

    def declare_zero(self) -> Expr | None:
        """Declare the operand that is taken from each input, if there is one."""
        return None

    def finish(self, total: Expr, pixel: Sequence[Index]) -> Expr:
        return total

    @cached_property
    def _axes(self) -> list[windows.WindowAxis]:
        return windows.window_axes(self.workload)

    def _line(self, knobs: Knobs) -> tuple[int, int]:
        """Return how many taps are folded from one loaded line, and that line's length."""
        if knobs["pixels"] == 1:
            return 1, 1
        axis = self._axes[-1]
        return axis.taps, axis.point(knobs["pixels"] - 1, axis.taps - 1) + axis.before + 1

    def _grid(self, knobs: Knobs) -> list[int]:
        images, channels, *lines, width = self.workload.output.shape
        return [images, *lines, ceil_div(width, knobs["pixels"]), channels // knobs["channels"]]

    def define_space(self) -> Space:
        _, channels, *_, width = self.workload.output.shape
        choices = {
            "threads": [64, 128, 256],
            "pixels": threads.powers_of_two(1, min(8, 2 * width - 1)),
            "channels": [n for n in (1, 2, 4, 8) if channels % n == 0],
        }
        return Space(choices, lambda knobs: self._line(knobs)[1] * knobs["channels"] <= _MOST_HELD)

    def fits_ranges(self, knobs: Knobs) -> bool:
        is_line_known = all(isinstance(each, int) for each in self._line(knobs))
        return is_line_known and self.workload.output.shape[1] % knobs["channels"] == 0

    def estimate(self, knobs: Knobs) -> Estimate:
        """A thread waits for memory once for each group of taps that is written out."""
        image = self.workload.operands[0]
        run = knobs["channels"]
        folded, length = self._line(knobs)
        count, taps = prod(self._grid(knobs)), prod(axis.taps for axis in self._axes)
        width = min(run, run_length(channels_last(image.view), -1, image.dtype))
        loads, totals = taps // folded * length, knobs["pixels"] * run
        instructions = _THREAD_INSTRUCTIONS + _LOAD_INSTRUCTIONS * (loads + taps) * run / width
        instructions += (taps + _WRITE_INSTRUCTIONS) * totals
        return LaunchCost(
            blocks=ceil_div(count, knobs["threads"]),
            threads=knobs["threads"],
            registers=_OTHER_REGISTERS + totals + 2 * length * run,
            busy_cycles=instructions * knobs["threads"] / WARP / SCHEDULERS,
            serial_cycles=(2 + taps // _MOST_UNROLLED_TAPS) * MEMORY_CYCLES
            + _DEPENDENT_CYCLES * instructions,
            dram_traffic=self.workload.touched_bytes,
            l2_traffic=count
            * run
            * (loads / _LOADS_PER_L2_LOAD + knobs["pixels"])
            * item_bytes(image.dtype),
            useful=prod(self.workload.output.shape) / (count * totals),
        ).estimate(self.device, taps=taps, width=width, stride=self._axes[-1].stride)

    def launches(self, knobs: Knobs) -> list[Launch]:
        return [threads.covering(self._grid(knobs), knobs["threads"])]

    def emit(self, knobs: Knobs) -> PrimFunc:
        """Write the class's nest, with a thread for each strip of pixels and run of channels."""
        workload, run, pixels = self.workload, knobs["channels"], knobs["pixels"]
        *outer, strips, runs = self._grid(knobs)
        # Neighbouring threads read neighbouring memory, whichever way the input lies.
        step = 1 if workload.operands[0].view.order[-1] == 1 else -1

        def body() -> None:
            image = Tensor.declare(workload.operands[0], channels_last)
            fold_at, zero = self.declare_weights(), self.declare_zero()
            writer = Writer.declare(workload, channels_last)
            grid = [*outer, *[strips, runs][::step]]
            with threads.one_thread_each(grid, knobs["threads"]) as point:
                strip, group = point[-2:][::step]
                place = [*point[:-2], let(strip * pixels), let(group * run)]
                totals = self._emit_totals(knobs, image, fold_at, zero, place)
                with unrolled(pixels) as i:
                    at = [*place[:-2], let(place[-2] + i), place[-1]]
                    with threads.provided(threads.below(at[-2], workload.output.shape[-1], pixels)):
                        writer.write(at, run, lambda c: self.finish(totals[i * run + c], at[1:-1]))

        return define(body)

    def _emit_totals(
        self,
        knobs: Knobs,
        image: Tensor,
        fold_at: Callable[[Sequence[Index], int], Fold],
        zero: Expr | None,
        place: Sequence[Index],
    ) -> Buffer:
        """Reduce the windows of the thread at `place`, which is (image, pixel..., channel):

        for each line of the window:
            for input of the line: load its run of channels, or the identity outside the image
            for tap along the line, for pixel, for channel: total = fold(total, line[pixel + tap])

        With one pixel, nothing is shared, and a line is a single tap.
        """
        run, pixels, (folded, length) = knobs["channels"], knobs["pixels"], self._line(knobs)
        (number, *pixel, channel), last = place, self._axes[-1]
        totals = threads.filled(pixels * run, self.identity)
        extents = [*(axis.taps for axis in self._axes[:-1]), last.taps // folded]
        with (
            ThreadSums.of(totals, *windows.chain_of(self.workload)) as summing,
            ExitStack() as nest,
        ):
            tap = []
            for axis, extent in enumerate(extents):
                is_small = isinstance(extent, int) and (
                    most(prod(extents[axis:])) * folded <= _MOST_UNROLLED_TAPS
                )
                each = prod(extents[axis + 1 :]) * folded
                loop = unrolled(extent) if is_small else summing.loop(extent, each)
                tap.append(nest.enter_context(loop))
            start = [let(a.point(p, t)) for a, p, t in zip(self._axes, pixel, tap, strict=True)]
            line = registers(length * run)
            with unrolled(length) as i:
                point = [*start[:-1], start[-1] + i]
                valid = list(map(threads.inside, point, (axis.length for axis in self._axes)))
                values = image.load([number, *point, channel], run, valid)
                with unrolled(run) as c:
                    value = values(c).astype("float32")
                    if zero is not None:
                        value = value - zero
                    if self.identity or zero is not None:
                        value = tirx.Select(threads.all_of(valid), value, self.identity)
                    threads.store(line, i * run + c, value)
            with unrolled(folded) as t:
                fold = fold_at([*tap[:-1], tap[-1] + t, channel], run)
                with unrolled(pixels) as i, unrolled(run) as c:
                    value = line[(i * last.stride + t * last.dilation) * run + c]
                    threads.store(totals, i * run + c, fold(totals[i * run + c], value, c))
        return totals


class Pool(Window):
    """Window's nest, with a maximum or a sum."""

    name = "cuda.pool"
    revision = 1
    computes = (families.Pool,)

    @property
    def _is_max(self) -> bool:
        return self.workload.attributes(families.Pool).is_max

    @property
    def identity(self) -> float:
        return -inf if self._is_max else 0.0

    def declare_weights(self) -> Callable[[Sequence[Index], int], Fold]:
        return lambda *_: lambda total, x, _: maximum(total, x) if self._is_max else total + x

    def finish(self, total: Expr, pixel: Sequence[Index]) -> Expr:
        return total if self._is_max else total / windows.average_divisor(self.workload, pixel)


class Depthwise(Window):
    """Window's nest, with the filters packed as [tap..., channel]."""

    name = "cuda.depthwise"
    revision = 1
    computes: ClassVar[tuple[type[families.Conv], ...]] = (families.Conv,)

    @classmethod
    def accepts(cls, workload: Workload, device: Gpu) -> bool:
        return windows.is_depthwise(workload)

    def pack(self, knobs: Knobs, position: int, buffer: NDArray[Any]) -> NDArray[Any]:
        return windows.pack_filters(self.workload, buffer) if position == 1 else buffer

    def declare_weights(self) -> Callable[[Sequence[Index], int], Fold]:
        layout = windows.packed_filters(self.workload)
        filters = Tensor(parameter(prod(layout.shape), self.workload.operands[1].dtype), layout)

        def fold_at(indices: Sequence[Index], run: int) -> Fold:
            weights = filters.load(indices, run)
            return lambda total, x, channel: x * weights(channel).astype("float32") + total

        return fold_at


class IntegerDepthwise(Depthwise):
    """Depthwise's nest, for windows whose every sum float32 holds exactly. Memory sets the pace."""

    name = "cuda.integer_depthwise"
    revision = 1
    computes = (families.IntegerConv,)

    @classmethod
    def accepts(cls, workload: Workload, device: Gpu) -> bool:
        taps = prod(workload.operands[1].shape[2:])
        return windows.is_depthwise(workload) and taps <= _MOST_EXACT_TAPS

    def declare_zero(self) -> Expr:
        zero = self.workload.operands[2]
        return parameter(zero.size, zero.dtype)[zero.view.offset].astype("float32")

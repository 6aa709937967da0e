"""Direct convolution of any rank, stride, dilation and grouping."""

from collections.abc import Iterator
from functools import cached_property
from math import prod

from tvm import tirx
from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Cpu
from fusetune.core.precision import NARROW
from fusetune.core.view import View, axis_offset
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.gemm import Gemm, Rows
from fusetune.schedules.cpu.image_copies import bordered, copy_launch, emit_copy
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.register_tile import RegisterTile
from fusetune.schedules.cpu.writer import Writer
from fusetune.schedules.long_sums import PRODUCT_CHAIN
from fusetune.schedules.matrices import as_pixels, channels_last, filter_matrices, patches
from fusetune.schedules.template import Knobs, Launch
from fusetune.schedules.windows import WindowAxis, is_depthwise, useful_taps, window_axes
from fusetune.tir.statements import (
    Buffer,
    Index,
    branches,
    ceil_div,
    define,
    let,
    parameter,
    serial,
    unravel,
)

_MOST_GATHERED = 8192
"""Floats, on the stack."""
_TAP_CYCLES, _COPIED_PER_CYCLE = 6, 3
"""Finding one pixel of the image, and the floats that a copy moves through the outer caches."""


def _inside(axis: WindowAxis) -> range:
    """Return the output pixels whose windows lie inside the image."""
    last = (axis.length - 1 - axis.point(0, axis.taps - 1)) // axis.stride
    return range(ceil_div(axis.before, axis.stride), last + 1)


class DirectConv(Gemm):
    """Gemm's nest, with groups as the batch, output pixels as rows and (tap, channel) as depth.

    No patch matrix is stored: the left operand is an overlapping view of the image. A padded
    convolution first copies the image, channels last, into scratch with a border of zeros. Where
    that takes longer, it reads the image in place, and only the tiles at its border are copied.
    """

    name = "cpu.conv"
    revision = 2
    computes = (families.Conv,)

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        return not is_depthwise(workload) and workload.operands[0].dtype not in NARROW

    @property
    def _padding(self) -> tuple[tuple[int, int], ...]:
        return self.workload.attributes(families.Conv).padding

    @cached_property
    def _padded(self) -> bool:
        return any(any(pair) for pair in self._padding)

    @cached_property
    def _image(self) -> View:
        """The [N, spatial..., C] map of what the product reads."""
        return bordered(self._source, self._padding) if self._padded else self._source

    @cached_property
    def left(self) -> View:
        return patches(self.workload, self._image)

    @cached_property
    def right(self) -> View:
        return filter_matrices(self.workload)

    @cached_property
    def _source(self) -> View:
        return channels_last(self.workload.operands[0].view)

    @cached_property
    def _axes(self) -> list[WindowAxis]:
        return window_axes(self.workload)

    def _copies_image(self, knobs: Knobs) -> bool:
        if not self._padded or self.tuned is not self:
            return self._padded
        in_place = self._split_depth(knobs["chunks"], patches(self.workload, self._source))
        if not in_place or knobs["rows"] * self.size[2] > _MOST_GATHERED:
            return True
        (groups, pixels, depth, filters), lanes = self.size, self.device.lanes
        *lines, width = self.workload.output.shape[2:]
        *outer, last = (_inside(axis) for axis in self._axes)
        inside = prod(min(1, len(own) / n) for own, n in zip(outer, lines, strict=True))
        inside *= max(0, len(last) - knobs["rows"] + 1) / width
        taps = prod(axis.taps for axis in self._axes)
        moves = depth / (lanes if Tensor(None, self._source).has_plain_vectors else 1)
        panels = groups * ceil_div(filters, knobs["vectors"] * lanes)
        gathering = (1 - inside) * pixels * panels * (moves + _TAP_CYCLES * taps)
        *places, channels = self._image.shape
        copying = prod(places) * (_TAP_CYCLES + channels / _COPIED_PER_CYCLE)
        return bool(copying < gathering)

    def read_rows(
        self, knobs: Knobs, left: Buffer, batch: Index, chunk: Index, first: Index, count: int
    ) -> Iterator[Rows]:
        if not self._padded or self._copies_image(knobs):
            yield from super().read_rows(knobs, left, batch, chunk, first, count)
            return
        view = patches(self.workload, self._source)
        chunk_axis, depth_axis = self._split_depth(knobs["chunks"], view) or ()
        number, *pixel = unravel(first, channels_last(self.workload.output.view).shape[:-1])
        spans = [_inside(axis) for axis in self._axes]
        lengths = [*map(len, spans[:-1]), len(spans[-1]) - count + 1]
        places = [index - span.start for index, span in zip(pixel, spans, strict=True)]
        for is_inside in branches(loops.within(places, lengths)):
            if is_inside:
                corner = [axis.point(i, 0) for axis, i in zip(self._axes, pixel, strict=True)]
                start = self._source.locate([number, *corner, 0]) + axis_offset(chunk_axis, chunk)
                start = let(start + axis_offset(view.axes[0], batch))
                step = self._axes[-1].stride * axis_offset(self._source.axes[-2], 1)
                yield left, [start + row * step for row in range(count)], depth_axis
            else:
                yield self._gathered(knobs, Tensor(left, self._source), batch, chunk, first, count)

    def _gathered(
        self, knobs: Knobs, image: Tensor, group: Index, chunk: Index, first: Index, count: int
    ) -> Rows:
        """Copy the taps that a chunk has of each row's window, with zeros outside the image."""
        depth, channels = self.size[2], self.workload.operands[1].shape[1]
        length, (copy, start) = depth // knobs["chunks"], loops.stack(count * depth)
        taps = let(chunk * length // channels), let(ceil_div((chunk + 1) * length, channels))
        with serial(count) as row:
            shape = channels_last(self.workload.output.view).shape[:-1]
            number, *pixel = unravel(first + row, shape)
            with serial(*taps) as tap:
                own = unravel(tap, [axis.taps for axis in self._axes])
                point = list(map(let, map(WindowAxis.point, self._axes, pixel, own)))
                for is_inside in branches(loops.within(point, image.view.shape[1:-1])):
                    for channel, lanes in loops.tiles(channels, self.device.lanes):
                        at = [number, *point, group * channels + channel]
                        value = image.load(at, lanes) if is_inside else loops.splat(0.0, lanes)
                        loops.store(
                            copy, start + row * depth + tap * channels + channel, value, lanes
                        )
        starts = [start + row * depth + chunk * length for row in range(count)]
        return copy, starts, ((length, 1),)

    def _skips_border(self, knobs: Knobs) -> bool:
        """Tell whether a tile leaves out the lines of its windows that lie in the padding."""
        (first, *others), depth = self._axes, self.left.axes[2]
        is_outermost = bool(others) and len(depth) > 1 and depth[0][0] == first.taps
        is_short = knobs["chunks"] == 1 and self.size[2] <= PRODUCT_CHAIN
        return is_outermost and is_short and first.before > 1 and self._copies_image(knobs)

    def _new_tile(self, rows: int, vectors: int, at: tuple[Index, Index, Index]) -> RegisterTile:
        sums = RegisterTile(rows, vectors, self.device.lanes)
        sums.needed = useful_taps(self.workload, at[1], rows, tirx.const(True, "bool"))
        return sums

    def launches(self, knobs: Knobs) -> list[Launch]:
        padding = [copy_launch(self._image)] if self._copies_image(knobs) else []
        return [*padding, *super().launches(knobs)]

    def emit(self, knobs: Knobs) -> PrimFunc:
        workload, (groups, _, _, filters), lanes = self.workload, self.size, self.device.lanes

        def body() -> None:
            image, right = parameter(workload.operands[0].size), self.declare_right(knobs)
            grain = lanes if groups == 1 or filters % lanes == 0 else filters
            writer = Writer.declare(workload, as_pixels, grain)
            if self._copies_image(knobs):
                image = emit_copy(Tensor(image, self._source), self._padding, lanes).buffer
            packed = self.emit_panels(knobs, right)
            new_tile = self._new_tile if self._skips_border(knobs) else None
            self.emit_product(
                knobs, image, packed, writer, lambda g, pixel, f: [pixel, g * filters + f], new_tile
            )

        return define(body)

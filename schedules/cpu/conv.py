"""Direct convolution of any rank, stride, dilation and grouping."""

from functools import cached_property
from math import prod

from fusetune.core.view import View, coalesce
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.depthwise import Depthwise
from fusetune.schedules.cpu.gemm import Gemm
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.writer import Writer, channels_last
from fusetune.schedules.template import Knobs, Program


class DirectConv(Gemm):
    """Gemm's nest, with groups as the batch, output pixels as rows and (tap, channel) as depth.

    No patch matrix is stored: the left operand is an overlapping view of the image. A padded
    convolution first copies the image, channels last, into scratch with a border of zeros.
    """

    name = "cpu.conv"
    revision = 1

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return workload.family == "conv" and not Depthwise.accepts(workload)

    @cached_property
    def _padded(self) -> bool:
        return any(any(pair) for pair in self.workload.params["padding"])

    @cached_property
    def _image(self) -> View:
        """The [N, spatial..., C] map of what the product reads."""
        view = channels_last(self.workload.operands[0].view)
        if not self._padded:
            return view
        borders = [0, *map(sum, self.workload.params["padding"]), 0]
        return View.dense([n + border for n, border in zip(view.shape, borders, strict=True)])

    @cached_property
    def left(self) -> View:
        params = self.workload.params
        images, _, *pixels = self.workload.output.shape
        _, channels, *taps = self.workload.operands[1].shape
        image, *spatial, channel = (axis[0][1] if axis else 0 for axis in self._image.axes)

        def walk(counts: list[int], steps: list[int]) -> list[tuple[int, int]]:
            return [(n, step * s) for n, step, s in zip(counts, steps, spatial, strict=True)]

        axes = (
            [(params["groups"], channels * channel)],
            [(images, image), *walk(pixels, params["strides"])],
            [*walk(taps, params["dilation"]), (channels, channel)],
        )
        return View(tuple(map(coalesce, axes)), self._image.offset)

    @cached_property
    def right(self) -> View:
        weights, groups = self.workload.operands[1].view, self.workload.params["groups"]
        filters, *rest = channels_last(weights).axes
        count, stride = weights.shape[0] // groups, filters[0][1] if filters else 0
        axes = ([(groups, count * stride)], [f for axis in rest for f in axis], [(count, stride)])
        return View(tuple(map(coalesce, axes)), weights.offset)

    def emit(self, knobs: Knobs) -> Program:
        workload, (groups, _, _, filters), lanes = self.workload, self.size, self.device.lanes

        def arrange(view: View) -> View:
            return channels_last(view).merge(len(view.axes) - 1, 1)

        def body() -> None:
            image, right = loops.parameter(workload.operands[0].size), self.declare_right(knobs)
            grain = lanes if groups == 1 or filters % lanes == 0 else filters
            writer = Writer.declare(workload, arrange, grain)
            if self._padded:
                image = self._emit_padding(Tensor(image, channels_last(workload.operands[0].view)))
            packed = self.emit_panels(knobs, right)
            self.emit_product(
                knobs, image, packed, writer, lambda g, pixel, f: [pixel, g * filters + f]
            )

        return Program(loops.define(body), 1 + self._padded + (not workload.operands[1].constant))

    def _emit_padding(self, source: Tensor) -> loops.Buffer:
        *outer, width, channels = self._image.shape
        target = Tensor(loops.parameter(prod(self._image.shape)), self._image)
        before = [0, *(pair[0] for pair in self.workload.params["padding"])]
        with loops.parallel(*outer) as line, loops.serial(width) as column:
            pixel = [*line, column]
            inner = [index - shift for index, shift in zip(pixel, before, strict=True)]
            inside = loops.let(loops.within(inner, source.view.shape[:-1]))
            for channel, count in loops.tiles(channels, self.device.lanes):
                value = loops.either(inside, source.load([*inner, channel], count), 0.0, count)
                target.store([*pixel, channel], value, count)
        return target.buffer

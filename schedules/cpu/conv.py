"""Direct convolution of any rank, stride, dilation and grouping."""

from functools import cached_property
from math import prod

from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Cpu
from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.gemm import Gemm
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.writer import Writer
from fusetune.schedules.matrices import as_pixels, channels_last, filter_matrices, patches
from fusetune.schedules.statements import Buffer, define, let, parameter
from fusetune.schedules.template import Knobs, Launch
from fusetune.schedules.windows import is_depthwise


class DirectConv(Gemm):
    """Gemm's nest, with groups as the batch, output pixels as rows and (tap, channel) as depth.

    No patch matrix is stored: the left operand is an overlapping view of the image. A padded
    convolution first copies the image, channels last, into scratch with a border of zeros.
    """

    name = "cpu.conv"
    revision = 2
    computes = (families.Conv,)

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        return not is_depthwise(workload)

    @property
    def _padding(self) -> tuple[tuple[int, int], ...]:
        return self.workload.attributes(families.Conv).padding

    @cached_property
    def _padded(self) -> bool:
        return any(any(pair) for pair in self._padding)

    @cached_property
    def _image(self) -> View:
        """The [N, spatial..., C] map of what the product reads."""
        view = channels_last(self.workload.operands[0].view)
        if not self._padded:
            return view
        borders = [0, *map(sum, self._padding), 0]
        return View.dense([n + border for n, border in zip(view.shape, borders, strict=True)])

    @cached_property
    def left(self) -> View:
        return patches(self.workload, self._image)

    @cached_property
    def right(self) -> View:
        return filter_matrices(self.workload)

    def launches(self, knobs: Knobs) -> list[Launch]:
        padding = [Launch(self._image.shape[:-2])] if self._padded else []
        return [*padding, *super().launches(knobs)]

    def emit(self, knobs: Knobs) -> PrimFunc:
        workload, (groups, _, _, filters), lanes = self.workload, self.size, self.device.lanes

        def body() -> None:
            image, right = parameter(workload.operands[0].size), self.declare_right(knobs)
            grain = lanes if groups == 1 or filters % lanes == 0 else filters
            writer = Writer.declare(workload, as_pixels, grain)
            if self._padded:
                image = self._emit_padding(Tensor(image, channels_last(workload.operands[0].view)))
            packed = self.emit_panels(knobs, right)
            self.emit_product(
                knobs, image, packed, writer, lambda g, pixel, f: [pixel, g * filters + f]
            )

        return define(body)

    def _emit_padding(self, source: Tensor) -> Buffer:
        *outer, width, channels = self._image.shape
        target = Tensor(parameter(prod(self._image.shape)), self._image)
        before = [0, *(pair[0] for pair in self._padding)]
        with loops.parallel(*outer) as line, loops.serial(width) as column:
            pixel = [*line, column]
            inner = [index - shift for index, shift in zip(pixel, before, strict=True)]
            inside = let(loops.within(inner, source.view.shape[:-1]))
            for channel, count in loops.tiles(channels, self.device.lanes):
                value = loops.either(inside, source.load([*inner, channel], count), 0.0, count)
                target.store([*pixel, channel], value, count)
        return target.buffer

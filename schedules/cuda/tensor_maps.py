"""The left factor of a product through a tensor map, by which one thread loads a whole tile.

The host makes the map at each launch, by a function of backends/cuda/launcher/tensor_maps.c.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tvm import tirx
from tvm.tirx.script import builder as tir

from fusetune.core.families import Conv
from fusetune.core.workload import Workload
from fusetune.schedules.cuda import hopper
from fusetune.schedules.cuda.product import Product
from fusetune.schedules.cuda.swizzle import CHUNK, ELEMENT_BYTES, LINE
from fusetune.schedules.cuda.threads import Place
from fusetune.schedules.windows import WindowAxis, window_axes
from fusetune.tir.statements import Buffer, Expr, Index, let, unravel, when

_FEWEST_BYTES = 128 << 10
"""Drivers up to CUDA 13.1 encode the map of a smaller tensor wrongly for Blackwell."""
_LONGEST_STRIDE, _WIDEST_REACH = 8, 127


@dataclass(frozen=True)
class TensorMap:
    """A matrix, or with a `window` the patches of an image. `sizes` and `strides` go outwards."""

    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """Of all axes but the innermost."""
    window: WindowAxis | None = None
    pixels: tuple[int, ...] = ()
    """The output's images, rows and columns."""

    @staticmethod
    def of(workload: Workload, product: Product) -> TensorMap | None:
        """Return the map, if the factor can have one."""
        left, image = product.left, workload.operands[0]
        is_plain = left.dtype == workload.precision.dtype and left.along_depth
        if not is_plain or left.width < CHUNK or product.batch > 1:
            return None
        if image.touched_bytes < _FEWEST_BYTES or any(
            s <= 0 for a in image.view.axes for _, s in a
        ):
            return None
        _, rows, depth = left.view.axes
        if not left.padded and len(rows) == len(depth) == 1 and rows[0][1] >= product.depth:
            return TensorMap(left.view.offset, (product.depth, product.rows), (rows[0][1],))
        return _of_patches(workload) if isinstance(workload.family, Conv) else None

    def encode(self, source: Buffer, tile_rows: int) -> Expr:
        """Write the host's statements, and return the kernel's argument."""
        made = let(tirx.op.tvm_stack_alloca("tensormap", 1))
        numbers = [tile_rows, *self.sizes, *(ELEMENT_BYTES * each for each in self.strides)]
        function = "fusetune_map_matrix"
        if axis := self.window:
            reach = (axis.taps - 1) * axis.dilation
            function = "fusetune_map_patches"
            numbers += [-axis.before, axis.after - reach, axis.stride]
        longs = (tirx.IntImm("int64", each) for each in numbers)
        status = tirx.call_extern(
            "int32", function, made, tirx.address_of(source[self.offset]), *longs
        )
        with when(status != 0):
            tir.evaluate(tirx.op.tvm_throw_last_error())
        return made

    def corner(self, top: Index) -> list[Index]:
        """Return the coordinates of the tile's first row, but for the innermost."""
        if self.window is None:
            return [top]
        image, *pixel = unravel(top, self.pixels)
        return [*(let(self.window.point(each, 0)) for each in reversed(pixel)), image]

    def copy(
        self, target: Place, encoded: Expr, corner: list[Index], step: Index, barrier: Place
    ) -> None:
        """Rows and depths beyond the factor's edges, and the padding, arrive as zeros."""
        tap: list[Index] = []
        if axis := self.window:
            *tap, step = unravel(step, [axis.taps, axis.taps, self.sizes[0] // LINE])
            tap = [each * axis.dilation for each in reversed(tap)]
        hopper.copy_mapped(target, encoded, [step * LINE, *corner], tap, barrier)


def _of_patches(workload: Workload) -> TensorMap | None:
    """The window must be square, and the image must have its channels last, in whole lines."""
    view, axes = workload.operands[0].view, window_axes(workload)
    if len(axes) != 2 or len({replace(axis, length=0) for axis in axes}) > 1:
        return None
    axis, (images, channels, height, width) = axes[0], view.shape
    reach = max(axis.before, axis.after, (axis.taps - 1) * axis.dilation)
    if channels % LINE or axis.stride > _LONGEST_STRIDE or reach > _WIDEST_REACH:
        return None
    sizes, strides, least = (channels, width, height, images), [], channels
    for size, factors in zip(sizes[1:], (view.axes[i] for i in (3, 2, 0)), strict=True):
        strides.append(factors[0][1] if factors else least)
        if strides[-1] < least or strides[-1] % CHUNK:
            return None
        least = size * strides[-1]
    if view.offset % CHUNK:
        return None
    pixels = (images, *workload.output.shape[2:])
    return TensorMap(view.offset, sizes, tuple(strides), axis, pixels)

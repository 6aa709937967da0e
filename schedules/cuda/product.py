"""A matmul or a convolution as the products that the GEMM and GEMV templates compute."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fusetune.core.device import Gpu
from fusetune.core.families import Conv, Matmul
from fusetune.core.families.family import Family
from fusetune.core.precision import NARROW
from fusetune.core.size import gcd, magnitude
from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.schedules import matrices
from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.instructions import WIDEST_BYTES
from fusetune.schedules.cuda.occupancy import SECTOR_BYTES
from fusetune.schedules.cuda.tensor import Run, Writer, item_bytes, run_length
from fusetune.schedules.template import Knobs, Template
from fusetune.schedules.windows import window_axes
from fusetune.tir.statements import Buffer, Expr, Index, ceil_div, parameter, unravel


@dataclass(frozen=True)
class Factor:
    """One side of the product, as a [batch, outer, depth] map onto `size` elements.

    The patches of a padded convolution reach outside the image: `padded` is then its workload.
    """

    view: View
    size: int
    dtype: str
    padded: Workload | None = None

    @cached_property
    def _strides(self) -> list[float]:
        return [magnitude(axis[-1][1]) or np.inf if axis else np.inf for axis in self.view.axes[1:]]

    @cached_property
    def along_depth(self) -> bool:
        """Whether neighbours in depth lie closer in memory than neighbours in the outer axis."""
        outer, depth = self._strides
        return depth <= outer

    @cached_property
    def width(self) -> int:
        """How many elements one load can take, in the direction that `along_depth` says."""
        width = run_length(self.view, 2 if self.along_depth else 1, self.dtype)
        if self.dtype == "int8":
            # Converted to float32, these fill one store to shared memory.
            return gcd(width, 4)
        if self.padded is None:
            return width
        # No load may be partly in the padding.
        return gcd(width, self.padded.operands[1].shape[1]) if self.along_depth else 1

    @cached_property
    def bytes_per_element(self) -> float:
        """What reading an element moves, with the rest of its sector if that is not used."""
        return min(SECTOR_BYTES, item_bytes(self.dtype) * min(self._strides))

    @property
    def tap_depth(self) -> int:
        """The length of the runs of the depth that lie in the padding, or out of it, as one."""
        return self.padded.operands[1].shape[1] if self.padded else self.view.shape[2]

    def outside_padding(self, outer: Index, depth: Index) -> list[Expr]:
        if self.padded is None:
            return []
        images, _, *pixels = self.padded.output.shape
        _, channels, *taps = self.padded.operands[1].shape
        pixel, tap = unravel(outer, [images, *pixels])[1:], unravel(depth, [*taps, channels])[:-1]
        return [
            threads.inside(axis.point(p, t), axis.length)
            for axis, p, t in zip(window_axes(self.padded), pixel, tap, strict=True)
            if axis.before or axis.after
        ]


class Product:
    """result[b, row, column] = Σ left[b, row, k] · right[b, column, k].

    A convolution's groups are the batch, its output pixels the rows, and (tap, channel) the depth.
    No patch matrix is stored. A constant right side is packed in the workload's precision, along
    the depth or along the columns, in lines of whole 16-byte loads.
    """

    def __init__(self, workload: Workload, *, pack_along_depth: bool) -> None:
        self._workload, self._pack_along_depth = workload, pack_along_depth
        self._is_conv, (left, right) = isinstance(workload.family, Conv), workload.operands[:2]
        if self._is_conv:
            self.left, weights = self._patches(), matrices.filter_matrices(workload)
        else:
            self.left = Factor(self._arrange(left.view), left.size, left.dtype)
            weights = self._arrange(right.view)
        self._unpacked = Factor(weights.permute([0, 2, 1]), right.size, right.dtype)
        self.right = self._packed() if right.constant else self._unpacked
        self.batch, self.rows, self.depth = self.left.view.shape
        self.columns = weights.shape[2]
        self.shortest_run = 2 if workload.pairs else 1

    def _arrange(self, view: View) -> View:
        if self._is_conv:
            return matrices.as_pixels(view)
        return matrices.as_matrices(self._workload, view)

    def _patches(self) -> Factor:
        image, axes = self._workload.operands[0], window_axes(self._workload)
        view = matrices.channels_last(image.view)
        corner = view.locate([0, *(-axis.before for axis in axes), 0])
        patches = matrices.patches(self._workload, replace(view, offset=corner))
        is_padded = any(axis.before or axis.after for axis in axes)
        return Factor(patches, image.size, image.dtype, self._workload if is_padded else None)

    def _packed(self) -> Factor:
        dtype = "int8" if self._unpacked.dtype == "int8" else self._workload.precision.dtype
        shape, width = list(self._unpacked.view.shape), WIDEST_BYTES // item_bytes(dtype)
        order = [0, 1, 2] if self._pack_along_depth else [0, 2, 1]
        shape[order[2]] = ceil_div(shape[order[2]], width) * width
        return Factor(View.dense(shape, order), prod(shape), dtype)

    def pack(self, position: int, buffer: NDArray[Any]) -> NDArray[Any]:
        if position != 1:
            return buffer
        packed = np.zeros(self.right.view.shape, self.right.dtype)
        # A weight beyond float16's range becomes infinite, which verification then reports.
        with np.errstate(over="ignore"):
            packed[:, : self.columns, : self.depth] = self._unpacked.view.gather(buffer)
        return packed if self._pack_along_depth else packed.transpose(0, 2, 1)

    @property
    def joined_fragments(self) -> int:
        """Enough for a lane to fill a 16-byte store. Only whole lines can be reordered."""
        is_small = self._workload.output.dtype in NARROW or self._workload.pairs
        return (4 if is_small else 2) if self.right.along_depth else 1

    @cached_property
    def result_bytes(self) -> int:
        return sum(o.touched_bytes for o in (*self._workload.extras, *self._workload.outputs))

    @cached_property
    def dram_traffic(self) -> int:
        right = self._workload.operands[1].touched_bytes
        if self._workload.operands[1].constant:
            right = self.right.size * item_bytes(self.right.dtype)
        return self._workload.operands[0].touched_bytes + right + self.result_bytes

    def tiles(self, rows: int, columns: int) -> tuple[int, int, int]:
        """Return the batch, and the tiles of that size down and across."""
        return self.batch, ceil_div(self.rows, rows), ceil_div(self.columns, columns)

    def declare(self, right_size: int | None = None) -> tuple[Buffer, Buffer, Writer]:
        """Declare the function's inputs and its output. A template that packs the right side
        further gives its size.
        """
        left = parameter(self.left.size, self.left.dtype)
        right = parameter(right_size or self.right.size, self.right.dtype)
        return left, right, self.declare_writer()

    def declare_writer(self) -> Writer:
        return Writer.declare(self._workload, self._arrange)

    def write(self, writer: Writer, indices: Sequence[Index], count: int, values: Run) -> None:
        """Write a run of results that starts at [batch, row, column] and lies inside the row.

        `count` is a multiple of `shortest_run`, and the column is a multiple of `count`.
        """
        assert count % self.shortest_run == 0
        writer.write(self.written(indices), count, values)

    def written(self, indices: Sequence[Index]) -> Sequence[Index]:
        """Return the writer's own indices for [batch, row, column]."""
        batch, row, column = indices
        return [row, batch * self.columns + column] if self._is_conv else indices


class ProductTemplate(Template[Gpu]):
    """What the GEMMs and the GEMVs share: the product, and the packing of its weights."""

    computes: ClassVar[tuple[type[Family], ...]] = (Matmul, Conv)
    packs_along_depth: ClassVar[bool] = True

    @cached_property
    def product(self) -> Product:
        return Product(self.workload, pack_along_depth=self.packs_along_depth)

    def pack(self, knobs: Knobs, position: int, buffer: NDArray[Any]) -> NDArray[Any]:
        return self.product.pack(position, buffer)

    def packing(self, knobs: Knobs) -> Hashable:
        return "along the depth" if self.packs_along_depth else "along the columns"

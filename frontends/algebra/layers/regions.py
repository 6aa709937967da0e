"""RoiAlign: pools each box of an image to a fixed size, from bilinear samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from typing import Any

from tvm import tirx

from fusetune.core.size import gcd
from fusetune.frontends.algebra import loops
from fusetune.frontends.algebra.indexing import require_indices
from fusetune.frontends.algebra.layers.sampling import clamp
from fusetune.frontends.algebra.lengths import filled
from fusetune.frontends.algebra.loops import Vector, fixed
from fusetune.frontends.algebra.tensor import Tensor, emit_kernel
from fusetune.tir.sizes import formula
from fusetune.tir.statements import Expr, serial, when

_CHANNELS_TOGETHER = 32


def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    size: Sequence[int],
    *,
    scale: float,
    samples: int,
    aligned: bool,
    mode: str = "avg",
) -> Tensor:
    """Return [boxes, channels, *size]. A box is (x1, y1, x2, y2), in the image of its number.

    A bin has `samples` along each axis, or if that is not positive, one for each pixel it spans.
    `aligned` is torchvision's name for ONNX's `half_pixel`. `mode` is `avg`, or ONNX's `max`.
    """
    if mode not in ("avg", "max"):
        raise ValueError(f"the mode {mode!r} is not supported")
    if x.rank != 4 or not x.is_float or not all(x.shape[2:]) or len(size) != 2 or min(size) < 1:
        raise ValueError(f"{x.dtype}{list(x.shape)} cannot be pooled to {list(size)}")
    if images.rank != 1 or boxes.shape != (images.size, 4):
        raise ValueError(f"boxes of shape {boxes.shape} do not fit images of {images.shape}")
    if not boxes.size or not x.shape[1]:
        return x.like(0).broadcast((images.size, x.shape[1], *size))
    require_indices(images, x.shape[0], from_end=False)
    live = boxes.live or images.live
    owners = images.astype("int64")
    if live and owners.array is None:
        owners = filled(owners.relabelled(live), -1)
    operands = x.move(1, -1), boxes.astype(x.dtype).relabelled(None), owners
    result = emit_kernel(
        "roi_align",
        _pool_regions,
        *(each.reshape([-1]) for each in operands),
        shape=x.shape,
        size=list(size),
        scale=float(scale),
        samples=max(samples, 0),
        aligned=aligned,
        mode=mode,
    )
    return result.reshape([images.size, *size, x.shape[1]]).move(-1, 1).relabelled(live)


@dataclass(frozen=True)
class _Samples:
    """A bin's `count` samples along an axis. Only `visited` from `first` on can be inside."""

    length: int
    start: Expr
    step: Expr
    count: Expr
    first: Expr
    visited: Expr

    @contextmanager
    def each(self) -> Iterator[tuple[Expr, list[tuple[Expr, Expr]]]]:
        """Loop over them. Give whether one is inside, and its two neighbours with their weights."""
        dtype = self.start.ty.dtype
        with serial(self.visited) as number:
            at = fixed(self.start + (self.first + number.astype(dtype) + 0.5) * self.step)
            is_inside = tirx.And(at >= -1, at <= self.length)
            held = fixed(clamp(at, 0, self.length - 1))
            low = fixed(tirx.min(held.astype("int64"), self.length - 1))
            part = fixed(held - low.astype(dtype))
            yield is_inside, [(low, 1 - part), (tirx.min(low + 1, self.length - 1), part)]


def _bin(start: Expr, width: Expr, length: int, samples: int) -> _Samples:
    count = fixed(tirx.const(samples, width.ty.dtype) if samples else tirx.ceil(width))
    step = fixed(width / count)
    if samples:
        return _Samples(length, start, step, count, tirx.const(0, width.ty.dtype), samples)
    # Samples are at least half a pixel apart, so the work is bounded however large the box is.
    first = fixed(clamp(tirx.floor((-1 - start) / step) - 1, 0, 2**60))
    visited = fixed(clamp(count - first, 0, 2 * length + 8).astype("int64"))
    return _Samples(length, start, step, count, first, visited)


def _pool_regions(
    *operands: Any,
    shape: Sequence[int],
    size: Sequence[int],
    scale: float,
    samples: int,
    aligned: bool,
    mode: str,
) -> Any:
    """Channels come last. A box whose image does not exist gives zeros.

    parallel for each bin of each box, and each block of channels:
        for each sample of the bin: for each channel of the block: take in its four neighbours
    """
    images, channels, height, width = shape
    block, dtype = gcd(channels, _CHANNELS_TOGETHER), str(operands[0].dtype)
    total = formula(operands[2].shape[0]) * size[0] * size[1] * channels
    zero, one = tirx.const(0, dtype), tirx.const(1, dtype)

    def write(pixels: Vector, corners: Vector, owners: Vector, result: Vector) -> None:
        def along(box: Expr, axis: int, number: Expr) -> _Samples:
            low, high = (
                corners[4 * box + i - axis] * tirx.const(scale, dtype) - 0.5 * aligned
                for i in (1, 3)
            )
            extent = fixed((high - low if aligned else tirx.max(high - low, one)) / size[axis])
            return _bin(
                fixed(low + number.astype(dtype) * extent), extent, shape[2 + axis], samples
            )

        with loops.parallel(total // block) as task:
            own, cell = fixed(task * block), fixed(task * block // channels)
            box = fixed(cell // (size[0] * size[1]))
            with serial(block) as c:
                result[own + c] = zero
            with when(tirx.And(owners[box] >= 0, owners[box] < images)):
                rows = along(box, 0, cell // size[1] % size[0])
                columns = along(box, 1, cell % size[1])
                origin = fixed(owners[box] * (height * width * channels) + own % channels)
                taken = loops.Variable(zero, dtype)
                with (
                    rows.each() as (row_inside, ys),
                    columns.each() as (column_inside, xs),
                    when(tirx.And(row_inside, column_inside)),
                ):
                    taps = [
                        (fixed(origin + (y * width + x) * channels), fixed(a * b))
                        for y, a in ys
                        for x, b in xs
                    ]
                    with serial(block) as c:
                        t, old = [pixels[at + c] * weight for at, weight in taps], result[own + c]
                        if mode == "avg":
                            result[own + c] = old + (t[0] + t[1] + t[2] + t[3])
                        else:
                            peak = tirx.max(tirx.max(t[0], t[1]), tirx.max(t[2], t[3]))
                            result[own + c] = tirx.Select(
                                taken.value > 0, tirx.max(old, peak), peak
                            )
                    taken.value += one
                # A sample outside the image counts as 0.
                count = fixed(rows.count * columns.count)
                floor = tirx.Select(taken.value < count, zero, tirx.const(-inf, dtype))
                with when(taken.value > 0), serial(block) as c:
                    old = result[own + c]
                    result[own + c] = old / count if mode == "avg" else tirx.max(old, floor)

    return loops.by_statements(write, operands, [(total, dtype)])

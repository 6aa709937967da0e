"""The sliding windows of pooling and depthwise convolution, on any device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from fusetune.core.families import Conv, Pool
from fusetune.core.families.windowed import Windowed
from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.schedules.long_sums import PRODUCT_CHAIN, ROW_CHAIN
from fusetune.tir.statements import Expr, Index, integer, let


@dataclass(frozen=True)
class WindowAxis:
    """One spatial axis: the input's `length`, and how the window moves along it."""

    length: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    def point(self, pixel: Index, tap: Index) -> Index:
        """Return where a tap of an output pixel falls in the input."""
        return pixel * self.stride + tap * self.dilation - self.before

    def tap_range(self, pixel: Expr, *, with_padding: bool = False) -> tuple[Expr, Expr]:
        """Return the taps of an output pixel that fall in the input."""
        start, stop = (-self.before, self.length + self.after) if with_padding else (0, self.length)
        origin = self.point(pixel, 0)
        low = tirx.max((start - origin + self.dilation - 1) // self.dilation, 0)
        high = tirx.min((stop - origin + self.dilation - 1) // self.dilation, self.taps)
        return low, tirx.max(high, low)


def useful_taps(workload: Workload, first: Index, count: int, skips: Expr) -> tuple[Expr, Expr]:
    """Return the taps of the first axis that `count` output pixels have outside the padding, or all
    unless it `skips`. On an image of 7×7, the others are a tenth of all.
    """
    axis, (_, _, height, *rest) = window_axes(workload)[0], workload.output.shape
    top, bottom = (let(each // prod(rest)) for each in (first, first + count - 1))
    skips = tirx.And(skips, tirx.EQ(top // height, bottom // height))
    low, high = axis.tap_range(bottom % height)[0], axis.tap_range(top % height)[1]
    ends = zip((low, high), map(integer, (0, axis.taps)), strict=True)
    low, high = (let(tirx.Select(skips, own, whole)) for own, whole in ends)
    return low, high


def window_axes(workload: Workload) -> list[WindowAxis]:
    window, lengths = workload.attributes(Windowed), workload.operands[0].shape[2:]
    taps = window.taps(workload.operands)
    columns = zip(lengths, taps, window.strides, window.dilation, strict=True)
    return [WindowAxis(*c, *pair) for c, pair in zip(columns, window.padding, strict=True)]


def chain_of(workload: Workload) -> tuple[Index, int]:
    """Return the additions in a window, and how many of them may form one chain."""
    taps, family = prod(axis.taps for axis in window_axes(workload)), workload.family
    return (
        (0 if family.is_max else taps, ROW_CHAIN)
        if isinstance(family, Pool)
        else (taps, PRODUCT_CHAIN)
    )


def average_divisor(workload: Workload, pixel: Sequence[Expr]) -> Expr:
    """Count a window's taps. Those beyond the padding, which ceil mode can give, never count."""
    ranges = (
        axis.tap_range(index, with_padding=workload.attributes(Pool).count_padding)
        for axis, index in zip(window_axes(workload), pixel, strict=True)
    )
    return tirx.convert(prod(high - low for low, high in ranges)).astype("float32")


def is_depthwise(workload: Workload) -> bool:
    """Tell whether each channel has one constant filter of its own."""
    if not isinstance(conv := workload.family, Conv):
        return False
    image, filters = workload.operands[:2]
    return filters.constant and conv.groups == image.shape[1] == filters.shape[0]


def packed_filters(workload: Workload) -> View:
    """Return the [tap..., channel] layout of a depthwise convolution's weights."""
    channels, _, *taps = workload.operands[1].shape
    return View.dense([*taps, channels])


def pack_filters(workload: Workload, buffer: NDArray[Any]) -> NDArray[Any]:
    return np.moveaxis(workload.operands[1].view.gather(buffer)[:, 0], 0, -1)

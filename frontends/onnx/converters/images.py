"""ONNX's convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from fusetune.core.region import maximum
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.converters import Converter, convert, integers
from fusetune.frontends.algebra.indexing import positions, scatter, take
from fusetune.frontends.algebra.layers import pools
from fusetune.frontends.algebra.layers.convolutions import (
    convolve,
    convolve_deformed,
    convolve_transposed,
    lengthened,
)
from fusetune.frontends.algebra.layers.folding import col2im
from fusetune.frontends.algebra.layers.windows import Window, make_windows
from fusetune.frontends.algebra.reductions import reduce
from fusetune.frontends.algebra.tensor import Tensor, iota
from fusetune.frontends.onnx.converters.node import Node

Sizes = Sequence[int] | None


def _windows(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> list[Window]:
    if auto_pad not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad={auto_pad!r} is not supported")
    pads = None if auto_pad == "VALID" else pads
    windows = make_windows(x.shape[2:], kernel_shape, strides, dilations, pads)
    return [w.same(upper=auto_pad == "SAME_UPPER") if "SAME" in auto_pad else w for w in windows]


def _weight_windows(x: Tensor, weight: Tensor, placing: dict[str, Any]) -> list[Window]:
    if tuple(placing.setdefault("kernel_shape", weight.shape[2:])) != weight.shape[2:]:
        raise ValueError(f"its kernel_shape is not that of its weights, {weight.shape}")
    return _placed(x, placing)


def _placed(x: Tensor, placing: dict[str, Any]) -> list[Window]:
    return list(convert(_windows, [x], placing))


def _conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **placing: Any
) -> Tensor:
    return convolve(x, weight, bias, _weight_windows(x, weight, placing), group)


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    **placing: Any,
) -> Tensor:
    windows, auto_pad = _weight_windows(x, weight, placing), placing.get("auto_pad", "")
    longer = lengthened(windows, output_padding)
    for i, w in enumerate(windows) if output_shape or "SAME" in auto_pad else ():
        wanted = output_shape[i - len(windows)] if output_shape else w.length * w.stride
        whole, extra = (w.length - 1) * w.stride + w.span, w.after - longer[i].after
        before = (maximum(whole + extra - wanted, 0) + (auto_pad != "SAME_UPPER")) // 2
        longer[i] = replace(w, before=before, after=whole - before - wanted)
    return convolve_transposed(x, weight, bias, longer, group)


def _deform_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **placing: Any,
) -> Tensor:
    windows = _weight_windows(x, weight, placing)
    if offsets.shape[1:2] != (offset_group * len(windows) * prod(weight.shape[2:]),):
        raise ValueError(
            f"offsets of shape {offsets.shape} do not fit {offset_group} offset groups"
        )
    return convolve_deformed(x, weight, bias, offsets, mask, windows, group)


def _col2im(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    lengths, taps = integers(image_shape, "image_shape"), integers(block_shape, "block_shape")
    return col2im(x, make_windows(lengths, taps, strides, dilations, pads))


def _rounds_up(ceil_mode: int, placing: dict[str, Any]) -> bool:
    return bool(ceil_mode) and "SAME" not in placing.get("auto_pad", "")


def _max_pool(
    x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, node: Node, **placing: Any
) -> Sequence[Tensor]:
    windows, ceil = _placed(x, placing), _rounds_up(ceil_mode, placing)
    pooled = pools.max_pool(x, windows, ceil)
    if not node.gives(1):
        return [pooled]
    found = pools.where_largest(x, [w.places(w.count(ceil)) for w in windows])
    pixels = prod(x.shape[2:])
    if storage_order:
        found = take(
            iota(pixels).reshape(x.shape[:1:-1]).permute(range(len(windows))[::-1]).reshape([-1]),
            found,
            0,
        )
    starts = positions(x.shape[:2])
    return pooled, found + ((starts[0] * x.shape[1] + starts[1]) * pixels).reshape(
        [*x.shape[:2], *[1] * len(windows)]
    )


def _average_pool(
    x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **placing: Any
) -> Tensor:
    ceil = _rounds_up(ceil_mode, placing)
    windows = _placed(x, placing)
    if count_include_pad and any(
        w.dilation > 1 and w.covering(w.count(ceil)) != w for w in windows
    ):
        raise ValueError(
            "ONNX's own tests and ONNX Runtime disagree on count_include_pad where a dilated "
            "window overhangs by ceil_mode; pad the input explicitly"
        )
    return pools.average_pool(x, windows, ceil, bool(count_include_pad))


def _lp_pool(x: Tensor, *, ceil_mode: int = 0, p: int = 2, **placing: Any) -> Tensor:
    powers, ceil = el.power(el.absolute(x), p), _rounds_up(ceil_mode, placing)
    return el.power(pools.sum_pool(powers, _placed(x, placing), ceil), 1 / p)


def _max_unpool(
    x: Tensor, indices: Tensor, output_shape: Tensor | None = None, **placing: Any
) -> Tensor:
    sizes = [(w.length - 1) * w.stride + w.taps - w.before - w.after for w in _placed(x, placing)]
    shape = integers(output_shape, "output_shape") if output_shape else [*x.shape[:2], *sizes]
    return scatter(x.like(0).broadcast(shape).reshape([-1]), [indices], x).reshape(shape)


def _globally(op: str, x: Tensor) -> Tensor:
    return reduce(op, x, range(2, x.rank), True)


CONVERTERS: dict[str, Converter] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "DeformConv": _deform_conv,
    "Col2Im": _col2im,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "LpPool": _lp_pool,
    "MaxUnpool": _max_unpool,
    "GlobalAveragePool": lambda x: _globally("mean", x),
    "GlobalMaxPool": lambda x: _globally("max", x),
    "GlobalLpPool": lambda x, *, p=2: el.power(
        _globally("sum", el.power(el.absolute(x), p)), 1 / p
    ),
}

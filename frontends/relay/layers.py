"""Relay's `nn` and `image` operators, with the defaults that its text leaves out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.converters import Converter, integer
from fusetune.frontends.algebra.layers import activations as act
from fusetune.frontends.algebra.layers import norms, pools, resampling
from fusetune.frontends.algebra.layers.convolutions import convolve, convolve_transposed, lengthened
from fusetune.frontends.algebra.layers.windows import make_windows
from fusetune.frontends.algebra.products import matmul
from fusetune.frontends.algebra.reductions import softmax
from fusetune.frontends.algebra.shapes import along, pad
from fusetune.frontends.algebra.symbols import ratio
from fusetune.frontends.algebra.tensor import Tensor

Sizes = Sequence[int] | None


def _relaid(x: Tensor, old: str, new: str) -> Tensor:
    if sorted(old) != sorted(new):
        raise ValueError(f"the layout {max(old, new, key=len)!r} is not supported")
    return x.permute([old.index(axis) for axis in new])


def _channels_first(
    rank: int, x: Tensor, layout: str, out_layout: str, compute: Callable[[Tensor], Tensor]
) -> Tensor:
    usual = "NC" + "DHW"[-rank:]
    return _relaid(
        compute(_relaid(x, layout or usual, usual)), usual, out_layout or layout or usual
    )


def _as(dtype: str, x: Tensor) -> Tensor:
    """Operands are converted to `out_dtype` before they are multiplied."""
    return x.astype(dtype) if dtype not in ("", "void", None) else x


def _conv(
    rank: int,
    transposed: bool,
    x: Tensor,
    weight: Tensor,
    *,
    strides: Sizes = None,
    padding: Sizes = None,
    dilation: Sizes = None,
    output_padding: Sizes = None,
    groups: int = 1,
    channels: int | None = None,
    kernel_size: Sizes = None,
    data_layout: str = "",
    kernel_layout: str = "",
    out_layout: str = "",
    out_dtype: str = "",
) -> Tensor:
    usual = ("IO" if transposed else "OI") + "DHW"[-rank:]
    weight = _as(out_dtype, _relaid(weight, kernel_layout or usual, usual))

    def compute(image: Tensor) -> Tensor:
        windows = make_windows(image.shape[2:], weight.shape[2:], strides, dilation, padding)
        if transposed:
            longer = lengthened(windows, output_padding)
            result = convolve_transposed(image, weight, None, longer, groups)
        elif output_padding:
            raise ValueError("its attribute 'output_padding' is not supported")
        else:
            # Depthwise weights may have their multiplier in the place of the input channels.
            is_depthwise = 1 < groups == image.shape[1] == weight.shape[0]
            filters = weight.reshape([-1, 1, *weight.shape[2:]]) if is_depthwise else weight
            result = convolve(image, filters, None, windows, groups)
        has_other_taps = kernel_size and tuple(kernel_size) != weight.shape[2:]
        if has_other_taps or channels not in (None, result.shape[1]):
            raise ValueError(f"its weights, {weight.shape}, do not fit channels and kernel_size")
        return result

    return _channels_first(rank, _as(out_dtype, x), data_layout, out_layout, compute)


def _pool(
    rank: int,
    is_max: bool,
    x: Tensor,
    *,
    pool_size: Sequence[int],
    strides: Sizes = None,
    dilation: Sizes = None,
    padding: Sizes = None,
    layout: str = "",
    out_layout: str = "",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Tensor:
    def compute(image: Tensor) -> Tensor:
        windows = make_windows(image.shape[2:], pool_size, strides, dilation, padding)
        for w in windows if ceil_mode else ():
            if w.count(True) * w.stride < w.before + w.length + w.after - w.span + w.stride:
                raise ValueError("ceil_mode gives it a last window that holds only padding")
        if is_max:
            return pools.max_pool(image, windows, bool(ceil_mode))
        return pools.average_pool(image, windows, bool(ceil_mode), bool(count_include_pad))

    return _channels_first(rank, x, layout, out_layout, compute)


def _adaptive_pool(
    kind: str, x: Tensor, *, output_size: Sizes = None, layout: str = "", out_layout: str = ""
) -> Tensor:
    def compute(image: Tensor) -> Tensor:
        sizes = np.broadcast_to(output_size, 2).tolist() if output_size else image.shape[2:]
        return pools.adaptive_pool(kind, image, sizes)

    return _channels_first(2, x, layout, out_layout, compute)


def _global_pool(kind: str, x: Tensor, *, layout: str = "", out_layout: str = "") -> Tensor:
    return _adaptive_pool(kind, x, output_size=[1], layout=layout, out_layout=out_layout)


def _product(
    a: Tensor,
    b: Tensor,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: str = "",
) -> Tensor:
    a, b = a.move(-1, -2) if transpose_a else a, b.move(-1, -2) if transpose_b else b
    return matmul(_as(out_dtype, a), _as(out_dtype, b))


def _batch_matmul(
    a: Tensor,
    b: Tensor,
    *,
    transpose_a: bool = False,
    transpose_b: bool | None = None,
    out_dtype: str = "",
) -> Tensor:
    """With no `transpose_b`, Relay transposed `b` until TVM 0.7, and has not done so since."""
    if transpose_b is None:
        depth = a.shape[a.axis(-2 if transpose_a else -1)]
        if b.shape[-2:] == (depth, depth) and depth > 1:
            raise ValueError(
                "it has no transpose_b, whose default depends on the TVM that printed it; add "
                "transpose_b=True for TVM 0.7 and older, and transpose_b=False otherwise"
            )
        transpose_b = b.shape[-1:] == (depth,) and b.shape[-2:-1] != (depth,)
    return _product(a, b, transpose_a=transpose_a, transpose_b=transpose_b, out_dtype=out_dtype)


def _dense(x: Tensor, weight: Tensor, *, units: int | None = None, out_dtype: str = "") -> Tensor:
    if weight.rank != 2 or units not in (None, weight.shape[0]):
        raise ValueError(f"its weights have the shape {weight.shape}, and not (units, inputs)")
    return _product(x, weight, transpose_b=True, out_dtype=out_dtype)


def _batch_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor,
    variances: Tensor,
    *,
    axis: int = 1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> tuple[Tensor, ...]:
    weights = gamma if scale else None, beta if center else None
    return norms.batch_norm(x, axis, *weights, mean, variances, epsilon), mean, variances


def _layer_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Tensor:
    weights = gamma if scale else None, beta if center else None
    return norms.layer_norm(x.move(axis, -1), -1, *weights, epsilon).move(-1, axis)


def _pad(
    x: Tensor, pad_value: Any = 0, *, pad_width: Sequence[Sequence[int]], pad_mode: str = "constant"
) -> Tensor:
    return pad(x, pad_width, pad_mode, pad_value)


def _resize(
    x: Tensor,
    *,
    size: Sequence[int],
    roi: Any = None,
    layout: str = "",
    method: str = "linear",
    coordinate_transformation_mode: str = "half_pixel",
    rounding_method: str = "round",
    cubic_alpha: float = -0.5,
    cubic_exclude: int = 0,
    extrapolation_value: float = 0,
    out_dtype: str = "",
) -> Tensor:
    """`roi` and `extrapolation_value` serve only `tf_crop_and_resize`, which is refused."""
    convention = coordinate_transformation_mode
    if method not in ("nearest_neighbor", "linear", "bilinear", "cubic", "bicubic"):
        raise ValueError(f"the method {method!r} is not supported")
    rule = rounding_method or ("round" if convention == "align_corners" else "floor")

    def compute(image: Tensor) -> Tensor:
        nearest = {}
        for axis, count in zip((2, 3), size, strict=True):
            length = image.shape[axis]
            at = resampling.source_coordinates(convention, length, count, ratio(count, length))
            if method != "nearest_neighbor":
                kind = resampling.Filter(
                    cubic_alpha if "cubic" in method else None, None, bool(cubic_exclude)
                )
                image = resampling.interpolate(image, axis, at, kind)
            else:
                # Relay allows for a coordinate that rounding has moved off a whole number.
                at = at + {"floor": 1e-5, "ceil": -1e-5}.get(rule, 0)
                nearest[axis] = resampling.nearest_indices(
                    at, "round_prefer_ceil" if rule == "round" else rule
                )
        return resampling.pick_nearest(image, nearest)

    return _as(out_dtype, _channels_first(2, x, layout, "", compute))


def _upsampling(
    x: Tensor,
    *,
    scale_h: float = 1,
    scale_w: float = 1,
    layout: str = "NCHW",
    method: str = "nearest_neighbor",
    align_corners: bool = False,
) -> Tensor:
    _, _, height, width = _relaid(x, layout, "NCHW").shape
    size = [
        integer(el.floor(Tensor(float(s)) * n + 0.5), "size")
        for s, n in ((scale_h, height), (scale_w, width))
    ]
    mode = "align_corners" if align_corners else "asymmetric"
    return _resize(
        x,
        size=size,
        layout=layout,
        method=method,
        coordinate_transformation_mode=mode,
        rounding_method="",
    )


CONVERTERS: dict[str, Converter] = {
    **{f"nn.conv{n}d": partial(_conv, n, False) for n in (1, 2, 3)},
    "nn.conv2d_transpose": partial(_conv, 2, True),
    **{
        f"nn.{k}_pool{n}d": partial(_pool, n, k == "max") for k in ("max", "avg") for n in (1, 2, 3)
    },
    "nn.global_avg_pool2d": partial(_global_pool, "mean"),
    "nn.global_max_pool2d": partial(_global_pool, "max"),
    "nn.adaptive_avg_pool2d": partial(_adaptive_pool, "mean"),
    "nn.adaptive_max_pool2d": partial(_adaptive_pool, "max"),
    "nn.dense": _dense,
    "nn.batch_matmul": _batch_matmul,
    "nn.bias_add": lambda x, bias, *, axis=1: x + along(bias, x.axis(axis), x.rank),
    "nn.batch_norm": _batch_norm,
    "nn.layer_norm": _layer_norm,
    "nn.relu": act.relu,
    "nn.leaky_relu": lambda x, *, alpha=0.25: act.leaky_relu(x, alpha),
    "nn.prelu": lambda x, slope, *, axis=1: act.leaky_relu(x, along(slope, x.axis(axis), x.rank)),
    "nn.softmax": lambda x, *, axis=-1: softmax(x, axis),
    "nn.log_softmax": lambda x, *, axis=-1: softmax(x, axis, log=True),
    "nn.batch_flatten": lambda x: x.reshape([x.shape[x.axis(0)], math.prod(x.shape[1:])]),
    "nn.dropout": lambda x, *, rate=0.5: (x, x.like(1).broadcast(x.shape)),
    "nn.pad": _pad,
    "nn.upsampling": _upsampling,
    "image.resize2d": _resize,
}

"""ATen's convolutions, pools, normalisations, resizing and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fusetune.core.region import are_equal
from fusetune.frontends.algebra.converters import Converter
from fusetune.frontends.algebra.elementwise import rsqrt
from fusetune.frontends.algebra.layers import norms, pools, resampling
from fusetune.frontends.algebra.layers.attention import attend, causal_mask, share_heads
from fusetune.frontends.algebra.layers.convolutions import convolve, convolve_transposed, lengthened
from fusetune.frontends.algebra.layers.sampling import sample_grid
from fusetune.frontends.algebra.layers.windows import make_windows
from fusetune.frontends.algebra.symbols import ratio, settled
from fusetune.frontends.algebra.tensor import Tensor, iota
from fusetune.frontends.torch.converters.node import Node, as_tensor

Sizes = Sequence[int]


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    windows = make_windows(x.shape[2:], weight.shape[2:], stride, dilation, padding)
    if not transposed:
        return convolve(x, weight, bias, windows, groups)
    return convolve_transposed(x, weight, bias, lengthened(windows, output_padding), groups)


def _batched(x: Tensor, rank: int) -> Tensor:
    return x if x.rank == rank + 2 else x.reshape([1, *x.shape])


def _max_pool(
    rank: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (),
    dilation: Sizes = (),
    ceil_mode: bool = False,
    *,
    node: Node,
) -> list[Tensor]:
    x = _batched(x, rank)
    windows = make_windows(x.shape[2:], kernel, stride or kernel, dilation, padding)
    results = [pools.max_pool(x, windows, ceil_mode)]
    if 1 in node.used:
        results.append(pools.where_largest(x, [w.places(w.count(ceil_mode)) for w in windows]))
    return [each.reshape(node.shape) for each in results]


def _average_pool(
    rank: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    node: Node,
) -> Tensor:
    x = _batched(x, rank)
    windows = make_windows(x.shape[2:], kernel, stride or kernel, None, padding)
    if divisor_override:
        return (pools.sum_pool(x, windows, ceil_mode) / divisor_override).reshape(node.shape)
    return pools.average_pool(x, windows, ceil_mode, count_include_pad).reshape(node.shape)


def _adaptive_max_pool(x: Tensor, counts: Sizes, *, node: Node) -> list[Tensor]:
    x = _batched(x, len(counts))
    results = [pools.adaptive_pool("max", x, counts)]
    if 1 in node.used:
        results.append(
            pools.where_largest(
                x, list(map(Tensor, map(pools.adaptive_places, x.shape[2:], counts)))
            )
        )
    return [each.reshape(node.shape) for each in results]


def _batch_norm(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    mean: Tensor,
    variances: Tensor,
    momentum: float,
    epsilon: float,
) -> list[Tensor]:
    return [norms.batch_norm(x, 1, scale, shift, mean, variances, epsilon)]


def _batch_norm_without_statistics(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[Tensor]:
    mean, variances = norms.batch_statistics(x)
    if x.shape[0] == 1 and x.rank > 2:
        # torch spells an instance norm so.
        normal = [norms.group_norm(x, x.shape[1], scale, shift, epsilon)]
    else:
        normal = _batch_norm(x, scale, shift, mean, variances, momentum, epsilon)
    return [*normal, mean, rsqrt(variances + epsilon)]


def _layer_norm(
    x: Tensor,
    shape: Sizes,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    epsilon: float = 1e-5,
    cudnn_enable: bool = True,
) -> list[Tensor]:
    normal = norms.layer_norm(x, -len(shape), scale, shift, epsilon)
    return [normal, *norms.statistics(x, -len(shape), epsilon)]


def _group_norm(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    images: int,
    channels: int,
    pixels: int,
    groups: int,
    epsilon: float,
) -> list[Tensor]:
    mean, factor = norms.statistics(x.reshape([images, groups, -1]), 2, epsilon)
    statistics = [each.reshape([images, groups]) for each in (mean, factor)]
    return [norms.group_norm(x, groups, scale, shift, epsilon), *statistics]


def _scales(
    x: Tensor, factors: Sequence[float] | None, node: Node
) -> list[tuple[int, int, int, Tensor]]:
    """Return each spatial axis with its old length, its new length and its scale."""
    return [
        (
            axis,
            old,
            new,
            as_tensor(given, "float64")
            if (given := factors and factors[axis - 2])
            else ratio(new, old),
        )
        for axis, (old, new) in enumerate(zip(x.shape, node.shape, strict=True))
        if axis > 1
    ]


def _nearest(
    offset: float, x: Tensor, size: Sizes | None, factors: Sequence[float] | None, *, node: Node
) -> Tensor:
    sources = {}
    for axis, old, new, scale in _scales(x, factors, node):
        step = Tensor(1.0) / scale if factors else settled(as_tensor(old, "float32") / new)
        # Whatever the factor, torch takes a short cut for these two sizes, in its 2-D kernel.
        if factors and not offset and x.rank == 4 and any(are_equal(new, k * old) for k in (1, 2)):
            step = ratio(old, new)
        places = (iota(new, "float32") + offset) * step.astype("float32")
        sources[axis] = resampling.nearest_indices(places, "floor")
    return resampling.pick_nearest(x, sources)


def _interpolate(
    cubic: float | None,
    antialias: bool,
    x: Tensor,
    size: Sizes | None,
    align_corners: bool,
    factors: Sequence[float] | None,
    *,
    node: Node,
) -> Tensor:
    for axis, old, new, scale in _scales(x, factors, node):
        # With no factor, equal lengths give the same result either way.
        if (are_equal(old, new) if factors else old == new) and (antialias or cubic is None):
            continue
        if antialias and align_corners:
            # Here torch takes only the scale from the corners, and still samples at the centres.
            scale = ratio(new - 1, old - 1) if old > 1 and new > 1 else Tensor(math.inf)
        convention = "align_corners" if align_corners and not antialias else "half_pixel"
        at = resampling.source_coordinates(convention, old, new, scale)
        kind = resampling.Filter(cubic, scale if antialias else None, antialias)
        is_by_lengths = convention == "align_corners" or not factors
        x = resampling.interpolate(x, axis, at, kind, convention if is_by_lengths else None)
    return x


def _with_separate_factors(converter: Converter, count: int) -> Converter:
    """The first `count` operands are followed by a factor or None for each axis, not by a list."""

    def separate(*operands: Any, node: Node) -> Any:
        factors = [*operands[count:], *[None] * (len(node.shape) - 2)][: len(node.shape) - 2]
        return converter(*operands[:count], factors if any(factors) else None, node=node)

    return separate


def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return sample_grid(x, grid, modes[mode], paddings[padding], corners)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise ValueError("it drops weights at random; pass dropout_p=0 in eval mode")
    if enable_gqa:
        key, value = (share_heads(each, query.shape[-3]) for each in (key, value))
    masks = [causal_mask(query.shape[-2], key.shape[-2])] if is_causal else []
    return attend(query, key, value, masks + ([attn_mask] if attn_mask else []), scale)


_NEAREST: dict[str, Converter] = {
    **{f"upsample_nearest{n}d": partial(_nearest, 0) for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": partial(_nearest, 0.5) for n in (1, 2, 3)},
}
_INTERPOLATING: dict[str, Converter] = {
    **{
        f"upsample_{name}": partial(_interpolate, None, False)
        for name in ("linear1d", "bilinear2d", "trilinear3d")
    },
    "upsample_bicubic2d": partial(_interpolate, -0.75, False),
    "_upsample_bilinear2d_aa": partial(_interpolate, None, True),
    "_upsample_bicubic2d_aa": partial(_interpolate, -0.5, True),
}

_SYMBOLIC_MAX_POOL = "fusetune::adaptive_max_pool"
"""ATen's own takes its counts as plain integers. respelling.py calls this one for symbols."""
torch.library.define(_SYMBOLIC_MAX_POOL, "(Tensor x, SymInt[] counts) -> Tensor")
torch.library.register_fake(
    _SYMBOLIC_MAX_POOL, lambda x, counts: x.new_empty([*x.shape[: -len(counts)], *counts])
)

CONVERTERS: dict[str, Converter] = {
    _SYMBOLIC_MAX_POOL: partial(pools.adaptive_pool, "max"),
    "convolution": _convolution,
    **{f"max_pool{n}d_with_indices": partial(_max_pool, n) for n in (2, 3)},
    **{f"avg_pool{n}d": partial(_average_pool, n) for n in (2, 3)},
    **{f"_adaptive_avg_pool{n}d": partial(pools.adaptive_pool, "mean") for n in (2, 3)},
    **{f"adaptive_max_pool{n}d": _adaptive_max_pool for n in (2, 3)},
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_native_batch_norm_legit.no_stats": _batch_norm_without_statistics,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    **{f"{name}.vec": each for name, each in (_NEAREST | _INTERPOLATING).items()},
    **{f"{name}.default": _with_separate_factors(each, 2) for name, each in _NEAREST.items()},
    **{f"{name}.default": _with_separate_factors(each, 3) for name, each in _INTERPOLATING.items()},
    **{f"grid_sampler_{n}d": _grid_sample for n in (2, 3)},
    "scaled_dot_product_attention": _attention,
}

"""The float operators that ONNX Runtime's optimisers write, apart from attention."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from functools import reduce as fold
from math import prod
from typing import Any

import numpy as np

from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.converters import Converter, convert
from fusetune.frontends.algebra.indexing import take
from fusetune.frontends.algebra.layers import activations as act
from fusetune.frontends.algebra.layers import norms
from fusetune.frontends.algebra.products import matmul, scaled
from fusetune.frontends.algebra.reductions import reduce, softmax
from fusetune.frontends.algebra.shapes import chunks
from fusetune.frontends.algebra.tensor import Tensor, iota, zeros
from fusetune.frontends.onnx.converters import arithmetic, images, recurrent

_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **recurrent.ACTIVATIONS,
    "HardSwish": (),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
"""Each with its parameters, in the order of FusedConv's list."""


def _sum(*terms: Tensor | None) -> Tensor:
    return fold(operator.add, filter(None, terms))


def _activated(x: Tensor, name: str, parameters: dict[str, float]) -> Tensor:
    if name not in _ACTIVATIONS and (name or parameters):
        raise ValueError(f"the activation {name!r} is not supported")
    return convert(arithmetic.CONVERTERS[name], [x], parameters) if name else x


def _fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    y = _sum(convert(images.CONVERTERS["Conv"], [x, weight, bias], attributes), residual)
    parameters = dict(zip(_ACTIVATIONS.get(activation, ()), activation_params, strict=False))
    return _activated(y, activation, parameters)


def _nhwc_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **attributes: Any) -> Any:
    operands = x.move(-1, 1), weight.move(-1, 1), bias
    return convert(images.CONVERTERS["Conv"], operands, attributes).move(1, -1)


def _with_activation(
    product: Converter, *operands: Tensor, activation: str = "", **attributes: Any
) -> Tensor:
    own = [name for name in attributes if name.startswith("activation_")]
    parameters = {name.removeprefix("activation_"): attributes.pop(name) for name in own}
    return _activated(convert(product, operands, attributes), activation, parameters)


def _fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, transposed: int, batch_moved: int) -> Tensor:
        x = x.move(0, -2) if batch_moved else x
        return x.move(-1, -2) if transposed and x.rank > 1 else x

    return scaled(matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)), alpha)


def _bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    values, gates = chunks(x + bias, x.shape[-1] // 2, -1)
    return values * act.gelu(gates)


def _bias_softmax(x: Tensor, bias: Tensor, *, is_inner_broadcast: int, axis: int = 1) -> Tensor:
    """Each row of the bias serves neighbouring rows, or else the whole bias repeats."""
    width = prod(x.shape[x.axis(axis) :])
    rows = [bias.size // width, 1] if is_inner_broadcast else [1, bias.size // width]
    scores = x.reshape([*(n if i != is_inner_broadcast else -1 for i, n in enumerate(rows)), width])
    return softmax(scores + bias.reshape([*rows, width]), -1).reshape(x.shape)


def _inverse_rms(x: Tensor, axis: int, epsilon: float) -> Tensor:
    return el.rsqrt(reduce("mean", el.square(x), range(x.axis(axis), x.rank), True) + epsilon)


def _simplified_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Sequence[Tensor]:
    """ONNX Runtime computes in float32 or the input's type, whatever `stash_type` is."""
    return norms.rms_norm(x, axis, epsilon) * scale, _inverse_rms(x, axis, epsilon)


def _skip_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Sequence[Tensor]:
    # The bias comes first, since it belongs to the product that gives `x`.
    total = _sum(x, bias, skip)
    normal = norms.layer_norm(total, -1, scale, shift, epsilon)
    return normal, *norms.statistics(total, -1, epsilon), total


def _skip_simplified_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> Sequence[Tensor]:
    total = _sum(x, bias, skip)
    normal, factor = _simplified_norm(total, scale, epsilon=epsilon)
    return normal, x.like(0).broadcast(factor.shape), factor, total


def _embed_norm(
    ids: Tensor,
    segments: Tensor | None,
    words: Tensor,
    places: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor | None = None,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Sequence[Tensor]:
    """`mask_index_type` only tells shape inference whether the second output exists."""
    positions = positions or iota(ids.shape[1])
    pairs = (words, ids), (places, positions), (segment_table, segments)
    total = _sum(*(take(table, at, 0, from_end=False) for table, at in pairs if table and at))
    seen = el.equal(mask, 1).astype("int32") if mask else zeros(ids.shape, np.int32)
    return (
        norms.layer_norm(total, -1, scale, shift, epsilon),
        reduce("sum", seen, [1], False),
        total,
    )


def _group_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    y = norms.group_norm(x.move(-1, 1) if channels_last else x, groups, scale, shift, epsilon)
    y = act.silu(y) if activation else y
    return y.move(1, -1) if channels_last else y


def _skip_group_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Sequence[Tensor]:
    if not attributes.get("channels_last", 1):
        raise ValueError("channels_last=0 is not supported, as in ONNX Runtime")
    total = _sum(x, bias, skip.reshape([skip.shape[0], 1, 1, -1]) if skip.rank == 2 else skip)
    return convert(_group_norm, [total, scale, shift], attributes), total


def _scaled_silu(x: Tensor, scale: Tensor | None = None, *, alpha: float = 1) -> Tensor:
    return act.silu(x * scale if scale else scaled(x, alpha))


CONVERTERS: dict[str, Converter] = {
    "com.microsoft.FusedConv": _fused_conv,
    "com.microsoft.NhwcConv": _nhwc_conv,
    "com.microsoft.FusedGemm": partial(_with_activation, arithmetic.CONVERTERS["Gemm"]),
    "com.microsoft.FusedMatMul": _fused_matmul,
    "com.microsoft.TransposeMatMul": _fused_matmul,
    "com.microsoft.Gelu": lambda x: act.gelu(x),
    "com.microsoft.BiasGelu": lambda x, bias: act.gelu(x + bias),
    "com.microsoft.FastGelu": lambda x, bias=None: act.gelu(_sum(x, bias), "tanh"),
    "com.microsoft.GemmFastGelu": lambda x, w, bias=None: act.gelu(
        _sum(matmul(x, w), bias), "tanh"
    ),
    "com.microsoft.QuickGelu": lambda x, *, alpha=1.702: x * el.sigmoid(scaled(x, alpha)),
    "com.microsoft.ScaledSiLU": _scaled_silu,
    "com.microsoft.BiasSplitGelu": _bias_split_gelu,
    "com.microsoft.BiasAdd": lambda x, bias, skip: x + bias + skip,
    "com.microsoft.GatedAdd": lambda x, y, gate: x + y * gate,
    "com.microsoft.BiasSoftmax": _bias_softmax,
    "SimplifiedLayerNormalization": _simplified_norm,
    "com.microsoft.SkipLayerNormalization": _skip_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_simplified_norm,
    "com.microsoft.EmbedLayerNormalization": _embed_norm,
    "com.microsoft.GroupNorm": _group_norm,
    "com.microsoft.SkipGroupNorm": _skip_group_norm,
}

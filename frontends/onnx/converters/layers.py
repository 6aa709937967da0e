"""ONNX's normalisations and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx

from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.converters import Converter
from fusetune.frontends.algebra.layers import norms
from fusetune.frontends.algebra.layers.attention import attend, attend_in_stages, share_heads
from fusetune.frontends.algebra.layers.pools import sum_pool
from fusetune.frontends.algebra.layers.windows import Window
from fusetune.frontends.algebra.reductions import reduce
from fusetune.frontends.algebra.shapes import along, concat, pad, repeat
from fusetune.frontends.algebra.tensor import Tensor, iota
from fusetune.frontends.onnx.converters.node import Node, dtype_name


def _stashed(x: Tensor, code: int | None) -> Tensor:
    """A type that is asked for to compute in is taken where it is the more exact."""
    return x.astype("float64") if code == onnx.TensorProto.DOUBLE else x


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variances: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Sequence[Tensor]:
    if not spatial:
        return [(x - mean) * (el.rsqrt(variances + epsilon) * scale) + shift]
    if not training_mode:
        return [norms.batch_norm(x, 1, scale, shift, mean, variances, epsilon)]
    own = norms.batch_statistics(x)
    running = (
        a * momentum + b * (1 - momentum) for a, b in zip((mean, variances), own, strict=True)
    )
    return norms.batch_norm(x, 1, scale, shift, *own, epsilon), *running


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Sequence[Tensor]:
    wide = _stashed(x, stash_type)
    weights = scale.astype(wide.dtype), shift and shift.astype(wide.dtype)
    statistics = (el.cast(s, dtype_name(stash_type)) for s in norms.statistics(wide, axis, epsilon))
    return norms.layer_norm(wide, axis, *weights, epsilon).astype(x.dtype), *statistics


def _rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return norms.rms_norm(_stashed(x, stash_type), axis, epsilon).astype(scale.dtype) * scale


def _group_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    """Opset 18 has a scale for each group, and later ones for each channel."""
    wide = _stashed(x, stash_type)
    scale, shift = (repeat(w, x.shape[1] // w.size, 0).astype(wide.dtype) for w in (scale, shift))
    return norms.group_norm(wide, num_groups, scale, shift, epsilon).astype(x.dtype)


def _lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = el.power(reduce("sum", el.power(el.absolute(x), p), [axis], True), 1 / p)
    return el.where(el.equal(norm, 0), x.like(0), x / norm)


def _lrn(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Tensor:
    channels = Window(x.shape[1], size, before=(size - 1) // 2, after=size // 2)
    squares = el.square(x).reshape([*x.shape[:2], -1]).move(1, 2)
    sums = sum_pool(squares, [channels]).move(2, 1).reshape(x.shape)
    return x / el.power(sums * (alpha / size) + bias, beta)


def _heads(x: Tensor, count: int | None) -> Tensor:
    if x.rank == 4:
        return x
    if x.rank != 3 or not count:
        raise ValueError("it needs inputs with 4 axes, or with 3 and the numbers of heads")
    return x.reshape([*x.shape[:2], count, -1]).move(2, 1)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    node: Node,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int | None = None,
) -> Sequence[Tensor]:
    q, k, v = _heads(query, q_num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    if (past_key is None) != (past_value is None) or (past_key and lengths):
        raise ValueError("it takes past_key and past_value together, and not with nonpad_kv_seqlen")
    if past_key and past_value:
        k, v = concat([past_key, k], 2), concat([past_value, v], 2)
    (_, heads, queries, _), keys = q.shape, k.shape[2]

    masks, columns = [], iota(keys)
    rows = iota(queries).reshape([-1, 1]) + (past_key.shape[2] if past_key else 0)
    if lengths:
        masks.append(el.less(columns, along(lengths, 0, 4)))
        rows = rows + (along(lengths, 0, 4) - queries)
    if is_causal or right_window_size >= 0:
        masks.append(el.less_equal(columns, rows + (0 if is_causal else right_window_size)))
    if left_window_size >= 0:
        masks.append(el.greater_equal(columns, rows - left_window_size))
    if mask:
        widths = [*[(0, 0)] * (mask.rank - 1), (0, keys - mask.shape[-1])]
        masks.append(pad(mask, widths, value=-math.inf if mask.is_float else False))

    shared = (q, share_heads(k, heads), share_heads(v, heads))
    wide_q, wide_k, wide_v = (_stashed(x, softmax_precision) for x in shared)
    operands, scores = (wide_q, wide_k, wide_v, masks, scale, softcap), []
    if node.gives(3):
        attended = attend_in_stages(*operands)
        scores = [attended.stages[qk_matmul_output_mode].astype(q.dtype)]
    result = (attended.result if scores else attend(*operands)).astype(q.dtype)
    if query.rank == 3:
        result = result.move(1, 2).reshape([*query.shape[:2], -1])
    return result, k, v, *scores


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": lambda x, scale, shift, *, epsilon=1e-5: norms.group_norm(
        x, x.shape[1], scale, shift, epsilon
    ),
    "LpNormalization": _lp_norm,
    "LRN": _lrn,
    "Attention": _attention,
}

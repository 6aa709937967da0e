"""The attention operators that ONNX Runtime's optimisers write."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusetune.core.region import are_equal, maximum
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.converters import Converter, integer
from fusetune.frontends.algebra.indexing import positions, scatter, take
from fusetune.frontends.algebra.layers.attention import attend, causal_mask, share_heads
from fusetune.frontends.algebra.products import matmul
from fusetune.frontends.algebra.shapes import (
    along,
    chunks,
    concat,
    pad,
    select,
    split,
    stack,
    unsqueeze,
)
from fusetune.frontends.algebra.tensor import Tensor, iota


def _heads(x: Tensor, count: int) -> Tensor:
    """Return [batch, heads, sequence, size], which a tensor with four axes is already."""
    return x if x.rank == 4 else x.reshape([*x.shape[:2], count, -1]).move(2, 1)


def _merged(x: Tensor) -> Tensor:
    return x.move(1, 2).reshape([x.shape[0], x.shape[2], -1])


def _unpadded(mask: Tensor, batch: int, keys: int) -> Tensor:
    """A vector has each row's end, and then perhaps each one's start. Other masks have ones."""
    if mask.rank in (2, 3):
        return unsqueeze(el.greater(mask, 0), [1, 2][: 4 - mask.rank])
    if mask.shape not in ((batch,), (2 * batch,)):
        raise ValueError(f"a mask of shape {mask.shape} is not supported")
    places = iota(keys).astype(mask.dtype)
    ends, *starts = (along(each, 0, 4) for each in chunks(mask, batch, 0))
    is_before = el.less(places, ends)
    return el.both(is_before, el.greater_equal(places, starts[0])) if starts else is_before


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    filter_value: float,
    scale: float,
    unidirectional: int,
) -> Tensor:
    """Padding is not hidden outright: `filter_value` is added to its scores."""
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    masks = [bias] if bias else []
    causal = causal_mask(queries, keys, keys - queries) if unidirectional else None
    if mask:
        unpadded = _unpadded(mask, batch, keys)
        # The future has float32's lowest score, so a row whose padding has it too sees all alike.
        if causal and filter_value <= np.finfo(np.float32).min:
            unpadded, causal = el.both(unpadded, causal), None
        masks.append(el.where(unpadded, q.like(0), filter_value))
    masks += [causal] if causal and queries != 1 else []
    return _merged(attend(q, k, v, masks, scale or None))


def _attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0,
    unidirectional: int = 0,
) -> Sequence[Tensor | None]:
    if do_rotary or past_present_share_buffer:
        raise ValueError("do_rotary and past_present_share_buffer are not supported")
    packed = matmul(x, weights) + bias if bias else matmul(x, weights)
    parts = split(packed, qkv_hidden_sizes or [weights.shape[1] // 3] * 3, -1)
    q, k, v = (_heads(each, num_heads) for each in parts)
    if past:
        k, v = (concat([select(past, 0, i), new], 2) for i, new in enumerate((k, v)))
    result = _attend(q, k, v, mask, attention_bias, mask_filter_value, scale, unidirectional)
    return [result, stack([k, v], 0)] if k.shape == v.shape else [result]


def _multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000,
    scale: float = 0,
    unidirectional: int = 0,
) -> Sequence[Tensor]:
    parts = []
    for each in filter(None, (query, key, value)):
        # Five axes are [batch, sequence, heads, the operands that are packed, size].
        packed = chunks(each, 1, 3) if each.rank == 5 else []
        parts += [part.reshape([*each.shape[:2], -1]) for part in packed] or [each]
    if len(parts) != 3:
        raise ValueError("it needs a query, a key and a value")
    if bias:
        width = parts[0].shape[2]
        biases = split(bias, [width, width, bias.size - 2 * width], 0)
        # Keys and values that are split into heads come from a cache, and have their biases.
        parts = [x + b if x.rank == 3 else x for x, b in zip(parts, biases, strict=True)]
    q, k, v = (_heads(each, num_heads) for each in parts)
    if past_key and past_value:
        k, v = concat([past_key, k], 2), concat([past_value, v], 2)
    return _attend(q, k, v, mask, attention_bias, mask_filter_value, scale, unidirectional), k, v


def _rotated(x: Tensor, places: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Turn the first pairs of each head of `x`. `places` is [batch or 1, sequence]."""
    pairs = cos.shape[1]
    cos, sin = (unsqueeze(take(each, places, 0, from_end=False), [1]) for each in (cos, sin))
    turned, rest = split(x, [2 * pairs, x.shape[3] - 2 * pairs], 3)
    a, b = (
        (turned.slice(3, i, None, 2) for i in (0, 1)) if interleaved else chunks(turned, pairs, 3)
    )
    halves = stack([a * cos - b * sin, b * cos + a * sin], 4 if interleaved else 3)
    return concat([halves.reshape(turned.shape), rest], 3)


def _rotary_embedding(
    x: Tensor,
    places: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Tensor:
    if is_packed_batching or scale != 1:
        raise ValueError("is_packed_batching, and a scale other than 1, are not supported")
    if rotary_embedding_dim:
        cos, sin = (each.slice(1, 0, rotary_embedding_dim // 2) for each in (cos, sin))
    heads = _heads(x, num_heads or x.shape[-1] // (2 * cos.shape[1]))
    if places.rank < 2:
        places = places.reshape([1, 1]) + iota(heads.shape[2]).astype(places.dtype)
    result = _rotated(heads, places, cos, sin, interleaved)
    return result if x.rank == 4 else _merged(result)


def _group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    lasts: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0,
    softcap: float = 0,
) -> Sequence[Tensor]:
    """`lasts` is the place of each row's last token. A prompt with no past starts at 0."""
    if key and value:
        q, k, v = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    else:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = split(_heads(query, sum(counts)), counts, 1)
    total, queries = integer(total_length, "total_sequence_length"), q.shape[2]
    ends = lasts.astype("int64").reshape([-1, 1]) + 1
    places = iota(queries).reshape([1, -1]) + (0 if are_equal(total, queries) else ends - queries)
    if do_rotary:
        if not (cos and sin):
            raise ValueError("do_rotary needs cos_cache and sin_cache")
        q, k = (_rotated(each, places, cos, sin, rotary_interleaved) for each in (q, k))
    capacity = maximum(total, past_key.shape[2] if past_key else 0)
    columns, rows = iota(capacity), unsqueeze(places, [1, 3])

    def appended(past: Tensor | None, new: Tensor) -> Tensor:
        old = past or new.slice(2, 0, 0)
        old = pad(old, [(0, 0), (0, 0), (0, capacity - old.shape[2]), (0, 0)])
        old = el.where(el.less(along(columns, 2, 4), rows.slice(2, 0, 1)), old, 0)
        at = [*positions(new.shape[:3])[:2], unsqueeze(places, [1])]
        return scatter(old, at, new, from_end=False)

    k, v = appended(past_key, k), appended(past_value, v)
    visible = el.both(el.less_equal(columns, rows), el.less(columns, along(ends, 0, 4)))
    if local_window_size >= 0:
        visible = el.both(visible, el.greater(columns, rows - local_window_size))
    shared = share_heads(k, num_heads), share_heads(v, num_heads)
    return _merged(attend(q, *shared, [visible], scale or None, softcap)), k, v


CONVERTERS: dict[str, Converter] = {
    "com.microsoft.Attention": _attention,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "com.microsoft.GroupQueryAttention": _group_query_attention,
    "com.microsoft.RotaryEmbedding": _rotary_embedding,
}

"""Attention: one operator where it can be, and else its steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusetune.core.size import least
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.products import matmul
from fusetune.frontends.algebra.reductions import reduce, softmax
from fusetune.frontends.algebra.shapes import repeat
from fusetune.frontends.algebra.tensor import Tensor, emit, iota, tables_of
from fusetune.operators.named_attention import NamedAttention, ScoreStep
from fusetune.tir.sizes import tensor_type


@dataclass(frozen=True)
class Attended:
    """`stages` has the scores as scaled, as capped and as masked, and then the weights."""

    result: Tensor
    stages: tuple[Tensor, Tensor, Tensor, Tensor]


def causal_mask(queries: int, keys: int, diagonal: int = 0) -> Tensor:
    """Query i sees the keys up to i plus `diagonal`."""
    return el.less_equal(iota(keys), iota(queries).reshape([-1, 1]) + diagonal)


def share_heads(x: Tensor, heads: int) -> Tensor:
    """Give each of `heads` query heads the keys or values of its group."""
    if heads % x.shape[-3]:
        raise ValueError(f"{heads} query heads cannot share {x.shape[-3]} heads of keys or values")
    return repeat(x, heads // x.shape[-3], -3)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Sequence[Tensor],
    scale: float | None,
    cap: float = 0,
) -> Tensor:
    """A mask of truth values says what is visible, and any other is added to the scores.

    A query that may see no key gets zeros.
    """
    if not (shape := _plain_scores(query, key, value, masks)):
        return attend_in_stages(query, key, value, masks, scale, cap).result
    masks = [mask for mask in masks if not _hides_nothing(mask)]
    turned = key.move(-1, -2)
    steps: list[tuple[str, Tensor | None]] = [("multiply", _scale(query, scale))]
    if cap > 0:
        steps += [("divide", query.like(cap)), ("tanh", None), ("multiply", query.like(cap))]
    steps += [("where", m) if m.dtype == "bool" else ("add", m.astype(key.dtype)) for m in masks]
    attention = NamedAttention(
        query.expr,
        turned.expr,
        value.expr,
        tuple(ScoreStep(op, operand and operand.expr, (op,)) for op, operand in steps),
        _may_have_empty_rows(masks, shape),
    )
    return emit(attention.as_call(tensor_type([*shape[:-1], value.shape[-1]], value.dtype)))


def _plain_scores(
    query: Tensor, key: Tensor, value: Tensor, masks: Sequence[Tensor]
) -> tuple[int, ...] | None:
    """Return the scores' shape, unless the algebra has more to do with the steps one by one.

    That is to fold constants, to follow a live axis, or to say which shapes do not fit.
    """
    tensors = query, key, value
    if any(x.table is not None or x.dtype != "float32" or x.rank < 2 for x in tensors):
        return None
    hiding = (m.table for m in masks if m.table is not None and not _hides_nothing(m))
    is_uniform = ((array == array.flat[:1]).all() for array in hiding)
    if any(x.live for x in (*tensors, *masks)) or any(is_uniform):
        return None
    (depth, keys), shape = key.shape[:-3:-1], (*query.shape[:-1], key.shape[-2])
    if keys == 1 or (depth, keys) != (query.shape[-1], value.shape[-2]):
        return None
    others = [(*x.shape[:-2], 1, 1) for x in (key, value)] + [mask.shape for mask in masks]
    pairs = (zip(reversed(each), reversed(shape), strict=False) for each in others)
    fits = all(own in (1, size) for each in pairs for own, size in each)
    return shape if fits and max(map(len, others)) <= len(shape) else None


def _hides_nothing(mask: Tensor) -> bool:
    return mask.dtype == "bool" and mask.table is not None and bool(mask.table.all())


def _scale(query: Tensor, scale: float | None) -> Tensor:
    if scale is None:
        return (Tensor(1.0) / el.sqrt(Tensor(query.shape[-1]).astype("float64"))).astype(
            query.dtype
        )
    return query.like(scale).astype(query.dtype)


def _may_have_empty_rows(masks: Sequence[Tensor], shape: Sequence[int]) -> bool:
    if (arrays := tables_of(masks)) is None:
        return True
    visible = np.array(True)
    for mask in arrays:
        visible = visible & (mask if mask.dtype == bool else mask != -math.inf)
    # Over ranges, a row may end as early as its least length.
    return not np.atleast_1d(visible)[..., : least(shape[-1])].any(-1).all()


def attend_in_stages(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Sequence[Tensor],
    scale: float | None,
    cap: float = 0,
) -> Attended:
    """Like `attend`, in the form that fusion recognises where an exporter has spelled it out."""
    scores = matmul(query, key.move(-1, -2)) * _scale(query, scale)
    masked = capped = el.tanh(scores / cap) * cap if cap > 0 else scores
    for mask in masks:
        is_truth = mask.dtype == "bool"
        masked = el.where(mask, masked, -math.inf) if is_truth else masked + mask.astype(key.dtype)
    weights = softmax(masked, -1)
    if _may_have_empty_rows(masks, masked.shape):
        is_empty = el.equal(reduce("max", masked, [-1], True), -math.inf)
        weights = el.where(is_empty, weights.like(0), weights)
    return Attended(matmul(weights, value), (scores, capped, masked, weights))

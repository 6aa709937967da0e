"""Attention with a cache, as one operator of an exported decoder. Its caches become state."""

from __future__ import annotations

import torch

from fusetune.core.families import Attention, CachedAttention
from fusetune.core.signature import TensorSpec
from fusetune.core.state import State
from fusetune.frontends.algebra.converters import Converter
from fusetune.frontends.algebra.graph import new_state
from fusetune.frontends.algebra.tensor import Tensor, emit
from fusetune.frontends.algebra.trace import CURRENT
from fusetune.operators.family_references import stating
from fusetune.tir.sizes import tensor_type

_NAME = "fusetune::cached_attention"

torch.library.define(
    _NAME,
    "(Tensor q, Tensor k, Tensor v, Tensor start, int capacity, float scale, int? window, "
    "float? cap) -> Tensor",
)


def _result(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: object) -> torch.Tensor:
    """From [1, head, token, feature] to [1, token, head, feature]."""
    return q.new_empty([1, q.shape[2], q.shape[1], v.shape[3]])


torch.library.register_fake(_NAME, _result)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    start: Tensor,
    capacity: int,
    scale: float,
    window: int | None,
    cap: float | None,
) -> Tensor:
    q, k, v = (each.reshape(each.shape[1:]) for each in (q, k, v))
    if k.shape[:2] != v.shape[:2] or k.shape[1] != q.shape[1] or q.shape[0] % k.shape[0]:
        raise ValueError(f"queries of {q.shape} cannot attend to {k.shape} and {v.shape}")
    if (widest := max(q.shape[2], v.shape[2])) > Attention.widest_head:
        raise ValueError(
            f"its heads have {widest} features, and the limit is {Attention.widest_head}"
        )
    layer = sum(each.initial is None for each in CURRENT.get().state.values()) // 2
    caches = [
        new_state(State(TensorSpec(name, (x.shape[0], capacity, x.shape[2]), "float32"), None))
        for name, x in ((f"keys_{layer}", k), (f"values_{layer}", v))
    ]
    operands = [each.expr for each in (q, k, v, *caches, start)]
    ty = tensor_type([*q.shape[:2], v.shape[2]], "float32")
    result = emit(stating(CachedAttention(scale, window, cap), operands, ty)).permute([1, 0, 2])
    return result.reshape([1, *result.shape])


CONVERTERS: dict[str, Converter] = {_NAME: _attend}

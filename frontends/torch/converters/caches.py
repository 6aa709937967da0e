"""Attention with a cache, as one operator of an exported decoder."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

import torch

from fusetune.core.arrays import Array
from fusetune.core.families import CachedAttention
from fusetune.frontends.algebra.converters import Converter
from fusetune.frontends.algebra.tensor import Tensor, emit
from fusetune.operators.family_references import stating
from fusetune.tir.sizes import tensor_type


@dataclass(frozen=True, eq=False)
class CachedLayer:
    """One attention of a decoder, with `shared` heads of keys and the constants that it needs."""

    family: CachedAttention
    shared: int
    depth: int
    features: int
    bias: Array | None
    sinks: Array | None


@dataclass(frozen=True)
class Caches:
    """The keys and the values of each of the `layers`, and the counts of what is in them.

    With `places`, each token has its own conversation, and the counts are vectors.
    """

    layers: Sequence[CachedLayer]
    tensors: Sequence[tuple[Tensor, Tensor]]
    start: Tensor
    source_length: Tensor | None
    places: Tensor | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _CACHES.set(self)
        try:
            yield
        finally:
            _CACHES.reset(token)


_CACHES: ContextVar[Caches] = ContextVar("caches")
_NAME = "fusetune::cached_attention"

torch.library.define(_NAME, "(Tensor q, Tensor? k, Tensor? v, int number, int features) -> Tensor")


def _result(q: torch.Tensor, k: object, v: object, number: int, features: int) -> torch.Tensor:
    """From [1, head, token, feature] to [1, token, head, feature]."""
    return q.new_empty([1, q.shape[2], q.shape[1], features])


torch.library.register_fake(_NAME, _result)


def _attend(q: Tensor, k: Tensor | None, v: Tensor | None, number: int, features: int) -> Tensor:
    caches = _CACHES.get()
    layer, (keys, values) = caches.layers[number], caches.tensors[number]
    family = replace(layer.family, apart=caches.places is not None or None)
    q, *new = (each.reshape(each.shape[1:]) for each in (q, k, v) if each is not None)
    if q.shape[0] % layer.shared or any(each.shape[1] != q.shape[1] for each in new):
        raise ValueError(f"queries of {q.shape} cannot attend to {[each.shape for each in new]}")
    start = caches.start if family.appends else caches.source_length
    constants = (Tensor(each) for each in (layer.bias, layer.sinks) if each is not None)
    operands = (q, *new, keys, values, start, caches.places, *constants)
    ty = tensor_type([*q.shape[:2], features], "float32")
    call = stating(family, [each.expr for each in operands if each is not None], ty)
    result = emit(call).permute([1, 0, 2])
    return result.reshape([1, *result.shape])


CONVERTERS: dict[str, Converter] = {_NAME: _attend}

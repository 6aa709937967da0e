"""Finds how many tokens a language model takes before it treats them by their number.

A decoder gives each token its position, and computes its keys once. Some models do more: longrope
turns all keys otherwise once a conversation is long, and Llama 4 asks its cache for its length.
Verification's prompts are too short to meet that, so two tokens are tried at the context's end.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import torch

from fusetune.core.errors import FusetuneError
from fusetune.frontends.torch.decoder_layers import asked_at, cache_claiming

_TOLERANCE = 1e-5


def check_steady(model: Any, context: int) -> None:
    """Refuse a context in which a token depends on more than its position and those before it."""
    alone = _operands(model, 1)

    def is_unsteady(count: int) -> bool:
        bare = _operands(model, count - 1)
        firsts = ([each[:, :, 0] for each in run] for run in (alone, bare))
        return _differ(*firsts) or _differ(bare, _operands(model, count - 1, cached=count - 2))

    if context < 3 or not is_unsteady(context):
        return
    limit = bisect_left(range(context), True, 3, key=is_unsteady) - 1
    if limit == 2:
        raise FusetuneError(
            f"{type(model).__name__} takes its tokens' places from its cache, and not from "
            "position_ids; leave out --context to build a single pass"
        )
    raise FusetuneError(
        f"beyond {limit} tokens, the model changes its rotary positions or its attention with the "
        f"conversation's length, and a decoder cannot; give --context {limit} or less"
    )


def _operands(model: Any, last: int, cached: int | None = None) -> list[torch.Tensor]:
    """Return each layer's queries, keys and values, for tokens at the positions 1 and `last`.

    With `cached`, the model has a cache that claims so many.
    """
    asked = asked_at(model, [1, last], None if cached is None else cache_claiming(model, cached))
    return [x for each in asked for x in (each.q, each.k, each.v)]


def _differ(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    pairs = zip(first, second, strict=True)
    return any((a - b).norm() > _TOLERANCE * a.norm() for a, b in pairs)

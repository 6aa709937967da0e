"""Finds what a language model's layers ask of their attention, by running it on a few tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fusetune.core.arrays import Array, from_torch
from fusetune.core.errors import FusetuneError, summarize
from fusetune.core.families import Attention
from fusetune.frontends.torch.converters.caches import CachedLayer
from fusetune.frontends.torch.decoder_calls import (
    Attending,
    decoder_config,
    logits_at,
    new_cache,
    vocabulary,
)

_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_FEW_TOKENS = 5


def check_decoder(model: Any, context: int) -> None:
    """Refuse at once what the configuration shows to be beyond a decoder."""
    if not model.can_generate():
        raise FusetuneError(
            f"--context is for models that generate text, and not a {type(model).__name__}"
        )
    config = decoder_config(model)
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := sorted(kinds - _PLAIN_LAYERS):
        raise FusetuneError(f"--context takes layers of plain attention, and not of {others[0]}")
    limits = dict.fromkeys(["max_position_embeddings", "max_target_positions"], "has positions for")
    if kinds != {"full_attention"}:
        limits["attention_chunk_size"] = "attends to at most"
    for name, verb in limits.items():
        if 0 < (limit := getattr(config, name, None) or 0) < context:
            raise FusetuneError(f"the model {verb} {limit} tokens; give --context {limit} or less")


def asked_at(model: Any, positions: Sequence[int], cache: Any = None) -> list[Attending]:
    """Return each layer's request, for equal tokens that each attend only to themselves."""
    seen: list[Attending] = []

    def attend(asked: Attending) -> torch.Tensor:
        seen.append(asked)
        return asked.stand_in()

    # Tokens at the ends of a vocabulary are often padding, whose embedding is zero.
    ids, failure = torch.full([1, len(positions)], vocabulary(model) // 2), None
    try:
        with torch.no_grad():
            logits_at(model, ids, torch.tensor([positions]), attend, cache=cache)
    except FusetuneError:
        raise
    except Exception as error:
        failure = error
    # An attention of the model's own may fail for want of the mask, which ours does without.
    if not any(each.family.appends for each in seen):
        raise FusetuneError(
            f"{type(model).__name__} does not use transformers' attention interface, so it cannot "
            "get a cache; leave out --context to build a single pass"
        ) from failure
    if failure:
        raise FusetuneError(f"the model cannot run as a decoder: {summarize(failure)}") from failure
    return seen


def cache_claiming(model: Any, count: int, *, has_keys: bool = False) -> Any:
    """Return one that is empty, and says that it is not. It may make up the keys too."""
    cache = new_cache(model)
    own = vars(getattr(cache, "self_attention_cache", cache))
    own["get_seq_length"] = lambda *_, **__: count
    if has_keys:
        own["update"] = lambda k, v, *_, **__: [x.expand(-1, -1, count + 1, -1) for x in (k, v)]
    return cache


def find_layers(model: Any, context: int) -> list[CachedLayer]:
    """Return them in the order in which they run."""
    early = asked_at(model, range(min(context, _FEW_TOKENS)))
    late = early
    if any(each.bias is not None for each in early):
        late = asked_at(model, [context - 1], cache_claiming(model, context - 1, has_keys=True))
    layers = [_layer(*pair, context) for pair in zip(early, late, strict=True)]
    windows = [each.family.window for each in layers if each.family.appends]
    _require_windows(decoder_config(model), context, windows)
    return layers


def _layer(early: Attending, late: Attending, context: int) -> CachedLayer:
    (_, shared, _, depth), features = early.k.shape, early.v.shape[3]
    if (widest := max(depth, features)) > Attention.widest_head:
        raise FusetuneError(
            f"the model's heads have {widest} features, and the limit is {Attention.widest_head}"
        )
    window, bias = early.family.window, _bias(early, late, context)
    sinks = None if early.sinks is None else from_torch(early.sinks).ravel()
    family = replace(
        early.family,
        window=window if window and window < context else None,
        biased=bias is not None or None,
        sinks=sinks is not None or None,
    )
    return CachedLayer(family, shared, depth, features, bias, sinks)


def _bias(early: Attending, late: Attending, context: int) -> Array | None:
    """Return it as [head, distance]. The last token of a full context meets each distance."""
    if early.bias is None or late.bias is None or not (early.bias.any() or late.bias.any()):
        return None
    first, table = from_torch(early.bias)[0], from_torch(late.bias)[0, :, -1, ::-1].copy()
    queries, keys = np.tril_indices(first.shape[1])
    is_whole = early.family.appends and table.shape == (early.q.shape[1], context)
    if not is_whole or not np.allclose(first[:, queries, keys], table[:, queries - keys]):
        raise FusetuneError(
            "--context takes a bias that depends only on how far back a token is, and this "
            "model's attention has another"
        )
    return table


def _require_windows(config: Any, context: int, windows: Sequence[int | None]) -> None:
    """Some models keep their window only in a mask, which a decoder never gets."""
    window = getattr(config, "sliding_window", None) or context
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(windows)
    wanted = [
        window if window < context and each == "sliding_attention" else None for each in kinds
    ]
    if any(wanted) and wanted != list(windows):
        raise FusetuneError(
            f"the model attends to at most {window} tokens, and does not tell its attention so; "
            f"give --context {window} or less"
        )

"""Runs a language model of transformers on tokens at any positions, with an attention of ours.

The model runs its own code, with no cache. Only its attention is replaced, through the library's
interface for that.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from fusetune.core.errors import FusetuneError
from fusetune.core.families import CachedAttention, SourceAttention


@dataclass(frozen=True)
class Attending:
    """What a layer asks of its attention. `q`, `k` and `v` are [1, head, token, feature]."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    family: CachedAttention
    bias: torch.Tensor | None
    sinks: torch.Tensor | None

    def stand_in(self) -> torch.Tensor:
        """Return a result in which no token depends on another."""
        own = self.v if self.family.appends else self.v[:, :, :1]
        own = own.repeat_interleave(self.q.shape[1] // own.shape[1], 1)
        return own[:, :, -self.q.shape[2] :].expand(-1, -1, self.q.shape[2], -1).transpose(1, 2)


Attend = Callable[[Attending], torch.Tensor]
"""Gives [1, token, head, feature]."""

_ATTENTION = "fusetune"
_ATTEND: ContextVar[tuple[Attend, bool]] = ContextVar("an attention, and whether there is a source")


def has_encoder(model: Any) -> bool:
    return bool(getattr(model.config, "is_encoder_decoder", False))


def decoder_config(model: Any) -> Any:
    return (model.get_decoder() if has_encoder(model) else model).config.get_text_config()


def vocabulary(model: Any) -> int:
    """Count the tokens that its decoder takes."""
    decoder = model.get_decoder() if has_encoder(model) else model
    return int(decoder.get_input_embeddings().weight.shape[0])


def new_cache(model: Any) -> Any:
    if not has_encoder(model):
        return transformers.DynamicCache(config=model.config)
    return transformers.EncoderDecoderCache(*(transformers.DynamicCache() for _ in range(2)))


def encoded(model: Any, source: torch.Tensor) -> torch.Tensor:
    states: torch.Tensor = model.get_encoder()(**{model.main_input_name: source})[0]
    return states


def logits_of(
    model: Any, ids: torch.Tensor, states: Any, cache: Any, *, of_each: bool, **options: Any
) -> torch.Tensor:
    """Return a row for each token, or only for the last. `states` are the encoder's, if any."""
    if has_encoder(model):
        outputs = transformers.modeling_outputs.BaseModelOutput(states)
        options |= {"decoder_input_ids": ids, "encoder_outputs": outputs}
    else:
        options["input_ids"] = ids
    if cache is not None:
        accepted = inspect.signature(model.forward).parameters
        options["cache" if "cache" in accepted else "past_key_values"] = cache
    with ExitStack() as hooks:
        if not of_each and (head := model.get_output_embeddings()) is not None:
            hooks.enter_context(head.register_forward_pre_hook(lambda _, x: x[0][:, -1:]))
        logits: torch.Tensor = model(use_cache=cache is not None, **options).logits
    return logits[0] if of_each else logits[:, -1]


def logits_at(
    model: Any,
    ids: torch.Tensor,
    positions: torch.Tensor,
    attend: Attend,
    *,
    states: torch.Tensor | None = None,
    cache: Any = None,
    of_each: bool = False,
) -> torch.Tensor:
    """Without `states`, an encoder-decoder gets a source of one blank token."""
    transformers.AttentionInterface.register(_ATTENTION, _attention)
    with ExitStack() as stack:
        stack.callback(_ATTEND.reset, _ATTEND.set((attend, has_encoder(model))))
        stack.enter_context(_implemented_by(model, _ATTENTION))
        stack.enter_context(_implemented_by(model, "batched_mm", "_experts_implementation"))
        if not has_encoder(model):
            return logits_of(model, ids, None, cache, of_each=of_each, position_ids=positions)
        stack.enter_context(_placed_at(model.get_decoder(), positions))
        blank = torch.zeros(1, 1, model.get_encoder().config.hidden_size)
        return logits_of(model, ids, blank if states is None else states, cache, of_each=of_each)


def as_defined(model: Any) -> AbstractContextManager[None]:
    """The library's usual attention leaves out a cap on the scores."""
    is_capped = getattr(decoder_config(model), "attn_logit_softcapping", None)
    return _implemented_by(model, "eager") if is_capped else nullcontext()


@contextmanager
def _implemented_by(model: Any, name: str, part: str = "_attn_implementation") -> Iterator[None]:
    """A part of a model may have a copy of its configuration."""
    configs = [each.config for each in model.modules() if hasattr(each, "_init_weights")]
    usual = [getattr(each, part, None) for each in configs]
    for each in configs:
        setattr(each, part, name)
    try:
        yield
    finally:
        for each, own in zip(configs, usual, strict=True):
            setattr(each, part, own)


@contextmanager
def _placed_at(decoder: Any, positions: torch.Tensor) -> Iterator[None]:
    """Most encoder-decoders take no positions, but count them out and pass them to their layers."""

    def replaced(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (counted := kwargs.get("position_ids")) is None:
            return None
        return args, {**kwargs, "position_ids": positions if counted.ndim > 1 else positions[0]}

    with ExitStack() as hooks:
        for each in decoder.modules():
            hooks.enter_context(each.register_forward_pre_hook(replaced, with_kwargs=True))
        yield


def _attention(
    layer: Any, q: Any, k: Any, v: Any, attention_mask: Any, scaling: Any = None, **options: Any
) -> tuple[torch.Tensor, None]:
    (attend, has_source), is_causal = _ATTEND.get(), getattr(layer, "is_causal", True)
    oddities = ["has a mask of its own"] * (attention_mask is not None)
    oddities += ["has ALiBi"] * (options.get("alibi") is not None)
    oddities += ["is not causal"] * (not is_causal and not has_source)
    if oddities:
        raise FusetuneError(f"--context takes causal attention, and this model's {oddities[0]}")
    scale = float(q.shape[-1] ** -0.5 if scaling is None else scaling)
    window, cap = options.get("sliding_window"), options.get("softcap")
    family = (CachedAttention if is_causal else SourceAttention)(scale, window, cap and float(cap))
    asked = Attending(q, k, v, family, options.get("position_bias"), options.get("s_aux"))
    return attend(asked), None

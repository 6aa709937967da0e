"""Exports a language model of transformers as a function of new tokens and their positions.

The model runs its own code, with no cache. Only its attention is ours, through the library's
interface for that.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from torch.export import Dim, ExportedProgram

from fusetune.core.errors import FusetuneError
from fusetune.core.families import CachedAttention
from fusetune.frontends.torch.modules import export_calls
from fusetune.frontends.torch.translate import WRAPPED, decompose

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, CachedAttention], torch.Tensor]
"""From queries, keys and values of [1, head, token, feature], to tokens first."""

_ATTENTION, _EXAMPLE_TOKENS = "fusetune", 3
_ATTEND: ContextVar[Attend] = ContextVar("attend")
_VARIANTS = {
    "s_aux": "has sinks",
    "position_bias": "adds a bias to its scores",
    "alibi": "adds a bias to its scores",
}
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def last_logits(model: Any) -> dict[str, int]:
    """Return the argument, if it has one, that spares the model all other logits."""
    return (
        {"logits_to_keep": 1}
        if "logits_to_keep" in inspect.signature(model.forward).parameters
        else {}
    )


def cache_argument(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


@contextmanager
def attending(model: Any, attend: Attend) -> Iterator[None]:
    """Meanwhile, the model's layers call `attend`."""
    transformers.AttentionInterface.register(_ATTENTION, _attention)
    token = _ATTEND.set(attend)
    try:
        with _implemented_by(model, _ATTENTION):
            yield
    finally:
        _ATTEND.reset(token)


def as_defined(model: Any) -> AbstractContextManager[None]:
    """The library's usual attention leaves out a cap on the scores."""
    is_capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return _implemented_by(model, "eager") if is_capped else nullcontext()


@contextmanager
def _implemented_by(model: Any, name: str) -> Iterator[None]:
    config = model.config
    usual, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = usual


@contextmanager
def _with_first_frequencies(model: Any) -> Iterator[None]:
    """Meanwhile, rotary embeddings keep the frequencies of a short text, whatever the positions.

    Some kinds would choose them anew in each call. `check_steady` finds where that matters.
    """
    kinds = {each: each.rope_type for each in model.modules() if hasattr(each, "rope_type")}
    for module, kind in kinds.items():
        module.rope_type = dict.fromkeys(kind, "default") if isinstance(kind, dict) else "default"
        for name, first in list(module.named_buffers(recurse=False)):
            if name.endswith("original_inv_freq"):
                setattr(module, name.replace("original_", ""), first.clone())
    try:
        yield
    finally:
        for module, kind in kinds.items():
            module.rope_type = kind


class _Step(torch.nn.Module):
    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self.add_module(WRAPPED, model)
        self._context = context

    def forward(self, ids: torch.Tensor, positions: torch.Tensor, start: torch.Tensor) -> Any:
        def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, own: CachedAttention) -> Any:
            window = own.window if own.window and own.window < self._context else None
            settings = self._context, own.scale, window, own.cap
            return torch.ops.fusetune.cached_attention(q, k, v, start, *settings)

        with attending(model := getattr(self, WRAPPED), attend):
            outputs = model(ids, position_ids=positions, use_cache=False, **last_logits(model))
        return (outputs.logits[:, -1],)


def _attention(
    layer: Any, q: Any, k: Any, v: Any, attention_mask: Any, scaling: Any = None, **options: Any
) -> tuple[torch.Tensor, None]:
    oddities = [text for name, text in _VARIANTS.items() if options.get(name) is not None]
    oddities += ["has a mask of its own"] * (attention_mask is not None)
    oddities += ["is not causal"] * (not getattr(layer, "is_causal", True))
    if oddities:
        raise FusetuneError(
            f"--context takes plain causal attention, and this model's {oddities[0]}"
        )
    scale = float(q.shape[-1] ** -0.5 if scaling is None else scaling)
    window, cap = options.get("sliding_window"), options.get("softcap")
    return _ATTEND.get()(q, k, v, CachedAttention(scale, window, cap and float(cap))), None


def check_decoder(model: Any, context: int) -> None:
    """Refuse at once what the configuration shows to be beyond a decoder."""
    config = model.config.get_text_config()
    if not model.can_generate() or getattr(config, "is_encoder_decoder", False):
        raise FusetuneError(
            f"--context is for causal language models, and not a {type(model).__name__}"
        )
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := sorted(kinds - _PLAIN_LAYERS):
        raise FusetuneError(f"--context takes layers of plain attention, and not of {others[0]}")
    limits = {"max_position_embeddings": "has positions for"}
    if kinds != {"full_attention"}:
        limits["attention_chunk_size"] = "attends to at most"
    for name, verb in limits.items():
        if 0 < (limit := getattr(config, name, None) or 0) < context:
            raise FusetuneError(f"the model {verb} {limit} tokens; give --context {limit} or less")


def export_decoder(model: Any, context: int) -> ExportedProgram:
    """The program takes ids and positions of any one length, and the first of those positions."""
    positions = torch.arange(_EXAMPLE_TOKENS)[None]
    examples = torch.zeros_like(positions), positions, torch.tensor(0)
    own_attention = FusetuneError(
        f"{type(model).__name__} does not use transformers' attention interface, so it cannot "
        "get a cache; leave out --context to build a single pass"
    )
    try:
        with _with_first_frequencies(model):
            program = export_calls(
                _Step(model, context), examples, ({1: Dim.AUTO}, {1: Dim.AUTO}, None)
            )
    except FusetuneError as error:
        # An attention of the model's own may fail for want of the mask, which ours does without.
        if model._can_set_attn_implementation():
            raise
        raise own_attention from error
    ours = torch.ops.fusetune.cached_attention.default
    if not (calls := [node.args for node in program.graph.nodes if node.target is ours]):
        raise own_attention
    _require_windows(model.config.get_text_config(), context, [each[-2] for each in calls])
    return decompose(program)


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

"""A prompt and the options of `generate`, checked. The command and the method both come here."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import compress
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np

from fusetune.core.entries import IDS, SOURCE_IDS
from fusetune.core.errors import FusetuneError, UsageError
from fusetune.formats.manifest import Decoder, Whole
from fusetune.text.generate import Opening, Reply, Words
from fusetune.text.sampling import Sampling
from fusetune.text.sources import first_tokens, source_array

if TYPE_CHECKING:
    from fusetune.text.prompts import Prompts

_SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 0}
USUAL = {**_SAMPLING, "max_tokens": 256, "repetition_penalty": 1}
"""What neither the user nor the model states."""


def is_batch(prompt: Any) -> bool:
    """A list of numbers is token ids, and one of dicts is messages, unless those hold named
    inputs. Any other has prompts.
    """

    def is_part(item: Any) -> bool:
        is_message = isinstance(item, Mapping) and ("role" in item or "content" in item)
        return is_message or isinstance(item, Real)

    return isinstance(prompt, list | tuple) and not any(map(is_part, prompt))


def start(
    decoder: Decoder,
    source: Whole | None,
    prompt: Any,
    *,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    system: str | None = None,
    raw: bool = False,
    language: str | None = None,
    task: str | None = None,
) -> Reply:
    """Whatever can be refused is, before any token is read. `source` is what an encoder takes."""
    counts = {"--max-tokens": (max_tokens, 1), "--seed": (seed, 0), "--top-k": (top_k, 0)}
    for flag, (count, least) in counts.items():
        if count is not None and not (isinstance(count, Integral) and int(count) >= least):
            raise UsageError(f"{flag} must be a whole number of at least {least}, not {count!r}")
    settings, stated = decoder.generation, zip(_SAMPLING, (temperature, top_p, top_k), strict=True)
    given = {name: value for name, value in stated if value is not None}
    # A translation or a transcript is not drawn by chance, unless someone asks for that.
    if source and settings.do_sample is None:
        settings = replace(settings, do_sample=False)
    sampling = Sampling.chosen(given, settings, _SAMPLING)
    if repetition_penalty is not None:
        if not 0 < repetition_penalty < math.inf:
            raise UsageError(f"--repetition-penalty must be above 0, not {repetition_penalty}")
        decoder = replace(
            decoder, generation=replace(settings, repetition_penalty=repetition_penalty)
        )
    if settings.not_followed:
        warnings.warn(
            f"the model's generation_config has {', '.join(settings.not_followed)}, which "
            "generate does not follow: it picks one token at a time, from the model's own logits",
            stacklevel=4,
        )
    read = partial(_tokens_of, decoder, system=system, raw=raw)
    if source:
        opening = first_tokens(settings, language, task)
        opening = replace(opening, source=source_array(source, prompt, read))
    elif language or task:
        raise UsageError("--language and --task are for a model with an encoder; leave them out")
    else:
        opening = Opening(read(prompt))
    if len(ids := list(opening.tokens)) > decoder.context:
        raise FusetuneError(
            f"the prompt has {len(ids)} tokens, and the context is {decoder.context}; shorten "
            "it, or build with a larger --context"
        )
    # A `max_length` counts the prompt too, and says nothing about one that is longer.
    own = max(settings.max_new_tokens or (settings.max_length or 0) - len(ids), 0)
    most = int(max_tokens or own or USUAL["max_tokens"])
    words = Words()
    if decoder.tokenizer:
        words = _prompts(decoder.tokenizer).words_after(ids, closes_up=decoder.closes_up)
    pick = partial(sampling.pick, rng=np.random.default_rng(seed))
    return Reply(decoder, opening, words, pick, most)


def _tokens_of(decoder: Decoder, prompt: Any, system: str | None, raw: bool) -> list[int]:
    if not (tokens := _read(decoder, prompt, system, raw)):
        raise FusetuneError("the prompt is empty; give some text to go on from")
    return tokens


def _read(decoder: Decoder, prompt: Any, system: str | None, raw: bool) -> list[int]:
    is_listed = isinstance(prompt, list | tuple) and any(isinstance(x, Mapping) for x in prompt)
    prompts = _prompts(decoder.tokenizer) if is_listed or isinstance(prompt, str) else None
    if prompts and prompts.has_chat_template and not raw:
        first = [] if system is None else [{"role": "system", "content": system}]
        own = prompt if is_listed else [{"role": "user", "content": prompt}]
        return prompts.chat([*first, *own])
    if is_listed or system is not None:
        subject = "a list of messages" if is_listed else "--system"
        raise UsageError(
            f"{subject} needs a chat template; the model has none, or --raw or ids were given"
        )
    if prompts:
        return prompts.plain(prompt)
    if isinstance(prompt, Mapping):
        return _unpadded(prompt)
    return _ids(prompt)


def _unpadded(named: Mapping[str, Any]) -> list[int]:
    """Take what a tokeniser of transformers returns."""
    if (ids := named.get(IDS, named.get(SOURCE_IDS))) is None:
        raise UsageError(f"got the inputs {list(named)}, and this model takes {IDS!r}")
    ids, mask = _ids(ids), named.get("attention_mask")
    return ids if mask is None else list(compress(ids, _ids(mask)))


def _ids(prompt: Any) -> list[int]:
    ids = np.asarray(prompt.tolist() if hasattr(prompt, "tolist") else prompt, object)
    if (
        ids.shape[:-1] not in ((), (1,))
        or not ids.ndim
        or not all(isinstance(each, Integral) and 0 <= int(each) < 2**31 for each in ids.flat)
    ):
        raise UsageError(
            "a prompt is text, a list of chat messages, or token ids of the shape (n,) or (1, n)"
        )
    return list(map(int, ids.flat))


@lru_cache(maxsize=4)
def _prompts(packed: str) -> Prompts:
    """Only text needs the libraries for it."""
    from fusetune.text.prompts import Prompts

    return Prompts(packed)

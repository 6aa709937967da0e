"""The loop that feeds a decoder its own tokens."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream

from fusetune.core.errors import FusetuneError
from fusetune.formats.generation import Generation
from fusetune.runtime.module import Module
from fusetune.text.penalties import Penalties
from fusetune.text.sampling import Sampling


@dataclass(frozen=True)
class Generated:
    """`stop` is `end`, `max-tokens` or `context`. An end token is not among the `tokens`.

    A stop string is an `end` too, and the model's limit of time is a `max-tokens`.
    The rate leaves out the first token, which comes with the prompt. It is None with no other.
    """

    text: str
    tokens: list[int]
    stop: str
    prompt_tokens: int
    prompt_tokens_per_second: float
    tokens_per_second: float | None


def generate(
    module: Module,
    tokenizer: Any,
    prompt: Sequence[int],
    settings: Generation,
    sampling: Sampling,
    most: int,
    rng: np.random.Generator,
    show: Callable[[str], object],
) -> Generated:
    """`show` gets each new piece of text, in whole characters."""
    assert module.decoder is not None
    decoder, instance, room = (
        module.decoder,
        module.instance(),
        module.decoder.context - len(prompt),
    )
    if not prompt:
        raise FusetuneError("the prompt is empty; give some text to go on from")
    if room < 0:
        raise FusetuneError(
            f"the prompt has {len(prompt)} tokens, and the context is {decoder.context}; shorten "
            "it, or build with a larger --context"
        )
    stream, tokens, pieces = DecodeStream(list(prompt), skip_special_tokens=True), list[int](), []
    special = {n for n, each in tokenizer.get_added_tokens_decoder().items() if each.special}
    penalties = Penalties(settings, decoder.end_tokens, prompt, most)
    text = tokenizer.decode(list(prompt), skip_special_tokens=False)
    ids, times, stop = prompt, [time.perf_counter()], None
    deadline = times[0] + (settings.max_time or math.inf)
    while stop is None:
        logits = instance(np.array([ids], np.int64))[0]
        token = sampling.pick(penalties.applied(logits, tokens), rng)
        times.append(time.perf_counter())
        if token in decoder.end_tokens:
            stop = "end"
            break
        tokens.append(token)
        pieces.append(stream.step(tokenizer, token) or "")
        show(pieces[-1])
        ids, known = [token], len(text)
        text += tokenizer.id_to_token(token) if token in special else pieces[-1]
        if any(each in text[max(0, known + 1 - len(each)) :] for each in settings.stop_strings):
            stop = "end"
        elif len(tokens) == most or times[-1] > deadline:
            stop = "max-tokens"
        elif len(tokens) > room:
            stop = "context"
    rate = (len(times) - 2) / (times[-1] - times[1]) if len(times) > 2 else None
    prompt_rate = len(prompt) / (times[1] - times[0])
    return Generated("".join(pieces), tokens, stop, len(prompt), prompt_rate, rate)

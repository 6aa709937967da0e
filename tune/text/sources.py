"""What an encoder-decoder's reply begins with: its source, and the tokens that are forced."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.entries import SOURCE_IDS
from fusetune.core.errors import FusetuneError, UsageError
from fusetune.formats.generation import Generation
from fusetune.formats.manifest import Whole
from fusetune.text.generate import Opening


def source_array(encoder: Whole, prompt: Any, tokens_of: Callable[[Any], list[int]]) -> Array:
    """Return a copy of the prompt, as the encoder takes it."""
    (spec,) = encoder.inputs
    if spec.name == SOURCE_IDS:
        ids, (lengths,) = tokens_of(prompt), encoder.ranges
        if len(ids) not in lengths.sizes:
            raise FusetuneError(
                f"the source has {len(ids)} tokens, and this module was built for {lengths}; "
                "shorten it, or build with a wider --dim"
            )
        return np.array([ids], np.int64)
    wanted = f"this model's source is {spec.name!r}, an array of floats of the shape {spec.shape}"
    try:
        values = np.asarray(prompt[spec.name] if isinstance(prompt, Mapping) else prompt)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{wanted}, and the prompt holds none") from error
    if values.dtype.kind != "f" or values.shape not in (spec.shape, spec.shape[1:]):
        got = "text" if isinstance(prompt, str) else f"{values.dtype} of {values.shape}"
        raise UsageError(f"{wanted}, and not {got}; the model's processor makes it")
    return values.astype(spec.dtype).reshape(spec.shape)


def first_tokens(settings: Generation, language: str | None, task: str | None) -> Opening:
    """A model of speech has a token for the language, and one for the task. As in transformers,
    naming either sets the model's forced tokens aside.
    """
    if settings.decoder_start_token_id is None:
        raise FusetuneError("the model states no decoder_start_token_id; set one, and build again")
    language, task = language or settings.language, task or settings.task
    languages = {name.strip("<|>"): token for name, token in (settings.lang_to_id or {}).items()}
    forced = () if language or task else settings.forced_decoder_ids
    later = [token for _, token in sorted(forced, key=lambda each: each[0])]
    if language:
        later = [_token("--language", language.strip("<|>").lower(), languages)]
    is_open = bool(languages) and later[:1] in ([], [None])
    if is_open:
        later[:1] = [min(languages.values())]
    if task or (language and settings.task_to_id):
        later.append(_token("--task", task or "transcribe", settings.task_to_id or {}))
    if settings.no_timestamps_token_id not in later[-1:]:
        later.append(settings.no_timestamps_token_id)
    tokens = [settings.decoder_start_token_id, *(each for each in later if each is not None)]
    return Opening(tokens, languages=list(languages.values()) if is_open else ())


def _token(flag: str, name: str, tokens: Mapping[str, int]) -> int:
    if name not in tokens:
        known = f"it has {', '.join(tokens)}" if tokens else "leave that out"
        raise UsageError(f"the model has no {flag} {name!r}; {known}")
    return tokens[name]

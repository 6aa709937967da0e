"""What a model's generation_config says about its text, as a decoder's manifest holds it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

_NOT_FOLLOWED = {
    **dict.fromkeys(["num_beams", "guidance_scale"], 1),
    **dict.fromkeys(["penalty_alpha", "token_healing", "dola_layers", "return_timestamps"], 0),
    **dict.fromkeys(["watermarking_config", "constraints", "force_words_ids"], 0),
}
"""The other ways to search that transformers has, each with the value that turns it off."""


@dataclass(frozen=True)
class Generation:
    """The fields mean what they do in transformers. None is what the model does not state.

    `not_followed` names the settings that it has besides, which would change its text.
    """

    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    top_h: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    epsilon_cutoff: float | None = None
    eta_cutoff: float | None = None
    repetition_penalty: float = 1
    encoder_repetition_penalty: float = 1
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    sequence_bias: Sequence[tuple[Sequence[int], float]] = ()
    bad_words_ids: Sequence[Sequence[int]] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | Sequence[int] | None = None
    remove_invalid_values: bool = False
    exponential_decay_length_penalty: tuple[int, float] | None = None
    min_length: int = 0
    min_new_tokens: int | None = None
    max_length: int | None = None
    max_new_tokens: int | None = None
    max_time: float | None = None
    stop_strings: Sequence[str] = ()
    decoder_start_token_id: int | None = None
    forced_decoder_ids: Sequence[tuple[int, int | None]] = ()
    lang_to_id: Mapping[str, int] | None = None
    task_to_id: Mapping[str, int] | None = None
    language: str | None = None
    task: str | None = None
    no_timestamps_token_id: int | None = None
    not_followed: Sequence[str] = ()

    @staticmethod
    def of(config: Any, model_config: Any = None) -> Generation:
        """Take one of transformers. How a reply begins may be in the model's own configuration."""
        stated = {each.name: getattr(config, each.name, None) for each in fields(Generation)}
        for name in ("decoder_start_token_id", "forced_decoder_ids"):
            if stated[name] is None:
                stated[name] = getattr(model_config, name, None)
        if stated["decoder_start_token_id"] is None:
            stated["decoder_start_token_id"] = getattr(config, "bos_token_id", None)
        if isinstance(biases := stated["sequence_bias"], dict):
            stated["sequence_bias"] = list(biases.items())
        if isinstance(text := stated["stop_strings"], str):
            stated["stop_strings"] = [text]
        stated["not_followed"] = [
            name for name, off in _NOT_FOLLOWED.items() if (getattr(config, name, 0) or off) != off
        ]
        # A checkpoint may hold arrays, and a manifest only JSON.
        plain = json.loads(json.dumps(stated, default=lambda each: each.tolist()))
        return Generation(
            **{name: _frozen(each) for name, each in plain.items() if each is not None}
        )


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value

"""Changes a decoder's logits by the tokens so far, as the model's generation_config asks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fusetune.core.arrays import Array
from fusetune.formats.generation import Generation


@dataclass(frozen=True)
class Penalties:
    """For a reply of at `most` so many tokens. The steps are in the order that transformers has.

    The `given` tokens are an encoder's, or else the prompt.
    """

    settings: Generation
    end_tokens: Sequence[int]
    prompt: Sequence[int]
    given: Sequence[int]
    most: int

    def applied(self, logits: Array, reply: Sequence[int]) -> Array:
        settings, scores, tokens = self.settings, logits.copy(), [*self.prompt, *reply]
        for words, bias in settings.sequence_bias:
            scores[_completing(scores, tokens, words)] += bias
        _penalise(scores, self.given, 1 / settings.encoder_repetition_penalty)
        _penalise(scores, tokens, settings.repetition_penalty)
        scores[_known(scores, self._banned(scores, tokens))] = -np.inf
        if forced := self._forced(len(reply)):
            scores[:] = -np.inf
            scores[forced] = 0
        if settings.remove_invalid_values:
            scores = np.nan_to_num(scores)
        start, factor = settings.exponential_decay_length_penalty or (len(reply), 1)
        if len(reply) > start:
            ends = [each for each in _known(scores, self.end_tokens) if np.isfinite(scores[each])]
            with np.errstate(over="ignore"):
                growth = np.float64(factor) ** (len(reply) - start) - 1
                scores[ends] = np.nan_to_num(np.float32(scores[ends] + abs(scores[ends]) * growth))
        scores[_known(scores, settings.suppress_tokens)] = -np.inf
        if len(reply) == (len(self.prompt) == 1 and settings.forced_bos_token_id is not None):
            scores[_known(scores, settings.begin_suppress_tokens)] = -np.inf
        return scores

    def _banned(self, scores: Array, tokens: Sequence[int]) -> list[int]:
        settings = self.settings
        banned = _repeating(tokens, tokens, settings.no_repeat_ngram_size)
        banned += _repeating(self.given, tokens, settings.encoder_no_repeat_ngram_size)
        for words in settings.bad_words_ids:
            if len(words) > 1 or words[0] not in self.end_tokens:
                banned += _completing(scores, tokens, words)
        least = settings.min_new_tokens
        is_short = len(tokens) < (
            settings.min_length if least is None else len(self.prompt) + least
        )
        return [*banned, *self.end_tokens] if is_short else banned

    def _forced(self, count: int) -> list[int]:
        first, last = self.settings.forced_bos_token_id, self.settings.forced_eos_token_id
        if last is not None and count == self.most - 1:
            return list(np.ravel(last))
        return [first] if first is not None and len(self.prompt) + count == 1 else []


def _known(scores: Array, tokens: Sequence[int]) -> list[int]:
    """A tokeniser may have tokens that the model never gives."""
    return [each for each in tokens if 0 <= each < len(scores)]


def _penalise(scores: Array, tokens: Sequence[int], penalty: float) -> None:
    if penalty != 1:
        own = scores[seen := _known(scores, list(set(tokens)))]
        scores[seen] = np.where(own < 0, own * penalty, own / penalty)


def _completing(scores: Array, tokens: Sequence[int], words: Sequence[int]) -> list[int]:
    """Return the last of `words`, if `tokens` end with the others."""
    *start, last = words
    return _known(scores, [last]) if not start or list(tokens[-len(start) :]) == start else []


def _repeating(text: Sequence[int], tokens: Sequence[int], size: int) -> list[int]:
    """Return the next tokens with which `tokens` would end in a run of that `size` from `text`."""
    if not 0 < size <= len(text):
        return []
    runs = sliding_window_view(np.array(text), size)
    return list(runs[(runs[:, :-1] == tokens[len(tokens) - size + 1 :]).all(1), -1])

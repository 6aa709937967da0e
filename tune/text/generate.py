"""The loop that feeds a decoder its own tokens."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.errors import FusetuneError
from fusetune.formats.manifest import Decoder
from fusetune.text.penalties import Penalties

LogitsAfter = Callable[[Array], Array]
"""From all the tokens so far, to the logits of the next."""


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


class Words:
    """Turns a reply's tokens into text. This one is for a decoder with no tokeniser."""

    def add(self, token: int) -> str:
        """Return the whole characters that are new."""
        return ""

    def end_in(self, stops: Sequence[str]) -> bool:
        """Tell whether the last token has completed one of these."""
        return False


@dataclass(eq=False)
class Stream(Iterator[str]):
    """Gives each piece of a reply's text. `decoder.generation` has the settings to follow."""

    decoder: Decoder
    logits_after: LogitsAfter
    prompt: list[int]
    words: Words
    pick: Callable[[Array], int]
    most: int

    def __post_init__(self) -> None:
        self._result: Generated | None = None
        self._pieces = self._generate()

    def __next__(self) -> str:
        return next(self._pieces)

    def finish(self) -> Generated:
        """Generate the rest, and return the whole reply."""
        for _ in self._pieces:
            pass
        if self._result is None:
            raise FusetuneError("this stream has ended in an error; start another")
        return self._result

    def _generate(self) -> Iterator[str]:
        """The times leave out those of the reader."""
        decoder, prompt, words, most = self.decoder, self.prompt, self.words, self.most
        settings, tokens, pieces, seconds = decoder.generation, list[int](), [], list[float]()
        penalties = Penalties(settings, decoder.end_tokens, prompt, most)
        ids, stop = np.array(prompt, np.int64), None
        deadline = time.perf_counter() + (settings.max_time or math.inf)
        while stop is None:
            start = time.perf_counter()
            token = self.pick(penalties.applied(self.logits_after(ids), tokens))
            seconds.append(time.perf_counter() - start)
            if token in decoder.end_tokens:
                stop = "end"
                break
            tokens.append(token)
            ids = np.append(ids, token)
            if piece := words.add(token):
                pieces.append(piece)
                yield piece
            if words.end_in(settings.stop_strings):
                stop = "end"
            elif len(tokens) == most or time.perf_counter() > deadline:
                stop = "max-tokens"
            elif len(ids) > decoder.context:
                stop = "context"
        first, *later = seconds
        rates = len(prompt) / first, len(later) / sum(later) if later else None
        self._result = Generated("".join(pieces), tokens, stop, len(prompt), *rates)

"""The loop that feeds a decoder its own tokens."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.errors import FusetuneError
from fusetune.formats.manifest import Decoder
from fusetune.text.penalties import Penalties

LogitsAfter = Callable[[Array, Array | None], Array]
"""From all the tokens so far and any source, to the logits of the next."""
_Pick = Callable[[Array], int]
Seat = TypeVar("Seat")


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

    def rest(self) -> str:
        """Return what has been held back, now that the reply has ended."""
        return ""

    def end_in(self, stops: Sequence[str]) -> bool:
        """Tell whether the last token has completed one of these."""
        return False


@dataclass(frozen=True)
class Opening:
    """What a reply goes on from. With `languages`, the second token is the likeliest of those."""

    tokens: Sequence[int]
    source: Array | None = None
    languages: Sequence[int] = ()

    @property
    def text(self) -> Sequence[int]:
        """The tokens that the user gave."""
        if self.source is None or self.source.dtype.kind != "i":
            return self.tokens
        return list(map(int, self.source.flat))


class Reply:
    """One under way, of at `most` so many tokens. It has ended once it has a `stop`."""

    def __init__(
        self, decoder: Decoder, opening: Opening, words: Words, pick: _Pick, most: int
    ) -> None:
        """`decoder.generation` has the settings to follow."""
        self._decoder, self._opening, self._words, self._pick = decoder, opening, words, pick
        self._most, self._ids = most, np.array(opening.tokens, np.int64)
        self._tokens, self._pieces, self._seconds = list[int](), list[str](), list[float]()
        self._deadline = math.inf
        self.stop: str | None = None

    @property
    def last_token(self) -> int:
        return self._tokens[-1]

    def advance(self, logits_after: LogitsAfter) -> str:
        """Add a token, and return the text that is new."""
        began, opening = time.perf_counter(), self._opening
        if not self._seconds:
            self._deadline = began + (self._decoder.generation.max_time or math.inf)
            if languages := list(opening.languages):
                logits = logits_after(self._ids[:1], opening.source)
                self._ids[1] = languages[logits[languages].argmax()]
        return self.take(logits_after(self._ids, opening.source), began)

    @cached_property
    def _penalties(self) -> Penalties:
        decoder, given = self._decoder, self._opening.text
        return Penalties(
            decoder.generation, decoder.end_tokens, self._ids.tolist(), given, self._most
        )

    def take(self, logits: Array, began: float) -> str:
        """Like `advance`, with logits whose computing `began` at that time."""
        decoder, words = self._decoder, self._words
        token = self._pick(self._penalties.applied(logits, self._tokens))
        self._seconds.append(time.perf_counter() - began)
        if token in decoder.end_tokens:
            self.stop, piece = "end", ""
        else:
            self._tokens.append(token)
            self._ids, piece = np.append(self._ids, token), words.add(token)
            self.stop = self._reason_to_stop()
        self._pieces.append(piece + words.rest() if self.stop else piece)
        return self._pieces[-1]

    def _reason_to_stop(self) -> str | None:
        if self._words.end_in(self._decoder.generation.stop_strings):
            return "end"
        if len(self._tokens) == self._most or time.perf_counter() > self._deadline:
            return "max-tokens"
        return "context" if len(self._ids) > self._decoder.context else None

    def result(self) -> Generated:
        if self.stop is None:
            raise FusetuneError("this stream has ended in an error; start another")
        (first, *later), given = self._seconds, len(self._opening.text)
        rates = given / first, len(later) / sum(later) if later else None
        return Generated("".join(self._pieces), self._tokens, self.stop, given, *rates)


class Stream(Iterator[str]):
    """Gives each piece of a reply's text. Its times leave out those of the reader."""

    def __init__(self, reply: Reply, logits_after: LogitsAfter) -> None:
        def pieces() -> Iterator[str]:
            while not reply.stop:
                if piece := reply.advance(logits_after):
                    yield piece

        self._reply, self._pieces = reply, pieces()

    def __next__(self) -> str:
        return next(self._pieces)

    def finish(self) -> Generated:
        """Generate the rest, and return the whole reply."""
        for _ in self._pieces:
            pass
        return self._reply.result()


def answer_together(
    replies: Sequence[Reply],
    seats: Sequence[Seat],
    logits_after: Callable[[Seat, Array, Array | None], Array],
    step: Callable[[list[Seat], Array], Array],
) -> list[Generated]:
    """Each reply reads its prompt in one of the `seats`, and then goes on in step with the others.
    Once it has ended, the next takes its seat.
    """
    waiting, seated = deque(replies), dict[Seat, Reply]()
    while waiting or seated:
        for seat in seats:
            while waiting and seat not in seated:
                (reply := waiting.popleft()).advance(partial(logits_after, seat))
                seated |= {} if reply.stop else {seat: reply}
        if seated:
            began, ids = time.perf_counter(), [[each.last_token] for each in seated.values()]
            for reply, logits in zip(seated.values(), step([*seated], np.array(ids)), strict=True):
                reply.take(logits, began)
            seated = {seat: each for seat, each in seated.items() if not each.stop}
    return [each.result() for each in replies]

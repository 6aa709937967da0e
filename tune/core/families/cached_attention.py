"""A decoder's attention, which keeps the keys and values of the tokens before, or of a source."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.families.family import Anchor, Family, Operands
from fusetune.core.families.matmul import multiply
from fusetune.core.operand import Operand
from fusetune.core.size import most
from fusetune.core.view import Shape

T = TypeVar("T")

_PLACE_STEP = 8
"""A place is a multiple of so many elements, which keeps a GPU's widest accesses aligned."""


@dataclass(frozen=True)
class CachedAttention(Family):
    """The operands are the new tokens' `q`, `k` and `v` as [head, token, feature], the caches
    `keys` and `values` in the same order, and `start`, the count of tokens in those. Neighbouring
    heads of `q` share one of `k` and `v`.

    It writes the new tokens into the caches, and each attends to all up to itself. If they do not
    fit, nothing is written and the result means nothing. With a `window`, a token attends only to
    the last so many. With a `cap`, a scaled score s becomes cap × tanh(s / cap).

    Each of these fields adds an operand:

    - `apart`: each token has a conversation, and so a `start`, of its own. Its caches lie as many
      elements beyond the operands as `places` says, which may be anywhere in memory.
    - `biased`: `bias` is [head, how many tokens back a key is], and is added to the scores.
    - `sinks`: each head has one more score, with no value to go with it.
    """

    scale: float
    window: int | None = None
    cap: float | None = None
    apart: bool | None = None
    biased: bool | None = None
    sinks: bool | None = None

    name = "cached_attention"
    is_product = converts_operands = True
    caches, scores_features = (3, 4), True
    appends: ClassVar[bool] = True

    @property
    def roles(self) -> list[str]:
        """The names of its operands, in order."""
        further = {"places": self.apart, "bias": self.biased, "sinks": self.sinks}
        always = ["q", *["k", "v"] * self.appends, "keys", "values", "start"]
        return [*always, *(name for name, is_there in further.items() if is_there)]

    def named(self, operands: Sequence[T]) -> dict[str, T]:
        return dict(zip(self.roles, operands, strict=True))

    def stated(self, operands: tuple[Shape, ...], result: Shape) -> Anchor:
        return Anchor(self, result, (1, 0, 2))

    def usual_start(self, operands: Operands) -> int:
        """Return the one at which schedules are estimated and timed."""
        caches, tokens = [operands[n].shape for n in self.caches], operands[0].shape[1]
        if self.apart:
            return max(self._trial_gap(operands) // max(each[2] for each in caches) - 1, 1)
        return (caches[0][1] - tokens) // 4 if self.appends else max(caches[0][1] // 2, 1)

    def _trial_gap(self, operands: Operands) -> int:
        """In a trial the conversations share out one cache. With 0, it is too short for that."""
        (_, capacity, depth), (*_, features) = (operands[n].shape for n in self.caches)
        gap = capacity * min(depth, features) // most(operands[0].shape[1])
        gap -= gap % _PLACE_STEP
        return gap * (gap >= 2 * max(depth, features))

    def flops(self, operands: Operands, result: Shape) -> int:
        (heads, tokens, features), depth = result, operands[0].shape[2]
        keys = self.usual_start(operands) + (1 if self.apart else tokens) * self.appends
        return 2 * heads * tokens * keys * (depth + features)

    def read_bytes(self, operands: Operands, output: Operand) -> int:
        caches, capacity = [operands[n] for n in self.caches], operands[self.caches[0]].shape[1]
        filled = sum(each.touched_bytes for each in caches) * self.usual_start(operands) // capacity
        new = sum(each.touched_bytes for each in operands[: self.caches[0]])
        return filled * (operands[0].shape[1] if self.apart else 1) + new

    def deciding_lengths(self, result: Shape) -> Shape:
        return result[1:]

    def trial_values(
        self, operands: Operands, position: int, rng: np.random.Generator
    ) -> Array | None:
        role = self.roles[position] if position < len(operands) else None
        if role == "start":
            return np.full(operands[position].size, self.usual_start(operands))
        if role == "places":
            return np.arange(operands[position].size) * self._trial_gap(operands)
        # Conversations that all write to one place must write the same.
        if role in ("k", "v") and self.apart and not self._trial_gap(operands):
            return np.full(operands[position].size, 0.5, operands[position].dtype)
        return None

    def reference(self) -> Callable[..., Array]:
        def attend(*operands: Array) -> Array:
            own = self.named(operands)
            if not self.apart:
                return self._attended(own, slice(None), own["start"].item(), 0)
            rows = enumerate(zip(own["start"], own["places"], strict=True))
            return np.hstack([self._attended(own, slice(n, n + 1), *each) for n, each in rows])

        return attend

    def _attended(self, own: dict[str, Array], tokens: slice, start: int, place: int) -> Array:
        """Return the results of some tokens of one conversation."""

        def seen(cache: str, new: str, head: int) -> Array:
            _, capacity, width = own[cache].shape
            first = place + head * (capacity if self.appends else start) * width
            old = own[cache].ravel()[first : first + start * width].reshape(start, width)
            return np.vstack([old, own[new][head, tokens]]) if self.appends else old

        results = []
        for head, queries in enumerate(own["q"][:, tokens]):
            shared = head * len(own["keys"]) // len(own["q"])
            scores = queries @ seen("keys", "k", shared).T * self.scale
            scores = self.cap * np.tanh(scores / self.cap) if self.cap else scores
            back = start + np.subtract.outer(*map(np.arange, scores.shape))
            scores = scores + own["bias"][head, back] if self.biased else scores
            scores = np.where((back >= 0) & (back < (self.window or np.inf)), scores, -np.inf)
            sink = own["sinks"][head] if self.sinks else -np.inf
            peak = scores.max(-1, keepdims=True, initial=sink)
            weights = np.exp(scores - peak)
            total = weights.sum(-1, keepdims=True) + np.exp(sink - peak)
            results.append(multiply(weights, seen("values", "v", shared)) / total)
        return np.stack(results)


@dataclass(frozen=True)
class SourceAttention(CachedAttention):
    """Each token attends to all `start` keys of a source, and there are no `k` and `v`.

    An encoder has written the caches as tensors of that length, so their heads lie close together.
    """

    name = "source_attention"
    caches, scores_features, appends = (1, 2), False, False

"""A decoder's attention, which keeps the keys and values of the tokens before."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.families.family import Anchor, Family, Operands
from fusetune.core.families.matmul import multiply
from fusetune.core.operand import Operand
from fusetune.core.view import Shape

_START = 5


@dataclass(frozen=True)
class CachedAttention(Family):
    """The operands are the new tokens' Q, K and V as [head, token, feature], the caches of K and V
    in the same order, and `start`, the count of tokens in those. Neighbouring heads of Q share one
    of K and V.

    It writes the new tokens into the caches, and each attends to all up to itself. If they do not
    fit, nothing is written and the result means nothing. With a `window`, a token attends only to
    the last so many. With a `cap`, a scaled score s becomes cap × tanh(s / cap).
    """

    scale: float
    window: int | None = None
    cap: float | None = None

    name = "cached_attention"
    is_product = converts_operands = True
    caches, scores_features = (3, 4), True

    def stated(self, operands: tuple[Shape, ...], result: Shape) -> Anchor:
        return Anchor(self, result, (1, 0, 2))

    def usual_start(self, operands: Operands) -> int:
        """Return the one at which schedules are estimated and timed."""
        return (operands[3].shape[1] - operands[0].shape[1]) // 4

    def flops(self, operands: Operands, result: Shape) -> int:
        (heads, tokens, features), depth = result, operands[0].shape[2]
        return 2 * heads * tokens * (self.usual_start(operands) + tokens) * (depth + features)

    def read_bytes(self, operands: Operands, output: Operand) -> int:
        caches = sum(each.touched_bytes for each in operands[3:_START])
        filled = caches * self.usual_start(operands) // operands[3].shape[1]
        return filled + sum(each.touched_bytes for each in operands[:3])

    def deciding_lengths(self, result: Shape) -> Shape:
        return result[1:]

    def trial_values(
        self, operands: Operands, position: int, rng: np.random.Generator
    ) -> Array | None:
        start = self.usual_start(operands)
        return np.full(operands[position].size, start) if position == _START else None

    def reference(self) -> Callable[..., Array]:
        def attend(q: Array, k: Array, v: Array, keys: Array, values: Array, start: Array) -> Array:
            (heads, tokens, depth), filled = q.shape, start.item()
            k, v = (np.hstack([old[:, :filled], new]) for old, new in ((keys, k), (values, v)))
            is_seen = np.tri(tokens, filled + tokens, filled, bool)
            if self.window:
                is_seen &= ~np.tri(tokens, filled + tokens, filled - self.window, bool)
            results = []
            for head, queries in enumerate(q.reshape(heads, tokens, depth)):
                own = head * len(k) // heads
                scores = queries @ k[own].T * self.scale
                scores = self.cap * np.tanh(scores / self.cap) if self.cap else scores
                scores = np.where(is_seen, scores, -np.inf)
                weights = np.exp(scores - scores.max(-1, keepdims=True))
                results.append(multiply(weights, v[own]) / weights.sum(-1, keepdims=True))
            return np.stack(results)

        return attend

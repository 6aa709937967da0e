"""Attention, whose scores are never stored whole."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from fusetune.core.families.family import Family, Operands
from fusetune.core.view import Shape


@dataclass(frozen=True)
class Attention(Family):
    """softmax(prologue(Q K)) V, of Q [B, M, D], K [B, D, N] and V [B, N, E], and then any masks.

    With `causal`, query i sees only the keys up to i plus that number, and of those
    with a `window` only the last so many. A row that sees no key is NaN, unless `zero_rows` is
    `empty`. Where it is `nan`, every NaN weight becomes zero.
    """

    causal: int | None = None
    zero_rows: str | None = None
    window: int | None = None

    name = "attention"
    is_product = True
    widest_head: ClassVar[int] = 256
    """The most D and E, so that a block of queries fits the nearest memory."""

    def flops(self, operands: Operands, result: Shape) -> int:
        (_, depth, keys), (batch, queries, features) = operands[1].shape, result
        return 2 * batch * queries * keys * (depth + features)

    def terms(self, operands: Operands, result: Shape) -> int:
        return operands[1].shape[2]

    def deciding_lengths(self, result: Shape) -> Shape:
        """A block takes the queries of one head, however many heads there are."""
        return result[1:]

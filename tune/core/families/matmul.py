"""Matrix products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar, Self

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.families.family import Anchor, Family, Operands, Operator
from fusetune.core.operand import Operand
from fusetune.core.programs.nests import Nests, Tensor, Term, reduce
from fusetune.core.size import most
from fusetune.core.view import Shape, View

_DEEPEST_IN_FLOAT32 = 1 << 14
_FEW, _CACHED_BYTES = 16, 4 << 20


def multiply(left: Array, right: Array) -> Array:
    """The product of the references. BLAS's own sums drift, so a deep one is taken in float64."""
    is_deep = left.shape[-1] > _DEEPEST_IN_FLOAT32
    return np.asarray(np.matmul(left, right, dtype=np.float64 if is_deep else None))


def _one_product(operands: Operands, result: Shape) -> tuple[int, int]:
    """Return the most rows and columns that one right matrix gives."""
    return most(result[-2] if len(operands[1].shape) > 2 else prod(result[:-1])), most(result[-1])


@dataclass(frozen=True)
class Matmul(Family):
    """[..., M, K] × [K, N], or × [..., K, N] where each of a batch has its own right side.

    If `paired`, the epilogue combines columns 2i and 2i + 1, and may give only N / 2 columns.
    """

    paired: bool | None = None

    name = "matmul"
    operators: ClassVar[tuple[str, ...]] = ("matmul",)
    is_product = has_weights = is_row_major = True

    @classmethod
    def recognize(cls, operator: Operator) -> Anchor:
        """A vector becomes a matrix of one row or one column."""
        (left, right), result = operator.operands, operator.result
        batch = result[: len(result) - (len(left) > 1) - (len(right) > 1)]
        rows, columns = left[-2] if len(left) > 1 else 1, right[-1] if len(right) > 1 else 1

        def read(position: int, view: View) -> View:
            if position == 0:
                return view.broadcast((*batch, rows, left[-1]))
            if len(right) == 1:
                return view.merge(1, 0)
            if all(size == 1 for size in right[:-2]):
                return view.merge(len(right) - 1, 1)
            return view.broadcast((*batch, *right[-2:]))

        return Anchor(cls(), (*batch, rows, columns), tuple(range(len(result))), read)

    def flops(self, operands: Operands, result: Shape) -> int:
        return 2 * prod(self.sizes(operands, result))

    def reference(self) -> Callable[..., Array]:
        return multiply

    def some_terms(self, x: Array, weights: Shape, rng: np.random.Generator, count: int) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        return rows[rng.permutation(len(rows))[:count]].T[None]

    def as_stages(self, nests: Nests, operands: Sequence[Tensor], result: Shape) -> Tensor | None:
        if self.paired or len(operands) > 2:
            return None
        left, right = operands
        is_quantized = right.operand.dtype == "int8" != left.operand.dtype

        def element(at: list[Term]) -> Term:
            *batch, row, column = at
            (step,) = nests.over(left.shape[-1:])
            own = batch if len(right.shape) > 2 else []
            x, weight = left([*batch, row, step]), right([*own, step, column])
            return reduce("sum", x * (weight.astype("float32") if is_quantized else weight))

        return nests.define(result, element)

    def template_gain(self, operands: Operands, result: Shape) -> float:
        """Its templates have vectors along the columns, and pack each right side that varies."""
        right, (rows, columns) = operands[1], _one_product(operands, result)
        if right.constant:
            return 0.7 if columns <= _FEW // 4 else 1.2
        is_streamed = most(right.touched_bytes) > _CACHED_BYTES and rows <= 4 * _FEW
        return 0.7 if min(rows, 2 * columns) <= _FEW or is_streamed else 1.2

    def gpu_gain(self, operands: Operands, extras: Operands, output: Operand) -> float:
        """A program has no pipeline of copies and no wgmma, but its tiles have any size."""
        is_tiny = max(_one_product(operands, output.shape)) <= _FEW
        return 0.7 if is_tiny and not operands[1].constant else 8

    def sizes(self, operands: Operands, result: Shape) -> list[int]:
        """The rows count as one size, however many axes they have."""
        return [prod(result[:-1]), *operands[1].shape[-2:]]

    def channel_axes(self, operands: Operands, result: Shape) -> tuple[int, int] | None:
        return (1, len(result) - 1) if len(operands[1].shape) == 2 else None

    def in_pairs(self) -> Self:
        return replace(self, paired=True)

    def pairs(self, operands: Operands) -> int:
        return operands[1].shape[-1] // 2 if self.paired else 0

    def can_group(self, operands: Operands) -> bool:
        """A right side that is not constant may first need a launch that packs it."""
        return operands[1].constant

    def can_batch(self, operands: Operands) -> bool:
        return len(operands[1].shape) == 2

    def in_batch(self, view: View) -> View:
        return view.merge(len(view.axes) - 1, 1)

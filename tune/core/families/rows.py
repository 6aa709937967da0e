"""Softmaxes, norms and reductions: each makes a few passes over a row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Self

from fusetune.core.families.family import Anchor, Family, Operands, Operator
from fusetune.core.operand import Operand
from fusetune.core.programs.nests import Nests, Tensor, apply
from fusetune.core.programs.rows import RowStages
from fusetune.core.size import most
from fusetune.core.view import Shape, View

_NORMS = ("layer_norm", "rms_norm")
_SOFTMAXES = ("softmax", "log_softmax")
_REDUCTIONS = ("mean", "sum", "prod", "max", "min", "variance", "std")
_REDUCE_TWICE = (*_SOFTMAXES, "layer_norm", "variance", "std")
_ENOUGH_BLOCKS, _BLOCK_ELEMENTS, _SECTOR_ROWS = 512, 1 << 14, 16
"""For a GPU: what fills it, what a block reads in about a launch's time, and how many rows a
block takes where they lie side by side."""


@dataclass(frozen=True)
class Rows(Family):
    """`op` over the `axes` of the first operand. A norm may also read a scale and a shift, which
    are broadcast to that operand, and has an `epsilon`.
    """

    op: str
    axes: tuple[int, ...]
    epsilon: float | None = None

    name = "rows"
    operators = (*_NORMS, *_SOFTMAXES, *_REDUCTIONS)

    @classmethod
    def recognize(cls, operator: Operator) -> Anchor | None:
        op, attributes, (shape, *weights) = operator.name, operator.attributes, operator.operands
        if not (axes := row_axes(operator)):
            return None
        if op not in _NORMS:
            reduced = tuple(1 if i in axes else n for i, n in enumerate(shape))
            return Anchor(cls(op, tuple(sorted(axes))), shape if op in _SOFTMAXES else reduced)
        row = tuple(shape[axis] for axis in axes)
        is_plain = op == "rms_norm" or (attributes["center"] and attributes["scale"])
        if not is_plain or list(axes) != sorted(axes) or any(each != row for each in weights):
            return None

        def read(position: int, view: View) -> View:
            own = dict(zip(axes, view.axes, strict=False))
            spread = View(tuple(own.get(axis, ()) for axis in range(len(shape))), view.offset)
            return spread.broadcast(shape) if position else view

        return Anchor(cls(op, axes, float(attributes["epsilon"])), shape, read=read)

    @property
    def keeps_length(self) -> bool:
        """Whether there is a result for each element, and not one for the row."""
        return self.op in (*_NORMS, *_SOFTMAXES)

    @property
    def passes(self) -> int:
        return 1 + (self.op in _REDUCE_TWICE) + self.keeps_length

    def terms(self, operands: Operands, result: Shape) -> int:
        return prod(operands[0].shape[axis] for axis in self.axes)

    def as_stages(self, nests: Nests, operands: Sequence[Tensor], result: Shape) -> Tensor:
        rows = RowStages(nests, operands[0], self.axes)
        if self.op in _SOFTMAXES:
            return rows.softmax(log=self.op == "log_softmax")
        if self.op in _NORMS:
            return rows.norm(self.epsilon or 0.0, operands[1:], centres=self.op == "layer_norm")
        if self.op in ("variance", "std"):
            spread = rows.moments()[1]
            root = self.op == "std"
            return nests.define(result, lambda i: apply("sqrt", spread(i))) if root else spread
        return rows.mean(operands[0]) if self.op == "mean" else rows.total(self.op, operands[0])

    def template_gain(self, operands: Operands, result: Shape) -> float:
        """A group norm with the channels last has a template that takes several groups at once."""
        view = operands[0].view
        reduced = [axis in self.axes for axis in view.order if view.shape[axis] != 1]
        is_in_groups = reduced[-1:] == [True] and reduced != sorted(reduced)
        return 1.5 if self.op in _NORMS and is_in_groups else 1

    def gpu_gain(self, operands: Operands, extras: Operands, output: Operand) -> float:
        """Its template keeps a row in one block, so a few long rows leave most of a GPU idle."""
        view, length = operands[0].view, most(self.terms(operands, output.shape))
        rows = most(prod(n for axis, n in enumerate(view.shape) if axis not in self.axes))
        in_a_block = 1 if view.order[-1] in self.axes else _SECTOR_ROWS
        is_long = length * min(rows, in_a_block) > _BLOCK_ELEMENTS
        return 0.25 if is_long and rows < _ENOUGH_BLOCKS * in_a_block else 1

    def describe(self, shapes: str) -> str:
        return f"{self.op} {shapes}"

    def norm_over(self, axis: int) -> tuple[str, float] | None:
        is_norm = self.op in _NORMS and self.axes == (axis,)
        return (self.op, self.epsilon or 0.0) if is_norm else None

    def prologue_passes(self) -> int:
        return self.passes

    def can_group(self, operands: Operands) -> bool:
        return True

    def can_batch(self, operands: Operands) -> bool:
        return True

    def batched(self) -> Self:
        return replace(self, axes=tuple(axis + 1 for axis in self.axes))


def row_axes(operator: Operator) -> tuple[int, ...]:
    """Return the axes that a softmax, a norm or a reduction runs over, counted from the front."""
    rank = len(operator.operands[0])
    given = operator.attributes["axes" if operator.name in _NORMS else "axis"]
    axes = range(rank) if given is None else [given] if operator.name in _SOFTMAXES else given
    return tuple(axis % rank for axis in axes if rank)

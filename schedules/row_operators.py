"""Softmax, norms and reductions as passes over a row, for templates on any device to run."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import inf, prod

from tvm import tirx

from fusetune.core.families import Rows
from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.schedules.elementwise import Functions, maximum, minimum
from fusetune.tir.statements import Expr, Index, as_float
from fusetune.tir.vectors import Let


@dataclass(frozen=True)
class Reducer:
    identity: float
    combine: Callable[[Expr, Expr], Expr]

    def additions(self, steps: Index) -> Index:
        """Return how many of so many steps are those of a sum, which may be long."""
        return steps if self.combine is operator.add else 0


SUM = Reducer(0.0, operator.add)
PEAK = Reducer(-inf, lambda peak, x: tirx.Select(peak < x, x, peak))
"""A maximum that a NaN may pass by, since the sum that follows will not miss it."""
_REDUCERS = {
    "sum": SUM,
    "prod": Reducer(1.0, operator.mul),
    "max": Reducer(-inf, maximum),
    "min": Reducer(inf, minimum),
}

Reduce = Callable[[Reducer, Callable[[Expr], Expr]], Expr]
"""Writes one pass, which reduces a function of each element, and returns the total."""


@dataclass(frozen=True)
class RowOperator:
    """What `family` does to the rows of `operand`, which is the map of its first operand."""

    family: Rows
    operand: View

    @staticmethod
    def of(workload: Workload) -> RowOperator:
        return RowOperator(workload.attributes(Rows), workload.operands[0].view)

    @cached_property
    def _order(self) -> list[int]:
        return sorted(self.operand.order, key=lambda axis: axis in self.family.axes)

    def arrange(self, view: View) -> View:
        """Return an operand or the result as [row, element], each in the operand's memory order."""
        return view.permute(self._order).merge(
            len(view.axes) - len(self.family.axes), len(self.family.axes)
        )

    @property
    def length(self) -> int:
        return prod(self.operand.shape[axis] for axis in self.family.axes)

    @property
    def rows(self) -> int:
        return self.arrange(self.operand).shape[0]

    @cached_property
    def is_contiguous(self) -> bool:
        """Whether a row's elements lie closer together in memory than the rows do."""
        return self.arrange(self.operand).order == (0, 1)

    def emit(
        self, reduce: Reduce, let: Let, functions: Functions, *, from_terms: bool = False
    ) -> Callable[..., Expr]:
        """Write the reductions. Return the result, as a function of one element of each operand.

        Variances take two passes, since the mean of the squares cancels where the mean is large.
        With `from_terms`, a softmax's result takes the terms of its sum, which the caller has kept.
        """
        op, epsilon, length = self.family.op, self.family.epsilon or 0.0, as_float(self.length)
        if op in ("softmax", "log_softmax"):
            peak = reduce(PEAK, lambda x: x)
            total = reduce(SUM, lambda x: functions.exp(x - peak))
            if op == "log_softmax":
                logarithm = let(tirx.log(total))
                return lambda x: x - peak - logarithm
            inverse = let(1.0 / total)
            return lambda x: (x if from_terms else functions.exp(x - peak)) * inverse
        if op == "rms_norm":
            factor = let(1.0 / tirx.sqrt(reduce(SUM, lambda x: x * x) / length + epsilon))
            return lambda x, *weights: affine(x * factor, *weights)
        if op in _REDUCERS:
            total = reduce(_REDUCERS[op], lambda x: x)
            return lambda: total
        mean = let(reduce(SUM, lambda x: x) / length)
        if op == "mean":
            return lambda: mean
        variance = let(reduce(SUM, lambda x: (x - mean) * (x - mean)) / length)
        if op != "layer_norm":
            return lambda: variance if op == "variance" else tirx.sqrt(variance)
        factor = let(1.0 / tirx.sqrt(variance + epsilon))
        return lambda x, *weights: affine((x - mean) * factor, *weights)


def affine(x: Expr, scale: Expr = None, shift: Expr = None) -> Expr:
    return x if scale is None else x * scale if shift is None else x * scale + shift

"""Softmaxes, norms and moments as stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

from fusetune.core.programs.nests import ZERO, Nests, Tensor, Term, apply, reduce
from fusetune.core.programs.values import SPATIAL
from fusetune.core.size import most

Element = Callable[[Sequence[Term]], Term]

_RESIDENT = 1 << 16
"""So many elements stay in a cache between two passes."""
_LINE = 16


@dataclass(frozen=True)
class RowStages:
    """The rows of `x` run along its `axes`. A total has those too, with a length of 1."""

    nests: Nests
    x: Tensor
    axes: tuple[int, ...]

    @property
    def _lengths(self) -> list[int]:
        return [self.x.shape[axis] for axis in self.axes]

    def _row(self, at: Sequence[Term]) -> list[Term]:
        """Return the first element of the row of `at`, which is also the place of its total."""
        return [ZERO if axis in self.axes else index for axis, index in enumerate(at)]

    @property
    def _shape(self) -> list[int]:
        return [1 if axis in self.axes else n for axis, n in enumerate(self.x.shape)]

    def _for_each_row(self, element: Element) -> Tensor:
        return self.nests.define(self._shape, element)

    def _along(self, at: Sequence[Term]) -> list[Term]:
        """Give the stage reduced axes, which go through the row of `at`."""
        steps = dict(zip(self.axes, self.nests.over(self._lengths), strict=True))
        return [steps.get(axis, index) for axis, index in enumerate(at)]

    def total(self, op: str, term: Element) -> Tensor:
        return self._for_each_row(lambda at: reduce(op, term(self._along(at))))

    def mean(self, term: Element) -> Tensor:
        total = self.total("sum", term)
        return self._for_each_row(lambda at: total(at) / prod(self._lengths))

    def moments(self) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance. A row that no cache holds is read only once.

        Its sums are then taken in float64, around its first element, so that none of the digits of
        float32 cancel.
        """
        x, is_across = self.x, self.x.operand.view.order[-1] not in self.axes
        if most(prod(self._lengths)) * (_LINE if is_across else 1) <= _RESIDENT:
            mean = self.mean(x)
            return mean, self.mean(lambda at: _square(x(at) - mean(self._row(at))))

        at = self.nests.over(self._shape, SPATIAL)
        origin = x(at).astype("float64")
        offset = x(self._along(at)).astype("float64") - origin
        first, second = (reduce("sum", t) / prod(self._lengths) for t in (offset, _square(offset)))
        mean, spread = (self.nests.temporary(self._shape, "float32") for _ in range(2))
        variance = apply("maximum", second - _square(first), 0)
        self.nests.end_stage(mean.store(at, origin + first), spread.store(at, variance))
        return mean, spread

    def softmax(self, *, log: bool) -> Tensor:
        define, x, row = self.nests.define, self.x, self._row
        peak = self.total("peak", x)
        terms = define(x.shape, lambda at: apply("decay", x(at) - peak(row(at))))
        total = self.total("sum", terms)
        if log:
            shift = self._for_each_row(lambda at: apply("log", total(at)))
            return define(x.shape, lambda at: x(at) - peak(row(at)) - shift(row(at)))
        inverse = self._for_each_row(lambda at: 1 / total(at))
        return define(x.shape, lambda at: terms(at) * inverse(row(at)))

    def norm(self, epsilon: float, weights: Sequence[Tensor], *, centres: bool) -> Tensor:
        """`weights` are a scale and a shift, or only the first, or none."""
        x, row = self.x, self._row
        mean, spread = self.moments() if centres else (None, self.mean(lambda at: _square(x(at))))
        factor = self._for_each_row(lambda at: 1 / apply("sqrt", spread(at) + epsilon))

        def element(at: Sequence[Term]) -> Term:
            result = (x(at) - mean(row(at)) if mean else x(at)) * factor(row(at))
            for op, weight in zip(("multiply", "add"), weights, strict=False):
                result = apply(op, result, weight(at))
            return result

        return self.nests.define(x.shape, element)


def _square(x: Term) -> Term:
    return x * x

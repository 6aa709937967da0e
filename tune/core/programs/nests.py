"""Writes stages as formulas, with Python's operators.

total = nests.define([rows], lambda i: reduce("sum", x([*i, *nests.over([length])])))
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

from fusetune.core.arrays import stored_dtype
from fusetune.core.operand import Operand
from fusetune.core.programs import arithmetic
from fusetune.core.programs.arithmetic import TRUE, cast, load, number, store
from fusetune.core.programs.combiners import reduction
from fusetune.core.programs.narrow import from_storage, to_storage
from fusetune.core.programs.stages import Stage
from fusetune.core.programs.values import REDUCED, SPATIAL, Value, Whole, axis
from fusetune.core.scalars import Primitives
from fusetune.core.view import View


def _plain(operand: Any) -> Any:
    return operand.value if isinstance(operand, Term) else operand


def apply(op: str, *operands: Any) -> Term:
    return Term(arithmetic.apply(op, *map(_plain, operands)))


def select(condition: Term, a: Any, b: Any) -> Term:
    return Term(arithmetic.select(condition.value, _plain(a), _plain(b)))


def reduce(op: str, term: Term) -> Term:
    return Term(reduction(op, term.value)[0])


def _forwards(op: str) -> Callable[[Any, Any], Term]:
    return lambda a, b: apply(op, a, b)


def _backwards(op: str) -> Callable[[Any, Any], Term]:
    return lambda a, b: apply(op, b, a)


@dataclass(frozen=True)
class Term:
    """A `Size` can stand on the right of an operator only."""

    value: Value

    __add__, __radd__ = _forwards("add"), _backwards("add")
    __sub__, __rsub__ = _forwards("subtract"), _backwards("subtract")
    __mul__, __rmul__ = _forwards("multiply"), _backwards("multiply")
    __truediv__, __rtruediv__ = _forwards("divide"), _backwards("divide")
    __floordiv__, __mod__ = _forwards("floor_divide"), _forwards("floor_mod")
    __lt__, __gt__ = _forwards("less"), _backwards("less")
    __le__, __ge__ = _forwards("less_equal"), _backwards("less_equal")
    __and__ = _forwards("and")

    def __neg__(self) -> Term:
        return apply("negative", self)

    def astype(self, dtype: str) -> Term:
        return Term(cast(self.value, dtype))

    def clamped(self, low: Any, high: Any) -> Term:
        return apply("minimum", apply("maximum", self, low), high)


ZERO = Term(number(0))


def are_inside(indices: Sequence[Term], shape: Sequence[Whole]) -> Term:
    inside = Term(TRUE)
    for index, length in zip(indices, shape, strict=True):
        inside &= (index >= 0) & (index < length)
    return inside


def _clamp(x: Term, low: Term, high: Term) -> Term:
    raised = select(x < low, low, x)
    return select(high < raised, high, raised)


_NAMESAKES = ("equal", "isnan", "maximum", "minimum", "abs", "sqrt", "power", "exp", "log", "erf")
ON_TERMS = Primitives(
    let=lambda x: x,
    number=lambda value, like: Term(number(value, "float32")),
    select=select,
    either=partial(apply, "maximum"),
    clamp=_clamp,
    round=partial(apply, "rint"),
    **{name: partial(apply, name) for name in (*_NAMESAKES, "tanh", "normal_cdf")},
)
"""With these, the formula of an epilogue's step gives a part of a DAG."""


@dataclass(frozen=True)
class Tensor:
    """An operand, in the buffer of this number."""

    buffer: int
    operand: Operand

    @property
    def shape(self) -> tuple[Whole, ...]:
        return self.operand.shape

    def address(self, indices: Sequence[Term]) -> Value:
        view = self.operand.view
        return (ZERO + View(view.axes).locate(indices) + view.offset).value  # type: ignore[no-any-return]

    def __call__(self, indices: Sequence[Term], condition: Value = TRUE) -> Term:
        dtype = self.operand.dtype
        stored = load(self.buffer, stored_dtype(dtype), [self.address(indices)], condition)
        return Term(from_storage(stored, dtype))

    def store(self, indices: Sequence[Term], term: Term, condition: Value = TRUE) -> Value:
        stored = to_storage(term.value, self.operand.dtype)
        return store(self.buffer, stored, [self.address(indices)], condition)


class Nests:
    """Collects `stages`. Temporaries take their `numbers` from here, and lie `like` this map."""

    def __init__(self, numbers: Iterator[int], like: View) -> None:
        self._numbers, self._order = numbers, like.order
        self._axes: list[Value] = []
        self.stages: list[Stage] = []
        self.temporaries: list[Tensor] = []

    def over(self, extents: Sequence[Whole], kind: str = REDUCED) -> list[Term]:
        """Give the stage that is being written more axes."""
        new = [axis(kind, len(self._axes) + n, extent) for n, extent in enumerate(extents)]
        self._axes += new
        return list(map(Term, new))

    def end_stage(self, *stores: Value) -> None:
        axes = sorted(self._axes, key=lambda each: each.op != SPATIAL)
        self.stages.append(Stage(tuple(axes), stores))
        self._axes = []

    def temporary(self, shape: Sequence[Whole], dtype: str) -> Tensor:
        view = View.dense(shape, self._order if len(shape) == len(self._order) else None)
        self.temporaries.append(Tensor(next(self._numbers), Operand(dtype, prod(shape), view)))
        return self.temporaries[-1]

    def define(self, shape: Sequence[Whole], element: Callable[[list[Term]], Term]) -> Tensor:
        """Add a stage that computes each `element` of a new temporary."""
        indices = self.over(shape, SPATIAL)
        term = element(indices)
        result = self.temporary(shape, term.value.dtype)
        self.end_stage(result.store(indices, term))
        return result

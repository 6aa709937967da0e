"""What can be proved at build time about the small integer tensors that compute sizes.

A shape with one live axis has constants for the others, `(start + 8) - start` is 8, and
`min(count, 100)` is at most 100. Each element becomes an expression for TVM's analyzer, in which
whatever is not arithmetic is an unknown.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce as fold
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import tvm
from tvm import tirx

from fusetune.core.arrays import Array
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.live import op_name, tensor_operands
from fusetune.frontends.algebra.loops import Expr, long
from fusetune.frontends.algebra.shapes import select
from fusetune.frontends.algebra.tensor import Tensor
from fusetune.frontends.algebra.trace import CURRENT, Trace

_MOST_ELEMENTS, _DEEPEST = 32, 64
_DTYPES = ("int64", "int32", "bool")


def _truth(test: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *operands: tirx.Select(test(*operands), long(1), long(0))


_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "divide": tirx.truncdiv,
    "floor_divide": tirx.floordiv,
    "floor_mod": tirx.floormod,
    "minimum": tirx.min,
    "maximum": tirx.max,
    "equal": _truth(tirx.EQ),
    "less": _truth(tirx.LT),
    "less_equal": _truth(tirx.LE),
    "greater": _truth(tirx.GT),
    "greater_equal": _truth(tirx.GE),
    "logical_not": lambda a: 1 - a,
    "where": lambda test, a, b: tirx.Select(tirx.NE(test, long(0)), a, b),
}
_REDUCTIONS = {"sum": operator.add, "prod": operator.mul, "min": tirx.min, "max": tirx.max}


def _is_followed(value: Any) -> bool:
    sizes = getattr(value.ty, "shape", None)
    is_small = sizes is not None and prod(map(int, sizes)) <= _MOST_ELEMENTS
    return is_small and str(value.ty.dtype) in _DTYPES and value not in CURRENT.get().live


class _Symbols:
    """A tensor is an array of positions in `_terms`, which NumPy can rearrange."""

    def __init__(self) -> None:
        self.analyzer = tvm.sym.Analyzer()
        self._terms: list[Expr] = []
        self._known: dict[Any, Array] = {}

    def terms(self, x: Tensor) -> list[Expr]:
        return [self._terms[each] for each in self._of(x.expr, 0).flat]

    def _array(self, terms: Sequence[Expr], shape: Sequence[int]) -> Array:
        self._terms += map(self.analyzer.simplify, terms)
        return np.arange(len(self._terms) - len(terms), len(self._terms)).reshape(shape)

    def _of(self, value: Any, depth: int) -> Array:
        if value not in self._known:
            shape = tuple(map(int, value.ty.shape))
            if isinstance(value, tvm.ir.GenericConst):
                found = self._array([long(int(n)) for n in value.value.numpy().flat], shape)
            elif (capacity := _capacity(value)) is not None:
                found = self._unknowns(shape, capacity)
            elif (computed := self._computed(value, shape, depth)) is not None:
                found = computed
            else:
                found = self._unknowns(shape, 1 if str(value.ty.dtype) == "bool" else None)
            self._known[value] = np.asarray(found)
        return self._known[value]

    def _unknowns(self, shape: Sequence[int], most: int | None) -> Array:
        unknowns = [tirx.Var("n", "int64") for _ in range(prod(shape))]
        if most is not None:
            for each in unknowns:
                self.analyzer.bind(each, tvm.ir.Range(long(0), long(most + 1)))
        return self._array(unknowns, shape)

    def _computed(self, value: Any, shape: Sequence[int], depth: int) -> Array | None:
        call = CURRENT.get().bindings.get(value)
        if not isinstance(call, tvm.ir.Call) or depth == _DEEPEST:
            return None
        op = op_name(call)
        is_unary = op in ("reshape", "broadcast_to", "strided_slice")
        operands = call.args[:1] if is_unary else tensor_operands(call)
        if op == "call_tir" or not all(map(_is_followed, operands)):
            return None
        arrays = [self._of(each, depth + 1) for each in operands]
        if op in _ARITHMETIC:
            rows = ([self._terms[i] for i in row] for row in np.broadcast(*arrays))
            return self._array([_ARITHMETIC[op](*row) for row in rows], shape)
        if op in _REDUCTIONS and prod(shape) == 1:
            terms = (self._terms[i] for i in arrays[0].flat)
            return self._array([fold(_REDUCTIONS[op], terms)], shape)
        if op == "astype" and str(value.ty.dtype) == "bool":
            truths = [_truth(tirx.NE)(self._terms[i], long(0)) for i in arrays[0].flat]
            return self._array(truths, shape)
        return _moved(op, call, arrays, shape)


def _moved(op: str, call: Any, arrays: Sequence[Array], shape: Sequence[int]) -> Array | None:
    if op in ("reshape", "astype"):
        return arrays[0].reshape(shape)
    if op == "broadcast_to":
        return np.broadcast_to(arrays[0], shape)
    if op == "concat":
        return np.concatenate(arrays, int(call.attrs.axis))
    if op == "strided_slice":
        axis, *bounds = (int(each.fields[0]) for each in call.args[1:])
        return np.asarray(arrays[0][(*[np.s_[:]] * axis, slice(*bounds))])
    if op == "take" and isinstance(call.args[1], tvm.ir.GenericConst):
        return np.asarray(arrays[0].take(call.args[1].value.numpy(), int(call.attrs.axis)))
    return None


def _capacity(value: Any) -> int | None:
    """If `value` is the length of live axes, return the least of their capacities."""
    axes = (
        (var, live) for var, live in CURRENT.get().live.items() if live.count.expr.same_as(value)
    )
    return min((int(var.ty.shape[live.axis]) for var, live in axes), default=None)


_BY_TRACE: WeakKeyDictionary[Trace, _Symbols] = WeakKeyDictionary()


def _symbols() -> _Symbols:
    if (trace := CURRENT.get()) not in _BY_TRACE:
        _BY_TRACE[trace] = _Symbols()
    return _BY_TRACE[trace]


def settled(x: Tensor) -> Tensor:
    """Return `x` as a constant, if its values are the same for all inputs."""
    if x.array is not None or not _is_followed(x.expr):
        return x
    terms = _symbols().terms(x)
    if not all(isinstance(each, tirx.IntImm) for each in terms):
        return x
    return Tensor(np.array(list(map(int, terms))).astype(x.dtype).reshape(x.shape))


def entries(values: Any) -> list[Tensor]:
    """Split a vector of sizes, or a list, into scalars of int64: constants wherever possible."""
    x = (values if isinstance(values, Tensor) else Tensor(values)).astype("int64")
    if x.live:
        raise ValueError("the number of its sizes depends on the values of the inputs")
    return [settled(select(x.reshape([-1]), 0, i)) for i in range(x.size)]


def bounds(x: Tensor) -> tuple[int, int]:
    """Return the least and the greatest that a scalar of int64 can be."""
    if x.array is not None:
        return int(x.array), int(x.array)
    found = _symbols().analyzer.const_int_bound(_symbols().terms(x)[0])
    return int(found.min_value), int(found.max_value)


def are_equal(a: Tensor, b: Tensor) -> bool:
    """Tell whether two scalars of int64 are equal for all inputs."""
    return a is b or bounds(a - b) == (0, 0)


def is_at_most(a: Tensor, b: Tensor) -> bool:
    """Tell whether one scalar of int64 can be proved never to exceed another."""
    (first,), (second,) = map(_symbols().terms, (a, b))
    return bool(_symbols().analyzer.can_prove(first <= second))


def as_count(length: Tensor, capacity: int) -> Tensor:
    """Make a scalar the count of a live axis. An equal one is shared, which saves a check."""
    low, high = bounds(length)
    if low < 0 or high > capacity or low == high:
        return settled(el.clip(length, 0, capacity))
    counts: dict[Tensor, None] = dict.fromkeys(each.count for each in CURRENT.get().live.values())
    return next((each for each in counts if are_equal(each, length)), length)

"""The elements of the small tensors that compute sizes, each as an expression of TIR.

A shape has constants for its fixed axes, and a variable for each that follows a range. Whatever
depends on the inputs' values is an unknown, of which TVM's analyzer can still prove something:
`(start + 8) - start` is 8, and `min(count, 100)` is at most 100.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce as fold
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import tvm
from tvm import tirx

from fusetune.core.arrays import Array
from fusetune.core.region import Undecided, are_fixed, current
from fusetune.core.size import Size, formulas_in, least, most
from fusetune.core.view import View
from fusetune.frontends.algebra.trace import CURRENT, Trace
from fusetune.operators.calls import (
    Expr,
    dtype_of,
    is_constant,
    op_name,
    operands,
    shape_of,
    value_of,
)
from fusetune.operators.tables import constant_behind
from fusetune.operators.views import apply_view, is_view
from fusetune.tir.sizes import has_known_shape, is_of_sizes, sizes_in, variable

_MOST_ELEMENTS, _DEEPEST = 32, 64
_WHOLE = ("int64", "int32", "bool")
"""Their terms are all of int64, with 0 and 1 for truth."""
_FLOATS = ("float16", "float32", "float64")


def _truth(test: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *operands: tirx.Select(test(*operands), variable(1), variable(0))


def _zero(like: Expr) -> Expr:
    return tirx.const(0, like.ty.dtype)


# Python's operators would fold floats, in another precision than their own.
_ARITHMETIC: dict[str | None, Callable[..., Expr]] = {
    "add": tirx.Add,
    "subtract": tirx.Sub,
    "multiply": tirx.Mul,
    "divide": tirx.Div,
    "mod": tirx.Mod,
    "floor_divide": tirx.FloorDiv,
    "floor_mod": tirx.FloorMod,
    "minimum": tirx.Min,
    "maximum": tirx.Max,
    "negative": lambda a: tirx.Sub(_zero(a), a),
    "abs": lambda a: tirx.Max(a, tirx.Sub(_zero(a), a)),
    "relu": lambda a: tirx.Max(a, _zero(a)),
    "square": lambda a: tirx.Mul(a, a),
    "sign": lambda a: (_truth(tirx.GT)(a, _zero(a)) - _truth(tirx.LT)(a, _zero(a))).astype(
        a.ty.dtype
    ),
    "power": tirx.pow,
    "round": tirx.nearbyint,
    "rsqrt": lambda a: tirx.Div(tirx.const(1, a.ty.dtype), tirx.sqrt(a)),
    **{name: getattr(tirx, name) for name in ("floor", "ceil", "trunc", "sqrt", "exp", "log")},
    **{name: getattr(tirx, name) for name in ("sin", "cos", "tan", "tanh")},
    **{name: getattr(tirx, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    "equal": _truth(tirx.EQ),
    "not_equal": _truth(tirx.NE),
    "less": _truth(tirx.LT),
    "less_equal": _truth(tirx.LE),
    "greater": _truth(tirx.GT),
    "greater_equal": _truth(tirx.GE),
    "logical_not": lambda a: 1 - a,
    "logical_and": tirx.Min,
    "logical_or": tirx.Max,
    "logical_xor": _truth(tirx.NE),
    "where": lambda test, a, b: tirx.Select(_is_true(test), a, b),
}
_REDUCTIONS = {"sum": tirx.Add, "prod": tirx.Mul, "min": tirx.Min, "max": tirx.Max}


def _is_true(term: Expr) -> Expr:
    is_a_truth = isinstance(term, tirx.Select) and all(
        isinstance(side, tirx.IntImm) and side.value == n
        for n, side in enumerate((term.false_value, term.true_value))
    )
    return term.condition if is_a_truth else tirx.NE(term, _zero(term))


def is_followed(value: Expr) -> bool:
    if not isinstance(value.ty, tvm.relax.TensorType) or not has_known_shape(value.ty):
        return False
    trace, shape, dtype = CURRENT.get(), shape_of(value), dtype_of(value)
    if not are_fixed(*shape) or prod(shape) > _MOST_ELEMENTS or value in trace.live:
        return False
    return dtype in _WHOLE or (dtype in _FLOATS and (is_constant(value) or value in trace.of_sizes))


class Terms:
    """A tensor is an array of positions in `_terms`, which NumPy can rearrange.

    `weights` has the numbers among them that may have been learnt.
    """

    def __init__(self) -> None:
        self.analyzer = tvm.sym.Analyzer()
        self.weights: set[Expr] = set()
        self._terms: list[Expr] = []
        self._known: dict[Any, Array] = {}
        self._bounded: set[Size] = set()

    def of(self, value: Expr) -> list[Expr]:
        return [self._terms[each] for each in self._of(value, 0).flat]

    def _array(self, terms: Sequence[Expr], shape: Sequence[int]) -> Array:
        self._terms += map(self._simplified, terms)
        return np.arange(len(self._terms) - len(terms), len(self._terms)).reshape(shape)

    def _simplified(self, term: Expr) -> Expr:
        """What the sizes alone give is left to the region, which rounds floats as they do."""
        sizes = sizes_in(term)
        for size in set(sizes) - self._bounded:
            self._bound(variable(size), least(size), most(size))
            self._bounded.add(size)
        is_kept = str(term.ty.dtype) in _FLOATS or (sizes and is_of_sizes(term))
        return term if is_kept else self.analyzer.simplify(term)

    def _bound(self, var: Expr, low: int, high: int) -> None:
        self.analyzer.bind(var, tvm.ir.Range(variable(low), variable(high + 1)))

    def _of(self, value: Expr, depth: int) -> Array:
        if value not in self._known:
            shape = shape_of(value)
            if is_constant(value):
                found = self._array(self._numbers(value), shape)
            elif (capacity := _capacity(value)) is not None:
                found = self._unknowns(value, capacity)
            elif (computed := self._computed(value, shape, depth)) is not None:
                found = computed
            else:
                found = self._unknowns(value, 1 if dtype_of(value) == "bool" else None)
            self._known[value] = np.asarray(found)
        return self._known[value]

    def _numbers(self, constant: Expr) -> list[Expr]:
        if (dtype := dtype_of(constant)) in _WHOLE:
            return [variable(int(each)) for each in value_of(constant).flat]
        numbers = [tirx.FloatImm(dtype, float(each)) for each in value_of(constant).flat]
        if (known := CURRENT.get().provenance.get(constant)) and known.is_weight:
            self.weights.update(numbers)
        return numbers

    def _unknowns(self, value: Expr, high: int | None) -> Array:
        dtype, shape = dtype_of(value), shape_of(value)
        unknowns = [
            tirx.Var("n", dtype if dtype in _FLOATS else "int64") for _ in range(prod(shape))
        ]
        for each in unknowns if high is not None else ():
            self._bound(each, 0, high or 0)
        return self._array(unknowns, shape)

    def _computed(self, value: Expr, shape: Sequence[int], depth: int) -> Array | None:
        call: Expr = CURRENT.get().bindings.get(value)
        if (op := op_name(call)) in (None, "call_tir") or depth == _DEEPEST:
            return None
        if op == "shape_to_tensor":
            return self._array(list(call.args[0].values), shape)
        if is_view(call) and (entries := _entries_of_a_table(value)):
            return self._array(entries, shape)
        if not all(map(is_followed, read := list(operands(call)))):
            return None
        arrays = [self._of(each, depth + 1) for each in read]
        if op in _ARITHMETIC:
            rows = ([self._terms[i] for i in row] for row in np.broadcast(*arrays))
            return self._array([_ARITHMETIC[op](*row) for row in rows], shape)
        own = [self._terms[i] for i in arrays[0].flat] if arrays else []
        if op in _REDUCTIONS and prod(shape) == 1:
            return self._array([fold(_REDUCTIONS[op], own)], shape)
        if op == "astype":
            return self._array([_cast(each, dtype_of(value)) for each in own], shape)
        if op == "clip":
            low, high = (tirx.const(float(each.value), dtype_of(value)) for each in call.args[1:])
            return self._array([tirx.Min(tirx.Max(each, low), high) for each in own], shape)
        return _moved(call, arrays)


def _cast(term: Expr, dtype: str) -> Expr:
    if dtype == "bool":
        return _truth(_is_true)(term)
    dtype = dtype if dtype in _FLOATS else "int64"
    return term if str(term.ty.dtype) == dtype else tirx.Cast(dtype, term)


def _moved(call: Expr, arrays: Sequence[Array]) -> Array | None:
    if is_view(call):
        view = apply_view(call, View.dense(arrays[0].shape))
        return None if view is None or any(formulas_in(view)) else view.gather(arrays[0].copy())
    if op_name(call) == "concat":
        return np.concatenate(arrays, int(call.attrs.axis))
    if op_name(call) == "take" and is_constant(call.args[1]):
        return np.asarray(arrays[0].take(value_of(call.args[1]), int(call.attrs.axis)))
    return None


def _entries_of_a_table(value: Expr) -> list[Expr] | None:
    """Return the formulas of integers that lie at a moving place, as the last of a range does."""
    found = constant_behind(value, CURRENT.get().bindings.get) if "int" in dtype_of(value) else None
    if found is None or are_fixed(found[1].offset):
        return None
    (constant, view), region = found, current()
    places = np.ravel(view.locate(list(np.indices(view.shape))))
    with suppress(Undecided):
        tables = (value_of(constant).ravel()[region.table(np.asarray, each)] for each in places)
        return [variable(region.formula(each, view.offset)) for each in tables]
    return None


def _capacity(value: Expr) -> int | None:
    """If `value` is the length of live axes, return the least of their capacities."""
    axes = (
        (var, live) for var, live in CURRENT.get().live.items() if live.count.expr.same_as(value)
    )
    return min((most(shape_of(var)[live.axis]) for var, live in axes), default=None)


_BY_TRACE: WeakKeyDictionary[Trace, Terms] = WeakKeyDictionary()


def terms() -> Terms:
    """Return those of the current trace."""
    if (trace := CURRENT.get()) not in _BY_TRACE:
        _BY_TRACE[trace] = Terms()
    return _BY_TRACE[trace]


def terms_of_sizes(value: Expr) -> list[Expr] | None:
    """Return its elements, if the sizes alone give them."""
    if not current().box or not is_followed(value):
        return None
    own = terms().of(value)
    return own if all(map(is_of_sizes, own)) else None

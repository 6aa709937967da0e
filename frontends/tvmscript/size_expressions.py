"""TIR's expressions of size variables, as tables over a region and as its formulas."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx

from fusetune.core.arrays import Array
from fusetune.core.region import Region, Unproved, Whole
from fusetune.frontends.tvmscript.nests import branches_of, callee_of
from fusetune.frontends.tvmscript.statements import Expr, variables
from fusetune.tir.search import nodes

Bounds = tuple[Whole, Whole]
"""The least and the greatest that an index becomes in its loops."""

_EXACT = {tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul}
_COMPARISONS = {
    tirx.EQ: operator.eq,
    tirx.NE: operator.ne,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
}
_CHOICES = {tirx.Min: np.minimum, tirx.Max: np.maximum}
_ON_ARRAYS: dict[type, Callable[..., Any]] = {
    **_EXACT,
    **_COMPARISONS,
    **_CHOICES,
    tirx.Div: np.true_divide,
    tirx.Mod: np.fmod,
    tirx.FloorDiv: np.floor_divide,
    tirx.FloorMod: np.mod,
    tirx.And: np.logical_and,
    tirx.Or: np.logical_or,
}
_ROUNDINGS = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.rint}
_CALLS: dict[str, Callable[..., Any]] = {
    **_ROUNDINGS,
    **{name: getattr(np, name) for name in ("sqrt", "exp", "log", "log2", "fabs")},
    **{name: getattr(np, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "pow": np.power,
}
_WIDE = {"int32", "int64"}
_KINDS = (*_ON_ARRAYS, tirx.Cast, tirx.Select, tvm.ir.Call)


class Expressions:
    """Those of one function, whose size variables have these `values`."""

    def __init__(self, region: Region, values: Mapping[Expr, Whole]) -> None:
        self._region, self._values = region, values
        self._loops: dict[Expr, tirx.For] = {}
        self._named: dict[Expr, Expr] = {}

    def knows(self, expr: Expr) -> bool:
        """Tell whether it follows from the sizes alone."""
        return all(
            var in self._values or (var in self._named and self.knows(self._named[var]))
            for var in variables(expr)
        )

    def lengths(self, shape: Sequence[Expr]) -> list[Whole]:
        if not all(map(self.knows, shape)):
            raise Unproved(f"the shape of {self._region.cause} does not follow from the inputs'")
        return [self._region.length(self._whole(each)) for each in shape]

    def follow(self, root: Any) -> None:
        """Give the region all that a statement or an expression computes from the sizes."""
        self._loops |= {each.loop_var: each for each in nodes(root, tirx.For)}
        self._named |= {each.var: each.value for each in nodes(root, tirx.Bind)}
        for each in nodes(root, s_tir.SBlockRealize):
            axes = (axis.var for axis in each.block.iter_vars)
            self._named |= dict(zip(axes, each.iter_values, strict=True))
        self.lengths([each.extent for each in self._loops.values() if self.knows(each.extent)])
        for expr in (each for kind in _KINDS for each in nodes(root, kind) if variables(each)):
            if self.knows(expr):
                self._follow_number(expr)
            elif type(expr) in _COMPARISONS or type(expr) in _CHOICES:
                self._follow_comparison(expr)

    def _follow_number(self, expr: Expr) -> None:
        """A smooth function of a size is left to `Formulas`, which takes only a plain power."""
        region, dtype = self._region, str(expr.ty.dtype)
        if dtype == "bool":
            region.decided(self._table(expr))
        elif "int" in dtype:
            region.note(self._whole(expr))
        elif callee_of(expr) in _ROUNDINGS:
            region.note(self._fitted(expr))
        elif type(expr) in _CHOICES:
            region.decided(self._table(expr.a) <= self._table(expr.b))

    def _follow_comparison(self, expr: Expr) -> None:
        """One of indices is dropped at the sizes where all iterations give the same answer."""
        if (a := self._bounds(expr.a)) and (b := self._bounds(expr.b)):
            low, high = a[0] - b[1], a[1] - b[0]
            if (test := _COMPARISONS.get(type(expr))) in (operator.eq, operator.ne):
                ends = (operator.gt, low), (operator.lt, high)
            else:
                ends = (test or operator.ge, low), (test or operator.le, high)
            for each, end in ends:
                self._region.holds(each, end, 0)

    def _bounds(self, expr: Expr) -> Bounds | None:
        if "int" not in str(expr.ty.dtype):
            return None
        if self.knows(expr):
            return (value := self._whole(expr)), value
        if isinstance(expr, tirx.Cast):
            return self._bounds(expr.value)
        if isinstance(expr, tvm.ir.Var) and expr in self._named:
            return self._bounds(self._named[expr])
        if isinstance(expr, tvm.ir.Var) and (loop := self._loops.get(expr)) is not None:
            start, extent = self._bounds(loop.min), self._bounds(loop.extent)
            return (start[0], start[1] + extent[1] - 1) if start and extent else None
        if type(expr) in _ON_ARRAYS and (a := self._bounds(expr.a)) and (b := self._bounds(expr.b)):
            return self._combined(type(expr), a, b)
        return None

    def _combined(self, kind: type, a: Bounds, b: Bounds) -> Bounds | None:
        region = self._region
        if kind is tirx.Sub:
            return a[0] - b[1], a[1] - b[0]
        if kind is tirx.FloorMod:
            return 0, b[1] - 1
        if kind is tirx.Mul and isinstance(b[0], int) and b[0] == b[1] and b[0] < 0:
            return a[1] * b[0], a[0] * b[0]
        if kind is tirx.FloorDiv and isinstance(b[0], int) and b[0] == b[1] and b[0] > 0:
            return a[0] // b[0], a[1] // b[0]
        rising = {**_EXACT, tirx.Min: region.minimum, tirx.Max: region.maximum}.get(kind)
        return (rising(a[0], b[0]), rising(a[1], b[1])) if rising else None

    def _whole(self, expr: Expr) -> Whole:
        region = self._region
        if isinstance(expr, tirx.IntImm):
            return int(expr)
        if isinstance(expr, tvm.ir.Var):
            return self._values[expr] if expr in self._values else self._whole(self._named[expr])
        if isinstance(expr, tirx.Cast) and {str(e.ty.dtype) for e in (expr, expr.value)} <= _WIDE:
            return self._whole(expr.value)
        if branches := branches_of(expr):
            return self._whole(branches[1 if region.decided(self._table(branches[0])) else 2])
        rules: dict[type, Callable[[Whole, Whole], Whole]] = {
            **_EXACT,
            tirx.Min: region.minimum,
            tirx.Max: region.maximum,
            # A branch that is not taken may divide by zero.
            tirx.FloorDiv: lambda a, b: b and region.quotient(a, b),
            tirx.FloorMod: lambda a, b: b and a - b * region.quotient(a, b),
        }
        if rule := rules.get(type(expr)):
            return rule(self._whole(expr.a), self._whole(expr.b))
        return self._fitted(expr)

    def _fitted(self, expr: Expr) -> Whole:
        return self._region.formula(self._table(expr), *self._region.numbers)

    def _table(self, expr: Expr) -> Array:
        """Return its value at every point. Floats round in their own type, as TVM's do."""
        region = self._region
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            table = region.table(np.asarray, expr.value)
        elif isinstance(expr, tvm.ir.Var):
            is_size = expr in self._values
            own = self._values[expr] if is_size else self._table(self._named[expr])
            table = region.table(np.asarray, own)
        elif isinstance(expr, tirx.Cast):
            table = self._table(expr.value)
        elif isinstance(expr, tirx.Not):
            table = ~self._table(expr.a)
        elif branches := branches_of(expr):
            table = np.where(*map(self._table, branches))
        elif function := _ON_ARRAYS.get(type(expr)):
            table = region.table(function, self._table(expr.a), self._table(expr.b))
        elif function := _CALLS.get(callee_of(expr)):
            table = region.table(function, *map(self._table, expr.args))
        else:
            name = callee_of(expr) or type(expr).__name__
            raise Unproved(f"{region.cause} computes a size by {name}, which is not known")
        return region.table(np.ndarray.astype, table, str(expr.ty.dtype))

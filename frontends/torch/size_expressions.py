"""torch's sympy expressions of sizes, as tables over a region and as its formulas."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import fx

from fusetune.core.arrays import Array
from fusetune.core.region import Region, Unproved, Whole
from fusetune.core.size import formulas_in
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.symbols import settled
from fusetune.frontends.algebra.tensor import Tensor

Expr = Any
SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def _folding(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: reduce(function, operands)


_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    "Add": _folding(np.add),
    "Mul": _folding(np.multiply),
    "Abs": np.abs,
    "Identity": np.asarray,
    "Min": _folding(np.minimum),
    "Max": _folding(np.maximum),
    "Where": np.where,
    "And": _folding(np.logical_and),
    "Or": _folding(np.logical_or),
    "Not": np.logical_not,
    "Equality": np.equal,
    "Unequality": np.not_equal,
    "LessThan": np.less_equal,
    "GreaterThan": np.greater_equal,
    "StrictLessThan": np.less,
    "StrictGreaterThan": np.greater,
    **dict.fromkeys(["FloorDiv", "CleanDiv"], np.floor_divide),
    **dict.fromkeys(["Mod", "PythonMod"], np.mod),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], np.true_divide),
    **dict.fromkeys(["Pow", "FloatPow", "PowByNatural"], np.float_power),
    "ToFloat": np.float64,
    "RoundDecimal": np.round,
}
_ROUNDINGS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["FloorToInt", "floor"], np.floor),
    **dict.fromkeys(["CeilToInt", "ceiling"], np.ceil),
    **dict.fromkeys(["TruncToInt", "TruncToFloat"], np.trunc),
    "RoundToInt": np.rint,
}
_ON_TENSORS: dict[str, Callable[..., Tensor]] = {
    **el.FUNCTIONS,
    "Add": _folding(operator.add),
    "Mul": _folding(operator.mul),
    "Abs": el.absolute,
    "Min": _folding(el.minimum),
    "Max": _folding(el.maximum),
    "log2": lambda x: el.log(x) / math.log(2),
    **dict.fromkeys(["Identity", "ToFloat"], lambda x: x),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
    **dict.fromkeys(["Pow", "FloatPow"], el.power),
}
_NAMED_AS_IN_NUMPY = "OpaqueUnaryFn_", "BitwiseFn_"


def value_of(node: fx.Node) -> Any:
    """Return what tracing gave it, in an exported graph or in Dynamo's."""
    return node.meta.get("val", node.meta.get("example_value"))


def expression(number: Any) -> Expr:
    return number.node.expr if isinstance(number, SYMBOLIC) else number


class Expressions:
    """`lengths` gives each symbol's. More may be added to it later."""

    def __init__(self, region: Region, lengths: Mapping[Expr, Whole]) -> None:
        self._region, self._lengths = region, lengths
        self._wholes: dict[Expr, Whole] = {}
        self._tables: dict[Expr, Array] = {}

    def knows(self, expr: Expr) -> bool:
        """Tell whether it follows from the sizes alone, and not from a tensor's values."""
        return bool(getattr(expr, "free_symbols", set()) <= self._lengths.keys())

    def table(self, expr: Expr) -> Array:
        """Return its value at every point."""
        if not hasattr(expr, "free_symbols"):
            return np.array(expr, ndmin=len(self._region.box))
        if expr not in self._tables:
            sizes = formulas_in(tuple(self._lengths[each] for each in expr.free_symbols))
            self._region.require_few_points({r.name for each in sizes for r in each.ranges})
            self._tables[expr] = self._region.table(lambda: self._evaluated(expr))
        return self._tables[expr]

    def _evaluated(self, expr: Expr) -> Any:
        if expr.is_Symbol:
            return self._region.table(np.asarray, self._lengths[expr])
        if not expr.args:
            is_small = expr.is_Integer and abs(expr) < 2**63
            return bool(expr) if expr.is_Boolean else int(expr) if is_small else float(expr)
        name = type(expr).__name__
        if name == "Piecewise":
            values, conditions = zip(
                *(map(self._evaluated, pair) for pair in expr.args), strict=True
            )
            return np.select(np.broadcast_arrays(*conditions), values)
        function = _ON_ARRAYS.get(name) or _ROUNDINGS.get(name)
        if name.startswith(_NAMED_AS_IN_NUMPY):
            function = getattr(np, name.partition("_")[2], None)
        if function is None:
            raise Unproved(f"{self._region.cause} computes a size by {name}, which is not known")
        return function(*map(self._evaluated, expr.args))

    def whole(self, expr: Expr) -> Whole:
        """Return the formula of an expression of whole numbers."""
        if isinstance(expr, int) or expr.is_Integer:
            return int(expr)
        if expr not in self._wholes:
            self._wholes[expr] = self._derived(expr)
        return self._wholes[expr]

    def _derived(self, expr: Expr) -> Whole:
        region, name = self._region, type(expr).__name__
        if expr.is_Symbol:
            return self._lengths[expr]
        rules: dict[str, Callable[..., Whole]] = {
            "Add": _folding(operator.add),
            "Mul": _folding(operator.mul),
            "Min": _folding(region.minimum),
            "Max": _folding(region.maximum),
            **dict.fromkeys(["FloorDiv", "CleanDiv"], region.quotient),
            **dict.fromkeys(["Mod", "PythonMod"], lambda a, b: a - b * region.quotient(a, b)),
        }
        if name in rules and all(each.is_integer for each in expr.args):
            return rules[name](*map(self.whole, expr.args))
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0 and expr.base.is_integer:
            return math.prod([self.whole(expr.base)] * int(expr.exp))
        return region.formula(self.table(expr), *map(self.whole, _whole_parts(expr)))

    def number(self, value: Any) -> Any:
        """Return a SymInt as its formula and a SymBool as a truth. A SymFloat is a float, or else
        a scalar that each call computes.
        """
        expr = expression(value)
        if isinstance(value, torch.SymInt):
            return self._region.canonical(self.whole(expr))
        if isinstance(value, torch.SymBool):
            return self._region.decided(self.table(expr))
        x = settled(self._real(expr))
        return x if x.array is None else float(x.array)

    def _real(self, expr: Expr) -> Tensor:
        name = type(expr).__name__.removeprefix("OpaqueUnaryFn_")
        if expr.is_integer or name in _ROUNDINGS:
            return Tensor(self.whole(expr)).astype("float64")
        if not expr.free_symbols:
            return Tensor(float(expr))
        if (function := _ON_TENSORS.get(name)) is None:
            return Tensor(float(self._region.only(self.table(expr), f"its {name}")))
        return function(*map(self._real, expr.args))

    def check_rounding(self, node: fx.Node) -> None:
        """Refuse a whole number whose formula is not what the model's own steps give."""
        expr = expression(value_of(node))
        has_floats = any(each.is_Float for each in _parts(expr))
        if has_floats and expr.is_integer and (self._in_python(node) != self.table(expr)).any():
            raise Unproved(
                f"{self._region.cause} rounds a size, and torch's formula does not agree"
            )

    def _in_python(self, operand: Any) -> Any:
        """sympy reorders products of floats, which may then round another way."""
        if not isinstance(operand, fx.Node):
            return operand
        expr = expression(value_of(operand))
        is_arithmetic = all(isinstance(value_of(n), SYMBOLIC) for n in operand.all_input_nodes)
        is_arithmetic &= operand.op == "call_function"
        if not is_arithmetic or not any(each.is_Float for each in _parts(expr)):
            return self.table(expr)
        function: Any = operand.target
        return np.frompyfunc(function, len(operand.args), 1)(*map(self._in_python, operand.args))


def _parts(expr: Expr) -> Iterator[Expr]:
    if hasattr(expr, "args"):
        yield expr
        for each in expr.args:
            yield from _parts(each)


def _whole_parts(expr: Expr) -> Iterator[Expr]:
    """Give the outermost operands that are whole numbers, however deep."""
    for each in expr.args:
        is_whole = each.is_integer or type(each).__name__ in _ROUNDINGS
        yield from [each] if is_whole and each.free_symbols else _whole_parts(each)

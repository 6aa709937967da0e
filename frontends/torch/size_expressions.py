"""torch's sympy expressions of sizes, as tables over a region and as its formulas."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.utils import _pytree as pytree

from fusetune.core.arrays import Array
from fusetune.core.region import Region, Unproved, Whole
from fusetune.frontends.torch.node import MOVING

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
_SLICINGS = "slice", "slice_scatter", "slice_copy"
_NAMED_AS_IN_NUMPY = "OpaqueUnaryFn_", "BitwiseFn_"


def value_of(node: fx.Node) -> Any:
    """Return what tracing gave it, in an exported graph or in Dynamo's."""
    return node.meta.get("val", node.meta.get("example_value"))


def expression(number: Any) -> Expr:
    return number.node.expr if isinstance(number, SYMBOLIC) else number


class Expressions:
    """`lengths` gives each symbol's: a number, or the name of one of the region's ranges."""

    def __init__(self, region: Region, lengths: Mapping[Expr, int | str]) -> None:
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
            lengths = (self._lengths[each] for each in expr.free_symbols)
            self._region.require_few_points({each for each in lengths if isinstance(each, str)})
            self._tables[expr] = self._region.table(lambda: self._evaluated(expr))
        return self._tables[expr]

    def _evaluated(self, expr: Expr) -> Any:
        if expr.is_Symbol:
            length = self._lengths[expr]
            return (
                length
                if isinstance(length, int)
                else self._region.table(np.asarray, self._size(length))
            )
        if not expr.args:
            return bool(expr) if expr.is_Boolean else int(expr) if expr.is_Integer else float(expr)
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

    def _size(self, length: int | str) -> Whole:
        return length if isinstance(length, int) else self._region.sizes[length]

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
            return self._size(self._lengths[expr])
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

    def follow(self, nodes: Iterable[fx.Node]) -> None:
        """Give the region each node's lengths, and each number that a tensor is computed with."""
        for node in nodes:
            self._region.cause = _label(node)
            if getattr(node.target, "_opname", None) in _SLICINGS:
                self._follow_slice(node)
            for value in pytree.tree_leaves(value_of(node)):
                if not isinstance(value, torch.Tensor):
                    continue
                for operand in node.all_input_nodes:
                    if isinstance(value_of(operand), SYMBOLIC):
                        self._follow_number(operand)
                for length in filter(self.knows, map(expression, value.shape)):
                    self._region.length(self.whole(length))

    def mark_moving_pads(self, nodes: Iterable[fx.Node]) -> None:
        """Give each padding the axes, counted from the last, whose widths vary over the region."""
        for node in (each for each in nodes if "_pad" in getattr(each.target, "_opname", "")):
            operands: Any = fx.map_arg(node.args, value_of)
            widths = operands[1] if isinstance(operands[1], list | tuple) else ()
            node.meta[MOVING] = {
                -1 - position // 2
                for position, width in enumerate(map(expression, widths))
                if self.knows(width) and np.ptp(self.table(width))
            }

    def _follow_slice(self, node: fx.Node) -> None:
        """With a step, its start may be clamped where its length does not show that."""
        target: Any = node.target
        names = (each.name for each in target._schema.arguments)
        named: dict[str, Any] = dict(zip(names, node.args, strict=False)) | node.kwargs
        start, source = named.get("start") or 0, value_of(node.all_input_nodes[0])
        start = value_of(start) if isinstance(start, fx.Node) else start
        ends = [expression(each) for each in (start, source.shape[named.get("dim", 0)])]
        if all(map(self.knows, ends)):
            (start, length), region = map(self.whole, ends), self._region
            if not region.holds(operator.ge, start, 0):
                region.note(region.maximum(start + length, 0))

    def _follow_number(self, node: fx.Node) -> None:
        """A smooth function of a size is left to `Formulas`, which takes only a plain power."""
        if not self.knows(expr := expression(value_of(node))):
            return
        if isinstance(value_of(node), torch.SymBool):
            self._region.decided(self.table(expr))
            return
        for part in [expr] if expr.is_integer else _whole_parts(expr):
            self._region.note(self.whole(part))
        for choice in (each for each in _parts(expr) if type(each).__name__ in ("Min", "Max")):
            ties = [self.table(choice) == self.table(each) for each in choice.args]
            if not any(each.all() for each in ties):
                self._region.decided(next(each for each in ties if each.any()))
        has_floats = any(each.is_Float for each in _parts(expr))
        if expr.is_integer and has_floats and (self._in_python(node) != self.table(expr)).any():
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


def _label(node: fx.Node) -> str:
    return f"{getattr(node.target, '__name__', node.target)} at node {node.name!r}"

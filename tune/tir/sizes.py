"""Sizes in Relax and TIR: from a formula to a variable, and from any expression of those back.

Each formula has a variable of its own, so TVM sees equal lengths as equal, and never has to reason
about them. A variable is known by its name, which survives TVM's copying.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from fusetune.core.arrays import Array
from fusetune.core.region import Region, Unproved, Whole, current
from fusetune.core.size import DECIDER, VARIABLE, Size, magnitude, spelled_ranges
from fusetune.core.view import Shape
from fusetune.tir.search import branches_of, callee_of, nodes

Expr = Any

_FORMULAS: dict[str, Size] = {}
_EXACT = {tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul}
_COMPARISONS = {
    tirx.EQ: operator.eq,
    tirx.NE: operator.ne,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
}
_ON_ARRAYS: dict[type, Callable[..., Any]] = {
    **_EXACT,
    **_COMPARISONS,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.Div: np.true_divide,
    tirx.Mod: np.fmod,
    tirx.FloorDiv: np.floor_divide,
    tirx.FloorMod: np.mod,
    tirx.And: np.logical_and,
    tirx.Or: np.logical_or,
}
ROUNDINGS = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "nearbyint": np.rint}
_CALLS: dict[str, Callable[..., Any]] = {
    **ROUNDINGS,
    **{name: getattr(np, name) for name in ("sqrt", "exp", "log", "log2", "fabs")},
    "pow": np.power,
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "tanh")},
    **{name: getattr(np, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    "round": np.rint,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
}


@contextmanager
def deciding(region: Region) -> Iterator[None]:
    """Meanwhile the region settles what is asked of a Size, and TVM gets its variable."""
    tokens = DECIDER.set(region), VARIABLE.set(variable)
    try:
        yield
    finally:
        DECIDER.reset(tokens[0])
        VARIABLE.reset(tokens[1])


def name_of(size: Size) -> str:
    name = f"{size} for {spelled_ranges(sorted(size.ranges, key=str))}"
    _FORMULAS[name] = size
    return name


def size_named(name: str) -> Size | None:
    return _FORMULAS.get(name)


@cache
def _variable(size: Size) -> Expr:
    return tirx.Var(name_of(size), "int64")


def variable(number: Whole) -> Expr:
    """Return an int or a Size as TIR of 64 bits."""
    return _variable(number) if isinstance(number, Size) else tirx.IntImm("int64", number)


def sizes_in(root: Any) -> list[Size]:
    return [size for each in nodes(root, tvm.ir.Var) if (size := size_named(each.name))]


def is_of_sizes(expr: Expr) -> bool:
    """Tell whether a scalar depends on nothing but the sizes."""
    read = [expr] if isinstance(expr, tvm.ir.Var) else nodes(expr, tvm.ir.Var)
    return all(each.name in _FORMULAS for each in read)


def lengths(shape: Sequence[Expr]) -> Shape:
    return tuple(
        each.value if isinstance(each, tirx.IntImm) else current().length(formula(each))
        for each in shape
    )


def shape_expr(shape: Sequence[Whole]) -> Expr:
    return relax.ShapeExpr([variable(current().length(each)) for each in shape])


def tensor_type(shape: Sequence[Whole], dtype: Any) -> Any:
    return relax.TensorType(shape_expr(shape), dtype)


def has_known_shape(ty: Any) -> bool:
    """Tell whether `ty` is a tensor type, or a tuple of them, whose lengths the sizes give."""
    if isinstance(ty, tvm.ir.TupleType):
        return all(isinstance(f, relax.TensorType) and has_known_shape(f) for f in ty.fields)
    return (
        isinstance(ty, relax.TensorType)
        and isinstance(ty.shape, relax.ShapeExpr)
        and all(isinstance(n, tirx.IntImm) or is_of_sizes(n) for n in ty.shape.values)
    )


def plain_type(ty: Any) -> Any:
    """Give each length that Relax has inferred as an expression its own variable."""
    if not current().box or not has_known_shape(ty):
        return ty
    if isinstance(ty, tvm.ir.TupleType):
        return tvm.ir.TupleType(list(map(plain_type, ty.fields)))
    return tensor_type(lengths(ty.shape.values), ty.dtype)


def with_plain_buffers(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Declare its parameters with plain lengths, and with no layout or alignment, as scans and
    sorts spell out. FuseTIR would not join them otherwise.
    """
    shapes = ((each, list(map(variable, lengths(each.ty.shape)))) for each in function.params)
    plain = {p: tirx.decl_buffer(shape, p.ty.dtype, p.name, layout=None) for p, shape in shapes}
    return tvm_ffi.structural_map(function, (tvm.ir.Var, lambda var: plain.get(var, var)))


def formula(expr: Expr) -> Whole:
    """Return the int or the Size that an expression of the sizes equals at every point."""
    if isinstance(expr, tirx.IntImm):
        return expr.value
    if isinstance(expr, tvm.ir.Var):
        return _FORMULAS[expr.name]
    region, kind, dtype = current(), type(expr), str(expr.ty.dtype)
    if dtype == "bool":
        return int(_holds(expr))
    if branches := branches_of(expr):
        return _chosen(*branches)
    if kind is tirx.Cast and "float" not in dtype + str(expr.value.ty.dtype):
        own = formula(expr.value)
        if dtype.startswith("int") and magnitude(own) <= np.iinfo(dtype).max:
            return own
    rules: dict[type, Callable[[Whole, Whole], Whole]] = {
        **_EXACT,
        tirx.Min: region.minimum,
        tirx.Max: region.maximum,
        tirx.FloorDiv: region.quotient,
        tirx.FloorMod: lambda a, b: a - b * region.quotient(a, b),
        tirx.Div: _truncated,
        tirx.Mod: lambda a, b: a - b * _truncated(a, b),
    }
    if kind in rules and "int" in dtype:
        return rules[kind](formula(expr.a), formula(expr.b))
    return region.formula(table(expr), *_whole_parts(expr))


def _whole_parts(expr: Expr) -> Iterator[Whole]:
    """Give the integers that become floats inside it."""
    for cast in nodes(expr, tirx.Cast):
        if "float" in str(cast.ty.dtype) and "int" in str(cast.value.ty.dtype):
            yield formula(cast.value)


def _truncated(a: Whole, b: Whole) -> Whole:
    region = current()
    a, b = (-a, -b) if b < 0 else (a, b)
    return region.quotient(a, b) if region.maximum(a, 0) == a else -region.quotient(-a, b)


def _holds(condition: Expr) -> bool:
    if (test := _COMPARISONS.get(type(condition))) and "int" in str(condition.a.ty.dtype):
        return current().holds(test, formula(condition.a), formula(condition.b))
    return current().decided(table(condition))


def _chosen(condition: Expr, a: Expr, b: Expr) -> Whole:
    """A remainder is often spelled with a branch, as in `0 if n % 8 == 0 else 8 - n % 8`."""
    region, truths = current(), table(condition)
    if truths.any() and not truths.all():
        wanted, sides = np.where(truths, table(a), table(b)), [formula(a), formula(b)]
        for each in (*sides, *(side % (int(np.abs(wanted).max()) + 1) for side in sides)):
            if (region.table(np.asarray, each) == wanted).all():
                return each
    return formula(a if region.decided(truths) else b)


def table(expr: Expr) -> Array:
    """Return its value at every point. Floats round in their own type."""
    region = current()
    if isinstance(expr, tirx.IntImm | tirx.FloatImm):
        values = region.table(np.asarray, expr.value)
    elif isinstance(expr, tvm.ir.Var):
        values = region.table(np.asarray, _FORMULAS[expr.name])
    elif isinstance(expr, tirx.Cast):
        values = table(expr.value)
    elif isinstance(expr, tirx.Not):
        values = ~table(expr.a)
    elif branches := branches_of(expr):
        values = region.table(np.where, *map(table, branches))
    elif function := _ON_ARRAYS.get(type(expr)):
        values = region.table(function, table(expr.a), table(expr.b))
    elif function := _CALLS.get(callee_of(expr)):
        values = region.table(function, *map(table, expr.args))
    else:
        name = callee_of(expr) or type(expr).__name__
        raise Unproved(f"{region.cause} computes a size by {name}, which is not known")
    return region.table(np.ndarray.astype, values, str(expr.ty.dtype))


def substituted(root: Any, value: Callable[[Size], Expr]) -> Any:
    """Replace each size's variable, in a function or a module, and fold what becomes constant."""

    def replaced(var: Expr) -> Expr:
        return value(size) if (size := size_named(var.name)) else var

    def folded(expr: Expr) -> Expr:
        operands = [expr.value] if isinstance(expr, tirx.Cast) else [expr.a, expr.b]
        is_constant = all(isinstance(each, tirx.IntImm) for each in operands)
        return tvm.sym.Analyzer().simplify(expr) if is_constant and _is_index(expr) else expr

    arithmetic = (*_EXACT, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max, tirx.Cast)
    return tvm_ffi.structural_map(root, [(tvm.ir.Var, replaced), (arithmetic, folded)])


def _is_index(expr: Expr) -> bool:
    is_by_zero = isinstance(expr, tirx.FloorDiv | tirx.FloorMod) and not expr.b.value
    return str(expr.ty.dtype) in ("int32", "int64") and not is_by_zero


def at_sizes(root: Any, sizes: Mapping[str, int]) -> Any:
    """Return a function or a module with fixed shapes."""
    return substituted(root, lambda size: variable(size.at(sizes))) if sizes_in(root) else root

"""The primitives of a program as TIR, on scalars or vectors of any type.

Each is built from TIR's plain nodes, since its operators would fold `x * 0` and `x == x`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tvm import tirx

from fusetune.core.programs.values import Value
from fusetune.core.scalars import PRIMITIVES
from fusetune.core.size import Size
from fusetune.schedules.elementwise import maximum, minimum
from fusetune.tir.statements import Expr, wide
from fusetune.tir.vectors import converted, lanes_of, number, scalar_type, splat

Functions = Mapping[str, Callable[..., Expr]]
"""Those of floats that each kind of device computes in its own way."""

_ON_ANY: Functions = {
    "add": tirx.Add,
    "subtract": tirx.Sub,
    "multiply": tirx.Mul,
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "equal": tirx.EQ,
}
_ON_FLOATS: Functions = {
    **{name: getattr(tirx, name) for name in ("abs", "sqrt", "floor", "ceil", "trunc", "isnan")},
    "divide": tirx.Div,
    "maximum": maximum,
    "minimum": minimum,
    "rint": tirx.nearbyint,
    "negative": lambda x: tirx.Mul(x, _like(-1, x)),
}
_ON_TRUTHS: Functions = {"and": tirx.And, "or": tirx.Or, "not": tirx.Not, "xor": tirx.bitwise_xor}
_DIVISIONS = ("divide", "mod", "floor_divide", "floor_mod")
_ON_INTEGERS: Functions = {
    **{name: getattr(tirx, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "left_shift": tirx.shift_left,
    "right_shift": tirx.shift_right,
    "maximum": tirx.Max,
    "minimum": tirx.Min,
    **dict.fromkeys(["floor", "ceil", "trunc", "rint"], lambda x: x),
    "negative": lambda x: tirx.Sub(_like(0, x), x),
    "abs": lambda x: tirx.Select(tirx.LT(x, _like(0, x)), tirx.Sub(_like(0, x), x), x),
}


def library(name: str, *args: Expr) -> Expr:
    """Call the C library's function of that name, on scalars."""
    dtype = str(args[0].ty.dtype)
    name = {"power": "pow", "mod": "fmod", "decay": "exp"}.get(name, name)
    if name == "normal_cdf":
        return library("erfc", args[0] * number(-math.sqrt(0.5), args[0])) * number(0.5, args[0])
    return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *args)


LIBRARY = {
    name: partial(library, name)
    for name, each in PRIMITIVES.items()
    if name == "decay" or (each.cost > PRIMITIVES["sqrt"].cost and not name.startswith("floor"))
}


def multiply_add(value: Value) -> list[Value]:
    """Return two factors and a total, if it is a step of a sum of products.

    Only such a product skips its rounding. Elsewhere, two stages must agree to the bit.
    """
    kinds = {each.op: each for each in value.args}
    if value.op != "add" or not value.is_float or kinds.keys() != {"carried", "multiply"}:
        return []
    is_fold = isinstance(kinds["carried"].detail, int)
    return [] if is_fold else [*kinds["multiply"].args, kinds["carried"]]


def _like(value: float, other: Expr) -> Expr:
    return splat(tirx.const(value, scalar_type(other)), lanes_of(other))


def constant(value: Value) -> Expr:
    if isinstance(value.detail, Size):
        return wide(value.detail)
    if value.is_float:
        return tirx.FloatImm(value.dtype, float(value.detail))
    return tirx.IntImm(value.dtype, value.detail)


def apply(value: Value, args: Sequence[Expr], functions: Functions) -> Expr:
    """`args` have been kept, so that reading one twice costs nothing. Scalars join vectors."""
    op, lanes = value.op, max(map(lanes_of, args))
    args = [splat(each, lanes) if lanes_of(each) == 1 else each for each in args]
    if op == "select":
        return tirx.Select(*args)
    if op == "cast":
        return converted(args[0], value.dtype)
    if op == "reinterpret":
        return tirx.reinterpret(f"{value.dtype}x{lanes}" if lanes > 1 else value.dtype, args[0])
    if value.args[0].is_float:
        return (functions.get(op) or _ON_FLOATS.get(op) or _ON_ANY[op])(*args)
    if value.args[0].dtype == "bool" and op in _ON_TRUTHS:
        return _ON_TRUTHS[op](*args)
    if value.args[0].dtype == "bool":
        args = [converted(each, "int8") for each in args]
    if op in _DIVISIONS:
        result = _divided(op, *args)
    else:
        function = _ON_INTEGERS.get(op) or _ON_ANY[op]
        result = function(*args)
    return converted(result, value.dtype)


def _divided(op: str, a: Expr, b: Expr) -> Expr:
    """A processor traps on a divisor of 0, as in an idle lane, and on -1 for the least number."""
    zero, one, is_signed = _like(0, a), _like(1, a), not scalar_type(a).startswith("u")
    negates = tirx.EQ(b, _like(-1, b)) if is_signed else None
    is_unsafe = tirx.Or(tirx.EQ(b, zero), negates) if is_signed else tirx.EQ(b, zero)
    divisor = tirx.Select(is_unsafe, one, b)
    quotient, rest = tirx.Div(a, divisor), tirx.Mod(a, divisor)
    if is_signed:
        quotient = tirx.Select(negates, tirx.Sub(zero, a), quotient)
    if is_signed and op.startswith("floor"):
        is_across = tirx.And(tirx.NE(rest, zero), tirx.LT(tirx.bitwise_xor(rest, b), zero))
        quotient = tirx.Select(is_across, tirx.Sub(quotient, one), quotient)
        rest = tirx.Select(is_across, tirx.Add(rest, b), rest)
    return rest if op.endswith("mod") else quotient

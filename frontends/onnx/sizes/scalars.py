"""Arithmetic on the values that follow the sizes, in ONNX's own types and with its rounding.

Whole numbers are formulas. Any other is computed at every point, until it is rounded.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from functools import reduce as fold
from typing import Any

import numpy as np

from fusetune.core.region import Whole
from fusetune.core.size import Size, least, magnitude, most
from fusetune.frontends.algebra.halves import HALVES
from fusetune.frontends.onnx.node import dtype_name
from fusetune.frontends.onnx.sizes.values import (
    Open,
    Pointwise,
    Rule,
    Sized,
    Step,
    applied,
    are_fixed,
    holding,
    is_small,
)

_EXACT_IN_FLOAT32 = 2**24


def _is_whole(x: Any) -> bool:
    return isinstance(x, Size | int) or (isinstance(x, float) and x.is_integer())


def _as_whole(x: Any) -> Whole:
    return x if isinstance(x, Size) else int(x)


def tabled(step: Step, function: Callable[..., Any], dtype: str, *operands: Any) -> Any:
    """Apply a function of arrays at every point. Half precision is computed in float32."""
    nested = (x.sources if isinstance(x, Pointwise) else (x,) for x in operands)
    sources = tuple(dict.fromkeys(x for own in nested for x in own if isinstance(x, Size)))
    step.region.require_few_points({each.name for x in sources for each in x.ranges})
    with np.errstate(all="ignore"):
        arrays = (step.table(x).astype("float32" if dtype in HALVES else dtype) for x in operands)
        table = np.asarray(function(*arrays))
    return table.flat[0].item() if (table == table.flat[0]).all() else Pointwise(table, sources)


def whole(step: Step, x: Any) -> Whole:
    """Return the formula of a number or a truth that is whole at every point."""
    if not isinstance(x, Pointwise):
        return _as_whole(x)
    if x.table.dtype == bool:
        return int(step.region.decided(x.table))
    return step.region.formula(x.table, *x.sources)


def _stored(step: Step, dtype: str, x: Any) -> Any:
    """Round it to its type, as is done before a jump."""
    return tabled(step, lambda a: a.astype(dtype), dtype, x) if dtype in HALVES else x


def _exactly(function: Callable[..., Any], step: Step, dtype: str, *operands: Any) -> Any:
    """For the functions that keep whole numbers whole, and serve for formulas and arrays alike."""
    if all(map(_is_whole, operands)):
        result = function(*map(_as_whole, operands))
        if "float" not in dtype or magnitude(result) <= _EXACT_IN_FLOAT32:
            return result
    return tabled(step, function, dtype, *operands)


def _in_floats(function: Callable[..., Any], step: Step, dtype: str, *operands: Any) -> Any:
    if "float" in dtype:
        return tabled(step, function, dtype, *operands)
    return whole(step, tabled(step, lambda *own: np.trunc(function(*own)), "float64", *operands))


def _rounded(function: Callable[..., Any], step: Step, dtype: str, x: Any) -> Any:
    if isinstance(x, Size) and dtype not in HALVES:
        return x
    result = tabled(step, function, dtype, _stored(step, dtype, x))
    return whole(step, result) if isinstance(result, Pointwise) else result


def _extreme(name: str, step: Step, dtype: str, *operands: Any) -> Any:
    if all(map(_is_whole, operands)):
        return fold(getattr(step.region, name), map(_as_whole, operands))
    # Choosing one operand for the region keeps its formula.
    test = np.less_equal if name == "minimum" else np.greater_equal
    return fold(lambda a, b: _select(step, dtype, a, b, tabled(step, test, dtype, a, b)), operands)


def _select(step: Step, dtype: str, a: Any, b: Any, condition: Any) -> Any:
    """A remainder is often spelled with a branch, as in `0 if n % 8 == 0 else 8 - n % 8`."""
    if isinstance(condition, Pointwise):
        table = np.where(condition.table, step.table(a), step.table(b))
        sides = [each for each in (a, b) if isinstance(each, Size)]
        rests = [each % (int(np.abs(table).max()) + 1) for each in sides if "int" in dtype]
        for each in (a, b, *rests):
            if (step.table(each) == table).all():
                return each
    return a if whole(step, condition) else b


def _quotient(step: Step, a: Whole, b: Whole, *, truncates: bool) -> Whole:
    step.require(operator.ne, b, 0, "divides by zero")
    if not step.region.holds(operator.gt, b, 0):
        a, b = -a, -b
    if truncates and step.region.maximum(a, 0) != a:
        return -step.region.quotient(-a, b)
    return step.region.quotient(a, b)


def _divide(step: Step, dtype: str, a: Any, b: Any) -> Any:
    if "float" in dtype:
        return tabled(step, np.divide, dtype, a, b)
    return _quotient(step, a, b, truncates=True)


def _modulo(step: Step, dtype: str, a: Any, b: Any, fmod: int = 0) -> Any:
    a, b = (_stored(step, dtype, each) for each in (a, b))
    if not (_is_whole(a) and _is_whole(b)):
        return tabled(step, np.fmod if fmod else np.remainder, dtype, a, b)
    a, b = _as_whole(a), _as_whole(b)
    return a - b * _quotient(step, a, b, truncates=bool(fmod))


def _power(step: Step, dtype: str, base: Any, exponent: Any) -> Any:
    if exponent in (1, 2, 3):
        return _exactly(lambda x: fold(operator.mul, [x] * int(exponent)), step, dtype, base)
    if "float" in dtype:
        return tabled(step, np.power, dtype, base, exponent)
    return _in_floats(np.power, step, dtype, base, exponent)


def _compared(test: Callable[[Any, Any], Any], step: Step, dtype: str, a: Any, b: Any) -> Any:
    a, b = (_stored(step, dtype, each) for each in (a, b))
    if _is_whole(a) and _is_whole(b):
        return tabled(step, lambda gap: test(gap, 0), "float64", _gap(_as_whole(a) - _as_whole(b)))
    return tabled(step, test, dtype, a, b)


def _gap(difference: Whole) -> Whole:
    """Only its sign matters, and where the bounds tell that, no table is needed."""
    return 1 if least(difference) > 0 else -1 if most(difference) < 0 else difference


def _cast(step: Step, dtype: str, x: Any, to: str) -> Any:
    if to == "bool":
        return _compared(operator.ne, step, dtype, x, 0)
    x = whole(step, x) if dtype == "bool" else x
    if "float" not in to:
        return _as_whole(_rounded(np.trunc, step, dtype, x)) if "float" in dtype else x
    if _is_whole(x) and magnitude(x) <= (256 if to in HALVES else _EXACT_IN_FLOAT32):
        return x
    return tabled(step, lambda a: a.astype(to), "float64", x)


_COMPARISONS = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
_minimum, _maximum = partial(_extreme, "minimum"), partial(_extreme, "maximum")
_sum = partial(_exactly, lambda *terms: fold(operator.add, terms))
_product = partial(_exactly, lambda *factors: fold(operator.mul, factors))
_ON_ELEMENTS: dict[str, Callable[..., Any]] = {
    "Add": _sum,
    "Sum": _sum,
    "Mul": _product,
    "Sub": partial(_exactly, operator.sub),
    "Neg": partial(_exactly, operator.neg),
    "Div": _divide,
    "Pow": _power,
    "Min": _minimum,
    "Max": _maximum,
    "Relu": lambda step, dtype, x: _maximum(step, dtype, x, 0),
    "Abs": lambda step, dtype, x: _maximum(step, dtype, x, _exactly(operator.neg, step, dtype, x)),
    "Mean": partial(_in_floats, lambda *terms: sum(terms) / len(terms)),
    **{
        name: partial(_in_floats, getattr(np, name.lower()))
        for name in ("Sqrt", "Log", "Exp", "Reciprocal", "Sin", "Cos", "Tanh")
    },
    **{name: partial(_rounded, getattr(np, name.lower())) for name in ("Floor", "Ceil", "Round")},
    "Sign": lambda step, dtype, x: whole(step, tabled(step, np.sign, dtype, x)),
    **{
        name: partial(lambda f, step, _, *own: tabled(step, f, "bool", *own), function)
        for name in ("And", "Or", "Xor", "Not")
        for function in [getattr(np, f"logical_{name.lower()}")]
    },
    **{
        f"Bitwise{name}": partial(
            lambda f, step, *own: whole(step, tabled(step, f, *own)), function
        )
        for name in ("And", "Or", "Xor")
        for function in [getattr(np, f"bitwise_{name.lower()}")]
    },
}
REDUCTIONS = {
    "ReduceSum": _sum,
    "ReduceProd": _product,
    "ReduceMin": _minimum,
    "ReduceMax": _maximum,
}


def on_elements(function: Callable[..., Any], step: Step, dtype: str, *elements: Any) -> Any:
    if not any(isinstance(each, Open) for each in elements):
        return function(step, dtype, *elements)
    if function is _select and are_fixed(elements[2]):
        return function(step, dtype, *elements)
    if "int" not in dtype:
        return Open()
    if function is _minimum:
        limits = [each.capacity if isinstance(each, Open) else each for each in elements]
        limits = [each for each in limits if each is not None]
        return Open(function(step, dtype, *limits) if limits else None)
    return applied(partial(function, step, dtype), *elements) if function in _RISING else Open()


_RISING = (_sum, _product, _maximum)


def mapped(
    function: Callable[..., Any], step: Step, *operands: Sized, dtype: str | None = None
) -> Sized:
    """Broadcast the operands. `dtype` is the result's, if it is not that of the first."""
    shape, own = step.broadcast(*(x.shape for x in operands)), operands[0].dtype
    arrays = [x.values for x in operands if x.values is not None]
    if len(arrays) < len(operands) or not is_small(shape):
        return Sized(shape, dtype or own)
    rows = zip(*(np.broadcast_to(each, shape).ravel().tolist() for each in arrays), strict=True)
    results = [on_elements(function, step, own, *row) for row in rows]
    dtype = dtype or own
    if "int" in dtype:
        for each in (x for x in results if isinstance(x, Size)):
            step.require(operator.ge, each, np.iinfo(dtype).min, f"overflows {dtype}")
            step.require(operator.le, each, np.iinfo(dtype).max, f"overflows {dtype}")
    return holding(np.array(results, object).reshape(shape), dtype)


def _cast_to(step: Step, x: Sized, dtype: str) -> Sized:
    if x.dtype == dtype or (x.values is not None and x.dtype[:3] == "int" and dtype == "int64"):
        return Sized(x.shape, dtype) if x.values is None else holding(x.values, dtype)
    return mapped(partial(_cast, to=dtype), step, x, dtype=dtype)


def _clip(step: Step, x: Sized, min: Any = None, max: Any = None) -> Sized:
    for function, bound in ((_maximum, min), (_minimum, max)):
        if bound is not None:
            own = bound if isinstance(bound, Sized) else holding(bound, x.dtype)
            x = mapped(function, step, x, own.moved((), lambda a: a.reshape(())))
    return x


RULES: dict[str, Rule] = {
    **{op: partial(mapped, function) for op, function in _ON_ELEMENTS.items()},
    **{
        op: partial(mapped, partial(_compared, test), dtype="bool")
        for op, test in _COMPARISONS.items()
    },
    "Mod": lambda step, a, b, fmod=0: mapped(partial(_modulo, fmod=fmod), step, a, b),
    "Clip": _clip,
    "Where": lambda step, condition, a, b: mapped(_select, step, a, b, condition),
    "Cast": lambda step, x, to, **_: _cast_to(step, x, dtype_name(to)),
    "CastLike": lambda step, x, other, **_: _cast_to(step, x, other.dtype),
}

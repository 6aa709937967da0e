"""The arithmetic of epilogues, on scalars or vectors of float32."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from fusetune.core.workload import ANCHOR, Step

Expr = Any


def _number(value: float, like: Expr) -> Expr:
    scalar = tirx.FloatImm("float32", value)
    lanes = like.ty.dtype.lanes
    return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def maximum(a: Expr, b: Expr) -> Expr:
    """Unlike TVM's max, return NaN if either operand is NaN."""
    return tirx.Select(tirx.Or(a < b, tirx.isnan(b)), b, a)


def _minimum(a: Expr, b: Expr) -> Expr:
    return tirx.Select(tirx.Or(b < a, tirx.isnan(b)), b, a)


def _clip(x: Expr, low: Expr, high: Expr) -> Expr:
    raised = tirx.Select(x < low, low, x)
    return tirx.Select(high < raised, high, raised)


def _sigmoid(x: Expr) -> Expr:
    return 1.0 / (1.0 + tirx.exp(-x))


def _gelu_tanh(x: Expr) -> Expr:
    return x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


_OPERATORS: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": tirx.power,
    "negative": operator.neg,
    "maximum": maximum,
    "minimum": _minimum,
    "clip": _clip,
    "relu": lambda x: tirx.Select(x < _number(0, x), _number(0, x), x),
    "leakyrelu": lambda x, slope: tirx.Select(x < _number(0, x), x * slope, x),
    "abs": tirx.abs,
    "square": lambda x: x * x,
    "sqrt": tirx.sqrt,
    "rsqrt": lambda x: 1.0 / tirx.sqrt(x),
    "exp": tirx.exp,
    "log": tirx.log,
    "erf": tirx.erf,
    "tanh": tirx.tanh,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (0.5 + 0.5 * tirx.erf(x * math.sqrt(0.5))),
    "gelu_tanh": _gelu_tanh,
}


def apply_epilogue(
    steps: Sequence[Step], anchor: Expr, extras: Sequence[Expr], let: Callable[[Expr], Expr]
) -> Expr:
    """Return the result of `steps`. `let` names a value, so that reading it twice costs nothing."""
    values = {ANCHOR: anchor} | {f"x{i}": extra for i, extra in enumerate(extras)}
    values = {name: let(value) for name, value in values.items()}
    result = values[ANCHOR]
    for number, step in enumerate(steps):
        args = (values[a] if a in values else _number(float(a), anchor) for a in step.args)
        result = values[f"t{number}"] = let(_OPERATORS[step.op](*args))
    return result

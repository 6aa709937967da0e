"""The arithmetic of epilogues, on scalars or vectors of float32. A NaN never becomes a number."""

import math
import operator
from collections.abc import Callable, Sequence

from tvm import tirx

from fusetune.core.workload import ANCHOR, Step
from fusetune.schedules.transcendental import Let, erf, exp, tanh
from fusetune.schedules.vectors import Expr, number


def maximum(a: Expr, b: Expr) -> Expr:
    """Unlike TVM's max, return NaN if either operand is NaN."""
    return tirx.Select(tirx.Or(a < b, tirx.isnan(b)), b, a)


def _minimum(a: Expr, b: Expr) -> Expr:
    return tirx.Select(tirx.Or(b < a, tirx.isnan(b)), b, a)


def _operators(let: Let) -> dict[str, Callable[..., Expr]]:
    def clip(x: Expr, low: Expr, high: Expr) -> Expr:
        raised = let(tirx.Select(x < low, low, x))
        return tirx.Select(high < raised, high, raised)

    def sigmoid(x: Expr) -> Expr:
        return 1.0 / (1.0 + exp(-x, let))

    return {
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul,
        "divide": operator.truediv,
        "power": tirx.power,
        "negative": operator.neg,
        "maximum": maximum,
        "minimum": _minimum,
        "clip": clip,
        "relu": lambda x: tirx.Select(x < number(0, x), number(0, x), x),
        "leakyrelu": lambda x, slope: tirx.Select(x < number(0, x), x * slope, x),
        "abs": tirx.abs,
        "square": lambda x: x * x,
        "sqrt": tirx.sqrt,
        "rsqrt": lambda x: 1.0 / tirx.sqrt(x),
        "exp": lambda x: exp(x, let),
        "log": tirx.log,
        "erf": lambda x: erf(x, let),
        "tanh": lambda x: tanh(x, let),
        "sigmoid": sigmoid,
        "silu": lambda x: x * sigmoid(x),
        "gelu": lambda x: x * (0.5 + 0.5 * erf(x * math.sqrt(0.5), let)),
        "gelu_tanh": lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    }


def apply_epilogue(steps: Sequence[Step], anchor: Expr, extras: Sequence[Expr], let: Let) -> Expr:
    operators = _operators(let)
    values = {ANCHOR: let(anchor)} | {f"x{i}": let(extra) for i, extra in enumerate(extras)}
    result = values[ANCHOR]
    for position, step in enumerate(steps):
        args = (values[a] if a in values else number(float(a), anchor) for a in step.args)
        result = values[f"t{position}"] = let(operators[step.op](*args))
    return result

"""The arithmetic of epilogues and prologues, on scalars or vectors of float32.

Truth is 1 or 0. Only `quantize` turns a NaN into a number.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from fusetune.core.workload import ANCHOR, HALVES, INTERLEAVE, Step
from fusetune.schedules.vectors import Expr, Let, clamped, converted, number, splat

_REQUANTIZE = "quantize and dequantize"

Sides = Sequence[Expr]
"""A value at the even and at the odd columns of some pairs, or alone if it has one for each."""


@dataclass(frozen=True)
class Functions:
    """The functions that each kind of device computes in its own way."""

    exp: Callable[[Expr], Expr]
    erf: Callable[[Expr], Expr]
    tanh: Callable[[Expr], Expr]
    normal_cdf: Callable[[Expr], Expr]
    round: Callable[[Expr], Expr] = tirx.nearbyint


LIBRARY = Functions(
    tirx.exp, tirx.erf, tirx.tanh, lambda x: 0.5 + 0.5 * tirx.erf(x * math.sqrt(0.5))
)
"""The C library's. They are accurate, and on a GPU quick, but a CPU cannot vectorise them."""


def maximum(a: Expr, b: Expr) -> Expr:
    """Unlike TVM's max, return NaN if either operand is NaN."""
    return tirx.Select(tirx.Or(a < b, tirx.isnan(b)), b, a)


def minimum(a: Expr, b: Expr) -> Expr:
    return tirx.Select(tirx.Or(b < a, tirx.isnan(b)), b, a)


def _operators(let: Let, functions: Functions) -> dict[str, Callable[..., Expr]]:
    """Return each step's formula, by the name that it has in a workload."""

    def sigmoid(x: Expr) -> Expr:
        return 1.0 / (1.0 + functions.exp(-x))

    def truth(test: Callable[..., Expr]) -> Callable[..., Expr]:
        return lambda x, *rest: tirx.Select(test(x, *rest), number(1, x), number(0, x))

    def rounded(x: Expr, scale: Expr, zero: Expr, low: Expr, high: Expr) -> Expr:
        """Return a quantiser's result less its zero point. A NaN becomes the least."""
        steps, least, most = let(x / scale), let(low - zero), let(high - zero)
        raised = let(tirx.Select(least < steps, steps, least))
        return functions.round(tirx.Select(raised < most, raised, most))

    return {
        "astype": lambda x: x,
        # Spelled so, a zero point of 0 costs nothing.
        "quantize": lambda x, scale, zero, *ends: rounded(x, scale, zero, *ends) - (0.0 - zero),
        _REQUANTIZE: lambda factor, *quantizer: rounded(*quantizer) * factor,
        "dequantize": lambda x, scale, zero: (x - zero) * scale,
        "where": lambda condition, a, b: tirx.Select(condition > number(0, a), a, b),
        "equal": truth(tirx.EQ),
        # TVM's own is false for a NaN.
        "not_equal": lambda a, b: 1.0 - truth(tirx.EQ)(a, b),
        "less": truth(operator.lt),
        "less_equal": truth(operator.le),
        "greater": truth(operator.gt),
        "greater_equal": truth(operator.ge),
        "isnan": truth(tirx.isnan),
        **dict.fromkeys(["logical_and", "bitwise_and"], operator.mul),
        **dict.fromkeys(["logical_or", "bitwise_or"], tirx.max),
        **dict.fromkeys(["logical_not", "bitwise_not"], lambda x: 1.0 - x),
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul,
        "divide": operator.truediv,
        "power": tirx.power,
        "negative": operator.neg,
        "maximum": maximum,
        "minimum": minimum,
        "clip": partial(clamped, let=let),
        "relu": lambda x: tirx.Select(x < number(0, x), number(0, x), x),
        "leakyrelu": lambda x, slope: tirx.Select(x < number(0, x), x * slope, x),
        "abs": tirx.abs,
        "square": lambda x: x * x,
        "sqrt": tirx.sqrt,
        "rsqrt": lambda x: 1.0 / tirx.sqrt(x),
        "exp": functions.exp,
        "log": tirx.log,
        "erf": functions.erf,
        "tanh": functions.tanh,
        "sigmoid": sigmoid,
        "silu": lambda x: x * sigmoid(x),
        "gelu": lambda x: x * functions.normal_cdf(x),
        "gelu_tanh": lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    }


def _literal(text: str, step: Step, like: Expr) -> Expr:
    """TVM folds `x * 0` and `0 / x` to 0, and refuses `x / 0`. So arithmetic gets a zero that it
    cannot see: the bits of -0, since it takes those of +0 for a null pointer."""
    if (value := float(text)) or step.op not in (
        "add",
        "subtract",
        "multiply",
        "divide",
        "leakyrelu",
    ):
        return number(value, like)
    negative = tirx.reinterpret("float32", tirx.IntImm("uint32", 1 << 31))
    return splat(negative if math.copysign(1, value) < 0 else -negative, like.ty.dtype.lanes)


def _without_round_trips(steps: Sequence[Step]) -> Iterator[Step]:
    """Where a zero point is added only to be taken away again, do neither."""
    quantizers = {f"t{i}": step for i, step in enumerate(steps) if step.op == "quantize"}
    for step in steps:
        before = quantizers.get(step.args[0]) if step.op == "dequantize" else None
        is_undone = before is not None and before.args[2] == step.args[2]
        yield Step(_REQUANTIZE, (step.args[1], *before.args)) if before and is_undone else step


def apply_steps(
    steps: Sequence[Step], anchor: Expr, extras: Sequence[Expr], let: Let, functions: Functions
) -> Expr:
    """Return the last step's value. With no steps, `anchor` keeps its type."""
    if not steps:
        return let(anchor)
    (result,) = apply_to_pairs(steps, [anchor], [[each] for each in extras], let, functions)
    return result


def apply_to_pairs(
    steps: Sequence[Step], anchor: Sides, extras: Sequence[Sides], let: Let, functions: Functions
) -> Sides:
    """Like `apply_steps`, for steps that take columns in pairs."""
    operators, names = _operators(let, functions), [ANCHOR, *(f"x{i}" for i in range(len(extras)))]
    values = {
        name: [let(converted(side, "float32")) for side in sides]
        for name, sides in zip(names, [anchor, *extras], strict=True)
    }

    def on_side(step: Step, side: int) -> Expr:
        args = (values[a][side] if a in values else _literal(a, step, anchor[0]) for a in step.args)
        return let(operators[step.op](*args))

    result = values[ANCHOR]
    for position, step in enumerate(_without_round_trips(steps)):
        read = [values[a] for a in step.args if a in values]
        if step.op in HALVES:
            result = [read[0][HALVES.index(step.op)]]
        elif step.op == INTERLEAVE:
            result = [*read[0], *read[1]]
        else:
            result = [on_side(step, side) for side in range(max(map(len, read), default=1))]
        values[f"t{position}"] = result
    return result

"""Recognises the elementwise operators that an epilogue can hold."""

from __future__ import annotations

from collections.abc import Callable

from fusetune.core.workload import Step
from fusetune.fusion import calls
from fusetune.fusion.calls import Call, Expr, op_name

OPERATORS = frozenset(
    {"add", "subtract", "multiply", "divide", "power", "negative", "maximum", "minimum", "clip"}
    | {"abs", "square", "sqrt", "rsqrt", "exp", "log", "erf"}
    | {"relu", "leakyrelu", "tanh", "sigmoid", "silu", "gelu", "gelu_tanh"}
)


def is_elementwise(call: Call) -> bool:
    if op_name(call) not in OPERATORS:
        return False
    tensors = list(calls.operands(call))
    return (
        not all(map(is_literal, tensors))
        and all(calls.dtype_of(each) == "float32" for each in (call, *tensors))
        and 0 not in calls.shape_of(call)
    )


def is_literal(operand: Expr) -> bool:
    """Tell whether an operand is written into the code as a number, and needs no buffer."""
    return calls.is_constant(operand) and calls.value_of(operand).size == 1


def to_step(call: Call, name_of: Callable[[Expr], str]) -> Step:
    def argument(arg: Expr) -> str:
        if not calls.is_tensor(arg):
            return repr(float(arg.value))
        return repr(float(calls.value_of(arg).item())) if is_literal(arg) else name_of(arg)

    op, args = str(op_name(call)), [argument(arg) for arg in call.args]
    if op == "leakyrelu":
        args.append(repr(float(call.attrs.alpha)))
    # Frontends differ in which side they put a residual on. Either way gives the same bits.
    if op in ("add", "multiply"):
        args.sort(key=lambda arg: (arg[0] not in "yt", arg[0] != "x"))
    return Step(op, tuple(args))

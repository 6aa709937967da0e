"""Recognises the elementwise operators that an epilogue or a prologue can hold."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable

import numpy as np

from fusetune.core.scalars import SCALARS, Kind
from fusetune.core.workload import ANCHOR, Step
from fusetune.fusion.ir.graph import Graph
from fusetune.fusion.ir.quantizers import is_in_code
from fusetune.operators import calls
from fusetune.operators.calls import Call, Expr, Var, dtype_of, is_scalar, op_name

_EXACT_INTEGERS = 2**24
"""Steps compute in float32, with 0 and 1 for truth. It holds the integers below this."""


def is_elementwise(call: Call) -> bool:
    if (scalar := SCALARS.get(str(op_name(call)))) is None:
        return False
    tensors = list(calls.operands(call))
    if all(map(is_scalar, tensors)) or 0 in calls.shape_of(call):
        return False
    read, result = [dtype_of(each) for each in tensors], dtype_of(call)
    if scalar.kind is Kind.QUANTIZER:
        return not any(map(calls.shape_of, tensors[1:])) and "float32" in (read[0], result)
    if scalar.kind is Kind.CAST:
        return result in ("float32", "bool") and read[0] != "float64"
    if scalar.kind is Kind.CHOICE:
        return read == ["bool", "float32", "float32"]
    if scalar.kind is Kind.COMPARISON and "int" in read[0]:
        return any(is_scalar(t) and abs(calls.scalar_value(t)) < _EXACT_INTEGERS for t in tensors)
    return set(read) == {"bool" if scalar.kind is Kind.LOGIC else "float32"}


def compares(call: Call, computed: Container[Var]) -> bool:
    """Tell whether `call` turns one of these float values into a truth value.

    In one kernel, a last bit of rounding could then flip a result, and nothing could be verified.
    """
    floats = (each for each in calls.operands(call) if dtype_of(each) == "float32")
    return dtype_of(call) == "bool" and any(each in computed for each in floats)


def to_step(graph: Graph, call: Call, name_of: Callable[[Expr], str]) -> Step:
    def argument(arg: Expr) -> str:
        if not calls.is_tensor(arg):
            return repr(float(arg.value))
        return repr(calls.scalar_value(arg)) if is_in_code(graph, call, arg) else name_of(arg)

    op, args = str(op_name(call)), [argument(arg) for arg in call.args]
    if op == "astype" and dtype_of(call) == "bool":
        return Step("not_equal", (*args, "0.0"))
    if op == "quantize":
        limits = np.iinfo(dtype_of(call))
        args += [repr(float(limits.min)), repr(float(limits.max))]
    if op == "leakyrelu":
        args.append(repr(float(call.attrs.alpha)))
    # Frontends differ in which side they put a residual on. Either way gives the same bits.
    if op in ("add", "multiply"):
        args.sort(key=lambda arg: (arg[0] not in "yt", arg[0] != "x"))
    return Step(op, tuple(args))


def to_prologue(
    graph: Graph, start: Expr, members: Iterable[Var], skipped: Var | None = None
) -> tuple[tuple[Step, ...], list[tuple[Expr, Var]]]:
    """Return the steps from `start`, and each other value that they read, with its first reader.

    A member that is not elementwise is a reshape. Neither it nor `skipped` makes a step.
    """
    names, steps = {start: ANCHOR}, []
    others: list[tuple[Expr, Var]] = []
    for var in members:
        call = graph.bindings[var]
        if var is skipped or not is_elementwise(call):
            names[var] = next(names[each] for each in calls.operands(call) if each in names)
            continue
        for value in calls.operands(call):
            if value not in names and not is_in_code(graph, call, value):
                names[value] = f"x{len(others)}"
                others.append((value, var))
        steps.append(to_step(graph, call, names.__getitem__))
        names[var] = f"t{len(steps) - 1}"
    return tuple(steps), others

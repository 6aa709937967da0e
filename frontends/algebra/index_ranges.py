"""How each requirement on indices is enforced, and which input values would meet them all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import isqrt, prod
from typing import Any

import numpy as np
import tvm

from fusetune.core.manifest import TensorSpec
from fusetune.frontends.algebra.live import op_name
from fusetune.frontends.algebra.tensor import Requirement

Range = tuple[int, int]

_WIDEST_EXAMPLES = 2**31
_FEW = 8


def settle_inputs(
    inputs: Sequence[TensorSpec], requirements: Sequence[Requirement]
) -> tuple[list[TensorSpec], list[Requirement]]:
    """Where one range holds for a whole input, give it that `index_range`, to be checked before a
    call. Return the inputs, and the requirements that are left for the module itself to check.
    """
    specs, left = list(inputs), [each for each in requirements if each.values.origin is None]
    for number, spec in enumerate(inputs):
        own = [r for r in requirements if r.values.origin and r.values.origin[0] == number]
        if not own:
            continue
        lows, highs = np.full(prod(spec.shape), -np.inf), np.full(prod(spec.shape), np.inf)
        for each in own:
            assert each.values.origin is not None
            at = each.values.origin[1]
            lows[at], highs[at] = np.maximum(lows[at], each.low), np.minimum(highs[at], each.high)
        if lows.min() == lows.max() and highs.min() == highs.max():
            specs[number] = replace(spec, index_range=(int(lows[0]), int(highs[0])))
        else:
            left += own
    return specs, left


def example_ranges(
    bindings: Mapping[Any, Any], requirements: Sequence[Requirement]
) -> dict[Any, Range]:
    """Carry each required range back through the integer arithmetic that leads to it.

    This only proposes values to draw, and may be wrong: the module checks what it is given.
    """
    wanted: dict[Any, Range] = {}

    def want(value: Any, low: int, high: int) -> None:
        if isinstance(value, tvm.ir.Var) and "int" in str(getattr(value.ty, "dtype", "")):
            old = wanted.get(value, (low, high))
            common = max(low, old[0]), min(high, old[1])
            # The two sides of a `where` can want opposite signs.
            wanted[value] = common if common[0] < common[1] else max(old, (low, high))

    for each in requirements:
        low = max(each.low, 0)
        want(each.values.expr, low, each.high if each.high <= _WIDEST_EXAMPLES else low + _FEW)
    for var, call in reversed(list(bindings.items())):
        if var in wanted and isinstance(call, tvm.ir.Call):
            for operand, limits in _operand_ranges(call, *wanted[var]):
                want(operand, limits[0], max(limits[1], limits[0] + 1))
    return wanted


def _operand_ranges(call: Any, low: int, high: int) -> list[tuple[Any, Range]]:
    op, args = op_name(call), list(call.args)
    if op == "call_tir" and args[0].name_hint.startswith("cumsum"):
        op, args = "cumsum", list(args[1].fields)
    if op in ("add", "subtract", "multiply"):
        constants = [isinstance(each, tvm.ir.GenericConst) for each in args]
        if not any(constants):
            if op == "subtract":
                return [(args[0], (high // 2, high)), (args[1], (0, high // 2 - low + 1))]
            top = isqrt(max(high - 1, 0)) + 1 if op == "multiply" else (high + 1) // 2
            return [(each, (min(low, 1), top)) for each in args]
        values = args[constants.index(True)].value.numpy()
        operand, least, most = args[constants[0]], int(values.min()), int(values.max())
        if op == "multiply":
            return [(operand, (min(low, 1), (high - 1) // max(most, 1) + 1))]
        if op == "add":
            return [(operand, (low - least if low > least or high <= most else 0, high - most))]
        if constants[0]:
            return [(operand, (max(most - high + 1, 0), least - low + 1))]
        return [(operand, (low + most, high + least))]
    if op in ("sum", "cumsum"):
        return [(args[0], (0, high // prod(map(int, args[0].ty.shape)) + 1))]
    if op == "concat":
        args = list(args[0].fields)
    return [(each, (low, high)) for each in (args[:1] if op == "take" else args)]

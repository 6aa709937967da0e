"""How each requirement on indices is enforced, and which input values would meet them all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from math import isqrt, prod
from typing import Any

import numpy as np
import tvm

from fusetune.core.region import are_fixed
from fusetune.core.signature import TensorSpec
from fusetune.core.size import least, most
from fusetune.frontends.algebra.live import op_name
from fusetune.frontends.algebra.tensor import Requirement
from fusetune.operators.calls import shape_of
from fusetune.operators.tables import table_of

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
        limits = {(each.low, each.high) for each in own}
        if not are_fixed(*spec.shape, *(end for pair in limits for end in pair)):
            common = (
                limits.pop() if len(limits) == 1 and any(map(_has_all, own, repeat(spec))) else None
            )
        else:
            common = _common_range(spec, own)
        specs[number] = replace(spec, index_range=common)
        left += [] if common else own
    return specs, left


def _has_all(requirement: Requirement, spec: TensorSpec) -> bool:
    assert requirement.values.origin is not None
    at = requirement.values.origin[1]
    return at is None or len(np.unique(at)) == prod(spec.shape)


def _common_range(spec: TensorSpec, requirements: Sequence[Requirement]) -> Range | None:
    lows, highs = np.full(prod(spec.shape), -np.inf), np.full(prod(spec.shape), np.inf)
    for each in requirements:
        assert each.values.origin is not None
        at = each.values.origin[1]
        lows[at], highs[at] = np.maximum(lows[at], each.low), np.minimum(highs[at], each.high)
    is_common = lows.min() == lows.max() and highs.min() == highs.max()
    return (int(lows[0]), int(highs[0])) if is_common else None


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
        low, high = max(most(each.low), 0), least(each.high)
        want(each.values.expr, low, high if high <= _WIDEST_EXAMPLES else low + _FEW)
    for var, call in reversed(list(bindings.items())):
        if var in wanted and isinstance(call, tvm.ir.Call):
            for operand, limits in _operand_ranges(call, bindings, *wanted[var]):
                want(operand, limits[0], max(limits[1], limits[0] + 1))
    return wanted


def _operand_ranges(
    call: Any, bindings: Mapping[Any, Any], low: int, high: int
) -> list[tuple[Any, Range]]:
    op, args = op_name(call), list(call.args)
    if op == "call_tir" and args[0].name_hint.startswith("cumsum"):
        op, args = "cumsum", list(args[1].fields)
    if op in ("add", "subtract", "multiply"):
        tables = [table_of(each, bindings.get) for each in args]
        constants = [each is not None for each in tables]
        if not any(constants):
            if op == "subtract":
                return [(args[0], (high // 2, high)), (args[1], (0, high // 2 - low + 1))]
            top = isqrt(max(high - 1, 0)) + 1 if op == "multiply" else (high + 1) // 2
            return [(each, (min(low, 1), top)) for each in args]
        values = next(each.values for each in tables if each)
        operand, lowest, highest = args[constants[0]], int(values.min()), int(values.max())
        if op == "multiply":
            return [(operand, (min(low, 1), (high - 1) // max(highest, 1) + 1))]
        if op == "add":
            return [
                (operand, (low - lowest if low > lowest or high <= highest else 0, high - highest))
            ]
        if constants[0]:
            return [(operand, (max(highest - high + 1, 0), lowest - low + 1))]
        return [(operand, (low + highest, high + lowest))]
    if op in ("sum", "cumsum"):
        return [(args[0], (min(low, 1), high // most(prod(shape_of(args[0]))) + 1))]
    if op == "concat":
        args = list(args[0].fields)
    return [(each, (low, high)) for each in (args[:1] if op == "take" else args)]

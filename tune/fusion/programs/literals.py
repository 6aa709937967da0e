"""Writes into a program the constants that a formula gives: one number, or runs of even steps."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.programs.arithmetic import apply, cast, linear, number, select
from fusetune.core.programs.stages import Stages
from fusetune.core.programs.values import Value

Formula = tuple[tuple[int, Any, int], ...]
"""For each run: where it starts, its first element, as text if it is a float, and its step."""
_MOST_RUNS, _FEW = 3, 32
"""A roll has two runs, and a mirrored border three. Any few numbers would pass for runs."""


def formula_of(constant: Array) -> Formula | None:
    flat = constant.reshape(-1)
    if not flat.size or flat.dtype.kind not in "fiub":
        return None
    if flat.dtype.kind == "f":
        # By their bits, since 0 and -0 are equal.
        bits = flat.view(f"u{flat.itemsize}")
        is_even = bits[0] == bits[-1] and (bits == bits[0]).all()
        return ((0, repr(float(flat[0])), 0),) if is_even else None
    steps, runs, start = np.diff(flat.astype(np.int64)), list[tuple[int, Any, int]](), 0
    while start < flat.size and len(runs) < (_MOST_RUNS if flat.size > _FEW else 1):
        step = int(steps[start]) if start < steps.size else 0
        runs.append((start, int(flat[start]), step))
        start += 1 + int(np.argmin(np.append(steps[start:] == step, False)))
    return tuple(runs) if start == flat.size else None


def _element(formula: Formula, position: Value) -> Value:
    values = [linear([(position, step)], first - start * step) for start, first, step in formula]
    result = values[-1]
    for (start, _, _), value in zip(formula[:0:-1], values[-2::-1], strict=True):
        result = select(apply("less", position, start), value, result)
    return result


@lru_cache(1024)
def with_literals(stages: Stages, formulas: tuple[Formula | None, ...]) -> Stages:
    """`formulas` has one for each input that is such a constant."""

    def change(value: Value, args: tuple[Value, ...]) -> Value | None:
        if value.op != "load" or not (own := dict(enumerate(formulas)).get(value.detail)):
            return None
        if value.is_float:
            return select(args[0], number(float(own[0][1]), value.dtype), 0)
        return select(args[0], cast(_element(own, args[1]), value.dtype), 0)

    return tuple(each.rewritten(change) for each in stages)

"""Writes into a program the constants that a formula gives: one number, or even steps."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.programs.arithmetic import cast, linear, number, select
from fusetune.core.programs.stages import Stages
from fusetune.core.programs.values import Value

Formula = tuple[Any, int]
"""The first element, as text if it is a float, and the step to each next one."""


def formula_of(constant: Array) -> Formula | None:
    flat = constant.reshape(-1)
    if not flat.size or flat.dtype.kind not in "fiub":
        return None
    if flat.dtype.kind == "f":
        # By their bits, since 0 and -0 are equal.
        bits = flat.view(f"u{flat.itemsize}")
        return (
            (repr(float(flat[0])), 0) if bits[0] == bits[-1] and (bits == bits[0]).all() else None
        )
    steps = np.diff(flat.astype(np.int64))
    return (
        (int(flat[0]), int(steps[0]) if steps.size else 0) if (steps == steps[:1]).all() else None
    )


@lru_cache(1024)
def with_literals(stages: Stages, formulas: tuple[Formula | None, ...]) -> Stages:
    """`formulas` has one for each input that is such a constant."""

    def change(value: Value, args: tuple[Value, ...]) -> Value | None:
        if (
            value.op != "load"
            or not (own := formulas[value.detail : value.detail + 1])
            or not own[0]
        ):
            return None
        first, step = own[0]
        if value.is_float:
            return select(args[0], number(float(first), value.dtype), 0)
        return select(args[0], cast(linear([(args[1], step)], first), value.dtype), 0)

    return tuple(each.rewritten(change) for each in stages)

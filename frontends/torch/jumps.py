"""The operators whose result can jump when an operand is rounded. See algebra/halves.py."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fusetune.frontends.torch.converters.operators import names_of

_JUMPS = {
    *("sign", "sgn", "copysign", "angle", "floor", "ceil", "round", "trunc", "frac", "frexp"),
    *("remainder", "fmod", "floor_divide", "div.Tensor_mode", "div.Scalar_mode"),
    *("max.dim", "min.dim", "sort", "topk", "kthvalue", "median.dim", "nanmedian.dim", "mode"),
    *("cummax", "cummin", "histc", "fmax", "fmin", "view.dtype", "_local_scalar_dense"),
}
_ROUND_NUMBERS = {"add", "sub", "pow", "remainder", "fmod"}
_CLAMPS = {"clamp", "hardtanh", "minimum", "maximum"}
_HUGE = 2.0**13
"""A bound beyond this, within a factor of 8 of float16's largest number, is an overflow guard."""


def can_jump(node: fx.Node) -> bool:
    """So can every operator that makes integers or truth values of floats, such as a cast."""
    result = node.meta.get("val")
    is_discrete = isinstance(result, torch.Tensor) and not result.is_floating_point()
    return is_discrete or not _JUMPS.isdisjoint(names_of(node.target))


def watched_for_overflow(calls: Sequence[fx.Node]) -> set[fx.Node]:
    """Return all that leads to an overflow guard: an infinity survives a sum or a product too."""
    watched: set[fx.Node] = set()
    for node in reversed(calls):
        if node in watched or _is_a_guard(node):
            watched.update(node.all_input_nodes)
    # bfloat16 has the range of float32.
    return {n for n in watched if getattr(n.meta.get("val"), "dtype", None) == torch.float16}


def _is_a_guard(node: fx.Node) -> bool:
    name = (names_of(node.target) or ("",))[-1]
    numbers = [abs(each) for each in node.args if isinstance(each, int | float)]
    if name in _CLAMPS:
        return any(_HUGE <= each < math.inf for each in numbers)
    is_with_itself = len(node.args) == 2 and node.args[0] is node.args[1]
    is_a_test = name in ("eq", "ne", "lt", "le", "gt", "ge")
    return name in ("isinf", "isnan") or (
        is_a_test and (is_with_itself or any(each >= _HUGE for each in numbers))
    )


def with_rounded_numbers(node: fx.Node, args: Sequence[Any]) -> list[Any]:
    """Some operators give a plain number the type of the tensor beside it, and others do not."""
    if _ROUND_NUMBERS.isdisjoint(names_of(node.target)):
        return list(args)
    dtypes = {getattr(each.meta.get("val"), "dtype", None) for each in node.all_input_nodes}
    if dtypes not in ({torch.float16}, {torch.bfloat16}):
        return list(args)
    (dtype,) = dtypes
    return [
        torch.tensor(value, dtype=dtype).item() if i < 2 and type(value) in (int, float) else value
        for i, value in enumerate(args)
    ]

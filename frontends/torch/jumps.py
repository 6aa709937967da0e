"""The operators whose result can jump when an operand is rounded. See algebra/halves.py."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

_JUMPS = {
    *("eq", "ne", "lt", "le", "gt", "ge", "isinf", "isnan", "isfinite", "sign", "signbit"),
    *("floor", "ceil", "round", "trunc", "frac", "remainder", "fmod", "floor_divide"),
    *("div.Tensor_mode", "div.Scalar_mode", "max.dim", "min.dim", "sort", "topk"),
}


def can_jump(node: fx.Node) -> bool:
    """So can every operator that makes integers or truth values of floats, such as a cast."""
    name, result = getattr(node.target, "__name__", ""), node.meta.get("val")
    is_discrete = isinstance(result, torch.Tensor) and not result.is_floating_point()
    return is_discrete or name in _JUMPS or name.partition(".")[0] in _JUMPS


def with_rounded_numbers(node: fx.Node, args: Sequence[Any]) -> list[Any]:
    """torch gives a plain number the type of the tensor beside it, so that `x == 0.1` can hold."""
    dtypes = {getattr(each.meta.get("val"), "dtype", None) for each in node.all_input_nodes}
    schema = getattr(node.target, "_schema", None)
    if schema is None or dtypes not in ({torch.float16}, {torch.bfloat16}):
        return list(args)
    (dtype,) = dtypes
    return [
        torch.tensor(value, dtype=dtype).item()
        if parameter.name == "other" and type(value) in (int, float)
        else value
        for value, parameter in zip(args, schema.arguments, strict=False)
    ]

"""A converter is a function whose parameters are exactly what it honours of an operator.

It reads with `known` and `integers` those that a module needs at build time.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.region import current
from fusetune.frontends.algebra.tensor import Tensor
from fusetune.frontends.algebra.terms import terms_of_sizes
from fusetune.tir.sizes import table

Converter = Callable[..., Any]

_signature = cache(inspect.signature)


def convert(
    converter: Converter, operands: Sequence[Any], attributes: Mapping[str, Any], node: Any = None
) -> Any:
    """Call `converter`, and refuse by name an attribute that it has no parameter for.

    One with a parameter `node` gets that too: the frontend's facts about this use of the operator.
    One that takes any keyword must pass those on to `convert`.
    """
    signature = _signature(converter)
    passes_on = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    for name in attributes:
        if name == "node" or not (passes_on or name in signature.parameters):
            raise ValueError(f"its attribute {name!r} is not supported")
    context = {"node": node} if "node" in signature.parameters else {}
    try:
        signature.bind(*operands, **attributes, **context)
    except TypeError as error:
        raise ValueError(f"its operands and attributes do not fit it: {error}") from error
    return converter(*operands, **attributes, **context)


def known(value: Any, what: str) -> Array:
    """Return the values of an operand or an attribute that has to be known at build time."""
    if not isinstance(value, Tensor):
        return np.asarray(value)
    if value.array is None and (own := terms_of_sizes(value.expr)):
        tables = list(map(table, own))
        for each in tables:
            current().only(each, f"its {what}")
        return np.array([each.flat[0] for each in tables], value.dtype).reshape(value.shape)
    if value.array is None:
        raise ValueError(
            f"its {what} depends on the values of the inputs, and a module needs it to be fixed; "
            "make it a constant"
        )
    return value.array


def integers(value: Any, what: str) -> list[int]:
    """Like `known`, but any of them may be a Size."""
    x = value if isinstance(value, Tensor) else Tensor(value)
    return x.formulas or list(map(int, known(x, what).flat))


def integer(value: Any, what: str) -> int:
    if len(values := integers(value, what)) != 1:
        raise ValueError(f"its {what} must be one number, not {len(values)}")
    return values[0]

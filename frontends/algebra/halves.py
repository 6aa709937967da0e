"""Rounds like a source in float16 or bfloat16 where it matters, though all is computed in float32.

Extra precision is harmless until an operator can jump: a comparison, `isinf`, a remainder, a cast
to an integer. A frontend notes which results its source stores in half precision, and what such
operators read. Each of those results is then rounded, if only elementwise operators and views lie
between it and a jump.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tvm

from fusetune.frontends.algebra.live import ELEMENTWISE, op_name
from fusetune.frontends.algebra.tensor import Tensor
from fusetune.frontends.algebra.trace import CURRENT
from fusetune.operators.plain_calls import flat_arguments

HALVES = ("float16", "bfloat16")
_PASSING_ON = ELEMENTWISE | {"reshape", "permute_dims", "strided_slice", "concat", "take", "pad"}


def stored_as(x: Tensor, dtype: str) -> Tensor:
    """Note the type in which the source keeps a result. What is known is rounded at once."""
    if dtype not in HALVES or x.dtype != "float32":
        return x
    if not x.is_of_inputs:
        return x.astype(dtype).astype("float32")
    # An operator that changes nothing passes on a value that is exact already, or is noted.
    CURRENT.get().halves.setdefault(x.expr, dtype)
    return x


def read_by_a_jump(operands: Iterable[Any]) -> None:
    variable = (each for each in operands if isinstance(each, Tensor) and each.array is None)
    CURRENT.get().jumps.update(each.expr for each in variable)


def round_before_jumps() -> None:
    """Rewrite the current trace, once it is complete."""
    trace = CURRENT.get()
    if not trace.halves:
        return
    exposed, bindings = set(trace.jumps), list(trace.bindings.items())
    for var, call in reversed(bindings):
        if var in exposed and op_name(call) in _PASSING_ON:
            exposed.update(each for each in flat_arguments(call) if isinstance(each, tvm.ir.Var))
    trace.bindings.clear()
    for var, call in bindings:
        if var in exposed and var in trace.halves:
            rounded = Tensor(trace.bind(call)).astype(trace.halves[var]).astype("float32")
            call = trace.bindings.pop(rounded.expr)
        trace.bindings[var] = call

"""Padding by one kernel, where its widths or its table of sources would follow the sizes."""

from __future__ import annotations

from typing import Any

from tvm import te, tirx

from fusetune.core.region import is_within
from fusetune.frontends.algebra.tensor import Tensor, emit_kernel
from fusetune.tir.sizes import formula, variable


def bordered(x: Tensor, axis: int, before: int, after: int, mode: str, value: Tensor) -> Tensor:
    """Pad one axis, by widths that may be 0. The modes are NumPy's."""
    operands = [x, value] if mode == "constant" else [x]
    return emit_kernel(
        "border", _bordered, *operands, axis=axis, before=before, after=after, mode=mode
    )


def _bordered(x: Any, *value: Any, axis: int, before: int, after: int, mode: str) -> Any:
    length = formula(x.shape[axis])

    def element(*i: Any) -> Any:
        at, last = i[axis] - variable(before), variable(length - 1)
        if mode == "wrap":
            rest = tirx.truncmod(at, variable(length))
            place = tirx.Select(rest < 0, rest + variable(length), rest)
        elif mode == "reflect":
            place = tirx.max(at, -at)
            if not (is_within(before, 0, length) and is_within(after, 0, length)):
                place = tirx.truncmod(place, tirx.max(last * 2, variable(1)))
            place = tirx.min(place, last * 2 - place)
        else:
            place = tirx.min(tirx.max(at, variable(0)), last)
        found = x(*i[:axis], place, *i[axis + 1 :])
        return tirx.Select(tirx.all(at >= 0, at <= last), found, value[0]()) if value else found

    shape = [*x.shape[:axis], variable(before + length + after), *x.shape[axis + 1 :]]
    return te.compute(shape, element)

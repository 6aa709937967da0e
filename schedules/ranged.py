"""A kernel that takes its sizes from the call. Its function has them as its last arguments."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from fusetune.core.size import LIVE, Range, live
from fusetune.core.workload import Workload
from fusetune.schedules.from_body import FromBody
from fusetune.schedules.generic_blocks import USUAL_SIZES
from fusetune.schedules.template import Schedule, Template
from fusetune.tir.search import nodes
from fusetune.tir.sizes import substituted
from fusetune.tir.statements import Expr

_ARITHMETIC = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
}


@dataclass(frozen=True)
class RangedFunction:
    """`buffers` has the shape, in formulas, and the dtype of each argument before the sizes."""

    template: Template[Any]
    function: tirx.PrimFunc
    buffers: tuple[tuple[tuple[int, ...], str], ...]


@contextmanager
def sized(ranges: Sequence[Range], dtype: str) -> Iterator[list[Expr]]:
    """Give a variable for each range. Until the end, a Size becomes TIR of those."""
    variables = {each.name: tirx.Var(f"size{i}", dtype) for i, each in enumerate(ranges)}
    token = LIVE.set(variables)
    try:
        yield list(variables.values())
    finally:
        LIVE.reset(token)


def taking_sizes(function: tirx.PrimFunc, ranges: Sequence[Range]) -> tirx.PrimFunc:
    """Have a function compute the variables of its sizes from an argument for each range."""
    with sized(ranges, "int64") as variables:
        return with_sizes(substituted(function, live), variables)


def with_sizes(function: tirx.PrimFunc, variables: Sequence[Expr]) -> tirx.PrimFunc:
    function = tirx.PrimFunc([*function.params, *variables], function.body, attrs=function.attrs)
    hidden = {each: _with_hidden_length(each) for each in function.params if _subtracts(each)}
    return tvm_ffi.structural_map(function, (tvm.ir.Var, lambda var: hidden.get(var, var)))


def _subtracts(param: Expr) -> bool:
    lengths = getattr(param.ty, "shape", ())
    return any(int(each) < 0 for length in lengths for each in nodes(length, tirx.IntImm))


def _with_hidden_length(buffer: Expr) -> Expr:
    """From a buffer of a × n − b elements TVM concludes that n is at least b, and drops checks."""
    shape = [tirx.Max(each, tirx.const(0, each.ty.dtype)) for each in buffer.ty.shape]
    return tirx.decl_buffer(shape, buffer.ty.dtype, buffer.name, layout=None)


def emit_over(
    schedule: Schedule,
    workload: Workload,
    body: tirx.PrimFunc | None,
    tuned: Mapping[Range, int],
) -> RangedFunction:
    """Write `schedule`, which was chosen at the `tuned` sizes, for a `workload` with formulas.

    A generic workload's `body` has its maps already, and takes the sizes.
    """
    ranges = list(tuned)
    if body is None or not isinstance(schedule.template, FromBody):
        template = schedule.template.over_ranges(workload)
        with sized(ranges, template.device.index_dtype) as variables:
            function = with_sizes(_truncating(template.emit(schedule.knobs)), variables)
    else:
        body = body.with_attr(USUAL_SIZES, list(tuned.values()))
        template = schedule.template.over_ranges(workload, body)
        function = template.emit(schedule.knobs).without_attr(USUAL_SIZES)
    count = len(function.params) - len(ranges)
    sizes = {v: each.size for v, each in zip(function.params[count:], ranges, strict=True)}
    buffers = (
        (tuple(_formula(each, sizes) for each in param.ty.shape), str(param.ty.dtype))
        for param in function.params[:count]
    )
    return RangedFunction(template, function, tuple(buffers))


def _truncating(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """A template divides by a length only what is not negative. TVM cannot tell, and would correct
    for the sign, by code that its own later passes break.
    """

    def plain(division: Expr) -> Expr:
        if isinstance(division.b, tirx.IntImm):
            return division
        kind = tirx.Div if isinstance(division, tirx.FloorDiv) else tirx.Mod
        return kind(division.a, division.b)

    divisions = tirx.FloorDiv, tirx.FloorMod
    return function.with_body(tvm_ffi.structural_map(function.body, (divisions, plain)))


def _formula(value: Expr, sizes: dict[Expr, Any]) -> Any:
    """Undo `live`."""
    if isinstance(value, tirx.IntImm):
        return int(value)
    if isinstance(value, tirx.Cast):
        return _formula(value.value, sizes)
    if isinstance(value, tirx.Max):
        return _formula(value.a, sizes)
    if type(value) in _ARITHMETIC:
        return _ARITHMETIC[type(value)](_formula(value.a, sizes), _formula(value.b, sizes))
    return sizes[value]

"""Takes the long sums of a scheduled generic function in blocks, as `long_sums.py` describes."""

from __future__ import annotations

from tvm import tirx

from fusetune.schedules.long_sums import ROW_CHAIN, rounded_away
from fusetune.tir.statements import Expr
from fusetune.tir.sum_blocks import Statement, Sum, assign, rewrite_sums


def with_long_sums(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """The loops stay as they were scheduled, and each step asks whether it ends a block."""
    return rewrite_sums(function, ROW_CHAIN, _carrying)


def _carrying(found: Sum) -> tuple[Statement, list[Statement]]:
    """`before` is in memory, since TVM miscompiles vectorised statements that pass values on."""
    recent, dtype = found.result, str(found.result.ty.dtype)
    before, total = found.new_cell(dtype), found.new_cell(dtype)
    step: Expr = 0
    for axis in found.axes:
        step = step * axis.dom.extent + (axis.var - axis.dom.min)
    carry = [
        assign(before, total),
        assign(total, before + recent),
        assign(recent, rounded_away(recent, before, total)),
    ]
    is_last = (tirx.EQ(axis.var, axis.dom.min + axis.dom.extent - 1) for axis in found.axes)
    return assign(total, tirx.const(0, dtype)), [
        assign(recent, recent + found.term),
        tirx.IfThenElse(step % ROW_CHAIN >= ROW_CHAIN - 1, tirx.SeqStmt(carry), None),
        tirx.IfThenElse(tirx.all(*is_last), assign(recent, total + recent), None),
    ]

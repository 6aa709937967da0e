"""A program as plain loops, one point at a time. Schedules are verified against this.

Sums are taken in float64, and functions come from the C library.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from tvm import tirx
from tvm.tirx.script import builder as tir

from fusetune.core.arrays import stored_dtype
from fusetune.core.programs.arithmetic import TRUE
from fusetune.core.programs.stages import Stage, points, temporaries_of, writers
from fusetune.core.programs.values import REDUCTIONS, SCANNED, SPATIAL, Value, in_order
from fusetune.core.scalars import PRIMITIVES
from fusetune.core.workload import Workload
from fusetune.schedules.programs import scalars
from fusetune.schedules.programs.scalars import LIBRARY
from fusetune.schedules.programs.totals import Total, totals_of
from fusetune.tir.statements import (
    Buffer,
    Expr,
    define,
    integer,
    keep,
    parameter,
    registers,
    serial,
    when,
)
from fusetune.tir.vectors import number

_ROUNDING = 2e-5


def may_jump(value: Value) -> bool:
    """Tell whether another rounding of what it reads could change its result by much."""
    if value.op in PRIMITIVES:
        jumps = PRIMITIVES[value.op].jumps
    else:
        rounds = value.op == "cast" and value.dtype not in ("float32", "float64")
        jumps = rounds or value.op in ("argmax", "argmin", "reinterpret")
    return jumps and any(each.is_float for each in value.args)


def plain_loops(workload: Workload) -> tirx.PrimFunc:
    """After the inputs and outputs, it takes a float32 that is -1, 0 or 1.

    Where an inexact value decides a jump, it is moved that way by what rounding could do.
    """
    stages = workload.family.program()

    def body() -> None:
        tensors = (*workload.inputs, *workload.outputs)
        buffers = dict(
            enumerate(parameter(each.size, stored_dtype(each.dtype)) for each in tensors)
        )
        direction, shapes = parameter(1)[0], {}
        for buffer in temporaries_of(stages):
            writer = writers(stages)[buffer]
            dtype = next(each.dtype for each in writer.stores if each.detail == buffer)
            buffers[buffer] = tir.alloc_buffer([integer(points(writer.kept))], dtype, layout=None)
            shapes[buffer] = [each.extent for each in writer.kept]
        for stage in stages:
            _Nest(stage, buffers, shapes, direction).write()

    return define(body)


class _Nest:
    def __init__(
        self, stage: Stage, buffers: dict[int, Buffer], shapes: dict[int, list[int]], way: Expr
    ) -> None:
        self._stage, self._buffers, self._shapes, self._way = stage, buffers, shapes, way
        self._axes: dict[Value, Expr] = {}

    def write(self) -> None:
        stage, totals = self._stage, totals_of(self._stage, widely=True)
        with self._loops(stage.of_kind(SPATIAL)):
            cells = {old: registers(1, old.dtype) for each in totals for old in each.olds}
            for each in totals:
                for old, start in zip(each.olds, self._values(each.starts, {}), strict=True):
                    tir.buffer_store(cells[old], start, [0])
            with self._loops(stage.inner):
                olds = {old: keep(cell[0]) for old, cell in cells.items()}
                for each in totals:
                    for old, new in zip(each.olds, self._values(each.steps, olds), strict=True):
                        tir.buffer_store(cells[old], new, [0])
                if stage.of_kind(SCANNED):
                    self._store(totals, cells)
            if not stage.of_kind(SCANNED):
                self._store(totals, cells)

    def _loops(self, axes: list[Value]) -> ExitStack:
        nest = ExitStack()
        self._axes |= {each: nest.enter_context(serial(each.extent)) for each in axes}
        return nest

    def _store(self, totals: list[Total], cells: dict[Value, Buffer]) -> None:
        known = {
            result: keep(cells[each.olds[result.detail]][0].astype(result.dtype))
            for each in totals
            for result in each.results
        }
        for store in self._stage.stores:
            condition, value, *indices = self._values(store.args, known)
            with when(condition):
                tir.buffer_store(self._buffers[store.detail], value, [self._flat(store, indices)])

    def _flat(self, access: Value, indices: list[Expr]) -> Expr:
        if access.detail not in self._shapes:
            return indices[0]
        position = integer(0)
        for index, extent in zip(indices, self._shapes[access.detail], strict=True):
            position = position * extent + index
        return position

    def _values(self, wanted: Sequence[Value], given: dict[Value, Expr]) -> list[Expr]:
        known = self._axes | given
        for value in in_order(wanted, REDUCTIONS):
            if value not in known:
                known[value] = keep(self._value(value, [known[each] for each in value.args]))
        return [known[each] for each in wanted]

    def _value(self, value: Value, args: list[Expr]) -> Expr:
        if value.op == "number":
            return scalars.constant(value)
        if value.op == "linear":
            terms = zip(args, value.detail, strict=False)
            return sum((each * integer(n) for each, n in terms), integer(value.detail[-1]))
        if value.op == "load":
            read = self._buffers[value.detail][self._flat(value, args[1:])]
            zero = tirx.const(0, value.dtype)
            return read if value.condition is TRUE else tirx.if_then_else(args[0], read, zero)
        if may_jump(value) and not all(map(self._is_exact, value.args)):
            args[0] = self._moved(args[0])
        return scalars.apply(value, args, LIBRARY)

    def _moved(self, x: Expr) -> Expr:
        size = tirx.min(tirx.abs(x) + number(1, x), number(1e30, x))
        moved = x + size * (self._way * _ROUNDING).astype(x.ty.dtype)
        return keep(tirx.Select(tirx.EQ(self._way, 0.0), x, moved))

    def _is_exact(self, value: Value) -> bool:
        """Tell whether every schedule computes the very same bits."""
        return not any(
            each.op in ("sum", "prod", *LIBRARY)
            or (each.op == "load" and each.detail in self._shapes)
            for each in in_order([value])
        )

"""Reads from a scheduled function how its work is shared out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from fusetune.schedules.cuda.launches import Statement, described, holds, is_launch
from fusetune.tir.statements import Index


def grids_of(function: tirx.PrimFunc, sizes: Sequence[int] = ()) -> tuple[tuple[int, int], ...]:
    """Return the blocks and the threads of each launch. A CPU's tasks are blocks of one thread.

    `sizes` are the values of its last arguments.
    """
    variables = list(function.params)[len(function.params) - len(sizes) :]
    known = {v: tirx.IntImm(v.ty.dtype, n) for v, n in zip(variables, sizes, strict=True)}

    def number(extent: Index) -> int:
        """An extent that depends on a tensor's values counts as 1."""
        if not isinstance(extent, int | tirx.IntImm):
            extent = tvm_ffi.structural_map(extent, (tvm.ir.Var, lambda v: known.get(v, v)))
            extent = tvm.sym.Analyzer().simplify(extent)
        return int(extent) if isinstance(extent, int | tirx.IntImm) else 1

    return tuple((number(blocks), number(threads)) for blocks, threads in _extents(function.body))


def _extents(statement: Statement) -> Iterator[tuple[Index, Index]]:
    if isinstance(statement, tirx.SeqStmt):
        for each in statement.seq:
            yield from _extents(each)
    elif isinstance(statement, s_tir.SBlockRealize):
        yield from _extents(statement.block.body)
    elif isinstance(statement, tirx.AttrStmt) and not is_launch(statement):
        yield from _extents(statement.body)
    elif isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.PARALLEL:
        yield statement.extent, 1
    elif holds(statement, tirx.Stmt, is_launch):
        launch = described(statement)
        yield launch.blocks, launch.threads
    elif holds(statement, tirx.BufferStore, lambda _: True):
        yield 1, 1

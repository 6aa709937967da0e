"""Puts the statements of a function that no thread runs yet into launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from fusetune.schedules.cuda.threads import CLUSTER_AXIS
from fusetune.schedules.template import Launch
from fusetune.tir.search import nodes
from fusetune.tir.statements import Expr, Index, ceil_div

Statement = Any


def holds(statement: Statement, kind: type, test: Callable[[Statement], bool]) -> bool:
    return any(map(test, nodes(statement, kind)))


def is_launch(statement: Statement) -> bool:
    if isinstance(statement, tirx.AttrStmt):
        return bool(statement.attr_key == "thread_extent")
    return isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.THREAD_BINDING


def _plain(extent: Expr) -> Index:
    return int(extent) if isinstance(extent, tirx.IntImm) else extent


def described(nest: Statement) -> Launch:
    """Read the blocks and the threads of a statement that holds a launch."""
    extents = {}
    for each in filter(is_launch, nodes(nest, tirx.Stmt)):
        is_loop = isinstance(each, tirx.For)
        axis, extent = (each.thread_binding, each.extent) if is_loop else (each.node, each.value)
        extents[str(axis.thread_tag)] = _plain(extent)
    extents.pop(CLUSTER_AXIS, None)
    threads = prod(extents.pop(tag) for tag in list(extents) if tag.startswith("threadIdx"))
    return Launch(tuple(extents.values()), threads)


class Launches:
    """Each outermost parallel loop becomes a launch, and any other statement gets one thread.

    `found` holds the launches so far. A nest that had its own counts as one. `sizes` are
    the arguments on which a launch's extent may depend.
    """

    def __init__(self, threads: int, sizes: Sequence[Expr] = ()) -> None:
        self._threads, self._sizes = threads, set(sizes)
        self.found: list[Launch] = []

    def bind(self, statement: Statement) -> Statement:
        """Go down through whatever only encloses statements, and launch each that stores."""
        if isinstance(statement, tirx.SeqStmt):
            return tirx.SeqStmt([self.bind(each) for each in statement.seq])
        if isinstance(statement, s_tir.SBlockRealize) and not statement.block.iter_vars:
            return self._inside_block(statement)
        if isinstance(statement, tirx.AttrStmt) and not is_launch(statement):
            body = self.bind(statement.body)
            return tirx.AttrStmt(statement.node, statement.attr_key, statement.value, body)
        if holds(statement, tirx.Stmt, is_launch):
            self.found.append(described(statement))
            return statement
        if not holds(statement, tirx.BufferStore, lambda _: True):
            return statement
        is_parallel = isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.PARALLEL
        if not is_parallel or not self._is_known_at_launch(statement.extent):
            return self._launch(1, lambda _: statement)
        variable, start = statement.loop_var, statement.min
        return self._launch(
            _plain(statement.extent),
            lambda number: tirx.SeqStmt(
                [tirx.Bind(variable, (start + number).astype(variable.ty.dtype)), statement.body]
            ),
        )

    def _is_known_at_launch(self, extent: Expr) -> bool:
        return not holds(extent, tvm.ir.Var, lambda var: var not in self._sizes)

    def _inside_block(self, realize: Statement) -> Statement:
        block = realize.block
        bound = s_tir.SBlock(
            block.iter_vars,
            block.reads,
            block.writes,
            block.name_hint,
            self.bind(block.body),
            block.init,
            block.alloc_buffers,
            block.match_buffers,
            block.annotations,
        )
        return s_tir.SBlockRealize(realize.iter_values, realize.predicate, bound)

    def _launch(self, count: Index, body: Callable[[Expr], Statement]) -> Statement:
        if isinstance(count, int):
            threads = max(1, min(count, self._threads))
            blocks = max(1, ceil_div(count, threads))
        else:
            count, threads = count.astype("int32"), self._threads
            blocks = tirx.max(1, ceil_div(count, threads))
        block, thread = (tirx.Var(name, "int32") for name in ("block", "thread"))
        number = block * threads + thread
        statement = tirx.IfThenElse(number < count, _serialised(body(number)), None)
        for variable, tag, extent in (
            (thread, "threadIdx.x", threads),
            (block, "blockIdx.x", blocks),
        ):
            axis = tirx.IterVar(None, variable, tirx.IterVar.ThreadIndex, tag)
            statement = tirx.For(variable, 0, extent, tirx.ForKind.THREAD_BINDING, statement, axis)
        self.found.append(described(statement))
        return statement


def _serialised(statement: Statement) -> Statement:
    """Inside a thread, a parallel loop is a plain one."""

    def plain(loop: Statement) -> Statement:
        if loop.kind != tirx.ForKind.PARALLEL:
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    return tvm_ffi.structural_map(statement, (tirx.For, plain))

"""Makes it an error for a user's TIR to leave a buffer by an index that it read from memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import tvm
from tvm import tirx

from fusetune.core.size import least
from fusetune.frontends.algebra.indexing import require
from fusetune.frontends.tvmscript.nests import Nest
from fusetune.frontends.tvmscript.statements import Expr, OpaqueError, fixed, loads
from fusetune.tir.search import branches_of, operands_of


def check_gathers(nest: Nest) -> None:
    """Only indices that follow from `nest.buffers` can be checked."""
    store = nest.store
    for buffer, indices, guards in [
        (store.buffer, store.indices, ()),
        *(each for root in (*store.indices, store.value) for each in _reads(root, ())),
    ]:
        for index, length in zip(indices, buffer.ty.shape, strict=True):
            if loads(index):
                with suppress(OpaqueError):
                    _check(nest, index, fixed(length), guards, buffer.name)


def _check(nest: Nest, index: Expr, length: int, guards: tuple[Expr, ...], name: str) -> None:
    bound = tvm.sym.Analyzer().const_int_bound(index)
    if bound.min_value < 0 or bound.max_value >= least(length):
        for guard in reversed(guards):
            index = tirx.if_then_else(guard, index, tirx.const(0, str(index.ty.dtype)))
        require(nest.computed(index), 0, length, f"the indices into {name!r}")


def _reads(expr: Expr, guards: tuple[Expr, ...]) -> Iterator[tuple[Expr, Expr, tuple[Expr, ...]]]:
    """Give each load's buffer and indices, and the conditions under which it counts."""
    if isinstance(expr, tvm.ir.TensorLoad):
        yield expr.source, expr.indices, guards
    if branches := branches_of(expr):
        test, then, otherwise = branches
        parts = [(test, ()), (then, (test,)), (otherwise, (tirx.Not(test),))]
    elif isinstance(expr, tirx.And | tirx.Or):
        parts = [(expr.a, ()), (expr.b, (expr.a if type(expr) is tirx.And else tirx.Not(expr.a),))]
    else:
        parts = [(each, ()) for each in operands_of(expr)]
    for part, more in parts:
        yield from _reads(part, (*guards, *more))

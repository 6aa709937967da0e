"""Reads a TIR function as a list of stores, each with the loops around it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from fusetune.core.region import current
from fusetune.tir.search import nodes
from fusetune.tir.sizes import formula, is_of_sizes, sizes_in

Expr = Any


class OpaqueError(Exception):
    """The function does something that whole-tensor operators do not express."""


@dataclass(frozen=True)
class Store:
    """`loops` has the extent of each variable. A store that `is_first` starts a reduction.

    `private` has, for each buffer that is allocated inside loops, the variables of those loops.
    """

    loops: Mapping[Expr, int] = field(default_factory=dict)
    private: Mapping[Expr, tuple[Expr, ...]] = field(default_factory=dict)
    is_first: bool = False
    is_name: bool = False
    buffer: Expr = None
    indices: tuple[Expr, ...] = ()
    value: Expr = None

    def place(self, buffer: Expr, indices: Any) -> tuple[tuple[Expr, ...], tuple[int, ...]]:
        """Return the indices and the shape, as if each iteration had its own private buffer."""
        outer = self.private.get(buffer, ())
        return (*outer, *indices), (*(self.loops[v] for v in outer), *map(fixed, buffer.ty.shape))


def fixed(expr: Expr) -> int:
    """Return a number that no loop changes. Over ranges, it may be a Size."""
    value = expr if sizes_in(expr) else tvm.sym.Analyzer().simplify(expr)
    if loads(value) or not is_of_sizes(value):
        raise OpaqueError
    return current().canonical(formula(value))  # type: ignore[no-any-return]


def loads(root: Any) -> list[Any]:
    return nodes(root, tvm.ir.TensorLoad)


def variables(*roots: Any) -> set[Expr]:
    return {var for root in roots for var in nodes(root, tvm.ir.Var)}


def stores(function: tirx.PrimFunc) -> list[Store]:
    """Return the stores in the program's order, with indices and values in loop variables.

    A name for something that is read from memory becomes a private buffer of one element.
    """
    return list(_stores(function.body, Store(), {}))


def _stores(statement: Any, at: Store, names: Mapping[Expr, Expr]) -> Iterator[Store]:
    def plain(expr: Expr) -> Expr:
        return tvm_ffi.structural_map(expr, (tvm.ir.Var, lambda var: names.get(var, var)))

    def holding(buffers: Any) -> Store:
        return replace(at, private={**at.private, **dict.fromkeys(buffers, tuple(at.loops))})

    def starting(reduced: set[Expr]) -> Store:
        kept = {var: extent for var, extent in at.loops.items() if var not in reduced}
        return replace(at, loops=kept, is_first=True)

    match statement:
        case tirx.SeqStmt():
            for each in statement.seq:
                if isinstance(each, tirx.AllocBuffer):
                    at = holding([each.buffer])
                elif isinstance(each, tirx.Bind) and not loads(each.value):
                    names = {**names, each.var: plain(each.value)}
                elif isinstance(each, tirx.Bind):
                    cell = tirx.decl_buffer([], each.var.ty.dtype, each.var.name)
                    at = holding([cell])
                    yield replace(at, is_name=True, buffer=cell, value=plain(each.value))
                    names = {**names, each.var: cell[()]}
                else:
                    yield from _stores(each, at, names)
        case tirx.For() if statement.step is None and fixed(statement.extent) > 0:
            var, start = statement.loop_var, fixed(statement.min)
            inner = replace(at, loops={**at.loops, var: fixed(statement.extent)})
            yield from _stores(statement.body, inner, {**names, var: var + start})
        case s_tir.SBlockRealize() if (
            fixed(statement.predicate) and not statement.block.match_buffers
        ):
            block = statement.block
            pairs = list(zip(block.iter_vars, map(plain, statement.iter_values), strict=True))
            inside = {**names, **{axis.var: v for axis, v in pairs}}
            at = holding(block.alloc_buffers)
            if block.init is not None:
                reduced = variables(*(v for axis, v in pairs if axis.iter_type == axis.CommReduce))
                yield from _stores(block.init, starting(reduced), inside)
            yield from _stores(block.body, at, inside)
        case tirx.IfThenElse() if statement.else_case is None:
            yield from _stores(
                statement.then_case, starting(_zeros(plain(statement.condition))), names
            )
        case tirx.BufferStore():
            indices, value = tuple(map(plain, statement.indices)), plain(statement.value)
            yield replace(at, buffer=statement.buffer, indices=indices, value=value)
        case _:
            raise OpaqueError


def _zeros(condition: Expr) -> set[Expr]:
    """Return the variables of a condition such as `k == 0 and r == 0`."""
    if isinstance(condition, tirx.And):
        return _zeros(condition.a) | _zeros(condition.b)
    if (
        isinstance(condition, tirx.EQ)
        and isinstance(condition.a, tvm.ir.Var)
        and not fixed(condition.b)
    ):
        return {condition.a}
    raise OpaqueError

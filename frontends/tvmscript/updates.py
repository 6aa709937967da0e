"""Buffers that a function updates, as in `C = beta * C + A @ B`. Each is an input and an output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as tir

from fusetune.frontends.tvmscript.statements import Expr, loads
from fusetune.tir.search import nodes


def _root(function: tirx.PrimFunc) -> Any:
    root = function.body.block if isinstance(function.body, s_tir.SBlockRealize) else None
    return root if root is not None and not root.iter_vars else None


def _nests(function: tirx.PrimFunc) -> list[Any]:
    body = function.body if (root := _root(function)) is None else root.body
    return list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]


def is_read_first(function: tirx.PrimFunc, buffer: Expr) -> bool:
    """Tell whether what the buffer held before the call can reach a result.

    A recurrence reads the buffer too, but other elements than it writes, and starts with a store
    that reads none.
    """
    for nest in _nests(function):
        inits = [each.init for each in nodes(nest, s_tir.SBlock) if each.init is not None]
        stores = [s for s in nodes([*inits, nest], tirx.BufferStore) if s.buffer.same_as(buffer)]
        if not stores and any(each.source.same_as(buffer) for each in loads(nest)):
            return True
        if stores:
            reads = [[x for x in loads(s.value) if x.source.same_as(buffer)] for s in stores]
            first = list(stores[0].indices)
            return all(reads) or any(
                tvm_ffi.structural_equal([*x.indices], first) for x in reads[0]
            )
    return False


def old_values(buffer: Expr) -> Expr:
    return tirx.decl_buffer(buffer.ty.shape, buffer.ty.dtype, f"{buffer.name}_before")


def with_copies(
    function: tirx.PrimFunc, params: Sequence[Expr], olds: Mapping[Expr, Expr]
) -> tirx.PrimFunc:
    """Give it these parameters, and have it start by copying each old buffer to the updated one."""
    body = tirx.SeqStmt([*(_copy(old, new) for new, old in olds.items()), *_nests(function)])
    if (root := _root(function)) is not None:
        block = s_tir.SBlock([], [], [], "root", body, alloc_buffers=root.alloc_buffers)
        body = s_tir.SBlockRealize([], True, block)
    return tirx.PrimFunc(params, body, function.ret_type, function.attrs)


def _copy(source: Expr, target: Expr) -> Any:
    shape = list(target.ty.shape)
    with IRBuilder() as builder, ExitStack() as nest:
        steps = [nest.enter_context(tir.serial(each)) for each in shape]
        nest.enter_context(tir.sblock(f"{source.name}_copy"))
        at = [tir.axis.spatial(*each) for each in zip(shape, steps, strict=True)]
        tir.reads(source[tuple(at)])
        tir.writes(target[tuple(at)])
        tir.buffer_store(target, source[tuple(at)], at)
    return builder.get()

"""Moves elementwise operators from after a concat to its inputs, where they join other kernels.

f(concat(a, b), c) becomes concat(f(a, c₁), f(b, c₂)), so the concat itself is never stored.
"""

from __future__ import annotations

from collections.abc import Sequence

from tvm import relax

from fusetune.core.arrays import BYTES
from fusetune.fusion.ir.concats import concat_axis, is_concat, pieces_of
from fusetune.fusion.ir.epilogues import is_elementwise
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.operators import calls
from fusetune.operators.calls import Call, Expr, Var, is_tensor, shape_of
from fusetune.operators.views import is_reordering
from fusetune.tir.sizes import has_known_shape

# Each piece gets its own copy of the code.
_MOST_PIECES, _MOST_DEPTH = 16, 4


def split_regions(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(rewriter: Rewriter, var: Var, call: Expr) -> Expr | None:
    if not has_known_shape(var.ty) or not is_elementwise(call):
        return None
    # Bytes are the cheaper to join, and a pool widens them as it reads.
    if calls.op_name(call) == "astype" and calls.dtype_of(call.args[0]) in BYTES:
        return None
    return _split(rewriter, call, shape_of(var), rewriter.original.sources[var], _MOST_DEPTH)


def _split(
    rewriter: Rewriter, call: Call, shape: Sequence[int], ops: Sequence[str], depth: int
) -> Var | None:
    """Return the split form of `call`, whose result has `shape`, if it reads a concat."""
    tensors = [each for each in calls.operands(call) if shape_of(each) or not calls.is_scalar(each)]
    for operand in tensors if depth else ():
        producer = rewriter.sole_producer(operand)
        if producer is None or shape_of(operand) != shape:
            continue
        if is_concat(producer) and len(pieces := pieces_of(producer)) <= _MOST_PIECES:
            axis = concat_axis(producer)
            results: list[Var] = []
            for piece, kept in pieces:
                args = [
                    piece
                    if a.same_as(operand)
                    else _part(rewriter, a, axis - len(shape), kept, depth)
                    for a in call.args
                ]
                step, named = calls.remade(call, args), () if results else ops
                inner = _split(rewriter, step, shape_of(piece), named, depth - 1)
                results.append(rewriter.emit(step, named) if inner is None else inner)
            return rewriter.emit(relax.op.concat(results, axis), rewriter.sources[operand])
        if is_reordering(producer) and len(tensors) == 1:
            source = producer.args[0]
            step = calls.remade(call, [source if a.same_as(operand) else a for a in call.args])
            if (inner := _split(rewriter, step, shape_of(source), ops, depth - 1)) is not None:
                again = calls.remade(producer, [inner, *producer.args[1:]])
                return rewriter.emit(again, rewriter.sources[operand])
    return None


def _part(rewriter: Rewriter, value: Expr, axis: int, kept: tuple[int, int], depth: int) -> Expr:
    """Return the part of an operand that goes with one piece. `axis` counts from the end."""
    if not is_tensor(value) or len(shape_of(value)) < -axis or shape_of(value)[axis] == 1:
        return value
    producer = rewriter.sole_producer(value)
    if depth and producer is not None and is_elementwise(producer):
        args = [_part(rewriter, arg, axis, kept, depth - 1) for arg in producer.args]
        ops = () if kept[0] else rewriter.sources[value]
        return rewriter.emit(calls.remade(producer, args), ops)
    return rewriter.emit(calls.sliced(value, axis + len(shape_of(value)), *kept))

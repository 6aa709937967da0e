"""Moves quantisers so that views, pools and concats work on the integers.

    quantize(max_pool(dequantize(q)))   →   max_pool(q)          if both have the same levels
    quantize(concat(a, b))              →   concat(quantize(a), quantize(b))
    mean(dequantize(q))                 →   (mean(q) - zero) × scale

Tensors of int8 that only lie between quantisers become uint8, which x86 multiplies.
"""

from __future__ import annotations

import numpy as np
from tvm import relax

from fusetune.core.arrays import BYTES
from fusetune.fusion.ir.anchors import is_plain_average, is_pool_of_bytes
from fusetune.fusion.ir.concats import is_concat
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.fusion.ir.quantizers import Levels
from fusetune.operators import calls
from fusetune.operators.calls import Call, Expr, Var, dtype_of, op_name
from fusetune.operators.views import is_view


def keep_integers(graph: Graph) -> Graph:
    return rewrite(rewrite(graph, _unsigned), _moved)


def _unsigned(rewriter: Rewriter, var: Var, call: Call) -> Expr | None:
    graph = rewriter.original
    if (levels := Levels.of(graph.bindings[var])) is None or levels.dtype != "int8":
        return None
    shifted, x = Levels(levels.scale, levels.zero + 128, "uint8"), call.args[0]
    if op_name(call) == "dequantize":
        return rewriter.emit(shifted.dequantize(x), graph.sources[var]) if _is_uint8(x) else None
    readers = [graph.producer(each) for each in graph.consumers[var]]
    if all(op_name(each) == "dequantize" and Levels.of(each) for each in readers):
        return rewriter.emit(shifted.quantize(x), graph.sources[var])
    return None


def _is_uint8(x: Expr) -> bool:
    return dtype_of(x) == "uint8"


def _moved(rewriter: Rewriter, var: Var, call: Call) -> Expr | None:
    sources = rewriter.original.sources[var]
    if op_name(call) == "quantize":
        return _earlier(rewriter, levels, call.args[0]) if (levels := Levels.of(call)) else None
    producers = [rewriter.producer(each) for each in calls.operands(call)]
    if not producers or any(op_name(each) != "dequantize" for each in producers):
        return None
    first, levels = producers[0], Levels.of(producers[0])
    integers = {x: each.args[0] for x, each in zip(calls.operands(call), producers, strict=True)}
    has_bytes = levels is not None and levels.dtype in BYTES
    if levels and has_bytes and is_plain_average(rewriter.original, call):
        return _average(rewriter, call, levels, first.args[0], sources)
    if (
        (is_view(call) and op_name(call) != "broadcast_to")
        or (has_bytes and is_pool_of_bytes(rewriter.original, call))
        or (is_concat(call) and levels and all(Levels.of(each) == levels for each in producers))
    ):
        moved = rewriter.emit(calls.remade(call, calls.substitute(call, integers).args), sources)
        return rewriter.emit(calls.remade(first, [moved, *first.args[1:]]), ["dequantize"])
    return None


def _average(
    rewriter: Rewriter, call: Call, levels: Levels, integers: Expr, sources: tuple[str, ...]
) -> Var:
    wide = rewriter.emit(relax.op.astype(integers, "float32"), ["dequantize"])
    result = rewriter.emit(calls.remade(call, [wide]), sources)
    shift, scale = (rewriter.weight(np.array(n, np.float32)) for n in (-levels.zero, levels.scale))
    if levels.zero:
        result = rewriter.emit(relax.op.add(result, shift))
    return rewriter.emit(relax.op.multiply(result, scale))


def _earlier(rewriter: Rewriter, levels: Levels, x: Expr) -> Expr | None:
    """Return `x` in these levels, if that needs no quantiser at this very place."""
    call = rewriter.producer(x)
    if op_name(call) == "dequantize" and Levels.of(call) == levels:
        return call.args[0]
    if rewriter.sole_producer(x) is None or any(map(calls.is_constant, calls.operands(call))):
        return None
    if not is_concat(call) and not (
        levels.dtype in BYTES and is_pool_of_bytes(rewriter.original, call)
    ):
        return None

    def quantized(piece: Expr) -> Expr:
        found = _earlier(rewriter, levels, piece)
        return rewriter.emit(levels.quantize(piece), ["quantize"]) if found is None else found

    moved = calls.map_operands(call, quantized)
    return rewriter.emit(calls.remade(call, moved.args), rewriter.sources[x])

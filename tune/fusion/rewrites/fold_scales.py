"""Shortens the arithmetic before a quantiser, and lets each epilogue dequantise for itself.

    quantize(relu(y × m + b + dequantize(r, s)), t)
      →   quantize(y × m/t + b/t + dequantize(r, s/t), 1)

An activation goes where saturation does its work, and the division goes into the constants. Only a
value that lies within rounding error of a tie can come out otherwise.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from fusetune.fusion.ir.epilogues import is_elementwise
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.fusion.ir.quantizers import Levels
from fusetune.operators import calls
from fusetune.operators.calls import Call, Expr, Var, is_constant, op_name

Patch = Callable[[], Expr]


def fold_scales(graph: Graph) -> Graph:
    return reduce(rewrite, (_own_dequantizers, _folded, _same_zeros), graph)


def _own_dequantizers(rewriter: Rewriter, var: Var, call: Call) -> Expr | None:
    """Converting again costs less than storing floats."""
    shared = [
        each
        for each in (calls.operands(call) if is_elementwise(call) else ())
        if op_name(rewriter.producer(each)) == "dequantize" and rewriter.readers[each] > 1
    ]
    copies = {x: rewriter.emit(rewriter.producer(x), rewriter.sources[x]) for x in shared}
    return calls.substitute(call, copies) if copies else None


def _folded(rewriter: Rewriter, var: Var, call: Call) -> Expr | None:
    if op_name(call) != "quantize" or (levels := Levels.of(call)) is None:
        return None
    x, sources = call.args[0], rewriter.original.sources[var]
    while _saturates(clip := rewriter.sole_producer(x), levels):
        x, sources = clip.args[0], (*rewriter.sources[x], *sources)
    if patch := _divided(rewriter, x, levels.scale):
        x, levels = patch(), replace(levels, scale=1)
    return None if x.same_as(call.args[0]) else rewriter.emit(levels.quantize(x), sources)


def _same_zeros(rewriter: Rewriter, var: Var, call: Call) -> Expr | None:
    """A kernel can tell that two zero points cancel only if they are one operand."""
    before: Call = rewriter.producer(call.args[0]) if op_name(call) == "dequantize" else None
    first, second = Levels.of(before) if op_name(before) == "quantize" else None, Levels.of(call)
    if not first or not second or first.zero != second.zero or not first.zero:
        return None
    return rewriter.emit(
        calls.remade(call, [*call.args[:2], before.args[2]]), rewriter.original.sources[var]
    )


def _saturates(call: Call, levels: Levels) -> bool:
    """Tell whether `call` only clips what would round to the ends of the levels anyway."""
    if op_name(call) not in ("relu", "clip"):
        return False
    low, high = [float(each.value) for each in call.args[1:]] or (0, np.inf)
    (least, most), half = levels.ends, levels.scale / 2
    return bool(low < least + half and high > most - half)


def _divided(rewriter: Rewriter, x: Expr, divisor: float) -> Patch | None:
    """Return what writes x / divisor with no more steps than x has, if that can be done."""
    if is_constant(x):
        with np.errstate(over="ignore"):
            values = np.asarray(calls.value_of(x) / np.float64(divisor), np.float32)
        return (lambda: rewriter.weight(values, [x])) if np.isfinite(values).all() else None
    op = op_name(call := rewriter.sole_producer(x))
    if op in ("add", "subtract", "relu"):
        changed = range(len(call.args))
    elif op in ("multiply", "dequantize"):
        first = range(len(call.args)) if op == "multiply" else [1]
        fitting = (i for i in first if _divided(rewriter, call.args[i], divisor))
        changed = range(i := next(fitting, 1), i + 1)
    else:
        return None
    patches = {i: _divided(rewriter, call.args[i], divisor) for i in changed}
    if None in patches.values():
        return None

    def patch() -> Expr:
        args = (own() if (own := patches.get(i)) else arg for i, arg in enumerate(call.args))
        return rewriter.emit(calls.remade(call, list(args)), rewriter.sources[x])

    return patch

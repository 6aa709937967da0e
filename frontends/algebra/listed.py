"""Has one kernel write each small tensor that the sizes give, however many steps made it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import tvm
import tvm_ffi
from tvm import te, tirx

from fusetune.core.region import Undecided
from fusetune.core.view import View
from fusetune.frontends.algebra.terms import terms, terms_of_sizes
from fusetune.frontends.algebra.trace import CURRENT
from fusetune.operators.calls import Expr, dtype_of, operands, shape_of
from fusetune.operators.kernels import call_kernel
from fusetune.tir.search import callee_of, nodes
from fusetune.tir.sizes import ROUNDINGS, formula, size_named, variable


def list_sizes(results: Iterable[Expr]) -> None:
    """Rewrite the current trace, once it is complete."""
    trace, needed = CURRENT.get(), set(results)
    for var, call in reversed(list(trace.bindings.items())) if trace.of_sizes else ():
        if var in needed and var in trace.of_sizes and (kernel := _kernel(var)) is not None:
            trace.bindings[var] = trace.builder.normalize(kernel)
        elif var in needed:
            needed.update(operands(call))


def _kernel(var: Expr) -> Expr | None:
    """A weight must not be written into a kernel, and so into its records."""
    if (own := terms_of_sizes(var)) is None:
        return None
    try:
        own = list(map(_with_exact_jumps, own))
    except Undecided:
        return None
    if not terms().weights.isdisjoint(n for each in own for n in nodes(each, tirx.FloatImm)):
        return None
    define = partial(_listed, own, shape_of(var), dtype_of(var))
    return call_kernel(
        CURRENT.get().builder, "sizes", define, [], {"values": list(map(_plain, own))}
    )


def _with_exact_jumps(term: Expr) -> Expr:
    """A kernel's floats may round in another way than the source's, so a jump takes its formula."""
    casts = (each for each in nodes(term, tirx.Cast) if "int" in str(each.ty.dtype))
    roundings = (each for each in nodes(term, tvm.ir.Call) if callee_of(each) in ROUNDINGS)
    exact = {each: variable(formula(each)).astype(each.ty.dtype) for each in (*casts, *roundings)}
    rule = (tirx.Cast, tvm.ir.Call), lambda expr: exact.get(expr, expr)
    return tvm_ffi.structural_map(term, rule, order="pre")


def _plain(term: Expr) -> Any:
    return size_named(term.name) if isinstance(term, tvm.ir.Var) else str(term)


def _listed(values: Sequence[Expr], shape: Sequence[int], dtype: str) -> Any:
    def element(*at: Any) -> Any:
        place, result = variable(0) + View.dense(shape).locate(at), values[0]
        for number, value in enumerate(values[1:], 1):
            result = tirx.Select(tirx.EQ(place, variable(number)), value, result)
        return tirx.NE(result, variable(0)) if dtype == "bool" else result.astype(dtype)

    return te.compute(list(map(variable, shape)), element)

"""The arithmetic of attention's softmax, taken a chunk of keys at a time, on any device."""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from tvm import tirx

from fusetune.core.families import Attention
from fusetune.core.workload import Workload
from fusetune.schedules.elementwise import Functions, maximum
from fusetune.tir.statements import Expr, Index
from fusetune.tir.vectors import Let, number


def keys_needed(workload: Workload, last_query: Index) -> Index:
    """Return how many keys the queries up to this one can see."""
    keys, diagonal = workload.operands[1].shape[2], workload.attributes(Attention).causal
    return keys if diagonal is None else tirx.min(last_query + (diagonal + 1), keys)


def is_visible(workload: Workload, query: Expr, key: Index) -> list[Expr]:
    """Return the conditions under which a query sees a key."""
    family = workload.attributes(Attention)
    if family.causal is None:
        return []
    last = query + family.causal
    return [last >= key, *([last - family.window < key] if family.window else [])]


def is_in_reach(workload: Workload, first_query: Index, end: Index) -> list[Expr]:
    """Return the condition, if there is one, under which a window holds a key before `end`."""
    family = workload.attributes(Attention)
    return [first_query + family.causal - family.window + 1 < end] if family.window else []


def raise_peak(old: Expr, new: Expr, let: Let, functions: Functions) -> tuple[Expr, Expr, Expr]:
    """Return a row's peak, what to subtract from its scores, and the factor for its sums so far.

    While all its scores are minus infinity, subtracting that would make NaN of them.
    """
    peak = let(maximum(old, new))
    shift = let(tirx.Select(tirx.EQ(peak, number(-inf, peak)), number(0, peak), peak))
    return peak, shift, let(functions.exp(old - shift))


def normaliser(workload: Workload, total: Expr, let: Let) -> Callable[[Expr], Expr]:
    """Return what turns a row's sums into its results, given the total of its weights.

    A row with no weight is NaN, unless the model sets such rows, or all NaN weights, to zero.
    """
    inverse, zero, rule = (
        let(1.0 / total),
        number(0, total),
        workload.attributes(Attention).zero_rows,
    )
    if rule is None:
        return lambda sums: sums * inverse
    is_kept = total > zero if rule == "nan" else tirx.Or(total > zero, tirx.isnan(total))
    return lambda sums: tirx.Select(is_kept, sums * inverse, zero)

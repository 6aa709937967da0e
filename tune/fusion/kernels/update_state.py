"""Puts the new values of state, and of the inputs that a model writes into, where the old ones are.

Where no kernel can write them there, they are copied when all else is done.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import prod

from fusetune.core.operand import Operand
from fusetune.core.state import State
from fusetune.core.view import View
from fusetune.fusion.ir.fused import FusedGraph, KernelCall, Refusal, Result
from fusetune.fusion.ir.reasons import Cause
from fusetune.fusion.kernels.copies import copying
from fusetune.fusion.kernels.in_place import in_place, renamed


def update_state(graph: FusedGraph, state: Mapping[int, State]) -> FusedGraph:
    """`state` is by buffer. The graph's last results are the new values of those that have any."""
    updated = [buffer for buffer, each in state.items() if each.is_updated]
    kept = len(graph.results) - len(updated)
    for position, buffer in enumerate(updated, kept):
        graph = _written_back(graph, buffer, position, repr(state[buffer].spec.name))
    return replace(graph, results=graph.results[:kept], state=state)


def update_inputs(graph: FusedGraph, replaced: Mapping[int, int]) -> FusedGraph:
    """`replaced` has the input of which each of some results gives the new values.

    Such an input is first copied to that output, and all else works there. So a caller may pass one
    tensor as both, and the launcher then leaves the copy out.
    """
    for position, buffer in replaced.items():
        if 0 in graph.results[position].shape:
            continue
        graph, own = _written_back(graph, buffer, position, "an input"), graph.unused_buffer
        graph = renamed(graph, buffer, own)
        graph = _with_copy(graph, graph.results[position], buffer, own, 0)
    return graph


def _written_back(graph: FusedGraph, old: int, position: int, name: str) -> FusedGraph:
    graph = in_place(graph, old, position)
    if (result := graph.results[position]).buffer == old:
        return graph
    reason = Cause.OLD_STATE(
        f"the old values of {name} are still read while its new ones are written"
    )
    results = *graph.results[:position], replace(result, buffer=old), *graph.results[position + 1 :]
    refusals = *graph.refusals, Refusal("write-maps", ("copy",), reason)
    copied = _with_copy(graph, result, result.buffer, old, len(graph.calls))
    return replace(copied, results=results, refusals=refusals)


def _with_copy(graph: FusedGraph, like: Result, source: int, target: int, at: int) -> FusedGraph:
    size = prod(like.shape)
    copy = copying(Operand(like.dtype, size, View.dense([size])))
    call = KernelCall(copy.workload, ("copy",), (source,), (target,), is_copy=True)
    calls = *graph.calls[:at], call, *graph.calls[at:]
    return replace(graph, functions={copy.workload: copy, **graph.functions}, calls=calls)

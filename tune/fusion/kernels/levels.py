"""Finds the kernels that can run at the same time, and orders a graph in which they are merged.

    a = f(x);  b = g(a);  c = h(x);  out = k(b, c)

has the levels [a], [b, c] and [out]: c could run beside a too, but it counts as late as it can be.
Once b and c are merged into one call, `merged` orders the calls a, (b, c), out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fusetune.fusion.ir.fused import FusedFunction, FusedGraph, KernelCall

Merge = tuple[Sequence[KernelCall], FusedFunction, KernelCall]
"""Some calls, and the function and the call that replace them."""


def by_level(graph: FusedGraph) -> list[list[KernelCall]]:
    """Return the calls by their longest distance from the model's outputs, the farthest first.

    Each call is farther than all that read from it, so merging within a level makes no cycle.
    """
    levels: dict[int, list[KernelCall]] = defaultdict(list)
    farthest_reader: dict[int, int] = defaultdict(int)
    for call in reversed(graph.calls):
        level = 1 + max(farthest_reader[buffer] for buffer in call.outputs)
        levels[level].append(call)
        for buffer in call.inputs:
            farthest_reader[buffer] = max(farthest_reader[buffer], level)
    return [levels[level][::-1] for level in sorted(levels, reverse=True)]


def merged(graph: FusedGraph, merges: Iterable[Merge]) -> FusedGraph:
    functions = dict(graph.functions)
    replacements: dict[int, KernelCall] = {}
    for parts, function, call in merges:
        functions.setdefault(function.workload, function)
        replacements |= dict.fromkeys(map(id, parts), call)
    ordered = _in_order(graph.calls, [replacements.get(id(call), call) for call in graph.calls])
    functions = {call.workload: functions[call.workload] for call in ordered}
    return replace(graph, functions=functions, calls=ordered)


def _in_order(old: Sequence[KernelCall], new: Sequence[KernelCall]) -> tuple[KernelCall, ...]:
    """Keep the old order, except that a merged call brings forward whatever its parts wait for.

    `new` holds the call that each of `old` has become, or become a part of.
    """
    # A buffer's state is the calls that have written to it so far: a chain, for a concat's sake.
    needs: dict[object, list[object]] = defaultdict(list)
    states: dict[int, object] = {}
    for position, (part, call) in enumerate(zip(old, new, strict=True)):
        needs[id(call)] += [states[buffer] for buffer in part.inputs if buffer in states]
        for buffer in dict.fromkeys(part.outputs):
            needs[position, buffer] = [*([states[buffer]] if buffer in states else []), id(call)]
            states[buffer] = position, buffer

    calls, ordered, seen = {id(call): call for call in new}, [], set()
    stack: list[tuple[object, bool]] = [(id(call), False) for call in reversed(new)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready and isinstance(node, int):
            ordered.append(calls[node])
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((each, False) for each in reversed(needs[node]))]
    return tuple(ordered)

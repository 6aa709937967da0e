"""Groups each operator with the elementwise operators and reorderings that follow it."""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence, Set

from fusetune.core.view import View
from fusetune.core.workload import is_cheap_epilogue
from fusetune.fusion import calls
from fusetune.fusion.anchors import recognize
from fusetune.fusion.calls import Call, Var, shape_of
from fusetune.fusion.epilogues import is_elementwise
from fusetune.fusion.graph import Graph
from fusetune.fusion.views import is_reordering, is_view, undo_reordering

Group = tuple[Var, ...]
"""Bindings in order. Only the last one's value is read outside the group."""


def group(graph: Graph) -> dict[Var, Group]:
    """Return the groups by their last binding. A binding in none is a view, or a tuple's item."""
    positions = {var: position for position, var in enumerate(graph.bindings)}
    groups: dict[Var, Group] = {}
    taken: set[Var] = set()
    for var, value in graph.bindings.items():
        if var in taken or calls.op_name(value) is None or is_view(value):
            continue
        has_epilogue = calls.is_tensor(var) and calls.dtype_of(var) == "float32"
        members = _grow(graph, var, positions, taken) if has_epilogue else (var,)
        groups[members[-1]] = members
        taken.update(members)
    return groups


def pull_back(reorderings: Sequence[Call], view: View) -> View | None:
    """From a map over the result of `reorderings`, return it over what they started from."""
    for call in reversed(reorderings):
        undone = undo_reordering(call, view)
        if undone is None:
            return None
        view = undone
    return view


def _grow(graph: Graph, first: Var, positions: Mapping[Var, int], taken: Set[Var]) -> Group:
    """Take consumers in dependency order, and keep the longest run that has a single way out.

    With one way out, no value that is fused away is needed elsewhere, and no cycle can form.
    """
    members, reorderings = {first: None}, []
    last, kept = first, 1
    waiting: list[tuple[int, int, Var]] = []
    unread = 0
    # The generic template writes its epilogue as one expression, which grows exponentially.
    is_generic = not is_elementwise(graph.bindings[first]) and not recognize(graph.bindings[first])
    steps: list[str] = []
    while True:
        readers = graph.consumers[last]
        unread += len(readers)
        for reader in {reader for reader in readers if reader is not None}:
            heapq.heappush(waiting, (positions[reader], len(members), reader))
        while waiting and waiting[0][2] in members:
            heapq.heappop(waiting)
        if not waiting or waiting[0][2] in taken:
            break
        var = waiting[0][2]
        call, shape = graph.bindings[var], shape_of(last)
        inside = [operand for operand in calls.operands(call) if operand in members]
        if is_reordering(call) and unread == 1 and inside == [last] and 0 not in shape:
            reorderings.append(call)
            needed = [View.dense(shape_of(var))]
        elif is_elementwise(call) and shape_of(var) == shape:
            steps.append(str(calls.op_name(call)))
            if is_generic and not is_cheap_epilogue(steps):
                break
            needed = [View.dense(shape_of(each)).broadcast(shape) for each in calls.operands(call)]
        else:
            break
        if any(pull_back(reorderings, view) is None for view in needed):
            break
        members[var], last = None, var
        unread -= len(inside)
        # A last reordering is left to its consumers' read maps, unless it is the model's output.
        if unread == 0 and (not is_reordering(call) or None in graph.consumers[var]):
            kept = len(members)
    return tuple(members)[:kept]

"""Proves that a graph with formulas stays inside its buffers, at every point of its region."""

from __future__ import annotations

from fusetune.core.operand import Operand
from fusetune.core.region import Unproved, is_within, maximum, minimum
from fusetune.fusion.ir.fused import FusedGraph


def check_accesses(graph: FusedGraph) -> None:
    for workload, ops in {call.workload: call.ops for call in graph.calls}.items():
        if not all(map(_is_inside, (*workload.inputs, *workload.outputs))):
            raise Unproved(f"{'/'.join(ops)} would reach outside one of its tensors")


def _is_inside(operand: Operand) -> bool:
    view = operand.view
    reaches = [(extent - 1) * stride for axis in view.axes for extent, stride in axis]
    ends = (view.offset + sum(side(each, 0) for each in reaches) for side in (minimum, maximum))
    return 0 in view.shape or all(is_within(each, 0, operand.size) for each in ends)

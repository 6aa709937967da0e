"""Proves that a graph with formulas stays inside its buffers, at every point of its region."""

from __future__ import annotations

import operator

from fusetune.core.operand import Operand
from fusetune.core.region import Region
from fusetune.fusion.ir.fused import Ranged
from fusetune.ranges.formulas import Unlike


def check_accesses(ranged: Ranged) -> None:
    """Raise Split where it does so in only a part, or an axis is empty in only a part.

    No kernel is written for an empty axis.
    """
    region = Region(ranged.ranges)
    for workload, ops in {call.workload: call.ops for call in ranged.graph.calls}.items():
        region.cause = "/".join(ops)
        if not all(_is_inside(each, region) for each in (*workload.inputs, *workload.outputs)):
            raise Unlike(f"{region.cause} would reach outside one of its tensors")


def _is_inside(operand: Operand, region: Region) -> bool:
    first = last = operand.view.offset
    for extent, stride in (factor for axis in operand.view.axes for factor in axis):
        if not region.holds(operator.gt, extent, 0):
            return True
        if region.holds(operator.ge, stride, 0):
            last += (extent - 1) * stride
        else:
            first += (extent - 1) * stride
    return region.holds(operator.ge, first, 0) and region.holds(operator.lt, last, operand.size)

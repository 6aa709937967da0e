"""On a CPU, stores a tensor in 16 bits where only layers that round to those read it.

That spares the readers a pass of their own, and halves what moves between the cores. A tensor that
anything else reads, as a residual connection does, stays in float32.
"""

from __future__ import annotations

from collections import defaultdict

from fusetune.core.workload import Workload
from fusetune.fusion.ir.fused import FusedGraph
from fusetune.fusion.kernels.lower_precision import stored_as


def narrow_tensors(graph: FusedGraph) -> FusedGraph:
    wanted: dict[int, set[str | None]] = defaultdict(set)
    wide = {each.buffer for each in graph.results} | {each.buffer for each in graph.taps}
    for call in graph.calls:
        for position, buffer in enumerate(call.inputs):
            wanted[buffer].add(None if position else _rounding(call.workload))
        wide.update(() if call.workload.family.is_product else call.outputs)
    written = {buffer for call in graph.calls for buffer in call.outputs}
    agreed = (
        (buffer, wanted[buffer].pop()) for buffer in written - wide if len(wanted[buffer]) == 1
    )
    return stored_as(graph, {buffer: dtype for buffer, dtype in agreed if dtype})


def _rounding(workload: Workload) -> str | None:
    """Return the type to which it rounds its first operand, if it is such a layer."""
    is_layer = workload.family.has_weights and workload.operands[1].constant
    is_wide = all(each.dtype == "float32" for each in workload.operands)
    return (
        workload.precision.dtype if is_layer and is_wide and workload.precision.is_narrow else None
    )

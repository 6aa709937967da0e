"""`--precision`: products take their operands in a narrower type, and sum in float32.

A tensor between kernels is stored in that type only where some product reads it, and so would
round it anyway. Scores before a softmax and sums before a norm, which overflow first, stay wide.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusetune.core.operand import Operand
from fusetune.core.precision import Precision
from fusetune.fusion.ir.fused import FusedGraph


def lower_precision(graph: FusedGraph, precision: Precision) -> FusedGraph:
    products = [call for call in graph.calls if call.workload.family.is_product]
    narrow = {
        buffer for call in products for buffer in call.inputs[: call.workload.anchor_operands]
    }
    # A generic anchor with several results writes them itself, in its own type.
    writers = (c for c in graph.calls if not c.workload.family.needs_body or len(c.outputs) == 1)
    narrow &= {buffer for call in writers for buffer in call.outputs}
    narrow -= {result.buffer for result in graph.results}

    def stored(operands: Sequence[Operand], buffers: Sequence[int]) -> tuple[Operand, ...]:
        pairs = zip(operands, buffers, strict=True)
        return tuple(
            replace(each, dtype=precision.dtype) if b in narrow else each for each, b in pairs
        )

    calls, functions = [], {}
    for call in graph.calls:
        old, count = call.workload, len(call.workload.operands)
        new = replace(
            old,
            precision=precision if old.family.is_product else old.precision,
            operands=stored(old.operands, call.inputs[:count]),
            extras=stored(old.extras, call.inputs[count:]),
            outputs=stored(old.outputs, call.outputs),
        )
        calls.append(replace(call, workload=new))
        functions[new] = replace(graph.functions[old], workload=new)
    return replace(graph, functions=functions, calls=tuple(calls))

"""`--precision fp16`: products take their operands in float16, and sum in float32.

A tensor between kernels is stored in float16 only where some product reads it, and so would round
it anyway. Scores before a softmax and sums before a norm, which overflow first, stay in float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusetune.core.workload import Operand
from fusetune.fusion.ir.fused import FusedGraph

_PRODUCTS = ("matmul", "conv", "attention")


def halve_precision(graph: FusedGraph) -> FusedGraph:
    products = [call for call in graph.calls if call.workload.family in _PRODUCTS]
    halved = {
        buffer for call in products for buffer in call.inputs[: call.workload.anchor_operands]
    }
    # A generic anchor with several results writes them itself, in its own type.
    writers = (c for c in graph.calls if c.workload.family != "generic" or len(c.outputs) == 1)
    halved &= {buffer for call in writers for buffer in call.outputs}
    halved -= {result.buffer for result in graph.results}

    def stored(operands: Sequence[Operand], buffers: Sequence[int]) -> tuple[Operand, ...]:
        pairs = zip(operands, buffers, strict=True)
        return tuple(replace(each, dtype="float16") if b in halved else each for each, b in pairs)

    calls, functions = [], {}
    for call in graph.calls:
        old, count = call.workload, len(call.workload.operands)
        new = replace(
            old,
            params={**old.params, "precision": "fp16"} if old.family in _PRODUCTS else old.params,
            operands=stored(old.operands, call.inputs[:count]),
            extras=stored(old.extras, call.inputs[count:]),
            outputs=stored(old.outputs, call.outputs),
        )
        calls.append(replace(call, workload=new))
        functions[new] = replace(graph.functions[old], workload=new)
    return replace(graph, functions=functions, calls=tuple(calls))

"""Takes the casts off a model's inputs and outputs of half precision.

The graph is then all float32, and is fused like any other. `lower_precision` gives those tensors
their types back, as a form of storage, which the kernels at the border convert themselves.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

from tvm import relax

from fusetune.frontends.algebra import bfloat16
from fusetune.fusion.ir.graph import Graph, rewrite
from fusetune.operators.calls import Expr, dtype_of, op_name, shape_of
from fusetune.operators.plain_calls import operator_name
from fusetune.tir.sizes import tensor_type

_CASTS_OF_BITS = {
    bfloat16.WIDENING: ("bfloat16", "float32"),
    bfloat16.NARROWING: ("float32", "bfloat16"),
}


@dataclass(frozen=True)
class Borders:
    """The types of the inputs and of the outputs that lost their casts, by position."""

    inputs: Mapping[int, str] = field(default_factory=dict)
    outputs: Mapping[int, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.inputs or self.outputs)


def strip_casts(graph: Graph, narrow: Container[str]) -> tuple[Graph, Borders]:
    """An input keeps its casts if anything else reads it."""
    inputs = {}
    widened: dict[Expr, Expr] = {}
    params, outputs, narrowed = list(graph.params), list(graph.outputs), {}
    for position, param in enumerate(graph.params):
        readers = graph.consumers[param]
        casts = {_cast(graph, each) for each in readers}
        if len(casts) == 1 and (cast := casts.pop())[0] in narrow and cast[1] == "float32":
            inputs[position] = cast[0]
            params[position] = relax.Var(param.name, tensor_type(shape_of(param), "float32"))
            widened |= dict.fromkeys(readers, params[position])
    for position, output in enumerate(graph.outputs):
        if (cast := _cast(graph, output))[0] == "float32" and cast[1] in narrow:
            narrowed[position], (outputs[position],) = cast[1], graph.reads[output]
    if not (borders := Borders(inputs, narrowed)):
        return graph, borders
    stripped = replace(graph, params=tuple(params), outputs=tuple(outputs))
    return rewrite(stripped, lambda _rewriter, var, _call: widened.get(var)), borders


def _cast(graph: Graph, value: Expr) -> tuple[str, str]:
    """Return the types from and to which `value` was cast, or empty names if it was not."""
    if op_name(call := graph.producer(value)) is None:
        return "", ""
    if op_name(call) == "astype":
        return dtype_of(call.args[0]), dtype_of(value)
    return _CASTS_OF_BITS.get(operator_name(call, graph.functions), ("", ""))

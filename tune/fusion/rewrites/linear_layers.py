"""A linear layer whose columns can be put into another order, by reordering its constants."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.quantization import Quantized
from fusetune.fusion.ir.anchors import recognize
from fusetune.fusion.ir.epilogues import compares, is_elementwise
from fusetune.fusion.ir.graph import Graph, Rewriter
from fusetune.operators import calls
from fusetune.operators.calls import Expr, Var, is_constant, op_name, shape_of, value_of


@dataclass(frozen=True)
class Linear:
    """A matmul by one constant matrix, and then steps that are the same in each row, as a bias."""

    members: tuple[Var, ...]

    @property
    def result(self) -> Var:
        return self.members[-1]

    @property
    def columns(self) -> int:
        return shape_of(self.result)[-1]

    def emit_reordered(self, rewriter: Rewriter, order: Array) -> Var:
        """Write the layer again, so that its column i is the old one's `order[i]`."""
        graph, (product, *steps) = rewriter.original, self.members
        source, weights = rewriter.current(graph.bindings[product]).args
        call = calls.remade(graph.bindings[product], [source, _reordered(rewriter, weights, order)])
        result = rewriter.emit(call, graph.sources[product])
        for step in steps:
            read = graph.reads[step]
            new = {x: _reordered(rewriter, x, order) if is_constant(x) else result for x in read}
            result = rewriter.emit(calls.substitute(graph.bindings[step], new), graph.sources[step])
        return result


def linear_layers(graph: Graph) -> list[Linear]:
    layers = []
    for var, call in graph.bindings.items():
        if op_name(call) == "matmul" and graph.is_weights(call.args[1]) and recognize(graph, call):
            members = [var]
            while (step := _next_step(graph, members[-1])) is not None:
                members.append(step)
            layers.append(Linear(tuple(members)))
    return layers


def _next_step(graph: Graph, value: Var) -> Var | None:
    step = graph.sole_consumer(value)
    if step is None or not is_elementwise(call := graph.bindings[step]) or compares(call, [value]):
        return None
    others = (each for each in graph.reads[step] if not each.same_as(value))
    are_rows = all(is_constant(each) and set(shape_of(each)[:-1]) <= {1} for each in others)
    return step if are_rows and shape_of(step) == shape_of(value) else None


def _reordered(rewriter: Rewriter, constant: Expr, order: Array) -> Expr:
    def taken(array: Array) -> Array:
        return np.take(array, order, -1) if array.shape[-1:] == order.shape else array

    if shape_of(constant)[-1:] != order.shape:
        return constant
    if matrix := rewriter.matrix(constant):
        return rewriter.defer(matrix.reordered(order), [constant])
    stated = rewriter.quantized(constant)
    quantized = stated and Quantized(taken(stated.integers), taken(stated.scales))
    return rewriter.derive(taken(value_of(constant)), [constant], quantized)

"""Merges the linear layers that share an input, such as Q, K and V, into one that is sliced."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from fusetune.core.matrix import Matrix
from fusetune.core.quantization import Quantized
from fusetune.fusion.ir.epilogues import is_elementwise, to_step
from fusetune.fusion.ir.fused import Refusal
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.fusion.ir.reasons import Cause
from fusetune.operators import calls
from fusetune.operators.calls import Expr, Var, is_constant, op_name, shape_of, value_of
from fusetune.operators.views import is_reordering
from fusetune.tir.sizes import has_known_shape

_MOST_STEPS = 8
"""How far to follow a layer's result, to see what becomes of it."""


@dataclass(frozen=True)
class _Layer:
    """A matmul, then its bias if it has one, and then the steps that all its siblings take too."""

    members: tuple[Var, ...]
    weights: Expr
    bias: Expr | None
    shared_steps: int = 0

    @property
    def result(self) -> Var:
        return self.members[-1]


def merge_matmuls(graph: Graph) -> Graph:
    siblings: dict[Var, Sequence[_Layer]] = {}
    refusals: list[Refusal] = []
    for value, readers in list(graph.consumers.items()):
        products = [
            r for r in dict.fromkeys(readers) if r is not None and _is_product_of(graph, r, value)
        ]
        if len(products) > 1:
            layers = _mergeable(graph, products, refusals)
            siblings |= {layer.result: layers for layer in layers if len(layers) > 1}
    slices: dict[Var, Var] = {}

    def rule(rewriter: Rewriter, var: Var, call: Expr) -> Expr | None:
        if var in siblings and var not in slices:
            slices.update(_merge(rewriter, siblings[var]))
        return slices.get(var)

    return rewrite(replace(graph, refusals=(*graph.refusals, *refusals)), rule)


def _is_product_of(graph: Graph, var: Var, left: Expr) -> bool:
    call = graph.bindings[var]
    if op_name(call) != "matmul" or not call.args[0].same_as(left):
        return False
    return has_known_shape(var.ty) and calls.dtype_of(var) == "float32"


def _mergeable(graph: Graph, products: Sequence[Var], refusals: list[Refusal]) -> list[_Layer]:
    layers: list[_Layer] = []
    for var in products:
        weights = graph.bindings[var].args[1]
        if not graph.is_weights(weights) or 0 in shape_of(var):
            variable = Cause.VARIABLE_WEIGHTS("its weights are not one constant matrix")
            refusals.append(Refusal("horizontal", graph.sources[var], variable))
        elif layers and _form(graph, weights) != _form(graph, layers[0].weights):
            unlike = "its weights are stored in another form than those of its siblings"
            refusals.append(Refusal("horizontal", graph.sources[var], unlike))
        else:
            layers.append(_layer(graph, var, weights))
    while len(layers) > 1 and (steps := _common_step(graph, layers)):
        layers = [
            replace(each, members=(*each.members, step), shared_steps=each.shared_steps + 1)
            for each, step in zip(layers, steps, strict=True)
        ]
    gates = [_gate(graph, layer.result) for layer in layers]
    counts = Counter(gates)
    kept: list[_Layer] = []
    for layer, gate in zip(layers, gates, strict=True):
        reason = None if gate is not None and counts[gate] > 1 else _loss(graph, layer.result)
        if reason is None:
            kept.append(layer)
        elif len(layers) > 1:
            refusals.append(Refusal("horizontal", graph.ops(layer.members), reason))
    return kept


def _form(graph: Graph, weights: Expr) -> object:
    return matrix.form if (matrix := graph.matrix(weights)) else None


def _layer(graph: Graph, product: Var, weights: Expr) -> _Layer:
    reader = graph.sole_consumer(product)
    if reader is not None and op_name(add := graph.bindings[reader]) == "add":
        bias = add.args[1] if add.args[0].same_as(product) else add.args[0]
        is_row = is_constant(bias) and all(size == 1 for size in shape_of(bias)[:-1])
        if is_row and shape_of(reader) == shape_of(product):
            return _Layer((product, reader), weights, bias)
    return _Layer((product,), weights, None)


def _unary_step(graph: Graph, value: Var) -> Var | None:
    reader = graph.sole_consumer(value)
    if reader is None or not is_elementwise(call := graph.bindings[reader]):
        return None
    is_unary = len(list(calls.operands(call))) == 1 and calls.dtype_of(reader) == "float32"
    return reader if is_unary else None


def _common_step(graph: Graph, layers: Sequence[_Layer]) -> list[Var] | None:
    """Return each layer's next step, if that is the same activation for all."""
    steps = [_unary_step(graph, layer.result) for layer in layers]
    if any(step is None for step in steps):
        return None
    forms = {str(to_step(graph, graph.bindings[step], lambda _: "y")) for step in steps}
    return steps if len(forms) == 1 else None


def _gate(graph: Graph, value: Var) -> Var | None:
    """Return the multiplication that `value` reaches through activations, as gate and up do."""
    for _ in range(_MOST_STEPS):
        if (step := _unary_step(graph, value)) is None:
            break
        value = step
    reader = graph.sole_consumer(value)
    return reader if reader is not None and op_name(graph.bindings[reader]) == "multiply" else None


def _loss(graph: Graph, value: Var) -> str | None:
    """Say which fusion a layer would give up, if its result became a slice of a wider one."""
    for _ in range(_MOST_STEPS):
        if None in graph.consumers[value]:
            return Cause.IS_OUTPUT(
                "its result is an output of the model, which a slice would have to be copied to"
            )
        if (reader := graph.sole_consumer(value)) is None:
            break
        call = graph.bindings[reader]
        if op_name(call) == "concat":
            return "it writes straight into a concat, which a slice would have to be copied to"
        if is_elementwise(call):
            return f"the {op_name(call)} after it is not the same for all, or broadcasts otherwise"
        if not is_reordering(call):
            break
        value = reader
    return None


def _side_by_side(rewriter: Rewriter, parts: Sequence[Expr]) -> Expr:
    if matrices := list(filter(None, map(rewriter.matrix, parts))):
        return rewriter.defer(Matrix.side_by_side(matrices), parts)
    stated = list(filter(None, (rewriter.quantized(each, 1) for each in parts)))
    quantized = Quantized.side_by_side(stated) if len(stated) == len(parts) else None
    return rewriter.derive(np.hstack(list(map(value_of, parts))), parts, quantized)


def _merge(rewriter: Rewriter, layers: Sequence[_Layer]) -> dict[Var, Var]:
    graph, first = rewriter.original, layers[0]
    widths = [shape_of(layer.weights)[1] for layer in layers]
    weights = _side_by_side(rewriter, [layer.weights for layer in layers])
    source = rewriter.current(graph.bindings[first.members[0]].args[0])
    ops = graph.ops(layer.members[0] for layer in layers)
    result = rewriter.emit(relax.op.matmul(source, weights), ops)
    if biased := [layer.members[1] for layer in layers if layer.bias is not None]:
        # Adding -0 changes nothing, not even the sign of a zero.
        rows = [-0.0 if each.bias is None else value_of(each.bias).reshape(-1) for each in layers]
        bias = np.concatenate(list(map(np.broadcast_to, rows, widths)), dtype=np.float32)
        biases = rewriter.derive(bias, (each.bias for each in layers if each.bias is not None))
        result = rewriter.emit(relax.op.add(result, biases), graph.ops(biased))
    for back in range(first.shared_steps, 0, -1):
        call = graph.bindings[first.members[-back]]
        ops = graph.ops(layer.members[-back] for layer in layers)
        result = rewriter.emit(calls.remade(call, [result, *call.args[1:]]), ops)
    axis, stops = len(shape_of(result)) - 1, np.cumsum(widths).tolist()
    return {
        layer.result: rewriter.emit(relax.op.strided_slice(result, [axis], [stop - n], [stop]))
        for layer, n, stop in zip(layers, widths, stops, strict=True)
    }

"""Writes a plan into a graph: its quantisers, its rounded weights, and each layer's precision."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

from tvm import relax

from fusetune.core.arrays import Array
from fusetune.core.quantization import Quantized
from fusetune.frontends.model import Model
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.fusion.ir.names import layers_of
from fusetune.mixing.encodings import ByRow, Encoding, Static
from fusetune.mixing.interpreter import Interpreter, SameIntegers
from fusetune.mixing.sites import WEIGHTLESS, Sites
from fusetune.mixing.ways import EXACT, Floats, Integers, Plan, StoredBytes
from fusetune.operators import calls
from fusetune.operators.calls import Call, Expr, Var, op_name


def shared_integers(graph: Graph, sites: Sites, plan: Plan) -> dict[tuple[Var, Expr], Hashable]:
    """Return the key of the layer whose integers another call reads for one of its operands.

    With static ranges, all that read a convolution's input read its integers, so that the floats
    need not be stored. A matmul's input stays in floats for the others: a transformer's residual
    stream has outliers, and would lose too much.
    """
    shared = {
        x: key
        for key, site in reversed(list(sites.items()))
        if isinstance(way := plan.get(key), Integers) and isinstance(way.encoding, Static)
        if site.layer and site.layer.family.takes_images
        if (x := site.layer.call.args[0]) in graph.bindings
    }
    layers = {site.calls[0] for site in sites.values() if site.layer}
    readers = ((var, x) for x in shared for var in graph.consumers[x] if var is not None)
    return {
        (var, x): shared[x]
        for var, x in readers
        if var not in layers and op_name(graph.bindings[var])
    }


def apply(graph: Graph, sites: Sites, plan: Plan) -> tuple[Graph, list[Encoding]]:
    """Each quantiser is tapped, and named for the first layer that reads it. Also return the
    encoding of each.
    """
    keys = {site.calls[0]: key for key, site in sites.items() if site.weights is not None}
    shared = shared_integers(graph, sites, plan)
    rounded: dict[tuple[Expr, object], Var] = {}
    taps: dict[str, Var] = {}
    encodings: list[Encoding] = []

    def input_of(rewriter: Rewriter, key: Hashable) -> Var:
        x, way = rewriter.current(graph.reads[sites[key].calls[0]][0]), plan[key]
        assert isinstance(way, Integers)
        if (same := (x, (way.encoding, id(way.factors)))) not in rounded:
            read = partial(_evened, rewriter, x, way.factors)
            integers, rounded[same] = way.encoding.emit(rewriter, read)
            taps[f"{len(taps)}: the input of {sites[key].name}"] = integers
            encodings.append(way.encoding)
        return rounded[same]

    def rule(rewriter: Rewriter, var: Var, call: Call) -> Expr | None:
        if (way := plan.get(keys.get(var), EXACT)) is EXACT:
            own = (x for x in graph.reads[var] if (var, x) in shared)
            read = {rewriter.current(x): input_of(rewriter, shared[var, x]) for x in own}
            return calls.substitute(call, read) if read else None
        if isinstance(way, StoredBytes) and not way.position:
            return _looked_up(rewriter, call, way.weights)
        x = input_of(rewriter, keys[var]) if isinstance(way, Integers) else call.args[0]
        if isinstance(way, Floats):
            weights = rewriter.derive(calls.value_of(call.args[1]), call.args[1:])
            known = rewriter.provenance[weights]
            rewriter.provenance[weights] = replace(known, precision=way.precision)
        else:
            assert isinstance(way, Integers | StoredBytes)
            weights = rewriter.derive(way.weights.values, call.args[1:], way.weights)
        return rewriter.emit(calls.remade(call, [x, weights]), graph.sources[var])

    return replace(rewrite(graph, rule), taps=taps), encodings


def _evened(rewriter: Rewriter, x: Expr, factors: Array | None) -> Expr:
    return x if factors is None else rewriter.emit(relax.op.multiply(x, rewriter.weight(factors)))


def _looked_up(rewriter: Rewriter, call: Call, table: Quantized) -> Var:
    """Look up the rows' integers, and their scales."""
    integers, scales = (
        rewriter.emit(
            calls.remade(call, [rewriter.derive(x, call.args[:1]), call.args[1]]), ["take"]
        )
        for x in (table.integers, table.scales)
    )
    return rewriter.emit(
        relax.op.multiply(rewriter.emit(relax.op.astype(integers, "float32")), scales)
    )


def with_plan(model: Model, graph: Graph, sites: Sites, plan: Plan) -> Model:
    """Where integers change its values, its reference becomes the graph with those, in floats."""
    graph, encodings = apply(graph, sites, plan)
    parts, weightless = list(graph.within()), plan.get(WEIGHTLESS)
    traced = replace(
        model.traced,
        module=graph.to_module(),
        provenance={x: own for each in parts for x, own in each.provenance.items()},
        taps=graph.taps,
        layer_names={
            var: name
            for each in parts
            for var, ops in each.sources.items()
            for name in layers_of(ops)
        },
        branches=(),
        weightless=weightless.precision if isinstance(weightless, Floats) else None,
    )
    model = replace(model, traced=traced, resized=None, reweighted=None)
    if all(isinstance(way, Floats) for way in plan.values()):
        return model
    taps, rounds_floats = [*graph.taps.values()], any(isinstance(x, Floats) for x in plan.values())
    refitted = {
        reader: number
        for number, encoding in enumerate(encodings)
        if rounds_floats and isinstance(encoding, ByRow)
        for floats in graph.consumers[taps[number]]
        for reader in graph.consumers[floats]
    }
    reference = SameIntegers(Interpreter(graph, model, taps), [*graph.taps], refitted)
    return replace(model, reference=reference, steered=reference.steered, unrounded=None)

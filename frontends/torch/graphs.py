"""Imports a graph of ATen operators that has been traced already, as torch.compile's parts are."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import fx

from fusetune.core.arrays import Array, from_torch, random_array, to_torch
from fusetune.core.errors import FusetuneError, summarize
from fusetune.frontends.algebra.graph import trace_graph
from fusetune.frontends.algebra.tensor import Tensor
from fusetune.frontends.algebra.trace import CURRENT
from fusetune.frontends.inputs import Given
from fusetune.frontends.model import Model, NamedReference, numbered_outputs
from fusetune.frontends.regions import over_regions
from fusetune.frontends.sizes import Declared, Sizes, Sizing, fix_sizes
from fusetune.frontends.torch.alike import Outlined
from fusetune.frontends.torch.evaluation import run_in_float64
from fusetune.frontends.torch.traces import Trace, Traces
from fusetune.frontends.torch.translate import translate_graph

Constants = Mapping[fx.Node, torch.Tensor]


@dataclass(frozen=True)
class AtenGraph:
    """A decomposed `graph` with no writes, each of whose placeholders is an input or a constant.

    `reference` computes the results from those two, by the operators as they were before.
    """

    graph: fx.Graph
    constants: Constants
    inputs: Sequence[fx.Node]
    results: Sequence[fx.Node]
    reference: Callable[[Sequence[torch.Tensor], Constants], Sequence[torch.Tensor]]
    literals: Container[fx.Node] = ()
    """The constants that are written in the model's code."""


@dataclass(frozen=True)
class RangedAtenGraph:
    """The inputs' `shapes` have names among their lengths. `at` traces it at sizes for those,
    with a symbol for each name that it is also given.
    """

    shapes: Sequence[Sizes | None]
    at: Callable[[Mapping[str, int], Collection[str]], AtenGraph]


def import_graph(
    source: AtenGraph | RangedAtenGraph, given: Given, changed: Mapping[str, Array] | None = None
) -> list[Model]:
    """`given` has an example of each input. `changed` has other values for some constants."""
    if isinstance(source, AtenGraph):
        fixed = source
        source = RangedAtenGraph([None] * len(fixed.inputs), lambda *_: fixed)
    declared = [Declared(f"tensors_{i}", shape) for i, shape in enumerate(source.shapes)]
    weights = dict(changed or {})

    def trace(sizing: Sizing, _strict: bool) -> Trace[AtenGraph]:
        try:
            graph = source.at(sizing.sizes, [each.name for each in sizing.box])
        except Exception as error:
            raise FusetuneError(
                f"torch cannot trace it with symbols: {summarize(error)}"
            ) from error
        return Trace(graph, _outlined, sizing)

    sizings = fix_sizes(declared, given)
    traces = Traces(sizings[0], trace)

    def model(sizing: Sizing) -> Model:
        graph = traces.serving(sizing.box) if sizing.box else source.at(sizing.sizes, ())
        own = {n: to_torch(weights[n.name]) for n in graph.constants if n.name in weights}
        return replace(
            _model(replace(graph, constants={**graph.constants, **own}), sizing),
            reweighted=lambda others: import_graph(source, given, {**weights, **others}),
        )

    models = over_regions(sizings, model, has_steps=False)
    return [_with_telling_integers(each, given.seed) for each in models]


def _outlined(source: AtenGraph) -> Outlined:
    numbers = {node: f"input {number}" for number, node in enumerate(source.inputs)}
    return Outlined(source.graph, source.inputs, {**source.constants, **numbers})


def _model(source: AtenGraph, sizing: Sizing) -> Model:
    def translate(tensors: Sequence[Tensor]) -> list[Tensor]:
        for node, weight in source.constants.items():
            if weight.dtype == torch.float32:
                CURRENT.get().weights[node.name] = from_torch(weight)
        inputs = dict(zip(source.inputs, tensors, strict=True))
        names = {node: node.name for node in source.constants}
        return translate_graph(
            source.graph, source.constants, inputs, source.results, names, source.literals
        )

    def reference(inputs: Mapping[str, Array]) -> list[Array]:
        tensors = [to_torch(np.array(inputs[spec.name])) for spec in sizing.inputs]
        with torch.no_grad():
            return list(map(from_torch, source.reference(tensors, source.constants)))

    traced, names = trace_graph(sizing, translate), numbered_outputs(len(source.results))
    exact = partial(run_in_float64, reference)
    return Model(traced, names, sizing, NamedReference("torch", reference), exact=exact)


def _with_telling_integers(model: Model, seed: int) -> Model:
    """Verification keeps integer examples, and a first call is often a warm-up on zeros, which
    would prove little. So those are drawn at random, if torch accepts that.
    """
    examples, rng = model.sizing.given, np.random.default_rng(seed)
    specs = (replace(spec, shape=examples[spec.name].shape) for spec in model.inputs)
    zeros = [s for s in specs if "int" in s.dtype and not examples[s.name].any()]
    if not zeros:
        return model
    drawn = {**examples, **{spec.name: random_array(spec, rng) for spec in zeros}}
    try:
        model.reference(drawn)
    except (IndexError, RuntimeError, ValueError):
        return model
    return replace(model, sizing=replace(model.sizing, given=drawn))

"""From the fused graphs and their chosen schedules to a module's file, with its manifest."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fusetune.backends.backend import Backend
from fusetune.codegen.plan import make_plan
from fusetune.core.errors import FusetuneError, summarize
from fusetune.core.signature import TensorSpec
from fusetune.core.size import at, spelled_ranges
from fusetune.formats.manifest import (
    Formulas,
    Manifest,
    Variant,
    Whole,
    append_manifest,
    format_for,
)
from fusetune.frontends.model import Model
from fusetune.fusion.ir.fused import FusedGraph
from fusetune.pipeline.functions import Functions
from fusetune.runtime.module import Module
from fusetune.runtime.module_file import open_module
from fusetune.search.choose import Choice
from fusetune.system.cache import trim_cached_code
from fusetune.system.scratch import scratch_folder
from fusetune.system.versions import versions


def function_name(variant: int) -> str:
    return f"main_{variant}" if variant else "main"


@dataclass(frozen=True)
class Draft:
    """A module's file, which is not loaded yet, since even that can run its kernels."""

    path: Path
    choices: Sequence[Choice]
    manifest: Manifest
    spills: bool
    """Whether any of its kernels spills registers."""

    def open(self, backend: Backend[Any]) -> Module:
        return open_module(self.path, backend.built_threads, backend.place, must_run=False)


def make_module(
    models: Sequence[Model],
    graphs: Sequence[FusedGraph],
    backend: Backend[Any],
    folder: Path,
    choices: Sequence[Choice],
    *,
    dependent_launch: bool = False,
) -> Draft:
    """Write a new file in `folder`."""
    backend = backend.held_to(choice.task.workload for choice in choices)
    functions, pairs = Functions(graphs, choices), enumerate(zip(models, graphs, strict=True))
    variants = tuple(_variant(number, model, graph, functions) for number, (model, graph) in pairs)
    _require_same_outputs(variants)
    manifest = Manifest(variants, backend.device, versions(), backend.ptx_release, dependent_launch)
    manifest = replace(
        manifest,
        format=format_for(variants, backend.device),
        state=_state(graphs),
        journaled=_journaled(graphs),
        decoder=models[0].decoder,
        launcher=True,
    )
    with scratch_folder() as sources:
        path = sources / "module.so"
        try:
            spills = _write(manifest, graphs, functions, backend, path)
        except Exception as error:
            raise FusetuneError(f"compiling the module failed with {summarize(error)}") from error
        return Draft(path.replace(folder / f"{uuid.uuid4().hex}.so"), choices, manifest, spills)


def _write(
    manifest: Manifest,
    graphs: Sequence[FusedGraph],
    functions: Functions,
    backend: Backend[Any],
    path: Path,
) -> bool:
    weights, pairs = backend.new_weights(path.parent), zip(manifest.variants, graphs, strict=True)
    plans = [
        make_plan(variant, graph.built, functions.of(graph), weights, manifest.journaled)
        for variant, graph in pairs
    ]
    compiled = backend.compile_module(plans, functions, weights, manifest.dependent_launch)
    backend.link(compiled, path, backend.write_sources(plans, weights, path.parent))
    trim_cached_code()
    append_manifest(path, replace(manifest, weights=tuple(weights.described)))
    return backend.spilled_bytes(compiled) > 0


def _require_same_outputs(variants: Sequence[Variant]) -> None:
    """Only their shapes may differ among the regions, since a caller does not see those."""

    def listed(variant: Variant) -> str:
        specs = ", ".join(f"{spec.name} of {spec.dtype}" for spec in variant.results)
        return f"[{specs}]"

    for variant in variants:
        if listed(first := variant.regions_among(variants)[0]) != listed(variant):
            raise FusetuneError(
                f"the model returns {listed(first)} at {spelled_ranges(first.region)}, but "
                f"{listed(variant)} at {spelled_ranges(variant.region)}; build a module for each"
            )


def _state(graphs: Sequence[FusedGraph]) -> tuple[TensorSpec, ...]:
    first, *others = (tuple(each.spec for each in graph.state.values()) for graph in graphs)
    if any(each != first for each in others):
        raise FusetuneError(
            "the model changes other buffers at some of its sizes; build each alone"
        )
    return first


def _journaled(graphs: Sequence[FusedGraph]) -> tuple[str, ...]:
    first, *others = ([g.state[each.state].spec.name for each in g.journals] for g in graphs)
    return tuple(name for name in dict.fromkeys(first) if all(name in each for each in others))


def _variant(number: int, model: Model, graph: FusedGraph, functions: Functions) -> Variant:
    whole = model.sizing.whole
    inputs = model.sizing.inputs_with({each.name: each.size for each in whole})
    variant = Variant(
        function="" if graph.state or whole else function_name(number),
        sizes=model.sizing.sizes,
        inputs=model.inputs,
        outputs=_outputs(model, graph),
        kernels=functions.kernels(graph, model.sizing.sizes),
        checks=at(model.traced.checks, model.sizing.sizes),
        entry=model.entry,
        part_of=Whole(whole, inputs) if whole else None,
    )
    if (ranged := graph.ranged) is None:
        return variant
    switches = tuple(functions.switch(graph, call) for call in ranged.graph.calls)
    formulas = Formulas(ranged.inputs, _outputs(model, ranged.graph), ranged.checks, switches)
    return replace(variant, function="", ranges=ranged.ranges, formulas=formulas)


def _outputs(model: Model, graph: FusedGraph) -> tuple[TensorSpec, ...]:
    results = zip(model.output_names, graph.results, model.traced.forms, strict=False)
    return tuple(
        TensorSpec(
            name, result.shape, form.dtype, length_axis=form.length_axis, replaces=form.replaces
        )
        for name, result, form in results
    )

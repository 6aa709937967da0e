"""What fusion did to a model, and what it refused. Nothing is run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fusetune.core.device import Device
from fusetune.core.size import Range
from fusetune.fusion.ir.fused import FusedGraph, Refusal
from fusetune.fusion.ir.names import layers_of
from fusetune.fusion.ir.reasons import cause_in
from fusetune.fusion.options import FUSIONS
from fusetune.pipeline.functions import Functions
from fusetune.pipeline.progress import Reporter
from fusetune.pipeline.request import Request
from fusetune.pipeline.rivals import fastest
from fusetune.pipeline.setting import prepare
from fusetune.pipeline.stages import fused, fusion_options, import_and_fuse, rival_graphs
from fusetune.search.choose import choose
from fusetune.search.task import make_tasks


@dataclass(frozen=True)
class Totals:
    """`traffic_bytes` counts each element that each kernel reads or writes, once."""

    kernels: int
    traffic_bytes: int
    estimated_ms: float


@dataclass(frozen=True)
class ExplainedKernel:
    name: str
    ops: tuple[str, ...]
    template: str
    knobs: Mapping[str, int]
    origin: str
    traffic_bytes: int
    flops: int
    source: str | None
    layers: tuple[str, ...]
    time_ms: float | None
    """Where a record has it."""
    grids: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Refused:
    fusion: str
    ops: tuple[str, ...]
    reason: str
    times: int
    layers: tuple[str, ...]
    advice: str


@dataclass(frozen=True)
class Explanation:
    """`before` is the model with every fusion turned off. Of `regions`, the first is explained."""

    device: Device
    operators: int
    before: Totals
    after: Totals
    bytes_saved: int
    estimated_speedup: float
    kernels: tuple[ExplainedKernel, ...]
    refused: tuple[Refused, ...]
    regions: tuple[tuple[Range, ...], ...]


def explain(request: Request, reporter: Reporter, *, with_source: bool) -> Explanation:
    with reporter.watching():
        return _explained(request, reporter, with_source)


def _explained(request: Request, reporter: Reporter, with_source: bool) -> Explanation:
    setting = prepare(request)
    backend, device = setting.backend, setting.device
    converted, graphs, _ = import_and_fuse(request, backend, reporter, setting.index)
    models = converted.models
    graph = fastest(
        graphs[0], rival_graphs(request, setting, models, graphs), setting.index, device
    )
    model = models[0]
    unfused = replace(
        fusion_options(request, backend), disabled=frozenset(FUSIONS), dump_folder=None
    )
    before = _totals(fused(unfused, model)[1], device)
    after = _totals(graph, device)
    tasks = make_tasks([graph], device)
    choices = choose(tasks, setting.index, backend.spills, shipped=request.shipped)
    chosen = {choice.task.workload: choice for choice in choices}
    sources = {
        workload: backend.source(choice.schedule.function, choice.task.name)
        for workload, choice in chosen.items()
        if with_source
    }
    built = Functions([graph], choices).kernels(graph, model.sizing.sizes)
    kernels = (
        ExplainedKernel(
            name=choice.task.name,
            ops=call.ops,
            template=choice.schedule.template.name,
            knobs=choice.schedule.knobs,
            origin=choice.origin,
            traffic_bytes=call.workload.touched_bytes,
            flops=call.workload.flops,
            source=sources.get(call.workload),
            layers=call.layers,
            time_ms=1e3 * choice.seconds if choice.origin == "measured" else None,
            grids=kernel.grids,
        )
        for call, kernel in zip(graph.calls, built, strict=True)
        for choice in [chosen[call.workload]]
    )
    refused = (
        Refused(
            r.fusion, r.ops, r.reason, count, _layers(r, graph.refusals), cause_in(r.reason).value
        )
        for r, count in Counter(graph.refusals).items()
    )
    return Explanation(
        device=device,
        operators=graph.operators,
        before=before,
        after=after,
        bytes_saved=before.traffic_bytes - after.traffic_bytes,
        estimated_speedup=before.estimated_ms / after.estimated_ms,
        kernels=tuple(kernels),
        refused=tuple(refused),
        regions=tuple(dict.fromkeys(each.sizing.region for each in models if each.sizing.whole)),
    )


def _layers(refusal: Refusal, among: Sequence[Refusal]) -> tuple[str, ...]:
    return layers_of(op for each in among if each == refusal for op in each.ops)


def _totals(graph: FusedGraph, device: Device) -> Totals:
    """A kernel takes its launch, and then as long as its bytes or its operations, at full rate."""
    (flops, bandwidth, launch), runs = device.roofline, graph.runs.items()
    seconds = sum(n * (launch + max(w.flops / flops, w.touched_bytes / bandwidth)) for w, n in runs)
    return Totals(len(graph.calls), sum(n * w.touched_bytes for w, n in runs), 1e3 * seconds)

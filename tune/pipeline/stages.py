"""The whole path: import, fuse, search, build, verify, save."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fusetune.codegen import dependent_launch
from fusetune.codegen.spills import spills
from fusetune.codegen.target import check_sizes
from fusetune.core.device import Device, Gpu
from fusetune.core.driver import local_gpu
from fusetune.core.host import host_device
from fusetune.core.obstacles import obstacle
from fusetune.frontends.model import Model, Reference
from fusetune.frontends.resolve import import_model
from fusetune.frontends.rounding import round_models
from fusetune.fusion.ir.fused import FusedGraph
from fusetune.fusion.options import FusionOptions
from fusetune.fusion.passes import fuse
from fusetune.measure.compare import MODEL_TOLERANCES
from fusetune.measure.fresh_process import run_in_fresh_process
from fusetune.measure.measurer import Measurer
from fusetune.measure.race import Race, race_modules
from fusetune.measure.verify_module import draw_samples, largest_error, verify_module
from fusetune.pipeline.make_module import function_name, make_module, ptx_release
from fusetune.pipeline.progress import Reporter
from fusetune.pipeline.request import Request
from fusetune.pipeline.setting import Setting, prepare
from fusetune.records.log import append_records, check_appendable
from fusetune.records.record import Record
from fusetune.runtime.latency import median_latency_ms
from fusetune.runtime.module import Module
from fusetune.search.choose import choose, make_model
from fusetune.search.task import Task, make_tasks
from fusetune.search.tuner import Tuner


@dataclass(frozen=True)
class SearchResult:
    """`thinking` is the part of the `seconds` that went into training and ranking."""

    trials: int = 0
    seconds: float = 0
    thinking: float = 0
    notes: tuple[str, ...] = ()
    was_interrupted: bool = False


@dataclass(frozen=True)
class Outcome:
    """A module, and how it came about. `error` is the largest, relative to `reference`.

    It and each variant's latency are None for a module that cannot run on this machine.
    """

    module: Module
    device: Device
    log: Path
    search: SearchResult
    latencies_ms: tuple[float | None, ...]
    dependent_launch: Race | None
    """How the module with it did against the one without, where they were raced."""
    reference: str
    error: float | None
    quantization_error: float | None
    """Relative to the model before its weights were rounded."""
    notes: tuple[str, ...]
    cautions: tuple[str, ...]
    """What weakens the verification."""


def import_and_fuse(
    request: Request, device: Device, reporter: Reporter
) -> tuple[list[Model], list[FusedGraph], Reference]:
    """Return the model at each of its sizes, the same fused, and its reference before rounding."""
    reporter.stage("importing the model")
    models = import_model(request.model, request.given)
    original = models[0].reference
    if request.fusion.quantization:
        models = round_models(models, request.fusion.quantization)
    graphs = [fuse(m.module, _fusion(request, i)) for i, m in enumerate(models)]
    check_sizes((workload for graph in graphs for workload in graph.functions), device)
    return models, graphs, original


def _fusion(request: Request, variant: int) -> FusionOptions:
    folder = request.fusion.dump_folder
    if folder is None or not variant:
        return request.fusion
    return replace(request.fusion, dump_folder=folder / function_name(variant))


def compile_model(request: Request, reporter: Reporter) -> Outcome:
    """Search if the request has a budget, then build."""
    setting = prepare(request)
    device, log, index = setting.device, setting.log, setting.index
    cannot_run = obstacle(device, request.gpu, ptx_release(device))
    # The workers start while the model is imported.
    measuring = nullcontext() if request.budget is None else Measurer(setting.remote, request.gpu)
    with measuring as measurer:
        models, graphs, original = import_and_fuse(request, device, reporter)
        samples = [] if cannot_run else [draw_samples(each, request.seed) for each in models]
        tasks = make_tasks(graphs, device)
        search = (
            _search(request, setting, tasks, measurer, reporter) if measurer else SearchResult()
        )
    unused = (each.reason for each in graphs[0].refusals if each.fusion == "patterns")
    left = [each.ops for each in graphs[0].refusals if each.fusion == "quantize"]
    notes = [*models[0].notes, *dict.fromkeys(unused), *search.notes]
    if left:
        notes.append(f"{len(left)} layer(s) keep float32 weights; `fusetune explain` says why")

    reporter.stage("building the module")
    choices = choose(tasks, index, spills, shipped=request.shipped)
    make = partial(make_module, models, graphs, choices, device, request.gpu)
    module, race = make(), None
    error: float | None = None
    quantization_error: float | None = None
    latencies: tuple[float | None, ...] = (None,) * len(models)
    if cannot_run:
        cautions: tuple[str, ...] = (
            f"nothing was run, so the module is neither verified nor timed: it {cannot_run}",
        )
    else:
        here = (
            local_gpu(request.gpu)
            if isinstance(device, Gpu)
            else host_device(device.isa, device.threads)
        )
        if device != here:
            notes.append(f"the module was verified and timed on this machine's {here}")
        elif _races_dependent_launch(module, device) and not search.was_interrupted:
            reporter.stage("timing the module with and without dependent launch")
            rival = make(dependent_launch=True)
            race = race_modules(module, rival, [own[0].inputs for own in samples], request.gpu)
            module = rival if race.is_won else module
        reporter.stage(f"verifying against {models[0].reference.name}")
        calls = [sample.inputs for own in samples for sample in own]
        gpu = request.gpu if isinstance(device, Gpu) else None
        results = iter(run_in_fresh_process(module, gpu, calls))
        verdicts = [
            verify_module([next(results) for _ in own], model, own, _tolerance(request, model))
            for model, own in zip(models, samples, strict=True)
        ]
        error = max(each.error for each in verdicts)
        if request.fusion.quantization:
            quantization_error = largest_error(module, original, samples[0][0].inputs)
        cautions = tuple(dict.fromkeys(note for each in verdicts for note in each.notes))
        latencies = tuple(median_latency_ms(module, own[0].inputs) for own in samples)
    if request.output is not None:
        module.save(request.output)
    return Outcome(
        module=module,
        device=device,
        log=log,
        search=search,
        latencies_ms=latencies,
        dependent_launch=race,
        reference=models[0].reference.name,
        error=error,
        quantization_error=quantization_error,
        notes=tuple(notes),
        cautions=cautions,
    )


def _races_dependent_launch(module: Module, device: Device) -> bool:
    """The second build is worth its time only to a user who has tuned."""
    kernels = [kernel for variant in module.variants for kernel in variant.kernels]
    return (
        isinstance(device, Gpu)
        and device.capability >= dependent_launch.OLDEST_CAPABILITY
        and any(sum(each.launches for each in variant.kernels) > 1 for variant in module.variants)
        and any(kernel.origin == "measured" for kernel in kernels)
    )


def _search(
    request: Request,
    setting: Setting,
    tasks: Sequence[Task],
    measurer: Measurer,
    reporter: Reporter,
) -> SearchResult:
    assert request.budget is not None
    check_appendable(setting.log)
    reporter.stage(f"searching {len(tasks)} distinct kernels for {setting.device}")
    start, was_interrupted = time.monotonic(), False
    model = make_model(tasks, setting.index, request.shipped)

    def save(record: Record) -> None:
        append_records(setting.log, [record])

    with reporter.search() as report:
        tuner = Tuner(
            tasks, setting.index, model, measurer, request.budget, request.seed, save, report
        )
        try:
            tuner.run()
        except KeyboardInterrupt:
            if request.output is None:
                raise
            was_interrupted = True
        notes = [*tuner.notes.values(), *(setting.remote.notes if setting.remote else ())]
    if was_interrupted:
        reporter.stage("interrupted: the best so far is built, unless Ctrl-C comes again")
        notes.append("the search was interrupted; the same command carries on")
    return SearchResult(
        tuner.trials, time.monotonic() - start, tuner.thinking, tuple(notes), was_interrupted
    )


def _tolerance(request: Request, model: Model) -> float:
    """A source that computes in float16 is no more exact than a module that does."""
    precision = "fp16" if model.traced.widened else request.fusion.precision
    return request.tolerance or MODEL_TOLERANCES[precision]

"""The whole path: import, fuse, search, build, verify, save."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from fusetune.backends.backend import Backend
from fusetune.core.arrays import Array
from fusetune.core.device import Device
from fusetune.core.errors import FusetuneError
from fusetune.core.precision import NARROW
from fusetune.core.region import Undecided, refusal
from fusetune.frontends.model import Model
from fusetune.frontends.quantize import quantize
from fusetune.frontends.resolve import import_model
from fusetune.fusion.ir.fused import FusedGraph
from fusetune.fusion.options import BY_SIZE, FusionOptions
from fusetune.fusion.passes import fuse_traced
from fusetune.measure.conversations import Inputs
from fusetune.measure.measurer import Measurer
from fusetune.measure.race import Race
from fusetune.measure.verify_module import largest_error
from fusetune.pipeline.fallback import Fallback
from fusetune.pipeline.launch_race import is_worth_a_race, race_dependent_launch
from fusetune.pipeline.make_module import Draft, function_name, make_module
from fusetune.pipeline.notes import model_notes, schedule_notes
from fusetune.pipeline.progress import Reporter
from fusetune.pipeline.request import Request
from fusetune.pipeline.search_race import Racer, SearchRace, differ
from fusetune.pipeline.setting import Setting, prepare
from fusetune.pipeline.verifier import Verifier, cause_of
from fusetune.ranges.instances import with_instances
from fusetune.records.log import append_records
from fusetune.records.record import Record
from fusetune.runtime.latency import median_latency_ms
from fusetune.runtime.module import Module
from fusetune.schedules.registry import families_on
from fusetune.search.choose import Choice, choose, make_model
from fusetune.search.cost_model import CostModel
from fusetune.search.task import Task, make_tasks
from fusetune.search.tuner import Tuner
from fusetune.system.scratch import scratch_folder

_YOUNG_OBJECTS = 100_000
_RACING_SHARE = 0.06
"""Of the search's time, for each of the two races that follow it."""


@dataclass(frozen=True)
class SearchResult:
    """`thinking` is the part of the `seconds` that went into training and ranking."""

    trials: int = 0
    seconds: float = 0
    thinking: float = 0
    notes: tuple[str, ...] = ()
    was_interrupted: bool = False
    race: SearchRace | None = None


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
    """Relative to the model before it was quantised."""
    notes: tuple[str, ...]
    cautions: tuple[str, ...]
    """What weakens the verification, and what it made the module do without."""


def import_and_fuse(
    request: Request, backend: Backend[Any], reporter: Reporter
) -> tuple[list[Model], list[FusedGraph], Model]:
    """Return the model at each size or region, the same fused, and the first as it was imported."""
    reporter.stage("importing the model")
    models = import_model(request.model, request.given)
    original = models[0]
    if request.fusion.quantization:
        models = quantize(models, request.fusion.quantization)
    if request.conversion:
        reporter.stage("choosing the integers")
        models = request.conversion(models)
    reporter.stage("fusing its operators")
    pairs = [fused(fusion_options(request, backend, n), each) for n, each in enumerate(models)]
    models, graphs = [model for model, _ in pairs], [graph for _, graph in pairs]
    backend.check_sizes(workload for graph in graphs for workload in graph.built.functions)
    return models, graphs, original


def fused(options: FusionOptions, model: Model) -> tuple[Model, FusedGraph]:
    """Over ranges, both come back at the typical sizes."""
    # These would join the weights of a region with fixed sizes, which the others read singly.
    if model.sizing.has_ranges:
        options = replace(options, disabled=options.disabled | BY_SIZE)
    try:
        return with_instances(model, fuse_traced(model.traced, options))
    except Undecided as error:
        raise refusal(model.sizing.box, error) from error


def fusion_options(request: Request, backend: Backend[Any], variant: int = 0) -> FusionOptions:
    folder = request.fusion.dump_folder
    folder = folder / function_name(variant) if folder and variant else folder
    narrow = [dtype for dtype, each in NARROW.items() if backend.kind in (each.back_ends or ())]
    families = families_on(backend.device)
    return replace(request.fusion, dump_folder=folder, families=families, narrow_types=narrow)


def compile_model(request: Request, reporter: Reporter) -> Outcome:
    """Search if the request has a budget, then build."""
    with reporter.watching(), _collecting_seldom():
        return _compiled(request, reporter)


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Tracing makes millions of objects, and each full collection goes through all of torch's."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _YOUNG_OBJECTS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def _compiled(request: Request, reporter: Reporter) -> Outcome:
    outcome, inputs, unquantized = _verified(request, reporter)
    # The source's weights go before running the module brings its own into memory.
    if outcome.module.decoder:
        gc.collect()
    module = outcome.module
    if inputs:
        reporter.stage("timing the module")
    if unquantized is not None:
        outcome = replace(outcome, quantization_error=largest_error(module, inputs[0], unquantized))
    if inputs:
        outcome = replace(outcome, latencies_ms=tuple(median_latency_ms(module, x) for x in inputs))
    if request.output is not None:
        module.save(request.output)
    return outcome


def _verified(
    request: Request, reporter: Reporter
) -> tuple[Outcome, Sequence[Inputs], Sequence[Array] | None]:
    """Return a module that is not timed yet. If it can run here, add each variant's inputs, and
    what the model gave on the first before it was quantised, if it was.
    """
    setting = prepare(request)
    backend, device = setting.backend, setting.device
    cannot_run = backend.obstacle(backend.ptx_release)
    # The workers start while the model is imported.
    measuring = nullcontext() if request.budget is None else Measurer(setting.remote, backend.index)
    with measuring as measurer:
        models, graphs, original = import_and_fuse(request, backend, reporter)
        reporter.stage("preparing the references and the kernels' schedules")
        verifier = None if cannot_run else Verifier(request, backend, models, graphs)
        tasks = make_tasks(graphs, device)
        cost_model, search, start = None, SearchResult(), list[Choice]()
        if measurer:
            cost_model = make_model(tasks, setting.index, request.shipped)
            start = choose(
                tasks, setting.index, backend.spills, shipped=request.shipped, model=cost_model
            )
            search = _search(request, setting, tasks, cost_model, measurer, reporter)
    notes = [*model_notes(models[0], graphs[0], request.fusion.precision, backend), *search.notes]

    reporter.stage("building the module")
    verdict, race, unquantized, inputs = None, None, None, list[Inputs]()
    with scratch_folder() as folder:
        make = partial(make_module, models, graphs, backend, folder)
        choosing = partial(choose, index=setting.index, shipped=request.shipped, model=cost_model)
        build = partial(_build, make, choosing, backend)
        draft = build(tasks)
        if verifier is None:
            module = draft.open(backend)
            cautions = [
                f"nothing was run, so the module is neither verified nor timed: it {cannot_run}"
            ]
        else:
            if device != (here := backend.device_here()):
                notes.append(f"the module was verified and timed on this machine's {here}")
            reporter.stage(f"verifying against {models[0].reference.name}")
            log = setting.log if device == here else None
            fallback = Fallback(tasks, build, verifier.verify, log, backend.index, reporter)
            draft, verdict = fallback.verified(draft)
            if (
                start
                and device == here
                and not search.was_interrupted
                and differ(start, draft.choices)
            ):
                reporter.stage("racing the new schedules against the starting ones, in the model")
                racer = Racer(models, graphs, make, verifier, _RACING_SHARE * search.seconds)
                try:
                    (draft, verdict), settled = racer.settle(start, (draft, verdict))
                    append_records(setting.log, settled.records)
                    for record in settled.records:
                        setting.index.add(record)
                    racer.retime(draft, choosing(tasks))
                    search = replace(search, race=settled)
                except FusetuneError as error:
                    notes.append(f"the search's schedules were not raced, as {cause_of(error)}")
            if device == here and is_worth_a_race(draft, backend) and not search.was_interrupted:
                reporter.stage("timing the module with and without dependent launch")
                module, verdict, race = race_dependent_launch(draft, verdict, make, verifier)
            else:
                module = draft.open(backend)
            cautions, inputs = list(verdict.notes), verifier.typical_inputs
            if request.fusion.quantization or request.conversion:
                unquantized = original.reference(inputs[0])
    notes += schedule_notes(draft.choices, backend)
    outcome = Outcome(
        module=module,
        device=device,
        log=setting.log,
        search=search,
        latencies_ms=(None,) * len(models),
        dependent_launch=race,
        reference=models[0].reference.name,
        error=verdict.error if verdict else None,
        quantization_error=None,
        notes=tuple(notes),
        cautions=tuple(cautions),
    )
    return outcome, inputs, unquantized


def _build(
    make: Callable[[Sequence[Choice]], Draft],
    choosing: Callable[..., list[Choice]],
    backend: Backend[Any],
    tasks: Sequence[Task],
) -> Draft:
    """A schedule that was never measured seldom spills. So kernels are compiled one by one, to
    find those that do, only once the whole module has shown that there is one.
    """
    draft = make(choosing(tasks))
    if draft.spills and (careful := choosing(tasks, spills=backend.spills)) != draft.choices:
        return make(careful)
    return draft


def _search(
    request: Request,
    setting: Setting,
    tasks: Sequence[Task],
    model: CostModel,
    measurer: Measurer,
    reporter: Reporter,
) -> SearchResult:
    assert request.budget is not None
    # A log that cannot be created fails here, before the first trial.
    append_records(setting.log, [])
    reporter.stage(f"searching {len(tasks)} distinct kernels for {setting.device}")
    start, was_interrupted = time.monotonic(), False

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

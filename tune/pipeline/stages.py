"""The whole path: find the candidates, tune them, select a module, verify it, time and save it."""

from __future__ import annotations

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from fusetune.backends.backend import Backend
from fusetune.core.device import Device
from fusetune.core.errors import FusetuneError
from fusetune.core.precision import FULL, NARROW
from fusetune.core.region import Undecided, refusal
from fusetune.core.workload import Workload
from fusetune.frontends.model import Model
from fusetune.frontends.quantize import quantize
from fusetune.frontends.resolve import import_model
from fusetune.fusion.ir.fused import FusedGraph
from fusetune.fusion.options import BY_SIZE, FusionOptions
from fusetune.fusion.passes import fuse_traced
from fusetune.measure.compare import largest_error
from fusetune.measure.conversations import Inputs
from fusetune.measure.measurer import Measurer
from fusetune.measure.race import Race
from fusetune.measure.verify_module import Sample, Verdict
from fusetune.mixing.convert import Converted
from fusetune.mixing.report import Mix
from fusetune.pipeline.make_module import Draft, function_name
from fusetune.pipeline.notes import model_notes, records_summary, rounding_note, schedule_notes
from fusetune.pipeline.progress import Reporter
from fusetune.pipeline.request import Request
from fusetune.pipeline.rivals import fastest, rivals_of, with_rivals
from fusetune.pipeline.search_race import SearchRace
from fusetune.pipeline.selection import Candidates, Selection
from fusetune.pipeline.setting import Setting, prepare
from fusetune.pipeline.verifier import Verifier
from fusetune.ranges.instances import with_instances
from fusetune.records.index import RecordIndex
from fusetune.records.log import append_records
from fusetune.records.record import Record
from fusetune.runtime.latency import median_latency_ms
from fusetune.runtime.module import Module
from fusetune.runtime.module_file import note_source_error
from fusetune.runtime.rehearsal import Rehearsal
from fusetune.schedules.registry import families_on, rounding_on
from fusetune.search.choose import Choice, choose, make_model
from fusetune.search.cost_model import CostModel
from fusetune.search.task import Task, make_tasks
from fusetune.search.tuner import Tuner
from fusetune.system.scratch import scratch_folder

_YOUNG_OBJECTS = 100_000
_RETREATS = (0.9, 0.5, 0)


@dataclass(frozen=True)
class SearchResult:
    """`thinking` is the part of the `seconds` that went into training and ranking."""

    trials: int = 0
    seconds: float = 0
    thinking: float = 0
    notes: tuple[str, ...] = ()
    was_interrupted: bool = False
    start: Sequence[Choice] = ()
    """What a build would have chosen before the search."""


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
    search_race: SearchRace | None
    dependent_launch: Race | None
    """How the module with it did against the one without, where they were raced."""
    reference: str
    error: float | None
    quantization_error: float | None
    """Relative to the model before it was quantised."""
    simulated_error: float
    """The largest that the choice of the layers' precisions has seen."""
    mix: Mix | None
    records: str
    """What the user's records did for the module, if there are any."""
    notes: tuple[str, ...]
    cautions: tuple[str, ...]
    """What weakens the verification, and what it made the module do without."""


def import_and_fuse(
    request: Request, backend: Backend[Any], reporter: Reporter, index: RecordIndex | None = None
) -> tuple[Converted, list[FusedGraph], Model]:
    """Return the model at each size or region, the same fused, and the first as it was imported."""
    reporter.stage("importing the model")
    models = import_model(
        request.model, replace(request.given, allows_halves=backend.widens_halves)
    )
    original = models[0]
    if request.fusion.quantization:
        models = quantize(models, request.fusion.quantization)
    converted = Converted(models)
    if request.conversion:
        reporter.stage("choosing each layer's precision")
        timer = partial(_timed, request, backend, index or RecordIndex([]))
        converted = request.conversion(models, backend.mixable, timer)
    reporter.stage("fusing its operators")
    pairs = [
        fused(fusion_options(request, backend, n), each) for n, each in enumerate(converted.models)
    ]
    models, graphs = [model for model, _ in pairs], [graph for _, graph in pairs]
    backend.check_sizes(workload for graph in graphs for workload in graph.built.functions)
    return replace(converted, models=models), graphs, original


def _timed(
    request: Request, backend: Backend[Any], index: RecordIndex, model: Model
) -> tuple[FusedGraph, dict[Workload, float]]:
    options = replace(fusion_options(request, backend), dump_folder=None)
    graph = replace(fused(options, model)[1], ranged=None)
    choices = choose(make_tasks([graph], backend.device), index, shipped=request.shipped)
    return graph, {each.task.workload: each.seconds for each in choices}


def fused(options: FusionOptions, model: Model) -> tuple[Model, FusedGraph]:
    """Over ranges, both come back at the typical sizes."""
    # These would join the weights of a region with fixed sizes, which the others read singly.
    if model.sizing.has_ranges:
        options = replace(options, disabled=options.disabled | BY_SIZE)
    try:
        return with_instances(model, fuse_traced(model.traced, options))
    except Undecided as error:
        raise refusal(model.sizing.box, error) from error


def rival_graphs(
    request: Request, setting: Setting, models: Sequence[Model], graphs: Sequence[FusedGraph]
) -> list[FusedGraph]:
    """There are none where nothing is measured, and nothing has been."""
    options = replace(fusion_options(request, setting.backend), dump_folder=None)
    if request.budget is None and not setting.index.groups:
        return []
    return rivals_of(graphs, lambda daring: fused(replace(options, daring=daring), models[0])[1])


def fusion_options(request: Request, backend: Backend[Any], variant: int = 0) -> FusionOptions:
    folder = request.fusion.dump_folder
    folder = folder / function_name(variant) if folder and variant else folder
    own = replace(request.fusion, dump_folder=folder, families=families_on(backend.device))
    if backend.is_gpu:
        return replace(own, narrow_types=list(NARROW), is_for_gpu=True)
    return replace(own, rounding=rounding_on(backend.device), allows_halves=backend.widens_halves)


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
    outcome, inputs = _within_tolerance(request, reporter)
    module = outcome.module
    if inputs:
        reporter.stage("timing the module")
        outcome = replace(outcome, latencies_ms=tuple(median_latency_ms(module, x) for x in inputs))
    if request.output is not None:
        module.save(request.output)
    return outcome


def _within_tolerance(request: Request, reporter: Reporter) -> tuple[Outcome, Sequence[Inputs]]:
    """A module's roundings are not quite those by which its layers were chosen. If that takes it
    beyond the tolerance, they are chosen again with less of it, and in the end with none.
    """
    outcome, inputs = _with_source_error(request, reporter)
    for caution in _RETREATS if (conversion := request.conversion) else ():
        assert conversion is not None
        if not conversion.tolerance < min(error := outcome.quantization_error or 0, 1):
            break
        reporter.stage(f"the module's error is {error:.1e}, so its layers are chosen again")
        share = caution * outcome.simulated_error / error
        conversion, search = replace(conversion, share=share), outcome.search
        outcome, inputs = _with_source_error(
            replace(request, conversion=conversion, budget=None), reporter
        )
        outcome = replace(outcome, search=search)
    if conversion and conversion.tolerance < min(error := outcome.quantization_error or 0, 1):
        raise FusetuneError(
            f"even with every layer in float32, the module's error is {error:.1e}; give a "
            "larger --tolerance"
        )
    return outcome, inputs


def _with_source_error(request: Request, reporter: Reporter) -> tuple[Outcome, Sequence[Inputs]]:
    outcome, inputs, unrounded = _built(request, reporter)
    # The source's weights go before running the module brings its own into memory.
    if (module := outcome.module).decoder:
        gc.collect()
    if unrounded:
        outputs = (Rehearsal(module).first_call(each.inputs)().values() for each in unrounded)
        error = max(map(largest_error, outputs, (each.expected for each in unrounded)))
        # Those samples are of the first variant, and a decoder's rounds nothing but weights.
        is_lowered = request.fusion.precision != FULL
        note_source_error(module, max(error, outcome.error or 0) if is_lowered else error)
        return replace(outcome, quantization_error=error), inputs
    if outcome.error is not None and request.fusion.precision != FULL:
        note_source_error(module, outcome.error)
    return outcome, inputs


def _built(request: Request, reporter: Reporter) -> tuple[Outcome, Sequence[Inputs], list[Sample]]:
    """Return a module that is not timed yet. If it can run here, add each variant's inputs, and
    samples of the model before it was quantised, if it was.
    """
    setting = prepare(request)
    backend, cost_model, search = setting.backend, None, SearchResult()
    # The workers start while the model is imported.
    measuring = nullcontext() if request.budget is None else Measurer(setting.remote, backend.index)
    with measuring as measurer:
        candidates = _candidates(request, setting, reporter)
        rivals = rival_graphs(request, setting, candidates.models, candidates.graphs)
        if measurer:
            tasks = with_rivals(candidates.tasks, rivals, backend.device)
            cost_model, search = _tuned(request, setting, tasks, measurer, reporter)
    first = candidates.graphs[0]
    if (graph := fastest(first, rivals, setting.index, backend.device)) is not first:
        candidates = replace(candidates, graphs=[graph], tasks=make_tasks([graph], backend.device))
        search = replace(search, start=())
    with scratch_folder() as folder:
        selection = Selection(candidates, setting, request.shipped, cost_model, folder, reporter)
        draft, verdict = _selected(selection, search)
        outcome = _outcome(request, selection, search, draft, verdict)
    inputs = candidates.verifier.typical_inputs if candidates.verifier else []
    if not inputs or not (request.fusion.quantization or request.conversion):
        return outcome, inputs, []
    judged = ({**inputs[0], **each} for each in candidates.converted.held_back)
    return outcome, inputs, [Sample(x, candidates.original.reference(x)) for x in judged]


def _candidates(request: Request, setting: Setting, reporter: Reporter) -> Candidates:
    backend = setting.backend
    converted, graphs, original = import_and_fuse(request, backend, reporter, setting.index)
    models = converted.models
    reporter.stage("preparing the references and the kernels' schedules")
    can_run = not backend.obstacle(backend.ptx_release)
    verifier = Verifier(request, backend, models, graphs) if can_run else None
    tasks = make_tasks(graphs, backend.device)
    return Candidates(models, graphs, tasks, original, verifier, converted)


def _tuned(
    request: Request,
    setting: Setting,
    tasks: Sequence[Task],
    measurer: Measurer,
    reporter: Reporter,
) -> tuple[CostModel, SearchResult]:
    index, shipped = setting.index, request.shipped
    model = make_model(tasks, index, shipped)
    own = [each for each in tasks if not each.is_rival]
    start = choose(own, index, setting.backend.spills, shipped=shipped, model=model)
    return model, replace(_search(request, setting, tasks, model, measurer, reporter), start=start)


def _selected(selection: Selection, search: SearchResult) -> tuple[Draft, Verdict | None]:
    selection.reporter.stage("building the module")
    draft = selection.build(selection.candidates.tasks)
    if (verifier := selection.candidates.verifier) is None:
        return draft, None
    best = selection.verified(draft, verifier)
    if selection.setting.backend.is_here and not search.was_interrupted:
        best = selection.against_the_start(best, verifier, search.start, search.seconds)
        best = selection.against_dependent_launch(best, verifier)
    return best


def _outcome(
    request: Request,
    selection: Selection,
    search: SearchResult,
    draft: Draft,
    verdict: Verdict | None,
) -> Outcome:
    setting, models = selection.setting, selection.candidates.models
    backend, graph = setting.backend, selection.candidates.graphs[0]
    notes = [*model_notes(models[0], graph, request.fusion.precision, backend), *search.notes]
    if request.fusion.precision.allows_shorts and not backend.is_gpu:
        notes.append(rounding_note(draft.choices))
    if verdict and not backend.is_here:
        notes.append(f"the module was verified and timed on this machine's {backend.device_here()}")
    obstacle = backend.obstacle(backend.ptx_release)
    unverified = f"nothing was run, so the module is neither verified nor timed: it {obstacle}"
    return Outcome(
        module=draft.open(backend),
        device=setting.device,
        log=setting.log,
        search=search,
        latencies_ms=(None,) * len(models),
        search_race=selection.search_race,
        dependent_launch=selection.launch_race,
        reference=models[0].reference.name,
        error=verdict.error if verdict else None,
        quantization_error=None,
        simulated_error=selection.candidates.converted.simulated,
        mix=selection.candidates.converted.mix,
        records=records_summary(setting.index, draft.choices, setting.device),
        notes=(*notes, *selection.notes, *schedule_notes(draft.choices, backend)),
        cautions=(*setting.cautions, *(verdict.notes if verdict else [unverified])),
    )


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
        rates = None if setting.remote else setting.backend.rates()
        tuner = Tuner(
            tasks, setting.index, model, measurer, request.budget, request.seed, save, report, rates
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

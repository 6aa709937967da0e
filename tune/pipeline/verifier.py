"""Decides whether a module may be handed over. Until then, only another process runs it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from math import prod
from typing import Any

import numpy as np

from fusetune.backends.backend import Backend
from fusetune.core.arrays import random_array
from fusetune.core.entries import CALL, ENCODE, STEP
from fusetune.core.errors import FusetuneError
from fusetune.core.precision import NARROW, Precision
from fusetune.core.size import at, spelled_sizes
from fusetune.frontends.model import Model
from fusetune.fusion.ir.fused import FusedGraph, Tap
from fusetune.measure.branches import branch_samples, with_an_end
from fusetune.measure.conversations import Inputs, as_a_step, converse, decodings
from fusetune.measure.fresh_process import Answer, Call, run_in_fresh_process
from fusetune.measure.long_sums import has_long_sum
from fusetune.measure.measurer import SLOWEST_OVER_ESTIMATE
from fusetune.measure.roundings import follow_roundings
from fusetune.measure.verify_module import (
    Sample,
    Verdict,
    draw_samples,
    model_tolerance,
    offset_samples,
    verify_module,
)
from fusetune.pipeline.make_module import Draft
from fusetune.pipeline.request import Request
from fusetune.ranges.switches import models_to_verify
from fusetune.runtime.watch import Argument

_START_SECONDS, _KERNEL_SECONDS, _SLOWEST_BYTES_PER_SECOND = 120, 5, 2e7
"""To start the process, to have the driver compile a kernel's PTX, and to read the weights."""


@dataclass(frozen=True)
class _Case:
    """The model at one set of sizes. `taps` says where to look for each quantised tensor."""

    model: Model
    samples: Sequence[Sample]
    taps: Mapping[Tap, Argument]
    is_typical: bool
    earlier_calls: int = 0
    """Those that it goes on from."""
    rows: Sequence[int] = ()
    """Those of a step, as in a `Call`."""

    def verdict(self, answers: Sequence[Answer], tolerance: float, precision: Precision) -> Verdict:
        outputs, samples = [own for own, _ in answers], list(self.samples)
        for number, (_, buffers) in enumerate(answers) if self.model.steered else ():
            views = {tap: at(tap.view, self.model.sizing.sizes) for tap in self.taps}
            stored = {tap.name: view.gather(buffers[self.taps[tap]]) for tap, view in views.items()}
            inputs = samples[number].inputs
            expected = follow_roundings(self.model, inputs, stored, tolerance, precision)
            samples[number] = Sample(inputs, expected)
        return verify_module(outputs, self.model, samples, tolerance, self.is_typical, precision)


def _tapped(graph: FusedGraph) -> dict[Tap, Argument]:
    """A buffer is complete after the last call that writes to it."""
    writers = {
        buffer: (number, position)
        for number, call in enumerate(graph.calls)
        for position, buffer in enumerate(call.outputs, len(call.inputs))
    }
    return {tap: writers[tap.buffer] for tap in graph.taps}


class Verifier:
    """Runs the reference at once, at the `models`' sizes and at many within their ranges."""

    def __init__(
        self,
        request: Request,
        backend: Backend[Any],
        models: Sequence[Model],
        graphs: Sequence[FusedGraph],
    ) -> None:
        self.request, self.backend, self._notes = request, backend, list[str]()
        used = (each.precision for graph in graphs for each in graph.functions)
        self._precision = max([request.fusion.precision, *used], key=lambda p: p.model_tolerance)
        cases = self._decoder_cases if models[0].decoder else self._plain_cases
        self._cases, self.typical_inputs = cases(list(map(with_an_end, models)), graphs)
        """The inputs are one set for each variant."""

    def _decoder_cases(
        self, models: Sequence[Model], graphs: Sequence[FusedGraph]
    ) -> tuple[list[_Case], list[Inputs]]:
        token, seed = models[0], self.request.seed
        sized = list(chain.from_iterable(map(models_to_verify, models[1:], graphs[1:])))
        prompts, steps, sources = ([m for m in sized if m.entry == e] for e in (CALL, STEP, ENCODE))
        runs = decodings(token, prompts, sources, seed)
        cases = [
            _Case(model, [sample], {}, True, earlier)
            for run in runs
            for earlier, (model, sample) in enumerate(run)
        ]
        # The second turn follows each step, and reads what that has added to the caches.
        turns, second = list(chain.from_iterable(runs)), cases[1]
        for (model, sample), rows in (as_a_step(each, turns) for each in steps):
            cases += [_Case(model, [sample], {}, True, rows=rows), second]
        rng = np.random.default_rng(seed)
        typical = [{s.name: random_array(s, rng) for s in each.inputs} for each in models]
        return cases, [typical[0] | (typical[-1] if sources else {}), *typical[1:]]

    def _plain_cases(
        self, models: Sequence[Model], graphs: Sequence[FusedGraph]
    ) -> tuple[list[_Case], list[Inputs]]:
        groups = list(map(self._sampled, models, graphs))
        cases = []
        for number, (group, graph) in enumerate(zip(groups, graphs, strict=True)):
            # A further region of one size is as likely to give zeros as any other end of a range.
            is_end = number > 0 and bool(models[number].sizing.whole) and graph.ranged is None
            for case in group:
                cases += self._cases_of(*case, graph, models[0], case is group[0] and not is_end)
        return cases, [samples[0].inputs for (_, samples), *_ in groups]

    def _sampled(self, model: Model, graph: FusedGraph) -> list[tuple[Model, list[Sample]]]:
        """Return the model at each size that is verified, with its samples."""
        sized = [(each, self._samples(each)) for each in models_to_verify(model, graph)]
        seed, typical = self.request.seed, sized[0][1]
        further, notes = branch_samples(model, typical, seed)
        typical += further
        self._notes += notes
        # Sixteen bits could not hold such a sum between kernels.
        is_wide = self._precision.dtype not in NARROW
        functions = (each for own in graph.instances for each in own.functions.values())
        if is_wide and not model.steered and any(map(has_long_sum, functions)):
            largest, samples = max(sized, key=lambda e: sum(prod(s.shape) for s in e[0].inputs))
            samples += offset_samples(largest, samples[-1], seed)
        return sized

    def _cases_of(
        self, model: Model, samples: list[Sample], graph: FusedGraph, usual: Model, is_typical: bool
    ) -> list[_Case]:
        if model.start is None:
            return [
                _Case(model, samples, _tapped(graph.built) if model.steered else {}, is_typical)
            ]
        with _naming_sizes(model):
            steps = converse(model, samples[-1].inputs, usual, self.request.seed)
        later = (_Case(own, [sample], {}, False, n) for n, (own, sample) in enumerate(steps) if n)
        return [_Case(model, samples, {}, is_typical), *later]

    def _samples(self, model: Model) -> list[Sample]:
        with _naming_sizes(model):
            return draw_samples(model, self.request.seed)

    def verify(self, draft: Draft) -> Verdict:
        """Raise FusetuneError if the module is wrong, faults or hangs."""
        calls = [
            Call(sample.inputs, set(case.taps.values()), case.earlier_calls > 0, case.rows)
            for case in self._cases
            for sample in case.samples
        ]
        options = {"threads": self.backend.built_threads, "device": self.backend.place}
        seconds = self.request.verify_timeout or self._ample_seconds(draft, len(calls))
        answers, verdicts = iter(run_in_fresh_process(draft.path, options, calls, seconds)), []
        for case in self._cases:
            with _naming_sizes(case.model, case.earlier_calls):
                own = [next(answers) for _ in case.samples]
                tolerance = self._tolerance(case.model, draft)
                verdicts.append(case.verdict(own, tolerance, self._precision))
        notes = dict.fromkeys([*self._notes, *(note for each in verdicts for note in each.notes)])
        return Verdict(max(each.error for each in verdicts), tuple(notes))

    def _ample_seconds(self, draft: Draft, calls: int) -> float:
        loading = draft.path.stat().st_size / _SLOWEST_BYTES_PER_SECOND
        loading += _KERNEL_SECONDS * len(draft.choices)
        running = sum(each.seconds * each.task.calls for each in draft.choices)
        rounds = calls / len(self.typical_inputs)
        return round(_START_SECONDS + loading + SLOWEST_OVER_ESTIMATE * running * rounds)

    def _tolerance(self, model: Model, draft: Draft) -> float:
        usual = model_tolerance(model, self._precision)
        needed = (
            c.task.workload.family.roughest_precision().model_tolerance for c in draft.choices
        )
        return self.request.tolerance or max([usual, *needed])


@contextmanager
def _naming_sizes(model: Model, earlier_calls: int = 0) -> Iterator[None]:
    sizes = {
        each.name: model.sizing.sizes[each.name]
        for each in model.sizing.whole or model.sizing.ranges
    }
    try:
        yield
    except FusetuneError as error:
        places = [f"at {spelled_sizes(sizes)}"] * bool(sizes)
        places += [f"after {earlier_calls} earlier call(s)"] * bool(earlier_calls)
        if not places:
            raise
        raise FusetuneError(", ".join([*places, str(error)])) from error


def cause_of(error: FusetuneError) -> str:
    """Return why verification failed, without what follows from that."""
    return str(error).partition(". No module was written")[0]

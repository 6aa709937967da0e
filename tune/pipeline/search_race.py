"""Races a search's choices against those that it started from, inside the whole model.

A kernel that wins alone can lose there, where its neighbours decide what the caches hold and which
core has it. A trial may also have been lucky.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fusetune.core.arrays import Array, random_array
from fusetune.core.size import at
from fusetune.core.workload import Workload
from fusetune.formats.manifest import retime_kernels
from fusetune.frontends.model import Model
from fusetune.fusion.ir.fused import FusedGraph
from fusetune.measure.conversations import Inputs
from fusetune.measure.race import MOST_ROUNDS, ROUNDS, TURN_SECONDS, Race
from fusetune.pipeline.make_module import Draft
from fusetune.pipeline.tournament import Tournament, Verified
from fusetune.pipeline.verifier import Verifier
from fusetune.records.record import IN_MODEL, Record, Timing
from fusetune.runtime.picker import VariantPicker
from fusetune.runtime.profile import Profiler, median_seconds
from fusetune.search.choose import Choice

Times = dict[Workload, Array]
"""The seconds of one call of each task, by round, in the starting and the searched module."""

_LEAST_GAIN, _SURENESS = 0.01, 1.3
"""For one kernel. The whole model is raced again, so a few false wins do no harm."""


@dataclass(frozen=True)
class SearchRace:
    """Of the `changes`, so many were `kept`. `speedup` is over the starting module."""

    changes: int
    kept: int
    speedup: float
    records: tuple[Record, ...]


def differ(a: Sequence[Choice], b: Sequence[Choice]) -> int:
    return sum(x.schedule.key != y.schedule.key for x, y in zip(a, b, strict=True))


@dataclass(frozen=True)
class Racer:
    """Each of its two races takes about `seconds`, and longer for a slow model."""

    models: Sequence[Model]
    graphs: Sequence[FusedGraph]
    make: Callable[[Sequence[Choice]], Draft]
    verifier: Verifier
    seconds: float

    def settle(self, start: Sequence[Choice], searched: Verified) -> tuple[Verified, SearchRace]:
        """Return the module of the changes that win. With none, that is the starting module."""
        new, tournament = searched.draft.choices, Tournament(self.verifier)
        final, speedup = tournament.enter(self.make(start)), 1.0
        times = self._times(final.draft, searched.draft)
        # Elsewhere, a kernel's time inside a model is mostly that of waiting for it.
        on_host = self.verifier.backend.times_on_the_host
        mixed = _winners(start, new, times) if on_host else new
        if differ(mixed, start):
            rival = tournament.enter(self.make(mixed)) if differ(mixed, new) else searched
            final, race = tournament.match(final, rival, self.seconds, needs_margin=not on_host)
            speedup = 1 / race.ratio if race.is_won else 1.0
        records = tuple(_records(final.draft.choices, new, times))
        return final, SearchRace(
            differ(start, new), differ(start, final.draft.choices), speedup, records
        )

    def retime(self, draft: Draft, choices: Sequence[Choice]) -> None:
        """Give the module the times that a later build would have, which makes these choices."""
        times = {c.task.workload: 1e3 * c.seconds for c in choices if c.origin == "measured"}
        picker, named = VariantPicker(draft.manifest.variants), dict[str, float]()
        for graph, inputs in self._cases():
            pairs = zip(picker.variant_for(inputs).running_kernels(), graph.calls, strict=True)
            named |= {k.name: times[call.workload] for k, call in pairs if call.workload in times}
        retime_kernels(draft.path, named)

    def _cases(self) -> Iterator[tuple[FusedGraph, Inputs]]:
        """Give each graph whose kernels were tuned, with inputs of its sizes."""
        rng = np.random.default_rng(0)
        for model, graph, typical in zip(
            self.models, self.graphs, self.verifier.typical_inputs, strict=True
        ):
            if graph.ranged is None:
                yield graph, typical
                continue
            for each in graph.ranged.tuned:
                drawn = {s.name: random_array(s, rng) for s in at(graph.ranged.inputs, each.sizes)}
                yield each.graph, drawn | dict(model.sizing.at(each.sizes).integers)

    def _times(self, *drafts: Draft) -> Times:
        profilers = [Profiler(each.open(self.verifier.backend)) for each in drafts]
        cases, deadline = list(self._cases()), time.monotonic() + self.seconds
        rounds: list[dict[Workload, list[list[float]]]] = []
        while len(rounds) < ROUNDS or (len(rounds) < MOST_ROUNDS and time.monotonic() < deadline):
            rounds.append(defaultdict(lambda: [[], []]))
            for graph, inputs in cases:
                for side in (len(rounds) % 2, 1 - len(rounds) % 2):
                    calls = profilers[side].calls(inputs, TURN_SECONDS, 1)
                    seconds, _ = median_seconds(calls, len(graph.calls))
                    for call, own in zip(graph.calls, seconds, strict=True):
                        rounds[-1][call.workload][side].append(own)
        # A branch that these inputs do not take has no times.
        timed = (work for work in rounds[0] if np.min([each[work] for each in rounds]) > 0)
        return {work: np.mean([each[work] for each in rounds], axis=2) for work in timed}


def _is_raced(choice: Choice, times: Times) -> bool:
    """A race starts from an empty cache, which says nothing about reading one."""
    return choice.task.workload in times and not choice.task.workload.family.caches


def _winners(start: Sequence[Choice], new: Sequence[Choice], times: Times) -> list[Choice]:
    """Tasks that are kin share a packing, and so change together. Added weights are charged for."""

    def team(choice: Choice) -> Hashable:
        return choice.task if choice.task.kin is None else choice.task.kin

    totals: dict[Hashable, Array] = defaultdict(lambda: np.zeros(2))
    for pair in zip(start, new, strict=True):
        task, charges = pair[0].task, [each.schedule.charge for each in pair]
        if task.workload in times:
            own = task.weight * (times[task.workload] + charges)
            totals[team(pair[0])] = totals[team(pair[0])] + own
    races = {
        key: Race.judge(own[:, 1] / own[:, 0], _LEAST_GAIN, _SURENESS)
        for key, own in totals.items()
    }
    pairs = zip(start, new, strict=True)
    return [
        after if not _is_raced(after, times) or races[team(after)].is_won else before
        for before, after in pairs
    ]


def _records(final: Sequence[Choice], new: Sequence[Choice], times: Times) -> Iterator[Record]:
    for choice, searched in zip(final, new, strict=True):
        task, schedule = choice.task, choice.schedule
        if not _is_raced(choice, times):
            continue
        own = times[task.workload][:, int(schedule.key == searched.schedule.key)]
        low, middle, high = np.quantile(own, [0.25, 0.5, 0.75]).tolist()
        timing = Timing(
            float(f"{middle:.4g}"), round((high - low) / middle, 3), len(own), True, IN_MODEL
        )
        template = schedule.template
        yield Record(
            task.workload, task.device, template.name, template.revision, schedule.knobs, timing
        )

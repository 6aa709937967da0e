"""One distinct workload of a model, and the schedules that it can have."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from fusetune.core.device import Device
from fusetune.core.workload import Workload
from fusetune.fusion.ir.fused import FusedFunction, FusedGraph
from fusetune.fusion.ir.views import VIEW_OPERATORS
from fusetune.records.index import RecordIndex, ScheduleKey, Standing, rank
from fusetune.records.record import Failure, Timing
from fusetune.schedules.registry import templates_for
from fusetune.schedules.template import Schedule, Template
from fusetune.search.cost_model import Features, Floats, featurize
from fusetune.search.surrogate import Geometry


@dataclass(frozen=True, eq=False)
class Task:
    """`calls` is how often the model calls the function."""

    name: str
    function: FusedFunction
    device: Device
    templates: tuple[Template[Any], ...]
    calls: int

    @property
    def workload(self) -> Workload:
        return self.function.workload

    @cached_property
    def _spaces(self) -> list[list[Schedule]]:
        return [[Schedule(each, knobs) for knobs in each.space] for each in self.templates]

    @cached_property
    def schedules(self) -> list[Schedule]:
        return [schedule for space in self._spaces for schedule in space]

    @cached_property
    def features(self) -> list[Features]:
        """One table for each template. Their rows, joined, follow `schedules`."""
        return [featurize(space) for space in self._spaces]

    @cached_property
    def _positions(self) -> dict[ScheduleKey, int]:
        return {schedule.key: position for position, schedule in enumerate(self.schedules)}

    @cached_property
    def knob_names(self) -> list[str]:
        """Those that have a choice, in any template."""
        choices = (each for template in self.templates for each in template.space.choices.items())
        return sorted({name for name, values in choices if len(values) > 1})

    @cached_property
    def knob_table(self) -> Floats:
        """For each schedule, its template's number and then its knobs, with 1 for another's."""
        rows = [
            [number, *(schedule.knobs.get(name, 1) for name in self.knob_names)]
            for number, space in enumerate(self._spaces)
            for schedule in space
        ]
        return np.array(rows, np.float64)

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry.of(
            self.knob_table, np.concatenate([each.rows[:, 0] for each in self.features])
        )

    def schedule(self, key: ScheduleKey) -> Schedule | None:
        """Return the schedule that a record names, if it is a valid one for this task."""
        name, knobs = key[0], dict(key[1])
        for template in self.templates:
            if template.name == name and knobs in template.space:
                return Schedule(template, {knob: knobs[knob] for knob in template.space.choices})
        return None

    def outcomes(self, index: RecordIndex) -> dict[ScheduleKey, list[Timing | Failure]]:
        revisions = {template.name: template.revision for template in self.templates}
        return index.outcomes(self.workload, self.device, revisions)

    def best(self, index: RecordIndex, count: int = 1) -> list[tuple[Schedule, Standing]]:
        """Return the best schedules that were measured for this very task."""
        pairs = ((self.schedule(standing.key), standing) for standing in rank(self.outcomes(index)))
        return list(islice(((s, standing) for s, standing in pairs if s is not None), count))

    def seconds(self, index: RecordIndex) -> Floats:
        """Return each schedule's time: NaN if it was not tried, and infinite if it failed."""
        outcomes, seconds = self.outcomes(index), np.full(len(self.schedules), np.nan)
        times = dict.fromkeys(outcomes, np.inf) | {s.key: s.seconds for s in rank(outcomes)}
        for key in times.keys() & self._positions.keys():
            seconds[self._positions[key]] = times[key]
        return seconds


def make_tasks(graphs: Sequence[FusedGraph], device: Device) -> list[Task]:
    """Return the tasks in the order of their first calls, each named for its operators."""
    calls = Counter(call.workload for graph in graphs for call in graph.calls)
    tasks: dict[Workload, Task] = {}
    for graph, call in ((each, call) for each in graphs for call in each.calls):
        if call.workload not in tasks:
            function = graph.functions[call.workload]
            name = "_".join([f"k{len(tasks)}", *_telling(call.ops)])
            templates = tuple(templates_for(call.workload, device, function.body))
            tasks[call.workload] = Task(name, function, device, templates, calls[call.workload])
    return list(tasks.values())


def _telling(ops: Sequence[str]) -> list[str]:
    """Return a few of a kernel's operators for its name, passing over views where it has others."""
    distinct = list(dict.fromkeys(ops))
    return ([op for op in distinct if op not in {*VIEW_OPERATORS, "split"}] or distinct)[-4:]

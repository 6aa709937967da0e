"""Offers each site of one model its ways, and takes the fastest plan that is within a limit."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fusetune.core.precision import Precision
from fusetune.core.quantization import Quantized
from fusetune.frontends.model import Model
from fusetune.fusion.ir.graph import Graph
from fusetune.mixing.calibration import MOST_LOSS, Calibrator
from fusetune.mixing.frontier import Frontier, Option, Pick, plan_of
from fusetune.mixing.samples import Samples
from fusetune.mixing.simulation import Simulation
from fusetune.mixing.sites import Site, Sites, siblings
from fusetune.mixing.times import Offers, Timer, Times, as_asked, timed, work_of
from fusetune.mixing.ways import EXACT, Floats, Integers, Plan, StoredBytes, Way
from fusetune.operators.calls import value_of

_MARGIN = 0.9
"""The share of the limit that the judging samples may take. The rest is for other inputs."""
_FEW_ROWS = 16
"""With no more, a layer's time may go into reading its weights."""


@dataclass(frozen=True)
class Goal:
    """With a `timer`, it is the least time, by any way. With none, it is the most integers."""

    limit: float | None
    floats: Sequence[Precision] = ()
    timer: Timer | None = None


@dataclass(frozen=True)
class Choice:
    """If it `saw_all`, no sample was held back."""

    sites: Sites
    samples: Samples
    integers: Mapping[Hashable, Integers]
    times: Times
    frontier: Frontier
    pick: Pick
    saw_all: bool

    @property
    def error(self) -> float:
        return self.frontier.worst(self.pick, [*self.samples.judging, *self.samples.held_back])[0]

    @property
    def ways(self) -> Plan:
        return {**dict.fromkeys(self.sites, EXACT), **plan_of(self.pick)}


def choose_plan(
    model: Model,
    graph: Graph,
    simulation: Simulation,
    samples: Samples,
    goal: Goal,
    earlier: Plan,
) -> Choice:
    """A site that the `earlier` plan has, of another region, keeps its way or is exact."""
    sites = simulation.sites
    integers = Calibrator(simulation, samples, scales_rows=bool(goal.timer)).offers(earlier)
    offers = {
        key: {
            way.label: way
            for way in _ways(model, site, integers.get(key), goal)
            if way.label == earlier.get(key, way).label
        }
        for key, site in sites.items()
    }
    if goal.timer:
        times = timed(model, graph, offers, goal.timer)
        samples = samples.for_a_mix()
    else:
        times = as_asked(model, sites, offers)
    groups = [_options(keys, offers, times) for keys in _decided_together(sites)]
    frontier = Frontier(simulation, groups, samples.judging)
    blind = pick = frontier.fastest
    if goal.limit is not None:
        share = _MARGIN / frontier.reach() if goal.timer else _MARGIN
        blind = frontier.within(share * goal.limit, samples.judging, pick)
        pick = frontier.within(goal.limit, samples.held_back, blind)
    return Choice(sites, samples, integers, times, frontier, pick, pick != blind)


def _ways(model: Model, site: Site, integers: Integers | None, goal: Goal) -> Iterator[Way]:
    if site.is_table:
        if not goal.timer and np.isfinite(table := value_of(site.weights)).all():
            yield StoredBytes(Quantized.of(table, 0), 0)
        return
    yield from (Floats(each, site.layer) for each in goal.floats)
    if integers is None or site.layer is None or not integers.loss <= MOST_LOSS:
        return
    yield integers
    weights, axis = site.layer.weights, site.layer.axis
    if goal.timer and work_of(site, model.sizing.sizes) <= _FEW_ROWS * weights.size:
        is_plain = integers.factors is None
        yield StoredBytes(integers.weights if is_plain else Quantized.of(weights, axis), 1)


def _decided_together(sites: Sites) -> Iterator[list[Hashable]]:
    """Matmuls of one input are, since they become one kernel."""
    for keys in siblings(sites):
        layer = sites[keys[0]].layer
        yield from ([key] for key in keys) if layer and layer.family.takes_images else [keys]


def _options(keys: Sequence[Hashable], offers: Offers, times: Times) -> list[Option]:
    def option(label: str) -> Option:
        plan = {key: offers[key][label] for key in keys if label in offers[key]}
        return Option(keys, plan, sum(times[key][plan.get(key, EXACT).label] for key in keys))

    return list(
        map(option, dict.fromkeys([EXACT.label, *(x for key in keys for x in offers[key])]))
    )

"""What each site takes in each way, from whole models in which all sites that can have that way."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from math import prod

from fusetune.core.provenance import Provenance
from fusetune.core.size import at
from fusetune.core.workload import Workload
from fusetune.frontends.model import Model
from fusetune.fusion.ir.fused import FusedGraph
from fusetune.fusion.ir.graph import Graph
from fusetune.mixing.apply import with_plan
from fusetune.mixing.sites import WEIGHTLESS, Site, Sites, find_sites
from fusetune.mixing.ways import EXACT, Way
from fusetune.operators.calls import shape_of

Timer = Callable[[Model], tuple[FusedGraph, Mapping[Workload, float]]]
"""Fuses a model, and gives each kernel's seconds: from a record, or else as predicted."""
Offers = Mapping[Hashable, Mapping[str, Way]]
"""By each site's key, and then by label."""
Times = dict[Hashable, dict[str, float]]

_TABLE_WORK = 64
"""Keeping an element of a table in floats counts as so many multiplications."""


def work_of(site: Site, sizes: Mapping[str, int]) -> int:
    """Count its multiplications."""
    if site.layer:
        return max(prod(at(shape_of(site.calls[0]), sizes)) * site.layer.depth, 1)
    return _TABLE_WORK * prod(shape_of(site.weights)) if site.is_table else 1


def as_asked(model: Model, sites: Sites, offers: Offers) -> Times:
    """Whatever is offered costs nothing, and doing without it costs the site's work."""
    return {
        key: dict.fromkeys(offers[key], 0.0) | {EXACT.label: work_of(site, model.sizing.sizes)}
        for key, site in sites.items()
    }


def timed(model: Model, graph: Graph, offers: Offers, timer: Timer) -> Times:
    """What a way adds outside its sites' own kernels, as quantisers do, is shared by their inputs'
    sizes. The key None has what all other kernels take in floats.
    """
    sites = find_sites(graph, model.sizing.has_ranges)
    sizes, marks = model.sizing.sizes, {f"#{n}": key for n, key in enumerate(sites)}
    provenance = dict(graph.provenance)
    for mark, key in marks.items():
        if (weights := sites[key].weights) is not None:
            known = provenance.get(weights, Provenance())
            provenance[weights] = replace(known, names=(*known.names, mark))
    marked = replace(graph, provenance=provenance)
    times: Times = {key: {} for key in (*offers, None)}
    for label in dict.fromkeys([EXACT.label, *(each for own in offers.values() for each in own)]):
        plan = {key: own[label] for key, own in offers.items() if label in own}
        fused, seconds = timer(with_plan(model, marked, sites, plan))
        spent = dict.fromkeys(times, 0.0)
        for call in fused.calls:
            names = (
                n for each in call.inputs for n in fused.provenance.get(each, Provenance()).names
            )
            keys = {marks[each] for each in names if each in marks}
            others: Hashable = None
            if call.workload.family.is_product and WEIGHTLESS in offers:
                others = WEIGHTLESS
            shares = {key: work_of(sites[key], sizes) for key in keys} or {others: 1}
            for key, share in shares.items():
                spent[key] += call.repeats * seconds[call.workload] * share / sum(shares.values())
        if not plan:
            times = {key: {label: each} for key, each in spent.items()}
        layers = {key: site.layer for key, site in sites.items() if site.layer and key in plan}
        inputs = {key: prod(at(shape_of(x.call.args[0]), sizes)) for key, x in layers.items()}
        added = max(spent[None] - times[None][EXACT.label], 0) / max(sum(inputs.values()), 1)
        for key in plan:
            times[key][label] = spent[key] + added * inputs.get(key, 0)
    return times

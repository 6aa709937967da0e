"""Where each kernel switches from one schedule to the next, and the sizes that are verified."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import isqrt, prod
from typing import Any

from fusetune.core.size import Range, at, formulas_in, spelled_sizes
from fusetune.core.workload import Workload
from fusetune.frontends.model import Model
from fusetune.fusion.ir.fused import FusedGraph, Ranged
from fusetune.ranges.tuned_sizes import Sizes

_LOWEST = 4


def measure_of(workload: Workload, ranges: Sequence[Range]) -> Any:
    """Return the product of the ranges that decide which schedule suits the workload."""
    deciding = workload.family.deciding_lengths(workload.output.shape)
    for data in (deciding, workload.outputs, workload.inputs):
        if own := {each for formula in formulas_in(data) for each in formula.ranges}:
            return prod(each.size for each in ranges if each in own)
    return 1


def starts_of(measure: Any, ranged: Ranged) -> list[int]:
    """Return the measure from which each tuned size's schedule is used: halfway from the last."""
    tuned = [at(measure, each.sizes) for each in ranged.tuned]
    return [0, *(isqrt(below * above) + 1 for below, above in pairwise(tuned))]


def models_to_verify(model: Model, graph: FusedGraph) -> Iterator[Model]:
    """Give `model` itself, and then the same at other sizes if `graph` has ranges."""
    yield model
    if graph.ranged is None:
        return
    yield from map(model.at, _sizes_to_verify(model, graph.ranged)[1:])


def _sizes_to_verify(model: Model, ranged: Ranged) -> list[Sizes]:
    """The model's own come first. The largest are left out, but each range has its end.

    A region's ends are one side of each of its edges, and its neighbour's are the other.
    """
    ranges, lowest = ranged.ranges, {each.name: each.low for each in ranged.ranges}
    own = {each.name: model.sizing.sizes[each.name] for each in ranges}
    sizes: list[Sizes] = [own, lowest, *({**lowest, each.name: each.high} for each in ranges)]
    sizes += [{**own, each.name: each.low} for each in ranges]
    sizes += _lowest_few(ranges, model.sizing.whole or ranges)
    for measure in dict.fromkeys(measure_of(each, ranges) for each in ranged.graph.functions):
        for start in starts_of(measure, ranged)[1:] if measure != 1 else ():
            sizes += _around(measure, start, ranged, lowest)
    sizes += model.sizing.sizes_of_examples(ranges)
    return list({spelled_sizes(each): each for each in sizes}.values())


def _lowest_few(ranges: Sequence[Range], whole: Sequence[Range]) -> Iterator[Sizes]:
    """Slices and windows meet both ends of an axis there. All the ranges go up together."""
    last = {each.name: each.sizes[:_LOWEST][-1] for each in whole}
    for n in range(1, _LOWEST):
        sizes = ((each, each.sizes[: n + 1][-1]) for each in ranges)
        yield {each.name: size if size <= last[each.name] else each.low for each, size in sizes}


def _around(measure: Any, start: int, ranged: Ranged, lowest: Sizes) -> Iterator[Sizes]:
    """Give the sizes on each side of a switch. Other ranges than the last have tuned sizes."""
    *others, last = (each for each in ranged.ranges if each in measure.ranges)
    below = [each.sizes for each in ranged.tuned if measure.at(each.sizes) < start][-1]
    above = next((e.sizes for e in ranged.tuned if measure.at(e.sizes) >= start), below)
    for tuned in (below, above):
        base = {**lowest, **{each.name: tuned[each.name] for each in others}}
        first = bisect_left(last.sizes, start, key=lambda n: measure.at({**base, last.name: n}))
        if 0 < first < len(last.sizes):
            yield from ({**base, last.name: size} for size in last.sizes[first - 1 : first + 1])
            return
    yield from (below, above)

"""Chooses ranges for dynamic shapes, of which Dynamo gives one size and seldom an end."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import fx

from fusetune.core.size import Range
from fusetune.frontends.torch.graphs import AtenGraph, RangedAtenGraph
from fusetune.integrations.torch_compile.programs import call_node

_VERIFIED_BYTES = 1 << 30
"""Eager torch checks the end of each range, and should make no more tensors there than this."""
_LEAST_GROWTH, _MOST_GROWTH = 4, 128
_LOOKUPS = torch.ops.aten.embedding.default, torch.ops.aten.index.Tensor
_STEPS = (1, 2, 4, 8, 16, 32, 64)


def choose_ranges(
    source: RangedAtenGraph,
    sizes: Mapping[str, int],
    bounds: Mapping[str, tuple[int, float]],
    earlier: Sequence[Range],
    memory: int,
) -> Iterator[list[Range]]:
    """Give wide ranges around `sizes`, and then narrow ones, since a table may end before those.

    They hold the `earlier` ones too. `memory` is what eager torch makes at `sizes`, in bytes.
    """

    @cache
    def traces(name: str, size: int) -> bool:
        try:
            _look_up_constants(source.at({**sizes, name: size}, ()))
        except Exception:
            return False
        return True

    ends = {each.name: each.high for each in earlier}
    widest = min(max(_VERIFIED_BYTES // max(memory, 1), _LEAST_GROWTH), _MOST_GROWTH)
    given = None
    for growth in (widest, 2):
        ranges = [
            _around(name, size, bounds[name], max(size * growth, ends.get(name, 0)), traces)
            for name, size in sizes.items()
        ]
        if earlier and growth == widest:
            ranges = [
                _to_the_end(each, sizes[each.name] * growth, bounds[each.name][1], traces)
                for each in ranges
            ]
        if ranges != given and all(len(each.sizes) > 2 for each in ranges):
            yield (given := ranges)


def _look_up_constants(graph: AtenGraph) -> None:
    """Raise if a position lies past the end of its table, which tracing does not notice."""
    variable = set(graph.inputs)

    @cache
    def value(node: fx.Node) -> Any:
        return (
            graph.constants[node]
            if node in graph.constants
            else call_node(node, *fx.map_arg((node.args, node.kwargs), value))
        )

    for node in graph.graph.nodes:
        if not variable.isdisjoint(node.all_input_nodes):
            variable.add(node)
        elif node.target in _LOOKUPS:
            value(node)


def _to_the_end(own: Range, reach: int, most: float, traces: Callable[[str, int], bool]) -> Range:
    """Go on from a power of two to the end of a table, or each further size would build again."""
    beyond = range(own.high + own.step, int(min(2 * own.high, reach, most)) + 1, own.step)
    if not beyond or traces(own.name, beyond[-1]):
        return own
    count = bisect_left(beyond, True, key=lambda size: not traces(own.name, size))
    return replace(own, high=own.high + count * own.step)


def _around(
    name: str, size: int, bounds: tuple[int, float], reach: int, traces: Callable[[str, int], bool]
) -> Range:
    """Its end is a power of two up to `reach`, or else Dynamo's bound."""
    least, most = bounds
    steps = [step for step in _STEPS if size % step == 0]
    nearby = ((step, size + step if size + step <= most else size - step) for step in steps)
    step = next((step for step, other in nearby if traces(name, other)), size)
    powers = [step << n for n in range((reach // step).bit_length())]
    lows = [-(-least // step) * step, *powers]
    highs = [int(most) // step * step] if most <= reach else []
    low = next((n for n in lows if least <= n < size and traces(name, n)), size)
    high = next((n for n in highs + powers[::-1] if size < n <= most and traces(name, n)), size)
    return Range(name, low, high, step)

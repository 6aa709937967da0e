"""Cuts a whole program into tiles, and works out which part of each stage a tile needs.

The tiles are those of one stage that writes an output, the lead. Other such stages follow it along
the axes by which they read the same data. An earlier stage computes the box that its readers
touch, so the boxes of a stencil's tiles overlap, and a reduction's row is whole.

One reduced axis may be tiled too. It is then swept: the tiles along it add to one total.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from math import prod

import numpy as np

from fusetune.core.programs.arithmetic import TRUE
from fusetune.core.programs.bounds import bounds, is_at_most, linear_bounds
from fusetune.core.programs.stages import Stage, Stages, is_sink, temporaries_of, writers
from fusetune.core.programs.values import REDUCED, SPATIAL, Value, Whole, in_order
from fusetune.core.size import exact_quotient, least, magnitude, most


@dataclass(frozen=True)
class Span:
    """For the steps `first` to `last` of the lead's axis `along`, an axis needs those from
    `scale` × first + `low` to `scale` × last + `high`.
    """

    along: int
    scale: Whole = 1
    low: Whole = 0
    high: Whole = 0

    def length(self, steps: Whole) -> Whole:
        return (steps - 1) * self.scale + (self.high - self.low + 1)


Spans = Mapping[Value, Span]
"""An axis that has none is whole in each tile."""


def _hull(a: Span | None, b: Span | None) -> Span | None:
    if a is None or b is None or (a.along, a.scale) != (b.along, b.scale):
        return None
    lows = [x for x, y in ((a.low, b.low), (b.low, a.low)) if is_at_most(x, y)]
    highs = [x for x, y in ((a.high, b.high), (b.high, a.high)) if is_at_most(y, x)]
    return Span(a.along, a.scale, lows[0], highs[0]) if lows and highs else None


def _span_of(index: Value, extent: Whole, spans: Spans) -> Span | None:
    """Return what an index into an axis of `extent` can reach within one tile."""
    terms, constant = index.linear
    tiled = next((each for each in terms if each in spans and least(terms[each]) > 0), None)
    ends = linear_bounds(terms, constant)
    if tiled is None or not (is_at_most(0, ends[0]) and is_at_most(ends[1] + 1, extent)):
        return None
    low, high = linear_bounds({t: f for t, f in terms.items() if t is not tiled}, constant)
    own, step = spans[tiled], terms[tiled]
    return Span(own.along, own.scale * step, own.low * step + low, own.high * step + high)


@dataclass(frozen=True)
class Tiler:
    """`stages` have coordinates. The `outputs` are no temporaries, even if they read them."""

    stages: Stages
    outputs: frozenset[int] = frozenset()

    @cached_property
    def temporaries(self) -> frozenset[int]:
        return temporaries_of(self.stages) - self.outputs

    @cached_property
    def writers(self) -> dict[int, Stage]:
        return writers(self.stages)

    @cached_property
    def sinks(self) -> list[Stage]:
        return [each for each in self.stages if is_sink(each, self.temporaries)]

    @cached_property
    def lead(self) -> Stage:
        return max(self.sinks, key=lambda each: (each.scatters, len(each.axes)))

    @cached_property
    def _marks(self) -> dict[tuple[Stage, Value], set[tuple[int, Whole]]]:
        """The buffers that each axis walks, also through temporaries, each with its stride."""
        marks: dict[tuple[Stage, Value], set[tuple[int, Whole]]] = defaultdict(set)
        for stage in self.stages:
            # Whoever fills a part of an output must be the one who scatters into it.
            for access in stage.stores if self.lead.scatters else stage.loads:
                is_read_back = access.op == "load" and access.detail in self.temporaries
                for position, index in enumerate(access.indices):
                    walked = {(access.detail, 1)}
                    if is_read_back:
                        writer = self.writers[access.detail]
                        walked = marks[writer, writer.kept[position]]
                    for term, step in index.linear[0].items():
                        marks[stage, term] |= {(buffer, n * step) for buffer, n in walked}
        return marks

    def _follower(self, sink: Stage, along: int) -> tuple[Value, Span] | None:
        """Find the axis by which a sink follows the lead. It may stand for several axes there."""
        leading = self.lead.axes[along]
        for each in (leading,) if sink is self.lead else sink.axes:
            if each.op != SPATIAL and not _may_be_swept(sink, each):
                continue
            if sink is self.lead:
                return each, Span(along)
            if scale := exact_quotient(each.extent, leading.extent):
                marks = {(buffer, step * scale) for buffer, step in self._marks[sink, each]}
                if marks & self._marks[self.lead, leading]:
                    return each, Span(along, scale, 0, scale - 1)
        return None

    @cached_property
    def followers(self) -> dict[int, list[tuple[Value, Span]]]:
        """For each axis of the lead that can be tiled, how each sink follows it."""
        found: dict[int, list[tuple[Value, Span]]] = {}
        for along in range(len(self.lead.axes)):
            own = [each for sink in self.sinks if (each := self._follower(sink, along))]
            pairs = (pair for old in found.values() for pair in zip(old, own, strict=False))
            is_taken = any(a is b for (a, _), (b, _) in pairs)
            if len(own) == len(self.sinks) and not is_taken:
                found[along] = own
        return found

    def is_swept(self, along: int) -> bool:
        return any(axis.op == REDUCED for axis, _ in self.followers[along])

    def follows(self, stage: Stage, along: int) -> bool:
        """Tell whether a tile along that axis of the lead needs only a part of `stage`."""
        return bool(_spans(self, (along,))[self.stages.index(stage)])

    def is_contiguous(self, along: int) -> bool:
        """Tell whether some input or output has neighbouring elements along it."""
        leading = self.lead.axes[along]
        stored = (each.indices[0].linear[0].get(leading) for each in self.lead.stores)
        return 1 in {*stored, *(step for _, step in self._marks[self.lead, leading])}

    def extent(self, along: int) -> Whole:
        return self.lead.axes[along].extent


def _may_be_swept(stage: Stage, axis: Value) -> bool:
    """An argmax's tiles must come in the order of their positions."""
    has_positions = any(len(each.args) > 1 for each in stage.reductions)
    return not stage.is_ordered and (axis is stage.inner[0] or not has_positions)


@lru_cache(1024)
def _spans(tiler: Tiler, tiled: tuple[int, ...]) -> list[Spans]:
    found: dict[Stage, Spans] = {
        sink: dict(tiler.followers[along][position] for along in tiled)
        for position, sink in enumerate(tiler.sinks)
    }
    for stage in reversed(tiler.stages):
        if stage in found:
            continue
        reads = [(x, found[r]) for r in found for x in r.loads if x.detail in stage.written]
        hulls = {
            own: reduce(_hull, (_span_of(x.indices[n], own.extent, spans) for x, spans in reads))
            for n, own in enumerate(stage.kept)
            if own.op == SPATIAL and all(x.condition is TRUE for x, _ in reads)
        }
        found[stage] = {own: span for own, span in hulls.items() if span}
    return [found[each] for each in tiler.stages]


@dataclass(frozen=True)
class Tiling:
    """`sizes` has the steps of a tile along each tiled axis of the lead, the outermost first.

    A stage runs again only when a tile has moved along an axis that the stage follows. Over ranges,
    what is counted here is the most that it can be.
    """

    tiler: Tiler
    sizes: Mapping[int, int]

    @cached_property
    def spans(self) -> dict[Stage, Spans]:
        return dict(zip(self.tiler.stages, _spans(self.tiler, tuple(self.sizes)), strict=True))

    @cached_property
    def counts(self) -> dict[int, int]:
        return {n: -(-most(self.tiler.extent(n)) // size) for n, size in self.sizes.items()}

    @cached_property
    def swept(self) -> int | None:
        return next((each for each in self.sizes if self.tiler.is_swept(each)), None)

    def lengths(self, stage: Stage) -> dict[Value, int]:
        """Return the box of a stage in one tile."""
        lengths = {each: most(each.extent) for each in stage.axes}
        for each, span in self.spans[stage].items():
            lengths[each] = min(lengths[each], most(span.length(self.sizes[span.along])))
        return lengths

    def runs(self, stage: Stage) -> float:
        """Count how often it runs. A ragged last tile counts as a part of one."""
        followed, runs, outer = {each.along for each in self.spans[stage].values()}, 1.0, 1.0
        for along, size in self.sizes.items():
            if along in followed:
                runs = outer = outer * max(most(self.tiler.extent(along)) / size, 1)
            else:
                outer *= self.counts[along]
        return runs


@lru_cache(4096)
def _spread(term: Value) -> tuple[int, bool]:
    """Count the values that a term can have. Tell whether it walks them, as no gather does."""
    low, high = bounds(term)
    return most(high - low) + 1, not any(each.op == "load" for each in in_order([term]))


def reach(index: Value, lengths: Mapping[Value, int], gap: int = 1) -> tuple[int, int]:
    """Count the runs that an index goes through, and the length of each.

    Elements that are at most `gap` apart are in one run. A gather goes anywhere within its bounds.
    """
    terms, runs, length = index.linear[0], 1, 1
    for term in reversed(terms):
        stride, steps = magnitude(terms[term]), prod(lengths.get(each, 1) for each in term.axes)
        span, is_even = _spread(term)
        if steps * max(gap // stride, 1) >= span and not is_even:
            steps, is_even = span, True
        if is_even and stride <= max(length, gap):
            length += (steps - 1) * stride
        else:
            runs *= steps
    # Gathers that follow the same axes, as a pixel's row and column do, make no more runs together.
    count = prod(lengths.get(each, 1) for each in index.axes)
    return (runs, length) if runs * length <= count * gap else (count, 1)


def itemsize(value: Value) -> int:
    return np.dtype(value.dtype).itemsize


def touched_bytes(access: Value, lengths: Mapping[Value, int]) -> int:
    boxes = (prod(reach(index, lengths)) for index in access.indices)
    return itemsize(access) * min(prod(boxes), prod(lengths[each] for each in access.axes))


@lru_cache(4096)
def distinct_accesses(stage: Stage) -> list[Value]:
    """Of the accesses that differ only by a constant, as a stencil's do, return one."""
    shapes = {
        (each.op, each.detail, *(tuple(index.linear[0].items()) for index in each.indices)): each
        for each in (*stage.loads, *stage.stores)
    }
    return list(shapes.values())

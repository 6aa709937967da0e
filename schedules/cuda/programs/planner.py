"""Makes the plan of a launch from its knobs: each stage's box, and a sweep's parts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import count

from fusetune.core.programs.arithmetic import linear, number, store
from fusetune.core.programs.bounds import is_at_most
from fusetune.core.programs.stages import Stage, most_points, points
from fusetune.core.programs.tiles import Spans, Tiler, Tiling
from fusetune.core.programs.values import REDUCED, SPATIAL, Value, Whole, axis
from fusetune.core.size import most
from fusetune.schedules.cuda.programs.cuts import Piece
from fusetune.schedules.cuda.programs.plan import Grid, Plan
from fusetune.schedules.cuda.programs.shapes import Shape
from fusetune.schedules.cuda.programs.stepper import BUFFERS_A_STAGE, Stepper
from fusetune.schedules.cuda.programs.steps import Box, Interval
from fusetune.schedules.cuda.threads import WARP
from fusetune.schedules.programs.rewrites import Sweep, swept
from fusetune.tir.statements import ceil_div

_TILES, _PARTS, _TOTALS = 100, 300, 1 << 15
"""Counters are axes too. They and the buffers of a sweep's totals are numbered from here."""
_JOINING_THREADS, _ENOUGH_BLOCKS = 256, 128


@lru_cache(256)
def _swept(stage: Stage, parts: Whole, part: Value, own: int) -> Sweep:
    """Each part stores its totals after those of the one before."""
    sweep, size = swept(stage, parts, count(_TOTALS + own * BUFFERS_A_STAGE)), points(stage.kept)
    if sweep.join is None:
        return sweep
    moved = (
        store(x.detail, x.args[1], [linear([(x.indices[0], 1), (part, size)])])
        for x in sweep.last.stores
    )
    return replace(sweep, last=replace(sweep.last, stores=tuple(moved)))


def make_plans(piece: Piece, grid: Grid, shapes: Mapping[int, Shape]) -> list[Plan]:
    """Return the launch, and one more for each reduction that blocks have shared."""
    planner = _Planner(piece, grid, shapes)
    joins = (_joining(each) for each in planner.joins)
    return [planner.plan, *joins]


@lru_cache(256)
def _joining(stage: Stage) -> Plan:
    """Few results are spread over many blocks, with a team for each."""
    room, tiles = max(most_points(stage.kept) // _ENOUGH_BLOCKS, WARP // 4), []
    for each in reversed(stage.kept):
        tiles.append(min(room, most(each.extent), 4 * _JOINING_THREADS))
        room = max(min(room, 4 * _JOINING_THREADS) // tiles[-1], 1)
    grid = Grid(_JOINING_THREADS, (*reversed(tiles), 0))
    return _Planner(Piece(Tiler((stage,)), {stage: 0}, {}), grid, {}).plan


def _can_join(tiler: Tiler) -> bool:
    """What follows a shared reduction is in a later launch, which has none of the temporaries."""
    loads = (x for sink in tiler.sinks for x in sink.loads if x in sink.after)
    return tiler.temporaries.isdisjoint(each.detail for each in loads)


class _Planner:
    def __init__(self, piece: Piece, grid: Grid, shapes: Mapping[int, Shape]) -> None:
        tiler, self.joins = piece.tiler, list[Stage]()
        cut = [n for n in tiler.followers if 0 < grid.tiles[n] < most(tiler.extent(n))]
        self._sizes = {along: grid.tiles[along] for along in sorted(cut, key=tiler.is_swept)}
        self._counters = {
            along: axis(SPATIAL, _TILES + along, ceil_div(tiler.extent(along), size))
            for along, size in self._sizes.items()
        }
        tiling = Tiling(tiler, self._sizes)
        sweep = None if tiling.swept is None else self._counters[tiling.swept]
        is_shared = sweep is not None and 0 < grid.share < most(sweep.extent) and _can_join(tiler)
        parts = ceil_div(sweep.extent, grid.share) if sweep and is_shared else 1
        part, outer = axis(SPATIAL, _PARTS, parts), [*self._counters.values()]
        counters = [part] * is_shared + [each for each in outer if each is not sweep]
        self.plan = plan = Plan(grid.threads, counters, sweep, grid.share * is_shared)
        plan.scratch.update(piece.scratch)
        self._steps = Stepper(grid, plan.arrays, piece.precision)

        for position, (stage, own) in enumerate(piece.numbers.items()):
            spans = tiling.spans[stage]
            box = self._box(stage, spans)
            for each in (x for x in stage.stores if x.detail in tiler.temporaries):
                self._steps.allocate(each, stage.kept, box)
            if any(each.op == REDUCED for each in spans):
                stage = self._sweeping(_swept(stage, parts, part, own), box)
            is_copy = own in plan.shapes
            shape = (not is_copy and shapes.get(own)) or self._steps.suited(stage, box)
            plan.shapes.setdefault(own, shape)
            is_swept = any(each.along == tiling.swept for each in spans.values())
            (plan.each if is_swept else plan.first).extend(
                self._steps.of(stage, box, shape, position)
            )

    def _box(self, stage: Stage, spans: Spans) -> Box:
        box = {each: Interval(number(0), each.extent) for each in stage.axes}
        for each, span in spans.items():
            size = self._sizes[span.along]
            start = linear([(self._counters[span.along], size * span.scale)], span.low)
            length = span.length(size)
            box[each] = Interval(start, each.extent if is_at_most(each.extent, length) else length)
        return box

    def _sweeping(self, sweep: Sweep, box: Box) -> Stage:
        """Add what comes before and after a sweep, and return what each of its tiles does."""
        kept = sweep.first.axes
        for each in sweep.first.stores:
            self._steps.allocate(each, kept, box)
        self.plan.first.append(self._steps.plain(sweep.first, box))
        self.plan.last.append(self._steps.plain(sweep.last, box))
        if sweep.join:
            self.joins.append(sweep.join)
            size = points(sweep.join.axes)
            self.plan.scratch.update({n: (dtype, size) for n, dtype in sweep.shared.items()})
        return sweep.each

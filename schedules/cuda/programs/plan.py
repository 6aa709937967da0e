"""What one launch does: its tiles, the steps of each block, and the arrays in shared memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np

from fusetune.core.programs.arithmetic import linear, number, store
from fusetune.core.programs.bounds import is_at_most
from fusetune.core.programs.stages import Stage, most_points, points
from fusetune.core.programs.tiles import Spans, Tiler, Tiling
from fusetune.core.programs.values import REDUCED, SPATIAL, Value, Whole, axis
from fusetune.core.size import gcd, most
from fusetune.schedules.cuda.programs.cuts import Piece
from fusetune.schedules.cuda.programs.shapes import Shape, is_across, suited
from fusetune.schedules.cuda.programs.staging import staged
from fusetune.schedules.cuda.programs.steps import Box, Interval, Step
from fusetune.schedules.cuda.team import Teams
from fusetune.schedules.cuda.threads import WARP
from fusetune.schedules.programs.rewrites import Sweep, swept
from fusetune.schedules.programs.totals import totals_of
from fusetune.schedules.template import Launch
from fusetune.tir.statements import ceil_div

_TILES, _ROUNDS, _PARTS = 100, 200, 300
"""Counters are axes too, numbered from here."""
_STAGED, _TOTALS, _EACH = 1 << 12, 1 << 14, 1 << 6
"""Buffers that a plan adds are numbered from here, with so many for each stage."""
_JOINING_THREADS, _ENOUGH_BLOCKS = 256, 128


class Grid(NamedTuple):
    """The knobs of a launch. `tiles` has a size for each axis of the lead, and 0 for a whole one.

    A block takes a `share` of the tiles along a swept axis, or all of them for 0. Each row in
    shared memory has `padding` elements more. Stages with no shape get the one that suits them.
    """

    threads: int
    tiles: tuple[int, ...]
    share: int = 0
    padding: int = 0
    stages: bool = False
    """Whether those shapes pass operands through shared memory."""


class Array(NamedTuple):
    """One in shared memory. It holds the box of its writer, whose first point is at `-base`."""

    dtype: str
    size: int
    strides: Sequence[int]
    base: Value


@dataclass(frozen=True, eq=False)
class Plan:
    """A block is a point of the `counters`. It runs the `first` steps, then the `each` steps for
    each of its `share` of the `sweep`'s tiles, and then the `last` ones.
    """

    threads: int
    counters: list[Value]
    sweep: Value | None = None
    share: int = 0
    first: list[Step] = field(default_factory=list)
    each: list[Step] = field(default_factory=list)
    last: list[Step] = field(default_factory=list)
    arrays: dict[int, Array] = field(default_factory=dict)
    scratch: dict[int, tuple[str, Whole]] = field(default_factory=dict)
    shapes: dict[int, Shape] = field(default_factory=dict)
    """Those that the program's stages got."""

    @property
    def steps(self) -> list[Step]:
        return [*self.first, *self.each, *self.last]

    @property
    def launch(self) -> Launch:
        return Launch(tuple(each.extent for each in self.counters) or (1,), self.threads)

    @cached_property
    def exchanges(self) -> dict[tuple[Step, Value], tuple[int, str]]:
        """The size and type of the shared memory by which a team's warps join each total."""
        return {
            (step, old): (step.points(step.spatial) * self.threads, old.dtype)
            for step in self.steps
            if step.teams.spans_warps
            for total in totals_of(step.stage)
            for old in total.olds
        }

    @cached_property
    def shared(self) -> list[tuple[int, str]]:
        return [*((x.size, x.dtype) for x in self.arrays.values()), *self.exchanges.values()]

    @property
    def shared_bytes(self) -> int:
        return sum(
            ceil_div(size * np.dtype(dtype).itemsize, 16) * 16 for size, dtype in self.shared
        )


@lru_cache(256)
def _swept(stage: Stage, parts: Whole, part: Value, own: int) -> Sweep:
    """Each part stores its totals after those of the one before."""
    sweep, size = swept(stage, parts, count(_TOTALS + own * _EACH)), points(stage.kept)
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
        tiler, self._grid, self.joins = piece.tiler, grid, list[Stage]()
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

        for position, (stage, own) in enumerate(piece.numbers.items()):
            spans = tiling.spans[stage]
            box = self._box(stage, spans)
            for each in (x for x in stage.stores if x.detail in tiler.temporaries):
                self._allocate(each, stage.kept, box)
            if any(each.op == REDUCED for each in spans):
                stage = self._sweeping(_swept(stage, parts, part, own), box)
            is_copy = own in plan.shapes
            shape = (not is_copy and shapes.get(own)) or self._suited(stage, box)
            plan.shapes.setdefault(own, shape)
            is_swept = any(each.along == tiling.swept for each in spans.values())
            (plan.each if is_swept else plan.first).append(
                self._staged(stage, box, shape, position)
            )

    def _box(self, stage: Stage, spans: Spans) -> Box:
        box = {each: Interval(number(0), each.extent) for each in stage.axes}
        for each, span in spans.items():
            size = self._sizes[span.along]
            start = linear([(self._counters[span.along], size * span.scale)], span.low)
            length = span.length(size)
            box[each] = Interval(start, each.extent if is_at_most(each.extent, length) else length)
        return box

    def _allocate(
        self, store: Value, axes: Sequence[Value], box: Box, last: Value | None = None
    ) -> None:
        """The `last` of its writer's axes lies innermost, by default the last that has a length."""
        lengths = {each: most(box[each].length) for each in axes}
        order = sorted((each for each in axes if lengths[each] > 1), key=lambda a: a is last)
        strides, size = dict.fromkeys(axes, 0), 1
        for each in reversed(order):
            strides[each] = size
            size *= lengths[each] + self._grid.padding * (size == 1 and len(order) > 1)
        base = linear((box[each].start, -stride) for each, stride in strides.items())
        self.plan.arrays[store.detail] = Array(store.dtype, size, [*strides.values()], base)

    def _addresses(self, stage: Stage) -> dict[Value, Value]:
        def address(access: Value) -> Value:
            if (array := self.plan.arrays.get(access.detail)) is None:
                return access.indices[0]
            return linear([*zip(access.indices, array.strides, strict=True), (array.base, 1)])

        return {each: address(each) for each in (*stage.loads, *stage.stores)}

    def _suited(self, stage: Stage, box: Box) -> Shape:
        addresses, grid = self._addresses(stage), self._grid
        return suited(stage, box, addresses, grid.threads, stages=grid.stages)

    def _sweeping(self, sweep: Sweep, box: Box) -> Stage:
        """Add what comes before and after a sweep, and return what each of its tiles does."""
        kept = sweep.first.axes
        for each in sweep.first.stores:
            self._allocate(each, kept, box)
        self.plan.first.append(self._plain(sweep.first, box))
        self.plan.last.append(self._plain(sweep.last, box))
        if sweep.join:
            self.joins.append(sweep.join)
            size = points(sweep.join.axes)
            self.plan.scratch.update({n: (dtype, size) for n, dtype in sweep.shared.items()})
        return sweep.each

    def _plain(self, stage: Stage, box: Box) -> Step:
        return self._step(stage, box, self._suited(stage, box))

    def _step(self, stage: Stage, box: Box, shape: Shape) -> Step:
        addresses, fastest = self._addresses(stage), list(shape.tiled(stage))[:1]
        spatial = [each for each in stage.of_kind(SPATIAL) if each not in fastest] + fastest
        team = min(shape.team, self._grid.threads) if stage.inner and not stage.is_ordered else 1
        teams = Teams(self._grid.threads, team, is_across(stage, shape, addresses))
        strips = shape.strips(stage, box, addresses)
        return Step(stage, box, addresses, spatial, strips, teams, shape.unrolled)

    def _staged(self, stage: Stage, box: Box, shape: Shape, position: int) -> Step:
        """Copy the operands that gain by it, for one part of the inner axes after another."""
        buffers = _STAGED + position * _EACH
        reader, own = (
            staged(stage, shape, box, self.plan.arrays, buffers) if shape.depth else (stage, [])
        )
        if not own:
            return self._step(stage, box, shape)
        rounds, box, copies = [*_rounds(stage, box, shape.depth)], dict(box), []
        for each, counter, length in rounds:
            box[each] = Interval(linear([(box[each].start, 1), (counter, length)]), length)
        for copy, twins in own:
            wider = {
                a: Interval(box[x].start, box[x].length + halo) for a, (x, halo) in twins.items()
            }
            tiled = (a for each in shape.tiled(stage) for a in twins if twins[a][0] is each)
            self._allocate(copy.stores[0], copy.axes, wider, next(tiled, None))
            copies.append(self._copying(copy, wider))
        counters = [counter for _, counter, _ in rounds]
        return replace(self._step(reader, box, shape), rounds=counters, copies=copies)

    def _copying(self, copy: Stage, box: Box) -> Step:
        """Threads follow what is read, since global memory is the slower."""
        read = {each: each.indices[0] for each in copy.loads}
        return self._step(copy, box, suited(copy, box, read, self._grid.threads, stages=False))


def _rounds(stage: Stage, box: Box, depth: int) -> Iterator[tuple[Value, Value, int]]:
    """Give each inner axis with its counter, and its steps in a round.

    The longest axis has the `depth`, unless the order of the steps counts.
    """
    longest = max(reversed(stage.inner), key=lambda a: most(box[a].length), default=None)
    deep = stage.inner[-1] if stage.has_order else longest
    for position, each in enumerate(stage.inner):
        start, length = box[each]
        # A round may overhang its axis, but not a tile, whose next one would count those steps too.
        steps = (
            1
            if each is not deep
            else gcd(depth, length)
            if start.axes
            else min(depth, most(length))
        )
        yield each, axis(REDUCED, _ROUNDS + position, ceil_div(length, steps)), steps

"""Makes a stage's steps from its shape, and lays out the shared memory that they use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fusetune.core.precision import Precision
from fusetune.core.programs.arithmetic import linear
from fusetune.core.programs.stages import Stage
from fusetune.core.programs.values import REDUCED, SPATIAL, Value, axis
from fusetune.core.size import gcd, most
from fusetune.schedules.cuda.programs.plan import Array, Grid
from fusetune.schedules.cuda.programs.products import Matrices, ProductStep, matrices_of, split
from fusetune.schedules.cuda.programs.shapes import Shape, is_across, suited
from fusetune.schedules.cuda.programs.staging import staged
from fusetune.schedules.cuda.programs.steps import Box, Interval, Step, Strip
from fusetune.schedules.cuda.team import Teams
from fusetune.schedules.cuda.threads import WARP
from fusetune.tir.statements import ceil_div

_ROUNDS, _STAGED, BUFFERS_A_STAGE = 200, 1 << 12, 1 << 9
"""The counters of rounds and the buffers of copies are numbered from here."""


@dataclass(frozen=True)
class Stepper:
    """It adds to the `arrays`."""

    grid: Grid
    arrays: dict[int, Array]
    precision: Precision

    def allocate(
        self, store: Value, axes: Sequence[Value], box: Box, last: Value | None = None
    ) -> None:
        """The `last` of its writer's axes lies innermost, by default the last that has a length."""
        lengths = {each: most(box[each].length) for each in axes}
        order = sorted((each for each in axes if lengths[each] > 1), key=lambda a: a is last)
        strides, size = {}, 1
        for each in reversed(order):
            strides[each] = size
            size *= lengths[each] + self.grid.padding * (size == 1 and len(order) > 1)
        self._lay_out(store, axes, box, strides, size)

    def _lay_out(
        self, store: Value, axes: Sequence[Value], box: Box, strides: Mapping[Value, int], size: int
    ) -> None:
        base = linear((box[each].start, -stride) for each, stride in strides.items())
        self.arrays[store.detail] = Array(
            store.dtype, size, [strides.get(a, 0) for a in axes], base
        )

    def _addresses(self, stage: Stage) -> dict[Value, Value]:
        def address(access: Value) -> Value:
            if (array := self.arrays.get(access.detail)) is None:
                return access.indices[0]
            return linear([*zip(access.indices, array.strides, strict=True), (array.base, 1)])

        return {each: address(each) for each in (*stage.loads, *stage.stores)}

    def suited(self, stage: Stage, box: Box) -> Shape:
        return suited(
            stage, box, self._addresses(stage), self.grid.threads, stages=self.grid.stages
        )

    def plain(self, stage: Stage, box: Box) -> Step:
        return self._step(stage, box, self.suited(stage, box))

    def _step(self, stage: Stage, box: Box, shape: Shape) -> Step:
        addresses, fastest = self._addresses(stage), list(shape.tiled(stage))[:1]
        spatial = [each for each in stage.of_kind(SPATIAL) if each not in fastest] + fastest
        team = min(shape.team, self.grid.threads) if stage.inner and not stage.is_ordered else 1
        teams = Teams(self.grid.threads, team, is_across(stage, shape, addresses))
        strips = shape.strips(stage, box, addresses)
        return Step(stage, box, addresses, spatial, strips, teams, shape.unrolled)

    def of(self, stage: Stage, box: Box, shape: Shape, position: int) -> list[Step]:
        """With a depth, operands pass through shared memory, and a product may use tensor cores."""
        if not shape.depth:
            return [self._step(stage, box, shape)]
        buffers, warps = _STAGED + position * BUFFERS_A_STAGE, self.grid.threads // WARP
        if matrices := matrices_of(stage, box, self.precision, warps, shape.depth):
            return self._multiplying(stage, box, matrices, buffers)
        reader, own = staged(stage, shape, box, self.arrays, buffers)
        if not own:
            return [self._step(stage, box, shape)]
        (rounds, box), copies = _in_rounds(stage, box, _depths(stage, box, shape.depth)), []
        for copy, twins in own:
            wider = {
                a: Interval(box[x].start, box[x].length + halo) for a, (x, halo) in twins.items()
            }
            tiled = (a for each in shape.tiled(stage) for a in twins if twins[a][0] is each)
            self.allocate(copy.stores[0], copy.axes, wider, next(tiled, None))
            copies.append(self._copying(copy, wider))
        return [replace(self._step(reader, box, shape), rounds=rounds, copies=copies)]

    def _multiplying(self, stage: Stage, whole: Box, own: Matrices, buffers: int) -> list[Step]:
        (rounds, box), deep = _in_rounds(stage, whole, {own.deep: own.depth}), own.deep
        overhang = (most(whole[deep].length) + own.depth) * box[deep].overhangs(deep)
        slabs, product, rest = split(
            stage, (*own.factors,), deep, overhang, own.warp.dtype, buffers
        )
        by_number, copies = {each.detail[0]: each for each in stage.axes}, []
        for slab, outer, tile in zip(slabs, own.axes, own.tiles, strict=True):
            twins = {by_number[each.detail[0]]: each for each in slab.axes}
            inside = {twin: box[each] for each, twin in twins.items()}
            strides = {twins[outer]: tile.locate(1, 0), twins[deep]: tile.locate(0, 1)}
            self._lay_out(slab.stores[0], slab.axes, inside, strides, tile.size)
            copies.append(self._copying(slab, inside))
        strides = {own.axes[0]: own.pitch, own.axes[1]: 1}
        self._lay_out(product.stores[0], stage.kept, box, strides, own.tiles[0].outer * own.pitch)
        strips, teams = dict.fromkeys(stage.axes, Strip()), Teams(self.grid.threads, 1, False)
        step = ProductStep(product, box, {}, (), strips, teams, 1, rounds, copies, matrices=own)
        return [step, self.plain(rest, box)]

    def _copying(self, copy: Stage, box: Box) -> Step:
        """Threads follow what is read, since global memory is the slower."""
        read = {x: address for x, address in self._addresses(copy).items() if x.op == "load"}
        return self._step(copy, box, suited(copy, box, read, self.grid.threads, stages=False))


def _depths(stage: Stage, box: Box, depth: int) -> dict[Value, int]:
    """The longest inner axis gets the `depth`, unless the order of the steps counts.

    A round may overhang its axis, but not a tile, whose next one would count those steps too.
    """
    if not stage.inner:
        return {}
    longest = max(reversed(stage.inner), key=lambda each: most(box[each].length))
    start, length = box[deep := stage.inner[-1] if stage.has_order else longest]
    return {deep: gcd(depth, length) if start.axes else min(depth, most(length))}


def _in_rounds(stage: Stage, box: Box, depths: Mapping[Value, int]) -> tuple[list[Value], Box]:
    """Return a counter for each inner axis, and the box of a round: by default, of one step."""
    counters, inside = [], dict(box)
    for position, each in enumerate(stage.inner):
        (start, length), steps = box[each], depths.get(each, 1)
        counters.append(axis(REDUCED, _ROUNDS + position, ceil_div(length, steps)))
        inside[each] = Interval(linear([(start, 1), (counters[-1], steps)]), steps)
    return counters, inside

"""Writes a plan's parallel loop, and finds each stage's box in each tile."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from tvm import tirx

from fusetune.core.programs.tiles import Span
from fusetune.core.programs.values import Value
from fusetune.core.size import live
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.programs.nest import Nest, Run
from fusetune.schedules.cpu.programs.plan import Phase, Plan, Step
from fusetune.schedules.cpu.programs.tile import Memory
from fusetune.tir.statements import (
    Buffer,
    Index,
    ceil_div,
    integer,
    let,
    parallel,
    registers,
    serial,
    unravel,
    when,
)

_TASKS_A_THREAD = 16

Tiles = Mapping[int, Index]
"""The number of a tile along each tiled axis."""


def task_count(plan: Plan, threads: int) -> int:
    """Each task starts with nothing computed. So where that costs, a thread has only one."""
    has_start = any(map(plan.lasts, plan.steps))
    return min(plan.tiles, threads * (1 if has_start else _TASKS_A_THREAD))


@dataclass(frozen=True)
class Launcher:
    """`arguments` are the buffers that the function takes, by their numbers."""

    plan: Plan
    arguments: Mapping[int, Buffer]
    threads: int

    def _count(self, along: int) -> Index:
        return ceil_div(self.plan.tiling.tiler.extent(along), self.plan.tiling.sizes[along])

    def write(self) -> None:
        plan, swept = self.plan, self.plan.tiling.swept
        counts = [plan.parts, *map(self._count, plan.outer)]
        with self._task(task_count(plan, self.threads), counts) as (first, stop):
            own = {n: loops.workspace(each.size, each.dtype) for n, each in plan.layouts.items()}
            stamps = {step: registers(1, "int64") for step in plan.steps if plan.lasts(step)}
            for each in stamps.values():
                loops.store(each, 0, integer(-1))
            with serial(first, stop) as number:
                part, *outer = unravel(number, counts)
                tiles = dict(zip(plan.outer, outer, strict=True))
                self._run(Phase.FIRST, tiles, part, own, stamps)
                if swept is None:
                    self._run(Phase.EACH, tiles, part, own, stamps)
                else:
                    with serial(
                        *loops.share(integer(part), plan.parts, self._count(swept))
                    ) as inner:
                        self._run(Phase.EACH, {**tiles, swept: inner}, part, own, stamps)
                self._run(Phase.LAST, tiles, part, own, stamps)

    @contextmanager
    def _task(self, tasks: int, counts: list[Index]) -> Iterator[tuple[Index, Index]]:
        """A single task wakes no thread."""
        if tasks == 1:
            with serial(1):
                yield 0, prod(counts)
            return
        with parallel(tasks) as (task,):
            yield loops.share(task, tasks, prod(counts))

    def _run(
        self,
        phase: Phase,
        tiles: Tiles,
        part: Index,
        own: Mapping[int, Buffer],
        stamps: Mapping[Step, Buffer],
    ) -> None:
        plan = self.plan
        for step in (each for each in plan.steps if each.phase is phase):
            with self._unless_computed(step, tiles, stamps.get(step)):
                buffers = {}
                for n in sorted(step.stage.read | step.stage.written):
                    if n in own:
                        buffers[n] = own[n], self._base(n, tiles)
                    else:
                        base = (
                            let(integer(part) * live(plan.shared[n][1])) if n in plan.shared else 0
                        )
                        buffers[n] = self.arguments[n], base
                box = {axis: self._steps(step, axis, tiles) for axis in step.stage.axes}
                memory = Memory(buffers, plan.address)
                order, ahead = plan.order(step), self._ahead(step)
                Nest(step.stage, step.shape, step.lanes, order, box, memory, ahead).write()

    def _ahead(self, step: Step) -> dict[Value, Index]:
        """Return what a stage should prefetch for the next tile, and how far on that lies.

        Memory would idle while the stages after a reduction work in the cache. So the last to read
        an input again asks for its next part, and a map for its output's. Stencils gain nothing.
        """
        plan, stage, position = self.plan, step.stage, self.plan.steps.index(step)
        reduces = any(each.stage.inner for each in plan.steps)
        if not plan.outer or plan.tiling.swept is not None or not reduces:
            return {}
        earlier = {n for each in plan.steps[:position] for n in each.stage.read}
        later = {n for each in plan.steps[position + 1 :] for n in each.stage.read}
        accesses = [each for each in stage.loads if each.detail in earlier - later]
        accesses += () if stage.inner else stage.stores
        along, ahead = plan.outer[-1], {}
        moves = {axis: span.scale for axis, span in step.spans.items() if span.along == along}
        for each in accesses:
            if moves and each.detail not in plan.layouts and each.axes == set(stage.axes):
                strides = plan.address(each).linear[0]
                stride = sum(strides.get(axis, 0) * scale for axis, scale in moves.items())
                ahead[each] = integer(stride) * plan.tiling.sizes[along]
        return ahead

    @contextmanager
    def _unless_computed(self, step: Step, tiles: Tiles, stamp: Buffer | None) -> Iterator[None]:
        if stamp is None:
            yield
            return
        place = integer(0)
        for along in sorted({each.along for each in step.spans.values()}):
            place = place * integer(self._count(along)) + tiles[along]
        with when(tirx.NE(loops.load(stamp, 0), place)):
            loops.store(stamp, 0, place)
            yield

    def _start(self, span: Span, tiles: Tiles) -> Index:
        first = integer(tiles[span.along]) * self.plan.tiling.sizes[span.along]
        return first * integer(span.scale) + integer(span.low)

    def _base(self, buffer: int, tiles: Tiles) -> Index:
        """Return what takes the first point of a temporary's box to the start of its memory."""
        layout, base = self.plan.layouts[buffer], integer(0)
        for axis, stride in zip(layout.writer.stage.kept, layout.strides, strict=True):
            if span := layout.writer.spans.get(axis):
                base -= self._start(span, tiles) * integer(stride)
        return let(base)

    def _steps(self, step: Step, axis: Value, tiles: Tiles) -> Run:
        longest, tiling = step.lengths[axis], self.plan.tiling
        if (span := step.spans.get(axis)) is None:
            return Run(0, axis.extent, (longest,) * isinstance(axis.extent, int), longest)
        extent, size = tiling.tiler.extent(span.along), tiling.sizes[span.along]
        steps = loops.smaller(integer(extent) - integer(tiles[span.along]) * size, size)
        length = (steps - 1) * integer(span.scale) + integer(span.high - span.low + 1)
        options: tuple[int, ...] = ()
        if isinstance(extent, int) and isinstance(span.length(2), int):
            options = (*{span.length(min(size, extent)), span.length(extent % size or size)},)
        start = let(self._start(span, tiles))
        return Run(start, options[0] if len(options) == 1 else let(length), options, longest)

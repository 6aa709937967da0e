"""One thread's tile of a step, in registers: it loads vectors, computes each point, and stores.

A run that lies beyond the box is moved onto the last one inside. So no load needs a guard, and the
compiler can start them all at once. Only totals and stores leave such a run out.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

from tvm import tirx
from tvm.tirx.script import builder as tir

from fusetune.core.programs.arithmetic import TRUE
from fusetune.core.programs.bounds import bounds, is_at_most
from fusetune.core.programs.values import REDUCTIONS, Value, in_order
from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.instructions import move
from fusetune.schedules.cuda.programs.atomics import combine_atomically
from fusetune.schedules.cuda.programs.scalars import Scalars
from fusetune.schedules.cuda.programs.scatters import is_atomic
from fusetune.schedules.cuda.programs.steps import Step
from fusetune.schedules.programs.totals import Total
from fusetune.tir.statements import Buffer, Expr, Index, integer, keep, registers, unravel, unrolled

Tile = Mapping[Value, int]
"""A thread's points along some axes, of which the last is the fastest."""
Point = Mapping[Value, Index]


@dataclass(frozen=True)
class Held:
    """Registers with a value for each point of a tile."""

    array: Buffer
    tile: Tile

    @staticmethod
    def of(tile: Tile, dtype: str) -> Held:
        return Held(registers(prod(tile.values()), dtype), tile)

    def place(self, point: Point) -> threads.Place:
        position: Index = 0
        for each, points in self.tile.items():
            position = position * points + point[each]
        return self.array, position

    def get(self, point: Point) -> Expr:
        return self.array[self.place(point)[1]]

    def put(self, point: Point, value: Expr) -> None:
        tir.buffer_store(self.array, value, [self.place(point)[1]])


class _Runs(NamedTuple):
    """Where each run along an axis starts, and if that is in doubt, whether it exists."""

    starts: Buffer
    exist: Buffer | None


@contextmanager
def _points(tile: Tile, width: int = 1) -> Iterator[Point]:
    """Go through a tile, in steps of `width` along its last axis."""
    with ExitStack() as loops:
        widths = dict.fromkeys(tile, 1) | dict.fromkeys(list(tile)[-1:], width)
        yield {
            axis: loops.enter_context(unrolled(tile[axis] // n)) * n for axis, n in widths.items()
        }


@dataclass(frozen=True)
class Cell:
    """`counters` are those of the tiles and rounds that the block is in."""

    step: Step
    buffers: Mapping[int, Buffer]
    counters: Mapping[Value, Expr]
    held: Mapping[Value, Held] = field(default_factory=dict)
    _runs: Mapping[Value, _Runs] = field(default_factory=dict)

    def at(self, axes: Sequence[Value], number: Index, *, is_clamped: bool) -> Cell:
        """Return it with these axes too, at the place of that `number` in their grid."""
        grid, runs = self.step.grid(axes), dict(self._runs)
        number = keep(tirx.min(number, integer(prod(grid)) - 1) if is_clamped else integer(number))
        for axis, cells, cell in zip(axes, grid, unravel(number, grid), strict=True):
            (run, repeats), interval = self.step.strips[axis], self.step.box[axis]
            start, length = self._scalars({}).index(interval.start), integer(interval.length)
            if interval.overhangs(axis):
                length = keep(tirx.min(length, integer(axis.extent) - start))
            starts = registers(repeats, "int32")
            exist = registers(repeats, "bool") if self.step.is_ragged(axis) else None
            with unrolled(repeats) as repeat:
                offset = (repeat * integer(cells) + cell) * run
                if exist is not None:
                    tir.buffer_store(exist, offset < length, [repeat])
                    offset = tirx.min(offset, length - run)
                tir.buffer_store(starts, start + offset, [repeat])
            runs[axis] = _Runs(starts, exist)
        return replace(self, _runs=runs)

    def has_begun(self, axes: Sequence[Value]) -> list[Expr]:
        """Say whether the box has any point. A last tile may have rounds beyond the axis."""
        starts = ((axis, self.step.box[axis].start) for axis in axes)
        doubted = (
            each for each in starts if not is_at_most(bounds(each[1])[1] + 1, each[0].extent)
        )
        return [self._scalars({}).index(start) < integer(axis.extent) for axis, start in doubted]

    def starting(self, totals: Sequence[Total]) -> Cell:
        """Return it with registers for these totals, which hold their starts."""
        tile = self._tile(self.step.spatial)
        held = {old: Held.of(tile, old.dtype) for each in totals for old in each.olds}
        with _points(tile) as point:
            starts = self._scalars(point)([start for each in totals for start in each.starts])
            for own, start in zip(held.values(), starts, strict=True):
                own.put(point, start)
        results = {x: held[each.olds[x.detail]] for each in totals for x in each.results}
        return replace(self, held=held | results)

    def compute(
        self,
        totals: Sequence[Total],
        stores: Sequence[Value],
        counts: Sequence[Expr] = (),
        exists: Sequence[Expr] = (),
    ) -> None:
        """Update the totals if this inner step `counts`. If the cell `exists` too, store."""
        inner = [each for each in self.step.stage.inner if each in self._runs]
        axes, olds = [*inner, *self.step.spatial], [old for each in totals for old in each.olds]
        steps = [step for each in totals for step in each.steps]
        loaded = self._with_vectors([*steps, *stores])
        parts = [
            (x, part) for x in stores for part in (x.args[1], x.condition, self.step.addresses[x])
        ]
        results = [Held.of(self._tile(axes, x), part.dtype) for x, part in parts]
        with _points(self._tile(axes)) as point:
            scalars, conditions = loaded._scalars(point), [*counts, *self._exist(point, inner)]
            for old, new in zip(olds, [*map(keep, scalars(steps))], strict=True):
                if conditions:
                    new = tirx.Select(threads.all_of(conditions), new, self.held[old].get(point))
                self.held[old].put(point, new)
            for own, value in zip(results, scalars([part for _, part in parts]), strict=True):
                own.put(point, value)
        for position, store in enumerate(stores):
            self._store(store, results[3 * position : 3 * position + 3], [*exists, *counts])

    def _store(self, store: Value, parts: Sequence[Held], conditions: Sequence[Expr]) -> None:
        (value, condition, address), width = parts, self.step.width(store)
        with _points(value.tile, width) as point:
            own = [] if store.condition is TRUE else [condition.get(point)]
            with threads.provided([*conditions, *self._exist(point, value.tile), *own]):
                buffer, at = self.buffers[store.detail], address.get(point).astype("int32")
                if width > 1:
                    move((buffer, at), value.place(point), width)
                elif is_atomic(store):
                    combine_atomically(store.args[1].detail, (buffer, at), value.get(point))
                else:
                    tir.buffer_store(buffer, value.get(point), [at])

    def _scalars(self, point: Point) -> Scalars:
        def known(value: Value) -> Expr | None:
            if value in self._runs:
                run = self.step.strips[value].run
                return self._runs[value].starts[point[value] // run] + point[value] % run
            return self.held[value].get(point) if value in self.held else self.counters.get(value)

        return Scalars(self.buffers, self.step.addresses, known)

    def _exist(self, point: Point, axes: Iterable[Value]) -> list[Expr]:
        doubted = ((axis, self._runs[axis].exist) for axis in axes)
        return [own[point[a] // self.step.strips[a].run] for a, own in doubted if own is not None]

    def _tile(self, axes: Iterable[Value], access: Value | None = None) -> Tile:
        """The vectors of an `access` lie along its last axis."""
        last = self.step.vectors[access][0] if access and access in self.step.vectors else None
        return {
            axis: self.step.strips[axis].points for axis in sorted(axes, key=lambda a: a is last)
        }

    def _with_vectors(self, roots: Sequence[Value]) -> Cell:
        """Return it with the loads in registers that are made as vectors."""
        cell, needed = self, in_order(roots, REDUCTIONS)
        for load in (each for each in needed if each.op == "load" and each in self.step.vectors):
            tile = self._tile((each for each in self._runs if each in load.axes), load)
            own, width = Held.of(tile, load.dtype), self.step.width(load)
            with _points(tile, width) as point:
                scalars = cell._scalars(point)
                source = self.buffers[load.detail], scalars.index(self.step.addresses[load])
                conditions = [] if load.condition is TRUE else scalars([load.condition])
                move(own.place(point), source, width, conditions)
            cell = replace(cell, held={**cell.held, load: own})
        return cell

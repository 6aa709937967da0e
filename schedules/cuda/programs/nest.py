"""Writes one step of a block:

for turn: take a cell of the box, with a tile of results in registers
    for round: copy its operands to shared memory
        for turn of the inner axes: load vectors, and update each total of the tile
    join the team's totals
    compute the tile's results, and store them as vectors

A run that lies beyond the box is moved onto the last one inside. So no load needs a guard, and the
compiler can start them all at once. Only totals and stores leave such a run out.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod

from tvm import tirx
from tvm.tirx.script import builder as tir

from fusetune.core.programs.arithmetic import TRUE
from fusetune.core.programs.combiners import COMBINERS, carried
from fusetune.core.programs.values import REDUCTIONS, SCANNED, Value, in_order
from fusetune.core.size import most
from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.instructions import move
from fusetune.schedules.cuda.long_sums import ThreadSums
from fusetune.schedules.cuda.programs.atomics import combine_atomically
from fusetune.schedules.cuda.programs.scalars import Scalars
from fusetune.schedules.cuda.programs.scatters import is_atomic
from fusetune.schedules.cuda.programs.steps import Step
from fusetune.schedules.long_sums import PRODUCT_CHAIN, ROW_CHAIN
from fusetune.schedules.programs.totals import Total, totals_of
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    integer,
    keep,
    registers,
    serial,
    unravel,
    unrolled,
)

UNROLLED_TURNS = 4
_MOST_ROW_POINTS = 8
"""A larger tile is a product's, whose sums are carried less often."""

Point = Mapping[Value, Index]
"""For some axes, which of the thread's points along it is meant."""


@dataclass(frozen=True)
class _Held:
    """Registers with a value for each point of the tile along these axes, the last the fastest."""

    array: Buffer
    axes: Mapping[Value, int]

    @staticmethod
    def of(axes: Mapping[Value, int], dtype: str) -> _Held:
        return _Held(registers(prod(axes.values()), dtype), axes)

    def place(self, point: Point) -> threads.Place:
        position: Index = 0
        for each, points in self.axes.items():
            position = position * points + point[each]
        return self.array, position

    def get(self, point: Point) -> Expr:
        return self.array[self.place(point)[1]]

    def put(self, point: Point, value: Expr) -> None:
        tir.buffer_store(self.array, value, [self.place(point)[1]])


@dataclass(frozen=True)
class Nest:
    """`counters` are those of the tiles and rounds that the block is in."""

    step: Step
    buffers: Mapping[int, Buffer]
    exchanges: Mapping[tuple[Step, Value], Buffer]
    counters: Mapping[Value, Expr]
    thread: Index
    _runs: Mapping[Value, tuple[Buffer, Buffer | None]] = field(default_factory=dict)
    """Where each of the thread's runs along an axis starts, and where in doubt, if it exists."""
    _held: Mapping[Value, _Held] = field(default_factory=dict)

    def write(self) -> None:
        step, stage = self.step, self.step.stage
        if not stage.inner and step.copies:
            self._copy()
        team, member = step.teams.place(self.thread)
        is_short = isinstance(step.turns, int) and step.turns <= UNROLLED_TURNS and not stage.inner
        with (unrolled if is_short else serial)(step.turns) as turn, ExitStack() as scope:
            number, cells = turn * step.teams.count + team, prod(step.grid(step.spatial))
            exists = threads.below(number, cells, step.teams.count)
            if not step.is_collective:
                scope.enter_context(threads.provided(exists))
                exists = []
            nest = self._at(step.spatial, number, is_clamped=bool(exists))
            if stage.inner:
                nest = nest._accumulate(member, exists)
            if not stage.of_kind(SCANNED):
                leads = [tirx.EQ(member, 0)] if step.teams.size > 1 else []
                with threads.provided(exists + leads):
                    nest._compute(step.spatial, (), stage.stores, [])

    def _copy(self) -> None:
        for each in self.step.copies:
            Nest(each, self.buffers, {}, self.counters, self.thread).write()
        threads.barrier()

    def _scalars(self, point: Point, given: Mapping[Value, Expr] = {}) -> Scalars:
        def known(value: Value) -> Expr | None:
            if value in given or value in self.counters:
                return given[value] if value in given else self.counters[value]
            if value in self._runs:
                run = self.step.strips[value].run
                return self._runs[value][0][point[value] // run] + point[value] % run
            return self._held[value].get(point) if value in self._held else None

        return Scalars(self.buffers, self.step.addresses, known)

    def _at(self, axes: Sequence[Value], number: Index, *, is_clamped: bool) -> Nest:
        """Return the nest inside the cell of that `number`, in the grid of these axes."""
        grid, runs = self.step.grid(axes), dict(self._runs)
        number = keep(
            tirx.min(number, integer(prod(grid)) - 1) if is_clamped else integer(0) + number
        )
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
            runs[axis] = starts, exist
        return replace(self, _runs=runs)

    def _exist(self, point: Point, axes: Iterable[Value]) -> list[Expr]:
        doubted = ((each, self._runs[each][1]) for each in axes)
        return [x[point[a] // self.step.strips[a].run] for a, x in doubted if x is not None]

    def _tile(self, axes: Iterable[Value], last: Value | None = None) -> dict[Value, int]:
        return {a: self.step.strips[a].points for a in sorted(axes, key=lambda a: a is last)}

    @contextmanager
    def _points(self, tile: Mapping[Value, int], width: int = 1) -> Iterator[Point]:
        """Go through a tile, in steps of `width` along its last axis."""
        with ExitStack() as loops:
            widths = dict.fromkeys(tile, 1) | dict.fromkeys(list(tile)[-1:], width)
            yield {a: loops.enter_context(unrolled(tile[a] // n)) * n for a, n in widths.items()}

    def _with_vectors(self, roots: Sequence[Value]) -> Nest:
        """Return the nest with those loads in registers that are made in vectors."""
        held = dict(self._held)
        needed = in_order(roots, REDUCTIONS)
        for load in (x for x in needed if x.op == "load" and x in self.step.vectors):
            axis, width = self.step.vectors[load]
            tile = self._tile((each for each in self._runs if each in load.axes), axis)
            own = _Held.of(tile, load.dtype)
            with self._points(tile, width) as point:
                scalars = replace(self, _held=held)._scalars(point)
                source = self.buffers[load.detail], scalars.index(self.step.addresses[load])
                conditions = [] if load.condition is TRUE else scalars([load.condition])
                move(own.place(point), source, width, conditions)
            held[load] = own
        return replace(self, _held=held)

    def _accumulate(self, member: Index, exists: list[Expr]) -> Nest:
        """Run the inner axes. Return the nest with the totals of the tile."""
        step, totals, tile = self.step, totals_of(self.step.stage), self._tile(self.step.spatial)
        held = {old: _Held.of(tile, old.dtype) for each in totals for old in each.olds}
        with self._points(tile) as point:
            for each in totals:
                for old, start in zip(each.olds, self._scalars(point)(each.starts), strict=True):
                    held[old].put(point, start)
        held |= {x: held[each.olds[x.detail]] for each in totals for x in each.results}
        nest, extents = replace(self, _held=held), [each.extent for each in step.rounds]

        sums = [
            held[t.olds[0]].array for t in totals if (t.op, t.olds[0].dtype) == ("sum", "float32")
        ]
        at_once = step.unrolled * step.points(step.stage.inner)
        in_round = most(step.inner_turns) * at_once
        chain = ROW_CHAIN if step.points(step.spatial) <= _MOST_ROW_POINTS else PRODUCT_CHAIN
        additions = most(prod(extents)) * in_round * bool(sums)
        with ThreadSums.of_all(sums, additions, chain) as summing, ExitStack() as scope:
            inside = nest
            if step.rounds:
                number = scope.enter_context(
                    summing.loop(prod(extents), in_round, kind=threads.rolled)
                )
                rounds = dict(zip(step.rounds, unravel(number, extents), strict=True))
                inside = replace(
                    nest, counters={**self.counters, **{n: integer(x) for n, x in rounds.items()}}
                )
                threads.barrier()
                inside._copy()
            with summing.loop(step.inner_turns, at_once, kind=threads.rolled) as turn:
                with unrolled(step.unrolled) as copy:
                    number = (turn * step.unrolled + copy) * step.teams.size + member
                    inside._update(number, totals, exists)
        for each in totals if step.teams.size > 1 else ():
            memories = [self.exchanges.get((step, old)) for old in each.olds]
            arrays = [held[old].array for old in each.olds]
            step.teams.merge(arrays, partial(_merged, each), self.thread, memories)
        return nest

    def _update(self, number: Index, totals: Sequence[Total], exists: list[Expr]) -> None:
        step, inner = self.step, self.step.stage.inner
        counts = threads.below(number, prod(step.grid(inner)), step.teams.size * step.unrolled)
        nest = self._at(inner, number, is_clamped=bool(counts))
        stores = step.stage.stores if step.stage.of_kind(SCANNED) else ()
        nest._compute([*inner, *step.spatial], totals, stores, counts, exists)

    def _compute(
        self,
        axes: Sequence[Value],
        totals: Sequence[Total],
        stores: Sequence[Value],
        counts: list[Expr],
        exists: Sequence[Expr] = (),
    ) -> None:
        """Update the totals at each point of the tile, if that step `counts`. Then store."""
        olds, steps = ([x for t in totals for x in getattr(t, n)] for n in ("olds", "steps"))
        parts = {x: (x.args[1], x.condition, self.step.addresses[x]) for x in stores}
        wanted = [each for own in parts.values() for each in own]
        nest, inner = (
            self._with_vectors([*steps, *stores]),
            [a for a in axes if a not in self.step.spatial],
        )
        vectors = {x: self.step.vectors.get(x, (None, 1)) for x in stores}
        results = {
            x: [_Held.of(self._tile(axes, vectors[x][0]), each.dtype) for each in own]
            for x, own in parts.items()
        }
        with self._points(self._tile(axes)) as point:
            conditions = counts + self._exist(point, inner)
            for old, new in zip(olds, [*map(keep, nest._scalars(point)(steps))], strict=True):
                own = self._held[old]
                own.put(
                    point,
                    tirx.Select(threads.all_of(conditions), new, own.get(point))
                    if conditions
                    else new,
                )
            arrays = (each for own in results.values() for each in own)
            for array, value in zip(arrays, nest._scalars(point)(wanted), strict=True):
                array.put(point, value)
        for store, (value, condition, address) in results.items():
            width = vectors[store][1]
            with self._points(value.axes, width) as point:
                own = [] if store.condition is TRUE else [condition.get(point)]
                with threads.provided([*exists, *counts, *self._exist(point, axes), *own]):
                    buffer, at = self.buffers[store.detail], address.get(point).astype("int32")
                    if width > 1:
                        move((buffer, at), value.place(point), width)
                    elif is_atomic(store):
                        combine_atomically(store.args[1].detail, (buffer, at), value.get(point))
                    else:
                        tir.buffer_store(buffer, value.get(point), [at])


def _merged(total: Total, ours: Sequence[Expr], theirs: Sequence[Expr]) -> list[Expr]:
    others = [carried(("other", n), each.dtype) for n, each in enumerate(total.olds)]
    given = dict(zip([*total.olds, *others], [*ours, *theirs], strict=True))
    return Scalars({}, {}, given.get)(COMBINERS[total.op].merge(total.olds, others))

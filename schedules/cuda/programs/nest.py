"""Writes the loops of one step of a block:

for turn: take a cell of the box
    for round: copy its operands to shared memory
        for turn of the inner axes: update the cell's totals
    join the team's totals
    compute the cell's results, and store them
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import prod

from tvm import tirx

from fusetune.core.programs.combiners import COMBINERS, carried
from fusetune.core.programs.values import SCANNED, Value
from fusetune.core.size import most
from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.long_sums import ThreadSums
from fusetune.schedules.cuda.programs.cell import Cell
from fusetune.schedules.cuda.programs.products import ProductStep
from fusetune.schedules.cuda.programs.scalars import Scalars
from fusetune.schedules.cuda.programs.steps import Step
from fusetune.schedules.long_sums import PRODUCT_CHAIN, ROW_CHAIN
from fusetune.schedules.programs.totals import Total, totals_of
from fusetune.tir.statements import Buffer, Expr, Index, integer, serial, unravel, unrolled

_MOST_ROW_POINTS = 8
"""A larger tile is a product's, whose sums are carried less often."""


@dataclass(frozen=True)
class Nest:
    """`exchanges` is the shared memory by which a team's warps join each total of each step."""

    buffers: Mapping[int, Buffer]
    exchanges: Mapping[tuple[Step, Value], Buffer]
    thread: Index

    def write(self, step: Step, counters: Mapping[Value, Expr]) -> None:
        """`counters` are those of the tiles and rounds that the block is in."""
        if isinstance(step, ProductStep):
            self._multiply(step, counters)
            return
        stage, (team, member) = step.stage, step.teams.place(self.thread)
        if not stage.inner and step.copies:
            self._copy(step, counters)
        with (unrolled if step.unrolls_turns else serial)(step.turns) as turn, ExitStack() as scope:
            number = turn * step.teams.count + team
            exists = threads.below(number, prod(step.grid(step.spatial)), step.teams.count)
            if not step.is_collective:
                scope.enter_context(threads.provided(exists))
                exists = []
            cell = Cell(step, self.buffers, counters).at(
                step.spatial, number, is_clamped=bool(exists)
            )
            if stage.inner:
                cell = cell.starting(totals_of(stage))
                self._accumulate(cell, member, exists)
                self._join(cell)
            if not stage.of_kind(SCANNED):
                leads = [tirx.EQ(member, 0)] if step.teams.size > 1 else []
                with threads.provided(exists + leads):
                    cell.compute((), stage.stores)

    def _copy(self, step: Step, counters: Mapping[Value, Expr]) -> None:
        for each in step.copies:
            self.write(each, counters)
        threads.barrier()

    def _multiply(self, step: ProductStep, counters: Mapping[Value, Expr]) -> None:
        warp = step.matrices.warp
        sums, each = threads.filled(warp.sums, 0.0), warp.additions(step.matrices.depth)
        is_busy = threads.below(
            self.thread, step.busy_warps * threads.WARP, step.teams.block_threads
        )
        with (
            ThreadSums.of(sums, most(step.round_count) * each, PRODUCT_CHAIN) as summing,
            self._rounds(Cell(step, self.buffers, counters), summing, each),
            threads.provided(is_busy),
        ):
            step.multiply(self.buffers, self.thread, sums)
        with threads.provided(is_busy):
            step.store(self.buffers, self.thread, sums)

    def _accumulate(self, cell: Cell, member: Index, exists: Sequence[Expr]) -> None:
        step, inner, totals = cell.step, cell.step.stage.inner, totals_of(cell.step.stage)
        stores = step.stage.stores if step.stage.of_kind(SCANNED) else ()
        olds = (each.olds[0] for each in totals if each.op == "sum")
        sums = [cell.held[old].array for old in olds if old.dtype == "float32"]
        in_turn = step.unrolled * step.points(inner)
        in_round = most(step.inner_turns) * in_turn
        chain = ROW_CHAIN if step.points(step.spatial) <= _MOST_ROW_POINTS else PRODUCT_CHAIN
        with (
            ThreadSums.of_all(
                sums, most(step.round_count) * in_round * bool(sums), chain
            ) as summing,
            self._rounds(cell, summing, in_round) as cell,
            summing.loop(step.inner_turns, in_turn, kind=threads.rolled) as turn,
            unrolled(step.unrolled) as copy,
        ):
            number = (turn * step.unrolled + copy) * step.teams.size + member
            counts = threads.below(number, prod(step.grid(inner)), step.teams.size * step.unrolled)
            cell.at(inner, number, is_clamped=bool(counts)).compute(totals, stores, counts, exists)

    @contextmanager
    def _rounds(self, cell: Cell, summing: ThreadSums, additions: int) -> Iterator[Cell]:
        if not (rounds := cell.step.rounds):
            yield cell
            return
        with summing.loop(cell.step.round_count, additions, kind=threads.rolled) as number:
            places = map(integer, unravel(number, [each.extent for each in rounds]))
            counters = {**cell.counters, **dict(zip(rounds, places, strict=True))}
            cell = replace(cell, counters=counters)
            with threads.provided(cell.has_begun(cell.step.stage.inner)):
                # The round before must have read its operands.
                threads.barrier()
                self._copy(cell.step, counters)
                yield cell

    def _join(self, cell: Cell) -> None:
        step = cell.step
        for total in totals_of(step.stage) if step.teams.size > 1 else ():
            arrays = [cell.held[old].array for old in total.olds]
            memories = [self.exchanges.get((step, old)) for old in total.olds]
            step.teams.merge(arrays, partial(_merged, total), self.thread, memories)


def _merged(total: Total, ours: Sequence[Expr], theirs: Sequence[Expr]) -> list[Expr]:
    others = [carried(("other", n), each.dtype) for n, each in enumerate(total.olds)]
    given = dict(zip([*total.olds, *others], [*ours, *theirs], strict=True))
    return Scalars({}, {}, given.get)(COMBINERS[total.op].merge(total.olds, others))

"""Softmax, norms, reductions and global average pooling."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial

from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Gpu
from fusetune.core.size import gcd
from fusetune.core.workload import Workload
from fusetune.schedules.cuda import occupancy, threads
from fusetune.schedules.cuda.long_sums import ThreadSums
from fusetune.schedules.cuda.occupancy import (
    DEPENDENT_CYCLES,
    LOADS_IN_FLIGHT,
    MEMORY_CYCLES,
    SCHEDULERS,
    SECTOR_BYTES,
    LaunchCost,
)
from fusetune.schedules.cuda.team import CYCLES_PER_INSTRUCTION, Teams
from fusetune.schedules.cuda.tensor import Run, Tensor, Writer, run_length
from fusetune.schedules.cuda.threads import WARP
from fusetune.schedules.elementwise import LIBRARY, apply_steps
from fusetune.schedules.long_sums import ROW_CHAIN
from fusetune.schedules.row_operators import Reducer, RowOperator
from fusetune.schedules.template import Estimate, Knobs, Launch, Space, Template
from fusetune.schedules.windows import window_axes
from fusetune.tir.statements import Expr, Index, Loop, ceil_div, define, let, serial, unrolled

_MOST_HELD = 32
"""The elements that a thread keeps in registers between the passes. More are read again."""

_OTHER_REGISTERS = 32
_ELEMENT_INSTRUCTIONS = 5
"""In each pass: an element's share of a load, its term, and folding that in."""


class Rows(Template[Gpu]):
    """A team of threads has one row, and its members take turns at runs of it:

    for each pass:
        for turn: fold the run into the member's total
        combine the totals by warp shuffles, and between warps through shared memory
    for turn: write the run's results through the epilogue
    """

    name = "cuda.rows"
    revision = 1
    computes = (families.Rows, families.Pool)

    @classmethod
    def accepts(cls, workload: Workload, device: Gpu) -> bool:
        """An average over a whole image is a mean over a row."""
        if not isinstance(pool := workload.family, families.Pool):
            return True
        return not pool.is_max and all(
            (axis.taps, axis.before, axis.after, size) == (axis.length, 0, 0, 1)
            for axis, size in zip(window_axes(workload), workload.output.shape[2:], strict=True)
        )

    @cached_property
    def _operator(self) -> RowOperator:
        if isinstance(self.workload.family, families.Rows):
            return RowOperator.of(self.workload)
        image = self.workload.operands[0].view
        return RowOperator(families.Rows("mean", tuple(range(2, len(image.axes)))), image)

    @cached_property
    def _run(self) -> int:
        source = self.workload.operands[0]
        width = run_length(self._operator.arrange(source.view), 1, source.dtype)
        return gcd(width, self._operator.length)

    def _teams(self, knobs: Knobs) -> Teams:
        return Teams(knobs["threads"], knobs["team"], not self._operator.is_contiguous)

    def _turns(self, knobs: Knobs) -> int:
        return ceil_div(self._operator.length, knobs["team"] * self._run)

    def _is_held(self, knobs: Knobs) -> bool:
        is_known = isinstance(self._operator.length, int)
        return is_known and self._turns(knobs) * self._run <= _MOST_HELD

    def fits_ranges(self, knobs: Knobs) -> bool:
        return self.accepts(self.workload, self.device)

    def define_space(self) -> Space:
        teams = threads.powers_of_two(1, min(1024, 2 * self._operator.length // self._run - 1))
        return Space(
            {"threads": threads.powers_of_two(64, 1024), "team": teams},
            lambda knobs: (
                knobs["team"] <= knobs["threads"]
                and occupancy.fits(self.device, knobs["threads"], self._registers(knobs), 0)
            ),
        )

    def _registers(self, knobs: Knobs) -> int:
        return _OTHER_REGISTERS + 2 * self._turns(knobs) * self._run * self._is_held(knobs)

    def estimate(self, knobs: Knobs) -> Estimate:
        """A row that is held in registers is read once, and any other once in each pass."""
        operator, teams, turns = self._operator, self._teams(knobs), self._turns(knobs)
        blocks, is_held = ceil_div(operator.rows, teams.count), self._is_held(knobs)
        instructions = operator.family.passes * (
            _ELEMENT_INSTRUCTIONS * turns * self._run
            + teams.reduction_cycles // CYCLES_PER_INSTRUCTION
        )
        together = 4 * (teams.count if teams.interleaved else teams.size * self._run)
        traffic = self.workload.touched_bytes
        waits = 2 if is_held else operator.family.passes * ceil_div(turns, LOADS_IN_FLIGHT)
        return LaunchCost(
            blocks=blocks,
            threads=knobs["threads"],
            registers=self._registers(knobs),
            busy_cycles=instructions * knobs["threads"] / WARP / SCHEDULERS,
            serial_cycles=waits * MEMORY_CYCLES
            + DEPENDENT_CYCLES * instructions
            + operator.family.passes * teams.reduction_cycles,
            dram_traffic=traffic,
            l2_traffic=traffic
            * max(1, 2 * SECTOR_BYTES / together)
            * (1 if is_held else operator.family.passes),
            useful=operator.rows
            * operator.length
            / (blocks * knobs["threads"] * turns * self._run),
        ).estimate(self.device, length=operator.length, turns=turns, passes=operator.family.passes)

    def launches(self, knobs: Knobs) -> list[Launch]:
        blocks = ceil_div(self._operator.rows, self._teams(knobs).count)
        return [Launch((blocks,), knobs["threads"])]

    def emit(self, knobs: Knobs) -> PrimFunc:
        """Write the class's nest. `RowOperator.emit` calls `reduce` once for each pass:

        if the row fits the registers: for turn: load the run through the prologue, and hold it
        reduce: for turn: total = combine(total, term(run)); then combine the team's totals
        for turn: write the run's results; or the first member writes the row's one result
        """
        operator, teams, run = self._operator, self._teams(knobs), self._run
        turns, is_held = self._turns(knobs), self._is_held(knobs)
        count = self.workload.anchor_operands

        def body() -> None:
            source, *others = (Tensor.declare(o, operator.arrange) for o in self.workload.operands)
            weights, extras = others[: count - 1], others[count - 1 :]
            writer = Writer.declare(self.workload, operator.arrange)
            with threads.launch(*self.launches(knobs)) as ((block,), thread):
                memory, (team, member) = teams.allocate(1), teams.place(thread)
                row = let(block * teams.count + team)
                exists = threads.below(row, operator.rows, teams.count)
                held = threads.filled(turns * run, 0.0) if is_held else None

                @contextmanager
                def each_turn(loop: Loop = serial) -> Iterator[tuple[Index, list[Index]]]:
                    with (unrolled if is_held else loop)(turns) as turn:
                        start = let((turn * teams.size + member) * run)
                        inside = threads.below(start, operator.length, teams.size * run)
                        with threads.provided(exists + inside):
                            yield turn, [row, start]

                def load(at: list[Index]) -> Run:
                    first, *rest = (each.load(at, run) for each in (source, *extras))
                    steps = self.workload.prologue
                    return lambda lane: apply_steps(
                        steps, first(lane), [each(lane) for each in rest], threads.keep, LIBRARY
                    )

                def read(turn: Index, at: list[Index]) -> Run:
                    if held is None:
                        return load(at)
                    return lambda lane: held[turn * run + lane]

                def reduce(reducer: Reducer, term: Callable[[Expr], Expr]) -> Expr:
                    total = threads.filled(1, reducer.identity)
                    summing = ThreadSums.of(total, reducer.additions(turns * run), ROW_CHAIN)
                    with summing, each_turn(partial(summing.loop, each=run)) as (turn, at):
                        values = read(turn, at)
                        with unrolled(run) as lane:
                            value = threads.keep(term(values(lane)))
                            threads.store(total, 0, reducer.combine(total[0], value))
                    teams.reduce(total, reducer.combine, thread, memory)
                    return total[0]

                if held is not None:
                    with each_turn() as (turn, at):
                        values = load(at)
                        with unrolled(run) as lane:
                            threads.store(held, turn * run + lane, values(lane))
                result = operator.emit(reduce, threads.keep, LIBRARY)
                if operator.family.keeps_length:
                    with each_turn() as (turn, at):
                        runs = [read(turn, at), *(each.load(at, run) for each in weights)]
                        writer.write(at, run, lambda lane: result(*(each(lane) for each in runs)))
                else:
                    with threads.provided([*exists, threads.inside(member, 1)]):
                        writer.write([row, 0], 1, lambda _: result())

        return define(body)

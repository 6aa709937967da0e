"""Products with a packed matrix."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import ClassVar

from tvm import tirx
from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Gpu
from fusetune.core.operand import Operand
from fusetune.core.size import gcd, live
from fusetune.core.view import View
from fusetune.core.words import BLOCK, GROUP, PANEL
from fusetune.core.workload import Workload
from fusetune.schedules.composed import Composed, buffers_for, in_turn
from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.instructions import move
from fusetune.schedules.cuda.long_sums import ThreadSums
from fusetune.schedules.cuda.occupancy import (
    LAUNCH_SECONDS,
    MEMORY_CYCLES,
    SCHEDULERS,
    LaunchCost,
)
from fusetune.schedules.cuda.team import Teams
from fusetune.schedules.cuda.templates.matmul import CoreGemm, TensorGemm
from fusetune.schedules.cuda.templates.warpgroup_gemm import WarpgroupGemm
from fusetune.schedules.cuda.tensor import Run, Tensor, Writer, item_bytes
from fusetune.schedules.cuda.threads import WARP
from fusetune.schedules.elementwise import LIBRARY
from fusetune.schedules.long_sums import PRODUCT_CHAIN, ROW_CHAIN
from fusetune.schedules.packed import PackedProduct, as_rows
from fusetune.schedules.row_operators import Reducer
from fusetune.schedules.template import Estimate, Knobs, Launch, Space, Template
from fusetune.schedules.words import (
    block_start,
    field,
    in_span,
    multiplier,
    span_word,
    weight_at,
    word_of,
)
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    ceil_div,
    define,
    let,
    parameter,
    registers,
    serial,
    unrolled,
    when,
)
from fusetune.tir.vectors import converted

_MOST_ROWS = 32
_COLUMNS = 4
"""Those of a thread, whose words are one load."""
_THREADS = 128
_UNPACKING = {"float32": 0, "bf16": 1, "fp16": 1, "int8": 2, "int4": 4, "uint4": 5}
"""Instructions for each weight."""


def _normaliser(
    product: PackedProduct, left: Tensor, row: Index, teams: Teams, thread: Index, memory: Buffer
) -> Callable[..., Expr]:
    """Have each team reduce the row. Return the norm, of an element with its gain and shift."""
    if product.norm is None:
        return lambda x: x
    _, member = teams.place(thread)

    def reduce(reducer: Reducer, term: Callable[[Expr], Expr]) -> Expr:
        total, turns = threads.filled(1, reducer.identity), ceil_div(product.depth, teams.size)
        summing = ThreadSums.of(total, reducer.additions(turns), ROW_CHAIN)
        with summing, summing.loop(turns) as turn:
            depth = let(turn * teams.size + member)
            with threads.provided(threads.below(depth, product.depth, teams.size)):
                value = term(threads.keep(left.load([row, depth], 1)(0)))
                threads.store(total, 0, reducer.combine(total[0], value))
        teams.reduce(total, reducer.combine, thread, memory)
        return total[0]

    return product.norm.emit(reduce, threads.keep, LIBRARY)


class PackedGemv(Template[Gpu]):
    """For a few rows. A block has `rows` rows and `across` × 4 columns, with a team for each four:

    reduce the rows for the norm, if there is one
    for each member's group of 16 along the depth:
        load its words, and add their weights' products with each row to the sums
    add up the team's sums, and write them through the epilogue
    """

    name = "cuda.packed_gemv"
    revision = 1
    computes = (families.PackedMatmul,)

    @classmethod
    def accepts(cls, workload: Workload, device: Gpu) -> bool:
        return PackedProduct(workload).rows <= _MOST_ROWS

    @cached_property
    def _product(self) -> PackedProduct:
        return PackedProduct(self.workload)

    @property
    def _groups(self) -> int:
        return ceil_div(self._product.depth, GROUP)

    def _teams(self, knobs: Knobs) -> Teams:
        return Teams(knobs["threads"], knobs["threads"] // knobs["across"], interleaved=True)

    def define_space(self) -> Space:
        rows = threads.powers_of_two(1, min(4, 2 * self._product.rows - 1))
        return Space(
            {"threads": [32, 64, 128, 256, 512], "across": [2, 4], "rows": rows},
            lambda knobs: knobs["threads"] == WARP or self._teams(knobs).size < 2 * self._groups,
        )

    def launches(self, knobs: Knobs) -> list[Launch]:
        spans = ceil_div(self._product.columns, knobs["across"] * _COLUMNS)
        return [Launch((ceil_div(self._product.rows, knobs["rows"]), spans), knobs["threads"])]

    def estimate(self, knobs: Knobs) -> Estimate:
        product, teams, rows = self._product, self._teams(knobs), knobs["rows"]
        (launch,), turns = self.launches(knobs), ceil_div(self._groups, teams.size)
        instructions = turns * GROUP * _COLUMNS * (rows + _UNPACKING[product.form.name])
        reductions = 1 + rows * (product.norm.family.passes - 1 if product.norm else 0)
        return LaunchCost(
            blocks=launch.blocks,
            threads=launch.threads,
            registers=32 + rows * (GROUP + _COLUMNS) + 2 * product.form.bits,
            busy_cycles=instructions * launch.threads / WARP / SCHEDULERS,
            serial_cycles=(turns + reductions) * MEMORY_CYCLES
            + 2 * instructions
            + reductions * teams.reduction_cycles,
            dram_traffic=self.workload.touched_bytes,
            l2_traffic=launch.grid[0] * product.weight_bytes
            + launch.blocks * 4 * rows * product.depth,
            useful=self._groups / (turns * teams.size),
        ).estimate(self.device, rows=product.rows, depth=product.depth, bits=product.form.bits)

    def emit(self, knobs: Knobs) -> PrimFunc:
        product, teams, height = self._product, self._teams(knobs), knobs["rows"]

        def body() -> None:
            left = Tensor.declare(self.workload.operands[0], as_rows)
            words = parameter(self.workload.operands[1].size)
            norm = [Tensor.declare(each, lambda view: view) for each in self.workload.operands[2:]]
            writer = Writer.declare(self.workload, as_rows)
            with threads.launch(*self.launches(knobs)) as ((tile, span), thread):
                memory, (team, member) = teams.allocate(height * _COLUMNS), teams.place(thread)
                column, last = let((span * teams.count + team) * _COLUMNS), live(product.rows - 1)
                rows = [let(tirx.min(tile * height + n, last)) for n in range(height)]
                norms = [_normaliser(product, left, row, teams, thread, memory) for row in rows]
                sums = threads.filled(height * _COLUMNS, 0.0)

                def load(word: Index) -> Buffer:
                    held, at = registers(_COLUMNS), product.position(column // PANEL, word)
                    move((held, 0), (words, at + column % PANEL), _COLUMNS)
                    return held

                turns = ceil_div(self._groups, teams.size)
                with (
                    ThreadSums.of(sums, turns, PRODUCT_CHAIN) as summing,
                    summing.loop(turns) as turn,
                ):
                    group = let(turn * teams.size + member)
                    with threads.provided(threads.below(group, self._groups, teams.size)):
                        own = [
                            self._read(left, *each, group, norm)
                            for each in zip(rows, norms, strict=True)
                        ]
                        self._add_group(sums, own, load, group)
                teams.reduce(sums, operator.add, thread, memory)
                with when(threads.inside(member, 1)):
                    scales = load(0) if product.form.peak else threads.filled(_COLUMNS, 1.0)
                    with unrolled(height) as row, when(tile * height + row <= last):
                        with threads.pieces(column, _COLUMNS, product.columns) as (first, count):
                            writer.write(
                                [tile * height + row, column + first],
                                count,
                                lambda n: sums[row * _COLUMNS + first + n] * scales[first + n],
                            )

        return define(body)

    def _read(
        self,
        left: Tensor,
        row: Index,
        norm: Callable[..., Expr],
        group: Index,
        weights: Sequence[Tensor],
    ) -> Run:
        """Return a group of a row, normalised, with zeros past its end."""
        held = threads.filled(GROUP, 0.0)
        with threads.pieces(group * GROUP, GROUP, self._product.depth) as (first, count):
            depth = group * GROUP + first
            runs = [
                left.load([row, depth], count),
                *(each.load([depth], count) for each in weights),
            ]
            with unrolled(count) as lane:
                threads.store(held, first + lane, norm(*(run(lane) for run in runs)))
        return lambda lane: held[lane]

    def _add_group(
        self, sums: Buffer, rows: Sequence[Run], load: Callable[[Index], Buffer], group: Index
    ) -> None:
        form, own = self._product.form, threads.filled(len(rows) * _COLUMNS, 0.0)
        block, within = let(group // (BLOCK // GROUP)), let(group % (BLOCK // GROUP))
        scales = load(span_word(form, block, within * GROUP)) if form.has_spans else None
        with unrolled(GROUP // form.per_word) as number:
            words = load(word_of(form, block, 0) + within * (GROUP // form.per_word) + number)
            with unrolled(form.per_word) as place, unrolled(_COLUMNS) as column:
                weight = field(form, words[column], place)
                weight = threads.keep(weight if scales is None else in_span(weight, scales[column]))
                for row, values in enumerate(rows):
                    at = row * _COLUMNS + column
                    threads.store(
                        own, at, values(number * form.per_word + place) * weight + own[at]
                    )
        first = load(block_start(form, block)) if form.has_groups else None
        with unrolled(len(rows) * _COLUMNS) as at:
            new = own[at]
            if first is not None:
                new *= converted(multiplier(first[at % _COLUMNS], within), "float32")
            threads.store(sums, at, sums[at] + new)


class PackedGemm(Composed[Gpu]):
    """For many rows, beside which it costs little to unpack the matrix into scratch first. The
    rows are normalised, and rounded to the precision, into scratch too. `member` multiplies those.
    """

    name = "cuda.packed_gemm"
    revision = 1
    computes = (families.PackedMatmul,)
    member: ClassVar[type[Template[Gpu]]] = CoreGemm

    @classmethod
    def accepts(cls, workload: Workload, device: Gpu) -> bool:
        return cls.member.accepts(workload, device) and PackedProduct(workload).rows > 1

    @cached_property
    def _product(self) -> PackedProduct:
        return PackedProduct(self.workload)

    @property
    def _copies_rows(self) -> bool:
        is_typed = self.workload.operands[0].dtype == self.workload.precision.dtype
        return bool(self._product.norm) or not is_typed or self.workload.operands[0].constant

    def usual_work(self) -> Workload:
        """Tensor cores take the matrix along its depth, and the others along its columns."""
        product, precision, left = self._product, self.workload.precision, self.workload.operands[0]
        if self._copies_rows:
            left = Operand(precision.dtype, product.rows * product.depth, View.dense(left.shape))
        view = View.dense([product.depth, product.columns], [1, 0] if precision.is_narrow else None)
        right = Operand(precision.dtype, product.depth * product.columns, view)
        family = families.Matmul(paired=bool(self.workload.pairs) or None)
        return replace(self.workload, family=family, operands=(left, right))

    def own_launches(self) -> list[Launch]:
        product = self._product
        rows = [threads.covering([product.rows, WARP], _THREADS)] if self._copies_rows else []
        return [threads.covering([product.depth // self._run, product.columns], _THREADS), *rows]

    def own_seconds(self) -> float:
        left, right = (each.touched_bytes for each in self.usual_work().operands)
        moved = self._product.weight_bytes + right + 2 * left * self._copies_rows
        return len(self.own_launches()) * LAUNCH_SECONDS + moved / self.device.roofline[1]

    @property
    def _run(self) -> int:
        """The weights of a column that one thread unpacks."""
        return gcd(self._product.depth, 32 // item_bytes(self.workload.precision.dtype))

    def emit(self, knobs: Knobs) -> PrimFunc:
        x, words, *norm = buffers_for(self.workload.operands)
        left, right, *rest = (product := self.inner.emit(knobs)).params
        steps: list[Callable[[], None]] = [partial(self._emit_unpacking, words, right)]
        if not self._copies_rows:
            return in_turn([left, words, *rest, right], steps, product)
        steps.append(partial(self._emit_rows, x, norm, left))
        return in_turn([x, words, *norm, *rest, left, right], steps, product)

    def _emit_unpacking(self, words: Buffer, scratch: Buffer) -> None:
        product, run = self._product, self._run
        target = Tensor(scratch, self.work().operands[1].view.permute([1, 0]))
        with threads.one_thread_each([product.depth // run, product.columns], _THREADS) as (
            n,
            column,
        ):

            def read(word: Index) -> Expr:
                return words[product.position(column // PANEL, word) + column % PANEL]

            target.store(
                [column, n * run], run, lambda k: weight_at(product.form, read, n * run + k)
            )

    def _emit_rows(self, x: Buffer, norm: Sequence[Buffer], scratch: Buffer) -> None:
        product, teams = self._product, Teams(_THREADS, WARP, interleaved=False)
        left, target = Tensor(x, product.left), Tensor(scratch, View.dense(product.left.shape))
        weights = list(map(Tensor, norm, (each.view for each in self.workload.operands[2:])))
        with threads.launch(self.own_launches()[1]) as ((block,), thread):
            team, member = teams.place(thread)
            row = let(tirx.min(block * teams.count + team, live(product.rows - 1)))
            result = _normaliser(product, left, row, teams, thread, None)
            with serial(ceil_div(product.depth, WARP)) as turn:
                depth = let(turn * WARP + member)
                with when(tirx.And(depth < product.depth, block * teams.count + team <= row)):
                    runs = [
                        left.load([row, depth], 1),
                        *(each.load([depth], 1) for each in weights),
                    ]
                    target.store([row, depth], 1, lambda lane: result(*(run(lane) for run in runs)))


class PackedTensorGemm(PackedGemm):
    name = "cuda.packed_tensor_gemm"
    member = TensorGemm


class PackedWarpgroupGemm(PackedGemm):
    name = "cuda.packed_warpgroup_gemm"
    member = WarpgroupGemm

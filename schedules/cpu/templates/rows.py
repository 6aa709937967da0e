"""Softmax, norms and reductions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial

from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Cpu
from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import costs, loops
from fusetune.schedules.cpu.long_sums import in_registers
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.square import Square, columns, turned
from fusetune.schedules.cpu.writer import FUNCTIONS, IN_SOFTMAX, Writer
from fusetune.schedules.elementwise import apply_steps
from fusetune.schedules.long_sums import ROW_CHAIN
from fusetune.schedules.row_operators import Reducer, RowOperator
from fusetune.schedules.template import Estimate, Knobs, Launch, Space, Template
from fusetune.tir.statements import (
    Expr,
    Index,
    ceil_div,
    define,
    parallel,
    parameter,
    registers,
    serial,
    unrolled,
)

_VECTOR_CYCLES = 2
"""Loading a vector and computing its term."""
_WIDE, _LINES_AHEAD = 4, 2
_TILE_WIDTHS = (_WIDE, 32, 128)
"""In vectors."""
_RUN_CYCLES = 10
"""Starting to read one of a tile's lines from main memory."""
_BEYOND_L1 = 1.5
"""Times as long for a softmax whose wide tile no longer fits the first cache."""
_TURNING = 2
"""Times as long as loading a vector that needs no transposing."""
_CHAIN_CYCLES, _LANES_CYCLES = 2, 20
"""At the end of a pass: for each chain's total, and for combining the lanes of the last."""


def read_elements(
    workload: Workload,
    operands: Sequence[Tensor],
    at: Sequence[Index],
    count: int,
    first: Expr = None,
) -> list[Expr]:
    """Return the elements after the prologue, and then any scale and shift.

    `first` is the first operand's vector, if that is loaded already.
    """
    first = operands[0].load(at, count) if first is None else first
    others = [each.load(at, count) for each in operands[1:]]
    weights = workload.anchor_operands - 1
    elements = apply_steps(workload.prologue, first, others[weights:], loops.keep, FUNCTIONS)
    return [elements, *others[:weights]]


class Rows(Template[Cpu]):
    """Vectors run along a row, or each lane of `across` vectors has a row of its own.

    parallel for row, or vector of rows:
        for each pass:
            for vector of the row: fold it into one of `chains` totals
            combine the totals, and along a row their lanes
        for vector of the row: write its results through the epilogue
    """

    name = "cpu.rows"
    revision = 2
    computes = (families.Rows,)

    @cached_property
    def _operator(self) -> RowOperator:
        return RowOperator.of(self.workload)

    def define_space(self) -> Space:
        operator, lanes = self._operator, self.device.lanes
        most = min(operator.rows, self.device.l2_bytes // 4 // (4 * operator.length))
        across = [0, 1, *(each for each in _TILE_WIDTHS if each * lanes <= most)]
        return Space(
            {"across": across, "chains": [1, 2, 4]}, lambda k: k["across"] <= 1 or k["chains"] == 1
        )

    def estimate(self, knobs: Knobs) -> Estimate:
        operator, lanes, across = self._operator, self.device.lanes, knobs["across"]
        tasks = self.launches(knobs)[0].blocks
        vectors = operator.length if across else ceil_div(operator.length, lanes)
        source = Tensor(None, self._arrange(knobs, operator.operand), lanes)
        # Where an axis has several factors, each element's place also takes divisions.
        gathering = lanes / costs.LOAD_UNITS * len(source.view.axes[-1]) ** 2
        gathering = 1 if source.has_plain_vectors else gathering
        if across > 1 and turned(source, lanes):
            gathering = _TURNING
        ending = _CHAIN_CYCLES * knobs["chains"] + (0 if across else _LANES_CYCLES)
        step = _VECTOR_CYCLES * gathering + costs.FMA_LATENCY / knobs["chains"]
        each = operator.family.passes * (vectors * step + ending)
        if across > 1:
            each = across * vectors * (_VECTOR_CYCLES * gathering + operator.family.passes)
            each += vectors * _RUN_CYCLES * source.has_plain_vectors
            is_large = across > _WIDE and 4 * vectors * across * lanes > self.device.l1_bytes
            if is_large and operator.family.op == "softmax":
                each *= _BEYOND_L1
        balance = costs.imbalance(tasks, self.device.threads)
        return Estimate(
            costs.seconds(tasks * each * balance, self.device),
            {"rows": operator.rows, "length": operator.length, "gathering": gathering},
        )

    def launches(self, knobs: Knobs) -> list[Launch]:
        rows_in_a_task = self.device.lanes * knobs["across"] or 1
        return [Launch((ceil_div(self._operator.rows, rows_in_a_task),))]

    def _arrange(self, knobs: Knobs, view: View) -> View:
        """Tensors are seen as [row, element], or with `across` as [element, row]."""
        return self._operator.arrange(view).permute([1, 0] if knobs["across"] else [0, 1])

    def emit(self, knobs: Knobs) -> PrimFunc:
        operator, lanes, across = self._operator, self.device.lanes, knobs["across"]
        arrange = partial(self._arrange, knobs)

        def body() -> None:
            operands = [
                Tensor(parameter(each.size, each.dtype), arrange(each.view), lanes)
                for each in self.workload.operands
            ]
            writer = Writer.declare(self.workload, arrange, lanes)
            with parallel(*self.launches(knobs)[0].grid) as (number,):
                if across:
                    for size in loops.tile_sizes(number, operator.rows, width := across * lanes):
                        if across > 1 and size == width:
                            self._emit_tile(operands, writer, number * width, width)
                            continue
                        for start, count in (loops.tiles if across > 1 else loops.pieces)(
                            size, lanes
                        ):
                            first = number * width + start
                            self._emit_across(operands, writer, first, count, knobs["chains"])
                else:
                    self._emit_along(operands, writer, number, knobs["chains"])

        return define(body)

    def _emit_across(
        self, operands: Sequence[Tensor], writer: Writer, first: Index, count: int, chains: int
    ) -> None:
        operator = self._operator

        def read(index: Index) -> list[Expr]:
            return read_elements(self.workload, operands, [index, first], count)

        def reduce(reducer: Reducer, term: Callable[[Expr], Expr]) -> Expr:
            return _fold(reducer, lambda i: term(read(i)[0]), operator.length, chains, count)

        result = operator.emit(reduce, loops.keep, IN_SOFTMAX)
        with serial(operator.length if operator.family.keeps_length else 1) as index:
            values = read(index) if operator.family.keeps_length else []
            writer.write([index, first], result(*values), count)

    def _emit_tile(
        self, operands: Sequence[Tensor], writer: Writer, first: Index, width: int
    ) -> None:
        """Rows that are several vectors across are read once, into a tile, and worked on there.

        So main memory sees a run of each of the tile's lines at a time.
        """
        operator, lanes, wide = self._operator, self.device.lanes, _WIDE * self.device.lanes
        pitch = (ceil_div(width, loops.LINE) | 1) * loops.LINE
        lines = View.dense([operator.length, pitch])
        tile = Tensor(loops.workspace(operator.length * pitch), lines)
        self._fill(tile, operands, first, width)

        def prefetch(index: Index, start: Index) -> None:
            """Ask for the next tile's input, and for this one's output."""
            if (source := operands[0]).has_plain_vectors:
                for row in (first + start + line for line in range(0, wide, loops.LINE)):
                    loops.prefetch(source.buffer, source.view.locate([index, row + width]))
                    writer.prefetch([index, row])

        for start, count in loops.tiles(width, wide):
            self._work_on(tile, operands, first, start, count, prefetch)
        if operator.family.keeps_length and (along := writer.turned(lanes)):
            self._write_turned(tile, along, first, width)
            return
        with serial(operator.length if operator.family.keeps_length else 1) as index:
            for start, count in loops.tiles(width, wide):
                writer.write([index, first + start], tile.load([index, start], count), count)

    def _fill(self, tile: Tensor, operands: Sequence[Tensor], first: Index, width: int) -> None:
        source, lanes = operands[0], self.device.lanes

        def put(index: Index, start: Index, loaded: Expr = None) -> None:
            at = [index, first + start]
            element, *_ = read_elements(self.workload, operands, at, lanes, loaded)
            tile.store([index, start], element, lanes)

        if turned(source, lanes):
            for start, _ in loops.tiles(width, lanes):
                for index, loaded in columns(source, first + start, lanes, lanes):
                    put(index, start, loaded)
            return
        with serial(self._operator.length) as index:
            for start, _ in loops.tiles(width, lanes):
                put(index, start)
                loops.prefetch(
                    source.buffer, source.view.locate([index + _LINES_AHEAD, first + start])
                )

    def _work_on(
        self,
        tile: Tensor,
        operands: Sequence[Tensor],
        first: Index,
        start: Index,
        count: int,
        prefetch: Callable[[Index, Index], None],
    ) -> None:
        """Replace `count` of the tile's rows by their results.

        A softmax keeps its terms there, and has main memory work while it computes them.
        """
        operator, from_terms = self._operator, self._operator.family.op == "softmax"

        def reduce(reducer: Reducer, term: Callable[[Expr], Expr]) -> Expr:
            def value(index: Index) -> Expr:
                result = loops.keep(term(loops.keep(tile.load([index, start], count))))
                if from_terms and reducer.identity == 0:
                    tile.store([index, start], result, count)
                    prefetch(index, start)
                return result

            return _fold(reducer, value, operator.length, 1, count)

        result = operator.emit(reduce, loops.keep, IN_SOFTMAX, from_terms=from_terms)
        if not operator.family.keeps_length:
            tile.store([0, start], result(), count)
            return
        with serial(operator.length) as index:
            _, *weights = read_elements(self.workload, operands, [index, first + start], count)
            tile.store([index, start], result(tile.load([index, start], count), *weights), count)

    def _write_turned(self, tile: Tensor, writer: Writer, first: Index, width: int) -> None:
        lanes = self.device.lanes
        for start, _ in loops.tiles(width, lanes):
            for element, size in loops.tiles(self._operator.length, lanes):
                square = Square(lanes)
                with unrolled(size) as index:
                    square.put(index, tile.load([element + index, start], lanes))
                square.transpose()
                with unrolled(lanes) as row:
                    values = loops.part(square.get(row), 0, size)
                    writer.write([first + start + row, element], values, size)

    def _emit_along(
        self, operands: Sequence[Tensor], writer: Writer, row: Index, chains: int
    ) -> None:
        """Write one row, with vectors along it:

        for each pass:
            for `chains` vectors of the row: totals = combine(totals, term(elements))
            halve the totals to one vector, fold in the ragged end, and halve that to one number
        for vector of the row: write the results

        A softmax keeps the terms of its sum, so that it computes each exp once.
        """
        operator, lanes = self._operator, self.device.lanes
        whole, rest = divmod(operator.length, lanes)
        terms = loops.workspace(operator.length) if operator.family.op == "softmax" else None

        def reduce(reducer: Reducer, term: Callable[[Expr], Expr]) -> Expr:
            def value(start: Index, count: int) -> Expr:
                result = loops.keep(
                    term(read_elements(self.workload, operands, [row, start], count)[0])
                )
                if terms is not None and reducer.identity == 0:
                    loops.store(terms, start, result, count)
                return result

            # The chains are one wide vector, so that the steps of their terms overlap.
            totals = loops.filled(reducer.identity, chains * lanes)
            additions = reducer.additions(whole // chains)
            with in_registers(totals, chains * lanes, additions, ROW_CHAIN) as summing:
                for start, count in loops.wide_tiles(whole * lanes, lanes, chains, summing.loop):
                    so_far, new = loops.load(totals, 0, count), value(start, count)
                    loops.store(totals, 0, reducer.combine(so_far, new), count)
            total = loops.folded(loops.load(totals, 0, chains * lanes), reducer.combine, lanes)
            if not isinstance(rest, int):
                tail = loops.filled(reducer.identity, lanes)
                for start, count in loops.pieces(rest, lanes):
                    loops.store(tail, start, value(whole * lanes + start, count), count)
                total = loops.keep(reducer.combine(total, loops.load(tail, 0, lanes)))
            elif rest:
                tail = [value(whole * lanes, rest), loops.splat(reducer.identity, lanes - rest)]
                padded = loops.keep(loops.joined(tail))
                total = loops.keep(reducer.combine(total, padded))
            return loops.folded(total, reducer.combine)

        result = operator.emit(reduce, loops.keep, IN_SOFTMAX, from_terms=terms is not None)
        if not operator.family.keeps_length:
            writer.write([row, 0], result(), 1)
            return
        for start, count in loops.wide_tiles(operator.length, lanes, writer.abreast):
            if terms is None:
                values = read_elements(self.workload, operands, [row, start], count)
            else:
                values = [loops.load(terms, start, count)]
            writer.write([row, start], result(*values), count)


def _fold(
    reducer: Reducer, value: Callable[[Index], Expr], count: int, chains: int, lanes: int
) -> Expr:
    """Reduce `count` vectors lane by lane, in several chains so that none waits for the last."""
    totals = registers(chains * lanes)
    with unrolled(chains) as chain:
        loops.store(totals, chain * lanes, loops.splat(reducer.identity, lanes), lanes)
    with in_registers(totals, lanes, reducer.additions(count // chains), ROW_CHAIN) as summing:
        for start, size in loops.tiles(count, chains, summing.loop):
            with unrolled(size) as chain:
                so_far = loops.load(totals, chain * lanes, lanes)
                new = loops.keep(value(start + chain))
                loops.store(totals, chain * lanes, reducer.combine(so_far, new), lanes)
    total = loops.load(totals, 0, lanes)
    for chain in range(1, chains):
        total = loops.keep(reducer.combine(total, loops.load(totals, chain * lanes, lanes)))
    return total

"""An online softmax between two products on tensor cores, which never leaves the registers."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from math import e, inf, log2

from tvm import tirx

from fusetune.core.size import gcd
from fusetune.core.workload import ANCHOR, Step, Workload
from fusetune.schedules import online_softmax
from fusetune.schedules.cuda import instructions, threads
from fusetune.schedules.cuda.long_sums import ThreadSums
from fusetune.schedules.cuda.team import Teams
from fusetune.schedules.cuda.tensor import Tensor, Writer
from fusetune.schedules.cuda.warpgroup_product import WARPGROUP, WarpgroupProduct
from fusetune.schedules.elementwise import LIBRARY, apply_steps
from fusetune.tir.statements import Buffer, Expr, Index, let, registers, unrolled, when

_TEAMS = Teams(WARPGROUP, 4, interleaved=False)
_MILD_SCALES = 1e-6, 1.0
"""No score overflows by a factor in this range, or underflows enough to matter."""


class RegisterSoftmax:
    """One lane's two rows of a warpgroup's queries, which start at `origin`: (batch, query).

    A peak may pass over a NaN score, since its weight still makes the row's total NaN.
    """

    def __init__(
        self,
        workload: Workload,
        scoring: WarpgroupProduct,
        mixing: WarpgroupProduct,
        origin: tuple[Index, Index],
        lane: Index,
    ) -> None:
        self._workload, self._scoring, self._mixing, self._lane = workload, scoring, mixing, lane
        self._batch, self._top = origin
        self._steps, self._scale = _split_scale(workload.prologue)
        self._queries, self._keys = workload.output.shape[1], workload.operands[1].shape[2]
        self.sums = threads.filled(mixing.sums, 0.0)
        self._peaks, self._totals = threads.filled(2, -inf), threads.filled(2, 0.0)
        self._functions = replace(LIBRARY, exp=self._exp)

    def long_sums(self, additions: Index) -> ThreadSums:
        rows, index = (self._totals, self._peaks), self._mixing.index
        return ThreadSums.of_softmax(self.sums, rows, index, additions, self._functions)

    def weigh(self, scores: Buffer, masks: Sequence[Tensor], first: Index) -> Buffer:
        """Return the weights of the keys from `first` as a left operand, and rescale the sums."""
        scoring, mixing, totals = self._scoring, self._mixing, self._totals
        self._apply_prologue(scores, masks, first)
        self._hide(scores, first)
        weights = registers(scoring.sums // 2, "uint32")
        with unrolled(2) as i:
            peak = threads.filled(1, self._peaks[i])
            with unrolled(scoring.thread_columns) as j:
                threads.store(peak, 0, tirx.max(peak[0], scores[scoring.index(i, j)]))
            _TEAMS.reduce(peak, tirx.max, self._lane, None)
            raised, shift, factor = online_softmax.raise_peak(
                self._peaks[i], peak[0], threads.keep, self._functions
            )
            threads.store(self._peaks, i, raised)
            threads.store(totals, i, totals[i] * factor)
            with unrolled(mixing.thread_columns) as j:
                at = mixing.index(i, j)
                threads.store(self.sums, at, self.sums[at] * factor)
            with unrolled(scoring.thread_columns // 2) as pair:
                at = scoring.index(i, 2 * pair)
                low, high = (threads.keep(self._exp(scores[at + n] - shift)) for n in range(2))
                threads.store(totals, i, totals[i] + (low + high))
                instructions.round_pair((weights, 2 * pair + i), low, high, scoring.dtype)
        return weights

    def _exp(self, difference: Expr) -> Expr:
        return instructions.power_of_two(difference * (self._scale * log2(e)))

    def _apply_prologue(self, scores: Buffer, masks: Sequence[Tensor], first: Index) -> None:
        scoring, run = self._scoring, gcd(2, self._keys)
        if not self._steps:
            return
        with unrolled(2) as i, unrolled(scoring.thread_columns // run) as number:
            query = let(self._top + scoring.row(self._lane, i))
            key = let(first + scoring.column(self._lane, number * run))
            valid = [query < self._queries, *threads.below(key, self._keys, scoring.columns)]
            loaded = [mask.load([self._batch, query, key], run, valid) for mask in masks]
            with unrolled(run) as j:
                at, operands = scoring.index(i, number * run + j), [each(j) for each in loaded]
                score = apply_steps(self._steps, scores[at], operands, threads.keep, LIBRARY)
                threads.store(scores, at, score)

    def _hide(self, scores: Buffer, first: Index) -> None:
        """Only the last chunk, and those on the diagonal, hold keys that a query cannot see."""
        scoring = self._scoring

        def visible(query: Index, key: Index) -> list[Expr]:
            exists = threads.below(key, self._keys, scoring.columns)
            return [*exists, *online_softmax.is_visible(self._workload, query, key)]

        if not (all_visible := visible(self._top, first + scoring.columns - 1)):
            return
        with when(tirx.Not(threads.all_of(all_visible))):
            with unrolled(2) as i, unrolled(scoring.thread_columns) as j:
                query, at = self._top + scoring.row(self._lane, i), scoring.index(i, j)
                is_seen = threads.all_of(visible(query, first + scoring.column(self._lane, j)))
                threads.store(scores, at, tirx.Select(is_seen, scores[at], -inf))

    def write(self, writer: Writer) -> None:
        mixing, features = self._mixing, self._workload.output.shape[2]
        _TEAMS.reduce(self._totals, operator.add, self._lane, None)
        with unrolled(2) as i:
            query = let(self._top + mixing.row(self._lane, i))
            result = online_softmax.normaliser(self._workload, self._totals[i], threads.keep)
            with (
                when(query < self._queries),
                mixing.runs(self._lane, self.sums, i) as (column, sums),
            ):
                with threads.pieces(column, mixing.run, features) as (offset, count):
                    at = [self._batch, query, column + offset]
                    writer.write(at, count, lambda c: result(sums(offset + c)))


def _split_scale(prologue: Sequence[Step]) -> tuple[Sequence[Step], float]:
    """A prologue that only scales the scores becomes a part of the exponent's own factor."""
    if len(prologue) == 1 and prologue[0].op in ("multiply", "divide"):
        (step,) = prologue
        first, text = step.args
        if first == ANCHOR and isinstance(text, str) and text[0] not in "xy" and float(text):
            scale = float(text) ** (1 if step.op == "multiply" else -1)
            if _MILD_SCALES[0] <= scale <= _MILD_SCALES[1]:
                return (), scale
    return prologue, 1.0

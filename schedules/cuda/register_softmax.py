"""An online softmax between two products on tensor cores, which never leaves the registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import e, inf, log2

from tvm import tirx

from fusetune.core.size import gcd
from fusetune.core.workload import ANCHOR, Step, Workload
from fusetune.schedules.cuda import instructions, threads
from fusetune.schedules.cuda.attention import SoftmaxRows
from fusetune.schedules.cuda.tensor import Tensor
from fusetune.schedules.cuda.warpgroup_product import WarpgroupProduct
from fusetune.schedules.elementwise import LIBRARY, apply_steps
from fusetune.tir.statements import Buffer, Expr, Index, let, registers, unrolled, when

_MILD_SCALES = 1e-6, 1.0
"""No score overflows by a factor in this range, or underflows enough to matter."""


class RegisterSoftmax(SoftmaxRows):
    """One lane's two rows of a warpgroup's queries.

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
        super().__init__(workload, scoring, mixing, origin, lane)
        self._steps, self._scale = _split_scale(workload.prologue)
        self._functions, self._dtype = replace(LIBRARY, exp=self._exp), scoring.dtype

    def weigh(self, scores: Buffer, masks: Sequence[Tensor], first: Index) -> Buffer:
        """Return the weights of the keys from `first` as a left operand, and rescale the sums."""
        scoring, totals = self._scoring, self._totals
        self._apply_prologue(scores, masks, first)
        self._hide(scores, first)
        weights = registers(scoring.sums // 2, "uint32")
        with unrolled(2) as i:
            peak = threads.filled(1, self._peaks[i])
            with unrolled(scoring.thread_columns) as j:
                threads.store(peak, 0, tirx.max(peak[0], scores[scoring.index(i, j)]))
            self._team.reduce(peak, tirx.max, self._lane, None)
            shift = self._raise_peak(i, peak[0])
            with unrolled(scoring.thread_columns // 2) as pair:
                at = scoring.index(i, 2 * pair)
                low, high = (threads.keep(self._exp(scores[at + n] - shift)) for n in range(2))
                threads.store(totals, i, totals[i] + (low + high))
                instructions.round_pair((weights, 2 * pair + i), low, high, self._dtype)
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
            valid = [query < self._queries, *self._exists(key)]
            loaded = [mask.load([self._batch, query, key], run, valid) for mask in masks]
            with unrolled(run) as j:
                at, operands = scoring.index(i, number * run + j), [each(j) for each in loaded]
                score = apply_steps(self._steps, scores[at], operands, threads.keep, LIBRARY)
                threads.store(scores, at, score)

    def _hide(self, scores: Buffer, first: Index) -> None:
        """Only the last chunk, and those on the diagonal, hold keys that a query cannot see."""
        scoring, visible = self._scoring, self._is_visible
        if not (all_visible := visible(self._top, first + scoring.columns - 1)):
            return
        with when(tirx.Not(threads.all_of(all_visible))):
            with unrolled(2) as i, unrolled(scoring.thread_columns) as j:
                query, at = self._top + scoring.row(self._lane, i), scoring.index(i, j)
                is_seen = threads.all_of(visible(query, first + scoring.column(self._lane, j)))
                threads.store(scores, at, tirx.Select(is_seen, scores[at], -inf))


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

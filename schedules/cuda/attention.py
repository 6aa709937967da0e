"""What the two nests of attention share: their operands, and the rows of an online softmax."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from math import inf

from fusetune.core import families
from fusetune.core.device import Gpu
from fusetune.core.size import live
from fusetune.core.workload import Workload
from fusetune.schedules import online_softmax
from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.long_sums import ThreadSums
from fusetune.schedules.cuda.product import Factor
from fusetune.schedules.cuda.team import Teams
from fusetune.schedules.cuda.tensor import Tensor, Writer
from fusetune.schedules.cuda.warp_product import WarpProduct
from fusetune.schedules.elementwise import LIBRARY
from fusetune.schedules.template import Template
from fusetune.tir.statements import Buffer, Expr, Index, ceil_div, let, parameter, unrolled


class AttentionNest(Template[Gpu]):
    computes = (families.Attention,)

    @cached_property
    def _factors(self) -> list[Factor]:
        """Q and K by [batch, token, feature], and V by [batch, feature, token]."""
        pairs = zip(self.workload.operands, ([0, 1, 2], [0, 2, 1], [0, 2, 1]), strict=False)
        return [Factor(each.view.permute(order), each.size, each.dtype) for each, order in pairs]

    def _declare(self) -> tuple[list[Buffer], list[Tensor], Writer]:
        """Declare the three factors, the masks and the output."""
        sources = [parameter(each.size, each.dtype) for each in self._factors]
        masks = [Tensor.declare(each, lambda view: view) for each in self.workload.operands[3:]]
        return sources, masks, Writer.declare(self.workload, lambda view: view)


class SoftmaxRows:
    """One lane's part of the queries that start at `origin`: (batch, query).

    Each row has its peak and its total so far, and the `sums` of its weights × V.
    """

    def __init__(
        self,
        workload: Workload,
        scoring: WarpProduct,
        mixing: WarpProduct,
        origin: tuple[Index, Index],
        lane: Index,
    ) -> None:
        self._workload, self._scoring, self._mixing, self._lane = workload, scoring, mixing, lane
        self._batch, self._top = origin
        self._queries, self._keys = workload.output.shape[1], workload.operands[1].shape[2]
        self._team = Teams(threads.WARP, scoring.lanes_across, interleaved=False)
        self._functions = LIBRARY
        self.sums = threads.filled(mixing.sums, 0.0)
        self._peaks = threads.filled(scoring.thread_rows, -inf)
        self._totals = threads.filled(scoring.thread_rows, 0.0)

    @contextmanager
    def chunks(self, count: Index) -> Iterator[Index]:
        """Loop over the first `count` chunks of the keys."""
        keys, rows = self._scoring.columns, (self._totals, self._peaks)
        longest, each = ceil_div(self._keys, keys), self._mixing.additions(keys)
        summing = ThreadSums.of_softmax(
            self.sums, rows, self._mixing.index, longest * each, self._functions
        )
        with summing, summing.loop(count, each, longest=longest, kind=threads.rolled) as chunk:
            yield chunk

    def _exists(self, key: Index) -> list[Expr]:
        return threads.below(key, self._keys, self._scoring.columns)

    def _is_visible(self, query: Index, key: Index) -> list[Expr]:
        return [*self._exists(key), *online_softmax.is_visible(self._workload, query, key)]

    def _raise_peak(self, i: Index, peak: Expr) -> Expr:
        """Scale down row `i`'s total and sums to match. Return what to subtract from its scores."""
        raised, shift, factor = online_softmax.raise_peak(
            self._peaks[i], peak, threads.keep, self._functions
        )
        threads.store(self._peaks, i, raised)
        threads.store(self._totals, i, self._totals[i] * factor)
        with unrolled(self._mixing.thread_columns) as j:
            at = self._mixing.index(i, j)
            threads.store(self.sums, at, self.sums[at] * factor)
        return shift

    def write(self, writer: Writer, *, may_overhang: bool = True) -> None:
        """Write sums / total. Unless the block `may_overhang` the last query, all rows exist."""
        mixing, features = self._mixing, self._workload.output.shape[2]
        self._team.reduce(self._totals, operator.add, self._lane, None)
        with unrolled(mixing.thread_rows) as i:
            query = let(self._top + mixing.row(self._lane, i))
            result = online_softmax.normaliser(self._workload, self._totals[i], threads.keep)
            with threads.provided([query < live(self._queries)] if may_overhang else []):
                with mixing.runs(self._lane, self.sums, i) as (column, values):
                    with threads.pieces(column, mixing.run, features) as (offset, count):
                        at = [self._batch, query, column + offset]
                        writer.write(at, count, lambda c: result(values(offset + c)))

"""A decoder's attention: for a prompt, and for one token."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import inf

from tvm import tirx
from tvm.tirx import PrimFunc

from fusetune.core.device import Gpu
from fusetune.core.size import gcd
from fusetune.schedules.caches import PromptAttention, Span, TokenAttention
from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.long_sums import ThreadSums
from fusetune.schedules.cuda.occupancy import LAUNCH_SECONDS, MEMORY_CYCLES, SCHEDULERS, LaunchCost
from fusetune.schedules.cuda.team import Teams
from fusetune.schedules.cuda.templates.attention import Attention
from fusetune.schedules.cuda.tensor import Tensor, Writer
from fusetune.schedules.cuda.threads import WARP
from fusetune.schedules.elementwise import LIBRARY, apply_steps
from fusetune.schedules.online_softmax import raise_peak
from fusetune.schedules.row_operators import PEAK
from fusetune.schedules.template import Estimate, Knobs, Launch, Space
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    ceil_div,
    define,
    let,
    parameter,
    serial,
    unrolled,
    when,
)

_THREADS = 128
_KEYS_AT_ONCE = 4
"""A team has the loads of so many in flight."""


class Prompt(PromptAttention[Gpu]):
    name = "cuda.prompt_attention"
    revision = 1
    member = Attention

    @property
    def _appended(self) -> list[int]:
        cached = self.cached
        return [cached.tokens, cached.shared, max(cached.depth, cached.features)]

    def own_launches(self) -> list[Launch]:
        return [threads.covering(self._appended, _THREADS)]

    def own_seconds(self) -> float:
        return LAUNCH_SECONDS

    def emit_append(self, new: Sequence[Buffer], caches: Sequence[Buffer], start: Buffer) -> None:
        views = [each.view for each in self.workload.operands]
        with threads.one_thread_each(self._appended, _THREADS) as (token, head, feature):
            fits, first = self.cached.start(start, "int32")
            pairs = zip(map(Tensor, new, views[1:]), map(Tensor, caches, views[3:]), strict=True)
            for source, cache in pairs:
                with when(tirx.And(fits, feature < cache.view.shape[2])):
                    values = source.load([head, token, feature], 1)
                    cache.store([head, first + token, feature], 1, values)


class Token(TokenAttention[Gpu]):
    """A block has one head of one token, and one of the `splits` of the keys so far:

    for each team's keys, a few at a time, with the features spread over its `team` members:
        score = k · q; raise the peak; sums = sums × the peak's factor + weight × v
    join the block's teams, and keep its peak, total and sums in scratch

    New keys are read where they lie. A second launch appends them, joins each head's splits, and
    writes sums / total through the epilogue.
    """

    name = "cuda.token_attention"
    revision = 1

    @property
    def _heads(self) -> int:
        return self._cached.shared * self._cached.group

    @property
    def _widest(self) -> int:
        return max(self._cached.depth, self._cached.features)

    @property
    def _joining(self) -> list[int]:
        return [self._cached.tokens, self._heads, self._widest]

    @property
    def _run(self) -> int:
        return gcd(4, self._cached.depth, self._cached.features)

    def _runs(self, knobs: Knobs) -> int:
        """Those of a member."""
        return ceil_div(self._widest, knobs["team"] * self._run)

    def define_space(self) -> Space:
        choices = {"splits": [1, 2, 4, 8, 16, 32], "threads": [128, 256], "team": [8, 16, 32]}
        return Space(choices, lambda knobs: self._runs(knobs) * self._run <= 8)

    def launches(self, knobs: Knobs) -> list[Launch]:
        grid = self._cached.tokens, self._heads, knobs["splits"]
        return [Launch(grid, knobs["threads"]), threads.covering(self._joining, _THREADS)]

    def estimate(self, knobs: Knobs) -> Estimate:
        cached, teams = self._cached, Teams(knobs["threads"], knobs["team"], False)
        keys, held = cached.usual_start + 1, self._runs(knobs) * self._run
        turns = ceil_div(keys, knobs["splits"] * teams.count * _KEYS_AT_ONCE)
        instructions = turns * _KEYS_AT_ONCE * (3 * held + 30)
        joining = knobs["splits"] * 20 / (1e6 * self.device.megahertz)
        return LaunchCost(
            blocks=cached.tokens * self._heads * knobs["splits"],
            threads=knobs["threads"],
            registers=32 + held * (2 + 2 * _KEYS_AT_ONCE),
            busy_cycles=instructions * knobs["threads"] / WARP / SCHEDULERS,
            serial_cycles=(turns + 1) * (MEMORY_CYCLES + teams.reduction_cycles) + 2 * instructions,
            dram_traffic=self.workload.touched_bytes,
            l2_traffic=4 * cached.tokens * self._heads * keys * (cached.depth + cached.features),
        ).estimate(self.device, LAUNCH_SECONDS + joining, keys=keys, turns=turns)

    def emit(self, knobs: Knobs) -> PrimFunc:
        """A row of scratch has the sums, then the total, then the peak."""
        cached, splits, pitch = self._cached, knobs["splits"], self._cached.features + 2

        def body() -> None:
            own = {n: Tensor.declare(o, lambda view: view) for n, o in cached.operands.items()}
            writer = Writer.declare(self.workload, lambda view: view)
            scratch = parameter(cached.tokens * self._heads * splits * pitch)

            def row(token: Index, head: Index, split: Index) -> Index:
                return ((token * self._heads + head) * splits + split) * pitch

            with threads.launch(self.launches(knobs)[0]) as ((token, head, split), thread):
                at = scratch, let(row(token, head, split))
                self._emit_split(knobs, own, (token, head, split), thread, at)
            with threads.one_thread_each(self._joining, _THREADS) as (token, head, feature):
                if cached.family.appends:
                    self._emit_append(own, token, head, feature)
                with when(feature < cached.features):
                    sink = own["sinks"].load([head], 1)(0) if "sinks" in own else None
                    _, total, sums = self._joined(
                        splits, lambda n, at: scratch[row(token, head, n) + at], feature, sink
                    )
                    writer.write([head, token, feature], 1, lambda _: sums / total)

        return define(body)

    def _caches(self, tensors: Mapping[str, Tensor], shared: Index, span: Span) -> list[Tensor]:
        own = tensors["keys"], tensors["values"]
        return [replace(x, shift=let(self._cached.shift(x.view, shared, span))) for x in own]

    def _emit_append(
        self, tensors: Mapping[str, Tensor], token: Index, head: Index, feature: Index
    ) -> None:
        span = self._cached.span(tensors, token, "int32")
        for name, cache in zip("kv", self._caches(tensors, head, span), strict=True):
            exists = head < self._cached.shared, feature < cache.view.shape[2]
            with when(tirx.all(span.fits, *exists)):
                new = tensors[name].load([head, token, feature], 1)
                cache.store([head, span.end - 1, feature], 1, new)

    def _emit_split(
        self,
        knobs: Knobs,
        tensors: Mapping[str, Tensor],
        task: Sequence[Index],
        thread: Index,
        row: tuple[Buffer, Index],
    ) -> None:
        (token, head, split), cached = task, self._cached
        span = cached.span(tensors, token, "int32")
        low, high = cached.share(split, knobs["splits"], span.end)
        teams, run, features = (
            Teams(knobs["threads"], knobs["team"], False),
            self._run,
            cached.features,
        )
        (team, member), held = teams.place(thread), self._runs(knobs) * run
        shared, memory = let(head // cached.group), threads.shared(teams.count * (features + 2))

        def read(*sources: tuple[Tensor, Index, Index, Sequence[Expr]]) -> Buffer:
            """Add up the member's features of (tensor, head, token), each under its conditions."""
            result = threads.filled(held, 0.0)
            for tensor, own, token, conditions in sources:
                with unrolled(held // run) as number:
                    first = let((number * teams.size + member) * run)
                    exists = [first < tensor.view.shape[2], *conditions]
                    loaded = tensor.load([own, token, first], run, exists)
                    with unrolled(run) as lane:
                        at = number * run + lane
                        threads.store(result, at, result[at] + loaded(lane))
            return result

        def read_key(name: str, cache: Tensor, key: Index) -> Buffer:
            old = cache, shared, key, [key < high, key < span.start]
            if name not in tensors:
                return read(old)
            own = key - span.start if cached.is_prompt else token
            return read(old, (tensors[name], shared, own, [key < high, key >= span.start]))

        keys, values = self._caches(tensors, shared, span)
        query, sums = read((tensors["q"], head, token, [])), threads.filled(held, 0.0)
        peak, total = threads.filled(1, -inf), threads.filled(1, 0.0)
        turns = ceil_div(high - low, teams.count * _KEYS_AT_ONCE)
        longest = ceil_div(cached.capacity, knobs["splits"] * teams.count * _KEYS_AT_ONCE)
        summing = ThreadSums.of_softmax(
            sums, (total, peak), lambda _, column: column, longest * _KEYS_AT_ONCE, LIBRARY
        )
        with (
            summing,
            summing.loop(turns, _KEYS_AT_ONCE, longest=longest, kind=threads.rolled) as turn,
        ):
            own = [
                let(low + (turn * _KEYS_AT_ONCE + n) * teams.count + team)
                for n in range(_KEYS_AT_ONCE)
            ]
            loaded = [(read_key("k", keys, key), read_key("v", values, key)) for key in own]
            scores = threads.filled(_KEYS_AT_ONCE, 0.0)
            for number, (key_run, _) in enumerate(loaded):
                with unrolled(held) as at:
                    threads.store(scores, number, query[at] * key_run[at] + scores[number])
            teams.reduce(scores, operator.add, thread, None)
            for number, (key, (_, value_run)) in enumerate(zip(own, loaded, strict=True)):
                with when(key < high):
                    score = apply_steps(cached.steps, scores[number], [], threads.keep, LIBRARY)
                    if bias := tensors.get("bias"):
                        score = threads.keep(score + bias.load([head, span.end - 1 - key], 1)(0))
                    raised, shift, factor = raise_peak(peak[0], score, threads.keep, LIBRARY)
                    weight = threads.keep(LIBRARY.exp(score - shift))
                    threads.store(peak, 0, raised)
                    threads.store(total, 0, total[0] * factor + weight)
                    with unrolled(held) as at:
                        threads.store(sums, at, sums[at] * factor + weight * value_run[at])

        first = let(team * (features + 2))
        with unrolled(held // run) as number, unrolled(run) as lane:
            feature = let((number * teams.size + member) * run + lane)
            with when(feature < features):
                threads.store(memory, first + feature, sums[number * run + lane])
        with when(threads.inside(member, 1)):
            threads.store(memory, first + features, total[0])
            threads.store(memory, first + features + 1, peak[0])
        threads.barrier()
        with serial(ceil_div(features, knobs["threads"])) as turn:
            feature = let(turn * knobs["threads"] + thread)
            with when(feature < features):
                joined = self._joined(
                    teams.count, lambda n, at: memory[n * (features + 2) + at], feature
                )
                threads.store(row[0], row[1] + feature, joined[2])
                with when(threads.inside(feature, 1)):
                    threads.store(row[0], row[1] + features, joined[1])
                    threads.store(row[0], row[1] + features + 1, joined[0])

    def _joined(
        self,
        count: int,
        read: Callable[[Index, Index], Expr],
        feature: Index,
        sink: Expr | None = None,
    ) -> tuple[Expr, Expr, Expr]:
        """Return the peak, the total and one feature's sum, of `count` rows as scratch has them."""
        features, highest = self._cached.features, threads.filled(1, -inf if sink is None else sink)
        with serial(count) as number:
            threads.store(highest, 0, PEAK.combine(highest[0], read(number, features + 1)))
        peak, shift, _ = raise_peak(highest[0], highest[0], threads.keep, LIBRARY)
        joined = threads.filled(2, 0.0)
        if sink is not None:
            threads.store(joined, 0, LIBRARY.exp(sink - shift))
        with serial(count) as number:
            factor = threads.keep(LIBRARY.exp(read(number, features + 1) - shift))
            for cell, at in enumerate((features, feature)):
                threads.store(joined, cell, joined[cell] + factor * read(number, at))
        return peak, joined[0], joined[1]

"""A decoder's attention: for a prompt, and for one token."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd, inf

from tvm import tirx
from tvm.tirx import PrimFunc

from fusetune.core.device import Cpu
from fusetune.core.precision import SHORTS
from fusetune.core.workload import Workload
from fusetune.schedules.caches import Cached, PromptAttention, TokenAttention
from fusetune.schedules.cpu import costs, loops
from fusetune.schedules.cpu.bfloat16 import may_round
from fusetune.schedules.cpu.long_sums import VectorSums
from fusetune.schedules.cpu.loops import LINE, Tensor
from fusetune.schedules.cpu.register_tile import RegisterTile
from fusetune.schedules.cpu.templates.attention import Attention
from fusetune.schedules.cpu.templates.paired_attention import Bf16Attention
from fusetune.schedules.cpu.templates.short_attention import ShortAttention
from fusetune.schedules.cpu.writer import FUNCTIONS, Writer
from fusetune.schedules.elementwise import apply_steps
from fusetune.schedules.long_sums import CHUNK_CHAIN, Cell
from fusetune.schedules.online_softmax import raise_peak
from fusetune.schedules.row_operators import PEAK
from fusetune.schedules.template import Estimate, Knobs, Launch, Space
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    ceil_div,
    define,
    integer,
    let,
    parallel,
    parameter,
    registers,
    serial,
    unrolled,
    when,
)

_CHUNK_CYCLES = 80
"""Raising a head's peak, and scaling its sums to match."""


def _append(
    new: Sequence[Tensor], caches: Sequence[Tensor], head: Index, token: Index, row: Index
) -> None:
    for source, cache in zip(new, caches, strict=True):
        for first, count in loops.tiles(source.view.shape[2], source.grain):
            cache.store([head, row, first], source.load([head, token, first], count), count)


def _append_prompt(
    cached: Cached, new: Sequence[Tensor], caches: Sequence[Tensor], start: Buffer
) -> None:
    with parallel(cached.tokens) as (token,):
        fits, first = cached.start(start, "int64")
        with when(fits), serial(cached.shared) as head:
            _append(new, caches, head, token, first + token)


class Prompt(PromptAttention[Cpu]):
    name = "cpu.prompt_attention"
    revision = 1
    member = Attention

    def own_launches(self) -> list[Launch]:
        return [Launch((self.cached.tokens,))]

    def own_seconds(self) -> float:
        copied = sum(each.touched_bytes for each in self.workload.operands[1:3])
        return costs.seconds(copied / costs.DRAM_BYTES_PER_CYCLE, self.device)

    def emit_append(self, new: Sequence[Buffer], caches: Sequence[Buffer], start: Buffer) -> None:
        pairs = zip([*new, *caches], self.workload.operands[1:], strict=False)
        tensors = [loops.tensor(b, each, each.view, self.device.lanes) for b, each in pairs]
        _append_prompt(self.cached, tensors[:2], tensors[2:], start)


class Bf16Prompt(Prompt):
    name = "cpu.bf16_prompt_attention"
    member = Bf16Attention

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        is_paired = may_round(workload, device) and Cached(workload).depth % 2 == 0
        return is_paired and super().accepts(workload, device)


class ShortPrompt(Prompt):
    name = "cpu.short_prompt_attention"
    member = ShortAttention

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        is_paired = workload.precision == SHORTS and Cached(workload).depth % 2 == 0
        return is_paired and super().accepts(workload, device)


@dataclass(frozen=True)
class _Chunk:
    """Some keys of a `shared` head, as the `member` of its group reads them.

    A split's keys, up to `end`, are cut into `streams` runs that start `gap` apart, since a core
    fetches several faster than one. The chunk has some of each, from `first` in the first run.
    """

    shared: Index
    member: Index
    first: Index
    gap: Index
    end: Index
    streams: int

    def key(self, number: Index) -> Index:
        return self.first + number % self.streams * self.gap + number // self.streams

    def row(self, number: Index) -> Index:
        """The last key stands in for those past it, whose weights are zero."""
        return let(loops.smaller(self.key(number), self.end - 1))


@dataclass(frozen=True)
class _Partial:
    """One head's peak, total and sums, over one split of the keys. They lie in a row of scratch."""

    scratch: Buffer
    start: Index
    features: int

    @staticmethod
    def pitch(features: int) -> int:
        return ceil_div(features + 2, LINE) * LINE

    @property
    def peak(self) -> Index:
        return self.start + self.features

    @property
    def total(self) -> Index:
        return self.start + self.features + 1

    def cells(self, slot: Index, lanes: int) -> Iterator[Cell]:
        peak = loops.load(self.scratch, self.peak)
        yield Cell(self.scratch, self.total, slot + self.features, 1, peak)
        for at, count in loops.tiles(self.features, lanes):
            yield Cell(self.scratch, self.start + at, slot + at, count, loops.splat(peak, count))

    def weigh(self, scores: Buffer, count: int) -> Expr:
        """Turn a chunk's scores into weights. Return the factor for the sums so far."""
        scratch, new = self.scratch, loops.folded(loops.load(scores, 0, count), PEAK.combine)
        peak, shift, factor = raise_peak(loops.load(scratch, self.peak), new, loops.keep, FUNCTIONS)
        weights = loops.keep(FUNCTIONS.exp(loops.load(scores, 0, count) - shift))
        loops.store(scores, 0, weights, count)
        total = loops.load(scratch, self.total) * factor + loops.folded(weights, operator.add)
        loops.store(scratch, self.total, total)
        loops.store(scratch, self.peak, peak)
        return factor


_Partials = Callable[[Index, Index, Index], _Partial]
"""Finds that of a head, a token and a split."""


class Token(TokenAttention[Cpu]):
    """The time of a token is that of reading the filled part of its caches once:

    parallel for shared head, token, one of the `splits` of the keys:
        if it is the last split: append the new key and value
        for chunk of `keys`, for head that shares them:
            meanwhile, ask for the keys and values that are `ahead`
            scores = K q; raise the peak; sums = sums × the peak's factor + weights V
    for head: join its splits, and write sums / total through the epilogue

    Only a lone token has several splits. A prompt is appended beforehand.
    """

    name = "cpu.token_attention"
    revision = 1
    rounds_operands = True
    """Those that it appends to a narrow cache."""

    def define_space(self) -> Space:
        even = self.device.threads // gcd(self.device.threads, self._cached.shared)
        splits = sorted({1, even}) if self._cached.tokens == 1 else [1]
        choices = {"splits": splits, "keys": [16, 32], "streams": [1, 2, 4, 8]}
        choices["ahead"] = [0, 4, 8, 16, 32]
        return Space({**choices, "once": [0, 1]}, lambda knobs: knobs["once"] <= knobs["ahead"])

    def launches(self, knobs: Knobs) -> list[Launch]:
        cached = self._cached
        appending = [Launch((cached.tokens,))] * cached.is_prompt
        return [*appending, Launch((cached.shared, cached.tokens, knobs["splits"]))]

    def estimate(self, knobs: Knobs) -> Estimate:
        cached, keys = self._cached, self._cached.usual_start + 1
        floats, chunks = cached.depth + cached.features, keys / knobs["keys"] + knobs["splits"] / 2
        arithmetic = chunks * (knobs["keys"] * floats / self.device.lanes + _CHUNK_CYCLES)
        streaming = 4 * keys * floats / costs.DRAM_BYTES_PER_CYCLE
        streaming *= 1 + 0.01 * knobs["keys"] + 0.03 * abs(knobs["streams"] - 4)
        streaming *= 1 + 0.01 * abs(knobs["ahead"] - 4) - 0.03 * knobs["once"]
        rows = cached.shared * cached.tokens
        balance = costs.imbalance(rows * knobs["splits"], self.device.threads)
        cycles = rows * (cached.group * arithmetic + streaming) * balance
        features = {"all_keys": keys, "group": cached.group, "balance": balance}
        return Estimate(costs.seconds(cycles, self.device), features)

    def emit(self, knobs: Knobs) -> PrimFunc:
        cached, lanes, splits = self._cached, self.device.lanes, knobs["splits"]
        pitch, heads = _Partial.pitch(cached.features), cached.shared * cached.group

        def body() -> None:
            own = {n: loops.declare(each, each.view, lanes) for n, each in cached.operands.items()}
            writer = Writer.declare(self.workload, lambda view: view, lanes)
            scratch = parameter(cached.tokens * heads * splits * pitch)

            def partial(head: Index, token: Index, split: Index) -> _Partial:
                row = (token * splits + split) * heads + head
                return _Partial(scratch, let(row * pitch), cached.features)

            def join(first: Index, end: Index, token: Index) -> None:
                with serial(first, end) as head:
                    self._join(writer, own, (head, token), splits, partial)

            if cached.is_prompt:
                caches = own["keys"], own["values"]
                _append_prompt(cached, (own["k"], own["v"]), caches, own["start"].buffer)
            with parallel(*self.launches(knobs)[-1].grid) as (shared, token, split):
                self._emit_split(knobs, own, (shared, token, split), partial)
                if splits == 1:
                    join(shared * cached.group, (shared + 1) * cached.group, token)
            if splits > 1:
                join(0, heads, 0)

        return define(body)

    def _emit_split(
        self, knobs: Knobs, tensors: Mapping[str, Tensor], task: Sequence[Index], partial: _Partials
    ) -> None:
        (shared, token, split), cached = task, self._cached
        splits, size, pitch = knobs["splits"], knobs["keys"], _Partial.pitch(cached.features)
        span = cached.span(tensors, token, "int64")
        keys, values = (
            replace(each, view=each.view.shifted(let(cached.shift(each.view, shared, span))))
            for each in (tensors["keys"], tensors["values"])
        )
        if cached.family.appends and not cached.is_prompt:
            with when(tirx.And(span.fits, integer(split) >= splits - 1)):
                _append((tensors["k"], tensors["v"]), (keys, values), shared, token, span.start)
        with serial(shared * cached.group, (shared + 1) * cached.group) as head:
            own = partial(head, token, split)
            loops.store(own.scratch, own.start, loops.splat(0.0, pitch), pitch)
            loops.store(own.scratch, own.peak, loops.splat(-inf, 1))
        low, high = cached.share(split, splits, span.end)
        turns, step = let(ceil_div(high - low, size)), size // knobs["streams"]

        def cells() -> Iterator[Cell]:
            with serial(cached.group) as member:
                own = partial(shared * cached.group + member, token, split)
                yield from own.cells(member * pitch, self.device.lanes)

        longest = ceil_div(cached.capacity, splits * size)
        with (
            VectorSums(cells, cached.group * pitch, longest, CHUNK_CHAIN, FUNCTIONS) as sums,
            sums.loop(turns, longest=longest) as turn,
            serial(cached.group) as member,
        ):
            head, first = let(shared * cached.group + member), let(low + turn * step)
            chunk = _Chunk(shared, member, first, turns * step, high, knobs["streams"])
            scores = self._scores(knobs, tensors["q"], (head, token), keys, chunk)
            if bias := tensors.get("bias"):
                with serial(size) as number:
                    added = bias.load([head, span.end - 1 - chunk.row(number)])
                    loops.store(scores, number, loops.load(scores, number) + added)
            self._mix(knobs, partial(head, token, split), scores, values, chunk)

    def _ask_ahead(self, knobs: Knobs, cache: Tensor, chunk: _Chunk, row: Index) -> None:
        """Each member asks for its share of a later row."""
        in_a_line = LINE * 32 // loops.load(cache.buffer, 0).ty.dtype.bits
        lines = ceil_div(ceil_div(cache.view.shape[2], in_a_line), self._cached.group)
        later = cache.view.locate([chunk.shared, row + knobs["ahead"], 0])
        for line in range(lines) if knobs["ahead"] else ():
            at = later + (chunk.member * lines + line) * in_a_line
            loops.prefetch(cache.buffer, at, once=bool(knobs["once"]))

    def _scores(
        self, knobs: Knobs, q: Tensor, query_at: Sequence[Index], keys: Tensor, chunk: _Chunk
    ) -> Buffer:
        """Each key has a vector of sums, and a tree of additions turns those into one vector."""
        cached, scores = self._cached, registers(knobs["keys"])
        lanes = gcd(self.device.lanes, cached.depth)
        with serial(knobs["keys"] // lanes) as vector:
            numbers, sums = (
                [vector * lanes + n for n in range(lanes)],
                RegisterTile(lanes, 1, lanes),
            )
            for lane, row in enumerate(map(chunk.row, numbers)):
                self._ask_ahead(knobs, keys, chunk, row)
                with unrolled(cached.depth // lanes) as part:
                    query = q.load([*query_at, part * lanes], lanes)
                    key = keys.load([chunk.shared, row, part * lanes], lanes)
                    sums.put(lane, 0, query * key + sums.get(lane, 0))
            totals = loops.lane_totals([sums.get(lane, 0) for lane in range(lanes)])
            new = apply_steps(cached.steps, totals, [], loops.keep, FUNCTIONS)
            loops.store(scores, vector * lanes, new, lanes)
        with when(chunk.key(knobs["keys"] - 1) >= chunk.end), serial(knobs["keys"]) as number:
            with when(chunk.key(number) >= chunk.end):
                loops.store(scores, number, loops.splat(-inf, 1))
        return scores

    def _mix(
        self, knobs: Knobs, own: _Partial, scores: Buffer, values: Tensor, chunk: _Chunk
    ) -> None:
        factor, features = own.weigh(scores, knobs["keys"]), self._cached.features
        lanes = gcd(self.device.lanes, features)
        for feature, width in loops.tiles(features, self.device.registers // 2 * lanes):
            sums = RegisterTile(1, width // lanes, lanes)
            with serial(knobs["keys"]) as number:
                row, weight = chunk.row(number), let(loops.splat(loops.load(scores, number), lanes))
                self._ask_ahead(knobs, values, chunk, row)
                for _, vector in sums.cells():
                    new = values.load([chunk.shared, row, feature + vector * lanes], lanes)
                    sums.put(0, vector, new * weight + sums.get(0, vector))
            for _, vector in sums.cells():
                at = own.start + feature + vector * lanes
                new = loops.load(own.scratch, at, lanes) * factor + sums.get(0, vector)
                loops.store(own.scratch, at, new, lanes)

    def _join(
        self,
        writer: Writer,
        tensors: Mapping[str, Tensor],
        query_at: Sequence[Index],
        splits: int,
        partial: _Partials,
    ) -> None:
        (head, token), sinks = query_at, tensors.get("sinks")
        peak, total, factors = loops.filled(-inf, 1), loops.filled(0.0, 1), registers(splits)
        if sinks:
            loops.store(peak, 0, sinks.load([head]))
        with serial(splits) as split:
            own = partial(head, token, split)
            loops.store(
                peak, 0, PEAK.combine(loops.load(peak, 0), loops.load(own.scratch, own.peak))
            )
        with serial(splits) as split:
            own = partial(head, token, split)
            factor = loops.keep(
                FUNCTIONS.exp(loops.load(own.scratch, own.peak) - loops.load(peak, 0))
            )
            loops.store(factors, split, factor)
            loops.store(
                total, 0, loops.load(total, 0) + factor * loops.load(own.scratch, own.total)
            )
        if sinks:
            sunk = FUNCTIONS.exp(loops.keep(sinks.load([head]) - loops.load(peak, 0)))
            loops.store(total, 0, loops.load(total, 0) + sunk)
        inverse = loops.keep(1.0 / loops.load(total, 0))
        for feature, count in loops.tiles(self._cached.features, self.device.lanes):
            sums = loops.filled(0.0, count)
            with serial(splits) as split:
                own = partial(head, token, split)
                new = loops.load(own.scratch, own.start + feature, count) * loops.load(
                    factors, split
                )
                loops.store(sums, 0, loops.load(sums, 0, count) + new, count)
            writer.write([head, token, feature], loops.load(sums, 0, count) * inverse, count)

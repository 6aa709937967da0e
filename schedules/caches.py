"""What the templates of cached attention share, on any device."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from tvm import tirx
from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.operand import Operand
from fusetune.core.size import LIVE, Range, least, live, most
from fusetune.core.view import View, coalesce
from fusetune.core.workload import ANCHOR, Step, Workload
from fusetune.schedules.composed import Composed, buffers_for, in_turn
from fusetune.schedules.template import D, Knobs, Template
from fusetune.tir.statements import Buffer, Expr, Index, let

_FILLED = "tokens in the cache"


@dataclass(frozen=True)
class Span:
    """The keys that one token sees lie before `end`, and the call's own from `start` on. Both are
    safe to read with, even where the tokens do not fit. `place` is that of the token's caches.
    """

    fits: Expr
    start: Expr
    end: Expr
    place: Index


@dataclass(frozen=True)
class Cached:
    """The sizes of a workload. `group` heads of queries share each of the `shared` heads."""

    workload: Workload

    @property
    def family(self) -> families.CachedAttention:
        return self.workload.attributes(families.CachedAttention)

    @cached_property
    def operands(self) -> dict[str, Operand]:
        return self.family.named(self.workload.operands)

    @property
    def shared(self) -> int:
        return self.operands["keys"].shape[0]

    @property
    def group(self) -> int:
        return self.workload.operands[0].shape[0] // self.shared

    @property
    def tokens(self) -> int:
        return self.workload.operands[0].shape[1]

    @property
    def depth(self) -> int:
        return self.workload.operands[0].shape[2]

    @property
    def features(self) -> int:
        return self.operands["values"].shape[2]

    @property
    def capacity(self) -> int:
        return self.operands["keys"].shape[1]

    @property
    def usual_start(self) -> int:
        return self.family.usual_start(self.workload.operands)

    @property
    def steps(self) -> tuple[Step, ...]:
        """From a product of a query and a key, to its score."""
        scale, cap = self.family.scale, self.family.cap
        texts = [f"multiply {ANCHOR} {scale / (cap or 1)!r}", "tanh t0", f"multiply t1 {cap!r}"]
        return tuple(map(Step.parse, texts if cap else texts[:1]))

    def share(self, split: Index, splits: int, count: Expr) -> tuple[Index, Index]:
        """Return one split's start and end, among the keys that the last of `count` tokens sees."""
        window = self.family.window
        first = let(tirx.max(count - window, 0)) if window else 0
        low, high = (let(first + n * (count - first) // splits) for n in (split, split + 1))
        return low, high

    @property
    def is_prompt(self) -> bool:
        """Whether a token may see others of the same call."""
        return self.family.appends and not self.family.apart and most(self.tokens) > 1

    @property
    def is_plain_prompt(self) -> bool:
        return self.is_prompt and not (self.family.biased or self.family.sinks)

    def start(self, buffer: Buffer, dtype: str, token: Index = 0) -> tuple[Expr, Expr]:
        """Return whether the new tokens fit, and a start that is safe to read from even if not."""
        at = self.operands["start"].view.locate([token] if self.family.apart else [])
        given = tirx.BufferLoad(buffer, [live(at)])
        added = self.tokens if self.is_prompt else int(self.family.appends)
        fits = tirx.And(given >= 0, given <= live(self.capacity - added))
        return fits, tirx.Select(fits, given, tirx.const(0, "int64")).astype(dtype)

    def span(self, tensors: Mapping[str, Any], token: Index, dtype: str) -> Span:
        """`tensors` are the device's own, by their roles."""
        fits, start = map(let, self.start(tensors["start"].buffer, dtype, token))
        end = let(start + (token + 1 if self.is_prompt else int(self.family.appends)))
        if (places := tensors.get("places")) is None:
            return Span(fits, start, end, 0)
        return Span(fits, start, end, let(places.buffer[live(places.view.locate([token]))]))

    def shift(self, cache: View, head: Index, span: Span) -> Index:
        """Return how far a head of one token's cache lies from where the operand's map has it."""
        closer = 0 if self.family.appends else head * (self.capacity - span.end) * cache.shape[2]
        return span.place - closer


class PromptAttention(Composed[D]):
    """Appends to the caches. Plain causal attention then reads them, with the count of tokens in
    them as one more size that only the call knows.
    """

    computes = (families.CachedAttention,)

    @classmethod
    def accepts(cls, workload: Workload, device: D) -> bool:
        return Cached(workload).is_plain_prompt

    @cached_property
    def cached(self) -> Cached:
        return Cached(self.workload)

    @abstractmethod
    def emit_append(self, new: Sequence[Buffer], caches: Sequence[Buffer], start: Buffer) -> None:
        """Write the launch that copies the new keys and values."""

    def usual_work(self) -> Workload:
        return self._after(self.cached.usual_start)

    def work(self) -> Workload:
        return self._after(
            Range(_FILLED, 0, max(1, self.cached.capacity - least(self.cached.tokens))).size
        )

    def _after(self, start: int) -> Workload:
        cached, (q, _, _, *caches, _) = self.cached, self.workload.operands

        def filled(cache: Operand, order: Sequence[int]) -> Operand:
            heads, _, features = cache.view.axes
            tokens = ((start + cached.tokens, cache.shape[2]),)
            view = View((coalesce([*heads, (cached.group, 0)]), tokens, features))
            return replace(cache, view=view.permute(order))

        return replace(
            self.workload,
            family=families.Attention(causal=start, window=cached.family.window),
            operands=(q, filled(caches[0], [0, 2, 1]), filled(caches[1], [0, 1, 2])),
            prologue=cached.steps,
        )

    def emit(self, knobs: Knobs) -> PrimFunc:
        _, k, v, _, _, start = buffers_for(self.workload.operands)
        _, safe = self.cached.start(start, self.device.index_dtype)
        token = LIVE.set({**LIVE.get({}), _FILLED: safe})
        try:
            attention = self.inner.emit(knobs)
        finally:
            LIVE.reset(token)
        q, keys, values, *rest = attention.params
        append = partial(self.emit_append, (k, v), (keys, values), start)
        return in_turn([q, k, v, keys, values, start, *rest], [append], attention)


class TokenAttention(Template[D]):
    """Takes each token's queries by themselves."""

    computes = (families.CachedAttention, families.SourceAttention)

    @classmethod
    def accepts(cls, workload: Workload, device: D) -> bool:
        return not Cached(workload).is_plain_prompt

    @cached_property
    def _cached(self) -> Cached:
        return Cached(self.workload)

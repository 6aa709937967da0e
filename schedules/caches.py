"""What the templates of cached attention share, on any device."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from tvm import tirx
from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.operand import Operand
from fusetune.core.size import LIVE, Range, least, live
from fusetune.core.view import View, coalesce
from fusetune.core.workload import ANCHOR, Step, Workload
from fusetune.schedules.composed import Composed, buffers_for, in_turn
from fusetune.schedules.template import D, Knobs, Template
from fusetune.tir.statements import Buffer, Expr, Index, let

_FILLED = "tokens in the cache"


@dataclass(frozen=True)
class Cached:
    """The sizes of a workload. `group` heads of queries share each of the `shared` heads."""

    workload: Workload

    @property
    def family(self) -> families.CachedAttention:
        return self.workload.attributes(families.CachedAttention)

    @property
    def shared(self) -> int:
        return self.workload.operands[1].shape[0]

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
        return self.workload.operands[2].shape[2]

    @property
    def capacity(self) -> int:
        return self.workload.operands[3].shape[1]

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

    def start(self, buffer: Buffer, dtype: str) -> tuple[Expr, Expr]:
        """Return whether the new tokens fit, and a start that is safe to read from even if not."""
        given = tirx.BufferLoad(buffer, [self.workload.operands[5].view.offset])
        fits = tirx.And(given >= 0, given <= live(self.capacity - self.tokens))
        return fits, tirx.Select(fits, given, tirx.const(0, "int64")).astype(dtype)


class PromptAttention(Composed[D]):
    """Appends to the caches. Plain causal attention then reads them, with the count of tokens in
    them as one more size that only the call knows.
    """

    computes = (families.CachedAttention,)

    @classmethod
    def accepts(cls, workload: Workload, device: D) -> bool:
        return Cached(workload).tokens > 1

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
    """One query of each head."""

    computes = (families.CachedAttention,)

    @classmethod
    def accepts(cls, workload: Workload, device: D) -> bool:
        return Cached(workload).tokens == 1

    @cached_property
    def _cached(self) -> Cached:
        return Cached(self.workload)

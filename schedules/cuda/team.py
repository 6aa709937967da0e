"""Threads of one block that reduce together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.instructions import exchange
from fusetune.schedules.cuda.threads import WARP
from fusetune.tir.statements import Buffer, Expr, Index, let, unrolled

_SHUFFLE_CYCLES, _SHARED_CYCLES = 30, 80
"""The latency of halving a team's totals once, and of passing them between warps."""
CYCLES_PER_INSTRUCTION = 10
"""A reduction mostly waits. It issues about one instruction in so many of its cycles."""


@dataclass(frozen=True)
class Teams:
    """A block's threads in teams of `size`. Both numbers are powers of two.

    A team's members are neighbours, or if `interleaved`, the teams are: whichever reads
    neighbouring memory.
    """

    block_threads: int
    size: int
    interleaved: bool

    @property
    def count(self) -> int:
        return self.block_threads // self.size

    @property
    def _distances(self) -> list[int]:
        """The bits in which the numbers of a team's threads differ."""
        step = self.count if self.interleaved else 1
        return threads.powers_of_two(step, step * self.size // 2)

    @property
    def spans_warps(self) -> bool:
        return any(distance >= WARP for distance in self._distances)

    @property
    def reduction_cycles(self) -> int:
        return _SHUFFLE_CYCLES * len(self._distances) + _SHARED_CYCLES * self.spans_warps

    def place(self, thread: Index) -> tuple[Index, Index]:
        """Return a thread's team, and its number in that team."""
        if self.interleaved:
            return let(thread % self.count), let(thread // self.count)
        return let(thread // self.size), let(thread % self.size)

    def allocate(self, values: int) -> Buffer:
        """Return the shared memory that `reduce` needs for that many values, if any."""
        return threads.shared(values * self.block_threads) if self.spans_warps else None

    def reduce(
        self,
        values: Buffer,
        combine: Callable[[Expr, Expr], Expr],
        thread: Index,
        memory: Buffer,
    ) -> None:
        """Replace each of `values` by the team's total. All the block's threads must do so."""
        self.merge([values], lambda ours, theirs: [combine(*ours, *theirs)], thread, [memory])

    def merge(
        self,
        parts: Sequence[Buffer],
        merge: Callable[[Sequence[Expr], Sequence[Expr]], Sequence[Expr]],
        thread: Index,
        memories: Sequence[Buffer],
    ) -> None:
        """Like `reduce`, for totals that are tuples. Each part has an array, and its own memory."""

        def take(i: Index, theirs: Iterable[Expr]) -> None:
            merged = merge([each[i] for each in parts], [*map(threads.keep, theirs)])
            for part, value in zip(parts, merged, strict=True):
                threads.store(part, i, value)

        count, pairs = int(parts[0].ty.shape[0]), [*zip(parts, memories, strict=True)]
        with unrolled(count) as i:
            for distance in (each for each in self._distances if each < WARP):
                take(i, (exchange(each[i], distance) for each in parts))
        if not self.spans_warps:
            return
        far = [each for each in self._distances if each >= WARP]
        first = let(thread - thread // far[0] % 2 ** len(far) * far[0])
        with unrolled(count) as i:
            for part, memory in pairs:
                threads.store(memory, i * self.block_threads + thread, part[i])
        threads.barrier()
        with unrolled(count) as i:
            start = i * self.block_threads + first
            for part, memory in pairs:
                threads.store(part, i, memory[start])
            with unrolled(2 ** len(far) - 1) as other:
                take(i, (each[start + (other + 1) * far[0]] for each in memories))
        threads.barrier()

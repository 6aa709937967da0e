"""The program of one block of `WarpgroupGemm`, in its two forms."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from math import prod

from tvm import tirx

from fusetune.core.size import live, most
from fusetune.schedules.cuda import hopper, instructions, threads
from fusetune.schedules.cuda.feeds import Gather
from fusetune.schedules.cuda.long_sums import ThreadSums
from fusetune.schedules.cuda.staging import Stager
from fusetune.schedules.cuda.swizzle import ELEMENT_BYTES, LINE, aligned_shared
from fusetune.schedules.cuda.tensor import Writer
from fusetune.schedules.cuda.tensor_maps import TensorMap
from fusetune.schedules.cuda.threads import WARP, Place
from fusetune.schedules.cuda.warpgroup_plan import Loads, Plan
from fusetune.schedules.cuda.warpgroup_product import WARPGROUP, SharedOperand, warpgroup_of
from fusetune.schedules.cuda.warpgroup_results import Results
from fusetune.schedules.long_sums import PRODUCT_CHAIN
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    branches,
    let,
    registers,
    serial,
    unravel,
    unrolled,
    when,
)

_BAND = 8
"""Neighbouring blocks take so many tiles down by some across, so that L2 holds both factors."""

Origin = tuple[Index, Index, Index]
"""A tile's batch, first row and first column."""
Load = Callable[[Index, Index], None]
"""Starts loading a step's tile into a slot."""


@dataclass(frozen=True)
class Arguments:
    left: Buffer
    right: Buffer
    writer: Writer
    left_map: tuple[TensorMap, Expr] | None
    """With its encoding."""


class _Ring:
    """A thread's place in the stages: its slot, and the parity of its round."""

    def __init__(self, stages: int) -> None:
        self._stages, self._state = stages, registers(3, "int32")
        self.slot, self.parity, self.previous = (self._state[i] for i in range(3))
        for i in range(3):
            threads.store(self._state, i, 0)

    def advance(self) -> None:
        threads.store(self._state, 2, self.slot)
        threads.store(self._state, 0, self.slot + 1)
        with when(self.slot == self._stages):
            threads.store(self._state, 0, 0)
            threads.store(self._state, 1, self.parity ^ 1)


class Block:
    def __init__(self, plan: Plan, arguments: Arguments, number: Index, thread: Index) -> None:
        self._plan, self._arguments, self._thread = plan, arguments, thread
        self._memory, self._start = aligned_shared(plan.shared_size, plan.warps.dtype)
        self._group = warpgroup_of(thread)
        self._first_tile, self._rank = unravel(number, [plan.blocks // plan.split, plan.split])

    def emit(self) -> None:
        hopper.let_next_kernel_start()
        if self._plan.split > 1:
            hopper.announce_block()
        if self._plan.loads == Loads.ALL:
            self._load_and_multiply()
            return
        self._start_barriers()
        for is_loader in branches(self._group == self._plan.groups):
            self._only_load() if is_loader else self._only_multiply()

    def _load_and_multiply(self) -> None:
        """for step: wait for its tiles | barrier; start its product; load the step `ahead`"""
        plan, origin = self._plan, self._origin(self._first_tile)
        left, right = self._left(origin, self._thread), self._right(origin, self._thread)
        if plan.weights:
            with serial(min(plan.ahead, plan.steps)) as step:
                right(step, step)
        hopper.await_previous_kernel()
        is_async = all(each.is_async for each in plan.staged)
        with (serial if is_async else threads.rolled)(plan.ahead) as step:
            with when(step < plan.steps):
                for load in [left] if plan.weights else [left, right]:
                    load(step, step)
            instructions.close_async_group()
        sums = self._new_sums()
        with self._steps(sums) as step:
            instructions.wait_for_async_groups(plan.ahead - 1)
            plan.warps.publish_tiles()
            threads.barrier()
            self._multiply(sums, step % plan.stages)
            with when(step + plan.ahead < plan.steps):
                for load in (right, left):
                    load(step + plan.ahead, (step + plan.ahead) % plan.stages)
            instructions.close_async_group()
            plan.warps.finish_earlier()
        self._write(sums, origin)

    def _start_barriers(self) -> None:
        """A loader arrives for its cp.async, and for its stores. Each warp frees a slot."""
        plan = self._plan
        arrivals = WARPGROUP * len({each.is_async for each in plan.staged}) + bool(plan.weights)
        with when(self._thread == 0):
            with unrolled(plan.stages) as slot:
                hopper.start_barrier(self._full(slot), arrivals)
                hopper.start_barrier(self._empty(slot), plan.multipliers // WARP)
            hopper.publish_barriers()
        threads.barrier()

    def _only_load(self) -> None:
        """for tile, step: wait for an empty slot; fill it

        The first weights don't depend on the kernel before, so they load while that still runs.
        """
        plan, loader = self._plan, let(self._thread - self._plan.multipliers)
        early, kinds = min(plan.stages, plan.steps), {each.is_async for each in plan.staged}
        with nullcontext() if plan.staged else when(loader == 0):
            if plan.weights:
                with when(loader == 0), serial(early) as step:
                    self._right(self._origin(self._first_tile), loader)(step, step)
            if self._arguments.left_map:
                hopper.prefetch_map(self._arguments.left_map[1])
            hopper.await_previous_kernel()
            ring = _Ring(plan.stages)
            with self._tiles() as (turn, origin):
                left, right = self._left(origin, loader), self._right(origin, loader)
                with threads.rolled(plan.steps) as step:
                    hopper.await_phase(self._empty(ring.slot), ring.parity ^ 1)
                    is_due = [loader == 0, tirx.any(step >= early, tirx.convert(turn) > 0)]
                    with threads.provided(is_due if plan.weights else []):
                        right(step, ring.slot)
                    left(step, ring.slot)
                    if True in kinds:
                        hopper.arrive_after_copies(self._full(ring.slot))
                    if False in kinds:
                        plan.warps.publish_tiles()
                        hopper.arrive(self._full(ring.slot))
                    ring.advance()
            if True in kinds:
                instructions.close_async_group()
                instructions.wait_for_async_groups(0)
        if plan.split > 1:
            hopper.rejoin_warp()
            hopper.await_cluster()
            hopper.cluster_barrier()

    def _only_multiply(self) -> None:
        """for tile:
        for step: wait for a full slot; start its product; free the slot before it
        write the sums
        """
        plan, ring, leads = self._plan, _Ring(self._plan.stages), self._thread % WARP == 0
        hopper.await_previous_kernel()
        with self._tiles() as (_, origin):
            sums = self._new_sums()
            with self._steps(sums) as step:
                hopper.await_phase(self._full(ring.slot), ring.parity)
                if any(each.is_async for each in plan.staged):
                    plan.warps.publish_tiles()
                self._multiply(sums, ring.slot)
                plan.warps.finish_earlier()
                with when(tirx.all(step > 0, leads)):
                    hopper.arrive(self._empty(ring.previous))
                ring.advance()
            with when(leads):
                hopper.arrive(self._empty(ring.previous))
            self._write(sums, origin)

    @contextmanager
    def _tiles(self) -> Iterator[tuple[Index, Origin]]:
        plan = self._plan
        if not plan.persistent:
            yield 0, self._origin(self._first_tile)
            return
        remaining = prod(plan.tiles) - self._first_tile
        with threads.rolled((remaining + plan.blocks - 1) // plan.blocks) as turn:
            yield turn, self._origin(let(self._first_tile + turn * plan.blocks))

    def _origin(self, tile: Index) -> Origin:
        plan = self._plan
        count, down, across = plan.tiles
        batch, tile = unravel(tile, [count, down * across]) if count != 1 else (0, tile)
        band, inside, rows = 0, tile, live(down)
        if most(down) > _BAND:
            (band, inside), rows = unravel(tile, [0, _BAND * across]), _BAND
            if down % _BAND:
                rows = let(tirx.max(tirx.min(_BAND, down - _BAND * band), 1))
        top, first = _BAND * band + inside % rows, inside // rows
        return batch, let(top * plan.left.tile.outer), let(first * plan.right.tile.outer)

    def _left(self, origin: Origin, loader: Index) -> Load:
        staging, source, mapped = self._plan.left, self._arguments.left, self._arguments.left_map
        if mapped:
            tensor_map, encoded = mapped
            corner = tensor_map.corner(origin[1])
            return lambda step, slot: tensor_map.copy(
                self._slot(slot, 0), encoded, corner, self._step(step), self._full(slot)
            )
        feed = (Gather if Gather.takes(staging) else Stager)(staging, source, origin[:2], loader)
        return lambda step, slot: feed.bring(let(self._step(step) * LINE), self._slot(slot, 0))

    def _right(self, origin: Origin, loader: Index) -> Load:
        plan, source, (batch, _, first) = self._plan, self._arguments.right, origin
        if (weights := plan.weights) is None:
            stager = Stager(plan.right, source, (batch, first), loader, plan.warps.reorder)
            return lambda step, slot: stager.bring(
                let(self._step(step) * LINE), self._slot(slot, 1)
            )

        def load(step: Index, slot: Index) -> None:
            target, tile = self._slot(slot, 1), weights.tile(source, batch, first, self._step(step))
            if plan.loads == Loads.ALL:
                weights.copy_async(target, tile, loader, plan.multipliers)
                return
            in_bulk = plan.stage_size if plan.loads == Loads.THREAD else plan.right.tile.size
            hopper.arrive_expecting(self._full(slot), in_bulk * ELEMENT_BYTES)
            weights.copy_bulk(target, tile, self._full(slot))

        return load

    def _new_sums(self) -> Buffer:
        sums = threads.filled(self._plan.warps.sums, 0.0)
        self._plan.warps.pin(sums)
        return sums

    @contextmanager
    def _steps(self, sums: Buffer) -> Iterator[Index]:
        """Loop over the depth, and wait for the last product. A carry waits for its block's."""
        warps, steps, each = self._plan.warps, self._plan.steps, self._plan.warps.additions(LINE)

        class Sums(ThreadSums):
            def carry(self) -> None:
                warps.finish(sums)
                super().carry()
                warps.pin(sums)

        with Sums.of(sums, steps * each, PRODUCT_CHAIN) as summing:
            with summing.loop(steps, each, kind=threads.rolled) as step:
                yield step
            warps.finish(sums)

    def _multiply(self, sums: Buffer, slot: Index) -> None:
        plan = self._plan
        first = self._group * (plan.left.tile.outer // plan.groups)
        left = SharedOperand(plan.left.tile, self._slot(slot, 0), first if plan.groups > 1 else 0)
        right = SharedOperand(plan.right.tile, self._slot(slot, 1))
        plan.warps.start(LINE, self._thread % WARPGROUP, sums, left, right)

    def _write(self, sums: Buffer, origin: Origin) -> None:
        results, writer = Results(self._plan, sums, origin, self._thread), self._arguments.writer
        if self._plan.split == 1:
            results.write(writer)
        else:
            parts = self._memory, self._start + self._plan.parts_start
            results.add_and_write(writer, self._rank, parts)

    def _step(self, own: Index) -> Index:
        return self._rank * self._plan.steps + own

    def _slot(self, slot: Index, side: int) -> Place:
        offset = slot * self._plan.stage_size + side * self._plan.left.tile.size
        return self._memory, self._start + offset

    def _full(self, slot: Index) -> Place:
        offset = self._plan.barriers_start + slot * (hopper.BARRIER_BYTES // ELEMENT_BYTES)
        return self._memory, self._start + offset

    def _empty(self, slot: Index) -> Place:
        return self._full(self._plan.stages + slot)

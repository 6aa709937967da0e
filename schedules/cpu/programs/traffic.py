"""Estimates what each stage of a plan brings into the first cache, and into the second."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import log2, prod

from fusetune.core.device import Cpu
from fusetune.core.programs.tiles import distinct_accesses, itemsize, reach
from fusetune.core.programs.values import Value
from fusetune.core.size import magnitude, most
from fusetune.schedules.cpu.programs.plan import Plan, Step

LINE, _PAGE = 64, 4096


@dataclass(frozen=True)
class _Footprint:
    nbytes: float
    crowding: float
    """The bytes of the first cache that it takes up, where its rows fall into the same sets."""
    run: int
    """The bytes that lie together."""


@lru_cache(1 << 14)
def _footprint(address: Value, size: int, *lengths: int) -> _Footprint:
    """`lengths` are those of the box, on the axes of the address."""
    box = dict(zip(address.axes, lengths, strict=True))
    runs, length = reach(address, box, LINE // size)
    nbytes = max(length * size, LINE if runs > 1 else 0)
    terms = address.linear[0].items()
    strides = (magnitude(step) * size for term, step in terms if box.get(term, 1) > 1)
    apart = min((n & -n for n in strides if n > nbytes), default=0)
    return _Footprint(runs * nbytes, runs * max(nbytes, min(apart, _PAGE)), length * size)


@dataclass(frozen=True)
class Moved:
    """The bytes of one access in one run of its stage."""

    near: float
    far: float
    run: int
    is_store: bool


def missed(nbytes: float, capacity: float) -> float:
    """Return the share that a cache misses. It grows from half of its capacity to twice that."""
    return min(max(log2(max(nbytes, 1) / capacity) / 2 + 0.5, 0), 1)


class Traffic:
    """`held` has each buffer's bytes in a tile, and `whole` those in the launch."""

    def __init__(self, plan: Plan, device: Cpu) -> None:
        self._plan, self._device = plan, device
        self.held: dict[int, float] = {}
        self.whole: dict[int, float] = {}
        for step in plan.steps:
            extents = {each: most(each.extent) for each in step.stage.axes}
            for access in distinct_accesses(step.stage):
                outer = step.lengths if access.detail in plan.layouts else extents
                for found, box in ((self.held, step.lengths), (self.whole, outer)):
                    own = self._footprint(access, box).nbytes
                    found[access.detail] = max(found.get(access.detail, 0), own)
        self.tile_bytes, self.all_bytes = sum(self.held.values()), sum(self.whole.values())
        self._seen = {each: self.held[each] for each in plan.layouts}
        """How much of each buffer an earlier stage of the tile has touched."""

    def _footprint(self, access: Value, box: Mapping[Value, int]) -> _Footprint:
        address = self._plan.address(access)
        return _footprint(address, itemsize(access), *[box.get(a, 1) for a in address.axes])

    def _brought(self, step: Step, capacity: float, crowds: bool) -> list[tuple[float, int]]:
        """Widen the register tile loop by loop. What a turn touches serves the next, if it fits."""
        tile, order = step.shape.steps(step.lanes), self._plan.order(step)
        box = {**step.lengths, **{a: min(tile.get(a, 1), step.lengths[a]) for a in order}}
        accesses = distinct_accesses(step.stage)
        found = [self._footprint(each, box) for each in accesses]
        while order and sum(x.crowding if crowds else x.nbytes for x in found) <= capacity:
            box[order[-1]], order = step.lengths[order[-1]], order[:-1]
            found = [self._footprint(each, box) for each in accesses]
        turns = prod(step.lengths[each] / box[each] for each in order)
        return [(each.nbytes * turns, each.run) for each in found]

    def _moves(self, step: Step, access: Value) -> bool:
        """Tell whether the next tile touches other elements of an input or an output."""
        innermost = next(reversed(self._plan.tiling.sizes), None)
        return any(step.spans[a].along == innermost for a in access.axes if a in step.spans)

    def of(self, step: Step, runs: float) -> Iterator[Moved]:
        """Ask for the stages in their order."""
        device, threads = self._device, min(self._device.threads, self._plan.tiles)
        nears = self._brought(step, 0.75 * device.l1_bytes, True)
        fars = self._brought(step, 0.5 * device.l2_bytes, False)
        spilled = missed(self.tile_bytes, device.l2_bytes)
        for access, (near, _), (far, run) in zip(
            distinct_accesses(step.stage), nears, fars, strict=True
        ):
            once = min(self._footprint(access, step.lengths).nbytes, near, far)
            old = min(self._seen.get(access.detail, 0), once)
            self._seen[access.detail] = max(self._seen.get(access.detail, 0), once)
            fresh = (
                1
                if self._moves(step, access)
                else min(self.whole[access.detail] / (once * runs), 1)
            )
            cold = missed(self.all_bytes, device.l2_bytes * threads) * max(fresh, spilled)
            near -= old * (1 - missed(self.tile_bytes, device.l1_bytes))
            far += old * spilled + (once - old) * cold - once
            yield Moved(near, far, run, access.op == "store")

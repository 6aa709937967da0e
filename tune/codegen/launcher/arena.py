"""Gives each activation of a variant its place in one block of memory."""

from __future__ import annotations

from dataclasses import dataclass

from fusetune.codegen.plan import ARENA_ALIGNMENT, Plan
from fusetune.core.size import most
from fusetune.tir.statements import ceil_div


@dataclass(frozen=True)
class Place:
    """It starts where the last of those `below` it ends. `nbytes` may be a formula, and includes
    a `margin` on each side of the buffer.
    """

    below: tuple[int, ...]
    nbytes: int
    margin: int


def lay_out(plan: Plan, margin: int = 0) -> dict[int, Place]:
    """Return the buffers by number, the lowest first. Only the inputs get the `margin`.

    The largest are placed first, each in the lowest gap that is free for all of its life. That is
    decided at the largest sizes. At others the buffers keep their order, and close up.
    """
    steps = [plan.inputs, *(call.arguments for call in plan.calls), plan.results]
    sizes: dict[int, int] = {}
    lives: dict[int, range] = {}
    for step, buffers in enumerate(steps):
        for buffer in (
            each for each in buffers if not each.is_weight and each.number not in plan.state
        ):
            sizes[buffer.number] = ceil_div(buffer.nbytes, ARENA_ALIGNMENT) * ARENA_ALIGNMENT
            lives[buffer.number] = range(lives.get(buffer.number, [step])[0], step + 1)
    margins = {each.number: margin for each in plan.inputs}
    sizes = {number: size + 2 * margins.get(number, 0) for number, size in sizes.items()}
    spans: dict[int, tuple[int, int]] = {}
    placed: list[list[int]] = [[] for _ in steps]

    def neighbours(number: int) -> list[int]:
        met = {other for step in lives[number] for other in placed[step]}
        return sorted(met, key=lambda other: (spans[other], other))

    for number in sorted(sizes, key=lambda each: -most(sizes[each])):
        offset, size = 0, most(sizes[number])
        for start, end in map(spans.__getitem__, neighbours(number)):
            if offset + size <= start:
                break
            offset = max(offset, end)
        spans[number] = offset, offset + size
        for step in lives[number]:
            placed[step].append(number)
    return {
        number: Place(tuple(around[: around.index(number)]), sizes[number], margins.get(number, 0))
        for number in sorted(spans, key=lambda each: (spans[each], each))
        for around in [neighbours(number)]
    }

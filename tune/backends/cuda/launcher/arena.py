"""Gives each activation of a variant its place in one block of memory."""

from __future__ import annotations

from dataclasses import dataclass

from fusetune.codegen.plan import Plan

_ALIGNMENT = 256
"""That of CUDA's own allocations, which kernels were tuned on."""


@dataclass(frozen=True)
class Arena:
    offsets: dict[int, int]
    """By the number of the buffer."""
    nbytes: int


def lay_out(plan: Plan) -> Arena:
    """Place the largest buffers first, each in the lowest gap that is free for all of its life."""
    steps = [plan.inputs, *(call.arguments for call in plan.calls), plan.results]
    sizes: dict[int, int] = {}
    lives: dict[int, range] = {}
    for step, buffers in enumerate(steps):
        for buffer in (each for each in buffers if not each.is_weight):
            sizes[buffer.number] = -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT
            lives[buffer.number] = range(lives.get(buffer.number, [step])[0], step + 1)
    offsets: dict[int, int] = {}
    taken: list[list[tuple[int, int]]] = [[] for _ in steps]
    for number in sorted(sizes, key=sizes.__getitem__, reverse=True):
        offset, size = 0, sizes[number]
        for start, end in sorted({span for step in lives[number] for span in taken[step]}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[number] = offset
        for step in lives[number]:
            taken[step].append((offset, offset + size))
    ends = (offsets[number] + size for number, size in sizes.items())
    # CUDA allocates no block of 0 bytes.
    return Arena(offsets, max([*ends, _ALIGNMENT]))

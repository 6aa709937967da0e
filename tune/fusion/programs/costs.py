"""What a program costs, in the cycles of a nominal core, with the tiles that suit it best.

Only fusion uses this, to compare two programs with one. It knows no device, so that a model has the
same kernels, and so the same records, on every processor.
"""

from __future__ import annotations

from functools import lru_cache
from math import log2, prod

import numpy as np

from fusetune.core.programs.stages import Stage, Stages, computed, cost
from fusetune.core.programs.tiles import Tiler, Tiling, distinct_accesses, itemsize, touched_bytes
from fusetune.core.size import most

LAUNCH, _STAGE = 300, 20
_BYTES_A_CYCLE = 128
"""Those of two instructions on vectors."""
_REUSE = 4
"""A register tile loads an operand once for so many results, if it does not vary among them."""
_SIZES, _CYCLES_A_BYTE = (15, 19, 21, 23, 25), (0.0, 1 / 48, 1 / 20, 1 / 16, 1 / 6)
"""By the logarithm of the bytes that a cache would have to hold."""
_SHORTEST_RUN, _FEWEST_ROWS = 16, 1
_TASKS, _WORTH_THREADS = 4, 50_000


def moving_cycles(nbytes: float, among: float) -> float:
    return nbytes * float(np.interp(log2(max(among, 1)), _SIZES, _CYCLES_A_BYTE))


@lru_cache(1024)
def _box_cycles(stage: Stage) -> tuple[float, float]:
    """Return the cycles for each step of its inner axes, and for each of its other points."""
    cycles = {False: 0.0, True: 0.0}
    for value in computed(stage):
        instructions = cost(value)
        if value.op in ("load", "store"):
            instructions = 1 / (1 if value.axes == set(stage.axes) else _REUSE)
        cycles[value in stage.repeated] += instructions * max(itemsize(value), 4) / _BYTES_A_CYCLE
    return cycles[True], cycles[False]


def _cycles(tiling: Tiling) -> float:
    """A buffer comes from afar for the first stage that touches it, and is then in the tile."""
    stages, held, whole = tiling.tiler.stages, dict[int, int](), dict[int, int]()
    boxes = {}
    for stage in stages:
        lengths, extents = tiling.lengths(stage), {each: most(each.extent) for each in stage.axes}
        for access in distinct_accesses(stage):
            buffer, boxes[stage, access] = access.detail, touched_bytes(access, lengths)
            held[buffer] = max(held.get(buffer, 0), boxes[stage, access])
            whole[buffer] = max(whole.get(buffer, 0), touched_bytes(access, extents))
    total, tile, near = float(LAUNCH), sum(held.values()), set(tiling.tiler.temporaries)
    for stage in stages:
        lengths, (step, point) = tiling.lengths(stage), _box_cycles(stage)
        steps = prod(lengths[each] for each in stage.inner)
        work = _STAGE + prod(lengths.values()) * (step + point / steps)
        for access in distinct_accesses(stage):
            size = whole[access.detail]
            work += moving_cycles(
                boxes[stage, access], min(tile, size) if access.detail in near else size
            )
            near.add(access.detail)
        work *= tiling.runs(stage)
        tasks = min(
            prod(tiling.counts[each.along] for each in tiling.spans[stage].values()), _TASKS
        )
        total += work + max(work - _WORTH_THREADS, 0) * (1 / tasks - 1 / _TASKS)
    return total


@lru_cache(1024)
def cycles(stages: Stages) -> float:
    """Shrink the tiles along one axis after another, for as long as that gains."""
    tiler = Tiler(stages)
    sizes = {along: most(tiler.extent(along)) for along in tiler.followers}

    def tiled(own: dict[int, int]) -> float:
        kept = [along for along in own if own[along] < sizes[along]]
        if sum(map(tiler.is_swept, kept)) > 1:
            return np.inf
        return _cycles(Tiling(tiler, {n: own[n] for n in sorted(kept, key=tiler.is_swept)}))

    best, least_cycles = sizes, tiled(sizes)
    while least_cycles > _WORTH_THREADS / 10:
        options = [
            best | {along: max(size // factor, shortest)}
            for along, size in best.items()
            for shortest in [_SHORTEST_RUN if tiler.is_contiguous(along) else _FEWEST_ROWS]
            for factor in (4, 32)
            if size > shortest
        ]
        times = list(map(tiled, options))
        if min(times, default=np.inf) > 0.99 * least_cycles:
            break
        best, least_cycles = options[int(np.argmin(times))], min(times)
    return least_cycles

"""The knobs of one stage, and the values that usually suit a box."""

from __future__ import annotations

from collections.abc import Container, Mapping
from math import prod
from typing import NamedTuple

from fusetune.core.programs.arithmetic import TRUE
from fusetune.core.programs.stages import Stage, is_affine
from fusetune.core.programs.values import SPATIAL, Value
from fusetune.core.size import gcd, magnitude, most
from fusetune.schedules.cuda.programs.steps import Box, Strip, vector_width
from fusetune.schedules.cuda.threads import WARP, power_of_two_above

Addresses = Mapping[Value, Value]
LONGEST_RUN, _MOST_POINTS, _IN_FLIGHT, _DEPTH = 8, 8, 4, 16


class Shape(NamedTuple):
    """Neighbouring threads lie `along` the spatial axis of this position. Each has `columns` points
    of it, and `rows` of the axis `across`, in runs of at most `run`.

    A `team` of threads shares a reduction, and each takes `unrolled` runs of it at once. With a
    `depth`, operands pass through shared memory, so many steps of the reduction at a time.
    """

    along: int = 0
    across: int = 0
    columns: int = 1
    rows: int = 1
    run: int = 1
    team: int = 1
    unrolled: int = 1
    depth: int = 0

    def tiled(self, stage: Stage) -> dict[Value, int]:
        """Return a thread's points along each axis of its tile, the fastest first."""
        axes = stage.of_kind(SPATIAL)
        if not axes:
            return {}
        second = {axes[self.across]: self.rows} if self.across != self.along else {}
        return {axes[self.along]: self.columns} | second

    def strips(self, stage: Stage, box: Box, addresses: Addresses) -> dict[Value, Strip]:
        strips = dict.fromkeys(stage.axes, Strip())
        for axis, points in self.tiled(stage).items():
            run = gcd(points, self.run, box[axis].grain(axis))
            strips[axis] = Strip(run, points // run)
        for axis in stage.inner[-1:]:
            if not stage.scatters and weight(axis, addresses):
                strips[axis] = Strip(gcd(self.run, box[axis].grain(axis)))
        return strips


def _is_contiguous(axis: Value, address: Value) -> bool:
    """A clamped or wrapped index mostly follows its axis too."""
    terms = address.linear[0]
    return any(magnitude(step) == 1 and axis in term.axes for term, step in terms.items())


def weight(axis: Value, addresses: Addresses) -> int:
    """Count the elements of those accesses that are neighbours in memory along `axis`."""
    walking = (x for x, address in addresses.items() if _is_contiguous(axis, address))
    return sum(prod(most(each.extent) for each in x.axes) for x in walking)


def is_across(stage: Stage, shape: Shape, addresses: Addresses) -> bool:
    """Tell whether neighbouring threads should have other results, and not other terms."""
    if not stage.inner or not stage.of_kind(SPATIAL):
        return False
    return weight(stage.axes[shape.along], addresses) > weight(stage.inner[-1], addresses)


def staged_loads(stage: Stage, shape: Shape, box: Box, in_shared: Container[int]) -> list[Value]:
    """Return the loads that several threads repeat, or that lie crosswise to the threads."""
    spatial = [each for each in stage.of_kind(SPATIAL) if most(box[each].length) > 1]

    def gains(load: Value) -> bool:
        if stage.inner and (load not in stage.repeated or load in stage.after):
            return False
        if stage.inner and not load.axes.issuperset(spatial):
            return True
        along, index = stage.axes[shape.along], load.indices[0]
        is_walked = any(_is_contiguous(each, index) for each in load.axes)
        return along in load.axes and is_walked and not _is_contiguous(along, index)

    own = (
        each
        for each in stage.loads
        if each.detail not in in_shared and each.detail not in stage.written
    )
    return [
        x for x in own if x.condition is TRUE and is_affine(x.indices[0]) and spatial and gains(x)
    ]


def _floor(count: float) -> int:
    """Return the greatest power of two that is no greater, or 1."""
    return 1 << max(int(count).bit_length() - 1, 0)


def _widest(axis: Value, box: Box, addresses: Addresses) -> int:
    run, start = gcd(LONGEST_RUN, box[axis].grain(axis)), box[axis].start
    return max((vector_width(*each, axis, start, run) for each in addresses.items()), default=1)


def suited(stage: Stage, box: Box, addresses: Addresses, threads: int, *, stages: bool) -> Shape:
    """With `stages`, a product or a transposition passes through shared memory."""
    axes, lengths = stage.of_kind(SPATIAL), {each: most(box[each].length) for each in stage.axes}
    written = {x: address for x, address in addresses.items() if x.op == "store"}
    ranked = sorted(
        range(len(axes)),
        key=lambda n: (
            lengths[axes[n]] > 1,
            weight(axes[n], addresses),
            weight(axes[n], written),
            n,
        ),
    )
    along = ranked[-1] if axes else 0
    terms = [x for x in stage.loads if x in stage.repeated or not stage.inner]

    def reuse(n: int) -> int:
        return sum(axes[n] not in x.axes for x in terms if x.axes) * (lengths[axes[n]] > 1)

    kept, steps = (prod(lengths[each] for each in own) for own in (axes, stage.inner))
    shared = sorted((n for n in ranked if reuse(n)), key=lambda n: lengths[axes[n]])
    is_product = bool(stage.inner and shared) and kept >= threads and not stage.scatters
    if is_product and along not in shared and len(shared) > 1:
        along = shared[-1]
    others = [n for n in ranked if n != along]
    across = max(others, key=lambda n: (reuse(n) > 0, lengths[axes[n]]), default=along)
    shape, each = Shape(along, across), _floor(kept / threads)
    widest = _widest(axes[along], box, addresses) if axes else 1

    if not stage.inner or is_product:
        wanted = power_of_two_above(each**0.5) if is_product and across in shared else each
        columns = min(wanted, _MOST_POINTS, _floor(lengths[axes[along]]) if axes else 1)
        most_rows = _MOST_POINTS if is_product else max(_IN_FLIGHT * widest // columns, 1)
        rows = min(each // columns, most_rows, _floor(lengths[axes[across]])) if others else 1
        run, depth = _IN_FLIGHT if is_product else widest, _DEPTH * stages
        return shape._replace(columns=columns, rows=rows, run=run, unrolled=_IN_FLIGHT, depth=depth)

    if is_across(stage, shape, addresses):
        columns = widest if kept * (1 if stage.is_ordered else steps) >= widest * threads else 1
        shape, fewest = shape._replace(columns=columns, run=columns), 1
        cells, runs = kept / columns, steps
    else:
        shape = shape._replace(run=_widest(stage.inner[-1], box, addresses))
        cells, runs = kept, steps // shape.run
        fewest = min(WARP, _floor(runs / _IN_FLIGHT))
    team = (
        1
        if stage.is_ordered
        else min(max(threads // power_of_two_above(cells), fewest), power_of_two_above(runs))
    )
    return shape._replace(team=team, unrolled=min(_IN_FLIGHT, power_of_two_above(runs / team)))

"""The knobs of one stage, and the values that usually suit a box."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from fusetune.core.programs.stages import Stage
from fusetune.core.programs.values import SPATIAL, Value
from fusetune.core.size import gcd, magnitude, most
from fusetune.schedules.cuda.programs.steps import Box, Strip, vector_width
from fusetune.schedules.cuda.threads import WARP
from fusetune.tir.statements import power_of_two_above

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


def is_contiguous(axis: Value, address: Value) -> bool:
    """A clamped or wrapped index mostly follows its axis too."""
    terms = address.linear[0]
    return any(magnitude(step) == 1 and axis in term.axes for term, step in terms.items())


def weight(axis: Value, addresses: Addresses) -> int:
    """Count the elements of those accesses that are neighbours in memory along `axis`."""
    walking = (x for x, address in addresses.items() if is_contiguous(axis, address))
    return sum(prod(most(each.extent) for each in x.axes) for x in walking)


def is_across(stage: Stage, shape: Shape, addresses: Addresses) -> bool:
    """Tell whether neighbouring threads should have other results, and not other terms."""
    if not stage.inner or not stage.of_kind(SPATIAL):
        return False
    return weight(stage.axes[shape.along], addresses) > weight(stage.inner[-1], addresses)


def _floor(count: float) -> int:
    """Return the greatest power of two that is no greater, or 1."""
    return 1 << max(int(count).bit_length() - 1, 0)


def _widest(axis: Value, box: Box, addresses: Addresses) -> int:
    run, start = gcd(LONGEST_RUN, box[axis].grain(axis)), box[axis].start
    return max((vector_width(*each, axis, start, run) for each in addresses.items()), default=1)


def suited(stage: Stage, box: Box, addresses: Addresses, threads: int, *, stages: bool) -> Shape:
    """With `stages`, a product, a stencil or a transposition passes through shared memory."""
    axes = stage.of_kind(SPATIAL)
    lengths = [most(box[each].length) for each in axes]
    if not axes:
        return _for_rows(stage, box, addresses, threads, Shape())
    written = {x: address for x, address in addresses.items() if x.op == "store"}
    *others, along = sorted(
        range(len(axes)),
        key=lambda n: (lengths[n] > 1, weight(axes[n], addresses), weight(axes[n], written), n),
    )
    terms = [x for x in stage.loads if x.axes and (x in stage.repeated or not stage.inner)]
    reusing = [
        n for n, a in enumerate(axes) if lengths[n] > 1 and any(a not in x.axes for x in terms)
    ]
    is_product = bool(stage.inner and reusing) and prod(lengths) >= threads and not stage.scatters
    if is_product and along not in reusing and len(reusing) > 1:
        others, along = [*others, along], max(reusing, key=lengths.__getitem__)
        others.remove(along)
    across = max(others, key=lambda n: (n in reusing, lengths[n]), default=along)
    if stage.inner and not is_product:
        return _for_rows(stage, box, addresses, threads, Shape(along, across))

    each = _floor(prod(lengths) / threads)
    run = _IN_FLIGHT if is_product else _widest(axes[along], box, addresses)
    wanted = power_of_two_above(each**0.5) if is_product and across in reusing else each
    columns = min(wanted, _MOST_POINTS, _floor(lengths[along]))
    most_rows = _MOST_POINTS if is_product else max(_IN_FLIGHT * run // columns, 1)
    rows = min(each // columns, most_rows, _floor(lengths[across]))
    return Shape(along, across, columns, rows, run, unrolled=_IN_FLIGHT, depth=_DEPTH * stages)


def _for_rows(stage: Stage, box: Box, addresses: Addresses, threads: int, shape: Shape) -> Shape:
    """Where no operand serves several results, the threads that the results leave make teams."""
    if not stage.inner:
        return shape
    results, steps = (
        prod(most(box[each].length) for each in own)
        for own in (stage.of_kind(SPATIAL), stage.inner)
    )
    if is_across(stage, shape, addresses):
        widest = _widest(stage.axes[shape.along], box, addresses)
        run = widest if results * (1 if stage.is_ordered else steps) >= widest * threads else 1
        shape, cells, runs, fewest = shape._replace(columns=run), results / run, steps, 1
    else:
        run = _widest(stage.inner[-1], box, addresses)
        cells, runs, fewest = results, steps // run, min(WARP, _floor(steps / run / _IN_FLIGHT))
    spare = max(threads // power_of_two_above(cells), fewest)
    team = 1 if stage.is_ordered else min(spare, power_of_two_above(runs))
    return shape._replace(
        run=run, team=team, unrolled=min(_IN_FLIGHT, power_of_two_above(runs / team))
    )

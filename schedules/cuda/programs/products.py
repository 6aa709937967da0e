"""A stage's product of matrices, on tensor cores:

for round: compute a slab of each factor, round it, and keep it in shared memory
    each warp multiplies its part of the two slabs
store the sums in shared memory, where the rest of the stage reads them
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import NamedTuple

from fusetune.core.precision import FULL, TF32, Precision
from fusetune.core.programs.arithmetic import apply, load, select, store, substituted
from fusetune.core.programs.narrow import to_storage
from fusetune.core.programs.products import factors_of
from fusetune.core.programs.stages import Stage
from fusetune.core.programs.values import SPATIAL, Value, Whole, axis
from fusetune.core.size import most
from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.programs.steps import Box, Step
from fusetune.schedules.cuda.staging import SharedTile
from fusetune.schedules.cuda.threads import WARP, Place
from fusetune.schedules.cuda.warp_product import TensorProduct, Tf32Product
from fusetune.tir.statements import Buffer, Index, ceil_div, let, unrolled

FRAGMENT, _LONGEST_SIDE, _SUMS_PADDING = 16, 64, 8


class Matrices(NamedTuple):
    """How a block's warps divide a box. Each pair is for the rows, and then for the columns."""

    warp: TensorProduct
    factors: Sequence[Value]
    axes: Sequence[Value]
    warps: Sequence[int]
    deep: Value
    depth: int

    @property
    def tiles(self) -> list[SharedTile]:
        sides = self.warp.rows * self.warps[0], self.warp.columns * self.warps[1]
        return [self.warp.shared_tile(n, side, self.depth) for n, side in enumerate(sides)]

    @property
    def pitch(self) -> int:
        """Between two rows of the sums in shared memory."""
        return self.tiles[1].outer + _SUMS_PADDING


def matrices_of(
    stage: Stage, box: Box, precision: Precision, warps: int, depth: int
) -> Matrices | None:
    """There are none unless the box is one matrix, of which no warp gets too much."""
    if precision == FULL or not (factors := factors_of(stage)):
        return None
    long = [each for each in stage.kept if most(box[each].length) > 1]
    own = [[a for a in long if a not in other.axes] for other in reversed(factors)]
    deep = max(reversed(stage.inner), key=lambda each: most(box[each].length))
    depth = max(depth, FRAGMENT)
    if len(long) != 2 or sorted([*own[0], *own[1]], key=long.index) != long or not all(own):
        return None
    if box[deep].start.axes and box[deep].length % depth:
        return None
    ordered = factors if own[0] == long[:1] else factors[::-1]
    lengths, sides = [most(box[each].length) for each in long], [FRAGMENT] * 2
    while (cells := [*map(ceil_div, lengths, sides)])[0] * cells[1] > warps:
        growing = [n for n in (1, 0) if cells[n] > 1 and sides[n] < _LONGEST_SIDE]
        if not growing:
            return None
        sides[min(growing, key=sides.__getitem__)] *= 2
    along_depth = [not _lies_along(x, outer) for x, outer in zip(ordered, long, strict=True)]
    kind = Tf32Product if precision == TF32 else TensorProduct
    warp = kind(sides[0], sides[1], 4, precision.dtype, (along_depth[0], along_depth[1]))
    return Matrices(warp, ordered, long, cells, deep, depth)


def _lies_along(factor: Value, outer: Value) -> bool:
    loads = Stage((), (factor,)).loads
    return any(each.indices and each.indices[-1].linear[0].get(outer) == 1 for each in loads)


class Split(NamedTuple):
    """The stages that compute the `slabs`, their `product`, and the `rest`. An axis of a slab has
    the number of the one that it follows."""

    slabs: Sequence[Stage]
    product: Stage
    rest: Stage


@lru_cache(256)
def split(
    stage: Stage, factors: tuple[Value, ...], deep: Value, overhang: Whole, dtype: str, first: int
) -> Split:
    """The last round may `overhang` the deep axis, with zeros. New buffers count from `first`."""
    numbers, slabs = count(first), []
    twins = {a: axis(SPATIAL, a.detail[0], a.extent + overhang * (a is deep)) for a in stage.axes}
    inside = twins | {deep: apply("minimum", twins[deep], deep.extent - 1)}
    for factor in substituted(factors, inside):
        value = select(apply("less", twins[deep], deep.extent), factor, 0)
        axes = tuple(each for each in twins.values() if each in value.axes or each is twins[deep])
        slabs.append(Stage(axes, (store(next(numbers), to_storage(value, dtype), axes),)))
    (total,), sums = stage.reductions, next(numbers)
    product = Stage(stage.axes, (store(sums, total, stage.kept),))
    return Split(
        slabs, product, stage.over(stage.kept, {total: load(sums, total.dtype, stage.kept)})
    )


@dataclass(frozen=True, eq=False)
class ProductStep(Step):
    """Its `copies` are the slabs."""

    matrices: Matrices = field(kw_only=True)

    @property
    def busy_warps(self) -> int:
        return self.matrices.warps[0] * self.matrices.warps[1]

    def corner(self, thread: Index) -> tuple[Index, Index]:
        warp, number, across = self.matrices.warp, thread // WARP, self.matrices.warps[1]
        return let(number // across * warp.rows), let(number % across * warp.columns)

    def multiply(self, buffers: Mapping[int, Buffer], thread: Index, sums: Buffer) -> None:
        def locating(slab: Step, tile: SharedTile, first: Index) -> Callable[[Index, Index], Place]:
            (buffer,) = slab.stage.written
            return lambda outer, depth: (buffers[buffer], tile.locate(first + outer, depth))

        own = self.matrices
        left, right = map(locating, self.copies, own.tiles, self.corner(thread))
        own.warp.multiply(own.depth, thread % WARP, sums, left, right)

    def store(self, buffers: Mapping[int, Buffer], thread: Index, sums: Buffer) -> None:
        own, (top, first), lane = self.matrices, self.corner(thread), thread % WARP
        (buffer,) = self.stage.written
        with unrolled(own.warp.thread_rows) as i, unrolled(own.warp.thread_columns) as j:
            at = (top + own.warp.row(lane, i)) * own.pitch + first + own.warp.column(lane, j)
            threads.store(buffers[buffer], at, sums[own.warp.index(i, j)])

"""The few grids that usually fit a GPU, from which a descent starts."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from math import prod

from fusetune.core.programs.tiles import Tiler
from fusetune.core.size import most
from fusetune.schedules.cuda.programs.plan import Grid
from fusetune.schedules.cuda.threads import WARP
from fusetune.tir.statements import power_of_two_above

_THREADS, _BLOCK_TERMS = 256, 1 << 14
_ROWS, _SQUARES = (1, 8, 128, 1024), ((1024, 32), (4096, 64))
"""The points of tiles that follow memory; and those of square ones, with their sides."""


def _grid(tiler: Tiler, tiles: Mapping[int, int], threads: int = _THREADS) -> Grid:
    return Grid(threads, tuple(tiles.get(n, 0) for n in range(len(tiler.lead.axes))))


def _longest(tiler: Tiler, along: int) -> int:
    return power_of_two_above(most(tiler.extent(along)))


def _filled(tiler: Tiler, points: int, side: int, whole: Container[int] = ()) -> dict[int, int]:
    """Give a tile so many points. Each axis first gets a `side`, the contiguous ones before all."""
    spatial = [n for n in tiler.followers if not tiler.is_swept(n) and n not in whole]
    tiles: dict[int, int] = {}
    for limit in (side, points):
        for along in sorted(spatial, key=lambda n: (tiler.is_contiguous(n), n), reverse=True):
            room = max(points // prod(size for n, size in tiles.items() if n != along), 1)
            tiles[along] = min(room, limit, _longest(tiler, along))
    return tiles


def _swept(tiler: Tiler, tiles: Mapping[int, int]) -> Iterator[Grid]:
    """Cut the longest reduced axis too: among blocks, and for a block's earlier stages."""
    if reduced := [n for n in tiler.followers if tiler.is_swept(n)]:
        along = max(reduced, key=lambda n: most(tiler.extent(n)))
        others = prod(most(tiler.extent(n)) for n in reduced if n != along)
        steps = power_of_two_above(max(_BLOCK_TERMS // prod(tiles.values()), WARP) / others)
        grid = _grid(tiler, {**tiles, along: min(steps, _longest(tiler, along))})
        yield grid._replace(share=1)
        yield from [grid] * (len(tiler.stages) > 1)


def starts(tiler: Tiler) -> Iterator[Grid]:
    reducing = [each for each in tiler.stages if each.inner]
    # A block that cuts an axis which a reduction does not follow would repeat that reduction.
    repeating = [n for n in tiler.followers if not all(tiler.follows(s, n) for s in reducing)]
    for whole in dict.fromkeys([(), tuple(repeating)]):
        for points, side in (*zip(_ROWS, _ROWS, strict=True), *_SQUARES):
            tiles = _filled(tiler, points, side, whole)
            for grid in (_grid(tiler, tiles), *_swept(tiler, tiles)):
                yield grid
                if side < points:
                    yield grid._replace(stages=True, padding=4 if reducing else 1)


def smallest(tiler: Tiler) -> Grid:
    return _grid(tiler, _filled(tiler, WARP, WARP), WARP)

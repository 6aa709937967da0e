"""Finds a good schedule for one launch by the estimate alone.

From a few tiles that fit the hardware, it changes the grid while that gains, and each stage takes
the shape that suits its box. Then it changes the shapes too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import permutations
from math import inf, prod
from typing import NamedTuple, TypeVar

from fusetune.core.device import Gpu
from fusetune.core.programs.stages import Stage
from fusetune.core.programs.tiles import Tiler
from fusetune.core.programs.values import SPATIAL
from fusetune.core.size import most
from fusetune.schedules.cuda import occupancy
from fusetune.schedules.cuda.programs.costs import Tally, launch_cost, tally
from fusetune.schedules.cuda.programs.cuts import Piece
from fusetune.schedules.cuda.programs.plan import Grid, make_plans
from fusetune.schedules.cuda.programs.shapes import LONGEST_RUN, Shape
from fusetune.schedules.cuda.threads import WARP, power_of_two_above, powers_of_two

THREADS = powers_of_two(WARP, 512)
SHARES, PADDINGS = [*powers_of_two(1, 256), 0], [0, 1, 4]
_MOST_CODE, _MOST_BLOCKS, _MOST_SCRATCH = 12_000, 2**31 - 1, 2**31 - 2**24
_GAIN = 0.995
"""A change must bring the time below this share."""

T = TypeVar("T")


class Setting(NamedTuple):
    """All the knobs of a launch. `shapes` has the number of each stage that has one."""

    grid: Grid
    shapes: tuple[tuple[int, Shape], ...] = ()


def tile_sizes(extent: int) -> list[int]:
    """The last is 0, for the whole axis however long a range makes it."""
    return [*powers_of_two(1, power_of_two_above(extent)), 0]


def shape_choices(stage: Stage) -> dict[str, Sequence[int]]:
    """Return the values of each field of a `Shape` that has a choice."""
    axes, reduces = len(stage.of_kind(SPATIAL)), bool(stage.inner)
    choices: dict[str, Sequence[int]] = {
        **dict.fromkeys(["along", "across"], range(axes)),
        "columns": powers_of_two(1, 16 if axes else 1),
        "rows": powers_of_two(1, 8 if axes > 1 else 1),
        "run": powers_of_two(1, LONGEST_RUN),
        "team": powers_of_two(1, THREADS[-1] if reduces and not stage.is_ordered else 1),
        "unrolled": powers_of_two(1, 8 if reduces else 1),
        "depth": [0, *powers_of_two(4, 64)] if reduces else [0, 16],
    }
    return {name: values for name, values in choices.items() if len(values) > 1}


def fits(own: Tally) -> bool:
    plan = own.plan
    is_small = all(most(size) <= _MOST_SCRATCH for _, size in plan.scratch.values())
    is_small &= most(plan.launch.blocks) <= _MOST_BLOCKS
    # The plainest schedule of a long formula must pass, since no other takes less.
    is_plain = all(each.unrolled * each.points(each.stage.axes) == 1 for each in plan.steps)
    is_small &= is_plain or own.code <= _MOST_CODE
    return is_small and occupancy.fits(
        own.gpu, plan.threads, 0 if is_plain else own.registers, plan.shared_bytes
    )


def sweeps_once(tiler: Tiler, tiles: Sequence[int]) -> bool:
    return sum(tiler.is_swept(n) for n in tiler.followers if tiles[n]) <= 1


def _beside(values: Sequence[int], value: int, distances: Iterable[int] = (-1, 1)) -> list[int]:
    places = (values.index(value) + each for each in distances)
    return [values[each] for each in places if 0 <= each < len(values)]


def _descend(start: T, moves: Callable[[T], Iterable[T]], seconds: Callable[[T], float]) -> T:
    while seconds(best := min(moves(start), key=seconds, default=start)) < _GAIN * seconds(start):
        start = best
    return start


class Descent:
    """`stages` are the whole program's."""

    def __init__(self, piece: Piece, stages: Sequence[Stage], gpu: Gpu) -> None:
        self._piece, self._stages, self._gpu = piece, stages, gpu
        self._seconds: dict[Setting, float] = {}
        tiler = self._tiler = piece.tiler
        self._sizes = {along: tile_sizes(most(tiler.extent(along))) for along in tiler.followers}

    def tallies(self, setting: Setting) -> list[Tally]:
        plans = make_plans(self._piece, setting.grid, dict(setting.shapes))
        return [tally(each, self._gpu) for each in plans]

    def seconds(self, setting: Setting) -> float:
        """It is infinite for a setting that is not valid."""
        if setting not in self._seconds:
            own = self.tallies(setting) if sweeps_once(self._tiler, setting.grid.tiles) else []
            times = (launch_cost(each).estimate(self._gpu).seconds for each in own)
            self._seconds[setting] = sum(times) if own and all(map(fits, own)) else inf
        return self._seconds[setting]

    def best(self) -> list[Setting]:
        """Return a few valid settings, the best first. There are none if no box fits a block."""
        starts = sorted(map(Setting, dict.fromkeys(self._starts())), key=self.seconds)
        coarse = (_descend(each, self._coarse_moves, self.seconds) for each in starts[:2])
        found = sorted(map(self._spelled_out, dict.fromkeys(coarse)), key=self.seconds)
        found += [self.plainest()]
        best = _descend(min(found, key=self.seconds), self.moves, self.seconds)
        found = [best, *self._lighter(best), *found]
        return [each for each in dict.fromkeys(found) if self.seconds(each) < inf]

    def _lighter(self, setting: Setting) -> Iterator[Setting]:
        """Give what to take instead if the compiler spills: ever smaller tiles in registers."""
        for name in ("unrolled", "rows", "columns") * 2:
            halved = (
                (n, x._replace(**{name: max(getattr(x, name) // 2, 1)})) for n, x in setting.shapes
            )
            yield (setting := setting._replace(shapes=tuple(halved)))

    def plainest(self) -> Setting:
        """Return the one that needs the fewest registers and the least memory, at any size."""
        grid = self._grid(self._filled(WARP, WARP), WARP)
        return Setting(
            grid, tuple((n, Shape()) for n in dict.fromkeys(self._piece.numbers.values()))
        )

    def _spelled_out(self, setting: Setting) -> Setting:
        shapes = make_plans(self._piece, setting.grid, {})[0].shapes
        own = ((n, _among(shape, shape_choices(self._stages[n]))) for n, shape in shapes.items())
        return Setting(setting.grid._replace(stages=False), tuple(own))

    def _grid(self, tiles: Mapping[int, int], threads: int, **others: int) -> Grid:
        sizes = tuple(tiles.get(n, 0) for n in range(len(self._tiler.lead.axes)))
        return Grid(threads, sizes, **others)  # type: ignore[arg-type]

    def _filled(self, points: int, widest: int, whole: Iterable[int] = ()) -> dict[int, int]:
        """Give a tile so many points. The contiguous axes come first, each with the `widest`."""
        tiler, tiles = self._tiler, dict[int, int]()
        spatial = [n for n in self._sizes if not tiler.is_swept(n) and n not in whole]
        order = sorted(spatial, key=lambda n: (tiler.is_contiguous(n), n), reverse=True)
        for limit in (widest, points):
            for along in order:
                room = max(points // prod(n for each, n in tiles.items() if each != along), 1)
                tiles[along] = min(room, limit, self._sizes[along][-2])
        return tiles

    def _starts(self) -> Iterator[Grid]:
        tiler = self._tiler
        heavy = [each for each in tiler.stages if each.inner]
        # A block that cuts an axis which a reduction does not follow would repeat that reduction.
        repeating = [n for n in self._sizes if not all(tiler.follows(each, n) for each in heavy)]
        for whole in dict.fromkeys([(), tuple(repeating)]):
            for points, widest in (
                (1, 1),
                (8, 8),
                (128, 128),
                (1024, 1024),
                (1024, 32),
                (4096, 64),
            ):
                tiles, is_square = self._filled(points, widest, whole), widest < points
                yield self._grid(tiles, 256)
                if is_square:
                    yield self._grid(tiles, 256, stages=True, padding=4 if heavy else 1)
                if swept := [n for n in self._sizes if tiler.is_swept(n)]:
                    along = max(swept, key=lambda n: most(tiler.extent(n)))
                    others = prod(most(tiler.extent(n)) for n in swept if n != along)
                    steps = power_of_two_above(
                        max(16384 // (prod(tiles.values()) * others), 32 // others, 1)
                    )
                    tiles[along] = min(steps, self._sizes[along][-2])
                    for share in (1, 0)[: 1 + (len(tiler.stages) > 1)]:
                        yield self._grid(
                            tiles, 256, share=share, stages=is_square, padding=4 * is_square
                        )

    def _grids(self, grid: Grid, distances: Sequence[int]) -> Iterator[Grid]:
        def changed(**sizes: int) -> Grid:
            return grid._replace(
                tiles=tuple(sizes.get(f"n{n}", old) for n, old in enumerate(grid.tiles))
            )

        near = {n: _beside(sizes, grid.tiles[n], distances) for n, sizes in self._sizes.items()}
        yield from (changed(**{f"n{n}": size}) for n, sizes in near.items() for size in sizes)
        for grows, shrinks in permutations(self._sizes, 2):
            for more in _beside(self._sizes[grows], grid.tiles[grows], [1]):
                for fewer in _beside(self._sizes[shrinks], grid.tiles[shrinks], [-1]):
                    yield changed(**{f"n{grows}": more, f"n{shrinks}": fewer})
        yield from (grid._replace(threads=each) for each in _beside(THREADS, grid.threads))
        if any(grid.tiles[n] for n in self._sizes if self._tiler.is_swept(n)):
            shares = {*_beside(SHARES, grid.share, distances), 0, 1}
            yield from (grid._replace(share=each) for each in sorted(shares))

    def _coarse_moves(self, setting: Setting) -> Iterator[Setting]:
        return map(Setting, self._grids(setting.grid, (-3, -1, 1, 3)))

    def moves(self, setting: Setting) -> Iterator[Setting]:
        """Give the settings that differ by one small change."""
        grid, shapes = setting.grid, dict(setting.shapes)
        yield from (setting._replace(grid=each) for each in self._grids(grid, (-1, 1)))
        if len(self._tiler.stages) > 1 or any(each.depth for each in shapes.values()):
            yield from (setting._replace(grid=grid._replace(padding=n)) for n in PADDINGS)
        for number, shape in shapes.items():
            for name, values in shape_choices(self._stages[number]).items():
                is_axis = name in ("along", "across")
                for value in values if is_axis else _beside(values, getattr(shape, name)):
                    changed = shapes | {number: shape._replace(**{name: value})}
                    yield Setting(grid, tuple(changed.items()))


def _among(shape: Shape, choices: Mapping[str, Sequence[int]]) -> Shape:
    """Take the greatest choice that is no greater, for each field that has any."""
    own = {n: max(x for x in values if x <= getattr(shape, n)) for n, values in choices.items()}
    return Shape(**own)

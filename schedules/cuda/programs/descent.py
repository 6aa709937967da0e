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
from fusetune.schedules.cuda.programs.costs import Tally
from fusetune.schedules.cuda.programs.cuts import Piece
from fusetune.schedules.cuda.programs.plan import Grid
from fusetune.schedules.cuda.programs.planner import make_plans
from fusetune.schedules.cuda.programs.shapes import LONGEST_RUN, Shape
from fusetune.schedules.cuda.programs.starts import smallest, starts
from fusetune.schedules.cuda.threads import MOST_COUNTED, WARP, powers_of_two
from fusetune.tir.statements import power_of_two_above

THREADS = powers_of_two(WARP, 512)
SHARES, PADDINGS = [*powers_of_two(1, 256), 0], [0, 1, 4]
_MOST_CODE = 12_000
"""More instructions take NVRTC too long."""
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
    """The plainest schedule of a long formula always does, since no other takes less."""
    plan, steps = own.plan, own.plan.steps
    cells = (prod(each.grid(axes)) for each in steps for axes in (each.spatial, each.stage.inner))
    counts = (plan.launch.blocks, *cells, *(size for _, size in plan.scratch.values()))
    is_plain = all(each.unrolled * each.points(each.stage.axes) == 1 for each in steps)
    is_plain &= not any(each.copies for each in steps)
    registers, code = (0, 0) if is_plain else (own.registers, own.code)
    is_small = code <= _MOST_CODE and max(map(most, counts)) <= MOST_COUNTED
    return is_small and occupancy.fits(own.gpu, plan.threads, registers, plan.shared_bytes)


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
        return [Tally(each, self._gpu) for each in plans]

    def seconds(self, setting: Setting) -> float:
        """It is infinite for a setting that is not valid."""
        if setting not in self._seconds:
            own = self.tallies(setting) if sweeps_once(self._tiler, setting.grid.tiles) else []
            times = (each.cost.estimate(self._gpu).seconds for each in own)
            self._seconds[setting] = sum(times) if own and all(map(fits, own)) else inf
        return self._seconds[setting]

    def best(self) -> list[Setting]:
        """Return a few valid settings, the best first. There are none if no box fits a block."""
        first = sorted(map(Setting, dict.fromkeys(starts(self._tiler))), key=self.seconds)
        coarse = (_descend(each, self._coarse_moves, self.seconds) for each in first[:2])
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
        numbers = dict.fromkeys(self._piece.numbers.values())
        return Setting(smallest(self._tiler), tuple((n, Shape()) for n in numbers))

    def _spelled_out(self, setting: Setting) -> Setting:
        shapes = make_plans(self._piece, setting.grid, {})[0].shapes
        own = ((n, _among(shape, shape_choices(self._stages[n]))) for n, shape in shapes.items())
        return Setting(setting.grid._replace(stages=False), tuple(own))

    def _grids(self, grid: Grid, distances: Sequence[int]) -> Iterator[Grid]:
        """Change a tile along one axis, trade between two, or change the threads or the share."""

        def changed(sizes: Mapping[int, int]) -> Grid:
            return grid._replace(tiles=tuple(sizes.get(n, old) for n, old in enumerate(grid.tiles)))

        def beside(along: int, distances: Iterable[int]) -> list[int]:
            return _beside(self._sizes[along], grid.tiles[along], distances)

        yield from (changed({n: size}) for n in self._sizes for size in beside(n, distances))
        for a, b in permutations(self._sizes, 2):
            yield from (changed({a: x, b: y}) for x in beside(a, [1]) for y in beside(b, [-1]))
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

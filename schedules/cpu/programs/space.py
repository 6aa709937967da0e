"""A program's knobs, and the few of their points that are worth ranking.

| knob | meaning |
| --- | --- |
| `tileN` | The steps of a tile along the lead's axis N, or 0 for all |
| `order` | With 1, the tiles go along the first of those axes before the last |
| `parts` | Among how many tasks a swept axis is split |
| `alongN`, `acrossN` | The axes of stage N's vectors and of its rows, from 1. 0 is none |
| `vectorsN`, `rowsN` | How many of those its register tile has |
| `packsN` | With 1, the inputs that it reads again are first copied, along its vectors |

Only the heaviest stages have knobs. The pool starts from register tiles that fit the processor, and
goes down the estimate from there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from itertools import product

from fusetune.core.device import Cpu
from fusetune.core.programs.stages import Stage, Stages, computed, cost, most_points
from fusetune.core.programs.tiles import Tiler
from fusetune.core.programs.values import REDUCTIONS, Value, in_order
from fusetune.core.size import most
from fusetune.schedules.cpu.programs.instructions import accesses_of, compute_cycles, mix_of
from fusetune.schedules.cpu.programs.plan import Plan, make_plans, shape_of
from fusetune.schedules.cpu.programs.shapes import Shape, lanes_for, row_axes, vector_axes
from fusetune.schedules.programs.rewrites import packable
from fusetune.schedules.template import Knobs, OpenSpace

_VECTORS, _ROWS = (1, 2, 3, 4, 6, 8), (1, 2, 3, 4, 6, 8, 12, 16)
_SIZES = (
    1,
    2,
    4,
    6,
    8,
    12,
    16,
    24,
    32,
    48,
    64,
    96,
    128,
    192,
    256,
    384,
    *(2**n for n in range(9, 25)),
)
_MOST_POINTS = 32
_MOST_STAGES, _LEAST_SHARE = 3, 0.1
_STARTS, _POOL = 2, 48

_Point = tuple[tuple[str, int], ...]


def _work(stage: Stage) -> float:
    """Of its busiest loop."""
    values = (each for each in computed(stage) if each in stage.repeated or not stage.inner)
    return most_points(stage.axes) * sum(
        cost(each) + (each.op in ("load", "store")) for each in values
    )


class Schedules:
    """`seconds` is the estimate of a point."""

    def __init__(
        self, stages: Stages, inputs: int, device: Cpu, seconds: Callable[[Knobs], float]
    ) -> None:
        self._stages, self._inputs, self._device = stages, inputs, device
        self._tiler, self._seconds, self._times = Tiler(stages), seconds, dict[_Point, float]()
        self._fitting = cache(self._fitting_shapes)

    def space(self) -> OpenSpace:
        return OpenSpace(self._choices, self.is_valid, cache(self._pool), self._neighbours)

    @cached_property
    def _heavy(self) -> list[int]:
        """The numbers of the stages that have knobs, the heaviest first."""
        work = list(map(_work, self._stages))
        numbers = sorted(range(len(work)), key=lambda n: -work[n])[:_MOST_STAGES]
        return [n for n in numbers if n == numbers[0] or work[n] >= _LEAST_SHARE * sum(work)]

    @cached_property
    def _choices(self) -> dict[str, list[int]]:
        tiler, choices = self._tiler, {}
        for along in tiler.followers:
            choices[f"tile{along}"] = [*(n for n in _SIZES if n < most(tiler.extent(along))), 0]
        has_sweep = any(map(tiler.is_swept, tiler.followers))
        choices["order"] = [0, 1][: 1 + (len(tiler.followers) > 1)]
        choices["parts"] = sorted({1, self._device.threads} if has_sweep else {1})
        for n in self._heavy:
            stage = self._stages[n]
            for name, axes in (("along", vector_axes(stage)), ("across", row_axes(stage))):
                choices[f"{name}{n}"] = [
                    0,
                    *(1 + stage.axes.index(a) for a in axes if a.extent != 1),
                ]
            choices |= {f"vectors{n}": [*_VECTORS], f"rows{n}": [*_ROWS], f"packs{n}": [0, 1]}
        return choices

    def can_tile(self, knobs: Knobs) -> bool:
        tiler = self._tiler
        tiled = [n for n in range(len(tiler.lead.axes)) if knobs.get(f"tile{n}")]
        if not {*tiled} <= tiler.followers.keys() or (swept := sum(map(tiler.is_swept, tiled))) > 1:
            return False
        # A join could not read the temporaries of the launch before it.
        ends = (
            x
            for s in tiler.sinks
            for x in in_order(s.stores, REDUCTIONS)
            if s.inner and x.op == "load"
        )
        can_split = swept and not any(each.detail in tiler.temporaries for each in ends)
        return (knobs["parts"] == 1 or bool(can_split)) and (
            not knobs["order"] or len(tiled) - swept > 1
        )

    def is_valid(self, knobs: Knobs) -> bool:
        """Each schedule has one spelling."""
        for n in self._heavy:
            stage, shape = self._stages[n], shape_of(self._stages[n], n, knobs)
            if not self._is_valid_shape(stage, shape):
                return False
            if knobs[f"packs{n}"] and not (
                shape.along and packable(stage, shape.along, self._inputs)
            ):
                return False
        return self.can_tile(knobs)

    def _is_valid_shape(self, stage: Stage, shape: Shape) -> bool:
        lanes = lanes_for(stage, self._device.lanes)
        along, across = (most(each.extent) if each else 1 for each in (shape.along, shape.across))
        fewer_vectors, fewer_rows = (
            max((n for n in options if n < own), default=0)
            for options, own in ((_VECTORS, shape.vectors), (_ROWS, shape.rows))
        )
        return (
            fewer_vectors * lanes < along
            and fewer_rows < across
            and (shape.across is None) == (shape.rows == 1)
            and (shape.across is None or shape.across is not shape.along)
            and shape.vectors * shape.rows <= _MOST_POINTS
        )

    def _with_shape(self, knobs: Knobs, n: int, shape: Shape) -> dict[str, int]:
        axes: list[Value | None] = [None, *self._stages[n].axes]
        own = {"along": axes.index(shape.along), "across": axes.index(shape.across)}
        own |= {"vectors": shape.vectors, "rows": shape.rows}
        return {**knobs, **{f"{name}{n}": value for name, value in own.items()}}

    def _plan(self, knobs: Knobs) -> Plan:
        return make_plans(self._stages, self._inputs, knobs, self._device.lanes)[0]

    def _fitting_shapes(self, n: int, position: int, packs: int) -> list[Shape]:
        """Return a stage's best register tiles along one axis, by their instructions alone."""
        stage, device = self._stages[n], self._device
        axes: list[Value | None] = [None, *stage.axes]
        knobs = self._with_shape(
            {"order": 0, "parts": 1, f"packs{n}": packs}, n, Shape(axes[position])
        )
        plan = self._plan(knobs)
        step, found = next(each for each in plan.steps if each.number == n), []
        for across in (axes[each] for each in self._choices[f"across{n}"]):
            accesses = accesses_of(plan, step, axes[position], across)
            mix = mix_of(step.stage, axes[position], across, accesses, step.lanes, 4 * device.lanes)
            shapes = (Shape(axes[position], v, across, r) for v, r in product(_VECTORS, _ROWS))
            costs = {
                each: cycles * code_penalty(code)
                for each in shapes
                if self._is_valid_shape(stage, each)
                for cycles, code in [compute_cycles(step, each, mix, device.registers)]
            }
            found += sorted(costs.items(), key=lambda each: each[1])[:3]
        return [shape for shape, _ in sorted(found, key=lambda each: each[1])]

    def _vectorised(self, knobs: Knobs, n: int) -> Iterator[Knobs]:
        """Give stage `n` its best register tile along each axis, packed and not."""
        stage = self._stages[n]
        for position, packs in product(self._choices[f"along{n}"], (0, 1)):
            if not packs or (position and packable(stage, stage.axes[position - 1], self._inputs)):
                shape = self._fitting(n, position, packs)[0]
                yield self._with_shape({**knobs, f"packs{n}": packs}, n, shape)

    def _retiled(self, knobs: Knobs, distances: Iterable[int]) -> Iterator[Knobs]:
        for name in (each for each in self._choices if each.startswith("tile")):
            sizes = self._choices[name]
            places = {min(max(sizes.index(knobs[name]) + n, 0), len(sizes) - 1) for n in distances}
            for own in ({**knobs, name: sizes[place]} for place in sorted(places)):
                yield from self._with_any_order(own)

    def _with_any_order(self, knobs: Knobs) -> Iterator[Knobs]:
        for order, parts in product(self._choices["order"], self._choices["parts"]):
            if self.can_tile(own := {**knobs, "order": order, "parts": parts}):
                yield own

    def _moves(self, knobs: Knobs) -> Iterator[Knobs]:
        yield from self._retiled(knobs, (-15, -12, -9, -6, -3, -1, 0, 1, 3, len(_SIZES)))
        for n in self._heavy:
            yield from self._vectorised(knobs, n)
            for shape in self._fitting(n, knobs[f"along{n}"], knobs[f"packs{n}"])[:6]:
                yield self._with_shape(knobs, n, shape)

    def _neighbours(self, knobs: Knobs) -> list[Knobs]:
        near = [*self._moves(knobs), *self._retiled(knobs, (-2, 2))]
        for n in self._heavy:
            stage, shape = self._stages[n], shape_of(self._stages[n], n, knobs)
            near += [self._with_shape(knobs, n, replace(shape, vectors=each)) for each in _VECTORS]
            for across, rows in product([None, *row_axes(stage)], _ROWS):
                if across is shape.across or rows in (1, 2, shape.rows):
                    near.append(
                        self._with_shape(knobs, n, replace(shape, across=across, rows=rows))
                    )
        return [each for each in near if each != knobs and each in self.space()]

    def _time(self, knobs: Knobs) -> float:
        if (point := tuple(sorted(knobs.items()))) not in self._times:
            self._times[point] = self._seconds(knobs)
        return self._times[point]

    def _starts(self) -> list[Knobs]:
        """Cut the panel of each register tile of the heaviest stage out, or not."""
        knobs: Knobs = {
            name: int(name.startswith(("parts", "vectors", "rows"))) for name in self._choices
        }
        for step in self._plan({"order": 0, "parts": 1}).steps:
            if step.number in self._heavy and self._is_valid_shape(step.stage, step.shape):
                knobs = self._with_shape(knobs, step.number, step.shape)
        starts, n = [], self._heavy[0]
        for own in self._vectorised(knobs, n):
            starts.append(own)
            shape, stage = shape_of(self._stages[n], n, own), self._stages[n]
            width = shape.vectors * lanes_for(stage, self._device.lanes)
            for name in (each for each in self._choices if each.startswith("tile")):
                if width in self._choices[name]:
                    starts += self._with_any_order({**own, name: width})
        return starts

    def _pool(self) -> list[Knobs]:
        """Descend from the best start of each of the few best kinds."""
        n, kinds = self._heavy[0], dict[tuple[int, int], Knobs]()
        for start in sorted(self._starts(), key=self._time):
            kinds.setdefault((start[f"along{n}"], start[f"packs{n}"]), start)
        for knobs in list(kinds.values())[:_STARTS]:
            while self._time(best := min(self._moves(knobs), key=self._time)) < 0.99 * self._time(
                knobs
            ):
                knobs = best
        ranked = sorted(self._times, key=self._times.__getitem__)[:_POOL]
        points = dict.fromkeys([*ranked, *(tuple(sorted(each.items())) for each in kinds.values())])
        return [{name: dict(point)[name] for name in self._choices} for point in points]


def code_penalty(code: float) -> float:
    """Long code is slow to compile, and falls out of the processor's cache of instructions."""
    return 1 + code / 10_000 + (code / 2500) ** 2

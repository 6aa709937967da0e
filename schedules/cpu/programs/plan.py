"""What a program's knobs mean: its launches, with each stage's box, register tile and layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property, lru_cache
from itertools import count
from math import prod

from fusetune.core.programs.arithmetic import linear
from fusetune.core.programs.stages import Stage, Stages, points
from fusetune.core.programs.tiles import Spans, Tiler, Tiling, itemsize, touched_bytes
from fusetune.core.programs.values import REDUCED, SPATIAL, Value, Whole
from fusetune.core.size import magnitude, most
from fusetune.schedules.cpu.programs.shapes import Shape, lanes_for, plain_shape
from fusetune.schedules.programs.rewrites import Sweep, packable, packed, swept
from fusetune.schedules.template import Knobs

_FIRST_PACKED, _FIRST_TOTAL = 1000, 2000
"""Numbers of buffers that no program has."""


class Phase(Enum):
    """When a stage runs, in a sweep. With no sweep, each runs once for a tile."""

    FIRST = auto()
    EACH = auto()
    LAST = auto()


@dataclass(frozen=True, eq=False)
class Step:
    """A stage in a launch, which `runs` so often. `lengths` are the most that its box has."""

    stage: Stage
    spans: Spans
    lengths: Mapping[Value, int]
    runs: float
    lanes: int
    phase: Phase = Phase.EACH
    shape: Shape = field(default_factory=Shape)
    number: int | None = None
    """That of the program's stage whose work it does."""


@dataclass(frozen=True)
class Layout:
    """A temporary holds the box of its `writer`, with a stride for each of that one's axes."""

    writer: Step
    dtype: str
    strides: Sequence[Whole]
    size: Whole


@dataclass(frozen=True)
class Plan:
    """One launch. `shared` has the dtype and size of each total that its `parts` each write."""

    tiling: Tiling
    parts: int
    steps: Sequence[Step]
    layouts: Mapping[int, Layout]
    shared: Mapping[int, tuple[str, Whole]]
    _addresses: dict[Value, Value] = field(default_factory=dict)

    def address(self, access: Value) -> Value:
        if access.detail not in self.layouts:
            return access.indices[0]
        if access not in self._addresses:
            strides = self.layouts[access.detail].strides
            self._addresses[access] = linear(zip(access.indices, strides, strict=True))
        return self._addresses[access]

    @cached_property
    def outer(self) -> list[int]:
        """The tiled axes that threads share."""
        return [each for each in self.tiling.sizes if each != self.tiling.swept]

    @cached_property
    def tiles(self) -> int:
        return self.parts * prod(self.tiling.counts[each] for each in self.outer)

    def lasts(self, step: Step) -> bool:
        """Tell whether what a stage computes can serve the next tile too."""
        followed = {each.along for each in step.spans.values()}
        is_temporary = step.stage.written <= self.tiling.tiler.temporaries
        return is_temporary and not followed >= self.tiling.sizes.keys()

    def order(self, step: Step) -> list[Value]:
        """Return the spatial axes as the stage's largest tensor has them, the outermost first."""
        accesses = (*step.stage.stores, *step.stage.loads)
        by_size = sorted(
            accesses, key=lambda x: (x.detail in self.layouts, -touched_bytes(x, step.lengths))
        )
        uses = [self.address(each).linear[0] for each in by_size]
        axes = step.stage.of_kind(SPATIAL)
        return sorted(axes, key=lambda axis: [-magnitude(use.get(axis, 0)) for use in uses])


def shape_of(stage: Stage, number: int, knobs: Knobs) -> Shape:
    along, across = ([None, *stage.axes][knobs[f"{name}{number}"]] for name in ("along", "across"))
    return Shape(along, knobs[f"vectors{number}"], across, knobs[f"rows{number}"])


@lru_cache(256)
def _with_packing(
    stages: Stages, inputs: int, vectors: tuple[Value | None, ...]
) -> tuple[Tiler, list[int | None]]:
    """Pack what each stage loads along its axis of `vectors`. Tell which stage each new one was."""
    new, numbers, buffers = list[Stage](), list[int | None](), count(_FIRST_PACKED)
    for number, (stage, along) in enumerate(zip(stages, vectors, strict=True)):
        own = packed(stage, packable(stage, along, inputs), buffers) if along else [stage]
        new += own
        numbers += [*[None] * (len(own) - 1), number]
    return Tiler(tuple(new)), numbers


@lru_cache(256)
def _swept(stage: Stage, parts: int, position: int) -> Sweep:
    return swept(stage, parts, count(_FIRST_TOTAL * (1 + position)))


def make_plans(stages: Stages, inputs: int, knobs: Knobs, lanes: int) -> list[Plan]:
    """Return the program's launch, and one more for each sweep that threads share."""
    shapes = {n: shape_of(each, n, knobs) for n, each in enumerate(stages) if f"along{n}" in knobs}
    vectors = (shapes[n].along if knobs.get(f"packs{n}") else None for n in range(len(stages)))
    tiler, numbers = _with_packing(stages, inputs, tuple(vectors))
    tiled = [along for along in tiler.followers if knobs.get(f"tile{along}")]
    tiled = sorted(reversed(tiled) if knobs["order"] else tiled, key=tiler.is_swept)
    tiling = Tiling(tiler, {along: knobs[f"tile{along}"] for along in tiled})
    parts = knobs["parts"] if tiling.swept is not None else 1
    steps, joins, shared = list[Step](), list[Stage](), dict[int, tuple[str, Whole]]()
    for position, (stage, number) in enumerate(zip(tiler.stages, numbers, strict=True)):
        step = replace(_step(tiling, stage, lanes), number=number)
        if not any(axis.op == REDUCED for axis in step.spans):
            steps.append(step)
            continue
        sweep = _swept(stage, parts, position)
        runs = step.runs * parts / max(most(tiler.extent(tiled[-1])) / tiling.sizes[tiled[-1]], 1)
        ends = replace(step, runs=runs, number=None, lanes=lanes)
        steps += [
            replace(ends, stage=sweep.first, phase=Phase.FIRST),
            replace(step, stage=sweep.each),
            replace(ends, stage=sweep.last, phase=Phase.LAST),
        ]
        joins += [sweep.join] if sweep.join else []
        shared |= {buffer: (dtype, points(stage.kept)) for buffer, dtype in sweep.shared.items()}
    plans = [_laid_out(tiling, parts, steps, shapes, shared)]
    for stage in joins:
        whole = Tiling(Tiler((stage,)), {})
        plans.append(_laid_out(whole, 1, [_step(whole, stage, lanes)], {}, {}))
    return plans


def _step(tiling: Tiling, stage: Stage, lanes: int) -> Step:
    spans, lengths, runs = tiling.spans[stage], tiling.lengths(stage), tiling.runs(stage)
    return Step(stage, spans, lengths, runs, lanes_for(stage, lanes))


def _layout(writer: Step, store: Value, innermost: Value | None) -> Layout:
    """A long row starts at a cache line, and no two rows fall into the same set of a cache."""
    strides, size, line = {}, 1, 64 // itemsize(store)
    for axis in sorted(writer.stage.kept, key=lambda each: each is innermost)[::-1]:
        strides[axis] = size
        length = (
            writer.lengths[axis]
            if axis in writer.spans and isinstance(writer.spans[axis].length(1), int)
            else axis.extent
        )
        if axis is innermost and most(length) > line // 2:
            length = (length + line - 1) // line * line
            length += line * (isinstance(length, int) and length % (16 * line) == 0)
        size *= length
    return Layout(writer, store.dtype, [strides[each] for each in writer.stage.kept], size)


def _laid_out(
    tiling: Tiling,
    parts: int,
    steps: Sequence[Step],
    shapes: Mapping[int, Shape],
    shared: Mapping[int, tuple[str, Whole]],
) -> Plan:
    """A temporary lies as the first stage to choose wants it: one with knobs, or else the last."""
    stores = {each.detail: (step, each) for step in steps for each in step.stage.stores}
    temporaries = {n for n in stores if n in tiling.tiler.temporaries or n >= _FIRST_TOTAL} - {
        *shared
    }
    layouts: dict[int, Layout] = {}

    def wanted(access: Value, along: Value | None) -> Layout | None:
        if access.detail in layouts or access.detail not in temporaries:
            return layouts.get(access.detail)
        writer, store = stores[access.detail]
        walked = (
            a for a, i in zip(writer.stage.kept, access.indices, strict=True) if along in i.axes
        )
        return _layout(writer, store, axis) if (axis := next(walked, None)) else None

    def address(access: Value, along: Value) -> Value:
        if layout := wanted(access, along):
            return linear(zip(access.indices, layout.strides, strict=True))
        return linear([]) if access.detail in temporaries else access.indices[0]

    done: dict[Step, Step] = {}
    for step in sorted(steps, key=lambda each: each.number in shapes)[::-1]:
        given = None if step.number is None else shapes.get(step.number)
        shape = given or plain_shape(step.stage, step.lengths, step.lanes, address)
        done[step] = replace(step, shape=shape)
        for access in (*step.stage.loads, *step.stage.stores):
            if layout := wanted(access, shape.along):
                layouts[access.detail] = layout
    layouts |= {each: _layout(*stores[each], None) for each in temporaries - layouts.keys()}
    return Plan(tiling, parts, [done[each] for each in steps], layouts, shared)
